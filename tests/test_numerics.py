"""The accuracy contract of docs/numerics.md, on every target."""

import os
import subprocess
import sys

import mpmath
import numpy as np
import pytest

import normc as nc
from support import assert_accurate, double, normal, on, rms, standardized

LADDER = np.float32([70000, 70001, 70002, 70003])
LADDER_NORMED = np.array([-1.3416354, -0.4472118, 0.4472118, 1.3416354])


def hard_data(*shape):
    noise = normal(*shape, dtype=np.float64)
    nearly_constant = np.full(shape, np.float32(1.2345678e12))
    nearly_constant[noise > 2.5] = np.nextafter(nearly_constant.flat[0], np.float32(0))
    kinds = {
        "ordinary": noise,
        "mean 3": noise + 3,
        "mean 1e4": noise + 1e4,
        "mean 1e6": noise + 1e6,
        "two values": np.where(noise > 0, 0.1, 0.3),
        "trend": noise + np.linspace(-1e4, 1e4, noise.size).reshape(shape),
        "constant": noise * 0 + 12345.678,
        "huge constant": noise * 0 + 3e38,
        "nearly constant": nearly_constant,
        "huge": noise * 1e30,
        "tiny": noise * 1e-30,
    }
    return {name: x.astype(np.float32) for name, x in kinds.items()}


def textbook_layer_norm(x):
    centered = x - x.sum(-1)[..., None] / x.shape[-1]
    return centered / np.sqrt((centered * centered).mean(-1, keepdims=True) + 1e-5)


def uncentered_layer_norm(x):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt((x**2).mean(-1, keepdims=True) - mean**2 + 1e-5)


def flattened_layer_norm(x):
    flat = x.T
    return (x - flat.mean(0)[:, None]) * nc.rsqrt(flat.var(0) + 1e-5)[:, None]


@pytest.mark.parametrize(
    "program", [nc.layer_norm, textbook_layer_norm, uncentered_layer_norm, flattened_layer_norm]
)
@pytest.mark.parametrize("shape", [(5, 768), (2, 200_003)])
def test_layer_norm_of_hard_rows(program, shape, target):
    for x in hard_data(*shape).values():
        assert_accurate(on(target, program)(x), standardized(double(x), -1))


@pytest.mark.parametrize("shape", [(40, 3, 50), (300, 3, 700), (100_000, 3)])
def test_batch_norm_of_hard_data(shape, target):
    axes = (0, *range(2, len(shape)))
    for x in hard_data(*shape).values():
        assert_accurate(on(target, nc.batch_norm_train)(x), standardized(double(x), axes))


def test_rms_norm_of_hard_rows(target):
    for x in hard_data(5, 768).values():
        assert_accurate(on(target, nc.rms_norm)(x, eps=0.0), rms(double(x), 0))


def test_one_very_long_row(target):
    x = normal(1, 2**24)
    assert_accurate(on(target, nc.layer_norm)(x), standardized(double(x), -1))


@pytest.mark.parametrize("offset", [0, 1e9, 1e15])
def test_float64_against_mpmath(offset, target):
    x = normal(50, dtype=np.float64) + offset
    with mpmath.workprec(200):
        mean = mpmath.fsum(x) / 50
        root = mpmath.sqrt(mpmath.fsum((v - mean) ** 2 for v in x.tolist()) / 50 + 1e-5)
        expected = [float((v - mean) / root) for v in x.tolist()]
    assert_accurate(on(target, nc.layer_norm)(x), expected)
    assert_accurate(nc.interpret(nc.trace(textbook_layer_norm, nc.f64[50]), x), expected)


@pytest.mark.parametrize(("shape", "channel_axis"), [((1, 1, 4), 1), ((1, 4, 1), -1)])
def test_large_mean(shape, channel_axis, target):
    x = LADDER.reshape(shape)
    assert_accurate(on(target, nc.layer_norm)(LADDER), LADDER_NORMED)
    for program, groups in (nc.group_norm, [1]), (nc.instance_norm, []), (nc.batch_norm_train, []):
        y = on(target, program)(x, *groups, channel_axis=channel_axis)
        assert_accurate(y.ravel(), LADDER_NORMED)


