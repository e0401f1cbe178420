"""Choose the axes to cut into blocks, and so the passes over memory.

A reduction over axes that stay whole happens inside a block. One that crosses a cut becomes an
accumulator, which later passes read; they recompute everything else that they need.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence

import attrs

from normc_codegen import machine
from normc_codegen.schedule.algebra import Builder
from normc_codegen.schedule.axes import Axes, Axis, among, is_at_most, volume, without
from normc_codegen.schedule.doubts import Doubter, Probe
from normc_codegen.schedule.fusion import order_passes
from normc_codegen.schedule.lowering import Lowered, lower
from normc_codegen.schedule.plan import Pass, Plan, Schedule, Settling, Write, maximal
from normc_codegen.schedule.rescaling import rescaled, rows_to_rescale
from normc_codegen.schedule.storage import (
    Arrangement,
    Role,
    Storage,
    View,
)
from normc_codegen.schedule.values import (
    Matmul,
    Merge,
    Moment,
    Moments,
    Reduction,
    Statistic,
    Total,
    Value,
    reads_temporary,
)
from normc_codegen.schedule.words import words_for
from normc_ir.core.graph import Graph, walk
from normc_ir.core.sizes import Dim, factor_of, quotient
from normc_ir.core.types import DType, bool_, f64
from normc_ir.ops.composites import correct

_MOST_REPLAYS = 8  # of earlier passes, before a value is stored rather than computed again


def _row_axes(writes: list[Write], values: list[Value], strips: bool) -> set[Axis]:
    """The axes that are best left whole, because a reduction runs along them.

    A total down the first axis that could be cut does not count unless it is spread back. That is
    a weight's gradient, say, and accumulating it costs no further pass.
    """
    later: dict[Value, int] = defaultdict(int)  # a bit for each axis of anything that uses it

    def bits(axes: Axes) -> int:
        return sum(1 << axis.position for axis in axes)

    for write in writes:
        later[write.value] |= bits(write.space)
    for value in reversed(values):
        for operand in value.inputs:
            later[operand] |= later[value] | bits(value.space)
    reductions = [value for value in values if isinstance(value, Reduction)]
    spread = {
        axis for value in reductions if later[value] & bits(value.over) for axis in value.over
    }
    whole = set(spread)
    for value in reductions:
        could_be_cut = without(value.space, spread if strips else ())
        if not among(could_be_cut[:1], value.over):
            whole.update(value.over)
    return whole


def _choose_cut(spaces: list[Axes], whole: Collection[Axis], strips: bool = False) -> set[Axis]:
    """Cut from the outside in. Without `strips`, a block is one stretch of memory."""
    cut: set[Axis] = set()
    for space in spaces:
        for index, axis in enumerate(space):
            if axis in whole and strips:
                continue
            is_inner = bool(among(space[:index], whole))
            stretch = volume(space[index + 1 :] or (axis,))
            shortest = machine.STRIP * (machine.FEWEST_STRIPS if axis is space[-1] else 1)
            if (
                axis in whole
                or is_at_most(volume(without(space, among(space[:index], cut))), machine.UNCUT)
                or (is_inner and is_at_most(stretch, shortest - 1))
            ):
                break
            cut.add(axis)
    return cut


class _Planner:
    """Rewrites the values for one choice of cut, with a pass of its own for each write."""

    def __init__(self, lowered: Lowered, cut: set[Axis], spaces: list[Axes]) -> None:
        self.build: Builder = lowered.builder
        self.cut, self.spaces = cut, set(spaces)
        self.passes: list[Pass] = []
        self.new: dict[Value, Value] = {}
        self.settled: dict[Value, dict[Moment | None, Value]] = {}
        self.replays: dict[Value, int] = {}  # how many earlier passes computing a value repeats
        self.lowered = lowered
        for write in lowered.writes:
            self.add(Write(write.view, self.planned(write.value)))

    def planned(self, root: Value) -> Value:
        names = self.lowered.names
        for value in walk([root], stop=self.new.__contains__):
            if value not in self.new:
                self.new[value] = self.stored_if_deep(value, self.rewrite(value))
                if value in names:
                    names.setdefault(self.new[value], names[value])
        return self.new[root]

    def finish(self, has_rescue: bool) -> tuple[Pass, ...]:
        lowered = self.lowered
        probes = [Probe(*map(self.planned, probe)) for probe in lowered.probes]
        doubter = Doubter(self.build, lowered.work, lowered.names, has_rescue)
        return doubter.passes(order_passes(self.passes), probes)

    def add(self, *writes: Write, settling: Settling | None = None) -> None:
        self.passes.append(Pass(among(writes[0].space, self.cut), writes, settling))

    @staticmethod
    def temporary(name: str, axes: Axes, dtype: DType = f64) -> View:
        return View(Storage(name, dtype[[axis.size for axis in axes]], Role.TEMPORARY), axes)

    def crosses_cut(self, value: Value) -> bool:
        return isinstance(value, Reduction) and not self.cut.isdisjoint(value.over)

    def stored_if_deep(self, old: Value, new: Value) -> Value:
        """Recomputing from the inputs in every pass would make a long chain of passes quadratic."""
        waits = self.crosses_cut(old) or any(map(reads_temporary, old.inputs))
        self.replays[old] = max((self.replays[x] for x in old.inputs), default=0) + waits
        is_large = old.axes in self.spaces and not isinstance(old, Reduction)
        if self.replays[old] < _MOST_REPLAYS or not is_large:
            return new
        self.replays[old] = 0
        view = self.temporary("spill", old.axes, bool_ if old.is_bool else f64)
        self.add(Write(view, new))
        return self.build.load(view)

    def rewrite(self, value: Value) -> Value:
        if value.inputs and (settled := self.settled.get(value.inputs[-1])):
            return settled[value.moment if isinstance(value, Statistic) else None]
        new = self.build.with_inputs(value, [self.new[operand] for operand in value.inputs])
        match new:
            case Moments() if self.crosses_cut(new):
                self.settled[value] = self.settle(new)
            case Total() if self.crosses_cut(new):
                view = self.temporary(self.name_of_total(value), new.axes)
                self.add(Write(view, new, accumulates=True))
                return self.build.load(view)
        return new

    def name_of_total(self, total: Value) -> str:
        name = words_for(total, self.lowered.names)[0]
        return f"{name}_total" if any(name == y.name for y in self.lowered.outputs) else name

    def settle(self, moments: Moments) -> dict[Moment | None, Value]:
        """Each statistic, and under None the values less the pivot."""
        build, axes = self.build, moments.over
        views = [self.temporary(moment.name, moments.axes) for moment in Moment]
        pivot, drift, variance = map(build.load, views)
        offset = build.apply(correct, moments.inputs[0], pivot)
        self.add(
            Write(views[1], build.total(Merge.sum, axes, offset), accumulates=True),
            Write(views[2], build.sum_of_squares(offset, axes), accumulates=True),
            settling=Settling(views[0].storage, views[1].storage, views[2].storage, axes),
        )
        return {Moment.pivot: pivot, Moment.drift: drift, Moment.variance: variance, None: offset}


def _largest(sizes: list[Dim]) -> tuple[Dim, ...]:
    distinct = list(dict.fromkeys(sizes))
    return tuple(a for a in distinct if not any(a != b and quotient(b, a) for b in distinct))


def schedule(
    graph: Graph, arrangements: Sequence[Arrangement] = (), strips: bool = False
) -> Schedule:
    """Plan how to compute a graph on inputs that lie as `arrangements` say, or else in C order.

    With `strips`, a block may be several stretches of memory, such as one channel of each image.
    """
    lowered = lower(graph, arrangements)
    if lowered.work != f64 or not rows_to_rescale(lowered.writes):
        return _schedule(graph, lowered, strips, has_rescue=False)

    @functools.cache
    def rescue() -> Schedule:
        writes = rescaled(lowered.writes, lowered.builder, lowered.names)
        found = _schedule(graph, attrs.evolve(lowered, writes=writes), strips, has_rescue=False)
        return attrs.evolve(found, fuses=False)

    return attrs.evolve(_schedule(graph, lowered, strips, True), rescue=rescue, fuses=False)


def _schedule(graph: Graph, lowered: Lowered, strips: bool, has_rescue: bool) -> Schedule:
    writes = [write for write in lowered.writes if not isinstance(write.value, Matmul)]
    values = walk(write.value for write in writes)
    spaces = maximal([write.space for write in writes] + [value.space for value in values])
    by_rows, limit = (
        _choose_cut(spaces, _row_axes(writes, values, strips), strips),
        machine.ROW_LIMIT,
    )
    rows = [volume(without(space, by_rows)) for space in spaces]
    unsure = _largest([row for row in rows if not is_at_most(row, limit)])
    in_strips = tuple(
        (row, space[-1].size)
        for row, space in zip(rows, spaces, strict=True)
        if strips and row != 1 and space[-1] in by_rows
    )
    plans = []
    if unsure or in_strips:
        plans.append(Plan(_Planner(lowered, _choose_cut(spaces, ()), spaces).finish(has_rescue)))
    # Beside two passes, a plan for small batches of images would only lengthen a file.
    is_for_images = not (strips or by_rows) and any(space[2:] for space in spaces)
    is_needless = is_for_images and plans and not plans[0].passes[2:]
    if all(factor_of(row) <= limit for row in unsure) and not is_needless:
        passes = _Planner(lowered, by_rows, spaces).finish(has_rescue)
        plans.insert(0, Plan(passes, unsure, limit, in_strips))
    return Schedule(
        graph, lowered.work, lowered.inputs, lowered.outputs, tuple(plans), lowered.names
    )
