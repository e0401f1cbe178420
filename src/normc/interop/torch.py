"""Run kernels on torch tensors, under autograd and under torch.compile."""

import functools
import uuid
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from normc.jit.jitted import Jitted
from normc.jit.kernel import Kernel, compile_graph
from normc.tracing.trace import name_of
from normc_ir.core.errors import DTypeError, import_extra
from normc_ir.core.sizes import resolve
from normc_ir.core.types import Array, bf16
from normc_ir.passes.derivatives import vjp

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "normc.torch")

from normc.interop.torch_ops import evaluate, is_transformed

_NUMPY_FLOATS = torch.float32, torch.float64, torch.float16
_STRIDED = torch.strided

Needs = tuple[bool, ...]  # for each input, whether it wants a gradient


def _as_array(tensor: torch.Tensor) -> Array:
    """A view of the same memory."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(bf16.dtype)
    return tensor.numpy(force=True)


def _stand_in(tensor: torch.Tensor) -> Array:
    """An array of the same type, for a tensor whose values may not exist."""
    with warnings.catch_warnings():  # torch.jit.trace cannot know that the graph stays general
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        shape = [n.node.hint if isinstance(n, torch.SymInt) else int(n) for n in tensor.shape]
    return np.broadcast_to(np.zeros((), str(tensor.dtype).removeprefix("torch.")), shape)


def _as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _as_tensors(results: Array | tuple[Array, ...]) -> Any:
    return tuple(map(_as_tensor, results)) if isinstance(results, tuple) else _as_tensor(results)


def _run(kernel: Kernel, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    results = _as_tensors(kernel(*map(_as_array, tensors)))
    return list(results) if isinstance(results, tuple) else [results]


@functools.lru_cache(256)
def _backward_kernel(kernel: Kernel, needs: Needs) -> Kernel:
    wrt = [name for name, need in zip(kernel.graph.input_names, needs, strict=True) if need]
    return compile_graph(vjp(kernel.graph, wrt), kernel.target)


def _spread(gradients: Sequence[torch.Tensor], needs: Needs) -> list[torch.Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needs]


class _Apply(torch.autograd.Function):
    """Its backward pass applies another kernel in the same way, so derivatives nest."""

    @staticmethod
    def forward(ctx: Any, kernel: Kernel, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.kernel = kernel
        ctx.save_for_backward(*tensors)
        return tuple(_run(kernel, tensors))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needs, outputs = ctx.needs_input_grad[1:], ctx.kernel.graph.outputs
        floats = [x for x, node in zip(cotangents, outputs, strict=True) if node.dtype.is_float]
        return None, *_spread(
            _apply(_backward_kernel(ctx.kernel, needs), [*ctx.saved_tensors, *floats]), needs
        )


def _apply(kernel: Kernel, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if is_transformed():
        return evaluate(kernel.graph, tensors)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Apply.apply(kernel, *tensors)  # type: ignore[no-any-return, no-untyped-call]
    return _run(kernel, tensors)


# torch.compile cannot look inside NumPy code, so it sees one opaque op. That op names a call's
# fixed arguments by a key, and a derivative by the inputs that each order is taken by.

_TENSOR = "<tensor>"
_PROGRAMS = weakref.WeakValueDictionary[str, Jitted]()
_CALLS: dict[str, tuple[Jitted, tuple[Any, ...], tuple[str, ...]]] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register_call(program: str, values: tuple[Any, ...], keywords: tuple[str, ...]) -> str:
    _CALLS[key := uuid.uuid4().hex] = _PROGRAMS[program], values, keywords
    return key


def _resolve(
    jitted: Jitted, values: Sequence[Any], keywords: Sequence[str]
) -> tuple[Kernel, list[Array]]:
    count = len(values) - len(keywords)
    return jitted.resolve(tuple(values[:count]), dict(zip(keywords, values[count:], strict=True)))


def _kernel_for(call: str, orders: str, tensors: list[torch.Tensor]) -> tuple[Kernel, list[int]]:
    """The kernel, and the position among `tensors` of each of its inputs."""
    jitted, values, keywords = _CALLS[call]
    stand_ins = list(map(_stand_in, tensors[: values.count(_TENSOR)]))
    pending = iter(stand_ins)
    kernel, arrays = _resolve(
        jitted, [next(pending) if x == _TENSOR else x for x in values], keywords
    )
    order = [list(map(id, stand_ins)).index(id(array)) for array in arrays]
    for needs in orders.split():
        positions = [*order, *range(len(order), len(needs))]
        kernel = _backward_kernel(kernel, tuple(needs[position] == "1" for position in positions))
    return kernel, [*order, *range(len(order), len(tensors))]


def _in_callers_order(
    results: list[torch.Tensor], orders: str, order: list[int]
) -> list[torch.Tensor]:
    needs = orders.rpartition(" ")[2]
    positions = [position for position in order[: len(needs)] if needs[position] == "1"]
    return (
        [y for _, y in sorted(zip(positions, results, strict=True), key=lambda pair: pair[0])]
        if needs
        else results
    )


@torch.library.custom_op("normc::call", mutates_args=(), device_types="cpu")
def _opaque_call(call: str, orders: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    kernel, order = _kernel_for(call, orders, tensors)
    results = _run(kernel, [tensors[position] for position in order])
    # The compiler was promised C order, which a result that follows a permuted input lacks.
    return _in_callers_order([y.contiguous() for y in results], orders, order)


@_opaque_call.register_fake
def _shapes_of_results(call: str, orders: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    kernel, order = _kernel_for(call, orders, tensors)
    graph, shapes = kernel.graph, [tensors[position].shape for position in order]
    sizes = {source.symbol: shapes[source.input][source.axis] for source in graph.size_sources}
    for node, shape in zip(graph.inputs, shapes, strict=True):
        for dim, size in zip(node.shape, shape, strict=True):
            torch._check(size == resolve(dim, sizes))  # type: ignore[no-untyped-call]
    results = [
        torch.empty(y.shape.resolve(sizes), dtype=getattr(torch, y.dtype.numpy_name))
        for y in graph.outputs
    ]
    return _in_callers_order(results, orders, order)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.call, ctx.orders, tensors = inputs
    ctx.is_float = [y.is_floating_point() for y in output]
    ctx.save_for_backward(*tensors)


def _opaque_backward(ctx: Any, cotangents: list[torch.Tensor]) -> tuple[Any, ...]:
    needs = tuple(ctx.needs_input_grad[2])
    orders = f"{ctx.orders} {''.join(str(int(need)) for need in needs)}"
    floats = [x for x, is_float in zip(cotangents, ctx.is_float, strict=True) if is_float]
    return None, None, _spread(_opaque_call(ctx.call, orders, [*ctx.saved_tensors, *floats]), needs)


_opaque_call.register_autograd(_opaque_backward, setup_context=_remember)


def _without_gradients(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """The arguments as arrays, if the call is the usual one of inference and needs nothing else."""
    if kwargs and any(isinstance(value, torch.Tensor) for value in kwargs.values()):
        return None
    plain = []
    for value in args:
        if isinstance(value, torch.Tensor):
            is_usual = value.dtype in _NUMPY_FLOATS and value.is_cpu and value.layout is _STRIDED
            if not is_usual or (value.requires_grad and torch.is_grad_enabled()):
                return None
            value = value.numpy(force=True)
        plain.append(value)
    return tuple(plain)


class _Function:
    def __init__(self, jitted: Jitted) -> None:
        self.jitted, self.name, self.key = jitted, name_of(jitted), uuid.uuid4().hex
        _PROGRAMS[self.key] = jitted

    def __reduce__(self) -> tuple[Any, ...]:
        return _Function, (self.jitted,)

    def __repr__(self) -> str:
        return f"<normc.torch function {self.name}>"

    def _checked(self, value: Any, position: int) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_cpu or value.layout != torch.strided:
            raise DTypeError(
                f"{self.name}: argument {position + 1} must be a dense CPU tensor, "
                f"got a {value.layout} one on {value.device}"
            )
        is_integer = not (
            value.is_floating_point() or value.is_complex() or value.dtype == torch.bool
        )
        return value.double() if is_integer else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_eager = not (torch.compiler.is_dynamo_compiling() or is_transformed())
        if is_eager and (plain := _without_gradients(args, kwargs)):
            kernel, arrays = self.jitted.resolve(plain, kwargs)
            return _as_tensors(kernel(*arrays))
        values = [self._checked(value, i) for i, value in enumerate((*args, *kwargs.values()))]
        if torch.compiler.is_dynamo_compiling():
            fixed = tuple(_TENSOR if isinstance(x, torch.Tensor) else x for x in values)
            tensors = [x for x in values if isinstance(x, torch.Tensor)]
            results = _opaque_call(_register_call(self.key, fixed, tuple(kwargs)), "", tensors)
        else:
            as_array = _as_array if is_eager else _stand_in
            given = [as_array(x) if isinstance(x, torch.Tensor) else x for x in values]
            tensor_of = {
                id(array): x for array, x in zip(given, values, strict=True) if array is not x
            }
            kernel, arrays = _resolve(self.jitted, given, tuple(kwargs))
            results = _apply(
                kernel,
                [
                    tensor_of[id(x)] if id(x) in tensor_of else _as_tensor(np.array(x))
                    for x in arrays
                ],
            )
        return tuple(results) if len(results) > 1 else results[0]


def function(program: Callable[..., Any], target: str = "auto") -> Callable[..., Any]:
    """`program` as a function of CPU tensors, with derivatives of any order.

    Tensors are inputs; other arguments are fixed in the kernel, as under `nc.jit`.
    """
    return _Function(Jitted(program, target))
