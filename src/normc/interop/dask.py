"""Run a program lazily on Dask arrays: its kernel on each chunk, along the independent axes."""

import inspect
import math
import operator
from typing import Any

import dask.array as da
import numpy as np

from normc import programs
from normc.jit.jitted import Jitted, Specialized
from normc.jit.kernel import Kernel
from normc.tracing.dtypes import is_integer
from normc.tracing.tensor import Tensor
from normc.tracing.trace import map_arguments, name_of
from normc_codegen.schedule.independence import independent_symbols
from normc_ir import ops
from normc_ir.core.errors import ShapeError
from normc_ir.core.node import constant
from normc_ir.core.types import Array, f32, f64, promote
from normc_ir.interpreter import bind_shapes
from normc_ir.ops.composites import correct, mean_residual, variance

_MOMENTS = np.dtype([(field, np.float64) for field in ("count", "pivot", "drift", "variance")])


def _as_input(call: Specialized, array: Any, position: int) -> Any:
    x, dtype = da.asarray(array), call.kernel.graph.inputs[position].dtype.dtype
    if not is_integer(x.dtype):
        return x.astype(dtype)
    return x.map_blocks(call.converter(position), meta=np.empty((0,) * x.ndim, dtype))


def _map_kernel(kernel: Kernel, arrays: list[Any]) -> Any:
    graph, free = kernel.graph, independent_symbols(kernel.graph)
    sizes = bind_shapes(graph, [x.shape for x in arrays])
    operands: list[Any] = []
    for position, (node, x) in enumerate(zip(graph.inputs, arrays, strict=True)):
        index = [
            str(dim) if dim in free else f"{position}.{axis}" for axis, dim in enumerate(node.shape)
        ]
        if any(
            name not in free and blocks > 1 for name, blocks in zip(index, x.numblocks, strict=True)
        ):
            x = x.rechunk({axis: "auto" if name in free else -1 for axis, name in enumerate(index)})
        operands += x, index

    def blockwise(function: Any, node: Any, *arguments: Any) -> Any:
        index = [str(dim) if dim in free else f"out.{axis}" for axis, dim in enumerate(node.shape)]
        new = {
            name: n
            for name, n in zip(index, node.shape.resolve(sizes), strict=True)
            if name not in free
        }
        meta = np.empty((0,) * len(index), node.dtype.dtype)
        return da.blockwise(
            function,
            index,
            *arguments,
            new_axes=new,
            concatenate=True,
            meta=meta,
            token=graph.name,
        )

    if not graph.outputs[1:]:
        return blockwise(kernel, graph.outputs[0], *operands)
    meta = np.empty((0,) * len(free), object)
    tuples = da.blockwise(kernel, free, *operands, concatenate=True, meta=meta, token=graph.name)
    return tuple(
        blockwise(operator.getitem, y, tuples, free, i, None) for i, y in enumerate(graph.outputs)
    )


# Batch norm has no independent axis but its channels, so its statistics merge in a tree.


def _moments(x: Tensor, channel_axis: int) -> Any:
    wide, axes = (
        x.node.retyped(promote(x.node.dtype, f32)),
        tuple(a for a in range(x.ndim) if a != channel_axis),
    )
    parts = ops.mean(wide, axes=axes), mean_residual(wide, axes=axes, dtype=wide.dtype)
    spread = variance(wide, axes=axes)
    return *map(Tensor, parts), Tensor(
        spread if spread.dtype == f64 else ops.retype(spread, dtype=f64)
    )


def _normalize(
    x: Tensor,
    high: Tensor,
    low: Tensor,
    var: Tensor,
    gamma: Any,
    beta: Any,
    eps: Any,
    channel_axis: int,
) -> Any:
    def along_channels(values: Tensor) -> Tensor:
        shaped = values.reshape([-1 if axis == channel_axis else 1 for axis in range(x.ndim)])
        return Tensor(shaped.node.retyped(x.node.dtype).spread(x.node.shape))

    centered = Tensor(correct((x - along_channels(high)).node, along_channels(low).node))
    zero = Tensor(constant(0.0, x.node.dtype).spread(var.node.shape))
    return programs.batch_norm_eval(
        centered, gamma, beta, zero, var, eps=eps, channel_axis=channel_axis
    )


