"""Try to break the compiler with random graphs, random programs and damaged text.

    python tests/campaign.py graphs 0 20000 --target native
    python tests/campaign.py programs 0 2000 --target native --processor avx2
    python tests/campaign.py text 0 10000

Graphs are small, use every op, and are compared with the interpreter. Most have shrunken blocks.
Programs have real sizes and the shipped constants, and are compared with float64 NumPy and torch.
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

import normc as nc
from guard_pages import guarded
from normc.checking import samples
from normc.checking.conditioning import conditioning, distance, tolerance
from normc_codegen import machine
from normc_codegen.targets.native import compiler
from normc_ir.interpreter import evaluate
from normc_ir.text.parser import parse_type
from random_graphs import random_graph
from random_programs import random_program
from support import as_tuple, double

# These keep the order of the dimensions in memory.
LAYOUTS = [
    np.asarray,
    lambda x: np.flip(np.flip(x).copy())[...] if x.ndim else x,
    lambda x: np.stack([x, x], -1)[..., 0],
    lambda x: np.concatenate([x, x], -1)[..., : x.shape[-1]] if x.ndim else x,
    lambda x: x.astype(x.dtype.newbyteorder()) if x.dtype.kind == "f" else x,
]
PROCESSORS = {
    "avx2": ("haswell", "+avx2,+fma,+f16c"),
    "baseline": ("x86-64", ""),
}


def in_any_layout(x, rng):
    order = rng.permutation(x.ndim) if rng.random() < 0.5 else np.arange(x.ndim)
    layout = LAYOUTS[rng.integers(len(LAYOUTS) - 1)]
    return layout(np.array(x.transpose(order), order="C")).transpose(np.argsort(order))


def small_blocks(row_limit):
    """Makes small arrays take the paths of large ones: many blocks, cut rows, accumulators."""
    return mock.patch.multiple(
        machine,
        ROW_LIMIT=row_limit,
        UNCUT=row_limit // 2 - 1,
        BLOCK_BYTES=32 * row_limit,
        STRIP=2,
        SHARED_FROM=row_limit,
        SMALLEST_BLOCK=row_limit,
        TERMS_PER_PART=1,
        TILE=4 * row_limit,
        TILED_ROW=row_limit,
        BYPASS_BYTES=4000,
        LONGEST_FUNCTION=row_limit * 4,
    )


def built_for(processor):
    """Kernels made meanwhile use only the instructions of an older x86 processor."""
    if processor == "host":
        return contextlib.nullcontext()
    older = machine.Processor(compiler.host().triple, *PROCESSORS[processor])
    return mock.patch.object(compiler, "host", lambda: older)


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
    """Any layout gives the result. Writing over inputs, or beside guard pages, gives its bits."""
    expected = as_tuple(kernel(*arrays))

    def is_same(results):
        return [y.tobytes() for y in as_tuple(results)] == [y.tobytes() for y in expected]

    others = [in_any_layout(x, rng) for x in arrays]
    if kernel.target == "numpy":
        others = [LAYOUTS[rng.integers(len(LAYOUTS))](x) for x in others]
    if kernel.target == "numpy" and not any(x.ndim == 2 and np.isfortran(x) for x in others):
        assert is_same(kernel(*others)), "a layout changes the result"
    else:  # the work follows the layout, and with it the order of each sum
        exact = evaluate(kernel.graph, arrays, kernel.graph.outputs)
        assert agrees(kernel.graph, arrays, as_tuple(kernel(*others)), exact), "a layout is misread"
    copies = list(map(np.array, arrays))
    free = {(x.shape, x.dtype): x for x in copies}
    out = tuple(free.pop((y.shape, y.dtype), None) for y in expected)
    assert is_same(kernel(*copies, out=out if out[1:] else out[0])), "out= changes the result"
    for at_end in True, False:
        out = tuple(guarded(np.zeros_like(y), at_end) for y in expected)
        results = kernel(*(guarded(x, at_end) for x in arrays), out=out if out[1:] else out[0])
        assert is_same(results), "guard pages change the result"


@np.errstate(all="ignore")
def agrees(graph, arrays, results, exact, work=None):
    """Within the contract, and what rounding in `work` explains."""
    work = work or (nc.f64 if nc.f64 in graph.precisions else nc.f32)
    exact = [np.asarray(x, np.float64) for x in exact]

    def is_within(slacks):
        return all(
            y.shape == x.shape
            and np.all(
                np.minimum(distance(y, x), distance(y, x.astype(y.dtype)))
                <= np.maximum(*(tolerance(np.nan_to_num(x), t) for t in (dtype, work))) + slack
            )
            for y, x, dtype, slack in zip(results, exact, graph.precisions, slacks, strict=True)
        )

    return is_within([0] * len(exact)) or any(map(is_within, conditioning(graph, arrays, 0, work)))


def check_export(graph, arrays, exact):
    import onnx
    import onnxruntime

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
    assert agrees(graph, arrays, results, exact, narrow), "the export disagrees"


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
    # Loops take whole vectors, then a short one, and only along axes that are long enough.
    long_axis = [None, 33, 64, None, 75][seed % 5] if target == "native" else None
    graph, rng = derived(random_graph(seed, long_axis=long_axis), seed), np.random.default_rng(seed)
    parsed = nc.parse(str(graph))
    assert str(parsed) == str(graph), "the text changes"
    arrays = samples.sample_inputs(graph, {"N": 4, "M": 3}, rng)
    with contextlib.nullcontext() if seed % 11 == 0 else small_blocks(8 if seed % 2 else 400):
        kernel = nc.compile(parsed, target)
        if target == "native" and seed % 13:  # spares compiling it first without float64
            kernel.function.has_fallback = True
        report = nc.check(kernel, seed=seed)
        assert report.ok, report
        if target == "numpy" or seed % 3 == 0:  # each layout takes another compilation
            check_layouts(kernel, arrays, rng)
    if target == "numpy":
        exact = [y.astype(float) for y in evaluate(graph, arrays, graph.outputs)]
        with np.errstate(all="ignore"):
            check_export(graph, arrays, exact)
            check_bounds(graph, arrays, exact, rng)


def torch_gradients(formula, arrays, cotangents):
    import torch

    inputs = [double(x).requires_grad_() for x in arrays]
    outputs = formula(torch, *inputs)
    total = sum((y * double(seed)).sum() for y, seed in zip(outputs, cotangents, strict=True))
    return [x.numpy(force=True) for x in torch.autograd.grad(total, inputs, materialize_grads=True)]


def check_program(seed, target="numpy"):
    """Odd seeds check a gradient, and need torch."""
    formula, arrays, graph = random_program(seed)
    rng, exact = np.random.default_rng(seed), formula(np, *(x.astype(np.float64) for x in arrays))
    if seed % 2:
        cotangents = [np.asarray(rng.standard_normal(y.shape), arrays[0].dtype) for y in exact]
        exact = torch_gradients(formula, arrays, cotangents)
        graph, arrays = nc.vjp(graph), arrays + cotangents
    kernel, outs = nc.compile(graph, target), [None] * len(exact)
    if seed % 3 == 0:
        arrays = [in_any_layout(x, rng) for x in arrays]
    elif seed % 3 == 1:
        at_end = seed % 5 > 0
        arrays = [guarded(x, at_end) for x in arrays]
        outs = [guarded(np.zeros(y.shape, arrays[0].dtype), at_end) for y in exact]
    results = as_tuple(kernel(*arrays, out=tuple(outs) if outs[1:] else outs[0]))
    assert agrees(graph, arrays, results, exact), "it disagrees with float64"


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


CHECKS = {"graphs": check_graph, "programs": check_program, "text": check_text}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=CHECKS)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--target", default="numpy")
    parser.add_argument("--step", type=int, default=1)
    parser.add_argument("--processor", choices=["host", *PROCESSORS], default="host")
    options = parser.parse_args()
    if options.end <= options.first:
        parser.error(f"end must be above first, got {options.end} and {options.first}")
    warnings.simplefilter("error", RuntimeWarning)
    failures, seeds = 0, range(options.first, options.end, options.step)
    for seed in seeds:
        try:
            with built_for(options.processor):
                CHECKS[options.what](seed, options.target)
        except Exception as error:
            failures += 1
            print(f"seed {seed}:", traceback.format_exception_only(error)[0][:2000], flush=True)
    print(f"{len(seeds) - failures} passed, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
