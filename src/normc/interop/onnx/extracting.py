"""Make a graph of the norm at a site, or raise an error that says why there is none."""

import contextlib
from collections.abc import Iterator, Sequence

import attrs
import onnx
from onnx import helper

from normc.interop.onnx.loading import Translation
from normc.interop.onnx.names import DTYPE_OF, ELEMENT_TYPES
from normc.interop.onnx.norms import PER_CHANNEL, WITH_SKIP
from normc.interop.onnx.reading import MissingWeightsError, Model, OnnxError
from normc.interop.onnx.scopes import Scope
from normc.interop.onnx.sites import NOT_IN_NORMS, PASS_THROUGH, Site, totals_behind
from normc.interop.onnx.symbols import input_types
from normc.tracing.tensor import Tensor
from normc_ir.core.errors import NormcError
from normc_ir.core.graph import Graph
from normc_ir.core.node import Family

_DECLARE = "declare it in the graph's value_info"
_GUESSED_RANKS = range(2, 6)


@attrs.frozen
class Extract:
    inputs: tuple[str, ...]
    output: str
    graph: Graph


@attrs.frozen
class Extractor:
    model: Model
    scope: Scope
    site: Site

    def stored(self, name: str) -> tuple[Translation, list[onnx.NodeProto]] | None:
        """The value of a constant and its nodes, if it is one that `load` can compute."""
        scope = self.scope
        if name not in scope.constants:
            return None
        nodes = scope.nodes_of(scope.behind([name], lambda node: node.input, len(scope.nodes) + 2))
        try:
            translation = Translation(self.model, scope.initializers, nodes, {})
            translation.value(name)
        except MissingWeightsError:
            raise
        except NormcError:
            return None
        return translation, nodes

    def affine_tail(self) -> Iterator[onnx.NodeProto]:
        """The nodes that scale, shift and reshape the result, while nothing else reads it."""
        scope, name, stages = self.scope, self.site.node.output[0], ["Mul", "Add"]
        while len(scope.readers[name]) == 1 and name not in scope.outputs:
            (node,) = scope.readers[name]
            others = [x for x in node.input if x != name]
            if (
                node.op_type in stages
                and others
                and (self.stored(others[0]) or self.is_offset(node, others[0]))
            ):
                del stages[: stages.index(node.op_type) + 1]
            elif node.op_type not in PASS_THROUGH or node.input[0] != name or not node.output:
                return
            yield node
            name = node.output[0]

    def is_offset(self, node: onnx.NodeProto, name: str) -> bool:
        """Whether it is the second term of TensorFlow's `x * inv + (beta - mean * inv)`."""
        totals = totals_behind(self.scope, name) if node.op_type == "Add" else []
        return not self.site.is_named and any(n.input[0] == self.site.source for n in totals)

    def region(
        self, start: str, ending: list[onnx.NodeProto]
    ) -> tuple[list[onnx.NodeProto], list[str]]:
        """The nodes from `start` through `ending` with their constants, and the inputs of those."""
        scope, site = self.scope, self.site
        ours = {name for node in ending for name in node.output}
        cut = {start, *ours, *scope.normalized, *(site.node.input[1:] if site.is_named else ())}

        def is_open(node: onnx.NodeProto) -> bool:
            return cut.isdisjoint(filter(None, node.output)) and node.op_type not in NOT_IN_NORMS

        near = scope.behind(
            (x for n in ending for x in n.input), lambda n: n.input if is_open(n) else ()
        )
        derived = {start, *ours}
        for node in filter(is_open, scope.nodes_of(near)):
            if not derived.isdisjoint(node.input):
                derived.update(node.output)
        derived -= {start, *ours}
        read = scope.behind(
            (x for n in ending for x in n.input),
            lambda n: n.input if n.output[0] in derived else (),
            len(derived) + 2,
        )
        inputs, names = [start], [*ours]
        for name in read:
            if name in derived:
                names.append(name)
            elif name != start and name not in ours:
                if stored := self.stored(name):
                    names += (n.output[0] for n in stored[1] if n.output[0] != start)
                else:
                    inputs.append(name)
        nodes = scope.nodes_of(names)
        return [site.node if n.output[0] == site.node.output[0] else n for n in nodes], inputs

    def element_type(self, name: str, nodes: Sequence[onnx.NodeProto]) -> int:
        """As inferred, or else that of the tensors which it meets before any cast."""
        met, seen = [name], {name}
        for node in nodes:
            if not seen.isdisjoint(node.input) and node.op_type not in (
                "Cast",
                "CastLike",
                "Where",
            ):
                seen.update(node.output)
                met += [*node.input[: 1 if node.op_type == "Pow" else None], *node.output[:1]]
        for other in met:
            code = self.scope.types.get(other, onnx.TypeProto()).tensor_type.elem_type
            if code in DTYPE_OF or (code and other == name):
                return int(code)
            if (stored := self.stored(other)) and isinstance(x := stored[0].value(other), Tensor):
                return int(ELEMENT_TYPES[x.node.dtype])
        raise OnnxError(f"the type of {name!r} cannot be inferred; {_DECLARE}")

    def translated(self, nodes: Sequence[onnx.NodeProto], inputs: Sequence[str]) -> Translation:
        node, declared = self.site.node, dict[str, onnx.TypeProto]()
        for name in inputs:
            type = declared[name] = onnx.TypeProto()
            type.CopyFrom(self.scope.types.get(name, type))
            type.tensor_type.elem_type = self.element_type(name, nodes)
        unknown = [x for x in inputs if not declared[x].tensor_type.HasField("shape")]
        has_skip = node.op_type in WITH_SKIP
        addends = node.input[:2] if has_skip else inputs[:1]
        ranks = {
            name: len(declared[name].tensor_type.shape.dim)
            for name in inputs
            if name not in unknown
        }

        def at_rank(rank: int) -> Translation:
            shapes = {name: [None] * (rank if name in addends else 1) for name in unknown}
            guessed = {
                name: helper.make_tensor_type_proto(declared[name].tensor_type.elem_type, shape)
                for name, shape in shapes.items()
            }
            return Translation(
                self.model, self.scope.initializers, nodes, input_types(declared | guessed)
            )

        weights = [name for name in unknown if name not in addends]
        if weights and not has_skip and node.op_type not in PER_CHANNEL:  # theirs are vectors
            raise OnnxError(f"the rank of {weights[0]!r} cannot be inferred; {_DECLARE}")
        if known := [ranks[name] for name in addends if name in ranks]:
            return at_rank(known[0])
        # Rows will do in place of the leading axes, if one more of those changes nothing.
        errors = []
        for rank in _GUESSED_RANKS:
            try:
                pair = at_rank(rank), at_rank(rank + 1)
            except OnnxError as error:
                errors.append(str(error))
                continue
            first, second = (_reduced_axes(x.graph("", node.output[:1])) for x in pair)
            is_reshaped = any(
                n.op_type in ("Reshape", "Flatten", "Transpose")
                and n.input[0] not in self.scope.constants
                for n in nodes
            )
            if first and first == second and -rank not in first and not is_reshaped:
                return pair[0]
        if len(errors) == len(_GUESSED_RANKS) and len(set(errors)) == 1:  # the rank is not at fault
            raise OnnxError(errors[0])
        raise OnnxError(
            f"the rank of {inputs[0]!r} cannot be inferred, and the axes depend on it; {_DECLARE}"
        )

    def between(self, start: str, ending: list[onnx.NodeProto]) -> Extract:
        nodes, inputs = self.region(start, ending)
        output = ending[-1].output[0]
        translation = self.translated(nodes, inputs)
        return Extract(tuple(inputs), output, translation.graph("norm", [output]))

    def extract(self) -> Extract:
        """With as much around it as can be read and gives the input's shape back."""
        site, scope = self.site, self.scope
        starts = scope.behind(
            [site.source], lambda n: n.input[:1] if n.op_type in PASS_THROUGH else (), 5
        )
        # A named norm has its own scale and shift, unless a reshape makes it a group norm.
        is_reshaped = any(n.op_type in ("Reshape", "Flatten") for n in scope.nodes_of(starts[:-1]))
        is_whole = site.is_named and site.node.input[-1] in scope.initializers
        ending = [site.node, *(() if is_whole and not is_reshaped else self.affine_tail())]
        for start in starts[::-1]:
            for length in range(len(ending), 0, -1):
                with contextlib.suppress(OnnxError):
                    found = self.between(start, ending[:length])
                    graph, is_regrouped = found.graph, start != site.source
                    if graph.outputs[0].shape == graph.inputs[0].shape and (
                        length == 1 or is_regrouped or not is_whole
                    ):
                        return found
        return self.between(site.source, ending[:1])


def _reduced_axes(graph: Graph) -> set[int]:
    """Counted from the end."""
    reductions = (n for n in graph.nodes if n.op.family in (Family.REDUCTION, Family.COMPOSITE))
    return {axis - len(n.inputs[0].shape) for n in reductions for axis in n.params["axes"]}
