"""The ops that stand for a call and for its derivatives in what torch.compile builds.

An op takes only text, sizes and tensors. So it names the rest of a call by a key, and a derivative
by the tensors that each order is taken by: "0,2 1" is a second derivative.
"""

import itertools
import uuid
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from normc.interop.torch import kernels
from normc.interop.torch.graphs import example, fixed, trace_call
from normc.interop.torch.ops import sizes_in, torch_type
from normc.jit.jitted import Jitted
from normc.jit.kernel import Kernel
from normc.tracing.trace import name_of
from normc_ir.core.errors import TraceError
from normc_ir.core.node import Node
from normc_ir.core.sizes import resolve

Tensors = list[torch.Tensor]


class _Call(NamedTuple):
    jitted: Jitted
    values: list[Any]  # with None for each tensor
    keywords: Sequence[str]
    positions: list[int]  # among the values, of the op's tensors; some of those carry a number
    outputs: Sequence[Node]  # for their ranks and dtypes

    def filled(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        values = list(self.values)
        for position, tensor in zip(self.positions, tensors, strict=True):
            values[position] = tensor if values[position] is None else tensor.item()
        return values

    def bind(self, values: Sequence[Any]) -> kernels.Bound:
        # An op runs without gradients, which would let the program read a parameter as a constant.
        with torch.enable_grad():
            return kernels.bind(self.jitted, values, self.keywords)

    def result_types(self, sizes: Sequence[int]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """`sizes` are those of all the results, one after the other."""
        rest = iter(sizes)
        return [(tuple(next(rest) for _ in y.shape), torch_type(y.dtype)) for y in self.outputs]


_CALLS: dict[str, _Call] = {}
_TICKETS: dict[int, kernels.Bound] = {}
_serial_numbers = itertools.count()


def _ticket_for(bound: kernels.Bound) -> torch.Tensor:
    """While it lives, the backward pass finds this kernel, even if the program's state changes."""
    _TICKETS[number := next(_serial_numbers)] = bound
    weakref.finalize(array := np.array(number), _TICKETS.pop, number)
    return torch.from_numpy(array)


def _run(kernel: Kernel, tensors: Sequence[torch.Tensor]) -> Tensors:
    """The compiler was promised C order, which a result that follows a permuted input lacks."""
    return [y.contiguous() for y in kernels.run(kernel, tensors)]


@torch.library.custom_op("normc::call", mutates_args=(), device_types="cpu")
def _call(key: str, sizes: list[int], tensors: Tensors) -> Tensors:
    """The results, and then a ticket."""
    call = _CALLS[key]
    bound = call.bind(values := call.filled(tensors))
    results = _run(bound.kernel, bound.inputs(values))
    if [(y.shape, y.dtype) for y in results] != call.result_types(sizes):
        raise TraceError(
            f"{name_of(call.jitted)}: under torch.compile, the results' shapes and dtypes must not "
            "depend on a float or on outside state; choose them by a Python int"
        )
    return [*results, _ticket_for(bound)]


@_call.register_fake
def _fake_call(key: str, sizes: list[int], tensors: Tensors) -> Tensors:
    types = [*_CALLS[key].result_types(sizes), ((), torch.int64)]
    return [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in types]


def _parse(orders: str) -> list[list[int]]:
    return [[int(index) for index in order.split(",")] for order in orders.split()]


@torch.library.custom_op("normc::derive", mutates_args=(), device_types="cpu")
def _derive(key: str, orders: str, ticket: torch.Tensor, tensors: Tensors) -> Tensors:
    """`tensors` are the call's, and then the cotangents of each order."""
    call = _CALLS[key]
    count = len(call.positions)
    values, cotangents = call.filled(tensors[:count]), tensors[count:]
    bound = _TICKETS.get(int(ticket)) or call.bind(values)  # a hook may have saved only a copy
    kernel, inputs = bound.kernel, [*bound.inputs(values), *cotangents]
    input_at = {x: index for index, x in enumerate(bound.sources) if isinstance(x, int)}
    index_of = [*map(input_at.get, call.positions), *range(len(bound.sources), len(inputs))]
    for wanted in _parse(orders):
        kernel = kernels.backward_kernel(kernel, tuple(index_of[index] for index in wanted))
    return _run(kernel, inputs)


@_derive.register_fake
def _fake_derive(key: str, orders: str, ticket: torch.Tensor, tensors: Tensors) -> Tensors:
    return [tensors[index].new_empty(tensors[index].shape) for index in _parse(orders)[-1]]


def _remember_derivative(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.key, ctx.orders, ticket, tensors = inputs
    ctx.is_float = [y.is_floating_point() for y in output]
    ctx.save_for_backward(ticket, *tensors)


def _remember_call(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    key, _, tensors = inputs
    _remember_derivative(ctx, (key, "", output[-1], tensors), output)


def _backward(ctx: Any, cotangents: Tensors) -> tuple[Any, ...]:
    *others, needs = ctx.needs_input_grad
    ticket, *tensors = ctx.saved_tensors
    orders = f"{ctx.orders} {','.join(map(str, kernels.true_at(needs)))}"
    floats = itertools.compress(cotangents, ctx.is_float)
    gradients = _derive(ctx.key, orders, ticket, [*tensors, *floats])
    return *(None for _ in others), kernels.spread(gradients, needs)


_call.register_autograd(_backward, setup_context=_remember_call)
_derive.register_autograd(_backward, setup_context=_remember_derivative)


def _may_vary(jitted: Jitted, values: Sequence[Any], keywords: Sequence[str], at: int) -> bool:
    """Whether a symbolic number leaves the shapes alone, as an int that is an axis does not."""
    if not isinstance(values[at], torch.SymInt):
        return isinstance(values[at], torch.SymFloat)
    trial = [example(x) if isinstance(x, torch.SymInt | torch.SymFloat) else x for x in values]
    trial[at] = np.ones((), int)
    try:
        trace_call(jitted, trial, keywords)
    except Exception:  # a real fault shows again with the number
        return False
    return True


def _carrier(number: Any) -> Any:
    """A product is the one way to a tensor for which torch does not fix a float's value."""
    dtype = torch.float64 if isinstance(number, torch.SymFloat) else torch.int64
    return torch.ones((), dtype=dtype, device="cpu") * number


def record(jitted: Jitted, values: Sequence[Any], keywords: Sequence[str]) -> Tensors:
    """Record a call on fake tensors, in a form that serves as many later calls as it can."""
    varying = [i for i in range(len(values)) if _may_vary(jitted, values, keywords, i)]
    tensors = {i: x for i, x in enumerate(values) if isinstance(x, torch.Tensor)}
    tensors |= {i: _carrier(values[i]) for i in varying}
    values = [example(x) if i in varying else fixed(x) for i, x in enumerate(values)]
    graph, inputs, _ = trace_call(jitted, values, keywords)
    sizes = sizes_in(graph, inputs)
    for node, tensor in zip(graph.inputs, inputs, strict=True):
        for dim, size in zip(node.shape, tensor.shape, strict=True):
            torch._check(size == resolve(dim, sizes))  # type: ignore[no-untyped-call]
    others = [None if isinstance(x, torch.Tensor) else x for x in values]
    _CALLS[key := uuid.uuid4().hex] = _Call(jitted, others, keywords, list(tensors), graph.outputs)
    result_sizes = [size for y in graph.outputs for size in y.shape.resolve(sizes)]
    return list(_call(key, result_sizes, list(tensors.values()))[:-1])
