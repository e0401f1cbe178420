"""Find the few values whose size shows whether a pass stayed in range.

A value that is not finite spreads through sums and products, so a test on a row's statistics
vouches for most of what went into them. Bounds on sizes then show that little else can overflow.
Only where they cannot is a large value watched, element by element.

Sizes here are exponents of two, and those of float32 unless `scale` stretches them.
"""

import enum
import functools
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import attrs

from normc_codegen.schedule.plan import Pass
from normc_codegen.schedule.storage import Role, Storage
from normc_codegen.schedule.values import (
    PRODUCTS,
    QUOTIENTS,
    Apply,
    Center,
    Count,
    Indicator,
    Literal,
    Load,
    Merge,
    Moment,
    Moments,
    Reduction,
    Round,
    Statistic,
    Total,
    Value,
    applies,
    factors_summed,
    is_sum,
    number_of,
    reads_temporary,
)
from normc_ir import ops
from normc_ir.core.graph import walk
from normc_ir.core.types import DType, f16, f64
from normc_ir.ops.composites import correct

_LIMIT = 128
_OPERAND = 80  # of a root or a divisor, either way; a gradient's cube of the root is then in range
_FACTOR, _LEAST_FACTOR = 60, 20  # the most that a small factor of large values is allowed
_TERM = 100  # a small term below this cannot make a sum overflow

_SUMS = ops.add, ops.subtract, correct
_CURVES = ops.sqrt, ops.log, ops.power
_SPREADS_FAULTS = *_SUMS, *PRODUCTS, ops.negative, ops.abs_, ops.sqrt, ops.log


class Watch(NamedTuple):
    """A kernel is sure of a value if `low <= abs(value) < high`, which NaN is not."""

    value: Value
    low: float = 0.0
    high: float = math.inf
    is_signed: bool = True


class _Bounding(enum.Enum):
    """Which small operands of large values are watched, in the hope that no large one need be."""

    NONE = enum.auto()
    SUSPECT = enum.auto()  # those that may have overflowed, or may spoil a derivative
    ALL = enum.auto()


@attrs.frozen
class _Range:
    top: float = -math.inf  # of the true value, if that is finite; only `exp` makes it infinite
    bottom: float = -math.inf
    is_signed: bool = True
    is_finite: bool = True  # whatever the inputs hold
    may_underflow: bool = False
    is_spoiled: bool = False  # it may be NaN or infinite where the true value is an ordinary number


def _scale_of(dtype: DType) -> int:
    return 8 if dtype == f64 else 1


def _power_of_ten(exponent: float) -> float:
    """The nearest to 2 ** exponent on the side of 1, so that emitted limits read well."""
    return float(f"1e{int(exponent * math.log10(2))}")


def _spread_from(value: Value) -> tuple[Value, ...]:
    """The operands that cannot be NaN or infinite unless this value is too."""
    if applies(value, *QUOTIENTS):
        return value.inputs[:1]
    if isinstance(value, Center | Statistic):  # a mean may be finite where the variance is not
        is_drift = isinstance(value, Statistic) and value.moment is not Moment.variance
        return () if is_drift else value.inputs[:1]
    spreads = is_sum(value) or isinstance(value, Moments | Round)
    return value.inputs if spreads or applies(value, *_SPREADS_FAULTS) else ()


def _vouched_for(by: Iterable[Value], order: list[Value]) -> set[Value]:
    found = {x for value in by for x in _spread_from(value)}
    for value in reversed(order):
        if value in found:
            found.update(_spread_from(value))
    return found


def _is_below_its_maximum(x: Value) -> bool:
    if not applies(x, ops.subtract) or not isinstance(peak := x.inputs[1], Total):
        return False
    return peak.merge is Merge.max and peak.inputs[0] is x.inputs[0]


