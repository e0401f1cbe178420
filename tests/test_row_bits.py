"""A row's bits are its own."""

import platform

import numpy as np
import pytest

import normc as nc
from campaign import built_for
from normc_codegen import machine
from support import normal


def masked(x, gamma):
    valid = (gamma > -1).astype(x.dtype)
    count = valid.sum()
    centered = (x - (x * valid).sum(-1, keepdims=True) / count) * valid
    return centered / np.sqrt((centered * centered).sum(-1, keepdims=True) / count + 1e-5)


def softmax(x, gamma):
    e = np.exp(x * gamma - (x * gamma).max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def gated(x, gamma):
    h = nc.layer_norm(x, gamma)
    return h * nc.sigmoid(h) + x / np.sqrt(x * x + 1)


PROGRAMS = {
    "layer": lambda x, gamma: nc.layer_norm(x, gamma, gamma),
    "rms": nc.rms_norm,
    "norm": lambda x, gamma: np.linalg.norm(x * gamma, axis=-1, keepdims=True),
    "masked": masked,
    "softmax": softmax,
    "gated": gated,
}
WIDTHS = 5, 96, 777, 5000, 150_001
HARD_ROWS = 1e30, 1e-30, 0, np.nan, np.inf


def kernels(name, width, target, dtype=nc.f32):
    """The program and its gradient by x, as functions of x, gamma and a cotangent."""
    graph = nc.trace(PROGRAMS[name], dtype["N", width], dtype[width])
    forward, backward = nc.compile(graph, target), nc.compile(nc.vjp(graph), target)
    columns = 1 if name == "norm" else None
    return (
        lambda x, gamma, grad: forward(x, gamma),
        lambda x, gamma, grad: backward(x, gamma, grad[:, :columns])[0],
    )


def batch(width, dtype=np.float32):
    rows = min(max(200_000 // width, 7), 1500)
    return (
        normal(rows, width, dtype=dtype),
        normal(width, dtype=dtype),
        normal(rows, width, dtype=dtype, seed=1),
    )


def with_hard_rows(x):
    x, scales = x.copy(), HARD_ROWS if x.dtype == np.float32 else (1e200, 1e-200, *HARD_ROWS[2:])
    x[1] += 1e5
    for row, scale in enumerate(scales, 2):
        x[row] *= scale
    return x


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_other_rows_change_no_bit(name, width, target):
    x, gamma, grad = batch(width)
    hard, ordinary = with_hard_rows(x), [0, *range(7, len(x))]
    for run in kernels(name, width, target):
        expected, together = run(x, gamma, grad), run(hard, gamma, grad)
        np.testing.assert_array_equal(together[ordinary], expected[ordinary])
        for row in range(1, 7):
            alone = x.copy()
            alone[row] = hard[row]
            np.testing.assert_array_equal(run(alone, gamma, grad)[row], together[row])
        if target == "native":  # nor do the batch size and the row's place
            for rows in (
                *([row] for row in range(7)),
                [len(x) - 1],
                [6, 0, 2],
                slice(None, None, -1),
            ):
                part = run(np.array(hard[rows]), gamma, np.array(grad[rows]))
                np.testing.assert_array_equal(part, together[rows])


@pytest.mark.parametrize("width", [96, 150_001])
@pytest.mark.parametrize("name", ["layer", "rms", "masked"])
def test_other_rows_change_no_bit_in_float64(name, width, target):
    x, gamma, grad = batch(width, np.float64)
    ordinary = [0, *range(7, len(x))]
    for run in kernels(name, width, target, nc.f64):
        expected, together = run(x, gamma, grad), run(with_hard_rows(x), gamma, grad)
        np.testing.assert_array_equal(together[ordinary], expected[ordinary])


@pytest.mark.parametrize("width", [5, 96, 5000, 150_001])
@pytest.mark.parametrize("name", ["layer", "softmax", "gated"])
def test_the_vector_width_changes_no_bit(name, width, monkeypatch):
    x, gamma, grad = batch(width)
    x = with_hard_rows(x)

    def results(vector_bytes):
        monkeypatch.setattr(machine.Processor, "vector_bytes", vector_bytes)
        return [run(x, gamma, grad) for run in kernels(name, width, "native")]

    for wide, narrow in zip(results(128), results(64), strict=True):
        np.testing.assert_array_equal(wide, narrow)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it builds for an older x86")
def test_an_older_processor_gives_the_same_bits():
    x, gamma, grad = batch(777)
    expected = [run(x, gamma, grad) for run in kernels("gated", 777, "native")]
    with built_for("avx2"):
        got = [run(x, gamma, grad) for run in kernels("gated", 777, "native")]
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("width", [5, 96, 777, 150_001])
@pytest.mark.parametrize("name", ["layer", "rms", "masked", "softmax", "gated"])
def test_a_row_with_no_batch_axis(name, width):
    (x, gamma, _), program = batch(width), nc.jit(PROGRAMS[name], target="native")
    expected = program(x, gamma)[3]
    np.testing.assert_array_equal(program(x[3:4], gamma)[0], expected)
    np.testing.assert_array_equal(program(x[3], gamma), expected)


@pytest.mark.parametrize("channel_axis", [1, -1])
@pytest.mark.parametrize("side", [3, 20, 90])
def test_an_image_has_the_bits_that_it_has_in_a_batch(side, channel_axis):
    x, gamma = np.moveaxis(normal(5, 64, side, side), 1, channel_axis).copy(), normal(64)
    for program in (
        lambda x: nc.group_norm(x, 2, gamma, gamma, channel_axis=channel_axis),
        lambda x: nc.instance_norm(x, gamma, gamma, channel_axis=channel_axis),
    ):
        gradient = nc.grad(lambda x, f=program: np.tanh(f(x)).sum())
        for run in program, gradient:
            np.testing.assert_array_equal(run(x[3:4]), run(x)[3:4])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("width", [100, 4096])
def test_nested_norms_of_a_reshaped_matrix(width, order, target):
    def program(x):
        return nc.layer_norm(nc.rms_norm(x.reshape(x.shape[0], 4, -1)).reshape(x.shape))

    x, _, grad = (np.array(a, order=order) for a in batch(width, np.float64))
    graph = nc.vjp(nc.trace(program, nc.f64["N", width]))
    kernel = nc.compile(graph, target)
    expected = kernel(x, grad)
    np.testing.assert_allclose(expected, nc.interpret(graph, x, grad), 0, 1e-11)
    x[0] = np.nan
    np.testing.assert_array_equal(kernel(x, grad)[1:], expected[1:])
