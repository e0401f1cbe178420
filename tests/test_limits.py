"""Limits, concurrency and the project's own structure."""

import multiprocessing
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import normc as nc
from normc_codegen.schedule.scheduler import schedule
from normc_ir.core import limits
from normc_ir.text import parser
from support import assert_accurate, double, normal, standardized

ROOT = Path(__file__).parents[1]
UNDER_A_CAP = """
import resource, numpy as np, normc as nc
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**29, size + 2**29))
def endless(x):
    while True:
        x = -x
try:
    {}
except nc.NormcError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("nc.trace(endless, nc.f32[2])", "at most 200,000 nodes"),
        ("nc.trace(lambda x: x + np.broadcast_to(1, 2**40), nc.f32[1])", "at most 16,777,216"),
        (
            "nc.parse('normc 1 graph f() { c: f32[99999999999] = constant(value=[1]) }')",
            "at most 16,777,216",
        ),
        ("nc.parse('normc 1 graph f(x: f32[' + '1,' * 10**7)", "at most 32"),
        ("nc.f32[[1] * 33]", "at most 32 axes"),
    ],
)
def test_beyond_a_limit_is_refused_under_a_memory_cap(call, message):
    assert message in subprocess.check_output(
        [sys.executable, "-c", UNDER_A_CAP.format(call)], text=True
    )


def test_limits_on_text(monkeypatch):
    text = str(nc.trace(nc.layer_norm, nc.f32[4], nc.f32[4]))
    monkeypatch.setattr(limits, "MAX_NODES", 3)
    with pytest.raises(nc.ParseError, match="line 4, column 3: a graph may have at most 3 nodes"):
        nc.parse(text)
    monkeypatch.setattr(parser, "MAX_TEXT", 20)
    with pytest.raises(nc.ParseError, match="at most 20 characters"):
        nc.parse(text)


def test_a_chain_of_batch_norms_has_a_schedule_of_linear_size(tiny_blocks):
    def chain(x, depth, norm=nc.batch_norm_train, tanh=np.tanh):
        for _ in range(depth):
            x = tanh(norm(x))
        return x

    short, long = (nc.trace(chain, nc.f64[20, 3], depth) for depth in (24, 96))
    assert len(str(schedule(long)).splitlines()) < 4.5 * len(str(schedule(short)).splitlines())
    x = normal(20, 3, dtype=np.float64)
    expected = chain(double(x), 24, lambda x: standardized(x, 0), lambda x: x.tanh())
    assert_accurate(nc.compile(short)(x), expected, 1e-9)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("program", [nc.layer_norm, nc.batch_norm_train])
def test_threads_forks_and_pickles_give_the_same_bits(program, target):
    kernel, x = nc.compile(nc.trace(program, nc.f32["N", 300]), target), normal(3000, 300)
    x[5] *= np.float32(1e30)
    expected = kernel(x)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(kernel, [x] * 24))
    results.append(pickle.loads(pickle.dumps(kernel))(x))
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    child = context.Process(target=lambda: queue.put(np.array_equal(kernel(x), expected)))
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert queue.get()
    assert all(np.array_equal(y, expected) for y in results)


@pytest.mark.parametrize("rows", [100, 2100])
@pytest.mark.parametrize("view", [np.asarray, lambda y: y[1:].T, memoryview, np.from_dlpack])
def test_a_live_result_is_never_recycled(rows, view):
    x = np.ones((rows, 4096), np.float32)
    kept = view(nc.rms_norm(x, eps=0))
    for _ in range(3):
        assert nc.rms_norm(-x, eps=0)[5, 5] == -1
    assert np.all(np.asarray(kept) == 1)


def test_the_memory_kept_from_freed_results_is_bounded():
    x = np.ones((1500, 4096), np.float32)
    tracemalloc.start()
    results = [nc.rms_norm(x[:rows]) for rows in range(100, 1500, 50)]
    del results
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 2**26 + 2**20 < peak / 4
