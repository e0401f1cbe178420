"""ONNX's integers, which a graph lacks. They are NumPy arrays, computed at load.

An array that depends on a symbol holds objects: numbers, sizes, and the scalar nodes that stand for
what no size can, such as `N - 1`.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from normc.interop.onnx.names import ELEMENTWISE
from normc.tracing.functions import elementwise
from normc.tracing.operands import as_node
from normc.tracing.tensor import Tensor, traced_size
from normc_ir import ops
from normc_ir.core.errors import ArgumentError, DTypeError
from normc_ir.core.node import Node, constant
from normc_ir.core.sizes import Shape, Size, as_dim, factor_of, product, quotient, symbols_of
from normc_ir.core.types import Array, DType, bool_, f32, f64

ONLY_IN_SHAPES = "integers are supported only in shape arithmetic"
_NEED_FLOATS = "Sqrt", "Exp", "Log", "Tanh", "Sigmoid"
UFUNCS: dict[str, Any] = {
    theirs: getattr(np, ours) for ours, theirs in ELEMENTWISE.items() if theirs not in _NEED_FLOATS
} | {"Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Xor": np.logical_xor}


def settled(value: Any) -> Array:
    """As an array of a NumPy type, if no element depends on a symbol."""
    array = np.asarray(value, None if isinstance(value, np.ndarray | np.generic) else object)
    if array.dtype != object or any(isinstance(x, Size | Node) for x in array.flat):
        return array
    is_bool = array.size and all(isinstance(x, bool) for x in array.flat)
    return array.astype(bool if is_bool else np.int64)


def known(value: Any) -> Array:
    if isinstance(value, Tensor):
        raise ArgumentError(f"shapes and axes must be known at load, got {value}")
    return settled(value)


def listed(value: Any) -> list[Any]:
    """The entries of a shape, or of a list of axes."""
    entries = list(known(value).astype(object).flat)
    if any(isinstance(x, Node) for x in entries):
        raise ArgumentError(
            "a size must be a product of numbers and symbols; give the input's axis a number"
        )
    return entries


def _scalar(x: Any) -> Tensor:
    return Tensor(x if isinstance(x, Node) else as_node(x, "an integer"))


def as_tensor(value: Array, dtype: DType) -> Tensor:
    if value.dtype != object:
        with np.errstate(over="ignore"):
            value = value.astype(dtype.dtype)
        return Tensor(constant(value.reshape(()) if value.size == 1 else value)).reshape(
            value.shape
        )
    terms = [Tensor(_scalar(x).node.retyped(f64)) for x in value.flat]
    if value.size > 1:
        terms = [x * one_hot for x, one_hot in zip(terms, np.eye(value.size), strict=True)]
    node = functools.reduce(elementwise.add, terms).node.reshaped(Shape(value.shape))
    # Unrounded in float32, a count is still recognized as the divisor of a mean.
    return Tensor(node.retyped(dtype) if dtype.holds(f32) else ops.cast(node, dtype=dtype))


def _nearest_integer(x: Node) -> Node:
    """Graphs round only in casts. Near `offset`, float32 has integers alone. Exact below 2**44."""
    step, offset, result = 2.0**22, 3 * 2.0**22, x.full(0)
    for unit in step, 1.0:
        result += (ops.cast((x - result) / unit + offset, dtype=f32).retyped(f64) - offset) * unit
    return result


def _truncated_quotient(a: Tensor, b: Tensor) -> Any:
    nearest = Tensor(_nearest_integer((abs(a) / abs(b)).node))
    return np.sign(a * b) * elementwise.where(nearest * abs(b) > abs(a), nearest - 1, nearest)


def _without_a_node(name: str, a: Any, b: Any = None, c: Any = None) -> Any:
    """The result, where it is a size or is the same for all sizes. Otherwise None."""
    if name == "Where":
        return None if isinstance(a, Node) else b if a else c
    if b is None or isinstance(a, Node) or isinstance(b, Node):
        return None
    if min(factor_of(a), factor_of(b)) < 0:  # exporters compare sizes with -1
        return False if name == "Equal" else None
    a, b = as_dim(a), as_dim(b)
    if name in ("Add", "Sub") and (symbols_of(a) == symbols_of(b) or 0 in (a, b)):
        factor = factor_of(a) + factor_of(b) * (1 if name == "Add" else -1)
        return product([factor, Size(1, symbols_of(a or b))]) if factor >= 0 else None
    if name == "Pow":
        return product([a] * b) if isinstance(b, int) and b < 64 else None
    return {"Mul": product([a, b]), "Div": quotient(a, b), "Equal": a == b or None}.get(name)


def _on_elements(name: str, *operands: Any) -> Any:
    if not any(isinstance(x, Size | Node) for x in operands):
        return compute(name, *map(np.asarray, operands)).item()
    if (result := _without_a_node(name, *operands)) is not None:
        return traced_size(result)
    if name == "Pow":  # a negative exponent would truncate
        raise DTypeError(ONLY_IN_SHAPES)
    function: Callable[..., Any] = _truncated_quotient if name == "Div" else UFUNCS[name]
    return function(*map(_scalar, operands)).node


def _on_arrays(name: str, count: int) -> Any:
    return np.frompyfunc(functools.partial(_on_elements, name), count, 1)


def compute(name: str, *operands: Array) -> Array:
    """An elementwise op."""
    if name not in UFUNCS:
        raise DTypeError(ONLY_IN_SHAPES)
    if any(x.dtype == object for x in operands):
        # With an axis in front, NumPy hands sizes over as elements and returns an array.
        padded = (x.astype(object)[None] for x in np.broadcast_arrays(*operands))
        return settled(_on_arrays(name, len(operands))(*padded)[0, ...])
    if name == "Div":
        a, b = operands
        with np.errstate(all="raise"):
            return np.asarray((a - np.fmod(a, b)) // b)
    result = np.asarray(UFUNCS[name](*operands))
    return result.astype(operands[0].dtype) if name == "Pow" else result


def reduce(name: str, x: Array, **options: Any) -> Array:
    steps = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
    if name in ("ReduceL1", "ReduceSumSquare"):
        name, x = "ReduceSum", compute("Abs", x) if name == "ReduceL1" else compute("Mul", x, x)
    if name not in steps:
        raise DTypeError(ONLY_IN_SHAPES)
    function = _on_arrays(steps[name], 2) if x.dtype == object else UFUNCS[steps[name]]
    return settled(function.reduce(x, dtype=x.dtype, **options))


def cast(x: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "b":
        return compute("Not", compute("Equal", x, np.array(0)))
    if dtype.kind not in "iu":
        raise DTypeError(f"integers cannot be cast to {dtype}")
    if x.dtype != object:
        return x.astype(dtype)
    if dtype.kind == "u" or dtype.itemsize < 4:
        raise DTypeError(f"a symbolic size can be cast only to int32 or int64, got {dtype}")
    is_bool = any(isinstance(entry, Node) and entry.dtype == bool_ for entry in x.flat)
    return compute("Where", x, np.array(1), np.array(0)) if is_bool else x
