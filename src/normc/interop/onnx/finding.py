"""Find the norms in a whole model, whether each is one node or is spelled from primitives."""

import warnings
from collections.abc import Iterator
from typing import Any

import attrs
import onnx

from normc.interop.onnx.extracting import Extractor
from normc.interop.onnx.inference import typed_graph
from normc.interop.onnx.norms import FUSED_EPSILON
from normc.interop.onnx.reading import Model, name_of_node, read_model, subgraphs
from normc.interop.onnx.scopes import Scope
from normc.interop.onnx.sites import Site, site_at
from normc_ir import ops
from normc_ir.core.errors import NormcError
from normc_ir.core.graph import Graph
from normc_ir.ops.composites import variance
from normc_ir.passes.patterns import squared
from normc_ir.passes.simplify import optimize


@attrs.frozen
class Norm:
    """One norm of a model. Its graph takes the tensors in `inputs`, and holds stored weights."""

    name: str  # of the node that divides by the spread
    kind: str
    inputs: tuple[str, ...]  # what it normalizes; then any skip input and computed weights
    output: str
    graph: Graph = attrs.field(repr=False)
    subgraph: str = ""  # such as "choose.then_branch"; empty in the main graph

    @property
    def input(self) -> str:
        return self.inputs[0]


class UnreadableNormWarning(UserWarning):
    """`find_norms` saw a norm, and could not make a graph of it."""

    def __init__(self, name: str, kind: str, reason: str, subgraph: str = "") -> None:
        super().__init__(name, kind, reason, subgraph)
        self.name, self.kind, self.reason, self.subgraph = name, kind, reason, subgraph

    def __str__(self) -> str:
        place = f" in {self.subgraph}" if self.subgraph else ""
        return f"cannot read {self.kind} {self.name!r}{place}: {self.reason}"


def _statistic_kind(graph: Graph) -> str:
    nodes = optimize(graph).nodes
    if any(node.op is variance for node in nodes):
        return "layer norm"
    for node in nodes:
        if node.op in (ops.mean, ops.sum_) and squared(node.inputs[0]):
            return "RMS norm" if node.op is ops.mean else "L2 norm"
    return "norm"


def _after_the_lookup(scope: Scope, node: onnx.NodeProto) -> Site:
    """The layer norm in an EmbedLayerNormalization, of the sum that is its third output."""
    total = "".join(node.output[2:3]) or f"{name_of_node(node)}/embedding_sum"
    scope.types[total] = scope.types.get(node.output[0], onnx.TypeProto())
    epsilon = next((a.f for a in node.attribute if a.name == "epsilon"), FUSED_EPSILON)
    norm = onnx.helper.make_node(
        "LayerNormalization", [total, *node.input[5:7]], node.output[:1], node.name, epsilon=epsilon
    )
    return Site(norm, total, is_named=True)


def _kind(site: Site) -> str:
    return str(site.node.op_type) if site.is_named else "decomposed norm"


def _read(model: Model, scope: Scope, site: Site, place: str) -> Norm | UnreadableNormWarning:
    name, kind = name_of_node(site.node), _kind(site)
    if kind == "EmbedLayerNormalization" and site.node.domain == "com.microsoft":
        site = _after_the_lookup(scope, site.node)
    try:
        found = Extractor(model, scope, site).extract()
    except NormcError as error:
        return UnreadableNormWarning(name, kind, str(error), place)
    kind = kind if site.is_named else f"decomposed {_statistic_kind(found.graph)}"
    return Norm(name, kind, found.inputs, found.output, found.graph, place)


def _sites(
    graph: onnx.GraphProto, typed: onnx.GraphProto, outer: Scope | None = None, place: str = ""
) -> list[tuple[Scope, Site, str]]:
    scope, sites = Scope(graph, typed, outer), []
    typed_bodies = (body for node in typed.node for _, body in subgraphs(node))
    for node in graph.node:
        for attribute, body in subgraphs(node):
            inner = f"{place}{'.' * bool(place)}{name_of_node(node)}.{attribute}"
            sites += _sites(body, next(typed_bodies, body), scope, inner)
        if site := site_at(scope, node):
            sites.append((scope, site, place))
            scope.normalized.update(filter(None, node.output))
        scope.enter(node)
    return sites


def survey(model_or_path: Any) -> Iterator[Norm | UnreadableNormWarning]:
    """Every norm that can be seen, in the order of the nodes."""
    model = read_model(model_or_path)
    for scope, site, place in _sites(model.proto.graph, typed_graph(model)):
        yield _read(model, scope, site, place)
    for function in model.proto.functions:  # those that were not inlined
        body = onnx.GraphProto(node=function.node)
        for _, site, place in _sites(body, body, place=function.name):
            reason = "its function has other opsets than the model, so it cannot be inlined"
            yield UnreadableNormWarning(name_of_node(site.node), _kind(site), reason, place)


def find_norms(model_or_path: Any) -> list[Norm]:
    """The norms of a model, in order. Each one that cannot be read gives a warning."""
    norms = []
    for found in survey(model_or_path):
        if isinstance(found, Norm):
            norms.append(found)
        else:
            warnings.warn(found, stacklevel=2)
    return norms
