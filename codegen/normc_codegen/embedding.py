"""Copy helpers into an emitted file.

The helpers are ordinary, typed and tested code in this package. A file gets only those it uses.
"""

import ast
import functools
import inspect
import re
from collections.abc import Iterable
from types import ModuleType

import attrs

from normc_codegen.source import wrapped


@attrs.frozen
class Definition:
    name: str
    text: str
    uses: frozenset[str]
    is_function: bool


def global_names(node: ast.AST) -> frozenset[str]:
    return frozenset(child.id for child in ast.walk(node) if isinstance(child, ast.Name))


def _without_annotations(node: ast.FunctionDef, lines: list[str]) -> list[str]:
    """Annotations name types that an emitted file does not import."""
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    node.returns = None
    first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
    body = next(i for i in range(node.lineno, node.body[0].lineno) if lines[i - 1].endswith(":"))
    signature = wrapped(f"def {node.name}", ast.unparse(node.args).split(", "), ":", depth=0)
    return [*lines[first - 1 : node.lineno - 1], *signature, *lines[body : node.end_lineno]]


@functools.cache
def definitions(module: ModuleType) -> dict[str, Definition]:
    """The top-level functions and constants of a module, in order."""
    source = re.sub(r" +# type: ignore.*", "", inspect.getsource(module))
    lines = source.splitlines()
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            name, text = node.name, _without_annotations(node, lines)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            name, text = node.targets[0].id, lines[node.lineno - 1 : node.end_lineno]
        else:
            continue
        is_function = isinstance(node, ast.FunctionDef)
        found[name] = Definition(name, "\n".join(text), global_names(node), is_function)
    return found


def needed(available: dict[str, Definition], used: Iterable[str]) -> list[Definition]:
    """The definitions of `used`, and of all that they use in turn."""
    wanted: set[str] = set()
    pending = set(used)
    while pending := (pending & available.keys()) - wanted:
        wanted |= pending
        pending = {name for user in pending for name in available[user].uses}
    return [definition for name, definition in available.items() if name in wanted]
