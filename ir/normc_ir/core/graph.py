"""A graph, the one walk over it, and its verifier."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, Self, TypeVar

import attrs

from normc_ir.core.errors import GraphError
from normc_ir.core.limits import check_node_count
from normc_ir.core.node import OPS, Node
from normc_ir.core.sizes import Dim, Size, quotient, symbols_of
from normc_ir.core.types import DType


class HasInputs(Protocol):
    @property
    def inputs(self) -> tuple[Self, ...]: ...


Vertex = TypeVar("Vertex", bound=HasInputs)


def walk(roots: Iterable[Vertex], stop: Callable[[Vertex], bool] | None = None) -> list[Vertex]:
    """All that `roots` depend on, each after its inputs. It does not look behind a `stop`."""
    order: list[Vertex] = []
    seen: set[Vertex] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        vertex, expanded = stack.pop()
        if expanded:
            order.append(vertex)
        elif vertex not in seen:
            seen.add(vertex)
            stack.append((vertex, True))
            if stop is None or not stop(vertex):
                stack.extend((operand, False) for operand in reversed(vertex.inputs))
    return order


@attrs.frozen
class SizeSource:
    """Where a call finds a symbol's value: `inputs[input].shape[axis] // divisor`."""

    symbol: str
    input: int
    axis: int
    divisor: Dim


def _as_tuple(nodes: Iterable[Node]) -> tuple[Node, ...]:
    return tuple(nodes)


@attrs.frozen(eq=False, repr=False)
class Graph:
    """A function from typed inputs to typed outputs. It is verified when it is built."""

    name: str
    inputs: tuple[Node, ...] = attrs.field(converter=_as_tuple)
    outputs: tuple[Node, ...] = attrs.field(converter=_as_tuple)
    nodes: tuple[Node, ...] = attrs.field(init=False)  # inputs first, each node after its inputs

    @nodes.default
    def _walk(self) -> tuple[Node, ...]:
        return tuple(walk(self.inputs + self.outputs))

    def __attrs_post_init__(self) -> None:
        verify(self)

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(str(node.name) for node in self.inputs)

    @property
    def precisions(self) -> tuple[DType, ...]:
        """The type whose accuracy each output has. A `retype` only widens the room to store it."""
        return tuple(
            node.inputs[0].dtype
            if node.op is OPS["retype"] and node.dtype.holds(node.inputs[0].dtype)
            else node.dtype
            for node in self.outputs
        )

    @property
    def size_sources(self) -> list[SizeSource]:
        """How to read each symbol from the inputs, in an order that respects the divisors."""
        sources: dict[str, SizeSource] = {}
        axes = [
            (index, axis, dim)
            for index, node in enumerate(self.inputs)
            for axis, dim in enumerate(node.shape)
            if isinstance(dim, Size)
        ]
        for index, axis, dim in sorted(axes, key=lambda entry: len(entry[2].symbols)):
            unknown = [symbol for symbol in dim.symbols if symbol not in sources]
            if len(unknown) == 1:
                divisor = quotient(dim, Size(1, (unknown[0],)))
                assert divisor is not None
                sources[unknown[0]] = SizeSource(unknown[0], index, axis, divisor)
        return list(sources.values())

    def __str__(self) -> str:
        return str(FORMS["text"](self))

    __repr__ = __str__

    def to_dot(self) -> str:
        """The graph in Graphviz's language."""
        return str(FORMS["dot"](self))

    def _repr_svg_(self) -> str | None:
        return FORMS["svg"](self)


# The ways to show a graph. They are built on graphs, so each enters itself here, as an op does.
FORMS: dict[str, Callable[[Graph], str | None]] = {}


def verify(graph: Graph) -> None:
    """Check what no single node can: that the graph is closed and its sizes can be found."""
    name = graph.name
    check_node_count(len(graph.nodes))
    if not graph.outputs:
        raise GraphError(f"{name}: a graph needs at least one output")
    if any(node.op is not OPS["input"] or node.name is None for node in graph.inputs):
        raise GraphError(f"{name}: every input must be a named input node, got {graph.inputs}")
    if len(set(graph.input_names)) != len(graph.inputs):
        raise GraphError(f"{name}: input names must differ, got {list(graph.input_names)}")
    inputs = set(graph.inputs)
    known = {source.symbol for source in graph.size_sources}
    for node in graph.nodes:
        if OPS.get(node.op.name) is not node.op:
            raise GraphError(f"{name}: {node.op} is not a registered op")
        if node.op is OPS["input"] and node not in inputs:
            raise GraphError(f"{name}: {node} is used but is not one of the graph's inputs")
        for dim in (node.params["of"],) if node.op is OPS["size"] else node.shape:
            if not known.issuperset(symbols_of(dim)):
                raise GraphError(f"{name}: size {dim} of {node} cannot be read from any input")


def rewrite_nodes(nodes: Iterable[Node], rule: Callable[[Node], Node]) -> dict[Node, Node]:
    """Map each node to `rule` of a copy that takes the rewritten inputs."""
    new: dict[Node, Node] = {}
    for node in nodes:
        copy = node.with_inputs(tuple(new[operand] for operand in node.inputs))
        result = rule(copy)
        if result.type != node.type:
            raise GraphError(f"a rewrite changed {node} to {result}")
        new[node] = result
    return new


def rewrite(graph: Graph, rule: Callable[[Node], Node]) -> Graph:
    """Apply `rule` to every node, inputs first. Nodes that fall out of use are dropped."""
    new = rewrite_nodes(graph.nodes, rule)
    return Graph(graph.name, [new[n] for n in graph.inputs], [new[n] for n in graph.outputs])


def inline(outputs: Sequence[Node], operands: dict[Node, Node]) -> list[Node]:
    """`outputs`, computed from other values in place of some inputs."""
    new = rewrite_nodes(walk(outputs), lambda node: operands.get(node, node))
    return [new[node] for node in outputs]


def inherit_hints(new: Node, old: Node) -> Node:
    """`new`, which was just built to replace `old`, under the user's name for that value."""
    return attrs.evolve(new, name=old.name, location=old.location) if new is not old else new
