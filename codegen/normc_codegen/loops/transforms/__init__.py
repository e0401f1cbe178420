"""Transforms from program to program. Each keeps the meaning, up to the order of a sum's terms."""

from collections.abc import Callable
from functools import partial

from normc_codegen.loops.statements import Program
from normc_codegen.loops.transforms.jam import jam_rows
from normc_codegen.loops.transforms.join import join_loops
from normc_codegen.loops.transforms.memory import bypass_cache, reuse_scratch
from normc_codegen.loops.transforms.prefetch import prefetch
from normc_codegen.loops.transforms.read_ahead import read_ahead
from normc_codegen.loops.transforms.runs import sum_in_runs
from normc_codegen.loops.transforms.tile import tile_rows
from normc_codegen.loops.transforms.vectorize import vectorize
from normc_codegen.loops.verifier import verify


def optimize(program: Program, vector_bytes: int, bypasses_cache: bool = False) -> Program:
    """Run each transform, and verify what it made."""
    transforms: dict[str, Callable[[Program], Program]] = {
        "tiling": tile_rows,
        "joining": join_loops,
        "reading ahead": read_ahead,
        "jamming": jam_rows,
        "summing in runs": partial(sum_in_runs, vector_bytes=vector_bytes),
        "prefetching": prefetch,
        "vectorizing": partial(vectorize, vector_bytes=vector_bytes),
        "reusing scratch": reuse_scratch,
    }
    if bypasses_cache:
        transforms["bypassing the cache"] = bypass_cache
    verify(program, "lowering")
    for name, transform in transforms.items():
        before, program = program, transform(program)
        if program.body != before.body:
            verify(program, name)
    return program
