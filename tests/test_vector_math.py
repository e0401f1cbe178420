"""Vector math, masks and half precision in machine code, for each processor. It needs no torch."""

import itertools

import numpy as np
import pytest

import normc as nc
from guard_pages import guarded
from normc_codegen.loops.sweeps import OPCODES
from normc_codegen.targets.numpy.block import UFUNCS
from normc_ir import ops
from normc_ir.core.node import OPS, Family
from support import normal

EDGES = [np.nan, *(x * sign for x in (0.0, 0.5, 1, 1.5, 2, 3, np.inf) for sign in (1, -1))]


def test_each_target_has_every_elementwise_op():
    """The schedule replaces some ops by others, and opens those that have a body."""
    replaced = {ops.cast, ops.retype, ops.stop_gradient, ops.checked_eps, ops.clip, ops.square}
    for op in OPS.values():
        if op.family is Family.ELEMENTWISE and op not in replaced and not op.body:
            assert op in UFUNCS, f"the NumPy target cannot spell {op}"
            assert op in OPCODES, f"the loop IR has no opcode for {op}"


@pytest.mark.parametrize("function", [np.exp, np.log, np.tanh])
def test_elementary_functions(function, processor):
    x = np.arange(0, 2**32, 4099, np.uint32).view(np.float32)
    x = np.concatenate([x, np.float32([0, -0.0, 1, np.inf, -np.inf])])
    kernel = nc.compile(nc.trace(lambda x: function(x), nc.f32["N"]), "native")
    # Apart, so that no overflow sends the ordinary numbers through float64.
    with np.errstate(all="ignore"):
        for part in x[(abs(x) < 80) & (abs(x) > 1e-3)], x[abs(x) > 1e-3], x:
            np.testing.assert_allclose(
                kernel(part), function(part.astype(float)).astype("f4"), rtol=4e-7, atol=2e-45
            )


@pytest.mark.parametrize("function", [np.exp, np.log, np.tanh])
def test_elementary_functions_in_float64(function, processor):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 2**64, 100_000, np.uint64).view(np.float64)
    spans = [rng.uniform(-size, size, 100_000) for size in (1e-5, 2, 25, 750)]
    x = np.concatenate([anywhere, *spans, 1 + spans[0], EDGES, [5e-324, 709.78, 709.79, -745.1]])
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.longdouble)).astype(np.float64)
    got = nc.jit(lambda x: function(x), target="native")(x)
    np.testing.assert_allclose(got, expected, rtol=7e-16, atol=5e-324)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementary_sign_and_power_at_their_edges(dtype, processor):
    kernel = nc.jit(lambda x, y: (x**y, np.sign(x)), target="native")
    # A pair at a time, so that one that overflows sends no other through float64.
    for pair in itertools.product([*EDGES, 2**23 + 1, -(2**24), 1e-40], repeat=2):
        x, y = dtype(pair)[:, None]
        with np.errstate(all="ignore"):
            expected = np.power(np.longdouble(x), np.longdouble(y)).astype(dtype), np.sign(x)
        for got, exact in zip(kernel(x, y), expected, strict=True):
            np.testing.assert_allclose(got, exact, rtol=np.finfo(dtype).eps, err_msg=str(pair))
            assert np.isnan(exact) or np.signbit(got) == np.signbit(exact), pair


def test_elementary_power_is_rounded_once(processor):
    rng = np.random.default_rng(0)
    x = np.exp(rng.uniform(-80, 80, 200_000)).astype(np.float32)
    y = (rng.uniform(-80, 80, x.size) / np.log(x, dtype=float)).astype(np.float32)
    kernel = nc.compile(nc.trace(lambda x, y: x**y, nc.f32["N"], nc.f32["N"]), "native")
    np.testing.assert_allclose(kernel(x, y), np.power(x, y, dtype=float), rtol=6e-8)


def test_an_exp_too_small_for_float32_still_counts(processor):
    product = nc.jit(lambda x, y: np.exp(x) * np.exp(y), target="native")
    for size in 90, 120, 700:
        np.testing.assert_allclose(product(np.float32([-size]), np.float32([size])), 1, 1e-6)


