"""Machine code at real sizes: totals of row statistics, long programs, layouts and calls."""

import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch

import normc as nc
from catalog import CATALOG
from normc_codegen import machine
from normc_codegen.targets.native.segments import loops_text
from support import assert_accurate, double, normal, on, rms, standardized


@pytest.mark.parametrize("rows", [33, 100, 4100])
def test_a_total_of_row_statistics(rows, target):
    def program(x):
        s = np.sqrt(np.mean(x * x, -1, keepdims=True))
        return x / s, s.mean()

    for x in np.ones((rows, 64), np.float32), normal(rows, 64):
        for got, expected in zip(
            nc.jit(program, target=target)(x), program(np.float64(x)), strict=True
        ):
            assert_accurate(got, expected)


@pytest.mark.parametrize("rows", [33, 100, 4100])
def test_the_gradient_by_a_scalar_gain(rows, target):
    graph = nc.vjp(nc.trace(lambda x, g: g * nc.rms_norm(x), nc.f32["N", 64], nc.f32[()]), "g")
    ones = np.ones((rows, 64), np.float32)
    got = nc.compile(graph, target)(ones, np.float32(1), ones)
    assert_accurate(got, rows * 64 / np.sqrt(1 + 1e-5))


def chained_norms(x, c, count, norm=nc.layer_norm):
    for _ in range(count):
        x = norm(x + x * x * c)
    return x


def sinkhorn(x, weights, count):
    for _ in range(count):
        x = x / x.sum(-1, keepdims=True)
        x = x / x.sum(-2, keepdims=True)
    return (x * weights).sum()


def test_fifty_chained_norms(target):
    x, c = normal(70, 96), normal(96) / 100
    expected = chained_norms(double(x), double(c), 50, lambda x: standardized(x, -1))
    assert_accurate(nc.jit(chained_norms, target=target)(x, c, 50), expected, 1e-4)


def test_the_gradient_of_twenty_sinkhorn_steps(target):
    x, weights = np.exp(normal(300, 4, 4)), normal(300, 4, 4, seed=1)
    expected = torch.func.grad(sinkhorn)(double(x), double(weights), 20)
    assert_accurate(nc.grad(sinkhorn, "x", target=target)(x, weights, 20), expected)


def each_normalized(*arrays):
    return [nc.rms_norm(x) for x in arrays]


def test_three_hundred_inputs_and_outputs(target):
    arrays = [normal(5, seed=seed) for seed in range(300)]
    for y, x in zip(nc.jit(each_normalized, target=target)(*arrays), arrays, strict=True):
        assert_accurate(y, rms(double(x)))


@pytest.mark.parametrize(
    "graph_of",
    [
        lambda n: nc.trace(chained_norms, nc.f32["N", 96], nc.f32[96], n),
        lambda n: nc.grad(nc.trace(sinkhorn, *[nc.f32["N", 4, 4]] * 2, n), "x"),
        lambda n: nc.trace(each_normalized, *[nc.f32["N", 8]] * n),
    ],
    ids=["chained norms", "Sinkhorn", "many outputs"],
)
def test_loops_grow_in_step_with_the_graph(graph_of):
    short, long = (loops_text(graph_of(count)).count("\n") for count in (30, 60))
    assert long < 2.3 * short


LAYOUTS = {
    "slice": lambda x: np.concatenate([x, x], -1)[..., 1 : 1 + x.shape[-1]],
    "rows apart": lambda x: np.repeat(x, 2, 0)[::2],
    "columns apart": lambda x: np.repeat(x, 5, -1)[..., ::5],
    "reversed": np.flip,
    "repeated": lambda x: np.broadcast_to(x[:1], x.shape),
    "Fortran order": np.asfortranarray,
    "channels last": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("program", "shape", "axes"),
    [
        (nc.layer_norm, (300, 1030), -1),
        (nc.layer_norm, (1024, 513), -1),
        (nc.instance_norm, (3, 70, 33, 35), (2, 3)),
        (nc.batch_norm_train, (9, 24, 33, 35), (0, 2, 3)),
    ],
)
def test_an_input_is_read_where_it_lies(program, shape, axes, layout):
    x, program = LAYOUTS[layout](normal(*shape) + 50), on("native", program)
    y = program(x)
    assert_accurate(y, standardized(double(x), axes))
    if layout != "repeated":
        assert y.strides == (x + 1).strides
    del y
    tracemalloc.start()
    y = program(x)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - kept < y.nbytes / 10, "the input was copied"


def test_inputs_whose_orders_differ():
    x, y = normal(4, 3, 50, 70), normal(4, 3, 50, 70, seed=1)
    last, repeated = LAYOUTS["channels last"](x), np.broadcast_to(y[:1, :1], y.shape)
    add = nc.jit(lambda a, b: a + b, target="native")
    for a, b in (last, y), (y, last), (np.asfortranarray(y), last), (repeated, last):
        np.testing.assert_array_equal(add(a, b), a + b)
    assert add(last, y).flags.c_contiguous
    assert add(repeated, last).strides == last.strides


def test_a_field_of_a_record_array():
    records = np.zeros((40, 50), "u1, f4")
    records["f1"] = x = normal(40, 50)
    np.testing.assert_array_equal(
        on("native", nc.rms_norm)(records["f1"]), on("native", nc.rms_norm)(x)
    )


