"""The NumPy target: a Python loop over cache-sized blocks, with vectorized code inside."""

from normc_codegen import machine
from normc_codegen.schedule.axes import Axis, estimate, volume
from normc_codegen.schedule.plan import Pass, Schedule
from normc_codegen.schedule.storage import View
from normc_codegen.schedule.values import Count, Load, is_sum
from normc_codegen.targets.numpy.entry import EntryWriter
from normc_codegen.targets.numpy.functions import BlockFunction
from normc_codegen.targets.numpy.module import Emitted, Module
from normc_codegen.targets.numpy.source import indent, tuple_of, wrapped


class _Emitter:
    def __init__(self, schedule: Schedule) -> None:
        self.module = Module(schedule)
        self.context = self.module.context
        self.functions: list[str] = []
        self.index_names: list[str] = []

    def emit(self) -> Emitted:
        entry = EntryWriter(self.context, self.run_pass).function()
        return self.module.render([entry, *self.functions])

    def step_size(self, function: BlockFunction) -> str:
        """How many indices of the cut axes make a block."""
        arrays, rows = max(function.writer.array_count, 1), function.pass_.row_sizes
        if self.context.schedules[1:]:  # a rescue keeps a row's bits only with the same blocks
            arrays = machine.TYPICAL_ARRAYS
        size = min(machine.BLOCK_BYTES, machine.ALL_BLOCKS_BYTES // arrays)
        elements = size // function.work.dtype.itemsize
        if all(isinstance(row, int) for row in rows):
            return str(max(elements // max(map(estimate, rows)), 1))
        return f"max({elements} // max({', '.join(map(self.context.dim, rows))}, 1), 1)"

    def name_for(self, schedule: Schedule, pass_: Pass) -> str:
        subject = "moments" if pass_.settling else pass_.writes[-1].view.storage.name
        name = f"{'compute' if pass_.stores else 'sum'}_{subject}"
        name += "_rescaled" * (schedule is not self.context.schedule)
        return self.context.scope.claim(name, f"{name}_in_pieces")

    def run_pass(self, schedule: Schedule, pass_: Pass, extent: str, depth: int) -> list[str]:
        context, cut = self.context, pass_.cut
        function = BlockFunction(context, schedule, pass_, self.name_for(schedule, pass_))
        self.functions += function.texts()
        step, count = self.step_size(function), volume(cut)
        is_one_block = isinstance(count, int) and step.isdigit() and 1 < count <= int(step)
        if not cut or (is_one_block and not pass_.settling):
            return self.call(function, {}, depth)
        if (matrix := function.parameters.matrix) and cut == matrix.axes[:1] and step.isdigit():
            # In Fortran's order, each column's piece must be long enough to stream.
            is_by_columns = f"np.isfortran({context.views[matrix]})"
            step = f"{int(step) * machine.FORTRAN_BLOCKS} if {is_by_columns} else {step}"
        is_by_rows = all(space[:1] == cut and space[1:] for space in pass_.spaces)
        if is_by_rows and not pass_.accumulations and any(pass_.stages.values()):
            count_text, opening = context.dim(count), []
            if not step.isdigit():
                name = context.scope.claim("step", f"{function.name}_step")
                opening, step = [f"{name} = {step}"], name
            return [
                *opening,
                f"for start in range(0, {count_text}, {step}):",
                f"    rows = slice(start, start + {step}) if {count_text} > 1 else 0"
                "  # a lone row's statistics are scalars",
                *indent(self.call(function, {cut[0]: "rows"}, depth + 1)),
            ]
        while len(self.index_names) < len(cut):
            self.index_names.append(context.scope.claim_index(len(self.index_names)))
        names = self.index_names[: len(cut)]
        loop = f"for {', '.join(names) if names[1:] else tuple_of(names)} in blocks"
        body = self.call(function, dict(zip(cut, names, strict=True)), depth + 1)
        return [*wrapped(loop, [extent, step], ":", depth), *indent(body)]

    def call(self, function: BlockFunction, index: dict[Axis, str], depth: int) -> list[str]:
        """Run the function on one block, and merge its totals."""
        context, totals = self.context, function.pass_.accumulations

        def block(view: View) -> str:
            parts = [index.get(axis, ":") for axis in view.axes]
            while parts[-1:] == [":"]:
                parts.pop()
            if parts == ["rows"] and len(view.axes) == 1 and view in function.parameters.outputs:
                parts.append("...")  # a lone row must still give a view, not a number
            return context.views[view] + (f"[{', '.join(parts)}]" if parts else "")

        arguments = [
            block(x.view) if isinstance(x, Load) else f"np.float64({context.dim(x.dim)})"
            for x in function.parameters.inputs
            if isinstance(x, Load | Count)
        ]
        arguments += map(block, function.parameters.outputs)
        lines = wrapped("partial = " * bool(totals) + function.name, arguments, depth=depth)
        for position, write in enumerate(totals):
            total, share = block(write.view), f"partial[{position}]" if totals[1:] else "partial"
            if is_sum(write.value):
                lines.append(f"{total} += {share}")
            else:
                lines.append(f"np.{write.merge.name}imum({total}, {share}, out={total})")
        return lines


def emit_numpy(schedule: Schedule) -> Emitted:
    return _Emitter(schedule).emit()
