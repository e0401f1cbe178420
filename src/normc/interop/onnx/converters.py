"""One function per ONNX op. Inputs are positional; attributes are keywords with ONNX's defaults.

A value is a traced tensor, or an object array of integers and sizes, which is computed at once.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from normc import programs
from normc.interop.onnx.names import DTYPE_OF, ELEMENTWISE, REDUCTIONS
from normc.tracing.functions import elementwise, views
from normc.tracing.operands import as_node, common_shape, listed_axes
from normc.tracing.tensor import IMPLEMENTATIONS, Tensor
from normc_ir.core.errors import ArgumentError, DTypeError
from normc_ir.core.node import constant
from normc_ir.core.sizes import Shape, Size
from normc_ir.core.types import Array, DType, f32

Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}
EPSILON = float(np.float32(1e-5))
_ONLY_IN_SHAPES = "integers are supported only in shape arithmetic"
NORMS = (
    "LayerNormalization",
    "RMSNormalization",
    "GroupNormalization",
    "InstanceNormalization",
    "BatchNormalization",
    "LpNormalization",
    "MeanVarianceNormalization",
)


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(function: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, function))
        return function

    return register


def from_array(array: Array) -> Any:
    if array.dtype.kind in "iu":
        return array.astype(object)
    node = as_node(array, "a constant")
    # A lone number becomes a scalar, where the compiler can see it.
    return Tensor(constant(array.reshape(())).reshaped(node.shape) if array.size == 1 else node)


def _integers(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        raise ArgumentError(f"shapes and axes must be known at load, got {value}")
    return list(np.ravel(np.asarray(value, object)))


def _known(value: Any) -> Array:
    return np.array(_integers(value), object).reshape(np.shape(value))


def _tensor(value: Any, dtype: DType) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if value.size == 1:
        return Tensor(as_node(value.item(), "a size").retyped(dtype).reshaped(Shape(value.shape)))
    return Tensor(constant(value.astype(np.float64), dtype))


def _retyped(x: Tensor, like: Tensor) -> Tensor:
    return Tensor(x.node.retyped(like.node.dtype))


# Arithmetic


def _same_size(a: Any, b: Any) -> bool:
    """Exporters compare sizes with -1, which no symbol equals."""
    numbers = [x for x in (a, b) if not isinstance(x, Size)]
    return False if len(numbers) == 1 and numbers[0] < 0 else bool(a == b)


_ON_INTEGERS: dict[str, Converter] = {
    "Div": lambda a, b: a // b if isinstance(a, Size) or a * b >= 0 else -(-a // b),
    "Equal": _same_size,
    "Where": lambda condition, a, b: a if condition else b,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Less": operator.lt,
    "Not": operator.not_,
}


def _elementwise(name: str, function: Converter) -> None:
    @converts(name)
    def convert(*inputs: Any) -> Any:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if not tensors and name in _ON_INTEGERS:
            return np.asarray(np.frompyfunc(_ON_INTEGERS[name], len(inputs), 1)(*inputs), object)
        # The condition of a Where, and the exponent of a Pow, do not give the result its type.
        typed = {"Where": inputs[1:], "Pow": inputs[:1]}.get(name, inputs)
        if not any(isinstance(x, Tensor) for x in typed):
            raise DTypeError(_ONLY_IN_SHAPES)
        operands = [_tensor(x, tensors[-1].node.dtype) for x in inputs]
        if name == "Pow":  # the exponent's type does not widen the result
            operands[1] = _retyped(operands[1], operands[0])
        return (
            functools.reduce(function, operands)
            if name in ("Max", "Min", "Sum")
            else function(*operands)
        )


for _ours, _theirs in (
    ELEMENTWISE | {"greater": "Greater", "greater_equal": "GreaterOrEqual"}
).items():
    _elementwise(_theirs, getattr(elementwise, _ours, None) or IMPLEMENTATIONS[getattr(np, _ours)])
for _theirs, _function in {
    "Sum": np.add,
    "Xor": np.logical_xor,
    "Reciprocal": np.reciprocal,
    "IsNaN": np.isnan,
    "MatMul": np.matmul,
}.items():
    _elementwise(_theirs, IMPLEMENTATIONS[_function])
converts("Identity")(lambda x: x)
converts("Relu")(lambda x: elementwise.maximum(x, 0))
converts("Clip")(
    lambda x, low=None, high=None, *, min=None, max=None: elementwise.clip(
        x, low, high, min=min, max=max
    )
)


@converts("Cast")
def _cast(x: Any, *, to: int, saturate: int = 1, round_mode: bytes = b"up") -> Any:
    if to in DTYPE_OF:
        return (
            elementwise.astype(x, DTYPE_OF[to])
            if isinstance(x, Tensor)
            else _tensor(x, DTYPE_OF[to])
        )
    if isinstance(x, Tensor):
        raise DTypeError(f"a tensor can be cast only to a float or bool, got type {to}")
    return x


@converts("CastLike")
def _cast_like(x: Any, like: Any, **ignored_for_these_types: Any) -> Any:
    codes = {dtype: code for code, dtype in DTYPE_OF.items()}
    return _cast(x, to=codes[like.node.dtype] if isinstance(like, Tensor) else 0)


def _reduction(name: str, function: Converter) -> None:
    @converts(name)
    def convert(
        x: Any,
        given: Any = None,
        *,
        axes: Any = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Any:
        if not isinstance(x, Tensor) and name in ("ReduceMean", "ReduceL2"):  # ONNX truncates these
            raise DTypeError(_ONLY_IN_SHAPES)
        chosen = tuple(_integers(axes if given is None else given))
        result = function(
            x, axis=chosen if chosen or noop_with_empty_axes else None, keepdims=bool(keepdims)
        )
        return result if isinstance(x, Tensor) else np.asarray(result, object)


for _ours, _theirs in REDUCTIONS.items():
    _reduction(_theirs, getattr(np, _ours))
_reduction("ReduceProd", np.prod)
_reduction("ReduceSumSquare", lambda x, **options: np.sum(x * x, **options))
_reduction("ReduceL1", lambda x, **options: np.sum(abs(x), **options))
_reduction("ReduceL2", lambda x, **options: np.sqrt(np.sum(x * x, **options)))


# Shapes


@converts("Constant")
def _constant(**attribute: Any) -> Any:
    ((name, value),) = attribute.items()
    return from_array(np.asarray(value, np.float32 if "float" in name else None))


converts("Shape")(lambda x, *, start=0, end=None: np.array(list(x.shape[start:end]), object))
converts("Size")(lambda x: np.array(math.prod(x.shape), object))
converts("Concat")(lambda *parts, axis: np.concatenate([_known(part) for part in parts], axis))
converts("Range")(lambda *ends: np.array(range(*(_integers(end)[0] for end in ends)), object))
converts("Gather")(
    lambda x, index, *, axis=0: np.asarray(_known(x).take(_known(index).astype(int), axis), object)
)
converts("Transpose")(lambda x, *, perm=None: np.transpose(x, perm))
converts("Flatten")(
    lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
)
converts("Unsqueeze")(
    lambda x, given=None, *, axes=(): np.expand_dims(
        x, tuple(_integers(axes if given is None else given))
    )
)
converts("Squeeze")(
    lambda x, given=None, *, axes=(): np.squeeze(
        x, tuple(_integers(axes if given is None else given)) or None
    )
)


@converts("Slice")
def _slice(x: Any, *given: Any, starts: Any = None, ends: Any = None, axes: Any = None) -> Any:
    starts, ends, axes, steps = (*given, None, None)[:4] if given else (starts, ends, axes, None)
    starts, x = _integers(starts), _known(x)
    axes = range(len(starts)) if axes is None else _integers(axes)
    steps = [1] * len(starts) if steps is None else _integers(steps)
    index = [slice(None)] * x.ndim
    for axis, *part in zip(axes, starts, _integers(ends), steps, strict=True):
        index[axis] = slice(*part)
    return x[tuple(index)]


@converts("Reshape")
def _reshape(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    dims = enumerate(_integers(shape))
    return x.reshape(
        [x.shape[i] if not allowzero and isinstance(n, int) and n == 0 else n for i, n in dims]
    )


@converts("Expand")
def _expand(x: Any, shape: Any) -> Any:
    other = constant(0.0).spread(Shape(_integers(shape)))
    if not isinstance(x, Tensor):
        return x + np.zeros(other.shape.resolve({}), object)
    return Tensor(x.node.spread(common_shape("Expand", [x.node, other])))


@converts("ConstantOfShape")
def _constant_of_shape(shape: Any, *, value: Any = None) -> Any:
    return _expand(
        from_array(np.zeros((), np.float32) if value is None else value.reshape(())), shape
    )


# Norms. `stash_type` asks for statistics in at least float32, which every kernel gives.


def _from_axis(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(listed_axes(axis, x.ndim, "axis", x.node.shape)[0], x.ndim))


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
    axes, stashed = _from_axis(x, axis), Tensor(x.node.retyped(DTYPE_OF.get(stash_type, f32)))
    y = programs.layer_norm(x, eps=epsilon, axis=axes) * scale
    inverse = elementwise.rsqrt(stashed.var(axes, keepdims=True) + epsilon)
    return y if bias is None else y + bias, stashed.mean(axes, keepdims=True), inverse


@converts("RMSNormalization")
def _rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> Any:
    return _retyped(programs.rms_norm(x, eps=epsilon, axis=_from_axis(x, axis)), scale) * scale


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


def group_norm_18(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = EPSILON
) -> Any:
    """Before opset 21, scale and bias are per group."""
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
        return _retyped(y * _per_channel(scale, x) + _per_channel(bias, x), x)
    y, *batch = programs.batch_norm_train_stats(x, scale, bias, eps=epsilon)
    # ONNX's momentum weights the old value, and it stores the biased variance.
    pairs = zip((mean, var), batch, strict=True)
    return y, *(_retyped(old * momentum + new * (1 - momentum), old) for old, new in pairs)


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
