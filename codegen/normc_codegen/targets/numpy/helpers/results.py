"""Check `out=`, and find the arrays to compute results in."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from normc_ir.core.arguments import argument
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


def room_for(
    out: Any,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    rule: str,
    inputs: Sequence[Array],
    may_be: Sequence[Array] = (),
) -> Array:
    """`out`, or a new array if it overlaps an input other than by being one of `may_be`."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{rule}, got {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError(f"{rule}, got a read-only array")
    y = argument(out, dtype, shape, rule)
    same = sum(x.__array_interface__ == y.__array_interface__ for x in may_be)
    is_apart = sum(np.may_share_memory(x, y) for x in inputs) <= same
    return y if is_apart and y.flags.carray else np.empty(shape, dtype)


def deliver(result: Array, out: Any) -> Any:
    if out is not None:
        out[...] = result  # which costs nothing if they are the same memory
    return result if out is None else out
