"""Passes from graph to graph. None changes what a graph means, NaN and infinity included."""

import functools
from collections.abc import Callable, Collection, Hashable

import numpy as np

from normc_ir import ops
from normc_ir.core.graph import Graph, inherit_hints, rewrite, rewrite_nodes, walk
from normc_ir.core.node import Family, Node, Op, constant
from normc_ir.core.types import f64
from normc_ir.passes.patterns import is_widening, literal, recognize_statistic

Rule = Callable[[Node], Node]


def merging(*rules: Rule) -> Rule:
    """A rule that applies `rules` in turn, and returns one node for each distinct computation."""
    by_key: dict[Hashable, Node] = {}
    merged: dict[Node, Node] = {}

    def merge(root: Node) -> Node:
        # A rule may build several nodes, and each of them may exist already.
        for node in walk([root], stop=merged.__contains__):
            if node not in merged:
                copy = node.with_inputs(tuple(merged[operand] for operand in node.inputs))
                merged[node] = by_key.setdefault(_key(copy), copy)
                merged[merged[node]] = merged[node]
        return merged[root]

    def apply(node: Node) -> Node:
        for rule in rules:
            node = rule(node)
        return merge(node)

    return apply


def _key(node: Node) -> Hashable:
    if node.op is ops.input_:
        return node
    if node.op is ops.constant:  # by bytes, since 0.0 == -0.0 and NaN != NaN
        return node.type, node.params["value"].tobytes()
    return node.op, node.inputs, tuple(node.params[name] for name in node.op.params)


def _fold(node: Node, exact: bool = False) -> Node:
    if not node.inputs or node.op.evaluate is None or node.op.family is Family.VIEW:
        return node
    if exact and not (node.op.exact or is_widening(node)):
        return node
    numbers = [literal(operand) for operand in node.inputs]
    if node.op.family is Family.ELEMENTWISE and None not in numbers:
        if is_widening(node):
            return constant(numbers[0], node.dtype).spread(node.shape)
        operands = [
            np.asarray(n, f64 if x.dtype.is_float else bool)
            for n, x in zip(numbers, node.inputs, strict=True)
        ]
    elif all(operand.op is ops.constant for operand in node.inputs):
        operands = [
            x.params["value"].astype(f64 if x.dtype.is_float else bool) for x in node.inputs
        ]
    else:
        return node
    with np.errstate(all="ignore"):
        value = node.op.evaluate(*operands, **node.params)
    folded = constant(value, node.dtype)
    # An array constant is stored in its own type, and only casts may round.
    is_stored = np.array_equal(
        folded.params["value"].astype(f64), np.asarray(value, f64), equal_nan=True
    )
    return folded.spread(node.shape) if is_stored else node


def _is_ordinary(node: Node) -> bool:
    """Whether it is a number that can neither absorb nor be absorbed."""
    return 0 < abs(literal(node) or 0) < np.inf


def simplify(node: Node) -> Node:
    """Drop steps that do nothing. Each rewrite here is exact in floating point."""
    if not node.inputs:
        return node
    op, first, last = node.op, node.inputs[0], node.inputs[-1]
    if op is ops.reshape:
        if first.op is not ops.reshape and first.shape != node.shape:
            return node
        return (first.inputs[0] if first.op is ops.reshape else first).reshaped(node.shape)
    if op is ops.broadcast:
        return (first.inputs[0] if first.op is ops.broadcast else first).spread(node.shape)
    if op is ops.transpose:
        axes = node.params["axes"]
        if first.op is ops.transpose:
            first, axes = first.inputs[0], tuple(first.params["axes"][axis] for axis in axes)
        return first if list(axes) == sorted(axes) else ops.transpose(first, axes=axes)
    if op in (ops.cast, ops.retype) and node.dtype == first.dtype:
        return first
    if op is ops.negative and first.op is ops.negative:
        return first.inputs[0]
    if op in (ops.add, ops.subtract) and last.op is ops.negative:
        return inherit_hints(
            (ops.subtract if op is ops.add else ops.add)(first, last.inputs[0]), node
        )
    if op is ops.add and first.op is ops.negative:
        return inherit_hints(last - first.inputs[0], node)
    if op in ops.ABSORBING and any(map(_is_ordinary, node.inputs)):
        return simplify(inherit_hints(ops.ABSORBING[op](first, last), node))
    if op in (ops.multiply, ops.divide, ops.power) and literal(last) == 1:
        return first
    if op is ops.multiply and literal(first) == 1:
        return last
    if op is ops.logical_and and literal(last) is not None:
        return first if literal(last) else last
    if op is ops.where and (condition := literal(first)) is not None:
        return node.inputs[1] if condition else last
    return node


def fold_constants(graph: Graph) -> Graph:
    """Compute what depends on no input."""
    return rewrite(graph, _fold)


def merge_common_subexpressions(graph: Graph) -> Graph:
    """Compute each value once."""
    return rewrite(graph, merging())


def remove_dead_code(graph: Graph, keep: Collection[int] | None = None) -> Graph:
    """Keep only what the outputs at the positions `keep` need; all outputs by default."""
    outputs = graph.outputs if keep is None else [graph.outputs[index] for index in keep]
    return Graph(graph.name, graph.inputs, outputs)


def recognized_nodes(graph: Graph) -> dict[Node, Node]:
    """Each node's equivalent once statistics are recognised, with no other rewriting."""
    return rewrite_nodes(graph.nodes, merging(recognize_statistic))


def open_composites(graph: Graph, which: Collection[Op]) -> Graph:
    """Replace the composites in `which` by their bodies."""

    def open_body(node: Node) -> Node:
        if node.op.body is None or node.op not in which:
            return node
        return inherit_hints(node.op.body(*node.inputs, **node.params), node)

    return rewrite(graph, open_body)


def optimize(graph: Graph, *, exact: bool = False) -> Graph:
    """Fold, simplify, recognise statistics, merge and drop dead code, in one walk.

    With `exact`, it folds nothing that float64 would round, such as 1 / 3.
    """
    fold, recognize = (functools.partial(f, exact=exact) for f in (_fold, recognize_statistic))
    return rewrite(graph, merging(fold, simplify, recognize))
