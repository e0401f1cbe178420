"""Notice when something that a function reads besides its arguments has changed.

A trace fixes the globals, closure variables and attributes that it reads. Without this, a changed
`eps` or an array edited in place would silently keep its old value in a cached kernel.
"""

import functools
import inspect
import operator
import os
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from normc.tracing.locations import is_library
from normc.tracing.tensor import Tensor

_MISSING = object()
_IMMUTABLE = (int, float, str, bytes, type(None), np.generic, np.dtype, np.ufunc)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_installed(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def _names_in(code: CodeType) -> list[str]:
    nested = (const for const in code.co_consts if isinstance(const, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _names_in(inner))]


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _bits(array: Any) -> tuple[Any, ...]:
    if not isinstance(array, np.ndarray):  # a torch tensor, which counts most changes to itself
        is_plain = array.is_cpu and not array.requires_grad and array.dtype.itemsize != 2
        return array._version, array.data_ptr(), is_plain and array.numpy().tobytes()
    return array.shape, array.dtype, array.tobytes()


class Captures:
    """A snapshot of all that `roots` can reach by the names that their code mentions."""

    def __init__(self, roots: Iterable[Any], names: Iterable[str] = ()) -> None:
        self._bindings: list[tuple[Callable[[], Any], Any]] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._arrays: list[tuple[Any, tuple[Any, ...]]] = []
        self.names = {"__call__", *names}
        self._pending = list(roots)
        self._own_packages = {
            _package(getattr(getattr(root, "func", root), "__module__", ""))
            for root in self._pending
        }
        self._objects: list[tuple[Any, set[str]]] = []  # each with the names already tried on it
        seen: dict[int, Any] = {}
        while self._pending:
            while self._pending:
                value = self._pending.pop()
                if id(value) not in seen and not isinstance(value, _IMMUTABLE):
                    seen[id(value)] = value
                    self._visit(value)
            for owner, tried in self._objects:
                for name in self.names - tried:
                    self._visit_attribute(owner, name)
                tried |= self.names

    def __bool__(self) -> bool:
        return bool(self._bindings or self._containers or self._arrays)

    @property
    def holds_traced_value(self) -> bool:
        return any(type(value) is Tensor for _, value in self._bindings)

    def _is_foreign(self, module: object) -> bool:
        """Libraries are not searched: their state is vast, and is not the program's."""
        package = _package(module)
        is_installed = package not in self._own_packages and _is_installed(package)
        return is_library(module) or package in sys.stdlib_module_names or is_installed

    def unchanged(self) -> bool:
        for read, value in self._bindings:
            if read() is not value:
                return False
        for container, items in self._containers:
            now = _items(container)
            if len(now) != len(items) or not all(map(operator.is_, now, items)):
                return False
        return not self._arrays or all(_bits(array) == bits for array, bits in self._arrays)

    def _watch(self, read: Callable[..., Any], *arguments: Any) -> None:
        value = read(*arguments)
        if not (isinstance(value, ModuleType) and self._is_foreign(value.__name__)):
            self._bindings.append((functools.partial(read, *arguments), value))
            self._pending.append(value)

    def _visit(self, value: Any) -> None:
        if isinstance(value, np.ndarray) or hasattr(type(value), "data_ptr"):
            self._arrays.append((value, _bits(value)))
        elif isinstance(value, tuple | list | dict | set):
            self._pending += _items(value)
            if not isinstance(value, tuple):
                self._containers.append((value, _items(value)))
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif is_library(type(value).__module__) and hasattr(value, "__wrapped__"):
            self._pending.append(value.__wrapped__)
        elif is_library(type(value).__module__):  # a layer's own code reads all of its state
            self._pending.append(vars(value) if hasattr(value, "state_dict") else None)
        elif isinstance(value, type) and self._is_foreign(value.__module__):
            pass
        elif not inspect.isroutine(value):
            self._objects.append((value, set()))

    def _visit_function(self, function: FunctionType) -> None:
        if self._is_foreign(function.__globals__.get("__name__")):
            self._pending.append(getattr(function, "__wrapped__", None))
            return
        names = _names_in(function.__code__)
        self.names.update(names)
        for name in dict.fromkeys(names):
            if name in function.__globals__:
                self._watch(function.__globals__.get, name, _MISSING)
        for cell in function.__closure__ or ():
            self._watch(_contents, cell)
        self._pending += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]

    def _visit_attribute(self, owner: Any, name: str) -> None:
        found = inspect.getattr_static(owner, name, _MISSING)
        if found is _MISSING and hasattr(type(owner), "__getattr__"):  # as a torch module has
            if name[0] != "_" and getattr(owner, name, None) is getattr(owner, name, _MISSING):
                self._watch(getattr, owner, name, _MISSING)
        elif isinstance(found, property):
            self._pending.append(found.fget)
        elif isinstance(found, FunctionType | staticmethod | classmethod):
            self._pending.append(getattr(found, "__func__", found))
        elif found is not _MISSING and (
            inspect.ismemberdescriptor(found) or not hasattr(found, "__get__")
        ):
            self._watch(getattr, owner, name, _MISSING)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return _MISSING
