"""Checks on a call's arguments.

The interpreter calls these functions, and emitted files hold a copy of them. So they use NumPy
alone and raise built-in errors.
"""

from typing import Any

import numpy as np
from numpy import ascontiguousarray, ndarray  # a lookup in `np` would show on one row

from normc_ir.core.types import Array


def size_of(value: Any, axis: int) -> int:
    try:
        return (value.shape if type(value) is ndarray else np.shape(value))[axis]  # type: ignore[no-any-return]
    except (IndexError, ValueError):
        return 0  # `argument` reports it


def argument(value: Any, dtype: np.dtype[Any], shape: tuple[int, ...], rule: str) -> Array:
    """`value` as a contiguous array of this dtype and shape. `rule` opens the error if not."""
    if type(value) is not ndarray or value.dtype is not dtype:
        if np.ma.isMA(value):
            raise TypeError(f"{rule}, got a masked array, whose mask would be lost")
        try:
            array = np.asarray(value)
        except ValueError:
            raise ValueError(f"{rule}, got a ragged sequence, which has no shape") from None
        is_untyped = not hasattr(value, "dtype") and array.dtype.kind in "iuf"  # Python's numbers
        if array.dtype.name != dtype.name and not (is_untyped and dtype.kind != "b"):
            raise TypeError(f"{rule}, got dtype {array.dtype}")
        value = array.astype(dtype, copy=False)
    if value.shape != shape:
        raise ValueError(f"{rule}, got shape {value.shape} where {shape} was expected")
    is_dense = value.flags.forc if len(shape) == 2 else value.flags.c_contiguous
    return value if is_dense else ascontiguousarray(value)


def check_eps(eps: Any, label: str) -> None:
    if not 0 <= float(eps) < np.inf:
        raise ValueError(f"{label} must be finite and not negative, got {eps}")
