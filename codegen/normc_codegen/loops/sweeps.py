"""Write the work of one block: loops over its rows, and a sweep for each stage."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence, Set

import attrs

from normc_codegen import machine
from normc_codegen.loops.expressions import (
    TRUE,
    Buffer,
    Const,
    Expr,
    Opcode,
    Type,
    apply,
    fma,
    index_variable,
    length,
    where,
    whole,
)
from normc_codegen.loops.moments import Statistics, end_round, move_pivots
from normc_codegen.loops.nests import Nest, Place, Scope, copy, fill
from normc_codegen.loops.stages import Stage, Staging
from normc_codegen.loops.statements import Accumulate, Allocate, For, If, Kind, Statement, Store
from normc_codegen.schedule.axes import Axes, among, is_at_most, union, volume, without
from normc_codegen.schedule.storage import View
from normc_codegen.schedule.values import (
    Apply,
    Center,
    Count,
    Indicator,
    Literal,
    Load,
    Merge,
    Moment,
    Moments,
    Reduction,
    Round,
    Statistic,
    Total,
    Value,
    isfinite,
    ldexp,
)
from normc_codegen.schedule.variance import ROUNDS
from normc_codegen.schedule.words import words_for
from normc_ir import ops
from normc_ir.core.node import OPS
from normc_ir.ops.composites import correct

# An elementwise op of the graph is the opcode of the same name.
OPCODES = {OPS[code.name]: code for code in Opcode if code.name in OPS}
OPCODES |= {correct: Opcode.subtract, ldexp: Opcode.scale, isfinite: Opcode.isfinite}


@attrs.frozen
class Block:
    """What the work of a block is written from, in any precision."""

    staging: Staging
    scope: Scope
    places: Mapping[View, Place]  # that of an accumulated view is the block's own part
    fused: Set[Value]
    names: Mapping[Value, str]
    verdicts: Sequence[Place] = ()  # of an earlier attempt, whose sure results must stay
    doubts: Mapping[View, Sequence[Place]] = attrs.Factory(dict)  # from verdicts with more axes
    tallies: Mapping[View, Buffer] = attrs.Factory(dict)  # accumulators that take a view's stores


def _sure_at(scope: Scope, verdicts: Iterable[Place]) -> Expr:
    """Whether all the verdicts hold at the place where the loops stand."""
    found: list[Expr] = list(map(scope.at, verdicts))
    return functools.reduce(operator.and_, found) if found else TRUE


class BlockWriter:
    def __init__(self, block: Block, work: Type) -> None:
        self.block, self.staging, self.work = block, block.staging, work
        self.kept: dict[Value, Place] = {}
        self.statistics: dict[Value, Statistics] = {}
        self.totals: dict[Value, Place] = {}

    def name(self, value: Value) -> str:
        return words_for(value, self.block.names)[0]

    def body(self) -> tuple[Statement, ...]:
        """Totals start in the block's own scratch, so that a redo can start them again."""
        scope, body, parts = self.block.scope, list[Statement](), []
        for write in self.staging.pass_.accumulations:
            total = scope.scratch(write.view.storage.name, Type.f64, write.view.axes, body)
            self.totals[write.value] = total
            body.append(fill(scope, total, write.merge.value))
            parts.append(copy(scope, total, self.block.places[write.view]))
        return *body, *self.rows(scope, 0), *parts

    def rows(self, scope: Scope, depth: int) -> list[Statement]:
        staging, body = self.staging, list[Statement]()
        for stage in staging.stages:
            if stage.depth == depth:
                self.stage(scope, stage, body)
        if depth < len(staging.rows):
            axis, kind = staging.rows[depth], Kind.PLAIN
            if axis is staging.rows[-1]:
                kind = Kind.LANES if staging.rows_are_lanes else Kind.ROWS
            inside = attrs.evolve(scope.inside(axis), vectorizes=kind is not Kind.LANES)
            work, verdicts = self.rows(inside, depth + 1), self.block.verdicts
            is_by_row = verdicts and not any(inside.unbound(x.axes) for x in verdicts)
            if is_by_row and kind is Kind.ROWS and not staging.pass_.accumulations:
                work, kind = [If(tuple(work), ~_sure_at(inside, verdicts))], Kind.PLAIN
            body.append(inside.loop(axis, work, kind))
        return body

    def stage(self, scope: Scope, stage: Stage, body: list[Statement]) -> None:
        for value in stage.keeps:
            if isinstance(value, Moments):
                places = (scope.scratch(m.name, self.work, value.axes, body) for m in Moment)
                self.statistics[value] = Statistics(*places)
            else:
                type = Type.bool if value.is_bool else self.work
                self.kept[value] = scope.scratch(self.name(value), type, value.axes, body)
        body += _SweepWriter(self, scope, stage).statements()
        for value in stage.keeps:
            if isinstance(value, Moments):
                body += self.settle(scope, value, stage.depth)

    def settle(self, scope: Scope, moments: Moments, depth: int) -> list[Statement]:
        """The first round took 0 as the pivot, which suits most data and costs no subtraction."""
        statistics, again = self.statistics[moments], Buffer("again", Type.bool)
        count = length(volume(moments.over))
        stage = Stage(moments.space, depth, [moments])
        round_ = (
            move_pivots(scope, statistics, self.work),
            *_SweepWriter(self, scope, stage, has_pivot=True).statements(),
            end_round(scope, statistics, count, again),
        )
        rounds = For((If(round_, again.at()),), index_variable("round"), whole(1), whole(ROUNDS))
        return [
            Allocate(again),
            fill(scope, statistics.pivot, 0.0),
            end_round(scope, statistics, count, again),
            If((rounds,), again.at(), is_rare=True),
        ]


