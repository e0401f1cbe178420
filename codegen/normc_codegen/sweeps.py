"""Scheduling, step 4, for loops: what to keep in small arrays, and what to recompute.

A sweep is one loop nest. It recomputes the large values that it needs, which is nearly free, and
reads what earlier sweeps kept: reductions, and the small values that are spread over large ones.
"""

from collections import Counter, defaultdict
from itertools import islice

import attrs

from normc_codegen.schedule.axes import Axes, among, estimate, is_at_most, union, volume, without
from normc_codegen.schedule.plan import REDUCTIONS, Pass, Schedule, Value, Write
from normc_ir.core.graph import walk
from normc_ir.core.types import DType, bool_

STATISTICS = ("pivot", "drift", "variance")
_VECTOR = 32  # an innermost loop shorter than this hardly vectorizes
_COSTS = {"exp": 16, "log": 16, "tanh": 24, "power": 64, "sqrt": 4, "divide": 4}
_CACHED_ROW = 8192  # elements
_WORTH_KEEPING = 24  # the cost above which a large value is kept rather than computed again


@attrs.define(eq=False)
class Sweep:
    space: Axes
    depth: int  # how many of the outer loops enclose it
    keeps: list[Value] = attrs.Factory(list)
    writes: list[Write] = attrs.Factory(list)

    @property
    def reductions(self) -> list[Value]:
        accumulated = [write.value for write in self.writes if write.accumulates]
        return [value for value in self.keeps if value.op in REDUCTIONS] + accumulated


def fused_products(schedule: Schedule) -> set[Value]:
    """The products that are never rounded, because the sum that takes each is one instruction.

    No other reader may see such a product, in any pass: z - min(z) could then be negative.
    """
    passes = [step for plan in schedule.plans for step in plan.passes]
    values = {value for step in passes for value in step.values}
    reads = Counter(x for value in values for x in value.inputs)
    reads.update(write.value for step in passes for write in step.writes)
    fused = set()
    for value in values:
        if value.op in ("add", "subtract"):
            products = (x for x in value.inputs if x.op == "multiply" and x.axes == value.axes)
            fused.update([x for x in products if reads[x] == 1][-1:])
    return fused


def _joined_run(step: Pass) -> Axes:
    """Two last axes to loop over as one, because the very last is too short to vectorize.

    Values that vary over only one of them, such as the statistics of a channels-last group norm,
    are spread over both first. That pays if those values repeat along a long axis.
    """
    space = step.spaces[0]
    run = space[-2:]
    views = [*step.loads, *(write.view for write in step.writes)]
    if (
        step.spaces[1:]
        or len(space) < 3
        or among(run, step.cut)
        or not is_at_most(run[1].size, _VECTOR - 1)
        or not isinstance(run[0].size, int)
        or any(view.layout != view.axes for view in views)
    ):
        return ()
    partial = [value.axes for value in step.values if len(among(run, value.axes)) == 1]
    return run if estimate(volume(without(space[:-2], union(*partial)))) >= _VECTOR else ()


