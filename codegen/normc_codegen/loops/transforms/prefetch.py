"""Ask for each large input a little before its first read.

The processor's own prefetching keeps up with a plain copy, but not with sums.
"""

from collections.abc import Iterator

import attrs

from normc_codegen import machine
from normc_codegen.loops.expressions import Buffer, Element
from normc_codegen.loops.statements import (
    Accumulate,
    Attempt,
    Body,
    For,
    Kind,
    Let,
    Parallel,
    Prefetch,
    Program,
    Statement,
    Store,
    Sweep,
)
from normc_codegen.loops.transforms.read_ahead import AHEAD
from normc_codegen.loops.traversal import elements_in, find, rewrite, variables_in
from normc_codegen.schedule.axes import estimate


def _accesses(body: Body, loops: tuple[For, ...]) -> Iterator[tuple[Statement, Element, For]]:
    """Those to streams in vector loops, each with its innermost loop. What is rare is left out.

    Stores count only where they go down columns, which the processor does not foresee.
    """
    for statement in body:
        if isinstance(statement, For):
            yield from _accesses(statement.body, (*loops, statement))
        elif isinstance(statement, Sweep | Attempt):
            yield from _accesses(statement.body, loops)
        elif any(loop.kind is Kind.LANES for loop in loops):
            is_down_columns = loops[-1].kind is not Kind.LANES
            if isinstance(statement, Let) or (isinstance(statement, Store) and is_down_columns):
                for x in elements_in([statement]):
                    if x.buffer.is_stream and x.buffer.strides[-1] == 1:
                        yield statement, x, loops[-1]


def _prefetch_for(x: Element, innermost: For) -> Prefetch:
    buffer, row = x.buffer, x.buffer.shape[-1]
    is_down_columns = innermost.kind is not Kind.LANES
    has_gaps = isinstance(row, int) and buffer.strides[-2:-1] != (row,)
    if len(x.index) == 1 or not (is_down_columns or has_gaps):
        return Prefetch(x, machine.PREFETCH_BYTES)
    # The next elements in memory are not the next to be read, so go some rows ahead.
    rows = -(-machine.PREFETCH_BYTES // max(estimate(row) * buffer.type.bytes, 1))
    rows += machine.JAMMED * is_down_columns
    *outer, second_last, last = x.index
    return Prefetch(buffer.at(*outer, second_last + rows, last), 0)


def _rule(blocks: Statement) -> Body | None:
    if not (isinstance(blocks, Parallel) and find(Accumulate, blocks.body)):
        return None
    fetched: set[Buffer] = set()
    added: dict[Statement, list[Statement]] = {}
    for statement, x, innermost in _accesses(blocks.body, ()):
        if x.buffer.memory not in fetched or any(v.name == AHEAD for v in variables_in(x)):
            added[statement] = [_prefetch_for(x, innermost), statement]
        fetched.add(x.buffer.memory)
    return (attrs.evolve(blocks, body=rewrite(blocks.body, added.get)),)


def prefetch(program: Program) -> Program:
    return attrs.evolve(program, body=rewrite(program.body, _rule))