class _Analysis:
    def __init__(
        self,
        watcher: "Watcher",
        pass_: Pass,
        delicate: Collection[Storage],
        bounding: _Bounding,
    ) -> None:
        self.watcher, self.pass_, self.bounding = watcher, pass_, bounding
        self.scale = _scale_of(watcher.work)
        self.limit = _LIMIT * self.scale
        self.large = {space for space in pass_.spaces if space}
        self.ranges: dict[Value, _Range] = {}
        self.watches: dict[Value, Watch] = {}
        # A target tests the totals that leave a block, but that cannot tell which stores to redo.
        self.accumulated = {write.value for write in pass_.accumulations}
        sums = [x for x in pass_.values if is_sum(x) or isinstance(x, Moments)]
        self.sums = sums = [x for x in sums if not (pass_.stores and x in self.accumulated)]
        self.vouched = _vouched_for(sums, pass_.values) | set(sums)
        self.squared = {a for a, *others in map(factors_summed, sums) if others == [a]}
        for value in pass_.values:
            self.ranges[value] = self.refined(value, self.range_of(value))
        for value in sums:
            if value not in self.accumulated:
                self.watch(value, self.limit, is_needed=True)
        for write in pass_.writes:
            storage, found = write.view.storage, self.ranges[write.value]
            value = write.value.inputs[0] if write.accumulates else write.value
            if write.accumulates and is_sum(write.value):
                continue
            if found.is_spoiled or (storage.type.dtype == f64 and self.may_overflow(found)):
                self.watch(value, self.limit)
            if storage in delicate and found.may_underflow:
                self.watch(value, bottom=-_OPERAND * self.scale)

    def may_overflow(self, found: _Range) -> bool:
        return found.top > self.limit

    def is_unsafe(self, found: _Range) -> bool:
        return found.is_spoiled or self.may_overflow(found)

    def refined(self, value: Value, found: _Range) -> _Range:
        if value not in self.vouched:
            return found
        top = self.limit / 2 if value in self.squared else self.limit
        return attrs.evolve(found, top=min(found.top, top), is_finite=True, is_spoiled=False)

    def watch(
        self, x: Value, top: float = math.inf, bottom: float = -math.inf, is_needed: bool = False
    ) -> _Range:
        """Test what is not known already, and return all that then is."""
        found = self.ranges[x]
        has_top = top < math.inf and (is_needed or found.top > top or found.is_spoiled)
        if isinstance(x, Literal) or not (has_top or found.bottom < bottom):
            return found
        watch = self.watches.get(x) or Watch(x, is_signed=found.is_signed)
        if has_top:
            watch = watch._replace(
                high=min(watch.high, _power_of_ten(top) if top < self.limit else math.inf)
            )
        if found.bottom < bottom:
            watch = watch._replace(low=_power_of_ten(bottom))
        self.watches[x] = watch
        top = min(found.top, top, self.limit)
        may_underflow = found.may_underflow and bottom == -math.inf
        self.ranges[x] = _Range(
            top, max(found.bottom, bottom), found.is_signed, True, may_underflow
        )
        return self.ranges[x]

    def range_of(self, value: Value) -> _Range:
        operands = [self.ranges[x] for x in value.inputs]
        match value:
            case Literal(number=number):
                size = math.log2(abs(number)) if 0 < abs(number) < math.inf else -math.inf
                return _Range(size, size, not number >= 0, math.isfinite(number))
            case Count():  # it may be 0, which only a derivative must survive
                return _Range(40, 0, is_signed=False)
            case Indicator():
                return _Range(0, is_signed=False)
            case Load():
                top: float = 16 if value.dtype == f16 else _LIMIT * _scale_of(value.dtype)
                is_rounded = top > self.limit or reads_temporary(value)
                known = self.watcher.temporaries.get(value.view.storage)
                return known or _Range(top, is_finite=False, may_underflow=is_rounded)
            case Center():
                return _Range(self.limit / 2)
            case Statistic(moment=moment):
                top = self.limit / 2 if moment is Moment.drift else self.limit
                return _Range(top, is_signed=moment is not Moment.variance, may_underflow=True)
            case Reduction() if is_sum(value) or isinstance(value, Moments):
                is_signed = (
                    any(x.is_signed for x in operands) and value.inputs[1:] != value.inputs[:1]
                )
                is_rounded = bool(operands[1:]) or operands[0].may_underflow
                return _Range(self.limit, is_signed=is_signed, may_underflow=is_rounded)
            case Round():
                return attrs.evolve(operands[0], top=min(operands[0].top, _LIMIT), is_finite=False)
        self.bound_small_operands(value)
        if applies(value, *_SUMS):
            return self.sum(value)
        if applies(value, *PRODUCTS, *QUOTIENTS):
            return self.product(value)
        if applies(value, *_CURVES):
            return self.curve(value)
        return self.choice(value)

    def bound_small_operands(self, value: Value) -> None:
        """That is far cheaper than a test of the large result."""
        is_large = value.axes in self.large and applies(value, *_SUMS, *PRODUCTS)
        if not is_large or self.bounding is _Bounding.NONE:
            return
        for x, other in value.inputs, value.inputs[::-1]:
            found = self.ranges[x]
            is_needed = applies(value, *ops.ABSORBING) and not found.is_finite
            is_worth_it = is_needed or self.bounding is _Bounding.ALL or self.is_unsafe(found)
            if x.axes not in self.large and is_worth_it:
                room = self.limit - self.ranges[other].top
                most = _FACTOR * self.scale
                top = min(room, most) if room >= _LEAST_FACTOR else most
                self.watch(
                    x, _TERM * self.scale if applies(value, *_SUMS) else top, -math.inf, is_needed
                )

    def sum(self, value: Value) -> _Range:
        a, b = (self.ranges[x] for x in value.inputs)
        top = max(a.top, b.top) + 1
        if top - 1 <= self.limit and min(a.top, b.top) <= self.limit - 4:
            top = min(top, self.limit)
        is_signed = a.is_signed or b.is_signed or not applies(value, ops.add)
        return _Range(
            top,
            -math.inf if is_signed else max(a.bottom, b.bottom),
            is_signed,
            a.is_finite and b.is_finite and top <= self.limit,
            a.may_underflow or b.may_underflow,
            a.is_spoiled or b.is_spoiled or (self.may_overflow(a) and self.may_overflow(b)),
        )

    def operand(self, x: Value, feels_underflow: bool = False) -> _Range:
        """That of a divisor or a curve, which magnify what is lost near zero."""
        found, most = self.ranges[x], _OPERAND * self.scale
        if x.axes not in self.large:
            return self.watch(x, most if found.may_underflow else self.limit, -most)
        return self.watch(x, bottom=-most) if found.may_underflow or feels_underflow else found

    def product(self, value: Value) -> _Range:
        first, second = value.inputs
        a, b = self.ranges[first], self.ranges[second]
        if applies(value, *QUOTIENTS):
            b = self.operand(second, feels_underflow=a.may_underflow)
            if b.is_spoiled or self.limit < b.top < math.inf:
                b = self.watch(second, self.limit)
            # One over an exponential that overflowed is as good as one that underflowed.
            is_finite = b.is_finite and b.bottom > -math.inf and not isinstance(second, Count)
            b = _Range(min(-b.bottom, self.limit + 21), -b.top, b.is_signed, is_finite)
            is_unsafe = self.is_unsafe(a)
        else:
            if value.axes not in self.large:
                for lost, factor in (first, second), (second, first):
                    if reads_temporary(lost) and isinstance(factor, Load):  # it would magnify that
                        self.watch(factor, _FACTOR * self.scale)
                a, b = self.ranges[first], self.ranges[second]
            is_unsafe = self.is_unsafe(a) or self.is_unsafe(b)
        top, bottom = min(a.top + b.top, 4 * self.limit), a.bottom + b.bottom
        is_finite = a.is_finite and b.is_finite
        return _Range(
            top,
            bottom,
            (a.is_signed or b.is_signed) and first is not second,
            is_finite and top <= self.limit,
            bottom < -_OPERAND * self.scale,
            is_unsafe or (applies(value, *ops.ABSORBING) and not is_finite),
        )

    def curve(self, value: Value) -> _Range:
        x = self.operand(value.inputs[0])
        is_finite = x.is_finite and not x.is_signed
        if applies(value, ops.log):
            is_finite &= x.bottom > -math.inf
            return _Range(10, is_finite=is_finite, is_spoiled=self.is_unsafe(x))
        exponent = 0.5 if applies(value, ops.sqrt) else number_of(value.inputs[1])
        is_known = exponent and math.isfinite(exponent)
        if not exponent or not is_known or exponent < 0:  # a large base may give an underflow
            x = self.watch(value.inputs[0], _TERM * self.scale / max(-(exponent or -3), 1))
        if not exponent or not is_known:
            self.watch(value.inputs[1], self.limit)
            return _Range(4 * self.limit, is_finite=False, may_underflow=True)
        bottom, top = sorted([exponent * x.bottom, exponent * x.top])
        return _Range(
            min(top, 4 * self.limit),
            bottom,
            x.is_signed and exponent != 0.5,
            is_finite and top <= self.limit,
            not 0 < exponent <= 1 and bottom < -_OPERAND * self.scale,
            self.is_unsafe(x),
        )

    def choice(self, value: Value) -> _Range:
        """Any other op takes an overflow for the huge number that it was, but may hide a NaN."""
        numbers = [x for x in value.inputs if not x.is_bool]
        passes_faults = applies(value, ops.negative, ops.abs_, ops.exp)
        is_tied = value.is_bool and all(self.may_overflow(self.ranges[x]) for x in numbers)
        for x in numbers:
            if is_tied or (self.ranges[x].is_spoiled and not passes_faults):
                self.watch(x, self.limit)
        if value.is_bool or applies(value, ops.sign):
            # Large values are not tested, since their true zeros would look the same.
            tiny = [x for x in numbers if self.ranges[x].may_underflow and x.axes not in self.large]
            least = -_TERM * self.scale
            if tiny and all(self.ranges[x].bottom < least for x in numbers):
                self.watch(tiny[0], bottom=least)
        found = [self.ranges[x] for x in numbers]
        is_finite, is_spoiled = all(x.is_finite for x in found), any(x.is_spoiled for x in found)
        if value.is_bool or applies(value, ops.sign, ops.tanh):
            is_tiny = applies(value, ops.tanh) and found[0].may_underflow
            return _Range(0, is_finite=is_finite, may_underflow=is_tiny)
        if applies(value, ops.exp):
            is_bounded = _is_below_its_maximum(numbers[0])
            top = 0 if is_bounded else math.inf
            return _Range(top, -math.inf, False, is_bounded and is_finite, True, is_spoiled)
        floors = [x.bottom for x in found if not x.is_signed]
        if applies(value, ops.maximum) and floors:
            bottom, is_signed = max(floors), False
        else:
            bottom = min(x.bottom for x in found)
            is_signed = applies(value, ops.negative) or len(floors) < len(found)
        return _Range(
            max(x.top for x in found),
            bottom,
            is_signed and not applies(value, ops.abs_),
            is_finite and isinstance(value, Apply),
            any(x.may_underflow for x in found),
            is_spoiled,
        )

    @property
    def needed(self) -> list[Watch]:
        """Without those that ask only what another one shows."""
        implied = _vouched_for(
            [*self.watches, *self.accumulated.intersection(self.sums)], self.pass_.values
        )
        return [
            watch
            for value, watch in self.watches.items()
            if value not in implied or watch.low or watch.high < math.inf
        ]

    @property
    def cost(self) -> tuple[int, int]:
        """How many watches are on large values, and how many there are in all."""
        needed = self.needed
        return sum(watch.value.axes in self.large for watch in needed), len(needed)


