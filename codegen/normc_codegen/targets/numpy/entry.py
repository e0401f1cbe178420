"""The function that users call: it checks arguments, makes arrays and runs the passes."""

import base64
import textwrap
from collections.abc import Callable, Iterable

from normc_codegen.names import Namespace
from normc_codegen.schedule.axes import Axes, among, volume
from normc_codegen.schedule.plan import Pass, Plan, Schedule
from normc_codegen.schedule.storage import (
    Role,
    Storage,
    View,
)
from normc_codegen.schedule.values import (
    Load,
    Matmul,
    is_sum,
)
from normc_codegen.targets.numpy.source import (
    LINE_LENGTH,
    indent,
    number,
    string,
    tuple_of,
    wrapped,
)
from normc_ir.core.sizes import Dim, factor_of, symbols_of
from normc_ir.core.types import DType
from normc_ir.passes.preconditions import empty_axis_message, eps_inputs, nonempty_axes
from normc_ir.text.printer import spell_elements

_LONGEST_LISTED_CONSTANT = 1024


def dtype_name(dtype: DType) -> str:
    return dtype.name.upper()


class Context:
    """The names in one emitted file."""

    def __init__(self, schedule: Schedule, reserved: Iterable[str]) -> None:
        self.schedule = schedule
        self.schedules = [schedule, schedule.rescue()] if schedule.rescue else [schedule]
        self.reserved = {*reserved, "out"}
        self.scope = Namespace(self.reserved)
        self.storages = {storage: self.scope.claim(storage.name) for storage in schedule.inputs}
        self.function = self.scope.claim(schedule.graph.name)
        self.symbols = {
            source.symbol: self.scope.claim(source.symbol) for source in schedule.graph.size_sources
        }
        self.views: dict[View, str] = {}
        self.constants: list[str] = []

    def overwritable(self, output: Storage) -> list[Storage]:
        """The inputs that it may be, whichever plan runs."""
        plans = (plan for schedule in self.schedules for plan in schedule.plans)
        first, *others = (plan.overwritable.get(output, []) for plan in plans)
        return [storage for storage in first if all(storage in other for other in others)]

    def local_scope(self) -> Namespace:
        return Namespace(self.reserved)

    def storage(self, storage: Storage) -> str:
        if storage not in self.storages:
            is_constant = storage.role is Role.CONSTANT
            name = storage.name.upper() if is_constant else storage.name
            self.storages[storage] = self.scope.claim(
                name, *(f"{order}_{name}" for order in ("second", "third", "fourth"))
            )
            if is_constant:
                self.constants.append(f"{self.storages[storage]} = {_spell_constant(storage)}")
        return self.storages[storage]

    def dim(self, dim: Dim) -> str:
        factors = [self.symbols[symbol] for symbol in symbols_of(dim)]
        return " * ".join([str(factor_of(dim))] * (factor_of(dim) != 1 or not factors) + factors)

    def divisor(self, dim: Dim) -> str:
        """A size to divide by, kept from being zero."""
        return str(dim) if isinstance(dim, int) else f"max({self.dim(dim)}, 1)"

    def shape(self, dims: Iterable[Dim]) -> str:
        return tuple_of(map(self.dim, dims))

    def shape_text(self, dims: Iterable[Dim]) -> str:
        return f"[{', '.join(self.dim(dim).replace(' ', '') for dim in dims)}]"

    def shape_note(self, axes: Axes) -> str:
        return self.shape_text(axis.size for axis in axes)

    def type_text(self, storage: Storage) -> str:
        return f"{storage.type.dtype}{self.shape_text(storage.type.shape)}"


