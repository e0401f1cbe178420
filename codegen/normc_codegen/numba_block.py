"""Spell one block of a pass as a function of nested scalar loops, for Numba."""

from normc_codegen.axes import Axes, Axis, estimate, is_at_most, volume, without
from normc_codegen.entry import Context
from normc_codegen.loop_frame import Frame, Tile, literal
from normc_codegen.loop_totals import COLUMN_RUN, RUN, Total
from normc_codegen.loop_values import Scalars, name_of, narrowed
from normc_codegen.schedule import STARTS, Pass
from normc_codegen.source import Expression, indent, number, operator, wrapped
from normc_codegen.sweeps import STATISTICS, Sweep
from normc_ir.sizes import factor_of
from normc_ir.types import f32

_TILE = 2048  # elements; each stage covers this many before the next begins
_JAMMED = 8  # rows
_SHORT_ROW = 512


class _Job:
    """A sweep's share of a loop nest. A nest has a second job when it also works a row ahead."""

    def __init__(self, frame: Frame, sweep: Sweep, instead: dict[Axis, str] | None = None) -> None:
        self.frame, self.sweep = frame, sweep
        self.scalars = Scalars(frame, sweep, instead)
        self.totals = [
            Total(frame, value, name)
            for value in sweep.reductions
            for name in (
                ("drift", "variance") if value.op == "moments" else [name_of(frame, value)]
            )
        ]

    def finish(self) -> None:
        """The innermost statements."""
        frame, scalars, offset = self.frame, self.scalars, None
        for total in self.totals:
            factors = [scalars.spelled[x] for x in total.value.inputs]
            if total.value.op == "moments":
                pivot = scalars.statistics[total.value, "pivot"]
                offset = offset or scalars.named("offset", operator("-", factors[0], pivot))
                factors = [offset] * (2 if total.name == "variance" else 1)
            total.add((operator("*", *factors) if factors[1:] else factors[0]).text)
        for write in self.sweep.writes:
            if not write.accumulates:
                target = frame.element(frame.parameters.outputs[write.view], write.view.axes)
                result = narrowed(scalars.spelled[write.value], write.view.storage.type.dtype)
                frame.line(f"{target} = {result.text}")


