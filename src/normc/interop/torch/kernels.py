"""Find and run kernels for torch tensors, under autograd."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from normc.interop.torch.ops import evaluate, is_transformed
from normc.jit.jitted import Jitted
from normc.jit.kernel import Kernel, compile_graph
from normc.tracing.trace import Arguments
from normc_ir.core.types import Array, bf16
from normc_ir.passes.derivatives import vjp


def as_array(tensor: torch.Tensor) -> Array:
    """A view of the same memory."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(bf16.dtype)
    return tensor.numpy(force=True)


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_tensors(results: Array | tuple[Array, ...]) -> Any:
    return tuple(map(as_tensor, results)) if isinstance(results, tuple) else as_tensor(results)


def split(values: Sequence[Any], keywords: Sequence[str]) -> Arguments:
    """The last of a call's values go by the keywords."""
    count = len(values) - len(keywords)
    return tuple(values[:count]), dict(zip(keywords, values[count:], strict=True))


class Bound(NamedTuple):
    """A call's kernel. Its inputs may also be arrays, numbers, and integers made float."""

    kernel: Kernel
    sources: list[int | Array]  # each input's position in the call, or else its value

    def inputs(self, values: Sequence[Any]) -> list[torch.Tensor]:
        return [values[x] if isinstance(x, int) else as_tensor(x) for x in self.sources]


def bind(jitted: Jitted, values: Sequence[Any], keywords: Sequence[str]) -> Bound:
    given = [as_array(x) if isinstance(x, torch.Tensor) else x for x in values]
    kernel, arrays = jitted.resolve(*split(given, keywords))
    positions = {id(x): i for i, x in enumerate(given) if x is not values[i]}
    # A copy, since autograd would not notice a change to an array before the backward pass.
    return Bound(kernel, [positions[id(x)] if id(x) in positions else np.array(x) for x in arrays])


def run(kernel: Kernel, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    results = as_tensors(kernel(*map(as_array, tensors)))
    return list(results) if isinstance(results, tuple) else [results]


@functools.lru_cache(256)
def backward_kernel(kernel: Kernel, wanted: tuple[int, ...]) -> Kernel:
    """From the inputs and each float result's cotangent to the `wanted` inputs' gradients."""
    names = kernel.graph.input_names
    return compile_graph(vjp(kernel.graph, [names[index] for index in wanted]), kernel.target)


def true_at(needs: Iterable[bool]) -> tuple[int, ...]:
    return tuple([index for index, need in enumerate(needs) if need])


def spread(gradients: Iterable[torch.Tensor], needs: Iterable[bool]) -> list[torch.Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needs]


class _Apply(torch.autograd.Function):
    """Its backward pass applies another kernel in the same way, so derivatives nest."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.kernel = kernel
        ctx.save_for_backward(*tensors)
        return tuple(run(kernel, tensors))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needs, outputs = ctx.needs_input_grad[1:], ctx.kernel.graph.outputs
        floats = [x for x, node in zip(cotangents, outputs, strict=True) if node.dtype.is_float]
        kernel, tensors = backward_kernel(ctx.kernel, true_at(needs)), [*ctx.saved_tensors, *floats]
        # Batched gradients have a vmap of their own, which shows only on the tensors.
        if is_transformed() or any(map(torch._C._functorch.is_legacy_batchedtensor, floats)):
            return None, *spread(evaluate(kernel.graph, tensors), needs)
        return None, *spread(_apply(kernel, tensors), needs)


def _apply(kernel: Kernel, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Apply.apply(kernel, *tensors)  # type: ignore[no-any-return, no-untyped-call]
    return run(kernel, tensors)


def call(jitted: Jitted, values: Sequence[Any], keywords: Sequence[str]) -> Sequence[torch.Tensor]:
    bound = bind(jitted, values, keywords)
    return _apply(bound.kernel, bound.inputs(values))
