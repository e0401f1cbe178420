"""Derivatives, as transforms from graph to graph.

Each op states only its forward rule. Reverse mode takes the part of forward mode that is linear in
the tangents, and transposes it.
"""

import functools
import operator
from collections.abc import Iterable, Sequence

import attrs

from normc_ir import ops
from normc_ir.core.errors import ArgumentError, DTypeError, ShapeError
from normc_ir.core.graph import Graph, walk
from normc_ir.core.node import Node, placeholder
from normc_ir.core.types import f32, f64, promote
from normc_ir.ops.composites import center, correct, mean_residual, standardize, variance
from normc_ir.passes.shifts import hold_shifts_constant
from normc_ir.passes.simplify import open_composites, optimize

Wrt = str | Sequence[str] | None
TANGENT, GRADIENT = "tangent_", "grad_"  # prefixes of the new inputs' and outputs' names

_optimize = functools.partial(optimize, exact=True)  # or bounds on the result could miss the truth


class _NewInputs:
    """Makes inputs whose names the graph does not use yet."""

    def __init__(self, graph: Graph) -> None:
        self.taken = set(graph.input_names)

    def like(self, node: Node, hint: str) -> Node:
        name, number = hint, 1
        while name in self.taken:
            number += 1
            name = f"{hint}{number}"
        self.taken.add(name)
        return placeholder(name, node.type)


def _output_name(node: Node) -> str:
    return node.name if node.name and node.inputs else "y"


def _named(node: Node, name: str) -> Node:
    return attrs.evolve(node, name=name) if node.inputs else node


def _float_outputs(graph: Graph) -> list[Node]:
    return [node for node in graph.outputs if node.dtype.is_float]


def _prepare(transform: str, graph: Graph, wrt: Wrt) -> tuple[Graph, list[Node]]:
    """The graph in ops that have rules, and the inputs to differentiate by."""
    if not isinstance(graph, Graph):
        raise DTypeError(f"{transform}: graph must come from trace or parse, got {graph!r}")
    floats = {node.name: node for node in graph.inputs if node.dtype.is_float}
    names = list(floats) if wrt is None else list(wrt) if isinstance(wrt, list | tuple) else [wrt]
    unknown = [name for name in names if not isinstance(name, str) or name not in floats]
    if unknown or not names or len(set(names)) < len(names):
        raise ArgumentError(
            f"{transform}: wrt must name distinct float inputs of {graph.name}, among "
            f"{list(floats)}; got {unknown[0] if unknown else wrt!r}"
        )
    # Recognising x - mean(x) first is what keeps the derivatives of hand-written norms accurate.
    opened = hold_shifts_constant(_optimize(open_composites(graph, [standardize])))
    return opened, [floats[name] for name in names]  # type: ignore[index]


def push_forward(nodes: Iterable[Node], tangents: dict[Node, Node]) -> None:
    """Add the tangent of every node that has one; a missing tangent is zero."""
    for node in nodes:
        shares = [
            rule(tangents[x], node, *node.inputs)
            for rule, x in zip(node.op.partials, node.inputs, strict=True)
            if rule is not None and x in tangents and node.dtype.is_float
        ]
        if shares:
            tangents[node] = functools.reduce(operator.add, shares)


def _transpose(seeds: list[tuple[Node, Node]], sources: list[Node]) -> dict[Node, Node]:
    """Pull the cotangents of (linear value, cotangent) pairs back to the values' sources."""
    order, linear = walk(value for value, _ in seeds), set(sources)
    linear.update(node for node in order if not linear.isdisjoint(node.inputs))
    cotangents: dict[Node, Node] = {}

    def accumulate(node: Node, share: Node) -> None:
        cotangents[node] = cotangents[node] + share if node in cotangents else share

    for value, cotangent in seeds:
        accumulate(value, cotangent)
    for node in reversed(order):
        if node in cotangents:
            for rule, x in zip(node.op.transposes, node.inputs, strict=True):
                if x in linear:
                    assert rule is not None, f"a forward rule uses {node.op} non-linearly"
                    accumulate(x, rule(cotangents[node], node, *node.inputs))
    return cotangents


def _pull_back(graph: Graph, wrt: list[Node], cotangents: list[Node]) -> list[Node]:
    tangents = {node: placeholder(TANGENT, node.type) for node in wrt}
    sources = list(tangents.values())
    push_forward(graph.nodes, tangents)
    pairs = zip(_float_outputs(graph), cotangents, strict=True)
    found = _transpose([(tangents[y], ct) for y, ct in pairs if y in tangents], sources)
    return [
        _named(found.get(source) or node.full(0), f"{GRADIENT}{node.name}")
        for node, source in zip(wrt, sources, strict=True)
    ]


