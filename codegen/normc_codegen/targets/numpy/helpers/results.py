"""Check `out=`, and find the arrays to compute results in."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import empty

from normc_ir.core.types import Array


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
    inputs: Sequence[Array],
    may_be: Sequence[Array] = (),
) -> Array:
    """The array to compute a result in: `out` itself where that is safe, else a new one.

    It may be the very memory of an input in `may_be`, and must overlap no other.
    """
    if out is None:
        return empty(shape, dtype)
    if not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray):
        raise TypeError(f"{rule}, got {type(out).__name__}")
    if out.dtype != dtype and out.dtype.name != dtype.name:
        raise TypeError(f"{rule}, got dtype {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"{rule}, got shape {out.shape} where {shape} was expected")
    if not out.flags.writeable:
        raise ValueError(f"{rule}, got a read-only array")
    safe = out.flags.c_contiguous and out.flags.aligned and out.dtype == dtype
    overlapping = [x for x in inputs if np.may_share_memory(x, out)]
    same = [x for x in may_be if x is out or (overlapping and x.ctypes.data == out.ctypes.data)]
    safe = safe and len(overlapping) <= len(same)
    return np.asarray(out) if safe else np.empty(shape, dtype)


def deliver(result: Array, out: Any) -> Any:
    if out is None:
        return result
    if not np.may_share_memory(result, out):
        out[...] = result
    return out
