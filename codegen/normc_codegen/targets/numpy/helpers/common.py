"""Helpers for the passes that span blocks."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from normc_codegen.machine import RUN
from normc_codegen.schedule.variance import ROUNDS, is_far, sample_extent, variance_from
from normc_ir.core.types import Array

BOOL = np.dtype(np.bool_)
F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)


def matmul(a: Array, b: Array, dtype: np.dtype[Any]) -> Any:
    """`a @ b` in `dtype`, or in float64 for each row of the result that may have left its range."""
    left, right = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    if dtype == F64 or a.shape[-1] <= RUN:
        product = left @ right
    else:
        product = np.zeros((*a.shape[:-1], b.shape[-1]))
        for start in range(0, a.shape[-1], RUN):
            terms = slice(start, start + RUN)
            product += left[..., terms] @ right[..., terms, :]
    peaks = np.abs(product).max(-1, initial=0, keepdims=True)
    sure = (peaks > 1e-20) & (peaks < np.inf)
    if dtype == F64 or sure.all():
        return product
    return np.where(sure, product, a.astype(F64) @ b.astype(F64))


def settle(
    statistics: tuple[Array, Array, Array],
    extent: tuple[int, ...],
    reduced: tuple[int, ...],
    count: int,
    dtype: np.dtype[Any],
) -> Iterator[tuple[int, ...]]:
    """Find the mean, as pivot + drift, and the variance of data that is too large for one block.

    Over each extent yielded, the caller adds up x - pivot in `drift` and its square in `variance`.
    """
    pivot, drift, variance = statistics
    covered = tuple(sample_extent(extent, reduced)) if count * pivot.size > 2**18 else extent
    for number in range(ROUNDS):
        drift[...] = variance[...] = 0
        yield covered
        seen = count * math.prod(covered) // max(math.prod(extent), 1)
        drift /= seen or 1
        variance[...] = variance_from(drift, variance / (seen or 1))
        nearest = (pivot + drift).astype(dtype)
        far = is_far(drift, variance / 2)  # BLAS needs a margin
        moves = far & (nearest != pivot) & np.isfinite(nearest)
        if number == ROUNDS - 1 or (covered == extent and not moves.any()):
            break
        np.copyto(pivot, nearest, where=moves)
        covered = extent
    np.maximum(variance, 0, out=variance)
