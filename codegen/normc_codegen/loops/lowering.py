"""Lower passes to plain loops, which `transforms` then makes fast."""

import math
from collections.abc import Collection, Sequence, Set

import attrs

from normc_codegen.loops.attempts import Work
from normc_codegen.loops.blocks import Grid, Symbols, cut_into_blocks
from normc_codegen.loops.expressions import (
    TRUE,
    Buffer,
    Expr,
    Type,
    equal,
    index_variable,
    length,
    whole,
)
from normc_codegen.loops.moments import Statistics, end_round, move_pivots
from normc_codegen.loops.nests import Nest, Place, Scope, copy, fill
from normc_codegen.loops.statements import (
    Accumulate,
    Allocate,
    Fail,
    Failure,
    For,
    If,
    Parallel,
    Program,
    Statement,
    Store,
)
from normc_codegen.schedule.axes import Axis, among, volume, without
from normc_codegen.schedule.plan import Pass, Schedule, Settling, Write
from normc_codegen.schedule.storage import Role, Storage, View
from normc_codegen.schedule.values import Value
from normc_codegen.schedule.variance import ROUNDS
from normc_ir.passes.preconditions import eps_inputs


def _buffer(storage: Storage) -> Buffer:
    return Buffer(storage.name, Type(storage.type.dtype.name), storage.type.shape, storage.strides)


def symbols_for(schedule: Schedule, arrays: Sequence[Storage]) -> tuple[str, ...]:
    """The sizes and strides that a call must give to a program on these arrays."""
    sizes = (source.symbol for source in schedule.graph.size_sources)
    return *sizes, *(symbol for storage in arrays for symbol in storage.stride_symbols.values())


