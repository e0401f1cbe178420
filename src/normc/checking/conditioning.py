"""How much error a kernel is allowed: the contract's, and what a graph's conditioning explains."""

import math
from collections.abc import Iterator

import numpy as np

from normc_codegen.schedule.cancellation import Cancellation
from normc_codegen.schedule.doubts import MOST_CANCELLED
from normc_codegen.schedule.placement import place
from normc_ir import ops
from normc_ir.core.graph import Graph, walk
from normc_ir.core.node import Family, Node
from normc_ir.core.types import Array, DType, f16, f64
from normc_ir.interpreter import Observer, evaluate
from normc_ir.ops.composites import center
from normc_ir.passes.patterns import behind_views
from normc_ir.passes.simplify import recognized_nodes

_TRIALS = 40
_UNITS = 8  # of rounding error that each op of a kernel may make
_SHORTEST_LINE = 8  # fewer elements say little about a scale


def _last_place(values: Array, dtype: DType) -> Array:
    """One unit in the last place."""
    smallest_normal = 2.0**-14 if dtype == f16 else 2.0**-126
    exponent = np.frexp(np.maximum(np.abs(values), smallest_normal))[1]
    return np.asarray(np.ldexp(1.0, exponent - dtype.precision))


def own_scale(reference: Array) -> Array:
    """The usual size of the values around each element, at most 1.

    It is the least of the mean magnitudes of the whole output and of each line through the element,
    so that large rows or columns excuse nothing in small ones.
    """
    sizes = np.where(np.isfinite(reference), np.abs(reference), 0)
    scale = np.minimum(sizes.mean(), 1)
    for axis, length in enumerate(sizes.shape):
        if length >= _SHORTEST_LINE:
            scale = np.minimum(scale, sizes.mean(axis, keepdims=True))
    return np.asarray(scale)


def tolerance(reference: Array, dtype: DType, scale: Array | float = 1) -> Array:
    """The error that the accuracy contract allows in a norm of an input."""
    relative, underflow = (1e-12, 2.0**-1022) if dtype == f64 else (1e-5, 2.0**-126)
    allowed: Array = relative * (scale + np.abs(reference)) + underflow
    return allowed + _last_place(reference, dtype) if 0 < dtype.precision < 24 else allowed


def distance(got: Array, expected: Array) -> Array:
    """NaN matches NaN or an infinity: which of them a formula gives depends on its grouping."""
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    gap = np.asarray(np.abs(got - expected))
    if np.isfinite(gap).all():
        return gap
    neither_finite = ~np.isfinite(got) & ~np.isfinite(expected) & (got != -expected)
    return np.where(neither_finite, 0, np.where(np.isnan(gap), np.inf, gap))


def _is_comparison(node: Node) -> bool:
    return not node.dtype.is_float and len(node.inputs) == 2 and node.inputs[0].dtype.is_float


class _Rounding:
    """Disturbs each value by as much as a kernel that works in `work` may round it.

    Equal numbers round alike, so `coherent` moves all the elements of a value the same way. `gaps`
    has the undisturbed difference in each comparison, in order.
    """

    def __init__(
        self, work: DType, rng: np.random.Generator, coherent: bool, gaps: Iterator[Array]
    ) -> None:
        self.work, self.rng, self.coherent, self.gaps = work, rng, coherent, gaps
        self.rounded: set[Node] = set()

    def reads_rounded(self, node: Node) -> bool:
        return any(x in self.rounded or behind_views(x) in self.rounded for x in node.inputs)

    def __call__(self, node: Node, operands: list[Array], value: Array) -> Array:
        if _is_comparison(node):  # one that rounding or regrouping could tip goes either way
            gap = next(self.gaps)
            is_close = np.abs(gap) < 2 * np.abs(operands[0] - operands[1] - gap)
            is_lost = ~np.isfinite(gap) | (gap != 0) & (
                np.abs(gap) < np.finfo(self.work.dtype).tiny
            )
            is_close |= is_lost & self.reads_rounded(node)
            return np.where(is_close, self.signs(value) > 0, value)
        if node.op is ops.sign and self.reads_rounded(node):  # as does one that underflow could
            is_tiny = np.abs(operands[0]) < np.finfo(self.work.dtype).tiny
            value = np.where(is_tiny & (self.signs(value) > 0), 0, value)
        is_exact = node.op.exact and node.op is not ops.retype
        if not node.dtype.is_float or (is_exact and not self.reads_rounded(node)):
            return value
        if node.inputs:
            self.rounded.add(node)
        if is_exact or node.op is ops.cast:  # a cast tips only where its disturbed operand does
            return value
        size = self.size(node, operands, value)
        noise = self.signs(value) * self.rng.uniform(0.5, 1, value.shape) * size
        # Where even float64 overflows, the reference is no reference.
        overflows = np.isinf(value) & any(
            np.any(np.isfinite(x) & (abs(x) > 1e100)) for x in operands
        )
        return np.where(
            overflows, np.nan, np.where(np.isfinite(value + size), value + noise, value)
        )

    def signs(self, value: Array) -> Array:
        return np.asarray(self.rng.choice([-1.0, 1.0], () if self.coherent else value.shape))

    def size(self, node: Node, operands: list[Array], value: Array) -> Array:
        size: Array = np.abs(value)
        if not operands or node.op is ops.retype:
            size = size * (value != value.astype(self.work.dtype))
        elif node.op in (ops.sum_, ops.mean) or node.op.family is Family.MATMUL:
            assert node.op.evaluate
            size = node.op.evaluate(*map(np.abs, operands), **node.params)
        elif node.op is center:
            count = math.prod(value.shape[axis] for axis in node.params["axes"])
            size = size + size.sum(node.params["axes"], keepdims=True) / max(count, 1)
            size = size + np.abs(operands[0]) * self.reads_rounded(node)  # two passes may differ
        return size * (_UNITS * 2.0**-self.work.precision)


