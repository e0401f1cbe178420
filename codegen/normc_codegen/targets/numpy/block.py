"""Spell the values of one block as vectorized NumPy statements."""

from collections import Counter
from collections.abc import Set

import numpy as np

from normc_codegen import machine
from normc_codegen.names import Namespace
from normc_codegen.schedule.axes import Axes, among, is_at_most, volume
from normc_codegen.schedule.doubts import MOST_CANCELLED
from normc_codegen.schedule.plan import Pass
from normc_codegen.schedule.values import (
    Apply,
    Center,
    Indicator,
    Literal,
    Merge,
    Moment,
    Moments,
    Reduction,
    Round,
    Statistic,
    Total,
    Value,
    applies,
    isfinite,
    ldexp,
    number_of,
)
from normc_codegen.schedule.words import noun, words_for, words_for_role
from normc_codegen.targets.numpy.buffers import Buffer, assign_buffers
from normc_codegen.targets.numpy.entry import Context, dtype_name
from normc_codegen.targets.numpy.parameters import Parameters
from normc_codegen.targets.numpy.source import (
    LINE_LENGTH,
    Expression,
    call,
    indent,
    number,
    operator,
)
from normc_codegen.targets.numpy.spelling import broadcasting, expand, spell_sum, trailing_run
from normc_ir import ops
from normc_ir.core.graph import walk
from normc_ir.core.node import OPS
from normc_ir.core.types import DType
from normc_ir.ops.composites import correct

# How each elementwise op is spelled: by its operator, or else as the ufunc of its name.
OPERATORS = {op: op.symbol for op in OPS.values() if op.symbol} | {correct: "-"}
UFUNCS = {op: f"np.{op}" for op in OPS.values() if hasattr(np, op.name)} | {correct: "np.subtract"}
UFUNCS |= {op: op.name for op in (ops.multiply_or_zero, ops.divide_or_zero, ldexp)}  # helpers
UFUNCS[isfinite] = "np.isfinite"
_LONGEST_INLINE = 80


def _in_order(pass_: Pass) -> list[Value]:
    """A test of a large value directly follows it, so that its buffer can be used again."""
    work = walk(write.value for write in pass_.writes)
    time: dict[Value, float] = {value: index for index, value in enumerate(work)}
    for value in pass_.values:
        if value not in time:
            is_early = not value.inputs or value.space in pass_.spaces
            last = max((time[x] for x in value.inputs), default=-1)
            time[value] = last + 1e-3 if is_early else max(last, len(work))
    return sorted(pass_.values, key=time.__getitem__)


