"""One program, end to end: traced, printed, emitted, cross-checked and timed."""

import numpy as np

import normc as nc
from normc.checking.timing import seconds_per_call


def add_layer_norm(x, residual, gamma, beta):
    h = x + residual
    centered = h - np.mean(h, axis=-1, keepdims=True)
    variance = np.mean(centered**2, axis=-1, keepdims=True)
    return centered / np.sqrt(variance + 1e-5) * gamma + beta


def main():
    rows, width = nc.f32["N", 768], nc.f32[768]
    graph = nc.trace(add_layer_norm, rows, rows, width, width)
    print(f"== The traced graph\n\n{graph}\n")

    kernel = nc.compile(graph)
    print(f"== The emitted file, without its helpers\n\n{kernel.source.split('# The helpers')[0]}")

    report = nc.check(kernel)
    print(f"== The cross-check\n\n{report}\n")

    print("== Time, against the same function in plain NumPy\n")
    jitted = nc.jit(add_layer_norm)  # machine code, where llvmlite is installed
    rng = np.random.default_rng(0)
    for count in (1, 512, 8192):
        shapes = (count, 768), (count, 768), (768,), (768,)
        arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
        plain, emitted, fast = (
            seconds_per_call(f, *arrays) for f in (add_layer_norm, kernel, jitted)
        )
        ratios = f"the emitted file {plain / emitted:4.1f}x, nc.jit {plain / fast:4.1f}x"
        print(f"{count:5} rows: {plain * 1e6:8.1f} us; {ratios}")
    return report.ok


if __name__ == "__main__":
    raise SystemExit(not main())