def test_a_constant_row_gives_beta(target):
    gamma, beta = normal(768), normal(768, seed=1)
    y = on(target, nc.layer_norm)(np.full((2, 768), 12345.678, np.float32), gamma, beta)
    np.testing.assert_array_equal(y, [beta, beta])


def test_sums_down_a_leading_axis(target):
    for row in [100, -100], [0.1, 12345.678]:
        x = np.tile(np.float32(row), (1_000_000, 1))
        _, mean, var = on(target, nc.batch_norm_train_stats)(x)
        np.testing.assert_array_equal([mean, var], [x[0], [0, 0]])
        assert_accurate(on(target, column_means)(x), x[0])


def column_means(x):
    return x.mean(0)


def test_half_precision(target):
    y = on(target, nc.rms_norm)(np.float16([300, -300]))
    assert (y.dtype, y.tolist()) == (np.float16, [1, -1])
    y, mean, var = on(target, nc.batch_norm_train_stats)(np.float16([[300], [-300]]))
    assert (y.dtype, mean.dtype, var.dtype, var[0]) == (np.float16, np.float32, np.float32, 90000)


def test_eps_below_the_types_range(target):
    assert on(target, nc.l2_normalize)(np.float16([0, 0])).tolist() == [0, 0]
    assert on(target, nc.l2_normalize)(np.float32([0, 0]), 1e-60).tolist() == [0, 0]
    assert on(target, nc.l2_normalize)(np.float32([0, 0]), np.array(1e-60)).tolist() == [0, 0]


def test_range_and_place_of_eps(target):
    l2 = on(target, nc.l2_normalize)
    assert_accurate(l2(np.float32([1e30, -1e30])), [0.7071068, -0.7071068])
    assert_accurate(l2(np.float32([3e-7, 4e-7])), [0.2683282, 0.3577709])


def test_intermediates_may_leave_float32s_range(target):
    def scaled(x):
        return (x * x * x + x) / (x * x + 1)

    assert_accurate(nc.jit(scaled, target=target)(np.float32([1e30, 2])), [1e30, 2])


def test_stored_variance_is_clamped_but_nan_shows(target):
    x, zeros = np.ones((1, 3), np.float32), np.zeros(3, np.float32)
    y = on(target, nc.batch_norm_eval)(x, None, None, zeros, np.float32([-1, 0, np.nan]))
    np.testing.assert_allclose(y, [[1e-5**-0.5, 1e-5**-0.5, np.nan]], rtol=1e-6)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("program", [nc.layer_norm, nc.rms_norm])
def test_one_bad_row_leaves_the_others_untouched(program, poison, target):
    x = normal(9, 768)
    clean = on(target, program)(x)
    x[4, 5] = poison
    y = on(target, program)(x)
    assert np.isnan(y[4, 5])
    np.testing.assert_array_equal(np.delete(y, 4, 0), np.delete(clean, 4, 0))


def test_an_empty_batch(target):
    images = np.zeros((0, 4, 3, 3), np.float32)
    assert on(target, nc.layer_norm)(np.zeros((0, 768), np.float32)).shape == (0, 768)
    for program, groups in (nc.group_norm, [2]), (nc.instance_norm, []), (nc.batch_norm_train, []):
        assert on(target, program)(images, *groups).shape == images.shape
    with pytest.raises(nc.ShapeError, match="empty"):
        on(target, nc.batch_norm_train_stats)(images)


def test_an_empty_normalized_axis(target):
    x = np.zeros((4, 0), np.float32)
    with pytest.raises(nc.ShapeError, match=r"layer_norm: x .* shape \[4, 0\]"):
        on(target, nc.layer_norm)(x)
    kernel = nc.compile(nc.trace(nc.l2_normalize, nc.f32["N", "D"]), target)
    for run in kernel, lambda x: nc.interpret(kernel.graph, x):
        with pytest.raises(nc.ShapeError, match="D empty"):
            run(x)


def test_one_element_per_channel(target):
    beta = normal(3)
    np.testing.assert_array_equal(on(target, nc.batch_norm_train)(normal(1, 3), beta, beta), [beta])


