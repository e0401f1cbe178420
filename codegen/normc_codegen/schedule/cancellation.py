"""One rule for cancellation, however a mean is spelled.

A statistic is rounded at its own size. Where it is added to or taken from something, that error
stays, while the result may be far smaller. So the statistic is followed, as an offset, through the
factors that scale the result. Where it reaches an output it must be a modest number, and where it
reaches a divisor or a root, a modest multiple of that. A row where it is not is redone in float64.

In a norm this comes to mean / deviation, which costs a few operations for each row.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from normc_codegen.schedule.placement import Placed
from normc_ir import ops
from normc_ir.core.node import Family
from normc_ir.ops.composites import center
from normc_ir.passes.patterns import is_widening, literal

_SUMS, _EXTREMES = (ops.sum_, ops.mean), (ops.max_, ops.min_)
_PRODUCTS = ops.multiply, ops.divide, ops.square
_RELATIVE = ops.sqrt, ops.log, ops.power  # which feel an error in proportion to their operand
_MOST = 8  # offsets of one value, or factors of one offset; this keeps long chains linear


class Offset(NamedTuple):
    """A statistic times some factors, each with whether it divides."""

    factors: tuple[tuple[Placed, bool], ...]
    site: Placed | None = None  # the sum or difference that it went into, once it has
    summed: tuple[Placed, ...] = ()  # later sums, which repeat it
    is_squared: bool = False  # its error is then that of a product of two small errors

    def times(self, factor: Placed, divides: bool = False) -> "Offset":
        return self._replace(factors=(*self.factors, (factor, divides)))


class Cancellation:
    """Finds the `sites` where a statistic may cancel, and the offsets to test for them.

    Derivatives have none of their own: a cotangent has no scale to measure an offset by.
    """

    def __init__(
        self, order: Sequence[Placed], results: Sequence[Placed], accurate: Collection[Placed] = ()
    ) -> None:
        """`accurate` has the centrings that `variance.py` takes care of."""
        self.sites: set[Placed] = set()
        self.tested: dict[Offset, None] = {}
        self._offsets: dict[Placed, list[Offset]] = {}
        self._rounded: set[Placed] = set()
        self._derived: set[Placed] = set()
        for placed in order:
            op, inputs = placed.node.op, placed.inputs
            if op in ops.ABSORBING or not self._derived.isdisjoint(inputs):
                self._derived.add(placed)
            rounds = op is ops.retype or not (op.exact or is_widening(placed.node))
            # A maximum is one of its operand's own elements, so it leaves no error among them.
            if op not in _EXTREMES and (rounds or not self._rounded.isdisjoint(inputs)):
                self._rounded.add(placed)
            offsets = list(dict.fromkeys(self._follow(placed, placed in accurate)))
            if offsets[_MOST:] or any(offset.factors[_MOST:] for offset in offsets):
                self._test(offsets)
                offsets = []
            self._offsets[placed] = offsets if placed.node.dtype.is_float else []
        for placed in results:
            self._test(self._offsets[placed])

    def _test(self, offsets: list[Offset], beside: Placed | None = None) -> None:
        for offset in offsets:
            if offset.site:  # in an output, a sum is allowed the errors of all its terms
                self.tested[
                    offset.times(beside, True) if beside else offset._replace(summed=())
                ] = None

    def _follow(self, placed: Placed, is_accurate: bool) -> list[Offset]:
        node, op = placed.node, placed.node.op
        each = [self._offsets[x] for x in placed.inputs]
        given, own = [offset for offsets in each for offset in offsets], Offset(((placed, False),))
        if op in ops.ABSORBING:  # a derivative takes a folded mean apart, and cancels further on
            for x, offsets in zip(
                placed.inputs[: 1 + (op is not ops.divide_or_zero)], each, strict=False
            ):
                fresh = (y for y in offsets if not y.site and x in self._rounded)
                self._test([y._replace(site=y.factors[0][0]) for y in fresh])
        if placed.reloaded or placed in self._derived or op is ops.exp:
            self._test(given)
            return []
        if op is ops.retype and node.inputs[0].op is ops.input_:  # a statistic that was saved
            return [own] if node.inputs[0].dtype.holds(node.dtype) else []
        if op is center or (is_accurate and op is ops.subtract):
            return each[0]
        if op in _SUMS:
            return [own, *(x._replace(summed=(*x.summed, placed)) for x in given if x.site)]
        if op in _EXTREMES:
            return [own, *(offset for offset in given if offset.site)]
        if op in (ops.add, ops.subtract):
            return self._add(placed, given)
        if op in _PRODUCTS:
            return self._multiply(placed, each)
        if op in _RELATIVE:
            self._test(each[0], beside=placed.inputs[0])
            return []
        if op.family in (Family.VIEW, Family.ELEMENTWISE) and node.dtype.is_float:
            others = (x for x, offsets in zip(node.inputs, each, strict=True) if not offsets)
            may_be_data = any(x.dtype.is_float and literal(x) is None for x in others)
            return [offset for offset in given if offset.site or not may_be_data]
        self._test(given)
        return []

    def _add(self, placed: Placed, given: list[Offset]) -> list[Offset]:
        for number, other in placed.inputs, placed.inputs[::-1]:
            if literal(number.node) is not None:
                if other.node.op is not ops.divide or given or not self._offsets[other.inputs[-1]]:
                    return given
                self.sites.add(placed)  # x / mean - 1
                return [Offset(((number, False),), placed)]
        fresh = [
            offset
            for x in placed.inputs
            for offset in self._offsets[x]
            if not offset.site and x in self._rounded
        ]
        if fresh:
            self.sites.add(placed)
        entered = [offset._replace(site=placed) for offset in fresh]
        summed = (x for offset in given for x in offset.factors[0][0].inputs)
        is_data = any(x.node.shape.size == placed.node.shape.size for x in summed)
        return entered + [offset for offset in given if offset.site or not is_data]

    def _multiply(self, placed: Placed, each: list[list[Offset]]) -> list[Offset]:
        first, last = placed.inputs[0], placed.inputs[-1]
        if placed.node.op is ops.divide:
            self._test(each[1], beside=last)
            return [offset.times(last, divides=True) for offset in each[0]]
        if entered := [(a, b) for a in each[0] for b in each[-1] if a.site and b.site]:
            squares = [a._replace(factors=a.factors + b.factors) for a, b in entered if a == b]
            if squares:
                return [x._replace(is_squared=True) for x in squares] + [
                    x.times(last) for x in each[0] if not x.site
                ]
        return [x.times(last) for x in each[0]] + [x.times(first) for x in each[-1]]
