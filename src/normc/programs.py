"""The built-in norms. Each is defined once, from ops; on arrays it runs as a cached kernel."""

import math
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, cast

import attrs
import numpy as np

from normc.jit.jitted import Jitted
from normc.tracing.functions import elementwise, reductions
from normc.tracing.operands import as_float, as_node, integer, listed_axes, reduced_axes
from normc.tracing.tensor import Tensor
from normc_ir import ops
from normc_ir.core.errors import ArgumentError, DTypeError, NormcError, ShapeError
from normc_ir.core.node import Node, constant
from normc_ir.core.sizes import Shape
from normc_ir.core.types import f32, promote
from normc_ir.ops.composites import Axes, standardize
from normc_ir.passes.patterns import literal

Parameters = ParamSpec("Parameters")
Axis = int | tuple[int, ...]

PROGRAMS: dict[str, Jitted] = {}


def _built_in(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    defaults = function.__kwdefaults__ or {}
    keyword = "axis" if "axis" in defaults else "channel_axis"

    def symbolic_axes(arguments: dict[str, Any]) -> dict[str, Collection[int]]:
        """All the axes of x but those that gamma lies along, so new sizes do not recompile."""
        shape = Shape(np.shape(arguments["x"]))
        try:
            fixed = reduced_axes(arguments.get(keyword, defaults[keyword]), shape, keyword)
        except NormcError:
            return {}  # tracing reports it
        free = [axis for axis in range(len(shape)) if axis not in fixed]
        # Loops over a handful of pixels are quick only if they know how few there are.
        is_tiny = (
            keyword == "channel_axis"
            and math.prod(np.shape(arguments["x"])[axis] for axis in free[1:]) < 32
        )
        return {"x": free[:1] if is_tiny else free}

    arrays = ("x", "gamma", "beta", "mean", "var")
    PROGRAMS[function.__name__] = Jitted(function, "auto", symbolic_axes, arrays)
    return cast(Callable[Parameters, Any], PROGRAMS[function.__name__])


class _Call:
    """Checks a program's arguments, and holds the steps that the programs share."""

    def __init__(self, program: str, x: Any) -> None:
        self.program = program
        self.x = as_float(as_node(x, f"{program}: x"))
        self.shape = self.x.shape

    def axes(self, axis: Any) -> Axes:
        return self.nonempty(reduced_axes(axis, self.shape, f"{self.program}: axis"))

    def nonempty(self, axes: Axes) -> Axes:
        if not axes or any(self.shape[axis] == 0 for axis in axes):
            raise ShapeError(
                f"{self.program}: x must have elements to normalize over, "
                f"got shape {self.shape} with normalized axes {list(axes)}"
            )
        return axes

    def channel(self, channel_axis: Any) -> int:
        label = f"{self.program}: channel_axis"
        if len(self.shape) < 2:
            raise ShapeError(
                f"{self.program}: x must have batch and channel axes, got shape {self.shape}"
            )
        (channel,) = listed_axes(integer(channel_axis, label), len(self.shape), label, self.shape)
        if channel == 0:
            raise ShapeError(
                f"{label} cannot be the batch axis, got {channel_axis} for shape {self.shape}"
            )
        return channel

    def spatial(self, channel: int) -> Axes:
        axes = tuple(axis for axis in range(1, len(self.shape)) if axis != channel)
        return axes and self.nonempty(axes)

    def eps(self, eps: Any) -> Node:
        label = f"{self.program}: eps"
        node = as_node(eps, label)
        if node.shape:
            raise ShapeError(f"{label} must be a scalar, got shape {node.shape}")
        if not node.dtype.is_float:
            raise DTypeError(f"{label} must be a number, got {eps!r}")
        if (value := literal(node)) is None:
            return ops.checked_eps(node) if node.op is ops.input_ else node
        if not 0 <= value < math.inf:
            raise ArgumentError(f"{label} must be finite and not negative, got {value}")
        return constant(value, self.x.dtype)

    def along(self, name: str, value: Any, axes: Axes, channels: bool = False) -> Node:
        """A parameter that has the shape of `axes`, reshaped to broadcast against x."""
        node = as_float(as_node(value, f"{self.program}: {name}"))
        expected = Shape(self.shape[axis] for axis in axes)
        if node.shape != expected:
            fits = [axis for axis in (-1, 1) if channels and (self.shape[axis],) == node.shape]
            raise ShapeError(
                f"{self.program}: {name} must have shape {expected}, to match "
                f"{f'axes {list(axes)}' if axes[1:] else f'axis {axes[0]}'} of x with shape "
                f"{self.shape}, got shape {node.shape}"
                + (f"; did you mean channel_axis={fits[0]}?" if fits else "")
            )
        return node.reshaped(Shape(dim if i in axes else 1 for i, dim in enumerate(self.shape)))

    def affine(self, y: Node, gamma: Any, beta: Any, axes: Axes, channels: bool = False) -> Tensor:
        """Scale and shift, and give the result x's type."""
        for name, value, op in ("gamma", gamma, ops.multiply), ("beta", beta, ops.add):
            if value is not None:
                y = op(y, self.along(name, value, axes, channels).retyped(y.dtype).spread(y.shape))
        return Tensor(y.retyped(self.x.dtype))

    def standardize(self, x: Node, eps: Any, axes: Axes, statistic: str = "variance") -> Node:
        return standardize(x, self.eps(eps), axes=axes, statistic=statistic)

    def over_batch(self, gamma: Any, beta: Any, eps: Any, channel_axis: int) -> tuple[Tensor, Axes]:
        channel = self.channel(channel_axis)
        axes = (0, *self.spatial(channel))
        y = self.standardize(self.x, eps, axes)
        return self.affine(y, gamma, beta, (channel,), channels=True), axes


@_built_in
def rms_norm(x: Any, gamma: Any = None, *, eps: Any = 1e-5, axis: Axis = -1) -> Any:
    """x / sqrt(mean(x²) + eps) * gamma, over `axis`."""
    call = _Call("rms_norm", x)
    axes = call.axes(axis)
    return call.affine(call.standardize(call.x, eps, axes, "mean_square"), gamma, None, axes)


@_built_in
def l2_normalize(x: Any, eps: Any = 1e-12, *, axis: Axis = -1) -> Any:
    """x / sqrt(sum(x²) + eps), over `axis`."""
    call = _Call("l2_normalize", x)
    return Tensor(call.standardize(call.x, eps, call.axes(axis), "sum_square"))


@_built_in
def layer_norm(
    x: Any, gamma: Any = None, beta: Any = None, *, eps: Any = 1e-5, axis: Axis = -1
) -> Any:
    """(x - mean) / sqrt(var + eps) * gamma + beta, over `axis`."""
    call = _Call("layer_norm", x)
    axes = call.axes(axis)
    return call.affine(call.standardize(call.x, eps, axes), gamma, beta, axes)


@_built_in
def instance_norm(
    x: Any, gamma: Any = None, beta: Any = None, *, eps: Any = 1e-5, channel_axis: int = 1
) -> Any:
    """Layer norm over the spatial axes of each sample and channel."""
    call = _Call("instance_norm", x)
    channel = call.channel(channel_axis)
    y = call.standardize(call.x, eps, call.spatial(channel))
    return call.affine(y, gamma, beta, (channel,), channels=True)


@_built_in
def group_norm(
    x: Any,
    groups: int,
    gamma: Any = None,
    beta: Any = None,
    *,
    eps: Any = 1e-5,
    channel_axis: int = 1,
) -> Any:
    """Layer norm over each sample's equal, contiguous groups of channels."""
    call = _Call("group_norm", x)
    channel, shape = call.channel(channel_axis), call.shape
    call.nonempty((channel, *call.spatial(channel)))
    channels, groups = shape[channel], integer(groups, "group_norm: groups")
    if not isinstance(channels, int) or groups < 1 or channels % groups:
        raise ShapeError(
            f"group_norm: groups must divide a fixed number of channels, got {groups} groups for "
            f"{channels} channels on axis {channel} of x with shape {shape}"
        )
    grouped = Shape((*shape[:channel], groups, channels // groups, *shape[channel + 1 :]))
    axes = tuple(axis for axis in range(1, len(grouped)) if axis != channel)
    y = call.standardize(call.x.reshaped(grouped), eps, axes).reshaped(shape)
    return call.affine(y, gamma, beta, (channel,), channels=True)


@_built_in
def batch_norm_train_stats(
    x: Any, gamma: Any = None, beta: Any = None, *, eps: Any = 1e-5, channel_axis: int = 1
) -> Any:
    """Batch norm on the batch's own statistics: (output, mean, biased variance)."""
    call = _Call("batch_norm_train_stats", x)
    y, axes = call.over_batch(gamma, beta, eps, channel_axis)
    wide = Tensor(call.x.retyped(promote(call.x.dtype, f32)))
    statistics = {
        "mean": reductions.mean(wide, call.nonempty(axes)),
        "var": reductions.var(wide, axes),
    }
    return y, *(Tensor(attrs.evolve(x.node, name=name)) for name, x in statistics.items())


@_built_in
def batch_norm_train(
    x: Any, gamma: Any = None, beta: Any = None, *, eps: Any = 1e-5, channel_axis: int = 1
) -> Any:
    """Batch norm on the batch's own statistics."""
    return _Call("batch_norm_train", x).over_batch(gamma, beta, eps, channel_axis)[0]


@_built_in
def batch_norm_eval(
    x: Any, gamma: Any, beta: Any, mean: Any, var: Any, *, eps: Any = 1e-5, channel_axis: int = 1
) -> Any:
    """Batch norm on stored statistics; a negative variance counts as zero."""
    call = _Call("batch_norm_eval", x)
    axes = (call.channel(channel_axis),)
    centered = Tensor(call.x) - Tensor(call.along("mean", mean, axes, channels=True))
    dtype = centered.node.dtype
    variance = Tensor(call.along("var", var, axes, channels=True).retyped(dtype))
    spread = elementwise.sqrt(elementwise.clip(variance, 0) + Tensor(call.eps(eps).retyped(dtype)))
    return call.affine((centered / spread).node, gamma, beta, axes, channels=True)
