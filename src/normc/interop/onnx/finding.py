"""Find the norms in a whole model, whether each is one node or is spelled from primitives."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import attrs
import onnx
import onnx.version_converter

from normc.interop.onnx.converters import CONVERTERS, NORMS
from normc.interop.onnx.loading import OnnxError, Translation, Types, name_of_node, read_model
from normc.interop.onnx.names import DTYPE_OF
from normc.tracing.tensor import Tensor
from normc_ir import ops
from normc_ir.core.graph import Graph
from normc_ir.core.node import Family
from normc_ir.core.types import TensorType
from normc_ir.ops.composites import variance
from normc_ir.passes.patterns import squared
from normc_ir.passes.simplify import optimize

_NOT_IN_NORMS = {"MatMul", "Exp", "Log", "Tanh", "Sigmoid", "Relu"}
_PASS_THROUGH = ("Cast", "Reshape", "Flatten", "Identity")
_MOST_NODES = 80


@attrs.frozen
class Norm:
    """One norm of a model. Its graph takes the tensor named `input`, and holds the weights."""

    name: str  # of the node that divides by the spread
    kind: str
    input: str
    output: str
    graph: Graph = attrs.field(repr=False)


def _inferred_types(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """Inferred on a copy without large weights, in an opset where Reshape passes shapes on."""
    graph = model.graph
    large = {t.name: t for t in graph.initializer if math.prod(t.dims) > 64}
    stand_ins = [
        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in large.values()
    ]
    inputs = [*(x for x in graph.input if x.name not in large), *stand_ins]
    small = [t for t in graph.initializer if t.name not in large]
    light = onnx.helper.make_model(
        onnx.helper.make_graph(
            graph.node, "light", inputs, graph.output, small, value_info=graph.value_info
        ),
        opset_imports=model.opset_import,
    )
    if any(not opset.domain and opset.version < 15 for opset in model.opset_import):
        with contextlib.suppress(RuntimeError, onnx.version_converter.ConvertError):
            light = onnx.version_converter.convert_version(light, 15)
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        light = onnx.shape_inference.infer_shapes(light, data_prop=True)
    return {x.name: x for x in (*light.graph.input, *light.graph.value_info, *light.graph.output)}


def _statistic_kind(graph: Graph) -> str | None:
    nodes = optimize(graph).nodes
    if any(node.op is variance for node in nodes):
        return "layer norm"
    of_squares = [
        node.op for node in nodes if node.op in (ops.mean, ops.sum_) and squared(node.inputs[0])
    ]
    return {ops.mean: "RMS norm", ops.sum_: "L2 norm"}[of_squares[0]] if of_squares else None


class _Finder:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.nodes = model, list(model.graph.node)
        self.types = _inferred_types(model)
        self.readers: dict[str, list[int]] = defaultdict(list)
        self.constants: dict[str, int | None] = {
            t.name: None for t in model.graph.initializer
        }  # and their nodes
        self.widths = {t.name: math.prod(t.dims) for t in model.graph.initializer}
        for index, node in enumerate(self.nodes):
            for name in dict.fromkeys(node.input):
                self.readers[name].append(index)
            if node.op_type in CONVERTERS and all(not x or x in self.constants for x in node.input):
                self.constants.update(dict.fromkeys(node.output, index))

    def region(self, start: str) -> list[onnx.NodeProto]:
        """The nodes that need only `start` and constants, in order."""
        known, chosen, pending = {start, ""}, set[int](), [start]
        while pending and len(chosen) < _MOST_NODES:
            for index in self.readers[pending.pop(0)]:
                node = self.nodes[index]
                is_possible = node.op_type in CONVERTERS and node.op_type not in _NOT_IN_NORMS
                if (
                    is_possible
                    and index not in chosen
                    and all(x in known or x in self.constants for x in node.input)
                ):
                    chosen.add(index)
                    known.update(node.output)
                    pending += filter(None, node.output)
        needed = list(chosen)
        while needed:
            sources = {self.constants.get(name) for name in self.nodes[needed.pop()].input}
            needed += (fresh := {index for index in sources if index is not None} - chosen)
            chosen |= fresh
        return [self.nodes[index] for index in sorted(chosen)]

    def leads_to_statistic(self, name: str, steps: int = 4) -> bool:
        """Whether a reduction or a norm reads this tensor, or its square, as it is."""
        for node in (self.nodes[index] for index in self.readers[name]):
            if node.input[0] == name and (
                node.op_type in NORMS or node.op_type.startswith("Reduce")
            ):
                return True
            is_square = node.op_type == "Pow" or (
                node.op_type == "Mul" and len(set(node.input)) == 1
            )
            if (
                steps
                and (is_square or node.op_type in _PASS_THROUGH)
                and self.leads_to_statistic(node.output[0], steps - 1)
            ):
                return True
        return False

    def possible_types(self, start: str, region: list[onnx.NodeProto]) -> Iterator[TensorType]:
        """The inferred type; then the same with a weight's width where inference left a gap."""
        declared = self.types[start].type.tensor_type if start in self.types else None
        weights = [name for node in region for name in node.input if self.widths.get(name, 0) > 1]
        typed = (t.data_type for t in self.model.graph.initializer if t.name in weights)
        dtype = DTYPE_OF.get((declared and declared.elem_type) or next(typed, 0))
        if dtype is None:
            return
        widths = list(dict.fromkeys(self.widths[name] for name in weights))
        if declared and declared.HasField("shape"):
            yield (type := Types().of(self.types[start]))
            for width, axis in itertools.product(widths, (len(type.shape) - 1, 1)):
                yield dtype[
                    [
                        width if i == axis and not isinstance(n, int) else n
                        for i, n in enumerate(type.shape)
                    ]
                ]
        elif all(node.op_type != "InstanceNormalization" for node in region):
            for width in [*widths, "D"]:  # rows will do, if only the last axis is normalized
                norm = self.attempt(start, dtype["B", "N", width], region)
                reduced = {
                    n.params["axes"]
                    for n in (norm.graph.nodes if norm else ())
                    if n.op.family in (Family.REDUCTION, Family.COMPOSITE)
                }
                if reduced == {(2,)}:
                    yield dtype["N", width]

    def affine_tail(self, name: str) -> Iterator[onnx.NodeProto]:
        """The nodes that scale, shift and reshape a normalized tensor that nothing else reads."""
        outputs = {output.name for output in self.model.graph.output}
        stages = ["Mul", "Add"]
        while len(self.readers[name]) == 1 and name not in outputs:
            node = self.nodes[self.readers[name][0]]
            if node.op_type in stages and any(x in self.constants for x in node.input):
                del stages[: stages.index(node.op_type) + 1]
            elif node.op_type not in _PASS_THROUGH:
                return
            yield node
            name = node.output[0]

    def attempt(self, start: str, type: TensorType, region: list[onnx.NodeProto]) -> Norm | None:
        translation = Translation(self.model, {"x": type})
        translation.values[start] = translation.values.pop("x")
        for node in region:
            with contextlib.suppress(OnnxError):  # the region may run on past the norm
                translation.run(node)

        def shape_of(node: onnx.NodeProto) -> Any:
            value = translation.values.get(node.output[0])
            return value.node.shape if isinstance(value, Tensor) else None

        for node in region:
            if (
                node.op_type in (*NORMS, "Div", "Mul")
                and (shape := shape_of(node))
                and shape.size == type.shape.size
            ):
                kind = (
                    node.op_type
                    if node.op_type in NORMS
                    else _statistic_kind(translation.graph("", node.output[:1]))
                )
                if kind is None:
                    continue
                tail = list(self.affine_tail(node.output[0]))
                # A named norm has its own scale and shift, unless a reshape makes it a group norm.
                tail = (
                    []
                    if node.op_type in NORMS
                    and shape == type.shape
                    and self.widths.get(node.input[-1], 0)
                    else tail
                )
                if any(
                    shape_of(n) is None
                    and n.op_type in ("Mul", "Add")
                    and n.input[0] in translation.values
                    and n.input[1] in translation.values
                    for n in tail
                ):
                    return None  # the weights do not fit this type
                ends = [n.output[0] for n in (node, *tail) if shape_of(n) == type.shape]
                if not ends:
                    return None
                label = kind if kind in NORMS else f"decomposed {kind}"
                return Norm(
                    name_of_node(node), label, start, ends[-1], translation.graph("norm", ends[-1:])
                )
        return None

    def norms(self) -> list[Norm]:
        found: dict[str, Norm] = {}
        tensors = [
            *(x.name for x in self.model.graph.input),
            *(y for node in self.nodes for y in node.output),
        ]
        for start in tensors:
            if start not in self.constants and self.leads_to_statistic(start):
                region = self.region(start)
                attempts = (
                    self.attempt(start, type, region) for type in self.possible_types(start, region)
                )
                if norm := next(filter(None, attempts), None):
                    found.setdefault(norm.name, norm)  # the earliest start takes in the most
        return list(found.values())


def find_norms(model_or_path: Any) -> list[Norm]:
    """The norms of a model whose weights are stored in it, in order."""
    return _Finder(read_model(model_or_path)).norms()