class LoopWriter:
    """Writes the function. It takes the pass's parameters, then an array for each total."""

    def __init__(self, context: Context, step: Pass) -> None:
        self.frame = Frame(context, step)
        self.nest = self.frame.nest
        self.next_row = self.frame.scope.claim("ahead")

    def function(self, name: str) -> str:
        frame, step = self.frame, self.frame.step
        for write in step.accumulations:
            start = "{}.fill({})" if write.view.axes else "{}[()] = {}"
            frame.setup.append(
                start.format(frame.totals[write.value], number(STARTS[write.value.op]).text)
            )
        self.choose_tile()
        self.outer_loops(0)
        body = [*frame.setup, *frame.lines]
        if frame.context.schedule.work == f32:
            body = ["left_range()  # clears the flags", *body, "return left_range()"]
        else:
            body.append("return False")
        header = wrapped(f"def {name}", [*frame.parameters.names, *frame.totals.values()], ":", 0)
        return "\n".join([*header, *indent([*frame.parameters.docstring(frame.context), *body])])

    def choose_tile(self) -> None:
        """Short rows go a tile at a time, so that their roots and quotients vectorize too."""
        frame, outer = self.frame, self.nest.outer
        row = max(
            (without(space, outer) for space in frame.step.spaces),
            key=lambda a: estimate(volume(a)),
        )
        if outer and is_at_most(factor_of(size := volume(row)), _SHORT_ROW):
            frame.tile = Tile(outer[-1], *map(frame.scope.claim, ("tile", "first", "end")))
            height = (
                _TILE // size
                if isinstance(size, int)
                else f"{_TILE} // ({frame.length(*row)} + 1) + 1"
            )
            frame.setup.append(f"{frame.tile.height} = {height}")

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
            frame.line(f"{tile.end} = min({tile.first} + {tile.height}, {frame.length(axis)})")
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
        jobs = [_Job(frame, sweep)]
        if ahead and sweep is self.nest.sweeps[-1]:
            jobs.append(_Job(frame, ahead, {self.nest.outer[-1]: self.next_row}))
        with frame.block(*self.at_start(sweep)):
            self.loop_nest(jobs)

    def loop_nest(self, jobs: list[_Job]) -> None:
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

    def level(self, jobs: list[_Job], axes: Axes) -> None:
        frame, outer = self.frame, self.nest.outer
        is_row = jobs[1:] and axes == without(jobs[0].sweep.space, outer)
        jobs[0].scalars.bind(axes)
        pivot = self.look_ahead(jobs[1]) if is_row else None
        if jobs[1:] and not (axes and axes[0] in outer):
            jobs[1].scalars.bind(axes)
        if not axes:
            for job in jobs:
                job.finish()
        elif self.is_worth_jamming(jobs, axes):
            self.jammed(jobs[0], axes)
        elif axes[0] in outer or len(axes) > 1 + frame.joined:
            with frame.block(frame.loop(axes[0])):
                self.level(jobs, axes[1:])
                self.flush([total for job in jobs for total in job.totals], axes[0])
        else:
            self.innermost(jobs, axes)
        if pivot:
            (moments,) = jobs[1].sweep.keeps
            frame.line(f"{frame.slot(moments, 'pivot', moments.axes)} = {pivot}")

    def is_worth_jamming(self, jobs: list[_Job], axes: Axes) -> bool:
        """Whether the sweep only sums down columns, and so is held up by storing its totals."""
        sweep, totals = jobs[0].sweep, jobs[0].totals
        return (
            len(axes) == 2 + self.frame.joined
            and len(sweep.keeps) + len(sweep.writes) == len(sweep.reductions)
            and all(total.run_axis is axes[0] for total in totals)
            and axes[0] not in self.nest.outer
            and not is_at_most(axes[0].size, COLUMN_RUN - 1)
        )

    def jammed(self, job: _Job, axes: Axes) -> None:
        """Take several rows inside the innermost loop, and the last few rows one at a time."""
        frame, rows = self.frame, self.frame.length(axes[0])
        top, row = frame.local("top"), frame.index[axes[0]]
        known = dict(job.scalars.spelled), dict(job.scalars.statistics)
        with frame.block(f"for {top} in range(0, {rows} - {_JAMMED - 1}, {_JAMMED}):"):
            with frame.block(f"for {frame.index[axes[-1]]} in range({frame.length(*axes[1:])}):"):
                job.scalars.bind(axes[:1])
                for total in job.totals:
                    total.open_rows()
                with frame.block(f"for {(below := frame.local('below'))} in range({_JAMMED}):"):
                    frame.line(f"{row} = np.uintp({top} + {below})")
                    self.level([job], ())
                for total in job.totals:
                    total.close_rows()
            self.flush(job.totals, axes[0], f"{top} + {_JAMMED}")
        job.scalars.spelled, job.scalars.statistics = known
        with frame.block(f"for {row} in range({rows} - {rows} % {_JAMMED}, {rows}):"):
            self.level([job], axes[1:])
            self.flush(job.totals, axes[0])

    def look_ahead(self, job: _Job) -> str | None:
        """Choose the row to read ahead and, for moments, its pivot."""
        frame, axis = self.frame, self.nest.outer[-1]
        distance = frame.tile.height if frame.tile else 1
        frame.line(
            f"{self.next_row} = min({frame.index[axis]} + {distance}, {frame.length(axis)} - 1)"
        )
        if (moments := job.sweep.keeps[0]).op != "moments":
            return None
        pivot = self.sample(job.sweep, job.scalars.instead)
        job.scalars.statistics[moments, "pivot"] = Expression(pivot)
        return pivot

    def flush(self, totals: list[Total], axis: Axis, done: str = "") -> None:
        frame = self.frame
        if due := [total for total in totals if total.run_axis is axis]:
            done = done or f"{frame.index[axis]} + 1"
            with frame.block(f"if ({done}) % {COLUMN_RUN} == 0 or {done} == {frame.length(axis)}:"):
                for total in due:
                    total.flush(axis)

    def innermost(self, jobs: list[_Job], axes: Axes) -> None:
        frame, totals = self.frame, [total for job in jobs for total in job.totals]
        runs, span = [], frame.length(*axes)
        if any(t.along_rows and t.op == "sum" for t in totals) and not is_at_most(
            volume(axes), RUN
        ):
            start = frame.local("start")
            runs, span = (
                [f"for {start} in range(0, {span}, {RUN}):"],
                f"*stretch({start}, {RUN}, {span})",
            )
        with frame.block(*runs):
            for total in totals:
                total.open_row()
            with frame.block(f"for {frame.index[axes[-1]]} in range({span}):"):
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
            share = operator("*", scalars.spelled[moments.inputs[0]], literal(0.25))
            frame.line(f"{pivot} += {share.text}")
        frame.line(f"{pivot} = {pivot} if np.isfinite({pivot}) else real(0)")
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
                self.loop_nest([_Job(frame, sweep)])
            frame.line(f"{again} = False")
            with frame.block(*frame.loops(moments.axes)):
                sums, far = f"{drift}, {variance}", frame.local("far")
                frame.line(f"{sums}, {far} = spread({sums}, real({frame.count(moments.detail)}))")
                frame.line(f"{pivot} += {drift} if {far} and {attempt} < 2 else real(0)")
                frame.line(f"{again} |= {far}")
            with frame.block(f"if not {again}:"):
                frame.line("break")
