"""Machine code among threads, forks and the garbage collector. It needs no torch."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import normc as nc
from normc_codegen import machine
from normc_codegen.targets.native import compiler
from support import normal, on

PRELUDE = """
import os, sys, threading, time
import numpy as np, normc as nc
x = np.random.default_rng(0).standard_normal((2000, 300), np.float32)
def threads():
    return len(os.listdir("/proc/self/task"))
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run(script, **settings):
    own = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
    command = [sys.executable, "-Wignore::DeprecationWarning", "-c", PRELUDE + script]
    environment = own | {"OPENBLAS_NUM_THREADS": "1"} | settings
    result = subprocess.run(command, env=environment, text=True, timeout=200, capture_output=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_several_threads_at_once():
    inputs = [normal(2000, 300, seed=seed) for seed in range(8)]
    for program in on("native", nc.layer_norm), on("native", nc.batch_norm_train):
        expected = list(map(program, inputs))
        with ThreadPoolExecutor(8) as pool:
            np.testing.assert_array_equal(list(pool.map(program, inputs * 10)), expected * 10)


def test_several_threads_compile_at_once():
    x = normal(300, 40)
    kernel = nc.compile(nc.trace(nc.rms_norm, nc.f32["N", 40], eps=0), "native")
    inputs = [x, x * np.float32(1e30), np.asfortranarray(x), x[::2], x[:7]] * 4
    with ThreadPoolExecutor(8) as pool:
        for y, given in zip(pool.map(kernel, inputs), map(np.float64, inputs), strict=True):
            np.testing.assert_allclose(y, given / np.sqrt((given**2).mean(-1))[:, None], 1e-5)


def test_a_call_releases_the_gil():
    """With no forced switches, the other thread can run only while the call has let go."""
    x, go, steps = normal(2000, 2000), threading.Event(), []
    layer_norm, interval = on("native", nc.layer_norm), sys.getswitchinterval()
    layer_norm(x)
    other = threading.Thread(target=lambda: go.wait() and steps.append("ran"))
    other.start()
    sys.setswitchinterval(100)
    try:
        go.set()
        assert any(layer_norm(x) is not None and steps for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@on_linux
@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, 99),
        ({"NORMC_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": "1,4"}, 1),
        ({"NORMC_NUM_THREADS": "2", "OMP_NUM_THREADS": "1"}, 2),
    ],
)
def test_threads_only_for_large_work_and_allowed_cores(settings, limit):
    """The large call is in place."""
    script = """
kernel, before = nc.compile(nc.trace(nc.layer_norm, nc.f32["N", 300]), "native"), threads()
for rows in x[:10], x:
    kernel(rows, out=rows)
    print(min(threads() - before + 1, 2))
"""
    cores = min(len(os.sched_getaffinity(0)), machine.cpu_quota())
    assert run(script, **settings) == ["1", str(max(int(min(cores, limit, 2)), 1))]


def test_more_threads_than_cores_change_no_bit():
    script = """
from normc_codegen import machine
def results(rows):
    return [y.tobytes() for y in (nc.layer_norm(x[:rows]), *nc.batch_norm_train_stats(x[:rows]))]
sizes = range(1800, 2000, 7)
machine.thread_count = lambda: 1
expected = list(map(results, sizes))
machine.thread_count = lambda: 7
results(2000)
print(all(list(map(results, sizes)) == expected for _ in range(3)))
"""
    assert run(script) == ["True"]


def test_a_bad_thread_count_is_refused(monkeypatch):
    monkeypatch.setenv("NORMC_NUM_THREADS", "many")
    with pytest.raises(nc.ArgumentError, match="NORMC_NUM_THREADS must be a positive integer"):
        nc.jit(nc.rms_norm, target="native")(normal(500, 500))


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, np.inf),
        # In a container the group's own folder is mounted as the root.
        (
            "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_a_containers_quota(groups, files, quota, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.cpu_quota(tmp_path) == quota
    monkeypatch.setattr(machine, "_cpu_quota", lambda: machine.cpu_quota(tmp_path))
    assert 1 <= machine.thread_count() <= max(quota, 1)


def test_a_fork_while_other_threads_compile_and_call():
    script = """
import signal
expected, stop = nc.layer_norm(x), threading.Event()
def keep(work):
    while not stop.is_set():
        work()
works = lambda: nc.jit(nc.rms_norm)(x[:9]), lambda: nc.layer_norm(x)
others = [threading.Thread(target=keep, args=[work]) for work in works]
for other in others:
    other.start()
for _ in range(8):
    time.sleep(0.013)
    if not (child := os.fork()):
        signal.alarm(100)
        is_right = np.array_equal(nc.layer_norm(x), expected)
        os._exit(not (is_right and np.allclose(nc.l2_normalize(np.float32([3, 4])), [0.6, 0.8])))
    print(os.waitpid(child, 0)[1])
stop.set()
"""
    assert run(script) == ["0"] * 8


def test_machine_code_is_freed_with_its_kernel(monkeypatch):
    on("native", nc.rms_norm)(normal(3))  # the threads' own code lives for ever
    engines, create = [], compiler.llvm().create_mcjit_compiler

    def record(*arguments):
        engines.append(create(*arguments))
        return engines[-1]

    monkeypatch.setattr(compiler.llvm(), "create_mcjit_compiler", record)
    kernel = nc.compile(nc.trace(nc.rms_norm, nc.f32["N", 8]), "native")
    y, reference = kernel(x := normal(3, 8)), weakref.ref(kernel)
    assert [engine.closed for engine in engines] == [False]
    counts = sys.getrefcount(x), sys.getrefcount(y)
    del kernel
    gc.collect()
    assert reference() is None
    assert [engine.closed for engine in engines] == [True]
    assert counts == (sys.getrefcount(x), sys.getrefcount(y))


@pytest.mark.parametrize("target", ["numpy", "native"])
def test_a_large_result_is_freed_in_silence_where_pages_cannot_be_lent(target):
    script = f"""
for _ in range(2):
    print(nc.jit(nc.rms_norm, target="{target}")(np.ones((2100, 4096), "f4"), eps=0)[-1, -1])
"""
    command = [
        sys.executable,
        "-c",
        "import mmap; vars(mmap).pop('MADV_FREE', 0)" + PRELUDE + script,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("1.0\n1.0\n", "")


@pytest.mark.parametrize(
    ("stand_in", "advice"),
    [("None", "pip install llvmlite"), ("type(sys)('llvmlite')", "pip install --upgrade llvmlite")],
    ids=["missing", "too old"],
)
def test_without_llvmlite_everything_runs_on_numpy(stand_in, advice):
    script = f"""
if old := sys.modules.setdefault("llvmlite", {stand_in}):
    old.__version__ = "0.43.0"
print(nc.layer_norm.kernel(x).target, nc.layers.LayerNorm(300)(x).shape[0])
try:
    nc.jit(nc.rms_norm, target="native")
except nc.MissingExtraError as error:
    print(str(error).endswith({advice!r}))
"""
    assert run(script) == ["numpy", "2000", "True"]
