import mpmath
import numpy as np
import pytest
import torch

import normc as nc
import train_network
from catalog import CATALOG
from normc.checking.samples import sample_inputs
from normc_codegen.schedule.scheduler import schedule
from random_graphs import random_graph
from support import as_tuple, assert_accurate, double, normal, rms, standardized
from test_numerics import hard_data, textbook_layer_norm


def run(graph, *arrays, target="numpy"):
    return as_tuple(nc.compile(graph, target)(*arrays))


def torch_vjp(formula, inputs, cotangents):
    floats = [x.requires_grad_() for x in inputs if x.dtype != torch.bool]
    outputs = zip(as_tuple(formula(*inputs)), cotangents, strict=True)
    total = sum((y * cotangent).sum() for y, cotangent in outputs)
    return torch.autograd.grad(total, floats, create_graph=True, materialize_grads=True)


def noise_like(arrays, seed):
    return [
        normal(*x.shape, dtype=x.dtype, seed=seed + i)
        for i, x in enumerate(arrays)
        if x.dtype != bool
    ]


def assert_all_close(results, expected, tolerance):
    for got, reference in zip(results, expected, strict=True):
        assert_accurate(got, reference.detach(), tolerance)


@pytest.mark.parametrize("name", CATALOG)
def test_first_and_second_derivatives_match_torch(name):
    entry = CATALOG[name]
    graph, inputs = entry.graph(np.float64), entry.inputs(np.float64)
    if name in ("llama", "gemma"):  # their casts to float32 round, as they should; open them
        graph = nc.parse(str(graph).replace("f32", "f64"))
    cotangents, tangents = noise_like(run(graph, *inputs), 10), noise_like(inputs, 20)

    def first(*values):
        return torch_vjp(entry.formula, values[: len(inputs)], values[len(inputs) :])

    values = [*inputs, *cotangents]
    assert_all_close(run(nc.vjp(graph), *values), first(*map(double, values)), 1e-9)
    second = torch_vjp(first, list(map(double, values)), map(double, tangents))
    assert_all_close(run(nc.vjp(nc.vjp(graph)), *values, *tangents), second, 1e-9)
    # By symmetry, the same numbers are the Hessian's product with the tangents, and the jvp.
    floats = [node.name for node in graph.inputs if node.dtype.is_float]
    forward_over_reverse = run(nc.jvp(nc.vjp(graph), wrt=floats), *values, *tangents)
    assert_all_close(forward_over_reverse[len(floats) :], second[: len(floats)], 1e-9)
    forward = run(nc.jvp(graph), *inputs, *tangents)
    assert_all_close(forward[len(cotangents) :], second[len(floats) :], 1e-9)


def run_pair(graph, inputs, cotangents, target):
    forward, backward = nc.vjp_pair(graph)
    saved = run(forward, *inputs, target=target)[len(graph.outputs) :]
    return run(backward, *inputs, *saved, *cotangents, target=target)


@pytest.mark.parametrize("name", CATALOG)
def test_float32_gradients_match_torch(name, target):
    entry = CATALOG[name]
    graph, inputs = entry.graph(), entry.inputs()
    cotangents = noise_like(run(graph, *inputs), 10)
    expected = torch_vjp(entry.formula, list(map(double, inputs)), map(double, cotangents))
    assert_all_close(run(nc.vjp(graph), *inputs, *cotangents, target=target), expected, 1e-5)
    assert_all_close(run_pair(graph, inputs, cotangents, "numpy"), expected, 1e-5)


@pytest.mark.parametrize("name", CATALOG)
def test_derived_graphs_print_and_cross_check(name, tiny_blocks):
    graph = CATALOG[name].graph()
    for derived in nc.jvp(graph), nc.vjp(graph), *nc.vjp_pair(graph):
        report = nc.check(nc.compile(nc.parse(str(derived))))
        assert report.ok, report


