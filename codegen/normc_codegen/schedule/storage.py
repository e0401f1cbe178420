"""Arrays in memory, and views that give them the schedule's axes."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import attrs

from normc_codegen import machine
from normc_codegen.schedule.axes import Axes, union
from normc_ir.core.sizes import Dim, Shape, Size, product
from normc_ir.core.types import Array, TensorType


class Role(enum.Enum):
    INPUT = enum.auto()
    CONSTANT = enum.auto()
    OUTPUT = enum.auto()
    TEMPORARY = enum.auto()


@attrs.frozen
class Arrangement:
    """How an array lies in memory, short of its sizes. The default is C order.

    A dimension directly follows the next inner one, unless `gaps` pairs it with another stride: a
    small number of elements, or None for one that is known only at call time.
    """

    order: tuple[int, ...] = ()  # the dimensions from the outermost in; empty for their own order
    gaps: tuple[tuple[int, int | None], ...] = ()

    @classmethod
    def of(cls, x: Array) -> Arrangement:
        if x.flags.c_contiguous:
            return C_ORDER
        strides = {dim: x.strides[dim] // x.itemsize for dim in range(x.ndim) if x.shape[dim] > 1}
        moving = sorted(filter(strides.get, strides), key=lambda dim: -abs(strides[dim]))
        gaps: list[tuple[int, int | None]] = [(dim, 0) for dim in strides if dim not in moving]
        dense = 1
        for dim in reversed(moving):
            if (stride := strides[dim]) != dense:
                is_small = dim == moving[-1] and abs(stride) <= machine.SHUFFLED_STRIDE
                gaps.append((dim, stride if is_small else None))
            dense = stride * x.shape[dim]
        return cls(reordered(x.ndim, moving), tuple(gaps))


C_ORDER = Arrangement()


def reordered(rank: int, dims: Sequence[int]) -> tuple[int, ...]:
    """An `order` in which `dims` come as given, and every other dimension keeps its place."""
    pending = iter(dims)
    order = tuple(next(pending) if dim in dims else dim for dim in range(rank))
    return () if order == tuple(range(rank)) else order


def dense_strides(sizes: Sequence[Dim], innermost: Dim = 1) -> tuple[Dim, ...]:
    return tuple(product([innermost, *sizes[index + 1 :]]) for index in range(len(sizes)))


@attrs.frozen(eq=False)
class Storage:
    """An array in memory. A call finds its first element, wherever that lies in a larger array."""

    name: str
    type: TensorType
    role: Role
    data: Array | None = None  # of a constant
    arrangement: Arrangement = C_ORDER

    @property
    def order(self) -> Sequence[int]:
        return self.arrangement.order or range(len(self.type.shape))

    @property
    def stride_symbols(self) -> dict[int, str]:
        """By dimension, those that a call must give. No size has such a name, for its dot."""
        return {dim: f"{self.name}.stride{dim}" for dim, n in self.arrangement.gaps if n is None}

    @property
    def strides(self) -> tuple[Dim, ...]:
        """Of each dimension, in elements."""
        strides: dict[int, Dim] = {dim: n for dim, n in self.arrangement.gaps if n is not None}
        strides |= {dim: Size(1, (symbol,)) for dim, symbol in self.stride_symbols.items()}
        dense: Dim = 1
        for dim in reversed(self.order):
            if strides.setdefault(dim, dense) != 0:
                dense = product([strides[dim], self.type.shape[dim]])
        return tuple(strides[dim] for dim in sorted(strides))


@attrs.frozen
class View:
    """A storage seen with named axes, which are listed in its own memory order."""

    storage: Storage
    layout: Axes
    strides: tuple[Dim, ...] = attrs.field()  # of each axis of the layout, in elements

    @strides.default
    def _dense(self) -> tuple[Dim, ...]:
        return dense_strides(self.shape)

    @property
    def axes(self) -> Axes:
        return union(self.layout)

    @property
    def shape(self) -> Shape:
        return Shape(axis.size for axis in self.layout)

    def __str__(self) -> str:
        strides = "" if self.strides == self._dense() else f" by {list(self.strides)}"
        return f"{self.storage.name}{list(self.layout)}{strides}"
