"""Turn a call's arguments into the types to trace with."""

from collections.abc import Callable, Collection, Iterator
from types import MethodType
from typing import Any

import attrs
import numpy as np

from normc.jit.purity import is_stateless
from normc.tracing.dtypes import is_integer
from normc.tracing.trace import GivenType
from normc_ir.core.types import TensorType, as_dtype, f64

# Maps a call's arguments, by name, to the axes of each array that should be symbolic.
SymbolicAxes = Callable[[dict[str, Any]], dict[str, Collection[int]]]


def fixed_key(value: Any) -> tuple[Any, ...]:
    """Tells apart what == does not: 1, 1.0 and True; 0.0 and -0.0; objects with their own ==."""
    if isinstance(value, tuple | list):
        return type(value), *map(fixed_key, value)
    if isinstance(value, float | np.floating):
        return type(value), float(value).hex()
    if is_stateless(value) or type(value) is MethodType:
        return type(value), value
    return id(value), value


@attrs.frozen
class Fixed:
    """An argument that is fixed in the graph."""

    value: Any = attrs.field(eq=fixed_key)


Signature = tuple[tuple[str, TensorType | Fixed], ...]


def leading_axes(arguments: dict[str, Any]) -> dict[str, Collection[int]]:
    """Every axis but the last, unless it looks like channels or like a broadcast 1."""
    shapes = {name: x.shape for name, x in arguments.items() if isinstance(x, np.ndarray)}
    rank = max(map(len, shapes.values()), default=0)
    channels = {dim for shape in shapes.values() if len(shape) < rank for dim in shape[-1:]} - {1}

    def is_leading(shape: tuple[int, ...], axis: int) -> bool:
        if shape[axis] == 1:
            return (
                all(other[axis] == 1 for other in shapes.values() if len(other) == rank)
                and len(shape) == rank
            )
        return axis == 0 or shape[axis] not in channels

    return {
        name: [axis for axis in range(len(shape) - 1) if is_leading(shape, axis)]
        for name, shape in shapes.items()
    }


def array_type(dtype: np.dtype[Any], dims: Any) -> TensorType:
    return GivenType(f64, dims, dtype) if is_integer(dtype) else as_dtype(dtype)[dims]


def signatures(
    values: dict[str, Any], symbolic: dict[str, Collection[int]], scalars: Collection[str]
) -> Iterator[Signature]:
    """The types to try: all the symbolic sizes, then the batch alone, then none."""
    for limit in (None, 1, 0):
        symbols: dict[tuple[int, int], str] = {}
        signature: list[tuple[str, TensorType | Fixed]] = []
        for name, value in values.items():
            if not isinstance(value, np.ndarray):
                signature.append((name, Fixed(value)))
                continue
            dims: list[Any] = list(value.shape)
            for axis in symbolic.get(name, ()):
                if limit is None or axis < limit:
                    dims[axis] = symbols.setdefault((axis, dims[axis]), f"N{len(symbols) or ''}")
            type = array_type(value.dtype, dims)
            signature.append(
                (name, GivenType(type.dtype, (), None, True) if name in scalars else type)
            )
        yield tuple(signature)
