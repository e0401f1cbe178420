"""Run any graph on boxes: op by op, but with a norm's own rule wherever a norm occurs."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from normc.bounds import epsilon, tight
from normc.bounds.box import Box, Enclosure, as_box, as_interval
from normc.bounds.rows import Parts, Problem, RowRule
from normc_ir import ops
from normc_ir.core.errors import ArgumentError, DTypeError, ShapeError
from normc_ir.core.graph import Graph, rewrite, walk
from normc_ir.core.node import Node, placeholder
from normc_ir.core.sizes import Shape
from normc_ir.interpreter import Sizes, bind_shapes, concrete_params
from normc_ir.intervals import rules
from normc_ir.intervals.arithmetic import Interval, choose
from normc_ir.ops.composites import standardize
from normc_ir.passes.derivatives import push_forward
from normc_ir.passes.patterns import behind_views, is_widening, recognize_norm, recognize_statistic
from normc_ir.passes.preconditions import eps_inputs
from normc_ir.passes.simplify import merging, simplify

RULES: dict[str, RowRule | None] = {
    "tight": tight.row_rule,
    "epsilon": epsilon.row_rule,
    "intervals": None,
}
DIRECTIONS = ("left", "right", "mixed")
_ELEMENTS_AT_ONCE = 16384


def _norm_parts(
    rule: RowRule, node: Node, boxes: list[Interval], eps: Interval, wanted: Collection[str]
) -> Parts:
    """Apply a row rule to `standardize`, a few rows at a time. `boxes` is x and its directions."""
    axes, statistic, shape = node.params["axes"], node.params["statistic"], boxes[0].lo.shape
    last = range(-len(axes), 0)
    n = math.prod(shape[axis] for axis in axes)
    moved_shape = np.moveaxis(boxes[0].lo, axes, last).shape
    rows = [box.map(lambda end: np.moveaxis(end, axes, last).reshape(-1, n or 1)) for box in boxes]
    results = {
        part: Interval(np.empty(rows[0].lo.shape), np.empty(rows[0].lo.shape)) for part in wanted
    }
    if statistic == "sum_square":  # an RMS norm with a smaller eps, scaled down
        eps = eps / float(n)
    step = max(_ELEMENTS_AT_ONCE // (n or 1), 1)
    for start in range(0, len(rows[0].lo), step):
        chunk = slice(start, start + step)
        x, left, right, mixed = (box[chunk].map(np.ascontiguousarray) for box in rows)
        parts = rule(Problem(x, left, right, mixed, eps, statistic == "variance"), wanted)
        for part, result in results.items():
            found = (
                parts[part] / Interval(float(n)).sqrt()
                if statistic == "sum_square"
                else parts[part]
            )
            result.lo[chunk], result.hi[chunk] = found.lo, found.hi
    return {
        part: x.map(lambda end: np.moveaxis(end.reshape(moved_shape), last, axes))
        for part, x in results.items()
    }


def _open_at_ties(node: Node, operands: list[Interval], box: Interval) -> Interval:
    """A sign or a comparison may go any way at a possible tie, so all the pieces there count.

    Autodiff's choices at several kinks need not add up to the derivative of a smooth whole.
    """
    a, b = (*operands, Interval(0.0))[:2]
    may_tie = rules.equal(a, b).hi > 0
    extreme = behind_views(node.inputs[-1])
    if (
        node.op is ops.equal
        and extreme.op in (ops.max_, ops.min_)
        and extreme.inputs[0] is node.inputs[0]
    ):  # a lone candidate is the maximum
        is_alone = may_tie.sum(extreme.params["axes"], keepdims=True) == 1
        return Interval(1.0 * (may_tie & is_alone), 1.0 * may_tie)
    return choose(may_tie, Interval(-1.0 if node.op is ops.sign else 0.0, 1.0), box)


class _Evaluator:
    def __init__(self, values: dict[Node, Interval], sizes: Sizes) -> None:
        self.values = values
        self.sizes = sizes
        self.moving: Collection[Node] = ()  # the values that have differentials

    def __call__(self, root: Node) -> Interval:
        for node in walk([root], stop=self.values.__contains__):
            if node not in self.values:
                self.values[node] = self.step(node)
        return self.values[root]

    def step(self, node: Node) -> Interval:
        op, params = node.op, concrete_params(node, self.sizes)
        operands = [self.values[x] for x in node.inputs]
        if not operands:
            assert op.evaluate is not None
            return Interval(np.asarray(op.evaluate(**params), np.float64))
        if is_widening(node) or (op is ops.cast and not node.inputs[0].dtype.is_float):
            return operands[0]
        if op in (ops.multiply, ops.multiply_or_zero) and node.inputs[0] is node.inputs[1]:
            return operands[0].square()
        if op.interval is not None:
            box: Interval = op.interval(*operands, **params)
            is_kink = op is ops.sign or not node.dtype.is_float
            if is_kink and any(x in self.moving for x in node.inputs):
                return _open_at_ties(node, operands, box)
            return box
        assert op.body is not None
        return self(op.body(*node.inputs, **node.params))


class _Jets:
    """Each value's differentials as further nodes, built by the ops' own derivative rules.

    A norm's differentials are instead new inputs, whose boxes its rule supplies.
    """

    def __init__(self) -> None:
        self.left: dict[Node, Node] = {}
        self.right: dict[Node, Node] = {}  # of the values, and of their left differentials
        self.seen: set[Node] = set()

    def seed(self, node: Node) -> dict[str, Node]:
        parts = {part: placeholder(part, node.type) for part in ("left", "right", "second")}
        self.left[node], self.right[node] = parts["left"], parts["right"]
        self.right[parts["left"]] = parts["second"]
        return parts

    def push(self, node: Node) -> None:
        push_forward([node], self.left)
        fresh = [
            x
            for x in walk([node, self.left.get(node, node)], stop=self.seen.__contains__)
            if x not in self.seen
        ]
        self.seen.update(fresh)
        push_forward((x for x in fresh if x.op is not standardize), self.right)

    def of(self, node: Node) -> list[Node]:
        """The left, right and second differentials."""
        left, zero = self.left.get(node), node.full(0)
        return [left or zero, self.right.get(node, zero), self.right.get(left or zero, zero)]


def _with_norms(
    graph: Graph, evaluate: _Evaluator, moving: Collection[Node], use_rule: bool
) -> Graph:
    """Every norm that the rules cover as `standardize`, and any other opened.

    Nothing is folded, because folding rounds.
    """

    def open_uncovered(node: Node) -> Node:
        if node.op is not standardize:
            return node
        eps = node.inputs[1]
        is_covered = use_rule and evaluate(eps).lo > 0 and not any(x in moving for x in walk([eps]))
        assert standardize.body is not None
        return node if is_covered else standardize.body(*node.inputs, **node.params)

    exact_statistics = functools.partial(recognize_statistic, exact=True)
    return rewrite(
        rewrite(graph, merging(simplify, exact_statistics, recognize_norm)), open_uncovered
    )


@np.errstate(all="ignore")
def enclose_intervals(
    graph: Graph,
    boxes: Sequence[Interval],
    directions: Mapping[int, Sequence[Interval]],
    method: str,
) -> list[list[Interval]]:
    """For each output: its value and, if any input has `directions`, its two differentials."""
    if not isinstance(method, str) or method not in RULES:
        raise ArgumentError(f"method must be one of {', '.join(RULES)}, got {method!r}")
    rule = RULES[method]
    sizes = bind_shapes(graph, [box.lo.shape for box in boxes])
    if all(box.lo.shape[-1] >= 384 for box in boxes if box.lo.ndim):
        np.setbufsize(384)  # long rows broadcast faster unbuffered
    evaluate = _Evaluator(dict(zip(graph.inputs, boxes, strict=True)), sizes)
    graph = _with_norms(
        graph, evaluate, {graph.inputs[index] for index in directions}, rule is not None
    )

    jets, norms = _Jets(), dict[Node, dict[str, Node]]()
    evaluate.moving = jets.left
    for index, given in directions.items():
        evaluate.values.update(zip(jets.seed(graph.inputs[index]).values(), given, strict=True))
    for node in graph.nodes:
        if node.op is standardize:
            norms[node] = jets.seed(node) if node.inputs[0] in jets.left else {}
        else:
            jets.push(node)
    results = [[y, *jets.of(y)[::2]] if directions else [y] for y in graph.outputs]

    feeds = {node: jets.of(node.inputs[0]) for node in norms}
    needed = set(walk(node for nodes in (*results, *feeds.values()) for node in nodes))
    for node, parts in norms.items():
        assert rule is not None
        wanted = {"value": node} | {part: x for part, x in parts.items() if x in needed}
        x, eps = node.inputs
        found = _norm_parts(
            rule, node, list(map(evaluate, [x, *feeds[node]])), evaluate(eps), wanted
        )
        evaluate.values.update((wanted[part], found[part]) for part in wanted)
    return [list(map(evaluate, nodes)) for nodes in results]


def _boxes(function: str, graph: Graph, boxes: Sequence[Any]) -> list[Interval]:
    if not isinstance(graph, Graph):
        raise DTypeError(f"{function}: graph must come from trace or parse, got {graph!r}")
    if len(boxes) != len(graph.inputs):
        raise DTypeError(
            f"{function}: {graph.name} takes {len(graph.inputs)} boxes "
            f"({', '.join(graph.input_names)}), got {len(boxes)}"
        )
    intervals = [
        as_interval(box, f"{function}: {name}")
        for name, box in zip(graph.input_names, boxes, strict=True)
    ]
    for node, box in zip(graph.inputs, intervals, strict=True):
        if not node.dtype.is_float and not np.isin(box.ends(), (0, 1)).all():
            raise ArgumentError(
                f"{function}: {node.name} is {node.type}, so its ends must be 0 or 1"
            )
    for index in eps_inputs(graph):
        if not intervals[index].lo > 0:
            raise ArgumentError(
                f"{function}: {graph.input_names[index]} must be positive, "
                f"got {intervals[index].lo}"
            )
    return intervals


def direction(value: Any, like: Interval, label: str) -> Interval:
    """Check a direction for the box `like`. None is zero."""
    shape = like.lo.shape
    box = Interval(np.broadcast_to(0.0, shape)) if value is None else as_interval(value, label)
    if box.lo.shape != shape:
        raise ShapeError(
            f"{label} must have its input's shape {Shape(shape)}, got {Shape(box.lo.shape)}"
        )
    return box


def enclose(graph: Graph, /, *boxes: Any, method: str = "tight") -> Any:
    """A box for each output that holds its real value for all inputs in the given boxes."""
    results = enclose_intervals(graph, _boxes("enclose", graph, boxes), {}, method)
    outputs: tuple[Box, ...] = tuple(as_box(value) for (value,) in results)
    return outputs if outputs[1:] else outputs[0]


def enclose_differentials(
    graph: Graph,
    /,
    *boxes: Any,
    left: Any,
    right: Any = None,
    mixed: Any = None,
    method: str = "tight",
) -> Any:
    """An `Enclosure` for each output.

    Each direction maps input names to boxes, and is zero for the others. A lone box is the
    direction of the first input.
    """
    function = "enclose_differentials"
    intervals = _boxes(function, graph, boxes)
    floats = {node.name: index for index, node in enumerate(graph.inputs) if node.dtype.is_float}
    given = {
        which: value if isinstance(value, Mapping) else {graph.input_names[0]: value}
        for which, value in zip(DIRECTIONS, (left, right, mixed), strict=True)
        if value is not None
    }
    names = [name for mapping in given.values() for name in mapping]
    if not names or not floats.keys() >= set(names):
        raise ArgumentError(
            f"{function}: directions must be for some of {list(floats)}, got {names}"
        )
    directions = {
        floats[name]: [
            direction(
                given.get(which, {}).get(name),
                intervals[floats[name]],
                f"{function}: {which}[{name!r}]",
            )
            for which in DIRECTIONS
        ]
        for name in dict.fromkeys(names)
    }
    outputs = tuple(
        Enclosure(*map(as_box, parts))
        for parts in enclose_intervals(graph, intervals, directions, method)
    )
    return outputs if outputs[1:] else outputs[0]
