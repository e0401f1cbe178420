"""Take a float64 sum of float32 terms in short runs of float32, which are twice as fast.

Each run moves to the float64 total before its rounding builds up.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import attrs

from normc_codegen import machine
from normc_codegen.loops.expressions import (
    Buffer,
    Const,
    Op,
    Type,
    Var,
    index_variable,
    length,
    whole,
)
from normc_codegen.loops.statements import (
    Accumulate,
    Allocate,
    Body,
    For,
    Kind,
    Program,
    Statement,
    Store,
    Sweep,
)
from normc_codegen.loops.traversal import (
    bodies_of,
    find,
    following,
    in_groups,
    lanes_of_sum,
    most_steps,
    rewrite,
    variables_in,
    with_bodies,
)
from normc_codegen.schedule.values import Merge


def _wide_sums(body: Body, loops: tuple[For, ...]) -> Iterator[tuple[Accumulate, tuple[For, ...]]]:
    """Each with the loops around it. A term that is itself a total is rare enough as it is."""
    for s in body:
        match s:
            case Accumulate(merge=Merge.sum, value=Var() | Op()) if s.value.type != s.target.type:
                yield s, loops
        for inner in bodies_of(s):
            yield from _wide_sums(inner, (*loops, s) if isinstance(s, For) else loops)


def _each(buffer: Buffer, index: list[Var], body: Body, vectorizes: bool) -> Sweep:
    for variable, size in reversed(list(zip(index, buffer.shape, strict=True))):
        kind = Kind.LANES if vectorizes and variable is index[-1] else Kind.PLAIN
        body = (For(body, variable, whole(0), length(size), kind),)
    return Sweep(body)


class _Sum(NamedTuple):
    """One that a loop adds to."""

    statement: Accumulate
    terms: int  # that each step of the loop adds to one element
    dims: list[int]  # along which the elements differ within a step


def _run_for(wide: _Sum, vectorizes: bool) -> tuple[Body, Accumulate, Statement]:
    """What starts a run, what adds a term to it, and what moves it to the total."""
    total, dims = wide.statement.target, wide.dims
    run = Buffer(f"{total.buffer.name}_run", Type.f32, tuple(total.buffer.shape[n] for n in dims))
    add = attrs.evolve(wide.statement, target=run.at(*(total.index[n] for n in dims)))
    columns = {n: index_variable("column") for n in dims}
    place = total.buffer.at(*(columns.get(n, index) for n, index in enumerate(total.index)))
    move = Accumulate(place, Merge.sum, run.at(*columns.values()))
    if not dims:
        return (Allocate(run, Merge.sum),), add, move
    clear = Store(run.at(*columns.values()), Const(Type.f32, 1, 0.0))
    start, end = (_each(run, [*columns.values()], (s,), vectorizes) for s in (clear, move))
    return (Allocate(run), start), add, end


@attrs.frozen
class _Runs:
    vector_bytes: int

    def width(self, loop: For) -> int:
        return lanes_of_sum(loop, self.vector_bytes, Type.f32) if loop.kind is Kind.LANES else 1

    def terms(self, loop: For) -> float:
        """How many it adds to each lane of a sum."""
        steps = most_steps(loop)
        return math.inf if steps is None else math.ceil(steps / self.width(loop))

    def sums_over(self, loop: For) -> Iterator[_Sum]:
        """Those of which one step adds few enough terms for a run."""
        own = following(loop.variable, loop.body)
        local = {allocation.buffer for allocation in find(Allocate, loop.body)}
        for total, loops in _wide_sums(loop.body, ()):
            index = variables_in(total.target)
            if total.target.buffer.memory in local or not index.isdisjoint(own):
                continue
            moved = {inner: following(inner.variable, inner.body) & index for inner in loops}
            terms = math.prod(self.terms(inner) for inner in loops if not moved[inner])
            varying = set[Var]().union(*moved.values())
            dims = [n for n, i in enumerate(total.target.index) if variables_in(i) & varying]
            if terms <= machine.COLUMN_RUN:
                yield _Sum(total, int(terms), dims)

    def split(self, loop: For, sums: list[_Sum], vectorizes: bool) -> Body:
        starts, adds, ends = zip(*(_run_for(wide, vectorizes) for wide in sums), strict=True)
        narrowed: dict[Statement, Body] = {
            wide.statement: (add,) for wide, add in zip(sums, adds, strict=True)
        }
        loop, start = attrs.evolve(loop, body=rewrite(loop.body, narrowed.get)), sum(starts, ())
        limit = machine.LANE_RUN if loop.kind is Kind.LANES else machine.COLUMN_RUN
        steps = limit // max(1, *(wide.terms for wide in sums))
        if self.terms(loop) <= steps:
            return *start, loop, *ends
        runs, run = in_groups(loop, whole(steps * self.width(loop)), "run")
        return (attrs.evolve(runs, body=(*start, run, *ends)),)

    def body(self, body: Body, vectorizes: bool) -> Body:
        """`vectorizes` is false inside a loop over lanes."""

        def rule(loop: Statement) -> Body | None:
            if not isinstance(loop, For):
                return None
            if sums := list(self.sums_over(loop)):
                return self.body(self.split(loop, sums, vectorizes), vectorizes)
            inside = vectorizes and loop.kind is not Kind.LANES
            return (with_bodies(loop, lambda inner: self.body(inner, inside)),)

        return rewrite(body, rule)


def sum_in_runs(program: Program, vector_bytes: int) -> Program:
    body = _Runs(vector_bytes).body(program.body, vectorizes=True)
    return attrs.evolve(program, body=body)
