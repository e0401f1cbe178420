"""Trainable norms: parameters, running statistics, and a state under PyTorch's keys."""

import functools
import math
import weakref
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from normc.jit.gradients import differentiate_call
from normc.jit.jitted import Jitted
from normc.jit.kernel import Kernel, check_target
from normc.programs import PROGRAMS
from normc.tracing.locations import located
from normc.tracing.operands import integer, listed_axes, real_array
from normc.tracing.tensor import Tensor, recording
from normc_ir.core.errors import ArgumentError, DTypeError, ShapeError, TraceError
from normc_ir.core.sizes import Shape
from normc_ir.core.types import Array, as_dtype, f32, promote
from normc_ir.passes.derivatives import vjp

__all__ = [
    "BatchNorm",
    "GroupNorm",
    "InstanceNorm",
    "Layer",
    "LayerNorm",
    "RMSNorm",
    "unbiased_running_variance",
]

_PROGRAM_NAMES = {"weight": "gamma", "bias": "beta"}


class _LastCall(NamedTuple):
    key: tuple[Any, ...]
    kernel: Kernel
    parameters: list[Array]
    attributes: list[Any]  # kept alive, so that the ids in the key stay theirs


_LAST_CALLS = weakref.WeakKeyDictionary["Layer", _LastCall]()


@functools.cache
def _forward(program: str, target: str) -> Jitted:
    return Jitted(PROGRAMS[program], target)


@functools.cache
def _backward(program: str, target: str) -> Jitted:
    built_in = PROGRAMS[program]

    def backward(x: Tensor, grad_output: Tensor, **others: Any) -> Any:
        wrt = ["x", *(name for name in _PROGRAM_NAMES.values() if others.get(name) is not None)]
        cotangent = grad_output.node.retyped(x.node.dtype)
        return differentiate_call(vjp, built_in, (x,), others, wrt, [cotangent])

    def symbolic_axes(arguments: dict[str, Any]) -> dict[str, Collection[int]]:
        return dict.fromkeys(("x", "grad_output"), built_in.symbolic_axes(arguments)["x"])

    backward.__name__ = f"{program}_backward"
    return Jitted(backward, target, symbolic_axes)


def _positive(value: Any, label: str) -> int:
    if integer(value, label) < 1:
        raise ArgumentError(f"{label} must be positive, got {value}")
    return int(value)


