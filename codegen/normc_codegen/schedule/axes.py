"""Merge the axes that always travel together, and put all in memory order."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import attrs

from normc_codegen import machine
from normc_codegen.schedule.placement import Unknown
from normc_ir.core.sizes import Dim, factor_of, product, symbols_of


@attrs.frozen(eq=False, repr=False)
class Axis:
    """One axis of the loop space. Outer axes have a lower position."""

    position: int
    size: Dim

    def __repr__(self) -> str:
        return f"i{self.position}"


Axes = tuple[Axis, ...]
Strided = dict[Unknown, Dim]  # an array's axes in its memory order, each with its stride


def union(*groups: Iterable[Axis]) -> Axes:
    return tuple(sorted({axis for group in groups for axis in group}, key=lambda a: a.position))


def without(axes: Axes, removed: Iterable[Axis]) -> Axes:
    gone = set(removed)
    return tuple(axis for axis in axes if axis not in gone)


def among(axes: Axes, others: Iterable[Axis]) -> Axes:
    return without(axes, without(axes, others))


def volume(axes: Iterable[Axis | Unknown]) -> Dim:
    return product(axis.size for axis in axes)


def estimate(dim: Dim) -> int:
    return int(factor_of(dim) * machine.TYPICAL_SIZE ** len(symbols_of(dim)))


def is_at_most(dim: Dim, limit: int) -> bool:
    """Whether `dim` is within the limit whatever the symbols are."""
    return isinstance(dim, int) and dim <= limit


def memory_order(arrays: Iterable[Strided]) -> list[Unknown]:
    """Follow the largest array, and slot in the axes of the others beside their neighbours."""
    order: list[Unknown] = []
    seen: set[Unknown] = set()
    for axes in sorted(map(list, arrays), key=lambda axes: -estimate(volume(axes))):
        for index, axis in enumerate(axes):
            if axis not in seen:
                following = next((later for later in axes[index:] if later in seen), None)
                order.insert(order.index(following) if following else len(order), axis)
                seen.add(axis)
    return order


def merge_axes(
    arrays: Sequence[Strided], reductions: Sequence[list[Unknown]]
) -> dict[Unknown, Axis]:
    """Map each axis of the arrays in memory to a final one, which neighbours may share.

    Two axes merge if no array has a gap between them, and every reduction takes both or neither.
    """
    after: dict[Unknown | None, set[Unknown | None]] = defaultdict(set)
    before: dict[Unknown | None, set[Unknown | None]] = defaultdict(set)
    for strides in arrays:
        for outer, inner in zip([None, *strides], [*strides, None], strict=True):
            has_gap = outer and inner and strides[outer] != product([strides[inner], inner.size])
            after[outer].add(None if has_gap else inner)
            before[inner].add(None if has_gap else outer)
    reduced_by = defaultdict(set)
    for index, axes in enumerate(reductions):
        for axis in axes:
            reduced_by[axis].add(index)

    runs: list[list[Unknown]] = []
    run_of: dict[Unknown, list[Unknown]] = {}
    for axis in memory_order(arrays):
        outer, *others = before[axis]
        if (
            outer
            and not others
            and after[outer] == {axis}
            and reduced_by[outer] == reduced_by[axis]
        ):
            run_of[axis] = run_of[outer]
        else:
            runs.append(run_of.setdefault(axis, []))
        run_of[axis].append(axis)
    merged = [Axis(position, volume(run)) for position, run in enumerate(runs)]
    return {unknown: axis for axis, run in zip(merged, runs, strict=True) for unknown in run}
