"""Split a plan at its matrix products, which NumPy does, and make a program of each other part."""

import itertools
from collections import Counter
from typing import NamedTuple

import attrs

from normc_codegen import machine
from normc_codegen.loops.lowering import lower
from normc_codegen.loops.stages import fused_products
from normc_codegen.loops.statements import Program
from normc_codegen.loops.text import to_text
from normc_codegen.loops.transforms import optimize
from normc_codegen.schedule.plan import Pass, Plan, Schedule
from normc_codegen.schedule.scheduler import schedule
from normc_codegen.schedule.storage import Role, Storage
from normc_codegen.schedule.values import Value
from normc_ir.core.graph import Graph
from normc_ir.passes.preconditions import eps_inputs


class Variant(NamedTuple):
    """What a segment's machine code depends on, besides its passes."""

    vector_bytes: int
    overwritten: frozenset[Storage] = frozenset()
    bypasses_cache: bool = False
    has_fallback: bool = False


@attrs.frozen(eq=False)
class Segment:
    """One matmul, or a run of other passes. Its caller has `arrays`, and then `constants`."""

    schedule: Schedule
    passes: tuple[Pass, ...]
    arrays: tuple[Storage, ...]
    constants: tuple[Storage, ...]
    fused: set[Value]

    @property
    def is_matmul(self) -> bool:
        return any(pass_.is_matmul for pass_ in self.passes)

    def program(self, variant: Variant) -> Program:
        arrays = self.arrays + self.constants
        plain = lower(
            self.schedule,
            self.passes,
            arrays,
            self.fused,
            variant.overwritten,
            variant.has_fallback,
        )
        return optimize(plain, variant.vector_bytes, variant.bypasses_cache)


def _storages(passes: tuple[Pass, ...]) -> list[Storage]:
    views = (view for p in passes for view in (*p.loads, *(write.view for write in p.writes)))
    return list(dict.fromkeys(view.storage for view in views))


def segments_of(schedule: Schedule, plan: Plan) -> list[Segment]:
    """A lone segment takes every input and output, in order."""
    runs = itertools.groupby(plan.passes, lambda pass_: pass_.is_matmul and pass_)
    groups = [tuple(passes) for _, passes in runs] or [()]
    users = Counter(storage for passes in groups for storage in _storages(passes))
    checked = [schedule.inputs[index] for index in eps_inputs(schedule.graph)]
    always = checked if groups[1:] else [*schedule.inputs, *schedule.outputs]
    fused, segments = fused_products(plan.passes if schedule.fuses else ()), []
    for passes in groups:
        used = dict.fromkeys([*always, *_storages(passes)])
        constants = tuple(s for s in used if s.role is Role.CONSTANT)
        is_shared = {Role.INPUT, Role.OUTPUT}.__contains__
        arrays = (
            s for s in used if is_shared(s.role) or (s.role is Role.TEMPORARY and users[s] > 1)
        )
        segments.append(Segment(schedule, passes, tuple(arrays), constants, fused))
    return segments


def loops_text(graph: Graph) -> str:
    """The loops for inputs in C order and the widest vectors, with no careful form."""
    planned, lines = schedule(graph, strips=True), []
    for plan in planned.plans:
        if planned.plans[1:]:
            lines.append(f"# {plan.condition}")
        for segment in segments_of(planned, plan):
            if segment.is_matmul:
                lines.append(str(segment.passes[0]))
            else:
                lines.append(to_text(segment.program(Variant(machine.WIDEST_VECTOR_BYTES))))
    return "\n".join(lines)
