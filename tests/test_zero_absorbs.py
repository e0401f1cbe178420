"""A zero tangent or cotangent contributes zero, and bounds take every piece at a tie."""

import mpmath
import numpy as np
import pytest

import normc as nc
from support import assert_accurate, normal

DTYPES = [np.float32, np.float64]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("program", "x", "expected"),
    [
        (lambda x: np.where(x > 0, np.sqrt(x), 0), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: np.where(x > 0, x * np.log(x), 0), [-1, 0, 1], [0, 0, 1]),
        (lambda x: np.where(x != 0, 1 / x, 0), [0, 2], [0, -0.25]),
        (lambda x: np.where(x < 9, np.exp(x), x), [0, 1e4], [1, 1]),
        (lambda x: np.where(np.isnan(x), 0, np.tanh(x) ** 1.5), [np.nan], [0]),
        (lambda x: np.sqrt(np.maximum(x, 0)) * (x > 0), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: 1 / (1 + np.exp(-x)), [-1e4, 0, 1e4], [0, 0.25, 0]),
        (lambda x: x / (np.sqrt((x * x).sum()) + 1e-6), [0, 0, 0], [1e6] * 3),
    ],
)
def test_an_unused_branch(program, x, expected, dtype, target):
    x = np.array(x, dtype)
    assert_accurate(nc.grad(lambda x: program(x).sum(), target=target)(x), expected)
    graph = nc.trace(program, nc.f64[len(x)] if dtype is np.float64 else nc.f32[len(x)])
    assert_accurate(nc.interpret(nc.vjp(graph), x, np.ones_like(x)), expected)
    forward = nc.compile(nc.jvp(graph), target)
    assert_accurate(forward(x, np.ones_like(x))[1], expected)
    assert not forward(x, np.zeros_like(x))[1].any()


def test_a_derivative_that_is_used_stays_undefined(target):
    gradient = nc.grad(lambda x: np.sqrt(x).sum(), target=target)
    np.testing.assert_array_equal(gradient(np.float32([-1, 0, np.nan])), [np.nan, np.inf, np.nan])


def test_a_second_derivative(target):
    first = nc.grad(lambda x: np.where(x > 0, np.sqrt(x), 0).sum())
    second = nc.grad(lambda x: first(x).sum(), target=target)
    assert_accurate(second(np.float32([-1, 0, 4])), [0, 0, -1 / 32])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 8), (3000, 96), (3, 140_000)])
@pytest.mark.parametrize("program", [nc.layer_norm, nc.rms_norm])
def test_padding_of_nan_leaves_the_gradients_alone(program, shape, dtype, target):
    x, grad = (normal(*shape, dtype=dtype, seed=seed) for seed in range(2))
    gamma, kind = normal(shape[1], dtype=dtype), nc.f64 if dtype is np.float64 else nc.f32
    graph = nc.vjp(nc.trace(program, kind["N", shape[1]], kind[shape[1]]))
    expected_x, expected_gamma = nc.interpret(graph, x[2:], gamma, grad[2:])
    x[0], x[1, 3], grad[:2] = np.nan, np.inf, 0
    grad_x, grad_gamma = nc.compile(graph, target)(x, gamma, grad)
    assert not grad_x[:2].any()
    assert_accurate(grad_x[2:], expected_x)
    np.testing.assert_allclose(grad_gamma, expected_gamma, 1e-4, 1e-3)


def test_padding_of_nan_in_a_matrix_product(target):
    def loss(w, x, valid):
        return np.where(valid[:, None], x @ w, 0).sum()

    x, w, valid = normal(6, 4), normal(4, 3), np.arange(6) < 4
    x[4:] = np.nan
    expected = np.tile(x[:4].astype(float).sum(0)[:, None], 3)
    assert_accurate(nc.grad(loss, "w", target=target)(w, x, valid), expected)
    assert np.isnan(nc.grad(loss, "w", target=target)(w, x, ~valid)).all()


def differentials(program, low, high):
    graph, one = nc.trace(program, nc.f64[1]), np.ones(1)
    box = nc.bounds.Box(low * one, high * one)
    return nc.bounds.enclose_differentials(graph, box, left=one, right=one)