def test_only_a_literal_one_broadcasts():
    with pytest.raises(nc.ShapeError, match=r"\[N, 5\].*\[M, 5\].*only a literal 1"):
        nc.trace(lambda a, b: a + b, nc.f32["N", 5], nc.f32["M", 5])


def test_constant_and_pass_through_outputs_are_fresh(target):
    graph = nc.trace(lambda x: (x, x, np.ones_like(x) * 2, np.float32([1, 2])), nc.f32["N", 2])
    kernel, x = nc.compile(graph, target), normal(3, 2)
    for run in kernel, lambda x: nc.interpret(graph, x):
        arrays = [x, *run(x), *run(x)]
        assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
        assert [a.tolist() for a in arrays[1:5]] == [x.tolist(), x.tolist(), [[2, 2]] * 3, [1, 2]]
        assert all(a.flags.writeable for a in arrays)


def test_ordinary_arguments(target):
    layer_norm, x, gamma = on(target, nc.layer_norm), normal(6, 8), normal(8)
    frozen = x.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for same in (
        x[::-1, ::-1].copy()[::-1, ::-1],
        x.astype(">f4"),
        frozen,
        unaligned,
    ):
        np.testing.assert_array_equal(layer_norm(same, gamma), layer_norm(x, gamma), strict=True)
    # Machine code follows the order in memory, and with it the order of each sum changes.
    assert_accurate(
        layer_norm(np.asfortranarray(x), gamma), standardized(double(x), -1) * double(gamma)
    )
    for same in gamma.astype(np.float64), gamma.tolist(), tuple(gamma.tolist()):
        np.testing.assert_array_equal(layer_norm(x, same), layer_norm(x, gamma), strict=True)
    for whole in [[1, 2, 4]], np.int8([[1, 2, 4]]):
        np.testing.assert_array_equal(
            layer_norm(whole), layer_norm(np.array([[1.0, 2, 4]])), strict=True
        )


@pytest.mark.parametrize(
    ("x", "reason"),
    [(np.ma.array(np.float32([1, 2]), mask=[0, 1]), "mask"), (np.complex64([1, 2j]), "complex64")],
)
def test_masks_and_imaginary_parts_are_never_dropped(x, reason, target):
    kernel = nc.compile(nc.trace(nc.rms_norm, nc.f32[2]), target)
    for run in on(target, nc.rms_norm), kernel, lambda x: nc.interpret(kernel.graph, x):
        with pytest.raises(nc.DTypeError, match=reason):
            run(x)


BITS = """
import hashlib, os, sys
if sys.argv[2] == "1" and hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy as np, normc as nc
x = np.random.default_rng(0).standard_normal((70, 20000))
layer, batch = (nc.jit(p, target=sys.argv[1]) for p in (nc.layer_norm, nc.batch_norm_train))
narrow = x.astype(np.float32).reshape(-1, 200)
hard = narrow.copy()
hard[5000] *= 1e30  # its block is redone in float64
for y in layer(x), layer(narrow), batch(narrow), layer(hard), batch(hard):
    print(hashlib.sha256(y).hexdigest())
"""


def test_the_thread_count_changes_no_bit(target):
    def digests(threads):
        environment = os.environ | {"OPENBLAS_NUM_THREADS": threads}
        return subprocess.check_output(
            [sys.executable, "-c", BITS, target, threads], env=environment
        )

    assert digests("1") == digests("2")


@pytest.mark.parametrize("length", [4096, 4097, 400_000])
@pytest.mark.parametrize(("rows", "columns"), [((), ()), ((3,), ()), ((2, 3), (5,))])
def test_a_long_matmul_stays_accurate(length, rows, columns, target):
    rng = np.random.default_rng(0)
    a = (1e6 + rng.standard_normal((*rows, length))).astype(np.float32)
    b = np.square(1e6 + rng.standard_normal((length, *columns))).astype(np.float32)
    product = nc.jit(lambda a, b: a @ b, target=target)(a, b)
    assert product.dtype == np.float32
    np.testing.assert_allclose(product, a.astype(np.float64) @ b.astype(np.float64), rtol=1e-5)
