"""Find the parts of a graph that one of ONNX's named norms computes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from normc_ir import ops
from normc_ir.core.node import Node, constant
from normc_ir.core.sizes import Shape
from normc_ir.core.types import f64
from normc_ir.ops.composites import Axes, standardize
from normc_ir.passes.patterns import literal


class NamedOp(NamedTuple):
    op_type: str
    inputs: list[Node]
    attributes: dict[str, Any]


def _along(node: Node, axes: Axes) -> Node | None:
    """`node` with the shape of `axes` alone, if it varies over all of those and no others."""
    source = node.inputs[0] if node.op is ops.broadcast else node
    if source.shape != tuple(dim if i in axes else 1 for i, dim in enumerate(node.shape)):
        return None
    source = source.inputs[0] if source.op is ops.reshape else source
    return source.reshaped(Shape(node.shape[axis] for axis in axes))


def _epsilon(eps: Node) -> dict[str, Any] | None:
    """The attribute is a float32."""
    value = literal(eps)
    return (
        {"epsilon": value} if value is not None and (value == 0 or 1e-37 < value < 1e37) else None
    )


def _stored_batch_norm(core: Node, scale: Node, bias: Node) -> NamedOp | None:
    """`(x - mean) / sqrt(var + eps)`, with statistics per channel."""
    if core.op is not ops.divide or core.inputs[0].op is not ops.subtract:
        return None
    (x, spread_mean), root = core.inputs[0].inputs, core.inputs[1]
    root = root.inputs[0] if root.op is ops.broadcast else root
    if root.op is not ops.sqrt or root.inputs[0].op is not ops.add or root.shape.size != x.shape[1]:
        return None
    var, eps = root.inputs[0].inputs
    mean, var_row, epsilon = _along(spread_mean, (1,)), _along(var, (1,)), _epsilon(eps)
    return (
        NamedOp("BatchNormalization", [x, scale, bias, mean, var_row], epsilon)
        if mean and var_row and epsilon
        else None
    )


def _per_channel(core: Node, scale: Node, bias: Node) -> NamedOp | None:
    norm = core.inputs[0] if core.op is ops.reshape else core
    if norm.op is not standardize:
        return _stored_batch_norm(core, scale, bias)
    x, epsilon = norm.inputs[0], _epsilon(norm.inputs[1])
    if (
        not epsilon
        or norm.params != {"axes": tuple(range(2, len(x.shape))), "statistic": "variance"}
        or len(core.shape) < 3
    ):
        return None
    if norm is core:
        return NamedOp("InstanceNormalization", [x, scale, bias], epsilon)
    groups, channels = x.shape[1], core.shape[1]
    if (
        x.shape[0] == core.shape[0]
        and isinstance(groups, int)
        and isinstance(channels, int)
        and channels % groups == 0
    ):
        whole = (x.inputs[0] if x.op is ops.reshape else x).reshaped(core.shape)
        return NamedOp("GroupNormalization", [whole, scale, bias], epsilon | {"num_groups": groups})
    return None


def _over_last_axes(core: Node, scale: Node, bias: Node | None) -> NamedOp | None:
    axes, statistic, epsilon = (
        core.params["axes"],
        core.params["statistic"],
        _epsilon(core.inputs[1]),
    )
    if not epsilon or axes != tuple(range(axes[0], len(core.shape))):
        return None
    attributes = epsilon | {"axis": -len(axes)}
    if statistic == "variance":
        return NamedOp(
            "LayerNormalization", [core.inputs[0], scale, *filter(None, [bias])], attributes
        )
    is_rms = statistic == "mean_square" and bias is None
    return NamedOp("RMSNormalization", [core.inputs[0], scale], attributes) if is_rms else None


def named_op(node: Node, uses: Mapping[Node, int]) -> NamedOp | None:
    """The named op for a norm and any scale and shift that end at `node`.

    float64 is left to primitives, since the named ops hold eps and statistics in float32.
    """
    core, given = node, dict[Any, Node]()
    for op in ops.add, ops.multiply:
        if core.op is op:
            inner, parameter = sorted(core.inputs, key=lambda x: x.op is ops.broadcast)
            if uses.get(inner) != 1:
                return None
            core, given[op] = inner, parameter

    def parameters(axes: Axes) -> list[Node] | None:
        shape = Shape(node.shape[axis] for axis in axes)
        defaults = {ops.multiply: 1.0, ops.add: 0.0}
        found = [
            _along(given[op], axes) if op in given else constant(value, node.dtype).spread(shape)
            for op, value in defaults.items()
        ]
        return [x for x in found if x] if all(found) else None

    if node.dtype == f64 or not node.dtype.is_float or node.shape.size == 0:
        return None
    if core.op is standardize and core.params["axes"] and (pair := parameters(core.params["axes"])):
        named = _over_last_axes(core, pair[0], pair[1] if ops.add in given else None)
        if named:
            return named
    return _per_channel(core, *pair) if node.shape[1:] and (pair := parameters((1,))) else None
