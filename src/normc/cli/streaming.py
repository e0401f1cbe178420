"""Run a kernel from memory-mapped arrays to a .npy file, in bounded memory."""

import itertools
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from normc.cli.array_files import storable
from normc.cli.program import Program
from normc.files import replacing
from normc.jit.kernel import Kernel
from normc_codegen.schedule.independence import independent_symbols
from normc_ir.core.layout import blocks
from normc_ir.core.sizes import Shape
from normc_ir.core.types import Array
from normc_ir.interpreter import bind_shapes

_PIECE = 2**22  # elements
_BAR = 40


def _with_progress(pieces: list[Any]) -> Iterator[Any]:
    shown = sys.stderr.isatty()
    try:
        for done, piece in enumerate(pieces):
            if shown:
                bar = "#" * (_BAR * done // len(pieces))
                print(
                    f"\r[{bar:{_BAR}}] {done / len(pieces):4.0%}",
                    end="",
                    file=sys.stderr,
                    flush=True,
                )
            yield piece
    finally:
        if shown:
            print(f"\r{'':{_BAR + 7}}\r", end="", file=sys.stderr, flush=True)


def _reserve(file: Any, size: int) -> None:
    """A full disk is an error here, but would be a crash when a mapped page is written."""
    if size and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)


def _ready(value: Array, convert: Callable[[Array], Array], folder: Path, files: ExitStack) -> Any:
    """A kernel would copy an array of another order or type in memory; a large one goes to disk."""
    dtype = convert(value.flat[:0]).dtype.newbyteorder("=")
    if value.size <= 2 * _PIECE or (value.flags.c_contiguous and value.dtype == dtype):
        return convert(value)
    file = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    _reserve(file, value.size * dtype.itemsize)
    copy = np.memmap(file, dtype, "r+", shape=value.shape)
    for piece in blocks(value.shape, _PIECE):
        copy[piece] = convert(value[piece])
    return np.asarray(copy)


def stream(kernel: Kernel, program: Program, path: str) -> None:
    graph, (output,) = kernel.graph, kernel.graph.outputs
    pairs = zip(program.values(), graph.inputs, strict=True)
    converters = {name: partial(program.as_input, name) for name in graph.input_names}
    values = [
        x if isinstance(x, np.ndarray) else np.asarray(x, node.dtype.dtype) for x, node in pairs
    ]
    sizes = bind_shapes(graph, [np.shape(value) for value in values])
    free = independent_symbols(graph)
    # Pieces cut the output's leading axes, so that each is one stretch of the file.
    cut = [str(dim) for dim in itertools.takewhile(free.__contains__, output.shape)]
    extent = tuple(sizes[symbol] for symbol in cut)
    row = max(np.size(value) for value in values) // max(math.prod(extent), 1)

    def piece_of(array: Any, shape: Shape, piece: tuple[slice, ...]) -> Any:
        along = dict(zip(cut, piece, strict=True))
        return (
            array[tuple(along.get(str(dim), slice(None)) for dim in shape)]
            if any(dim in cut for dim in shape)
            else array
        )

    with replacing(path) as temporary:
        dtype = storable(np.empty(0, output.dtype.dtype)).dtype
        result = np.lib.format.open_memmap(temporary, "w+", dtype, output.shape.resolve(sizes))
        with open(temporary, "r+b") as file:
            _reserve(file, temporary.stat().st_size)
        for piece in _with_progress(list(blocks(extent, _PIECE // max(row, 1)))):
            with ExitStack() as files:
                pairs = zip(values, graph.inputs, strict=True)
                inputs = [
                    _ready(
                        piece_of(x, node.shape, piece),
                        converters[str(node.name)],
                        temporary.parent,
                        files,
                    )
                    for x, node in pairs
                ]
                out = piece_of(result, output.shape, piece)
                if dtype == output.dtype.dtype:
                    kernel(*inputs, out=out)
                else:
                    out[...] = kernel(*inputs)
        result.flush()
