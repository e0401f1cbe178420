"""The range of the variance over a box, with a certificate for its floor."""

from typing import NamedTuple

import numpy as np

from normc.bounds.rows import Vector, bisect
from normc_ir.core.types import Array
from normc_ir.intervals.arithmetic import Interval, choose
from normc_ir.intervals.rules import centered_midpoint

_STEPS = 24


class Spread(NamedTuple):
    """At every z of the box, `floor + |z - anchor|² <= variance <= ceiling`."""

    floor: Array
    ceiling: Array
    anchor: Interval

    def plus(self, eps: Interval) -> Interval:
        return (Interval(self.floor, self.ceiling) + eps).at_least(eps.lo)


def spread_of(z: Vector) -> Spread:
    mid, radius = z.mid.hi, z.radius
    lo, hi = mid - radius, mid + radius
    if z.centered:
        limits = lo.min(-1, keepdims=True), hi.max(-1, keepdims=True)

        def mean(values: Array) -> Array:
            return np.asarray(values.mean(-1, keepdims=True))

        nearest = bisect(lambda m: mean(np.clip(m, lo, hi)) > m, *limits, _STEPS)
        farthest = bisect(lambda m: mean(mid + np.copysign(radius, mid - m)) > m, *limits, _STEPS)
        anchor = centered_midpoint(np.clip(nearest, lo, hi), (-1,))
    else:
        anchor, farthest = Interval(np.clip(0, lo, hi)), np.zeros(())
    floor = (z.along(anchor) * 2 - anchor.square().mean()).lo
    ceiling = (abs(z.mid - farthest) + radius).square().mean().hi
    useful = floor > 0
    return Spread(
        np.where(useful, floor, 0.0),
        np.fmin(ceiling, np.inf),
        choose(useful, anchor, Interval(0.0)),
    )
