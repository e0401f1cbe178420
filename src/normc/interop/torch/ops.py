"""Evaluate a graph with torch's own ops, in float64, for its tracers and transforms to see."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._device import DeviceContext

from normc_ir import ops
from normc_ir.core.graph import Graph, walk
from normc_ir.core.node import Node, Op
from normc_ir.core.sizes import resolve
from normc_ir.core.types import DType
from normc_ir.interpreter import concrete_params
from normc_ir.ops.composites import center, correct
from normc_ir.passes.patterns import is_widening
from normc_ir.passes.simplify import optimize

Axes = tuple[int, ...]


def is_in_transform() -> bool:
    """Whether this is forward mode or `torch.func`, which need a rule for every op."""
    return bool(
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def _has_function_mode() -> bool:
    """A default device is a mode too, but it records nothing."""
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return not all(isinstance(mode, DeviceContext) for mode in modes)


def is_transformed() -> bool:
    """Whether torch is recording or transforming ops now, and so would miss a kernel's work."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or (torch._C._is_torch_function_mode_enabled() and _has_function_mode())
        or is_in_transform()
    )


def torch_type(dtype: DType) -> Any:
    return getattr(torch, dtype.numpy_name)


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype is torch.bool else x.double()


def _centered(x: torch.Tensor, axes: Axes) -> torch.Tensor:
    """The second round removes what rounding the first mean left behind."""
    x = x - x.mean(axes, keepdim=True)
    return x - x.mean(axes, keepdim=True)


def _where(condition: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """onnxruntime has no Where for bools."""
    return (condition & x) | (~condition & y) if x.dtype is torch.bool else x.where(condition, y)


# An op that is not here is torch's function of the same name, or else has a body.
_RULES: dict[Op, Callable[..., torch.Tensor]] = {
    ops.constant: lambda value, dtype: _widened(
        torch.tensor(value.astype(float if dtype.is_float else bool), device="cpu")
    ),
    ops.size: lambda of: torch.ones((), dtype=torch.float64, device="cpu") * of,
    ops.negative: torch.neg,
    ops.subtract: torch.sub,
    ops.multiply: torch.mul,
    ops.divide: torch.div,
    ops.power: torch.pow,
    ops.sign: lambda x: torch.where(x.isnan(), x.detach(), x.sign()),  # torch's is 0 for NaN
    ops.less: torch.lt,
    ops.less_equal: torch.le,
    ops.equal: torch.eq,
    ops.not_equal: torch.ne,
    ops.where: _where,
    ops.clip: torch.clamp,
    ops.cast: lambda x, dtype: _widened(x.to(torch_type(dtype))),
    ops.retype: lambda x, dtype: x,
    ops.stop_gradient: torch.Tensor.detach,
    ops.checked_eps: lambda x: x,
    ops.sum_: lambda x, axes: x.sum(axes, keepdim=True),
    ops.mean: lambda x, axes: x.mean(axes, keepdim=True),
    ops.max_: lambda x, axes: x.amax(axes, keepdim=True),
    ops.min_: lambda x, axes: x.amin(axes, keepdim=True),
    ops.reshape: lambda x, shape: x.reshape(shape),
    ops.transpose: lambda x, axes: x.permute(axes),
    ops.broadcast: lambda x, shape: x.expand(shape),
    center: _centered,
    correct: torch.sub,
}


def sizes_in(graph: Graph, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    """The graph's symbolic sizes for these inputs, as whatever torch has them as."""
    sizes: dict[str, Any] = {}
    for source in graph.size_sources:
        length = tensors[source.input].shape[source.axis]
        sizes[source.symbol] = length // resolve(source.divisor, sizes)
    return sizes


def evaluate(graph: Graph, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    graph = optimize(graph)
    sizes = sizes_in(graph, tensors)
    # The reshape makes a recorded program refuse other values of a size that the graph fixes.
    values = {
        node: _widened(x.reshape(node.shape.resolve(sizes)))
        for node, x in zip(graph.inputs, tensors, strict=True)
    }

    def value_of(root: Node) -> torch.Tensor:
        for node in walk([root], stop=values.__contains__):
            if node in values:
                continue
            op, operands = node.op, [values[x] for x in node.inputs]
            if is_widening(node):
                values[node] = operands[0]
            elif op in _RULES or hasattr(torch, op.name):
                rule = _RULES.get(op) or getattr(torch, op.name)
                values[node] = rule(*operands, **concrete_params(node, sizes))
            else:
                assert op.body
                values[node] = value_of(op.body(*node.inputs, **node.params))
        return values[root]

    # A copy, since an output may be an input, or a broadcast.
    return [value_of(y).to(torch_type(y.dtype)).clone() for y in graph.outputs]
