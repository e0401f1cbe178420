"""Cut a pass into blocks. They depend on the sizes alone, so that threads change no bit."""

import itertools
from collections.abc import Sequence

import attrs

from normc_codegen import machine
from normc_codegen.loops.expressions import (
    Expr,
    Length,
    Type,
    divided_up,
    index_variable,
    length,
    literal_of,
    maximum,
    minimum,
    where,
    whole,
)
from normc_codegen.loops.nests import Span
from normc_codegen.loops.statements import Let, Statement
from normc_codegen.schedule.axes import Axes, Axis, estimate, volume, without
from normc_codegen.schedule.plan import Pass
from normc_codegen.schedule.variance import sample_extent
from normc_ir.core.sizes import Dim, Size


class Symbols:
    """The sizes that a program works out before it starts."""

    def __init__(self) -> None:
        self.definitions: list[Statement] = []

    def define(self, hint: str, value: Expr) -> Dim:
        if (literal := literal_of(value)) is not None:
            return literal
        if isinstance(value, Length):
            return value.dim
        # A graph's own sizes have no dot in their names.
        symbol = Size(1, (f"{hint}.{len(self.definitions)}",))
        self.definitions.append(Let(Length(Type.i64, 1, symbol), value))
        return symbol


@attrs.frozen
class Grid:
    """Along each cut axis there are `counts` blocks of `steps` indices, the last perhaps short."""

    counts: dict[Axis, Dim]
    steps: dict[Axis, Dim]

    @property
    def size(self) -> Expr:
        size: Expr = whole(1)
        for count in self.counts.values():
            size *= length(count)
        return size

    def extents(self, sampled: Axes, is_sample: Expr) -> dict[Axis, Expr]:
        """How much a block covers, if a sample leaves out most of the `sampled` axes."""
        steps = list(map(length, self.steps.values()))
        reduced = [n for n, axis in enumerate(self.steps) if axis in sampled]
        sample = sample_extent(steps, reduced, lambda a, b: maximum(a, whole(b)))
        return {
            axis: step if part is step else where(is_sample, minimum(part, step), step)
            for axis, step, part in zip(self.steps, steps, sample, strict=True)
        }

    def covered(self, axis: Axis, extent: Expr) -> Expr:
        """How many indices all the blocks cover."""
        others = length(self.counts[axis]) - 1
        return others * extent + minimum(
            extent, length(axis.size) - others * length(self.steps[axis])
        )

    def locate(
        self, block: Expr, extents: dict[Axis, Expr], body: list[Statement]
    ) -> tuple[dict[Axis, Expr], dict[Axis, Span]]:
        """A block's number along each axis, and the span that it covers."""

        def let(name: str, value: Expr) -> Expr:
            if literal_of(value) is not None:
                return value
            body.append(Let(variable := index_variable(name), value))
            return variable

        numbers, spans = {}, {}
        for axis, count in reversed(self.counts.items()):
            numbers[axis], block = (
                let(f"{axis}_block", block % length(count)),
                block // length(count),
            )
            start = let(f"{axis}_start", numbers[axis] * length(self.steps[axis]))
            end = start + extents.get(axis, length(self.steps[axis]))
            spans[axis] = Span(
                start, let(f"{axis}_stop", minimum(end, length(axis.size))), self.steps[axis]
            )
        return numbers, spans


def _most_parts(elements: Expr, totals: Sequence[Dim]) -> Expr:
    """How many blocks may add to the same total. Each needs its own part, to be merged later."""
    terms = elements // maximum(sum(map(length, totals), whole(0)), 1)
    pairs = minimum(terms // (2 * machine.TERMS_PER_PART), machine.MOST_PARTS // 2)
    return maximum(maximum(2 * pairs, minimum(terms // 8, 2)), 1)


def _wanted(elements: Expr) -> Expr:
    """How many blocks suit this much work: an even number, which two threads share best."""
    size = minimum(
        maximum(elements // machine.BLOCKS, machine.SMALLEST_BLOCK), machine.LARGEST_BLOCK
    )
    pairs = maximum(elements // (2 * size), minimum(elements // machine.SHARED_FROM, 1))
    return maximum(2 * pairs, 1)


def _batch_axes(pass_: Pass) -> Axes:
    """The leading cut axes that tell long rows apart, if the pass sums along such rows."""
    totals = [
        write.view.axes
        for write in pass_.accumulations
        if write.view.axes[:1] == pass_.cut[:1] and without(pass_.cut, write.view.axes)
    ]
    kept = itertools.takewhile(lambda axis: all(axis in axes for axes in totals), pass_.cut)
    return tuple(kept) if totals else ()


def _cut(grid: Grid, pass_: Pass, axes: Axes, batch: Axes, symbols: Symbols) -> None:
    """Add `axes` to the grid, as if the `batch` axes did not exist."""
    space = max(pass_.spaces, key=lambda space: estimate(volume(space)))
    elements = length(volume(without(space, batch)))
    totals = [w for w in pass_.accumulations if not without(batch, w.view.axes)]
    shared = {axis for write in totals for axis in without(write.space, write.view.axes)}
    parts = _most_parts(elements, [volume(without(w.view.axes, batch)) for w in totals])
    wanted = (
        maximum(divided_up(_wanted(elements), grid.size), 1) if grid.counts else _wanted(elements)
    )
    wanted = length(symbols.define("wanted", wanted))
    for axis in axes:
        granule = machine.STRIP if axis is space[-1] else 1
        pieces = minimum(wanted, parts) if axis in shared else wanted
        pieces = length(symbols.define("pieces", pieces))
        step = maximum(divided_up(length(axis.size), pieces * granule), 1) * granule
        grid.steps[axis] = symbols.define("step", step)
        count = maximum(divided_up(length(axis.size), length(grid.steps[axis])), 1)
        grid.counts[axis] = symbols.define("blocks", count)
        count = length(grid.counts[axis])
        if axis is not axes[-1]:
            wanted = length(symbols.define("wanted", maximum(divided_up(wanted, count), 1)))
            parts = maximum(parts // count, 1) if axis in shared else parts


def cut_into_blocks(pass_: Pass, symbols: Symbols) -> Grid:
    """A long row is cut the same way in any batch, so that its sums keep their order."""
    grid, batch = Grid({}, {}), _batch_axes(pass_)
    _cut(grid, pass_, without(pass_.cut, batch), batch, symbols)
    if batch:
        _cut(grid, pass_, batch, (), symbols)
    return Grid(*({axis: x[axis] for axis in pass_.cut} for x in (grid.counts, grid.steps)))