def _sites_of_cancellation(graph: Graph) -> set[Node]:
    """A matrix product is not redone, so its rounding stays an excuse."""
    results, after_matmul = place(graph), set[Node]()
    for node in graph.nodes:
        if node.op.family is Family.MATMUL or not after_matmul.isdisjoint(node.inputs):
            after_matmul.add(node)
    return {placed.node for placed in Cancellation(walk(results), results).sites} - after_matmul


class _Estimate:
    """Runs a graph with and without disturbances, and keeps each output's largest change."""

    def __init__(self, graph: Graph, arrays: list[Array], work: DType) -> None:
        recognized = recognized_nodes(graph)
        self.graph = Graph(graph.name, graph.inputs, [recognized[y] for y in graph.outputs])
        self.arrays, self.work = arrays, work
        self.sites = set() if work == f64 else _sites_of_cancellation(self.graph)
        self.gaps: list[Array] = []
        self.undisturbed: dict[Node, list[Array]] = {}  # a site's value, then its operands
        self.exact = self.run(self.record)
        # Regrouped, an undefined derivative may meet a zero that absorbs it.
        absorbs = any(node.op in ops.ABSORBING for node in graph.nodes)
        self.spreads = [np.where(absorbs & ~np.isfinite(y), np.inf, 0) for y in self.exact]

    def run(self, observer: Observer) -> list[Array]:
        return evaluate(self.graph, self.arrays, self.graph.outputs, observer)

    def record(self, node: Node, operands: list[Array], value: Array) -> Array:
        if _is_comparison(node):
            self.gaps.append(operands[0] - operands[1])
        if node in self.sites:
            self.undisturbed[node] = [value, *operands]
        return value

    def without_cancellation(self, node: Node, operands: list[Array], value: Array) -> Array:
        """A site keeps the rounding of a modest offset, and that of any offset in float64."""
        if node not in self.sites or not value.size:
            return value
        exact, *terms = self.undisturbed[node]
        usual = np.median(np.abs(np.atleast_1d(exact)), -1, keepdims=bool(exact.ndim))
        modest = 2 * MOST_CANCELLED * (np.abs(exact) + usual) * 2.0**-self.work.precision
        most = _UNITS * (modest + np.abs(operands[0]) * 2.0**-f64.precision)
        # A sum whose own terms cancel has more than a rounding's error, and keeps it.
        rounding = 8 * _UNITS * 2.0**-self.work.precision * (np.abs(terms[0]) + np.abs(terms[1]))
        is_cured = np.isfinite(most) & (np.abs(value - exact) <= rounding)
        return np.where(is_cured, np.clip(value, exact - most, exact + most), value)

    def explain(self, disturb: Observer) -> None:
        def observe(node: Node, operands: list[Array], value: Array) -> Array:
            return self.without_cancellation(node, operands, disturb(node, operands, value))

        results = self.run(observe)
        for spread, y, exact in zip(self.spreads, results, self.exact, strict=True):
            np.maximum(spread, 2 * distance(y, exact), out=spread)

    def explain_within_contract(self, disturb: Observer) -> None:
        """For what may cost a tiny output its digits, but must not break the contract."""
        for spread, y, exact in zip(self.spreads, self.run(disturb), self.exact, strict=True):
            most = tolerance(np.zeros(()), self.work)
            np.maximum(spread, np.minimum(2 * distance(y, exact), most), out=spread)


def conditioning(
    graph: Graph, arrays: list[Array], seed: int, work: DType
) -> Iterator[list[Array]]:
    """How far rounding inside the graph can move each output, in ever more thorough estimates.

    Underflow is no excuse for leaving the contract, nor is a statistic that cancels in float32.
    """

    def round_to_work(node: Node, operands: list[Array], value: Array) -> Array:
        """Real rounding can make numbers equal, which random noise never does."""
        if not node.dtype.is_float:
            return value
        fraction, exponent = np.frexp(value)
        return np.asarray(np.ldexp(fraction.astype(work.dtype), exponent, dtype=value.dtype))

    def underflow(node: Node, operands: list[Array], value: Array) -> Array:
        is_tiny = node.dtype.is_float and np.abs(value) < np.finfo(work.dtype).tiny
        return np.where(is_tiny, np.zeros_like(value), value)

    def cancel(node: Node, operands: list[Array], value: Array) -> Array:
        if node not in estimate.sites:
            return value
        noise = rng.choice([-1, 1], value.shape) * _UNITS * 2.0**-work.precision
        return np.asarray(value + noise * operands[0])

    estimate, rng = _Estimate(graph, arrays, work), np.random.default_rng(seed)
    estimate.explain(round_to_work)
    estimate.explain_within_contract(underflow)
    if estimate.sites:
        for _ in range(4):
            estimate.explain_within_contract(cancel)
    for trial in range(_TRIALS):
        estimate.explain(_Rounding(work, rng, trial % 2 == 1, iter(estimate.gaps)))
        if trial == 1 or (trial + 1) % 10 == 0:
            yield estimate.spreads
