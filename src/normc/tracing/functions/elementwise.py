"""The DSL's elementwise ops."""

import math
from typing import Any

import numpy as np

from normc.tracing.dtypes import (
    NumpyType,
    computed_as,
    converted,
    held_as,
    is_integer,
    need_exact_integers,
    result_type,
    rounded,
    typed,
    with_rounded_numbers,
)
from normc.tracing.functions.binding import Function, bind
from normc.tracing.operands import as_node, common_shape
from normc.tracing.tensor import Tensor, is_weak, refused
from normc_ir import ops
from normc_ir.core.errors import DTypeError
from normc_ir.core.node import Node, Op, constant
from normc_ir.core.types import DType, bool_
from normc_ir.passes.patterns import literal


def _operands(name: str, dtype: DType, *values: Any) -> list[Node]:
    nodes = [as_node(value, f"{name}: argument {i + 1}") for i, value in enumerate(values)]
    shape = common_shape(name, nodes)
    return [converted(node, dtype).spread(shape) for node in nodes]


def truth(value: Any, name: str) -> Tensor:
    node = as_node(value, name)
    return Tensor(node if node.dtype == bool_ else ops.cast(node, dtype=bool_))


def _copy_of(node: Node, dtype: NumpyType) -> Tensor:
    """It shares its memory with nothing, so an in-place operator may change it."""
    copy = typed(node, dtype)
    copy.is_shared = False
    return copy


def _arithmetic(op: Op, function: Function, on_bools: Op | None, *values: Any) -> Tensor:
    dtype = result_type(function, *values)
    if dtype.kind == "b" and on_bools:
        return Tensor(on_bools(*_operands(op.name, bool_, *values)))
    if op in (ops.add, ops.subtract) and is_integer(dtype):
        need_exact_integers(op.name, *values)
    return typed(op(*_operands(op.name, computed_as(dtype), *values)), dtype)


def _unary(op: Op, function: Function | None = None) -> Function:
    eager = function or getattr(np, op.name)
    return bind(eager)(lambda x: _arithmetic(op, eager, None, x))


def _binary(op: Op, on_bools: Op | None = None) -> Function:
    eager = getattr(np, op.name)
    return bind(eager)(lambda x1, x2: _arithmetic(op, eager, on_bools, x1, x2))


def _comparison(function: np.ufunc, op: Op, swap: bool = False) -> Function:
    def traced(x1: Any, x2: Any) -> Tensor:
        name, dtype = function.__name__, result_type(np.maximum, x1, x2)
        if is_integer(dtype):
            need_exact_integers(name, x1, x2)
        nodes = [
            rounded(node) if is_weak(x) and literal(node) is None else with_rounded_numbers(node)
            for x, node in zip((x1, x2), _operands(name, computed_as(dtype), x1, x2), strict=True)
        ]
        return Tensor(op(*(nodes[::-1] if swap else nodes)))

    return bind(function)(traced)


def _logical(function: np.ufunc, bitwise: np.ufunc, op: Op) -> Function:
    def traced(*values: Any) -> Tensor:
        return Tensor(op(*_operands(op.name, bool_, *(truth(value, op.name) for value in values))))

    @bind(bitwise)
    def on_bools(*values: Any) -> Tensor:
        if any(as_node(value, bitwise.__name__).dtype != bool_ for value in values):
            raise DTypeError(f"{bitwise.__name__}: expected bool operands, got {values}")
        return traced(*values)

    return bind(function)(traced)


negative, square, sqrt, exp = map(_unary, (ops.negative, ops.square, ops.sqrt, ops.exp))
log, tanh, sign = map(_unary, (ops.log, ops.tanh, ops.sign))
abs_ = _unary(ops.abs_)
_unary(ops.abs_, np.fabs)
subtract, divide = _binary(ops.subtract), _binary(ops.divide)
add, maximum = _binary(ops.add, ops.logical_or), _binary(ops.maximum, ops.logical_or)
multiply, minimum = _binary(ops.multiply, ops.logical_and), _binary(ops.minimum, ops.logical_and)
less, greater = _comparison(np.less, ops.less), _comparison(np.greater, ops.less, swap=True)
less_equal = _comparison(np.less_equal, ops.less_equal)
greater_equal = _comparison(np.greater_equal, ops.less_equal, swap=True)
equal, not_equal = _comparison(np.equal, ops.equal), _comparison(np.not_equal, ops.not_equal)
logical_and = _logical(np.logical_and, np.bitwise_and, ops.logical_and)
logical_or = _logical(np.logical_or, np.bitwise_or, ops.logical_or)
logical_xor = _logical(np.logical_xor, np.bitwise_xor, ops.not_equal)
logical_not = _logical(np.logical_not, np.invert, ops.logical_not)

