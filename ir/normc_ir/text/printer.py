"""A graph as text, which `parser.parse` reads back exactly."""

import json
from typing import Any

import numpy as np

from normc_ir import ops
from normc_ir.core.graph import FORMS, Graph
from normc_ir.core.node import Node
from normc_ir.core.types import Array

FORMAT_VERSION = 1
# Parameters that the node's type already states.
IMPLIED_PARAMS = ("shape", "dtype")


def value_names(graph: Graph) -> dict[Node, str]:
    """A distinct name for every node: the user's where it is free, otherwise a number."""
    names: dict[Node, str] = {}
    reserved = {node.name for node in graph.inputs}
    taken: set[str] = set()
    number = 0
    for node in graph.nodes:
        name = node.name
        if node.op is not ops.input_ and (not name or not name.isidentifier() or name in taken):
            while (name := f"%{number}") in reserved or name in taken:
                number += 1
        assert name is not None
        names[node] = name
        taken.add(name)
    return names


def quote(name: str) -> str:
    numbered = name[:1] == "%" and name[1:].isascii() and name[1:].isdecimal()
    return name if numbered or (name.isidentifier() and name != "return") else json.dumps(name)


def spell_elements(array: Array) -> list[str]:
    """Each element, in few digits, as text that reads back through float64 to the same bits."""
    if array.dtype == np.bool_:
        return ["true" if element else "false" for element in array.flat]
    wide = array.astype(np.float64).ravel()
    if array.dtype == np.float64:
        return [repr(element) for element in wide.tolist()]
    narrow = array.astype(np.float32).ravel()
    short = narrow.astype(str).astype(np.float64)
    return [repr(x) for x in np.where(short.astype(np.float32) == narrow, short, wide).tolist()]


def _spell_param(value: Any) -> str:
    if isinstance(value, np.ndarray):
        elements = spell_elements(value)
        return f"[{', '.join(elements)}]" if value.ndim else elements[0]
    return str(list(value)) if isinstance(value, tuple) else str(value)


def spell_params(node: Node) -> list[str]:
    return [
        f"{name}={_spell_param(node.params[name])}"
        for name in node.op.params
        if name not in IMPLIED_PARAMS
    ]


def to_text(graph: Graph) -> str:
    names = {node: quote(name) for node, name in value_names(graph).items()}
    signature = ", ".join(f"{names[node]}: {node.type}" for node in graph.inputs)
    lines = [f"normc {FORMAT_VERSION}", f"graph {quote(graph.name)}({signature}) {{"]
    for node in graph.nodes[len(graph.inputs) :]:
        arguments = [names[operand] for operand in node.inputs] + spell_params(node)
        lines.append(f"  {names[node]}: {node.type} = {node.op}({', '.join(arguments)})")
    lines += [f"  return {', '.join(names[node] for node in graph.outputs)}", "}"]
    return "\n".join(lines)


FORMS["text"] = to_text
