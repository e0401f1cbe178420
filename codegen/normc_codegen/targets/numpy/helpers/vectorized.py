"""Helpers for the work within a block."""

import contextvars
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from normc_codegen.machine import RUN
from normc_codegen.schedule.variance import is_far
from normc_codegen.targets.numpy.helpers.common import BOOL, F32, F64
from normc_ir.core.types import Array

ONES = np.ones(RUN, F32)


def row_blocks(count: int, step: int) -> Iterable[int | slice]:
    """Slices of `step` rows. A lone row gets an index, so its statistics are cheap scalars."""
    if count == 1:
        return (0,)
    if count <= step:
        return (slice(None),)
    step = step or 1
    return (slice(start, start + step) for start in range(0, count, step))


@functools.cache
def error_state(strict: bool) -> contextvars.Context:
    """NumPy keeps its settings in a context. Copying one is much faster than `np.errstate`."""
    context, range_errors = contextvars.Context(), "raise" if strict else "ignore"
    context.run(np.seterr, all="ignore", over=range_errors, under=range_errors)  # type: ignore[arg-type]
    return context


def run_block(
    body: Callable[..., Any],
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    staged: bool = False,
) -> Any:
    """Compute a block in float32, and again in float64 if a step leaves float32's range."""
    run = error_state(True).copy().run
    try:
        return run(run_as, F32, body, inputs, outputs) if staged else run(body, *inputs, *outputs)
    except FloatingPointError:
        pass  # leaving the handler frees the failed attempt's scratch
    return error_state(False).copy().run(run_as, F64, body, inputs, outputs)


def run_as(
    dtype: np.dtype[Any],
    body: Callable[..., Any],
    inputs: Sequence[Array],
    outputs: Sequence[Array],
) -> Any:
    """Compute a block in `dtype`. An output of another type, or over an input, is written last."""
    inputs = [x if x.dtype == BOOL else x.astype(dtype, copy=False) for x in inputs]
    targets = []
    for y in outputs:
        kind = BOOL if y.dtype == BOOL else dtype
        direct = y.dtype == kind and not any(np.may_share_memory(x, y) for x in inputs)
        targets.append(y if direct else np.empty_like(y, kind))
    totals = body(*inputs, *targets)
    for y, target in zip(outputs, targets, strict=True):
        if target is not y:
            with np.errstate(all="ignore"):
                y[...] = target
    return totals


def unbuffer(block: Array) -> None:
    """NumPy copies short rows into a buffer to broadcast them; long rows are faster in place."""
    if block.size > 16384 and block.shape[-1] >= 384:
        np.setbufsize(384)


def column(values: Any) -> Any:
    """One value per row, ready to broadcast along the rows. A lone row's stays a fast scalar."""
    return values[:, None] if values.ndim else values


def off_center(mean: Any, variance: Any) -> Any:
    """Whether some mean so dwarfs its spread that its own rounding error matters."""
    if not mean.ndim:
        return is_far(mean, variance)
    # The first test is the cheaper one, and nearly always settles it.
    return np.count_nonzero(mean * mean > variance) and np.count_nonzero(is_far(mean, variance))


def tiled(ufunc: np.ufunc, x: Array, row: Array, out: Array, axis: int = -2) -> None:
    """`ufunc(x, row, out)`, where `row` repeats along `axis`. Short rows are taken many at once."""
    if x.size < 65536 or x.ndim < -axis or x.shape[axis] < 64 or not out.flags.c_contiguous:
        ufunc(x, row, out)
        return
    lead, (n, *trail) = x.shape[:axis], x.shape[axis:]
    tile = np.empty((*lead, min(n // 8, 8192 // math.prod(trail) + 1), *trail), out.dtype)
    tile[...] = row
    x, tile, out = (a.reshape(*lead, 1, -1) for a in (x, tile, out))
    rest = x.shape[-1] % tile.shape[-1]
    ufunc(x[..., :rest], tile[..., :rest], out[..., :rest])
    shape = (*lead, -1, tile.shape[-1])
    ufunc(x[..., rest:].reshape(shape), tile, out[..., rest:].reshape(shape))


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
    if other.ndim or other:
        np.bitwise_xor(chosen, other, out=bits)
        bits *= np.logical_not(condition)
        bits ^= chosen
    else:
        np.multiply(chosen, condition, out=bits)


def round_to(x: Any, dtype: np.dtype[Any]) -> Any:
    """An explicit cast, after which the work goes on in the type of x."""
    with np.errstate(all="ignore"):
        return x.astype(dtype).astype(x.dtype)


def reduce_short_rows(ufunc: np.ufunc, x: Array) -> Any:
    """NumPy's cost is per row, so many short rows are turned into a few long ones first."""
    if x.size < 32 * x.shape[-1]:
        return ufunc.reduce(x, -1)
    return ufunc.reduce(x.reshape(-1, x.shape[-1]).T.copy()).reshape(x.shape[:-1])


def row_sum(x: Array, weights: Array | None = None, axes: int = 1) -> Any:
    """The sum of x, or of x * weights, over the last `axes` axes."""
    shape = x.shape
    n = math.prod(shape[-axes:])
    if axes > 1:
        is_square = weights is x
        x = x.reshape(*shape[:-axes], n)
        if weights is not None:
            weights = x if is_square else weights.reshape(*weights.shape[:-axes], n)
    if n <= RUN:
        return np.vecdot(x, ONES[:n] if weights is None else weights)
    whole, runs = n - n % RUN, (n // RUN, RUN)
    w = (
        ONES.astype(x.dtype)
        if weights is None
        else weights[..., :whole].reshape(weights.shape[:-1] + runs)
    )
    total = np.vecdot(x[..., :whole].reshape(x.shape[:-1] + runs), w).sum(-1)
    if whole < n:
        total += row_sum(x[..., whole:], None if weights is None else weights[..., whole:])
    return total


def column_sum(x: Array, axis: int, weights: Array | None = None) -> Any:
    """The sum of x over an outer axis. `weights` has that axis as its last."""
    if x.ndim == 2 and len(x) <= 256 and (weights is None or weights.ndim == 1):
        return (ONES[: len(x)] if weights is None else weights) @ x  # `dot` would hide 0 * inf
    lead, (n, *trail) = x.shape[:axis], x.shape[axis:]
    width = math.prod(trail)
    x = x.reshape(*lead, n, width)
    if n <= 256:
        total = ONES[:n] @ x if weights is None else weights[..., None, :] @ x
        return total.reshape((*lead, *trail))
    whole, runs = n - n % 128, (n // 128, 128)
    w = None if weights is None else weights[..., :whole].reshape(weights.shape[:-1] + runs)
    total = column_sum(column_sum(x[..., :whole, :].reshape(*lead, *runs, width), -2, w), -2)
    if whole < n:
        total += column_sum(
            x[..., whole:, :], -2, None if weights is None else weights[..., whole:]
        )
    return total.reshape((*lead, *trail))
