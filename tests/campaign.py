"""Try to break the compiler: random graphs through every path, and damaged text through the parser.

    python tests/campaign.py graphs 0 20000
    python tests/campaign.py graphs 0 500 --target numba
    python tests/campaign.py text 0 10000

`test_campaign.py` runs a small slice of each.
"""

import argparse
import contextlib
import random
import re
import sys
import traceback
import warnings
from unittest import mock

import numpy as np
import onnx
import onnxruntime

import normc as nc
from normc.checking import samples
from normc.checking.conditioning import conditioning, distance, tolerance
from normc_codegen.schedule import scheduler
from normc_codegen.targets.numpy import emitter
from normc_ir.interpreter import evaluate
from normc_ir.text.parser import parse_type
from random_graphs import random_graph
from support import as_tuple

LAYOUTS = [
    np.asarray,
    lambda x: np.array(x, order="F"),
    lambda x: np.flip(np.flip(x).copy())[...] if x.ndim else x,
    lambda x: np.stack([x, x], -1)[..., 0],
    lambda x: x.astype(x.dtype.newbyteorder()) if x.dtype.kind == "f" else x,
]


@contextlib.contextmanager
def small_blocks(row_limit):
    """Makes small arrays take the paths of large ones: many blocks, cut rows, accumulators."""
    with (
        mock.patch.multiple(scheduler, ROW_LIMIT=row_limit, _NOT_WORTH_CUTTING=row_limit // 2 - 1),
        mock.patch.object(emitter, "BLOCK_BYTES", 32 * row_limit),
    ):
        yield


def derived(graph, seed):
    transforms = [
        None,
        nc.vjp,
        None,
        nc.jvp,
        None,
        lambda g: nc.vjp_pair(g)[seed // 14 % 2],
        lambda g: nc.vjp(nc.vjp(g)),
    ]
    transform = transforms[seed // 2 % len(transforms)]
    return transform(graph) if transform and len(graph.nodes) < 80 else graph


def check_layouts(kernel, arrays, rng):
    """Any layout gives the same bits, and so does writing over the inputs."""
    expected = [y.tobytes() for y in as_tuple(kernel(*arrays))]
    others = [LAYOUTS[rng.integers(len(LAYOUTS))](x) for x in arrays]
    results = as_tuple(kernel(*others))
    assert [y.tobytes() for y in results] == expected, "a layout changes the result"
    copies = list(map(np.array, arrays))
    free = {(x.shape, x.dtype): x for x in copies}
    out = tuple(free.pop((y.shape, y.dtype), None) for y in results)
    results = as_tuple(kernel(*copies, out=out if out[1:] else out[0]))
    assert [y.tobytes() for y in results] == expected, "out= changes the result"


def check_export(graph, arrays, exact):
    onnx.checker.check_model(model := nc.onnx.export(graph), full_check=True)
    if any(node.dtype == nc.bf16 for node in graph.nodes):  # onnxruntime takes no bfloat16 arrays
        results = as_tuple(nc.interpret(nc.onnx.load(model), *arrays))
    else:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        results = session.run(None, dict(zip(graph.input_names, arrays, strict=True)))
    # An export rounds after each op, in float32 wherever the graph is no wider.
    narrow = nc.f32 if any(node.dtype.precision in (8, 11, 24) for node in graph.nodes) else nc.f64

    def agrees(slacks):
        return all(
            np.all(
                np.minimum(distance(y, x), distance(y, x.astype(y.dtype)))
                <= np.maximum(*(tolerance(np.nan_to_num(x), t) for t in (node.dtype, narrow)))
                + slack
            )
            for y, x, node, slack in zip(results, exact, graph.outputs, slacks, strict=True)
        )

    assert agrees([0] * len(exact)) or any(map(agrees, conditioning(graph, arrays, 0, narrow))), (
        "the export disagrees"
    )


def check_bounds(graph, arrays, exact, rng):
    """The interpreter rounds too, hence the slack; the tests against mpmath have none."""
    radius = rng.choice([1e-6, 0.01, 0.5])
    boxes = [
        x
        if x.dtype == bool
        else nc.bounds.Box.around(x + radius * rng.uniform(-0.9, 0.9, x.shape), radius)
        for x in arrays
    ]
    for box, x in zip(as_tuple(nc.bounds.enclose(graph, *boxes)), exact, strict=True):
        slack = 1e-9 * (1 + abs(x))
        assert np.all((box.lo - slack <= x) & (x <= box.hi + slack) | ~np.isfinite(x)), (
            "a value escapes"
        )


def check_graph(seed, target="numpy"):
    # Numba's loops take whole vectors, then a short one, and only along axes that are long enough.
    long_axis = [None, 33, 64, None, 75][seed % 5] if target == "numba" else None
    graph, rng = derived(random_graph(seed, long_axis=long_axis), seed), np.random.default_rng(seed)
    parsed = nc.parse(str(graph))
    assert str(parsed) == str(graph), "the text changes"
    with small_blocks(8 if seed % 2 else 400):
        kernel = nc.compile(parsed, target)
        if target == "numba":
            limits = {"SERIAL_LIMIT": 40, "PARTS_LIMIT": 8, "CACHE_LIMIT": 4000}
            kernel.function.__globals__.update(limits)
        report = nc.check(kernel, seed=seed)
        assert report.ok, report
    arrays = samples.sample_inputs(graph, {"N": 4, "M": 3}, rng)
    check_layouts(kernel, arrays, rng)
    if target == "numpy":
        exact = [y.astype(float) for y in evaluate(graph, arrays, graph.outputs)]
        with np.errstate(all="ignore"):
            check_export(graph, arrays, exact)
            check_bounds(graph, arrays, exact, rng)


SCRAPS = [
    *'()[]{}:,=*"#%\\-\n\r\t\0 é\ud800',
    "0",
    "1",
    "-1",
    "9" * 30,
    "1e999",
    "nan",
    "N",
    "bool",
    "f64",
    "axes",
    "return",
    "input",
    "[]",
    "²",
    "٣",
]


def damaged(text, rng):
    words = re.findall(r"[\w%.]+|\W", text)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(words)), rng.choice(words)
        similar = rng.choice([w for w in words if w[0].isalpha() == words[at][0].isalpha()])
        words[at : at + rng.choice([0, 1, 1, 1, 3])] = [
            rng.choice([rng.choice(SCRAPS), other, similar, similar, " "])
        ]
    return "".join(words[: rng.choice([None] * 9 + [rng.randrange(len(words))])])


def check_text(seed, target="numpy"):
    """The only failure allowed is a ParseError that has a position in the text."""
    rng = random.Random(seed)
    graph = derived(random_graph(seed // 10), seed // 10)
    for _ in range(10):
        for read, text in (nc.parse, str(graph)), (parse_type, str(rng.choice(graph.nodes).type)):
            text = damaged(text, rng)
            try:
                result = read(text)
            except nc.ParseError as error:
                assert 1 <= error.column <= len(text.split("\n")[error.line - 1]) + 1
            else:
                assert str(read(str(result))) == str(result)
                if read is nc.parse:
                    nc.compile(result, target)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["graphs", "text"])
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--target", default="numpy")
    options = parser.parse_args()
    if options.end <= options.first:
        parser.error(f"end must be above first, got {options.end} and {options.first}")
    warnings.simplefilter("error", RuntimeWarning)
    failures = 0
    for seed in range(options.first, options.end):
        try:
            {"graphs": check_graph, "text": check_text}[options.what](seed, options.target)
        except Exception as error:
            failures += 1
            print(f"seed {seed}:", *traceback.format_exception(error)[-2:], flush=True)
    print(f"{options.end - options.first - failures} passed, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
