"""Pass a call through Dynamo, the tracer of torch.compile and of strict export.

Dynamo cannot read normc's code. It puts `_call_in_graph` in its graph unread, and the next stage
runs that on fake tensors. A graph holds only tensors and numbers, so all else goes by a key.
"""

import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses.fake_tensor import is_fake

from normc.interop.torch import graphs, kernels, opaque
from normc.interop.torch.ops import evaluate, is_in_transform, is_transformed
from normc.jit.captures import Captures
from normc.jit.jitted import Jitted
from normc_ir.core.errors import TraceError
from normc_ir.core.graph import Graph

PROGRAMS = weakref.WeakValueDictionary[str, Jitted]()
_CONSTANTS: dict[str, tuple[Jitted, tuple[Any, ...]]] = {}
_GRAPHS: dict[str, tuple[str, Callable[[], Graph]]] = {}


@torch.library.custom_op("normc::true_if_unchanged", mutates_args=())
def _true_if_unchanged(key: str) -> torch.Tensor:
    text, trace_again = _GRAPHS[key]
    if str(graph := trace_again()) != text:
        raise TraceError(
            f"{graph.name}: state that the program reads changed after torch.compile fixed it "
            "inside a transform such as vmap or grad; pass that state as an argument"
        )
    return torch.ones((), dtype=torch.bool, device="cpu")


_true_if_unchanged.register_fake(lambda key: torch.empty((), dtype=torch.bool, device="cpu"))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _reads_pending_change(program: str, *constants: Any) -> bool:
    """Dynamo holds back the compiled code's assignments until its graph has run."""
    captures = Captures(PROGRAMS[program].function, {str(i): x for i, x in enumerate(constants)})
    read = captures.values
    ids, names = set(map(id, read)), {x for x in read if isinstance(x, str)}
    effects = InstructionTranslator.current_tx().output.side_effects
    return any(
        address in ids or names & effects.store_attr_mutations.get(variable, {}).keys()
        for address, variable in effects.id_to_variable.items()
        if effects.is_modified(variable)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register(program: str, *constants: Any) -> str:
    _CONSTANTS[key := uuid.uuid4().hex] = PROGRAMS[program], constants
    return key


def _call(jitted: Jitted, values: list[Any], keywords: list[str]) -> Sequence[torch.Tensor]:
    return (graphs.call if is_transformed() else kernels.call)(jitted, values, keywords)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_in_graph(key: str, operands: list[Any], keywords: list[str]) -> Sequence[torch.Tensor]:
    jitted, constants = _CONSTANTS[key]
    values = [x if fixed is None else fixed for x, fixed in zip(operands, constants, strict=True)]
    if torch.compiler.is_exporting() or not any(map(is_fake, operands)):
        # After a graph break this runs as Python, into which Dynamo must not follow.
        return torch.compiler.disable(_call)(jitted, values, keywords)  # type: ignore[no-any-return, no-untyped-call]
    if not is_in_transform():
        return opaque.record(jitted, values, keywords)
    graph, inputs, trace_again = graphs.trace_call(jitted, values, keywords)
    _GRAPHS[key := uuid.uuid4().hex] = str(graph), trace_again
    is_current = _true_if_unchanged(key)  # an op whose result has no use would be dropped
    return [y * is_current for y in evaluate(graph, inputs)]


def _fits_in_graph(value: Any) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return all(_fits_in_graph(item) for item in value)
    return value is None or isinstance(value, torch.Tensor) or type(value) in (int, float, bool)


def call_from_dynamo(program: str, values: list[Any], keywords: list[str]) -> Any:
    # For Dynamo, NumPy's scalars are arrays too.
    values = [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in values]
    constants = [None if _fits_in_graph(x) else x for x in values]
    if _reads_pending_change(program, *constants):
        torch._dynamo.graph_break(
            msg="the compiled code changes state that a normc program reads; "
            "pass that state as an argument"
        )
    key = _register(program, *constants)
    return _call_in_graph(key, [x if _fits_in_graph(x) else None for x in values], keywords)
