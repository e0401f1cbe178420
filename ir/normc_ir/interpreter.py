"""The reference: a graph's formula in float64, one op at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from normc_ir.core.arguments import argument, check_eps, size_of
from normc_ir.core.errors import DTypeError, ShapeError, from_builtin
from normc_ir.core.graph import Graph, walk
from normc_ir.core.layout import in_c_order
from normc_ir.core.node import Node
from normc_ir.core.sizes import Shape, Size, resolve
from normc_ir.core.types import Array
from normc_ir.passes.patterns import is_widening
from normc_ir.passes.preconditions import empty_axis_message, eps_inputs, nonempty_axes
from normc_ir.passes.simplify import recognized_nodes
from normc_ir.text.printer import value_names

Sizes = Mapping[str, int]
# Sees each value as it is computed and may replace it: (node, its operands, its value).
Observer = Callable[[Node, list[Array], Array], Array]


def argument_rule(graph: Graph, node: Node) -> str:
    """How an error about this input begins."""
    return f"{graph.name}: {node.name} must be {node.type}"


def _read_sizes(graph: Graph, values: Sequence[Any]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for source in graph.size_sources:
        length = size_of(values[source.input], source.axis)
        sizes[source.symbol] = length // max(resolve(source.divisor, sizes), 1)
    return sizes


def _refuse_empty_axes(graph: Graph, sizes: Sizes) -> None:
    for dims, shape in nonempty_axes(graph):
        if any(resolve(dim, sizes) == 0 for dim in dims):
            raise ShapeError(empty_axis_message(graph.name, str(shape), list(map(str, dims))))


def bind_shapes(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """Check the shapes of a call alone, and return the value of each symbol."""
    sizes = _read_sizes(graph, [np.broadcast_to(False, shape) for shape in shapes])
    for node, shape in zip(graph.inputs, shapes, strict=True):
        if shape != (expected := node.shape.resolve(sizes)):
            rule = argument_rule(graph, node)
            raise ShapeError(f"{rule}, got shape {shape} where {expected} was expected")
    _refuse_empty_axes(graph, sizes)
    return sizes


def bind_arguments(graph: Graph, values: Sequence[Any]) -> tuple[list[Array], dict[str, int]]:
    """Check a call. Return its arguments as clean arrays, and the value of each symbol."""
    if len(values) != len(graph.inputs):
        raise DTypeError(
            f"{graph.name} takes {len(graph.inputs)} arguments "
            f"({', '.join(graph.input_names)}), got {len(values)}"
        )
    sizes = _read_sizes(graph, values)
    try:
        arrays = [
            argument(value, node.dtype.dtype, node.shape.resolve(sizes), argument_rule(graph, node))
            for node, value in zip(graph.inputs, values, strict=True)
        ]
        for index in eps_inputs(graph):
            check_eps(arrays[index], f"{graph.name}: {graph.input_names[index]}")
    except (ValueError, TypeError) as error:
        raise from_builtin(error) from None
    _refuse_empty_axes(graph, sizes)
    return list(map(in_c_order, arrays)), sizes


def concrete_params(node: Node, sizes: Sizes) -> dict[str, Any]:
    """A node's parameters with numbers in place of symbols."""
    params = dict(node.params)
    for name, value in params.items():
        if isinstance(value, Shape):
            params[name] = value.resolve(sizes)
        elif isinstance(value, Size):
            params[name] = resolve(value, sizes)
    return params


def _real_type(arrays: Sequence[Array]) -> type:
    """float64, or the widest that NumPy has if the squares of some input would not fit in that."""
    sizes = (np.abs(x) for x in arrays if x.dtype == np.float64)
    is_extreme = any(np.any((x > 1e100) & (x < np.inf) | (x < 1e-100) & (x > 0)) for x in sizes)
    return np.longdouble if is_extreme else np.float64


def _widen(node: Node, value: Any, real: type = np.float64) -> Array:
    if not node.dtype.is_float:
        return np.asarray(value, np.bool_)
    return np.asarray(value, np.longdouble if np.result_type(value) == np.longdouble else real)


def _evaluate_into(
    values: dict[Node, Array], roots: Sequence[Node], sizes: Sizes, observer: Observer | None
) -> None:
    for node in walk(roots, stop=values.__contains__):
        if node in values:
            continue
        operands = [values[operand] for operand in node.inputs]
        if is_widening(node):
            values[node] = operands[0]
        elif node.op.evaluate is not None:
            value = _widen(node, node.op.evaluate(*operands, **concrete_params(node, sizes)))
            values[node] = observer(node, operands, value) if observer else value
        else:
            assert node.op.body is not None
            body = node.op.body(*node.inputs, **node.params)
            _evaluate_into(values, [body], sizes, observer)
            values[node] = values[body]


def evaluate(
    graph: Graph,
    arguments: Sequence[Any],
    nodes: Sequence[Node],
    observer: Observer | None = None,
) -> list[Array]:
    """The unrounded float64 (or bool) values of `nodes`."""
    arrays, sizes = bind_arguments(graph, arguments)
    accurate = recognized_nodes(graph)
    with np.errstate(all="ignore"):
        real = _real_type(arrays)
        values = {n: _widen(n, array, real) for n, array in zip(graph.inputs, arrays, strict=True)}
        _evaluate_into(values, [accurate[node] for node in nodes], sizes, observer)
        return [
            values[accurate[node]].astype(float if node.dtype.is_float else bool, copy=False)
            for node in nodes
        ]


def interpret(graph: Graph, /, *arguments: Any, intermediates: bool = False) -> Any:
    """Run a graph in float64, and round its outputs to their types.

    With `intermediates=True`, return a dict of every value, unrounded, under its name in the
    graph's text.
    """
    if not isinstance(graph, Graph):
        raise DTypeError(f"interpret: graph must come from trace or parse, got {graph!r}")
    if intermediates:
        values = map(np.array, evaluate(graph, arguments, graph.nodes))
        return dict(zip(value_names(graph).values(), values, strict=True))
    with np.errstate(all="ignore"):
        outputs = tuple(
            value.astype(node.dtype.dtype, order="C")
            for node, value in zip(
                graph.outputs, evaluate(graph, arguments, graph.outputs), strict=True
            )
        )
    return outputs[0] if len(outputs) == 1 else outputs
