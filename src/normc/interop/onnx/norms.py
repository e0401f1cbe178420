"""The converters of ONNX's named norms, and of onnxruntime's.

`stash_type` asks for statistics in at least float32, which every kernel gives.
"""

from typing import Any

import numpy as np

from normc import programs
from normc.interop.onnx.converters import converts, retyped
from normc.interop.onnx.names import DTYPE_OF
from normc.tracing.functions import elementwise, views
from normc.tracing.operands import listed_axes
from normc.tracing.tensor import Tensor
from normc_ir.core.errors import ArgumentError
from normc_ir.core.types import f32

EPSILON = float(np.float32(1e-5))
FUSED_EPSILON = float(np.float32(1e-12))  # of onnxruntime's Skip and Embed forms
PER_CHANNEL = "GroupNormalization", "InstanceNormalization", "BatchNormalization"
WITH_SKIP = "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"
MICROSOFT = "SimplifiedLayerNormalization", *WITH_SKIP
OLD_GROUP_NORM = "GroupNormalization before opset 21"


def _from_axis(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(listed_axes(axis, x.ndim, "axis", x.node.shape)[0], x.ndim))


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    return Tensor(x.node.retyped(DTYPE_OF.get(stash_type, f32)))


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


@converts("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
) -> Any:
    axes, stashed = _from_axis(x, axis), _stashed(x, stash_type)
    y = programs.layer_norm(x, eps=epsilon, axis=axes) * scale
    inverse = elementwise.rsqrt(stashed.var(axes, keepdims=True) + epsilon)
    return (
        y if bias is None else y + bias,
        stashed.mean(axes, keepdims=True),
        retyped(inverse, stashed),
    )


@converts("RMSNormalization")
def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> Any:
    return retyped(programs.rms_norm(x, eps=epsilon, axis=_from_axis(x, axis)), scale) * scale


@converts("SimplifiedLayerNormalization")
def _simplified_layer_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> Any:
    stashed = _stashed(x, stash_type)
    inverse = elementwise.rsqrt(
        (stashed * stashed).mean(_from_axis(x, axis), keepdims=True) + epsilon
    )
    return _rms_norm(x, scale, axis=axis, epsilon=epsilon), inverse


@converts("SkipLayerNormalization")
def _skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Any = None,
    bias: Any = None,
    *,
    epsilon: float = FUSED_EPSILON,
) -> Any:
    total = x + skip if bias is None else x + skip + bias
    return *_layer_norm(total, scale, shift, epsilon=epsilon), total


@converts("SkipSimplifiedLayerNormalization")
def _skip_simplified_layer_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Any = None, *, epsilon: float = FUSED_EPSILON
) -> Any:
    total = x + skip if bias is None else x + skip + bias
    y, inverse = _simplified_layer_norm(total, scale, epsilon=epsilon)
    return y, np.zeros_like(inverse), inverse, total


@converts("GroupNormalization")
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = EPSILON,
    stash_type: int = 1,
) -> Any:
    return programs.group_norm(x, num_groups, scale, bias, eps=epsilon)


@converts(OLD_GROUP_NORM)
def _old_group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = EPSILON
) -> Any:
    """Its scale and bias are per group."""
    shape = num_groups, x.shape[1] // num_groups  # type: ignore[operator]
    scale, bias = (views.broadcast_to(p[:, None], shape).reshape(-1) for p in (scale, bias))
    return _group_norm(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


converts("InstanceNormalization")(
    lambda x, scale, bias, *, epsilon=EPSILON: programs.instance_norm(x, scale, bias, eps=epsilon)
)


@converts("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = EPSILON,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    if not spatial:
        raise ArgumentError("spatial=0 is not supported")
    if not training_mode:  # as `batch_norm_eval`, but ONNX does not clamp the variance
        y = (x - _per_channel(mean, x)) / elementwise.sqrt(_per_channel(var, x) + epsilon)
        return retyped(y * _per_channel(scale, x) + _per_channel(bias, x), x)
    y, *batch = programs.batch_norm_train_stats(x, scale, bias, eps=epsilon)
    # ONNX's momentum weights the old value, and it stores the biased variance.
    pairs = zip((mean, var), batch, strict=True)
    return y, *(retyped(old * momentum + new * (1 - momentum), old) for old, new in pairs)


@converts("LpNormalization")
def _lp_norm(x: Any, *, axis: int = -1, p: int = 2) -> Any:
    if p not in (1, 2):
        raise ArgumentError(f"p must be 1 or 2, got {p}")
    total = np.sum(abs(x) if p == 1 else x * x, axis, keepdims=True)
    total = elementwise.where(total == 0, 1, total)  # there is no eps: zero stays zero
    return x / (total if p == 1 else elementwise.sqrt(total))


@converts("MeanVarianceNormalization")
def _mean_variance_norm(x: Tensor, *, axes: Any = (0, 2, 3), epsilon: float = 1e-9) -> Any:
    axes = tuple(axes) or None
    return (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + epsilon)
