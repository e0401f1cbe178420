"""A program as a function of torch tensors."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch

from normc.interop.torch import graphs, kernels
from normc.interop.torch.dynamo import PROGRAMS, call_from_dynamo
from normc.interop.torch.ops import is_transformed
from normc.jit.jitted import Jitted
from normc.tracing.trace import name_of
from normc_ir.core.errors import DTypeError

_NUMPY_FLOATS = torch.float32, torch.float64, torch.float16
_INTEGERS = {getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}
_DTYPES = *_NUMPY_FLOATS, torch.bfloat16, torch.bool, *_INTEGERS
_STRIDED = torch.strided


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


def _checked(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    values = [*args, *kwargs.values()]
    for position, x in enumerate(values, 1):
        if isinstance(x, torch.Tensor) and not (
            x.is_cpu and x.layout is _STRIDED and x.dtype in _DTYPES
        ):
            raise DTypeError(
                f"{name}: argument {position} must be a dense CPU tensor of bools, integers or "
                f"floats of 16 to 64 bits, got a {x.layout} one of {x.dtype} on {x.device}"
            )
    return values


def _one_or_all(results: Sequence[torch.Tensor]) -> Any:
    return tuple(results) if len(results) > 1 else results[0]


def _call_in_dynamo(key: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _one_or_all(call_from_dynamo(key, _checked(name, args, kwargs), list(kwargs)))


class _Function:
    def __init__(self, jitted: Jitted) -> None:
        # With one key per program, the layers of a model can share what torch compiles.
        self.key = f"{id(jitted.function)} {id(jitted.symbolic_axes)} {jitted.target}"
        self.jitted, self.name = PROGRAMS.setdefault(self.key, jitted), name_of(jitted)
        self.__name__ = self.name  # which `torch.jit.trace` asks for

    def __reduce__(self) -> tuple[Any, ...]:
        return _Function, (self.jitted,)

    def __repr__(self) -> str:
        return f"<normc.torch function {self.name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _call_in_dynamo(self.key, self.name, *args, **kwargs)
        is_eager = not is_transformed()
        if is_eager and (plain := _without_gradients(args, kwargs)):
            kernel, arrays = self.jitted.resolve(plain, kwargs)
            return kernels.as_tensors(kernel(*arrays))
        call = kernels.call if is_eager else graphs.call
        return _one_or_all(call(self.jitted, _checked(self.name, args, kwargs), list(kwargs)))


def _make(program: Callable[..., Any], target: str) -> _Function:
    return _Function(Jitted(program, target))


_MADE_IN_DYNAMO: list[_Function] = []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _key_and_name(source: FunctionType, target: str) -> tuple[str, str]:
    """Dynamo cannot make a function itself. This one lives on, as the compiled code does."""
    named = source.__globals__.get(source.__name__)  # an older Dynamo cannot pass a built-in itself
    program = named if isinstance(named, Jitted) and named.function is source else source
    _MADE_IN_DYNAMO.append(made := _make(program, target))
    return made.key, made.name


def function(program: Callable[..., Any], target: str = "auto") -> Callable[..., Any]:
    """`program` as a function of CPU tensors, with derivatives of any order.

    Tensors are inputs; other arguments are treated as under `nc.jit`.
    """
    if not torch.compiler.is_dynamo_compiling():
        return _make(program, target)
    source = program.function if isinstance(program, Jitted) else program
    if isinstance(source, FunctionType) and "<locals>" not in source.__code__.co_qualname:
        return functools.partial(_call_in_dynamo, *_key_and_name(source, target))
    return torch.compiler.disable(_make)(program, target)  # type: ignore[no-any-return, no-untyped-call]
