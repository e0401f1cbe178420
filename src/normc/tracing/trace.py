"""Record a function as a graph."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from normc.tracing.locations import located
from normc.tracing.operands import as_node
from normc.tracing.tensor import Recording, Tensor, recording
from normc_ir.core.errors import DTypeError, NormcError, TraceError
from normc_ir.core.graph import Graph, walk
from normc_ir.core.node import Node, placeholder
from normc_ir.core.types import TensorType

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@attrs.frozen(repr=False)
class GivenType(TensorType):
    """That of an argument which the function sees as more than the graph's type says."""

    integer_dtype: Any = None  # the graph takes it as float64
    is_scalar: bool = False  # a NumPy number, and not an array with no axes


class Traced(NamedTuple):
    graph: Graph
    needs_exact_integers: bool  # see `dtypes.as_reals`
    shows_symbol: bool  # if so, numbers in place of the symbols might give another graph


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Annotations are not evaluated: they may use names that only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING)
    return inspect.signature(function)


def name_of(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)  # behind a functools.partial
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def map_arguments(
    function: Callable[..., Any], arguments: Arguments, change: Callable[[str, Any], Any]
) -> Arguments:
    """Apply `change(name, value)` to each argument of a call, in the order of the signature."""
    if not callable(function):
        raise DTypeError(f"the program must be a function, got {function!r}")
    signature = signature_of(function)
    try:
        bound = signature.bind(*arguments[0], **arguments[1])
    except TypeError as error:
        raise DTypeError(f"{signature_text(function)}: {error}") from None
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            bound.arguments[name] = tuple(change(f"{name}{i}", x) for i, x in enumerate(value))
        elif kind is inspect.Parameter.VAR_KEYWORD:
            bound.arguments[name] = {key: change(key, x) for key, x in value.items()}
        else:
            bound.arguments[name] = change(name, value)
    return bound.args, bound.kwargs


def signature_text(function: Callable[..., Any]) -> str:
    parameters = signature_of(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return f"{name_of(function)}{bare}"


def _with_hints(inputs: list[Node], outputs: list[Node], record: Recording) -> list[Node]:
    """Name each value after the user's variable that holds it when the function returns."""
    names: dict[Node, str] = {}
    for frame in record.frames:
        for name, value in frame.f_locals.items():
            if isinstance(value, Tensor) and name != "_":
                names.setdefault(value.node, name)
    new = {node: node for node in inputs}
    for node in walk(outputs):
        if node not in new:
            new[node] = attrs.evolve(
                node,
                inputs=tuple(new[operand] for operand in node.inputs),
                name=names.get(node, node.name),
                location=record.locations.get(node),
            )
    return [new[node] for node in outputs]


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """Record `function` as a graph.

    An argument that is a type, such as `nc.f32["N", 768]`, becomes an input of the graph. Any other
    argument is passed as it is, and so is fixed in the graph.
    """
    return record_call(function, (args, kwargs)).graph


def record_call(function: Callable[..., Any], arguments: Arguments) -> Traced:
    inputs: list[Node] = []

    def stand_in(name: str, value: Any) -> Any:
        if not isinstance(value, TensorType):
            return value
        inputs.append(placeholder(name, TensorType(value.dtype, value.shape)))
        tensor = Tensor(inputs[-1])
        if isinstance(value, GivenType):
            tensor.integer_dtype, tensor.is_scalar = value.integer_dtype, value.is_scalar
        return tensor

    record = Recording()
    token = recording.set(record)
    try:
        args, kwargs = map_arguments(function, arguments, stand_in)
        result = function(*args, **kwargs)
        name = name_of(function)
        if record.refusal:
            raise record.refusal
        if not inputs:
            raise TraceError(f"{name}: no argument is a type such as nc.f32['N', 768]")
        results = result if isinstance(result, tuple | list) else [result]
        outputs = [as_node(value, f"{name}: result {i + 1}") for i, value in enumerate(results)]
        graph = Graph(name, inputs, _with_hints(inputs, outputs, record))
        return Traced(graph, record.needs_exact_integers, record.shows_symbol)
    except NormcError as error:
        located(error)
        raise
    finally:
        recording.reset(token)
        record.frames.clear()  # they form a cycle that would keep the caller's arrays alive