bind(np.copy)(lambda a: _copy_of(a.node, a.dtype))
bind(np.positive)(lambda x: _copy_of(x.node, result_type(np.positive, x)))
bind(np.isnan)(lambda x: x != x)
bind(np.isinf)(lambda x: abs_(x) == math.inf)
bind(np.isfinite)(lambda x: abs_(x) < math.inf)


@bind(np.reciprocal)
def _reciprocal(x: Any) -> Any:
    if is_integer(result_type(np.reciprocal, x)):
        raise refused("numpy.reciprocal truncates integers, which a trace does not: write 1 / x")
    return divide(1, x)


@bind(np.power)
def power(x1: Any, x2: Any) -> Tensor:
    dtype = result_type(np.power, x1, x2)
    base, exponent = _operands("power", computed_as(dtype), x1, x2)
    if literal(exponent) == 2:
        return typed(ops.square(base), dtype)
    if literal(exponent) in (0.5, -0.5):
        return Tensor(ops.sqrt(base) if literal(exponent) == 0.5 else 1 / ops.sqrt(base))
    return typed(ops.power(base, exponent), dtype)


def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


def _sigmoid(x: Any) -> Any:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(np.multiply(x, -1.0)))  # negating would wrap an unsigned integer


@bind(_sigmoid)
def sigmoid(x: Any) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _arithmetic(ops.sigmoid, _sigmoid, None, x)


def _stop_gradient(x: Any) -> Any:
    return x


@bind(_stop_gradient)
def stop_gradient(x: Any) -> Any:
    """`x`, which derivatives treat as a constant."""
    if not isinstance(x, Tensor):
        return x
    return x if x.weak else x.view(ops.stop_gradient(x.node))


@bind(np.clip)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is None or high is None:  # NumPy then has a plain maximum or minimum
        dtype = result_type(np.maximum, a, next(x for x in (low, high, a) if x is not None))
    else:
        dtype = result_type(np.clip, a, low, high)
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    return typed(ops.clip(*_operands("clip", computed_as(dtype), a, *bounds)), dtype)


@bind(np.where)
def where(condition: Any, x: Any, y: Any) -> Tensor:
    test, dtype = truth(condition, "where: condition").node, result_type(np.where, True, x, y)
    shape = common_shape("where", [test, as_node(x, "where: x"), as_node(y, "where: y")])
    nodes = test, *_operands("where", held_as(dtype), x, y)
    return typed(ops.where(*(node.spread(shape) for node in nodes)), dtype)


def numpy_type(dtype: Any) -> NumpyType:
    try:
        return np.dtype(dtype)  # type: ignore[no-any-return]
    except TypeError:
        raise DTypeError(f"dtype must be one that NumPy knows, got {dtype!r}") from None


def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    return np.asanyarray(x).astype(dtype, copy=copy)


@bind(_astype, np.astype)
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Tensor:
    """An explicit cast: the one op that rounds."""
    node, target = as_node(x, "astype"), numpy_type(dtype)
    source = result_type(np.copy, x)
    if is_integer(target) and not np.can_cast(source, target):
        raise refused(
            f"astype: dtype must be one of bool and the floats for {source}, got {target}"
        )
    if target == source and not copy and isinstance(x, Tensor):
        return x if (stored := rounded(node)) is node else x.view(stored)
    if held_as(target) == node.dtype:
        return _copy_of(rounded(node), target)
    return typed(ops.cast(node, dtype=held_as(target)), target)


def _filled_like(value: float) -> Function:
    def traced(a: Any, dtype: Any = None) -> Tensor:
        dtype = result_type(np.copy, a) if dtype is None else numpy_type(dtype)
        return typed(constant(value, held_as(dtype)).spread(as_node(a, "a").shape), dtype)

    return traced


bind(np.zeros_like)(_filled_like(0))
bind(np.ones_like)(_filled_like(1))
