"""Bounds for the built-in norms: each is its traced program, run on boxes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from normc import programs
from normc.bounds.box import Box, Enclosure, as_box, as_interval
from normc.bounds.graphs import DIRECTIONS, direction, enclose_intervals
from normc.programs import Axis
from normc.tracing.locations import located
from normc.tracing.trace import name_of, trace
from normc_ir.core.errors import ArgumentError, NormcError, ShapeError
from normc_ir.core.types import f64
from normc_ir.intervals.arithmetic import Interval
from normc_ir.ops.composites import standardize

_ELEMENTS_AT_ONCE = 2**16


def _checked_eps(eps: Any, label: str) -> float:
    value = as_interval(eps, label).lo
    if isinstance(eps, Box) or value.ndim:
        raise ShapeError(f"{label} must be one number, got {eps!r}")
    if not value > 0:
        raise ArgumentError(f"{label} must be positive and finite, got {value}")
    return float(value)


def _enclose_norm(
    program: Callable[..., Any],
    x: Any,
    directions: tuple[Any, Any, Any],
    parameters: dict[str, Any],
    method: str,
    **options: Any,
) -> Enclosure:
    name = name_of(program)
    try:
        box = as_interval(x, f"{name}: x")
        moves = [
            direction(value, box, f"{name}: {which}")
            for which, value in zip(DIRECTIONS, directions, strict=True)
        ]
        given = {
            key: as_interval(p, f"{name}: {key}") for key, p in parameters.items() if p is not None
        }
        options["eps"] = _checked_eps(options["eps"], f"{name}: eps")
    except NormcError as error:
        raise located(error) from None
    shape = box.lo.shape
    types = {key: f64[p.lo.shape] for key, p in given.items()}
    graph = trace(program, x=f64[shape], **types, **options)

    # Leading axes that neither the norm nor gamma runs along are taken a few rows at a time.
    norm = next(node for node in graph.nodes if node.op is standardize)
    leading = (
        min(norm.params["axes"], default=1)
        if "axis" in options
        else int(0 not in norm.params["axes"])
    )
    rows, rest = math.prod(shape[:leading]), shape[leading:]
    if leading:
        if "axis" in options:
            options["axis"] = tuple(axis - leading + 1 for axis in norm.params["axes"])
        graph = trace(program, x=f64[("N", *rest)], **types, **options)

    def as_rows(interval: Interval) -> Interval:
        return interval.map(lambda end: end.reshape(rows, *rest))

    result = Enclosure(*(Box.unchecked(np.empty(shape), np.empty(shape)) for _ in range(3)))
    inputs, step = (
        [as_rows(x) for x in (box, *moves)],
        max(_ELEMENTS_AT_ONCE // max(math.prod(rest), 1), 1),
    )
    for start in range(0, max(rows, 1), step):
        chunk = slice(start, start + step) if leading else 0
        x_chunk, *move_chunks = (x[chunk] for x in inputs)
        (parts,) = enclose_intervals(graph, [x_chunk, *given.values()], {0: move_chunks}, method)
        for whole, part in zip(result, map(as_box, parts), strict=True):
            target = as_rows(Interval(whole.lo, whole.hi))
            target.lo[chunk], target.hi[chunk] = part.lo, part.hi
    return result


def layer_norm(
    x: Any,
    left: Any,
    right: Any,
    mixed: Any,
    gamma: Any = None,
    beta: Any = None,
    *,
    eps: float = 1e-5,
    axis: Axis = -1,
    method: str = "tight",
) -> Enclosure:
    """Enclose f(x), Df(x)[left] and D²f(x)[left, right] + Df(x)[mixed] for f = `nc.layer_norm`."""
    parameters = {"gamma": gamma, "beta": beta}
    return _enclose_norm(
        programs.layer_norm, x, (left, right, mixed), parameters, method, eps=eps, axis=axis
    )


def rms_norm(
    x: Any,
    left: Any,
    right: Any,
    mixed: Any,
    gamma: Any = None,
    *,
    eps: float = 1e-5,
    axis: Axis = -1,
    method: str = "tight",
) -> Enclosure:
    """As `layer_norm`, for `nc.rms_norm`."""
    return _enclose_norm(
        programs.rms_norm, x, (left, right, mixed), {"gamma": gamma}, method, eps=eps, axis=axis
    )


def l2_normalize(
    x: Any,
    left: Any,
    right: Any,
    mixed: Any,
    eps: float = 1e-12,
    *,
    axis: Axis = -1,
    method: str = "tight",
) -> Enclosure:
    """As `layer_norm`, for `nc.l2_normalize`."""
    return _enclose_norm(
        programs.l2_normalize, x, (left, right, mixed), {}, method, eps=eps, axis=axis
    )


def _channel_norm(program: Callable[..., Any]) -> Callable[..., Enclosure]:
    def bounds(
        x: Any,
        left: Any,
        right: Any,
        mixed: Any,
        gamma: Any = None,
        beta: Any = None,
        *,
        eps: float = 1e-5,
        method: str = "tight",
        **options: Any,
    ) -> Enclosure:
        parameters = {"gamma": gamma, "beta": beta}
        return _enclose_norm(
            program, x, (left, right, mixed), parameters, method, eps=eps, **options
        )

    bounds.__doc__ = (
        f"As `layer_norm`, for `nc.{name_of(program)}`, whose other options are keywords."
    )
    return bounds


instance_norm = _channel_norm(programs.instance_norm)
group_norm = _channel_norm(programs.group_norm)
batch_norm = _channel_norm(programs.batch_norm_train)
