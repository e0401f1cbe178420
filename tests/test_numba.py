"""What is particular to the Numba target: threads, the cache, elementary functions."""

import ctypes
import itertools
import mmap
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import normc as nc
from catalog import CATALOG
from support import assert_accurate, double, normal, on, standardized

PRELUDE = """
import hashlib, os, sys, threading
import numpy as np, normc as nc
x = np.random.default_rng(0).standard_normal((2000, 300), np.float32)
layer_norm = nc.jit(nc.layer_norm, target="numba")
"""
COMPILATIONS = """
import numba.core.event
with numba.core.event.install_recorder("numba:compile") as recorder:
    y = layer_norm(x)
print(hashlib.sha256(y).hexdigest(), bool(recorder.buffer))
"""

EDGES = [np.nan, *(x * sign for x in (0.0, 0.5, 1, 1.5, 2, 3, np.inf) for sign in (1, -1))]


def run(script, **environment):
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.check_output(
        command, env=os.environ | environment, text=True, timeout=100
    ).split()


def test_several_threads_at_once():
    inputs = [normal(2000, 300, seed=seed) for seed in range(8)]
    for program in on("numba", nc.layer_norm), on("numba", nc.batch_norm_train):
        expected = list(map(program, inputs))
        with ThreadPoolExecutor(8) as pool:
            np.testing.assert_array_equal(list(pool.map(program, inputs * 10)), expected * 10)


def test_threads_only_for_large_work_and_allowed_cores():
    script = "for rows in 10, 2000: layer_norm(x[:rows]); print(threading.active_count())"
    assert run(script, NUMBA_NUM_THREADS="1") == ["1", "1"]
    if os.cpu_count() > 1:
        assert run(script, NUMBA_NUM_THREADS="2") == ["1", "2"]


def test_the_cache(tmp_path):
    cache = tmp_path / "cache"

    def compiles():
        digest, compiled = run(COMPILATIONS, NORMC_CACHE_DIR=str(cache))
        digests.add(digest)
        return compiled == "True"

    digests = set()
    assert compiles()
    assert not compiles()
    assert {path.stat().st_mode & 0o077 for path in (cache, *cache.iterdir())} == {0}
    for path in cache.iterdir():
        code = path.read_bytes()
        path.write_bytes(code[:3000] + bytes(500) + code[3500:])
    assert compiles()
    cache.chmod(0o777)
    assert compiles()
    cache = next(cache.iterdir()) / "cannot be made"
    assert compiles()
    assert len(digests) == 1


def test_without_numba_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(nc.MissingExtraError, match="pip install numba"):
        nc.jit(nc.rms_norm, target="numba")


@pytest.mark.parametrize("function", [np.exp, np.log, np.tanh])
def test_elementary_functions(function):
    x = np.arange(0, 2**32, 4099, np.uint32).view(np.float32)
    x = np.concatenate([x, np.float32([0, -0.0, 1, np.inf, -np.inf])])
    kernel = nc.compile(nc.trace(lambda x: function(x), nc.f32["N"]), "numba")
    # Apart, so that no overflow sends the ordinary numbers through float64.
    with np.errstate(all="ignore"):
        for part in x[(abs(x) < 80) & (abs(x) > 1e-3)], x[abs(x) > 1e-3], x:
            np.testing.assert_allclose(
                kernel(part), function(part.astype(float)).astype("f4"), rtol=4e-7, atol=2e-45
            )


@pytest.mark.parametrize("function", [np.exp, np.log, np.tanh])
def test_elementary_functions_in_float64(function):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 2**64, 100_000, np.uint64).view(np.float64)
    spans = [rng.uniform(-size, size, 100_000) for size in (1e-5, 2, 25, 750)]
    x = np.concatenate([anywhere, *spans, 1 + spans[0], EDGES, [5e-324, 709.78, 709.79, -745.1]])
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.longdouble)).astype(np.float64)
    got = nc.jit(lambda x: function(x), target="numba")(x)
    np.testing.assert_allclose(got, expected, rtol=7e-16, atol=5e-324)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementary_sign_and_power_at_their_edges(dtype):
    kernel = nc.jit(lambda x, y: (x**y, np.sign(x)), target="numba")
    # A pair at a time, so that one that overflows sends no other through float64.
    for pair in itertools.product([*EDGES, 2**23 + 1, -(2**24), 1e-40], repeat=2):
        x, y = dtype(pair)[:, None]
        with np.errstate(all="ignore"):
            expected = np.power(np.longdouble(x), np.longdouble(y)).astype(dtype), np.sign(x)
        for got, exact in zip(kernel(x, y), expected, strict=True):
            np.testing.assert_allclose(got, exact, rtol=np.finfo(dtype).eps, err_msg=str(pair))
            assert np.isnan(exact) or np.signbit(got) == np.signbit(exact), pair


