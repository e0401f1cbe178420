"""Sizes and shapes. A size is an integer times a product of symbols, so none needs a solver."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import attrs
import numpy as np

from normc_ir.core.errors import ShapeError
from normc_ir.core.limits import MAX_RANK


@attrs.frozen(eq=False, repr=False)
class Size:
    """A size that is known only at call time, such as `N` or `4*H*W`."""

    factor: int
    symbols: tuple[str, ...]

    def __repr__(self) -> str:
        return "*".join(self.symbols if self.factor == 1 else (str(self.factor), *self.symbols))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size | str) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


Dim: TypeAlias = int | Size


def factor_of(dim: Dim) -> int:
    return dim.factor if isinstance(dim, Size) else dim


def symbols_of(dim: Dim) -> tuple[str, ...]:
    return dim.symbols if isinstance(dim, Size) else ()


def _dim(factor: int, symbols: Iterable[str]) -> Dim:
    ordered = tuple(sorted(symbols))
    return Size(factor, ordered) if ordered and factor else factor


def product(dims: Iterable[Dim]) -> Dim:
    factor, symbols = 1, list[str]()
    for dim in dims:
        factor *= factor_of(dim)
        symbols += symbols_of(dim)
    return _dim(factor, symbols)


def quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Divide exactly for every value of the symbols, or return None."""
    above, below = Counter(symbols_of(dividend)), Counter(symbols_of(divisor))
    if factor_of(divisor) == 0 or factor_of(dividend) % factor_of(divisor) or below - above:
        return None
    return _dim(factor_of(dividend) // factor_of(divisor), (above - below).elements())


def resolve(dim: Dim, sizes: Mapping[str, int]) -> int:
    return factor_of(dim) * math.prod(sizes[symbol] for symbol in symbols_of(dim))


def as_dim(value: object) -> Dim:
    """Read a size from an integer, a Size, or text such as "N" or "4*N"."""
    if isinstance(value, Size):
        return Size(value.factor, value.symbols)
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and 0 <= value < 2**63:
        return int(value)
    if isinstance(value, str):
        parts = [part.strip() for part in value.split("*")]
        if all(part.isidentifier() or (part.isdecimal() and len(part) < 19) for part in parts):
            return product(int(part) if part.isdecimal() else Size(1, (part,)) for part in parts)
    raise ShapeError(f"a size must be a non-negative integer or a name such as 'N', got {value!r}")


class Shape(tuple[Dim, ...]):
    """A tuple of sizes, each an integer or a symbolic `Size`."""

    __slots__ = ()

    def __new__(cls, dims: Iterable[object] = ()) -> Shape:
        if type(dims) is cls and all(type(dim) in (int, Size) for dim in dims):
            return dims
        shape = super().__new__(cls, map(as_dim, dims))
        if len(shape) > MAX_RANK:
            raise ShapeError(f"a shape may have at most {MAX_RANK} axes, got {len(shape)}")
        return shape

    def __repr__(self) -> str:
        return f"[{', '.join(map(str, self))}]"

    @property
    def size(self) -> Dim:
        return product(self)

    def resolve(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(resolve(dim, sizes) for dim in self)
