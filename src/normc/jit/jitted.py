"""Trace and compile on first use, and find the kernel again quickly."""

import functools
import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from operator import is_
from types import MethodType
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy import ndarray

from normc.jit.captures import Captures
from normc.jit.kernel import Kernel, check_target, compile_graph, no_entry, recent_entry
from normc.tracing.locations import located
from normc.tracing.operands import has_own_operators, real_array
from normc.tracing.tensor import Symbolic, recording
from normc.tracing.trace import Arguments, IntegerType, map_arguments, name_of, trace
from normc_ir.core.errors import DTypeError, NormcError, TraceError, from_builtin
from normc_ir.core.types import Array, TensorType, as_dtype, f64

MAX_KERNELS = 64  # per jitted function
_MAX_CALL_SHAPES = 256
_PLAIN = frozenset({int, str, bool, type(None)})

# How to call a jitted function on the lazy arrays of a module: (jitted, args, kwargs).
LAZY_CALLS: dict[str, Callable[..., Any]] = {}

# Maps a call's arguments, by name, to the axes of each array that should be symbolic.
SymbolicAxes = Callable[[dict[str, Any]], dict[str, Collection[int]]]


def _static_key(value: Any) -> tuple[Any, ...]:
    """Tells apart what == does not: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(value, tuple | list):
        return type(value), *map(_static_key, value)
    if isinstance(value, float | np.floating):
        return type(value), float(value).hex()
    return type(value), value


@attrs.frozen
class _Static:
    """An argument that is fixed in the graph."""

    value: Any = attrs.field(eq=_static_key)


class _Shortcut(NamedTuple):
    """What a call with the very same shapes and static values needs."""

    kernel: Kernel
    order: list[int] | None  # of the arrays, where keywords came in another order
    captures: Captures | None  # of the static arguments


class _NotArrays(Exception):
    """A call has Dask arrays, or traced tensors among its arguments or in its closure."""


def _plain(value: Any) -> Any:
    """A NumPy float, or a subclass such as a memory map, as an array, if that loses nothing."""
    return value if has_own_operators(value) else np.asarray(value)


def _lazy_call(value: object) -> Callable[..., Any] | None:
    module = type(value).__module__
    return next((call for name, call in LAZY_CALLS.items() if module.startswith(name)), None)


def leading_axes(arguments: dict[str, Any]) -> dict[str, Collection[int]]:
    """Every axis but the last, unless it looks like channels or like a broadcast 1."""
    shapes = {name: x.shape for name, x in arguments.items() if isinstance(x, np.ndarray)}
    rank = max(map(len, shapes.values()), default=0)
    channels = {dim for shape in shapes.values() if len(shape) < rank for dim in shape[-1:]} - {1}

    def is_leading(shape: tuple[int, ...], axis: int) -> bool:
        if shape[axis] == 1:
            return (
                all(other[axis] == 1 for other in shapes.values() if len(other) == rank)
                and len(shape) == rank
            )
        return axis == 0 or shape[axis] not in channels

    return {
        name: [axis for axis in range(len(shape) - 1) if is_leading(shape, axis)]
        for name, shape in shapes.items()
    }


class Jitted:
    """A function that runs as a compiled kernel on arrays, and as itself inside a trace."""

    def __init__(
        self,
        function: Callable[..., Any],
        target: str = "auto",
        symbolic_axes: SymbolicAxes = leading_axes,
        array_names: Collection[str] | None = None,
    ) -> None:
        if not callable(function):
            raise DTypeError(f"jit: function must be callable, got {function!r}")
        check_target(target)
        if isinstance(function, Jitted):
            symbolic_axes, array_names = function.symbolic_axes, function._array_names
            function = function.function
        functools.update_wrapper(self, function, updated=())
        self.function: Callable[..., Any] = function
        self.target = target
        self.symbolic_axes: SymbolicAxes = symbolic_axes
        self._array_names: Collection[str] | None = array_names
        self._captures: Captures | None = None
        self._recent: Callable[..., Any] = no_entry
        self._shortcuts: dict[Hashable, _Shortcut] = {}
        self._kernels = functools.lru_cache(MAX_KERNELS)(self._compile)

    def __repr__(self) -> str:
        return f"<jitted {name_of(self.function)}, target {self.target}>"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        module, name = sys.modules.get(self.__module__), getattr(self, "__qualname__", "")
        named = getattr(module, name, None)
        if named is self:
            return name
        is_its_source = isinstance(named, Jitted) and named.function is self.function
        return Jitted, (named if is_its_source else self.function, self.target)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (result := self._recent(*args)) is not None:
            return result
        try:
            kernel, arrays = self.resolve(args, kwargs)
        except _NotArrays:
            pass
        else:
            try:
                result = kernel.function(*arrays)
            except (ValueError, TypeError) as error:
                raise located(from_builtin(error)) from None
            # The same arrays call for the same kernel, if the function reads nothing else.
            if not (kwargs or self._captures) and len(args) == len(arrays):
                self._recent = (
                    recent_entry(kernel.function) if all(map(is_, args, arrays)) else no_entry
                )
            return result
        values = (*args, *kwargs.values())
        if recording.get() or any(isinstance(value, Symbolic) for value in values):
            return self.function(*args, **kwargs)
        return next(filter(None, map(_lazy_call, values)))(self, args, kwargs)

    def kernel(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """The kernel that a call with these arguments runs. It takes the arrays among them."""
        return self._specialize(args, kwargs)[0]

    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Kernel, list[Array]]:
        """The kernel for a call, and the arrays to give it."""
        # This runs on every call, and on one row it costs as much as the arithmetic.
        key: list[Any] = [*kwargs]
        given = []
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is ndarray:
                key += value.dtype, value.shape
                given.append(value)
            elif kind in _PLAIN or (kind is float and value):
                key += kind, value
            elif isinstance(value, Symbolic) or _lazy_call(value):
                raise _NotArrays
            elif (
                isinstance(value, np.floating | np.ndarray)
                and type(array := _plain(value)) is np.ndarray
            ):
                key += array.dtype, array.shape
                given.append(array)
            else:
                key.append(_static_key(value))
        try:
            kernel, order, captures = self._shortcuts[tuple(key)]
        except (KeyError, TypeError):
            return self._resolve_slowly(key, given, args, kwargs)
        if (captures is None or captures.unchanged()) and (
            self._captures is None or self._captures.unchanged()
        ):
            return kernel, given if order is None else [given[index] for index in order]
        return self._resolve_slowly(key, given, args, kwargs)

    def _resolve_slowly(
        self, key: list[Any], given: list[Array], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Kernel, list[Array]]:
        if recording.get() and Captures([self.function]).holds_traced_value:
            raise _NotArrays
        # With the very arrays that the key saw, so that they can be found again below.
        pending, values = iter(given), [*args, *kwargs.values()]
        values = [
            next(pending)
            if isinstance(x, np.floating | np.ndarray) and type(_plain(x)) is np.ndarray
            else x
            for x in values
        ]
        kernel, arrays, captures = self._specialize(
            tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))
        )
        ids, wanted = list(map(id, given)), list(map(id, arrays))
        # A shortcut cannot convert arguments, or tell apart keywords that are one array.
        if (ids == wanted and not kwargs) or (
            len(set(ids)) == len(ids) and sorted(ids) == sorted(wanted)
        ):
            if len(self._shortcuts) >= _MAX_CALL_SHAPES:
                self._shortcuts.clear()
            order = None if ids == wanted else list(map(ids.index, wanted))
            self._shortcuts[tuple(key)] = _Shortcut(kernel, order, captures or None)
        return kernel, arrays

    def _forget(self) -> None:
        self._recent = no_entry
        self._shortcuts.clear()
        self._kernels.cache_clear()

    def _as_argument(self, name: str, value: Any) -> Any:
        label = f"{name_of(self.function)}: {name}"
        # A built-in has a meaning of its own, but a formula means what its operators do.
        if self._array_names is None and has_own_operators(value) and not np.ma.isMA(value):
            way = f"{name}.toarray()" if hasattr(value, "toarray") else f"np.asarray({name})"
            raise DTypeError(
                f"{label} must be a plain array, got a {type(value).__name__}, whose operators "
                f"differ from NumPy's; pass {way} if NumPy's are what you mean"
            )
        if self._array_names is None or name == "eps":
            is_array = isinstance(value, list) or hasattr(value, "__array__")
            is_array = is_array and not isinstance(value, np.integer | type)
        else:
            is_array = name in self._array_names and value is not None
        if is_array:
            return real_array(value, label)
        try:
            hash(_static_key(value))
        except TypeError:
            raise DTypeError(
                f"{label} must be an array or hashable, got {type(value).__name__}; "
                "pass each array as an argument of its own"
            ) from None
        return value

    def _specialize(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Kernel, list[Array], Captures]:
        try:
            values: dict[str, Any] = {}

            def record(name: str, value: Any) -> str:
                values[name] = self._as_argument(name, value)
                return name

            call = map_arguments(self.function, (args, kwargs), record)
            layout = call[0], tuple(call[1].items())
            if self._captures is not None and not self._captures.unchanged():
                self._forget()
            *general, exact = self._signatures(values)
            tries = (self._kernels(layout, signature, True) for signature in general)
            found = next(filter(None, tries), None) or self._kernels(layout, exact, False)
            assert found is not None
        except NormcError as error:
            located(error)
            raise
        kernel, captures = found
        if not captures.unchanged():
            self._forget()
            return self._specialize(args, kwargs)
        arrays = [x for x in values.values() if isinstance(x, np.ndarray)]
        return (
            kernel,
            [x.astype(np.float64) if x.dtype.kind in "iu" else x for x in arrays],
            captures,
        )

    def _signatures(self, values: dict[str, Any]) -> Iterator[tuple[tuple[str, Any], ...]]:
        """The types to try: all the symbolic sizes, then the batch alone, then none."""
        wanted = self.symbolic_axes(values)
        for limit in (None, 1, 0):
            symbols: dict[tuple[int, int], str] = {}
            signature: list[tuple[str, Any]] = []
            for name, value in values.items():
                if not isinstance(value, np.ndarray):
                    signature.append((name, _Static(value)))
                    continue
                dims: list[Any] = list(value.shape)
                for axis in wanted.get(name, ()):
                    if limit is None or axis < limit:
                        dims[axis] = symbols.setdefault(
                            (axis, dims[axis]), f"N{len(symbols) or ''}"
                        )
                is_integer = value.dtype.kind in "iu"
                signature.append(
                    (
                        name,
                        IntegerType(f64, dims, value.dtype)
                        if is_integer
                        else as_dtype(value.dtype)[dims],
                    )
                )
            yield tuple(signature)

    def _compile(
        self, layout: tuple[Any, Any], signature: tuple[tuple[str, Any], ...], may_fail: bool
    ) -> tuple[Kernel, Captures] | None:
        values = {name: x if isinstance(x, TensorType) else x.value for name, x in signature}
        call: Arguments = (
            tuple(values[name] for name in layout[0]),
            {keyword: values[name] for keyword, name in layout[1]},
        )
        try:
            graph = trace(self.function, *call[0], **call[1])
        except Exception:
            # The program may need numbers for its sizes. A real fault shows again with those.
            if may_fail:
                return None
            raise
        finally:
            captures = Captures([self.function])
            self._captures = captures or None
        if captures.holds_traced_value:
            raise TraceError(
                f"{name_of(self.function)} stores a traced value outside itself, which a kernel "
                "cannot do: return the value instead"
            )
        statics = (x.value for _, x in signature if isinstance(x, _Static))
        return compile_graph(graph, self.target), Captures(statics, captures.names)


def jit(function: Callable[..., Any] | None = None, /, *, target: str = "auto") -> Any:
    """Compile `function` on first use. Works as `@nc.jit` and as `@nc.jit(target=...)`.

    Arrays and lists are inputs; Python numbers and other arguments are fixed in the kernel.
    """
    return functools.partial(jit, target=target) if function is None else Jitted(function, target)
