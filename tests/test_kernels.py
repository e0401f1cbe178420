"""Emitted files, `out=`, and the cross-check."""

import inspect
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import normc as nc
import transformer_norms
from catalog import CATALOG
from normc_codegen.targets.numpy.module import Emitted
from normc_ir.core.layout import in_c_order
from normc_ir.core.node import placeholder
from random_graphs import random_graph
from support import assert_accurate, double, normal, standardized

ROWS, WIDTH = nc.f32["N", 96], nc.f32[96]


@pytest.fixture
def layer_norm(target):
    return nc.compile(nc.trace(nc.layer_norm, ROWS, WIDTH), target)


def edited(kernel, source):
    return nc.Kernel(kernel.graph, "numpy", Emitted(kernel.name, source))


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def test_an_emitted_file_stands_alone(layer_norm, tmp_path):
    layer_norm.save(tmp_path / "ln.py")
    script = """
import sys
sys.modules.update(dict.fromkeys(["normc", "normc_ir", "normc_codegen", "attrs", "jinja2"]))
import numpy as np
from ln import layer_norm
print(layer_norm(np.float32([[0, 2] * 48]), np.ones(96, "f4"))[0, :2].round(3))
layer_norm(np.ones((2, 96), "f4"), np.ones(5, "f4"))
"""
    result = python("-c", script, cwd=tmp_path)
    assert result.stdout == "[-1.  1.]\n"
    assert "\nValueError: layer_norm: gamma must be f32[96], got shape (5,)" in result.stderr


def test_emitted_files_pass_ruff(tmp_path):
    graphs = [entry.graph() for entry in CATALOG.values()] + list(map(random_graph, range(60)))
    for index, graph in enumerate(graphs):
        nc.compile(graph).save(tmp_path / f"kernel_{index}.py")
    result = python("-m", "ruff", "check", "--isolated", "--no-cache", tmp_path)
    assert result.returncode == 0, result.stdout


IMAGES, CHANNELS = nc.f32["N", 64, 56, 56], [nc.f32[64]] * 2


def group_norm(x, gamma, beta):
    return nc.group_norm(x, 32, gamma, beta)


