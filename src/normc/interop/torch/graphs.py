"""Trace a program for tensors whose values, and even sizes, may not be known.

A kernel fixes some sizes for speed. What torch records must not: torch.compile would start again
for each new value, and the exporters would refuse to call them dynamic.
"""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from normc.interop.torch.kernels import as_tensor, split
from normc.interop.torch.ops import evaluate
from normc.jit.jitted import Jitted
from normc.jit.signatures import array_type
from normc.tracing.trace import map_arguments, trace
from normc_ir.core.errors import TraceError
from normc_ir.core.graph import Graph
from normc_ir.core.types import bf16

Axis = tuple[str, int]  # of the input with that name
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class Traced(NamedTuple):
    graph: Graph
    inputs: list[torch.Tensor]
    again: Callable[[], Graph]


def example(number: Any) -> Any:
    """The value that a symbolic number has now, or any value if only the data can tell."""
    if isinstance(number, _SYMBOLIC):
        return number.node.pytype(2 if number.node.hint is None else number.node.hint)
    with warnings.catch_warnings(action="ignore"):  # a size is a tensor under torch.jit.trace
        return int(number)


def fixed(value: Any) -> Any:
    """`value` without symbolic numbers. What torch records then serves only for those values."""
    if isinstance(value, _SYMBOLIC):
        return value.node.pytype(value)
    if isinstance(value, list):  # torch's graphs have a subclass
        return list(map(fixed, value))
    return tuple(map(fixed, value)) if type(value) in (tuple, torch.Size) else value


def _numpy_type(tensor: torch.Tensor) -> np.dtype[Any]:
    name = str(tensor.dtype).removeprefix("torch.")
    return bf16.dtype if name == "bfloat16" else np.dtype(name)


def _open_axes(inputs: dict[str, torch.Tensor]) -> list[tuple[Axis, ...]]:
    """Groups of the axes that torch leaves open, which a program may need to be of one size."""
    groups: dict[Hashable, tuple[Axis, ...]] = defaultdict(tuple)
    for name, tensor in inputs.items():
        for axis, size in enumerate(tensor.shape):
            if type(size) is not int:
                symbol = str(size) if isinstance(size, torch.SymInt) else None
                for likeness in {None, axis, axis - tensor.ndim, symbol}:
                    groups[example(size), likeness] += ((name, axis),)
    return sorted(set(groups.values()), key=lambda group: (-len(group), group))


class _NoCapturedTensors(torch.overrides.TorchFunctionMode):
    """One would become a constant, though torch may record it, change it or differentiate by it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__array__", "numpy", "item", "tolist", "__float__"):
            raise TraceError(
                "under torch's compiler, tracers and transforms, a program must not read a tensor "
                "from outside itself; pass that tensor as an argument"
            )
        return func(*args, **kwargs or {})


def trace_call(jitted: Jitted, values: Sequence[Any], keywords: Sequence[str]) -> Traced:
    """Each size that torch leaves open is open in the graph, if the program allows that."""
    function, inputs = jitted.function, dict[str, torch.Tensor]()

    def record(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            inputs[name] = value
        elif isinstance(value := jitted.as_argument(name, fixed(value)), np.ndarray):
            inputs[name] = as_tensor(np.array(value))
        return value

    def with_symbols(symbols: dict[Axis, str]) -> Traced:
        def type_of(name: str, value: Any) -> Any:
            if name not in inputs:
                return value
            sizes = enumerate(map(example, inputs[name].shape))
            dims = [symbols.get((name, axis), size) for axis, size in sizes]
            return array_type(_numpy_type(inputs[name]), dims)

        args, kwargs = map_arguments(function, arguments, type_of)
        again = functools.partial(trace, function, *args, **kwargs)
        with _NoCapturedTensors():
            return Traced(again(), list(inputs.values()), again)

    arguments = map_arguments(function, split(values, keywords), record)
    traced = with_symbols(symbols := dict[Axis, str]())
    for number, group in enumerate(_open_axes(inputs)):
        with contextlib.suppress(Exception):  # the program may need these sizes as they are
            traced = with_symbols(trial := symbols | dict.fromkeys(group, f"N{number}"))
            symbols = trial
    return traced


def call(jitted: Jitted, values: Sequence[Any], keywords: Sequence[str]) -> Sequence[torch.Tensor]:
    """With torch's own ops, and no kernel."""
    graph, inputs, _ = trace_call(jitted, values, keywords)
    return evaluate(graph, inputs)
