"""Prove cheaply that all which a function reads, besides its arrays, is as it was.

A trace fixes the values that it reads. `Captures` lists conditions under which another trace would
give the same graph. Where it meets something whose state it cannot see, such as a random generator,
a file or a clock, it gives up, and the function is traced on every call.
"""

import abc
import builtins
import functools
import inspect
import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from normc.jit.purity import CONTAINERS, PLAIN_BASES, is_ours, is_pure, is_stateless
from normc.jit.uses import Path, Uses, uses_in
from normc.tracing.tensor import Tensor

# Beyond these, tracing again is as quick as checking.
_MOST_VALUES = 2000
_MOST_BYSTANDER_BYTES = 2**20  # in arrays that only lie in some object that the function uses

Guard = Callable[[], bool] | None  # whether nothing has changed; None if nothing can

_MISSING = object()
_ONLY_WRITE = {(list, "append"), (list, "extend"), (set, "add")}
_METHODS = FunctionType, staticmethod, classmethod
_TUPLE_FIELD = type(Uses.globals)  # of any named tuple
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}  # they have run, once an instance exists
# These only describe a class or its instances.
_BOOKKEEPING = {
    *("__repr__", "__replace__", "_abc_impl", "__abstractmethods__", "__annotations__"),
    *("__annotate_func__", "__annotations_cache__", "__orig_bases__", "__type_params__"),
    *("__dataclass_fields__", "__dataclass_params__", "__attrs_attrs__", "__attrs_props__"),
}


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else [*container]


def _holds(container: Any, items: list[Any]) -> bool:
    now = _items(container)
    return len(now) == len(items) and all(map(operator.is_, now, items))


