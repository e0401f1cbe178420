"""Cut arrays into blocks, and copy them into C order. Emitted files hold a copy of `blocks`."""

import itertools
from collections.abc import Iterable

import numpy as np

from normc_ir.core.types import Array


def blocks(extent: tuple[int, ...], step: int) -> Iterable[tuple[slice, ...]]:
    """Slices that cover `extent` in memory order, at most `step` indices at a time."""
    per_axis = []
    for size in reversed(extent):
        step = max(step, 1)
        count = -(-size // step)
        per_axis.append([slice(size * i // count, size * (i + 1) // count) for i in range(count)])
        step //= max(size, 1)
    return itertools.product(*reversed(per_axis))


def in_c_order(x: Array) -> Array:
    """x in C order. A large transposed array goes through a padded tile.

    Read directly, rows that lie a power of two apart evict each other: up to ten times slower.
    """
    if x.size < 2**16 or x.shape[-1] < 16 or abs(x.strides[-1]) < 256:
        return np.asarray(x, order="C")
    result = np.empty(x.shape, x.dtype)
    others = sorted(range(x.ndim - 1), key=lambda axis: -abs(x.strides[axis]))
    columns = min(x.shape[-1], 256)
    tile = np.empty((columns, 2**16 // columns // 32 * 32 + 16), x.dtype)
    source, target = x.transpose(*others, -1), result.transpose(*others, -1)
    for rows in blocks(source.shape[:-1], tile.shape[1] - 16):
        for start in range(0, x.shape[-1], columns):
            part = source[(*rows, slice(start, start + columns))]
            staged = tile[: part.shape[-1], : part.size // part.shape[-1]].T.reshape(part.shape)
            staged[...] = part
            target[(*rows, slice(start, start + columns))] = staged
    return result
