"""Helpers for the entry function of every target."""

import contextlib
import ctypes
import itertools
import math
import mmap
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from normc_ir.types import Array

BOOL = np.dtype(np.bool_)
F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)

# What all emitted files in one process share. The number changes if the contents ever do.
SHARED: Any = vars(sys.modules.setdefault("_normc_shared_2", types.ModuleType("shared")))


def shared(definition: Any) -> Any:
    """The first definition under this name in the process."""
    return SHARED.setdefault(definition.__name__, definition)


def recycled_bytes(size: int) -> Array:
    """Memory from an earlier result that has since been freed, where there is any.

    Getting fresh pages from the system takes as long as computing a result. Up to four spare
    buffers are kept, marked so that the system takes them back whenever it needs memory.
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
    return memory


def address(x: Array) -> int:
    if x.size and x.flags.writeable and x.dtype.isbuiltin == 1:  # several times faster
        return ctypes.addressof(ctypes.c_char.from_buffer(x))  # type: ignore[arg-type]
    return x.ctypes.data


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any], beside: Array | None = None) -> Array:
    """A large result starts where its input does within a page, at the start of a cache line.

    Slightly further on, each store would seem to the processor to clash with the next load.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < 2**20:
        return np.empty(shape, dtype)
    is_recycled = 2**25 <= size <= 2**28 and sys.platform == "linux"  # malloc reuses smaller ones
    memory = recycled_bytes(size + 4096) if is_recycled else np.empty(size + 4096, np.uint8)
    line = 0 if beside is None else address(beside) // 64 * 64
    return np.ndarray(shape, dtype, memory, (line - address(memory)) % 4096)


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


def matmul(a: Array, b: Array, dtype: np.dtype[Any]) -> Any:
    """`a @ b` in `dtype`, or in float64 if some row of the result may have left its range."""
    product = a.astype(dtype, copy=False) @ b.astype(dtype, copy=False)
    # BLAS's own threads hide their floating-point flags, so look at the result.
    peaks = np.abs(product).max(-1, initial=0)
    if dtype == F64 or np.all((peaks > 1e-20) & (peaks < np.inf)):
        return product
    return a.astype(F64) @ b.astype(F64)


def sample_of(extent: tuple[int, ...], reduced: tuple[int, ...]) -> tuple[tuple[int, ...], float]:
    """The start of `extent` along the reduced axes, and its share of the whole: about 1/64."""
    sample, shrink = list(extent), 64
    for axis in reduced:
        sample[axis] = -(-extent[axis] // shrink)
        shrink = max(shrink // max(extent[axis], 1), 1)
    return tuple(sample), math.prod(sample) / max(math.prod(extent), 1)