@pytest.mark.parametrize(
    ("program", "formula", "shape"),
    [
        (nc.layer_norm, lambda x: standardized(x, -1), (5, 768)),
        (textbook_layer_norm, lambda x: standardized(x, -1), (5, 768)),
        (nc.rms_norm, rms, (5, 768)),
        (nc.batch_norm_train, lambda x: standardized(x, (0, 2)), (100, 3, 700)),
    ],
)
def test_gradients_on_hard_inputs(program, formula, shape, target):
    graph, cotangent = nc.trace(program, nc.f32[("N", *shape[1:])]), normal(*shape, seed=1)
    backward = nc.compile(nc.vjp(graph), target)
    pair = [nc.compile(half, target) for half in nc.vjp_pair(graph)]
    for kind, x in hard_data(*shape).items():
        expected = torch_vjp(formula, [double(x)], [double(cotangent)])[0].detach().numpy()
        unit = np.sqrt(np.mean(expected**2))  # gradients scale as 1 / x, so compare relatively
        for got in backward(x, cotangent), pair[1](x, *pair[0](x)[1:], cotangent):
            assert np.all(abs(got - expected) <= 1e-5 * (unit + abs(expected)) + 1e-44), kind


def test_parameter_gradients_over_a_million_rows(target):
    graph = nc.vjp(nc.trace(nc.layer_norm, nc.f32["N", 2], nc.f32[2], nc.f32[2], eps=0.0))
    x, ones = np.tile(np.float32([3, 1]), (1_000_000, 1)), np.ones(2, np.float32)
    _, grad_gamma, grad_beta = run(graph, x, ones, ones, np.full_like(x, 0.1), target=target)
    np.testing.assert_allclose([grad_gamma, grad_beta], [[1e5, -1e5], [1e5, 1e5]], rtol=3e-6)


def test_all_gradients_come_from_one_pass_over_the_data():
    (plan,) = schedule(nc.vjp(CATALOG["layer"].graph())).plans
    assert sum(any(view.storage.name == "x" for view in step.loads) for step in plan.passes) == 1


@pytest.mark.parametrize("program", [nc.layer_norm, nc.batch_norm_train])
def test_an_empty_batch_has_zero_parameter_gradients(program, target):
    graph = nc.vjp(nc.trace(program, nc.f32["N", 3], nc.f32[3], nc.f32[3], eps=0.0))
    arrays = normal(0, 3), normal(3), normal(3), normal(0, 3)
    for results in run(graph, *arrays, target=target), nc.interpret(graph, *arrays):
        assert [y.tolist() for y in results] == [[], [0] * 3, [0] * 3]


def test_higher_derivatives(target):
    def f(t):
        return nc.layer_norm(t * np.array([1.0, 0]), np.array([1.0, 2]), eps=0.25).sum()

    second = nc.grad(nc.grad(f), target=target)
    assert second(0.7) == pytest.approx(0.7749142, abs=1e-7)
    assert nc.grad(second, target=target)(0.7) == pytest.approx(-0.7132480, abs=1e-7)


def test_a_constant_derivative_is_a_fresh_array(target):
    first = nc.grad(nc.trace(lambda x: (x * x).sum(), nc.f32["N"]))
    assert (
        run(nc.vjp(first), normal(3), np.ones(3, np.float32), target=target)[0].tolist() == [2] * 3
    )


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: nc.maximum(x, 1), [0, 0.5, 0.5, 1]),
        (lambda x: nc.minimum(1, x), [1, 0.5, 0.5, 0]),
        (lambda x: nc.max(x * (2 - x)) + nc.min(abs(x - 1) + x), [0, 1 / 3, 1 / 3, 0]),
        (lambda x: nc.max(nc.where(x < 2, x, 0)), [0, 0.5, 0.5, 0]),
        (nc.abs, [0, 1, 1, 1]),
        (lambda x: nc.clip(x, 0, 1), [1, 1, 1, 0]),
        (lambda x: x * nc.stop_gradient(x), [0, 1, 1, 2]),
        (lambda x: x**0 + x**3, [0, 3, 3, 12]),
    ],
)
def test_ties(function, expected, target):
    gradient = nc.grad(lambda x: function(x).sum(), target=target)
    assert_accurate(gradient(np.float32([0, 1, 1, 2])), expected)