def _number(value: Any, label: str, highest: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise DTypeError(f"{label} must be a number, got {value!r}")
    if not (0 <= value <= highest and math.isfinite(value)):
        raise ArgumentError(f"{label} must be finite and in [0, {highest}], got {value}")
    return float(value)


class Layer:
    """What all layers share. `weight` and `bias` are arrays to update in place, or None."""

    program: ClassVar[str]

    def __init__(
        self, shape: tuple[int, ...], eps: float, weight: bool, bias: bool, dtype: Any, target: str
    ) -> None:
        self._name = type(self).__name__
        check_target(target)
        if not as_dtype(dtype).is_float:
            raise DTypeError(f"{self._name}: dtype must be a float type, got {dtype!r}")
        self.shape = shape
        self.eps = _number(eps, f"{self._name}: eps", math.inf)
        self.target = target
        self.training = True
        self.weight = np.ones(shape, dtype) if weight else None
        self.bias = np.zeros(shape, dtype) if weight and bias else None

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(map(str, self.shape))}, eps={self.eps})"

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def parameters(self) -> dict[str, Array]:
        """The trainable arrays themselves, under the keys that `backward` uses."""
        return {key: x for key in _PROGRAM_NAMES if (x := getattr(self, key)) is not None}

    def __call__(self, x: Any) -> Any:
        return self._run(x)

    def _run(self, x: Any, program: str = "") -> Any:
        """The layer's program, or another with the same arguments."""
        # A subclass may compute its settings, so only these classes are known by their attributes.
        is_plain = type(x) is np.ndarray and type(self).__module__ == __name__
        if is_plain and (last := _LAST_CALLS.get(self)):
            key = program, x.shape, x.dtype, *map(id, vars(self).values())
            if key == last.key:
                return last.kernel(x, *last.parameters)
        x, (usual, arguments) = self._checked(x), self._call()
        jitted = _forward(program or usual, self.target)
        if not is_plain or recording.get():
            return jitted(x, **arguments)
        kernel, (first, *others) = jitted.resolve((x,), arguments)
        attributes = list(vars(self).values())
        # A converted copy of a parameter would miss later changes to it.
        if first is x and set(map(id, others)) <= set(map(id, attributes)):
            key = program, x.shape, x.dtype, *map(id, attributes)
            _LAST_CALLS[self] = _LastCall(key, kernel, others, attributes)
        return kernel(first, *others)

    def backward(self, x: Any, grad_output: Any) -> tuple[Array, dict[str, Array]]:
        """The gradients of x and of `parameters()`, in the current mode. Nothing is updated."""
        x, grad_output = self._checked(x), real_array(grad_output, f"{self._name}: grad_output")
        if grad_output.shape != x.shape:
            raise located(
                ShapeError(
                    f"{self._name}: grad_output must have the shape of x, {Shape(x.shape)}, "
                    f"got {Shape(grad_output.shape)}"
                )
            )
        program, arguments = self._call()
        gradients = _backward(program, self.target)(x, grad_output, **arguments)
        grad_x, *others = gradients if isinstance(gradients, tuple) else (gradients,)
        return grad_x, dict(zip(self.parameters(), others, strict=True))

    def _state(self) -> dict[str, Array]:
        return self.parameters()

    def state_dict(self) -> dict[str, Array]:
        """A copy of the parameters and buffers, under PyTorch's keys."""
        return {key: np.array(value) for key, value in self._state().items()}

    def load_state_dict(self, state: Mapping[str, Any], prefix: str = "") -> None:
        """Load all of the entries whose keys start with `prefix`, or, on any fault, none."""
        if not isinstance(state, Mapping):
            raise DTypeError(f"{self._name}: state must be a mapping, got {type(state).__name__}")
        own = {prefix + key: value for key, value in self._state().items()}
        if f"{prefix}num_batches_tracked" not in state:  # as in torch, whose older states lack it
            own.pop(f"{prefix}num_batches_tracked", None)
        missing = [key for key in own if key not in state]
        unexpected = [key for key in state if str(key).startswith(prefix) and key not in own]
        if missing or unexpected:
            faults = {"lacks": missing, "has the unexpected": unexpected}
            found = " and ".join(f"{fault} {keys}" for fault, keys in faults.items() if keys)
            raise ArgumentError(f"{self._name}: state must have the keys {list(own)}, but {found}")
        loaded = {key: self._like(own[key], state[key], f"state[{key!r}]") for key in own}
        for key, value in loaded.items():
            with np.errstate(over="ignore", invalid="ignore"):
                loaded[key] = value.astype(own[key].dtype)
            kept = (
                loaded[key] == value
                if own[key].dtype.kind == "i"
                else np.isfinite(loaded[key]) == np.isfinite(value)
            )
            if not np.all(kept):
                raise ArgumentError(
                    f"{self._name}: state[{key!r}] does not fit in {own[key].dtype}"
                )
        for key, value in loaded.items():
            own[key][...] = value  # in place, so that an optimizer's references stay good

    def _like(self, own: Array, value: Any, name: str) -> Array:
        if str(getattr(value, "dtype", "")) == "torch.bfloat16":  # which NumPy cannot view
            value = value.float()
        array = real_array(value, f"{self._name}: {name}")
        if array.shape != own.shape:
            raise ShapeError(
                f"{self._name}: {name} must have shape {Shape(own.shape)}, got {Shape(array.shape)}"
            )
        return array

    def _call(self) -> tuple[str, dict[str, Any]]:
        """The program to run, and its arguments after x."""
        parameters = {_PROGRAM_NAMES[key]: value for key, value in self.parameters().items()}
        return self.program, parameters | {"eps": self.eps} | self._options()

    def _options(self) -> dict[str, Any]:
        raise NotImplementedError

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        raise NotImplementedError

    def _checked(self, x: Any) -> Any:
        array: Any = x if type(x) in (np.ndarray, Tensor) else real_array(x, f"{self._name}: x")
        try:
            self._check_shape(array.shape)
        except ShapeError as error:
            raise located(error) from None
        return array


class _TrailingNorm(Layer):
    """Normalizes the last axes."""

    def __init__(
        self, shape: Any, eps: float, weight: bool, bias: bool, dtype: Any, target: str
    ) -> None:
        sizes = shape if isinstance(shape, tuple | list) and shape else [shape]
        shape = tuple(_positive(size, f"{type(self).__name__}: shape") for size in sizes)
        super().__init__(shape, eps, weight, bias, dtype, target)

    def _options(self) -> dict[str, Any]:
        return {"axis": tuple(range(-len(self.shape), 0))} if self.shape[1:] else {}

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if shape[-len(self.shape) :] != self.shape:
            raise ShapeError(
                f"{self._name}: the shape of x must end in {Shape(self.shape)}, got {Shape(shape)}"
            )


class LayerNorm(_TrailingNorm):
    program = "layer_norm"

    def __init__(
        self,
        shape: int | tuple[int, ...],
        eps: float = 1e-5,
        *,
        affine: bool = True,
        bias: bool = True,
        dtype: Any = np.float32,
        target: str = "auto",
    ) -> None:
        super().__init__(shape, eps, affine, bias, dtype, target)


class RMSNorm(_TrailingNorm):
    program = "rms_norm"

    def __init__(
        self,
        shape: int | tuple[int, ...],
        eps: float = 1e-5,
        *,
        affine: bool = True,
        dtype: Any = np.float32,
        target: str = "auto",
    ) -> None:
        super().__init__(shape, eps, affine, False, dtype, target)


