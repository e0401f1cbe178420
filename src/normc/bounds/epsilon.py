"""TorchLean's rule: the product rule on magnitudes, with 1 / sqrt(eps) for the reciprocal spread.

It is sound and quick, and at a small eps very wide. `method="epsilon"` applies it to any shape.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from normc.bounds.box import Box, as_interval
from normc.bounds.rows import Parts, Problem
from normc.tracing.operands import integer
from normc_ir.core.errors import ShapeError
from normc_ir.core.types import Array
from normc_ir.intervals.arithmetic import Interval, within


def _radii(box: Interval, centered: bool) -> Interval:
    if centered:
        box = box - box.lo[..., :1]  # a shift changes nothing, but a large mean would blur the rest
        box = box - box.mean()
    return Interval(box.magnitude)


def magnitude(box: Any) -> Array:
    """The greatest absolute value in each interval."""
    return np.asarray(as_interval(box, "magnitude: box").magnitude)


@np.errstate(all="ignore")
def centered_radii(box: Any) -> Array:
    """The magnitudes of a box minus its interval mean, along the last axis."""
    return np.asarray(np.fmin(_radii(as_interval(box, "centered_radii: box"), True).hi, np.inf))


@np.errstate(all="ignore")
def mean_radius(radii: Any) -> Array:
    """An upper bound on the mean of radii along the last axis, which it keeps with size 1."""
    return np.asarray(np.fmin(as_interval(radii, "mean_radius: radii").mean().hi, np.inf))


def rows_from_flat(box: Any, width: int) -> Box:
    """Check a flat box, and restore its rows."""
    ends = as_interval(box, "rows_from_flat: box")
    if ends.lo.ndim != 1 or integer(width, "rows_from_flat: width") < 1 or ends.lo.size % width:
        raise ShapeError(
            f"rows_from_flat: box must be flat and a whole number of rows of width {width}, "
            f"got shape {list(ends.lo.shape)}"
        )
    return Box(ends.lo.reshape(-1, width), ends.hi.reshape(-1, width))


def row_rule(problem: Problem, wanted: Collection[str]) -> Parts:
    """Bounds for each row, from its own box, before gamma and beta."""
    u = _radii(problem.x, problem.centered)
    t = 1 / Interval(problem.eps.lo).sqrt()
    parts = {"value": within(u * t)}
    if set(wanted) <= {"value"}:
        return parts
    a, b, c = (
        _radii(box, problem.centered) for box in (problem.left, problem.right, problem.mixed)
    )
    # The q bound the differentials of the variance, and the r those of the reciprocal spread.
    q_left, q_right, q_both = ((term.mean() * 2) for term in (u * a, u * b, a * b + u * c))
    half_t3 = t.square() * t * 0.5
    r_left, r_right = half_t3 * q_left, half_t3 * q_right
    curvature = half_t3 * t.square() * 1.5 * q_left * q_right  # 3 t^5 qL qR / 4
    r_both = curvature + half_t3 * q_both
    return parts | {
        "left": within(a * t + u * r_left),
        "right": within(b * t + u * r_right),
        "second": within(c * t + a * r_right + b * r_left + u * r_both),
    }
