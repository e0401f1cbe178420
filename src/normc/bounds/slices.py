"""Differentials by slices of the variance, which is the tighter way on wide boxes.

With r = 1 / sqrt(variance + eps), y = r z, and a, b, c the centred directions:

    first  = r (a - <y,a> y)
    second = r² ((3 <y,a> <y,b> - <a,b>) y - <y,b> a - <y,a> b) + r (c - <y,c> y)

On a slice, r is nearly known and y lies in two balls: one around r * anchor, and one around zero.
"""

import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from normc.bounds.rows import Parts, Problem, Vector, inner
from normc.bounds.spread import Spread
from normc_ir.intervals.arithmetic import Interval, within

SLICES = 16
_ELEMENTS_AT_ONCE = 16384


class _Axis(NamedTuple):
    """A fixed centred vector f, by what bounds <y, f>."""

    norm: Interval
    on_anchor: Interval  # <anchor, f>
    on_z: Interval  # the range of <z, f>


class _Pair:
    """What bounds <y, f> <y, g>, whatever the slice."""

    def __init__(self, f: _Axis, g: _Axis, overlap: Interval) -> None:
        self.on_unit_ball = overlap.widened(f.norm * g.norm) * 0.5 | Interval(0.0)
        self.on_anchor = f.on_anchor * g.on_anchor
        self.slope = _norm_of_sum(g.on_anchor, f.norm, f.on_anchor, g.norm, overlap)


def _norm_of_sum(p: Interval, f: Interval, q: Interval, g: Interval, overlap: Interval) -> Interval:
    """At least the norm of p F + q G, given the norms f and g of F and G, and <F, G>."""
    return Interval(((p * f).square() + (q * g).square() + p * q * overlap * 2).sqrt().hi)


class _Slice:
    """Some slices of variance + eps, along a new leading axis."""

    def __init__(self, total: Interval, spread: Spread, eps: Interval) -> None:
        self.r2 = total.reciprocal().at_least(0.0)
        self.r = self.r2.sqrt()
        least = Interval(self.r2.lo)
        self.near = Interval(
            (1 - (eps + spread.floor) * least).sqrt().hi
        )  # radius around r * anchor
        self.size = Interval((1 - eps * least).sqrt().hi)  # radius around zero

    def project(self, f: _Axis) -> Interval:
        around_anchor = (self.r * f.on_anchor).widened(self.near * f.norm)
        return self.r * f.on_z & around_anchor & within(self.size * f.norm)

    def product(self, pair: _Pair, first: Interval, second: Interval) -> Interval:
        expanded = self.r2 * pair.on_anchor + pair.on_unit_ball * Interval(self.near.square().hi)
        in_ball = pair.on_unit_ball * Interval(self.size.square().hi)
        return (
            first * second
            & in_ball
            & expanded.widened(pair.slope * Interval((self.r * self.near).hi))
        )


class _Direction:
    def __init__(self, vector: Vector, z: Vector, spread: Spread, element: _Axis) -> None:
        self.vector = vector
        self.axis = _Axis(vector.mid_norm, inner(spread.anchor, vector.mid), z.along(vector.mid))
        self.with_element = _Pair(element, self.axis, vector.mid)
        self.sway = _least(
            vector.sway(z.box), vector.sway(z.mid) + z.radius_norm * vector.radius_norm
        )

    def drift(self, on: _Slice) -> Interval:
        """How far <y, direction> can be from its value for the direction's midpoint."""
        return _least(on.size * self.vector.radius_norm, on.r * self.sway)


def _least(*bounds: Interval) -> Interval:
    return Interval(functools.reduce(np.fmin, (bound.hi for bound in bounds)))


