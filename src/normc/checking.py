"""Cross-check a kernel against the interpreter."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from normc.kernel import Kernel
from normc.samples import Case, sample_cases
from normc_ir import ops
from normc_ir.composites import center
from normc_ir.errors import DTypeError, ShapeError
from normc_ir.graph import Graph
from normc_ir.interpreter import Observer, bind_arguments, evaluate
from normc_ir.node import Node
from normc_ir.types import Array, DType, f16, f32, f64

_TRIALS = 10
_UNITS = 8  # of rounding error that each op of a kernel may make


@attrs.frozen
class OutputError:
    """The element of one output that came closest to its allowed error, or exceeded it most."""

    error: float = 0.0
    allowed: float = np.inf
    index: tuple[int, ...] = ()
    case: str = "no elements"
    got: float = 0.0
    expected: float = 0.0

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed

    @property
    def severity(self) -> tuple[float, float]:
        return (self.error / self.allowed if self.allowed < np.inf else -1.0), self.error

    def __str__(self) -> str:
        values = "" if self.ok else f": got {self.got:.9g}, expected {self.expected:.9g}"
        place = f"at {list(self.index)} ({self.case})"
        return f"error {self.error:.2g} of {self.allowed:.2g} allowed, {place}{values}"


@attrs.frozen(repr=False)
class Report:
    """What `check` found. `faults` are disagreements other than a wrong number."""

    name: str
    cases: int
    outputs: tuple[OutputError, ...]
    faults: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.faults and all(output.ok for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "agrees with" if self.ok else "DISAGREES with"
        lines = [f"output {index}: {output}" for index, output in enumerate(self.outputs)]
        head = (
            f"{self.name} {verdict} the interpreter on {self.cases} case{'s' * (self.cases != 1)}"
        )
        return "\n  ".join([head, *lines, *self.faults])


def _last_place(values: Array, dtype: DType) -> Array:
    """One unit in the last place."""
    smallest_normal = 2.0**-14 if dtype == f16 else 2.0**-126
    exponent = np.frexp(np.maximum(np.abs(values), smallest_normal))[1]
    return np.asarray(np.ldexp(1.0, exponent - dtype.precision))


def tolerance(reference: Array, dtype: DType) -> Array:
    """The error that the accuracy contract allows in a norm of an input."""
    allowed: Array = (1e-12 if dtype == f64 else 1e-5) * (1 + np.abs(reference))
    return allowed + _last_place(reference, dtype) if 0 < dtype.precision < 24 else allowed


def _rounding_noise(work: DType, rng: np.random.Generator, coherent: bool) -> Observer:
    """Disturbs each value by as much as a kernel that works in `work` may round it.

    Equal numbers round alike, so `coherent` moves all the elements of a value the same way.
    """

    def disturb(node: Node, operands: list[Array], value: Array) -> Array:
        if node.op.exact or not node.dtype.is_float:
            return value
        scale = np.abs(value)
        if not operands:
            scale = scale * (value != value.astype(work.dtype))
        elif node.op in (ops.sum_, ops.mean):
            assert node.op.evaluate
            scale = node.op.evaluate(np.abs(operands[0]), **node.params)
        elif node.op is ops.matmul:
            scale = np.abs(operands[0]) @ np.abs(operands[1])
        elif node.op is center:
            scale = scale + scale.sum(node.params["axes"], keepdims=True) * _share(node, value)
        scale = scale * (_UNITS * 2.0**-work.precision)
        if node.op is ops.cast:
            is_rounded_twice = node.inputs[0].inputs and node.inputs[0].dtype.is_float
            scale = _last_place(value, node.dtype) * bool(is_rounded_twice)
        noise = rng.choice([-1.0, 1.0], () if coherent else value.shape) * rng.uniform(
            0.5, 1, value.shape
        )
        return np.where(np.isfinite(value + scale), value + noise * scale, value)

    return disturb


def _share(node: Node, value: Array) -> float:
    return 1 / max(int(np.prod([value.shape[axis] for axis in node.params["axes"]])), 1)


def _distance(got: Array, expected: Array) -> Array:
    """NaN matches NaN or an infinity: which of them a formula gives depends on its grouping."""
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    neither_finite = ~np.isfinite(got) & ~np.isfinite(expected) & (got != -expected)
    return np.where(
        neither_finite, 0, np.nan_to_num(np.abs(got - expected), nan=np.inf, posinf=np.inf)
    )


def _conditioning(graph: Graph, arrays: list[Array], exact: list[Array], seed: int) -> list[Array]:
    """How far rounding inside the graph can move each output."""
    work = f64 if f64 in graph.precisions else f32
    rng = np.random.default_rng(seed)
    spreads = [np.zeros(value.shape) for value in exact]
    for trial in range(_TRIALS):
        noise = _rounding_noise(work, rng, coherent=trial % 2 == 1)
        disturbed = evaluate(graph, arrays, graph.outputs, noise)
        for spread, value, reference in zip(spreads, disturbed, exact, strict=True):
            np.maximum(spread, 2 * _distance(value, reference), out=spread)
    return spreads


def _worst(got: Array, exact: Array, dtype: DType, slack: Array | float, case: str) -> OutputError:
    if not got.size:
        return OutputError()
    # A result beyond its type's range rightly becomes infinite.
    error = np.minimum(_distance(got, exact), _distance(got, exact.astype(got.dtype)))
    reference = np.nan_to_num(exact.astype(np.float64), posinf=0, neginf=0)
    allowed = np.asarray(tolerance(reference, dtype) + slack)
    for nudged in exact - allowed, exact + allowed:
        error = np.where(np.isinf(got) & (got == nudged.astype(got.dtype)), 0, error)
    index = np.unravel_index(np.argmax(np.where(np.isinf(allowed), -1, error / allowed)), got.shape)
    place = tuple(map(int, index))
    return OutputError(
        float(error[index]),
        float(allowed[index]),
        place,
        case,
        float(got[index]),
        float(exact[index]),
    )


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return error


def _compare(kernel: Kernel, case: Case, exact: Any, seed: int) -> list[OutputError] | str:
    """Each output's worst element, or a description of a graver fault."""
    graph, copies = kernel.graph, [np.array(array) for array in case.arrays]
    results = _attempt(kernel, *copies)
    if isinstance(exact, Exception):
        return [] if isinstance(results, ShapeError) else f"only the interpreter refuses: {exact}"
    if isinstance(results, Exception):
        return f"the kernel raised {results!r}"
    if any(a.tobytes() != b.tobytes() for a, b in zip(copies, case.arrays, strict=True)):
        return "the kernel wrote to an input"
    results = results if isinstance(results, tuple) else (results,)
    got = [(np.shape(y), np.asarray(y).dtype) for y in results]
    declared = [(y.shape, node.dtype.dtype) for y, node in zip(exact, graph.outputs, strict=True)]
    if got != declared:
        return f"the kernel returned {got}, expected {declared}"

    def worst(slacks: list[Any]) -> list[OutputError]:
        rows = zip(results, exact, graph.precisions, slacks, strict=True)
        return [_worst(y, ref, dtype, slack, case.label) for y, ref, dtype, slack in rows]

    errors = worst([0.0] * len(exact))
    if all(error.ok for error in errors):
        return errors
    return worst(_conditioning(graph, case.arrays, exact, seed))


def check(kernel: Kernel, /, *arrays: Any, seed: int = 0) -> Report:
    """Compare a kernel with the interpreter, on the given arrays or else on seeded ones."""
    if not isinstance(kernel, Kernel):
        raise DTypeError(f"check: kernel must come from compile, got {type(kernel).__name__}")
    graph = kernel.graph
    cases = (
        [Case("given input", bind_arguments(graph, arrays)[0])]
        if arrays
        else sample_cases(graph, seed)
    )
    outputs, faults, count = [OutputError()] * len(graph.outputs), [], 0
    for case in cases:
        count += 1
        try:
            exact: Any = evaluate(graph, case.arrays, graph.outputs)
        except ShapeError as refusal:
            exact = refusal
        with np.errstate(all="ignore"):
            outcome = _compare(kernel, case, exact, seed)
        if isinstance(outcome, str):
            faults.append(f"{case.label}: {outcome}")
        elif outcome:
            pairs = zip(outcome, outputs, strict=True)
            outputs = [max(pair, key=lambda error: error.severity) for pair in pairs]
    return Report(kernel.name, count, tuple(outputs), tuple(faults))
