"""A norm meets the contract however it is spelled, at any scale, against mpmath."""

import random

import mpmath
import numpy as np
import pytest

import normc as nc
from support import assert_accurate, normal

F32 = np.float32
EPS = 1e-5


def total(x):
    return x.sum(-1, keepdims=True)


# Each gives the average of x with weights w, which are 0 or 1 unless `weighted`.
AVERAGES = {
    "product": lambda x, w: total(x * w) / total(w),
    "reciprocal": lambda x, w: total(w * x) * (1 / total(w)),
    "normalized weights": lambda x, w: total(x * (w / total(w))),
    "means": lambda x, w: (x * w).mean(-1, keepdims=True) / w.mean(-1, keepdims=True),
    "where": lambda x, w: total(np.where(w > 0, x * w, 0)) / np.maximum(total(w), 1e-9),
    "mixed": lambda x, w: 0.25 * (total(x * w) / total(w)) + 0.75 * total(x * (w / total(w))),
    "turned": lambda x, w: ((x * w).T.sum(0) / w.T.sum(0))[:, None],
}
DEVIATIONS = [
    lambda average, x, m, w: np.sqrt(average((x - m) ** 2, w) + EPS),
    lambda average, x, m, w: np.sqrt(average(np.square(m - x), w) + EPS),
    lambda average, x, m, w: (average((x - m) * (x - m), w) + EPS) ** 0.5,
]
FORMS = [
    lambda x, m, s, g: (x - m) / s * g + g,
    lambda x, m, s, g: g + g * ((1 / s) * (x - m)),
    lambda x, m, s, g: (x * (1 / s) + (-m * (1 / s))) * g + g,
    lambda x, m, s, g: x * (g / s) + (g - m * (g / s)),
    lambda x, m, s, g: (x / s - m / s + 1) * g,
    lambda x, m, s, g: g - (m - x) * g / s,
]


def hard_rows(width, rng):
    noise = rng.standard_normal(width)
    rows = [noise, noise + 10, noise + 300, noise * 0.01 - 5, np.round(noise) + 70000, noise + 1e6]
    rows += [noise * 0 + 100000.1, noise * 0, noise * 1e30, noise * 1e-30, noise * 1e20 + 1e24]
    return F32(rows)


def reference(x, weights, gamma):
    with mpmath.workprec(300):
        results = []
        for row, w in zip(x.tolist(), weights.tolist(), strict=True):
            mean = mpmath.fdot(row, w) / mpmath.fsum(w)
            centered = [value - mean for value in row]
            root = mpmath.sqrt(mpmath.fdot([c * c for c in centered], w) / mpmath.fsum(w) + EPS)
            results.append([float(c / root) for c in centered])
    return np.array(results) * gamma + gamma


@pytest.mark.parametrize("seed", range(42))
def test_a_random_spelling_of_one_norm(seed, target):
    choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
    average, form = [*AVERAGES.values()][seed % 7], FORMS[seed % 6]
    inner, deviation = choose([*AVERAGES.values()]), choose(DEVIATIONS)

    def program(x, w, gamma):
        mean = average(x, w)
        return form(x, mean, deviation(inner, x, mean, w), gamma)

    x = hard_rows(width := choose([3, 7, 40, 300]), rng)
    weights = F32(rng.random(x.shape) + 0.1 if seed % 2 else rng.random(x.shape) < 0.7)
    weights[:, 0] = 1
    gamma = F32(1 + 0.1 * rng.standard_normal(width))
    got = nc.jit(program, target=target)(x, weights, gamma)
    assert_accurate(got, reference(x, weights, gamma))


def masked_norm(x, m, axis=-1):
    count = m.sum(axis, keepdims=True)
    centered = (x - (x * m).sum(axis, keepdims=True) / count) * m
    return centered / np.sqrt((centered * centered).sum(axis, keepdims=True) / count + EPS)


def folded(x):
    inverse = 1 / np.sqrt(x.var(-1, keepdims=True) + EPS)
    return x * inverse + (-x.mean(-1, keepdims=True) * inverse)


def test_masked_and_folded_means(target):
    masked = nc.jit(masked_norm, target=target)
    assert masked(np.full(7, 100000.1, F32), np.ones(7, F32)).tolist() == [0] * 7
    assert_accurate(
        masked(F32([70000, 70001, 70001]), np.ones(3, F32)), [-1.41418, 0.70709, 0.70709]
    )
    for x in np.full(4, 1e6, F32), np.full(4, 1e30, F32), np.full(4, 1e6):
        assert nc.jit(folded, target=target)(x).tolist() == [0] * 4