class _Differentials:
    def __init__(self, problem: Problem, vectors: dict[str, Vector], spread: Spread) -> None:
        z = vectors["x"]
        self.problem = problem
        # An element of a centred vector is its inner product with a vector of this norm.
        unit_norm = Interval(float(problem.n - problem.centered)).sqrt()
        self.element = _Axis(unit_norm, spread.anchor, z.box)
        self.directions = {
            name: _Direction(vector, z, spread, self.element)
            for name, vector in vectors.items()
            if name != "x"
        }
        if "mixed" in vectors:
            left, right = self.directions["left"], self.directions["right"]
            a, b = left.vector, right.vector
            overlap = inner(a.mid, b.mid)
            self.both = _Pair(left.axis, right.axis, overlap)
            self.overlap = overlap.widened(
                b.sway(a.mid) + a.sway(b.mid) + a.radius_norm * b.radius_norm
            )
            self.cross_on_anchor = a.mid * right.axis.on_anchor + b.mid * left.axis.on_anchor
            self.cross_norm = _norm_of_sum(a.mid, b.mid_norm, b.mid, a.mid_norm, overlap)
            norms = (a.mid_norm + a.radius_norm) * (b.mid_norm + b.radius_norm)
            self.cap = within(norms * unit_norm * (4 / Interval(3.0)).sqrt())

    def first(self, on: _Slice, y: Interval, name: str) -> Interval:
        direction = self.directions[name]
        vector = direction.vector
        result = vector.mid - on.product(direction.with_element, y, on.project(direction.axis))
        if not vector.is_point:
            shift, size = float(self.problem.centered), Interval(y.magnitude)
            diagonal = (1 - (Interval(y.square().lo) + shift) / self.problem.n) * vector.radius
            by_entries = diagonal + ((size * on.size).square() + shift).sqrt() * vector.radius_norm
            result = result.widened(_least(size * direction.drift(on) + vector.reach, by_entries))
        return result * on.r

    def curvature(self, on: _Slice, y: Interval) -> Interval:
        left, right = self.directions["left"], self.directions["right"]
        a, b = left.vector, right.vector
        alpha, beta = on.project(left.axis), on.project(right.axis)
        both = on.product(self.both, alpha, beta)
        around_anchor = (self.cross_on_anchor * on.r).widened(self.cross_norm * on.near)
        cross = (a.mid * beta + b.mid * alpha) & around_anchor
        if not (a.is_point and b.is_point):
            alpha, beta, d_alpha, d_beta = abs(alpha), abs(beta), left.drift(on), right.drift(on)
            both = both.widened(alpha * d_beta + beta * d_alpha + d_alpha * d_beta)
            cross = cross.widened(
                d_beta * a.box.magnitude
                + d_alpha * b.box.magnitude
                + beta * a.reach
                + alpha * b.reach
            )
        return ((y * (both * 3 - self.overlap) - cross) & self.cap) * on.r2

    def on(self, on: _Slice, part: str, y: Interval) -> Interval:
        if part == "second":
            return self.curvature(on, y) + self.first(on, y, "mixed")
        return self.first(on, y, part)


def by_slices(
    problem: Problem,
    vectors: dict[str, Vector],
    spread: Spread,
    value: Interval,
    wanted: Collection[str],
) -> Parts:
    total = spread.plus(problem.eps)
    fractions = np.linspace(0, 1, SLICES + 1)[:, None, None]
    cuts = total.lo ** (1 - fractions) * np.minimum(total.hi, 1e300) ** fractions
    # Any cuts will do, so long as they rise and the outer ones cover the range.
    cuts = np.maximum.accumulate(np.clip(cuts, total.lo, total.hi))
    cuts[0], cuts[-1] = total.lo, total.hi
    differentials = _Differentials(problem, vectors, spread)
    hulls = dict.fromkeys(wanted, Interval(np.inf, -np.inf))
    step = max(_ELEMENTS_AT_ONCE // value.lo.size, 1)
    for start in range(0, SLICES, step):
        bounds = cuts[start : start + step + 1]
        on = _Slice(Interval(bounds[:-1], bounds[1:]), spread, problem.eps)
        y = on.project(differentials.element) & value
        for part in wanted:
            found = differentials.on(on, part, y)
            hulls[part] |= Interval(found.lo.min(0), found.hi.max(0))
    return hulls
