"""Turn an ONNX model, or a part of one, into a graph."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from normc.interop.onnx.converters import CONVERTERS, from_array
from normc.interop.onnx.norms import MICROSOFT, OLD_GROUP_NORM
from normc.interop.onnx.reading import (
    MissingWeightsError,
    Model,
    OnnxError,
    name_of_node,
    read_model,
)
from normc.interop.onnx.symbols import input_types, needed_size, with_size
from normc.tracing.tensor import Tensor
from normc_ir.core.errors import NormcError
from normc_ir.core.graph import Graph, inherit_hints
from normc_ir.core.node import placeholder
from normc_ir.core.sizes import Dim
from normc_ir.core.types import TensorType

OPSETS = range(7, 30)  # those whose specifications the converters follow
_SET_THEIR_TYPE = "Cast", "CastLike", "RMSNormalization", "SimplifiedLayerNormalization"
_BAD_NODE = NormcError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError


def is_supported(node: onnx.NodeProto) -> bool:
    domains = ("", "ai.onnx", *["com.microsoft"] * (node.op_type in MICROSOFT))
    return node.op_type in CONVERTERS and node.domain in domains


def _in_declared_type(result: Any, inputs: Sequence[Any]) -> Any:
    """ONNX's ops keep the type of their first float, where NumPy widens some to float32."""
    floats = [x.node for x in inputs if isinstance(x, Tensor) and x.node.dtype.is_float]
    is_float = isinstance(result, Tensor) and result.node.dtype.is_float
    return Tensor(result.node.retyped(floats[0].dtype)) if floats and is_float else result


class Translation:
    """The values of some of a model's nodes, given the types of their inputs."""

    def __init__(
        self,
        model: Model,
        initializers: Mapping[str, onnx.TensorProto],
        nodes: Sequence[onnx.NodeProto],
        types: Mapping[str, TensorType],
    ) -> None:
        self.model, self.initializers = model, initializers
        while True:  # again, each time that a node ties an unknown size to another
            self.inputs = [placeholder(name, type) for name, type in types.items()]
            self.values: dict[str, Any] = dict(zip(types, map(Tensor, self.inputs), strict=True))
            if not (needed := next(filter(None, map(self._run, nodes)), None)):
                break
            types = {name: with_size(type, *needed) for name, type in types.items()}

    def value(self, name: str) -> Any:
        if name not in self.values:
            if name not in self.initializers:
                raise OnnxError(f"{name!r} is not defined")
            value = self.values[name] = from_array(self.model.array(self.initializers[name]))
            if isinstance(value, Tensor):
                value.node = inherit_hints(value.node, placeholder(name, value.node.type))
        return self.values[name]

    def _run(self, node: onnx.NodeProto) -> tuple[str, Dim] | None:
        """Record the node's values, or return the size that a symbol must have first."""
        label, opset = f"node {name_of_node(node)!r} ({node.op_type})", self.model.opset
        if not is_supported(node):
            raise OnnxError(
                f"{label}: this op{f' of {node.domain}' if node.domain else ''} is not supported"
            )
        if opset not in OPSETS and node.op_type not in MICROSOFT:
            raise OnnxError(f"{label}: the opset must be {OPSETS[0]} to {OPSETS[-1]}, got {opset}")
        is_old_group_norm = node.op_type == "GroupNormalization" and opset < 21
        op_type = OLD_GROUP_NORM if is_old_group_norm else node.op_type
        try:
            attributes = {
                a.name: self.model.array(a.t)
                if a.HasField("t")
                else onnx.helper.get_attribute_value(a)
                for a in node.attribute
            }
            inputs = [self.value(name) if name else None for name in node.input]
            if needed := needed_size(op_type, inputs, attributes.get("axes", ())):
                return needed
            results = CONVERTERS[op_type](*inputs, **attributes)
        except MissingWeightsError:
            raise
        except _BAD_NODE as error:
            raise OnnxError(f"{label}: {error}") from None
        first, *others = results if isinstance(results, tuple) else (results,)
        if any(node.output[1 + len(others) :]):
            raise OnnxError(
                f"{label}: only {1 + len(others)} of its outputs are supported in this mode"
            )
        first = first if op_type in _SET_THEIR_TYPE else _in_declared_type(first, inputs)
        self.values.update(zip(node.output, [first, *others], strict=False))
        return None

    def graph(self, name: str, outputs: Iterable[str]) -> Graph:
        results = []
        for output in outputs:
            if not isinstance(value := self.value(output), Tensor):
                raise OnnxError(f"output {output!r} must be a float or bool tensor, got integers")
            named = inherit_hints(value.node, placeholder(output, value.node.type))
            results.append(named if value.node.inputs else value.node)
        return Graph(name or "model", self.inputs, results)


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    wanted, needed = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            needed.append(node)
            wanted.update(filter(None, node.input))
    return needed[::-1]


def load(model_or_path: Any) -> Graph:
    """The graph of a whole model. Initializers become constants, and unknown sizes symbols."""
    model = read_model(model_or_path)
    graph = model.proto.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    try:
        types = input_types({x.name: x.type for x in graph.input if x.name not in stored})
    except OnnxError as error:
        raise OnnxError(f"{error}; find_norms takes the norms out of a whole model") from None
    outputs = [output.name for output in graph.output]
    translation = Translation(model, stored, needed_nodes(graph.node, outputs), types)
    return translation.graph(graph.name, outputs)
