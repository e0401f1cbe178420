"""NumPy's rules for operands, made explicit in the graph: conversion, broadcasting and axes."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from normc.tracing.tensor import Tensor
from normc_ir import ops
from normc_ir.core.errors import AxisError, DTypeError, ShapeError
from normc_ir.core.node import Node, constant
from normc_ir.core.sizes import Dim, Shape, Size, as_dim
from normc_ir.core.types import Array, f64


def has_own_operators(value: Any) -> bool:
    """Whether it is an array whose class gives `*` or `-` another meaning than NumPy's.

    Such classes align by labels, carry units, or multiply as matrices.
    """
    kind = type(value)
    if isinstance(value, np.ndarray):
        names = "__mul__", "__array_ufunc__"
        return any(getattr(kind, name) is not getattr(np.ndarray, name) for name in names)
    is_sparse = hasattr(kind, "toarray")
    return is_sparse or (hasattr(kind, "__array__") and hasattr(kind, "__array_ufunc__"))


def real_array(value: Any, label: str) -> Array:
    """`value` as an array of floats, integers or bools. Nothing is dropped on the way."""
    if isinstance(value, np.ma.MaskedArray):
        raise DTypeError(
            f"{label} must be a plain array, got a masked array, whose mask would be lost"
        )
    try:
        array = np.asarray(value)
    except ValueError:
        raise ShapeError(f"{label} must be an array, got a ragged sequence") from None
    except (RuntimeError, TypeError) as error:
        raise DTypeError(
            f"{label} must convert to a NumPy array, but: {error} "
            "(torch tensors that need gradients must be arguments of nc.torch.function)"
        ) from None
    if array.dtype.kind not in "iub" and array.dtype.name not in (
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ):
        got = f"dtype {array.dtype}" if array.ndim or array.dtype.kind in "cf" else repr(value)
        raise DTypeError(f"{label} must hold real numbers of at most 64 bits, got {got}")
    return array


def refuse_own_operators(value: Any, label: str, name: str) -> None:
    """A formula on such a value would not mean what it means in NumPy."""
    if has_own_operators(value) and not np.ma.isMA(value):  # `real_array` explains a mask
        way = f"{name}.toarray()" if hasattr(value, "toarray") else f"np.asarray({name})"
        raise DTypeError(
            f"{label} must be a plain array, got a {type(value).__name__}, whose operators "
            f"differ from NumPy's; pass {way} if NumPy's are what you mean"
        )


def operand_array(value: Any, label: str) -> Array:
    refuse_own_operators(value, label, "it")
    return real_array(value, label)


def as_node(value: Any, label: str) -> Node:
    if isinstance(value, Tensor):
        return value.node
    if isinstance(value, Size):
        return ops.size(of=as_dim(value))
    if type(value) is int:
        return constant(float(value), f64)
    array = real_array(value, label)
    return constant(array, f64 if array.dtype.kind in "iu" else None)


def as_float(node: Node) -> Node:
    """Graphs have no integers, so a count of bools is a float64."""
    return node if node.dtype.is_float else node.retyped(f64)


def common_shape(name: str, nodes: Sequence[Node]) -> Shape:
    rank = max(len(node.shape) for node in nodes)
    result: list[Dim] = [1] * rank
    owner = [0] * rank
    for position, node in enumerate(nodes):
        for axis, dim in enumerate(node.shape, rank - len(node.shape)):
            if result[axis] == 1:
                result[axis], owner[axis] = dim, position
            elif dim not in (1, result[axis]):
                first, second = (_describe(nodes, index) for index in (owner[axis], position))
                symbolic = isinstance(dim, Size) or isinstance(result[axis], Size)
                raise ShapeError(
                    f"{name}: cannot broadcast {first} with {second}: {result[axis]} is not {dim}"
                    + "; only a literal 1 broadcasts" * symbolic
                )
    return Shape(result)


def _describe(nodes: Sequence[Node], index: int) -> str:
    node = nodes[index]
    return f"argument {index + 1}{f' ({node.name})' if node.name else ''} of shape {node.shape}"


def integer(value: Any, label: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise DTypeError(f"{label} must be an integer, got {value!r}")
    return operator.index(value)


def listed_axes(axis: Any, rank: int, label: str, shape: Shape) -> tuple[int, ...]:
    """Axes counted from the front, in the order given. `label` is like "mean: axis"."""
    axes = [integer(entry, label) for entry in (axis if isinstance(axis, tuple | list) else [axis])]
    if not all(-rank <= entry < rank for entry in axes):
        raise AxisError(f"{label} {axis} is out of range for shape {shape}")
    axes = [entry % rank for entry in axes]
    if len(set(axes)) < len(axes):
        raise AxisError(f"{label} {axis} names an axis of shape {shape} twice")
    return tuple(axes)


def reduced_axes(axis: Any, shape: Shape, label: str) -> tuple[int, ...]:
    rank = len(shape)
    return tuple(range(rank) if axis is None else sorted(listed_axes(axis, rank, label, shape)))
