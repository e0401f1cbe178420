"""What a cross-check found."""

import attrs
import numpy as np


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

    def with_case(self, errors: list[OutputError]) -> "Report":
        pairs = zip(errors, self.outputs, strict=True)
        worst = tuple(max(pair, key=lambda error: error.severity) for pair in pairs)
        return attrs.evolve(self, cases=self.cases + 1, outputs=worst)

    def with_fault(self, fault: str) -> "Report":
        return attrs.evolve(self, cases=self.cases + 1, faults=(*self.faults, fault))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "agrees with the interpreter on"
        if not self.ok:
            verdict = "DISAGREES with the interpreter after"
        head = f"{self.name} {verdict} {self.cases} case{'s' * (self.cases != 1)}"
        lines = [f"output {index}: {output}" for index, output in enumerate(self.outputs)]
        return "\n  ".join([head, *lines, *self.faults])