def _spell_constant(storage: Storage) -> str:
    data, dtype = storage.data, dtype_name(storage.type.dtype)
    assert data is not None
    if data.size > _LONGEST_LISTED_CONSTANT:
        bits = f"u{data.itemsize}"
        text = base64.b64encode(data.view(bits).astype(f"<{bits}").tobytes()).decode()
        width = LINE_LENGTH - 8
        lines = "".join(f'    "{text[i : i + width]}"\n' for i in range(0, len(text), width))
        array = (
            f'np.frombuffer(base64.b64decode(\n{lines}), "<{bits}").astype("{bits}").view({dtype})'
        )
    else:
        words = {
            "true": "True",
            "false": "False",
            "inf": "np.inf",
            "-inf": "-np.inf",
            "nan": "np.nan",
        }
        text = ", ".join(words.get(element, element) for element in spell_elements(data))
        if len(text) > LINE_LENGTH // 2:
            rows = textwrap.wrap(text, LINE_LENGTH - 4, break_on_hyphens=False)
            text = "\n".join(["", *indent(rows), ""])
        array = f"np.array([{text}], {dtype})"
    return array if data.ndim == 1 else f"{array}.reshape({data.shape})"


# The statements that run a pass, given the text of its extent along the cut axes and their depth.
RunPass = Callable[[Schedule, Pass, str, int], list[str]]


