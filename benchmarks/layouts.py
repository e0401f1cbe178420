"""A plain call on a slice or a permuted array, against one on the same data in C order."""

import statistics

import numpy as np

import contestants
from cases import Case
from normc.checking.timing import seconds_per_call


def in_wider_array(x):
    """As Q is in QKV."""
    return np.concatenate([x, x, x], -1)[..., x.shape[-1] : 2 * x.shape[-1]]


LAYOUTS = {
    "slice": in_wider_array,
    "Fortran order": np.asfortranarray,
    "channels last": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1),
    "every other column": lambda x: np.repeat(x, 2, -1)[..., ::2],
}
ROWS = [
    Case("layer", (600, 640)),
    Case("rms", (2048, 1024)),
    Case("layer", (900, 1000)),
    Case("rms", (12000, 128)),
    Case("layer", (8, 300, 384)),
    Case("layer", (3000, 5120)),
    Case("batch train", (3000, 384)),
    Case("add + rms", (1000, 2048)),
]
IMAGES = [
    Case("group", (4, 256, 32, 32)),
    Case("instance", (8, 64, 56, 56)),
    Case("batch train", (16, 96, 28, 28)),
    Case("batch eval", (16, 96, 28, 28)),
]


def ratio(case, layout):
    call = contestants.direct(case)
    arguments = [layout(x) if np.shape(x) == case.shape else x for x in call.args]
    for got, expected in zip(
        *map(contestants.as_list, (call.func(*arguments), call())), strict=True
    ):
        np.testing.assert_allclose(got, expected, atol=1e-4)
    return statistics.median(
        seconds_per_call(call, budget=0.05) / seconds_per_call(call.func, *arguments, budget=0.05)
        for _ in range(5)
    )


def main():
    print("| Layout | Geometric mean | Worst | Each case |\n| --- | ---: | ---: | --- |")
    for name, layout in LAYOUTS.items():
        chosen = IMAGES if name == "channels last" else ROWS
        ratios = [ratio(case, layout) for case in chosen]
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(
            f"| {name} | {statistics.geometric_mean(ratios):.2f}x | {min(ratios):.2f}x | {each} |"
        )


if __name__ == "__main__":
    main()
