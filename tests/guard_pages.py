"""Arrays beside pages that kill the process when they are touched."""

import ctypes
import mmap

import numpy as np


def guarded(x, at_end=True):
    """A copy of x that ends, or else starts, at a forbidden page."""
    page = mmap.PAGESIZE
    size = -(-x.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in 0, page + size:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    copy = np.ndarray(x.shape, x.dtype, memory, page + (size - x.nbytes) * at_end)
    copy[...] = x
    return copy
