"""Differentials by linearisation, which is the tighter way on narrow boxes.

With p = <z,a>, q = <z,b> and s = <z,c> + <a,b>:

    first  = r a - r³ p z
    second = r c - r³ q a - r³ p b + (3 r⁵ p q - r³ s) z

Each coefficient belongs to the whole row. It is carried as a linear form in the boxes' offsets plus
a remainder, so that terms which cancel are seen to cancel.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from normc.bounds.rows import Parts, Problem, Vector, inner
from normc.bounds.spread import Spread
from normc_ir.core.types import Array
from normc_ir.intervals.arithmetic import Interval, sum_error, up

DENSE_LIMIT = 1024  # longer rows take a bound that is O(n), and about a quarter wider
_DENSE_ROWS = 96

# Two names stand for the inner product of the first's offset with the second's midpoint.
Term = tuple[str, str]


def _total(values: Iterable[Interval]) -> Interval:
    return functools.reduce(operator.add, values, Interval(0.0))


class _Form:
    """`rest` plus a weighted sum of terms, for each row. `sways` bounds the size of each term."""

    def __init__(
        self, rest: Interval, weights: dict[Term, Interval], sways: dict[Term, Interval]
    ) -> None:
        self.rest, self.weights, self.sways = rest, weights, sways

    @property
    def linear_size(self) -> Interval:
        return _total(abs(weight) * self.sways[term] for term, weight in self.weights.items())

    def scaled(self, factor: Any) -> _Form:
        return _Form(
            self.rest * factor, {t: w * factor for t, w in self.weights.items()}, self.sways
        )

    def __add__(self, other: _Form) -> _Form:
        shared = {t: w + other.weights[t] for t, w in self.weights.items() if t in other.weights}
        return _Form(self.rest + other.rest, self.weights | other.weights | shared, self.sways)

    def __mul__(self, other: _Form) -> _Form:
        (f, f_error), (g, g_error) = self.rest.split(), other.rest.split()
        f_size, g_size = self.linear_size, other.linear_size
        rest = (self.rest * other.rest).widened(
            g_size * f_error + f_size * g_error + f_size * g_size
        )
        return _Form(rest, (self.scaled(g) + other.scaled(f)).weights, self.sways)


def _inverse_root_power(total: _Form, limits: Interval, power: int) -> _Form:
    """total^(-power / 2), which is convex, so it lies between a chord and a tangent."""

    def exact(t: Array) -> Interval:
        return functools.reduce(
            operator.mul, [Interval(t).reciprocal()] * (power // 2), 1 / Interval(t).sqrt()
        )

    lo, hi, exponent = limits.lo, limits.hi, -power / 2
    chord = (hi**exponent - lo**exponent) / (hi - lo)
    slope = np.where(hi > lo * (1 + 1e-6), chord, exponent * lo ** (exponent - 1))
    touch = np.fmax(np.fmin((slope / exponent) ** (1 / (exponent - 1)), hi), lo)
    low_end, high_end, at_touch = (exact(t) - Interval(t) * slope for t in (lo, hi, touch))
    tangent = at_touch + (exact(touch) * exponent / touch - slope) * (limits - touch)
    line = total.scaled(slope)
    return _Form(
        line.rest + Interval(tangent.lo, (low_end | high_end).hi), line.weights, line.sways
    )


def _dense_size(w: Array, basis: Array, radius: Array) -> Any:
    """The sum over j of radius[j] |(w @ basis)[i, j]|, in floats, without holding n² numbers."""
    sizes = np.empty(radius.shape)
    for row in range(len(radius)):
        for start in range(0, radius.shape[-1], _DENSE_ROWS):
            block = w[row, start : start + _DENSE_ROWS] @ basis[row]
            sizes[row, start : start + _DENSE_ROWS] = np.abs(block, out=block) @ radius[row]
    return sizes


def _offset_size(
    own: Interval, columns: list[tuple[Interval, Interval]], radius: Array
) -> Interval:
    """The most that `own[i] d[i] + sum over (w, b) of w[i] <b, d>` can be, for |d| <= radius."""
    n = radius.shape[-1]
    w, w_error = (np.stack(x, -1) for x in zip(*(w.split() for w, _ in columns), strict=True))
    basis, basis_error = (
        np.stack(x, -2) for x in zip(*(b.split() for _, b in columns), strict=True)
    )

    def triangle(weights: Array, rows: Array) -> Interval:
        return (Interval(weights) @ (Interval(rows) @ Interval(radius[..., None])))[..., 0]

    # From here w and basis are their midpoints; this covers the difference.
    error = triangle(w_error, up(abs(basis) + basis_error)) + triangle(abs(w), basis_error)
    plain = triangle(abs(w), abs(basis))
    if n <= DENSE_LIMIT:
        size = _dense_size(w, basis, radius)
        underflow = Interval(radius).sum() * sum_error(0.0, len(columns))
        total = Interval(size) + sum_error(size, n) + sum_error(plain.hi, len(columns)) + underflow
    else:  # Cauchy-Schwarz, through the basis's Gram matrix
        gram = (Interval(basis) * radius[:, None]) @ Interval(basis.swapaxes(1, 2))
        squares = ((Interval(w) @ gram) * w).sum()[..., 0]
        total = Interval(np.fmin((squares * Interval(radius).sum()).sqrt().hi, plain.hi))
    diagonal: Interval = (Interval(w) * basis.swapaxes(1, 2)).sum()[..., 0]
    others = (total - abs(diagonal) * radius + error) / n
    result: Interval = others + abs(own + diagonal / n) * radius
    return result


def _combination(coefficients: dict[str, _Form], vectors: dict[str, Vector]) -> Interval:
    """Encloses the sum, over the named vectors, of coefficient times vector."""
    result, own = Interval(0.0), {}
    weights: dict[Term, Interval] = {}
    for name, form in coefficients.items():
        vector = vectors[name]
        middle, error = form.rest.split()
        own[name] = Interval(middle)
        result += (vector.mid * form.rest).widened((form.linear_size + error) * vector.reach)
        for term, weight in form.weights.items():
            weights[term] = vector.mid * weight + weights.get(term, 0.0)
    for name, vector in vectors.items():
        columns = [
            (w, vectors[other].mid) for (moved, other), w in weights.items() if moved == name
        ]
        if name in own and not vector.is_point:
            ones = np.ones_like(vector.radius)
            columns += [(-own[name] * ones, Interval(ones))] * vector.centered
            result = result.widened(_offset_size(own[name], columns, vector.radius))
    return result


def by_linearisation(
    problem: Problem, vectors: dict[str, Vector], spread: Spread, wanted: Collection[str]
) -> Parts:
    sways: dict[Term, Interval] = {}

    def product(first: str, second: str) -> _Form:
        f, g = vectors[first], vectors[second]
        both = f.radius_norm * g.radius_norm
        rest = inner(f.mid, g.mid)
        form = _Form(rest + (both | Interval(0.0)) if f is g else rest.widened(both), {}, sways)
        for moved, other in (first, second), (second, first):
            sways[moved, other] = vectors[moved].sway(vectors[other].mid)
            form += _Form(Interval(0.0), {(moved, other): Interval(1.0)}, sways)
        return form

    total = product("x", "x") + _Form(problem.eps, {}, sways)
    r, r3, r5 = (_inverse_root_power(total, spread.plus(problem.eps), power) for power in (1, 3, 5))
    along = {name: product("x", name) for name in vectors if name != "x"}
    pulls = {name: (r3 * form).scaled(-1.0) for name, form in along.items() if name != "mixed"}
    parts = {
        name: _combination({name: r, "x": pulls[name]}, vectors)
        for name in wanted
        if name != "second"
    }
    if "second" in wanted:
        bend = (r5 * (along["left"] * along["right"])).scaled(3.0)
        bend += (r3 * (along["mixed"] + product("left", "right"))).scaled(-1.0)
        coefficients = {"mixed": r, "left": pulls["right"], "right": pulls["left"], "x": bend}
        parts["second"] = _combination(coefficients, vectors)
    return parts
