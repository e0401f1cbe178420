"""The schedule: plain data that says what is computed in which pass. Emitters only spell it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import attrs

from normc_codegen import machine
from normc_codegen.schedule.axes import Axes, union, volume, without
from normc_codegen.schedule.storage import (
    C_ORDER,
    Role,
    Storage,
    View,
)
from normc_codegen.schedule.values import (
    Count,
    Literal,
    Load,
    Matmul,
    Merge,
    Reduction,
    Round,
    Total,
    Value,
    op_name,
)
from normc_ir.core.graph import Graph, walk
from normc_ir.core.sizes import Dim, resolve
from normc_ir.core.types import DType

_MOST_OVERWRITABLE = 16  # or a program with many inputs and outputs would grow quadratically


@attrs.frozen(eq=False)
class Write:
    """Stores a value, or, for a reduction across blocks, merges a block's share into the view."""

    view: View
    value: Value
    accumulates: bool = False

    @property
    def merge(self) -> Merge:
        assert isinstance(self.value, Total)
        return self.value.merge

    @property
    def space(self) -> Axes:
        return self.value.space if self.accumulates else self.view.axes


@attrs.frozen
class Settling:
    """Makes a pass repeat until its sums give an accurate variance, as `variance.py` states.

    The pass sums `x - pivot` into `drift` and its square into `variance`, over `axes`.
    """

    pivot: Storage
    drift: Storage
    variance: Storage
    axes: Axes


@attrs.frozen(eq=False)
class Care:
    """When and how a block is done again, as `doubts.py` states.

    A result stands where all the `verdicts` are true, along any axes that it lacks too. A block's
    part of a sum must also be finite and, if it is `delicate`, not tiny.
    """

    verdicts: tuple[Value, ...]
    delicate: frozenset[Storage]
    writes: tuple[Write, ...] | None  # those of the careful form, if more than its type differs


@attrs.frozen(eq=False, slots=False)
class Pass:
    """One trip over memory, in blocks along the `cut` axes. Every other axis stays whole."""

    cut: Axes
    writes: tuple[Write, ...]
    settling: Settling | None = None
    care: Care | None = None
    is_wide: bool = False  # it works in float64 from the start

    def __str__(self) -> str:
        return "\n".join(_pass_lines(self))

    @cached_property
    def values(self) -> list[Value]:
        return walk([*(write.value for write in self.writes), *self.verdicts])

    @property
    def verdicts(self) -> tuple[Value, ...]:
        return self.care.verdicts if self.care else ()

    def is_by_row(self, total: Write) -> bool:
        """Whether each element of a total is one row's own result, and so must keep its bits."""
        axes = total.view.axes
        return axes[:1] == self.cut[:1] or not any(without(x.axes, axes) for x in self.verdicts)

    @property
    def careful(self) -> Pass:
        return Pass(self.cut, (self.care and self.care.writes) or self.writes)

    @property
    def loads(self) -> list[View]:
        return [value.view for value in self.values if isinstance(value, Load)]

    @property
    def is_matmul(self) -> bool:
        return isinstance(self.writes[0].value, Matmul)

    @property
    def operands(self) -> list[View]:
        """Those of a matmul, in order."""
        return [value.view for value in self.writes[0].value.inputs if isinstance(value, Load)]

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
            stages[value] = waits + isinstance(value, Reduction)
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


