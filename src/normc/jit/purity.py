"""Which values have no state, and which functions depend on their arguments alone."""

import abc
import collections
import enum
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    NoneType,
    NotImplementedType,
    SimpleNamespace,
)
from typing import Any, Generic, TypeVar

import numpy as np

from normc.tracing.locations import OWN_PACKAGES
from normc_ir.core.types import DType, TensorType

SCALARS = frozenset({bool, int, float, complex, str, bytes, NoneType, EllipsisType, range})
CONTAINERS = (tuple, frozenset, list, set, dict, collections.OrderedDict, collections.defaultdict)
_ENUMS = enum.Enum, enum.ReprEnum, enum.IntEnum, enum.StrEnum
# An instance of these has no state but its items and its attributes.
PLAIN_BASES = frozenset({object, SimpleNamespace, abc.ABC, Generic, *_ENUMS, *SCALARS, *CONTAINERS})

_STATELESS = (
    *(np.number, np.bool_, np.dtype, np.finfo, np.iinfo, DType, TensorType, TypeVar),
    *(GetSetDescriptorType, MemberDescriptorType, NotImplementedType),
)
_PURE_PACKAGES = {
    *(*OWN_PACKAGES, "numpy", "ml_dtypes"),
    *("math", "builtins", "_operator", "itertools", "enum"),
}
_MADE_BY_PYTHON = 1 << 9  # among a class's flags
_IMPURE = {
    *("open", "input", "eval", "exec", "globals", "locals", "vars", "id", "__import__"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "open_memmap"),
    *("datetime64", "geterr", "get_printoptions"),
}


def is_ours(value: object) -> bool:
    """Whether its class is one of normc's."""
    return type(value).__module__.partition(".")[0] in OWN_PACKAGES


def is_stateless(value: object) -> bool:
    return type(value) in SCALARS or isinstance(value, _STATELESS)


def is_pure(value: Any) -> bool:
    """Whether it is a library's function or class that reads only what it is given."""
    if isinstance(value, np.ufunc):
        return any("O" not in loop for loop in value.types)  # or it calls a Python function
    if isinstance(value, FunctionType):  # `functools.wraps` overwrites its `__module__`
        module = value.__globals__.get("__name__")
    elif isinstance(value, type | type(np.sum)) or (
        isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType | None)
    ):
        module = value.__module__
    else:
        return False
    if module == "builtins" and getattr(value, "__flags__", 0) & _MADE_BY_PYTHON:
        return False  # `exec` gives its classes that module
    parts = str(module).split(".")
    return parts[0] in _PURE_PACKAGES and "random" not in parts and value.__name__ not in _IMPURE
