"""Run a pass of the Numba target, block by block."""

import math
import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from normc_codegen.runtime.common import blocks
from normc_codegen.runtime.compiling import compiled
from normc_codegen.runtime.threads import address_of, in_parallel
from normc_ir.types import Array

SERIAL_LIMIT = 2**17  # elements
PLANS: dict[Any, Any] = {}


def index_into(cuts: tuple[str, ...], block: Iterable[slice]) -> list[tuple[slice, ...]]:
    along = dict(zip(string.ascii_letters[8:], block, strict=False))
    return [tuple(along[letter] for letter in cut) for cut in cuts]


def share(arrays: list[Any], indices: list[tuple[slice, ...]]) -> list[Any]:
    return [x[index] if index else x for x, index in zip(arrays, indices, strict=True)]


def cut_into_blocks(
    arrays: list[Any], extent: tuple[int, ...], row: int, cuts: tuple[str, ...], first_total: int
) -> tuple[list[Any], Array]:
    """Each block's index into each array, and the same as offsets and shapes.

    Blocks depend on the shapes alone, and their totals merge in order, so threads change no bit.
    """
    size = math.prod(extent) * row
    count = 2 * math.ceil(size / min(max(size // 16, 2**16), 2**19) / 2)
    indices = [index_into(cuts, block) for block in blocks(extent, -(-math.prod(extent) // count))]
    places: list[list[int]] = [[] for _ in indices]
    for number, place in enumerate(places):
        for position, (x, index) in enumerate(zip(arrays, indices[number], strict=True)):
            if isinstance(x, np.ndarray):
                offset = sum(
                    part.start * step for part, step in zip(index, x.strides, strict=False)
                )
                offset += number * x.nbytes * (position >= first_total)  # a block's own copy
                place += [offset, *share([x], [index])[0].shape]
    return indices, np.array(places, np.int64)


def run_loops(
    loops: Callable[..., Any],
    inputs: tuple[Any, ...],
    outputs: tuple[Array, ...],
    extent: tuple[int, ...],
    row: int,
    cuts: tuple[str, ...],
    totals: Sequence[tuple[np.ufunc, float, Array]] = (),
    wide: bool = False,
    out: Any = None,
) -> None:
    """Run a pass in float32 unless `wide`, and in float64 each block that leaves float32's range.

    Blocks cut the axes of `extent`, named i, j, k and so on; `cuts` names those of each array. Each
    total comes with the function that merges it, and the value that it starts from.
    """
    quick = compiled(loops, np.float64) if wide else compiled(loops)
    arrays, first_total = [*inputs, *outputs, *[t[2] for t in totals]], len(cuts) - len(totals)
    overwritten = (
        []
        if out is None
        else [i for i, x in enumerate(inputs) for y in outputs if np.may_share_memory(x, y)]
    )

    def run_alone(block: list[Any]) -> None:
        for position in overwritten:
            block[position] = block[position].copy("K")
        if quick(*block):
            compiled(loops, np.float64)(*block)

    if not extent or math.prod(extent) * row <= SERIAL_LIMIT:
        run_alone(share(arrays, index_into(cuts, map(slice, extent))))
        return
    key = loops, extent, *[type(x) is int or (x.shape, x.dtype, x.flags.num) for x in arrays]
    if (plan := PLANS.get(key)) is None:
        if len(PLANS) >= 64:
            PLANS.clear()
        plan = PLANS[key] = (
            address_of(quick, arrays),
            *cut_into_blocks(arrays, extent, row, cuts, first_total),
        )
    address, indices, places = plan
    if overwritten or (totals and len(indices) * sum(t[2].size for t in totals) > 2**19):
        for index in indices:  # one at a time, so that the copies stay small
            block = share(arrays, index)
            parts = list(map(np.empty_like, block[first_total:]))
            run_alone(block[:first_total] + parts)
            for (merge, _, _), total, part in zip(totals, block[first_total:], parts, strict=True):
                merge(total, part, out=total)
        return
    copies = []
    for position, (_, start, total) in enumerate(totals, first_total):
        copies.append(np.full((len(indices), *total.shape), start))
        arrays[position] = copies[-1][0, ...]
    for failed in in_parallel(address, places, arrays):
        arrays[first_total:] = [copy[failed, ...] for copy in copies]
        compiled(loops, np.float64)(*share(arrays, indices[failed]))
    for position, (merge, _, total) in enumerate(totals):
        merge.reduce(copies[position], 0, out=total)
