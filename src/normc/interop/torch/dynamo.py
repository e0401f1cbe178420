"""Pass a call through Dynamo, the tracer of torch.compile and of strict export.

Dynamo cannot read normc's code. It puts `_call_in_graph` in its graph unread, and the next stage
runs that on fake tensors. A graph holds only tensors and numbers, so all else goes by a key.
"""

import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake

from normc.interop.torch import kernels
from normc.interop.torch.autograd import call
from normc.interop.torch.compiled import call_opaquely
from normc.interop.torch.ops import is_in_transform
from normc.interop.torch.state import while_unchanged
from normc.jit.jitted import Jitted

PROGRAMS = weakref.WeakValueDictionary[str, Jitted]()
_CONSTANTS: dict[str, tuple[Jitted, tuple[Any, ...]]] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register(program: str, *constants: Any) -> str:
    values = [kernels.as_scalar(x) if isinstance(x, torch.Tensor) else x for x in constants]
    _CONSTANTS[key := uuid.uuid4().hex] = PROGRAMS[program], tuple(values)
    return key


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call_in_graph(key: str, operands: list[Any], keywords: list[str]) -> Sequence[torch.Tensor]:
    jitted, constants = _CONSTANTS[key]
    values = [x if fixed is None else fixed for x, fixed in zip(operands, constants, strict=True)]
    if torch.compiler.is_exporting():
        return call(jitted, values, keywords)
    carriers = {i: operands[i] for i, x in enumerate(values) if isinstance(x, np.integer)}
    is_compiling = any(map(is_fake, operands))
    if is_compiling and not is_in_transform():
        return call_opaquely(jitted, values, keywords, carriers)
    for position, tensor in carriers.items():
        values[position] = tensor if is_compiling else kernels.as_scalar(tensor)
    results = call(jitted, values, keywords)
    return while_unchanged(jitted, values, results) if is_compiling else results


def _fits_in_graph(value: Any) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return all(_fits_in_graph(item) for item in value)
    return value is None or isinstance(value, torch.Tensor) or type(value) in (int, float, bool)


def _operand_and_constant(value: Any) -> tuple[Any, Any]:
    """A NumPy integer is both: it may change with no new compilation, yet a trace needs it."""
    if not isinstance(value, np.ndarray):  # which NumPy's scalars are too, for Dynamo
        return (value, None) if _fits_in_graph(value) else (None, value)
    tensor = torch.from_numpy(value)
    if tensor.ndim == 0 and kernels.is_integer(tensor):
        return tensor, tensor
    return kernels.as_input(tensor), None


def call_from_dynamo(program: str, values: list[Any], keywords: list[str]) -> Any:
    pairs = [_operand_and_constant(value) for value in values]
    key = _register(program, *[constant for _, constant in pairs])
    return _call_in_graph(key, [operand for operand, _ in pairs], keywords)