class BlockWriter:
    """Writes `lines`, given the names of the block's arrays and the text of the type to work in."""

    def __init__(
        self, context: Context, parameters: Parameters, direct: Set[DType], dtype: str
    ) -> None:
        self.context, self.parameters, self.dtype = context, parameters, dtype
        self.pass_, self.scope, self.names = (
            parameters.pass_,
            parameters.scope,
            context.schedule.names,
        )
        self.order = _in_order(self.pass_)
        self.buffers = assign_buffers(self.pass_, self.order, direct)
        self.buffer_names: dict[Buffer, str] = {}
        self.lines: list[str] = []
        self.spelled = {value: Expression(name) for value, name in parameters.inputs.items()}
        self.users = {
            x: value for value in self.order for x in value.inputs if x.axes != value.axes
        }
        self.nouns = dict(self.names)  # with the names given here, which later ones build on
        self.pivots_used = {
            value.inputs[0]
            for value in self.order
            if isinstance(value, Statistic) and value.moment is Moment.pivot
        }
        self.statistics: dict[Value, dict[Moment, Expression]] = {}

    @property
    def scratch(self) -> list[Buffer]:
        return [buffer for buffer in dict.fromkeys(self.buffers.values()) if buffer.view is None]

    @property
    def array_count(self) -> int:
        """How many block-sized arrays the function touches, NumPy's own temporaries included."""
        # Where rows are cut, a parameter's block can be as large as the data's.
        cut_rows = [space[-1:] for space in self.pass_.spaces if among(space[-1:], self.pass_.cut)]
        large = sum(
            view.axes in self.pass_.spaces or view.axes[-1:] in cut_rows
            for view in self.parameters.arrays
        )
        makes_temporary = any(
            isinstance(value, Round)
            or (
                isinstance(value, Reduction)
                and (isinstance(value, Moments) or value.inputs[1:])
                and is_at_most(volume(trailing_run(value.space, value.over)), machine.TINY_ROW)
            )
            for value in self.order
        )
        return large + len(self.scratch) + makes_temporary

    def write(self) -> None:
        self.allocate()
        inlined = self.inlined_values()
        for value in self.order:
            if value not in self.spelled:
                self.spelled[value] = self.compute(value, value in inlined)
        for write in self.pass_.stores:
            result, name = self.operand(write.value, write.view.axes), self.parameters.outputs
            if result.text != name[write.view]:
                self.lines.append(f"{name[write.view]}[...] = {result.text}")

    def allocate(self) -> None:
        by_space: dict[Axes, list[str]] = {}
        for buffer in dict.fromkeys(self.buffers.values()):
            if buffer.view:
                name = self.parameters.outputs[buffer.view]
            else:
                words = words_for(buffer.values[0], self.names)
                name = self.scope.claim("scratch", "spare", *(f"{word}_room" for word in words))
                by_space.setdefault(buffer.space, []).append(name)
            self.buffer_names[buffer] = name
        for space, names in by_space.items():
            like = self.parameters.array_over(space)
            made = f"scratch_like({like}, {len(names)}," if names[1:] else f"np.empty_like({like},"
            self.lines.append(f"{', '.join(names)} = {made} {self.dtype})")
        if self.buffers and not self.pass_.is_wide:
            self.unbuffer()

    def unbuffer(self) -> None:
        """NumPy copies rows into a buffer to broadcast them, or if they have gaps."""
        least, cases = machine.UNBUFFERED_ROW, []
        buffer = next(iter(self.buffers.values()))
        name, last = self.buffer_names[buffer], buffer.space[-1]
        spreads = any(x.axes and last not in x.axes for value in self.buffers for x in value.inputs)
        if spreads and not is_at_most(last.size, least - 1):
            cases.append("" if isinstance(last.size, int) else f"{name}.shape[-1] >= {least}")
        if len(buffer.space) == 2 and self.parameters.matrix and self.pass_.cut:
            cases.append(f"{name}.strides[0] < {name}.strides[-1]")
        if cases:
            either = " or ".join(cases) if all(cases) else ""
            tests = [
                f"{name}.size > {machine.UNBUFFERED_BLOCK}",
                f"({either})" if cases[1:] and either else either,
            ]
            self.lines += [
                f"if {' and '.join(filter(None, tests))}:",
                f"    np.setbufsize({least})  # long rows are faster with no buffer",
            ]

    def inlined_values(self) -> set[Value]:
        """Small values that are used once, before any buffer that they read can change."""
        uses = Counter(x for value in self.order for x in value.inputs)
        uses.update([*(w.value for w in self.pass_.accumulations), *self.pass_.verdicts] * 2)
        inlined, recent = set[Value](), set[Value]()
        for value in self.order:
            if value in self.buffers or isinstance(value, Moments):
                recent.clear()
            else:
                inlined.update(x for x in value.inputs if x in recent and uses[x] == 1)
                recent.add(value)
        stored = Counter(write.value for write in self.pass_.stores)
        inlined.update(value for value in recent if not uses[value])
        return {x for x in inlined if x not in self.names and uses[x] + stored[x] == 1}

    def words(self, value: Value) -> list[str]:
        if value in self.pass_.verdicts:
            return ["sure", "in_range", "is_modest"]
        words, user = words_for(value, self.nouns), self.users.get(value)
        if user is None or value in self.names or words[0].startswith("inverse"):
            return words
        return [*words_for_role(value, user, self.nouns), *words]

    def operand(self, value: Value, space: Axes) -> Expression:
        return expand(self.spelled[value], value.axes, space)

    def statement(self, text: str, axes: Axes, name: str | None = None) -> None:
        note = f"  # {f'{name}: ' if name else ''}{self.context.shape_note(axes)}"
        self.lines.append(text + note if axes and len(text + note) < LINE_LENGTH - 4 else text)

    def assign(self, words: list[str], expression: Expression, axes: Axes) -> Expression:
        name = self.scope.claim(*words, *(f"{order}_{words[-1]}" for order in ("second", "third")))
        self.statement(f"{name} = {expression.text}", axes)
        return Expression(name)

    def compute(self, value: Value, inline: bool) -> Expression:
        match value:
            case Literal():
                return number(value.number)
            case Moments():
                return self.moments(value)
            case Statistic(inputs=(moments,)):
                return self.statistics[moments][value.moment]
            case Center(inputs=(_, moments)):
                return self.spelled[moments]
        if applies(value, correct) and value in self.buffers:
            return self.corrected(value)
        if value in self.buffers:
            return self.into_buffer(value)
        expression = self.expression(value)
        if inline and len(expression.text) <= _LONGEST_INLINE * (1 + 3 * value.is_bool):
            return expression
        if value in self.pass_.verdicts and f"> {MOST_CANCELLED:.0f})" in expression.text:
            self.lines.append("# A mean's rounding shows where it dwarfs what is left without it.")
        name = self.assign(self.words(value), expression, value.axes)
        if applies(value, ops.sqrt) or isinstance(value, Total):
            self.nouns.setdefault(value, name.text)
        return name

    def expression(self, value: Value) -> Expression:
        if isinstance(value, Total):
            return self.total(value)
        operands = [self.operand(x, value.space) for x in value.inputs]
        if isinstance(value, Indicator):
            return call(f"{operands[0].atom}.astype", self.dtype)
        if isinstance(value, Round):
            rounded = call(f"{operands[0].atom}.astype", dtype_name(value.dtype))
            return call(f"{rounded.text}.astype", self.dtype)
        assert isinstance(value, Apply)
        chooses_literal = value.op is ops.where and None not in map(number_of, value.inputs[1:])
        if chooses_literal and not value.is_bool:
            return call(f"{call('np.where', *operands).text}.astype", self.dtype)
        if value.op is ops.logical_not:
            return operator("~", *operands)
        is_reflexive = value.is_bool and operands[1:] == operands[:1]  # linters doubt x != x
        if value.op in OPERATORS and not is_reflexive:
            return operator(OPERATORS[value.op], *operands)
        return call(UFUNCS[value.op], *operands)

    def total(self, value: Total) -> Expression:
        if value.merge is Merge.sum:
            operands = [(self.spelled[x], x.axes) for x in value.inputs]
            return spell_sum(operands, value.over)
        x, name, length = self.spelled[value.inputs[0]], value.merge.name, volume(value.over)
        is_short = length and is_at_most(length, machine.TURNED_ROW)
        if value.over == value.space[-1:] and is_short and value.space in self.pass_.spaces:
            return call("reduce_short_rows", f"np.{name}imum", x)
        axes = [value.space.index(axis) - len(value.space) for axis in value.over]
        axis = str(tuple(axes) if axes[1:] else axes[0])
        return call(f"{x.atom}.{name}", axis, f"initial={number(value.merge.value).text}")

    def corrected(self, value: Value) -> Expression:
        x, by = (self.operand(operand, value.axes).text for operand in value.inputs)
        out, axes = self.buffer_names[self.buffers[value]], value.inputs[1].axes
        is_needed = f"{self.spelled[value.inputs[1]].atom}.any()"
        difference = broadcasting("np.subtract", "-", x, by, out, axes, value.axes)
        if x != out:
            either = Expression(f"{difference} if {is_needed} else {x}")
            return self.assign(self.words(value), either, ())
        self.lines += f"if {is_needed}:", f"    {difference}"
        return Expression(out)

    def into_buffer(self, value: Value) -> Expression:
        op = value.op if isinstance(value, Apply) else None
        out = self.buffer_names[self.buffers[value]]
        operands = [self.operand(x, value.axes).text for x in value.inputs]
        symbol = op.symbol if op and len(operands) == 2 else None
        inputs = list(value.inputs)
        if symbol in ("+", "*") and (operands[1] == out or inputs[0].axes != value.axes):
            operands.reverse()
            inputs.reverse()
        if op is ops.where:
            condition, chosen, other = operands
            if chosen == out:
                condition, chosen, other = (
                    operator("~", self.operand(value.inputs[0], value.axes)).text,
                    other,
                    out,
                )
            text = call("where_into", condition, chosen, other, out).text
        elif op is None:
            is_rounded = isinstance(value, Round)
            text = f"{out}[...] = {self.expression(value).text if is_rounded else operands[0]}"
        elif symbol and inputs[0].axes == value.axes:
            text = broadcasting(
                UFUNCS[op], symbol, operands[0], operands[1], out, inputs[1].axes, value.axes
            )
        else:
            text = call(UFUNCS[op], *operands, f"out={out}").text
        name = self.names.get(value) and Namespace().claim(self.names[value])
        self.statement(text, value.axes, None if name == out else name)
        return Expression(out)

    def moments(self, value: Moments) -> Expression:
        x, space, axes = self.spelled[value.inputs[0]], value.space, value.over
        sizes = [
            f"{x.atom}.shape[{space.index(a) - len(space)}]"
            for a in axes
            if not isinstance(a.size, int)
        ]
        factor = volume(axis for axis in axes if isinstance(axis.size, int))
        count = Expression(" * ".join([str(factor)] * (factor != 1) + sizes))
        if sizes:
            count = self.assign(["count", f"{noun(value.inputs[0], self.names)}_count"], count, ())

        of, is_pivot_used = noun(value.inputs[0], self.names), value in self.pivots_used
        words = "centered", "pivot", "drift" if is_pivot_used else "mean", "variance", "near"
        centered, pivot, drift, variance, near = (self.scope.claim(w, f"{of}_{w}") for w in words)
        terms = [(Expression(centered), space)] * 2
        mean, mean_square = (operator("/", spell_sum(terms[:n], axes), count).text for n in (1, 2))
        # This is `variance.py`'s rule, with the margin that BLAS needs.
        is_far, step = f"{drift} * {drift} > 2 * {variance}", f"np.where({near}, 0, {drift})"
        start, moving = f"{centered} = {x.text}", []
        if is_pivot_used:  # then each step must be just what the pivot gains
            moved = self.scope.claim("moved", f"{of}_moved")
            start = f"{centered}, {pivot} = {x.text}, {self.dtype}.type(0)"
            is_far, step = f"({is_far}) & ({pivot} + {drift} != {pivot})", f"{moved} - {pivot}"
            moving = [f"{moved} = np.where({near}, {pivot}, {pivot} + {drift})"]
        spread = expand(Expression(step, 4 if moving else 9), value.axes, space).text
        out = f", out={self.buffer_names[self.buffers[value]]}" if value in self.buffers else ""
        self.lines += [
            start,
            "while True:  # centre it again only if a mean dwarfs its spread",
            f"    {drift} = {mean}  # {self.context.shape_note(value.axes)}",
            f"    {variance} = {mean_square} - {drift} * {drift}",
            f"    if everywhere({near} := ~({is_far})):",
            "        break",
            *indent(moving),
            f"    {centered} = np.subtract({centered}, {spread}{out})",
            *[f"    {pivot} = {moved}" for _ in moving],
        ]
        if is_pivot_used:
            self.lines.append(f"{pivot} = {pivot} + np.zeros_like({drift})")
        self.statistics[value] = dict(
            zip(Moment, map(Expression, (pivot, drift, variance)), strict=True)
        )
        return Expression(centered)
