"""Spell the innermost statements of a sweep: what it fetches early, adds up and stores."""

from normc_codegen.loop_frame import Frame
from normc_codegen.loop_totals import Total
from normc_codegen.loop_values import Scalars, name_of, narrowed
from normc_codegen.schedule.axes import Axis
from normc_codegen.sweeps import Sweep
from normc_codegen.targets.numpy.source import operator, tuple_of

_PREFETCH_BYTES = 4096  # beyond the row ahead; twice as far in a sweep that only reads


class Job:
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
            total.add(*factors)
        for write in self.sweep.writes:
            if write.accumulates:
                continue
            array, view = frame.parameters.outputs[write.view], write.view
            result = narrowed(scalars.spelled[write.value], view.storage.type.dtype).text
            if frame.lane and frame.is_streamed(view):
                frame.call("write", array, tuple_of(frame.indices(view.axes)), result)
            else:
                frame.line(f"{frame.element(array, view.axes)} = {result}")

    def prefetch(self) -> None:
        """The processor's own prefetching keeps up with a plain copy, but not with sums."""
        frame = self.frame
        for value in self.scalars.values if frame.lane else ():
            if frame.nest.prefetcher.get(value) is self.sweep and frame.is_streamed(value.detail):
                # Past the last row lies the next block, which is also worth fetching.
                rows = {frame.nest.outer[-1]: frame.row_ahead} if self.scalars.instead else {}
                distance = _PREFETCH_BYTES * (1 if rows else 2)
                index = tuple_of(frame.indices(value.axes, rows))
                frame.call("prefetch", frame.parameters.inputs[value], index, str(distance))
