"""Helpers for the entry function of every target."""

import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from normc_ir.core.types import Array

BOOL = np.dtype(np.bool_)
F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)

# What all emitted files in one process share. The number changes whenever any of that does.
SHARED: Any = vars(sys.modules.setdefault("_normc_shared_2", types.ModuleType("shared")))


def once_per_process(definition: Any) -> Any:
    """The first definition under this name in the process."""
    return SHARED.setdefault(definition.__name__, definition)


def matmul(a: Array, b: Array, dtype: np.dtype[Any]) -> Any:
    """`a @ b` in `dtype`, or in float64 if some row of the result may have left its range."""
    product = a.astype(dtype, copy=False) @ b.astype(dtype, copy=False)
    # BLAS's own threads hide their floating-point flags, so look at the result.
    peaks = np.abs(product).max(-1, initial=0)
    if dtype == F64 or np.all((peaks > 1e-20) & (peaks < np.inf)):
        return product
    return a.astype(F64) @ b.astype(F64)


def settle(
    end_round: Callable[..., bool],
    statistics: tuple[Array, Array, Array],
    extent: tuple[int, ...],
    reduced: tuple[int, ...],
    count: int,
    dtype: np.dtype[Any],
) -> Iterator[tuple[int, ...]]:
    """Find the mean, as pivot + drift, and the variance of data that is too large for one block.

    Over each extent yielded, the caller adds up x - pivot in `drift` and its square in `variance`.
    A sample places the pivot. `end_round` turns the sums into statistics or, while the pivot is far
    from the mean, moves it, clears the sums and returns true.
    """
    covered, shrink = list(extent), 64
    for axis in reduced:
        covered[axis] = -(-extent[axis] // shrink)
        shrink = max(shrink // max(extent[axis], 1), 1)
    for number in range(4):
        yield tuple(covered)
        seen = count * math.prod(covered) // max(math.prod(extent), 1)
        if not end_round(*statistics, seen or 1, number == 0, number == 3, dtype):
            return
        covered = list(extent)
