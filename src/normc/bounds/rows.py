"""What every rule for a norm is given: rows of boxes, and the parts that are wanted."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from normc_ir.core.types import Array
from normc_ir.intervals.arithmetic import Interval
from normc_ir.intervals.rules import centered_midpoint, centered_radius


class Problem(NamedTuple):
    """y = z / sqrt(mean(z²) + eps) along the last axis of [rows, n]; z is x, centred or not."""

    x: Interval
    left: Interval
    right: Interval
    mixed: Interval
    eps: Interval
    centered: bool

    @property
    def n(self) -> int:
        return int(self.x.lo.shape[-1])


# A rule's results by name: "value", the first differentials "left" and "right", and "second".
Parts = dict[str, Interval]
RowRule = Callable[[Problem, Collection[str]], Parts]


def inner(f: Interval, g: Interval | Array) -> Interval:
    """The inner product that all the rules use: the mean of the products."""
    return (f * g).mean()


def norm(f: Interval) -> Interval:
    return f.square().mean().sqrt()


class Vector:
    """A box as midpoint plus offset, after any centring; `radius` bounds the offset before it."""

    def __init__(self, box: Interval, centered: bool) -> None:
        self.centered = centered
        mid, self.radius = box.split()
        self.is_point = not self.radius.any()
        self.mid = centered_midpoint(mid, (-1,)) if centered else Interval(mid)

    @cached_property
    def reach(self) -> Any:
        """How far each element can be from the midpoint's."""
        return centered_radius(self.radius, (-1,)) if self.centered else self.radius

    @cached_property
    def box(self) -> Interval:
        return self.mid if self.is_point else self.mid.widened(self.reach)

    @cached_property
    def mid_norm(self) -> Interval:
        return norm(self.mid)

    @cached_property
    def radius_norm(self) -> Interval:
        return norm(Interval(self.radius))

    def sway(self, g: Interval) -> Interval:
        """How far the inner product with a centred `g` can be from the midpoint's."""
        return inner(Interval(g.magnitude), self.radius)

    def along(self, g: Interval) -> Interval:
        """The range of the inner product with a centred `g`."""
        return inner(self.mid, g).widened(self.sway(g))


def bisect(is_too_low: Callable[[Array], Any], low: Array, high: Array, steps: int) -> Array:
    for _ in range(steps):
        middle = low / 2 + high / 2
        below = is_too_low(middle)
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return low / 2 + high / 2