class EntryWriter:
    def __init__(self, context: Context, run_pass: RunPass) -> None:
        self.context = context
        self.schedule = context.schedule
        self.run_pass = run_pass
        self.plans = [plan for schedule in context.schedules for plan in schedule.plans]

    def function(self) -> str:
        context, schedule = self.context, self.schedule
        parameters = [context.storage(storage) for storage in schedule.inputs]
        results = [context.storage(storage) for storage in schedule.outputs]
        body = [*self.docstring(), *self.check_arguments(), *self.make_outputs()]
        body += *self.make_views(), *self.run_schedules(), *self.deliver(results)
        header = wrapped(f"def {context.function}", [*parameters, "*", "out=None"], ":", depth=0)
        quiet = '@np.errstate(all="ignore")  # NaN and infinity are results like any other'
        return "\n".join([quiet, *header, *indent(body)])

    def docstring(self) -> list[str]:
        context, schedule = self.context, self.schedule
        inputs = [f"{context.storage(s)}: {context.type_text(s)}" for s in schedule.inputs]
        outputs = [context.type_text(storage) for storage in schedule.outputs]
        result = tuple_of(outputs) if outputs[1:] else outputs[0]
        out = (
            "a tuple of arrays or None for the results"
            if outputs[1:]
            else "an array for the result"
        )
        return [
            *wrapped(f'"""{context.function}', inputs, f" -> {result}"),
            "",
            f'`out` may be {out}, and may overlap the inputs."""',
        ]

    def check_arguments(self) -> list[str]:
        context, graph = self.context, self.schedule.graph
        names = [context.storage(storage) for storage in self.schedule.inputs]
        lines = []
        for source in graph.size_sources:
            length = f"size_of({names[source.input]}, {source.axis})"
            divided = "" if source.divisor == 1 else f" // {context.divisor(source.divisor)}"
            lines.append(f"{context.symbols[source.symbol]} = {length}{divided}")
        for name, storage in zip(names, self.schedule.inputs, strict=True):
            lines += wrapped(f"{name} = argument", [name, *self.expectation(name, storage)])
        for index in eps_inputs(graph):
            lines.append(
                f"check_eps({names[index]}, {string(f'{context.function}: {names[index]}')})"
            )
        for dims, shape in nonempty_axes(graph):
            message = empty_axis_message(
                context.function, context.shape_text(shape), [context.dim(d) for d in dims]
            )
            refusal = wrapped("raise ValueError", [string(message)], depth=2)
            condition = " or ".join(f"{context.dim(dim)} == 0" for dim in dims)
            lines += refusal if 0 in dims else [f"if {condition}:", *indent(refusal)]
        return lines

    def expectation(self, name: str, storage: Storage) -> list[str]:
        context, type = self.context, storage.type
        rule = f"{context.function}: {name} must be {context.type_text(storage)}"
        return [dtype_name(type.dtype), context.shape(type.shape), string(rule)]

    def new_array(self, output: Storage) -> str:
        """A matrix follows its input into Fortran's order, unless some pass reshapes either."""
        context, type = self.context, output.type
        passes = [pass_ for plan in self.plans for pass_ in plan.passes]
        views = [v for p in passes for v in (*p.loads, *(write.view for write in p.writes))]
        reshaped = {view.storage for view in views if view.shape != view.storage.type.shape}
        alike = [s for s in self.schedule.inputs if s.type.shape == type.shape]
        if len(type.shape) == 2 and alike and reshaped.isdisjoint([output, alike[0]]):
            return f"empty_like({context.storage(alike[0])}, {dtype_name(type.dtype)})"
        return f"empty({context.shape(type.shape)}, {dtype_name(type.dtype)})"

    def make_outputs(self) -> list[str]:
        context, outputs = self.context, self.schedule.outputs
        inputs = [context.storage(storage) for storage in self.schedule.inputs]

        def made(output: Storage, out: str, inputs: str) -> list[str]:
            safe = ", ".join(map(context.storage, context.overwritable(output)))
            arguments = [out, *self.expectation(out.replace("outs", "out"), output), inputs]
            head = f"{context.storage(output)} = {self.new_array(output)} if {out} is None"
            return wrapped(f"{head} else room_for", arguments + [f"[{safe}]"] * bool(safe))

        if not outputs[1:]:
            return made(outputs[0], "out", f"[{', '.join(inputs)}]")
        label, listed = string(f"{context.function}: out"), context.scope.claim("inputs")
        return [
            f"outs = split_out(out, {len(outputs)}, {label})",
            *wrapped(f"{listed} = ", inputs, brackets="[]"),
            *(line for i, y in enumerate(outputs) for line in made(y, f"outs[{i}]", listed)),
        ]

    def deliver(self, results: list[str]) -> list[str]:
        if results[1:]:
            return [
                f"results = {tuple_of(results)}",
                "return results if out is None else tuple(map(deliver, results, outs))",
            ]
        return [
            "if out is not None:",
            f"    out[...] = {results[0]}  # which costs nothing if they are the same memory",
            f"return {results[0]} if out is None else out",
        ]

    def view_lines(self, views: Iterable[View]) -> list[str]:
        """Give each array the axes of the schedule, in its order."""
        context, lines = self.context, []
        for view in views:
            if view in context.views:
                continue
            name = text = context.storage(view.storage)
            if view.shape != view.storage.type.shape:
                if view.storage.role is Role.INPUT and len(view.storage.type.shape) == 2:
                    text = f"ascontiguousarray({text})"  # it may be in Fortran's order
                text += f".reshape({', '.join(map(context.dim, view.shape)) or '()'})"
            if view.layout != view.axes:
                text += f".transpose({', '.join(str(view.layout.index(a)) for a in view.axes)})"
            if text != name:
                name = context.scope.claim(f"{name}_view")
                lines.append(f"{name} = {text}")
            context.views[view] = name
        return lines

    def make_views(self) -> list[str]:
        passes = [pass_ for plan in self.plans for pass_ in plan.passes]
        views = (v for pass_ in passes for v in (*pass_.loads, *(w.view for w in pass_.writes)))
        return self.view_lines(view for view in views if view.storage.role is not Role.TEMPORARY)

    def run_schedules(self) -> list[str]:
        context = self.context
        if not context.schedules[1:]:
            return self.run_plans(self.schedule, depth=1)
        quick, rescue = (self.run_plans(schedule, depth=2) for schedule in context.schedules)
        overlaps = " or ".join(
            f"np.may_share_memory({context.storage(x)}, {context.storage(y)})"
            for y in self.schedule.outputs
            for x in context.overwritable(y)
        )
        in_place = [f"if {overlaps}:", "    raise FloatingPointError  # it could not start again"]
        return [
            "try:",
            *indent([*in_place * bool(overlaps), *quick]),
            "except FloatingPointError:  # start again, with each row scaled into range",
            *indent(rescue),
        ]

    def run_plans(self, schedule: Schedule, depth: int) -> list[str]:
        first, *others = schedule.plans
        if not others:
            return self.run_passes(schedule, first, depth)
        condition = " and ".join(
            f"{self.context.dim(row)} <= {first.row_limit}" for row in first.rows
        )
        return [
            f"if {condition}:  # the statistics fit in a block",
            *indent(self.run_passes(schedule, first, depth + 1)),
            "else:",
            *indent(self.run_passes(schedule, others[0], depth + 1)),
        ]

    def run_passes(self, schedule: Schedule, plan: Plan, depth: int) -> list[str]:
        context, lines = self.context, []
        context.views = {
            v: n for v, n in context.views.items() if v.storage.role is not Role.TEMPORARY
        }
        for pass_ in plan.passes:
            if pass_.is_matmul:
                lines += self.matmul(pass_)
                continue
            lines += self.make_temporaries(pass_)
            lines += self.view_lines([*pass_.loads, *(write.view for write in pass_.writes)])
            extent = context.shape(axis.size for axis in pass_.cut)
            if all(isinstance(w.value, Load) and w.value.axes == w.view.axes for w in pass_.writes):
                lines += self.copy(schedule, pass_, extent, depth)
            elif settling := pass_.settling:
                statistics = settling.pivot, settling.drift, settling.variance
                reduced = tuple(pass_.cut.index(axis) for axis in among(pass_.cut, settling.axes))
                arguments = [
                    tuple_of(map(context.storage, statistics)),
                    extent,
                    str(reduced),
                ]
                arguments += [context.dim(volume(settling.axes)), dtype_name(self.schedule.work)]
                lines += wrapped("for extent in settle", arguments, ":", depth)
                lines += indent(self.run_pass(schedule, pass_, "extent", depth + 1))
            else:
                lines += self.run_pass(schedule, pass_, extent, depth)
        return lines

    def matmul(self, pass_: Pass) -> list[str]:
        context, (write,) = self.context, pass_.writes
        lines = self.view_lines(pass_.loads)
        operands = ", ".join(context.views[view] for view in pass_.operands)
        result = context.storage(write.view.storage)
        product = f"matmul({operands}, {dtype_name(self.schedule.work)})"
        if isinstance(write.value, Matmul) and write.value.absorbs:
            product = f"absorb_zeros({product}, {operands})"
        return [*lines, f"{result} = {product}"]

    def copy(self, schedule: Schedule, pass_: Pass, extent: str, depth: int) -> list[str]:
        """A lone copy needs no blocks. Several may swap arrays in place, and so need staging."""
        sources = [write.value.view for write in pass_.writes if isinstance(write.value, Load)]
        if sources[1:] and any(view.storage.role is Role.INPUT for view in sources):
            return self.run_pass(schedule, pass_, extent, depth)
        views = self.context.views
        return [
            f"{views[w.view]}[...] = {views[x]}" for w, x in zip(pass_.writes, sources, strict=True)
        ]

    def make_temporaries(self, pass_: Pass) -> list[str]:
        context, lines = self.context, []

        def make(storage: Storage, function: str, *arguments: str) -> None:
            shape = context.shape(storage.type.shape)
            lines.append(
                f"{context.storage(storage)} = np.{function}({', '.join([shape, *arguments])})"
            )

        if settling := pass_.settling:
            names = map(context.storage, (settling.pivot, settling.drift, settling.variance))
            return (
                [f"{', '.join(names)} = np.zeros({context.shape([3, *settling.pivot.type.shape])})"]
                if settling.pivot.type.shape
                else [f"{name} = np.zeros(())" for name in names]
            )
        for write in pass_.writes:
            storage = write.view.storage
            if write.accumulates and is_sum(write.value):
                make(storage, "zeros")
            elif write.accumulates:
                make(storage, "full", number(write.merge.value).text)
            elif storage.role is Role.TEMPORARY:
                make(storage, "empty", dtype_name(storage.type.dtype))
        return lines
