"""A graph as a Graphviz drawing."""

import shutil
import subprocess

from normc_ir import ops
from normc_ir.core.graph import FORMS, Graph
from normc_ir.core.node import Family, Node
from normc_ir.text.printer import quote, spell_params

_COLORS = {
    Family.LEAF: "#dbeafe",
    Family.ELEMENTWISE: "#ffffff",
    Family.REDUCTION: "#fde68a",
    Family.VIEW: "#f3f4f6",
    Family.MATMUL: "#ddd6fe",
    Family.COMPOSITE: "#fbcfe8",
}


def _string(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def _label(node: Node) -> str:
    if node.op is ops.input_:
        return _string(quote(str(node.name)), str(node.type))
    params = [] if node.op is ops.constant and node.shape else spell_params(node)
    prefix = f"{quote(node.name)} = " if node.name else ""
    return _string(" ".join([f"{prefix}{node.op}", *params]), str(node.type))


def to_dot(graph: Graph) -> str:
    ids = {node: f"n{index}" for index, node in enumerate(graph.nodes)}
    lines = ['node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11];']
    for node in graph.nodes:
        tooltip = f", tooltip={_string(node.location)}" if node.location else ""
        color = _COLORS[node.op.family]
        lines.append(f'{ids[node]} [label={_label(node)}, fillcolor="{color}"{tooltip}];')
        lines += [f"{ids[operand]} -> {ids[node]};" for operand in node.inputs]
    for index, node in enumerate(graph.outputs):
        lines.append(f'out{index} [label="output {index}", fillcolor="#bbf7d0"];')
        lines.append(f"{ids[node]} -> out{index};")
    body = "".join(f"  {line}\n" for line in lines)
    return f"digraph {_string(quote(graph.name))} {{\n{body}}}"


def to_svg(graph: Graph) -> str | None:
    """The drawing, or None where Graphviz is not installed; a notebook then shows the text."""
    if not (dot := shutil.which("dot")):
        return None
    return subprocess.run(
        [dot, "-Tsvg"], input=to_dot(graph), capture_output=True, encoding="utf-8", check=True
    ).stdout


FORMS.update(dot=to_dot, svg=to_svg)
