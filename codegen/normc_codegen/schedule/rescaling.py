"""Keep a float64 program in range, by holding each row's exponent apart from its digits.

A row whose squares would overflow or underflow is divided by a power of two first. That exponent
follows the values through products and roots, and is put back at the end. Such scaling is exact,
and an ordinary row's exponent is 0, so it has the bits that it would have without.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from normc_codegen.schedule.algebra import Builder
from normc_codegen.schedule.axes import Axes, among, union
from normc_codegen.schedule.plan import Write
from normc_codegen.schedule.values import (
    PRODUCTS,
    QUOTIENTS,
    Center,
    Load,
    Merge,
    Moment,
    Moments,
    Reduction,
    Statistic,
    Value,
    applies,
    is_sum,
    ldexp,
    number_of,
)
from normc_codegen.schedule.words import noun
from normc_ir import ops
from normc_ir.core.graph import walk
from normc_ir.core.node import Op
from normc_ir.core.types import f64

_ORDINARY = 200  # a row whose largest exponent is within this is left alone
_GRAIN = 64  # an exponent is a multiple of this, so that roots leave it whole


class _Scaled(NamedTuple):
    """The number `digits * 2 ** exponent`. The exponent is a multiple of `grain`."""

    digits: Value
    exponent: Value
    grain: int = _GRAIN


def _is_made_of_factors(x: Value) -> bool:
    if applies(x, ops.add):  # such as x * x + eps
        return all(applies(term, *PRODUCTS) or not term.inputs + term.axes for term in x.inputs)
    return applies(x, *PRODUCTS, *QUOTIENTS, ops.abs_, ops.negative, ops.power)


def _behind_divisors(values: list[Value]) -> list[Value]:
    divisors = [x.inputs[1] for x in values if applies(x, *QUOTIENTS)]
    return walk(
        divisors + [x.inputs[0] for x in values if applies(x, ops.sqrt, ops.power, ops.log)]
    )


def rows_to_rescale(writes: Sequence[Write]) -> dict[Value, Axes]:
    """The factors of the sums that something is divided by, each with the axes of those sums."""
    values = walk(write.value for write in writes)
    wide: set[Value] = set()  # those that can be as large as a float64 input
    for x in values:
        is_bounded = x.is_bool or applies(x, ops.exp, ops.tanh, ops.log, ops.sign)
        if (isinstance(x, Load) and x.dtype == f64) or not (
            is_bounded or wide.isdisjoint(x.inputs)
        ):
            wide.add(x)
    summed: dict[Value, Axes] = {}
    rows: dict[Value, Axes] = {}
    for x in reversed(_behind_divisors(values)):
        over = among(summed.get(x, ()), x.axes)
        if isinstance(x, Reduction) and (is_sum(x) or isinstance(x, Moments)):
            over = union(over, x.over)
        elif over and not _is_made_of_factors(x):
            if x in wide and not isinstance(x, Center):
                rows[x] = over
            continue
        for operand in x.inputs:
            summed[operand] = union(summed.get(operand, ()), over)
    return rows


class _Rescaler:
    def __init__(self, build: Builder, names: dict[Value, str]) -> None:
        self.build, self.names, self.zero = build, names, build.literal(0.0)

    def apply(self, op: Op, *operands: Value | float) -> Value:
        inputs = [x if isinstance(x, Value) else self.build.literal(float(x)) for x in operands]
        if op in (ops.add, ops.subtract) and inputs[1] is self.zero:
            return inputs[0]
        if op is ops.add and inputs[0] is self.zero:
            return inputs[1]
        if op is ops.subtract and inputs[0] is inputs[1]:
            return self.zero
        if op is ops.subtract and inputs[0] is self.zero:
            return self.build.apply(ops.negative, inputs[1])
        is_bool = op in (ops.less, ops.equal, ops.not_equal, ops.logical_and, ops.logical_or)
        return self.build.apply(op, *inputs, is_bool=is_bool)

    def whole(self, x: Value) -> Value:
        """The nearest whole number."""
        return self.apply(ops.subtract, self.apply(ops.add, x, 1.5 * 2**52), 1.5 * 2**52)

    def at(self, x: _Scaled, exponent: Value) -> Value:
        """Its digits for another exponent."""
        shift = self.apply(ops.subtract, x.exponent, exponent)
        if number_of(shift) == 0 or number_of(x.digits) in (0, math.inf, -math.inf):
            return x.digits
        return self.apply(ldexp, x.digits, shift)

    def normalized(self, x: _Scaled, over: Axes) -> _Scaled:
        peak = self.build.total(Merge.max, over, self.apply(ops.abs_, x.digits))
        peak = self.apply(ops.where, self.apply(ops.equal, peak, 0), 1, peak)
        bits = self.apply(ops.divide, self.apply(ops.log, peak), math.log(2))
        distance = self.apply(ops.abs_, bits)
        is_extreme = self.apply(
            ops.logical_and,
            self.apply(ops.less, _ORDINARY, distance),
            self.apply(ops.less, distance, math.inf),
        )
        grains = self.whole(self.apply(ops.divide, bits, _GRAIN))
        shift = self.apply(ops.where, is_extreme, self.apply(ops.multiply, grains, _GRAIN), 0)
        self.names |= {bits: "bits", shift: "exponent"}
        digits = self.apply(ldexp, x.digits, self.apply(ops.negative, shift))
        return _Scaled(digits, self.apply(ops.add, x.exponent, shift), x.grain)

    def common(self, a: _Scaled, b: _Scaled) -> _Scaled:
        """An exponent that suits the larger of the two."""
        grain = min(a.grain, b.grain)
        if a.exponent is b.exponent or number_of(b.digits) in (0, math.inf, -math.inf):
            return a._replace(grain=grain)
        axes = union(a.exponent.axes, b.exponent.axes)
        if union(axes, a.digits.axes, b.digits.axes) != axes:  # an exponent must stay small
            is_plain = b.exponent is self.zero and b.digits.axes  # then the sum is in range too
            larger = self.zero if is_plain else self.apply(ops.maximum, a.exponent, b.exponent)
            return _Scaled(a.digits, larger, grain)
        sizes = (self.apply(ops.abs_, x) for x in (self.at(b, a.exponent), a.digits))
        is_first = self.apply(ops.less, *sizes)
        return _Scaled(a.digits, self.apply(ops.where, is_first, a.exponent, b.exponent), grain)

    def value(self, value: Value, operands: list[_Scaled], may_be_out_of_range: bool) -> _Scaled:
        def on(digits: Sequence[Value], exponent: Value, grain: int = _GRAIN) -> _Scaled:
            return _Scaled(self.build.with_inputs(value, digits), exponent, grain)

        digits, exponents = [x.digits for x in operands], [x.exponent for x in operands]
        if all(exponent is self.zero for exponent in exponents):
            return on(digits, self.zero)
        first, grain = operands[0], min(x.grain for x in operands)
        add = functools.partial(self.apply, ops.add)
        if isinstance(value, Reduction):
            exponent = functools.reduce(add, exponents)
            if not (varying := among(value.over, exponent.axes)):
                return on(digits, exponent, grain)
            shared = (
                self.build.total(Merge.max, varying, exponent) if may_be_out_of_range else self.zero
            )
            return on([self.at(_Scaled(digits[0], exponent), shared), *digits[1:]], shared, grain)
        if isinstance(value, Center):
            moments = operands[1]
            return on([*moments.digits.inputs, moments.digits], moments.exponent, grain)
        if isinstance(value, Statistic):
            is_square = value.moment is Moment.variance
            return on(digits, add(*exponents * 2) if is_square else first.exponent, grain)
        if applies(value, *PRODUCTS, *QUOTIENTS):
            combine = ops.add if applies(value, *PRODUCTS) else ops.subtract
            return on(digits, self.apply(combine, *exponents), grain)
        if applies(value, ops.negative, ops.abs_, ops.sign):
            return on(digits, self.zero if applies(value, ops.sign) else first.exponent, grain)
        if applies(value, ops.sqrt) and grain > 1:
            return on(digits, self.apply(ops.multiply, first.exponent, 0.5), grain // 2)
        if applies(value, ops.log):
            rest = self.apply(ops.multiply, first.exponent, math.log(2))
            return _Scaled(add(self.build.with_inputs(value, digits), rest), self.zero)
        if applies(value, ops.power) and (power := number_of(digits[1])) and abs(power) < 16:
            exponent = self.apply(ops.multiply, first.exponent, power)
            rest = self.apply(
                ops.power, 2, self.apply(ops.subtract, exponent, self.whole(exponent))
            )
            scaled = self.apply(ops.multiply, self.build.with_inputs(value, digits), rest)
            return _Scaled(scaled, self.whole(exponent), 1)
        if applies(value, ops.where) and not self.build.is_large(value.axes):
            return on(digits, self.apply(ops.where, digits[0], *exponents[1:]), grain)
        if value.is_bool or applies(
            value, ops.add, ops.subtract, ops.maximum, ops.minimum, ops.where
        ):
            a, b = operands[-2:]
            _, exponent, grain = self.common(*((b, a) if a.exponent is self.zero else (a, b)))
            digits[-2:] = self.at(a, exponent), self.at(b, exponent)
            return on(digits, self.zero if value.is_bool else exponent, grain)
        return on([self.at(x, self.zero) for x in operands], self.zero)


def rescaled(writes: Sequence[Write], build: Builder, names: dict[Value, str]) -> list[Write]:
    rows, rescaler = rows_to_rescale(writes), _Rescaler(build, names)
    scaled: dict[Value, _Scaled] = {}
    values = walk(write.value for write in writes)
    results = {write.value for write in writes}
    for value in values:
        operands = [scaled[x] for x in value.inputs]
        scaled[value] = rescaler.value(value, operands, may_be_out_of_range=value not in results)
        if value in rows:
            scaled[value] = rescaler.normalized(scaled[value], rows[value])
        if value in names:
            names.setdefault(scaled[value].digits, names[value])
        if scaled[value].exponent.inputs:
            names.setdefault(scaled[value].exponent, f"{noun(value, names)}_exponent")
    return [attrs.evolve(w, value=rescaler.at(scaled[w.value], rescaler.zero)) for w in writes]
