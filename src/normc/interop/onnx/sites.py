"""See where a model has a norm. Only ops and edges count, so no gap in its types can hide one."""

import re
from collections.abc import Sequence

import attrs
import onnx

from normc.interop.onnx.scopes import Scope

PASS_THROUGH = "Cast", "Reshape", "Flatten", "Identity"
_SAME_VALUES = (
    *PASS_THROUGH,
    *("CastLike", "Squeeze", "Unsqueeze", "Transpose", "QuantizeLinear", "DequantizeLinear"),
)
_TOTALS = "ReduceMean", "ReduceSum", "GlobalAveragePool"
_LENGTHS = "ReduceL1", "ReduceL2", "ReduceSumSquare", "GlobalLpPool"
NOT_IN_NORMS = "MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Sigmoid", "Tanh", "Softmax"
_NORM_NAME = re.compile(r"(?i:norm(?:alization|alize)?)(?![a-z])|^Normalizer$|^LRN$")


@attrs.frozen
class Site:
    node: onnx.NodeProto  # the named op, or the node that divides by the spread
    source: str  # the tensor that is normalized
    is_named: bool


def _same_values(node: onnx.NodeProto) -> Sequence[str]:
    return node.input[:1] if node.op_type in _SAME_VALUES else ()


def _within_a_norm(scope: Scope, node: onnx.NodeProto) -> Sequence[str]:
    """The inputs whose values an op passes on, short of a reduction or a whole layer."""
    ends = (*_TOTALS, *_LENGTHS, *NOT_IN_NORMS, "Shape", "Size")
    if node.op_type in ends or not scope.normalized.isdisjoint(node.output):
        return ()
    return _same_values(node) or node.input


def totals_behind(scope: Scope, name: str) -> list[onnx.NodeProto]:
    names = scope.behind([name], lambda node: _within_a_norm(scope, node))
    nodes = filter(None, map(scope.producer, names))
    return [node for node in nodes if node.op_type in (*_TOTALS, *_LENGTHS) and node.input]


def _origin(scope: Scope, name: str) -> str:
    return scope.behind([name], _same_values)[-1] if name else name


def _measured(scope: Scope, total: onnx.NodeProto) -> list[str]:
    """The tensors whose squares or magnitudes a reduction adds up, perhaps under a mask."""
    if total.op_type in _LENGTHS:
        return [total.input[0]]

    def is_even(node: onnx.NodeProto) -> bool:
        is_square = node.op_type == "Mul" and len({_origin(scope, x) for x in node.input}) == 1
        return is_square or node.op_type in ("Pow", "Abs", "Square")

    def under_a_mask(node: onnx.NodeProto) -> Sequence[str]:
        if node.op_type == "Pow":  # perhaps of an Abs
            return list(node.input[:1])
        is_mask = node.op_type in ("Mul", "Div", "Where") and not is_even(node)
        return _within_a_norm(scope, node) if is_mask else _same_values(node)

    nodes = filter(None, map(scope.producer, scope.behind(total.input[:1], under_a_mask, 8)))
    return [x for node in nodes if is_even(node) for x in node.input[:1]]


def _uncentered(scope: Scope, name: str) -> list[str]:
    """`name`, and the tensors before it that differ only in form, or by their mean."""

    def centers(node: onnx.NodeProto) -> bool:
        if node.op_type != "Sub" or len(node.input) != 2:
            return False
        means = (total.input[0] for total in totals_behind(scope, node.input[1]))
        return any(_origin(scope, node.input[0]) in _scaled(scope, x) for x in means)

    return scope.behind([name], lambda n: n.input[:1] if centers(n) else _same_values(n))


def _scaled(scope: Scope, name: str) -> list[str]:
    """`name`, and the tensors that it is a scaled or shifted form of."""

    def follow(node: onnx.NodeProto) -> Sequence[str]:
        is_affine = node.op_type in ("Add", "Sub", "Mul", "Div", "Neg", "Where")
        return _within_a_norm(scope, node) if is_affine else _same_values(node)

    return scope.behind([name], follow)


def _normalized_by(scope: Scope, value: str, spread: str) -> str | None:
    """The tensor that `value` is a form of, and that `spread` measures."""
    for total in totals_behind(scope, spread):
        for measured in _measured(scope, total):
            forms, chain = _scaled(scope, value), _uncentered(scope, measured)
            shared = [i for i, name in enumerate(chain) if name in forms]
            subtractions = [
                i + 1
                for i, node in enumerate(map(scope.producer, chain[:-1]))
                if node and node.op_type == "Sub"
            ]
            if shared:
                return chain[max([shared[0], *subtractions])]
    return None


def _inverts(scope: Scope, name: str) -> bool:
    """Whether a factor may hold a divisor. An op from outside ONNX may be anything."""
    nodes = scope.nodes_of(scope.behind([name], lambda node: _within_a_norm(scope, node)))
    return any(n.domain or n.op_type in ("Div", "Reciprocal", "Pow", "Exp") for n in nodes)


def site_at(scope: Scope, node: onnx.NodeProto) -> Site | None:
    """The norm that ends at this node, but for its scale and shift."""
    if not node.input or not node.output:
        return None
    if _NORM_NAME.search(node.op_type):
        return Site(node, node.input[0], is_named=True)
    if node.op_type in ("Div", "Mul") and len(node.input) == 2:
        first, second = node.input
        for value, spread in [(first, second), (second, first)][: 1 + (node.op_type == "Mul")]:
            source = _normalized_by(scope, value, spread)
            if source and (node.op_type == "Div" or _inverts(scope, spread)):
                return Site(node, source, is_named=False)
    return None
