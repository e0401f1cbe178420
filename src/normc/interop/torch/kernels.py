"""Find and run kernels for torch tensors."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from normc.jit.jitted import Jitted
from normc.jit.kernel import Kernel, compile_graph
from normc.tracing.trace import Arguments
from normc_ir.core.types import Array, bf16
from normc_ir.passes.derivatives import vjp

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def numpy_type(tensor: torch.Tensor) -> np.dtype[Any]:
    name = str(tensor.dtype).removeprefix("torch.")
    return bf16.dtype if name == "bfloat16" else np.dtype(name)


def as_array(tensor: torch.Tensor) -> Array:
    """A view of the same memory."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy().view(bf16.dtype)
    return tensor.numpy(force=True)


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_tensors(results: Array | tuple[Array, ...]) -> Any:
    return tuple(map(as_tensor, results)) if isinstance(results, tuple) else as_tensor(results)


def as_scalar(tensor: torch.Tensor) -> Any:
    return numpy_type(tensor).type(tensor.item())


def is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def as_input(tensor: torch.Tensor) -> torch.Tensor:
    """Graphs have no integers."""
    return tensor.double() if is_integer(tensor) else tensor


def example(number: Any) -> Any:
    """The value that a symbolic number has now, or any value if only the data can tell."""
    if not isinstance(number, SYMBOLIC):
        return number
    return number.node.pytype(2 if number.node.hint is None else number.node.hint)


def fixed(value: Any) -> Any:
    """`value` without symbolic numbers. What torch records then serves only for those values."""
    if isinstance(value, SYMBOLIC):
        return value.node.pytype(value)
    if type(value) in (tuple, list, torch.Size):
        return type(value)(map(fixed, value))
    return value


def stand_in(tensor: torch.Tensor) -> Array:
    """An array of the same type, for a tensor whose values may not exist."""
    with warnings.catch_warnings():  # torch.jit.trace cannot know that the graph stays general
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        shape = [int(example(size)) for size in tensor.shape]
    return np.broadcast_to(np.zeros((), numpy_type(tensor)), shape)


class Bound(NamedTuple):
    """A call's kernel. NumPy arrays and numbers may be inputs of it, as well as tensors."""

    kernel: Kernel
    sources: list[int | torch.Tensor]  # each input's position in the call, or else its value

    def tensors(self, values: Sequence[Any]) -> list[torch.Tensor]:
        """The kernel's inputs, for a call with these arguments."""
        return [values[x] if isinstance(x, int) else x for x in self.sources]

    def input_at(self, position: int) -> int | None:
        inputs = {x: index for index, x in enumerate(self.sources) if isinstance(x, int)}
        return inputs.get(position)


def split(values: Sequence[Any], keywords: Sequence[str]) -> Arguments:
    """The last of a call's values go by the keywords."""
    count = len(values) - len(keywords)
    return tuple(values[:count]), dict(zip(keywords, values[count:], strict=True))


def bind(
    jitted: Jitted,
    values: Sequence[Any],
    keywords: Sequence[str],
    view: Callable[[torch.Tensor], Array],
) -> Bound:
    """Resolve a call, with `view` of each tensor in its place."""
    views = {i: view(x) for i, x in enumerate(values) if isinstance(x, torch.Tensor)}
    given = [views.get(i, x) for i, x in enumerate(values)]
    kernel, arrays = jitted.resolve(*split(given, keywords))
    positions = {id(array): position for position, array in views.items()}
    sources = [positions[id(x)] if id(x) in positions else as_tensor(np.array(x)) for x in arrays]
    return Bound(kernel, sources)


def run(kernel: Kernel, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    results = as_tensors(kernel(*map(as_array, tensors)))
    return list(results) if isinstance(results, tuple) else [results]


@functools.lru_cache(256)
def backward_kernel(kernel: Kernel, wanted: tuple[int, ...]) -> Kernel:
    """From the inputs and each float result's cotangent to the `wanted` inputs' gradients."""
    names = kernel.graph.input_names
    return compile_graph(vjp(kernel.graph, [names[index] for index in wanted]), kernel.target)


def true_at(needs: Iterable[bool]) -> tuple[int, ...]:
    return tuple(index for index, need in enumerate(needs) if need)


def spread(gradients: Iterable[torch.Tensor], needs: Iterable[bool]) -> list[torch.Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needs]
