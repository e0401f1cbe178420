"""Element types, and tensor types such as `f32["N", 768]`."""

from __future__ import annotations

from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from normc_ir.core.errors import DTypeError, import_extra
from normc_ir.core.sizes import Shape

Array: TypeAlias = NDArray[Any]


@attrs.frozen(repr=False)
class DType:
    """An element type. Indexing it with sizes gives a `TensorType`."""

    name: str
    numpy_name: str
    precision: int  # significant bits; 0 for bool

    def __repr__(self) -> str:
        return self.name

    def __getitem__(self, dims: object) -> TensorType:
        return TensorType(self, Shape(dims if isinstance(dims, tuple | list) else (dims,)))

    __iter__ = None  # or Python would iterate through __getitem__ forever

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's dtype. NumPy reads this attribute, so `array.astype(nc.f32)` works."""
        if self == bf16:
            import_extra("ml_dtypes", "bfloat16")
        return np.dtype(self.numpy_name)

    @property
    def is_float(self) -> bool:
        return self.precision > 0

    def holds(self, other: DType) -> bool:
        """Whether every value of `other` is also a value of this type."""
        return promote(self, other) == self


bool_ = DType("bool", "bool", 0)
bf16 = DType("bf16", "bfloat16", 8)
f16 = DType("f16", "float16", 11)
f32 = DType("f32", "float32", 24)
f64 = DType("f64", "float64", 53)
DTYPES = {dtype.name: dtype for dtype in (bool_, bf16, f16, f32, f64)}
_BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in DTYPES.values()}


def as_dtype(value: Any) -> DType:
    """Read an element type from anything that NumPy takes as a dtype."""
    if isinstance(value, DType):
        return value
    try:
        return _BY_NUMPY_NAME[np.dtype(value).name]
    except (TypeError, KeyError):
        raise DTypeError(
            f"dtype must be one of {', '.join(_BY_NUMPY_NAME)}, got {value!r}"
        ) from None


def promote(first: DType, second: DType) -> DType:
    if {first, second} == {f16, bf16}:
        return f32
    return first if first.precision >= second.precision else second


def fits_float32(number: float) -> bool:
    """Whether float32 has it with all its digits."""
    limits = np.finfo(np.float32)
    return not (0 < abs(number) < float(limits.tiny) or float(limits.max) < abs(number) < np.inf)


@attrs.frozen(repr=False)
class TensorType:
    """The static type of a value."""

    dtype: DType
    shape: Shape = attrs.field(converter=Shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{self.shape}"
