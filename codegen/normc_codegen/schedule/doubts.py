"""Give each pass a quick form that says which rows it is sure of, and a careful one for the rest.

The quick form works in the schedule's type, with plain products. The careful form works in float64,
and its derivatives let zero absorb NaN and infinity. A row's verdict depends on its own values
alone, and a result that the quick form is sure of is never replaced.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import attrs

from normc_codegen.schedule.algebra import Builder
from normc_codegen.schedule.axes import Axes, among, union
from normc_codegen.schedule.plan import Care, Pass, Write, maximal
from normc_codegen.schedule.ranges import Watch, Watcher, delicate_in
from normc_codegen.schedule.storage import Storage
from normc_codegen.schedule.values import (
    Apply,
    Load,
    Merge,
    Moment,
    Moments,
    Reduction,
    Total,
    Value,
    applies,
    is_sum,
    isfinite,
    reads_temporary,
)
from normc_ir import ops
from normc_ir.core.graph import walk
from normc_ir.core.types import DType, f64

# How far an offset may exceed the result. A float32 mean is good to a few units of 6e-8.
MOST_CANCELLED = 16.0


class Probe(NamedTuple):
    """An offset of `cancellation.py`, as a value, and the site that it went into."""

    offset: Value
    site: Value


def _absorbs(value: Value) -> bool:
    return applies(value, *ops.ABSORBING) or (isinstance(value, Total) and value.absorbs)


def _temporaries(values: Iterable[Value]) -> set[Storage]:
    return {x.view.storage for x in walk(values) if isinstance(x, Load) and reads_temporary(x)}


def _rounded_extremes(passes: Sequence[Pass]) -> set[Storage]:
    def rounds(value: Value) -> bool:
        return bool(value.inputs) and not (isinstance(value, Apply) and value.op.exact)

    totals = (w for pass_ in passes for w in pass_.accumulations if not is_sum(w.value))
    return {w.view.storage for w in totals if any(map(rounds, walk(w.value.inputs)))}


@attrs.frozen
class Doubter:
    build: Builder
    work: DType
    names: dict[Value, str]
    has_rescue: bool  # whether a doubt in float64 can lead to a plan that rescales

    def passes(self, passes: Sequence[Pass], probes: Sequence[Probe]) -> tuple[Pass, ...]:
        needs = {probe: _temporaries(probe) for probe in probes}
        # A later pass cannot make up for the rounding of these.
        exacting: set[Storage] = set().union(*needs.values())
        unwritten, delicate, done = set[Storage](), set[Storage](), []
        watcher = Watcher(passes, self.work)
        extremes = set() if self.work == f64 else _rounded_extremes(passes)
        for pass_ in reversed(passes):
            written = {write.view.storage for write in pass_.writes}
            unwritten |= written | ({pass_.settling.pivot} if pass_.settling else set())
            values = set(pass_.values)
            own = [probe.offset for probe in probes if probe.site in values]
            is_early = any(needs[probe] & unwritten for probe in probes if probe.site in values)
            if pass_.is_matmul or written & exacting or is_early:
                exacting |= set() if pass_.is_matmul else {view.storage for view in pass_.loads}
                done.append(self.widened(pass_))
                disturbs = written & extremes
            else:
                watches = self.watches(watcher, pass_, delicate)
                delicate |= delicate_in(watches)
                done.append(self.doubting(pass_, watches, own, delicate & written))
                large = (x for x in watches if x.value.axes in pass_.spaces)
                disturbs = delicate_in(large) & extremes
            if disturbs:  # z - min(z) must be 0 somewhere, so every pass must round z alike
                return tuple(map(self.widened, passes))
        return tuple(reversed(done))

    def widened(self, pass_: Pass) -> Pass:
        if pass_.is_matmul:
            return pass_
        return attrs.evolve(pass_, writes=self.careful(pass_), is_wide=True)

    def watches(self, watcher: Watcher, pass_: Pass, delicate: set[Storage]) -> list[Watch]:
        absorbs = any(map(_absorbs, pass_.values))
        if self.work != f64 or self.has_rescue:  # rescaling goes by the statistics alone
            return watcher.watches(pass_, delicate, only_small=self.work == f64 and not absorbs)
        # With no more range to be had, only a NaN can be helped.
        return [Watch(w.value) for w in pass_.stores if absorbs and not w.value.is_bool]

    def doubting(
        self, pass_: Pass, watches: list[Watch], offsets: list[Value], delicate: set[Storage]
    ) -> Pass:
        absorbs = any(map(_absorbs, pass_.values))
        has_sums = any(is_sum(write.value) for write in pass_.accumulations)
        if not (
            watches or offsets or (has_sums and (self.work != f64 or absorbs or self.has_rescue))
        ):
            return attrs.evolve(pass_, writes=self.rewritten(pass_.writes, self.plain))
        verdicts = self.verdicts(pass_, watches, offsets)
        quick = self.rewrite([*(write.value for write in pass_.writes), *verdicts], self.plain)
        return attrs.evolve(
            pass_,
            writes=tuple(attrs.evolve(w, value=quick[w.value]) for w in pass_.writes),
            care=Care(
                tuple(quick[verdict] for verdict in verdicts),
                frozenset(delicate),
                self.careful(pass_) if absorbs else None,
            ),
        )

    def verdicts(self, pass_: Pass, watches: list[Watch], offsets: list[Value]) -> list[Value]:
        """As few bools as can be. What goes into a row's statistics speaks for the whole row."""
        leaving = {write.value for write in pass_.accumulations}
        reductions = [x for x in pass_.values if isinstance(x, Reduction) and x not in leaving]
        crossed, reduced = union(*(x.over for x in reductions)), set(walk(list[Value](reductions)))
        tests = []
        for watch in watches:
            is_late = watch.value.axes in pass_.spaces and watch.value not in reduced
            tests += self.tests(watch, () if is_late else among(watch.value.axes, crossed))
        tests += (self.is_modest(x, among(x.axes, crossed)) for x in offsets)
        groups: dict[Axes, list[Value]] = {axes: [] for axes in maximal([x.axes for x in tests])}
        small = [x.axes for x in tests if x.axes not in pass_.spaces]
        groups = {axes: [] for axes in maximal(small)} | groups
        for test in dict.fromkeys(tests):
            next(group for axes, group in groups.items() if set(test.axes) <= set(axes)).append(
                test
            )
        both = functools.partial(self.build.apply, ops.logical_and, is_bool=True)
        return [functools.reduce(both, group) for group in groups.values()]

    def is_modest(self, offset: Value, over: Axes) -> Value:
        """NaN counts as modest, since it is what a row of zeros has."""
        build = self.build
        size = build.apply(ops.abs_, offset)
        is_large = build.apply(ops.less, build.literal(MOST_CANCELLED), size, is_bool=True)
        if over:
            count = build.total(Merge.max, over, build.indicator(is_large))
            return build.apply(ops.equal, count, build.literal(0.0), is_bool=True)
        return build.apply(ops.logical_not, is_large, is_bool=True)

    def tests(self, watch: Watch, over: Axes) -> list[Value]:
        build, (x, low, high, is_signed) = self.build, watch
        if isinstance(x, Moments):
            x, is_signed = build.statistic(x, Moment.variance), False
        if not low and high == math.inf:  # a sum is the quickest way to look along a row
            return [
                build.apply(isfinite, build.total(Merge.sum, over, x) if over else x, is_bool=True)
            ]
        size = build.apply(ops.abs_, x) if is_signed else x
        least, most = (build.total(m, over, size) if over else size for m in (Merge.min, Merge.max))
        tests = [build.apply(ops.less_equal, build.literal(low), least, is_bool=True)] * bool(low)
        if high == math.inf and not over:
            return [*tests, build.apply(isfinite, x, is_bool=True)]
        return [*tests, build.apply(ops.less, most, build.literal(high), is_bool=True)]

    def plain(self, value: Value) -> Value:
        if isinstance(value, Apply) and value.op in ops.ABSORBING:
            return attrs.evolve(value, op=ops.ABSORBING[value.op])
        return attrs.evolve(value, absorbs=False) if isinstance(value, Total) else value

    def careful(self, pass_: Pass) -> tuple[Write, ...]:
        def spelled_out(value: Value) -> Value:
            if not (isinstance(value, Total) and value.absorbs):
                return value
            terms = self.build.apply(ops.multiply_or_zero, *value.inputs)
            return self.build.total(Merge.sum, value.over, terms)

        return self.rewritten(pass_.writes, spelled_out)

    def rewritten(
        self, writes: Sequence[Write], rule: Callable[[Value], Value]
    ) -> tuple[Write, ...]:
        new = self.rewrite([write.value for write in writes], rule)
        return tuple(attrs.evolve(write, value=new[write.value]) for write in writes)

    def rewrite(self, roots: list[Value], rule: Callable[[Value], Value]) -> dict[Value, Value]:
        new: dict[Value, Value] = {}
        for value in walk(roots):
            inputs = tuple(new[x] for x in value.inputs)
            if inputs == value.inputs and not _absorbs(value):
                new[value] = value
                continue
            changed = rule(attrs.evolve(value, inputs=inputs))
            new[value] = self.build.with_inputs(changed, changed.inputs)
            if value in self.names:
                self.names.setdefault(new[value], self.names[value])
        return new
