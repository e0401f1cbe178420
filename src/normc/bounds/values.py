"""The range of a norm's value: exact, but for ends on the near side of zero.

Searches run in plain floats. They only pick the parameter of an inequality that holds for all of
its values, and that inequality is then evaluated in intervals.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from normc.bounds.rows import Problem
from normc_ir.core.types import Array
from normc_ir.intervals.arithmetic import UNIT, Interval, choose


def _take(table: Array, index: Array) -> Array:
    return table.ravel()[index + np.arange(0, table.size, table.shape[-1])[:, None]]


class _Segments:
    """Sorted cuts, and between each two the count, sum and sum of squares of some chosen ends.

    `before[j]` is chosen in the segments before cut j, and `after[j]` in those after it, if the
    matching `counts` entry is true.
    """

    def __init__(
        self, cuts: Array, before: Interval, after: Interval, counts: tuple[Any, Any]
    ) -> None:
        order = np.argsort(cuts, axis=-1)
        edge = np.full_like(cuts[:, :1], np.inf)
        self.cuts = np.concatenate([-edge, _take(cuts, order), edge], -1)

        def table(early: Interval, late: Interval) -> Interval:
            early, late = (
                term.map(lambda end, keep=keep: _take(np.where(keep, end, 0.0), order))  # type: ignore[misc]
                for term, keep in zip((early, late), counts, strict=True)
            )
            return early[:, ::-1].running_sum()[:, ::-1] + late.running_sum()

        early, late = (_take(np.broadcast_to(keep, cuts.shape), order) for keep in counts)
        changes = np.concatenate([early.sum(-1, keepdims=True), late.astype(int) - early], -1)
        self.count = np.cumsum(changes, -1).astype(np.float64)  # in integers, and so exact
        self.total = table(before, after)
        self.squares = table(before.square(), after.square())

    def search(self, is_past: Callable[[Array, Array], Array], h: Array) -> Array:
        """For each h, a segment where `is_past(cut, sum((h - end) * (end - cut)))` turns false."""
        count, total, squares = (x[:, :-1] for x in (self.count, self.total.hi, self.squares.hi))
        cuts = self.cuts[:, 1:-1]
        tables = [
            np.ascontiguousarray(x) for x in (cuts, total - cuts * count, cuts * total - squares)
        ]
        size, segment = cuts.shape[-1], np.zeros(h.shape, np.intp)
        for bit in reversed(range(size.bit_length())):
            trial = np.minimum(segment + (1 << bit), size)
            cut, slope, offset = (_take(x, trial - 1) for x in tables)
            segment = np.where(is_past(cut, h * slope + offset), trial, segment)
        return segment

    def distances(self, segment: Array, h: Array) -> tuple[Array, Interval, Interval]:
        """The count of the chosen ends, and the sums of `h - end` and of its square."""
        count = _take(self.count, segment)
        total, squares = (
            x.map(lambda end: _take(end, segment)) for x in (self.total, self.squares)
        )
        first = Interval(h) * count - total
        return count, first, (first - total) * h + squares

    def clip(self, t: Array, segment: Array) -> Array:
        return np.asarray(np.clip(t, _take(self.cuts, segment), _take(self.cuts, segment + 1)))


def _above_the_mean(box: Interval, eps: Interval) -> Any:
    """An upper bound on each y that is valid always, and exact where y can be positive."""
    lo, h, n = box.lo, box.hi, box.lo.shape[-1]
    ends = Interval(np.concatenate([lo, h], -1))
    is_lower = np.arange(2 * n) < n
    segments = _Segments(ends.lo, ends, ends, (is_lower, ~is_lower))
    # Aim a little short, or rounding in the excess would be magnified by 1 / eps.
    margin = 32 * (n + 2) * UNIT * (n * h * h + np.square(box.magnitude).sum(-1, keepdims=True))
    goal = n * eps.lo - margin
    segment = segments.search(
        lambda t, excess: (t < h) & (excess - (h - lo) * np.maximum(lo - t, 0) > goal), h
    )
    count, first, second = segments.distances(segment, h)
    own = choose(lo >= _take(segments.cuts, segment + 1), Interval(h) - lo, Interval(0.0))
    t = segments.clip(h - (goal + second.hi - own.hi**2) / (first.hi - own.hi), segment)
    t = np.where(t < h, t, np.nan)

    # Every other x is t, clipped to its interval. x_i itself stays at h.
    tau, own = Interval(h) - t, Interval(h) - np.clip(t, lo, h)
    moment = (second + tau.square() * (n - count) - own.square()) / n
    excess = (tau * first - second - own * (tau - own)) / n
    top = Interval((moment + Interval(np.maximum(excess.hi, 0)).square() / eps).hi)
    room = tau.square() - top
    return np.where(room.lo > 0, (top / room).sqrt().hi, np.nan)


def _below_the_mean(box: Interval, eps: Interval) -> Any:
    """An upper bound on each y that cannot be positive, and NaN for the others."""
    h, n = box.hi, box.lo.shape[-1]
    mid, radius = box.split()
    lower = Interval(mid) - radius
    segments = _Segments(mid, Interval(mid) + radius, lower, (True, True))
    segment = segments.search(
        lambda t, excess: (t <= h) | (excess - (h - lower.hi) * (lower.hi - t) < n * eps.hi), h
    )
    _, first, second = segments.distances(segment, h)
    own = h - lower  # x_i's midpoint is below t, so its lower end was counted; it stays at h
    gap, moment = (own - first) / n, (second - own.square()) / n + eps
    t = segments.clip(h + moment.hi / gap.hi, segment)
    tau = Interval(np.where((t > h) & (t > mid), t, np.nan)) - h

    offset = Interval((moment - tau * gap * 2).hi)
    least_gap = ((Interval(box.lo).sum() - box.lo - Interval(h) * float(n - 1)) / n).lo
    turn = -offset / tau
    gap = Interval(np.maximum(turn.lo, least_gap), np.maximum(turn.hi, least_gap))
    size = (gap.square() / (tau * gap * 2 + offset - gap.square())).sqrt().lo
    return np.where(least_gap >= 0, -size, np.nan)


def _centered_upper(box: Interval, eps: Interval) -> Any:
    return np.fmin(_above_the_mean(box, eps), _below_the_mean(box, eps))


def _uncentered_upper(box: Interval, eps: Interval) -> Any:
    """y rises with its own x, and its size falls as the other squares grow."""
    squares, h = box.square(), Interval(box.hi)
    least, most = ((Interval(end).sum() - end).at_least(0.0) for end in (squares.lo, squares.hi))
    return (h / ((h.square() + Interval(least.lo, most.hi)) / box.lo.shape[-1] + eps).sqrt()).hi


def value_range(problem: Problem) -> Interval:
    box, upper = problem.x, _uncentered_upper
    if problem.centered:
        box, upper = box - box.split()[0].mean(-1, keepdims=True), _centered_upper
    return Interval(-upper(-box, problem.eps), upper(box, problem.eps))
