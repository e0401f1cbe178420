"""Helpers for the work within a block."""

import math
from typing import Any

import numpy as np

from normc_codegen.machine import RUN
from normc_codegen.targets.numpy.helpers.common import F32
from normc_ir.core.types import Array

ONES = np.ones(RUN, F32)


def everywhere(mask: Any) -> Any:
    return np.count_nonzero(mask) == mask.size if mask.ndim else mask  # quicker than `all`


def column(values: Any) -> Any:
    return values[:, None] if values.ndim else values  # a scalar broadcasts faster as it is


def scratch_like(x: Array, count: int, dtype: np.dtype[Any]) -> Array:
    """One allocation for them all: several would make malloc return its pages between blocks."""
    if x.ndim == 2 and x.strides[0] < x.strides[1]:
        return np.empty((count, *x.T.shape), dtype).mT
    return np.empty((count, *x.shape), dtype)


def multiply_or_zero(a: Any, b: Any, out: Array | None = None) -> Any:
    is_zero = (a == 0) | (b == 0)
    np.copyto(out := np.asarray(np.multiply(a, b, out=out)), 0, where=is_zero)
    return out


def divide_or_zero(a: Any, b: Any, out: Array | None = None) -> Any:
    is_zero = (a == 0) | np.isinf(b)
    np.copyto(out := np.asarray(np.divide(a, b, out=out)), 0, where=is_zero)
    return out


def ldexp(x: Any, exponent: Any, out: Array | None = None) -> Any:
    return np.ldexp(x, exponent.astype(np.intc), out=out)


def tiled(ufunc: np.ufunc, x: Array, row: Array, out: Array, axis: int = -2) -> Any:
    """`ufunc(x, row, out)`, where `row` repeats along `axis`. Short rows are taken many at once."""
    if x.size < 65536 or x.ndim < -axis or x.shape[axis] < 64 or not out.flags.c_contiguous:
        return ufunc(x, row, out)
    lead, (n, *trail) = x.shape[:axis], x.shape[axis:]
    tile = np.full((*lead, min(n // 8, 8192 // math.prod(trail) + 1), *trail), row, out.dtype)
    x, tile, y = (a.reshape(*lead, 1, -1) for a in (x, tile, out))
    rest, shape = x.shape[-1] % tile.shape[-1], (*lead, -1, tile.shape[-1])
    ufunc(x[..., :rest], tile[..., :rest], y[..., :rest])
    ufunc(x[..., rest:].reshape(shape), tile, y[..., rest:].reshape(shape))
    return out


def where_into(condition: Any, chosen: Any, other: Any, out: Array) -> None:
    """`out[...] = np.where(condition, chosen, other)`. Only `other` may be `out` itself.

    NumPy branches on each element, so for an irregular mask arithmetic on bits is ten times faster.
    """
    if out.size < 4096 or 64 * np.count_nonzero(condition) < np.size(condition):
        if other is not out:
            out[...] = other
        np.copyto(out, chosen, where=condition)
        return
    integer = f"i{out.itemsize}"
    chosen, other, bits = (np.asarray(x, out.dtype).view(integer) for x in (chosen, other, out))
    if np.size(condition) < out.size and not other.ndim:
        keep = np.negative(condition, dtype=integer)
        np.bitwise_and(chosen, keep, out=bits)
        if other:
            bits |= other & ~keep
    elif other.ndim or other:
        np.bitwise_xor(chosen, other, out=bits)
        bits *= np.logical_not(condition)
        bits ^= chosen
    else:
        np.multiply(chosen, condition, out=bits)


def reduce_short_rows(ufunc: np.ufunc, x: Array) -> Any:
    """NumPy's cost is per row, so many short rows are turned into a few long ones first."""
    if x.size < 32 * x.shape[-1]:
        return ufunc.reduce(x, -1)
    return ufunc.reduce(x.reshape(-1, x.shape[-1]).T.copy()).reshape(x.shape[:-1])


def row_sum(x: Array, *weights: Array) -> Any:
    """The sum of x, or of x * weights, along the last axis. A long one is taken in runs."""
    n, is_dense = x.shape[-1], x.strides[-1] == x.itemsize
    if (count := -(-n // (RUN if is_dense else 256))) > 1:
        (run, rest), both = divmod(n, count), (x, *weights)
        total = row_sum(*[a[..., rest:].reshape(*a.shape[:-1], count, run) for a in both]).sum(-1)
        return total + row_sum(*[a[..., :rest] for a in both]) if rest else total
    w = weights[0] if weights else ONES[:n]
    if not is_dense:
        return np.einsum("...i,...i", x, w) if weights else x @ w if x.ndim == 2 else x.sum(-1)
    return x.dot(w) if x.ndim == 1 else x @ w if w.ndim == 1 and n <= 256 else np.vecdot(x, w)


def flat(x: Array, axes: int) -> Array:
    """x with its last axes as one."""
    return x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))


def column_sum(x: Array, axis: int, *weights: Array) -> Any:
    """The sum of x over an outer axis, in runs. `weights` has that axis as its last."""
    if x.ndim == 2 and len(x) <= (RUN if x.strides[0] < x.strides[1] else 256) and not weights:
        return ONES[: len(x)] @ x
    lead, (n, *trail) = x.shape[:axis], x.shape[axis:]
    x, rest = x.reshape(*lead, n, math.prod(trail)), n % 128
    if n > 256:
        runs = x[..., rest:, :].reshape(*lead, n // 128, 128, x.shape[-1])
        in_runs = (w[..., rest:].reshape(*w.shape[:-1], n // 128, 128) for w in weights)
        total = column_sum(column_sum(runs, -2, *in_runs), -2)
        if rest:
            total += column_sum(x[..., :rest, :], -2, *(w[..., :rest] for w in weights))
    else:
        total = (weights[0][..., None, :] if weights else ONES[:n]) @ x
    return total.reshape((*lead, *trail))