class _Lowering:
    def __init__(
        self,
        schedule: Schedule,
        arrays: Sequence[Storage],
        fused: Set[Value],
        overwritten: Collection[Storage],
        has_fallback: bool,
    ) -> None:
        self.schedule, self.overwritten, self.has_fallback = schedule, overwritten, has_fallback
        self.work = Type(schedule.work.name)
        self.buffers = {storage: _buffer(storage) for storage in arrays}
        self.fused = fused
        self.symbols = Symbols()
        self.grids: dict[object, Grid] = {}
        self.body: list[Statement] = []

    def check_eps(self) -> None:
        for index in eps_inputs(self.schedule.graph):
            if buffer := self.buffers.get(self.schedule.inputs[index]):
                eps = buffer.at(*[whole(0)] * len(buffer.shape)).to(Type.f64)
                self.body.append(
                    If((Fail(Failure.BAD_EPS),), ~((eps >= 0) & (eps < math.inf)), True)
                )

    def place(self, view: View, is_stream: bool = False) -> Place:
        if view.storage not in self.buffers:
            self.buffers[view.storage] = _buffer(view.storage)
            self.body.append(Allocate(self.buffers[view.storage]))
        base = self.buffers[view.storage]
        return Place(
            Buffer(base.name, base.type, view.shape, view.strides, base, is_stream), view.layout
        )

    def add(self, pass_: Pass) -> None:
        alike = (
            pass_.cut,
            *pass_.spaces,
            None,
            *((w.space, w.view.axes) for w in pass_.accumulations),
        )
        if alike not in self.grids:
            self.grids[alike] = cut_into_blocks(pass_, self.symbols)
        grid, settling = self.grids[alike], pass_.settling
        statements = self.settle(pass_, settling, grid) if settling else self.run(pass_, grid, {})
        self.body += statements

    def run(self, pass_: Pass, grid: Grid, extents: dict[Axis, Expr]) -> list[Statement]:
        number, body = index_variable("block"), list[Statement]()
        numbers, spans = grid.locate(number, extents, body)
        scope = Scope(spans)
        views = dict.fromkeys([*pass_.loads, *(write.view for write in pass_.writes)])
        streams = set(pass_.spaces if pass_.cut else ())
        places = {view: self.place(view, view.axes in streams) for view in views}
        if any(write.view.storage.role is Role.OUTPUT for write in pass_.stores):
            for view in pass_.loads:
                if view.storage in self.overwritten:  # a later sweep, or a redo, still needs it
                    source = places[view]
                    places[view] = scope.scratch(
                        source.buffer.name, source.buffer.type, view.axes, body
                    )
                    body.append(copy(scope, source, places[view]))
        merges = []
        for write in pass_.accumulations:
            places[write.view], merge = self.parts(write, places[write.view], grid, numbers)
            merges.append(merge)
        work = Work(self.schedule, pass_, scope, places, self.fused).body(self.has_fallback)
        return [Parallel((*body, *work), number, grid.size), *merges]

    def parts(
        self, write: Write, total: Place, grid: Grid, numbers: dict[Axis, Expr]
    ) -> tuple[Place, Statement]:
        """A block's own part of a total, and the sweep that merges all the parts in order."""
        shared = without(tuple(grid.counts), total.axes)
        blocks = tuple(Axis(axis.position, grid.counts[axis]) for axis in shared)
        shape = (*(axis.size for axis in blocks), *total.buffer.shape)
        parts, merged = (
            Buffer(f"{total.buffer.name}_parts", Type.f64, shape),
            Buffer("merged", Type.f64),
        )
        self.body.append(Allocate(parts))
        nest = Nest(Scope(), total.axes)
        inside = nest.scope.inside(*blocks)
        adding: Statement = Accumulate(
            merged.at(), write.merge, inside.at(Place(parts, blocks + total.axes))
        )
        for axis in reversed(blocks):
            adding = inside.loop(axis, [adding])
        nest.before[-1] += Allocate(merged, write.merge), adding
        nest.store(total, merged.at())
        return Place(
            parts, total.axes, leading=tuple(numbers[axis] for axis in shared)
        ), nest.sweep()

    def settle(self, pass_: Pass, settling: Settling, grid: Grid) -> list[Statement]:
        """The first round covers a sample, which spares data with a large mean a second trip."""
        view = pass_.writes[0].view
        storages = settling.pivot, settling.drift, settling.variance
        statistics = Statistics(*(self.place(attrs.evolve(view, storage=s)) for s in storages))
        number, again, scope = index_variable("round"), Buffer("again", Type.bool), Scope()
        extents = grid.extents(settling.axes, equal(number, 0))
        count = length(volume(without(settling.axes, pass_.cut)))
        for axis in among(settling.axes, pass_.cut):
            count *= grid.covered(axis, extents[axis])
        round_ = (
            If((move_pivots(scope, statistics, self.work, equal(number, 1)),), number > 0),
            *self.run(pass_, grid, extents),
            end_round(scope, statistics, count, again),
        )
        rounds = For((If(round_, (number < 2) | again.at()),), number, whole(0), whole(ROUNDS))
        start = Store(again.at(), TRUE)
        return [fill(scope, statistics.pivot, 0.0), Allocate(again), start, rounds]


def lower(
    schedule: Schedule,
    passes: Sequence[Pass],
    arrays: Sequence[Storage],
    fused: Set[Value] = frozenset(),
    overwritten: Collection[Storage] = (),
    has_fallback: bool = True,
) -> Program:
    """A program that runs `passes` on `arrays`, and allocates any other storage that they use.

    `fused` has the `fused_products` of the whole plan, of which these passes may be a part.
    An `overwritten` input may be the same memory as an output. Without a fallback, the program is
    half the size, and fails where it would have redone some rows.
    """
    lowering = _Lowering(schedule, arrays, fused, overwritten, has_fallback)
    lowering.check_eps()
    for pass_ in passes:
        lowering.add(pass_)
    return Program(
        schedule.graph.name,
        tuple(lowering.buffers[storage] for storage in arrays),
        symbols_for(schedule, arrays),
        (*lowering.symbols.definitions, *lowering.body),
    )
