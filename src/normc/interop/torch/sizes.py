"""Keep torch's symbolic sizes symbolic.

A kernel fixes some sizes for speed. What torch records must not: torch.compile would start again
for each new value, and torch.export would refuse to call them dynamic.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from normc.interop.torch import kernels
from normc.interop.torch.ops import sizes_in
from normc.jit.jitted import Jitted
from normc.tracing.trace import map_arguments, trace
from normc_ir.core.graph import Graph
from normc_ir.core.sizes import resolve
from normc_ir.core.types import as_dtype

Traced = tuple[Graph, list[torch.Tensor]]  # with the graph's inputs
Naming = Callable[[torch.SymInt], str]


def _by_value(size: torch.SymInt) -> str:
    """For a program that needs sizes to be equal, where torch does not know yet that they are."""
    return str(size if size.node.hint is None else size.node.hint)


def _trace(jitted: Jitted, values: Sequence[Any], keywords: Sequence[str], name: Naming) -> Traced:
    tensors: list[torch.Tensor] = []
    symbols: dict[str, str] = {}

    def dim(size: int | torch.SymInt) -> int | str:
        return size if isinstance(size, int) else symbols.setdefault(name(size), f"N{len(symbols)}")

    def type_of(_: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        tensors.append(value)
        return as_dtype(kernels.numpy_type(value))[[*map(dim, value.shape)]]

    args, kwargs = map_arguments(jitted.function, kernels.split(values, keywords), type_of)
    return trace(jitted.function, *args, **kwargs), tensors


def general_graph(jitted: Jitted, values: Sequence[Any], keywords: Sequence[str]) -> Traced | None:
    """A graph in which each size that torch leaves open is open, if the program allows one."""
    sizes = (size for x in values if isinstance(x, torch.Tensor) for size in x.shape)
    has_list = any(isinstance(x, list) for x in values)  # only jit knows whether that is an array
    if has_list or not any(isinstance(size, torch.SymInt) for size in sizes):
        return None
    for naming in str, _by_value:
        with contextlib.suppress(Exception):  # the program may need numbers for its sizes
            return _trace(jitted, values, keywords, naming)
    return None


def result_shapes(graph: Graph, tensors: Sequence[torch.Tensor]) -> list[tuple[int, ...]]:
    """They hold for inputs that fit the graph, so torch is told to check that."""
    sizes = sizes_in(graph, tensors)
    for node, tensor in zip(graph.inputs, tensors, strict=True):
        for dim, size in zip(node.shape, tensor.shape, strict=True):
            torch._check(size == resolve(dim, sizes))  # type: ignore[no-untyped-call]
    return [y.shape.resolve(sizes) for y in graph.outputs]
