"""The schedule: plain data that says what is computed in which pass. Emitters only spell it."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import attrs

from normc_codegen.schedule.axes import Axes, union, volume, without
from normc_ir.core.graph import Graph, walk
from normc_ir.core.sizes import Dim, Shape
from normc_ir.core.types import Array, DType, TensorType

REDUCTIONS = ("sum", "max", "min", "moments")
STARTS = {"sum": 0.0, "max": float("-inf"), "min": float("inf")}  # each reduction of nothing
LEAVES = ("load", "literal", "size")


class Role(enum.Enum):
    INPUT = enum.auto()
    CONSTANT = enum.auto()
    OUTPUT = enum.auto()
    TEMPORARY = enum.auto()


@attrs.frozen(eq=False)
class Storage:
    """A contiguous array in memory."""

    name: str
    type: TensorType
    role: Role
    data: Array | None = None  # of a constant


@attrs.frozen
class View:
    """A storage seen with named axes, which are listed in its own memory order."""

    storage: Storage
    layout: Axes

    @property
    def axes(self) -> Axes:
        return union(self.layout)

    @property
    def shape(self) -> Shape:
        return Shape(axis.size for axis in self.layout)

    def __str__(self) -> str:
        return f"{self.storage.name}{list(self.layout)}"


@attrs.frozen(eq=False)
class Value:
    """A value that varies over `axes` and no others; ops broadcast by axis name.

    `op` is an elementwise op of the IR, or one of these, with `detail` in brackets:

    - load (a View), literal (a float or bool), size (a Dim);
    - number: a bool as 0 or 1; round (a DType): an explicit cast;
    - matmul: of two whole arrays, in a pass of its own; their views have axes of their own;
    - sum (axes): of one input, or of the product of two; max and min (axes);
    - moments (axes): accurate statistics of its input x, read by center(x, moments),
      variance(moments), and pivot(moments) and drift(moments), whose sum is the mean.
    """

    op: str
    inputs: tuple[Value, ...]
    axes: Axes
    detail: Any = None
    is_bool: bool = False

    @property
    def space(self) -> Axes:
        """The axes that computing it runs over."""
        return union(self.axes, self.detail) if self.op in REDUCTIONS else self.axes


@attrs.frozen(eq=False)
class Write:
    """Stores a value, or, for a reduction across blocks, merges a block's share into the view."""

    view: View
    value: Value
    accumulates: bool = False

    @property
    def space(self) -> Axes:
        return self.value.space if self.accumulates else self.view.axes


@attrs.frozen
class Settling:
    """Makes a pass repeat until its sums, taken around `pivot`, give an accurate variance.

    The pass sums `x - pivot` into `drift` and its square into `variance`, over `axes`.
    """

    pivot: Storage
    drift: Storage
    variance: Storage
    axes: Axes


@attrs.frozen(eq=False, slots=False)
class Pass:
    """One sweep over memory, in blocks along the `cut` axes. Every other axis stays whole."""

    cut: Axes
    writes: tuple[Write, ...]
    settling: Settling | None = None

    @cached_property
    def values(self) -> list[Value]:
        return walk(write.value for write in self.writes)

    @property
    def loads(self) -> list[View]:
        return [value.detail for value in self.values if value.op == "load"]

    @property
    def is_matmul(self) -> bool:
        return self.writes[0].value.op == "matmul"

    @property
    def stands_alone(self) -> bool:
        """Whether no other work may join this pass."""
        return self.is_matmul or self.settling is not None

    @property
    def stores(self) -> list[Write]:
        return [write for write in self.writes if not write.accumulates]

    @property
    def accumulations(self) -> list[Write]:
        return [write for write in self.writes if write.accumulates]

    @cached_property
    def spaces(self) -> list[Axes]:
        """The largest sets of axes that the pass runs over."""
        return maximal([w.space for w in self.writes] + [value.space for value in self.values])

    @property
    def row_sizes(self) -> list[Dim]:
        """For each space, the number of elements at one index of the cut axes."""
        return list(dict.fromkeys(volume(without(space, self.cut)) for space in self.spaces))

    @cached_property
    def stages(self) -> dict[Value, int]:
        """How many reductions in a row each value waits for. A reduction counts itself."""
        stages: dict[Value, int] = {}
        for value in self.values:
            waits = max((stages[operand] for operand in value.inputs), default=0)
            stages[value] = waits + (value.op in REDUCTIONS)
        return stages


