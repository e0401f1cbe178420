"""Cross-check a kernel against the interpreter."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from normc.checking.conditioning import conditioning, distance, own_scale, tolerance
from normc.checking.repetition import extremes
from normc.checking.report import OutputError, Report
from normc.checking.samples import Case, sample_cases
from normc.checking.saved import load_function
from normc.jit.kernel import Kernel, compile_graph
from normc_ir.core.errors import ArgumentError, DTypeError, ShapeError
from normc_ir.core.graph import Graph
from normc_ir.core.types import Array, DType, f32, f64
from normc_ir.interpreter import bind_arguments, evaluate

__all__ = ["Report", "check"]

Function = Callable[..., Any]


class _Fault(Exception):
    """A disagreement that is graver than a wrong number."""


def _error(got: Array, exact: Array, allowed: Array) -> Array:
    error = distance(got, exact)
    if np.isinf(got).any():  # a result beyond its type's range rightly becomes infinite
        for nudged in exact - allowed, exact + allowed:
            error = np.where(np.isinf(got) & (got == nudged.astype(got.dtype)), 0, error)
    return error


class _Output:
    """One result beside its reference, which is one period of it if the inputs repeat."""

    def __init__(self, got: Array, exact: Array, dtype: DType, case: str) -> None:
        self.got, self.exact, self.case = got, exact.astype(np.float64, copy=False), case
        if got.size:
            finite = np.where(np.isfinite(self.exact), self.exact, 0)
            self.tolerance = tolerance(finite, dtype, own_scale(finite))
            self.extremes = extremes(got, exact.shape)

    def worst(self, slack: Array | float) -> OutputError:
        if not self.got.size:
            return OutputError()
        allowed = np.asarray(self.tolerance + slack)
        return max((self._worst_of(y, allowed) for y in self.extremes), key=lambda e: e.severity)

    def _worst_of(self, values: Array, allowed: Array) -> OutputError:
        error = _error(values, self.exact, allowed)
        shares = np.where(np.isinf(allowed), -1, error / allowed)
        index = np.unravel_index(np.argmax(shares), values.shape)
        return OutputError(
            float(error[index]),
            float(allowed[index]),
            self._place_of(values[index], tuple(map(int, index))),
            self.case,
            float(values[index]),
            float(self.exact[index]),
        )

    def _place_of(self, value: Array, index: tuple[int, ...]) -> tuple[int, ...]:
        """Where the result first has this value, at this index of a period."""
        axes = list(zip(index, self.exact.shape, strict=True))
        repeats = self.got[tuple(slice(start, None, step) for start, step in axes)]
        periods = np.unravel_index(np.argmin(distance(repeats, value)), repeats.shape)
        return tuple(start + step * int(n) for (start, step), n in zip(axes, periods, strict=True))


def _run(function: Function, graph: Graph, case: Case) -> list[Array]:
    """The results on copies of the case's arrays. What the function raises is the fault's cause."""
    copies = list(map(case.repetition.whole, case.arrays, graph.inputs))
    copies = [
        np.asfortranarray(x) if np.isfortran(like) else x
        for x, like in zip(copies, case.arrays, strict=True)
    ]
    try:
        results = function(*copies)
        results = list(map(np.asarray, results if isinstance(results, tuple) else [results]))
    except MemoryError:
        raise  # which says nothing about the kernel
    except (Exception, SystemExit) as error:
        raise _Fault(f"the kernel raised {error!r}") from error
    if case.repetition.times == 1 and any(
        copy.tobytes() != array.tobytes() for copy, array in zip(copies, case.arrays, strict=True)
    ):
        raise _Fault("the kernel wrote to an input")
    return results


def _expect_refusal(function: Function, graph: Graph, case: Case, refusal: ShapeError) -> None:
    expected = ShapeError if isinstance(function, Kernel) else ValueError  # files raise built-ins
    try:
        _run(function, graph, case)
    except _Fault as fault:
        if isinstance(fault.__cause__, expected):
            return
    raise _Fault(f"only the interpreter refuses: {refusal}")


def _compare(function: Function, graph: Graph, case: Case, seed: int) -> list[OutputError]:
    """Each output's worst element."""
    reference = case.repetition.on_one_period(graph)
    try:
        exact = evaluate(reference, case.arrays, reference.outputs)
    except ShapeError as refusal:
        _expect_refusal(function, graph, case, refusal)
        return [OutputError()] * len(graph.outputs)
    results = _run(function, graph, case)
    got = [(y.shape, y.dtype) for y in results]
    declared = [
        (case.repetition.whole_shape(y, node), node.dtype.dtype)
        for y, node in zip(exact, graph.outputs, strict=True)
    ]
    if got != declared:
        raise _Fault(f"the kernel returned {got}, expected {declared}")
    outputs = list(map(_Output, results, exact, graph.precisions, itertools.repeat(case.label)))
    estimates = conditioning(reference, case.arrays, seed, f64 if f64 in graph.precisions else f32)
    for slacks in itertools.chain([[np.zeros(())] * len(exact)], estimates):
        errors = list(map(_Output.worst, outputs, slacks))
        if all(error.ok for error in errors):
            break
    return errors


def _function_and_graph(kernel: Any, against: Any) -> tuple[Function, Graph]:
    is_path = isinstance(kernel, str | os.PathLike)
    if not (is_path or callable(kernel)):
        raise DTypeError(
            "check: kernel must come from compile, or be a saved file's path or a function, "
            f"got {type(kernel).__name__}"
        )
    reference = kernel if against is None else against
    graph = reference.graph if isinstance(reference, Kernel) else reference
    if not isinstance(graph, Graph):
        raise DTypeError(
            "check: unless kernel comes from compile, against must be the graph or kernel to "
            f"compare it with, got {type(against).__name__}"
        )
    if is_path:
        return load_function(os.fsdecode(kernel), compile_graph(graph).name), graph
    return kernel, graph


def _given_case(graph: Graph, given: tuple[Any, ...]) -> Case:
    pairs = zip(bind_arguments(graph, given)[0], map(np.asarray, given), strict=True)
    return Case("given input", [np.asfortranarray(x) if np.isfortran(y) else x for x, y in pairs])


def check(
    kernel: Function | str | os.PathLike[str],
    /,
    *arrays: Any,
    against: Graph | Kernel | None = None,
    seed: int = 0,
) -> Report:
    """Compare a kernel with the interpreter, on the given arrays or else on seeded ones.

    A saved file's path, or any function of arrays, is checked `against` a graph or a kernel.
    """
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ArgumentError(f"check: seed must be a non-negative integer, got {seed!r}")
    function, graph = _function_and_graph(kernel, against)
    cases = [_given_case(graph, arrays)] if arrays else sample_cases(graph, seed)
    report = Report(graph.name, 0, (OutputError(),) * len(graph.outputs), ())
    with np.errstate(all="ignore"):
        for case in cases:
            try:
                report = report.with_case(_compare(function, graph, case, seed))
            except _Fault as fault:
                report = report.with_fault(f"{case.label}: {fault}")
            if not report.ok:  # later cases are larger, and each failure takes every trial
                break
    return report