@attrs.frozen(eq=False, slots=False)
class Plan:
    """Passes that compute the outputs, provided that each of `rows` is at most `row_limit`."""

    passes: tuple[Pass, ...]
    rows: tuple[Dim, ...] = ()
    row_limit: int = 0
    strips: tuple[
        tuple[Dim, Dim], ...
    ] = ()  # of rows side by side: the length of one, and how many

    @cached_property
    def spaces(self) -> list[Axes]:
        """Those that its loops run over."""
        looped = (pass_ for pass_ in self.passes if not pass_.is_matmul)
        return list(dict.fromkeys(space for pass_ in looped for space in pass_.spaces))

    @property
    def condition(self) -> str:
        limits = [f"{row} <= {self.row_limit}" for row in self.rows]
        limits += [f"a cache holds a strip of {row} by {count}" for row, count in self.strips]
        return f"if {' and '.join(limits)}" if limits else "else"

    def suits(self, sizes: Mapping[str, int]) -> bool:
        for row, count in self.strips:
            # Addresses a power of two apart compete for a cache, as if the strip were that wide.
            stride = resolve(count, sizes)
            if resolve(row, sizes) * max(machine.STRIP, stride & -stride) > machine.STRIP_LIMIT:
                return False
        return all(resolve(row, sizes) <= self.row_limit for row in self.rows)

    @cached_property
    def overwritable(self) -> dict[Storage, list[Storage]]:
        """Inputs that each output may be: each block is read for the last time, then written."""
        found: dict[Storage, list[Storage]] = {}
        reads = [[v for v in pass_.loads if v.storage.role is Role.INPUT] for pass_ in self.passes]
        last = {view.storage: number for number, views in enumerate(reads) for view in views}
        finished: list[Storage] = []
        for number, (pass_, views) in enumerate(zip(self.passes, reads, strict=True)):
            finished += dict.fromkeys(v.storage for v in views if last[v.storage] == number)
            recent = finished[-_MOST_OVERWRITABLE:]
            for view in (write.view for write in pass_.stores):
                otherwise = {other.storage for other in views if other.layout != view.layout}
                found[view.storage] = [
                    s
                    for s in recent
                    if (s.type, s.arrangement) == (view.storage.type, C_ORDER)
                    and s not in otherwise
                ]
        return found


@attrs.frozen(eq=False)
class Schedule:
    """A call runs the first plan whose condition holds. The last plan has no condition."""

    graph: Graph
    work: DType  # the type that blocks are computed in, unless they overflow it
    inputs: tuple[Storage, ...]
    outputs: tuple[Storage, ...]
    plans: tuple[Plan, ...]
    names: dict[Value, str]  # hints
    # In float64, what starts again if a block is in doubt. Ordinary rows get the same bits from it.
    rescue: Callable[[], Schedule] | None = None
    fuses: bool = True  # whether a product and a sum may be one instruction

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        passes = [pass_ for plan in self.plans for pass_ in plan.passes]
        axes = union(*(space for pass_ in passes if not pass_.is_matmul for space in pass_.spaces))
        yield f"schedule of {self.graph.name}, computed in {self.work}"
        yield "axes: " + (", ".join(f"{axis} < {axis.size}" for axis in axes) or "none")
        for plan in self.plans:
            if len(self.plans) > 1:
                yield f"{plan.condition}:"
            for pass_ in plan.passes:
                yield from ("  " * (len(self.plans) > 1) + line for line in _pass_lines(pass_))


def _leaf(value: Value) -> str:
    match value:
        case Load(view=shown) | Literal(number=shown) | Count(dim=shown):
            return str(shown)
    raise AssertionError(value)


def _pass_lines(pass_: Pass) -> Iterator[str]:
    if pass_.is_matmul:
        operands = (view.storage.name for view in pass_.operands)
        yield f"{pass_.writes[0].view.storage.name} <- matmul({', '.join(operands)})"
        return
    repeat = f", until {pass_.settling.pivot.name} settles" if pass_.settling else ""
    repeat += ", in f64" * pass_.is_wide
    yield (
        f"pass in blocks of {list(pass_.cut)}" if pass_.cut else "pass in one block"
    ) + f"{repeat}:"
    names = {value: _leaf(value) for value in pass_.values if not value.inputs}
    computed = [value for value in pass_.values if value.inputs]
    for index, value in enumerate(sorted(computed, key=pass_.stages.__getitem__)):
        names[value] = f"%{index}"
        arguments = [names[operand] for operand in value.inputs]
        if isinstance(value, Reduction):
            arguments.append(f"over {list(value.over)}")
        elif isinstance(value, Round):
            arguments.append(str(value.dtype))
        call = f"{op_name(value)}({', '.join(arguments)})"
        yield f"  stage {pass_.stages[value]}: %{index}{list(value.axes)} = {call}"
    for write in pass_.writes:
        verb = "accumulate" if write.accumulates else "store"
        yield f"  {verb} {write.view} <- {names[write.value]}"
    for verdict in pass_.verdicts:
        yield f"  redo unless {names[verdict]}"
