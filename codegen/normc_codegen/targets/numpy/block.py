"""Spell one block of a pass as a function of vectorized NumPy statements.

An array has just the axes of its value. Axes are counted from the end, so that the same text also
serves a lone row that comes without its leading axis.
"""

from collections import Counter
from collections.abc import Sequence

from normc_codegen.runtime.vectorized import RUN
from normc_codegen.schedule.axes import Axes, among, is_at_most, volume, without
from normc_codegen.schedule.plan import LEAVES, REDUCTIONS, STARTS, Pass, Value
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
from normc_ir.core.node import OPS

_SHORT_ROW = 256  # up to here one matrix product beats a dot product per row
_TINY_ROW = 32  # below this, any sum along rows is slower than one down the columns
_TURNED_ROW = 48  # up to here a maximum is faster on a transposed copy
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
    if len(axes) > 1 or axes[0] in cut or not is_at_most(length, RUN):
        count = [f"axes={len(axes)}"] if len(axes) > 1 else []
        return call("row_sum", x, *([weights] if weights else []), *count)
    weights = weights or Expression(f"ONES[:{length}]")
    if shared and is_at_most(length, _SHORT_ROW):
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
    if trailing != axes and is_at_most(volume(trailing), _TINY_ROW):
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


def _broadcasting(op: str, x: str, other: str, out: str, axes: Axes, space: Axes) -> str:
    """The statement `out = op(x, other)`, where `other` varies over `axes` only."""
    for position in range(len(space) - 1):
        trailing = space[position + 1 :]
        if space[position] not in axes and trailing[0] in axes:
            runs = trailing[-1:] if trailing[-1] not in axes else among(trailing, axes)
            if (
                is_at_most(volume(trailing), RUN)
                and is_at_most(volume(runs), _SHORT_ROW)
                and not is_at_most(space[position].size, 63)
            ):
                axis = [f"axis={position - len(space)}"] if trailing[1:] else []
                return call("tiled", f"np.{op}", x, other, out, *axis).text
    if x == out:
        return f"{out} {OPS[op].symbol}= {other}"
    return call(f"np.{op}", x, other, f"out={out}").text


