"""The sweeps that come between the rounds of `schedule/variance.py`."""

import math
from typing import NamedTuple

from normc_codegen.loops.expressions import Buffer, Expr, Type, where
from normc_codegen.loops.nests import Nest, Place, Scope
from normc_codegen.loops.statements import Accumulate, Allocate, Store, Sweep
from normc_codegen.schedule.values import Merge
from normc_codegen.schedule.variance import is_far, variance_from


class Statistics(NamedTuple):
    """A round leaves its two sums in `drift` and `variance`."""

    pivot: Place
    drift: Place
    variance: Place


def _should_move(drift: Expr, variance: Expr) -> Expr:
    """Squares that overflow are also a sign of a far pivot. A mean that is not finite is none."""
    is_lost: Expr = is_far(drift, variance) | ~(variance < math.inf)
    return is_lost & (abs(drift) < math.inf)


def end_round(scope: Scope, statistics: Statistics, count: Expr, again: Buffer) -> Sweep:
    """Turn the sums into statistics, and note in `again` whether some pivot should move."""
    nest, any_far = Nest(scope, statistics.drift.axes), Buffer("any_far", Type.bool)
    count = count.to(statistics.drift.buffer.type)
    drift = nest.let("drift", nest.at(statistics.drift) / count)
    variance = nest.let("variance", variance_from(drift, nest.at(statistics.variance) / count))
    nest.store(statistics.drift, drift)
    nest.store(statistics.variance, where(variance < 0, 0, variance))
    nest.before[0].append(Allocate(any_far, Merge.max))
    nest.after[-1].append(Accumulate(any_far.at(), Merge.max, _should_move(drift, variance)))
    nest.after[0].append(Store(again.at(), any_far.at()))
    return nest.sweep()


def move_pivots(scope: Scope, statistics: Statistics, work: Type, all: Expr | None = None) -> Sweep:
    """Move those that should, or `all`, to the number of the work type that is nearest the mean."""
    nest = Nest(scope, statistics.pivot.axes)
    pivot, drift, variance = (nest.let(p.buffer.name, nest.at(p)) for p in statistics)
    mean = nest.let("mean", (pivot + drift).to(work).to(pivot.type))
    moves = _should_move(drift, variance)
    nest.store(
        statistics.pivot,
        where((all | moves if all else moves) & (abs(mean) < math.inf), mean, pivot),
    )
    return nest.sweep()
