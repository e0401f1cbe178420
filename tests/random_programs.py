"""Seeded, random norms at real sizes. Each is one function, for NumPy, for tracing and for torch.

They mix row statistics with totals over rows, and have scalar parameters and several outputs.
"""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import normc as nc
from normc_ir.core.types import as_dtype

# On both sides of a vector, a tile, a run and the longest whole row.
WIDTHS = [2, 3, 4, 5, 8, 10, 16, 17, 31, 32, 33, 48, 64, 65, 96, 97, 128, 200, 512, 513, 768]
WIDTHS += [2048, 2049, 4096, 4100, 8200, 131072, 131080]
ROWS = [1, 2, 15, 16, 17, 31, 33, 63, 64, 65, 100, 129, 257, 700, 1025, 4100, 20000]
MIDDLES = [2, 3, 6, 32, 33, 70]
MOST_ELEMENTS = 300_000


def mean(x, axes):
    return x.mean(axes, keepdims=True)


def standardized(xp, x, axes):
    centered = x - mean(x, axes)
    return centered / xp.sqrt(mean(centered * centered, axes) + 0.1)


def softmax(xp, x, axes):
    exponentials = xp.exp(x - xp.amax(x, axes, keepdims=True))
    return exponentials / mean(exponentials, axes)


STATISTICS = [
    lambda xp, x, axes: mean(x, axes),
    lambda xp, x, axes: xp.sqrt(mean(x * x, axes) + 0.1),
    lambda xp, x, axes: mean((x - mean(x, axes)) ** 2, axes),
    lambda xp, x, axes: xp.amax(x, axes, keepdims=True),
    lambda xp, x, axes: xp.amin(x, axes, keepdims=True),
    lambda xp, x, axes: xp.log(mean(xp.exp(xp.tanh(x)), axes)),
]
NORMS = [standardized, softmax, lambda xp, x, axes: x / xp.sqrt(mean(x * x, axes) + 0.1)]
MIXES = [
    lambda xp, x, y: x * y,
    lambda xp, x, y: x + y,
    lambda xp, x, y: x - 0.5 * y,
    lambda xp, x, y: x / (1 + y * y),
    lambda xp, x, y: xp.tanh(x) * y,
]
TOTALS = [
    lambda xp, x, axes: x.sum(axes),
    lambda xp, x, axes: x.mean(axes),
    lambda xp, x, axes: (x * x).mean(axes),
    lambda xp, x, axes: xp.amax(x, axes),
]


class RandomProgram(NamedTuple):
    formula: Callable  # of the array library and the arrays
    arrays: list
    graph: nc.Graph


def _shape(rng):
    while True:
        shape = [rng.choice(ROWS), *rng.choices(MIDDLES, k=rng.choice([0, 0, 1, 1, 2]))]
        shape.append(rng.choice(WIDTHS))
        if math.prod(shape) <= MOST_ELEMENTS:
            return shape


def _formula(seed, rank):
    def formula(xp, x, *parameters):
        rng = random.Random(seed)

        def some_axes():
            return tuple(sorted(rng.sample(range(rank), rng.randint(1, rank))))

        row = rng.choice([(rank - 1,), (rank - 1,), tuple(range(1, rank)), some_axes()])
        large, small = [x], []
        for _ in range(rng.randint(1, 4)):
            x, axes = rng.choice(large[-2:]), row if rng.random() < 0.8 else some_axes()
            if rng.random() < 0.5:
                small.append(rng.choice(STATISTICS)(xp, x, axes))
                x = rng.choice(MIXES)(xp, x, small[-1])
            else:
                x = rng.choice(NORMS)(xp, x, axes)
            large.append(rng.choice(MIXES)(xp, x, rng.choice(parameters)))
        outputs = [large[-1], *rng.sample(large[1:] + small, rng.randint(0, 1))]
        for x in rng.choices(small * 3 + large, k=rng.randint(0, 2)):
            axes = rng.choice([tuple(range(rank)), (0,), some_axes()])
            outputs.append(rng.choice(TOTALS)(xp, x, axes))
        return outputs

    return formula


def random_program(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = _shape(rng)
    dtype = rng.choice([np.float32] * 5 + [np.float64])
    dims = [f"N{i}" if rng.random() < (0.25 if i else 0.8) else n for i, n in enumerate(shape)]
    kinds = [[], [-1], [-1], range(len(shape)), [rng.randrange(len(shape))]]
    arrays, types = [], []
    for kept in range(len(shape)), *rng.sample(kinds, rng.randint(1, 3)):
        kept = {axis % len(shape) for axis in kept}
        axes = range(min(kept, default=len(shape)), len(shape))
        values = numbers.standard_normal([shape[i] if i in kept else 1 for i in axes])
        arrays.append(np.asarray(values + rng.choice([0, 0, 0.5, 3]), dtype))
        types.append(as_dtype(dtype)[[dims[i] if i in kept else 1 for i in axes]])
    formula = _formula(seed, len(shape))
    return RandomProgram(formula, arrays, nc.trace(lambda *x: formula(np, *x), *types))
