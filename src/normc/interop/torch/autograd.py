"""Apply a kernel under torch's autograd, or as torch's own ops where something records them."""

from collections.abc import Sequence
from typing import Any

import torch

from normc.interop.torch import kernels
from normc.interop.torch.ops import evaluate, is_transformed
from normc.interop.torch.sizes import general_graph
from normc.jit.jitted import Jitted
from normc.jit.kernel import Kernel


class _Apply(torch.autograd.Function):
    """Its backward pass applies another kernel in the same way, so derivatives nest."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.kernel = kernel
        ctx.save_for_backward(*tensors)
        return tuple(kernels.run(kernel, tensors))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needs, outputs = ctx.needs_input_grad[1:], ctx.kernel.graph.outputs
        floats = [x for x, node in zip(cotangents, outputs, strict=True) if node.dtype.is_float]
        kernel = kernels.backward_kernel(ctx.kernel, kernels.true_at(needs))
        return None, *kernels.spread(_apply(kernel, [*ctx.saved_tensors, *floats]), needs)


def _apply(kernel: Kernel, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    # Batched gradients have a vmap of their own, which shows only on the tensors.
    if is_transformed() or any(map(torch._C._functorch.is_legacy_batchedtensor, tensors)):
        return evaluate(kernel.graph, tensors)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Apply.apply(kernel, *tensors)  # type: ignore[no-any-return, no-untyped-call]
    return kernels.run(kernel, tensors)


def call(jitted: Jitted, values: Sequence[Any], keywords: Sequence[str]) -> Sequence[torch.Tensor]:
    if not is_transformed():
        bound = kernels.bind(jitted, values, keywords, kernels.as_array)
        return _apply(bound.kernel, bound.tensors(values))
    values = [kernels.fixed(value) for value in values]
    bound = kernels.bind(jitted, values, keywords, kernels.stand_in)
    general = general_graph(jitted, values, keywords)
    return evaluate(*general or (bound.kernel.graph, bound.tensors(values)))
