"""The boxes that users give and get."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from normc.tracing.operands import real_array
from normc_ir.core.errors import ArgumentError, ShapeError
from normc_ir.core.sizes import Shape
from normc_ir.core.types import Array
from normc_ir.intervals.arithmetic import Interval, down, up


def _finite(value: Any, label: str) -> Interval:
    array = real_array(value, label)
    exact = array.astype(np.float64, copy=False)
    if not np.isfinite(exact).all():
        index = np.argwhere(~np.isfinite(exact))[0].tolist()
        raise ArgumentError(f"{label} must be finite, got {exact[tuple(index)]} at {index}")
    if array.dtype.kind in "iu" and np.any(large := np.abs(exact) >= 2**53):
        return Interval(np.where(large, down(exact), exact), np.where(large, up(exact), exact))
    return Interval(exact)


def _between(lo: Any, hi: Any, label: str) -> Interval:
    lo, hi = _finite(lo, f"{label}: lo").lo, _finite(hi, f"{label}: hi").hi
    if lo.shape != hi.shape:
        raise ShapeError(
            f"{label}: lo and hi must have one shape, got {Shape(lo.shape)} and {Shape(hi.shape)}"
        )
    if np.any(lo > hi):
        index = tuple(np.argwhere(lo > hi)[0].tolist())
        raise ArgumentError(
            f"{label}: lo must not be above hi, got {lo[index]} > {hi[index]} at {list(index)}"
        )
    return Interval(lo, hi)


class Box:
    """All real arrays between `lo` and `hi`, ends included. A result's ends may be infinite."""

    __slots__ = ("hi", "lo")

    def __init__(self, lo: Any, hi: Any) -> None:
        ends = _between(lo, hi, "Box")
        self.lo: Array = np.array(ends.lo)
        self.hi: Array = np.array(ends.hi)

    @classmethod
    def around(cls, center: Any, radius: Any) -> Box:
        """`center` plus or minus `radius`, rounded outward."""
        center, radius = _finite(center, "Box: center"), _finite(radius, "Box: radius")
        if np.any(radius.lo < 0):
            raise ArgumentError(f"Box: radius must not be negative, got {radius.lo.min()}")
        try:
            with np.errstate(all="ignore"):
                ends = center.widened(radius)
        except ValueError:
            shapes = Shape(radius.lo.shape), Shape(center.lo.shape)
            raise ShapeError(
                f"Box: radius of shape {shapes[0]} does not fit center of shape {shapes[1]}"
            ) from None
        return cls(ends.lo, ends.hi)

    @classmethod
    def unchecked(cls, lo: Array, hi: Array) -> Box:
        box = object.__new__(cls)
        box.lo, box.hi = lo, hi
        return box

    def __repr__(self) -> str:
        return f"Box(lo={self.lo!r}, hi={self.hi!r})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lo.shape

    @property
    def width(self) -> Array:
        with np.errstate(over="ignore"):
            return self.hi - self.lo

    def contains(self, values: Any) -> bool:
        return bool(np.all((self.lo <= values) & (values <= self.hi)))


class Enclosure(NamedTuple):
    value: Box  # f(x)
    first: Box  # Df(x)[left]
    second: Box  # D²f(x)[left, right] + Df(x)[mixed]


def as_interval(value: Any, label: str) -> Interval:
    """Check a box, or an array, which is a box of zero width."""
    return _between(value.lo, value.hi, label) if isinstance(value, Box) else _finite(value, label)


def as_box(interval: Interval) -> Box:
    """An unknown end becomes an infinite one."""
    return Box.unchecked(
        np.asarray(np.fmax(interval.lo, -np.inf)), np.asarray(np.fmin(interval.hi, np.inf))
    )
