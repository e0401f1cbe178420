"""Interval arithmetic on float64 arrays, rounded outward. docs/bounds.md says why it is sound.

A NaN end means that the end is unknown. Arithmetic and hulls pass it on, and an intersection takes
the other interval's end. Callers silence NumPy's warnings.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from normc_ir.core.types import Array

UNIT = 2.0**-53  # the largest relative error of one correctly rounded operation
TINY = 2.0**-1022  # more than any error that underflow causes

Operand: TypeAlias = "Interval | Array | float"


def _step(t: Any) -> Any:
    step = np.abs(t)
    step *= 2 * UNIT
    step += TINY
    return step


def down(t: Any) -> Any:
    """At most the float below t, and several times quicker than `nextafter`."""
    return t - _step(t)


def up(t: Any) -> Any:
    return t + _step(t)


def sum_error(magnitudes: Any, count: int) -> Any:
    """The most error in any sum of `count` rounded products whose magnitudes sum to this."""
    return magnitudes * (2 * (count + 2) * UNIT) + (count + 1) * TINY


class Interval:
    """An array of intervals. Plain numbers and arrays are exact points."""

    __slots__ = ("hi", "lo")
    __array_ufunc__ = None  # so that `array * interval` comes here

    def __init__(self, lo: Any, hi: Any = None) -> None:
        self.lo: Any = lo
        self.hi: Any = lo if hi is None else hi

    @staticmethod
    def of(value: Operand) -> Interval:
        return value if isinstance(value, Interval) else Interval(value)

    def map(self, function: Callable[[Any], Any]) -> Interval:
        """Apply an exact function that preserves order, such as a reshape or a maximum."""
        return Interval(function(self.lo), None if self.is_point else function(self.hi))

    def __getitem__(self, index: Any) -> Interval:
        return self.map(lambda end: end[index])

    @property
    def is_point(self) -> bool:
        return self.lo is self.hi

    @property
    def magnitude(self) -> Any:
        """The greatest absolute value."""
        return np.abs(self.lo) if self.is_point else np.maximum(-self.lo, self.hi)

    def split(self) -> tuple[Any, Any]:
        """A midpoint, and a radius that reaches both ends from it."""
        if self.is_point:
            return self.lo, np.zeros_like(self.lo)
        thin = self.lo == self.hi
        mid = np.where(thin, self.lo, self.lo / 2 + self.hi / 2)
        return mid, np.where(thin, 0.0, up(np.maximum(self.hi - mid, mid - self.lo)))

    def __neg__(self) -> Interval:
        return Interval(-self.hi, None if self.is_point else -self.lo)

    def __abs__(self) -> Interval:
        return Interval(np.fmax(np.fmax(self.lo, -self.hi), 0.0), self.magnitude)

    def __add__(self, other: Operand) -> Interval:
        other = Interval.of(other)
        return Interval(down(self.lo + other.lo), up(self.hi + other.hi))

    def __sub__(self, other: Operand) -> Interval:
        other = Interval.of(other)
        return Interval(down(self.lo - other.hi), up(self.hi - other.lo))

    def __rsub__(self, other: Operand) -> Interval:
        return Interval.of(other) - self

    def __mul__(self, other: Operand) -> Interval:
        a, b = self, Interval.of(other)
        if np.size(a.lo) < np.size(b.lo):
            a, b = b, a
        # Look at the smaller operand's signs: a factor that is not negative keeps ends apart.
        if np.size(b.lo) < np.size(a.lo) and np.min(b.lo, initial=0) >= 0:
            if b.is_point:
                return Interval(down(a.lo * b.lo), up(a.hi * b.lo))
            lo, hi = np.minimum(a.lo * b.lo, a.lo * b.hi), np.maximum(a.hi * b.lo, a.hi * b.hi)
        else:
            products = [x * y for x in a.ends() for y in b.ends()]
            lo = hi = products.pop()
            for product in products:
                lo, hi = np.minimum(lo, product), np.maximum(hi, product)
        return Interval(down(lo), up(hi))

    __radd__, __rmul__ = __add__, __mul__

    def ends(self) -> tuple[Any, ...]:
        return (self.lo,) if self.is_point else (self.lo, self.hi)

    def reciprocal(self) -> Interval:
        one = np.where((self.lo > 0) | (self.hi < 0), 1.0, np.nan)
        return Interval(down(one / self.hi), up(one / self.lo))

    def __truediv__(self, other: Operand) -> Interval:
        return self * Interval.of(other).reciprocal()

    def __rtruediv__(self, other: Operand) -> Interval:
        return Interval.of(other) * self.reciprocal()

    def at_least(self, floor: Any) -> Interval:
        """Use the knowledge that the value is not below `floor`."""
        return Interval(np.fmax(self.lo, floor), self.hi)

    def square(self) -> Interval:
        size = abs(self)
        return Interval(down(size.lo * size.lo), up(size.hi * size.hi)).at_least(0.0)

    def sqrt(self) -> Interval:
        """Of the part that is not negative."""
        return Interval(down(np.sqrt(self.lo)), up(np.sqrt(self.hi))).at_least(0.0)

    def __and__(self, other: Interval) -> Interval:
        return Interval(np.fmax(self.lo, other.lo), np.fmin(self.hi, other.hi))

    def __or__(self, other: Interval) -> Interval:
        return Interval(np.minimum(self.lo, other.lo), np.maximum(self.hi, other.hi))

    def widened(self, radius: Operand) -> Interval:
        """Plus or minus the most that `radius` can be."""
        return self + within(radius)

    def _summed(self, add: Callable[[Any], Any], count: int) -> Interval:
        return Interval(
            down(add(self.lo) - sum_error(add(np.abs(self.lo)), count)),
            up(add(self.hi) + sum_error(add(np.abs(self.hi)), count)),
        )

    def _count(self, axes: tuple[int, ...]) -> int:
        return int(np.prod([np.shape(self.lo)[axis] for axis in axes]))

    def sum(self, axes: tuple[int, ...] = (-1,)) -> Interval:
        return self._summed(lambda end: np.sum(end, axes, keepdims=True), self._count(axes))

    def mean(self, axes: tuple[int, ...] = (-1,)) -> Interval:
        return self.sum(axes) / float(self._count(axes))

    def running_sum(self) -> Interval:
        """Along the last axis, starting with the empty sum."""

        def add(end: Array) -> Array:
            return np.cumsum(np.concatenate([np.zeros_like(end[..., :1]), end], -1), -1)

        return self._summed(add, self._count((-1,)))

    def __matmul__(self, other: Interval) -> Interval:
        (a, a_radius), (b, b_radius) = self.split(), other.split()
        count = a.shape[-1]
        spread = np.abs(a) @ b_radius + a_radius @ up(np.abs(b) + b_radius)
        error = (
            Interval(spread)
            + sum_error(spread, 2 * count)
            + sum_error(np.abs(a) @ np.abs(b), count)
        )
        return Interval(a @ b).widened(error)


def within(radius: Operand) -> Interval:
    """From minus to plus the most that `radius` can be."""
    most = Interval.of(radius).hi
    return Interval(-most, most)


def choose(condition: Any, chosen: Interval, other: Interval) -> Interval:
    return Interval(
        np.where(condition, chosen.lo, other.lo), np.where(condition, chosen.hi, other.hi)
    )
