"""Take short rows a tile at a time, so that their roots and quotients fill vectors too."""

import itertools

import attrs

from normc_codegen import machine
from normc_codegen.loops.expressions import (
    Buffer,
    Element,
    Expr,
    Length,
    Type,
    length,
    literal_of,
    maximum,
)
from normc_codegen.loops.statements import Allocate, For, Kind, Let, Program, Statement, Sweep
from normc_codegen.loops.traversal import find, in_groups, most_steps, rewrite, rewrite_expressions
from normc_codegen.schedule.axes import estimate
from normc_ir.core.sizes import Dim, Size, factor_of, product


def _row_size(body: tuple[Statement, ...]) -> Dim:
    """The most elements that one sweep covers."""
    sizes: list[Dim] = [1]
    for statement in body:
        if isinstance(statement, Sweep):
            stops = (loop.stop for loop in find(For, statement.body))
            sizes.append(
                product(s.dim if isinstance(s, Length) else literal_of(s) or 1 for s in stops)
            )
    return max(sizes, key=estimate)


def _tiled(loop: For, height: Dim) -> For:
    """Each sweep gets its own loop over the tile, and each buffer of a row one for each row."""
    tiles, rows = in_groups(loop, length(height), "tile")
    buffers = {
        s.buffer: Buffer(s.buffer.name, s.buffer.type, (height, *s.buffer.shape))
        for s in loop.body
        if isinstance(s, Allocate)
    }

    def in_tile(x: Expr) -> Expr:
        if isinstance(x, Element) and x.buffer in buffers:
            return buffers[x.buffer].at(rows.variable, *x.index)
        return x

    work = rewrite_expressions(tuple(s for s in loop.body if not isinstance(s, Allocate)), in_tile)
    body: list[Statement] = list(map(Allocate, buffers.values()))
    for has_loops, group in itertools.groupby(work, lambda s: bool(find(For, [s]))):
        parts = [s.body if isinstance(s, Sweep) else (s,) for s in group]
        for part in parts if has_loops else [sum(parts, ())]:
            kind = Kind.PLAIN if has_loops else Kind.LANES
            body.append(Sweep((attrs.evolve(rows, body=(rows.body[0], *part), kind=kind),)))
    return attrs.evolve(tiles, body=tuple(body), kind=Kind.ROWS)


def tile_rows(program: Program) -> Program:
    heights: dict[Size, Let] = {}

    def height_for(row: Dim) -> Dim:
        if isinstance(row, int):  # whole vectors of rows, where that is about as many
            rows = machine.TILE // row
            return (rows + 4) // 32 * 32 or rows
        symbol = Size(1, (f"tile.{len(heights)}",))
        value = maximum(machine.TILE // (length(row) + 1), 1)
        target = heights.setdefault(row, Let(Length(Type.i64, 1, symbol), value)).target
        assert isinstance(target, Length)
        return target.dim

    def rule(statement: Statement) -> list[Statement] | None:
        if not (isinstance(statement, For) and statement.kind is Kind.ROWS):
            return None
        row = _row_size(statement.body)
        is_short = factor_of(row) <= machine.TILED_ROW and most_steps(statement) != 1
        return [_tiled(statement, height_for(row)) if is_short else statement]

    body = rewrite(program.body, rule)
    return attrs.evolve(program, body=(*heights.values(), *body))