def test_grad_inside_a_program_holds_captured_tensors_constant():
    @nc.jit
    def program(x):
        return nc.grad(lambda y: (x * y * y).sum())(x)

    assert program(np.float32([3])).tolist() == [18]
    assert nc.grad(lambda x, c: (x * c).sum(), wrt="c")(np.ones(3), 2.0) == 3


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_satisfy_the_adjoint_identity_and_finite_differences(seed):
    graph = random_graph(seed, [nc.f64])
    inputs = sample_inputs(graph, {"N": 2, "M": 3}, np.random.default_rng(seed))
    tangents, count = noise_like(inputs, 1), len(graph.outputs)
    pushed = run(nc.jvp(graph), *inputs, *tangents)[count:]
    cotangents = noise_like(pushed, 9)
    pulled = run(nc.vjp(graph), *inputs, *cotangents)

    def inner(first, second):
        return sum(np.vdot(a, b) for a, b in zip(first, second, strict=True))

    def moved(step):
        directions = iter(tangents)
        arrays = [x if x.dtype == bool else x + step * next(directions) for x in inputs]
        return inner(
            [y for y in as_tuple(nc.interpret(graph, *arrays)) if y.dtype != bool], cotangents
        )

    slope = inner(pushed, cotangents)
    assert slope == pytest.approx(inner(tangents, pulled), rel=1e-9, abs=1e-9)
    if "stop_gradient" not in str(graph):
        assert slope == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-5, abs=1e-5)


def test_bad_input():
    graph = CATALOG["rms"].graph()
    with pytest.raises(nc.ArgumentError, match=r"among \['x', 'gamma'\]; got 'gama'"):
        nc.vjp(graph, wrt=["x", "gama"])
    with pytest.raises(
        nc.ShapeError, match=r"grad_y must be f32\[N, 5, 8\], got shape \(2, 5, 8\)"
    ):
        run(nc.vjp(graph), normal(3, 5, 8), normal(8), normal(2, 5, 8))
    with pytest.raises(nc.ShapeError, match=r"one float scalar, got f32\[3\]"):
        nc.grad(lambda x: x)(normal(3))


def test_training_with_a_users_norm_lowers_the_loss():
    losses = train_network.main()
    assert losses[-1] < losses[0] / 3


@pytest.mark.parametrize("scale", [1, 1e30])
def test_the_maximum_of_a_rounded_value_keeps_its_tie(scale, target, tiny_blocks):
    graph = nc.vjp(nc.trace(lambda x, w: (x * w + 0.1).max(0), nc.f32["N", 6], nc.f32[6]))
    x, w = normal(40, 6) * np.float32(scale), normal(6)
    grad_x, _ = run(graph, x, w, np.full(6, scale, np.float32), target=target)
    np.testing.assert_allclose(
        grad_x, (np.arange(40)[:, None] == (x * w).argmax(0)) * w * scale, rtol=1e-6
    )


def test_an_inner_gradient_at_a_fixed_point_sees_the_outer_variable():
    assert nc.grad(lambda a: nc.grad(lambda b: a * a * b)(2.0))(3) == 6


def test_norm_and_std_have_a_finite_gradient_at_zero():
    unit = nc.grad(lambda x: (x / np.maximum(np.linalg.norm(x), 0.5)).sum())
    scores = nc.grad(lambda x: ((x - x.mean()) / (x.std() + 0.5) * np.arange(3)).sum())
    assert (unit(np.zeros(3)).tolist(), scores(np.ones(3)).tolist()) == ([2, 2, 2], [-2, 0, 2])


def test_the_second_derivative_of_a_power_whose_exponent_is_zero(target):
    def f(x):
        return (x + 2) ** x

    expected, zero, one = float(mpmath.diff(f, 0, 2)), np.zeros(()), np.ones(())
    graph = nc.trace(f, nc.f64[()])
    assert nc.grad(nc.grad(f), target=target)(0.0) == pytest.approx(expected, 1e-12)
    twice = run(nc.jvp(nc.jvp(graph), "x"), zero, one, one, target=target)
    assert twice[-1] == pytest.approx(expected, 1e-12)
    box = nc.bounds.enclose_differentials(graph, zero, left=one, right=one).second
    assert box.lo <= expected <= box.hi < box.lo + 1e-9
    assert nc.grad(lambda x, y: x**y, "x", target=target)(zero, zero) == 0