def test_elementary_power_is_rounded_once():
    rng = np.random.default_rng(0)
    x = np.exp(rng.uniform(-80, 80, 200_000)).astype(np.float32)
    y = (rng.uniform(-80, 80, x.size) / np.log(x, dtype=float)).astype(np.float32)
    kernel = nc.compile(nc.trace(lambda x, y: x**y, nc.f32["N"], nc.f32["N"]), "numba")
    np.testing.assert_allclose(kernel(x, y), np.power(x, y, dtype=float), rtol=6e-8)


def test_masks_and_zeros_cause_no_redo():
    def program(x):
        return np.exp(x), np.maximum(x, 0) ** 1.5

    kernel = nc.compile(nc.trace(program, nc.f32["N"]), "numba")
    results = kernel(np.float32([0, -1e4, -1e30, -np.inf]))
    np.testing.assert_array_equal(results, [[1, 0, 0, 0], [0, 0, 0, 0]])
    assert kernel.function.__globals__["machine_code_for"].cache_info().currsize == 1


def test_an_exp_too_small_for_float32_still_counts():
    product = nc.jit(lambda x, y: np.exp(x) * np.exp(y), target="numba")
    for size in 90, 120, 700:
        np.testing.assert_allclose(product(np.float32([-size]), np.float32([size])), 1, 1e-6)


@pytest.mark.parametrize("dtype", [nc.f16, nc.bf16])
def test_half_precision_rounds_as_numpy_does(dtype):
    x = np.arange(0, 2**32, 2**11, np.uint32).view(np.float32)
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    narrow, widen = (
        nc.jit(lambda x, to=to: x.astype(to), target="numba") for to in (dtype, nc.f32)
    )
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(narrow(x).astype(float), x.astype(dtype).astype(float))
        np.testing.assert_array_equal(widen(every), every.astype(np.float32))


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
    assert (report := nc.check(nc.compile(CATALOG[name].graph(), "numba"))).ok, report


def before_a_forbidden_page(x):
    """A copy of x, where reading or writing past its end kills the process."""
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    copy = np.ndarray(x.shape, x.dtype, memory, size - x.nbytes)
    copy[...] = x
    return copy


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize("dtype", [nc.f32, nc.f16])
def test_rows_of_every_length_stay_within_their_arrays(dtype):
    def program(x, gamma):
        return nc.layer_norm(x, gamma), x.max(-1), x.min(-1), x.sum(0), x > 0

    kernel = nc.compile(nc.trace(program, dtype["N", "M"], dtype["M"]), "numba")
    for length in range(1, 100):
        x, gamma = (normal(*shape, seed=length).astype(dtype) for shape in [(35, length), [length]])
        expected = nc.interpret(kernel.graph, x, gamma)
        out = tuple(before_a_forbidden_page(np.zeros_like(y)) for y in expected)
        kernel(before_a_forbidden_page(x), before_a_forbidden_page(gamma), out=out)
        for y, exact in zip(out, expected, strict=True):
            np.testing.assert_allclose(y, exact, rtol=2 * np.finfo(dtype).eps, atol=1e-5)


def test_lanes_past_the_end_of_a_row_cause_no_redo():
    kernel = nc.compile(nc.trace(lambda x: nc.exp(x - 200), nc.f32["N"]), "numba")
    np.testing.assert_array_equal(kernel(np.full(5, 200, np.float32)), 1)
    assert kernel.function.__globals__["machine_code_for"].cache_info().currsize == 1


