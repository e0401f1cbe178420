"""Spell one block of a pass as a function of nested loops, for Numba."""

from normc_codegen.loop_body import Job
from normc_codegen.loop_frame import Frame
from normc_codegen.loop_totals import COLUMN_RUN, RUN, Total
from normc_codegen.loop_values import Scalars
from normc_codegen.schedule.axes import Axes, Axis, estimate, is_at_most, volume, without
from normc_codegen.schedule.plan import STARTS, Pass, Value
from normc_codegen.sweeps import STATISTICS, Sweep
from normc_codegen.targets.numpy.entry import Context
from normc_codegen.targets.numpy.source import Expression, indent, number, wrapped
from normc_ir.core.sizes import factor_of
from normc_ir.core.types import f32

_TILE = 3072  # elements; each stage covers this many before the next begins
_JAMMED = 8  # rows
_JAMMED_RUN = 256  # the rows of a short sum, which then has few additions in a row
_SHORT_ROW = 512
_STACK_BYTES = 2**16  # for aligned copies of parameters
_SHORTEST_ALIGNED = 64  # a shorter parameter stays in registers


class LoopWriter:
    """Writes the function. It takes the pass's parameters, then an array for each total."""

    def __init__(self, context: Context, step: Pass, fused: set[Value]) -> None:
        self.frame = Frame(context, step, fused)
        self.nest = self.frame.nest
        self.next_row = self.frame.scope.claim("ahead")

    def function(self, name: str) -> str:
        frame, step = self.frame, self.frame.step
        for write in step.accumulations:
            start = "{}.fill({})" if write.view.axes else "{}[()] = {}"
            frame.setup.append(
                start.format(frame.totals[write.value], number(STARTS[write.value.op]).text)
            )
        self.align_parameters()
        self.choose_tile()
        self.outer_loops(0)
        body = [*frame.setup, *frame.lines]
        if frame.context.schedule.work == f32:
            body = ["left_range()  # clears the flags", *body, "return left_range()"]
        else:
            body.append("return False")
        header = wrapped(f"def {name}", [*frame.parameters.names, *frame.totals.values()], ":", 0)
        return "\n".join([*header, *indent([*frame.parameters.docstring(frame.context), *body])])

    def align_parameters(self) -> None:
        """A vector that spans two cache lines costs two loads, and each row loads these again."""
        frame, step = self.frame, self.frame.step
        space, room = step.spaces[0], _STACK_BYTES
        data = next(
            (name for view, name in frame.parameters.arrays.items() if view.axes == space), None
        )
        for value in filter(self.nest.repeats_in_each_row, frame.parameters.inputs):
            name, size = frame.parameters.inputs[value], volume(value.axes)
            if data and isinstance(size, int) and size > _SHORTEST_ALIGNED:
                room -= size * value.detail.storage.type.dtype.dtype.itemsize
                if room >= 0:
                    frame.setup.append(f"{name} = aligned_copy({name}, {size}, {data})")

    def choose_tile(self) -> None:
        """Short rows go a tile at a time, so that their roots and quotients vectorize too."""
        frame, outer = self.frame, self.nest.outer
        row = max(
            (without(space, outer) for space in frame.step.spaces),
            key=lambda a: estimate(volume(a)),
        )
        if outer and is_at_most(factor_of(size := volume(row)), _SHORT_ROW):
            if isinstance(size, int):  # whole vectors of rows, where that is about as many
                height: int | str = (_TILE // size + 4) // 32 * 32 or _TILE // size
            else:
                height = f"{_TILE} // ({frame.length(*row)} + 1) + 1"
            frame.use_tiles(outer[-1], str(height))

    def outer_loops(self, depth: int) -> None:
        frame, outer = self.frame, self.nest.outer
        for sweep in self.nest.sweeps:
            if sweep.depth == depth:
                self.sweep(sweep)
        if depth == len(outer):
            return
        axis, tile = outer[depth], frame.tile
        if not (tile and axis is tile.axis):
            with frame.block(frame.loop(axis)):
                self.outer_loops(depth + 1)
            return
        with frame.block(f"for {tile.first} in range(0, {frame.length(axis)}, {tile.height}):"):
            frame.line(f"{tile.rows} = min({tile.height}, {frame.length(axis)} - {tile.first})")
            self.outer_loops(depth + 1)

    def at_start(self, sweep: Sweep, unless: str = "") -> list[str]:
        """The header under which a sweep runs that is otherwise done a row ahead."""
        if sweep is not self.nest.ahead:
            return []
        first = self.frame.tile.first if self.frame.tile else self.frame.index[self.nest.outer[-1]]
        return [f"if {unless}{first} == 0:  # later rows are read while earlier ones are written"]

    def sweep(self, sweep: Sweep) -> None:
        frame, ahead = self.frame, self.nest.ahead
        if sweep.keeps and sweep.keeps[0].op == "moments":
            self.moments(sweep)
            return
        jobs = [Job(frame, sweep)]
        if ahead and sweep is self.nest.sweeps[-1]:
            jobs.append(Job(frame, ahead, {self.nest.outer[-1]: self.next_row}))
        with frame.block(*self.at_start(sweep)):
            self.loop_nest(jobs)

    def loop_nest(self, jobs: list[Job]) -> None:
        frame, space = self.frame, jobs[0].sweep.space
        totals = [total for job in jobs for total in job.totals]
        frame.forget_locals()
        for total in totals:
            total.begin()
        if joined := bool(self.nest.run) and space == frame.step.spaces[0]:
            jobs[0].scalars.spread_over_run()
        frame.joined = joined
        self.level(jobs, frame.unbound(space))
        for axis in self.nest.outer:
            if not frame.is_tiled(axis):
                self.flush(totals, axis)
        frame.joined = False
        for total in totals:
            total.end()

    def level(self, jobs: list[Job], axes: Axes) -> None:
        frame, outer = self.frame, self.nest.outer
        is_row = jobs[1:] and axes == without(jobs[0].sweep.space, outer)
        if not axes:
            for job in jobs:
                job.prefetch()
        jobs[0].scalars.bind(axes)
        pivot = self.look_ahead(jobs[1]) if is_row else None
        if jobs[1:] and not (axes and axes[0] in outer):
            jobs[1].scalars.bind(axes)
        if not axes:
            # Loads go first: one after a store at the same place in another page would wait for it.
            for job in reversed(jobs):
                job.finish()
        elif self.is_worth_jamming(jobs, axes):
            self.jammed(jobs[0], axes)
        elif len(axes) > 1 + frame.joined:
            with frame.block(frame.loop(axes[0])):
                self.level(jobs, axes[1:])
                self.flush([total for job in jobs for total in job.totals], axes[0])
        else:
            self.innermost(jobs, axes)
        if pivot:
            (moments,) = jobs[1].sweep.keeps
            frame.line(f"{frame.slot(moments, 'pivot', moments.axes)} = {pivot}")

    def is_worth_jamming(self, jobs: list[Job], axes: Axes) -> bool:
        """Whether the sweep only reduces down columns, and so is held up by storing its totals."""
        sweep, totals = jobs[0].sweep, jobs[0].totals
        return (
            len(axes) == 2 + self.frame.joined
            and len(sweep.keeps) + len(sweep.writes) == len(sweep.reductions)
            and all(total.down_axis is axes[0] for total in totals)
            and axes[0] not in self.nest.outer
            and not is_at_most(axes[0].size, COLUMN_RUN - 1)
        )

    def jammed(self, job: Job, axes: Axes) -> None:
        """Take several rows inside the innermost loop, and the last few rows one at a time."""
        frame, rows = self.frame, self.frame.length(axes[0])
        top, row = frame.local("top"), frame.index[axes[0]]
        known = dict(job.scalars.spelled), dict(job.scalars.statistics)
        with frame.block(f"for {top} in range(0, {rows} - {_JAMMED - 1}, {_JAMMED}):"):
            with frame.innermost(axes[1:]):
                job.scalars.bind(axes[:1])
                for total in job.totals:
                    total.open_rows()
                with frame.block(f"for {(below := frame.local('below'))} in range({_JAMMED}):"):
                    frame.line(f"{row} = np.uintp({top} + {below})")
                    self.level([job], ())
                for total in job.totals:
                    total.close_rows()
            self.flush(job.totals, axes[0], f"{top} + {_JAMMED}", _JAMMED_RUN)
        job.scalars.spelled, job.scalars.statistics = known
        with frame.block(f"for {row} in range({rows} - {rows} % {_JAMMED}, {rows}):"):
            self.level([job], axes[1:])
            self.flush(job.totals, axes[0])

    def look_ahead(self, job: Job) -> str | None:
        """Choose the row to read ahead and, for moments, its pivot."""
        frame, axis = self.frame, self.nest.outer[-1]
        frame.line(f"{self.next_row} = np.uintp(min({frame.row_ahead}, {frame.length(axis)} - 1))")
        if (moments := job.sweep.keeps[0]).op != "moments":
            return None
        pivot = self.sample(job.sweep, job.scalars.instead)
        job.scalars.statistics[moments, "pivot"] = Expression(pivot)
        return pivot

    def flush(self, totals: list[Total], axis: Axis, done: str = "", run: int = COLUMN_RUN) -> None:
        frame = self.frame
        if due := [total for total in totals if total.run_axis is axis]:
            done = done or f"{frame.index[axis]} + 1"
            with frame.block(f"if ({done}) % {run} == 0 or {done} == {frame.length(axis)}:"):
                for total in due:
                    total.flush(axis)

    def innermost(self, jobs: list[Job], axes: Axes) -> None:
        frame, totals = self.frame, [total for job in jobs for total in job.totals]
        runs, span = [], ""
        if any(t.along_rows and t.op == "sum" for t in totals) and not is_at_most(
            volume(axes), RUN
        ):
            start, length = frame.local("start"), frame.length(*axes)
            runs = [f"for {start} in range(0, {length}, {RUN}):"]
            span = f"{start}, min({start} + {RUN}, {length})"
        with frame.block(*runs):
            for total in totals:
                total.open_row()
            with frame.innermost(axes, span):
                self.level(jobs, ())
            for total in totals:
                total.close_row()

    def sample(self, sweep: Sweep, instead: dict[Axis, str] | None = None) -> str:
        """A pivot for moments: the mean of four elements."""
        frame, (moments,) = self.frame, sweep.keeps
        sampled = max(moments.detail, key=lambda axis: estimate(axis.size))
        pivot, quarter = frame.local("sample"), frame.local("quarter")
        count = (
            "4"
            if isinstance(volume(moments.detail), int)
            else f"4 if {frame.count(moments.detail)} else 0"
        )
        frame.line(f"{pivot} = real(0)")
        with frame.block(f"for {quarter} in range({count}):"):
            for axis in moments.detail:
                place = f"{quarter} * {frame.count((axis,))} // 4" if axis is sampled else "0"
                frame.line(f"{frame.index[axis]} = {place}")
            scalars = Scalars(frame, sweep, instead)
            scalars.bind(())
            frame.line(f"{pivot} += {scalars.spelled[moments.inputs[0]].text}")
        frame.line(f"{pivot} /= real(4)")
        return pivot

    def moments(self, sweep: Sweep) -> None:
        """Sum around a pivot, and again if it proves far from the mean, which is rare."""
        frame, moments = self.frame, sweep.keeps[0]
        pivot, drift, variance = (frame.slot(moments, role, moments.axes) for role in STATISTICS)
        frame.forget_locals()
        with frame.block(*self.at_start(sweep), *frame.loops(moments.axes)):
            frame.line(f"{pivot} = {self.sample(sweep)}")
        attempt, again = frame.scope.claim("attempt"), frame.scope.claim("again")
        with frame.block(f"for {attempt} in range(3):"):
            with frame.block(*self.at_start(sweep, f"{attempt} or ")):
                self.loop_nest([Job(frame, sweep)])
            frame.line(f"{again} = False")
            with frame.elementwise(moments.axes):
                sums, far = [pivot, drift, variance], frame.local("far")
                count = f"real({frame.count(moments.detail)})"
                frame.call(f"{', '.join(sums)}, {far} = spread", *sums, count, f"{attempt} < 2")
                frame.line(f"{again} |= {f'lane_any({far})' if frame.lane else far}")
            with frame.block(f"if not {again}:"):
                frame.line("break")