def least_total(work: DType) -> float:
    """A smaller sum may have lost its terms to underflow."""
    return _power_of_ten(-_TERM * _scale_of(work))


class Watcher:
    """Finds the watches for the passes of one plan."""

    def __init__(self, passes: Iterable[Pass], work: DType) -> None:
        self.work, self.temporaries = work, dict[Storage, _Range]()
        top = _LIMIT * _scale_of(work)
        for pass_ in passes:
            if pass_.settling:  # a pivot is a number of the work type
                self.temporaries[pass_.settling.pivot] = _Range(top)
            for write in pass_.accumulations:
                first, *others = factors_summed(write.value)
                if others == [first] or applies(first, ops.exp, ops.abs_):
                    unsigned = _Range(4 * top, -math.inf, False, False, True)
                    self.temporaries[write.view.storage] = unsigned

    def watches(self, pass_: Pass, delicate: Collection[Storage], only_small: bool) -> list[Watch]:
        """`delicate` has the temporaries in which a later pass would feel an underflow."""
        analyse = functools.partial(_Analysis, self, pass_, delicate)
        found = analyse(_Bounding.SUSPECT)
        data = (view for view in pass_.loads if view.storage.role is not Role.TEMPORARY)
        if only_small and any(view.axes in found.large for view in data):
            return [watch for watch in found.needed if watch.value.axes not in found.large]
        others = map(analyse, (_Bounding.NONE, _Bounding.ALL)) if found.cost[0] else ()
        return min([found, *others], key=lambda analysis: analysis.cost).needed


def delicate_in(watches: Iterable[Watch]) -> set[Storage]:
    loads = walk(watch.value for watch in watches if watch.low)
    storages = (load.view.storage for load in loads if isinstance(load, Load))
    return {storage for storage in storages if storage.role is Role.TEMPORARY}
