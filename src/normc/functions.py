"""The ops of the DSL. On arrays each is NumPy's own function; on tensors it adds to the graph."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from normc.operands import (
    as_float,
    as_node,
    common_dtype,
    common_shape,
    listed_axes,
    promoted,
    reduced_axes,
)
from normc.tensor import IMPLEMENTATIONS, Symbolic, Tensor, is_weak, traced_size
from normc_ir import composites, ops
from normc_ir.errors import DTypeError, ShapeError, TraceError
from normc_ir.node import Node, Op, constant
from normc_ir.patterns import literal
from normc_ir.sizes import Shape, as_dim, product, quotient
from normc_ir.types import as_dtype, bool_, f16, f32, f64

Function = Callable[..., Any]


def bind(eager: Function, *aliases: Function) -> Callable[[Function], Function]:
    """Join a function on arrays and its traced version into one op.

    NumPy hands calls of `eager` and its aliases to the traced version too, so plain NumPy code
    traces unchanged.
    """

    def decorate(traced: Function) -> Function:
        signature = inspect.signature(traced)

        def record(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("out", 0) is None:
                del kwargs["out"]
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TraceError(f"{eager.__name__} in a traced program: {error}") from None
            return traced(*args, **kwargs)

        @functools.wraps(traced)
        def op(*args: Any, **kwargs: Any) -> Any:
            is_traced = any(isinstance(value, Symbolic) for value in (*args, *kwargs.values()))
            return (record if is_traced else eager)(*args, **kwargs)

        op.__name__ = op.__qualname__ = eager.__name__.lstrip("_")
        op.__doc__ = traced.__doc__ or f"`numpy.{op.__name__}`, for arrays and traced tensors."
        IMPLEMENTATIONS.update(dict.fromkeys((eager, *aliases), record))
        return op

    return decorate


# Elementwise ops


def _operands(name: str, *values: Any, floats: bool = False) -> list[Node]:
    nodes = [as_node(value, f"{name}: argument {i + 1}") for i, value in enumerate(values)]
    shape, dtype = common_shape(name, nodes), common_dtype(values, nodes)
    dtype = f64 if floats and dtype == bool_ else dtype
    return [promoted(node, dtype).spread(shape) for node in nodes]


def _truth(value: Any, name: str) -> Tensor:
    node = as_node(value, name)
    return Tensor(node if node.dtype == bool_ else ops.cast(node, dtype=bool_))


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
        return Tensor(op(*_operands(op.name, *(_truth(value, op.name) for value in values))))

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

bind(np.positive, np.copy)(lambda a: Tensor(a.node))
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
    test = _truth(condition, "where: condition").node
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
    return Tensor(node) if copy or not isinstance(x, Tensor) else x


def _filled_like(value: float) -> Function:
    def traced(a: Any, dtype: Any = None) -> Tensor:
        node = as_node(a, "a")
        return Tensor(constant(value, as_dtype(dtype or node.dtype)).spread(node.shape))

    return traced


bind(np.zeros_like)(_filled_like(0))
bind(np.ones_like)(_filled_like(1))


# Reductions


def _reduce(op: Op, a: Any, axis: Any, dtype: Any, keepdims: bool) -> Tensor:
    node = as_node(a if dtype is None else astype(a, dtype), op.name)
    axes = reduced_axes(axis, node.shape, f"{op.name}: axis")
    if op is not ops.sum_ and any(
        node.shape[index] == 0 for index in axes if index or len(node.shape) == 1
    ):
        raise ShapeError(f"{op.name}: axis {axis} of shape {node.shape} is empty")
    result = op(as_float(node), axes=axes) if axes or op is composites.variance else as_float(node)
    if node.dtype == bool_ and op in (ops.max_, ops.min_):
        result = ops.cast(result, dtype=bool_)
    kept = Shape(dim for index, dim in enumerate(node.shape) if index not in axes)
    return Tensor(result if keepdims else result.reshaped(kept))


def _no_out(out: Any) -> None:
    if out is not None:
        raise TraceError("a reduction in a traced program cannot take out=")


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
    return _reduce(ops.sum_, a if where is None else np.where(where, a, 0), axis, dtype, keepdims)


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
    return result * (n / maximum(n - ddof, 0))


def _root_of_squares(total: Tensor) -> Any:
    """A norm's derivative at zero is zero, as that of `abs` is. `sqrt` would make it NaN."""
    is_zero = total == 0
    return where(is_zero, 0, sqrt(where(is_zero, 1, total)))


@bind(np.std)
def std(a: Any, *args: Any, **kwargs: Any) -> Any:
    return _root_of_squares(var(a, *args, **kwargs))


