"""Every way to call normc, as a multiple of the textbook formula's speed; then start-up times."""

import functools
import os
import runpy
import subprocess
import sys
import tempfile

import dask.array as da
import numpy as np

import normc as nc
import normc.torch
from cases import Case
from normc.bounds import Box
from normc.checking.timing import seconds_per_call
from normc.interop.torch.kernels import as_tensor

LAYERS = {
    "layer": lambda shape: nc.layers.LayerNorm(shape[-1]),
    "rms": lambda shape: nc.layers.RMSNorm(shape[-1]),
    "group": lambda shape: nc.layers.GroupNorm(32, shape[1]),
    "group, channels last": lambda shape: nc.layers.GroupNorm(32, shape[-1], channel_axis=-1),
    "instance": lambda shape: nc.layers.InstanceNorm(shape[1], affine=True),
    "batch train": lambda shape: nc.layers.BatchNorm(shape[1]),
    "batch train, channels last": lambda shape: nc.layers.BatchNorm(shape[-1], channel_axis=-1),
    "batch eval": lambda shape: nc.layers.BatchNorm(shape[1]).eval(),
}
LAYOUTS = {
    "": lambda x: x,
    "strided": lambda x: np.concatenate([x, x], -1)[..., : x.shape[-1]],
    "Fortran order": np.asfortranarray,
}
CASES = [
    (Case("rms", (1, 640)), ""),
    (Case("layer", (1, 1280)), ""),
    (Case("rms", (7, 320)), ""),
    (Case("layer", (3, 77, 512)), ""),
    (Case("layer", (100_000, 6)), ""),
    (Case("rms", (3, 1_500_000)), ""),
    (Case("layer", (100_000, 2560)), ""),
    (Case("layer", (900, 1000), "float64"), ""),
    (Case("rms", (900, 1000), "float16"), ""),
    (Case("rms", (900, 1000), "bfloat16"), ""),
    (Case("rms", (900, 1000)), "strided"),
    (Case("layer", (900, 1000)), "Fortran order"),
    (Case("group", (1, 96, 7, 7)), ""),
    (Case("group", (1, 128, 300, 300)), ""),
    (Case("group, channels last", (3, 30, 30, 96)), ""),
    (Case("instance", (500, 48, 3, 3)), ""),
    (Case("batch train", (16, 24)), ""),
    (Case("batch train", (300, 100, 1, 1)), ""),
    (Case("batch train, channels last", (9, 120, 120, 3)), ""),
    (Case("batch eval", (1, 96, 7, 7)), ""),
    (Case("batch eval", (9, 40, 100, 100)), ""),
]
COLUMNS = ["direct", "jit", "kernel", "layer", "torch", "Dask", "file", "NumPy kernel", "NumPy jit"]


def calls(case, layout, folder):
    """The textbook formula, then a call for each column."""
    x, *rest = case.inputs().values()
    x, program = LAYOUTS[layout](x), case.program
    groups = [program.options["groups"]] if "groups" in program.options else []
    options = {key: value for key, value in program.options.items() if key != "groups"}
    kernel = nc.compile(case.graph(), "native")
    kernel.save(path := os.path.join(folder, "emitted.py"))

    def through(function, data=x, convert=np.asarray):
        return functools.partial(function, data, *groups, *map(convert, rest), **options)

    on_dask = through(program.function, da.from_array(x, name=False))()
    return [
        functools.partial(program.textbook, np, x, *rest),
        through(program.function),
        through(nc.jit(program.function)),
        functools.partial(kernel, x, *rest),
        functools.partial(LAYERS[case.name](x.shape), x),
        through(nc.torch.function(program.function), as_tensor(x), as_tensor),
        on_dask.persist if x.size > 2**22 else None,  # Dask is not meant for small arrays
        functools.partial(runpy.run_path(path)[kernel.name], x, *rest),
        functools.partial(nc.compile(case.graph()), x, *rest),
        through(nc.jit(program.function, target="numpy")),
    ]


def interfaces(only):
    print(
        f"| Case | Textbook, µs | {' | '.join(COLUMNS)} |\n| --- |{' ---: |' * (len(COLUMNS) + 1)}"
    )
    with tempfile.TemporaryDirectory() as folder:
        for case, layout in CASES:
            if only in str(case):
                textbook, *ours = (
                    call and seconds_per_call(call, budget=0.1)
                    for call in calls(case, layout, folder)
                )
                ratios = " | ".join(
                    f"{textbook / seconds:.1f}x" if seconds else "" for seconds in ours
                )
                print(f"| {case} {layout}".rstrip(), f"| {textbook * 1e6:,.0f} | {ratios} |")


def start_up():
    def python(*arguments):
        return functools.partial(
            subprocess.run, [sys.executable, *arguments], check=True, capture_output=True
        )

    x = np.random.default_rng(0).standard_normal(768)
    timed = {
        "`import numpy`, in a new process": python("-c", "import numpy"),
        "`import normc`, in a new process": python("-c", "import normc"),
        "`normc emit layer_norm`": python("-m", "normc", "emit", "layer_norm", "x=f32[N,768]"),
        "`bounds.layer_norm` on one row of 768": lambda: nc.bounds.layer_norm(
            Box.around(x, 0.1), x, x, x
        ),
    }
    print("| Step | ms |\n| --- | ---: |")
    for title, call in timed.items():
        print(f"| {title} | {seconds_per_call(call) * 1e3:.0f} |")


if __name__ == "__main__":
    interfaces("".join(sys.argv[1:]))
    print()
    start_up()
