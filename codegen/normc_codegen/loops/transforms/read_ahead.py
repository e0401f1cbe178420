"""Do the first sweep of the next row during the last sweep of this one.

Reading new data then overlaps with writing results, as it does in a plain copy.
"""

import attrs

from normc_codegen.loops.expressions import Expr, Type, index_variable, minimum
from normc_codegen.loops.statements import (
    Accumulate,
    Allocate,
    Body,
    For,
    Kind,
    Let,
    Program,
    Statement,
    Store,
    Sweep,
)
from normc_codegen.loops.traversal import (
    elements_in,
    find,
    memory_in,
    rewrite,
    statements_in,
    substitute,
    variables_in,
)

AHEAD = "ahead"  # the name of the next row's index


def _stored(body: Body) -> set[object]:
    stores = (s for s in statements_in(body) if isinstance(s, Store | Accumulate))
    return {store.target.buffer.memory for store in stores}


def _may_move(first: Sweep, earlier: Body) -> bool:
    """Whether it depends on no earlier sweep, and stores each of its results only once."""
    local = {allocation.buffer for allocation in find(Allocate, first.body)}
    is_whole = all(s.target.buffer in local for s in find(Accumulate, first.body))
    return is_whole and memory_in(first.body).isdisjoint(_stored(earlier))


def _shape(sweep: Sweep) -> list[object]:
    return [(loop.variable.name, loop.kind) for loop in find(For, sweep.body)]


def _fused(last: Body, first: Body) -> Body:
    """Two nests of the same shape as one. What `last` reads, it reads before `first` stores it."""
    loads = [s for s in (*last, *first) if isinstance(s, Let | Allocate)]
    last, first = (tuple(s for s in b if not isinstance(s, Let | Allocate)) for b in (last, first))
    match last, first:
        case (For() as loop, *rest), (For() as other, *others):
            inner = substitute(other.body, {other.variable: loop.variable})
            return *loads, attrs.evolve(loop, body=_fused(loop.body, inner)), *rest, *others
    return *loads, *last, *first


def _for_next_row(first: Sweep, rows: For) -> Body:
    """Past the last row it repeats that row, and nothing uses the results."""
    ahead = index_variable(AHEAD)

    def let_ahead(row: Expr) -> Let:
        return Let(ahead, minimum(row + rows.step, rows.stop - 1))

    match first.body:
        case (For(body=(Let() as row, *rest)) as tile,) if (
            rows.variable in variables_in(row.value) and row.value.type is Type.i64
        ):
            body = let_ahead(row.value), *substitute(tuple(rest), {row.target: ahead})
            return (attrs.evolve(tile, body=body),)
    return let_ahead(rows.variable), *substitute(first.body, {rows.variable: ahead})


def _rule(rows: Statement) -> list[Statement] | None:
    if not (isinstance(rows, For) and rows.kind is Kind.ROWS):
        return None
    *body, last = rows.body
    streams = (s for s in body if any(x.buffer.is_stream for x in elements_in([s])))
    first = next(streams, None)
    if not (isinstance(first, Sweep) and isinstance(last, Sweep) and _shape(first) == _shape(last)):
        return None
    if not _may_move(first, tuple(body[: body.index(first)])):
        return None
    carried = _stored(first.body)
    allocations = [s for s in body if isinstance(s, Allocate) and s.buffer in carried]
    between = [s for s in body if s is not first and s not in allocations]
    fused = Sweep(_fused(last.body, _for_next_row(first, rows)))
    opening = For((first,), rows.variable, rows.start, minimum(rows.start + 1, rows.stop))
    return [*allocations, opening, attrs.evolve(rows, body=(*between, fused))]


def read_ahead(program: Program) -> Program:
    return attrs.evolve(program, body=rewrite(program.body, _rule))
