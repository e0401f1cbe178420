"""Lay out an emitted file: imports, constants, the entry function, passes and helpers."""

import ast
import functools
import sys
from collections.abc import Sequence
from typing import Any

import attrs

from normc_codegen import machine
from normc_codegen.schedule import variance
from normc_codegen.schedule.plan import Schedule
from normc_codegen.targets.numpy.embedding import Definition, definitions, needed
from normc_codegen.targets.numpy.entry import Context
from normc_codegen.targets.numpy.helpers import common, results, vectorized
from normc_codegen.targets.numpy.source import fitted
from normc_ir.core import arguments, layout, matrices

_LINTERS_LINE_LENGTH = 88
_RUN = "RUN = {}  # BLAS does not sum pairwise, so longer sums are taken in runs"
_LOCALS = "rows", "start", "partial", "extent", "outs", "results", "dtype", "given"
_EXTRAS = [
    Definition("base64", "import", "base64"),
    Definition("empty", "import", "numpy:empty"),  # a small call feels the lookup in `np.empty`
    Definition("empty_like", "import", "numpy:empty_like"),
    Definition("ml_dtypes", "import", "ml_dtypes"),
    Definition("BF16", "constant", "BF16 = np.dtype(ml_dtypes.bfloat16)", frozenset({"ml_dtypes"})),
]


@attrs.frozen
class Emitted:
    name: str  # of the entry function
    source: str


@functools.cache
def _template() -> Any:
    import jinja2  # here, since it would be a quarter of the time to import normc

    loader = jinja2.PackageLoader("normc_codegen.targets.numpy")
    environment = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    return environment.get_template("module.py.jinja")


def _import_lines(imports: list[Definition], standard: bool) -> list[str]:
    """The standard library's imports, or the others, in isort's order."""
    names: dict[str, list[str]] = {}
    lines = []
    for module, _, name in sorted(
        (d.text.partition(":") for d in imports), key=lambda p: (p[0], p[2].islower(), p[2].lower())
    ):
        if (module.partition(".")[0] in sys.stdlib_module_names) == standard:
            if name:
                names.setdefault(module, []).append(name)
            else:
                lines.append(f"import {module}")
    for module, taken in names.items():
        line = f"from {module} import {', '.join(taken)}"
        column = [f"from {module} import (", *(f"    {name}," for name in taken), ")"]
        lines += [line] if len(line) <= _LINTERS_LINE_LENGTH else column
    return lines


class Module:
    def __init__(self, schedule: Schedule) -> None:
        self.helpers = {definition.name: definition for definition in _EXTRAS}
        self.helpers["RUN"] = Definition("RUN", "constant", _RUN.format(machine.RUN))
        for module in arguments, layout, matrices, variance, common, results, vectorized:
            self.helpers |= definitions(module)
        self.context = Context(schedule, [*self.helpers, *_LOCALS])

    def render(self, functions: Sequence[str]) -> Emitted:
        """`functions` starts with the entry function."""
        constants = self.context.constants
        code = ast.parse("\n".join([*constants, *functions]))  # which never rebinds a helper's name
        used = needed(
            self.helpers, (node.id for node in ast.walk(code) if isinstance(node, ast.Name))
        )
        imports = [definition for definition in used if definition.kind == "import"]
        source = _template().render(
            name=self.context.function,
            standard_imports=_import_lines(imports, standard=True),
            other_imports=_import_lines(imports, standard=False),
            constants=[d.text for d in used if d.kind == "constant"] + constants,
            functions=["\n".join(fitted(text.split("\n"))) for text in functions],
            helpers=[d.text for d in used if d.kind == "code"],
        )
        return Emitted(self.context.function, source)
