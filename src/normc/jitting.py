"""Trace and compile on first use, and find the kernel again quickly."""

import functools
import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from types import MethodType
from typing import Any, NamedTuple

import attrs
import numpy as np

from normc.captures import Captures
from normc.kernel import Kernel, check_target, compile_graph
from normc.locations import located
from normc.operands import real_array
from normc.tensor import Symbolic
from normc.tracing import Arguments, map_arguments, name_of, trace
from normc_ir.errors import DTypeError, NormcError, from_builtin
from normc_ir.types import Array, TensorType, as_dtype

MAX_KERNELS = 64  # per jitted function
_MAX_CALL_SHAPES = 256
_PLAIN = frozenset({int, str, bool, type(None)})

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

    function: Callable[..., Any]
    order: list[int] | None  # of the arrays, where keywords came in another order
    captures: Captures | None  # of the static arguments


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
        target: str = "numpy",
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
        # This runs on every call, and on one row it costs as much as the arithmetic.
        key: list[Any] = [*kwargs]
        arrays = []
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is np.ndarray:
                key += value.dtype, value.shape
                arrays.append(value)
            elif kind in _PLAIN or (kind is float and value):
                key += kind, value
            else:
                key.append(_static_key(value))
        try:
            function, order, captures = self._shortcuts[tuple(key)]
        except (KeyError, TypeError):
            return self._call_slowly(key, arrays, args, kwargs)
        if captures is not None and not captures.unchanged():
            self._forget()
            return self._call_slowly(key, arrays, args, kwargs)
        if self._captures is not None and not self._captures.unchanged():
            return self._call_slowly(key, arrays, args, kwargs)
        try:
            return function(*(arrays if order is None else [arrays[index] for index in order]))
        except (ValueError, TypeError) as error:
            raise located(from_builtin(error)) from None

    def _call_slowly(
        self, key: list[Any], given: list[Array], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if any(isinstance(value, Symbolic) for value in (*args, *kwargs.values())):
            return self.function(*args, **kwargs)
        kernel, arrays, captures = self._specialize(args, kwargs)
        positions = {id(array): index for index, array in enumerate(given)}
        in_order = len(given) == len(arrays) and all(
            a is b for a, b in zip(given, arrays, strict=False)
        )
        # A shortcut cannot convert arguments, or tell apart two that are one array.
        if (in_order and not kwargs) or (
            len(positions) == len(given) == len(arrays) and all(id(a) in positions for a in arrays)
        ):
            if len(self._shortcuts) >= _MAX_CALL_SHAPES:
                self._shortcuts.clear()
            order = None if in_order else [positions[id(array)] for array in arrays]
            self._shortcuts[tuple(key)] = _Shortcut(kernel.function, order, captures or None)
        return kernel(*arrays)

    def kernel(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """The kernel that a call with these arguments runs. It takes the arrays among them."""
        return self._specialize(args, kwargs)[0]

    def _forget(self) -> None:
        self._shortcuts.clear()
        self._kernels.cache_clear()

    def _as_argument(self, name: str, value: Any) -> Any:
        label = f"{name_of(self.function)}: {name}"
        if self._array_names is None or name == "eps":
            is_array = isinstance(value, list) or hasattr(value, "__array__")
            is_array = is_array and not isinstance(value, np.integer | type)
        else:
            is_array = name in self._array_names and value is not None
        if is_array:
            array = real_array(value, label)
            return array.astype(np.float64) if array.dtype.kind in "iu" else array
        try:
            hash(_static_key(value))
        except TypeError:
            raise DTypeError(
                f"{label} must be an array or hashable, got {type(value).__name__}"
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
        return kernel, [x for x in values.values() if isinstance(x, np.ndarray)], captures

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
                signature.append((name, as_dtype(value.dtype)[dims]))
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
        statics = (x.value for _, x in signature if isinstance(x, _Static))
        return compile_graph(graph, self.target), Captures(statics, captures.names)


def jit(function: Callable[..., Any] | None = None, /, *, target: str = "numpy") -> Any:
    """Compile `function` on first use. Works as `@nc.jit` and as `@nc.jit(target=...)`.

    Arrays and lists are inputs; Python numbers and other arguments are fixed in the kernel.
    """
    return functools.partial(jit, target=target) if function is None else Jitted(function, target)
