"""Memory for large results. Fresh pages take longer to get than a result takes to compute.

Left to malloc, results that are freed together go back to the system. So the library holds on to a
few, and hands one out again once the result and all its views are gone.
"""

import contextlib
import functools
import math
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from normc_codegen import machine
from normc_ir.core.types import Array

_PAGE, _HUGE_PAGE = 2**12, 2**21
# Not every build of Python has these, even on Linux.
_CAN_LEND = hasattr(mmap, "MADV_FREE") and hasattr(mmap, "MADV_HUGEPAGE")

Pages = memoryview | mmap.mmap
_leased: dict[int, tuple[object, Pages]] = {}  # by the id of the weak reference that it starts with
_spare: dict[int, Pages] = {}  # oldest first


def _new_pages(size: int) -> Pages:
    if _CAN_LEND and size in machine.MAPPED_BYTES:
        with contextlib.suppress(OSError):  # NumPy then finds the memory, or reports that it cannot
            pages = mmap.mmap(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE)
            pages.madvise(mmap.MADV_HUGEPAGE)
            return pages
    memory = np.empty(size + _PAGE, np.uint8)
    start = -memory.ctypes.data % _PAGE
    return memory[start : start + size].data


def _take_back(reference: object) -> None:
    _, pages = _leased.pop(id(reference))
    if isinstance(pages, mmap.mmap):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_FREE)  # Linux may take them when it needs memory
    elif len(pages) > machine.SPARE_BYTES:
        return
    _spare[id(pages)] = pages
    held = mapped = 0
    for key, pages in reversed(_spare.copy().items()):
        if isinstance(pages, mmap.mmap):
            is_too_much = (mapped := mapped + 1) > machine.MAPPED_SPARES
        else:
            is_too_much = (
                held := held + max(len(pages), machine.SPARE_BYTES // machine.SPARES)
            ) > machine.SPARE_BYTES
        if is_too_much:
            _spare.pop(key, None)


def _pooled(
    size: int, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None
) -> Array:
    for key, pages in reversed(_spare.copy().items()):
        # Taking the entry out claims it, unless another thread was quicker.
        if size <= len(pages) <= 2 * size and _spare.pop(key, None) is pages:
            break
    else:
        pages = _new_pages(size)
    memory = np.frombuffer(pages, np.uint8)  # every view of the result keeps this alive
    reference = weakref.ref(memory, _take_back)
    _leased[id(reference)] = reference, pages
    return np.ndarray(shape, dtype, memory, 0, strides)


def maker(
    shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None = None
) -> Callable[[], Array]:
    """A function that makes such an array, whose strides leave no gaps."""
    size = math.prod(shape) * dtype.itemsize
    if size >= machine.POOLED_BYTES:
        return functools.partial(_pooled, size, shape, dtype, strides)
    if strides and size:
        return lambda: np.ndarray(shape, dtype, strides=strides)
    return functools.partial(np.empty, shape, dtype)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Takes the place of `np.empty` for the results of an emitted function."""
    size = math.prod(shape) * dtype.itemsize
    return (
        np.empty(shape, dtype) if size < machine.POOLED_BYTES else _pooled(size, shape, dtype, None)
    )


def empty_like(x: Array, dtype: np.dtype[Any]) -> Array:
    """Takes the place of `np.empty_like`, for an array in C or Fortran order."""
    if x.size * dtype.itemsize < machine.POOLED_BYTES:
        return np.empty_like(x, dtype)
    return empty(x.shape, dtype) if x.flags.c_contiguous else empty(x.shape[::-1], dtype).T
