"""Scheduling, step 2b: build values so that few of them are large.

Small factors are multiplied together before they meet a large array, and factors that do not vary
along a sum are taken out of it.
"""

import math
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import numpy as np

from normc_codegen.schedule.axes import Axes, among, union, volume, without
from normc_codegen.schedule.plan import REDUCTIONS, Value, View
from normc_ir.core.node import OPS
from normc_ir.core.sizes import Dim, Size, symbols_of

_MAX_FACTORS = 8  # keeps the work per node bounded on long chains of products


class Factor(NamedTuple):
    value: Value
    divides: bool = False


def _axes_of(factors: list[Factor]) -> Axes:
    return union(*(factor.value.axes for factor in factors))


class Builder:
    """Makes values, and returns the same object for the same computation."""

    def __init__(self, large_spaces: Collection[Axes], nonempty: Collection[Dim]) -> None:
        self._large_spaces = set(large_spaces)
        self._nonempty = nonempty
        self._values: dict[Hashable, Value] = {}
        self._age: dict[Value, int] = {}
        self._factors: dict[Value, list[Factor]] = {}
        self._dissolvable: set[Value] = set()

    def make(self, op: str, *inputs: Value, detail: Any = None, is_bool: bool = False) -> Value:
        key = op, inputs, repr(detail) if op == "literal" else detail
        if key not in self._values:
            axes = detail.axes if op == "load" else union(*(value.axes for value in inputs))
            kept = without(axes, detail) if op in REDUCTIONS else axes
            value = self._values[key] = Value(op, inputs, kept, detail, is_bool)
            self._age[value] = len(self._age)
        return self._values[key]

    def literal(self, number: float) -> Value:
        return self.make("literal", detail=number, is_bool=isinstance(number, bool))

    def size(self, dim: Dim) -> Value:
        return self.make("size", detail=dim) if isinstance(dim, Size) else self.literal(float(dim))

    def load(self, view: View) -> Value:
        return self.make("load", detail=view, is_bool=not view.storage.type.dtype.is_float)

    def apply(self, op: str, *inputs: Value, is_bool: bool = False) -> Value:
        """An elementwise op of the IR. On literals it is computed now."""
        if op == "where" and inputs[0].op == "literal":
            return inputs[1 if inputs[0].detail else 2]
        if all(value.op == "literal" for value in inputs):
            evaluate = OPS[op].evaluate
            assert evaluate is not None
            with np.errstate(all="ignore"):
                return self.literal(evaluate(*(np.array(x.detail) for x in inputs)).item())
        return self.make(op, *inputs, is_bool=is_bool)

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
        literals = [factor for factor in factors if factor.value.op == "literal"]
        if literals[1:] and all(1e-9 < abs(value.detail) < 1e9 for value, _ in literals):
            above = math.prod(value.detail for value, divides in literals if not divides)
            below = math.prod(value.detail for value, divides in literals if divides)
            divides = abs(above) == 1 != abs(below)
            merged = Factor(self.literal(below / above if divides else above / below), divides)
            factors = [*(factor for factor in factors if factor not in literals), merged]
        return [f for f in factors if not (f.value.op == "literal" and f.value.detail == 1)]

    def _chain(self, factors: list[Factor]) -> Value:
        """Multiply in the given order, with the divisions last."""
        factors = sorted(self._gather_literals(factors), key=lambda factor: factor.divides)
        pending = list(factors)
        result = pending.pop(0).value if pending and not pending[0].divides else self.literal(1.0)
        for value, divides in pending:
            if value is self.literal(-1.0):
                result = self.apply("negative", result)
            else:
                result = self.apply("divide" if divides else "multiply", result, value)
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
        result = self._chain(large + [Factor(self._chain(group)) for group in groups])
        if all(result is not factor.value for factor in factors):
            self._factors.setdefault(result, factors)
        return result

    # Sums

    def _summed_factors(self, value: Value) -> list[Factor]:
        """Also dissolves a scaled input, whose scale a sum can apply afterwards at no cost."""
        factors = []
        for factor in self._dissolve([Factor(value)]):
            first, *rest = self._factors.get(factor.value, [factor])
            innermost = set(factor.value.axes[-1:])
            free = first.value.op == "load" and innermost.isdisjoint(_axes_of(rest))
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
        if any(factor.value.op != "literal" for factor in outside):
            return self.zero_if_empty(total, volume(axes))
        return total

    def zero_if_empty(self, total: Value, count: Dim) -> Value:
        """A factor taken out of a sum may be NaN or infinite, but an empty sum is still zero."""
        zero = self.literal(0.0)
        if count != 0 and all(Size(1, (name,)) in self._nonempty for name in symbols_of(count)):
            return total
        return self.apply(
            "where", self.apply("less", zero, self.size(count), is_bool=True), total, zero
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
            return self.make("sum", self._chain([Factor(partial), *small]), detail=rest)
        if large and small and _axes_of(small) != space:
            operands = [self._grouped_product(large), self._grouped_product(small)]
        elif not small and len(large) > 1 and not large[-1].divides and space[-1] in axes:
            operands = [self._grouped_product(large[:-1]), large[-1].value]
            operands.sort(key=self._age.__getitem__)
        else:
            operands = [self._grouped_product(factors)]
        return self.make("sum", *operands, detail=axes)
