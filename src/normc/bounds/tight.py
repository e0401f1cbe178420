"""The tight rule: the intersection of several sound ones, the epsilon rule among them."""

from collections.abc import Collection

from normc.bounds import epsilon
from normc.bounds.linear import by_linearisation
from normc.bounds.rows import Parts, Problem, Vector
from normc.bounds.slices import by_slices
from normc.bounds.spread import spread_of
from normc.bounds.values import value_range
from normc_ir.intervals.arithmetic import Interval, within


def row_rule(problem: Problem, wanted: Collection[str]) -> Parts:
    parts = epsilon.row_rule(problem, wanted)
    z = Vector(problem.x, problem.centered)
    spread = spread_of(z)
    cap = within(Interval(float(problem.n - problem.centered)).sqrt())
    parts["value"] &= value_range(problem) & z.box / spread.plus(problem.eps).sqrt() & cap

    if differentials := [part for part in wanted if part != "value"]:
        names = ["left", "right", "mixed"] if "second" in wanted else differentials
        vectors = {"x": z} | {
            name: Vector(getattr(problem, name), problem.centered) for name in names
        }
        sliced = by_slices(problem, vectors, spread, parts["value"], differentials)
        linear = by_linearisation(problem, vectors, spread, differentials)
        for part in differentials:
            parts[part] &= sliced[part] & linear[part]
    return parts