@bind(np.any)
def _any(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return sum_(astype(_truth(a, "any"), f32), axis, keepdims=keepdims) > 0


@bind(np.all)
def _all(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return ~_any(logical_not(a), axis, keepdims=keepdims)


@bind(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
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
        raise TraceError(f"numpy.linalg.norm with ord={ord!r} over {count} axes is not supported")
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


@bind(np.matmul)
def matmul(x1: Any, x2: Any) -> Tensor:
    nodes = [as_node(value, f"matmul: argument {i + 1}") for i, value in enumerate((x1, x2))]
    dtype, (left, right) = common_dtype((x1, x2), nodes), (node.shape for node in nodes)
    if not left or not right or left[-1] != right[-2:][0]:
        raise ShapeError(
            f"matmul: cannot multiply argument 1 of shape {left} by argument 2 of shape {right}"
        )
    a, b = (node.retyped(dtype) for node in nodes)
    columns = right[-1:] if right[1:] else ()
    if len(right) <= 2:  # one product, however many leading axes the left has
        a, b = (
            a.reshaped(Shape([product(left[:-1]), left[-1]])),
            b.reshaped(Shape([right[0], product(columns)])),
        )
        return Tensor(ops.matmul(a, b).reshaped(Shape([*left[:-1], *columns])))
    a = a if left[1:] else a.reshaped(Shape([1, *left]))
    batch = common_shape("matmul", [constant(0.0).spread(Shape(x.shape[:-2])) for x in (a, b)])
    result = ops.matmul(*(x.spread(Shape([*batch, *x.shape[-2:]])) for x in (a, b)))
    return Tensor(result.reshaped(Shape([*batch, *left[-2:-1], *columns])))


# Views


def _listed(shape: Any) -> list[Any]:
    return list(shape) if isinstance(shape, tuple | list | np.ndarray) else [shape]


@bind(np.reshape)
def reshape(a: Any, shape: Any) -> Tensor:
    old, dims = a.node.shape, _listed(shape)
    unknown = [i for i, dim in enumerate(dims) if isinstance(dim, int | np.integer) and dim == -1]
    if unknown:
        missing = quotient(
            old.size, product(as_dim(d) for i, d in enumerate(dims) if i != unknown[0])
        )
        if missing is None:
            raise ShapeError(f"reshape: shape {old} cannot take shape {dims}")
        dims[unknown[0]] = missing
    return a.view(a.node.reshaped(Shape(dims)))  # type: ignore[no-any-return]


@bind(np.transpose)
def transpose(a: Tensor, axes: Any = None) -> Tensor:
    order = (
        range(a.ndim)[::-1]
        if axes is None
        else listed_axes(_listed(axes), a.ndim, "transpose: axes", a.node.shape)
    )
    return a.view(ops.transpose(a.node, axes=tuple(order)))


@bind(np.moveaxis)
def _moveaxis(a: Tensor, source: Any, destination: Any) -> Any:
    moved, places = (
        listed_axes(x, a.ndim, "moveaxis: axis", a.node.shape) for x in (source, destination)
    )
    if len(moved) != len(places):
        raise ShapeError(
            f"moveaxis: source {source} and destination {destination} differ in length"
        )
    rest, placed = (
        (i for i in range(a.ndim) if i not in moved),
        dict(zip(places, moved, strict=True)),
    )
    return transpose(a, [placed[i] if i in placed else next(rest) for i in range(a.ndim)])


@bind(np.swapaxes)
def _swapaxes(a: Tensor, axis1: int, axis2: int) -> Any:
    (i,), (j,) = (listed_axes(x, a.ndim, "swapaxes: axis", a.node.shape) for x in (axis1, axis2))
    return transpose(a, [{i: j, j: i}.get(axis, axis) for axis in range(a.ndim)])


@bind(np.expand_dims)
def expand_dims(a: Tensor, axis: Any) -> Tensor:
    rank = a.ndim + len(_listed(axis))
    added = listed_axes(axis, rank, "expand_dims: axis", a.node.shape)
    return a[tuple(None if index in added else slice(None) for index in range(rank))]


@bind(np.squeeze)
def _squeeze(a: Tensor, axis: Any = None) -> Any:
    axes = reduced_axes(axis, a.node.shape, "squeeze: axis")
    dropped = [index for index in axes if a.shape[index] == 1]
    if axis is not None and len(dropped) < len(axes):
        raise ShapeError(f"squeeze: axis {axis} of shape {a.node.shape} must have size 1")
    return reshape(a, [dim for index, dim in enumerate(a.node.shape) if index not in dropped])


@bind(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Tensor:
    source = array if isinstance(array, Tensor) else Tensor(as_node(array, "broadcast_to: array"))
    return source.view(source.node.spread(Shape(_listed(shape))))


def broadcast_to(array: Any, shape: Any) -> Any:
    """`numpy.broadcast_to`, for arrays and traced tensors. The shape may be symbolic."""
    if any(isinstance(dim, Symbolic) for dim in _listed(shape)):
        return IMPLEMENTATIONS[np.broadcast_to](array, shape)
    return _broadcast_to(array, shape)


bind(np.ravel)(lambda a: reshape(a, [a.size]))
bind(np.shape)(lambda a: a.shape)
bind(np.ndim)(lambda a: len(as_node(a, "ndim").shape))
bind(np.size)(
    lambda a, axis=None: traced_size(a.node.shape.size) if axis is None else a.shape[axis]
)