def _cotangent_inputs(graph: Graph, inputs: _NewInputs) -> list[Node]:
    return [inputs.like(y, GRADIENT + _output_name(y)) for y in _float_outputs(graph)]


def jvp(graph: Graph, wrt: Wrt = None) -> Graph:
    """Forward mode: (inputs, a tangent per input in `wrt`) -> (outputs, their tangents)."""
    graph, chosen = _prepare("jvp", graph, wrt)
    new = _NewInputs(graph)
    tangents = {node: new.like(node, f"{TANGENT}{node.name}") for node in chosen}
    inputs = [*graph.inputs, *tangents.values()]
    push_forward(graph.nodes, tangents)
    results = [
        _named(tangents.get(y) or y.full(0), TANGENT + _output_name(y))
        for y in _float_outputs(graph)
    ]
    return _optimize(Graph(f"{graph.name}_jvp", inputs, [*graph.outputs, *results]))


def vjp(graph: Graph, wrt: Wrt = None) -> Graph:
    """Reverse mode: (inputs, a cotangent per output) -> a gradient per input in `wrt`."""
    graph, chosen = _prepare("vjp", graph, wrt)
    cotangents = _cotangent_inputs(graph, _NewInputs(graph))
    gradients = _pull_back(graph, chosen, cotangents)
    return _optimize(Graph(f"{graph.name}_vjp", [*graph.inputs, *cotangents], gradients))


def grad(graph: Graph, wrt: Wrt = None) -> Graph:
    """The gradients of a graph that has one scalar output."""
    graph, chosen = _prepare("grad", graph, wrt)
    result, *others = graph.outputs
    if others or result.shape or not result.dtype.is_float:
        types = ", ".join(str(node.type) for node in graph.outputs)
        raise ShapeError(f"grad: {graph.name} must return one float scalar, got {types}")
    gradients = _pull_back(graph, chosen, [result.full(1)])
    return _optimize(Graph(f"{graph.name}_grad", graph.inputs, gradients))


def vjp_pair(graph: Graph, wrt: Wrt = None) -> tuple[Graph, Graph]:
    """A forward graph that also returns its statistics, and a backward graph that takes them.

    forward: inputs -> (outputs, saved). backward: (inputs, saved, cotangents) -> gradients.
    """
    graph, chosen = _prepare("vjp_pair", graph, wrt)
    new, count = _NewInputs(graph), len(graph.outputs)
    cotangents = _cotangent_inputs(graph, new)
    gradients = _pull_back(graph, chosen, cotangents)
    joint = _optimize(Graph(graph.name, [*graph.inputs, *cotangents], [*graph.outputs, *gradients]))
    outputs, gradients = joint.outputs[:count], list(joint.outputs[count:])
    known = set(walk(outputs))
    saved: dict[Node, Node] = {}  # from the forward graph's result to the backward graph's input

    def hand_over(value: Node, name: str) -> Node:
        stand_in = new.like(value, f"saved_{name}")
        saved[_named(value, str(stand_in.name))] = stand_in
        return stand_in

    def is_saved(node: Node) -> bool:
        # A maximum is not: its derivative looks for ties, which need the very same bits.
        return node in known and node.op in (ops.sum_, ops.mean, variance)

    rebuilt: dict[Node, Node] = {}
    for node in walk(gradients, stop=is_saved):
        if is_saved(node):  # in float64, since a sum of squares can leave float32's range
            stored = node if node.dtype == f64 else ops.retype(node, dtype=f64)
            rebuilt[node] = hand_over(stored, node.op.name).retyped(node.dtype)
        elif node.op is center and node.inputs[0] in known:
            # One float cannot hold a large mean well enough to centre by, so two do.
            wide = node.inputs[0].retyped(promote(node.dtype, f32))
            high, low = (
                hand_over(value, name).retyped(node.dtype).spread(node.shape)
                for name, value in (
                    ("mean", ops.mean(wide, **node.params)),
                    ("residual", mean_residual(wide, dtype=wide.dtype, **node.params)),
                )
            )
            rebuilt[node] = correct(rebuilt[node.inputs[0]] - high, low)
        else:
            rebuilt[node] = node.with_inputs(tuple(rebuilt[x] for x in node.inputs))
    inputs = [*graph.inputs, *saved.values(), *cotangents]
    return (
        Graph(f"{graph.name}_forward", graph.inputs, [*outputs, *saved]),
        Graph(f"{graph.name}_backward", inputs, [rebuilt[node] for node in gradients]),
    )
