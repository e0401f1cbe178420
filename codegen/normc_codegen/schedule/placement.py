"""Give every node named axes, so that views cost nothing.

Each dimension of a node becomes a list of unknown axes. Elementwise ops identify the axes of their
inputs, and reshapes regroup them, splitting an axis where needed. Where that is impossible, as in
`x + x.T` or a reshape from [6, 4] to [4, 6], the value goes through memory and gets fresh axes.
"""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from normc_ir import ops
from normc_ir.core.graph import Graph
from normc_ir.core.node import Family, Node, constant
from normc_ir.core.sizes import Dim, Shape, product, quotient
from normc_ir.passes.patterns import behind_views, is_widening


@attrs.define(eq=False)
class Unknown:
    """An axis that may yet be identified with another, or split in two."""

    size: Dim
    became: tuple[Unknown, ...] = ()
    rivals: set[Unknown] = attrs.Factory(set)  # axes of the same value, which must stay distinct


Layout = tuple[tuple[Unknown, ...], ...]  # the axes of each dimension, outermost first


@attrs.frozen(eq=False)
class Placed:
    """A node with axes. `layout` is None when all of its elements are one and the same value."""

    node: Node
    inputs: tuple[Placed, ...]
    layout: Layout | None
    reloaded: bool = False  # it reads its one input back from memory

    def axes(self, dims: Iterable[int] | None = None) -> list[Unknown]:
        """The final axes of the given dimensions, or of all."""
        if self.layout is None:
            return []
        chosen = self.layout if dims is None else [self.layout[dim] for dim in dims]
        return _resolve(axis for dim in chosen for axis in dim)


def _resolve(axes: Iterable[Unknown]) -> list[Unknown]:
    final, stack = [], list(axes)[::-1]
    while stack:
        axis = stack.pop()
        if axis.became:
            stack += axis.became[::-1]
        else:
            final.append(axis)
    return final


def _keep_apart(axes: list[Unknown]) -> None:
    for axis in axes:
        axis.rivals.update(other for other in axes if other is not axis)


def _replace(axis: Unknown, *parts: Unknown) -> None:
    axis.became = parts
    for rival in axis.rivals:
        rival.rivals.remove(axis)
        rival.rivals.update(parts)
    for part in parts:
        part.rivals |= axis.rivals
    _keep_apart(list(parts))


def _split(axis: Unknown, outer: Dim) -> bool:
    inner = quotient(axis.size, outer)
    if inner is not None:
        _replace(axis, Unknown(outer), Unknown(inner))
    return inner is not None


def _identify(first: Iterable[Unknown], second: Iterable[Unknown]) -> bool:
    """Make two spellings of one dimension agree.

    A failure needs no undoing: splitting an axis, or identifying two that never meet in one value,
    does not change what a program means.
    """
    left, right = _resolve(first), _resolve(second)
    while left:
        a, b = left[0], right[0]
        if a is b:
            del left[0], right[0]
        elif b in a.rivals:
            return False
        elif a.size == b.size:
            _replace(*sorted((b, a), key=lambda axis: len(axis.rivals)))
        elif not (_split(a, b.size) or _split(b, a.size)):
            return False
        left, right = _resolve(left), _resolve(right)
    return True


def _regroup(axes: list[Unknown], shape: Shape) -> Layout | None:
    layout = []
    for dim in shape:
        taken: list[Unknown] = []
        while (needed := quotient(dim, product(axis.size for axis in taken))) != 1:
            assert needed is not None
            if quotient(needed, axes[0].size) is None and not _split(axes[0], needed):
                return None
            head, *axes = _resolve(axes)
            taken.append(head)
        layout.append(tuple(taken))
    return tuple(layout)


def _fresh_layout(shape: Shape, known: Layout | None = None) -> Layout:
    """New axes for each dimension that has none in `known`."""
    layout = tuple(
        (known[index] if known else ()) or (() if dim == 1 else (Unknown(dim),))
        for index, dim in enumerate(shape)
    )
    _keep_apart(_resolve(axis for dim in layout for axis in dim))
    return layout


