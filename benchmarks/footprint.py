"""Scratch memory beyond the outputs, and the time to trace and compile."""

import time
import tracemalloc

import numpy as np

import cases
import normc as nc

CASES = [
    *cases.FORWARD,
    *cases.VARIED,
    *cases.TRAINING,
    cases.Case("layer", (2_000_000, 16), training=True),
    cases.Case("layer", (2_000_000, 16)),
    cases.Case("layer", (2, 2**24)),
    cases.Case("batch train", (512, 64, 28, 28), "float16"),
]


def scratch_megabytes(function, *arrays, **options):
    function(*arrays, **options)
    tracemalloc.start()
    results = function(*arrays, **options)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del results
    return (peak - kept) / 1e6


def main():
    print("| Case | Trace and compile, ms | Scratch, MB | In place | Redone in float64 |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for case in CASES:
        start = time.perf_counter()
        kernel = nc.compile(nc.vjp(case.graph()) if case.training else case.graph())
        milliseconds = (time.perf_counter() - start) * 1e3
        x, *others = *case.inputs().values(), *(case.cotangents() if case.training else ())
        huge = x * np.float32(1e30) if x.dtype == np.float32 else x
        out = (x, *[None] * extra) if (extra := len(kernel.graph.outputs) - 1) else x
        figures = [
            milliseconds,
            scratch_megabytes(kernel, x, *others),
            scratch_megabytes(kernel, x, *others, out=out),
            scratch_megabytes(kernel, huge, *others),
        ]
        cells = " | ".join(f"{figure:.1f}" for figure in figures)
        print(f"| {case}{', vjp' * case.training} | {cells} |")


if __name__ == "__main__":
    main()
