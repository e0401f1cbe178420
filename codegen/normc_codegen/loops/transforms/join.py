"""Make one loop of a short loop and the loop around it, where memory runs on without a gap."""

import attrs

from normc_codegen.loops.expressions import (
    Buffer,
    Element,
    Expr,
    Type,
    index_variable,
    literal_of,
    whole,
)
from normc_codegen.loops.statements import Accumulate, For, Kind, Program, Statement
from normc_codegen.loops.traversal import (
    elements_in,
    find,
    rewrite,
    rewrite_expressions,
    variables_in,
)
from normc_ir.core.sizes import product


def _joined(outer: For, inner: For, counts: tuple[int, int]) -> For | None:
    pair, both = (
        (outer.variable, inner.variable),
        index_variable(f"{outer.variable.name}_{inner.variable.name}"),
    )
    totals = (s for s in find(Accumulate, inner.body) if not s.target.index)
    if any(total.value.type is Type.f64 for total in totals):
        return None  # the loops of a rescue may not join, and must add in the same order
    views: dict[Buffer, Buffer] = {}
    for x in elements_in(inner.body):
        buffer = x.buffer
        if not variables_in(x).isdisjoint(pair):
            runs_on = x.index[-2:] == pair and buffer.strides[-2] == product(
                [buffer.strides[-1], counts[1]]
            )
            if not (runs_on and buffer.shape[-2:] == counts):
                return None
            shape = (*buffer.shape[:-2], product(counts))
            strides = (*buffer.strides[:-2], buffer.strides[-1])
            views[buffer] = attrs.evolve(buffer, shape=shape, strides=strides, base=buffer.memory)

    def in_view(x: Expr) -> Expr:
        if isinstance(x, Element) and x.index[-2:] == pair:
            return views[x.buffer].at(*x.index[:-2], both)
        return x

    stop = whole(counts[0] * counts[1])
    return For(rewrite_expressions(inner.body, in_view), both, whole(0), stop, Kind.LANES)


def _rule(statement: Statement) -> list[Statement] | None:
    match statement:
        case For(kind=Kind.PLAIN, body=(For(kind=Kind.LANES) as inner,)):
            ends = [literal_of(x) for loop in (statement, inner) for x in (loop.start, loop.stop)]
            match ends:
                case [0, int(rows), 0, int(columns)] if joined := _joined(
                    statement, inner, (rows, columns)
                ):
                    return [joined]
    return None


def join_loops(program: Program) -> Program:
    return attrs.evolve(program, body=rewrite(program.body, _rule))
