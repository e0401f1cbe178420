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
    Count,
    Load,
    Value,
    is_sum,
    word_for,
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
        self.reserved = {*reserved, "out"}
        self.scope = Namespace(self.reserved)
        self.storages = {storage: self.scope.claim(storage.name) for storage in schedule.inputs}
        self.function = self.scope.claim(schedule.graph.name)
        self.symbols = {
            source.symbol: self.scope.claim(source.symbol) for source in schedule.graph.size_sources
        }
        self.names = {value: Namespace().claim(name) for value, name in schedule.names.items()}
        self.views: dict[View, str] = {}
        self.constants: list[str] = []

    def local_scope(self) -> Namespace:
        return Namespace(self.reserved)

    def hint(self, value: Value) -> str:
        """The user's name for a value, or else a word for its op."""
        return self.names.get(value, word_for(value))

    def storage(self, storage: Storage) -> str:
        if storage not in self.storages:
            is_constant = storage.role is Role.CONSTANT
            self.storages[storage] = self.scope.claim(
                storage.name.upper() if is_constant else storage.name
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


class Parameters:
    """What the function of a pass takes: loaded arrays and sizes, then the arrays it stores to."""

    def __init__(self, pass_: Pass, scope: Namespace) -> None:
        self.pass_ = pass_
        self.inputs: dict[Value, str] = {
            value: scope.claim(value.view.storage.name if isinstance(value, Load) else "size")
            for kind in (Load, Count)
            for value in pass_.values
            if isinstance(value, kind)
        }
        self.outputs = {write.view: scope.claim(write.view.storage.name) for write in pass_.stores}
        loaded = {v.view: name for v, name in self.inputs.items() if isinstance(v, Load)}
        self.arrays = loaded | self.outputs
        self.names = [*self.inputs.values(), *self.outputs.values()]

    def array_over(self, space: Axes) -> str:
        return next(name for view, name in self.arrays.items() if view.axes == space)

    def docstring(self, context: Context) -> list[str]:
        shapes = [
            f"{name}{context.shape_note(view.axes)}".replace(" ", "~")  # never wrap in a shape
            for view, name in self.arrays.items()
        ]
        cut = " and ".join(context.shape_note((axis,))[1:-1] for axis in self.pass_.cut)
        text = (
            f"{f'One block, cut along {cut}, of' if cut else 'The whole of'} {', '.join(shapes)}."
        )
        lines = textwrap.wrap(f'"""{text}"""', LINE_LENGTH - 4, break_long_words=False)
        return [line.replace("~", " ") for line in lines]


# The statements that run a pass, given the text of its extent along the cut axes and their depth.
RunPass = Callable[[Pass, str, int], list[str]]


class EntryWriter:
    def __init__(
        self, context: Context, run_pass: RunPass, may_warn: Callable[[Pass], bool]
    ) -> None:
        self.context = context
        self.schedule = context.schedule
        self.run_pass = run_pass
        self.may_warn = may_warn

    def function(self) -> str:
        context, schedule = self.context, self.schedule
        parameters = [context.storage(storage) for storage in schedule.inputs]
        results = [context.storage(storage) for storage in schedule.outputs]
        outs = [f"outs[{index}]" for index in range(len(results))] if results[1:] else ["out"]
        sections = [
            [*self.docstring(), *self.check_arguments()],
            [*self.make_outputs(outs), *self.make_views()],
            self.run_plans(),
            self.deliver(results, outs),
        ]
        body = [line for section in sections if section for line in ("", *section)][1:]
        header = wrapped(f"def {context.function}", [*parameters, "*", "out=None"], ":", depth=0)
        return "\n".join(header + indent(body))

    def docstring(self) -> list[str]:
        context, schedule = self.context, self.schedule
        inputs = [f"{context.storage(s)}: {context.type_text(s)}" for s in schedule.inputs]
        outputs = [context.type_text(storage) for storage in schedule.outputs]
        result = tuple_of(outputs) if outputs[1:] else outputs[0]
        out = (
            "a tuple with an array or None for each result"
            if outputs[1:]
            else "an array for the result"
        )
        return [
            *wrapped(f'"""{context.function}', inputs, f" -> {result}"),
            "",
            f"`out` may be {out}, and may overlap the inputs.",
            '"""',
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

    def make_outputs(self, outs: list[str]) -> list[str]:
        context, schedule = self.context, self.schedule
        inputs = [context.storage(storage) for storage in schedule.inputs]
        all_inputs = context.scope.claim("inputs")
        fresh, given = [], wrapped(f"{all_inputs} = ", inputs, depth=2, brackets="[]")
        if outs[1:]:
            given.append(
                f"outs = split_out(out, {len(outs)}, {string(f'{context.function}: out')})"
            )
        for out, output in zip(outs, schedule.outputs, strict=True):
            name, type = context.storage(output), output.type
            made = f"{context.shape(type.shape)}, {dtype_name(type.dtype)}"
            fresh.append(f"{name} = empty({made})")
            first, *others = (plan.overwritable.get(output, []) for plan in schedule.plans)
            safe = [context.storage(s) for s in first if all(s in other for other in others)]
            arguments = [out, *self.expectation(out.replace("outs", "out"), output), all_inputs]
            arguments += [f"may_be=[{', '.join(safe)}]"] * bool(safe)
            given += wrapped(f"{name} = output_array", arguments, depth=2)
        return ["if out is not None:", *indent(given), "else:", *indent(fresh)]

    def deliver(self, results: list[str], outs: list[str]) -> list[str]:
        delivered = [f"deliver({result}, {out})" for result, out in zip(results, outs, strict=True)]
        if not results[1:]:
            return [f"return {results[0]} if out is None else {delivered[0]}"]
        return [
            "if out is None:",
            f"    return {', '.join(results)}",
            *wrapped("return ", delivered),
        ]

    def view_lines(self, views: Iterable[View]) -> list[str]:
        """Give each array the axes of the schedule, in its order."""
        context, lines = self.context, []
        for view in views:
            if view in context.views:
                continue
            name = text = context.storage(view.storage)
            if view.shape != view.storage.type.shape:
                text += f".reshape({', '.join(map(context.dim, view.shape)) or '()'})"
            if view.layout != view.axes:
                text += f".transpose({', '.join(str(view.layout.index(a)) for a in view.axes)})"
            if text != name:
                name = context.scope.claim(f"{name}_view")
                lines.append(f"{name} = {text}")
            context.views[view] = name
        return lines

    def make_views(self) -> list[str]:
        passes = [pass_ for plan in self.schedule.plans for pass_ in plan.passes]
        views = (v for pass_ in passes for v in (*pass_.loads, *(w.view for w in pass_.writes)))
        return self.view_lines(view for view in views if view.storage.role is not Role.TEMPORARY)

    def run_plans(self) -> list[str]:
        first, *others = self.schedule.plans
        if not others:
            return self.run_plan(first, depth=1)
        condition = " and ".join(
            f"{self.context.dim(row)} <= {first.row_limit}" for row in first.rows
        )
        return [
            f"if {condition}:  # the statistics fit in a block",
            *indent(self.run_plan(first, depth=2)),
            "else:",
            *indent(self.run_plan(others[0], depth=2)),
        ]

    def run_plan(self, plan: Plan, depth: int) -> list[str]:
        if not any(map(self.may_warn, plan.passes)):
            return self.run_passes(plan, depth)
        header = 'with np.errstate(all="ignore"):  # NaN and infinity are results like any other'
        return [header, *indent(self.run_passes(plan, depth + 1))]

    def run_passes(self, plan: Plan, depth: int) -> list[str]:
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
                lines += self.copy(pass_, extent, depth)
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
                lines += indent(self.run_pass(pass_, "extent", depth + 1))
            else:
                lines += self.run_pass(pass_, extent, depth)
        return lines

    def matmul(self, pass_: Pass) -> list[str]:
        context, (write,) = self.context, pass_.writes
        lines = self.view_lines(pass_.loads)
        operands = ", ".join(context.views[view] for view in pass_.operands)
        result = context.storage(write.view.storage)
        return [*lines, f"{result} = matmul({operands}, {dtype_name(self.schedule.work)})"]

    def copy(self, pass_: Pass, extent: str, depth: int) -> list[str]:
        """A lone copy needs no blocks. Several may swap arrays in place, and so need staging."""
        sources = [write.value.view for write in pass_.writes if isinstance(write.value, Load)]
        if sources[1:] and any(view.storage.role is Role.INPUT for view in sources):
            return self.run_pass(pass_, extent, depth)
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

        if pass_.settling:
            make(pass_.settling.pivot, "zeros")
        for write in pass_.writes:
            storage = write.view.storage
            if write.accumulates and is_sum(write.value):
                make(storage, "zeros")
            elif write.accumulates:
                make(storage, "full", number(write.merge.value).text)
            elif storage.role is Role.TEMPORARY:
                make(storage, "empty", dtype_name(storage.type.dtype))
        return lines
