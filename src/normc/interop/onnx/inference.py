"""Infer the types inside a model, also past the ops at which ONNX's own inference gives up."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from normc.interop.onnx.norms import MICROSOFT, WITH_SKIP
from normc.interop.onnx.reading import Model, OnnxError, subgraphs

_MOST_SHAPE_ENTRIES = 64  # a larger tensor is no shape, so inference needs only its type
# onnxruntime's ops whose first output has the type of their first input.
_LIKE_IDENTITY = (
    *MICROSOFT,
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasAdd", "BiasDropout", "BiasSoftmax"),
    *("RotaryEmbedding", "GroupNorm", "SkipGroupNorm", "LayerNormalization"),
)


def _stand_ins(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Ops of ONNX's own that give the same types."""
    if node.op_type not in _LIKE_IDENTITY or node.domain not in ("", "com.microsoft"):
        return [node]
    if not node.domain and node.op_type == "LayerNormalization" and any(node.output[1:]):
        return [node]
    outputs = [*node.output[:1], *(node.output[3:] if node.op_type in WITH_SKIP else ())]
    return [helper.make_node("Identity", node.input[:1], [name]) for name in outputs if name]


def _type_from_weights(node: onnx.NodeProto, stored: Mapping[str, onnx.TensorProto]) -> Any:
    """The type of a node's first output, as far as it holds whatever the input is."""
    position = 2 if node.op_type == "EmbedLayerNormalization" else 1
    weights = stored.get(node.input[position]) if node.input[position:] else None
    if weights is None or len(weights.dims) < 2:
        return None
    spatial = [None] * (len(weights.dims) - 2)
    groups = next((a.i for a in node.attribute if a.name == "group"), 1)
    shapes: dict[tuple[str, str], list[int | None]] = {
        ("", "Conv"): [None, weights.dims[0], *spatial],
        ("", "ConvTranspose"): [None, weights.dims[1] * groups, *spatial],
        ("com.microsoft", "FusedConv"): [None, weights.dims[0], *spatial],
        ("com.microsoft", "Attention"): [None, None, None],
        ("com.microsoft", "EmbedLayerNormalization"): [None, None, weights.dims[1]],
    }
    shape = shapes.get((node.domain, node.op_type))
    return shape and helper.make_tensor_type_proto(weights.data_type, shape)


def _light(
    model: Model, graph: onnx.GraphProto, outer: Mapping[str, onnx.TensorProto]
) -> onnx.GraphProto:
    """A copy without large weights, and with all that we know of its types."""
    light = helper.make_graph([], "light", graph.input, graph.output)
    stored = {**outer, **{tensor.name: tensor for tensor in graph.initializer}}
    types = {x.name: x.type for x in graph.value_info}
    for tensor in graph.initializer:
        types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if math.prod(tensor.dims) <= _MOST_SHAPE_ENTRIES:
            with contextlib.suppress(OnnxError):
                light.initializer.append(numpy_helper.from_array(model.array(tensor), tensor.name))
    for node in graph.node:
        light.node.extend(_stand_ins(node))
        for index, (_, body) in enumerate(subgraphs(node)):
            list(subgraphs(light.node[-1]))[index][1].CopyFrom(_light(model, body, stored))
        for name in node.output[:1]:
            is_known = types.get(name, onnx.TypeProto()).tensor_type.HasField("shape")
            if not is_known and (type := _type_from_weights(node, stored)):
                types[name] = type
    declared = {x.name for x in (*graph.input, *graph.output, *light.initializer)}
    for name, type in types.items():
        if name not in declared:
            is_input = name in stored and graph is model.proto.graph
            (light.input if is_input else light.value_info).append(
                helper.make_value_info(name, type)
            )
    return light


def typed_graph(model: Model) -> onnx.GraphProto:
    """A graph with the model's tensor names and subgraphs, for the sake of its types."""
    light = helper.make_model(
        _light(model, model.proto.graph, {}), opset_imports=model.proto.opset_import
    )
    failures = (
        RuntimeError,
        ValueError,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
    )
    if model.opset < 15:  # from there on, Reshape passes shapes on
        with contextlib.suppress(*failures, onnx.version_converter.ConvertError):
            light = onnx.version_converter.convert_version(light, 15)
    with contextlib.suppress(*failures):
        light = onnx.shape_inference.infer_shapes(light, data_prop=True)
    return light.graph
