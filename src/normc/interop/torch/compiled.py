"""Record a call for torch.compile, in a form that serves as many later calls as it can."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from normc.interop.torch import kernels, opaque
from normc.interop.torch.sizes import general_graph, result_shapes
from normc.jit.jitted import Jitted


def _may_vary(jitted: Jitted, values: Sequence[Any], keywords: Sequence[str], at: int) -> bool:
    """Whether a symbolic number leaves the shapes alone, as an int that is an axis does not."""
    if not isinstance(values[at], torch.SymInt):
        return isinstance(values[at], torch.SymFloat)
    trial = [np.ones(()) if i == at else kernels.example(x) for i, x in enumerate(values)]
    try:
        kernels.bind(jitted, trial, keywords, kernels.stand_in)
    except Exception:  # a real fault shows again with the number
        return False
    return True


def _carrier(number: torch.SymInt | torch.SymFloat) -> torch.Tensor:
    """A product is the one way to a tensor for which torch does not fix a float's value."""
    dtype = torch.float64 if isinstance(number, torch.SymFloat) else torch.int64
    return torch.ones((), dtype=dtype, device="cpu") * number


def call_opaquely(
    jitted: Jitted,
    values: Sequence[Any],
    keywords: Sequence[str],
    carriers: dict[int, torch.Tensor],
) -> Sequence[torch.Tensor]:
    """Record a call on fake tensors. `carriers` hold the later values of some of its numbers."""
    values = [x if isinstance(x, kernels.SYMBOLIC) else kernels.fixed(x) for x in values]
    varying = [i for i in range(len(values)) if _may_vary(jitted, values, keywords, i)]
    tensors = {i: x for i, x in enumerate(values) if isinstance(x, torch.Tensor)}
    tensors |= carriers | {i: _carrier(values[i]) for i in varying}
    values = [(kernels.example if i in varying else kernels.fixed)(x) for i, x in enumerate(values)]
    sample = kernels.bind(jitted, values, keywords, kernels.stand_in)
    general = general_graph(jitted, values, keywords)
    shapes = result_shapes(*general or (sample.kernel.graph, sample.tensors(values)))
    others = [None if isinstance(x, torch.Tensor) else x for x in values]
    call = opaque.Call(jitted, others, keywords, list(tensors), sample.kernel.graph.outputs)
    return opaque.apply(call, shapes, list(tensors.values()))
