"""Turn a program and its NAME=VALUE arguments into a graph, and the arrays to run it on."""

import ast
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from normc.cli.array_files import is_array_file, read_array, read_arrays
from normc.operands import real_array
from normc.programs import PROGRAMS
from normc.tracing import trace
from normc_ir.errors import ArgumentError, NormcError, ParseError
from normc_ir.graph import Graph
from normc_ir.parser import parse, parse_type
from normc_ir.types import Array, TensorType, as_dtype


@attrs.frozen
class Program:
    graph: Graph
    given: dict[str, Any]  # values for the graph's inputs, by name

    def arrays(self) -> list[Any]:
        """A value for every input."""
        if missing := [name for name in self.graph.input_names if name not in self.given]:
            raise ArgumentError(
                f"{self.graph.name} needs an array for {', '.join(missing)}, "
                f"as in {missing[0]}=data.npy"
            )
        return [self.given[name] for name in self.graph.input_names]


def _clean(name: str, array: Array) -> Array:
    array = real_array(array, name)
    return array.astype(np.float64) if array.dtype.kind in "iu" else array


def _value(name: str, text: str) -> Any:
    if is_array_file(text):
        return _clean(name, read_array(name, text))
    if "[" in text and not text.startswith("["):
        try:
            return parse_type(text)
        except ParseError as error:
            raise ArgumentError(f"{name}={text}: {error}") from None
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        pass
    try:
        return float(text)  # inf and nan
    except ValueError:
        raise ArgumentError(
            f"{name} must be a type such as f32[N,768], a .npy or .npz file, or a Python literal, "
            f"got {text!r}"
        ) from None


def read_arguments(words: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for word in words:
        name, equals, text = (part.strip() for part in word.partition("="))
        if equals:
            found = {name: _value(name, text)}
        elif is_array_file(word):
            found = {key: _clean(key, array) for key, array in read_arrays(word).items()}
        else:
            raise ArgumentError(f"an argument must be NAME=VALUE or a .npz file, got {word!r}")
        if twice := sorted(found.keys() & values.keys()):
            raise ArgumentError(f"{twice[0]} is given twice")
        values |= found
    return values


@contextmanager
def _users_code(path: str) -> Iterator[None]:
    """A fault in the user's file is the user's mistake: give its line, and no traceback."""
    try:
        yield
    except (NormcError, OSError):
        raise
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
        place = f"{path}:{lines[-1]}" if lines else path
        raise ArgumentError(f"{place}: {type(error).__name__}: {error}") from None


def _function_in(path: str, name: str) -> Callable[..., Any]:
    sys.path.insert(0, str(Path(path).resolve().parent))  # as `python file.py` does
    namespace = runpy.run_path(path, run_name=f"<{Path(path).stem}>")
    if not callable(function := namespace.get(name)):
        defined = [
            k
            for k, v in namespace.items()
            if getattr(v, "__module__", None) == namespace["__name__"]
        ]
        raise ArgumentError(f"write {path}:FUNCTION with one of {', '.join(defined)}; got {name!r}")
    return function  # type: ignore[no-any-return]


def _traced(function: Callable[..., Any], values: dict[str, Any]) -> Program:
    arrays = {name: x for name, x in values.items() if isinstance(x, np.ndarray)}
    keywords = values | {name: as_dtype(x.dtype)[x.shape] for name, x in arrays.items()}
    parameters = inspect.signature(function).parameters.values()
    positional = [
        keywords.pop(p.name)
        for p in parameters
        if p.kind is p.POSITIONAL_ONLY and p.name in keywords
    ]
    return Program(trace(function, *positional, **keywords), arrays)


def _stored(path: str, values: dict[str, Any]) -> Program:
    try:
        graph = parse(Path(path).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path} must be UTF-8 text: {error}") from None
    except ParseError as error:
        raise ArgumentError(f"{path}: {error}") from None
    for name, value in values.items():
        if name not in graph.input_names or isinstance(value, TensorType):
            raise ArgumentError(
                f"{path} fixes its types; it takes values for {', '.join(graph.input_names)}, "
                f"got {name}={value if isinstance(value, TensorType) else '...'}"
            )
    return Program(graph, values)


def load_program(source: str, values: dict[str, Any]) -> Program:
    if source in PROGRAMS:
        return _traced(PROGRAMS[source], values)
    path, _, name = (source, "", "") if source.endswith(".py") else source.rpartition(":")
    if path.endswith(".py"):
        with _users_code(path):
            return _traced(_function_in(path, name), values)
    if Path(source).exists():
        return _stored(source, values)
    raise ArgumentError(
        f"the program must be file.py:function, an IR text file, or one of {', '.join(PROGRAMS)}; "
        f"got {source!r}, which is no file"
    )
