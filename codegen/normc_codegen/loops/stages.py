"""Divide a pass into stages: what to keep in scratch, and what to compute again.

A stage becomes one sweep. It recomputes the large values that it needs, which is nearly free, and
reads what earlier stages kept: reductions, and the small values that are spread over large ones.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice

import attrs

from normc_codegen import machine
from normc_codegen.schedule.axes import Axes, among, estimate, is_at_most, union, volume, without
from normc_codegen.schedule.plan import Pass, Write
from normc_codegen.schedule.values import (
    Apply,
    Load,
    Moments,
    Reduction,
    Statistic,
    Value,
    applies,
    op_name,
)
from normc_ir import ops
from normc_ir.core.graph import walk
from normc_ir.core.types import DType


@attrs.define(eq=False)
class Stage:
    space: Axes
    depth: int  # how many of the loops over rows enclose it
    keeps: list[Value] = attrs.Factory(list)
    writes: list[Write] = attrs.Factory(list)

    @property
    def reductions(self) -> list[Reduction]:
        accumulated = [write.value for write in self.writes if write.accumulates]
        return [value for value in (*self.keeps, *accumulated) if isinstance(value, Reduction)]


def fused_products(passes: Iterable[Pass]) -> set[Value]:
    """The products that are never rounded, because the sum that takes each is one instruction.

    No other reader may see such a product, in any pass: z - min(z) could then be negative.
    """
    written = [x for p in passes for x in (*(write.value for write in p.writes), *p.verdicts)]
    values = walk(written)
    reads = Counter([*written, *(x for value in values for x in value.inputs)])
    fused = set()
    for value in values:
        if isinstance(value, Apply) and value.op in (ops.add, ops.subtract) and value.may_fuse:
            products = (x for x in value.inputs if applies(x, ops.multiply) and reads[x] == 1)
            fused.update([x for x in products if x.axes == value.axes][-1:])
    return fused


def _joined_axes(pass_: Pass) -> Axes:
    """Two last axes to loop over as one, because the very last is too short to vectorize.

    Values that vary over only one of them, such as the statistics of a channels-last group norm,
    are spread over both first. That pays if those values repeat along a long axis.
    """
    space = pass_.spaces[0]
    joined = space[-2:]
    views = [*pass_.loads, *(write.view for write in pass_.writes)]
    if (
        pass_.spaces[1:]
        or len(space) < 3
        or among(joined, pass_.cut)
        or not is_at_most(joined[1].size, machine.JOINED_BELOW - 1)
        or not isinstance(joined[0].size, int)
        or any(view.layout != view.axes for view in views)
    ):
        return ()
    partial = [value.axes for value in pass_.values if len(among(joined, value.axes)) == 1]
    repeats = estimate(volume(without(space[:-2], union(*partial))))
    return joined if repeats >= machine.JOINED_BELOW else ()


class Staging:
    """The structure of a pass: loops over the `rows` axes, and the stages within them."""

    def __init__(self, pass_: Pass, work: DType) -> None:
        self.pass_, self.work = pass_, work
        self.large = set(pass_.spaces)
        self.joined = _joined_axes(pass_)
        accumulated = {write.value for write in pass_.accumulations}
        self.kept = set[Value](v for v in pass_.values if isinstance(v, Reduction)) - accumulated
        self.rows = self._row_axes()
        # Rows that lie side by side in memory are themselves the lanes of each vector.
        self.rows_are_lanes = bool(self.rows) and self.rows[-1] is pass_.spaces[0][-1]
        self._keep_values()
        self.stages = self._group()

    def _row_axes(self) -> Axes:
        """The axes that all the work shares, and that every reduction in a block keeps."""
        pass_, space = self.pass_, self.pass_.spaces[0]
        if not any(value.space in self.large for value in self.kept):
            return ()
        crossed = {axis for v in self.kept if isinstance(v, Reduction) for axis in v.over}
        shared = set(space).intersection(*self.large, *(write.space for write in pass_.writes))
        rows: Axes = ()
        for index, axis in enumerate(without(space, self.joined)):
            is_leading = len(rows) == index
            is_outer = axis is not space[-1] if is_leading else axis in pass_.cut
            if is_outer and axis in shared - crossed:
                rows += (axis,)
        return rows

    def _cost_of_load(self, load: Load, is_spread: bool) -> int:
        """0 if it is as cheap to load again as from scratch."""
        view = load.view
        if not load.axes or (is_spread and among(load.axes, self.rows)):
            return 0
        stride = dict(zip(view.layout, view.strides, strict=True))[load.axes[-1]]
        if stride not in (0, 1):
            return machine.GATHER_COST
        is_converted = not load.is_bool and load.dtype != self.work
        return int(is_spread and (is_converted or self._is_worth_aligning(load)))

    def _is_worth_aligning(self, parameter: Load) -> bool:
        """A vector that spans two cache lines costs two loads, and each row loads it again."""
        axes, cut = parameter.axes, self.pass_.cut
        repeats = axes[-1] is self.pass_.spaces[0][-1] and cut and not among(axes, cut)
        return bool(repeats) and estimate(volume(axes)) in machine.ALIGNED_ROWS

    def _readers(self) -> dict[Value, list[tuple[Axes, int]]]:
        """The space and the stage of each use of a value. The writes have stage -1."""
        pass_, readers = self.pass_, defaultdict(list)
        last = {write.value for write in pass_.accumulations}
        for write in pass_.stores:
            readers[write.value].append((write.space, -1))
        for value in reversed(pass_.values):
            if isinstance(value, Reduction):
                stages = {-1 if value in last else pass_.stages[value] - 1}
            else:  # it is computed wherever it is used; the first and last of those will do
                stages = {choose(stage for _, stage in readers[value]) for choose in (min, max)}
            for operand in set(value.inputs):
                readers[operand] += [(value.space, stage) for stage in stages]
        return readers

    def _keep_values(self) -> None:
        pass_, readers = self.pass_, self._readers()
        uses = Counter(x for value in pass_.values for x in set(value.inputs))
        uses.update(write.value for write in pass_.stores)
        cost: dict[Value, int] = defaultdict(int)
        streams: dict[Value, set[Value]] = defaultdict(set)  # up to two large arrays that it reads
        for value in pass_.values:
            is_spread = any(space != value.axes for space, _ in readers[value])
            if isinstance(value, Load):
                own = self._cost_of_load(value, is_spread)
                streams[value] = {value} if value.axes in self.large else set()
            else:
                is_computed = value.inputs and not isinstance(value, Reduction | Statistic)
                own = machine.COSTS.get(op_name(value), 1) if is_computed else 0
            if not own:
                continue
            total = own + sum(cost[x] for x in set(value.inputs))
            read = streams[value].union(*(streams[x] for x in value.inputs))
            row = without(value.axes, self.rows)
            # One kept row takes less of the fastest cache than the rows that it is made from.
            spares_cache = len(read) > 1 and is_at_most(volume(row), machine.KEPT_ROW)
            is_reused = uses[value] > 1 and len({stage for _, stage in readers[value]}) > 1
            is_reused = is_reused and not among(row, pass_.cut)
            if is_spread or (is_reused and (total > machine.WORTH_KEEPING or spares_cache)):
                self.kept.add(value)
                streams[value] = set()
            else:
                cost[value] = min(total, machine.WORTH_KEEPING)
                streams[value] = set(islice(read, 2))

    def _group(self) -> list[Stage]:
        """Each kept value in the earliest stage that can have it, and the writes in the last."""
        ready: dict[Value, int] = {}  # the first turn at which a value can be computed or read
        depth: dict[Value, int] = {}
        stages: dict[tuple[int, int, Axes], Stage] = {}
        for value in self.pass_.values:
            own = (self.rows.index(axis) + 1 for axis in among(self.rows, value.space))
            depth[value] = max([0, *own, *(depth[x] for x in value.inputs)])
            turn = max((ready[x] + self._is_read_back(x, value) for x in value.inputs), default=0)
            ready[value] = turn + isinstance(value, Reduction)
            if value in self.kept:
                key = depth[value], turn, value.space
                stages.setdefault(key, Stage(value.space, depth[value])).keeps.append(value)
        end = 2 * len(ready)
        for write in self.pass_.writes:
            key = len(self.rows), end + (write.space in self.large), write.space
            stages.setdefault(key, Stage(write.space, len(self.rows))).writes.append(write)
        return [stages[key] for key in sorted(stages, key=lambda key: key[:2])]

    def _is_read_back(self, x: Value, reader: Value) -> bool:
        return x in self.kept and not isinstance(x, Reduction) and x.axes != reader.space

    def needs(self, stage: Stage) -> list[Value]:
        """What a stage computes or reads, in order, short of the reductions that it makes."""
        made, keeps = set(stage.reductions), set(stage.keeps)
        targets = [*stage.keeps, *(write.value for write in stage.writes)]
        roots = [x for value in targets for x in (value.inputs if value in made else [value])]
        found = walk(roots, stop=lambda value: value in self.kept and value not in keeps)
        return [value for value in found if not isinstance(value, Moments)]
