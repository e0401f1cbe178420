"""Turn a graph into an ONNX model.

ONNX rounds after every op, so half precision is computed in float32, as kernels compute it.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from normc.interop.onnx.named_ops import named_op
from normc.interop.onnx.names import ELEMENT_TYPES, ELEMENTWISE, REDUCTIONS
from normc_codegen.names import Namespace
from normc_ir import ops
from normc_ir.core.errors import DTypeError
from normc_ir.core.graph import Graph, rewrite, walk
from normc_ir.core.node import Family, Node
from normc_ir.core.sizes import Dim, Shape, factor_of, symbols_of
from normc_ir.core.types import DType, bool_, f32, promote
from normc_ir.ops.composites import center, correct
from normc_ir.passes.patterns import is_widening, literal, recognize_norm
from normc_ir.passes.simplify import merging, optimize

OPSET, IR_VERSION = 23, 11
_IDENTITIES = (ops.stop_gradient, ops.checked_eps)


def _computed_in(dtype: DType) -> DType:
    return promote(dtype, f32) if dtype.is_float else dtype


def _unbroadcast(node: Node) -> list[Node]:
    """An elementwise op's inputs without their broadcasts, if ONNX's own give the same shape."""
    lean = [x.inputs[0] if x.op is ops.broadcast else x for x in node.inputs]
    is_whole = all(any(x.shape[axis] == dim for x in lean) for axis, dim in enumerate(node.shape))
    return lean if is_whole else list(node.inputs)


class _Exporter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.scope = Namespace(graph.input_names)
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.names: dict[Node, str] = {}
        self.symbols: dict[str, str] = {}
        self.uses = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])
        self.inputs = {node: node.name or self.scope.claim("x") for node in graph.inputs}

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self.scope.claim(op_type.lower())
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: Any, hint: str | None = None) -> str:
        name = self.scope.claim(hint or "constant")
        with np.errstate(over="ignore"):
            self.initializers.append(numpy_helper.from_array(np.asarray(value).astype(dtype), name))
        return name

    def cast(self, name: str, source: DType, target: DType) -> str:
        return name if source == target else self.op("Cast", name, to=ELEMENT_TYPES[target])

    def size(self, dim: Dim) -> str:
        factors = [self.symbol(symbol) for symbol in symbols_of(dim)]
        if factor_of(dim) != 1 or not factors:
            factors.append(self.constant([factor_of(dim)], np.int64))
        for factor in factors[1:]:
            factors[0] = self.op("Mul", factors[0], factor)
        return factors[0]

    def symbol(self, symbol: str) -> str:
        if symbol not in self.symbols:
            source = next(source for source in self.graph.size_sources if source.symbol == symbol)
            length = self.op(
                "Shape",
                self.inputs[self.graph.inputs[source.input]],
                start=source.axis,
                end=source.axis + 1,
            )
            self.symbols[symbol] = (
                length if source.divisor == 1 else self.op("Div", length, self.size(source.divisor))
            )
        return self.symbols[symbol]

    def shape(self, shape: Shape) -> str:
        if all(isinstance(dim, int) for dim in shape):
            return self.constant(list(shape), np.int64)
        return self.op("Concat", *map(self.size, shape), axis=0)

    def reduce(self, kind: str, x: str, axes: tuple[int, ...], dtype: DType) -> str:
        result = self.op(REDUCTIONS[kind], x, listed := self.constant(axes, np.int64))
        if kind not in ("max", "min"):
            return result
        # onnxruntime's ReduceMax and ReduceMin skip NaN, but its sum does not.
        zero_or_nan = self.op("Min", self.op("Abs", x), self.constant(0, dtype.dtype))
        return self.op("Add", result, self.op("ReduceSum", zero_or_nan, listed))

    def plan(self, node: Node) -> tuple[list[Node], Callable[..., str]]:
        """The values that a node needs, and a function from their names to its name."""
        op, params, dtype = node.op, node.params, _computed_in(node.dtype)
        operands = _unbroadcast(node) if op.family is Family.ELEMENTWISE else list(node.inputs)
        if op is ops.input_:
            return [], lambda: self.cast(self.inputs[node], node.dtype, dtype)
        if op is ops.constant:
            return [], lambda: self.constant(params["value"], dtype.dtype, node.name)
        if (number := literal(node)) is not None and node.shape.size == 1:
            return [], lambda: self.constant(np.full(node.shape.resolve({}), number), dtype.dtype)
        if op is ops.size:
            return [], lambda: self.op(
                "Cast", self.op("Squeeze", self.size(params["of"])), to=ELEMENT_TYPES[dtype]
            )
        if named := named_op(node, self.uses):
            return named.inputs, lambda *names: self.op(named.op_type, *names, **named.attributes)
        if op in _IDENTITIES or (op.family is Family.REDUCTION and not params["axes"]):
            return operands, lambda x: x
        if op in (ops.cast, ops.retype):
            stored = dtype if op is ops.retype or is_widening(node) else node.dtype
            return operands, lambda x: self.cast(
                self.cast(x, _computed_in(operands[0].dtype), stored), stored, dtype
            )
        if op is ops.where and dtype == bool_:  # onnxruntime has no Where for bools
            return operands, lambda c, a, b: self.op(
                "Or", self.op("And", c, a), self.op("And", self.op("Not", c), b)
            )
        if op.name in ELEMENTWISE or op in (correct, ops.matmul):
            return operands, lambda *names: self.op(
                (ELEMENTWISE | {"correct": "Sub", "matmul": "MatMul"})[op.name], *names
            )
        if op.name in REDUCTIONS:
            return operands, lambda x: self.reduce(op.name, x, params["axes"], dtype)
        spellings: dict[Any, Callable[..., str]] = {
            ops.square: lambda x: self.op("Mul", x, x),
            ops.not_equal: lambda a, b: self.op("Not", self.op("Equal", a, b)),
            ops.clip: lambda x, low, high: self.op("Min", self.op("Max", x, low), high),
            ops.reshape: lambda x: self.op("Reshape", x, self.shape(node.shape), allowzero=1),
            ops.broadcast: lambda x: self.op("Expand", x, self.shape(node.shape)),
            ops.transpose: lambda x: (
                self.op("Transpose", x, perm=params["axes"]) if params["axes"] else x
            ),
        }
        if op in spellings:
            return operands, spellings[op]
        assert op.body is not None, f"{op} has no ONNX spelling"
        body = op.body(*node.inputs, **params)
        return [op.body(body, **params) if op is center else body], lambda x: x  # centre twice

    def declare(self, name: str, node: Node) -> onnx.ValueInfoProto:
        dims = [dim if isinstance(dim, int) else str(dim) for dim in node.shape]
        return helper.make_tensor_value_info(name, ELEMENT_TYPES[node.dtype], dims)

    def model(self) -> onnx.ModelProto:
        steps: dict[Node, _Step] = {}
        for step in walk([_Step(self, node, steps) for node in self.graph.outputs]):
            if step.node not in self.names:
                self.names[step.node] = step.spell(*(self.names[x] for x in step.operands))
        outputs = []
        for node in self.graph.outputs:
            value = self.cast(self.names[node], _computed_in(node.dtype), node.dtype)
            name = self.scope.claim(node.name if node.name and node.inputs else "y")
            self.nodes.append(helper.make_node("Identity", [value], [name], name))
            outputs.append(self.declare(name, node))
        inputs = [self.declare(name, node) for node, name in self.inputs.items()]
        graph = helper.make_graph(
            self.nodes, self.graph.name or "graph", inputs, outputs, self.initializers
        )
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="normc"
        )


class _Step:
    """A node as `walk` sees it here: its inputs are those that its spelling needs."""

    def __init__(self, exporter: _Exporter, node: Node, steps: dict[Node, "_Step"]) -> None:
        self.exporter, self.node, self.steps = exporter, node, steps
        self.operands, self.spell = exporter.plan(node)
        steps[node] = self

    @property
    def inputs(self) -> tuple[Any, ...]:
        return tuple(
            self.steps.get(x) or _Step(self.exporter, x, self.steps) for x in self.operands
        )


def export(graph: Graph) -> onnx.ModelProto:
    """A model in opset 23, with ONNX's named norms wherever they mean the same."""
    if not isinstance(graph, Graph):
        raise DTypeError(f"export: graph must come from trace or parse, got {graph!r}")
    return _Exporter(rewrite(optimize(graph), merging(recognize_norm))).model()
