"""`nc.check` fails wrong kernels, passes right ones, and takes saved files."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import normc as nc
from normc.checking.repetition import Repetition, can_repeat
from normc.checking.samples import sample_inputs
from normc_ir.interpreter import evaluate
from random_graphs import random_graph
from support import normal

SCALAR = nc.f32[()]


@pytest.fixture(params=["N", 6], ids=["symbolic", "literal"])
def rows(request):
    return nc.f32[request.param, 64]


def assert_tells_apart(right, wrong, *types):
    """The two programs differ in one flaw, so nothing else can be what fails."""
    graph = nc.trace(right, *types)
    assert (report := nc.check(nc.compile(graph))).ok, report
    report = nc.check(nc.compile(nc.trace(wrong, *types)), against=graph)
    assert not report.ok and not report.faults, report


def rms(x, eps=1e-5):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)


@pytest.mark.parametrize("fixed", [0, 1e-12, 1e-6, 1e-5])
@pytest.mark.parametrize("norm", [rms, lambda x, eps: nc.layer_norm(x, eps=eps)])
def test_an_ignored_eps(norm, fixed, rows):
    assert_tells_apart(norm, lambda x, eps: norm(x, fixed), rows, SCALAR)


def test_two_swapped_eps(rows):
    def norms(x, a, b):
        return nc.rms_norm(x, eps=a), nc.layer_norm(x, eps=b)

    assert_tells_apart(norms, lambda x, a, b: norms(x, b, a), rows, SCALAR, SCALAR)


@pytest.mark.parametrize("flaw", [0, 1.001])
@pytest.mark.parametrize("size", [1e-6, 1e-20])
def test_a_wrong_small_output(size, flaw, rows):
    assert_tells_apart(
        lambda x: (rms(x), rms(x) * size), lambda x: (rms(x), rms(x) * (size * flaw)), rows
    )


def test_a_zeroed_small_column():
    def scaled(first):
        return lambda x: rms(x) * np.float32([first] + [1] * 63)

    assert_tells_apart(scaled(1e-7), scaled(0), nc.f32["N", 64])


@pytest.mark.parametrize(("low", "high"), [(-6, 6), (-np.inf, 7.5), (-7.5, np.inf)])
def test_a_clipped_result(low, high, rows):
    assert_tells_apart(nc.layer_norm, lambda x: np.clip(nc.layer_norm(x), low, high), rows)


@pytest.mark.parametrize("shape", [("N", "D"), ("N", 4), (5000, 4)])
def test_a_clipped_batch_norm(shape):
    norm = nc.batch_norm_train
    assert_tells_apart(norm, lambda x: np.clip(norm(x), -50, 50), nc.f32[shape])


@pytest.mark.parametrize(
    "flaw", [lambda g: np.clip(g, -6, 6), lambda g: np.where(abs(g) < 1e-5, 0, g)]
)
def test_a_parameter_that_must_be_ordinary(flaw, rows):
    assert_tells_apart(lambda x, g: rms(x) * g, lambda x, g: rms(x) * flaw(g), rows, nc.f32[64])


@pytest.mark.parametrize(
    ("shape", "axis", "first"),
    [
        (("N", 768), 0, 1000),
        (("N", 768), 0, 10_000),
        (("N", 8192), 0, 1000),
        (("N", 16), 0, 65_536),
        (("B", "T", 768), 1, 2048),
        ((1001, 32), 0, 1000),
    ],
)
def test_zeroed_late_rows(shape, axis, first):
    kernel = nc.compile(nc.trace(nc.rms_norm, nc.f32[shape]))

    def forgetful(x):
        y = kernel(x)
        y.swapaxes(0, axis)[first:] = 0
        return y

    (worst,) = nc.check(forgetful, against=kernel).outputs
    assert not worst.ok and worst.got == 0 and worst.index[axis] >= first


def test_late_rows_left_out_of_a_total():
    kernel = nc.compile(nc.trace(lambda x: rms(x).sum(0), nc.f32["N", 768]))
    assert nc.check(kernel).ok
    assert not nc.check(lambda x: kernel(x[:4096]), against=kernel).ok


@pytest.mark.parametrize("axis", [-1, None])
@pytest.mark.parametrize(
    ("dtype", "is_valid"),
    [
        (nc.bool_, lambda mask: mask),
        (nc.bool_, lambda mask: ~mask),
        (nc.f32, lambda mask: mask == 1),
        (nc.f32, lambda mask: mask != 0),
        (nc.f32, lambda mask: np.arange(64) < 60),
    ],
)
def test_masking_by_multiplication(dtype, is_valid, axis, rows):
    """Only the statistic leaks, so a mask that is all false shows nothing."""

    def norm(hide):
        def program(x, mask):
            valid = is_valid(mask)
            square = np.mean(hide(valid, x) ** 2, axis, keepdims=True)
            return np.where(valid, x / np.sqrt(square + 1e-5), 0)

        return program

    right, wrong = norm(lambda valid, x: np.where(valid, x, 0)), norm(np.multiply)
    assert_tells_apart(right, wrong, rows, dtype[64])


@pytest.mark.parametrize(
    ("wide", "narrow"), [(nc.f32, nc.f16), (nc.f32, nc.bf16), (nc.f64, nc.f32)]
)
@pytest.mark.parametrize(
    "program",
    [
        lambda x, g, cast: cast(rms(x)) * g,
        lambda x, g, cast: rms(cast(x * g)),
        lambda x, g, cast: cast(x * g).sum(-1),
        lambda x, g, cast: x * cast(1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)),
    ],
)
def test_a_dropped_cast(program, wide, narrow, rows):
    assert_tells_apart(
        lambda x, g: program(x, g, lambda y: y.astype(narrow).astype(wide)),
        lambda x, g: program(x, g, lambda y: y),
        wide[rows.shape],
        wide[64],
    )


@pytest.mark.parametrize("half", [nc.f16, nc.bf16])
def test_a_dropped_cast_to_the_type_of_the_output(half, rows):
    assert_tells_apart(
        lambda x, g: rms(x.astype(nc.f32)).astype(half) * g,
        lambda x, g: (rms(x.astype(nc.f32)) * g).astype(half),
        half[rows.shape],
        half[64],
    )


def test_one_period_gives_the_reference_for_all():
    repetition, tried = Repetition("N", 3), 0
    for seed in range(150):
        graph = random_graph(seed, dtypes=[nc.f64], casts=False)
        if "N" in str(graph.inputs[0].type) and can_repeat(graph, "N"):
            tried += 1
            periods = sample_inputs(graph, {"N": 2, "M": 3}, np.random.default_rng(seed))
            exact = evaluate(
                graph, list(map(repetition.whole, periods, graph.inputs)), graph.outputs
            )
            short = repetition.on_one_period(graph)
            for y, period, node in zip(
                exact, evaluate(short, periods, short.outputs), graph.outputs, strict=True
            ):
                np.testing.assert_allclose(repetition.whole(period, node), y, 1e-9, 1e-9)
    assert tried > 30


def test_a_saved_file(tmp_path):
    kernel, path = nc.compile(nc.trace(nc.layer_norm, nc.f32["N", "D"])), tmp_path / "norm.py"
    kernel.save(path)
    assert nc.check(path, against=kernel).ok  # with D=0, its ValueError is the right refusal
    assert nc.check(str(path), normal(3, 8), against=kernel.graph).cases == 1
    path.write_text(kernel.source.replace("1e-05", "2e-05"))
    assert not nc.check(path, against=kernel).ok


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: None, "returned"),
        (lambda x: (x, x), "returned"),
        (lambda: 0, "raised TypeError"),
        (lambda x: exit(), "raised SystemExit"),
    ],
)
def test_a_function_that_gives_no_result(function, fault):
    assert fault in nc.check(function, against=nc.trace(nc.rms_norm, nc.f32[8])).faults[0]


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (3, {}, "kernel must come from compile"),
        ("norm.py", {}, "against must be the graph"),
        (rms, {"against": rms}, "against must be the graph .* got function"),
        (rms, {"seed": -1}, "seed must be a non-negative integer, got -1"),
    ],
)
def test_a_bad_argument(kernel, options, message):
    with pytest.raises(nc.NormcError, match=message):
        nc.check(kernel, **options)


@pytest.fixture
def mutants(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("mutants")


def test_a_slice_of_the_mutants(mutants):
    graphs = {name: graph for name, graph in mutants.programs().items() if "literal" in name}
    counts = mutants.measure_all(graphs, mutants=30, inputs=40, seed=0)
    assert counts["wrong, caught"] == counts["wrong"] >= 5
    assert counts["raises, caught"] == counts["raises"]


def test_an_endless_mutant_is_stopped(mutants):
    kernel = nc.compile(nc.trace(nc.rms_norm, nc.f32[8]))
    source = f"def {kernel.name}(x):\n    while True: pass"
    assert mutants.outcome(source, kernel, mutants.Judge(kernel, 2, 0)) == ("endless", False)


def test_a_kernel_that_misreads_fortran_order_fails():
    graph = nc.trace(nc.rms_norm, nc.f32["N", 8])

    def careless(x):
        return nc.rms_norm(x.ravel("K").reshape(x.shape))

    assert not nc.check(careless, against=graph).ok
    x = np.arange(24, dtype=np.float32).reshape(3, 8)
    assert nc.check(careless, x, against=graph).ok
    assert not nc.check(careless, np.asfortranarray(x), against=graph).ok
