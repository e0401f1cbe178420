"""Write loop nests over the schedule's axes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import attrs

from normc_codegen.loops.expressions import (
    Buffer,
    Const,
    Element,
    Expr,
    Type,
    Var,
    index_variable,
    length,
    whole,
)
from normc_codegen.loops.statements import Allocate, For, Kind, Let, Statement, Store, Sweep
from normc_codegen.schedule.axes import Axes, Axis
from normc_ir.core.sizes import Dim


class Span(NamedTuple):
    """The part of an axis that a block covers."""

    start: Expr
    stop: Expr
    most: Dim  # that any block covers


@attrs.frozen
class Place:
    """A buffer whose last dimensions are along `axes`, each from its origin."""

    buffer: Buffer
    axes: Axes
    origins: tuple[Expr, ...] = ()  # none for a whole array
    leading: tuple[Expr, ...] = ()  # the index into the other dimensions


@attrs.frozen
class Scope:
    """Where code stands: in a block, and inside the loops that `index` has a variable for."""

    spans: Mapping[Axis, Span] = attrs.Factory(dict)
    index: Mapping[Axis, Var] = attrs.Factory(dict)
    vectorizes: bool = True  # false inside a loop over lanes

    def span(self, axis: Axis) -> Span:
        return self.spans.get(axis) or Span(whole(0), length(axis.size), axis.size)

    def unbound(self, axes: Axes) -> Axes:
        return tuple(axis for axis in axes if axis not in self.index)

    def inside(self, *axes: Axis) -> Scope:
        return attrs.evolve(self, index={**self.index, **{a: index_variable(str(a)) for a in axes}})

    def loop(self, axis: Axis, body: list[Statement], kind: Kind = Kind.PLAIN) -> For:
        start, stop, _ = self.span(axis)
        return For(tuple(body), self.index[axis], start, stop, kind)

    def at(self, place: Place) -> Element:
        index: list[Expr] = [self.index[axis] for axis in place.axes]
        if place.origins:
            index = [i - origin for i, origin in zip(index, place.origins, strict=True)]
        return place.buffer.at(*place.leading, *index)

    def scratch(self, name: str, type: Type, axes: Axes, into: list[Statement]) -> Place:
        """Allocate room for a value over those of `axes` that no loop has bound."""
        spans = list(map(self.span, axes := self.unbound(axes)))
        buffer = Buffer(name, type, tuple(span.most for span in spans))
        into.append(Allocate(buffer))
        return Place(buffer, axes, tuple(span.start for span in spans))


class Nest:
    """A sweep as it is written. Level n is the body of the nth loop, and 0 is outside them all."""

    def __init__(self, outside: Scope, space: Axes) -> None:
        self.axes = outside.unbound(space)
        self.scope = outside.inside(*self.axes)
        self.at = self.scope.at
        self.before: list[list[Statement]] = [[] for _ in range(len(self.axes) + 1)]
        self.after: list[list[Statement]] = [[] for _ in range(len(self.axes) + 1)]

    def level(self, axes: Axes) -> int:
        """The outermost at which a value over `axes` can be computed."""
        return max((n for n, axis in enumerate(self.axes, 1) if axis in axes), default=0)

    def let(self, name: str, value: Expr, axes: Axes | None = None) -> Expr:
        if isinstance(value, Var | Const):
            return value
        variable = Var(value.type, 1, name)
        self.before[-1 if axes is None else self.level(axes)].append(Let(variable, value))
        return variable

    def store(self, place: Place, value: Expr | float) -> None:
        """Stores go last: a later load at the same place in another page would wait for one."""
        type = place.buffer.type
        value = value.to(type) if isinstance(value, Expr) else Const(type, 1, value)
        self.after[-1].append(Store(self.at(place), value))

    def sweep(self) -> Sweep:
        body = self.before[-1] + self.after[-1]
        for level, axis in reversed(list(enumerate(self.axes))):
            is_lanes = self.scope.vectorizes and axis is self.axes[-1]
            loop = self.scope.loop(axis, body, Kind.LANES if is_lanes else Kind.PLAIN)
            body = [*self.before[level], loop, *self.after[level]]
        return Sweep(tuple(body))


def fill(scope: Scope, place: Place, value: float) -> Sweep:
    nest = Nest(scope, place.axes)
    nest.store(place, value)
    return nest.sweep()


def copy(scope: Scope, source: Place, target: Place) -> Sweep:
    nest = Nest(scope, target.axes)
    nest.store(target, nest.at(source))
    return nest.sweep()
