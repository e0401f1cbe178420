"""Lay out an emitted file: imports, constants, the entry function, passes and helpers."""

import ast
import functools
from collections.abc import Sequence
from types import ModuleType

import attrs
import jinja2

from normc_codegen.embedding import Definition, definitions, global_names, needed
from normc_codegen.entry import Context
from normc_codegen.runtime import common
from normc_codegen.schedule import Schedule
from normc_ir import arguments

_STANDARD_MODULES = ("base64", "itertools", "math")
_PACKAGES = {"ml_dtypes": "ml_dtypes", "np": "numpy as np"}
_BF16 = Definition("BF16", "BF16 = np.dtype(ml_dtypes.bfloat16)", frozenset({"ml_dtypes"}), False)


@attrs.frozen
class Emitted:
    name: str  # of the entry function
    source: str


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("normc_codegen")
    environment = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    return environment.get_template("module.py.jinja")


class Module:
    def __init__(self, schedule: Schedule, runtime: ModuleType, locals_used: Sequence[str]) -> None:
        self.helpers = (
            {"BF16": _BF16} | definitions(arguments) | definitions(common) | definitions(runtime)
        )
        reserved = [*self.helpers, *_STANDARD_MODULES, *_PACKAGES, *locals_used, "extent"]
        self.context = Context(schedule, reserved)

    def render(self, functions: Sequence[str]) -> Emitted:
        """`functions` starts with the entry function."""
        constants = self.context.constants
        used = global_names(ast.parse("\n".join([*constants, *functions])))
        helpers = needed(self.helpers, used)
        used = used.union(*(helper.uses for helper in helpers))
        source = _template().render(
            name=self.context.function,
            standard_modules=[name for name in _STANDARD_MODULES if name in used],
            packages=[spelling for name, spelling in _PACKAGES.items() if name in used],
            constants=[helper.text for helper in helpers if not helper.is_function] + constants,
            functions=functions,
            helpers=[helper.text for helper in helpers if helper.is_function],
        )
        return Emitted(self.context.function, source)
