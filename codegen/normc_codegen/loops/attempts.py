"""Write a block's quick form, and the careful one that redoes what that leaves in doubt."""

import math
from collections.abc import Mapping, Set
from typing import Any

import attrs

from normc_codegen.loops.expressions import FALSE, TRUE, Buffer, Expr, Type, where
from normc_codegen.loops.nests import Nest, Place, Scope, fill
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
from normc_codegen.loops.sweeps import Block, BlockWriter
from normc_codegen.schedule.axes import Axes, among, union, without
from normc_codegen.schedule.plan import Pass, Schedule, Write
from normc_codegen.schedule.ranges import least_total
from normc_codegen.schedule.storage import Role, Storage, View
from normc_codegen.schedule.values import Apply, Merge, Value, applies, is_sum, isfinite
from normc_ir import ops
from normc_ir.core.types import bool_, f64


def _write(name: str, value: Value, axes: Axes) -> Write:
    return Write(
        View(Storage(name, bool_[[axis.size for axis in axes]], Role.TEMPORARY), axes), value
    )


def _signs(verdict: Value) -> list[Value]:
    """Values that show it to be false: a number by making a sum infinite, a bool by being true."""
    if applies(verdict, ops.logical_and):
        return [sign for test in verdict.inputs for sign in _signs(test)]
    if applies(verdict, isfinite):
        return [*verdict.inputs]
    return [Apply((verdict,), verdict.axes, bool_, ops.logical_not)]


@attrs.frozen
class Work:
    """That of one block. In `places`, an accumulated view has the block's own part."""

    schedule: Schedule
    pass_: Pass
    scope: Scope
    places: Mapping[View, Place]
    fused: Set[Value]

    def body(self, has_fallback: bool) -> Body:
        pass_, work = self.pass_, self.schedule.work
        if not pass_.care:
            return self.form(pass_, self.places, is_wide=pass_.is_wide)
        opening, places, in_doubt = (
            list[Statement](),
            dict(self.places),
            Buffer("in_doubt", Type.bool),
        )
        rows = Staging(pass_.careful, self.schedule.work).rows
        masks = [_write("sure", x, union(x.axes, rows)) for x in pass_.verdicts]
        # A verdict on each element is only tallied, and is worked out again if it must be known.
        large = [mask for mask in masks if mask.view.axes in pass_.spaces and mask.view.axes]
        small = [mask for mask in masks if mask not in large]
        places |= self.room_for(small, opening)
        opening += Allocate(in_doubt), Store(in_doubt.at(), FALSE)
        tallied = [_write("tally", x, mask.view.axes) for mask in large for x in _signs(mask.value)]
        tallies = {
            write.view: Buffer("tally", Type.bool if write.value.is_bool else Type(work.name))
            for write in tallied
        }
        quick = Pass(pass_.cut, (*pass_.writes, *small, *tallied))
        body: list[Statement] = [
            Allocate(x, Merge.max if x.type is Type.bool else Merge.sum, keeps_order=False)
            for x in tallies.values()
        ]
        body += self.form(quick, places, tallies=tallies)
        for tally in tallies.values():
            is_bad = tally.at() if tally.type is Type.bool else ~(abs(tally.at()) < math.inf)
            body.append(Store(in_doubt.at(), in_doubt.at() | is_bad))
        body += (self.note_doubt(in_doubt, places[mask.view], None) for mask in small)
        sums = (write for write in pass_.accumulations if is_sum(write.value))
        body += (self.note_doubt(in_doubt, places[write.view], write) for write in sums)
        fallback: list[Statement] = [] if has_fallback else [Fail(Failure.IN_DOUBT)]
        if has_fallback:
            places |= self.room_for(large, fallback)
            fallback += self.form(Pass(pass_.cut, tuple(large)), places) if large else ()
            fallback += self.careful([places[mask.view] for mask in masks])
        return *opening, Attempt(tuple(body), tuple(fallback), in_doubt.at())

    def room_for(self, masks: list[Write], into: list[Statement]) -> dict[View, Place]:
        return {x.view: self.scope.scratch("sure", Type.bool, x.view.axes, into) for x in masks}

    def form(
        self, pass_: Pass, places: Mapping[View, Place], is_wide: bool = False, **fields: Any
    ) -> Body:
        work, names = f64 if is_wide else self.schedule.work, self.schedule.names
        fused = frozenset() if is_wide else self.fused
        block = Block(Staging(pass_, work), self.scope, places, fused, names, **fields)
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

    def any_doubt(self, verdict: Place, axes: Axes, into: list[Statement]) -> Place:
        """For each element of a result over these axes, whether some part of it is in doubt."""
        found = self.scope.scratch("doubt", Type.bool, among(verdict.axes, axes), into)
        nest = Nest(self.scope, verdict.axes)
        nest.after[-1].append(Accumulate(nest.at(found), Merge.max, ~nest.at(verdict)))
        into += fill(self.scope, found, False), nest.sweep()
        return found

    def careful(self, verdicts: list[Place]) -> Body:
        opening, places, closing = list[Statement](), dict(self.places), list[Statement]()
        for write in self.pass_.accumulations:
            part = places[write.view]
            if not self.pass_.is_by_row(write):
                continue
            doubts = [self.any_doubt(verdict, part.axes, closing) for verdict in verdicts]
            places[write.view] = again = self.scope.scratch("again", Type.f64, part.axes, opening)
            nest = Nest(self.scope, part.axes)
            first = nest.let("part", nest.at(part))
            stands = self.is_sound(write, first) if is_sum(write.value) else TRUE
            for doubt in doubts:
                stands &= ~nest.at(doubt)
            nest.store(part, where(stands, first, nest.at(again)))
            closing.append(nest.sweep())
        pass_ = self.pass_.careful
        if not verdicts:  # the stores stand
            pass_ = Pass(pass_.cut, tuple(pass_.accumulations))
        further = {
            view: [
                self.any_doubt(x, view.axes, opening)
                for x in verdicts
                if without(x.axes, view.axes)
            ]
            for view in (write.view for write in pass_.stores)
        }
        return (
            *opening,
            *self.form(pass_, places, True, verdicts=verdicts, doubts=further),
            *closing,
        )
