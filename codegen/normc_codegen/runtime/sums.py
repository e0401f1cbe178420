"""Reductions in the Numba target's loops. The order of every addition is fixed here."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, register_jitable

from normc_codegen.runtime.common import F64
from normc_codegen.runtime.compiling import compiled
from normc_codegen.runtime.elementary import logical_not, maximum, minimum, real, where
from normc_codegen.runtime.memory import flat_view
from normc_codegen.runtime.vectors import (
    I32,
    I64,
    Vector,
    either,
    halves,
    lanes,
    live_lanes,
)
from normc_ir.core.types import Array

# How the parts of a total merge.
SUM = 0
MAX = 1
MIN = 2


@intrinsic
def within(context: Any, index: Any, new: Any, old: Any) -> Any:
    """`new` in those lanes of `index` that exist, and `old` past the end of the row."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        count = builder.extract_value(operands[0], 1)
        return either(
            builder,
            builder.icmp_signed("==", count, I64(index.width)),
            lambda: operands[1],
            lambda: builder.select(live_lanes(builder, count, index.width), *operands[1:]),
        )

    return new(index, new, new), generate


def fold_lanes(vector: Any, merge: Any) -> Any:
    """Merge a vector's halves until one number is left."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        (value,) = operands
        while value.type.count > 1:
            value = merge(builder, *halves(builder, value))
        return builder.extract_element(value, I32(0))

    return (vector.dtype(vector), generate) if isinstance(vector, Vector) else None


@intrinsic
def lane_sum(context: Any, vector: Any) -> Any:
    return fold_lanes(vector, ir.IRBuilder.fadd)


@intrinsic
def lane_any(context: Any, vector: Any) -> Any:
    return fold_lanes(vector, ir.IRBuilder.or_)


@intrinsic
def largest_number(context: Any, vector: Any) -> Any:
    def larger(builder: Any, a: Any, b: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, b), a, b)

    return fold_lanes(vector, larger)


@register_jitable(forceinline=True)
def lane_max(vector: Any) -> Any:
    """One test for NaN is much cheaper than one at each step."""
    has_nan = lane_any(logical_not(vector <= np.float32(np.inf)))
    return where(has_nan, np.float32(np.nan), largest_number(vector))


@register_jitable(forceinline=True)
def lane_min(vector: Any) -> Any:
    return -lane_max(-vector)


@register_jitable(error_model="numpy", forceinline=True)
def spread(pivot: Any, total: Any, squares: Any, count: Any, may_move: bool) -> Any:
    """From sums around a pivot: the pivot, the mean's drift from it, and the variance.

    The last result says that the variance has cancelled. The pivot is then a better one.
    """
    drift = total / count
    variance = squares / count - drift * drift
    zero = np.float32(0)
    is_far, is_lost = drift * drift > np.float32(4) * variance, pivot * zero != zero
    better = where(is_lost, zero, where(is_far, pivot + drift, pivot))
    return where(may_move, better, pivot), drift, variance, is_far | is_lost


@register_jitable(forceinline=True)
def flush(run: Any, total: Any) -> None:
    """Move short sums into float64 totals, before their rounding builds up."""
    short, long = flat_view(run), flat_view(total)
    for i in lanes(len(short)):
        long[i] += short[i]
        short[i] = 0


def merge_parts(kind: int, total: Array, parts: Array, spans: Array) -> None:
    """Merge each block's part into its span of the total, in order: threads change no bit."""
    whole = flat_view(total)
    for block in range(len(spans)):
        source, target = spans[block, 0], spans[block, 1]
        for i in lanes(spans[block, 2]):
            a, b = whole[target + i], parts[source + i]
            whole[target + i] = (
                a + b if kind == SUM else maximum(a, b) if kind == MAX else minimum(a, b)
            )


def spread_each(
    pivot: Array, drift: Array, variance: Array, count: int, is_sample: bool, is_last: bool
) -> bool:
    pivots, drifts, variances = flat_view(pivot), flat_view(drift), flat_view(variance)
    again = is_sample
    for i in lanes(len(pivots)):
        squares = where(is_sample, 0.0, variances[i])  # so that a sample always moves the pivot
        better, drifts[i], new, far = spread(pivots[i], drifts[i], squares, count, not is_last)
        nearest = real(better)
        pivots[i], variances[i] = where(nearest * 0 == 0, nearest, pivots[i]), maximum(new, 0.0)
        again |= lane_any(far) and not is_last
    for i in lanes(len(pivots) if again else 0):
        drifts[i] = variances[i] = 0
    return again


def end_round(*arguments: Any) -> bool:
    """See `settle`. The last argument is the type that the loops compute in."""
    return bool(compiled(spread_each, arguments[-1] is F64)(*arguments[:-1]))
