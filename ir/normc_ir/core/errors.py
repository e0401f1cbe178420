"""Errors raised on purpose. Each is also the built-in that NumPy would raise."""

import importlib
import re
from types import ModuleType

import numpy as np


class NormcError(Exception):
    """The base of every error that normc raises on purpose."""


class ArgumentError(NormcError, ValueError):
    """An argument has a value that cannot be used."""


class ShapeError(NormcError, ValueError):
    """Shapes do not fit together."""


class AxisError(ShapeError, np.exceptions.AxisError):
    """An axis is out of range."""

    def __str__(self) -> str:
        return str(self.args[0])


class DTypeError(NormcError, TypeError):
    """An argument has the wrong type."""


class TraceError(NormcError, TypeError):
    """The program does something that a graph cannot record."""


class GraphError(NormcError, ValueError):
    """A graph is not well formed."""


class ParseError(NormcError, ValueError):
    """Text cannot be read. `line` and `column` count from 1."""

    def __init__(self, message: str, line: int, column: int) -> None:
        super().__init__(message, line, column)
        self.line = line
        self.column = column

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}: {self.args[0]}"


class MissingExtraError(NormcError, ImportError):
    """An optional dependency is not installed."""


def import_extra(module: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"{purpose} needs {package}. Install it with: pip install {package}"
        ) from error


def from_builtin(error: ValueError | TypeError) -> NormcError:
    """Translate a refusal from code shared with emitted files, which raise built-ins alone."""
    if isinstance(error, TypeError):
        return DTypeError(str(error))
    # With their spaces, these cannot be part of a name in an emitted file.
    is_shape = re.search(", got (shape|a ragged) |: no statistics of shape ", str(error))
    return ShapeError(str(error)) if is_shape else ArgumentError(str(error))
