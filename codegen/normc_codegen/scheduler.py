"""Scheduling, step 3: choose the axes to cut into blocks, and group the work into passes.

A reduction over axes that stay whole happens inside a block. One that crosses a cut becomes an
accumulator, which later passes read; they recompute everything else that they need.
"""

from collections import defaultdict
from collections.abc import Collection

from normc_codegen.algebra import Builder
from normc_codegen.axes import Axes, Axis, among, is_at_most, volume, without
from normc_codegen.lowering import Lowered, lower
from normc_codegen.schedule import (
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
from normc_ir.graph import Graph, walk
from normc_ir.sizes import Dim, factor_of, quotient
from normc_ir.types import f64

ROW_LIMIT = 131072  # the most elements that may stay whole; a longer row is cut as well
_NOT_WORTH_CUTTING = 4096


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
    """Rewrites the values for one choice of cut, and orders the writes into passes."""

    def __init__(self, lowered: Lowered, cut: set[Axis]) -> None:
        self.build: Builder = lowered.builder
        self.names = lowered.names
        self.cut = cut
        self.new: dict[Value, Value] = {}
        self.settled: dict[Value, dict[str, Value]] = {}
        # A job is a pass of its own for one write, or for the two of a settling pass.
        self.jobs: list[Pass] = []
        for write in lowered.writes:
            for value in walk([write.value], stop=self.new.__contains__):
                if value not in self.new:
                    self.new[value] = self.rewrite(value)
                    if value in self.names:
                        self.names.setdefault(self.new[value], self.names[value])
            self.add(Write(write.view, self.new[write.value]))

    def add(self, *writes: Write, settling: Settling | None = None) -> None:
        self.jobs.append(Pass(among(writes[0].space, self.cut), writes, settling))

    @staticmethod
    def temporary(name: str, axes: Axes) -> View:
        return View(Storage(name, f64[[axis.size for axis in axes]], Role.TEMPORARY), axes)

    def rewrite(self, value: Value) -> Value:
        build, inputs = self.build, [self.new[operand] for operand in value.inputs]
        if value.inputs and (settled := self.settled.get(value.inputs[-1])):
            return settled[value.op]
        new = build.make(value.op, *inputs, detail=value.detail, is_bool=value.is_bool)
        if value.op not in REDUCTIONS or self.cut.isdisjoint(value.detail):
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
        return {
            "pivot": pivot,
            "drift": drift,
            "variance": variance,
            "center": build.make("correct", offset, drift),
        }

    def levels(self) -> dict[Pass, int]:
        """Run each job as late as it can go without adding a pass.

        Jobs then share sweeps, and outputs are written last, which lets them overwrite inputs.
        """
        writer: dict[Storage, Pass] = {}
        needs: dict[Pass, list[Pass]] = {}
        level: dict[Pass, int] = {}
        occupied = defaultdict(set)
        for job in self.jobs:
            needs[job] = [writer[view.storage] for view in job.loads if view.storage in writer]
            level[job] = max((level[earlier] + 1 for earlier in needs[job]), default=0)
            writer.update((write.view.storage, job) for write in job.writes)
            if job.settling:
                writer[job.settling.pivot] = job
            if not job.stands_alone:
                occupied[job.cut].add(level[job])
        deadline = dict.fromkeys(self.jobs, len(self.jobs))
        for job in reversed(self.jobs):
            if not job.stands_alone:
                level[job] = max(other for other in occupied[job.cut] if other <= deadline[job])
            for earlier in needs[job]:
                deadline[earlier] = min(deadline[earlier], level[job] - 1)
        return level

    def passes(self) -> tuple[Pass, ...]:
        level = self.levels()
        peers: dict[tuple[int, object], list[Pass]] = defaultdict(list)
        for job in sorted(self.jobs, key=level.__getitem__):
            peers[level[job], job if job.stands_alone else job.cut].append(job)
        return tuple(step for jobs in peers.values() for step in _fuse(jobs))


def _fuse(jobs: list[Pass]) -> list[Pass]:
    """Join the jobs that touch the same blocks of data."""
    leader = list(range(len(jobs)))

    def find(index: int) -> int:
        while leader[index] != index:
            index = leader[index] = leader[leader[index]]
        return index

    first_user: dict[Value, int] = {}
    for index, job in enumerate(jobs):
        for value in job.values:
            if value.axes and not without(job.cut, value.axes):
                leader[find(index)] = find(first_user.setdefault(value, index))
    groups: dict[int, list[Write]] = defaultdict(list)
    for index, job in enumerate(jobs):
        groups[find(index)] += job.writes
    # Totals come first: their scratch is then free again before the outputs are built.
    return [
        Pass(jobs[0].cut, tuple(sorted(writes, key=lambda w: not w.accumulates)), jobs[0].settling)
        for writes in groups.values()
    ]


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
        plans.append(Plan(_Planner(lowered, by_rows).passes(), unsure, ROW_LIMIT))
    if unsure:
        plans.append(Plan(_Planner(lowered, _choose_cut(spaces, ())).passes()))
    return Schedule(
        graph, lowered.work, lowered.inputs, lowered.outputs, tuple(plans), lowered.names
    )
