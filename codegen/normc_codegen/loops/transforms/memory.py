"""Transforms of where data goes: stores past the cache, and scratch that is used again."""

from collections import defaultdict

import attrs

from normc_codegen.loops.expressions import Buffer
from normc_codegen.loops.statements import Allocate, Body, Program, Statement, Store
from normc_codegen.loops.traversal import memory_in, rewrite, with_bodies


def bypass_cache(program: Program) -> Program:
    """Send whole vectors of results straight to memory, which spares reading their lines first."""

    def rule(store: Statement) -> list[Statement] | None:
        if not isinstance(store, Store):
            return None
        target = store.target
        is_whole = target.lanes * target.type.bytes >= 16 and not target.live
        if target.buffer.is_stream and is_whole and target.buffer.strides[target.along] == 1:
            return [attrs.evolve(store, bypasses_cache=True)]
        return None

    return attrs.evolve(program, body=rewrite(program.body, rule))


def _reusing(body: Body) -> Body:
    body = tuple([with_bodies(statement, _reusing) for statement in body])
    arrays = [s.buffer for s in body if isinstance(s, Allocate) and s.buffer.shape]
    if len({(buffer.type, buffer.shape) for buffer in arrays}) == len(arrays):
        return body
    used = [memory_in([statement]) for statement in body]
    first = {buffer: n for n, buffers in reversed(list(enumerate(used))) for buffer in buffers}
    last = {buffer: n for n, buffers in enumerate(used) for buffer in buffers}
    free_after: dict[object, dict[Buffer, int]] = defaultdict(dict)
    reuses: dict[Buffer, Buffer] = {}
    for buffer in filter(first.__contains__, arrays):
        alike = free_after[buffer.type, buffer.shape]
        memory = next((old for old, end in alike.items() if end < first[buffer]), buffer)
        alike.pop(memory, None)
        alike[memory] = last[buffer]
        if memory is not buffer:
            reuses[buffer] = memory
    return tuple(
        attrs.evolve(s, reuses=reuses[s.buffer])
        if isinstance(s, Allocate) and s.buffer in reuses
        else s
        for s in body
    )


def reuse_scratch(program: Program) -> Program:
    """A long chain of norms then needs the scratch of two or three."""
    return attrs.evolve(program, body=_reusing(program.body))
