"""Recognise statistics that users spell from primitives, so that they get the built-ins' accuracy.

Matching is structural and assumes that common subexpressions were merged.
"""

import functools
import itertools

from normc_ir import ops
from normc_ir.core.graph import inherit_hints
from normc_ir.core.node import Family, Node
from normc_ir.core.sizes import Dim, product
from normc_ir.ops.composites import Axes, center, standardize, variance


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


def _is_reciprocal(node: Node, dim: Dim, exact: bool) -> bool:
    node = behind_views(node)
    if node.op is ops.divide:
        return literal(node.inputs[0]) == 1 and _equals_size(node.inputs[1], dim)
    if not isinstance(dim, int) or (exact and dim.bit_count() != 1):
        return False
    return dim > 0 and literal(node) == 1 / dim


def squared(node: Node) -> Node | None:
    """The x of `x * x` or `square(x)`."""
    if node.op is ops.square or (node.op is ops.multiply and node.inputs[0] is node.inputs[1]):
        return node.inputs[0]
    return None


def _mean_from_sum(node: Node, exact: bool) -> Node | None:
    """`sum(x) / n` and `sum(x) * (1 / n)`."""
    if node.op not in (ops.divide, ops.multiply):
        return None
    is_count = (
        _equals_size if node.op is ops.divide else functools.partial(_is_reciprocal, exact=exact)
    )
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
    base = squared(node.inputs[0]) if node.op is ops.mean else None
    if base is not None and base.op is center and base.params == node.params:
        return variance(base.inputs[0], **node.params)
    return None


def _variance_from_moments(node: Node) -> Node | None:
    """`mean(square(x)) - square(mean(x))`, which cancels badly as written."""
    base = squared(node.inputs[1]) if node.op is ops.subtract else None
    if base is None:
        return None
    second, first = _behind_reshapes(node.inputs[0]), _behind_reshapes(base)
    if (
        first.op is second.op is ops.mean
        and first.params == second.params
        and squared(second.inputs[0]) is first.inputs[0]
    ):
        return variance(first.inputs[0], **first.params).reshaped(node.shape)
    return None


def recognize_statistic(node: Node, exact: bool = False) -> Node:
    """A rewrite rule that introduces `mean`, `center` and `variance`.

    With `exact`, a number such as `1 / 768`, which was rounded, does not count as a reciprocal.
    """
    for pattern in (
        functools.partial(_mean_from_sum, exact=exact),
        _centering,
        _variance_from_squares,
        _variance_from_moments,
    ):
        if (match := pattern(node)) is not None:
            return inherit_hints(match, node)
    return node


def _factors(node: Node, depth: int) -> list[tuple[Node, bool]]:
    """`node` as a product: each factor has its shape, and comes with whether it divides."""
    if depth and node.op in (ops.multiply, ops.divide):
        return _product(node, depth - 1, depth - 1)
    if depth and node.op in (ops.broadcast, ops.reshape):
        inner = _factors(node.inputs[0], depth - 1)
        return (
            [(node.with_inputs((x,)), divides) for x, divides in inner]
            if inner[1:]
            else [(node, False)]
        )
    return [(node, False)]


def _product(node: Node, left_depth: int, right_depth: int) -> list[tuple[Node, bool]]:
    left, right = _factors(node.inputs[0], left_depth), _factors(node.inputs[1], right_depth)
    return left + [(x, divides != (node.op is ops.divide)) for x, divides in right]


def _unclamped(node: Node) -> Node:
    """A sum of squares is never negative, so clamping it at zero does nothing."""
    node = _behind_reshapes(node)
    if node.op is ops.maximum and 0 in map(literal, node.inputs):
        return _behind_reshapes(node.inputs[literal(node.inputs[0]) == 0])
    if node.op is ops.clip and [literal(x) for x in node.inputs[1:]] == [0, float("inf")]:
        return _behind_reshapes(node.inputs[0])
    return node


def _norm_dividing_by(divisor: Node) -> Node | None:
    """The `standardize` that has this divisor: the root of a statistic plus a scalar."""
    kept = divisor.inputs[0] if divisor.op is ops.broadcast else divisor
    root = _behind_reshapes(kept)
    total = _behind_reshapes(root.inputs[0]) if root.op is ops.sqrt else root
    if total is root or total.op is not ops.add:
        return None
    for statistic, eps in (total.inputs, total.inputs[::-1]):
        statistic, eps = _unclamped(statistic), behind_views(eps)
        if statistic.op is variance:
            x, kind = statistic.inputs[0], "variance"
        elif statistic.op in (ops.mean, ops.sum_) and (base := squared(statistic.inputs[0])):
            x, kind = base, f"{statistic.op}_square"
        else:
            continue
        if not eps.shape and statistic.shape == kept.shape:
            return standardize(x, eps, statistic=kind, **statistic.params)
    return None


def _is_numerator(node: Node, norm: Node) -> bool:
    if norm.params["statistic"] != "variance":
        return node is norm.inputs[0]
    return (
        node.op is center
        and node.inputs[0] is norm.inputs[0]
        and node.params["axes"] == norm.params["axes"]
    )


def recognize_norm(node: Node) -> Node:
    """A rewrite rule that finds `standardize` among the factors of a product."""
    if node.op not in (ops.multiply, ops.divide):
        return node
    # Shallow first: taking a numerator that is itself a product apart would hide it.
    for left, right in itertools.product((0, 1, 2, 4), repeat=2):
        factors = _product(node, left, right)
        for divisor in (x for x, divides in factors if divides):
            norm = _norm_dividing_by(divisor)
            numerator = norm and next(
                (x for x, divides in factors if not divides and _is_numerator(x, norm)), None
            )
            if norm and numerator:
                factors.remove((divisor, True))
                factors.remove((numerator, False))
                for x, divides in factors:
                    norm = norm if literal(x) == 1 else norm / x if divides else norm * x
                return inherit_hints(norm, node)
    return node
