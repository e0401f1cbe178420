"""Copy helpers into an emitted file.

The helpers are ordinary, typed and tested code in this package. A file gets only those it uses.
"""

import ast
import functools
import inspect
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Literal

import attrs

from normc_codegen.targets.numpy.source import indent, wrapped


@attrs.frozen
class Definition:
    """What binds one global name. An import's text is its module, then any name taken from it."""

    name: str
    kind: Literal["import", "constant", "code"]
    text: str
    uses: frozenset[str] = frozenset()


def _global_names(node: ast.AST) -> frozenset[str]:
    """The names that code reads, less those that a function binds for itself."""
    found = frozenset().union(*map(_global_names, ast.iter_child_nodes(node)))
    if isinstance(node, ast.FunctionDef):
        inner = list(ast.walk(node))
        bound = {n.id for n in inner if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        return found - bound - {n.arg for n in inner if isinstance(n, ast.arg)}
    return found | {node.id} if isinstance(node, ast.Name) else found


def _without_annotations(source: str) -> str:
    """Annotations name types that an emitted file does not import."""
    lines = re.sub(r" +# type: ignore.*", "", source).splitlines()
    typed = [
        n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef | ast.AnnAssign)
    ]
    for node in sorted(typed, key=lambda node: -node.lineno):
        first, depth = node.lineno - 1, node.col_offset // 4
        if isinstance(node, ast.AnnAssign):
            lines[first] = lines[first].replace(f": {ast.unparse(node.annotation)} =", " =", 1)
            continue
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        last = next(index for index in range(first, len(lines)) if lines[index].endswith(":"))
        signature = wrapped(f"def {node.name}", ast.unparse(node.args).split(", "), ":", depth)
        lines[first : last + 1] = indent(signature, depth)
    return "\n".join(lines)


@functools.cache
def definitions(module: ModuleType) -> dict[str, Definition]:
    """The imports, constants, functions and classes of a module, in order."""
    source = _without_annotations(inspect.getsource(module))
    lines, found = source.splitlines(), []
    for node in ast.parse(source).body:
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        while first and lines[first - 1].startswith("#"):
            first -= 1
        text = "\n".join(lines[first : node.end_lineno])
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.append(Definition(node.name, "code", text, _global_names(node)))
        elif isinstance(node, ast.Assign):
            found.append(
                Definition(
                    ast.unparse(node.targets[0]), "constant", text, _global_names(node.value)
                )
            )
        elif isinstance(node, ast.Import):
            found += [Definition(a.asname or a.name, "import", ast.unparse(a)) for a in node.names]
        elif isinstance(node, ast.ImportFrom) and not str(node.module).startswith("normc"):
            found += [Definition(a.name, "import", f"{node.module}:{a.name}") for a in node.names]
    return {definition.name: definition for definition in found}


def needed(available: dict[str, Definition], used: Iterable[str]) -> list[Definition]:
    """The definitions of `used`, and of all that they use in turn."""
    wanted: set[str] = set()
    pending = set(used)
    while pending := (pending & available.keys()) - wanted:
        wanted |= pending
        pending = {name for user in pending for name in available[user].uses}
    return [definition for name, definition in available.items() if name in wanted]
