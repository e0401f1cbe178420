"""Spell one block of a pass as a function of vectorized NumPy statements.

An array has just the axes of its value. Axes are counted from the end, so that the same text also
serves a lone row that comes without its leading axis.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from normc_codegen import machine
from normc_codegen.schedule.axes import Axes, among, is_at_most, volume, without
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
    is_sum,
    number_of,
)
from normc_codegen.targets.numpy.buffers import Buffer, assign_buffers, holder
from normc_codegen.targets.numpy.entry import Context, Parameters, dtype_name
from normc_codegen.targets.numpy.source import (
    LINE_LENGTH,
    Expression,
    call,
    indent,
    number,
    operator,
    wrapped,
)
from normc_ir import ops
from normc_ir.core.node import OPS, Op
from normc_ir.ops.composites import correct

# How each elementwise op is spelled: by its operator, or else as the ufunc of its name.
OPERATORS = {op: op.symbol for op in OPS.values() if op.symbol} | {correct: "-"}
UFUNCS = {op: f"np.{op}" for op in OPS.values() if hasattr(np, op.name)} | {correct: "np.subtract"}
_LONGEST_INLINE = 48


def expand(operand: Expression, axes: Axes, space: Axes) -> Expression:
    """Index an operand so that it broadcasts against `space`."""
    index = (
        [":" if axis in axes else "None" for axis in space[space.index(axes[0]) :]] if axes else []
    )
    if "None" not in index:
        return operand
    if index == [":", "None"]:
        return call("column", operand)
    return Expression(f"{operand.atom}[{', '.join(['...', *index[index.index('None') :]])}]")


def _along_rows(
    x: Expression, weights: Expression | None, axes: Axes, cut: Axes, shared: bool
) -> Expression:
    """`shared` says that all rows have the same weights."""
    length = volume(axes)
    if len(axes) > 1 or axes[0] in cut or not is_at_most(length, machine.RUN):
        count = [f"axes={len(axes)}"] if len(axes) > 1 else []
        return call("row_sum", x, *([weights] if weights else []), *count)
    weights = weights or Expression(f"ONES[:{length}]")
    if shared and is_at_most(length, machine.SHORT_ROW):
        return operator("@", x, weights)
    return call("np.vecdot", x, weights)


def _trailing(space: Axes, axes: Axes) -> Axes:
    """The run of `axes` that `space` ends in."""
    kept = without(space, axes)
    return space[space.index(kept[-1]) + 1 :] if kept else space


def spell_sum(operands: Sequence[tuple[Expression, Axes]], axes: Axes, cut: Axes) -> Expression:
    """The sum over `axes` of one operand, or of its product with a second that is no larger."""
    (x, space), (weights, weight_axes) = operands[0], operands[1] if operands[1:] else (None, ())
    trailing = _trailing(space, axes)
    if trailing != axes and is_at_most(volume(trailing), machine.TINY_ROW):
        trailing = ()
    if weights and not (trailing and weight_axes[-len(trailing) :] == trailing):
        last = space.index(weight_axes[-1])
        if space[last] in axes and not trailing and last < len(space) - 1:
            weights = expand(weights, weight_axes, space[: last + 1])
            x = call("column_sum", x, str(last - len(space)), weights)
            space = without(space, weight_axes[-1:])
        else:
            x = operator("*", x, expand(weights, weight_axes, space))
        weights = None
    if trailing:
        weights = weights and expand(weights, weight_axes, space)
        x = _along_rows(x, weights, trailing, cut, shared=len(weight_axes) <= 1)
        space = without(space, trailing)
    for axis in among(space, axes):
        if axis is space[-1]:
            x = _along_rows(x, None, (axis,), cut, shared=True)
        else:
            x = call("column_sum", x, str(space.index(axis) - len(space)))
        space = without(space, [axis])
    return x


def _broadcasting(op: Op, x: str, other: str, out: str, axes: Axes, space: Axes) -> str:
    """The statement `out = op(x, other)`, where `other` varies over `axes` only."""
    for position in range(len(space) - 1):
        trailing = space[position + 1 :]
        if space[position] not in axes and trailing[0] in axes:
            runs = trailing[-1:] if trailing[-1] not in axes else among(trailing, axes)
            if (
                is_at_most(volume(trailing), machine.RUN)
                and is_at_most(volume(runs), machine.SHORT_ROW)
                and not is_at_most(space[position].size, 63)
            ):
                axis = [f"axis={position - len(space)}"] if trailing[1:] else []
                return call("tiled", UFUNCS[op], x, other, out, *axis).text
    if x == out:
        return f"{out} {OPERATORS[op]}= {other}"
    return call(UFUNCS[op], x, other, f"out={out}").text


class BlockWriter:
    """Writes the function. It takes the pass's parameters and returns its partial totals."""

    def __init__(self, context: Context, pass_: Pass) -> None:
        self.context = context
        self.pass_ = pass_
        self.scope = context.local_scope()
        self.parameters = Parameters(pass_, self.scope)
        self.buffers = assign_buffers(pass_)
        self.buffer_names: dict[Buffer, str] = {}
        self.lines: list[str] = []
        self.spelled = {value: Expression(name) for value, name in self.parameters.inputs.items()}
        self.means_used = {
            value.inputs[0]
            for value in pass_.values
            if isinstance(value, Statistic) and value.moment is Moment.drift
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
                and is_at_most(volume(_trailing(value.space, value.over)), machine.TINY_ROW)
            )
            for value in self.pass_.values
        )
        return large + len(self.scratch) + makes_temporary

    def function(self, name: str) -> str:
        self.allocate()
        inlined = self.inlined_values()
        for value in self.pass_.values:
            if value not in self.spelled:
                self.spelled[value] = self.compute(value, value in inlined)
        for write in self.pass_.stores:
            buffer = self.buffers.get(holder(write.value))
            if buffer is None or buffer.view != write.view:
                result = self.operand(write.value, write.view.axes).text
                self.lines.append(f"{self.parameters.outputs[write.view]}[...] = {result}")
        if totals := [self.spelled[write.value].text for write in self.pass_.accumulations]:
            self.lines.append(f"return {', '.join(totals)}")
        header = wrapped(f"def {name}", self.parameters.names, ":", depth=0)
        return "\n".join(
            [*header, *indent([*self.parameters.docstring(self.context), *self.lines])]
        )

    def allocate(self) -> None:
        """One allocation per space: several would make malloc return pages between blocks."""
        by_space: dict[Axes, list[str]] = {}
        for buffer in dict.fromkeys(self.buffers.values()):
            if buffer.view:
                name = self.parameters.outputs[buffer.view]
            else:
                first = buffer.values[0]
                name = self.scope.claim("centered" if isinstance(first, Moments) else "scratch")
                by_space.setdefault(buffer.space, []).append(name)
            self.buffer_names[buffer] = name
        for space, names in by_space.items():
            shape = f"{self.parameters.array_over(space)}.shape"
            shape = f"({len(names)}, *{shape})" if names[1:] else shape
            self.lines.append(f"{', '.join(names)} = np.empty({shape}, {self.work_dtype()})")
        for value, buffer in self.buffers.items():
            spreads = isinstance(value, Moments) or any(
                x.axes not in ((), value.axes) for x in value.inputs
            )
            if spreads and not is_at_most(buffer.space[-1].size, machine.SHORT_ROW):
                self.lines.append(f"unbuffer({self.buffer_names[buffer]})")
                break

    def work_dtype(self) -> str:
        floats = [name for value, name in self.parameters.inputs.items() if not value.is_bool]
        return f"{floats[0]}.dtype" if floats else "F64"

    def inlined_values(self) -> set[Value]:
        """Small values that are used once, before any buffer that they read can change."""
        uses = Counter(x for value in self.pass_.values for x in value.inputs)
        uses.update(write.value for write in self.pass_.accumulations for _ in range(2))
        inlined, recent = set[Value](), set[Value]()
        for value in self.pass_.values:
            if value in self.buffers or isinstance(value, Moments):
                recent.clear()
            else:
                inlined.update(x for x in value.inputs if x in recent and uses[x] == 1)
                recent.add(value)
        stored = Counter(write.value for write in self.pass_.stores)
        inlined.update(value for value in recent if not uses[value])
        return {x for x in inlined if x not in self.context.names and uses[x] + stored[x] == 1}

    def operand(self, value: Value, space: Axes) -> Expression:
        return expand(self.spelled[value], value.axes, space)

    def statement(self, text: str, axes: Axes, name: str | None = None) -> None:
        note = f"  # {f'{name}: ' if name else ''}{self.context.shape_note(axes)}"
        self.lines.append(text + note if axes and len(text + note) < LINE_LENGTH - 4 else text)

    def assign(self, hint: str, expression: Expression, axes: Axes) -> Expression:
        name = self.scope.claim(hint)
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
        if value in self.buffers:
            return self.into_buffer(value)
        expression = self.expression(value)
        if inline and len(expression.text) <= _LONGEST_INLINE:
            return expression
        return self.assign(self.context.hint(value), expression, value.axes)

    def expression(self, value: Value) -> Expression:
        if isinstance(value, Total):
            return self.total(value)
        if folded := self.inverse_root_of_mean(value):
            return folded
        operands = [self.operand(x, value.space) for x in value.inputs]
        if isinstance(value, Indicator):
            return call(f"{operands[0].atom}.astype", self.work_dtype())
        if isinstance(value, Round):
            return call("round_to", operands[0], dtype_name(value.dtype))
        assert isinstance(value, Apply)
        chooses_literal = value.op is ops.where and None not in map(number_of, value.inputs[1:])
        if chooses_literal and not value.is_bool:
            return call(f"{call('np.where', *operands).text}.astype", self.work_dtype())
        is_reflexive = value.is_bool and operands[1:] == operands[:1]  # linters doubt x != x
        if value.op in OPERATORS and not is_reflexive:
            return operator(OPERATORS[value.op], *operands)
        return call(UFUNCS[value.op], *operands)

    def total(self, value: Total) -> Expression:
        if value.merge is Merge.sum:
            operands = [(self.spelled[x], x.axes) for x in value.inputs]
            return spell_sum(operands, value.over, self.pass_.cut)
        x, name, length = self.spelled[value.inputs[0]], value.merge.name, volume(value.over)
        if value.over == value.space[-1:] and length and is_at_most(length, machine.TURNED_ROW):
            return call("reduce_short_rows", f"np.{name}imum", x)
        axes = [value.space.index(axis) - len(value.space) for axis in value.over]
        axis = str(tuple(axes) if axes[1:] else axes[0])
        return call(f"{x.atom}.{name}", axis, f"initial={number(value.merge.value).text}")

    def inverse_root_of_mean(self, value: Value) -> Expression | None:
        """1 / sqrt(squares / n + eps), in one call fewer. On a few rows, calls are the cost."""
        literals = []
        for op, side in (ops.divide, 0), (ops.sqrt, None), (ops.add, 1), (ops.divide, 1):
            is_named = value in self.spelled and self.spelled[value].text.isidentifier()
            if not applies(value, op) or is_named:
                return None
            if side is not None:
                if (literal := number_of(value.inputs[side])) is None:
                    return None
                literals.append(literal)
            value = value.inputs[1 if side == 0 else 0]
        one, eps, count = literals
        is_squares = is_sum(value) and value.inputs[1:] == value.inputs[:1]
        if not (is_squares and one == 1 and 1e-20 < eps < 1e20 and 1 <= count < 2**24):
            return None
        total = operator("+", self.spelled[value], operator("*", number(count), number(eps)))
        return call("np.sqrt", operator("/", number(count), total))

    def into_buffer(self, value: Value) -> Expression:
        op = value.op if isinstance(value, Apply) else None
        out = self.buffer_names[self.buffers[value]]
        operands = [self.operand(x, value.axes).text for x in value.inputs]
        symbol = op.symbol if op and len(operands) == 2 else None
        inputs = list(value.inputs)
        if symbol in ("+", "*") and (operands[1] == out or inputs[0].axes != value.axes):
            operands.reverse()
            inputs.reverse()
        if op is correct and operands[0] == out:
            self.lines.append(f"if {self.spelled[value.inputs[1]].atom}.any():")
            text = f"    {out} -= {operands[1]}"
        elif op is ops.where:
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
            text = _broadcasting(op, operands[0], operands[1], out, inputs[1].axes, value.axes)
        else:
            text = call(UFUNCS[op], *operands, f"out={out}").text
        name = self.context.names.get(value)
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
            count = self.assign("count", count, ())

        def average(*operands: Expression) -> Expression:
            return operator(
                "/",
                spell_sum([(operand, space) for operand in operands], axes, self.pass_.cut),
                count,
            )

        mean = self.assign("mean", average(x), value.axes)
        if value in self.buffers:
            centered = Expression(self.buffer_names[self.buffers[value]])
            spread = expand(mean, value.axes, space)
            self.statement(
                _broadcasting(ops.subtract, x.text, spread.text, centered.text, value.axes, space),
                space,
            )
        else:
            centered = self.assign(
                "centered", operator("-", x, expand(mean, value.axes, space)), space
            )
        variance = self.assign("variance", average(centered, centered), value.axes)
        statistics = {Moment.pivot: mean, Moment.variance: variance}
        if is_mean_used := value in self.means_used:
            statistics[Moment.drift] = self.assign(
                "correction", call("np.zeros", f"{mean.text}.shape", f"{mean.text}.dtype"), ()
            )
        drift = self.assign("drift", mean, ())
        self.lines += [
            f"while off_center({drift.text}, {variance.text}):  # rare: centre again",
            f"    {drift.text} = np.nan_to_num({average(centered).text})",
            f"    {centered.text} -= {expand(drift, value.axes, space).text}",
            f"    {variance.text} = {average(centered, centered).text}",
        ]
        if is_mean_used:
            self.lines.append(f"    {statistics[Moment.drift].text} += {drift.text}")
        self.statistics[value] = statistics
        return centered
