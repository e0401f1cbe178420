"""Find the memory for a call's results. Fresh pages take longer to get than a result to compute."""

import contextlib
import ctypes
import itertools
import math
import mmap
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from normc_codegen.runtime.common import SHARED
from normc_ir.core.types import Array

RECENT = SHARED.setdefault("recent", {})
RECENT_BYTES = 2**26


def address_in_memory(x: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(x))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # read-only, empty or bfloat16; this way is much slower
        return x.ctypes.data


def recent_bytes(size: int) -> tuple[Array, int]:
    """The memory of a recent result that is no longer used, or else new memory; and its address.

    Left to malloc, results that are freed together go back to the system.
    """
    for key, (user, pages, _) in reversed(RECENT.copy().items()):
        # Taking the entry out claims it, unless another thread was quicker.
        if user() is None and size <= len(pages) <= 2 * size and (entry := RECENT.pop(key, None)):
            start = entry[2]
            break
    else:
        memory = np.empty(size, np.uint8)
        start, pages, kept = address_in_memory(memory), memory.data, size
        for key, (_, others, _) in reversed(RECENT.copy().items()):
            if (kept := kept + max(len(others), RECENT_BYTES // 8)) > RECENT_BYTES:
                RECENT.pop(key, None)
    memory = np.frombuffer(pages, np.uint8)  # every view of a result keeps this alive
    RECENT[object()] = weakref.ref(memory), pages, start
    return memory, start


def mapped_bytes(size: int) -> tuple[Array, int]:
    """As `recent_bytes`, for more than is fair to hold on to.

    Up to four spare buffers are kept, marked so that Linux takes them back when it needs memory.
    """
    spares = SHARED.setdefault("spares", [])
    for pages in spares[::-1]:
        if size <= len(pages) <= 2 * size:
            with contextlib.suppress(ValueError):  # another thread was quicker
                spares.remove(pages)
                break
    else:
        pages = mmap.mmap(-1, -(-size // 2**21) * 2**21, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)

    def keep_spare() -> None:
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_FREE)
            spares.append(pages)
            del spares[:-4]

    memory = np.frombuffer(pages, np.uint8)
    weakref.finalize(memory, keep_spare).atexit = False  # every view keeps `memory` alive
    return memory, address_in_memory(memory)


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any], beside: Array | None = None) -> Array:
    """A large result starts where its input does within a page, at the start of a cache line.

    Slightly further on, each store would seem to the processor to clash with the next load.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < 2**20:
        return np.empty(shape, dtype)
    if size < 2**25:
        memory, start = recent_bytes(size + 4096)
    elif size <= 2**28 and sys.platform == "linux":
        memory, start = mapped_bytes(size + 4096)
    else:
        start = address_in_memory(memory := np.empty(size + 4096, np.uint8))
    line = 0 if beside is None else address_in_memory(beside) // 64 * 64
    return np.ndarray(shape, dtype, memory, (line - start) % 4096)


def split_out(out: Any, count: int, label: str) -> Sequence[Any]:
    """One entry of `out` per output."""
    if out is None:
        return [None] * count
    if not isinstance(out, tuple) or len(out) != count:
        got = f"{len(out)} entries" if isinstance(out, tuple) else type(out).__name__
        raise TypeError(f"{label} must be a tuple of {count} arrays, got {got}")
    for a, b in itertools.combinations(out, 2):
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b):
            raise ValueError(f"{label} must hold separate arrays, got two that overlap")
    return out


def output_array(
    out: Any,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    rule: str,
    may_be: Sequence[Array] = (),
    apart_from: Sequence[Array] = (),
) -> Array:
    """The array to compute a result in: `out` itself where that is safe, else a new one."""
    if out is None:
        return new_array(shape, dtype, max([*may_be, *apart_from], key=np.size, default=None))
    if not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray):
        raise TypeError(f"{rule}, got {type(out).__name__}")
    if out.dtype != dtype and out.dtype.name != dtype.name:
        raise TypeError(f"{rule}, got dtype {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"{rule}, got shape {out.shape} where {shape} was expected")
    if not out.flags.writeable:
        raise ValueError(f"{rule}, got a read-only array")
    safe = out.flags.c_contiguous and out.flags.aligned and out.dtype == dtype
    for x in may_be:
        if x is not out and np.may_share_memory(x, out):
            safe = safe and x.ctypes.data == out.ctypes.data
    for x in apart_from:
        safe = safe and not np.may_share_memory(x, out)
    return np.asarray(out) if safe else np.empty(shape, dtype)


def deliver(result: Array, out: Any) -> Any:
    if out is None:
        return result
    if not np.may_share_memory(result, out):
        out[...] = result
    return out
