"""Spell a reduction inside a loop nest, so that it vectorizes and stays accurate."""

from normc_codegen.loop_frame import Frame, literal
from normc_codegen.schedule.axes import Axes, Axis, among, is_at_most, union, without
from normc_codegen.schedule.plan import STARTS, Value
from normc_codegen.targets.numpy.source import Expression, call, number, operator
from normc_ir.core.types import f64

RUN = 4096  # the most terms that a sum along a row takes before it moves to float64
COLUMN_RUN = 64  # the same down a column, where no vector lanes share the terms


class Total:
    """The sweep calls `begin`, then `open_row`, `add` and `close_row` for each row, then `end`."""

    def __init__(self, frame: Frame, value: Value, name: str) -> None:
        self.frame, self.value, self.name = frame, value, name
        self.op = "sum" if value.op == "moments" else value.op
        run, last = frame.nest.run, value.space[-1]
        is_split = value.space[-2:] == run and len(among(run, value.axes)) == 1
        # The axes that the innermost loop keeps apart. Those of a joined run merge afterwards.
        self.columns = union(value.axes, run) if is_split else value.axes
        self.along_rows = last not in self.columns
        self.is_accumulated = value in frame.totals
        self.is_direct = (
            value.detail == (last,)
            and self.along_rows
            and is_at_most(last.size, RUN)
            and not self.is_accumulated
        )
        self.is_gathered = is_split or not (self.is_direct or self.is_accumulated)
        self.so_far = ""

    @property
    def result(self) -> str:
        if self.is_accumulated:
            return self.frame.element(self.frame.totals[self.value], self.value.axes)
        return self.frame.slot(self.value, self.name, self.value.axes)

    @property
    def gathered(self) -> str:
        """Where the terms go while the sweep runs."""
        if not self.is_gathered:
            return self.result
        return self.frame.slot(self.value, f"{self.name}_wide", self.columns, "np.float64")

    @property
    def down_axis(self) -> Axis | None:
        """The axis of the rows, for a total down columns."""
        summed = without(self.value.space, self.columns)
        if self.along_rows or not summed:
            return None
        return None if among(self._below(summed[-1]), self.frame.nest.outer) else summed[-1]

    @property
    def run_axis(self) -> Axis | None:
        """The axis along which a float32 sum down columns is taken in short runs, if any."""
        is_narrow_sum = self.op == "sum" and self.frame.context.schedule.work != f64
        return self.down_axis if is_narrow_sum else None

    def _below(self, axis: Axis) -> Axes:
        return self.value.space[self.value.space.index(axis) + 1 :]

    def _run(self, axis: Axis) -> str:
        return self.frame.slot(self.value, f"{self.name}_run", self._below(axis))

    def _merge(self, target: str, *factors: Expression) -> None:
        frame, total = self.frame, Expression(target)
        if self.op != "sum":
            merged = call(f"{self.op}imum", total, *factors)
        elif factors[1:]:
            merged = call("fma", *factors, total)
        else:
            merged = operator("+", total, *factors)
        if (
            self.op == "sum"
            and target == self.so_far
            and self.along_rows
            and frame.has_short_vector
        ):
            frame.call(f"{target} = within", frame.lane, merged.text, target)
        elif self.op == "sum" and not factors[1:]:
            frame.line(f"{target} += {factors[0].text}")
        else:
            frame.line(f"{target} = {merged.text}")

    def begin(self) -> None:
        if self.is_gathered:
            with self.frame.elementwise(self.columns):
                self.frame.line(f"{self.gathered} = np.float64({number(STARTS[self.op]).text})")

    def open_row(self) -> None:
        if self.along_rows:
            self.open_rows()

    def open_rows(self) -> None:
        """Start to gather terms in a variable: those of a row, or of a few rows of one column."""
        self.so_far = self.frame.local(f"{self.name}_so_far")
        self.frame.line(f"{self.so_far} = {literal(STARTS[self.op]).text}")

    def close_rows(self) -> None:
        term, self.so_far = self.so_far, ""
        self.add(Expression(term))

    def add(self, *factors: Expression) -> None:
        if self.so_far:
            self._merge(self.so_far, *factors)
        else:
            self._merge(self._run(self.run_axis) if self.run_axis else self.gathered, *factors)

    def close_row(self) -> None:
        row = f"lane_{self.op}({self.so_far})"
        if self.is_direct:
            self.frame.line(f"{self.result} = {row}")
        elif self.along_rows:
            self._merge(self.gathered, Expression(row))

    def flush(self, axis: Axis) -> None:
        array, _, index = self.gathered.partition("[")
        leading = ", ".join(index[:-1].split(", ")[: -len(self._below(axis))])
        run = self._run(axis).partition("[")[0]
        self.frame.line(
            f"flush({run}, {array}[{leading}])" if leading else f"flush({run}, {array})"
        )

    def end(self) -> None:
        if not self.is_gathered:
            return
        frame = self.frame
        is_split = self.columns != self.value.axes
        with (
            frame.block(*frame.loops(self.value.axes))
            if is_split
            else frame.elementwise(self.columns)
        ):
            result = self.gathered
            if is_split:
                result = frame.local(f"{self.name}_merged")
                frame.line(f"{result} = np.float64({number(STARTS[self.op]).text})")
                with frame.block(*frame.loops(without(self.columns, self.value.axes))):
                    self._merge(result, Expression(self.gathered))
            if self.is_accumulated:
                self._merge(self.result, Expression(result))
            else:
                frame.line(f"{self.result} = real({result})")
