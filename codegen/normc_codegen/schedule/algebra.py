"""Build values so that few of them are large.

Small factors are multiplied together before they meet a large array, and factors that do not vary
along a sum are taken out of it.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

import attrs
import numpy as np

from normc_codegen.schedule.axes import Axes, among, union, volume, without
from normc_codegen.schedule.storage import (
    View,
)
from normc_codegen.schedule.values import (
    Apply,
    Center,
    Count,
    Indicator,
    Literal,
    Load,
    Matmul,
    Merge,
    Moment,
    Moments,
    Round,
    Statistic,
    Total,
    Value,
    applies,
    number_of,
)
from normc_ir import ops
from normc_ir.core.node import Op
from normc_ir.core.sizes import Dim, Size, symbols_of
from normc_ir.core.types import DType, bool_, f64

_MAX_FACTORS = 8  # keeps the work per node bounded on long chains of products

SomeValue = TypeVar("SomeValue", bound=Value)


class Factor(NamedTuple):
    value: Value
    divides: bool = False


def _union_of(values: Iterable[Value]) -> Axes:
    return union(*(value.axes for value in values))


def _axes_of(factors: list[Factor]) -> Axes:
    return _union_of(factor.value for factor in factors)


class Builder:
    """Makes values, and returns the same object for the same computation."""

    def __init__(self, large_spaces: Collection[Axes], nonempty: Collection[Dim]) -> None:
        self._large_spaces = set(large_spaces)
        self._nonempty = nonempty
        self.absorbs = False  # whether the products made now are those of a derivative
        self._values: dict[object, Value] = {}
        self._age: dict[Value, int] = {}
        self._factors: dict[Value, list[Factor]] = {}
        self._dissolvable: set[Value] = set()
        self.weights: set[Value] = set()  # those that no reduction reads or gives

    def _unique(self, value: SomeValue) -> SomeValue:
        # By its text, a literal tells -0.0 from 0.0 and True from 1.0, and NaN equals itself.
        is_literal = isinstance(value, Literal)
        fields = repr(number_of(value)) if is_literal else attrs.astuple(value, recurse=False)
        known = self._values.setdefault((type(value), fields), value)
        self._age.setdefault(known, len(self._age))
        assert isinstance(known, type(value))
        return known

    def literal(self, number: float) -> Value:
        return self._unique(Literal((), (), bool_ if isinstance(number, bool) else f64, number))

    def size(self, dim: Dim) -> Value:
        if isinstance(dim, Size):
            return self._unique(Count((), (), f64, dim))
        return self.literal(float(dim))

    def load(self, view: View) -> Value:
        return self._unique(Load((), view.axes, view.storage.type.dtype, view))

    def apply(self, op: Op, *inputs: Value, is_bool: bool = False) -> Value:
        """On literals it is computed now."""
        numbers = list(map(number_of, inputs))
        if op is ops.where and numbers[0] is not None:
            return inputs[1 if numbers[0] else 2]
        if op is ops.where and inputs[1] is inputs[2]:
            return inputs[1]
        if None not in numbers:
            assert op.evaluate is not None
            with np.errstate(all="ignore"):
                return self.literal(op.evaluate(*map(np.array, numbers)).item())
        return self._unique(Apply(inputs, _union_of(inputs), bool_ if is_bool else f64, op))

    def indicator(self, x: Value) -> Value:
        if isinstance(x, Literal):
            return self.literal(float(x.number))
        return self._unique(Indicator((x,), x.axes, f64))

    def round(self, x: Value, dtype: DType) -> Value:
        if not isinstance(x, Literal):
            return self._unique(Round((x,), x.axes, dtype))
        with np.errstate(all="ignore"):
            return self.literal(float(np.array(x.number).astype(dtype.dtype)))

    def total(self, merge: Merge, over: Axes, *inputs: Value) -> Value:
        axes, absorbs = without(_union_of(inputs), over), self.absorbs and len(inputs) == 2
        return self._unique(Total(inputs, axes, f64, over, merge, absorbs))

    def moments(self, x: Value, over: Axes) -> Value:
        return self._unique(Moments((x,), without(x.axes, over), f64, over))

    def statistic(self, moments: Value, moment: Moment) -> Value:
        return self._unique(Statistic((moments,), moments.axes, f64, moment))

    def center(self, moments: Value) -> Value:
        offset = self._unique(Center((*moments.inputs, moments), moments.space, f64))
        return self.apply(ops.subtract, offset, self.statistic(moments, Moment.drift))

    def shifted(self, scaled: Value, shift: Value, centered: Collection[Value]) -> Value | None:
        """`(offset - drift) * scale + shift` in one sweep fewer, if it has one of `centered`.

        The drift is no larger than the spread, so it can join the shift with no cancellation.
        """
        if not (applies(scaled, ops.multiply) and scaled.inputs[0] in centered):
            return None
        (offset, drift), scale = scaled.inputs[0].inputs, scaled.inputs[1]
        if not isinstance(offset, Center) or _union_of([drift, scale, shift]) == offset.axes:
            return None
        shift = self.apply(ops.subtract, shift, self.apply(ops.multiply, drift, scale))
        return self.apply(ops.add, self.apply(ops.multiply, offset, scale), shift)

    def matmul(self, *operands: Value) -> Value:
        return self._unique(Matmul(operands, _union_of(operands), f64, self.absorbs))

    def with_inputs(self, value: Value, inputs: Sequence[Value]) -> Value:
        return self._unique(attrs.evolve(value, inputs=tuple(inputs)))

    def unfused(self, value: Value) -> Value:
        if not isinstance(value, Apply):
            return value
        return self._unique(attrs.evolve(value, may_fuse=False))

    def without_eps(self, value: Value, depth: int = 3) -> Value:
        """A root, a power or a reciprocal of a statistic, without the number that is added."""
        if not (depth and value.axes and applies(value, ops.add, ops.sqrt, ops.power, ops.divide)):
            return value
        varying = [x for x in value.inputs if x.axes]
        if applies(value, ops.add):
            return value if varying[1:] else varying[0]
        return self.with_inputs(value, [self.without_eps(x, depth - 1) for x in value.inputs])

    def is_large(self, axes: Axes) -> bool:
        return axes in self._large_spaces

    # Products

    def allow_dissolving(self, value: Value, shared: bool) -> None:
        """Let later products and sums take this product apart, so it need never be computed."""
        factors = self._factors.get(value, [])
        large = [factor for factor in factors if factor.value.axes == value.axes]
        is_cheap = len(large) <= 1 and value.axes in self._large_spaces
        if 0 < len(factors) < _MAX_FACTORS and (is_cheap or not shared):
            self._dissolvable.add(value)

    def _dissolve(self, factors: list[Factor]) -> list[Factor]:
        axes, dissolved = _axes_of(factors), []
        for value, divides in factors:
            if value in self._dissolvable and value.axes == axes and not divides:
                dissolved += self._factors[value]
            else:
                dissolved.append(Factor(value, divides))
        return dissolved

    def _gather_literals(self, factors: list[Factor]) -> list[Factor]:
        """One literal in place of several, unless that one would overflow or underflow."""
        literals = [(x.number, divides) for x, divides in factors if isinstance(x, Literal)]
        if literals[1:] and all(1e-9 < abs(number) < 1e9 for number, _ in literals):
            above = math.prod(number for number, divides in literals if not divides)
            below = math.prod(number for number, divides in literals if divides)
            divides = abs(above) == 1 != abs(below)
            merged = Factor(self.literal(below / above if divides else above / below), divides)
            factors = [*(f for f in factors if not isinstance(f.value, Literal)), merged]
        return [f for f in factors if number_of(f.value) != 1]

    def _chain(self, factors: list[Factor]) -> Value:
        """Multiply in the given order, with the divisions last."""
        factors = sorted(self._gather_literals(factors), key=lambda factor: factor.divides)
        pending = list(factors)
        result = pending.pop(0).value if pending and not pending[0].divides else self.literal(1.0)
        for value, divides in pending:
            if value is self.literal(-1.0):
                result = self.apply(ops.negative, result)
            elif self.absorbs and not any(
                0 < abs(number_of(x) or 0) < math.inf for x in (result, value)
            ):
                op = ops.divide_or_zero if divides else ops.multiply_or_zero
                result = self.apply(op, result, value)
            else:
                result = self.apply(ops.divide if divides else ops.multiply, result, value)
        if factors[1:] and result.axes not in self._large_spaces:
            self._factors.setdefault(result, factors)
        return result

    def product(self, factors: list[Factor]) -> Value:
        is_large = _axes_of(factors) in self._large_spaces
        return (self._grouped_product if is_large else self._chain)(self._dissolve(factors))

    def _grouped_product(self, factors: list[Factor]) -> Value:
        axes = _axes_of(factors)
        # A fixed order lets equal products, written differently, become one value.
        factors = sorted(factors, key=lambda f: (-len(f.value.axes), self._age[f.value]))
        large = [factor for factor in factors if factor.value.axes == axes]
        groups: list[list[Factor]] = []
        for factor in factors[len(large) :]:
            group = next((group for group in groups if _axes_of([*group, factor]) != axes), None)
            if group is None:
                groups.append([factor])
            else:
                group.append(factor)
        weights = [factor for factor in large if factor.value in self.weights]
        if groups and not _axes_of(groups[0]) and 0 < len(weights) < len(large):
            # A lone row is as large as its weights, but must get the bits that it has in a batch.
            large = [factor for factor in large if factor not in weights]
            groups = sorted([groups[0], weights], key=self._first_statistic_or_weight)
        result = self._chain(large + [Factor(self._chain(group)) for group in groups])
        if all(result is not factor.value for factor in factors):
            self._factors.setdefault(result, factors)
        return result

    def _first_statistic_or_weight(self, group: list[Factor]) -> float:
        ages = (self._age[x] for x, _ in group if x.axes or x not in self.weights)
        return min(ages, default=math.inf)

    # Sums

    def _summed_factors(self, value: Value) -> list[Factor]:
        """Also dissolves a scaled input, whose scale a sum can apply afterwards at no cost."""
        factors = []
        for factor in self._dissolve([Factor(value)]):
            first, *rest = self._factors.get(factor.value, [factor])
            innermost = set(factor.value.axes[-1:])
            free = isinstance(first.value, Load) and innermost.isdisjoint(_axes_of(rest))
            factors += [first, *rest] if free and not factor.divides else [factor]
        return factors

    def sum(self, value: Value, axes: Axes) -> Value:
        return self._sum(self._summed_factors(value), axes) if axes else value

    def sum_of_squares(self, value: Value, axes: Axes) -> Value:
        return self._sum_varying([Factor(value)] * 2, axes)

    def _sum(self, factors: list[Factor], axes: Axes) -> Value:
        inside = [factor for factor in factors if among(axes, factor.value.axes)]
        outside = [factor for factor in factors if not among(axes, factor.value.axes)]
        total = self._chain([Factor(self._sum_varying(inside, axes)), *outside])
        if any(not isinstance(factor.value, Literal) for factor in outside):
            return self.zero_if_empty(total, volume(axes))
        return total

    def zero_if_empty(self, total: Value, count: Dim) -> Value:
        """A factor taken out of a sum may be NaN or infinite, but an empty sum is still zero."""
        zero = self.literal(0.0)
        if count != 0 and all(Size(1, (name,)) in self._nonempty for name in symbols_of(count)):
            return total
        return self.apply(
            ops.where, self.apply(ops.less, zero, self.size(count), is_bool=True), total, zero
        )

    def _sum_varying(self, factors: list[Factor], axes: Axes) -> Value:
        space = _axes_of(factors)
        large = [factor for factor in factors if factor.value.axes == space]
        small = [factor for factor in factors if factor.value.axes != space]
        # First sum over the axes that the small factors lack. The outermost axis is left out,
        # because its partial sums would be as large as a whole slice of the data.
        if large and small and (inner := without(axes[1:], _axes_of(small))):
            rest = without(axes, inner)
            partial = self._sum_varying(large, inner)
            return self.total(Merge.sum, rest, self._chain([Factor(partial), *small]))
        if large and small and _axes_of(small) != space:
            operands = [self._grouped_product(large), self._grouped_product(small)]
        elif not small and len(large) > 1 and not large[-1].divides and space[-1] in axes:
            operands = [self._grouped_product(large[:-1]), large[-1].value]
            operands.sort(key=self._age.__getitem__)
        else:
            operands = [self._grouped_product(factors)]
        return self.total(Merge.sum, axes, *operands)
