"""One function per ONNX op. Inputs are positional; attributes are keywords with ONNX's defaults.

A value is a traced tensor, or an array of integers and sizes, which is computed at once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from normc.interop.onnx import integers
from normc.interop.onnx.names import DTYPE_OF, ELEMENT_TYPES, ELEMENTWISE, REDUCTIONS
from normc.tracing.functions import elementwise
from normc.tracing.operands import as_node, common_shape
from normc.tracing.tensor import IMPLEMENTATIONS, Tensor
from normc_ir.core.errors import DTypeError
from normc_ir.core.node import constant
from normc_ir.core.sizes import Shape
from normc_ir.core.types import Array, f32, f64

Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(function: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, function))
        return function

    return register


def from_array(array: Array) -> Any:
    if array.dtype.kind in "iu":
        return array
    node = as_node(array, "a constant")
    # A lone number becomes a scalar, where the compiler can see it.
    return Tensor(constant(array.reshape(())).reshaped(node.shape) if array.size == 1 else node)


def retyped(x: Tensor, like: Tensor) -> Tensor:
    return Tensor(x.node.retyped(like.node.dtype))


# Arithmetic


def _elementwise(name: str, function: Converter) -> None:
    @converts(name)
    def convert(*inputs: Any) -> Any:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        # The condition of a Where, and the exponent of a Pow, do not give the result its type.
        typed = {"Where": inputs[1:], "Pow": inputs[:1]}.get(name, inputs)
        if tensors and not any(isinstance(x, Tensor) for x in typed):
            raise DTypeError(integers.ONLY_IN_SHAPES)
        apply = function if tensors else functools.partial(integers.compute, name)
        operands: list[Any] = [
            integers.as_tensor(x, f64) if tensors and not isinstance(x, Tensor) else x
            for x in inputs
        ]
        if name == "Pow" and tensors:  # the exponent's type does not widen the result
            operands[1] = retyped(operands[1], operands[0])
        is_variadic = name in ("Max", "Min", "Sum")
        return functools.reduce(apply, operands) if is_variadic else apply(*operands)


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
converts("Relu")(lambda x: _clip(x, min=0))


@converts("Clip")
def _clip(x: Any, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None) -> Any:
    if isinstance(x, Tensor):
        return elementwise.clip(x, low, high, min=min, max=max)
    for name, bound in ("Max", min if low is None else low), ("Min", max if high is None else high):
        x = x if bound is None else integers.compute(name, x, integers.known(bound))
    return x


@converts("Mod")
def _mod(a: Any, b: Any, *, fmod: int = 0) -> Any:
    if isinstance(a, Tensor):
        raise DTypeError("Mod is supported only in shape arithmetic")
    compute, zero = integers.compute, np.zeros((), np.int8)
    rest = compute("Sub", a, compute("Mul", compute("Div", a, b), b))
    signs = compute("Mul", compute("Sign", rest), compute("Sign", b))
    return (
        rest
        if fmod
        else compute("Where", compute("Less", signs, zero), compute("Add", rest, b), rest)
    )


@converts("Cast")
def _cast(x: Any, *, to: int, saturate: int = 1, round_mode: bytes = b"up") -> Any:
    if not isinstance(x, Tensor):
        if to in DTYPE_OF and to != onnx.TensorProto.BOOL:
            return integers.as_tensor(x, DTYPE_OF[to])
        return integers.cast(x, onnx.helper.tensor_dtype_to_np_dtype(to))
    if to not in DTYPE_OF:
        raise DTypeError(f"a tensor can be cast only to a float or bool, got type {to}")
    # Exporters leave such casts inside norms, where a rounding would hide the statistic.
    return x if x.node.dtype == DTYPE_OF[to] == f32 else elementwise.astype(x, DTYPE_OF[to])


@converts("CastLike")
def _cast_like(x: Any, like: Any, **ignored_for_these_types: Any) -> Any:
    if isinstance(like, Tensor):
        return _cast(x, to=ELEMENT_TYPES[like.node.dtype])
    dtype = np.dtype(np.int64) if like.dtype == object else like.dtype
    return _cast(x, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))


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
        chosen = tuple(integers.listed(axes if given is None else given))
        apply = function if isinstance(x, Tensor) else functools.partial(integers.reduce, name)
        return apply(
            x, axis=chosen if chosen or noop_with_empty_axes else None, keepdims=bool(keepdims)
        )


for _ours, _theirs in REDUCTIONS.items():
    _reduction(_theirs, getattr(np, _ours))
_reduction("ReduceProd", np.prod)
_reduction("ReduceSumSquare", lambda x, **options: np.sum(x * x, **options))
_reduction("ReduceL1", lambda x, **options: np.sum(abs(x), **options))
_reduction("ReduceL2", lambda x, **options: np.sqrt(np.sum(x * x, **options)))
converts("GlobalAveragePool")(lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True))


# Shapes


@converts("Constant")
def _constant(**attribute: Any) -> Any:
    ((name, value),) = attribute.items()
    return from_array(np.asarray(value, np.float32 if "float" in name else None))


converts("Shape")(lambda x, *, start=0, end=None: integers.settled(list(x.shape[start:end])))
converts("Size")(lambda x: integers.settled(math.prod(x.shape)))
converts("Concat")(
    lambda *parts, axis: np.concatenate([integers.known(part) for part in parts], axis)
)
converts("Range")(lambda *ends: integers.settled(range(*(integers.listed(end)[0] for end in ends))))
converts("Gather")(
    lambda x, index, *, axis=0: integers.settled(
        integers.known(x).take(integers.known(index).astype(int), axis)
    )
)
converts("Transpose")(lambda x, *, perm=None: np.transpose(x, perm))
converts("Flatten")(
    lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
)
converts("Unsqueeze")(
    lambda x, given=None, *, axes=(): np.expand_dims(
        x, tuple(integers.listed(axes if given is None else given))
    )
)
converts("Squeeze")(
    lambda x, given=None, *, axes=(): np.squeeze(
        x, tuple(integers.listed(axes if given is None else given)) or None
    )
)


@converts("Slice")
def _slice(x: Any, *given: Any, starts: Any = None, ends: Any = None, axes: Any = None) -> Any:
    starts, ends, axes, steps = (*given, None, None)[:4] if given else (starts, ends, axes, None)
    starts, x = integers.listed(starts), integers.known(x)
    axes = range(len(starts)) if axes is None else integers.listed(axes)
    steps = [1] * len(starts) if steps is None else integers.listed(steps)
    index = [slice(None)] * x.ndim
    for axis, *part in zip(axes, starts, integers.listed(ends), steps, strict=True):
        index[axis] = slice(*part)
    return integers.settled(x[tuple(index)])


@converts("Reshape")
def _reshape(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    dims = enumerate(integers.listed(shape))
    return x.reshape(
        [x.shape[i] if not allowzero and isinstance(n, int) and n == 0 else n for i, n in dims]
    )


@converts("Expand")
def _expand(x: Any, shape: Any) -> Any:
    other = constant(0.0).spread(Shape(integers.listed(shape)))
    if not isinstance(x, Tensor):
        if not isinstance(other.shape.size, int):
            raise DTypeError(integers.ONLY_IN_SHAPES)
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, other.shape.resolve({})))
    return Tensor(x.node.spread(common_shape("Expand", [x.node, other])))


@converts("ConstantOfShape")
def _constant_of_shape(shape: Any, *, value: Any = None) -> Any:
    return _expand(
        from_array(np.zeros((), np.float32) if value is None else value.reshape(())), shape
    )
