"""The DSL's ops that change or report a shape."""

from typing import Any

import numpy as np

from normc.tracing.dtypes import result_type, typed
from normc.tracing.functions.binding import bind
from normc.tracing.operands import (
    as_node,
    listed_axes,
    reduced_axes,
)
from normc.tracing.tensor import IMPLEMENTATIONS, Symbolic, Tensor, traced_size
from normc_ir import ops
from normc_ir.core.errors import ShapeError
from normc_ir.core.sizes import Shape, as_dim, product, quotient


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
def _broadcast_to(array: Any, shape: Any) -> Any:
    source = array
    if not isinstance(array, Tensor):
        source = typed(as_node(array, "broadcast_to: array"), result_type(np.copy, array))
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
