"""The DSL's elementwise ops."""

import math
from typing import Any

import numpy as np

from normc.tracing.functions.binding import Function, bind
from normc.tracing.operands import (
    as_float,
    as_node,
    common_dtype,
    common_shape,
    promoted,
)
from normc.tracing.tensor import Tensor, is_weak
from normc_ir import ops
from normc_ir.core.errors import DTypeError
from normc_ir.core.node import Node, Op, constant
from normc_ir.core.types import as_dtype, bool_, f16, f64
from normc_ir.passes.patterns import literal


def _operands(name: str, *values: Any, floats: bool = False) -> list[Node]:
    nodes = [as_node(value, f"{name}: argument {i + 1}") for i, value in enumerate(values)]
    shape, dtype = common_shape(name, nodes), common_dtype(values, nodes)
    dtype = f64 if floats and dtype == bool_ else dtype
    return [promoted(node, dtype).spread(shape) for node in nodes]


def truth(value: Any, name: str) -> Tensor:
    node = as_node(value, name)
    return Tensor(node if node.dtype == bool_ else ops.cast(node, dtype=bool_))


def _copy_of(node: Node) -> Tensor:
    """It shares its memory with nothing, so an in-place operator may change it."""
    copy = Tensor(node)
    copy.is_shared = False
    return copy


def _unary(op: Op, *aliases: Function) -> Function:
    def traced(x: Any) -> Tensor:
        node = as_node(x, op.name)
        return Tensor(op(node if node.dtype.is_float else node.retyped(f16)))

    return bind(getattr(np, op.name), *aliases)(traced)


def _binary(op: Op, on_bools: Op | None = None) -> Function:
    def traced(x1: Any, x2: Any) -> Tensor:
        a, b = _operands(op.name, x1, x2, floats=op is ops.divide)
        return Tensor(on_bools(a, b) if on_bools and a.dtype == bool_ else op(a, b))

    return bind(getattr(np, op.name))(traced)


def _comparison(function: np.ufunc, op: Op, swap: bool = False) -> Function:
    def traced(x1: Any, x2: Any) -> Tensor:
        nodes = _operands(function.__name__, x1, x2, floats=True)
        for index, value in enumerate((x1, x2)):
            # `x == 0.1` holds in NumPy where x is 0.1 rounded to x's type.
            if is_weak(value) and isinstance(value, float) and 1e-4 < math.fabs(value) < 6e4:
                nodes[index] = nodes[index].full(float(nodes[index].dtype.dtype.type(value)))
        return Tensor(op(*(nodes[::-1] if swap else nodes)))

    return bind(function)(traced)


def _logical(function: np.ufunc, bitwise: np.ufunc, op: Op) -> Function:
    def traced(*values: Any) -> Tensor:
        return Tensor(op(*_operands(op.name, *(truth(value, op.name) for value in values))))

    @bind(bitwise)
    def on_bools(*values: Any) -> Tensor:
        if any(as_node(value, bitwise.__name__).dtype != bool_ for value in values):
            raise DTypeError(f"{bitwise.__name__}: expected bool operands, got {values}")
        return traced(*values)

    return bind(function)(traced)


negative, square, sqrt, exp = map(_unary, (ops.negative, ops.square, ops.sqrt, ops.exp))
log, tanh, sign = map(_unary, (ops.log, ops.tanh, ops.sign))
abs_ = _unary(ops.abs_, np.fabs)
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

bind(np.positive, np.copy)(lambda a: _copy_of(a.node))
bind(np.reciprocal)(lambda x: 1 / x)
bind(np.isnan)(lambda x: x != x)
bind(np.isinf)(lambda x: abs_(x) == math.inf)
bind(np.isfinite)(lambda x: abs_(x) < math.inf)


@bind(np.power)
def power(x1: Any, x2: Any) -> Tensor:
    base, exponent = _operands("power", x1, x2, floats=True)
    if literal(exponent) == 2:
        return Tensor(ops.square(base))
    if literal(exponent) in (0.5, -0.5):
        return Tensor(ops.sqrt(base) if literal(exponent) == 0.5 else 1 / ops.sqrt(base))
    return Tensor(ops.power(base, exponent))


def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


def _sigmoid(x: Any) -> Any:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(np.negative(x)))


@bind(_sigmoid)
def sigmoid(x: Any) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return Tensor(ops.sigmoid(as_float(as_node(x, "sigmoid"))))


def _stop_gradient(x: Any) -> Any:
    return x


@bind(_stop_gradient)
def stop_gradient(x: Any) -> Tensor:
    """`x`, which derivatives treat as a constant."""
    return Tensor(ops.stop_gradient(as_node(x, "stop_gradient")))


@bind(np.clip)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    low = next(bound for bound in (a_min, min, -math.inf) if bound is not None)
    high = next(bound for bound in (a_max, max, math.inf) if bound is not None)
    return Tensor(ops.clip(*_operands("clip", a, low, high, floats=True)))


@bind(np.where)
def where(condition: Any, x: Any, y: Any) -> Tensor:
    test = truth(condition, "where: condition").node
    shape = common_shape("where", [test, as_node(x, "where: x"), as_node(y, "where: y")])
    return Tensor(ops.where(*(node.spread(shape) for node in (test, *_operands("where", x, y)))))


def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    return np.asanyarray(x).astype(dtype, copy=copy)


@bind(_astype, np.astype)
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Tensor:
    """An explicit cast: the one op that rounds."""
    node, target = as_node(x, "astype"), as_dtype(dtype)
    if target != node.dtype:
        return Tensor(ops.cast(node, dtype=target))
    return _copy_of(node) if copy or not isinstance(x, Tensor) else x


def _filled_like(value: float) -> Function:
    def traced(a: Any, dtype: Any = None) -> Tensor:
        node = as_node(a, "a")
        return Tensor(constant(value, as_dtype(dtype or node.dtype)).spread(node.shape))

    return traced


bind(np.zeros_like)(_filled_like(0))
bind(np.ones_like)(_filled_like(1))
