"""Checks on a call's arguments.

The interpreter calls these functions, and emitted files hold a copy of them. So they use NumPy
alone and raise built-in errors.
"""

from typing import Any

import numpy as np
from numpy import ndarray  # `np.ndarray` is looked up slowly enough to show on one row

from normc_ir.core.layout import in_c_order
from normc_ir.core.types import Array


def size_of(value: Any, axis: int) -> int:
    """The length of an axis, or 0 if it is missing, which `argument` then reports."""
    try:
        return value.shape[axis] if type(value) is ndarray else np.shape(value)[axis]  # type: ignore[no-any-return]
    except (IndexError, ValueError):
        return 0


def argument(value: Any, dtype: np.dtype[Any], shape: tuple[int, ...], rule: str) -> Array:
    """`value` as a contiguous array of this dtype and shape. `rule` opens the error if not."""
    if type(value) is ndarray and value.dtype is dtype:
        if value.shape == shape and value.flags.c_contiguous:
            return value
    else:
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{rule}, got a masked array, whose mask would be lost")
        try:
            array = np.asarray(value)
        except ValueError:
            raise ValueError(f"{rule}, got a ragged sequence, which has no shape") from None
        # Python numbers and lists have no dtype of their own, so they take the declared one.
        untyped = not hasattr(value, "dtype") and array.dtype.kind in "iuf" and dtype.kind != "b"
        if not untyped and array.dtype.name != dtype.name:
            raise TypeError(f"{rule}, got dtype {array.dtype}")
        value = array.astype(dtype, copy=False)
    if value.shape != shape:
        raise ValueError(wrong_shape(rule, value.shape, shape))
    return in_c_order(value)


def wrong_shape(rule: str, got: tuple[int, ...], expected: tuple[int, ...]) -> str:
    here = f" where {expected} was expected" if len(got) == len(expected) else ""
    return f"{rule}, got shape {got}{here}"


def check_eps(eps: Any, label: str) -> None:
    if not 0 <= float(eps) < np.inf:
        raise ValueError(f"{label} must be finite and not negative, got {eps}")
