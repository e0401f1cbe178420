"""Recognise statistics that users spell from primitives, so that they get the built-ins' accuracy.

Matching is structural and assumes that common subexpressions were merged.
"""

import math

from normc_ir import ops
from normc_ir.composites import Axes, center, variance
from normc_ir.graph import inherit_hints
from normc_ir.node import Family, Node
from normc_ir.sizes import Dim, product


def behind_views(node: Node) -> Node:
    """The value behind any views and exact changes of type."""
    while node.op.family is Family.VIEW or node.op is ops.retype or is_widening(node):
        node = node.inputs[0]
    return node


def is_widening(node: Node) -> bool:
    if node.op is not ops.cast:
        return False
    source = node.inputs[0].dtype
    return source.is_float and node.dtype.holds(source)


def literal(node: Node) -> float | None:
    """The number that every element of `node` equals, if that is known."""
    node = behind_views(node)
    if node.op is ops.constant and not node.shape:
        return float(node.params["value"])
    return None


def _behind_reshapes(node: Node) -> Node:
    while node.op is ops.reshape:
        node = node.inputs[0]
    return node


def _equals_size(node: Node, dim: Dim) -> bool:
    node = behind_views(node)
    return bool(node.params["of"] == dim) if node.op is ops.size else literal(node) == dim


def _is_reciprocal(node: Node, dim: Dim) -> bool:
    node = behind_views(node)
    if node.op is ops.divide:
        return literal(node.inputs[0]) == 1 and _equals_size(node.inputs[1], dim)
    return isinstance(dim, int) and math.isclose((literal(node) or 0) * dim, 1, rel_tol=2**-52)


def _squared(node: Node) -> Node | None:
    """The x of `x * x` or `square(x)`."""
    if node.op is ops.square or (node.op is ops.multiply and node.inputs[0] is node.inputs[1]):
        return node.inputs[0]
    return None


def _mean_from_sum(node: Node) -> Node | None:
    """`sum(x) / n` and `sum(x) * (1 / n)`."""
    if node.op not in (ops.divide, ops.multiply):
        return None
    is_count = _equals_size if node.op is ops.divide else _is_reciprocal
    for total, scale in (node.inputs, node.inputs[::-1])[: 1 + (node.op is ops.multiply)]:
        total = _behind_reshapes(total)
        if total.op is ops.sum_:
            (x,), axes = total.inputs, total.params["axes"]
            if is_count(scale, product(x.shape[axis] for axis in axes)):
                mean = ops.mean(x, axes=axes)
                return (_variance_from_squares(mean) or mean).reshaped(node.shape)
    return None


def _mean_axes(node: Node, x: Node) -> Axes | None:
    """The axes over which `node` is the mean of `x`, spread back to the shape of `x`."""
    if node.op is not ops.broadcast:
        return None
    kept = node.inputs[0]
    mean = _behind_reshapes(kept)
    if mean.op is ops.mean and mean.inputs[0] is x and mean.shape == kept.shape:
        return tuple(mean.params["axes"])
    return None


def _centering(node: Node) -> Node | None:
    """`x - mean(x)` and `mean(x) - x`."""
    if node.op is not ops.subtract:
        return None
    first, second = node.inputs
    if axes := _mean_axes(second, first):
        return center(first, axes=axes)
    if axes := _mean_axes(first, second):
        return -center(second, axes=axes)
    return None


def _variance_from_squares(node: Node) -> Node | None:
    """`mean(square(center(x)))`."""
    base = _squared(node.inputs[0]) if node.op is ops.mean else None
    if base is not None and base.op is center and base.params == node.params:
        return variance(base.inputs[0], **node.params)
    return None


def _variance_from_moments(node: Node) -> Node | None:
    """`mean(square(x)) - square(mean(x))`, which cancels badly as written."""
    base = _squared(node.inputs[1]) if node.op is ops.subtract else None
    if base is None:
        return None
    second, first = _behind_reshapes(node.inputs[0]), _behind_reshapes(base)
    if (
        first.op is second.op is ops.mean
        and first.params == second.params
        and _squared(second.inputs[0]) is first.inputs[0]
    ):
        return variance(first.inputs[0], **first.params).reshaped(node.shape)
    return None


def recognize_statistic(node: Node) -> Node:
    """A rewrite rule that introduces `mean`, `center` and `variance`."""
    for pattern in (_mean_from_sum, _centering, _variance_from_squares, _variance_from_moments):
        if (match := pattern(node)) is not None:
            return inherit_hints(match, node)
    return node
