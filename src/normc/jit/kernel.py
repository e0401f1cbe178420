"""Compile a graph to a kernel, which runs as NumPy source or as machine code."""

import functools
import itertools
import linecache
import os
import weakref
from collections.abc import Callable
from typing import Any

from normc.files import write_text
from normc.tracing.locations import located
from normc_codegen.schedule.scheduler import schedule
from normc_codegen.targets import pool
from normc_codegen.targets.native.compiler import COMPILING, is_available, llvm
from normc_codegen.targets.numpy.emitter import emit_numpy
from normc_codegen.targets.numpy.module import Emitted
from normc_ir.core.errors import ArgumentError, DTypeError, from_builtin
from normc_ir.core.graph import Graph
from normc_ir.core.layout import in_c_order
from normc_ir.text.parser import parse

TARGETS = ("numpy", "native", "auto")
_serial_numbers = itertools.count(1)


def check_target(target: str) -> None:
    if not isinstance(target, str) or target not in TARGETS:
        raise ArgumentError(f"target must be one of {', '.join(TARGETS)}, got {target!r}")
    if target == "native":
        llvm()


def _emit(graph: Graph) -> Emitted:
    with COMPILING:
        return emit_numpy(schedule(graph))


def _load(source: str, name: str) -> Callable[..., Any]:
    filename = f"<normc kernel {next(_serial_numbers)}: {name}>"
    # Tracebacks and profilers show the emitted lines for as long as the function lives.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    # A file is short and keeps no state, but the library has faster ways for large arrays.
    namespace.update(empty=pool.empty, empty_like=pool.empty_like, ascontiguousarray=in_c_order)
    function: Callable[..., Any] = namespace[name]
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function


class Kernel:
    """A compiled graph. Call it with one array per input, and optionally `out=`."""

    def __init__(self, graph: Graph, target: str, emitted: Emitted | None = None) -> None:
        self.graph, self.target, self._emitted = graph, target, emitted
        self.recent: Callable[..., Any] = no_entry
        self.function: Callable[..., Any]
        if target == "numpy":
            self.function = _load(self.source, self.name)
        else:
            with COMPILING:
                from normc_codegen.targets.native.function import NativeFunction

            self.function = NativeFunction(graph)

    @property
    def _file(self) -> Emitted:
        self._emitted = self._emitted or _emit(self.graph)
        return self._emitted

    @property
    def name(self) -> str:
        """That of the function in `source`."""
        return self._file.name

    @property
    def source(self) -> str:
        """The graph as a standalone NumPy module, whatever the target."""
        return self._file.source

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (result := self.recent(*args)) is not None:
            return result
        try:
            result = self.function(*args, **kwargs) if kwargs else self.function(*args)
        except (ValueError, TypeError) as error:
            raise located(from_builtin(error)) from None
        self.recent = recent_entry(self.function)
        return result

    def __repr__(self) -> str:
        inputs = ", ".join(f"{node.name}: {node.type}" for node in self.graph.inputs)
        return f"<{self.target} kernel {self.graph.name}({inputs})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (
            str(self.graph),
            self.target,
            self._file if self.target == "numpy" else None,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the source, a standalone module that defines the function `self.name`."""
        write_text(path, self.source)


def no_entry(*arguments: Any) -> None:
    """An entry that takes no call."""


def recent_entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """A quicker way to repeat a kernel's latest call. It returns None for any other arrays."""
    return getattr(function, "recent", None) or no_entry


@functools.lru_cache(64)
def _unpickle(text: str, target: str, emitted: Emitted | None) -> Kernel:
    """Cached, since a Dask worker receives the same kernel with every task."""
    return Kernel(parse(text), target, emitted)


def compile_graph(graph: Graph, target: str = "numpy") -> Kernel:
    """Compile a graph. The kernel serves every value of the graph's symbolic sizes."""
    if not isinstance(graph, Graph):
        raise DTypeError(f"compile: graph must come from trace or parse, got {graph!r}")
    check_target(target)
    if target == "auto":
        target = "native" if is_available() else "numpy"
    return Kernel(graph, target)