def with_layout(placed: Placed) -> Placed:
    """Give axes to a uniform value, as storing it requires."""
    if placed.layout is not None:
        return placed
    node = ops.broadcast(placed.node, shape=placed.node.shape)
    return Placed(node, (placed,), _fresh_layout(node.shape))


def _reload(node: Node, source: Placed) -> Placed:
    return Placed(node, (source,), _fresh_layout(node.shape), reloaded=True)


def _place_view(node: Node, source: Placed) -> Placed:
    if source.layout is None:
        layout = None
    elif node.op is ops.transpose:
        layout = tuple(source.layout[axis] for axis in node.params["axes"])
    elif node.op is ops.broadcast:
        layout = _fresh_layout(node.shape, source.layout)
    elif (layout := _regroup(source.axes(), node.shape)) is None:
        return _reload(node, source)
    return Placed(node, (source,), layout)


def _reload_behind_views(placed: Placed) -> Placed:
    """The same value on fresh axes. Going behind its views avoids storing a broadcast."""
    views = []
    while placed.node.op.family is Family.VIEW and not placed.reloaded:
        views.append(placed.node)
        placed = placed.inputs[0]
    placed = _reload(placed.node, placed)
    for view in reversed(views):
        placed = _place_view(view, placed)
    return placed


def _place_elementwise(node: Node, inputs: list[Placed]) -> Placed:
    layout = next((operand.layout for operand in inputs if operand.layout is not None), None)

    def fits(operand: Placed) -> bool:
        return not (layout and operand.layout) or all(map(_identify, layout, operand.layout))

    for index, operand in enumerate(inputs):
        if not fits(operand) and not fits(operand := _reload_behind_views(operand)):
            operand = _reload(operand.node, inputs[index])
            fits(operand)  # fresh, whole dimensions fit anything
        inputs[index] = operand
    return Placed(node, tuple(inputs), layout)


def _place(node: Node, inputs: list[Placed]) -> Placed:
    is_matmul = node.op.family is Family.MATMUL
    if node.shape.size == 0 or (is_matmul and node.inputs[0].shape.size == 0):
        return Placed(
            constant(0, node.dtype).spread(node.shape), (_place(constant(0, node.dtype), []),), None
        )
    if node.op.family is Family.LEAF or is_matmul:
        placed = Placed(node, tuple(inputs), _fresh_layout(node.shape))
    elif node.op.family is Family.VIEW:
        placed = _place_view(node, inputs[0])
    elif node.op.family is Family.ELEMENTWISE:
        placed = _place_elementwise(node, inputs)
    else:
        layout = inputs[0].layout
        kept = layout and tuple(
            () if n == 1 else d for n, d in zip(node.shape, layout, strict=True)
        )
        placed = Placed(node, tuple(inputs), kept)
    return attrs.evolve(placed, layout=None) if node.shape.size == 1 else placed


def values_tested_for_ties(graph: Graph) -> set[Node]:
    """Rounded values that are compared with their own maximum, as its derivative does.

    Computed twice they might differ in the last bit and lose the tie, so they go through memory.
    """
    rounded: set[Node] = set()
    tested: set[Node] = set()
    for node in graph.nodes:
        is_exact = node.op.exact or not node.inputs or is_widening(node)
        if node.dtype.is_float and not (is_exact and rounded.isdisjoint(node.inputs)):
            rounded.add(node)
        if node.op.family is Family.ELEMENTWISE and not node.dtype.is_float:
            extremes = [x for x in map(behind_views, node.inputs) if x.op in (ops.max_, ops.min_)]
            tested |= {extreme.inputs[0] for extreme in extremes} & set(node.inputs)
    return tested & rounded


def place(graph: Graph) -> list[Placed]:
    """The graph's outputs, with axes."""
    placed: dict[Node, Placed] = {}
    pinned = values_tested_for_ties(graph)
    for node in graph.nodes:
        placed[node] = _place(node, [placed[operand] for operand in node.inputs])
        if node in pinned and placed[node].layout is not None:
            placed[node] = _reload(node, placed[node])
    return [with_layout(placed[node]) for node in graph.outputs]