def test_a_repeated_call_still_checks_its_arguments():
    kernel = nc.compile(nc.trace(nc.l2_normalize, nc.f32["N", 2], nc.f32[()]), "native")
    x, eps = np.float32([[3, 4], [4, 3]]), np.array(0, np.float32)
    for given in x, x, x.T, x[::-1], x[:1], pickle.loads(pickle.dumps(x)), x.view(np.recarray):
        np.testing.assert_allclose(kernel(given, eps), given / 5, 1e-6)
    kernel(x, eps)
    for arguments in (x.view(np.int32), eps), (np.ma.array(x), eps), (x,), (x, eps, eps):
        with pytest.raises(nc.DTypeError):
            kernel(*arguments)
    with pytest.raises(nc.DTypeError, match=r"by name must be \['eps'\], got \['epsilon'\]"):
        kernel(x, epsilon=eps)
    eps[...], before = -1, x.copy()
    for out in None, x:
        with pytest.raises(nc.ArgumentError, match="eps must be finite and not negative"):
            kernel(x, eps, out=out)
    np.testing.assert_array_equal(x, before)


def test_which_calls_default_to_machine_code():
    x, graph = normal(2, 8), nc.trace(nc.rms_norm, nc.f32[8])
    assert nc.layer_norm.kernel(x).target == nc.jit(lambda x: x + 1).kernel(x).target == "native"
    assert (nc.compile(graph).target, nc.compile(graph, "auto").target) == ("numpy", "native")
    assert nc.compile(graph, "native").source == nc.compile(graph).source
    with pytest.raises(nc.ArgumentError, match="numpy, native, auto, got 'numba'"):
        nc.compile(graph, "numba")


@pytest.mark.parametrize("side", [9, 131])
def test_channels_last_group_norm(side, target):
    x, gamma = normal(3, side, side, 12) + np.float32(1e4), normal(12)
    expected = standardized(double(x).reshape(3, -1, 4, 3), (1, 3)).reshape(x.shape) * double(gamma)
    assert_accurate(on(target, nc.group_norm)(x, 4, gamma, channel_axis=-1), expected)
    graph = nc.vjp(
        nc.trace(nc.group_norm, nc.f32["N", "H", "W", 12], 4, nc.f32[12], channel_axis=-1)
    )
    assert nc.check(nc.compile(graph, target), x, gamma, normal(*x.shape, seed=1)).ok


@pytest.mark.parametrize("name", ["layer", "group", "batch stats", "GRN", "masked batch"])
def test_cross_check(name):
    assert (report := nc.check(nc.compile(CATALOG[name].graph(), "native"))).ok, report


@pytest.mark.parametrize("width", [8, 64, 75, 8192])
def test_results_that_bypass_the_cache_have_the_same_bits(width):
    graph = nc.trace(nc.layer_norm, nc.f32["N", width], nc.f32[width])
    usual, bypassing = nc.compile(graph, "native"), nc.compile(graph, "native")
    x, gamma = normal(300_000 // width, width), normal(width)
    assert_accurate(expected := usual(x, gamma), standardized(double(x), -1) * double(gamma))
    memory = np.empty(x.size + 16, np.float32)
    with mock.patch.object(machine, "BYPASS_BYTES", 0):
        for skew in range(16):
            out = memory[skew : skew + x.size].reshape(x.shape)
            np.testing.assert_array_equal(bypassing(x, gamma, out=out), expected)


def test_a_block_that_is_redone_adds_to_its_totals_once():
    graph = nc.vjp(nc.trace(nc.layer_norm, nc.f32["N", 300], nc.f32[300], nc.f32[300]))
    arguments = normal(3000, 300), normal(300), normal(300), normal(3000, 300, seed=1)
    arguments[0][2000] *= 1e30
    assert nc.check(nc.compile(graph, "native"), *arguments).ok


@pytest.mark.parametrize("mean", [1.99, 2.01, 30, 1e5])
@pytest.mark.parametrize(("shape", "axis"), [((50, 4096), -1), ((3, 70000), -1), ((70000, 40), 0)])
def test_two_valued_data_near_and_far_from_the_pivot(shape, axis, mean, target):
    """Equal terms round alike, which is the worst case for a sum."""
    x = np.float32((np.where(normal(*shape) > 0, 1, -1) + mean) * 1.2345)
    assert_accurate(on(target, nc.layer_norm)(x, axis=axis), standardized(double(x), axis))


def test_a_constant_row_whose_squares_overflow_float64():
    np.testing.assert_array_equal(on("native", nc.layer_norm)(np.full((2, 50), 1.1e200)), 0)


def test_samples_of_a_channels_last_batch_do_not_mix(target):
    x, group_norm = normal(80, 48, 48, 64), on(target, nc.group_norm)
    expected = group_norm(x, 8, channel_axis=-1)
    x[0] = np.nan
    np.testing.assert_array_equal(group_norm(x, 8, channel_axis=-1)[1:], expected[1:])


@pytest.mark.parametrize("width", [6, 64, 75, 256, 768])
def test_a_row_has_the_same_bits_whatever_its_neighbours(width):
    layer_norm, x = on("native", nc.layer_norm), normal(200, width)
    expected = np.concatenate([layer_norm(row[None]) for row in x])
    x[3], x[70, 0], x[140] = np.nan, np.inf, x[140] + 1000 * np.eye(width)[0]
    others = np.setdiff1d(range(200), [3, 70, 140])
    np.testing.assert_array_equal(layer_norm(x)[others], expected[others])