class _ChannelNorm(Layer):
    """Has a weight and a bias per channel."""

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        *,
        affine: bool = False,
        channel_axis: int = 1,
        dtype: Any = np.float32,
        target: str = "auto",
    ) -> None:
        self.channels = _positive(channels, f"{type(self).__name__}: channels")
        self.channel_axis = integer(channel_axis, f"{type(self).__name__}: channel_axis")
        super().__init__((self.channels,), eps, affine, True, dtype, target)

    def _options(self) -> dict[str, Any]:
        return {"channel_axis": self.channel_axis}

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        axis = self.channel_axis
        if not -len(shape) <= axis < len(shape):
            listed_axes(axis, len(shape), f"{self._name}: for x, channel_axis", Shape(shape))
        if shape[axis] != self.channels:
            fits = [other for other in (-1, 1) if shape[1:] and shape[other] == self.channels]
            raise ShapeError(
                f"{self._name}: x must have {self.channels} channels on axis {axis}, got "
                f"{shape[axis]} in shape {Shape(shape)}"
                + (f"; did you mean channel_axis={fits[0]}?" if fits else "")
            )


class InstanceNorm(_ChannelNorm):
    """As in PyTorch, it has no parameters unless `affine=True`."""

    program = "instance_norm"


class GroupNorm(_ChannelNorm):
    program = "group_norm"

    def __init__(
        self, groups: int, channels: int, eps: float = 1e-5, *, affine: bool = True, **options: Any
    ) -> None:
        super().__init__(channels, eps, affine=affine, **options)
        self.groups = _positive(groups, "GroupNorm: groups")
        if channels % groups:
            raise ShapeError(f"GroupNorm: groups must divide channels, got {groups} and {channels}")

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"groups": self.groups}


def _bessel(count: int) -> float:
    return count / max(count - 1, 1)


def unbiased_running_variance(var: Any, count: int) -> Any:
    """The variance that BatchNorm stores, given the biased one over `count` elements."""
    count = _positive(count, "unbiased_running_variance: count")
    return real_array(var, "unbiased_running_variance: var") * _bessel(count)


class BatchNorm(_ChannelNorm):
    """Owns the running statistics. `momentum=None` makes them a cumulative average."""

    program = "batch_norm_train"

    def __init__(
        self,
        channels: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        *,
        affine: bool = True,
        dtype: Any = np.float32,
        **options: Any,
    ) -> None:
        super().__init__(channels, eps, affine=affine, dtype=dtype, **options)
        self.momentum = None if momentum is None else _number(momentum, "BatchNorm: momentum", 1)
        self.running_mean = np.zeros(channels, promote(as_dtype(dtype), f32).dtype)
        self.running_var = np.ones_like(self.running_mean)
        self.num_batches_tracked = np.zeros((), np.int64)

    def __call__(self, x: Any) -> Any:
        if not self.training:
            return self._run(x)
        x = x if type(x) is np.ndarray else self._checked(x)
        if isinstance(x, Tensor):
            raise TraceError(
                "BatchNorm in training mode updates its buffers, which a traced program cannot do: "
                "call eval(), or use nc.batch_norm_train_stats"
            )
        if x.size == 0:
            return self._run(x)
        y, mean, var = self._run(x, "batch_norm_train_stats")
        self._update(mean, var, x.size // self.channels)
        return y

    def update_buffers(self, mean: Any, var: Any, count: int) -> None:
        """Fold in a batch's mean and biased variance, taken over `count` elements per channel."""
        mean, var = (
            self._like(self.running_mean, mean, "mean"),
            self._like(self.running_var, var, "var"),
        )
        self._update(mean, var, _positive(count, "BatchNorm: count"))

    @np.errstate(all="ignore")
    def _update(self, mean: Array, var: Array, count: int) -> None:
        batches = int(self.num_batches_tracked) + 1
        momentum = 1 / batches if self.momentum is None else self.momentum
        rows = np.array([self.running_mean, self.running_var, mean, var], np.float64)
        rows *= np.array([1 - momentum, 1 - momentum, momentum, momentum * _bessel(count)])[:, None]
        self.running_mean[...], self.running_var[...] = rows[0] + rows[2], rows[1] + rows[3]
        self.num_batches_tracked[...] = batches

    def _state(self) -> dict[str, Array]:
        buffers = ("running_mean", "running_var", "num_batches_tracked")
        return super()._state() | {key: getattr(self, key) for key in buffers}

    def _call(self) -> tuple[str, dict[str, Any]]:
        program, arguments = super()._call()
        if self.training:
            return program, arguments
        stored = {"gamma": None, "beta": None, "mean": self.running_mean, "var": self.running_var}
        return "batch_norm_eval", stored | arguments