class Nest:
    """The loop structure of a pass: outer loops over rows, and the sweeps within them."""

    def __init__(self, step: Pass, work: DType) -> None:
        self.step = step
        self.run = _joined_run(step)
        accumulated = {write.value for write in step.accumulations}
        self.kept = {v for v in step.values if v.op in REDUCTIONS and v not in accumulated}
        self.outer = self._outer_axes()
        self._keep_values(work)
        self.sweeps = self._group()
        self.ahead = self._sweep_to_run_ahead()
        large = [sweep for sweep in self.sweeps if sweep.space in step.spaces]
        first_reader = {
            value: sweep
            for sweep in reversed(large)
            for value in self.needs(sweep)
            if value.op == "load"
        }
        self._loaded_by_large_sweeps = first_reader.keys() - self.kept
        # A pass without sums is as plain as a copy, and needs no prefetching.
        self.prefetcher = first_reader if any(sweep.reductions for sweep in large) else {}

    def _outer_axes(self) -> Axes:
        """The leading axes that all the work shares, and that every reduction in a block keeps."""
        spaces = [*self.step.spaces, *(write.space for write in self.step.writes)]
        large = [value for value in self.kept if value.space in self.step.spaces]
        crossed = {axis for value in self.kept for axis in value.detail}
        outer = self.step.spaces[0][: -max(len(self.run), 1)] if large else ()
        for index, axis in enumerate(outer):
            if axis in crossed or any(space[index : index + 1] != (axis,) for space in spaces):
                return outer[:index]
        return outer

    def _keep_values(self, work: DType) -> None:
        step, readers = self.step, defaultdict(set)
        for value in step.values:
            for operand in value.inputs:
                readers[operand].add((value.space, step.stages[value] - (value.op in REDUCTIONS)))
        for write in step.stores:
            readers[write.value].add((write.space, -1))
        cost: dict[Value, int] = defaultdict(int)
        streams: dict[Value, set[Value]] = defaultdict(set)  # up to two large arrays that it reads
        for value in step.values:
            if value.op == "load" and value.axes in step.spaces:
                streams[value] = {value}
            is_converted = value.op == "load" and value.detail.storage.type.dtype not in (
                work,
                bool_,
            )
            if value.op in (*REDUCTIONS, *STATISTICS) or not (value.inputs or is_converted):
                continue
            total = _COSTS.get(value.op, 1) + sum(cost[x] for x in set(value.inputs))
            is_spread = any(space != value.axes for space, _ in readers[value])
            is_reused = len({stage for _, stage in readers[value]}) > 1
            is_bounded = not among(without(value.axes, self.outer), step.cut)
            if is_converted:  # convert a parameter once, not once per row
                is_spread = is_spread and bool(value.axes) and not among(value.axes, self.outer)
            read = streams[value].union(*(streams[x] for x in value.inputs))
            # One kept row takes less of the fastest cache than the rows that it is made from.
            row = without(value.axes, self.outer)
            spares_cache = len(read) > 1 and is_at_most(volume(row), _CACHED_ROW)
            if is_spread or (is_reused and is_bounded and (total > _WORTH_KEEPING or spares_cache)):
                self.kept.add(value)
            else:
                cost[value], streams[value] = total, set(islice(read, 2))

    def _group(self) -> list[Sweep]:
        """Each kept value in the earliest sweep that can have it, and the writes in the last."""
        level: dict[Value, int] = {}  # the first at which a value can be computed or read
        depth: dict[Value, int] = {}
        sweeps: dict[tuple[int, int, bool, Axes, object], Sweep] = {}
        for value in self.step.values:
            own = max(
                (self.outer.index(axis) + 1 for axis in among(self.outer, value.space)), default=0
            )
            depth[value] = max([own, *(depth[x] for x in value.inputs)])
            waits = (
                x in self.kept and x.op not in REDUCTIONS and x.axes != value.space
                for x in value.inputs
            )
            first = max(
                (level[x] + wait for x, wait in zip(value.inputs, waits, strict=True)), default=0
            )
            level[value] = first + (value.op in REDUCTIONS)
            if value in self.kept:
                # Moments may take several attempts, so they have a sweep to themselves. It comes
                # last in its level, since it may read what the level keeps.
                alone = value.op == "moments"
                key = depth[value], first, alone, value.space, value if alone else None
                sweeps.setdefault(key, Sweep(value.space, depth[value])).keeps.append(value)
        for write in self.step.writes:
            key = len(self.outer), len(level) + 1, False, write.space, None
            sweeps.setdefault(key, Sweep(write.space, len(self.outer))).writes.append(write)
        ordered = [sweeps[key] for key in sorted(sweeps, key=lambda key: key[:3])]
        return sorted(
            ordered, key=lambda sweep: bool(sweep.writes) and sweep.space in self.step.spaces
        )

    def _sweep_to_run_ahead(self) -> Sweep | None:
        """The first sweep of a row, if the last sweep of the row before can do it on the way.

        Reading new data then overlaps with writing results, as it does in a plain copy.
        """
        inner = [sweep for sweep in self.sweeps if sweep.depth == len(self.outer)]
        first, last = inner[0], inner[-1]
        has_rows = self.outer and without(first.space, self.outer) and first.space == last.space
        if self.run or not has_rows or not first.keeps:
            return None
        is_per_row = all(
            v.axes == (self.outer if v.op in REDUCTIONS else first.space) for v in first.keeps
        )
        return first if is_per_row and any(not w.accumulates for w in last.writes) else None

    def repeats_in_each_row(self, value: Value) -> bool:
        """Whether it is a contiguous parameter, which the innermost loops load again and again."""
        space = self.step.spaces[0]
        return (
            value in self._loaded_by_large_sweeps
            and value.axes[-1:] == space[-1:]
            and value.detail.layout == value.axes != space
            and not among(value.axes, self.step.cut)
        )

    def needs(self, sweep: Sweep) -> list[Value]:
        """What a sweep computes or reads, in order, short of the reductions that it makes."""
        made = sweep.reductions
        targets = [*sweep.keeps, *(write.value for write in sweep.writes)]
        roots = [x for value in targets for x in (value.inputs if value in made else [value])]
        found = walk(roots, stop=lambda value: value in self.kept and value not in sweep.keeps)
        return [value for value in found if value.op != "moments"]
