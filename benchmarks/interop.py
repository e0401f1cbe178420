"""A training step through torch, a Dask computation, and a file that is normalized by streaming."""

import functools
import os
import tempfile
import time
import tracemalloc

import dask.array as da
import numpy as np
import torch

import cases
import normc as nc
from normc.checking.timing import seconds_per_call
from normc.cli import main as command

TARGETS = ("numpy", "native")


def gated_norm(x, gain, bias):
    """A user's own norm. The same text runs on torch tensors."""
    centered = x - x.mean(-1, keepdims=True)
    return centered / (abs(centered).mean(-1, keepdims=True) + 1e-5) * (1 + gain) + bias


def row(title, peer, ours):
    ratios = " | ".join(f"{peer / seconds:.1f}x" for seconds in ours)
    print(f"| {title} | {peer * 1e3:.2f} | {ratios} |")


def training_step():
    """Between torch's own multi-threaded ops, whose threads compete with ours."""
    print("| Training step | torch eager, ms | numpy | native |\n| --- | ---: | ---: | ---: |")
    for shape in (64, 768), (1024, 768), (4096, 2048):
        x = torch.randn(shape, requires_grad=True)
        gain, bias = (torch.randn(shape[-1], requires_grad=True) for _ in range(2))
        source, cotangent = torch.randn(shape), torch.empty(shape)

        def step(norm, x=x, gain=gain, bias=bias, source=source, cotangent=cotangent):
            y = norm(x, gain, bias)
            return torch.autograd.grad(y, (x, gain, bias), cotangent.copy_(source))

        functions = [nc.torch.function(gated_norm, target) for target in TARGETS]
        for function in functions:
            torch.testing.assert_close(
                step(function)[1:], step(gated_norm)[1:], rtol=1e-3, atol=1e-2
            )
        peer, *ours = (seconds_per_call(step, f, budget=1) for f in (gated_norm, *functions))
        row(list(shape), peer, ours)


def with_dask():
    print("| Dask, threaded | dask.array, ms | numpy | native |\n| --- | ---: | ---: | ---: |")
    for name, shape, chunks in [
        ("layer", (65536, 1024), (4096, 1024)),
        ("rms", (65536, 1024), (8192, 512)),
        ("batch train", (256, 64, 56, 56), (16, 64, 56, 56)),
    ]:
        case = cases.Case(name, shape)
        x, *parameters = case.inputs().values()
        lazy = da.from_array(x, chunks, name=False).map_blocks(np.ascontiguousarray).persist()
        results = [case.program.textbook(np, lazy, *parameters)]
        results += [nc.jit(case.program.function, target=t)(lazy, *parameters) for t in TARGETS]
        assert all(abs(y - results[0]).max().compute() < 1e-3 for y in results)
        peer, *ours = (seconds_per_call(y.persist) for y in results)
        row(f"{case} in {list(chunks)}", peer, ours)


def large_file():
    print("| 4 GB file | Seconds | Peak allocated, MB |\n| --- | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        path = functools.partial(os.path.join, folder)
        x = np.lib.format.open_memmap(path("x.npy"), "w+", np.float32, (1024, 1024, 1024))
        x[...] = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
        x.flush()
        for program in "layer_norm", "batch_norm_train":
            tracemalloc.start()
            start = time.perf_counter()
            assert command(["run", program, f"x={path('x.npy')}", "-o", path("y.npy")]) == 0
            seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            last = np.load(path("y.npy"), mmap_mode="r")[-1:]
            np.testing.assert_allclose(last, getattr(nc, program)(x[-1:]), atol=1e-4)
            print(f"| {program} | {seconds:.1f} | {peak / 1e6:.0f} |")


if __name__ == "__main__":
    for benchmark in training_step, with_dask, large_file:
        benchmark()
        print()
