"""Read a model and its weights, and refuse a damaged one."""

import copy
import os
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message
from onnx import numpy_helper

from normc_ir.core.errors import DTypeError, NormcError
from normc_ir.core.types import Array

_NEVER_READ = "doc_string", "metadata_props", "producer_name", "producer_version", "denotation"


class OnnxError(NormcError, ValueError):
    """A model is damaged, or uses something that normc does not support."""


class MissingWeightsError(OnnxError):
    """A tensor's values are not in the model, and cannot be had."""


@attrs.frozen
class Model:
    proto: onnx.ModelProto
    folder: str | None  # of its external weights, which are read only when they are needed

    @property
    def opset(self) -> int:
        return next((o.version for o in self.proto.opset_import if o.domain in ("", "ai.onnx")), 0)

    def array(self, tensor: onnx.TensorProto) -> Array:
        file = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
        is_external = tensor.data_location == tensor.EXTERNAL
        label = f"the weights {tensor.name!r}" + f" in the external file {file!r}" * is_external
        if is_external and self.folder is None:
            raise MissingWeightsError(f"{label} are not loaded; pass the model's path")
        try:
            return numpy_helper.to_array(tensor, self.folder or "")
        except (OSError, ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
            raise MissingWeightsError(f"{label} cannot be read: {error}") from None


def _texts(message: Any) -> Iterator[str | bytes]:
    """Protobuf gives bytes in place of text that is not UTF-8."""
    for field in message.DESCRIPTOR.fields:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name not in _NEVER_READ:
            value = getattr(message, field.name)
            if isinstance(value, str | bytes | Message):
                value = [value] if message.HasField(field.name) else []
            for entry in value:
                yield from _texts(entry) if isinstance(entry, Message) else [entry]


def subgraphs(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield attribute.name, graph


def _with_inner_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for _, graph in subgraphs(node):
            yield from _with_inner_nodes(graph.node)


def _called_by(functions: Iterable[onnx.FunctionProto]) -> set[tuple[str, str, str]]:
    nodes = _with_inner_nodes(node for function in functions for node in function.node)
    return {(node.domain, node.op_type, node.overload) for node in nodes}


def _inlined(original: onnx.ModelProto) -> onnx.ModelProto:
    """Only functions of other opsets than the model's stay, with those that they call."""
    versions = {opset.domain: opset.version for opset in original.opset_import}
    functions = {(f.domain, f.name, f.overload): f for f in original.functions}
    pending = {
        key: f
        for key, f in functions.items()
        if all(versions.setdefault(o.domain, o.version) == o.version for o in f.opset_import)
    }
    staying, model = functions.keys() - pending.keys(), copy.deepcopy(original)
    while more := _called_by(functions[key] for key in staying) & functions.keys() - staying:
        staying |= more
    del model.functions[:]
    model.functions.extend(pending.values())
    # ONNX's inliner forgets attributes' defaults, so calls get them first, from the outside in.
    while pending:
        outermost = {key: pending.pop(key) for key in pending.keys() - _called_by(pending.values())}
        if not outermost:
            raise ValueError("they call each other in a circle")
        for node in _with_inner_nodes(model.graph.node):
            if function := outermost.get((node.domain, node.op_type, node.overload)):
                given = {attribute.name for attribute in node.attribute}
                node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
        model = onnx.inliner.inline_selected_functions(model, [key[:2] for key in outermost])
    model.functions.extend(function for key, function in functions.items() if key in staying)
    return model


def read_model(source: Any) -> Model:
    if isinstance(source, onnx.ModelProto):
        model, label, folder = source, "the model", None
    elif isinstance(source, str | os.PathLike):
        label = os.fsdecode(source)
        folder = os.path.dirname(os.path.abspath(label))
        try:
            model = onnx.load(label, format="protobuf", load_external_data=False)
        except (DecodeError, ValueError) as error:
            raise OnnxError(f"{label} is truncated, or is not an ONNX model: {error}") from None
    else:
        raise DTypeError(f"model must be an onnx.ModelProto or a path, got {type(source).__name__}")
    if not model.graph.output or not model.opset_import:
        raise OnnxError(
            f"{label} is truncated, or is not an ONNX model: it lacks outputs or opsets"
        )
    if name := next((text for text in _texts(model) if isinstance(text, bytes)), None):
        raise OnnxError(f"{label} is damaged: names must be UTF-8 text, got {name!r}")
    try:
        return Model(_inlined(model) if model.functions else model, folder)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise OnnxError(f"{label}: its local functions cannot be inlined: {error}") from None


def name_of_node(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))
