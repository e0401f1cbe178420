"""Draw docs/native.png from the native target's tables of docs/benchmarks.md."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def ratios(heading):
    section = (DOCS / "benchmarks.md").read_text(encoding="utf-8").split(heading)[1].split("\n#")[0]
    return dict(re.findall(r"^\| ([^|]*) \|[\d,. |]* ([\d.]+)x \|", section, re.MULTILINE))


def main():
    figure = Figure(figsize=(7.5, 11), layout="constrained")
    axes = figure.subplots()
    for offset, title in (-0.2, "One core"), (0.2, "Two cores"):
        table = ratios(f"### {title}")
        axes.barh(
            np.arange(len(table)) + offset, list(map(float, table.values())), 0.4, label=title
        )
    axes.set_yticks(range(len(table)), list(table), fontsize=8)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Speed of a native kernel over the fastest of four peers")
    axes.legend()
    figure.savefig(DOCS / "native.png", dpi=90)


if __name__ == "__main__":
    main()
