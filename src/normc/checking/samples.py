"""Seeded inputs for a graph: ordinary ones, and those that break careless kernels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from normc_codegen import machine
from normc_codegen.schedule.scheduler import schedule
from normc_ir.core.graph import Graph
from normc_ir.core.sizes import Dim, resolve, symbols_of
from normc_ir.core.types import Array, DType, f16
from normc_ir.passes.preconditions import eps_inputs

KINDS = (
    "ordinary",
    "large mean",
    "constant",
    "zero",
    "huge",
    "tiny",
    "not finite",
    # Variances near the usual values of eps, which nothing else would tell apart.
    "small",
    "very small",
    # Means that need care, yet leave a rounded sum such as x + r most of its digits.
    "mean 30",
    "mean 3000",
)
_MOST_ELEMENTS = 2**24


class Case(NamedTuple):
    label: str
    arrays: list[Array]


def _hard(kind: str, noise: Array, dtype: DType, rng: np.random.Generator) -> Array:
    offset, huge, tiny = (300, 1e4, 1e-4) if dtype == f16 else (1e6, 1e30, 1e-30)
    if kind == "not finite" and noise.size:
        noise.flat[rng.integers(noise.size, size=2)] = np.inf, np.nan
    scale, shift = {
        "large mean": (1, offset if dtype.precision > 8 else 30),
        "constant": (0, 12345.678),
        "zero": (0, 0),
        "huge": (huge, 0),
        "tiny": (tiny, 0),
        "small": (2e-3, 0),
        "very small": (1e-6, 0),
        "mean 30": (1, 30),
        "mean 3000": (1, 3000),
    }.get(kind, (1, 0))
    return noise * scale + shift


def sample_inputs(
    graph: Graph, sizes: dict[str, int], rng: np.random.Generator, kind: str = "ordinary"
) -> list[Array]:
    """The data, meaning the inputs of highest rank, is of this kind; parameters stay ordinary."""
    rank = max((len(node.shape) for node in graph.inputs if node.dtype.is_float), default=0)
    eps = eps_inputs(graph)
    arrays = []
    for index, node in enumerate(graph.inputs):
        values: Array = np.asarray(rng.standard_normal(node.shape.resolve(sizes)))
        if not node.dtype.is_float:
            values = values > -0.5
        elif index in eps:
            values = np.array(1e-5)
        elif len(node.shape) == rank:
            values = _hard(kind, values, node.dtype, rng)
        arrays.append(np.array(values, node.dtype.dtype))
    return arrays


def _past(
    limit: int, dims: Sequence[Dim], symbol: str, sizes: dict[str, int]
) -> dict[str, int] | None:
    """Sizes at which the largest of `dims` that has this symbol just outgrows `limit`."""
    growing = [dim for dim in dims if symbol in symbols_of(dim)]
    if not growing:
        return None
    dim = max(growing, key=lambda dim: resolve(dim, sizes))
    others = resolve(dim, sizes | {symbol: 1})
    return sizes | {symbol: int((limit / others) ** (1 / symbols_of(dim).count(symbol))) + 3}


def _size_choices(graph: Graph) -> Iterator[tuple[dict[str, int], tuple[str, ...]]]:
    symbols = [source.symbol for source in graph.size_sources]
    small = {symbol: 3 + index % 3 for index, symbol in enumerate(symbols)}
    volumes = [node.shape.size for node in graph.nodes]
    plan, block = schedule(graph).plans[0], machine.BLOCK_BYTES // 4
    yield small, KINDS
    for symbol in symbols:
        yield small | {symbol: 0}, KINDS[:1]
        yield small | {symbol: 1}, KINDS[:2]
        lean = dict.fromkeys(symbols, 1)
        for sizes in (
            _past(block, volumes, symbol, small),
            _past(plan.row_limit, plan.rows, symbol, lean),
        ):
            if sizes and all(resolve(volume, sizes) <= _MOST_ELEMENTS for volume in volumes):
                yield sizes, KINDS[:2]


def sample_cases(graph: Graph, seed: int) -> Iterator[Case]:
    """Each symbol is also tried at 0, at 1, and past the edge of a block."""
    rng = np.random.default_rng(seed)
    for sizes, kinds in _size_choices(graph):
        for kind in kinds:
            label = ", ".join([f"{kind} input", *(f"{name}={n}" for name, n in sizes.items())])
            yield Case(label, sample_inputs(graph, sizes, rng, kind))
