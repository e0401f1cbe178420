"""Stop compiled code in which a program's state is fixed from outliving that state."""

import uuid
from collections.abc import Sequence
from typing import Any

import torch

from normc.jit.captures import Captures
from normc.jit.jitted import Jitted
from normc.tracing.trace import name_of
from normc_ir.core.errors import TraceError

_SNAPSHOTS: dict[str, tuple[str, Captures]] = {}


@torch.library.custom_op("normc::true_if_unchanged", mutates_args=())
def _true_if_unchanged(key: str) -> torch.Tensor:
    name, captures = _SNAPSHOTS[key]
    if not captures.unchanged():
        raise TraceError(
            f"{name}: state that the program reads changed after torch.compile fixed it inside a "
            "transform such as vmap or grad; pass that state as an argument"
        )
    return torch.ones((), dtype=torch.bool, device="cpu")


_true_if_unchanged.register_fake(lambda key: torch.empty((), dtype=torch.bool, device="cpu"))


def while_unchanged(
    jitted: Jitted, values: Sequence[Any], results: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor]:
    """`results`, which compiled code refuses to give once the program's state has changed."""
    statics = [x for x in values if not isinstance(x, torch.Tensor)]
    _SNAPSHOTS[key := uuid.uuid4().hex] = name_of(jitted), Captures([jitted.function, *statics])
    is_current = _true_if_unchanged(key)
    return [y * is_current for y in results]  # an op whose result has no use would be dropped