@pytest.mark.parametrize("width", [5, 37])
def test_masked_lanes_of_a_literal_length_cause_no_redo(width):
    def pooled(x, g):
        return np.mean(np.maximum(x, 1e-3) ** (2 + abs(g)), 0) / abs(x).max(0)

    graph = nc.vjp(nc.trace(pooled, nc.f32[100, width], nc.f32[width]))
    kernel, precisions = nc.compile(graph, "numba"), set()
    names = kernel.function.__globals__
    build = names["machine_code_for"]
    names["machine_code_for"] = lambda f, wide, far: precisions.add(wide) or build(f, wide, far)
    kernel(normal(100, width), normal(width), normal(width))
    assert precisions == {False}


@pytest.mark.parametrize("width", [8, 64, 75, 8192])
def test_results_that_bypass_the_cache_have_the_same_bits(width):
    graph = nc.trace(nc.layer_norm, nc.f32["N", width], nc.f32[width])
    usual, bypassing = nc.compile(graph, "numba"), nc.compile(graph, "numba")
    bypassing.function.__globals__["CACHE_LIMIT"] = 0
    x, gamma = normal(300_000 // width, width), normal(width)
    assert_accurate(expected := usual(x, gamma), standardized(double(x), -1) * double(gamma))
    memory = np.empty(x.size + 16, np.float32)
    for skew in range(16):
        out = memory[skew : skew + x.size].reshape(x.shape)
        np.testing.assert_array_equal(bypassing(x, gamma, out=out), expected)


def test_totals_that_merge_in_several_waves():
    graph = nc.vjp(nc.trace(nc.layer_norm, nc.f32["N", 300], nc.f32[300], nc.f32[300]))
    at_once, in_waves = nc.compile(graph, "numba"), nc.compile(graph, "numba")
    in_waves.function.__globals__["PARTS_LIMIT"] = 1
    arguments = normal(3000, 300), normal(300), normal(300), normal(3000, 300, seed=1)
    arguments[0][2000] *= 1e30  # one block is redone in float64
    assert nc.check(in_waves, *arguments).ok
    for y, expected in zip(in_waves(*arguments), at_once(*arguments), strict=True):
        np.testing.assert_array_equal(y, expected)


def test_samples_of_a_channels_last_batch_do_not_mix(target):
    x, group_norm = normal(80, 48, 48, 64), on(target, nc.group_norm)
    expected = group_norm(x, 8, channel_axis=-1)
    x[0] = np.nan
    np.testing.assert_array_equal(group_norm(x, 8, channel_axis=-1)[1:], expected[1:])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_a_processor_without_avx512():
    chosen = "elementary or half_precision or every_length"
    older = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", "-qx", "-pno:cacheprovider", __file__, "-k", chosen]
    subprocess.run(command, env=os.environ | older, check=True, timeout=300)


@pytest.mark.parametrize("width", [6, 64, 75, 256, 768])
def test_a_row_has_the_same_bits_whatever_its_neighbours(width):
    layer_norm, x = on("numba", nc.layer_norm), normal(200, width)
    expected = np.concatenate([layer_norm(row[None]) for row in x])
    x[3], x[70, 0], x[140] = np.nan, np.inf, x[140] + 1000 * np.eye(width)[0]
    others = np.setdiff1d(range(200), [3, 70, 140])
    np.testing.assert_array_equal(layer_norm(x)[others], expected[others])


def test_an_edited_file_leaves_nothing_wrong_in_the_cache(tmp_path):
    source = nc.compile(nc.trace(nc.rms_norm, nc.f32[40]), "numba").source
    assert "build.fmul" in source
    (tmp_path / "edited.py").write_text(source.replace("build.fmul", "build.fadd"), "utf-8")
    first = (
        f"import runpy; runpy.run_path({str(tmp_path / 'edited.py')!r})['rms_norm'](x[0, :40])\n"
    )
    check = "print(np.allclose(layer_norm(x[:9]), nc.layer_norm(x[:9]), atol=1e-5))"
    run(first + check, NORMC_CACHE_DIR=str(tmp_path / "cache"))
    assert run(check, NORMC_CACHE_DIR=str(tmp_path / "cache")) == ["True"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_float16_is_refused_without_the_instructions_for_it():
    script = (
        "try: layer_norm(x.astype('f2'))\nexcept Exception as error: print('F16C' in str(error))"
    )
    assert run(script, NUMBA_CPU_NAME="generic") == ["True"]
