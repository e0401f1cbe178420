"""Time the NumPy kernel and its saved file beside the formula, where they gain the least.

taskset -c 0 python benchmarks/saved_files.py
"""

import functools
import runpy
import tempfile
from pathlib import Path

import numpy as np

import normc as nc
from normc.checking.timing import seconds_per_call


def softmax(z):
    e = np.exp(z - z.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def masked_softmax(x, mask):
    return softmax(np.where(mask, x, -np.inf))


def z_score(x):
    return (x - x.mean(0)) / x.std(0)


def standardized(x, gamma, axis):
    centered = x - x.mean(axis, keepdims=True)
    variance = (centered * centered).mean(axis, keepdims=True)
    return centered / np.sqrt(variance + 1e-5) * gamma + gamma


def layer(x, gamma):
    return standardized(x, gamma, -1)


def batch(x, gamma):
    return standardized(x, gamma, 0)


def cases():
    def normal(*shape, order="C"):
        return np.array(np.random.default_rng(0).standard_normal(shape), np.float32, order=order)

    return {
        "causal softmax": (masked_softmax, normal(12, 256, 256), np.tri(256, dtype=bool)),
        "softmax, random mask": (masked_softmax, normal(2000, 500), normal(500, 2000).T.copy() > 0),
        "batch train": (batch, normal(3000, 384), normal(384)),
        "z-score": (z_score, normal(50000, 40)),
        "z-score, Fortran order": (z_score, normal(3000, 384, order="F")),
        "z-score, Fortran order, mean 50": (z_score, normal(50000, 40, order="F") + 50),
        "layer, Fortran order": (layer, normal(3000, 384, order="F"), normal(384)),
        "layer": (layer, normal(8, 768), normal(768)),
    }


def main():
    print("| Case | textbook, µs | kernel vs textbook | file vs textbook |")
    print("| --- | ---: | ---: | ---: |")
    np.empty(2**21).fill(0)  # freeing a large array makes malloc keep its pages, for all alike
    for name, (formula, *arrays) in cases().items():
        kernel = nc.jit(formula, target="numpy").kernel(*arrays)
        with tempfile.TemporaryDirectory() as folder:
            kernel.save(path := Path(folder, "saved.py"))
            saved = runpy.run_path(str(path))[kernel.name]
        np.testing.assert_allclose(saved(*arrays), formula(*arrays), atol=1e-3)
        calls = (functools.partial(f, *arrays) for f in (formula, kernel, saved))
        textbook, *ours = map(seconds_per_call, calls)
        ratios = " | ".join(f"{textbook / seconds:.2f}x" for seconds in ours)
        print(f"| {name} {list(arrays[0].shape)} | {textbook * 1e6:,.0f} | {ratios} |")


if __name__ == "__main__":
    main()