@pytest.mark.parametrize(("shape", "axis"), [((3, 200_003), -1), ((70_001, 5), 0), ((900, 300), 0)])
def test_a_masked_mean_across_blocks(shape, axis, target):
    x, m = normal(*shape) + F32(1e5), F32(normal(*shape, seed=1) > -1)
    program = nc.jit(masked_norm, target=target)
    assert_accurate(program(x, m, axis), masked_norm(x.astype(float), m.astype(float), axis))


def test_statistics_that_are_only_subtracted_or_divided_by(target):
    def mean(x, m):
        return total(x * m) / total(m)

    x, m = normal(4, 50) + F32(70000), F32(normal(4, 50, seed=1) > -1)
    for program in (
        lambda x, m: x - mean(x, m),
        lambda x, m: x / np.sqrt(mean((x - mean(x, m)) ** 2, m)),
        lambda x, m: x / np.sqrt(mean((x / 4096 - mean(x / 4096, m)) ** 2, m)),
        lambda x, m: x * m - mean(x, m) * m,
        lambda x, m: x - (x.max(-1, keepdims=True) + x.min(-1, keepdims=True)) / 2,
    ):
        got = nc.jit(program, target=target)(x, m)
        assert_accurate(got, program(x.astype(float), m.astype(float)))


def test_the_gradient_of_a_masked_norm_with_a_large_mean(target):
    x, m, grad = normal(4, 50), F32(normal(4, 50, seed=1) > -1), normal(4, 50, seed=2)
    x = np.round(x * 8) / 8  # so that the offset rounds nothing
    graph = nc.trace(masked_norm, nc.f32[4, 50], nc.f32[4, 50])
    expected = nc.interpret(nc.vjp(graph, "x"), x, m, grad)  # which an offset does not change
    assert_accurate(nc.compile(nc.vjp(graph, "x"), target)(x + F32(1e5), m, grad), expected)
    forward, backward = (nc.compile(g, target) for g in nc.vjp_pair(graph, "x"))
    _, *saved = forward(x + F32(1e5), m)
    assert_accurate(backward(x + F32(1e5), m, *saved, grad), expected)


def test_check_does_not_excuse_a_mean_that_cancels():
    graph = nc.trace(masked_norm, nc.f32[2, 3], nc.f32[2, 3])
    x, m = F32([[70000, 70001, 70001]] * 2), np.ones((2, 3), F32)
    assert nc.check(nc.compile(graph), x, m).ok
    assert not nc.check(masked_norm, x, m, against=graph).ok
    assert not nc.check(folded, x, against=nc.trace(folded, nc.f32[2, 3])).ok


def switchable(x):
    groups = x.reshape(x.shape[0], 4, -1)
    means, variances = groups.mean(-1, keepdims=True), groups.var(-1, keepdims=True)
    mean = means.mean(1, keepdims=True)
    variance = (variances + means**2).mean(1, keepdims=True) - mean**2
    return ((groups - (means + mean) / 2) / np.sqrt(variances + variance)).reshape(x.shape)


SCALE_FREE = {
    "switchable": switchable,
    "rms": lambda x: nc.rms_norm(x, eps=0),
    "layer": lambda x: nc.layer_norm(x, eps=0),
    "batch": lambda x: nc.batch_norm_train(x, eps=0),
    "l2": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
    "z-score": lambda x: (x - x.mean(0)) / x.std(0),
    "cubes": lambda x: x / total(abs(x) ** 3) ** (1 / 3),
    "cosine": lambda x: total(x * abs(x)) / np.sqrt(total(x * x)) / np.sqrt(total(abs(x) ** 2)),
    "masked": lambda x: (x - total(x * (x > 0)) / total(x > 0)) / np.sqrt(total(x * x * (x > 0))),
}


@pytest.mark.parametrize("shape", [(6, 40), (3, 140_000)])
@pytest.mark.parametrize("name", SCALE_FREE)
def test_float64_at_any_scale(name, shape, target):
    x, grad = normal(*shape, dtype=float), normal(*shape, dtype=float, seed=1)
    graph = nc.trace(SCALE_FREE[name], nc.f64[shape])
    forward, backward = nc.compile(graph, target), nc.compile(nc.vjp(graph), target)
    expected = nc.interpret(graph, x)
    grad = grad[:, : expected.shape[1]]
    gradient = nc.interpret(nc.vjp(graph), x, grad)
    for scale in 2.0**664, 2.0**-664, 2.0**1000, 2.0**-900:
        assert_accurate(
            forward(x * scale), expected, 1e-11 if name in ("z-score", "batch") else None
        )
        np.testing.assert_allclose(backward(x * scale, grad) * scale, gradient, 1e-6, 1e-9)


