"""The interval rules that are more than one step of arithmetic.

A bool is an interval within [0, 1]: it is [0, 1] itself where either value is possible.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from normc_ir.core.types import DType, bool_, f16
from normc_ir.intervals.arithmetic import TINY, UNIT, Interval, choose, down, up, within

# NumPy's own accuracy tests hold float64 exp and log to 1 unit in the last place, and tanh to 2.
LIBRARY_ULPS = 16
_LARGEST_UNROLLED_POWER = 2**31

Rule = Callable[..., Interval]


def ordered(function: Callable[..., Any]) -> Rule:
    """For an exact function that never falls as an input rises."""
    return lambda *xs, **params: Interval(
        function(*(x.lo for x in xs), **params), function(*(x.hi for x in xs), **params)
    )


def _library(function: np.ufunc, lowest: float, highest: float) -> Rule:
    """For a rising function that is not correctly rounded."""

    def pad(t: Any) -> Any:
        return LIBRARY_ULPS * (2 * UNIT * np.abs(t) + TINY)

    def rule(x: Interval) -> Interval:
        lo, hi = function(x.lo), function(x.hi)
        return Interval(down(lo - pad(lo)), up(hi + pad(hi))) & Interval(lowest, highest)

    return rule


exp = _library(np.exp, 0.0, np.inf)
log = _library(np.log, -np.inf, np.inf)
tanh = _library(np.tanh, -1.0, 1.0)


def sigmoid(x: Interval) -> Interval:
    return (1 / (1 + exp(-x))) & Interval(0.0, 1.0)


def add(a: Interval, b: Interval) -> Interval:
    """Leaves exact sums exact, so that an exponent such as 3 - 1 stays a whole number."""

    def end(x: Any, y: Any, outward: Callable[[Any], Any]) -> Any:
        total = x + y
        # Subtracting the larger term is always exact, so both hold only if nothing was lost.
        return np.where((total - x == y) & (total - y == x), total, outward(total))

    return Interval(end(a.lo, b.lo, down), end(a.hi, b.hi, up))


def _whole_power(base: Interval, exponent: int) -> Interval:
    if exponent < 0:
        return _whole_power(base, -exponent).reciprocal()
    if exponent < 2:
        return base if exponent else Interval(np.ones_like(base.lo))
    if exponent % 2 == 0:
        return _whole_power(base, exponent // 2).square()
    lo, hi = (_whole_power(Interval(end), exponent - 1) * end for end in (base.lo, base.hi))
    return Interval(lo.lo, hi.hi)


def power(base: Interval, exponent: Interval) -> Interval:
    first = np.ravel(exponent.lo)[0] if np.size(exponent.lo) else 0
    uniform = np.all(exponent.lo == first) and np.all(exponent.hi == first)
    if uniform and abs(first) < _LARGEST_UNROLLED_POWER and first == int(first):
        return _whole_power(base, int(first))
    # A negative base has a power only for whole exponents, and then one of either sign.
    size = exp(exponent * log(abs(base)))
    signed = ~(base.lo >= 0) & ~(np.ceil(exponent.lo) > exponent.hi)
    return choose(signed, within(size), size)


def _truth(certain: Any, impossible: Any) -> Interval:
    return Interval(np.where(certain, 1.0, 0.0), np.where(impossible, 0.0, 1.0))


def less(a: Interval, b: Interval) -> Interval:
    return _truth(a.hi < b.lo, a.lo >= b.hi)


def equal(a: Interval, b: Interval) -> Interval:
    return _truth((a.lo >= b.hi) & (a.hi <= b.lo), (a.hi < b.lo) | (b.hi < a.lo))


def logical_not(x: Interval) -> Interval:
    return Interval(1 - x.hi, 1 - x.lo)


def where(condition: Interval, a: Interval, b: Interval) -> Interval:
    return choose(condition.lo == 1, a, choose(condition.hi == 0, b, a | b))


def maximum(a: Interval, b: Interval) -> Interval:
    return Interval(np.fmax(a.lo, b.lo), np.maximum(a.hi, b.hi))


def minimum(a: Interval, b: Interval) -> Interval:
    return -maximum(-a, -b)


def sign(x: Interval) -> Interval:
    return x.map(np.sign) & Interval(-1.0, 1.0)


def cast(x: Interval, dtype: DType) -> Interval:
    """Holds the value both before and after it is rounded."""
    if dtype == bool_:
        return logical_not(equal(x, Interval(0.0)))
    smallest, largest = (2.0**-14, 65504.0) if dtype == f16 else (2.0**-126, 3.38e38)
    lo, hi = (
        Interval(end).widened(up(np.maximum(abs(end), smallest) * 2.0 ** (1 - dtype.precision)))
        for end in (x.lo, x.hi)
    )
    return Interval(
        np.where(lo.lo >= -largest, lo.lo, np.nan), np.where(hi.hi <= largest, hi.hi, np.nan)
    )


def centered_midpoint(mid: Any, axes: tuple[int, ...]) -> Interval:
    """Encloses `mid - mean(mid)`. Taking out one element first keeps a large mean harmless."""
    first = tuple(
        slice(1) if axis in axes or axis - mid.ndim in axes else slice(None)
        for axis in range(mid.ndim)
    )
    shifted: Interval = Interval(mid) - mid[first]
    return shifted - shifted.mean(axes)


def centered_radius(radius: Any, axes: tuple[int, ...]) -> Any:
    """How far centred values can move, when each value moves by at most its radius."""
    count = float(np.prod([radius.shape[axis] for axis in axes]))
    return (Interval(radius) * (1 - 2 / Interval(count)) + Interval(radius).mean(axes)).hi


def center(x: Interval, axes: tuple[int, ...]) -> Interval:
    mid, radius = x.split()
    return centered_midpoint(mid, axes).widened(centered_radius(radius, axes))
