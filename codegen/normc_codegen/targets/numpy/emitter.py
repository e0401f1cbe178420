"""The NumPy target: a Python loop over cache-sized blocks, with vectorized code inside."""

from collections.abc import Callable

from normc_codegen import machine
from normc_codegen.schedule.axes import estimate, volume
from normc_codegen.schedule.plan import Pass, Schedule
from normc_codegen.schedule.storage import (
    Role,
    View,
)
from normc_codegen.schedule.values import (
    Count,
    Load,
    Matmul,
    is_sum,
)
from normc_codegen.targets.numpy.block import BlockWriter
from normc_codegen.targets.numpy.entry import EntryWriter, dtype_name
from normc_codegen.targets.numpy.module import Emitted, Module
from normc_codegen.targets.numpy.source import indent, tuple_of, wrapped
from normc_ir.core.types import bool_, f32


class _Emitter:
    def __init__(self, schedule: Schedule) -> None:
        self.module = Module(schedule)
        self.context = self.module.context
        self.schedule = schedule
        self.functions: list[str] = []
        self.index_names: list[str] = []

    def emit(self) -> Emitted:
        entry = EntryWriter(self.context, self.run_pass, self.may_warn).function()
        return self.module.render([entry, *self.functions])

    def may_warn(self, pass_: Pass) -> bool:
        """Whether some of its arithmetic is outside `run_block`, which is quiet."""
        return self.schedule.work != f32 or any(
            write.accumulates or isinstance(write.value, Load | Matmul) for write in pass_.writes
        )

    def step_size(self, pass_: Pass, arrays: int) -> str:
        """How many indices of the cut axes make a block."""
        itemsize = self.schedule.work.dtype.itemsize
        elements = min(machine.BLOCK_BYTES, machine.ALL_BLOCKS_BYTES // max(arrays, 1)) // itemsize
        rows = pass_.row_sizes
        if all(isinstance(row, int) for row in rows):
            return str(max(elements // max(map(estimate, rows)), 1))
        return f"{elements} // max({', '.join(map(self.context.dim, rows))}, 1)"

    def run_pass(self, pass_: Pass, extent: str, depth: int) -> list[str]:
        context = self.context
        writer = BlockWriter(context, pass_)
        name = context.scope.claim("sum_block" if not pass_.stores else "compute_block")
        self.functions.append(writer.function(name))
        size = self.step_size(pass_, writer.array_count)

        by_rows = len(pass_.cut) == 1 and not pass_.accumulations
        by_rows = by_rows and all(space[0] is pass_.cut[0] and space[1:] for space in pass_.spaces)
        while len(self.index_names) < len(pass_.cut) and not by_rows:
            self.index_names.append(context.scope.claim_index(len(self.index_names)))
        index = dict(zip(pass_.cut, ["rows"] if by_rows else self.index_names, strict=False))
        if by_rows:
            loop = f"for rows in row_blocks({context.dim(pass_.cut[0].size)}, {size}):"
        else:
            names = list(index.values())
            variables = ", ".join(names) if names[1:] else tuple_of(names)
            loop = f"for {variables} in blocks({extent}, {size}):"

        def block(view: View, written: bool = False) -> str:
            parts = [index.get(axis, ":") for axis in view.axes]
            while parts[-1:] == [":"]:
                parts.pop()
            if written and by_rows and len(view.axes) == 1:
                parts.append("...")  # a lone row must still give a view, not a number
            return context.views[view] + (f"[{', '.join(parts)}]" if parts else "")

        def whole(view: View, written: bool = False) -> str:
            return context.views[view]

        if not pass_.cut:
            return self.call(name, writer, whole, depth)
        count, least = volume(pass_.cut), 2 if by_rows else 1
        if (
            isinstance(count, int)
            and size.isdigit()
            and least <= count <= int(size)
            and not pass_.settling
        ):
            return self.call(name, writer, whole, depth)
        if (
            isinstance(count, int)
            or pass_.accumulations
            or pass_ is not self.schedule.plans[0].passes[-1]
        ):
            return [loop, *indent(self.call(name, writer, block, depth + 1))]
        return [
            f"if {least} <= {context.dim(count)} <= {size}:  # one block, with no slices to make",
            *indent(self.call(name, writer, whole, depth + 1)),
            "else:",
            *indent([loop, *indent(self.call(name, writer, block, depth + 2))]),
        ]

    def call(
        self, name: str, writer: BlockWriter, block: Callable[..., str], depth: int
    ) -> list[str]:
        """Run the function `name` on one block, and merge its totals."""
        context, pass_, work = self.context, writer.pass_, self.schedule.work
        inputs = [block(view) for view in pass_.loads] + [
            f"np.{work.numpy_name}({context.dim(value.dim)})"
            for value in writer.parameters.inputs
            if isinstance(value, Count)
        ]
        arguments = [name, tuple_of(inputs), tuple_of(block(w.view, True) for w in pass_.stores)]
        if work != f32:
            runner, arguments = "run_as", [dtype_name(work), *arguments]
        else:
            runner = "run_block"
            if any(
                view.storage.type.dtype not in (work, bool_) for view in writer.parameters.arrays
            ):
                arguments.append("staged=True")
            elif any(write.view.storage.role is Role.OUTPUT for write in pass_.stores):
                arguments.append("staged=out is not None")
        totals = pass_.accumulations
        lines = wrapped(f"partial = {runner}" if totals else runner, arguments, depth=depth)
        for position, write in enumerate(totals):
            total, share = block(write.view), f"partial[{position}]" if totals[1:] else "partial"
            if is_sum(write.value):
                lines.append(f"{total} += {share}")
            else:
                lines.append(f"np.{write.merge.name}imum({total}, {share}, out={total})")
        return lines


def emit_numpy(schedule: Schedule) -> Emitted:
    return _Emitter(schedule).emit()