class BlockWriter:
    """Writes the function. It takes the pass's parameters and returns its partial totals."""

    def __init__(self, context: Context, step: Pass) -> None:
        self.context = context
        self.step = step
        self.scope = context.local_scope()
        self.parameters = Parameters(step, self.scope)
        self.buffers = assign_buffers(step)
        self.buffer_names: dict[Buffer, str] = {}
        self.lines: list[str] = []
        self.spelled = {value: Expression(name) for value, name in self.parameters.inputs.items()}
        self.means_used = {value.inputs[0] for value in step.values if value.op == "drift"}
        self.statistics: dict[Value, dict[str, Expression]] = {}

    @property
    def scratch(self) -> list[Buffer]:
        return [buffer for buffer in dict.fromkeys(self.buffers.values()) if buffer.view is None]

    @property
    def array_count(self) -> int:
        """How many block-sized arrays the function touches, NumPy's own temporaries included."""
        # Where rows are cut, a parameter's block can be as large as the data's.
        cut_rows = [space[-1:] for space in self.step.spaces if among(space[-1:], self.step.cut)]
        large = sum(
            view.axes in self.step.spaces or view.axes[-1:] in cut_rows
            for view in self.parameters.arrays
        )
        makes_temporary = any(
            value.op == "round"
            or (
                (value.op == "moments" or (value.op == "sum" and value.inputs[1:]))
                and is_at_most(volume(_trailing(value.space, value.detail)), _TINY_ROW)
            )
            for value in self.step.values
        )
        return large + len(self.scratch) + makes_temporary

    def function(self, name: str) -> str:
        self.allocate()
        inlined = self.inlined_values()
        for value in self.step.values:
            if value not in self.spelled:
                self.spelled[value] = self.compute(value, value in inlined)
        for write in self.step.stores:
            buffer = self.buffers.get(holder(write.value))
            if buffer is None or buffer.view != write.view:
                result = self.operand(write.value, write.view.axes).text
                self.lines.append(f"{self.parameters.outputs[write.view]}[...] = {result}")
        if totals := [self.spelled[write.value].text for write in self.step.accumulations]:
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
                name = self.scope.claim("centered" if first.op == "moments" else "scratch")
                by_space.setdefault(buffer.space, []).append(name)
            self.buffer_names[buffer] = name
        for space, names in by_space.items():
            shape = f"{self.parameters.array_over(space)}.shape"
            shape = f"({len(names)}, *{shape})" if names[1:] else shape
            self.lines.append(f"{', '.join(names)} = np.empty({shape}, {self.work_dtype()})")
        for value, buffer in self.buffers.items():
            spreads = value.op == "moments" or any(
                x.axes not in ((), value.axes) for x in value.inputs
            )
            if spreads and not is_at_most(buffer.space[-1].size, _SHORT_ROW):
                self.lines.append(f"unbuffer({self.buffer_names[buffer]})")
                break

    def work_dtype(self) -> str:
        floats = [name for value, name in self.parameters.inputs.items() if not value.is_bool]
        return f"{floats[0]}.dtype" if floats else "F64"

    def inlined_values(self) -> set[Value]:
        """Small values that are used once, before any buffer that they read can change."""
        uses = Counter(x for value in self.step.values for x in value.inputs)
        uses.update(write.value for write in self.step.accumulations for _ in range(2))
        inlined, recent = set[Value](), set[Value]()
        for value in self.step.values:
            if value in self.buffers or value.op == "moments":
                recent.clear()
            else:
                inlined.update(x for x in value.inputs if x in recent and uses[x] == 1)
                recent.add(value)
        stored = Counter(write.value for write in self.step.stores)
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
        if value.op in LEAVES:
            return number(value.detail)
        if value.op == "moments":
            return self.moments(value)
        if value.inputs[-1].op == "moments":
            return self.statistics[value.inputs[-1]][value.op]
        if value in self.buffers:
            return self.into_buffer(value)
        expression = self.expression(value)
        if inline and len(expression.text) <= _LONGEST_INLINE:
            return expression
        return self.assign(self.context.hint(value), expression, value.axes)

    def expression(self, value: Value) -> Expression:
        op = value.op
        if op == "sum":
            return spell_sum(
                [(self.spelled[x], x.axes) for x in value.inputs], value.detail, self.step.cut
            )
        if folded := self.inverse_root_of_mean(value):
            return folded
        operands = [self.operand(x, value.space) for x in value.inputs]
        if op in REDUCTIONS:
            length = volume(value.detail)
            if value.detail == value.space[-1:] and length and is_at_most(length, _TURNED_ROW):
                return call("reduce_short_rows", f"np.{op}imum", *operands)
            axes = [value.space.index(axis) - len(value.space) for axis in value.detail]
            axis = str(tuple(axes) if axes[1:] else axes[0])
            return call(f"{operands[0].atom}.{op}", axis, f"initial={number(STARTS[op]).text}")
        if op == "number":
            return call(f"{operands[0].atom}.astype", self.work_dtype())
        if op == "round":
            return call("round_to", operands[0], dtype_name(value.detail))
        if op == "where" and not value.is_bool and all(x.op == "literal" for x in value.inputs[1:]):
            return call(f"{call('np.where', *operands).text}.astype", self.work_dtype())
        if value.is_bool and operands[1:] == operands[:1]:  # x != x, which linters take for a slip
            return call(f"np.{op}", *operands)
        if symbol := "-" if op == "correct" else OPS[op].symbol:
            return operator(symbol, *operands)
        return call(f"np.{op}", *operands)

    def inverse_root_of_mean(self, value: Value) -> Expression | None:
        """1 / sqrt(squares / n + eps), in one call fewer. On a few rows, calls are the cost."""
        literals = []
        for op, side in ("divide", 0), ("sqrt", None), ("add", 1), ("divide", 1):
            is_named = value in self.spelled and self.spelled[value].text.isidentifier()
            if (
                value.op != op
                or is_named
                or (side is not None and value.inputs[side].op != "literal")
            ):
                return None
            if side is not None:
                literals.append(value.inputs[side].detail)
            value = value.inputs[1 if side == 0 else 0]
        one, eps, count = literals
        is_squares = value.op == "sum" and value.inputs[1:] == value.inputs[:1]
        if not (is_squares and one == 1 and 1e-20 < eps < 1e20 and 1 <= count < 2**24):
            return None
        total = operator("+", self.spelled[value], operator("*", number(count), number(eps)))
        return call("np.sqrt", operator("/", number(count), total))

    def into_buffer(self, value: Value) -> Expression:
        op, out = value.op, self.buffer_names[self.buffers[value]]
        operands = [self.operand(x, value.axes).text for x in value.inputs]
        symbol = OPS[op].symbol if op in OPS and len(operands) == 2 else None
        inputs = list(value.inputs)
        if symbol in ("+", "*") and (operands[1] == out or inputs[0].axes != value.axes):
            operands.reverse()
            inputs.reverse()
        if op == "correct" and operands[0] == out:
            self.lines.append(f"if {self.spelled[value.inputs[1]].atom}.any():")
            text = f"    {out} -= {operands[1]}"
        elif op == "where":
            condition, chosen, other = operands
            if chosen == out:
                condition, chosen, other = (
                    operator("~", self.operand(value.inputs[0], value.axes)).text,
                    other,
                    out,
                )
            text = call("where_into", condition, chosen, other, out).text
        elif op in ("number", "round"):
            text = f"{out}[...] = {operands[0] if op == 'number' else self.expression(value).text}"
        elif symbol and inputs[0].axes == value.axes:
            text = _broadcasting(op, operands[0], operands[1], out, inputs[1].axes, value.axes)
        else:
            text = call(f"np.{'subtract' if op == 'correct' else op}", *operands, f"out={out}").text
        name = self.context.names.get(value)
        self.statement(text, value.axes, None if name == out else name)
        return Expression(out)

    def moments(self, value: Value) -> Expression:
        x, space, axes = self.spelled[value.inputs[0]], value.space, value.detail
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
                spell_sum([(operand, space) for operand in operands], axes, self.step.cut),
                count,
            )

        mean = self.assign("mean", average(x), value.axes)
        if value in self.buffers:
            centered = Expression(self.buffer_names[self.buffers[value]])
            spread = expand(mean, value.axes, space)
            self.statement(
                _broadcasting("subtract", x.text, spread.text, centered.text, value.axes, space),
                space,
            )
        else:
            centered = self.assign(
                "centered", operator("-", x, expand(mean, value.axes, space)), space
            )
        variance = self.assign("variance", average(centered, centered), value.axes)
        statistics = {"pivot": mean, "variance": variance, "center": centered}
        if is_mean_used := value in self.means_used:
            statistics["drift"] = self.assign(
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
            self.lines.append(f"    {statistics['drift'].text} += {drift.text}")
        self.statistics[value] = statistics
        return centered
