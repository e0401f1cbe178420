"""Turn nodes with axes into values, and decide the type to work in."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import repeat

import attrs

from normc_codegen.schedule.algebra import Builder, Factor
from normc_codegen.schedule.as_written import cancelling_products, true_divisions
from normc_codegen.schedule.axes import (
    Axes,
    Axis,
    Strided,
    among,
    estimate,
    memory_order,
    merge_axes,
    union,
    volume,
)
from normc_codegen.schedule.cancellation import Cancellation, Offset
from normc_codegen.schedule.doubts import Probe
from normc_codegen.schedule.placement import (
    Placed,
    Unknown,
    place,
    values_tested_for_ties,
    with_layout,
)
from normc_codegen.schedule.plan import Write, maximal
from normc_codegen.schedule.storage import (
    C_ORDER,
    Arrangement,
    Role,
    Storage,
    View,
    dense_strides,
    reordered,
)
from normc_codegen.schedule.values import (
    PRODUCTS,
    QUOTIENTS,
    Literal,
    Merge,
    Moment,
    Round,
    Value,
    applies,
    number_of,
)
from normc_codegen.schedule.vector_products import with_sums_for_vector_products
from normc_ir import ops
from normc_ir.core.graph import Graph, walk
from normc_ir.core.node import OPS, Family, Node
from normc_ir.core.sizes import product, quotient
from normc_ir.core.types import DType, bool_, f32, f64, fits_float32
from normc_ir.ops.composites import center, mean_residual, variance
from normc_ir.passes.patterns import is_widening, literal
from normc_ir.passes.preconditions import nonempty_axes
from normc_ir.passes.simplify import open_composites, optimize

_MOMENTS = (center, variance, mean_residual)
_IDENTITIES = (ops.retype, ops.stop_gradient, ops.checked_eps)
_FACTORED = (*PRODUCTS, *QUOTIENTS)
_DISSOLVE_PRODUCTS = (*_FACTORED, ops.square, ops.negative, ops.sum_, ops.mean)
_SECOND_ORDER = 2.0**-20  # how much less the square of a rounding error counts than the error


@attrs.frozen
class Lowered:
    """What must be written, in an order that puts each temporary before its readers."""

    builder: Builder
    inputs: tuple[Storage, ...]
    outputs: tuple[Storage, ...]
    writes: list[Write]
    names: dict[Value, str]
    work: DType
    probes: list[Probe]


def _is_transparent(placed: Placed) -> bool:
    """Whether it has the same value as its input, once axes have names."""
    node = placed.node
    return not placed.reloaded and (
        node.op.family is Family.VIEW or node.op in _IDENTITIES or is_widening(node)
    )


def _is_reduction(placed: Placed) -> bool:
    return not placed.reloaded and placed.node.op.family in (Family.REDUCTION, Family.COMPOSITE)


def _is_matmul(placed: Placed) -> bool:
    return not placed.reloaded and placed.node.op.family is Family.MATMUL


def _needs_float64(graph: Graph, values: list[Value]) -> bool:
    def computes_in_float64(node: Node) -> bool:
        if node.op.family is Family.VIEW or node.op is ops.retype:
            return False
        if node.op is ops.cast and node.inputs[0].op is ops.retype:  # it rounds to its own type
            return node.dtype == f64
        return any(
            x.dtype == f64 and x.shape.size != 1 for x in (node, *node.inputs) if node.inputs
        )

    literals = (value.number for value in values if isinstance(value, Literal))
    return (
        f64 in graph.precisions
        or bool(values_tested_for_ties(graph))  # so that no two passes differ in precision
        or any(map(computes_in_float64, graph.nodes))
        or not all(map(fits_float32, literals))
    )


def _strided(placed: Placed, storage: Storage | None = None) -> Strided:
    """Its axes in `storage`, or else in an array in C order."""
    storage = storage or Storage("", placed.node.type, Role.TEMPORARY)
    found: Strided = {}
    strides = storage.strides
    for dim in storage.order:
        axes = placed.axes([dim])
        found.update(zip(axes, dense_strides([a.size for a in axes], strides[dim]), strict=True))
    return found


def _output(node: Node, placed: Placed, order: list[Unknown]) -> Storage:
    """Its dimensions lie in memory as their axes do in `order`, if that has them."""
    first = {dim: placed.axes([dim])[:1] for dim in range(len(node.shape))}
    known = [dim for dim, axes in first.items() if axes and axes[0] in order]
    known.sort(key=lambda dim: order.index(first[dim][0]))
    name = node.name if node.name and node.inputs else "y"
    arrangement = Arrangement(reordered(len(node.shape), known))
    return Storage(name, node.type, Role.OUTPUT, arrangement=arrangement)


class _Lowering:
    def __init__(self, graph: Graph, original: Graph, arrangements: Sequence[Arrangement]) -> None:
        self.graph = graph
        self.storage = {
            node: Storage(str(node.name), node.type, Role.INPUT, arrangement=arrangement)
            for node, arrangement in zip(
                graph.inputs, arrangements or repeat(C_ORDER), strict=False
            )
        }
        self.results = place(graph)
        self.order = walk(self.results)
        self.source: dict[Placed, Placed] = {}
        for placed in self.order:
            self.source[placed] = (
                self.source[placed.inputs[0]] if _is_transparent(placed) else placed
            )
        read_back = [self.behind_reshapes(placed) for placed in self.order if placed.reloaded]
        products = [placed for placed in self.order if _is_matmul(placed)]
        read_back += [self.matrix(operand)[0] for placed in products for operand in placed.inputs]
        rearranged = {node for node, s in self.storage.items() if s.arrangement != C_ORDER}
        self.spilled = {
            p: with_layout(p)
            for p in read_back
            if (p.inputs or p.node in rearranged) and not _is_matmul(p)
        }
        self.outputs, self.axis = self.arrange(products)
        spaces = maximal([union(self.layout(placed)) for placed in self.order])
        self.build = Builder(spaces, {dim for dims, _ in nonempty_axes(original) for dim in dims})
        self.uses = Counter[Placed]()
        self.centered_for_one: set[Value] = set()  # centred values that have a single user
        self.spills: dict[Placed, Write] = {}
        self.values: dict[Placed, Value] = {}
        self.centerings = {p: found for p in self.order if (found := self.centering(p))}
        self.centered = set(self.centerings.values())
        self.cancellation = Cancellation(self.order, self.results, self.centerings)
        self.as_written = true_divisions(self.order)
        self.as_written |= cancelling_products(self.order, self.cancellation.sites)

    def arrange(self, products: list[Placed]) -> tuple[tuple[Storage, ...], dict[Unknown, Axis]]:
        """The outputs, and the final axes.

        As in NumPy, both follow permuted inputs, unless the largest of those disagree.
        """
        loaded = [placed for placed in self.order if placed.reloaded or not placed.inputs]
        arrays = [_strided(p, None if p.reloaded else self.storage.get(p.node)) for p in loaded]
        arrays += map(_strided, products)
        largest = self.largest_inputs()
        orders = {self.storage[placed.node].arrangement.order for placed in largest}
        if any(orders):
            leader = self.storage[largest[0].node] if len(orders) == 1 else None
            arrays.insert(0, _strided(largest[0], leader))
        order = memory_order(arrays) if any(orders) else []
        outputs = tuple(map(_output, self.graph.outputs, self.results, repeat(order)))
        arrays += *map(_strided, self.results, outputs), *map(_strided, self.spilled.values())
        reduced = [p.inputs[0].axes(p.node.params["axes"]) for p in self.order if _is_reduction(p)]
        return outputs, merge_axes(arrays, reduced)

    def largest_inputs(self) -> list[Placed]:
        """A dimension that only repeats its elements does not count."""
        sizes = {
            p: estimate(product(n for n, step in zip(p.node.shape, s.strides, strict=True) if step))
            for p in self.order
            if not p.reloaded and (s := self.storage.get(p.node))
        }
        most = max(sizes.values(), default=0)
        return [placed for placed, size in sizes.items() if size == most]

    @staticmethod
    def behind_reshapes(placed: Placed) -> Placed:
        """What has the same elements in the same order, and so can share an array."""
        while placed.reloaded or placed.node.op is ops.reshape:
            placed = placed.inputs[0]
        return placed

    def matrix(self, placed: Placed) -> tuple[Placed, Axes]:
        """The array behind an operand of matmul, and its layout. A transpose needs no copy."""
        node, order = placed.node, range(len(placed.node.shape))
        axes = [Axis(position, node.shape[position]) for position in order]
        if node.op is ops.transpose and not placed.reloaded:
            placed, axes = placed.inputs[0], [axes[node.params["axes"].index(i)] for i in order]
        return self.behind_reshapes(placed), tuple(axes)

    def matmul(self, placed: Placed) -> Value:
        build, node = self.build, placed.node
        operands = (
            build.load(View(self.stored(x), axes)) for x, axes in map(self.matrix, placed.inputs)
        )
        value = build.matmul(*operands)
        storage = Storage(node.name or "product", f64[node.shape], Role.TEMPORARY)
        axes = tuple(Axis(position, dim) for position, dim in enumerate(node.shape))
        self.spills[placed] = Write(View(storage, axes), value)
        return build.load(View(storage, self.layout(placed)))

    def layout(self, placed: Placed, dims: tuple[int, ...] | None = None) -> Axes:
        known = (self.axis[axis] for axis in placed.axes(dims) if axis in self.axis)
        return tuple(dict.fromkeys(known))

    def view(self, storage: Storage, placed: Placed) -> View:
        # Of the axes that merged, the innermost comes last, and so gives the stride.
        strides = {self.axis[axis]: n for axis, n in _strided(placed, storage).items()}
        return View(storage, tuple(strides), tuple(strides.values()))

    def reduced(self, placed: Placed) -> Axes:
        return union(self.layout(placed.inputs[0], placed.node.params["axes"]))

    def averaged(self, placed: Placed) -> tuple[Placed, Axes]:
        """What `placed` is the mean of, and over which axes; a mean of means counts as one."""
        placed, axes = self.source[placed], union()
        while placed.node.op is ops.mean and not placed.reloaded:
            placed, axes = self.source[placed.inputs[0]], union(axes, self.reduced(placed))
        return placed, axes

    def centering(self, placed: Placed) -> tuple[Placed, Axes] | None:
        """The value whose moments `placed` needs, and over which axes.

        Named axes reveal an `x - mean(x)` that reshapes and transposes hid in the graph.
        """
        if placed.reloaded:
            return None
        if placed.node.op in _MOMENTS:
            return self.source[placed.inputs[0]], self.reduced(placed)
        if placed.node.op is ops.subtract:
            x, axes = self.averaged(placed.inputs[1])
            if axes and x is self.source[placed.inputs[0]]:
                return x, axes
        return None

    def run(self) -> Lowered:
        uses = self.uses
        computed = {self.source[placed] for placed in (*self.results, *self.spilled)}
        for placed in self.order:
            if not _is_transparent(placed):
                operands = {self.source[operand] for operand in placed.inputs}
                uses.update(operands)
                if placed.node.op not in _DISSOLVE_PRODUCTS or placed in self.as_written:
                    computed |= operands
        names: dict[Value, str] = {}
        read = walk(filter(_is_reduction, self.order))
        data = {
            placed
            for placed in read
            if placed.node.op is not ops.constant and literal(placed.node) is None
        }
        absorbing: set[Placed] = set()  # a derivative's products, and what may take them apart
        for placed in self.order:
            takes_apart = placed.node.op in _DISSOLVE_PRODUCTS or _is_transparent(placed)
            if placed.node.op in ops.ABSORBING or (takes_apart and absorbing & {*placed.inputs}):
                absorbing.add(placed)
            self.build.absorbs = placed in absorbing
            value = self.values[placed] = self.lower(placed)
            if self.source[placed] not in computed:
                self.build.allow_dissolving(value, shared=uses[self.source[placed]] > 1)
            if placed not in data and data.isdisjoint(placed.inputs):
                self.build.weights.add(value)
            elif placed.inputs:
                data.add(placed)
            if placed in self.centerings and uses[placed] == 1 and applies(value, ops.subtract):
                self.centered_for_one.add(value)
            if placed.node.name:
                names.setdefault(value, placed.node.name)

        self.build.absorbs = False
        writes = list(self.spills.values())
        for placed, output in zip(self.results, self.outputs, strict=True):
            value = self.values[placed]
            if isinstance(value, Round) and value.dtype == output.type.dtype:  # storing rounds
                value = value.inputs[0]
            if output.type.shape.size != 0:
                writes.append(Write(self.view(output, placed), value))
        wide = _needs_float64(self.graph, walk(write.value for write in writes))
        inputs = tuple(self.storage[node] for node in self.graph.inputs)
        probes = [] if wide else [*dict.fromkeys(map(self.probe, self.cancellation.tested))]
        return Lowered(
            self.build, inputs, self.outputs, writes, names, f64 if wide else f32, probes
        )

    def probe(self, offset: Offset) -> Probe:
        """Factors that would make it large, such as the data or a weight, count as ordinary."""
        build, pending, factors = self.build, list(offset.factors[::-1]), list[Factor]()
        for _ in range(64):  # a product of products may have very many
            if not pending:
                break
            placed, divides = pending.pop()
            placed, value = self.source[placed], self.values[placed]
            if not build.is_large(union(value.axes, *(x.value.axes for x in factors))):
                factors.append(Factor(build.without_eps(value), divides))
            elif placed.node.op in _FACTORED and not placed.reloaded:
                first, second = placed.inputs
                pending += (first, divides), (second, divides != (placed.node.op in QUOTIENTS))
        sums = (placed for placed in offset.summed if placed.node.op is ops.sum_)
        factors += (Factor(build.size(volume(self.reduced(placed)))) for placed in sums)
        factors += [Factor(build.literal(_SECOND_ORDER))] * offset.is_squared
        assert offset.site
        return Probe(build.product(factors), self.values[offset.site])

    def leaf(self, node: Node) -> Storage:
        if node not in self.storage:
            data = node.params["value"]
            self.storage[node] = Storage(node.name or "table", node.type, Role.CONSTANT, data)
        return self.storage[node]

    def stored(self, placed: Placed) -> Storage:
        """An array in C order that holds it."""
        node = placed.node
        if not placed.inputs and placed not in self.spilled:
            return self.leaf(node)
        if placed not in self.spills:
            # In float64, so that passing through memory neither rounds nor overflows.
            type = (f64 if node.dtype.is_float else bool_)[node.shape]
            storage = Storage(node.name or "spill", type, Role.TEMPORARY)
            view = View(storage, self.layout(self.spilled[placed]))
            self.spills[placed] = Write(view, self.values[placed])
        return self.spills[placed].view.storage

    def lower(self, placed: Placed) -> Value:
        node, build = placed.node, self.build
        inputs = [self.values[operand] for operand in placed.inputs]
        if _is_transparent(placed):
            return inputs[0]
        if node.op is ops.size:
            return build.size(node.params["of"])
        if node.op is ops.constant and not node.shape:
            return build.literal(node.params["value"].item())
        if placed.reloaded:
            return build.load(View(self.stored(self.behind_reshapes(placed)), self.layout(placed)))
        if not inputs:
            return build.load(self.view(self.leaf(node), placed))
        if _is_matmul(placed):
            return self.matmul(placed)
        if placed in self.centerings:
            return self.moment(node, *self.centerings[placed])
        if node.op is ops.mean and self.averaged(placed) in self.centered:
            return self.moment(node, *self.averaged(placed))
        if _is_reduction(placed):
            return self.reduction(placed, inputs[0])
        if placed in self.as_written:
            square = node.op is ops.square
            return build.apply(ops.multiply if square else node.op, *inputs * (1 + square))
        if placed in self.cancellation.sites:
            return build.unfused(self.elementwise(node, inputs))
        if node.op is ops.add and self.uses[self.source[placed.inputs[0]]] == 1:
            return build.shifted(inputs[0], inputs[1], self.centered_for_one) or self.elementwise(
                node, inputs
            )
        return self.elementwise(node, inputs)

    def moment(self, node: Node, of: Placed, axes: Axes) -> Value:
        x, build = self.values[of], self.build
        if axes := among(axes, x.axes):
            moments = build.moments(x, axes)
            if node.op is variance:
                return build.statistic(moments, Moment.variance)
            if node.op in (center, ops.subtract):
                return build.center(moments)
            pivot, drift = (build.statistic(moments, m) for m in (Moment.pivot, Moment.drift))
        elif node.op in (ops.mean, mean_residual):
            pivot, drift = x, build.literal(0.0)
        else:
            return build.apply(ops.subtract, x, x)  # zero, or NaN
        mean = build.apply(ops.add, pivot, drift)
        if node.op is ops.mean:
            return mean
        lost = build.apply(ops.subtract, pivot, build.round(mean, node.dtype))
        return build.apply(ops.add, lost, drift)

    def reduction(self, placed: Placed, x: Value) -> Value:
        node, build = placed.node, self.build
        axes = among(self.reduced(placed), x.axes)
        if node.op in (ops.max_, ops.min_):
            return build.total(Merge[node.op.name], axes, x) if axes else x
        total = build.sum(x, axes)
        if node.op is ops.mean:
            return build.product([Factor(total), Factor(build.size(volume(axes)), divides=True)])
        count = product(node.inputs[0].shape[axis] for axis in node.params["axes"])
        repeats = quotient(count, volume(axes))  # along the axes that x is only broadcast over
        assert repeats is not None
        return build.zero_if_empty(
            build.product([Factor(total), Factor(build.size(repeats))]), repeats
        )

    def elementwise(self, node: Node, inputs: list[Value]) -> Value:
        op, build, x = node.op, self.build, inputs[0]
        exponent = number_of(inputs[-1]) if op is ops.power else None
        if op is ops.square or exponent in (-4, -3, -2, -1, 2, 3, 4):
            exponent = exponent or 2
            return build.product([Factor(x, exponent < 0)] * int(abs(exponent)))
        if op in _FACTORED:
            return build.product([Factor(x), Factor(inputs[1], op in QUOTIENTS)])
        if op is ops.negative:
            return build.product([Factor(x), Factor(build.literal(-1.0))])
        if op is ops.clip:
            for limit, bound, idle in (
                (ops.maximum, inputs[1], -math.inf),
                (ops.minimum, inputs[2], math.inf),
            ):
                if bound is not build.literal(idle):
                    x = build.apply(limit, x, bound)
            return x
        if op is not ops.cast:
            return build.apply(op, *inputs, is_bool=not node.dtype.is_float)
        if x.is_bool:
            return build.indicator(x)
        if not node.dtype.is_float:
            return build.apply(ops.not_equal, x, build.literal(0.0), is_bool=True)
        return build.round(x, node.dtype)


def lower(graph: Graph, arrangements: Sequence[Arrangement]) -> Lowered:
    opened = open_composites(graph, set(OPS.values()) - {*_MOMENTS, *ops.ABSORBING})
    return _Lowering(optimize(with_sums_for_vector_products(opened)), graph, arrangements).run()
