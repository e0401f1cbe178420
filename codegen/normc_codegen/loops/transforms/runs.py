"""Take a float64 sum of float32 terms in short runs of float32, which are twice as fast.

Each run moves to the float64 total before its rounding builds up.
"""

import math
from collections.abc import Iterator

import attrs

from normc_codegen import machine
from normc_codegen.loops.expressions import (
    Buffer,
    Const,
    Expr,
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
    most_steps,
    rewrite,
    variables_in,
    width_of,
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


@attrs.define
class _Runs:
    lanes: int

    def terms(self, loop: For) -> float:
        """How many it adds to each lane of a sum."""
        steps = most_steps(loop)
        width = width_of(loop, self.lanes) if loop.kind is Kind.LANES else 1
        return math.inf if steps is None else math.ceil(steps / width)

    def eligible(
        self, loop: For, outside: set[Var]
    ) -> Iterator[tuple[Accumulate, float, list[int]]]:
        """The sums over this loop, the terms that one step adds, and the dimensions that vary."""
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
            if terms <= machine.COLUMN_RUN and varying.isdisjoint(outside):
                yield total, terms, dims

    def split(
        self, loop: For, sums: list[tuple[Accumulate, float, list[int]]], in_lanes: bool
    ) -> Body:
        opening, closing, narrowed = list[Statement](), list[Statement](), {}
        for total, _, dims in sums:
            wide = total.target
            run = Buffer(
                f"{wide.buffer.name}_run", Type.f32, tuple(wide.buffer.shape[n] for n in dims)
            )
            narrowed[total] = [attrs.evolve(total, target=run.at(*(wide.index[n] for n in dims)))]
            index = [index_variable("column") for _ in dims]
            moved: dict[int, Expr] = dict(zip(dims, index, strict=True))
            target = wide.buffer.at(*(moved.get(n, i) for n, i in enumerate(wide.index)))
            flush = Accumulate(target, Merge.sum, run.at(*index))
            if dims:
                clear = Store(run.at(*index), Const(Type.f32, 1, 0.0))
                opening += Allocate(run), _each(run, index, (clear,), not in_lanes)
                closing.append(_each(run, index, (flush,), not in_lanes))
            else:
                opening.append(Allocate(run, Merge.sum))
                closing.append(flush)
        loop = attrs.evolve(
            loop,
            body=rewrite(
                loop.body, lambda s: narrowed.get(s) if isinstance(s, Accumulate) else None
            ),
        )
        limit = machine.LANE_RUN if loop.kind is Kind.LANES else machine.COLUMN_RUN
        steps = limit // int(max(1, *(terms for _, terms, _ in sums)))
        if self.terms(loop) <= steps:
            return *opening, loop, *closing
        width = width_of(loop, self.lanes) if loop.kind is Kind.LANES else 1
        runs, run_loop = in_groups(loop, whole(steps * width), "run")
        return (attrs.evolve(runs, body=(*opening, run_loop, *closing)),)

    def body(self, body: Body, outside: set[Var], in_lanes: bool) -> Body:
        def rule(loop: Statement) -> Body | None:
            if not isinstance(loop, For):
                return None
            if sums := list(self.eligible(loop, outside)):
                return self.body(self.split(loop, sums, in_lanes), outside, in_lanes)
            within = (
                outside | following(loop.variable, loop.body),
                in_lanes or loop.kind is Kind.LANES,
            )
            return (with_bodies(loop, lambda inner: self.body(inner, *within)),)

        return rewrite(body, rule)


def sum_in_runs(program: Program, vector_bytes: int) -> Program:
    body = _Runs(vector_bytes // Type.f32.bytes).body(program.body, set(), False)
    return attrs.evolve(program, body=body)