def maximal(spaces: list[Axes]) -> list[Axes]:
    """The distinct spaces that no other contains."""
    distinct = list(dict.fromkeys(spaces))
    containing: dict[object, list[set[object]]] = {}
    for space in distinct:
        for axis in (None, *space):
            containing.setdefault(axis, []).append(set(space))
    return [
        space
        for space in distinct
        if not any(set(space) < other for other in containing[space[-1] if space else None])
    ]


@attrs.frozen(eq=False)
class Plan:
    """Passes that compute the outputs, provided that each of `rows` is at most `row_limit`."""

    passes: tuple[Pass, ...]
    rows: tuple[Dim, ...] = ()
    row_limit: int = 0

    def may_overwrite(self, output: Storage, input: Storage) -> bool:
        """Whether the two may be one array: each block is read for the last time, then written."""
        written = None
        for step in self.passes:
            reads = [view for view in step.loads if view.storage is input]
            if written is not None and reads:
                return False
            for write in step.stores:
                if write.view.storage is output:
                    written = write.view.layout
                    if any(view.layout != written for view in reads):
                        return False
        return True


@attrs.frozen(eq=False)
class Schedule:
    """A call runs the first plan whose condition holds. The last plan has no condition."""

    graph: Graph
    work: DType  # the type that blocks are computed in, unless they overflow it
    inputs: tuple[Storage, ...]
    outputs: tuple[Storage, ...]
    plans: tuple[Plan, ...]
    names: dict[Value, str]  # hints

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        passes = [step for plan in self.plans for step in plan.passes]
        axes = union(*(space for step in passes if not step.is_matmul for space in step.spaces))
        yield f"schedule of {self.graph.name}, computed in {self.work}"
        yield "axes: " + (", ".join(f"{axis} < {axis.size}" for axis in axes) or "none")
        for plan in self.plans:
            if len(self.plans) > 1:
                condition = " and ".join(f"{row} <= {plan.row_limit}" for row in plan.rows)
                yield f"if {condition}:" if condition else "else:"
            for step in plan.passes:
                yield from ("  " * (len(self.plans) > 1) + line for line in _pass_lines(step))


def _pass_lines(step: Pass) -> Iterator[str]:
    if step.is_matmul:
        operands = (value.detail.storage.name for value in step.writes[0].value.inputs)
        yield f"{step.writes[0].view.storage.name} <- matmul({', '.join(operands)})"
        return
    repeat = f", until {step.settling.pivot.name} settles" if step.settling else ""
    yield (
        f"pass in blocks of {list(step.cut)}" if step.cut else "pass in one block"
    ) + f"{repeat}:"
    names = {value: str(value.detail) for value in step.values if value.op in LEAVES}
    computed = [value for value in step.values if value.op not in LEAVES]
    for index, value in enumerate(sorted(computed, key=step.stages.__getitem__)):
        names[value] = f"%{index}"
        arguments = [names[operand] for operand in value.inputs]
        if value.detail is not None:
            arguments.append(
                f"over {list(value.detail)}" if value.op in REDUCTIONS else str(value.detail)
            )
        call = f"{value.op}({', '.join(arguments)})"
        yield f"  stage {step.stages[value]}: %{index}{list(value.axes)} = {call}"
    for write in step.writes:
        verb = "accumulate" if write.accumulates else "store"
        yield f"  {verb} {write.view} <- {names[write.value]}"
