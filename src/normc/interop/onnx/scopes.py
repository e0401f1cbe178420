"""What the nodes of one graph can see: its own tensors, and those of the graphs around it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

import onnx

from normc.interop.onnx.loading import is_supported


class Scope:
    def __init__(
        self, graph: onnx.GraphProto, typed: onnx.GraphProto, outer: Scope | None = None
    ) -> None:
        """`typed` has the graph's inferred types. Nodes are entered later, one by one."""
        local = {x.name for x in (*graph.input, *graph.initializer)}

        def inherited(table: str) -> dict:  # type: ignore[type-arg]
            return {k: v for k, v in getattr(outer, table, {}).items() if k not in local}

        self.nodes: list[onnx.NodeProto] = list(outer.nodes) if outer else []
        self.producers: dict[str, int] = inherited("producers")
        self.initializers = inherited("initializers") | {t.name: t for t in graph.initializer}
        self.constants: set[str] = (outer.constants - local if outer else set()) | {
            *self.initializers
        }
        self.types: dict[str, onnx.TypeProto] = inherited("types")
        for x in (*typed.input, *typed.value_info, *typed.output):
            if x.name not in self.types or x.type.tensor_type.HasField("shape"):
                self.types[x.name] = x.type
        for name, tensor in self.initializers.items():
            self.types[name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        self.outputs = {output.name for output in graph.output}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.normalized: set[str] = set(outer.normalized) if outer else set()
        for node in graph.node:
            for name in dict.fromkeys(node.input):
                self.readers[name].append(node)

    def enter(self, node: onnx.NodeProto) -> None:
        self.producers.update(dict.fromkeys(filter(None, node.output), len(self.nodes)))
        self.nodes.append(node)
        if is_supported(node) and self.constants.issuperset(filter(None, node.input)):
            self.constants.update(node.output)

    def producer(self, name: str) -> onnx.NodeProto | None:
        return self.nodes[self.producers[name]] if name in self.producers else None

    def behind(
        self,
        names: Iterable[str],
        follow: Callable[[onnx.NodeProto], Iterable[str]],
        steps: int = 24,
    ) -> list[str]:
        """`names`, and the tensors that `follow` leads back to from their nodes, nearest first."""
        found = dict.fromkeys(filter(None, names))
        level = list(found)
        while level and (steps := steps - 1):
            sources = (x for node in filter(None, map(self.producer, level)) for x in follow(node))
            level = [x for x in dict.fromkeys(sources) if x and x not in found]
            found |= dict.fromkeys(level)
        return list(found)

    def nodes_of(self, names: Iterable[str]) -> list[onnx.NodeProto]:
        """The nodes that give these tensors, in order."""
        return [
            self.nodes[i] for i in sorted({self.producers[x] for x in names if x in self.producers})
        ]
