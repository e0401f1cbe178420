"""The seeded cases that `check` tries: which sizes, and which kind of values in which input."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from normc.checking.kinds import sample
from normc.checking.masks import with_hidden_poison
from normc.checking.repetition import Repetition, can_repeat
from normc_codegen import machine
from normc_codegen.schedule.scheduler import schedule
from normc_ir.core.graph import Graph
from normc_ir.core.node import Node
from normc_ir.core.sizes import Dim, resolve, symbols_of
from normc_ir.core.types import Array
from normc_ir.passes.preconditions import eps_inputs

Sizes = dict[str, int]

_DATA_KINDS = (
    "ordinary",
    "large mean",
    "constant",
    "zero",
    "huge",
    "tiny",
    "not finite",
    "small",
    "very small",
    "mean 30",
    "mean -3000",
    "small and off-centre",
    "large and off-centre",
    "huge constant",
    "huge and off-centre",
    "high spike",
    "low spike",
    "ordinary then negative infinity then large mean",
)
_PARAMETER_KINDS = "zero", "not finite"
_LONE_KINDS = "large", "positive very small"
_LARGE_KINDS = "outliers", "large mean", "small then mean -3000 then ordinary then huge"
_LONG_ROW_KINDS = "very small", "zero", "huge", "huge and off-centre"  # they take other code
_USUAL_EPS = 1e-5
# Each eps where it matters: beside a variance of its own size. Other cases draw theirs.
_EPS_BESIDE = {"ordinary": 0.3, "zero": 1e-7, "very small": 1e-12, "tiny": 0.0, "large": 1e3}

_MOST_ELEMENTS = 2**24
_PERIOD = 61  # a prime, so that no two blocks begin alike
_LONG = 70_000  # past any 16-bit count


class Case(NamedTuple):
    label: str
    arrays: list[Array]  # one period of them, if they repeat
    repetition: Repetition = Repetition()


def sample_inputs(
    graph: Graph,
    sizes: Sizes,
    rng: np.random.Generator,
    kinds: Mapping[Node, str] | None = None,
    eps: float = _USUAL_EPS,
) -> list[Array]:
    """An array for each input. Those that `kinds` leaves out are ordinary."""
    arrays = [
        sample((kinds or {}).get(node, "ordinary"), node.shape.resolve(sizes), node.dtype, rng)
        for node in graph.inputs
    ]
    for index in eps_inputs(graph):
        arrays[index][...] = eps
    return arrays


def _label(what: str, sizes: Sizes) -> str:
    return ", ".join([what, *(f"{name}={n}" for name, n in sizes.items())])


class _Sampler:
    def __init__(self, graph: Graph, seed: int) -> None:
        self.graph, self.rng = graph, np.random.default_rng(seed)
        self.eps = [graph.inputs[index] for index in eps_inputs(graph)]
        self.numbers = [x for x in graph.inputs if x.dtype.is_float and x not in self.eps]
        self.masks = [x for x in graph.inputs if not x.dtype.is_float]
        rank = max((len(x.shape) for x in self.numbers), default=0)
        self.data = [x for x in self.numbers if len(x.shape) == rank]
        self.parameters = [x for x in self.numbers if len(x.shape) < rank]
        self.symbols = [source.symbol for source in graph.size_sources]
        self.small = {symbol: 3 + index % 3 for index, symbol in enumerate(self.symbols)}
        self.volumes = list(dict.fromkeys(node.shape.size for node in graph.nodes))
        self.block = machine.BLOCK_BYTES // 4

    def volume(self, sizes: Sizes) -> int:
        return max(resolve(volume, sizes) for volume in self.volumes)

    def case(self, what: str, sizes: Sizes, kinds: Mapping[Node, str], eps: float | None) -> Case:
        eps = 10 ** self.rng.uniform(-6, -2) if eps is None else eps
        arrays = sample_inputs(self.graph, sizes, self.rng, kinds, eps)
        if self.eps:
            for index in eps_inputs(self.graph)[1:]:
                arrays[index] *= index + 1  # or two of them could change places
            what += f", eps {eps:.2g}"
        return Case(_label(what, sizes), arrays)

    def with_data(self, kind: str, sizes: Sizes) -> Case:
        """A lone parameter may be a hand-written eps, whose wrong sign would make all else NaN."""
        scalars = {x: "positive small" for x in self.parameters if not x.shape}
        kinds = dict.fromkeys(self.data, kind) | (scalars if kind != "ordinary" else {})
        return self.case(f"{kind} input", sizes, kinds, _EPS_BESIDE.get(kind))

    def with_only(self, kind: str, inputs: Sequence[Node]) -> Case:
        what = f"{kind} {' and '.join(str(node.name) for node in inputs)}"
        return self.case(what, self.small, dict.fromkeys(inputs, kind), _EPS_BESIDE.get(kind))

    def value_cases(self) -> Iterator[Case]:
        for kind in _DATA_KINDS:
            yield self.with_data(kind, self.small)
        for kind in _PARAMETER_KINDS if self.parameters else ():
            yield self.with_only(kind, self.parameters)
        for node, kind in itertools.product(self.numbers, _LONE_KINDS):
            yield self.with_only(kind, [node])
        for kind in ("mean -3000", "mean 30") if self.masks else ():  # all false, and all true
            yield self.with_only(kind, self.masks)

    def layout_cases(self) -> Iterator[Case]:
        if any(len(x.shape) == 2 for x in self.data):
            label, arrays, _ = self.with_data("mean 30", self.middling())
            yield Case(f"{label}, in Fortran's order", [np.array(x, order="F") for x in arrays])

    def masking_cases(self) -> Iterator[Case]:
        """Whole numbers open and shut the masks that come from comparisons."""
        for kind in "ordinary", "whole", "positive whole":
            case = self.case(f"{kind} inputs", self.small, dict.fromkeys(self.numbers, kind), 0.1)
            if kind != "ordinary":
                yield case
            for arrays in with_hidden_poison(self.graph, case.arrays, self.rng):
                yield Case(f"not finite under the mask, {case.label}", arrays)

    def size_cases(self) -> Iterator[Case]:
        if not self.symbols:
            return
        plan, lean = schedule(self.graph).plans[0], dict.fromkeys(self.symbols, 1)
        for symbol in self.symbols:
            yield self.with_data("ordinary", self.small | {symbol: 0})
            for kind in "ordinary", "large mean":
                yield self.with_data(kind, self.small | {symbol: 1})
            yield self.with_data("ordinary", self.small | {symbol: 2})
            for sizes, kinds in (
                (_past(self.block, self.volumes, symbol, self.small), _LARGE_KINDS),
                (_past(plan.row_limit, plan.rows, symbol, lean), _LARGE_KINDS + _LONG_ROW_KINDS),
            ):
                if sizes and self.volume(sizes) <= _MOST_ELEMENTS:
                    yield from (self.with_data(kind, sizes) for kind in kinds)
            yield from self.long_cases(symbol)
        yield self.with_data("outliers", self.middling())

    def middling(self) -> Sizes:
        """Every size grown at once, to between a small array and a block."""
        sizes = self.small
        for _ in range(8):
            grown = {symbol: 2 * n + 1 for symbol, n in sizes.items()}
            if self.volume(grown) <= self.block // 3:
                sizes = grown
        return sizes

    def long_cases(self, symbol: str) -> Iterator[Case]:
        """Many blocks, and over a thousand indices however wide the rest is."""
        sizes, fewest = dict.fromkeys(self.symbols, 2), self.block // 256
        if not can_repeat(self.graph, symbol):
            if self.volume(sizes := sizes | {symbol: fewest + 1}) <= _MOST_ELEMENTS:
                yield self.with_data("ordinary", sizes)
            return
        period = _PERIOD if self.volume(sizes | {symbol: _PERIOD}) <= self.block else 3

        def times_within(elements: int) -> int:
            most = _past(elements, self.volumes, symbol, sizes) or sizes
            return most[symbol] // period

        wanted = min(
            max(_LONG // period, times_within(4 * self.block)), times_within(24 * self.block)
        )
        times = min(max(wanted, fewest // period), times_within(2 * _MOST_ELEMENTS))
        if times > 1:
            arrays = sample_inputs(self.graph, sizes | {symbol: period}, self.rng)
            label = _label("repeating input", sizes | {symbol: period * times})
            yield Case(label, arrays, Repetition(symbol, times))


def _past(limit: int, dims: Sequence[Dim], symbol: str, sizes: Sizes) -> Sizes | None:
    """Sizes at which one of the `dims` that have this symbol first outgrows `limit`."""
    lengths = [
        int((limit / resolve(dim, sizes | {symbol: 1})) ** (1 / power))
        for dim in dims
        if (power := symbols_of(dim).count(symbol))
    ]
    return sizes | {symbol: min(lengths) + 3} if lengths else None


def sample_cases(graph: Graph, seed: int) -> Iterator[Case]:
    sampler = _Sampler(graph, seed)
    return itertools.chain(
        sampler.value_cases(), sampler.masking_cases(), sampler.size_cases(), sampler.layout_cases()
    )