def test_float64_with_eps_at_extreme_scales(target):
    rms, layer = (nc.jit(p, target=target) for p in (nc.rms_norm, nc.layer_norm))
    x = np.array([[3e160, 4e160], [3e-200, 4e-200], [1e300, 1e300], [1.7e308, -1.7e308]])
    expected = [[0.6 * 2**0.5, 0.8 * 2**0.5], x[1] / EPS**0.5, [1, 1], [1, -1]]
    np.testing.assert_allclose(rms(x), expected, 1e-14)
    np.testing.assert_allclose(
        layer(x), [[-1, 1], [-5e-201, 5e-201] / np.sqrt(EPS), [0, 0], [1, -1]]
    )
    kernel = rms.kernel(x)
    np.testing.assert_allclose(kernel(y := x.copy(), out=y), expected, 1e-14)


@pytest.mark.skipif(np.finfo(np.longdouble).maxexp == 1024, reason="NumPy has no wider type here")
def test_the_interpreter_at_extreme_scales():
    graph = nc.trace(SCALE_FREE["rms"], nc.f64[2])
    for scale in 1e200, 1e-200:
        assert_accurate(
            nc.interpret(graph, np.array([3, 4]) * scale), np.array([0.6, 0.8]) * 2**0.5
        )


def test_range_needs_no_floating_point_flag(monkeypatch):
    monkeypatch.setattr(np, "vecdot", np.errstate(all="ignore")(np.vecdot))
    y = nc.jit(nc.l2_normalize, target="numpy")(F32([[1e30, -1e30], [1, 2]]))
    assert_accurate(y, [[0.5**0.5, -(0.5**0.5)], [0.2**0.5, 0.8**0.5]])


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x / x.max(-1, keepdims=True),
        lambda x: x / abs(x).max(-1, keepdims=True) * 255,
        lambda x: (x - x.min(-1, keepdims=True)) / (x.max(-1, keepdims=True) - x.min()),
        lambda x: x / x.sum(-1, keepdims=True) >= 0.5,
        lambda x: (x / x.sum(-1, keepdims=True) * 7).astype(np.float16),
        lambda x: x / 41 == 1,
    ],
)
def test_true_divisions(program, target):
    x = F32([[1, 1 + n, n] for n in range(1, 3000)])
    np.testing.assert_array_equal(nc.jit(program, target=target)(x), program(x), strict=True)


def test_the_gradient_of_log_softmax_on_long_rows(target):
    def log_softmax(x):
        shifted = x - x.max(-1, keepdims=True)
        return shifted - np.log(total(np.exp(shifted)))

    x, grad = normal(2, 150_001), normal(2, 150_001, seed=1)
    gradient = nc.compile(nc.vjp(nc.trace(log_softmax, nc.f32[x.shape])), target)
    for g in grad, np.ones_like(grad), grad + 3:
        wide = g.astype(float)
        assert_accurate(gradient(x, g), wide - np.exp(log_softmax(x.astype(float))) * total(wide))


def by_product(x):
    centered = x - x @ np.ones((x.shape[-1], 1), F32) / x.shape[-1]
    return centered / np.sqrt((centered * centered).mean(-1, keepdims=True) + EPS)


def by_ratio(x):
    mean = x.mean(-1, keepdims=True)
    return (x / mean - 1) * mean / np.sqrt(x.var(-1, keepdims=True) + EPS)


@pytest.mark.parametrize("program", [by_product, by_ratio])
def test_a_mean_by_a_product_or_in_a_ratio(program, target):
    x = F32([[70000, 70001, 70001] * 4, [1e6] * 12, range(1, 13)])
    assert_accurate(nc.jit(program, target=target)(x), reference(x, np.ones_like(x), 1) - 1)


def test_a_huge_constant_row_with_no_variance_in_its_formula(target):
    def program(x):
        centered = x - x.mean(-1, keepdims=True)
        return centered / (abs(centered).mean(-1, keepdims=True) + EPS)

    assert not nc.jit(program, target=target)(np.full((2, 12), 1e30, F32)).any()


def test_the_gradient_of_a_folded_norm(target):
    def divided(x):
        deviation = np.sqrt(x.var(-1, keepdims=True) + EPS)
        return x / deviation - x.mean(-1, keepdims=True) / deviation

    x, grad = normal(4, 16) + F32(1e6), normal(4, 16, seed=1)
    expected = nc.interpret(nc.vjp(nc.trace(nc.layer_norm, nc.f32[4, 16])), x, grad)
    for program in divided, folded:
        kernel = nc.compile(nc.vjp(nc.trace(program, nc.f32["N", 16])), target)
        assert_accurate(kernel(x, grad), expected)


def test_other_spellings_of_a_length_in_float64(target):
    for program in lambda x: x / np.sqrt(x @ x), lambda x: x * np.exp(-0.5 * np.log(total(x * x))):
        for scale in 1e200, 1e-200:
            assert_accurate(nc.jit(program, target=target)(np.array([3, 4]) * scale), [0.6, 0.8])
