"""Inputs that repeat along one symbolic size. The interpreter then needs only their first period.

That makes thousands of rows, and many blocks, cost little more than the kernel's own time.
"""

import attrs
import numpy as np

from normc_ir import ops
from normc_ir.core.graph import Graph, rewrite
from normc_ir.core.node import Family, Node
from normc_ir.core.sizes import Dim, Shape, product, symbols_of
from normc_ir.core.types import Array
from normc_ir.ops.composites import standardize
from normc_ir.passes.simplify import open_composites, recognized_nodes


def can_repeat(graph: Graph, symbol: str) -> bool:
    """Whether every value repeats if the inputs do. A reshape may shuffle the periods."""

    def sizes_outside(shape: Shape) -> list[Dim]:
        return [
            product(shape[:axis])
            for axis, dim in enumerate(shape)
            for _ in range(symbols_of(dim).count(symbol))
        ]

    dims = (dim for node in graph.nodes for dim in node.shape)
    return all(symbols_of(dim).count(symbol) < 2 for dim in dims) and all(
        sizes_outside(node.shape) == sizes_outside(node.inputs[0].shape)
        for node in graph.nodes
        if node.op is ops.reshape
    )


@attrs.frozen
class Repetition:
    symbol: str = ""
    times: int = 1

    def factor(self, dim: Dim) -> int:
        return int(self.times ** symbols_of(dim).count(self.symbol))

    def whole_shape(self, period: Array, node: Node) -> tuple[int, ...]:
        return tuple(n * self.factor(dim) for n, dim in zip(period.shape, node.shape, strict=True))

    def whole(self, period: Array, node: Node) -> Array:
        """A fresh array, even where nothing repeats."""
        return np.tile(period, [self.factor(dim) for dim in node.shape])

    def on_one_period(self, graph: Graph) -> Graph:
        """The graph that takes a period of each input, and gives a period of each output."""
        if self.times == 1:
            return graph
        accurate = recognized_nodes(graph)  # now, since scaling would hide that sum / n is a mean
        graph = Graph(graph.name, graph.inputs, [accurate[node] for node in graph.outputs])
        return rewrite(open_composites(graph, [standardize]), self._count_every_period)

    def _count_every_period(self, node: Node) -> Node:
        if node.op is ops.size:
            terms = node.params["of"]
        elif node.op is ops.sum_:
            terms = product(node.inputs[0].shape[axis] for axis in node.params["axes"])
        elif node.op.family is Family.MATMUL:
            terms = node.inputs[0].shape[-1]
        else:
            return node
        return node * self.factor(terms) if self.factor(terms) > 1 else node


def extremes(whole: Array, period: tuple[int, ...]) -> list[Array]:
    """The least and the greatest value at each place in the period, or NaN if any is."""
    if whole.shape == period:
        return [whole]
    split = [
        n for size, step in zip(whole.shape, period, strict=True) for n in (size // step, step)
    ]
    periods = whole.reshape(split).astype(np.promote_types(whole.dtype, np.float32), copy=False)
    across = tuple(range(0, len(split), 2))
    return [periods.min(across).astype(whole.dtype), periods.max(across).astype(whole.dtype)]
