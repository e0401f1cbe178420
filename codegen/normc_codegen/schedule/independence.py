"""Which axes a kernel can be run along in pieces, each piece giving its part of every output."""

from normc_codegen.schedule.placement import Placed, place
from normc_ir import ops
from normc_ir.core.graph import Graph, walk
from normc_ir.core.node import Family
from normc_ir.core.sizes import symbols_of
from normc_ir.ops.composites import standardize
from normc_ir.passes.simplify import open_composites, optimize


def _is_independent(symbol: str, placed: list[Placed], outputs: list[Placed]) -> bool:
    axes = set()
    for value in placed:
        node = value.node
        dims = [axis for axis, dim in enumerate(node.shape) if symbol in symbols_of(dim)]
        if node.op is ops.size and symbol in symbols_of(node.params["of"]):
            return False
        if node.op.family in (Family.REDUCTION, Family.COMPOSITE) and not value.reloaded:
            reduced = (node.inputs[0].shape[axis] for axis in node.params["axes"])
            if any(symbol in symbols_of(dim) for dim in reduced):
                return False
        if value.reloaded or node.op.family is Family.MATMUL:  # it gets new axes in memory
            if any(symbol in symbols_of(x.node.shape.size) for x in value.inputs):
                return False
        elif value in outputs or node.op is ops.input_:
            if [node.shape[axis] for axis in dims] != [symbol] and (dims or value in outputs):
                return False
            axes.update(value.axes(dims))
    return len(axes) == 1


def independent_symbols(graph: Graph) -> list[str]:
    """The symbolic sizes of such axes. An input or output has each as one whole dimension."""
    opened = optimize(open_composites(graph, [standardize]))
    outputs = place(opened)
    placed = walk(outputs)
    whole = [dim for node in graph.inputs for dim in node.shape if symbols_of(dim)]
    return [
        source.symbol
        for source in graph.size_sources
        if all(dim == source.symbol for dim in whole if source.symbol in symbols_of(dim))
        and all(node.shape.count(source.symbol) <= 1 for node in graph.inputs)
        and _is_independent(source.symbol, placed, outputs)
    ]