@pytest.mark.parametrize("dtype", [nc.f16, nc.bf16])
def test_half_precision_rounds_as_numpy_does(dtype, processor):
    x = np.arange(0, 2**32, 2**11, np.uint32).view(np.float32)
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    narrow, widen = (
        nc.jit(lambda x, to=to: x.astype(to), target="native") for to in (dtype, nc.f32)
    )
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(narrow(x).astype(float), x.astype(dtype).astype(float))
        np.testing.assert_array_equal(widen(every), every.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponent", [-1.5, 1.5, 2.5])
def test_a_power_by_halves(exponent, dtype, processor):
    x = dtype([*EDGES, 1e-10, 7e9, 0.3])
    with np.errstate(all="ignore"):
        expected = np.power(np.float64(x), np.full(x.shape, exponent)).astype(dtype)
    got = nc.jit(lambda x: x**exponent, target="native")(x)
    np.testing.assert_allclose(got, expected, rtol=3 * np.finfo(dtype).eps)
    assert not np.signbit(got[~np.isnan(got)]).any()


def test_float64_rounds_to_float16_only_once(processor):
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (halves[1:] + halves[:-1]) / 2
    x = np.concatenate([ties, ties * (1 + 1e-12), -ties * (1 - 1e-12), EDGES, [1e300, 1e-300]])
    with np.errstate(all="ignore"):
        expected = x.astype(np.float16)
    np.testing.assert_array_equal(nc.jit(lambda x: x.astype(nc.f16), target="native")(x), expected)


@pytest.mark.parametrize("at_end", [True, False])
@pytest.mark.parametrize("dtype", [nc.f32, nc.f16])
def test_rows_of_every_length_stay_within_their_arrays(dtype, at_end, processor):
    def program(x, gamma):
        return nc.layer_norm(x, gamma), x.max(-1), x.min(-1), x.sum(0), x > 0

    kernel = nc.compile(nc.trace(program, dtype["N", "M"], dtype["M"]), "native")
    for length in range(1, 100):
        x, gamma = (normal(*shape, seed=length).astype(dtype) for shape in [(35, length), [length]])
        expected = nc.interpret(kernel.graph, x, gamma)
        out = tuple(guarded(np.zeros_like(y), at_end) for y in expected)
        kernel(guarded(x, at_end), guarded(gamma, at_end), out=out)
        for y, exact in zip(out, expected, strict=True):
            np.testing.assert_allclose(y, exact, rtol=2 * np.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("step", [-4, -1, 2, 3, 7])
def test_strided_rows_stay_within_their_arrays(step, processor):
    kernel = nc.compile(nc.trace(lambda x: (x * 2, x.max()), nc.f32["N"]), "native")
    for length, at_end in itertools.product([1, 31, 32, 64, 65], [True, False]):
        x = guarded(normal((length - 1) * abs(step) + 1), at_end)[::step]
        doubled, highest = kernel(x)
        assert (doubled.tolist(), highest) == ((x * 2).tolist(), x.max())


def test_masks_and_zeros_cause_no_redo(processor):
    def program(x):
        return np.exp(x), np.maximum(x, 0) ** 1.7

    kernel = nc.compile(nc.trace(program, nc.f32["N"]), "native")
    results = kernel(np.float32([0, -200, -1e30, -np.inf]))
    np.testing.assert_array_equal(results, [[1, 0, 0, 0], [0, 0, 0, 0]])
    assert not kernel.function.has_fallback


def test_only_a_row_in_doubt_causes_a_redo(processor):
    kernel = nc.compile(nc.trace(nc.layer_norm, nc.f32["N", 3]), "native")
    kernel(np.float32([[1, 2, 3], [0, 0, 0], [7e4, 7e4, 7e4], [1e-30, 0, 0]]))
    assert not kernel.function.has_fallback
    kernel(np.float32([[1e30, 2, 3]]))
    assert kernel.function.has_fallback


def test_results_too_small_for_float16_cause_no_redo(processor):
    kernel = nc.compile(nc.trace(lambda x: x * 1e-3, nc.f16["N"]), "native")
    x = np.geomspace(1e-6, 1, 99).astype(np.float16)
    np.testing.assert_array_equal(kernel(x), (np.float32(x) * np.float32(1e-3)).astype(np.float16))
    assert not kernel.function.has_fallback


@pytest.mark.parametrize("length", ["N", 5])
def test_lanes_past_the_end_of_a_row_cause_no_redo(length, processor):
    kernel = nc.compile(nc.trace(lambda x: nc.exp(x - 200), nc.f32[length]), "native")
    np.testing.assert_array_equal(kernel(np.full(5, 200, np.float32)), 1)
    assert not kernel.function.has_fallback


@pytest.mark.parametrize("width", [5, 37])
def test_masked_lanes_of_a_literal_length_cause_no_redo(width, processor):
    def pooled(x, g):
        return np.mean(np.maximum(x, 1e-3) ** (2 + abs(g)), 0) / abs(x).max(0)

    kernel = nc.compile(nc.vjp(nc.trace(pooled, nc.f32[100, width], nc.f32[width])), "native")
    kernel(normal(100, width), normal(width), normal(width))
    assert not kernel.function.has_fallback
