"""What a traced function computes with: tensors that record, and sizes that are symbols."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from normc.tracing.locations import OWN_PACKAGES, user_frame
from normc_ir import ops
from normc_ir.core.errors import DTypeError, ShapeError, TraceError
from normc_ir.core.limits import check_node_count
from normc_ir.core.node import Node
from normc_ir.core.sizes import Dim, Shape, Size, as_dim, product, quotient

# The traced version of each NumPy function; `functions` fills it.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


class Recording:
    """What one trace notes besides its nodes, such as the user's frames and lines behind them."""

    def __init__(self) -> None:
        self.frames: dict[FrameType, None] = {}
        self.locations: dict[Node, str] = {}
        self.needs_exact_integers = False
        self.shows_symbol = False  # whether a symbol was taken in a way that a number would not be
        self.refusal: TraceError | None = None  # the program may catch it, and take another way


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def refused(message: str) -> TraceError:
    """An error that arrays would not have raised, so that the trace is void even if it goes on."""
    error = TraceError(message)
    if current := recording.get():
        current.refusal = current.refusal or error
    return error


def _traced_version(function: Any, suffix: str = "") -> Callable[..., Any]:
    if suffix or function not in IMPLEMENTATIONS:
        module = getattr(function, "__module__", "numpy")
        raise refused(f"{module}.{function.__name__}{suffix} is not supported in a traced program")
    return IMPLEMENTATIONS[function]


def _refusal(use: str) -> Callable[..., NoReturn]:
    def refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise refused(f"{use} needs the value of {self!r}, {self.why_unknown}")

    return refuse


def _seen_by_programs_as(kind: Callable[[Any], type]) -> Any:
    """A `__class__` under which a program's isinstance tests go as they would on real arrays."""

    def apparent_class(self: Any) -> type:
        asker = sys._getframe(1).f_globals.get("__name__")
        return type(self) if str(asker).partition(".")[0] in OWN_PACKAGES else kind(self)

    return property(apparent_class)


