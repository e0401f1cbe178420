"""Ops defined by a body of other ops.

A consumer that has its own rule for one applies it, and any other opens the body.
"""

import attrs
import numpy as np

from normc_ir import ops
from normc_ir.core.errors import ArgumentError, DTypeError
from normc_ir.core.node import Family, Node, Op, register
from normc_ir.core.types import Array, DType, TensorType, f64
from normc_ir.intervals import rules
from normc_ir.ops import shape_rules

Axes = tuple[int, ...]

# What `standardize` takes the root of. Only "variance" also centres x.
STATISTICS = ("variance", "mean_square", "sum_square")


def _center_type(x: TensorType, axes: Axes) -> TensorType:
    shape_rules.reduction("center")(x, axes)
    return x


def _center_body(x: Node, axes: Axes) -> Node:
    return x - ops.mean(x, axes=axes).spread(x.shape)


def _center_twice(x: Array, axes: Axes) -> Array:
    """The second round removes what rounding the first mean left behind."""
    assert ops.mean.evaluate
    x = x - ops.mean.evaluate(x, axes)
    return np.asarray(x - np.nan_to_num(ops.mean.evaluate(x, axes)))


center = register(
    Op(
        "center",
        Family.COMPOSITE,
        1,
        _center_type,
        _center_twice,
        params=("axes",),
        partials=(lambda t, y, x: _center_body(t, **y.params),),
        interval=rules.center,
        body=_center_body,
    )
)

variance = register(
    Op(
        "variance",
        Family.COMPOSITE,
        1,
        shape_rules.reduction("variance"),
        params=("axes",),
        # Centred values sum to zero, so the tangent needs no centring: one stage fewer.
        partials=(
            lambda t, y, x: (
                ops.mean(ops.multiply_or_zero(t, center(x, **y.params)), **y.params) * 2
            ),
        ),
        body=lambda x, axes: ops.mean(ops.square(center(x, axes=axes)), axes=axes),
    )
)


def _residual_type(x: TensorType, axes: Axes, dtype: DType) -> TensorType:
    return TensorType(x.dtype, shape_rules.reduction("mean_residual")(x, axes).shape)


def _residual_body(x: Node, axes: Axes, dtype: DType) -> Node:
    rounded = ops.cast(ops.mean(x, axes=axes).retyped(f64), dtype=dtype)
    return ops.mean(x - rounded.spread(x.shape), axes=axes)


# What the mean loses when it is stored in `dtype`. The stored mean carries the whole derivative.
mean_residual = register(
    Op(
        "mean_residual",
        Family.COMPOSITE,
        1,
        _residual_type,
        params=("axes", "dtype"),
        partials=(None,),
        body=_residual_body,
    )
)

# A subtraction whose second input is nearly always zero, so a kernel may look before it sweeps.
correct = register(attrs.evolve(ops.subtract, name="correct", symbol=None))


def _standardize_type(x: TensorType, eps: TensorType, axes: Axes, statistic: str) -> TensorType:
    shape_rules.reduction("standardize")(x, axes)
    if eps.shape or not eps.dtype.is_float:
        raise DTypeError(f"standardize: eps must be a float scalar, got {eps}")
    if statistic not in STATISTICS:
        raise ArgumentError(f"standardize: statistic must be in {STATISTICS}, got {statistic!r}")
    return x


def _standardize_body(x: Node, eps: Node, axes: Axes, statistic: str) -> Node:
    # Each statistic is a sum of squares and cannot be negative, so it needs no clamp.
    if statistic == "variance":
        x, spread = center(x, axes=axes), variance(x, axes=axes)
    else:
        spread = (ops.mean if statistic == "mean_square" else ops.sum_)(ops.square(x), axes=axes)
    return x / ops.sqrt(spread + eps.retyped(x.dtype).spread(spread.shape)).spread(x.shape)


standardize = register(
    Op(
        "standardize",
        Family.COMPOSITE,
        2,
        _standardize_type,
        params=("axes", "statistic"),
        body=_standardize_body,
    )
)
