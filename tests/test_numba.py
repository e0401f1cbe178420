"""What is particular to the Numba target: threads, the cache, elementary functions."""

import os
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