class Symbolic(NDArrayOperatorsMixin):
    """Anything whose arithmetic is recorded. Operators reach it through `__array_ufunc__`."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        function = _traced_version(ufunc, "" if method == "__call__" else f".{method}")
        if "out" in kwargs:
            raise refused(
                f"numpy.{ufunc.__name__} cannot write a traced value into an array: "
                "write `a = a + b` in place of `a += b` or `out=a`"
            )
        return function(*inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _traced_version(function)(*args, **kwargs)

    __bool__ = _refusal("a Python condition")
    __float__ = _refusal("float()")
    __int__ = __index__ = _refusal("an integer")


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return IMPLEMENTATIONS[getattr(np, name)](self, *args, **kwargs)  # type: ignore[no-any-return]

    method.__name__ = name
    return method


def _size_operator(name: str) -> Callable[..., Any]:
    """Arithmetic among sizes and Python numbers gives what a Python number would: a weak type."""

    def method(self: Any, *others: Any) -> Any:
        result = getattr(NDArrayOperatorsMixin, name)(self, *others)
        if isinstance(result, Tensor) and all(map(is_weak, (self, *others))):
            result.weak = True
        return result

    return method


def is_weak(value: object) -> bool:
    """Whether it takes its type from the other operands, as Python numbers do in NumPy."""
    if isinstance(value, Tensor):
        return value.weak
    return type(value) in (bool, int, float) or isinstance(value, Size)


class _Arithmetic(Symbolic):
    __slots__ = ()
    __add__, __radd__ = _size_operator("__add__"), _size_operator("__radd__")
    __sub__, __rsub__ = _size_operator("__sub__"), _size_operator("__rsub__")
    __mul__, __rmul__ = _size_operator("__mul__"), _size_operator("__rmul__")
    __truediv__, __rtruediv__ = _size_operator("__truediv__"), _size_operator("__rtruediv__")
    __pow__, __rpow__ = _size_operator("__pow__"), _size_operator("__rpow__")
    __neg__, __pos__, __abs__ = map(_size_operator, ("__neg__", "__pos__", "__abs__"))
    __lt__, __le__ = _size_operator("__lt__"), _size_operator("__le__")
    __gt__, __ge__ = _size_operator("__gt__"), _size_operator("__ge__")


def _in_place(name: str) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        result: Tensor = getattr(self, name)(other)
        if self.is_scalar or self.weak:
            return result  # NumPy has an immutable number here
        if self.is_shared:
            raise refused(
                f"an in-place operator on {self!r} would change an argument or a view: "
                "write `a = a + b` in place of `a += b`"
            )
        if result.node.shape != self.node.shape:
            raise ShapeError(
                f"an in-place operator cannot turn shape {self.node.shape} into {result.node.shape}"
            )
        if not np.can_cast(result.dtype, self.dtype, "same_kind") and self.dtype.kind in "biu":
            raise DTypeError(f"an in-place operator cannot store {result.dtype} in {self.dtype}")
        self.node = result.node.retyped(self.node.dtype)
        return self

    return method


class Tensor(_Arithmetic):
    """Stands for an array while a function is traced."""

    __slots__ = ("integer_dtype", "is_scalar", "is_shared", "node", "weak")
    why_unknown = "which a trace does not have: use nc.where to choose, and nc ops to compute"

    def __init__(self, node: Node) -> None:
        self.node = node
        self.weak = False
        self.integer_dtype: np.dtype[Any] | None = None  # the graph holds those as float64
        self.is_scalar = not node.shape and node.op is not ops.input_  # and no array with no axes
        self.is_shared = node.op is ops.input_  # as an array, it would share memory with another
        if (current := recording.get()) and (frame := user_frame()):
            check_node_count(len(current.locations))
            current.frames[frame] = None
            current.locations.setdefault(node, f"{frame.f_code.co_filename}:{frame.f_lineno}")

    def view(self, node: Node) -> Tensor:
        result = Tensor(node)
        result.is_shared = self.is_shared = True
        result.integer_dtype = self.integer_dtype
        return result

    def __repr__(self) -> str:
        return f"Tensor({self.node.type})"

    @property
    def shape(self) -> Shape:
        return tuple.__new__(Shape, map(traced_size, self.node.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.node.dtype.dtype if self.integer_dtype is None else self.integer_dtype

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def size(self) -> Dim:
        return traced_size(self.node.shape.size)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def _class_in_numpy(self) -> type:
        if self.weak:
            return type(self.dtype.type(0).item())
        return self.dtype.type if self.is_scalar else np.ndarray

    def __len__(self) -> int:
        if not self.ndim:
            raise TraceError(f"len() of {self!r}, which has no axes")
        return range(self.shape[0]).stop  # type: ignore[arg-type]

    def __getitem__(self, index: Any) -> Tensor:
        parts = index if isinstance(index, tuple) else (index,)
        whole = [isinstance(p, slice) and p.start is p.stop is p.step is None for p in parts]
        if not all(w or p is None or p is ... for w, p in zip(whole, parts, strict=True)):
            raise refused(f"only None, : and ... can index a traced tensor, got {index!r}")
        if sum(whole) > self.ndim or sum(part is ... for part in parts) > 1:
            raise ShapeError(f"index {index!r} does not fit shape {self.node.shape}")
        dims, shape = iter(self.node.shape), list[Dim]()
        for part in parts:
            taken = self.ndim - sum(whole) if part is ... else 1
            shape += [1] if part is None else [next(dims) for _ in range(taken)]
        return self.view(self.node.reshaped(Shape([*shape, *dims])))

    def reshape(self, *shape: Any, **kwargs: Any) -> Tensor:
        return _method("reshape")(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Tensor:
        return _method("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Tensor:
        return self.copy().ravel()

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise UnsupportedAttributeError(f"ndarray.{name} is not supported in a traced program")
        raise AttributeError(f"a traced tensor has no attribute {name!r}")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refused(
            f"{self!r} has no values to make an array of. It acts as one already, so leave out "
            "np.asarray or np.array, and change its type with .astype"
        )

    @classmethod
    def __torch_function__(cls, function: Any, *arguments: Any) -> NoReturn:
        raise TraceError(f"torch's {function.__name__} cannot be traced: use nc or NumPy ops")

    sum, mean, var, std, max, min = map(_method, ("sum", "mean", "var", "std", "max", "min"))
    any, all, clip, astype, copy = map(_method, ("any", "all", "clip", "astype", "copy"))
    squeeze, swapaxes, ravel = map(_method, ("squeeze", "swapaxes", "ravel"))
    __iadd__, __isub__, __imul__ = map(_in_place, ("__add__", "__sub__", "__mul__"))
    __itruediv__, __ipow__ = map(_in_place, ("__truediv__", "__pow__"))
    __iand__, __ior__, __ixor__ = map(_in_place, ("__and__", "__or__", "__xor__"))
    __class__ = _seen_by_programs_as(_class_in_numpy)
    __iter__ = _refusal("iteration")
    __setitem__ = _refusal("assignment to elements")


class UnsupportedAttributeError(TraceError, AttributeError):
    """Arrays have this attribute, but traced tensors do not."""


class TracedSize(_Arithmetic, Size):
    """A symbolic entry of `Tensor.shape`.

    Products and exact quotients stay sizes. Other arithmetic gives a scalar in the graph.
    """

    __slots__ = ()
    why_unknown = "a symbolic size: give that axis a number in its type"

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Size) or (type(other) is int and other >= 0):
            return traced_size(product([self, other]))
        return super().__mul__(other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        exact = quotient(self, as_dim(other))
        return _refusal(f"dividing by {other}")(self) if exact is None else traced_size(exact)

    def __mod__(self, other: Any) -> Any:
        self // other
        return 0

    def __eq__(self, other: object) -> Any:
        # Answering "no" for N == 1 would record a branch that is wrong for a batch of one.
        is_same = as_dim(self) == (as_dim(other) if isinstance(other, Size) else other)
        if isinstance(other, Size | int | float | np.number) and not is_same:
            _refusal(f"comparing with {other}")(self)
        return is_same

    def __repr__(self) -> str:
        if current := recording.get():
            current.shows_symbol = True
        return Size.__repr__(self)

    @property
    def __array_interface__(self) -> NoReturn:
        """NumPy asks as it makes an array of a shape, which then holds objects and not int64."""
        if current := recording.get():
            current.shows_symbol = True
        raise AttributeError("__array_interface__")

    def __ne__(self, other: object) -> Any:
        return not self == other

    __hash__ = _refusal("looking up in a set or dict")
    __class__ = _seen_by_programs_as(lambda size: int)


def traced_size(dim: Dim) -> Dim:
    return TracedSize(dim.factor, dim.symbols) if isinstance(dim, Size) else dim
