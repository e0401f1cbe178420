"""Turn a program and its NAME=VALUE arguments into a graph, and the arrays to run it on."""

import ast
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from normc.cli.array_files import is_array_file, path_and_key, read_array, read_arrays
from normc.jit.jitted import Jitted
from normc.jit.signatures import array_type
from normc.programs import PROGRAMS
from normc.tracing.dtypes import as_reals
from normc.tracing.operands import real_array
from normc.tracing.trace import record_call, signature_of
from normc_ir.core.errors import ArgumentError, NormcError, ParseError
from normc_ir.core.graph import Graph
from normc_ir.core.limits import MAX_TEXT
from normc_ir.core.types import TensorType
from normc_ir.text.parser import parse, parse_type


@attrs.frozen
class Program:
    graph: Graph
    given: dict[str, Any]  # values for the graph's inputs, by name
    needs_exact_integers: bool = False

    def arrays(self) -> list[Any]:
        return list(map(self.as_input, self.graph.input_names, self.values()))

    def as_input(self, name: str, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return as_reals(value, f"{self.graph.name}: {name}", self.needs_exact_integers)

    def values(self) -> list[Any]:
        """A value for every input, as it was given."""
        if missing := [name for name in self.graph.input_names if name not in self.given]:
            raise ArgumentError(
                f"{self.graph.name} needs an array for {', '.join(missing)}, "
                f"as in {missing[0]}=data.npy"
            )
        return [self.given[name] for name in self.graph.input_names]


def _value(name: str, text: str) -> Any:
    if is_array_file(text):
        return real_array(read_array(name, text), name)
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


def files_in(words: Sequence[str]) -> list[str]:
    """The paths that `read_arguments` reads."""
    texts = (word.partition("=")[2].strip() or word for word in words)
    return [path_and_key(text)[0] for text in texts if is_array_file(text)]


def read_arguments(words: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for word in words:
        name, equals, text = (part.strip() for part in word.partition("="))
        if equals:
            found = {name: _value(name, text)}
        elif is_array_file(word):
            found = {key: real_array(array, key) for key, array in read_arrays(word).items()}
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
        raise ArgumentError(f"write {path}:FUNCTION with one of {defined}; got {name!r}")
    return function  # type: ignore[no-any-return]


def _traced(function: Callable[..., Any], values: dict[str, Any]) -> Program:
    """Given only arrays, leading sizes become symbols, as under `jit`."""
    arrays = {name: x for name, x in values.items() if isinstance(x, np.ndarray)}
    has_types = not arrays or any(isinstance(x, TensorType) for x in values.values())
    keywords = dict(values)
    for name, array in arrays.items():
        keywords[name] = array_type(array.dtype, array.shape) if has_types else array
    parameters = signature_of(function).parameters.values()
    positional = [
        keywords.pop(p.name)
        for p in parameters
        if p.kind is p.POSITIONAL_ONLY and p.name in keywords
    ]
    if has_types:
        graph, needs_exact_integers, _ = record_call(function, (tuple(positional), keywords))
        return Program(graph, arrays, needs_exact_integers)
    lists = {name: x for name, x in values.items() if isinstance(x, list)}
    call = Jitted(function).specialize(tuple(positional), keywords)
    return Program(call.kernel.graph, arrays | lists, call.needs_exact_integers)


def _read_text(path: str) -> Graph:
    if (size := Path(path).stat().st_size) > MAX_TEXT:
        raise ArgumentError(f"{path}: IR text may have at most {MAX_TEXT:,} bytes, got {size:,}")
    try:
        return parse(Path(path).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{path} must be UTF-8 text: {error}") from None
    except ParseError as error:
        raise ArgumentError(f"{path}: {error}") from None


def _read_onnx(path: str, norm: str) -> Graph:
    from normc import onnx

    if not norm:
        return onnx.load(path)
    norms = onnx.find_norms(path)
    for index, found in enumerate(norms):
        if norm in (str(index), found.name):
            return found.graph
    raise ArgumentError(
        f"{path} has {len(norms)} norms, and none is {norm!r}; see `normc list {path}`"
    )


def _stored(path: str, graph: Graph, values: dict[str, Any]) -> Program:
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
    path, _, name = (source, "", "") if source.lower().endswith(".py") else source.rpartition(":")
    if path.lower().endswith(".py"):
        with _users_code(path):
            return _traced(_function_in(path, name), values)
    if model := re.fullmatch(r"(.*?\.onnx)(?::(.*))?", source, re.IGNORECASE):
        return _stored(source, _read_onnx(*model.groups("")), values)
    if Path(source).exists():
        return _stored(source, _read_text(source), values)
    raise ArgumentError(
        f"the program must be file.py:function, an IR text or ONNX file, "
        f"or one of {', '.join(PROGRAMS)}; "
        f"got {source!r}, which is no file"
    )
