"""Run a pass of the Numba target, block by block."""

import math
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from normc_codegen.runtime.compiling import compiled
from normc_codegen.runtime.sums import merge_parts
from normc_codegen.runtime.threads import address_of, in_parallel, thread_count
from normc_ir.core.layout import blocks
from normc_ir.core.types import Array

SERIAL_LIMIT = 2**17  # elements
CACHE_LIMIT = 48 * 2**20  # bytes; a pass over more would push its own results out of any cache
PARTS_LIMIT = 2**18  # elements of partial totals that may wait to be merged
NO_PARTS = np.empty(0)
PLANS: dict[Any, Any] = {}


def needs_blocks(size: int) -> bool:
    """Whether a pass over this many bytes gains from threads, or from bypassing the cache."""
    return size > CACHE_LIMIT or thread_count() > 1


def cut_into_blocks(
    arrays: list[Any], extent: tuple[int, ...], row: int, cuts: tuple[str, ...]
) -> list[list[tuple[slice, ...]]]:
    """Each block's index into each array. Blocks depend on the shapes alone."""
    size, letters = math.prod(extent) * row, string.ascii_letters[8 : 8 + len(extent)]
    count = 2 * math.ceil(size / min(max(size // 16, 2**16), 2**19) / 2)
    step = -(-math.prod(extent) // (count if size > SERIAL_LIMIT else 1))
    for x, cut in zip(arrays, cuts, strict=True):
        for letter, length in zip(cut[1:], np.shape(x)[1:], strict=False):
            axis = letters.index(letter)
            if extent[axis] < length:  # a sample; each block must still be one stretch of memory
                step = min(step, math.prod(extent[axis:]))
    return [
        [tuple(block[letters.index(letter)] for letter in cut) for cut in cuts]
        for block in blocks(extent, step)
    ]


def share(arrays: Iterable[Any], indices: list[tuple[slice, ...]]) -> list[Any]:
    return [x[index] if index else x for x, index in zip(arrays, indices, strict=False)]


class Wave:
    """Blocks that run at once. Each has a part of its own for each total, all in one array."""

    def __init__(self, arrays: list[Any], indices: list[Any], first_total: int) -> None:
        self.indices = indices
        self.size = 0  # of all the parts
        places: list[list[int]] = [[] for _ in indices]
        spans: list[list[tuple[int, int, int]]] = [[] for _ in arrays[first_total:]]
        for place, index in zip(places, indices, strict=True):
            for position, block in enumerate(share(arrays, index)):
                if isinstance(block, np.ndarray):
                    steps = zip(index[position], arrays[position].strides, strict=False)
                    offset = sum(part.start * step for part, step in steps)
                    if position >= first_total:
                        spans[position - first_total].append((self.size, offset // 8, block.size))
                        offset = ~(self.size * 8)
                        self.size += block.size
                    place += [offset, *block.shape]
        self.places = np.array(places, np.int64)
        self.spans = [np.array(span, np.int64) for span in spans]

    def block(self, number: int, arrays: list[Any], parts: Array) -> list[Any]:
        """The arrays that `places` describes for one block."""
        views = share(arrays, self.indices[number])
        for position, spans in enumerate(self.spans, -len(self.spans)):
            views[position] = np.ndarray(
                views[position].shape, parts.dtype, parts[spans[number, 0] :]
            )
        return views


def plan_waves(arrays: list[Any], indices: list[Any], first_total: int) -> list[Wave]:
    first = share(arrays, indices[0])[first_total:] if indices else []
    length = max(PARTS_LIMIT // max(sum(part.size for part in first), 1), 2)
    starts = range(0, len(indices), length)
    return [Wave(arrays, indices[start : start + length], first_total) for start in starts]


def run_alone(
    loops: Callable[..., Any], wide: bool, uncached: bool, arrays: list[Any], overwritten: list[int]
) -> None:
    for position in overwritten:
        arrays[position] = arrays[position].copy("K")
    if wide or compiled(loops, False, uncached)(*arrays):
        compiled(loops, True, uncached)(*arrays)


def run_loops(
    loops: Callable[..., Any],
    inputs: tuple[Any, ...],
    outputs: tuple[Array, ...],
    extent: tuple[int, ...],
    row: int,
    cuts: tuple[str, ...],
    totals: Sequence[tuple[int, Array]] = (),
    wide: bool = False,
    sampled: bool = False,
    out: Any = None,
) -> None:
    """Run a pass in float32 unless `wide`, and in float64 each block that leaves float32's range.

    Blocks cut the axes of `extent`, named i, j, k and so on; `cuts` names those of each array. If
    `sampled`, the extent may fall short of the arrays.
    """
    arrays = [*inputs, *outputs, *[total for _, total in totals]]
    overwritten = (
        []
        if out is None
        else [i for i, x in enumerate(inputs) for y in outputs if np.may_share_memory(x, y)]
    )
    if not extent or (math.prod(extent) * row <= SERIAL_LIMIT and not sampled):
        run_alone(loops, wide, False, arrays, overwritten)
        return
    key = loops, extent, *[type(x) is int or (x.shape, x.itemsize) for x in arrays]
    if (plan := PLANS.get(key)) is None:
        if len(PLANS) >= 64:
            PLANS.clear()
        uncached = bool(outputs) and sum(np.asarray(x).nbytes for x in arrays) > CACHE_LIMIT
        indices = cut_into_blocks(arrays, extent, row, cuts)
        waves = plan_waves(arrays, indices, len(arrays) - len(totals))
        plan = PLANS[key] = address_of(compiled(loops, wide, uncached), arrays), waves, uncached
    address, waves, uncached = plan
    for wave in waves:
        parts = np.empty(wave.size) if totals else NO_PARTS
        if overwritten:  # they are copied first, a block at a time so that the copies stay small
            for number in range(len(wave.indices)):
                run_alone(loops, wide, uncached, wave.block(number, arrays, parts), overwritten)
        else:
            for number in in_parallel(address, wave.places, parts, arrays):
                run_alone(loops, True, uncached, wave.block(number, arrays, parts), [])
        for position, (kind, total) in enumerate(totals):
            compiled(merge_parts)(kind, total, parts, wave.spans[position])
