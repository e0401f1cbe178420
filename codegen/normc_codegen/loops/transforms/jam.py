"""Add up several rows of each column in registers, before touching the column's total."""

import attrs

from normc_codegen import machine
from normc_codegen.loops.expressions import Buffer, whole
from normc_codegen.loops.statements import Accumulate, Allocate, For, Kind, Let, Program, Statement
from normc_codegen.loops.traversal import following, in_groups, rewrite, variables_in


def _jammed(rows: For, outer: list[Statement], columns: For) -> For | None:
    totals = [s for s in columns.body if isinstance(s, Accumulate)]
    lets = [s for s in (*outer, *columns.body) if isinstance(s, Let)]
    per_row = following(rows.variable, rows.body)
    indices = [variables_in(total.target) for total in totals]
    is_down_columns = all(
        columns.variable in index and index.isdisjoint(per_row) for index in indices
    )
    if len(lets) + len(totals) < len(outer) + len(columns.body) or not is_down_columns:
        return None
    registers = {total: Buffer(total.target.buffer.name, total.value.type) for total in totals}
    terms = [attrs.evolve(total, target=register.at()) for total, register in registers.items()]
    varying = [let for let in lets if let.target in per_row]
    groups, group = in_groups(
        attrs.evolve(rows, body=(*varying, *terms)), whole(machine.JAMMED), "top"
    )
    body = (
        *(let for let in lets if let.target not in per_row),
        *(Allocate(register, total.merge) for total, register in registers.items()),
        group,
        *(attrs.evolve(total, value=register.at()) for total, register in registers.items()),
    )
    return attrs.evolve(groups, body=(attrs.evolve(columns, body=body),))


def _rule(statement: Statement) -> list[Statement] | None:
    match statement:
        case For(kind=Kind.PLAIN, body=(*outer, For(kind=Kind.LANES) as columns)):
            jammed = _jammed(statement, outer, columns)
            return [jammed] if jammed else None
    return None


def jam_rows(program: Program) -> Program:
    return attrs.evolve(program, body=rewrite(program.body, _rule))
