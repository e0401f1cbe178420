"""Put NaN and infinity where a graph's masks hide them, so that a kernel that leaks them shows."""

import math
from collections.abc import Iterator

import numpy as np

from normc.checking.kinds import NOT_FINITE
from normc_ir import ops
from normc_ir.core.graph import Graph, walk
from normc_ir.core.node import Family, Node
from normc_ir.core.types import Array
from normc_ir.interpreter import bind_arguments, concrete_params, evaluate


def _operands_read(
    node: Node, wanted: Array, conditions: dict[Node, Array], sizes: dict[str, int]
) -> list[Array]:
    """For each operand, the elements on which the `wanted` elements of `node` depend."""
    shapes = [x.shape.resolve(sizes) for x in node.inputs]
    if node.op is ops.where:
        condition = conditions[node.inputs[0]]
        return [wanted, wanted & condition, wanted & ~condition]
    if node.op.family is Family.ELEMENTWISE:
        return [wanted] * len(shapes)
    if node.op.family is Family.VIEW:
        assert node.op.evaluate
        positions = np.arange(math.prod(shapes[0])).reshape(shapes[0])
        origins = node.op.evaluate(positions, **concrete_params(node, sizes))
        return [np.isin(positions, origins[wanted])]
    if "axes" in node.params and len(shapes) == 1:
        return [np.broadcast_to(wanted.any(node.params["axes"], keepdims=True), shapes[0])]
    return [np.full(shape, wanted.any()) for shape in shapes]


def _elements_read(
    output: Node, conditions: dict[Node, Array], sizes: dict[str, int]
) -> dict[Node, Array]:
    read = {output: np.ones(output.shape.resolve(sizes), bool)}
    for node in reversed(walk([output])):
        operands = zip(
            node.inputs, _operands_read(node, read[node], conditions, sizes), strict=True
        )
        for operand, elements in operands:
            read[operand] = elements | read.get(operand, False)
    return read


def with_hidden_poison(
    graph: Graph, arrays: list[Array], rng: np.random.Generator
) -> Iterator[list[Array]]:
    """For each output that masks some of its inputs, `arrays` with those elements not finite."""
    masks = [node.inputs[0] for node in graph.nodes if node.op is ops.where]
    if not masks:
        return
    conditions = dict(zip(masks, evaluate(graph, arrays, masks), strict=True))
    sizes, seen = bind_arguments(graph, arrays)[1], set()
    for output in graph.outputs:
        read = _elements_read(output, conditions, sizes)
        hidden = {
            index: ~read[node]
            for index, node in enumerate(graph.inputs)
            if node.dtype.is_float and node in read and read[node].any() and not read[node].all()
        }
        key = tuple((index, places.tobytes()) for index, places in hidden.items())
        if hidden and key not in seen:
            seen.add(key)
            poisoned = [array.copy() for array in arrays]
            for index, places in hidden.items():
                poisoned[index][places] = np.resize(rng.permutation(NOT_FINITE), places.sum())
            yield poisoned
