"""Time a call, and run a graph as plain NumPy for comparison."""

import functools
import statistics
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from normc_ir import ops
from normc_ir.core.graph import Graph
from normc_ir.core.node import Family, Node
from normc_ir.core.types import Array
from normc_ir.interpreter import concrete_params
from normc_ir.ops.composites import center, mean_residual, standardize, variance
from normc_ir.passes.simplify import open_composites

_SAMPLES = 9


def seconds_per_call(function: Callable[..., Any], *arguments: Any, budget: float = 0.2) -> float:
    """The median of several samples that together take about `budget` seconds."""
    timer = timeit.Timer(functools.partial(function, *arguments))
    number = max(int(budget / _SAMPLES / min(timer.repeat(3, 1))), 1)
    return statistics.median(timer.repeat(_SAMPLES, number)) / number


def _plain_step(node: Node, sizes: Mapping[str, int]) -> Callable[..., Any]:
    params = concrete_params(node, sizes)
    if node.op is ops.constant:
        value = node.params["value"].astype(node.dtype.dtype)
        return lambda: value
    if node.op is ops.retype:
        return lambda x: np.asarray(x, node.dtype.dtype)
    if node.op.family is Family.REDUCTION or node.op is variance:
        reduce = np.var if node.op is variance else getattr(np, node.op.name)
        return functools.partial(reduce, axis=params["axes"], keepdims=True)
    assert node.op.evaluate is not None
    return functools.partial(node.op.evaluate, **params)


def op_by_op(graph: Graph, sizes: Mapping[str, int]) -> Callable[..., list[Array]]:
    """The graph as one whole-array NumPy call per op, in the graph's own types."""
    graph = open_composites(open_composites(graph, [standardize, mean_residual]), [center])
    steps = [(node, _plain_step(node, sizes)) for node in graph.nodes[len(graph.inputs) :]]
    last_use = {operand: node for node, _ in steps for operand in node.inputs}
    last_use |= {node: node for node in graph.outputs}

    @np.errstate(all="ignore")
    def run(*arrays: Array) -> list[Array]:
        values = dict(zip(graph.inputs, arrays, strict=True))
        for node, step in steps:
            values[node] = step(*[values[operand] for operand in node.inputs])
            for operand in node.inputs:
                if last_use[operand] is node:
                    values.pop(operand, None)
        return [values[node] for node in graph.outputs]

    return run
