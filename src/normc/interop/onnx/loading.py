"""Turn an ONNX model, or a part of one, into a graph."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from normc.interop.onnx.converters import CONVERTERS, Converter, from_array, group_norm_18
from normc.interop.onnx.names import DTYPE_OF
from normc.tracing.tensor import Tensor
from normc_codegen.names import Namespace
from normc_ir.core.errors import DTypeError, NormcError
from normc_ir.core.graph import Graph, inherit_hints
from normc_ir.core.node import placeholder
from normc_ir.core.types import TensorType

OPSETS = range(7, 30)  # those whose specifications the converters follow


class OnnxError(NormcError, ValueError):
    """A model is damaged, or uses something that normc does not support."""


def read_model(source: Any) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        model, label = source, "the model"
    elif isinstance(source, str | os.PathLike):
        label = os.fspath(source)
        try:
            model = onnx.load(label, format="protobuf")
        except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
            raise OnnxError(f"{label} is truncated, or is not an ONNX model: {error}") from None
    else:
        raise DTypeError(f"model must be an onnx.ModelProto or a path, got {type(source).__name__}")
    if not model.graph.output or not model.opset_import:
        raise OnnxError(
            f"{label} is truncated, or is not an ONNX model: it lacks outputs or opsets"
        )
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def name_of_node(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


class Types:
    """Reads declared types. Each distinct unknown size becomes a symbol."""

    def __init__(self) -> None:
        self._scope = Namespace()
        self._symbols: dict[str, str] = {}

    def _dim(self, dim: Any) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        if (
            re.fullmatch(r"(\d+\*)?[A-Za-z]\w*(\*[A-Za-z]\w*)*", dim.dim_param)
            and "*" in dim.dim_param
        ):
            factors = dim.dim_param.split("*")  # a product, as `export` writes it
            return "*".join(
                x if x.isdecimal() else str(self._dim(type(dim)(dim_param=x))) for x in factors
            )
        if not dim.dim_param or dim.dim_param not in self._symbols:
            is_named = dim.dim_param and not dim.dim_param.startswith("unk__")
            self._symbols[dim.dim_param] = self._scope.claim(dim.dim_param if is_named else "N")
        return self._symbols[dim.dim_param]

    def of(self, value: onnx.ValueInfoProto) -> TensorType:
        declared = value.type.tensor_type
        if declared.elem_type not in DTYPE_OF or not declared.HasField("shape"):
            raise OnnxError(
                f"input {value.name!r} must be a float or bool tensor of known rank, got "
                f"{onnx.helper.printable_type(value.type)}; "
                "find_norms takes the norms out of a whole model"
            )
        return DTYPE_OF[declared.elem_type][[self._dim(dim) for dim in declared.shape.dim]]


class Translation:
    """The values of some of a model's nodes, given the types of their inputs."""

    def __init__(self, model: onnx.ModelProto, inputs: dict[str, TensorType]) -> None:
        self.opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.values: dict[str, Any] = {
            name: Tensor(placeholder(name, type)) for name, type in inputs.items()
        }
        self.inputs = [value.node for value in self.values.values()]

    def value(self, name: str) -> Any:
        if name not in self.values:
            if name not in self.initializers:
                raise OnnxError(f"{name!r} is not defined")
            value = self.values[name] = from_array(numpy_helper.to_array(self.initializers[name]))
            if isinstance(value, Tensor):
                value.node = inherit_hints(value.node, placeholder(name, value.node.type))
        return self.values[name]

    def run(self, node: onnx.NodeProto) -> None:
        label = f"node {name_of_node(node)!r} ({node.op_type})"
        if node.domain not in ("", "ai.onnx") or node.op_type not in CONVERTERS:
            raise OnnxError(
                f"{label}: this op{f' of {node.domain}' if node.domain else ''} is not supported"
            )
        if self.opset not in OPSETS:
            raise OnnxError(
                f"{label}: the opset must be {OPSETS[0]} to {OPSETS[-1]}, got {self.opset}"
            )
        is_old_group_norm = node.op_type == "GroupNormalization" and self.opset < 21
        convert: Converter = group_norm_18 if is_old_group_norm else CONVERTERS[node.op_type]
        try:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            arrays = {
                k: numpy_helper.to_array(v)
                for k, v in attributes.items()
                if isinstance(v, onnx.TensorProto)
            }
            inputs = [self.value(name) if name else None for name in node.input]
            results = convert(*inputs, **attributes | arrays)
        except (
            NormcError,
            TypeError,
            ValueError,
            LookupError,
            AttributeError,
            ArithmeticError,
        ) as error:
            raise OnnxError(f"{label}: {error}") from None
        results = results if isinstance(results, tuple) else (results,)
        if any(node.output[len(results) :]):
            raise OnnxError(
                f"{label}: only {len(results)} of its outputs are supported in this mode"
            )
        self.values.update(zip(node.output, results, strict=False))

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
    model, types = read_model(model_or_path), Types()
    stored = {tensor.name for tensor in model.graph.initializer}
    translation = Translation(
        model, {x.name: types.of(x) for x in model.graph.input if x.name not in stored}
    )
    outputs = [output.name for output in model.graph.output]
    for node in needed_nodes(model.graph.node, outputs):
        translation.run(node)
    return translation.graph(model.graph.name, outputs)
