"""Write a block's quick form, and the careful one that redoes what that leaves in doubt."""

import math
from collections.abc import Mapping, Set

import attrs

from normc_codegen.loops.expressions import Buffer, Const, Expr, Type, where
from normc_codegen.loops.nests import Nest, Place, Scope
from normc_codegen.loops.stages import Staging
from normc_codegen.loops.statements import (
    Accumulate,
    Allocate,
    Attempt,
    Body,
    Fail,
    Failure,
    Statement,
    Store,
)
from normc_codegen.loops.sweeps import Block, BlockWriter, sure_at
from normc_codegen.schedule.axes import union, without
from normc_codegen.schedule.plan import Pass, Schedule, Write
from normc_codegen.schedule.ranges import least_total
from normc_codegen.schedule.storage import Role, Storage, View
from normc_codegen.schedule.values import Merge, Value, is_sum
from normc_ir.core.types import bool_, f64


@attrs.frozen
class Work:
    """That of one block. In `places`, an accumulated view has the block's own part."""

    schedule: Schedule
    pass_: Pass
    scope: Scope
    places: Mapping[View, Place]
    fused: Set[Value]

    def body(self, has_fallback: bool) -> Body:
        pass_, scope = self.pass_, self.scope
        if not pass_.care:
            return self.form(pass_, self.places, is_wide=pass_.is_wide)
        opening, places, writes = list[Statement](), dict(self.places), []
        rows = Staging(pass_.careful, self.schedule.work).rows
        for verdict in pass_.verdicts:
            axes = union(verdict.axes, rows)
            view = View(Storage("sure", bool_[[a.size for a in axes]], Role.TEMPORARY), axes)
            places[view] = scope.scratch("sure", Type.bool, axes, opening)
            writes.append(Write(view, verdict))
        verdicts, in_doubt = [places[write.view] for write in writes], Buffer("in_doubt", Type.bool)
        opening += Allocate(in_doubt), Store(in_doubt.at(), Const(Type.bool, 1, False))
        quick = self.form(Pass(pass_.cut, (*pass_.writes, *writes)), places)
        tests = [self.note_doubt(in_doubt, verdict, None) for verdict in verdicts]
        tests += [
            self.note_doubt(in_doubt, places[write.view], write)
            for write in pass_.accumulations
            if is_sum(write.value)
        ]
        fallback = self.careful(verdicts) if has_fallback else (Fail(Failure.IN_DOUBT),)
        return *opening, Attempt((*quick, *tests), fallback, in_doubt.at())

    def form(
        self,
        pass_: Pass,
        places: Mapping[View, Place],
        is_wide: bool = False,
        verdicts: tuple[Place, ...] = (),
    ) -> Body:
        work, names = f64 if is_wide else self.schedule.work, self.schedule.names
        fused = frozenset() if is_wide else self.fused
        block = Block(Staging(pass_, work), self.scope, places, fused, names, verdicts)
        return BlockWriter(block, Type(work.name)).body()

    def is_sound(self, write: Write, part: Expr) -> Expr:
        assert self.pass_.care
        is_finite: Expr = abs(part) < math.inf
        if write.view.storage not in self.pass_.care.delicate:
            return is_finite
        return is_finite & (abs(part) >= least_total(self.schedule.work))

    def note_doubt(self, in_doubt: Buffer, place: Place, total: Write | None) -> Statement:
        nest, found = Nest(self.scope, place.axes), Buffer("any_doubt", Type.bool)
        value = nest.let("part" if total else "sure", nest.at(place))
        nest.before[0].append(Allocate(found, Merge.max))
        is_sure = self.is_sound(total, value) if total else value
        nest.after[-1].append(Accumulate(found.at(), Merge.max, ~is_sure))
        nest.after[0].append(Store(in_doubt.at(), in_doubt.at() | found.at()))
        return nest.sweep()

    def careful(self, verdicts: list[Place]) -> Body:
        opening, places, closing = list[Statement](), dict(self.places), []
        for write in self.pass_.accumulations:
            part = places[write.view]
            if any(without(verdict.axes, part.axes) for verdict in verdicts):
                continue  # it takes in several rows, so it is no row's own result
            places[write.view] = again = self.scope.scratch("again", Type.f64, part.axes, opening)
            nest = Nest(self.scope, part.axes)
            first, stands = nest.let("part", nest.at(part)), sure_at(nest.scope, verdicts)
            stands = stands & self.is_sound(write, first) if is_sum(write.value) else stands
            nest.store(part, where(stands, first, nest.at(again)))
            closing.append(nest.sweep())
        pass_ = self.pass_.careful
        if not verdicts:  # the stores stand
            pass_ = Pass(pass_.cut, tuple(pass_.accumulations))
        return *opening, *self.form(pass_, places, True, tuple(verdicts)), *closing
