"""The primitive ops, one record each.

An op that has a NumPy ufunc is named after it; the emitters rely on that. In a derivative rule,
`t` is a tangent or cotangent, `y` is the node itself, and the node's inputs follow. A rule scales
`t` with the ops whose names end in `_or_zero`, so that a zero contributes zero whatever it meets.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from normc_ir.core.matrices import absorb_zeros
from normc_ir.core.node import Family, Node, Op, Partial, register
from normc_ir.core.sizes import Shape, product
from normc_ir.core.types import Array, DType, f64
from normc_ir.intervals import rules
from normc_ir.intervals.arithmetic import Interval
from normc_ir.ops import shape_rules

# Leaves

input_ = register(Op("input", Family.LEAF, 0, lambda type: type, params=("type",), exact=True))
constant = register(
    Op(
        "constant",
        Family.LEAF,
        0,
        infer=lambda value, dtype: dtype[value.shape],
        evaluate=lambda value, dtype: value,
        params=("value", "dtype"),
    )
)
size = register(Op("size", Family.LEAF, 0, lambda of: f64[()], lambda of: float(of), ("of",)))


# Elementwise ops


def _elementwise(
    name: str,
    *partials: Partial | None,
    takes: str | None = None,
    gives_bool: bool = False,
    evaluate: Callable[..., Any] | None = None,
    **fields: Any,
) -> Op:
    takes = takes or "f" * len(partials)
    return register(
        Op(
            name,
            Family.ELEMENTWISE,
            len(takes),
            infer=fields.pop("infer", None) or shape_rules.elementwise(name, takes, gives_bool),
            evaluate=evaluate or getattr(np, name),
            partials=partials or (None,) * len(takes),
            **fields,
        )
    )


def _linear(name: str, *partials: Partial | None, **fields: Any) -> Op:
    """An elementwise map that is linear in an input is diagonal there, so its own transpose."""
    return _elementwise(name, *partials, transposes=partials, **fields)


def _predicate(name: str, takes: str, symbol: str | None = None, **fields: Any) -> Op:
    return _elementwise(name, takes=takes, gives_bool=True, symbol=symbol, exact=True, **fields)


def _only_if(condition: Node, t: Node) -> Node:
    return where(condition, t, t.full(0))


def _unless(condition: Node, t: Node) -> Node:
    return where(condition, t.full(0), t)


def _times(t: Node, factor: Node) -> Node:
    return multiply_or_zero(t, factor)


def _over(t: Node, divisor: Node) -> Node:
    return divide_or_zero(t, divisor)


def _is_zero(x: Node) -> Node:
    return equal(x, x.full(0))


def _if_greater(t: Node, a: Node, b: Node) -> Node:
    """All of `t` where a > b, and half of it at a tie."""
    return _only_if(less_equal(b, a), t * where(equal(a, b), t.full(0.5), t.full(1)))


def _power_by_base(t: Node, y: Node, a: Node, b: Node) -> Node:
    """0 ** 0 is flat. Elsewhere an exponent of 0 stays in the formula, for its own derivative."""
    base = where(logical_and(_is_zero(a), _is_zero(b)), a.full(1), a)
    return _times(t, b * power(base, b - 1))


def _cast(x: Array, dtype: DType) -> Array:
    return x.astype(dtype.dtype)


def _change_type(name: str, **fields: Any) -> Op:
    """Derivatives pass straight through a change of type, and are not rounded by it."""
    return _elementwise(
        name,
        lambda t, y, x: t.retyped(y.dtype),
        transposes=(lambda t, y, x: t.retyped(x.dtype),),
        params=("dtype",),
        **fields,
    )


negative = _linear("negative", lambda t, y, x: -t, symbol="-", exact=True, interval=operator.neg)
add = _linear("add", lambda t, y, a, b: t, lambda t, y, a, b: t, symbol="+", interval=rules.add)
subtract = _linear(
    "subtract",
    lambda t, y, a, b: t,
    lambda t, y, a, b: -t,
    symbol="-",
    interval=lambda a, b: rules.add(a, -b),
)
_PRODUCT_RULES = lambda t, y, a, b: _times(t, b), lambda t, y, a, b: _times(t, a)
_QUOTIENT_RULES = lambda t, y, a, b: _over(t, b), lambda t, y, a, b: -_times(_over(t, b), y)
multiply = _linear("multiply", *_PRODUCT_RULES, symbol="*", interval=operator.mul)
divide = _elementwise(
    "divide",
    *_QUOTIENT_RULES,
    transposes=(_QUOTIENT_RULES[0], None),
    symbol="/",
    interval=operator.truediv,
)
# Bounds take these as plain ops: 0 / 0 may hide any derivative, as it does in sqrt(x) ** 2.
multiply_or_zero: Op = _linear(
    "multiply_or_zero",
    *_PRODUCT_RULES,
    evaluate=lambda a, b: np.where((a == 0) | (b == 0), 0.0, a * b),
    body=lambda a, b: _unless(logical_or(_is_zero(a), _is_zero(b)), a * b),
    interval=operator.mul,
)
divide_or_zero: Op = _elementwise(
    "divide_or_zero",
    *_QUOTIENT_RULES,
    transposes=(_QUOTIENT_RULES[0], None),
    evaluate=lambda a, b: np.where((a == 0) | np.isinf(b), 0.0, a / b),
    body=lambda a, b: _unless(logical_or(_is_zero(a), equal(abs_(b), b.full(np.inf))), a / b),
    interval=operator.truediv,
)
square = _elementwise("square", lambda t, y, x: _times(t, x) * 2, interval=Interval.square)
sqrt = _elementwise("sqrt", lambda t, y, x: _over(t * 0.5, y), interval=Interval.sqrt)
exp = _elementwise("exp", lambda t, y, x: _times(t, y), interval=rules.exp)
log = _elementwise("log", lambda t, y, x: _over(t, x), interval=rules.log)
tanh = _elementwise("tanh", lambda t, y, x: _times(t, 1 - square(y)), interval=rules.tanh)
sigmoid = _elementwise(
    "sigmoid",
    lambda t, y, x: _times(t, y * (1 - y)),
    evaluate=lambda x: 1 / (1 + np.exp(-x)),
    body=lambda x: 1 / (1 + exp(-x)),
    interval=rules.sigmoid,
)
power: Op = _elementwise(
    "power",
    _power_by_base,
    lambda t, y, a, b: _times(t, y * log(where(_is_zero(a), a.full(1), a))),
    interval=rules.power,
)
abs_: Op = _elementwise("abs", lambda t, y, x: _times(t, sign(x)), exact=True, interval=abs)
sign: Op = _elementwise("sign", None, exact=True, interval=rules.sign)
maximum = _elementwise(
    "maximum",
    lambda t, y, a, b: _if_greater(t, a, b),
    lambda t, y, a, b: _if_greater(t, b, a),
    exact=True,
    interval=rules.maximum,
)
minimum = _elementwise(
    "minimum",
    lambda t, y, a, b: _if_greater(t, b, a),
    lambda t, y, a, b: _if_greater(t, a, b),
    exact=True,
    interval=rules.minimum,
)
clip = _elementwise(
    "clip",
    lambda t, y, x, low, high: _only_if(logical_and(less_equal(low, x), less_equal(x, high)), t),
    lambda t, y, x, low, high: _only_if(logical_and(x < low, less_equal(low, high)), t),
    lambda t, y, x, low, high: _only_if(high < maximum(x, low), t),
    exact=True,
    interval=lambda x, low, high: rules.minimum(rules.maximum(x, low), high),
)
where: Op = _linear(
    "where",
    None,
    lambda t, y, condition, a, b: _only_if(condition, t),
    lambda t, y, condition, a, b: _unless(condition, t),
    takes="baa",
    exact=True,
    interval=rules.where,
)
less = _predicate("less", "ff", "<", interval=rules.less)
less_equal: Op = _predicate(
    "less_equal", "ff", "<=", interval=lambda a, b: rules.logical_not(rules.less(b, a))
)
equal: Op = _predicate("equal", "aa", "==", interval=rules.equal)
not_equal = _predicate(
    "not_equal", "aa", "!=", interval=lambda a, b: rules.logical_not(rules.equal(a, b))
)
logical_and: Op = _predicate("logical_and", "bb", "&", interval=rules.minimum)
logical_or: Op = _predicate("logical_or", "bb", "|", interval=rules.maximum)
logical_not = _predicate("logical_not", "b", interval=rules.logical_not)
cast = _change_type("cast", takes="a", evaluate=_cast, interval=rules.cast)
retype = _change_type(
    "retype",
    infer=shape_rules.retype,
    evaluate=lambda x, dtype: x,
    exact=True,
    interval=lambda x, dtype: x,
)
stop_gradient = _elementwise(
    "stop_gradient", None, takes="a", evaluate=np.asarray, exact=True, interval=Interval.of
)
# The identity on an input that serves as eps; it makes a call refuse a bad value.
checked_eps = _linear(
    "checked_eps", lambda t, y, x: t, evaluate=np.asarray, exact=True, interval=Interval.of
)


# Reductions


def _same_op(t: Node, y: Node, x: Node) -> Node:
    return y.op(t, **y.params)


def _reduction(name: str, evaluate: Callable[..., Array], partial: Partial, **fields: Any) -> Op:
    infer = shape_rules.reduction(name)
    fields.setdefault("interval", rules.ordered(evaluate))
    return register(
        Op(name, Family.REDUCTION, 1, infer, evaluate, ("axes",), partials=(partial,), **fields)
    )


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    # NumPy sums pairwise only along contiguous memory, so move each axis there in turn.
    for axis in reversed(axes):
        x = np.expand_dims(np.ascontiguousarray(np.moveaxis(x, axis, -1)).sum(-1), axis)
    return x


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return _sum(x, axes) / np.prod([x.shape[axis] for axis in axes], dtype=np.float64)


def count(x: Node, axes: tuple[int, ...], like: Node) -> Node:
    """The number of elements of `x` along `axes`, as a value of the type of `like`."""
    dim = product(x.shape[axis] for axis in axes)
    if isinstance(dim, int):
        return like.full(dim)
    return size(of=dim).retyped(like.dtype).spread(like.shape)


def _shared_among_ties(t: Node, y: Node, x: Node) -> Node:
    ties = equal(x, y.spread(x.shape))
    return sum_(_only_if(ties, t), **y.params) / maximum(
        sum_(ties.retyped(x.dtype), **y.params), y.full(1)
    )


sum_ = _reduction(
    "sum", _sum, _same_op, transposes=(lambda t, y, x: t.spread(x.shape),), interval=Interval.sum
)
mean = _reduction(
    "mean",
    _mean,
    _same_op,
    transposes=(lambda t, y, x: (t / count(x, y.params["axes"], t)).spread(x.shape),),
    interval=Interval.mean,
)
max_ = _reduction(
    "max",
    lambda x, axes: x.max(axes, keepdims=True, initial=-np.inf),
    _shared_among_ties,
    exact=True,
)
min_ = _reduction(
    "min",
    lambda x, axes: x.min(axes, keepdims=True, initial=np.inf),
    _shared_among_ties,
    exact=True,
)


# Views


def _view(name: str, param: str, evaluate: Callable[..., Array], transposed: Partial) -> Op:
    return register(
        Op(
            name,
            Family.VIEW,
            1,
            getattr(shape_rules, name),
            evaluate,
            params=(param,),
            exact=True,
            interval=rules.ordered(evaluate),
            partials=(_same_op,),
            transposes=(transposed,),
        )
    )


def stretched_axes(before: Shape, after: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, dim in enumerate(before) if dim != after[axis])


reshape = _view(
    "reshape", "shape", lambda x, shape: x.reshape(shape), lambda t, y, x: t.reshaped(x.shape)
)
transpose: Op = _view(
    "transpose",
    "axes",
    np.transpose,
    lambda t, y, x: transpose(t, axes=tuple(np.argsort(y.params["axes"]).tolist())),
)
broadcast = _view(
    "broadcast",
    "shape",
    np.broadcast_to,
    lambda t, y, x: sum_(t, axes=stretched_axes(x.shape, y.shape)),
)


# The matrix product


def _swapped(x: Node) -> Node:
    *batch, rows, columns = range(len(x.shape))
    return transpose(x, axes=(*batch, columns, rows))


def _matrix_product(name: str, evaluate: Callable[..., Array], **fields: Any) -> Op:
    return register(
        Op(
            name,
            Family.MATMUL,
            2,
            shape_rules.matmul,
            evaluate,
            partials=(
                lambda t, y, a, b: matmul_or_zero(t, b),
                lambda t, y, a, b: matmul_or_zero(a, t),
            ),
            transposes=(
                lambda t, y, a, b: matmul_or_zero(t, _swapped(b)),
                lambda t, y, a, b: matmul_or_zero(_swapped(a), t),
            ),
            interval=operator.matmul,
            **fields,
        )
    )


def _matmul_or_zero_body(a: Node, b: Node) -> Node:
    """As `matrices.absorb_zeros`."""
    finite = [abs_(x) < np.inf for x in (a, b)]
    lost = [logical_not(x).retyped(a.dtype) for x in finite]
    live = [not_equal(x, x.full(0)).retyped(a.dtype) for x in (a, b)]
    meetings = matmul(lost[0], live[1]) + matmul(live[0], lost[1])
    return where(meetings > 0, matmul(a, b), matmul(*map(_only_if, finite, (a, b))))


matmul: Op = _matrix_product("matmul", np.matmul)
matmul_or_zero: Op = _matrix_product(
    "matmul_or_zero", lambda a, b: absorb_zeros(a @ b, a, b), body=_matmul_or_zero_body
)

# The ops in which zero absorbs NaN and infinity, each with the plain op that it otherwise equals.
ABSORBING = {multiply_or_zero: multiply, divide_or_zero: divide, matmul_or_zero: matmul}
