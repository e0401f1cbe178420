"""What the function of a block takes: numbers, then masks, then the arrays that it stores to."""

import textwrap

from normc_codegen.schedule.axes import Axes
from normc_codegen.schedule.plan import Pass
from normc_codegen.schedule.storage import Role, View
from normc_codegen.schedule.values import Count, Load, Value
from normc_codegen.schedule.words import noun
from normc_codegen.targets.numpy.entry import Context
from normc_codegen.targets.numpy.source import LINE_LENGTH


class Parameters:
    def __init__(self, context: Context, pass_: Pass) -> None:
        self.context, self.pass_, self.scope = context, pass_, context.local_scope()
        given = [value for value in pass_.values if isinstance(value, Load | Count)]
        given.sort(key=lambda value: (value.is_bool, isinstance(value, Count)))
        self.inputs: dict[Value, str] = {value: self.claim(noun(value, {})) for value in given}
        self.outputs = {write.view: self.claim(write.view.storage.name) for write in pass_.stores}
        loaded = {x.view: name for x, name in self.inputs.items() if isinstance(x, Load)}
        self.arrays = loaded | self.outputs

    def claim(self, name: str) -> str:
        return self.scope.claim(name, f"other_{name}")

    @property
    def matrix(self) -> View | None:
        """The first input that may be in Fortran's order: a matrix that is not reshaped."""
        for view in self.arrays:
            is_plain = view.shape == view.storage.type.shape and view.layout == view.axes
            if view.storage.role is Role.INPUT and len(view.axes) == 2 and is_plain:
                return view
        return None

    def array_over(self, space: Axes) -> str:
        return next(name for view, name in self.arrays.items() if view.axes == space)

    def docstring(self) -> list[str]:
        shapes = [
            f"{name}{self.context.shape_note(view.axes)}".replace(" ", "~")  # never wrap in a shape
            for view, name in self.arrays.items()
        ]
        text = f"{'One block' if self.pass_.cut else 'The whole'} of {', '.join(shapes)}."
        lines = textwrap.wrap(f'"""{text}"""', LINE_LENGTH - 4, break_long_words=False)
        return [line.replace("~", " ") for line in lines]
