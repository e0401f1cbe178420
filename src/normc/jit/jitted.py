"""Trace and compile on first use, and find the kernel again quickly."""

import functools
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from operator import call, is_
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from normc.jit.captures import Captures, Guard
from normc.jit.kernel import Kernel, check_target, no_entry, recent_entry
from normc.jit.sharing import Kernels
from normc.jit.signatures import SymbolicAxes, fixed_key, leading_axes, signatures
from normc.jit.traces import Layout, Trace, Traces
from normc.tracing.dtypes import as_reals
from normc.tracing.locations import located
from normc.tracing.operands import has_own_operators, real_array, refuse_own_operators
from normc.tracing.tensor import Symbolic, recording
from normc.tracing.trace import map_arguments, name_of
from normc_ir.core.errors import DTypeError, NormcError, from_builtin
from normc_ir.core.types import Array

_MAX_CALL_SHAPES = 256
_PLAIN = frozenset({int, str, bool, type(None)})

# How many kernels are compiled before they are shared. One built-in serves every model's widths.
_PATIENCE, _BUILT_IN_PATIENCE = 2, 16

# How to call a jitted function on the lazy arrays of a module: (jitted, args, kwargs).
LAZY_CALLS: dict[str, Callable[..., Any]] = {}


class _Shortcut(NamedTuple):
    """What a call with the very same shapes and fixed values needs."""

    kernel: Kernel
    order: list[int] | None  # of the arrays, where keywords came in another order
    converters: list[Callable[[Array], Array]]  # one for each array, if some are integers
    constants: list[Array]
    guard: Guard


class Specialized(NamedTuple):
    """The kernel for a call, and the arrays among its arguments, as they were given."""

    kernel: Kernel
    arrays: list[Array]
    needs_exact_integers: bool

    def converter(self, position: int) -> Callable[[Array], Array]:
        """It makes the kernel's input from an argument, or from a part of one."""
        graph = self.kernel.graph
        label = f"{graph.name}: {graph.input_names[position]}"
        return functools.partial(as_reals, label=label, must_be_exact=self.needs_exact_integers)


class _NotArrays(Exception):
    """A call has Dask arrays, or traced tensors among its arguments or in its closure."""


def _never() -> bool:
    return False


def _arrays_in(values: dict[str, Any]) -> list[Array]:
    return [x for x in values.values() if isinstance(x, ndarray)]


def _plain(value: Any) -> Any:
    """A NumPy float, or a subclass such as a memory map, as an array, if that loses nothing."""
    return value if has_own_operators(value) else np.asarray(value)