def _merge(parts: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    """Pool moments. Means are kept as a pivot plus a small drift, so a large one loses nothing."""
    count = parts["count"].sum(axis, keepdims=True)
    share = parts["count"] / np.maximum(count, 1)
    with np.errstate(all="ignore"):
        pivot = np.nan_to_num(parts["pivot"].max(axis, keepdims=True), posinf=0, neginf=0)
        offset = (parts["pivot"] - pivot) + parts["drift"]
        drift = (share * offset).sum(axis, keepdims=True)
        merged = np.empty(count.shape, _MOMENTS)
        merged["variance"] = (share * (parts["variance"] + (offset - drift) ** 2)).sum(
            axis, keepdims=True
        )
        merged["count"], merged["pivot"] = count, pivot + drift
        merged["drift"] = np.nan_to_num((pivot - merged["pivot"]) + drift)
    return merged if keepdims else merged.squeeze(axis)


def _batch_norm(
    jitted: Jitted, kernel: Kernel, x: Any, gamma: Any, beta: Any, eps: Any, channel_axis: int
) -> Any:
    x, channel_axis = (
        da.asarray(x).astype(kernel.graph.inputs[0].dtype.dtype),
        channel_axis % x.ndim,
    )
    axes = tuple(axis for axis in range(x.ndim) if axis != channel_axis)
    x = x.rechunk({channel_axis: -1} | {axis: tuple(filter(None, x.chunks[axis])) for axis in axes})

    def symbolic_axes(arguments: dict[str, Any]) -> dict[str, Any]:
        return {"x": axes}

    moments = Jitted(_moments, jitted.target, symbolic_axes).kernel(_stand_in(x), channel_axis)

    def summarize(chunk: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
        pivot, drift, spread = moments(chunk)
        summary = np.empty(pivot.shape, _MOMENTS)
        summary["count"], summary["pivot"] = chunk.size // pivot.size, pivot
        summary["drift"], summary["variance"] = np.nan_to_num(drift), spread
        return summary

    pooled = da.reduction(
        x, summarize, _merge, axes, combine=_merge, dtype=_MOMENTS, meta=np.empty(0, _MOMENTS)
    )
    wide = moments.graph.outputs[0].dtype.dtype
    high = pooled["pivot"].astype(wide)
    low = ((pooled["pivot"] - high) + pooled["drift"]).astype(wide)
    normalize = Jitted(_normalize, jitted.target, symbolic_axes)
    y = normalize(x, high, low, pooled["variance"], gamma, beta, eps, channel_axis)
    return (y, high, pooled["variance"].astype(wide)) if kernel.graph.outputs[1:] else y


def _stand_in(x: Any) -> Array:
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def call_lazily(jitted: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    lazy: dict[int, Any] = {}

    def stand_in(name: str, value: Any) -> Any:
        if not isinstance(value, da.Array):
            return value
        if any(map(math.isnan, value.shape)):
            raise ShapeError(
                f"{name_of(jitted)}: {name} must have known sizes, got shape {value.shape}; "
                "call its compute_chunk_sizes()"
            )
        lazy[id(array := _stand_in(value))] = value
        return array

    eager_args, eager_kwargs = map_arguments(jitted.function, (args, kwargs), stand_in)
    specialized = kernel, arrays, _ = jitted.specialize(eager_args, eager_kwargs)
    batch_norms = [
        programs.PROGRAMS[name].function for name in ("batch_norm_train", "batch_norm_train_stats")
    ]
    if jitted.function in batch_norms and arrays[0].size:
        call = inspect.signature(jitted.function).bind(*args, **kwargs)
        call.apply_defaults()
        return _batch_norm(
            jitted, kernel, **call.arguments | {"x": lazy.get(id(arrays[0]), arrays[0])}
        )
    inputs = [_as_input(specialized, lazy.get(id(x), x), i) for i, x in enumerate(arrays)]
    return _map_kernel(kernel, inputs)
