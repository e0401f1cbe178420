"""Find the maxima that only keep `exp` in range, as in a softmax, and so have no derivative.

The outputs would be the same for any other number in such a maximum's place. Differentiated all
the same, it gives a long sum that should be zero, and all that sum's rounding lands on one element.
"""

import heapq
from collections import defaultdict

import attrs

from normc_ir import ops
from normc_ir.core.graph import Graph
from normc_ir.core.node import Family, Node
from normc_ir.passes.patterns import behind_views, is_widening, literal


@attrs.frozen
class _Shift:
    """A value is `rest + rate * m`, or `rest * exp(rate * m)`, where only m is the maximum.

    The rate is a number times some scalars, each with whether it divides.
    """

    is_exponent: bool
    axes: tuple[int | None, ...]  # for each of the value's, the axis of m that it runs along
    number: float = 1.0
    scalars: tuple[tuple[Node, bool], ...] = ()

    def times(self, number: float) -> "_Shift":
        return attrs.evolve(self, number=self.number * number)


class _Matters(Exception):
    """The maximum's value reaches a result, or may."""


def _viewed(node: Node, shift: _Shift) -> _Shift:
    (x,), axes = node.inputs, shift.axes
    if node.op is ops.transpose:
        axes = tuple(axes[axis] for axis in node.params["axes"])
    elif node.op is ops.reshape:
        if [n for n in x.shape if n != 1] != [n for n in node.shape if n != 1]:
            raise _Matters
        kept = (axis for axis, n in zip(axes, x.shape, strict=True) if n != 1)
        axes = tuple(None if n == 1 else next(kept) for n in node.shape)
    return attrs.evolve(shift, axes=axes)


def _combined(first: _Shift | None, second: _Shift | None, sign: int) -> _Shift | None:
    if not (first and second):
        return first or (second and second.times(sign))
    if attrs.evolve(first, number=second.number) != second:
        raise _Matters
    number = first.number + sign * second.number
    return attrs.evolve(first, number=number) if number else None


def _scaled(node: Node, shifts: list[_Shift | None]) -> _Shift:
    """A term with m in it, times or over one number."""
    side, divides = shifts[0] is None, node.op is ops.divide
    shift, factor = shifts[side], behind_views(node.inputs[not side])
    if not shift or all(shifts) or (side and divides) or factor.shape.size != 1:
        raise _Matters
    return attrs.evolve(shift, scalars=(*shift.scalars, (factor, divides)))


def _step(node: Node, shifts: list[_Shift | None]) -> _Shift | None:
    op, shift = node.op, next(filter(None, shifts))
    if op.family is Family.VIEW:
        return _viewed(node, shift)
    if op is ops.retype or is_widening(node):
        return shift
    if op.family is Family.REDUCTION:
        is_constant = all(shift.axes[axis] is None for axis in node.params["axes"])
        if is_constant and (shift.is_exponent or op is not ops.sum_):
            return shift
    elif op is ops.where:
        idle = 0 if shift.is_exponent else -float("inf")
        branches = zip(shifts[1:], node.inputs[1:], strict=True)
        if all(own == shift or (not own and literal(x) == idle) for own, x in branches):
            return shift
    elif op is (ops.log if shift.is_exponent else ops.exp):
        return attrs.evolve(shift, is_exponent=not shift.is_exponent)
    elif op is ops.negative:
        return shift.times(1 if shift.is_exponent else -1)
    elif op in (ops.multiply, ops.divide):
        if not shift.is_exponent:
            return _scaled(node, shifts)
        return _combined(shifts[0], shifts[1], 1 if op is ops.multiply else -1)
    elif op in (ops.add, ops.subtract):
        if not shift.is_exponent:
            return _combined(shifts[0], shifts[1], 1 if op is ops.add else -1)
        if shifts[0] == shifts[1]:
            return shift
    raise _Matters


def hold_shifts_constant(graph: Graph) -> Graph:
    """The graph with `stop_gradient` on each such maximum."""
    place, users = {node: i for i, node in enumerate(graph.nodes)}, defaultdict(set)
    for node in graph.nodes:
        for x in node.inputs:
            users[x].add(place[node])

    def cancels(maximum: Node) -> bool:
        axes = tuple(None if n == 1 else axis for axis, n in enumerate(maximum.shape))
        found: dict[Node, _Shift | None] = {maximum: _Shift(False, axes)}
        pending = sorted(users[maximum])
        while pending:
            if (node := graph.nodes[heapq.heappop(pending)]) not in found:
                try:
                    found[node] = _step(node, [found.get(x) for x in node.inputs])
                except _Matters:
                    return False
                for user in users[node] if found[node] else ():
                    heapq.heappush(pending, user)
        return not any(map(found.get, graph.outputs))

    held = {node for node in graph.nodes if node.op is ops.max_ and cancels(node)}
    if not held:
        return graph
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        copy = node.with_inputs(tuple(new[x] for x in node.inputs))
        new[node] = ops.stop_gradient(copy) if node in held else copy
    return Graph(graph.name, graph.inputs, [new[y] for y in graph.outputs])