@pytest.mark.parametrize(
    ("graph", "most_lines"),
    [
        (nc.trace(nc.layer_norm, nc.f32["N", 768], nc.f32[768], nc.f32[768]), 130),
        (nc.trace(nc.layer_norm, ROWS, WIDTH, WIDTH), 130),
        (nc.trace(nc.layer_norm, nc.f32["B", "T", 96], WIDTH, WIDTH), 130),
        (nc.trace(nc.batch_norm_train, IMAGES, *CHANNELS), 220),
        (nc.trace(nc.batch_norm_train, nc.f32["N", 64, "H", "W"], *CHANNELS), 220),
        (nc.trace(nc.batch_norm_train, nc.f32["N", 384], nc.f32[384], nc.f32[384]), 220),
        (nc.vjp(nc.trace(group_norm, IMAGES, *CHANNELS)), 260),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_file_is_short_and_plain(graph, most_lines):
    source = nc.compile(graph).source
    assert source.count("\n") <= most_lines
    assert not re.findall(r"ctypes|mmap|weakref|sys\.|cache|global |\b[a-z_]+_\d+\b", source)


def test_no_line_is_too_long():
    graphs = [entry.graph() for entry in CATALOG.values()] + list(map(random_graph, range(150)))
    for graph in *graphs, *map(nc.vjp, graphs[:80]):
        assert max(map(len, nc.compile(graph).source.splitlines())) <= 100


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_files_results_own_their_memory_and_follow_the_input(order):
    exec(nc.compile(nc.trace(nc.layer_norm, ROWS, WIDTH)).source, names := {})
    x, gamma = np.array(normal(40_000, 96) + 30, order=order), normal(96)
    y = names["layer_norm"](x, gamma)
    assert y.base is None and y.strides == x.strides
    assert_accurate(y, standardized(double(x), -1) * double(gamma))


def test_the_text_is_the_same_on_every_run():
    script = """
import normc as nc, random_graphs
from normc_codegen.targets.native.segments import loops_text
for graph in map(random_graphs.random_graph, range(30)):
    print(nc.compile(graph).source, loops_text(graph))
"""
    here = os.path.dirname(__file__)
    runs = [
        python("-c", script, cwd=here, env=os.environ | {"PYTHONHASHSEED": s}, check=True)
        for s in "12"
    ]
    assert runs[0].stdout == runs[1].stdout


@pytest.mark.parametrize(
    "name",
    ["np", "sqrt", "out", "lambda", "rows", "argument", "len", "F32", "N", "y", "l", "", "%0",
     "return", "ﬁ", "名", "__debug__", 'a"b\'\n\\', '"""\nraise SystemExit\n"""', "{{ 7 }}",
     "\ud800"],
    ids=ascii,
)  # fmt: skip
def test_a_name_is_never_code(name, target):
    x = placeholder(name, nc.f32[name if name.isidentifier() else "N", 2])
    graph = nc.parse(str(nc.Graph(name, [x], [nc.rms_norm(nc.Tensor(x), eps=0).node])))
    assert graph.input_names == (name,)
    np.testing.assert_allclose(
        nc.compile(graph, target)(np.float32([[3, -3]])), [[1, -1]], rtol=1e-6
    )


def test_arguments_are_checked(layer_norm):
    x, gamma = normal(3, 96), normal(96)
    with pytest.raises(nc.ShapeError, match=r"x must be f32\[N, 96\], got shape \(96,\)"):
        layer_norm(gamma, gamma)
    with pytest.raises(nc.DTypeError, match="got dtype float64"):
        layer_norm(x.astype(np.float64), gamma)
    read_only = np.broadcast_to(x, x.shape)
    for out, message in (
        (x[:2], "shape"),
        (x.astype("f8"), "dtype"),
        (read_only, "read-only"),
        ([], "list"),
    ):
        with pytest.raises(nc.NormcError, match=f"out must be .*{message}"):
            layer_norm(x, gamma, out=out)


@pytest.mark.parametrize("scale", [1, 1e30])
def test_out_may_overlap_anything(layer_norm, scale):
    count = 9000
    source = normal(2 * count, 96) * np.float32(scale)
    expected = layer_norm(source[:count], source[0] / np.float32(scale))
    for where in (
        slice(count),
        slice(1, count + 1),
        slice(count, None),
        slice(None, None, 2),
        slice(count - 1, None, -1),
    ):
        memory = source.copy()
        out = memory[where]
        assert layer_norm(memory[:count], source[0] / np.float32(scale), out=out) is out
        np.testing.assert_array_equal(out, expected)
    memory = source.copy()
    expected = layer_norm(memory[count:], memory[0])
    np.testing.assert_array_equal(
        layer_norm(memory[count:], memory[0], out=memory[:count]), expected
    )


def test_several_outputs_in_place(target):
    kernel = nc.compile(nc.trace(transformer_norms.add_rms_norm, ROWS, ROWS, WIDTH), target)
    x, residual, gamma = normal(5000, 96), normal(5000, 96, seed=1), normal(96)
    expected = kernel(x, residual, gamma)
    with pytest.raises(nc.ArgumentError, match="overlap"):
        kernel(x, residual, gamma, out=(x, x))
    kernel(x, residual, gamma, out=(residual, x))
    np.testing.assert_array_equal((residual, x), expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1e-05", "1e-06"),
        ("variance + 1e-05", "np.maximum(variance, 1e-05)"),
        ("mean > 2 * variance", "mean > 1e9 * variance"),
        ("if everywhere(near", "if True or everywhere(near"),
        ("sure = variance_plus_eps < 1e24", "sure = np.True_"),
        ("range(0, N, step)", "range(0, N - step + 1, step)"),
        ("if N > 1 else 0", "if N > 1 else slice(0)"),
        ("return y if", "x[...] = 0\n    return y if"),
        ("return y if", "return y.astype(F64) if"),
        ("return y if", "return y * F32.type(1.0001) if"),
    ],
)
def test_check_catches_a_damaged_kernel(old, new):
    kernel = nc.compile(nc.trace(nc.layer_norm, ROWS, WIDTH))
    assert nc.check(kernel).ok
    assert old in kernel.source
    source = (
        kernel.source.replace(old, new)
        .replace("np.empty", "np.zeros")
        .replace("= empty", "= np.zeros")
    )
    report = nc.check(edited(kernel, source))
    assert not report.ok
    assert "DISAGREES" in str(report)


def test_check_says_where():
    kernel = nc.compile(nc.trace(nc.rms_norm, ROWS))
    source = kernel.source.replace("return y if", "y[2, 7] += 0.5\n    return y if")
    (worst,) = nc.check(edited(kernel, source), normal(4, 96)).outputs
    assert (worst.index, worst.error) == ((2, 7), pytest.approx(0.5, rel=1e-4))


def test_check_allows_what_conditioning_explains(target):
    kernel = nc.compile(nc.trace(lambda x, r: nc.layer_norm(x + r), ROWS, ROWS), target)
    assert nc.check(kernel, normal(4, 96) + 1e5, normal(4, 96, seed=1)).ok


@pytest.mark.parametrize("seed", range(40))
def test_any_large_layout_is_copied_right(seed):
    rng = np.random.default_rng(seed)
    shape = [(300, 700), (1024, 128), (5, 64, 300), (3, 20, 33, 64), (2, 40000)][seed % 5]
    x = rng.standard_normal(shape).astype(rng.choice(["f2", "f4", "f8"]))
    x = x.transpose(rng.permutation(x.ndim))
    x = x[tuple(slice(None, None, rng.choice([1, 1, 1, -1])) for _ in shape)]
    copy = in_c_order(x)
    assert copy.flags.c_contiguous
    np.testing.assert_array_equal(copy, x, strict=True)


def test_check_allows_a_rounded_sum_no_more_than_it_explains():
    kernel = nc.compile(nc.trace(lambda x, r: nc.layer_norm(x + r), ROWS, ROWS))
    assert nc.check(kernel).ok
    source, count = re.subn(
        r"(?m)^(        centered = np.subtract.*)$", r"\1 * 1.01", kernel.source
    )
    assert count == 1  # in the branch that centres again
    assert not nc.check(edited(kernel, source)).ok


def test_parameters_keep_their_names(target):
    def aligned(x, width, minimum, lanes, shared):
        return np.maximum(x * width, minimum) + lanes + shared

    kernel = nc.compile(nc.trace(aligned, *[nc.f32[20]] * 5), target)
    arrays = {
        name: normal(20, seed=i) for i, name in enumerate(inspect.signature(aligned).parameters)
    }
    assert kernel.name == "aligned"
    np.testing.assert_allclose(kernel(**arrays), aligned(**arrays), atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_a_large_input_from_broadcast_arrays():
    x, _ = np.broadcast_arrays(normal(300_000), np.empty((1, 1)))
    np.testing.assert_array_equal(nc.rms_norm(x), nc.rms_norm(x.copy()))


@pytest.mark.parametrize("formula", [lambda x: x * 0.3, lambda x: np.exp(x) * 0.3 + 1])
@pytest.mark.parametrize("axis", [(0, 1), -1])
def test_a_value_equals_its_own_minimum(formula, axis, target):
    def program(x):
        z = formula(x)
        return np.sqrt(z - z.min(axis, keepdims=True))

    for shape in (600, 2, 300), (4000, 12, 4):
        assert np.all(nc.jit(program, target=target)(normal(*shape)).min(axis) == 0)


def test_a_value_equals_its_own_maximum_across_a_matmul(target):
    def program(x):
        z = x * x
        return z - z.max(), z @ x.T

    assert nc.jit(program, target=target)(normal(4, 140000) + 1000)[0].max() == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "program",
    [
        lambda m, x, y: np.where(m, x, y),
        lambda m, x, y: np.where(m, x, 0),
        lambda m, x, y: np.where(m, 0, -x),
        lambda m, x, y: np.where(m, -x, -y),
        lambda m, x, y: np.where(m, 2, x),
    ],
)
def test_where_with_sparse_and_irregular_masks(program, dtype, target):
    rng, jitted = np.random.default_rng(0), nc.jit(program, target=target)
    x, y = rng.choice(dtype([1.5, -3, 0, np.inf, np.nan]), (2, 90, 100))
    for shape in x.shape, (100,), (90, 1):
        for share in 0.01, 0.5, 1:
            mask = rng.random(shape) < share
            np.testing.assert_array_equal(jitted(mask, x, y), program(mask, x, y), strict=True)


@pytest.mark.parametrize("shape", [(0, 5), (1, 5), (3, 1), (70, 2), (9, 11, 48), (70, 49)])
def test_extremes_of_short_rows(shape, target):
    x = normal(*shape)
    x.flat[::101] = np.nan
    got = nc.jit(lambda x: (x.max(-1), x.min(-1)), target=target)(x)
    np.testing.assert_array_equal(got, (x.max(-1), x.min(-1)), strict=True)
