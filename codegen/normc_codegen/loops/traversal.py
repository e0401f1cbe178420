"""Walk over the loop IR, and rebuild it with changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import attrs

from normc_codegen import machine
from normc_codegen.loops.expressions import (
    Buffer,
    Const,
    Element,
    Expr,
    Op,
    Opcode,
    Type,
    Var,
    index_variable,
    minimum,
    whole,
)
from normc_codegen.loops.statements import (
    Accumulate,
    Attempt,
    Body,
    Compound,
    For,
    If,
    Kind,
    Let,
    Parallel,
    Prefetch,
    Statement,
    Store,
    Sweep,
)

SomeStatement = TypeVar("SomeStatement", bound=Statement)
# What takes a statement's place, or None to keep it.
Rule = Callable[[Statement], Iterable[Statement] | None]


_EXPRESSION_FIELDS: dict[type, tuple[str, ...]] = {
    Let: ("target", "value"),
    Store: ("target", "value"),
    Accumulate: ("target", "value"),
    Prefetch: ("target",),
    For: ("start", "stop", "step"),
    If: ("condition",),
    Parallel: ("count",),
    Attempt: ("in_doubt",),
}


def expressions_of(statement: Statement) -> list[Expr]:
    """Its own, without those of its body."""
    return [getattr(statement, name) for name in _EXPRESSION_FIELDS.get(type(statement), ())]


def bodies_of(statement: Statement) -> tuple[Body, ...]:
    if isinstance(statement, Attempt):
        return statement.body, statement.fallback
    return (statement.body,) if isinstance(statement, Compound) else ()


def statements_in(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        for inner in bodies_of(statement):
            yield from statements_in(inner)


def find(kind: type[SomeStatement], body: Iterable[Statement]) -> list[SomeStatement]:
    return [statement for statement in statements_in(body) if isinstance(statement, kind)]


def parts_of(*roots: Expr) -> list[Expr]:
    """The expressions themselves, and all that they are made of."""
    found = list(roots)
    for x in found:
        if isinstance(x, Op):
            found += x.arguments
        elif isinstance(x, Element):
            found += x.index
    return found


def variables_in(*roots: Expr) -> set[Var]:
    return {x for x in parts_of(*roots) if isinstance(x, Var)}


def elements_in(body: Iterable[Statement]) -> list[Element]:
    """Every place that is read or stored to."""
    roots = (x for statement in statements_in(body) for x in expressions_of(statement))
    return [x for x in parts_of(*roots) if isinstance(x, Element)]


def memory_in(body: Iterable[Statement]) -> set[Buffer]:
    return {element.buffer.memory for element in elements_in(body)}


def following(variable: Var, body: Iterable[Statement]) -> set[Var]:
    """The variable, and those in `body` that are computed from it."""
    found = {variable}
    for let in find(Let, body):
        if isinstance(let.target, Var) and not found.isdisjoint(parts_of(let.value)):
            found.add(let.target)
    return found


def with_bodies(statement: SomeStatement, change: Callable[[Body], Body]) -> SomeStatement:
    old = bodies_of(statement)
    new = tuple(map(change, old))
    if new == old:
        return statement
    return attrs.evolve(statement, **dict(zip(("body", "fallback"), new, strict=False)))


def rewrite(body: Body, rule: Rule) -> Body:
    """Apply a rule from the outside in. What it returns is not looked into."""
    result: list[Statement] = []
    for statement in body:
        if (new := rule(statement)) is not None:
            result += new
        elif isinstance(statement, Compound):
            result.append(with_bodies(statement, lambda inner: rewrite(inner, rule)))
        else:
            result.append(statement)
    return tuple(result)


def rebuilt(x: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply a rule to each part of an expression, from the inside out."""
    if isinstance(x, Op):
        new = tuple([rebuilt(argument, rule) for argument in x.arguments])
        if any(a is not b for a, b in zip(new, x.arguments, strict=True)):
            x = Op(x.type, max([argument.lanes for argument in new]), x.code, new)
    elif isinstance(x, Element):
        new = tuple([rebuilt(index, rule) for index in x.index])
        if new != x.index:
            x = Element(x.type, x.lanes, x.buffer, new, x.along, x.live)
    return rule(x)


def with_expressions(statement: SomeStatement, rule: Callable[[Expr], Expr]) -> SomeStatement:
    changes = {}
    for name in _EXPRESSION_FIELDS.get(type(statement), ()):
        old = getattr(statement, name)
        if (new := rebuilt(old, rule)) is not old:
            changes[name] = new
    return attrs.evolve(statement, **changes) if changes else statement


def rewrite_expressions(body: Body, rule: Callable[[Expr], Expr]) -> Body:
    def inner(body: Body) -> Body:
        return tuple([with_bodies(with_expressions(s, rule), inner) for s in body])

    return inner(body)


def substitute(body: Body, values: Mapping[Expr, Expr]) -> Body:
    return rewrite_expressions(body, lambda x: values.get(x, x))


def most_steps(loop: For) -> int | None:
    """A limit on its iterations that holds for all sizes, if one is plain to see."""
    stop = loop.stop
    if isinstance(stop, Op) and stop.code is Opcode.minimum:
        stop = stop.arguments[0]
    match loop.start, stop, loop.step:
        case Const(value=first), Const(value=end), Const(value=step):
            return max(-int((first - end) // step), 0)
    return None


def in_groups(loop: For, size: Expr, name: str) -> tuple[For, For]:
    """A loop over groups of `size` steps, with no body yet, and the loop within one group."""
    first, step = index_variable(name), index_variable(loop.variable.name)
    outer = For((), first, loop.start, loop.stop, Kind.PLAIN, size * loop.step)
    body = Let(loop.variable, first + step), *loop.body
    stop = minimum(size * loop.step, loop.stop - first)
    return outer, For(body, step, whole(0), stop, loop.kind, loop.step)


def width_of(loop: For, widest: int) -> int:
    """The lanes in each vector of a loop over lanes."""
    if any(isinstance(statement, Sweep) for statement in loop.body):  # its lanes are whole rows
        widest *= machine.STRIP_VECTORS
    return width_for(most_steps(loop), widest)


def lanes_of_sum(loop: For, vector_bytes: int, type: Type) -> int:
    """How many partial sums a sum along the loop has, each of every so many terms.

    That fixes the order of the additions, so it is the same on every processor. Short vectors are
    for rows that they hold whole, to which more lanes would only add zeros.
    """
    if vector_bytes == machine.SHORT_VECTOR_BYTES:
        return width_of(loop, vector_bytes // Type.f32.bytes)
    return width_of(loop, machine.WIDEST_VECTOR_BYTES // type.bytes)


def width_for(count: int | None, widest: int) -> int:
    """A short row takes a narrow vector."""
    return min(widest, max(machine.NARROWEST, 1 << ((count or widest) - 1).bit_length()))
