"""The DSL's reductions, and `matmul`."""

import math
from typing import Any

import numpy as np

from normc.tracing.dtypes import computed_as, result_type, typed
from normc.tracing.functions.binding import bind
from normc.tracing.functions.elementwise import (
    abs_,
    astype,
    logical_not,
    maximum,
    sqrt,
    square,
    stop_gradient,
    truth,
    where,
)
from normc.tracing.operands import as_node, common_shape, reduced_axes
from normc.tracing.tensor import Tensor, is_weak, refused
from normc_ir import ops
from normc_ir.core.errors import ShapeError
from normc_ir.core.node import Op, constant
from normc_ir.core.sizes import Shape, product
from normc_ir.core.types import f32, f64
from normc_ir.ops import composites


def _reduce(op: Op, a: Any, axis: Any, dtype: Any, keepdims: bool) -> Tensor:
    function = np.var if op is composites.variance else getattr(np, op.name)
    result_dtype = result_type(function, a, **({} if dtype is None else {"dtype": dtype}))
    if function in (np.mean, np.var) and result_dtype.kind in "biu":
        raise refused(f"{op.name}: dtype must be a float type, got {result_dtype}")
    if dtype is not None and result_dtype != result_type(np.copy, a):
        a = astype(a, result_dtype)
    node = as_node(a, op.name).retyped(computed_as(result_dtype))
    axes = reduced_axes(axis, node.shape, f"{op.name}: axis")
    if op is not ops.sum_ and any(
        node.shape[index] == 0 for index in axes if index or len(node.shape) == 1
    ):
        raise ShapeError(f"{op.name}: axis {axis} of shape {node.shape} is empty")
    result = op(node, axes=axes) if axes or op is composites.variance else node
    kept = Shape(dim for index, dim in enumerate(node.shape) if index not in axes)
    return typed(result if keepdims else result.reshaped(kept), result_dtype)


def _no_out(out: Any) -> None:
    if out is not None:
        raise refused("a reduction in a traced program cannot take out=")


@bind(np.sum)
def sum_(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = None,
) -> Tensor:
    _no_out(out)
    terms = a if where is None else np.where(where, a, np.zeros_like(a))
    return _reduce(ops.sum_, terms, axis, dtype, keepdims)


@bind(np.mean)
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = None,
) -> Any:
    _no_out(out)
    if where is None:
        return _reduce(ops.mean, a, axis, dtype, keepdims)
    total, count = (sum_(x, axis, dtype, None, keepdims, where=where) for x in (a, np.ones_like(a)))
    return total / count


@bind(np.max, np.amax)
def max_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(ops.max_, a, axis, None, keepdims)


@bind(np.min, np.amin)
def min_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return _reduce(ops.min_, a, axis, None, keepdims)


@bind(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float = 0,
) -> Any:
    _no_out(out)
    result = _reduce(composites.variance, a, axis, dtype, keepdims)
    if (ddof := ddof or correction) == 0:
        return result
    shape = as_node(a, "var").shape
    count = product(shape[index] for index in reduced_axes(axis, shape, "var: axis"))
    n = Tensor(as_node(count, "var").retyped(result.node.dtype))
    lost = ddof if is_weak(ddof) else Tensor(as_node(ddof, "var: ddof").retyped(n.node.dtype))
    return typed((result * (n / maximum(n - lost, 0))).node, result.dtype)


def _root_of_squares(total: Tensor) -> Any:
    """A norm's derivative at zero is zero, as that of `abs` is. That of `sqrt` is not defined."""
    is_zero = total == 0
    return where(is_zero, 0, sqrt(where(is_zero, stop_gradient(total), total)))


@bind(np.std)
def std(a: Any, *args: Any, **kwargs: Any) -> Any:
    return _root_of_squares(var(a, *args, **kwargs))


@bind(np.any)
def _any(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return sum_(astype(truth(a, "any"), f32), axis, keepdims=keepdims) > 0


@bind(np.all)
def _all(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return ~_any(logical_not(a), axis, keepdims=keepdims)


@bind(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    if not np.issubdtype(result_type(np.copy, x), np.inexact):
        x = astype(x, f64)
    ord = float(ord)
    if ord == 2:
        return _root_of_squares(sum_(square(x), axis, keepdims=keepdims))
    if ord in (math.inf, -math.inf):
        return (max_ if ord > 0 else min_)(abs_(x), axis, keepdims=keepdims)
    if ord == 0:
        return sum_(astype(x != 0, x.dtype), axis, keepdims=keepdims)
    return sum_(abs_(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


@bind(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    count = len(reduced_axes(axis, x.node.shape, "norm: axis"))
    if ord is None or (ord == "fro" and count == 2):
        return _vector_norm(x, axis=axis, keepdims=keepdims)
    if count != 1 or isinstance(ord, str):
        raise refused(f"numpy.linalg.norm with ord={ord!r} over {count} axes is not supported")
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


def _product_of(a: Any, b: Any) -> Any:
    return np.matmul([a], [b])


@bind(np.matmul)
def matmul(x1: Any, x2: Any) -> Tensor:
    nodes = [as_node(value, f"matmul: argument {i + 1}") for i, value in enumerate((x1, x2))]
    dtype, (left, right) = result_type(_product_of, x1, x2), (node.shape for node in nodes)
    if not left or not right or left[-1] != right[-2:][0]:
        raise ShapeError(
            f"matmul: cannot multiply argument 1 of shape {left} by argument 2 of shape {right}"
        )
    a, b = (node.retyped(computed_as(dtype)) for node in nodes)
    columns = right[-1:] if right[1:] else ()
    if len(right) <= 2:  # one product, however many leading axes the left has
        a, b = (
            a.reshaped(Shape([product(left[:-1]), left[-1]])),
            b.reshaped(Shape([right[0], product(columns)])),
        )
        return typed(ops.matmul(a, b).reshaped(Shape([*left[:-1], *columns])), dtype)
    a = a if left[1:] else a.reshaped(Shape([1, *left]))
    batch = common_shape("matmul", [constant(0.0).spread(Shape(x.shape[:-2])) for x in (a, b)])
    result = ops.matmul(*(x.spread(Shape([*batch, *x.shape[-2:]])) for x in (a, b)))
    return typed(result.reshaped(Shape([*batch, *left[-2:-1], *columns])), dtype)
