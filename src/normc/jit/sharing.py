"""Find a kernel by its graph. Graphs that differ only in sizes and constants can share one.

A graph is taken apart into an outline and the details that fill it. Details that keep changing
become symbols and inputs. With this call's values put back, the result is again the graph that was
traced, so sharing never guesses.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import attrs

from normc.jit.kernel import Kernel, compile_graph
from normc_codegen.names import Namespace
from normc_ir import ops
from normc_ir.core.errors import NormcError
from normc_ir.core.graph import Graph
from normc_ir.core.node import Node, placeholder
from normc_ir.core.sizes import Dim, Shape, Size, product, quotient
from normc_ir.core.types import Array, f64, fits_float32
from normc_ir.passes.simplify import optimize

MAX_KERNELS = 64  # per jitted function

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(OrderedDict[Key, Value]):
    """A cache that keeps the entries that were last asked for."""

    def fetch(self, key: Key, make: Callable[[], Value]) -> Value:
        with contextlib.suppress(KeyError):  # which another thread may also cause
            self.move_to_end(key)
            return self[key]
        self[key] = value = make()
        if len(self) > MAX_KERNELS:
            self.popitem(last=False)
        return value


class Shared(NamedTuple):
    kernel: Kernel
    constants: list[Array]  # the inputs that it takes after the traced graph's own


class Dissected(NamedTuple):
    graph: Graph
    optimized: Graph  # in which `sum(x) / n` is a mean already, and so stays one
    outline: Hashable
    sizes: tuple[Dim, ...]
    constants: tuple[bytes, ...]


def _sizes_in(node: Node) -> tuple[Dim, ...]:
    """Those that its parameters state."""
    if node.op is ops.size:
        return (node.params["of"],)
    return node.shape if not node.inputs or "shape" in node.params else ()


def _kind_of(node: Node) -> Hashable:
    details = "type", "shape", "of", "value"
    others = (value for name, value in node.params.items() if name not in details)
    return node.op, node.dtype.name, len(node.shape), *others


def _constants_of(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.nodes if node.op is ops.constant)


def dissect(graph: Graph) -> Dissected:
    optimized = optimize(graph)
    place = {node: position for position, node in enumerate(optimized.nodes)}
    steps = tuple((_kind_of(node), *map(place.get, node.inputs)) for node in optimized.nodes)
    return Dissected(
        graph,
        optimized,
        (graph.name, graph.input_names, steps, *map(place.get, optimized.outputs)),
        tuple(dim for node in optimized.nodes for dim in _sizes_in(node)),
        tuple(node.params["value"].tobytes() for node in _constants_of(optimized)),
    )


@attrs.define
class _History:
    """The first graph of an outline, and the positions of the details that have changed since."""

    first: Dissected
    sizes: set[int] = attrs.Factory(set)
    constants: set[int] = attrs.Factory(set)

    def add(self, now: Dissected) -> None:
        for changed, old, new in (
            (self.sizes, self.first.sizes, now.sizes),
            (self.constants, self.first.constants, now.constants),
        ):
            changed.update(i for i, (a, b) in enumerate(zip(old, new, strict=True)) if a != b)

    def general_sizes(self, now: Dissected) -> list[Dim]:
        """Sizes that changed alike get one symbol, and multiples of them follow."""
        symbols: dict[tuple[Dim, Dim], Size] = {}
        inputs = sum(len(node.shape) for node in now.graph.inputs)
        sizes: list[Dim] = []
        for position, (old, new) in enumerate(zip(self.first.sizes, now.sizes, strict=True)):
            if position not in self.sizes and not isinstance(new, Size):
                sizes.append(new)
            elif position < inputs or (old, new) in symbols:
                fresh = Size(1, (f"N{len(symbols) or ''}",))
                sizes.append(symbols.setdefault((old, new), fresh))
            else:
                sizes.append(_as_product(old, new, symbols))
        return sizes


def _as_product(old: Dim, new: Dim, symbols: dict[tuple[Dim, Dim], Size]) -> Dim:
    factors: list[Dim] = []
    for (was, now), symbol in symbols.items():
        while (old != new or isinstance(new, Size)) and (was, now) != (1, 1):
            before, after = quotient(old, was), quotient(new, now)
            if not (before and after):
                break
            old, new = before, after
            factors.append(symbol)
    if isinstance(new, Size):
        raise NormcError(f"size {new} is no product of the inputs' sizes")
    return product([new, *factors])


def _generalized(graph: Graph, sizes: list[Dim], lifted: list[Node]) -> Graph:
    """`graph` with these sizes, which takes the `lifted` constants as further inputs."""
    pending, scope = iter(sizes), Namespace(graph.input_names)
    new: dict[Node, Node] = {}
    inputs: dict[Node, Node] = {}
    for node in graph.nodes:
        shape = Shape([next(pending) for _ in _sizes_in(node)])
        params: dict[str, Any] = dict(node.params)
        if node.op is ops.input_:
            new[node] = inputs[node] = placeholder(str(node.name), node.dtype[shape])
        elif node in lifted:
            stored = f64 if node.params["value"].dtype == f64 else node.dtype
            inputs[node] = placeholder(scope.claim(node.name or "constant"), stored[shape])
            new[node] = inputs[node].retyped(node.dtype)
        else:
            params |= {"shape": shape} if "shape" in params else {}
            params |= {"of": shape[0]} if node.op is ops.size else {}
            new[node] = attrs.evolve(
                node, inputs=tuple(map(new.__getitem__, node.inputs)), params=params
            )
    return Graph(graph.name, inputs.values(), [new[node] for node in graph.outputs])


class Kernels:
    """Those of one function. After `patience` of them, it shares one wherever it can."""

    def __init__(self, target: str, patience: int) -> None:
        self._target, self._patience = target, patience
        self._kernels = Recent[Hashable, Kernel]()
        self._histories = Recent[Hashable, _History]()

    def exact(self, found: Dissected) -> Kernel:
        """The kernel that takes just the inputs of this graph."""
        key = found.outline, found.sizes, found.constants
        return self._kernels.fetch(key, lambda: compile_graph(found.graph, self._target))

    def any(self, found: Dissected) -> Shared:
        history = self._histories.fetch(found.outline, lambda: _History(found))
        history.add(found)
        is_known = (found.outline, found.sizes, found.constants) in self._kernels
        has_changed = history.sizes or history.constants
        if has_changed and not is_known and len(self._kernels) >= self._patience:
            with contextlib.suppress(NormcError):  # the program needs some size to be a number
                return self._shared(found, history)
        return Shared(self.exact(found), [])

    def _shared(self, found: Dissected, history: _History) -> Shared:
        sizes, nodes = history.general_sizes(found), list(_constants_of(found.optimized))
        # A kernel works in float64 for the sake of a number only if it can see that number.
        lifted = {
            position: node
            for position, node in enumerate(nodes)
            if position in history.constants
            and (node.shape or f64 in found.graph.precisions or fits_float32(node.params["value"]))
        }
        kept = (None if i in lifted else value for i, value in enumerate(found.constants))
        kernel = self._kernels.fetch(
            (found.outline, tuple(sizes), tuple(kept)),
            lambda: compile_graph(
                _generalized(found.optimized, sizes, list(lifted.values())), self._target
            ),
        )
        constants = [node.params["value"] for node in lifted.values()]
        return Shared(kernel, constants)
