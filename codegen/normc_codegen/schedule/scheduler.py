"""Scheduling, step 3a: choose the axes to cut into blocks, and so the passes over memory.

A reduction over axes that stay whole happens inside a block. One that crosses a cut becomes an
accumulator, which later passes read; they recompute everything else that they need.
"""

from collections import defaultdict
from collections.abc import Collection

from normc_codegen.schedule.algebra import Builder
from normc_codegen.schedule.axes import Axes, Axis, among, is_at_most, volume, without
from normc_codegen.schedule.fusion import order_passes
from normc_codegen.schedule.lowering import Lowered, lower
from normc_codegen.schedule.plan import (
    REDUCTIONS,
    Pass,
    Plan,
    Role,
    Schedule,
    Settling,
    Storage,
    Value,
    View,
    Write,
    maximal,
)
from normc_ir.core.graph import Graph, walk
from normc_ir.core.sizes import Dim, factor_of, quotient
from normc_ir.core.types import DType, bool_, f64

ROW_LIMIT = 131072  # the most elements that may stay whole; a longer row is cut as well
_NOT_WORTH_CUTTING = 4096
_MOST_REPLAYS = 8


def _row_axes(writes: list[Write], values: list[Value]) -> set[Axis]:
    """The axes that are best left whole, because a reduction runs along them.

    A total down the leading axis that is never spread back, such as a weight's gradient, does not
    count: accumulating it costs no further pass.
    """
    later: dict[Value, int] = defaultdict(int)  # a bit for each axis of anything that uses it

    def bits(axes: Axes) -> int:
        return sum(1 << axis.position for axis in axes)

    for write in writes:
        later[write.value] |= bits(write.space)
    whole: set[Axis] = set()
    for value in reversed(values):
        for operand in value.inputs:
            later[operand] |= later[value] | bits(value.space)
        if value.op in REDUCTIONS and (
            later[value] & bits(value.detail) or value.space[0] not in value.detail
        ):
            whole.update(value.detail)
    return whole


def _choose_cut(spaces: list[Axes], whole: Collection[Axis]) -> set[Axis]:
    """Cut from the outside in, so that a block is one stretch of memory."""
    cut = set()
    for space in spaces:
        for index, axis in enumerate(space):
            if axis in whole or is_at_most(volume(space[index:]), _NOT_WORTH_CUTTING):
                break
            cut.add(axis)
    return cut


class _Planner:
    """Rewrites the values for one choice of cut, as jobs: a pass of its own for each write."""

    def __init__(self, lowered: Lowered, cut: set[Axis], spaces: list[Axes]) -> None:
        self.build: Builder = lowered.builder
        self.cut, self.spaces = cut, set(spaces)
        self.jobs: list[Pass] = []
        self.new: dict[Value, Value] = {}
        self.settled: dict[Value, dict[str, Value]] = {}
        self.replays: dict[Value, int] = {}  # how many earlier passes computing a value repeats
        for write in lowered.writes:
            for value in walk([write.value], stop=self.new.__contains__):
                if value not in self.new:
                    self.new[value] = self.stored_if_deep(value, self.rewrite(value))
                    if value in lowered.names:
                        lowered.names.setdefault(self.new[value], lowered.names[value])
            self.add(Write(write.view, self.new[write.value]))

    def add(self, *writes: Write, settling: Settling | None = None) -> None:
        self.jobs.append(Pass(among(writes[0].space, self.cut), writes, settling))

    @staticmethod
    def temporary(name: str, axes: Axes, dtype: DType = f64) -> View:
        return View(Storage(name, dtype[[axis.size for axis in axes]], Role.TEMPORARY), axes)

    def crosses_cut(self, value: Value) -> bool:
        return value.op in REDUCTIONS and not self.cut.isdisjoint(value.detail)

    def stored_if_deep(self, old: Value, new: Value) -> Value:
        """Recomputing from the inputs in every pass would make a long chain of passes quadratic."""
        waits = self.crosses_cut(old) or any(
            x.op == "load" and x.detail.storage.role is Role.TEMPORARY for x in old.inputs
        )
        self.replays[old] = max((self.replays[x] for x in old.inputs), default=0) + waits
        if self.replays[old] < _MOST_REPLAYS or old.axes not in self.spaces or old.op in REDUCTIONS:
            return new
        self.replays[old] = 0
        view = self.temporary("spill", old.axes, bool_ if old.is_bool else f64)
        self.add(Write(view, new))
        return self.build.load(view)

    def rewrite(self, value: Value) -> Value:
        build, inputs = self.build, [self.new[operand] for operand in value.inputs]
        if value.inputs and (settled := self.settled.get(value.inputs[-1])):
            return settled[value.op]
        new = build.make(value.op, *inputs, detail=value.detail, is_bool=value.is_bool)
        if not self.crosses_cut(value):
            return new
        if value.op == "moments":
            self.settled[value] = self.settle(inputs[0], value)
            return new
        view = self.temporary("total" if value.op == "sum" else f"{value.op}imum", value.axes)
        self.add(Write(view, new, accumulates=True))
        return build.load(view)

    def settle(self, x: Value, moments: Value) -> dict[str, Value]:
        build, axes = self.build, moments.detail
        views = [self.temporary(name, moments.axes) for name in ("pivot", "drift", "variance")]
        pivot, drift, variance = map(build.load, views)
        offset = build.apply("subtract", x, pivot)
        self.add(
            Write(views[1], build.make("sum", offset, detail=axes), accumulates=True),
            Write(views[2], build.sum_of_squares(offset, axes), accumulates=True),
            settling=Settling(views[0].storage, views[1].storage, views[2].storage, axes),
        )
        center = build.make("correct", offset, drift)
        return {"pivot": pivot, "drift": drift, "variance": variance, "center": center}


def _largest(sizes: list[Dim]) -> tuple[Dim, ...]:
    distinct = list(dict.fromkeys(sizes))
    return tuple(a for a in distinct if not any(a != b and quotient(b, a) for b in distinct))


def schedule(graph: Graph) -> Schedule:
    """Plan how to compute a graph."""
    lowered = lower(graph)
    writes = [write for write in lowered.writes if write.value.op != "matmul"]
    values = walk(write.value for write in writes)
    spaces = maximal([write.space for write in writes] + [value.space for value in values])
    by_rows = _choose_cut(spaces, _row_axes(writes, values))
    rows = [volume(without(space, by_rows)) for space in spaces]
    unsure = _largest([row for row in rows if not is_at_most(row, ROW_LIMIT)])
    plans = []
    if all(factor_of(row) <= ROW_LIMIT for row in unsure):
        plans.append(Plan(order_passes(_Planner(lowered, by_rows, spaces).jobs), unsure, ROW_LIMIT))
    if unsure:
        plans.append(Plan(order_passes(_Planner(lowered, _choose_cut(spaces, ()), spaces).jobs)))
    return Schedule(
        graph, lowered.work, lowered.inputs, lowered.outputs, tuple(plans), lowered.names
    )