def holds(box, value):
    return box.lo <= value <= box.hi


@pytest.mark.parametrize(
    ("program", "smooth"),
    [
        (
            lambda x: np.clip(x, 0, None) + np.log(1 + np.exp(-abs(x))),
            lambda t: mpmath.log(1 + mpmath.exp(t)),
        ),
        (
            lambda x: np.maximum(x, 0) + np.log(1 + np.exp(-abs(x))),
            lambda t: mpmath.log(1 + mpmath.exp(t)),
        ),
        (lambda x: np.where(x > 0, x, 0) - np.where(x < 0, -x, 0), lambda t: t),
        (lambda x: x * (x > 0) + x * (x < 0), lambda t: t),
        (lambda x: np.sign(x) * abs(x), lambda t: t),
        (lambda x: np.clip(x, 0, 1) + np.clip(x, -1, 0), lambda t: t),
        (lambda x: abs(x) * abs(x), lambda t: t * t),
    ],
)
def test_smooth_functions_spelled_with_kinks(program, smooth):
    found = differentials(program, 0.0, 0.0)
    for box, order in (found.first, 1), (found.second, 2):
        assert holds(box, round(float(mpmath.diff(smooth, 0, order)), 12))


def test_a_box_that_ends_at_a_kink_holds_both_slopes():
    for relu in lambda x: np.maximum(x, 0), lambda x: np.where(x >= 0, x, 0):
        for ends in (0.0, 1.0), (-1.0, 0.0):
            first = differentials(relu, *ends).first
            assert holds(first, 0) and holds(first, 1)
        assert differentials(relu, 0.5, 1.0).first.lo > 0.99


def test_a_maximum_takes_the_slopes_of_its_candidates_alone():
    graph, left = nc.trace(lambda x: x.max(), nc.f64[3]), np.array([1.0, 2, 3])
    for x, slopes in ([0.0, 5, 5], [2, 3]), ([0.0, 5, 1], [2]):
        first = nc.bounds.enclose_differentials(graph, np.array(x), left=left).first
        assert all(holds(first, slope) for slope in slopes)
    assert first.hi - first.lo < 1e-12


def test_a_deviation_that_may_be_zero_stays_small():
    assert nc.bounds.enclose(nc.trace(lambda x: x.std(), nc.f64[3]), np.full(3, 2.0)).hi < 1e-14


def test_bounds_on_a_gradient_hold_its_real_value():
    graph = nc.grad(nc.trace(lambda x: (x / 3).sum() + (x * 0.1 * 0.3).mean(), nc.f64[7]))
    box = nc.bounds.enclose(graph, np.zeros(7))
    with mpmath.workprec(200):
        exact = mpmath.mpf(1) / 3 + mpmath.mpf(0.1) * 0.3 / 7
        assert mpmath.mpf(box.lo[0]) <= exact <= mpmath.mpf(box.hi[0])
    third = nc.bounds.enclose(nc.grad(nc.trace(lambda x: (x / 3).sum(), nc.f64[1])), np.zeros(1))
    assert third.lo[0] <= 1 / 3 < third.hi[0]  # the float lies just below a third


def test_a_derivative_through_a_huge_matrix_product(target):
    graph = nc.jvp(nc.trace(lambda x: nc.rms_norm(x @ np.eye(3, dtype="f4")), nc.f32[2, 3]))
    x, kernel = normal(2, 3), nc.compile(graph, target)
    y, tangent = kernel(x * np.float32(1e30), x)
    assert_accurate(y, x / np.sqrt(np.mean(x.astype(float) ** 2, -1, keepdims=True)))
    assert abs(tangent).max() < 1e-35


def test_a_small_result_is_redone_with_a_large_one(target):
    graph = nc.vjp(nc.trace(lambda x, s: (x * s, s * (s > 0)), nc.f32[4, 3], nc.f32[3]))
    x, s, grad_s = normal(4, 3), np.float32([-1, 1, -1]), np.float32([np.nan, 1, np.inf])
    assert nc.compile(graph, target)(x, s, np.zeros_like(x), grad_s)[1].tolist() == [0, 1, 0]