class _SweepWriter:
    """Writes one stage, with each value in the outermost loop that can compute it."""

    def __init__(
        self, writer: BlockWriter, scope: Scope, stage: Stage, has_pivot: bool = False
    ) -> None:
        self.writer, self.scope, self.stage, self.has_pivot = writer, scope, stage, has_pivot
        self.work, self.fused, self.keeps = writer.work, writer.block.fused, set(stage.keeps)
        self.joined = writer.staging.joined if stage.space in writer.staging.large else ()
        self.nest = Nest(scope, stage.space)
        self.before: list[Statement] = []
        self.after: list[Statement] = []
        self.computed: dict[Value, Expr] = {}

    def statements(self) -> list[Statement]:
        writer, nest = self.writer, self.nest
        for value in writer.staging.needs(self.stage):
            if value not in self.fused:
                self.computed[value] = nest.let(
                    writer.name(value), self.value(value), self.axes(value.axes)
                )
            if value in self.keeps:
                nest.store(writer.kept[value], self.computed[value])
        for reduction in self.stage.reductions:
            self.reduce(reduction)
        for write in self.stage.writes:
            if tally := writer.block.tallies.get(write.view):
                merge = Merge.max if write.value.is_bool else Merge.sum
                nest.after[-1].append(Accumulate(tally.at(), merge, self.computed[write.value]))
            elif not write.accumulates:
                self.store(write.view, self.computed[write.value])
        return [*self.before, nest.sweep(), *self.after]

    def store(self, view: View, value: Expr) -> None:
        block = self.writer.block
        place = block.places[view]
        if block.verdicts:
            own = (x for x in block.verdicts if not without(x.axes, place.axes))
            stands = _sure_at(self.nest.scope, own)
            for doubt in block.doubts[view]:
                stands &= ~self.nest.at(doubt)
            value = where(stands, self.nest.at(place).to(value.type), value)
        self.nest.store(place, value)

    def axes(self, axes: Axes) -> Axes:
        """What has one of the joined axes is given the other too."""
        return union(axes, self.joined) if among(self.joined, axes) else axes

    def read(self, place: Place) -> Expr:
        type = Type.bool if place.buffer.type is Type.bool else self.work
        if len(among(self.joined, place.axes)) == 1:
            name, axes = f"{place.buffer.name}_spread", self.axes(place.axes)
            source, place = place, self.scope.scratch(name, type, axes, self.before)
            self.before.append(copy(self.scope, source, place))
        return self.nest.at(place).to(type)

    def statistic(self, moments: Value, moment: Moment) -> Expr:
        place = getattr(self.writer.statistics[moments], moment.name)
        return self.nest.let(moment.name, self.read(place), self.axes(moments.axes))

    def value(self, value: Value) -> Expr:
        if value in self.writer.kept and value not in self.keeps:
            return self.read(self.writer.kept[value])
        match value:
            case Literal():
                return Const(Type.bool if value.is_bool else self.work, 1, value.number)
            case Count():
                return length(value.dim).to(self.work)
            case Load():
                return self.read(self.writer.block.places[value.view])
            case Statistic(inputs=(moments,)):
                return self.statistic(moments, value.moment)
            case Center(inputs=(x, moments)):
                return self.computed[x] - self.statistic(moments, Moment.pivot)
            case Indicator(inputs=(x,)):
                return where(self.computed[x], Const(self.work, 1, 1.0), 0.0)
            case Round(inputs=(x,)):
                return self.computed[x].to(Type(value.dtype.name)).to(self.work)
        assert isinstance(value, Apply)
        if self.fused.isdisjoint(value.inputs):
            return apply(OPCODES[value.op], *(self.computed[x] for x in value.inputs))
        product, other = sorted(value.inputs, key=lambda x: x not in self.fused)
        a, b, c = (self.computed[x] for x in (*product.inputs, other))
        if value.op is ops.subtract:
            a, c = (a, -c) if product is value.inputs[0] else (-a, c)
        return fma(a, b, c)

    def reduce(self, value: Reduction) -> None:
        writer, (term, *others) = self.writer, [self.computed[x] for x in value.inputs]
        if isinstance(value, Total):
            place = writer.totals.get(value) or writer.kept[value]
            self.total(value, value.merge, term * others[0] if others else term, place)
            return
        if self.has_pivot:
            term = self.nest.let("offset", term - self.statistic(value, Moment.pivot))
        self.total(value, Merge.sum, term, writer.statistics[value].drift)
        self.total(value, Merge.sum, term * term, writer.statistics[value].variance)

    def total(self, value: Reduction, merge: Merge, term: Expr, result: Place) -> None:
        """Merge terms in a register for as long as the loops stay on one element of the result."""
        nest, name, axes = self.nest, result.buffer.name, self.axes(value.axes)
        level, is_accumulated = nest.level(axes), value in self.writer.totals
        target: Place | None = result if is_accumulated else None
        if axes != value.axes or not (is_accumulated or not among(nest.axes[:level], value.over)):
            type = self.type_of_total(merge, without(value.space, axes))
            target = self.scope.scratch(f"{name}_so_far", type, axes, self.before)
            self.before.append(fill(self.scope, target, merge.value))
            self.gather(value, merge, target, result)
        if inner := nest.axes[level:]:
            along_lanes = self.scope.vectorizes and not inner[1:]
            register = Buffer(name, self.type_of_total(merge, inner, along_lanes))
            nest.before[level].append(Allocate(register, merge))
            nest.after[-1].append(Accumulate(register.at(), merge, term))
            term = register.at()
        if target:
            term = term if target.buffer.type is Type.f64 else term.to(target.buffer.type)
            nest.after[level].append(Accumulate(nest.at(target), merge, term))
        else:
            nest.after[level].append(Store(nest.at(result), term.to(self.work)))

    def type_of_total(self, merge: Merge, over: Axes, along_lanes: bool = False) -> Type:
        """A long sum is in float64, though `sum_in_runs` then does most of it in float32."""
        limit = machine.RUN // 2 if along_lanes else machine.COLUMN_RUN
        return self.work if merge is not Merge.sum or is_at_most(volume(over), limit) else Type.f64

    def gather(self, value: Reduction, merge: Merge, so_far: Place, result: Place) -> None:
        """After the sweep, take a total to its place, merged over a joined axis that it lacks."""
        apart = without(so_far.axes, value.axes)
        nest = Nest(
            attrs.evolve(self.scope, vectorizes=not apart and self.scope.vectorizes),
            value.axes + apart,
        )
        level, term = len(nest.axes) - len(apart), nest.at(so_far)
        if apart:
            register = Buffer(result.buffer.name, Type.f64)
            nest.before[level].append(Allocate(register, merge))
            nest.after[-1].append(Accumulate(register.at(), merge, term))
            term = register.at()
        if value in self.writer.totals:
            nest.after[level].append(Accumulate(nest.at(result), merge, term))
        else:
            nest.after[level].append(Store(nest.at(result), term.to(self.work)))
        self.after.append(nest.sweep())