def _lazy_call(value: object) -> Callable[..., Any] | None:
    module = type(value).__module__
    return next((call for name, call in LAZY_CALLS.items() if module.startswith(name)), None)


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
        self._recent: tuple[Guard, Callable[..., Any]] = None, no_entry
        self._shortcuts: dict[Hashable, _Shortcut] = {}
        self._traces = Traces(function)
        self._kernels = Kernels(target, _PATIENCE if array_names is None else _BUILT_IN_PATIENCE)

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
        guard, entry = self._recent
        if not kwargs and (guard is None or guard()) and (result := entry(*args)) is not None:
            return result
        try:
            shortcut, arrays = self._find(args, kwargs)
        except _NotArrays:
            pass
        else:
            function = shortcut.kernel.function
            try:
                result = function(*arrays)
            except (ValueError, TypeError) as error:
                raise located(from_builtin(error)) from None
            # The same arrays call for the same kernel.
            if not kwargs and len(args) == len(arrays):
                entry = recent_entry(function) if all(map(is_, args, arrays)) else no_entry
                self._recent = (None if entry is no_entry else shortcut.guard), entry
            return result
        values = (*args, *kwargs.values())
        if recording.get() or any(isinstance(value, Symbolic) for value in values):
            return self.function(*args, **kwargs)
        return next(filter(None, map(_lazy_call, values)))(self, args, kwargs)

    def kernel(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """A kernel for a call with these arguments. It takes the arrays among them."""
        return self.specialize(args, kwargs).kernel

    def specialize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Specialized:
        """The kernel has no further inputs, and serves as many leading sizes as the program can."""
        layout, values = self._arguments(args, kwargs)
        trace = self._trace(layout, values, (*args, *kwargs.values()), runs_once=False)
        shared = self._kernels.any(trace.graph)
        kernel = self._kernels.exact(trace.graph) if shared.constants else shared.kernel
        return Specialized(kernel, _arrays_in(values), trace.needs_exact_integers)

    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Kernel, list[Array]]:
        """The kernel for this one call, and the arrays to give it."""
        shortcut, arrays = self._find(args, kwargs)
        return shortcut.kernel, arrays

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Shortcut, list[Array]]:
        # This runs on every call, and on one row it costs as much as the arithmetic.
        parts: list[Any] = [*kwargs]
        given = []
        for value in (*args, *kwargs.values()) if kwargs else args:
            kind = type(value)
            if kind is ndarray:
                parts += value.dtype, value.shape
                given.append(value)
            elif kind in _PLAIN or (kind is float and value):
                parts += kind, value
            elif isinstance(value, Symbolic) or _lazy_call(value):
                raise _NotArrays
            elif (
                isinstance(value, np.floating | np.ndarray)
                and type(array := _plain(value)) is np.ndarray
            ):
                parts += kind, array.dtype, array.shape
                given.append(array)
            else:
                parts.append(fixed_key(value))
        key = tuple(parts)
        try:
            shortcut = _, order, converters, constants, guard = self._shortcuts[key]
        except (KeyError, TypeError):
            return self._find_slowly(key, given, args, kwargs)
        if guard and not guard():
            return self._find_slowly(key, given, args, kwargs)
        arrays = given if order is None else [given[index] for index in order]
        if converters:
            arrays = list(map(call, converters, arrays))
        return shortcut, arrays + constants if constants else arrays

    def _find_slowly(
        self, key: Hashable, given: list[Array], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Shortcut, list[Array]]:
        if recording.get() and Captures(self.function, {}).holds_traced_value:
            raise _NotArrays
        # With the very arrays that the key saw, so that they can be found again below.
        pending, values = iter(given), [*args, *kwargs.values()]
        values = [
            next(pending)
            if isinstance(x, np.floating | np.ndarray) and type(_plain(x)) is np.ndarray
            else x
            for x in values
        ]
        layout, named = self._arguments(
            tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))
        )
        trace = self._trace(layout, named, (*args, *kwargs.values()), runs_once=True)
        kernel, constants = self._kernels.any(trace.graph)
        found = Specialized(kernel, _arrays_in(named), trace.needs_exact_integers)
        converters = list(map(found.converter, range(len(found.arrays))))
        arrays = list(map(call, converters, found.arrays))
        converters = [] if all(map(is_, arrays, found.arrays)) else converters
        ids, wanted = list(map(id, given)), list(map(id, found.arrays))
        # A shortcut cannot make arrays of lists, or tell apart keywords that are one array.
        is_by_position = not any(isinstance(x, ndarray | np.floating) for x in kwargs.values())
        can_repeat = (ids == wanted and is_by_position) or (
            len(set(ids)) == len(ids) and sorted(ids) == sorted(wanted)
        )
        if not (can_repeat and trace.is_repeatable):
            return _Shortcut(kernel, None, [], constants, _never), arrays + constants
        if len(self._shortcuts) >= _MAX_CALL_SHAPES:
            self._shortcuts.clear()
        order = None if ids == wanted else list(map(ids.index, wanted))
        shortcut = _Shortcut(kernel, order, converters, constants, trace.guard)
        self._shortcuts[key] = shortcut
        return shortcut, arrays + constants

    def as_argument(self, name: str, value: Any) -> Any:
        """An array for an input, and anything else as it is. It refuses what can be neither."""
        label = f"{name_of(self.function)}: {name}"
        if self._array_names is None:  # a built-in has a meaning of its own
            refuse_own_operators(value, label, name)
        if self._array_names is None or name == "eps":
            is_array = isinstance(value, list) or hasattr(value, "__array__")
            is_array = is_array and not isinstance(value, np.integer | type)
        else:
            is_array = name in self._array_names and value is not None
        if is_array:
            return real_array(value, label)
        try:
            hash(fixed_key(value))
        except TypeError:
            raise DTypeError(
                f"{label} must be an array or hashable, got {type(value).__name__}; "
                "pass each array as an argument of its own"
            ) from None
        return value

    def _arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Layout, dict[str, Any]]:
        values: dict[str, Any] = {}

        def record(name: str, value: Any) -> str:
            values[name] = self.as_argument(name, value)
            return name

        try:
            positional, keywords = map_arguments(self.function, (args, kwargs), record)
        except NormcError as error:
            raise located(error) from None
        return (positional, tuple(keywords.items())), values

    def _trace(
        self, layout: Layout, values: dict[str, Any], given: Sequence[Any], runs_once: bool
    ) -> Trace:
        names = *layout[0], *(name for _, name in layout[1])
        scalars = {name for name, x in zip(names, given, strict=True) if isinstance(x, np.generic)}
        tries = list(signatures(values, self.symbolic_axes(values), scalars))
        return self._traces.find(layout, tries, runs_once)


def jit(function: Callable[..., Any] | None = None, /, *, target: str = "auto") -> Any:
    """Compile `function` on first use. Works as `@nc.jit` and as `@nc.jit(target=...)`.

    Arrays and lists are inputs; Python numbers and other arguments are fixed in the kernel,
    until they keep changing.
    """
    return functools.partial(jit, target=target) if function is None else Jitted(function, target)
