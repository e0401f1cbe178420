"""Growth with the size of a graph, an array past 2^31 elements, and memory over many calls."""

import gc
import resource
import sys
import time

import numpy as np

import normc as nc
from normc_codegen.schedule.scheduler import schedule
from normc_codegen.targets.numpy.emitter import emit_numpy


def shared(x, total):
    return x * x + nc.tanh(x) * x, total


SHAPES = {
    "chain": lambda x, total: (nc.tanh(x * 1.5) + 1, total),
    "heavy sharing": shared,
    "row norms": lambda x, total: (nc.tanh(x - x.mean(-1, keepdims=True)), total),
    "batch norms": lambda x, total: (nc.tanh(x - x.mean(0)), total),
    "sums on the side": lambda x, total: (nc.tanh(x), total + x.sum(0)),
    "transposes": lambda x, total: (x + x.reshape(-1, 8, 8).swapaxes(1, 2).reshape(x.shape), total),
}


def stage_times(step, nodes):
    def program(x, steps):
        total = x.sum(0)
        for _ in range(steps):
            x, total = step(x, total)
        return x, total

    def traced(steps):
        return nc.trace(program, nc.f32["N", 64], steps)

    def timed(function, argument):
        gc.disable()  # as timeit does: a full collection's cost depends on the whole process
        start = time.perf_counter()
        result = function(argument)
        times.append(time.perf_counter() - start)
        gc.enable()
        return result

    times = []
    graph = timed(traced, nodes // (len(traced(3).nodes) - len(traced(2).nodes)))
    timed(nc.optimize, graph)
    timed(nc.vjp, graph)
    timed(nc.parse, str(graph))
    plan = timed(schedule, graph)
    timed(emit_numpy, plan)
    return times


def growth():
    stages = "trace", "optimize", "vjp", "parse", "schedule", "emit NumPy"
    print(f"| Graph | {' | '.join(stages)} |\n| --- |{' ---: |' * len(stages)}")
    for name, step in SHAPES.items():
        small, large = stage_times(step, 1000), stage_times(step, 10_000)
        cells = (f"{b:.2f} s, {b / a:.0f}x" for a, b in zip(small, large, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def huge():
    row = np.random.default_rng(0).standard_normal(4096).astype(np.float16)
    x = np.tile(row, (2**19 + 3, 1))
    x[-1] = row[::-1]
    for target in "numpy", "native":
        kernel, start = (
            nc.compile(nc.trace(nc.layer_norm, nc.f16["N", 4096]), target),
            time.perf_counter(),
        )
        y = kernel(x)
        seconds = time.perf_counter() - start
        for rows in slice(2), slice(2**18, 2**18 + 2), slice(-5, None):
            np.testing.assert_allclose(y[rows], nc.interpret(kernel.graph, x[rows]), atol=4e-3)
        print(f"{target}: {x.size:,} elements in {seconds:.1f} s")
        del y


def memory():
    rng, rms_norm = np.random.default_rng(0), nc.jit(nc.rms_norm, target="numpy")
    for call in range(1, 100_001):
        rms_norm(np.ones(rng.integers(1, 300, 2), np.float32), eps=rng.random())
        if call in (1000, 10_000, 100_000):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"after {call:,} calls: peak {peak:.0f} MB")


if __name__ == "__main__":
    {"growth": growth, "huge": huge, "memory": memory}[sys.argv[1]]()
