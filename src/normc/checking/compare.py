"""Cross-check a kernel against the interpreter."""

import itertools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from normc.checking.conditioning import conditioning, distance, tolerance
from normc.checking.samples import Case, sample_cases
from normc.jit.kernel import Kernel
from normc_ir.core.errors import DTypeError, ShapeError
from normc_ir.core.types import Array, DType, f32, f64
from normc_ir.interpreter import bind_arguments, evaluate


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


def _worst(got: Array, exact: Array, dtype: DType, slack: Array, case: str) -> OutputError:
    if not got.size:
        return OutputError()
    # A result beyond its type's range rightly becomes infinite.
    error = np.minimum(distance(got, exact), distance(got, exact.astype(got.dtype)))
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

    def worst(slacks: list[Array]) -> list[OutputError]:
        rows = zip(results, exact, graph.precisions, slacks, strict=True)
        return [_worst(y, ref, dtype, slack, case.label) for y, ref, dtype, slack in rows]

    estimates = conditioning(graph, case.arrays, seed, f64 if f64 in graph.precisions else f32)
    for slacks in itertools.chain([[np.zeros(())] * len(exact)], estimates):
        errors = worst(slacks)
        if all(error.ok for error in errors):
            break
    return errors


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
    return Report(graph.name, count, tuple(outputs), tuple(faults))
