"""Spell the values of one sweep as expressions, each in the outermost loop possible."""

from collections import Counter
from collections.abc import Iterator

from normc_codegen.loop_frame import Frame, literal
from normc_codegen.schedule.axes import Axes, Axis, among, union
from normc_codegen.schedule.plan import Value
from normc_codegen.sweeps import STATISTICS, Sweep
from normc_codegen.targets.numpy.source import Expression, call, operator
from normc_ir.core.node import OPS
from normc_ir.core.types import DType, bf16, f16

_LONGEST_INLINE = 60
_ON_VECTORS = (
    "abs",
    "exp",
    "log",
    "logical_not",
    "maximum",
    "minimum",
    "power",
    "sign",
    "sqrt",
    "tanh",
    "where",
)


def widened(stored: str, dtype: DType) -> Expression:
    if not dtype.is_float:
        return Expression(stored)
    return call("real", call(f"from_{dtype}", stored) if dtype in (f16, bf16) else stored)


def narrowed(value: Expression, dtype: DType) -> Expression:
    return call(f"to_{dtype}", value) if dtype in (f16, bf16) else value


def name_of(frame: Frame, value: Value) -> str:
    if value.op in ("load", "size"):
        return f"{frame.parameters.inputs[value]}_value"
    return frame.context.hint(value)


class Scalars:
    """`instead` gives other indices for the loads, as when the sweep runs a row ahead."""

    def __init__(self, frame: Frame, sweep: Sweep, instead: dict[Axis, str] | None = None) -> None:
        self.frame, self.sweep, self.instead = frame, sweep, instead
        self.values = frame.nest.needs(sweep)
        self.spelled: dict[Value, Expression] = {}
        self.statistics: dict[tuple[Value, str], Expression] = {}
        readers = [*filter(self.is_computed, self.values), *sweep.reductions]
        self.uses = Counter(x for value in readers for x in value.inputs)
        self.uses.update(write.value for write in sweep.writes)

    def is_computed(self, value: Value) -> bool:
        is_read_back = value in self.frame.nest.kept and value not in self.sweep.keeps
        return bool(value.inputs) and value.op not in STATISTICS and not is_read_back

    def sources(self) -> Iterator[tuple[Value, str]]:
        """What the sweep reads from memory: values, and the named statistics of moments."""
        for value in self.values:
            if value.op == "center" and self.is_computed(value):
                yield from ((value.inputs[1], role) for role in ("pivot", "drift"))
            elif not self.is_computed(value) and value.op != "literal":
                yield value, ""
        yield from ((value, "pivot") for value in self.sweep.keeps if value.op == "moments")

    def _spread(self, value: Value, role: str) -> str | None:
        """The copy of a value that has only one axis of the joined run, spread over both."""
        run = self.frame.nest.run
        if len(among(run, value.axes)) != 1:
            return None
        return self.frame.slot(
            value, f"{role or name_of(self.frame, value)}_spread", union(value.axes, run)
        )

    def spread_over_run(self) -> None:
        frame = self.frame
        for value, role in dict.fromkeys(self.sources()):
            if copy := self._spread(value, role):
                with frame.elementwise(union(value.axes, frame.nest.run)):
                    frame.line(f"{copy} = {self._read(value, role).text}")

    def _read(self, value: Value, role: str) -> Expression:
        frame = self.frame
        if frame.joined and (copy := self._spread(value, role)):
            return Expression(copy)
        if value.op == "size":
            return call("real", frame.parameters.inputs[value])
        if value.op == "load" and (value not in frame.nest.kept or value in self.sweep.keeps):
            element = frame.element(frame.parameters.inputs[value], value.axes, self.instead)
            return widened(element, value.detail.storage.type.dtype)
        if value.op in STATISTICS:
            value, role = value.inputs[0], value.op
        return Expression(frame.slot(value, role or name_of(frame, value), value.axes))

    def named(self, hint: str, expression: Expression) -> Expression:
        if expression.text.isidentifier():
            return expression
        name = self.frame.local(f"next_{hint}" if self.instead else hint)
        self.frame.line(f"{name} = {expression.text}")
        return Expression(name)

    def bind(self, unbound: Axes) -> None:
        """Spell whatever varies over none of the axes that no loop has bound yet."""
        frame = self.frame
        for value, role in self.sources():
            if role and (value, role) not in self.statistics and not among(value.axes, unbound):
                read = self._read(value, role)
                self.statistics[value, role] = self.named(f"this_{role}", read) if unbound else read
        for value in self.values:
            if value in self.spelled or value in frame.fused or among(value.axes, unbound):
                continue
            expression, name = self._compute(value), name_of(frame, value)
            if value in self.sweep.keeps:
                slot = frame.slot(value, name, value.axes)
                if self.uses[value] and not slot.isidentifier():
                    expression = self.named(f"this_{name}", expression)
                frame.line(f"{slot} = {expression.text}")
                expression = Expression(slot) if slot.isidentifier() else expression
            elif value.op != "literal" and (
                unbound
                or self.uses[value] > 1
                or len(expression.text) > _LONGEST_INLINE
                or (frame.nest.ahead and value in frame.nest.ahead.keeps)  # about to be replaced
            ):
                is_read = not self.is_computed(value) and not name.endswith("_value")
                expression = self.named(f"this_{name}" if is_read else name, expression)
            self.spelled[value] = expression

    def _multiply_add(self, value: Value) -> Expression:
        product, other = sorted(value.inputs, key=lambda x: x not in self.frame.fused)
        a, b, c = (self.spelled[x] for x in (*product.inputs, other))
        if value.op == "subtract":
            a, c = (a, operator("-", c)) if product is value.inputs[0] else (operator("-", a), c)
        return call("fma", a, b, c)

    def _compute(self, value: Value) -> Expression:
        op = value.op
        if op == "literal":
            return literal(value.detail)
        if not self.is_computed(value):
            return self._read(value, "")
        if op == "center":
            x, moments = value.inputs
            offset = operator("-", self.spelled[x], self.statistics[moments, "pivot"])
            return operator("-", offset, self.statistics[moments, "drift"])
        if not self.frame.fused.isdisjoint(value.inputs):
            return self._multiply_add(value)
        operands = [self.spelled[x] for x in value.inputs]
        if op == "number":
            return call("real", *operands)
        if op == "round" and value.detail not in (f16, bf16):
            return call("real", call(f"to_{value.detail}", *operands))
        if op == "round":
            return widened(narrowed(operands[0], value.detail).text, value.detail)
        if op in _ON_VECTORS:
            return call("absolute" if op == "abs" else op, *operands)
        symbol = "-" if op == "correct" else OPS[op].symbol
        is_reflexive = value.is_bool and operands[1:] == operands[:1]
        if not symbol or (is_reflexive and value.inputs[0].is_bool):
            return call("each", f"np.{op}", *operands)
        if is_reflexive:  # linters take x != x for a slip
            return operator(symbol, operands[0], call("real", operands[1]))
        return operator(symbol, *operands)
