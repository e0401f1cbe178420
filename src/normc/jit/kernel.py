"""Compile a graph to a kernel: emitted source, and the function that it defines."""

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
from normc_codegen.targets.numpy.emitter import emit_numpy
from normc_codegen.targets.numpy.module import Emitted
from normc_ir.core.errors import ArgumentError, DTypeError, from_builtin, import_extra
from normc_ir.core.graph import Graph
from normc_ir.text.parser import parse

TARGETS = ("numpy", "numba")
_serial_numbers = itertools.count(1)


def check_target(target: str) -> None:
    if not isinstance(target, str) or target not in TARGETS:
        raise ArgumentError(f"target must be one of {', '.join(TARGETS)}, got {target!r}")
    if target == "numba":
        import_extra("numba", 'target="numba"')


def _emit(graph: Graph, target: str) -> Emitted:
    if target == "numpy":
        return emit_numpy(schedule(graph))
    from normc_codegen.numba_target import emit_numba  # which imports Numba

    return emit_numba(schedule(graph))


def _load(source: str, name: str) -> Callable[..., Any]:
    filename = f"<normc kernel {next(_serial_numbers)}: {name}>"
    # Tracebacks and profilers show the emitted lines for as long as the function lives.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "normc.kernel"}
    exec(compile(source, filename, "exec"), namespace)
    function: Callable[..., Any] = namespace[name]
    weakref.finalize(function, linecache.cache.pop, filename, None)
    return function


class Kernel:
    """A compiled graph. Call it with one array per input, and optionally `out=`."""

    def __init__(self, graph: Graph, target: str, name: str, source: str) -> None:
        self.graph = graph
        self.target = target
        self.name = name
        self.source = source
        self.function = _load(source, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.function(*args, **kwargs) if kwargs else self.function(*args)
        except (ValueError, TypeError) as error:
            raise located(from_builtin(error)) from None

    def __repr__(self) -> str:
        inputs = ", ".join(f"{node.name}: {node.type}" for node in self.graph.inputs)
        return f"<{self.target} kernel {self.name}({inputs})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (str(self.graph), self.target, self.name, self.source)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the source, a standalone module that defines the function `self.name`."""
        write_text(path, self.source)


@functools.lru_cache(64)
def _unpickle(text: str, target: str, name: str, source: str) -> Kernel:
    """Cached, since a Dask worker receives the same kernel with every task."""
    return Kernel(parse(text), target, name, source)


def compile_graph(graph: Graph, target: str = "numpy") -> Kernel:
    """Compile a graph. The kernel serves every value of the graph's symbolic sizes."""
    if not isinstance(graph, Graph):
        raise DTypeError(f"compile: graph must come from trace or parse, got {graph!r}")
    check_target(target)
    emitted = _emit(graph, target)
    return Kernel(graph, target, emitted.name, emitted.source)
