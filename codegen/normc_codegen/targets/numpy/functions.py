"""The function for one block of a pass, which also redoes the rows that it is not sure of."""

import functools

from normc_codegen.schedule.axes import Axes, among, without
from normc_codegen.schedule.plan import Pass, Schedule, Write
from normc_codegen.schedule.ranges import least_total
from normc_codegen.schedule.values import Count, Load, Value, is_sum, reads_temporary
from normc_codegen.targets.numpy.block import BlockWriter
from normc_codegen.targets.numpy.entry import Context, dtype_name
from normc_codegen.targets.numpy.parameters import Parameters
from normc_codegen.targets.numpy.source import (
    Expression,
    call,
    indent,
    number,
    operator,
    tuple_of,
    wrapped,
)
from normc_codegen.targets.numpy.spelling import expand
from normc_ir.core.types import bf16, f16, f32, f64


def _all_of(tests: list[Expression]) -> Expression:
    return functools.reduce(functools.partial(operator, "&"), tests)


class BlockFunction:
    """It takes the pass's `parameters`, and returns the block's part of each total."""

    def __init__(
        self, context: Context, schedule: Schedule, pass_: Pass, name: str, is_redo: bool = False
    ) -> None:
        self.context, self.schedule, self.pass_, self.name = context, schedule, pass_, name
        self.work = f64 if pass_.is_wide else schedule.work
        self.parameters = Parameters(context, pass_)
        self.careful: BlockFunction | None = None
        if pass_.care and pass_.care.writes and not schedule.rescue:
            wide = Pass(pass_.cut, pass_.care.writes, is_wide=True)
            self.careful = BlockFunction(
                context, schedule, wide, context.scope.claim(f"{name}_with_care"), is_redo=True
            )
        self.calls_itself = bool(pass_.care) and not (self.careful or schedule.rescue)
        self.dtype = "dtype" if self.calls_itself else dtype_name(self.work)
        direct = {bf16, f16, f32, f64} if is_redo else {self.work}  # a redo is given wide outputs
        self.writer = BlockWriter(context, self.parameters, direct, self.dtype)
        self.numbers = [name for x, name in self.parameters.inputs.items() if not x.is_bool]
        # A matrix product stays in the type that it was made in, whatever its storage says.
        self.converts = any(
            isinstance(x, Count)
            or (reads_temporary(x) and self.work != schedule.work)
            or x.dtype != self.work
            for x in self.parameters.inputs
            if not x.is_bool
        )

    def texts(self, purpose: str = "") -> list[str]:
        """Its source, and that of its careful form if that is another function."""
        parameters, writer = self.parameters, self.writer
        writer.write()
        totals = [writer.spelled[write.value].text for write in self.pass_.accumulations]
        redo = self.redo(totals)
        body = [
            *([f'"""{purpose}"""'] if purpose else [*parameters.docstring(), *self.keep_inputs()]),
            *self.convert(),
            *writer.lines,
            *redo,
            *[f"return {', '.join(totals)}"] * bool(totals),
        ]
        names = [*parameters.inputs.values(), *parameters.outputs.values()]
        names += [f"dtype={dtype_name(self.work)}"] * self.calls_itself
        text = "\n".join([*wrapped(f"def {self.name}", names, ":", depth=0), *indent(body)])
        careful = (
            self.careful.texts("The same in float64, where zero times NaN or infinity is zero.")
            if self.careful
            else []
        )
        return [text, *careful]

    def keep_inputs(self) -> list[str]:
        """An output's block serves as scratch, so an input that is the same memory moves aside."""
        lines, outputs = [], self.parameters.outputs
        for x, name in self.parameters.inputs.items():
            rivals = [
                f"np.may_share_memory({name}, {output})"
                for view, output in outputs.items()
                if isinstance(x, Load) and x.view.storage in self.context.overwritable(view.storage)
            ]
            if rivals and not self.schedule.rescue:
                lines.append(f"{name} = np.copy({name}) if {' or '.join(rivals)} else {name}")
        return lines

    def convert(self) -> list[str]:
        if not self.converts:
            return []
        names, converted = ", ".join(self.numbers), f"astype({self.dtype}, copy=False)"
        listed = names if self.numbers[1:] else f"({names},)"
        if self.calls_itself or self.careful:
            return [f"given = {listed}", f"{listed} = (a.{converted} for a in given)"]
        return [f"{listed} = (a.{converted} for a in {tuple_of(self.numbers)})"]

    def narrowed(self, verdict: Value, axes: Axes) -> Expression:
        """Whether it holds along all the axes but these."""
        spelled, own = self.writer.spelled[verdict], verdict.axes
        if summed := tuple(own.index(axis) - len(own) for axis in without(own, axes)):
            spelled = call(f"{spelled.atom}.all", str(summed if summed[1:] else summed[0]))
        return expand(spelled, among(own, axes), axes)

    def soundness(self, write: Write) -> list[Expression]:
        if not is_sum(write.value):
            return []
        assert self.pass_.care
        total = self.writer.spelled[write.value]
        tests = [call("np.isfinite", total)]
        if write.view.storage in self.pass_.care.delicate:
            tests.append(operator("<=", number(least_total(self.work)), call("np.abs", total)))
        return tests

    def redo(self, totals: list[str]) -> list[str]:
        pass_, spelled = self.pass_, self.writer.spelled
        if not pass_.care:
            return []
        tests = [spelled[verdict].text for verdict in pass_.verdicts]
        sound: dict[Axes, Expression] = {}
        for axes in dict.fromkeys(write.view.axes for write in pass_.accumulations):
            alike = (write for write in pass_.accumulations if write.view.axes == axes)
            if found := [test for write in alike for test in self.soundness(write)]:
                words = ["sound", "all_finite", "is_finite"]
                sound[axes] = self.writer.assign(words, _all_of(found), axes)
                tests.append(sound[axes].text)
        if not tests:
            return []
        is_sure = " and ".join(f"everywhere({test})" for test in tests)
        in_doubt = f"not ({is_sure})" if tests[1:] else f"not {is_sure}"
        if self.schedule.rescue:
            return [f"if {in_doubt}:", "    raise FloatingPointError"]
        first = f"dtype is {dtype_name(self.work)} and " * self.calls_itself
        header = f"if {first}{in_doubt}:  # rare: do those again in float64"
        return [header, *indent(self.again(totals, sound))]

    def arguments(self) -> list[str]:
        """The inputs for the careful form, which has no more of them than the quick one."""
        own: dict[Value, str] = self.parameters.inputs
        masks = [name for x, name in own.items() if x.is_bool]
        if self.careful:
            given = {name: f"given[{i}]" for i, name in enumerate(self.numbers) if self.converts}
            names = [own[x] for x in self.careful.parameters.inputs]
            if given and names == [*own.values()]:
                return ["*given", *masks]
            return [given.get(name, name) for name in names]
        if self.converts or not self.numbers:
            return ["*given"] * self.converts + masks
        if self.numbers[1:]:
            return [f"*(a.astype(F64) for a in ({', '.join(self.numbers)}))", *masks]
        return [f"{self.numbers[0]}.astype(F64)", *masks]

    def again(self, totals: list[str], sound: dict[Axes, Expression]) -> list[str]:
        pass_, outputs, scope = self.pass_, self.parameters.outputs, self.parameters.scope
        wide = {view: scope.claim(f"wide_{name}") for view, name in outputs.items()}
        lines = [
            f"{name} = np.empty_like({outputs[view]}{', F64' * view.storage.type.dtype.is_float})"
            for view, name in wide.items()
        ]
        again = [
            scope.claim(f"wide_{total}") if pass_.is_by_row(write) else total
            for write, total in zip(pass_.accumulations, totals, strict=True)
        ]
        arguments = [*self.arguments(), *wide.values(), *["F64"] * self.calls_itself]
        function = self.careful.name if self.careful else self.name
        lines += wrapped(f"{', '.join(again)} = " * bool(again) + function, arguments, depth=2)
        for view, name in outputs.items():
            if verdicts := [self.narrowed(verdict, view.axes) for verdict in pass_.verdicts]:
                unsafe = ['"unsafe"'] * (view.storage.type.dtype == bf16)
                in_doubt = operator("~", _all_of(verdicts)).text
                lines.append(call("np.copyto", name, wide[view], *unsafe, f"where={in_doubt}").text)
        for write, total, better in zip(pass_.accumulations, totals, again, strict=True):
            axes = write.view.axes
            tests = [self.narrowed(verdict, axes) for verdict in pass_.verdicts]
            tests += [sound[axes]] if axes in sound else []
            if better != total and tests:
                lines.append(f"{total} = np.where({_all_of(tests).text}, {total}, {better})")
        return lines
