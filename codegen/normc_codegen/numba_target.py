"""The Numba target: the same passes as NumPy's, as fused loops on several threads."""

import string as text

from normc_codegen.numba_block import LoopWriter
from normc_codegen.runtime import (
    compiling,
    elementary,
    memory,
    passes,
    sums,
    threads,
    transcendental,
    vectors,
)
from normc_codegen.schedule.axes import among, estimate, volume, without
from normc_codegen.schedule.plan import Pass, Role, Schedule, View
from normc_codegen.sweeps import Nest, fused_products
from normc_codegen.targets.numpy.entry import EntryWriter
from normc_codegen.targets.numpy.module import Emitted, Module
from normc_codegen.targets.numpy.source import LINE_LENGTH, indent, string, tuple_of, wrapped
from normc_ir.core.types import bf16, f16, f32


class _Emitter:
    def __init__(self, schedule: Schedule) -> None:
        self.module = Module(
            schedule,
            [compiling, sums, threads, passes],
            for_loops=[vectors, memory, elementary, transcendental],
        )
        self.context = self.module.context
        self.schedule = schedule
        self.functions: list[str] = []
        steps = (step for plan in schedule.plans for step in plan.passes)
        self.fused = fused_products(schedule)
        self.products = {step.writes[0].view.storage for step in steps if step.is_matmul}

    def emit(self) -> Emitted:
        entry = EntryWriter(self.context, self.run_pass, self.may_warn).function()
        return self.module.render([entry, *self.functions])

    @staticmethod
    def may_warn(step: Pass) -> bool:
        return any(w.value.op in ("load", "matmul") for w in step.writes)

    def array(self, view: View) -> str:
        """Numba has no half-precision arrays, so the loops get their bits."""
        is_half = view.storage.type.dtype in (f16, bf16)
        return self.context.views[view] + ".view(np.uint16)" * is_half

    def has_fixed_types(self, views: list[View]) -> bool:
        """A transposed view's layout depends on its sizes, and a product's dtype on its range."""
        return all(view.layout == view.axes and view.storage not in self.products for view in views)

    def run_pass(self, step: Pass, extent: str, depth: int) -> list[str]:
        context, writer = self.context, LoopWriter(self.context, step, self.fused)
        name = context.scope.claim("compute_block" if step.stores else "sum_block")
        self.functions.append(writer.function(name))
        # A block must be one stretch of each array, so only axes that lead all of them are cut.
        views = [*step.loads, *(write.view for write in step.writes)]
        cut = step.cut
        while any(view.axes[: len(part := among(view.axes, cut))] != part for view in views):
            cut = cut[:-1]
        if cut != step.cut:
            extent = f"{extent}[:{len(cut)}]"
        letters = dict(zip(cut, text.ascii_letters[8:], strict=False))

        def cuts_of(view: View | None) -> str:
            return string("".join(letters.get(axis, "") for axis in (view.axes if view else ())))

        loads = [
            value.detail if value.op == "load" else None for value in writer.frame.parameters.inputs
        ]
        inputs = [
            self.array(value.detail) if value.op == "load" else context.dim(value.detail)
            for value in writer.frame.parameters.inputs
        ]
        outputs = [self.array(write.view) for write in step.stores]
        arguments = [
            name,
            tuple_of(inputs),
            tuple_of(outputs),
            extent,
            context.dim(max((volume(without(s, cut)) for s in step.spaces), key=estimate)),
            tuple_of(
                map(cuts_of, [*loads, *(w.view for w in (*step.stores, *step.accumulations))])
            ),
        ]
        if totals := [f"({w.value.op.upper()}, {self.array(w.view)})" for w in step.accumulations]:
            arguments.append(f"totals=[{', '.join(totals)}]")
        if any(write.view.storage.role is Role.OUTPUT for write in step.stores):
            arguments.append("out=out")
        if self.schedule.work != f32:
            arguments.append("wide=True")
        if step.settling:
            arguments.append("sampled=True")
        if self.schedule.work != f32 or step.accumulations:
            return wrapped("run_loops", arguments, depth=depth)
        caller = "direct_call" if self.has_fixed_types(views) else "compiled"
        conditions = [
            "out is not None",
            *([self.wants_blocks(writer.nest)] if step.cut else []),
            f"{caller}({name})({', '.join([*inputs, *outputs])})",
        ]
        test = [f"if {' or '.join(conditions)}:"]
        if len(test[0]) + 4 * depth > LINE_LENGTH:
            test = ["if (", *indent([conditions[0], *(f"or {c}" for c in conditions[1:])]), "):"]
        note = "# One call does it all where it can. It returns true if it left float32's range."
        return [note, *test, *indent(wrapped("run_loops", arguments, depth=depth + 1))]

    def wants_blocks(self, nest: Nest) -> str:
        context, step = self.context, nest.step
        is_large = f"{context.dim(max(map(volume, step.spaces), key=estimate))} > SERIAL_LIMIT"
        if any(among(without(value.axes, nest.outer), step.cut) for value in nest.kept):
            return is_large  # blocks keep the scratch small
        views = dict.fromkeys([*step.loads, *(write.view for write in step.stores)])
        large = [context.views[view] for view in views if among(view.axes, step.cut)]
        return f"({is_large} and needs_blocks({' + '.join(f'{name}.nbytes' for name in large)}))"


def emit_numba(schedule: Schedule) -> Emitted:
    return _Emitter(schedule).emit()
