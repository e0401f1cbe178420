"""Time normc beside its peers, as a Markdown table. The method is in docs/benchmarks.md."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass

import numpy as np

import cases
import onednn
from contestants import CONTESTANTS, as_list, reference
from normc.checking.timing import seconds_per_call


@dataclass(frozen=True)
class Suite:
    cases: list
    contestants: list
    ratios: list  # each is (ours, the peers whose fastest it is compared with)


_NUMPY = (
    ["textbook", "torch", "kernel", "direct"],
    [("kernel", ["textbook"]), ("kernel", ["torch"]), ("direct", ["textbook"])],
)
_PEERS = ["torch", "torch.compile", "JAX", "onnxruntime"]
_CUSTOM = [*_PEERS[:3], "kernel", "native"], [("kernel", ["torch"]), ("native", _PEERS[:3])]
SUITES = {
    "native": Suite(
        cases.FORWARD + cases.VARIED + cases.FURTHER,
        [*_PEERS, "oneDNN", "copy", "native", "plain call"],
        [("native", _PEERS), ("native", [*_PEERS, "oneDNN"]), ("plain call", _PEERS)],
    ),
    "native-training": Suite(
        cases.TRAINING + cases.FURTHER_TRAINING,
        [*_PEERS[:3], "native", "native pair"],
        [("native", _PEERS[:3]), ("native pair", _PEERS[:3])],
    ),
    "custom": Suite(cases.CUSTOM, *_CUSTOM),
    "custom-training": Suite(cases.CUSTOM_TRAINING, *_CUSTOM),
    "numpy": Suite(cases.FORWARD, *_NUMPY),
    "numpy-varied": Suite(cases.VARIED, *_NUMPY),
    "numpy-training": Suite(
        cases.TRAINING,
        ["torch", "kernel", "saved pair"],
        [("kernel", ["torch"]), ("saved pair", ["torch"])],
    ),
}


def as_arrays(results):
    return [
        np.asarray(y.detach() if hasattr(y, "detach") else y, np.float64) for y in as_list(results)
    ]


def check_results(case, results):
    """A loose check, the same for all: it finds a wrong formula, not a peer's rounding."""
    tolerance = 1e-3 if case.dtype in ("float32", "float64") else 1e-1
    for got, expected in zip(as_arrays(results), as_arrays(reference(case)), strict=True):
        error = np.abs(got - expected).max()
        assert error <= tolerance * (1 + np.abs(expected).max()), f"{case}: off by {error}"


def measure(contestant, chosen):
    """Runs in the contestant's own process."""
    times = {}
    for case in chosen:
        call = CONTESTANTS[contestant](case)
        if call is None:
            times[str(case)] = math.inf
            continue
        if contestant != "copy":
            check_results(case, call())
        times[str(case)] = seconds_per_call(call)
    return times


def in_own_process(contestant, options):
    settings = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(options.cores))
    if contestant == "oneDNN" and onednn.LIBRARY:  # it may need the C++ library that came with it
        settings["LD_LIBRARY_PATH"] = os.path.dirname(onednn.LIBRARY)
    result = subprocess.run(
        [sys.executable, __file__, options.suite, "--only", options.only, "--worker", contestant],
        env=os.environ | settings,
        preexec_fn=lambda: os.sched_setaffinity(
            0, sorted(os.sched_getaffinity(0))[-options.cores :]
        ),
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(result.stdout.splitlines()[-1])


def print_table(suite, chosen, times):
    def row(*cells):
        print("| " + " | ".join(cells) + " |")

    def microseconds(seconds):
        return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}" if seconds < math.inf else ""

    titles = [
        f"{ours} vs " + (f"best of {len(peers)}" if peers[1:] else peers[0])
        for ours, peers in suite.ratios
    ]
    row("Case (times in µs)", *suite.contestants, *titles)
    row("---", *["---:"] * (len(suite.contestants) + len(titles)))
    table = []
    for case in map(str, chosen):
        ratios = [
            min(times[peer][case] for peer in peers) / times[ours][case]
            for ours, peers in suite.ratios
        ]
        table.append(ratios)
        row(
            case,
            *(microseconds(times[name][case]) for name in suite.contestants),
            *(f"{r:.2f}x" for r in ratios),
        )
    for title, summary in ("Geometric mean", statistics.geometric_mean), ("Worst", min):
        cells = (f"**{summary(column):.2f}x**" for column in zip(*table, strict=True))
        row(f"**{title}**", *[""] * len(suite.contestants), *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument(
        "--rounds", type=int, default=3, help="each time is the median of the rounds"
    )
    parser.add_argument("--only", default="", help="only the cases whose name holds this text")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    suite = SUITES[options.suite]
    chosen = [case for case in suite.cases if options.only in str(case)]
    if options.worker:
        print(json.dumps(measure(options.worker, chosen)))
        return
    rounds = [
        {name: in_own_process(name, options) for name in suite.contestants}
        for _ in range(options.rounds)
    ]
    times = {
        name: {case: statistics.median(r[name][case] for r in rounds) for case in rounds[0][name]}
        for name in suite.contestants
    }
    print_table(suite, chosen, times)


if __name__ == "__main__":
    main()
