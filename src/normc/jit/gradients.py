"""Derivatives of functions, which nest and may be used inside other traced functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from normc.jit.jitted import Jitted
from normc.tracing.operands import as_node
from normc.tracing.tensor import Symbolic, Tensor
from normc.tracing.trace import map_arguments, name_of
from normc_ir import ops
from normc_ir.core.graph import Graph, inline, walk
from normc_ir.core.node import Node, placeholder
from normc_ir.passes import derivatives
from normc_ir.passes.derivatives import Wrt


def differentiate_call(
    transform: Callable[[Graph, Wrt], Graph],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    wrt: Wrt,
    extra: Sequence[Node] = (),
) -> Any:
    """Within a trace, apply `transform` to a call. `extra` feeds the inputs that it adds."""
    actual: dict[Node, Node] = {}

    def stand_in(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor | np.ndarray):
            return value
        node = as_node(value, name)
        actual[stand_in := placeholder(name, node.type)] = node
        return Tensor(stand_in)

    args, kwargs = map_arguments(function, (args, kwargs), stand_in)
    name, own = name_of(function), list(actual)
    result = as_node(function(*args, **kwargs), f"the result of {name}")
    # Tensors of the enclosing trace that the function captured are further inputs, held constant.
    captured = [node for node in walk([result]) if node.op is ops.input_ and node not in actual]
    renamed = [attrs.evolve(node, name=f"captured {i}") for i, node in enumerate(captured)]
    graph = Graph(name, own + renamed, inline([result], dict(zip(captured, renamed, strict=True))))
    wrt = [str(node.name) for node in own if node.dtype.is_float] if wrt is None else wrt
    derived = transform(graph, wrt)
    operands = dict(zip(derived.inputs, [*actual.values(), *captured, *extra], strict=True))
    results = tuple(map(Tensor, inline(derived.outputs, operands)))
    return results if results[1:] else results[0]


def grad(function: Any, wrt: Wrt = None, *, target: str = "auto") -> Any:
    """The gradient of a function, or a graph, that has one scalar result.

    A function gives a compiled function of the same arguments. `wrt` names the arguments to
    differentiate by; the default is every float array, or every Python float if there is no array.
    """
    if isinstance(function, Graph):
        return derivatives.grad(function, wrt)

    @functools.wraps(function, updated=())
    def traced(*args: Any, **kwargs: Any) -> Any:
        return differentiate_call(derivatives.grad, function, args, kwargs, wrt)

    compiled = Jitted(traced, target)
    names = [wrt] if isinstance(wrt, str) else wrt or ()

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        if any(type(value) in (int, float) for value in values):
            alone = wrt is None and not any(
                isinstance(x, np.ndarray | list | Symbolic) for x in values
            )

            def as_input(name: str, value: Any) -> Any:
                is_chosen = name in names or (alone and (type(value) is float or len(values) == 1))
                return (
                    np.array(value, float) if type(value) in (int, float) and is_chosen else value
                )

            args, kwargs = map_arguments(function, (args, kwargs), as_input)
        return compiled(*args, **kwargs)

    return gradient
