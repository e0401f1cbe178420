"""What a call must satisfy beyond its types. The interpreter and every kernel check the same."""

from normc_ir import ops
from normc_ir.core.graph import Graph
from normc_ir.core.node import Node
from normc_ir.core.sizes import Dim, Shape, Size, symbols_of


def _vanishing(dim: Dim) -> list[Dim]:
    """The sizes that make `dim` zero: its symbols, or a literal 0."""
    return [0] if dim == 0 else [Size(1, (symbol,)) for symbol in symbols_of(dim)]


def nonempty_axes(graph: Graph) -> list[tuple[list[Dim], Shape]]:
    """The sizes that must not be zero, grouped by the shape that is reduced over them.

    A mean, maximum or norm over no elements is undefined. An empty batch, the leading axis of a
    value with several, is let through so long as no undefined number reaches an output.
    """
    refused: dict[Dim, Shape] = {}
    undefined: dict[Node, dict[Dim, Shape]] = {}
    for node in graph.nodes:
        causes = {dim: shape for x in node.inputs for dim, shape in undefined[x].items()}
        if "axes" in node.params and node.op not in (ops.sum_, ops.transpose):
            shape = node.inputs[0].shape
            for axis in node.params["axes"]:
                for dim in _vanishing(shape[axis]):
                    (causes if axis == 0 and len(shape) > 1 else refused).setdefault(dim, shape)
        empty = {zero for dim in node.shape for zero in _vanishing(dim)} if causes else ()
        undefined[node] = {dim: shape for dim, shape in causes.items() if dim not in empty}
    for output in graph.outputs:
        refused = undefined[output] | refused
    groups: dict[Shape, list[Dim]] = {}
    for dim, shape in refused.items():
        groups.setdefault(shape, []).append(dim)
    return [(dims, shape) for shape, dims in groups.items()]


def empty_axis_message(program: str, shape: str, dims: list[str]) -> str:
    return f"{program}: no statistics of shape {shape} with {' or '.join(dims)} empty"


def eps_inputs(graph: Graph) -> list[int]:
    """The positions of the inputs that serve as eps."""
    checked = {node.inputs[0] for node in graph.nodes if node.op is ops.checked_eps}
    return [index for index, node in enumerate(graph.inputs) if node in checked]