def _bits(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return _MISSING


@functools.lru_cache(256)
def _compiled(conditions: tuple[str, ...]) -> CodeType:
    """As one expression they take a fifth of the time of a loop. They hold no user's text."""
    source = (
        "def unchanged():\n"
        f"    try: return {' and '.join(conditions)}\n"
        "    except (AttributeError, KeyError, ValueError): return False"
    )
    return compile(source, "<normc captures>", "exec")


class Captures:
    """A snapshot of all that a call of `function` can read, given its `fixed` arguments."""

    def __init__(self, function: Callable[..., Any], fixed: Mapping[str, Any]) -> None:
        self.is_complete = True
        self.holds_traced_value = False
        self.may_be_written = False  # whether the function could itself change what it reads
        self._conditions: dict[str, None] = {}
        self._operands: dict[int, tuple[str, Any]] = {}  # by id, each with its name
        self._pending: deque[tuple[Any, Path | None]] = deque()
        self._seen: dict[tuple[int, Path | None], Any] = {}
        self._bystander_bytes = 0
        self._constructors: list[Any] = []  # of the objects seen, in case the function makes more
        self._finds_classes = False
        self._visit_call(function, fixed)
        while self._pending and len(self._seen) < _MOST_VALUES:
            value, path = self._pending.popleft()
            if (id(value), path) not in self._seen and value is not _MISSING:
                self._seen[id(value), path] = value
                self._visit(value, path)
            while self._finds_classes and self._constructors:
                self._follow(self._constructors.pop())
        self.is_complete &= not self._pending

    def guard(self) -> Guard:
        if not self._conditions:
            return None
        namespace = dict(self._operands.values())
        exec(_compiled(tuple(self._conditions)), namespace)
        return namespace["unchanged"]  # type: ignore[no-any-return]

    @property
    def values(self) -> list[Any]:
        """Each object that the function can read, and each name that it reads one by."""
        return [*self._seen.values(), *(value for _, value in self._operands.values())]

    def _require(self, condition: str, *operands: Any) -> None:
        known = self._operands
        names = [known.setdefault(id(x), (f"v{len(known)}", x))[0] for x in operands]
        self._conditions[condition.format(*names)] = None

    def _follow(self, value: Any, paths: Iterable[Path] = ((),)) -> None:
        self._pending += [(value, path) for path in sorted(paths)]

    def _follow_all(self, values: Iterable[Any]) -> None:
        """They lie in something that the function uses, so it may use them in any way, or not."""
        self._pending += [(value, None) for value in values if not is_stateless(value)]

    def _entry(self, namespace: dict[str, Any], name: str) -> Any:
        if name not in namespace:
            self._require("{} not in {}", name, namespace)
            return _MISSING
        self._require("{}[{}] is {}", namespace, name, namespace[name])
        return namespace[name]

    def _attribute(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, _MISSING)
        same = "==" if type(value) is MethodType else "is"  # each read binds a method anew
        self._require(f"{{}}({{}}, {{}}, {{}}) {same} {{}}", getattr, owner, name, _MISSING, value)
        return value

    def _visit(self, value: Any, path: Path | None) -> None:
        kind = type(value)
        if kind is Tensor:
            self.holds_traced_value = True
        elif is_stateless(value) or (is_pure(value) and kind is not FunctionType):
            pass
        elif kind in (np.ndarray, np.memmap):
            self._visit_array(value, is_bystander=path is None)
        elif path and (kind, path[0]) in _ONLY_WRITE:
            self.holds_traced_value |= Tensor in map(type, value)
        elif path and kind not in CONTAINERS:
            self._visit_path(value, path[0], path[1:])
        elif kind is FunctionType:
            self._visit_call(value, {})
            if vars(value) and not is_pure(value):
                self._visit_items(vars(value))
        elif kind is MethodType:
            self._visit_call(value, {})
        elif kind is functools.partial:
            self._follow_all([value.func, value.args, value.keywords])
        elif kind is BuiltinMethodType:
            self._follow(value.__self__)
        elif kind is property:
            self._follow_all([value.fget, value.fset])
        elif kind in (staticmethod, classmethod) or (
            is_ours(value) and hasattr(value, "__wrapped__")
        ):
            self._follow(value.__wrapped__)
        elif isinstance(value, type):
            self._visit_class(value, may_be_called=True)
        else:
            self._visit_object(value)

    def _visit_array(self, array: Any, is_bystander: bool) -> None:
        self._bystander_bytes += array.nbytes * is_bystander
        self.is_complete &= self._bystander_bytes <= _MOST_BYSTANDER_BYTES
        self.is_complete &= not array.dtype.hasobject
        if self.is_complete:
            self.may_be_written = True
            self._require("{}({}) == {}", _bits, array, _bits(array))

    def _visit_items(self, container: Any) -> None:
        if len(container) > _MOST_VALUES:
            self.is_complete = False
            return
        self._follow_all(items := _items(container))
        if not isinstance(container, tuple | frozenset):
            self.may_be_written = True
            if items:
                self._require("{}({}, {})", _holds, container, items)
            else:
                self._require("not {}", container)

    def _visit_path(self, owner: Any, name: str, rest: Path) -> None:
        """The function takes this attribute, and does nothing else with its owner."""
        kind = type(owner)
        if kind is ModuleType:
            self._follow(self._entry(vars(owner), name), [rest])
            self.is_complete &= name in vars(owner)  # or the module's `__getattr__` answers
            return
        found = inspect.getattr_static(owner, name, _MISSING)
        is_data = not hasattr(found, "__get__") or type(found) in (
            MemberDescriptorType,
            _TUPLE_FIELD,
        )
        if isinstance(kind.__getattribute__, FunctionType) or found is _MISSING:
            self._follow(owner)
        elif is_data or isinstance(found, _METHODS) or is_ours(found):
            self._follow(self._attribute(owner, name), [rest])
        elif type(found) is property and found.fget and not isinstance(owner, type):
            self._require("{}({}) is {}", type, owner, kind)
            self._follow(MethodType(self._attribute(kind, name).fget, owner))
        else:
            self._follow(owner)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, ModuleType) or any(
            is_pure(base) and base not in PLAIN_BASES and not base.__module__.startswith("normc")
            for base in kind.__mro__
        ):
            self.is_complete = False  # an iterator, say, whose state is not in its attributes
            return
        if isinstance(value, CONTAINERS):
            self._visit_items(value)
            self._follow(getattr(value, "default_factory", None))
        if kind in CONTAINERS:
            return
        self._require("{}({}) is {}", type, value, kind)
        if kind.__dictoffset__:
            attributes = self._attribute(value, "__dict__")
            self.is_complete &= attributes is not _MISSING
            self._visit_items(attributes if self.is_complete else ())
        for base in kind.__mro__:
            slots = [k for k, x in vars(base).items() if type(x) is MemberDescriptorType]
            self._follow_all([self._attribute(value, k) for k in slots if k != "__dict__"])
            self.may_be_written |= bool(slots)
        self._visit_class(kind, may_be_called=False)

    def _visit_class(self, kind: type, may_be_called: bool) -> None:
        for base in *kind.__mro__, *inspect.getmro(type(kind)):  # its metaclass answers for it too
            if base in PLAIN_BASES or base is abc.ABCMeta or is_pure(base):
                continue
            self.may_be_written = True
            self._require("{}({}, {})", _holds, vars(base), _items(vars(base)))
            self._finds_classes |= classmethod in map(type, vars(base).values())
            for name, value in vars(base).items():
                if name in _CONSTRUCTORS and not may_be_called:
                    self._constructors.append(value)
                elif name not in _BOOKKEEPING and type(value) is not _TUPLE_FIELD:
                    self._follow_all([value])

    def _visit_call(self, function: Any, fixed: Mapping[str, Any]) -> None:
        """`fixed` has those of its arguments whose values are known, by name."""
        given = dict(fixed)
        if type(function) is MethodType:
            owner, function = function.__self__, function.__func__
            code = getattr(function, "__code__", None)
            given[code.co_varnames[0] if code and code.co_argcount else ""] = owner
        if type(function) is not FunctionType or is_pure(function):
            self._follow_all(given.values())
            is_function = type(function) is FunctionType
            self._follow(getattr(function, "__wrapped__", None) if is_function else function)
            return
        code = function.__code__
        uses = uses_in(code)
        self.is_complete &= not uses.reaches_out
        self._finds_classes |= uses.finds_classes
        self._require("{}.__code__ is {}", function, code)
        for name in "__defaults__", "__kwdefaults__":
            if getattr(function, name):
                self._follow(self._attribute(function, name))
        for name, paths in uses.globals.items():
            if (value := self._entry(function.__globals__, name)) is _MISSING:
                value = self._entry(vars(builtins), name)
            self._follow(value, paths)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._require("{}.cell_contents is {}", cell, _contents(cell))
            self._follow(_contents(cell), uses.locals.get(name, ()))
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name, value in given.items():
            self._follow(value, uses.locals.get(name, ()) if name in named else [()])
