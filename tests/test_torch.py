import copy
import io
import pickle
import subprocess
import sys
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import normc as nc
import normc.torch
import transformer_norms
from campaign import agrees, derived
from catalog import CATALOG
from normc.checking.samples import sample_inputs
from normc.interop.torch.ops import evaluate
from random_graphs import random_graph
from support import as_tuple, double, normal


class Norm(torch.nn.Module):
    def __init__(self, target):
        super().__init__()
        self.gamma = torch.nn.Parameter(torch.from_numpy(normal(8)))
        self.norm = nc.torch.function(transformer_norms.add_rms_norm, target)

    def forward(self, x):
        h, y = self.norm(x.sin(), gamma=self.gamma, eps=0.5, residual=x)
        return (h * y).sum()

    def by_torch(self, x):
        h = x.sin() + x
        return (h * torch.nn.functional.rms_norm(h, (8,), self.gamma, 0.5)).sum()


def assert_same_value_and_gradients(function, module, rows):
    x = torch.from_numpy(normal(rows, 8)).requires_grad_()
    ours, theirs = (
        (y, *torch.autograd.grad(y, [x, module.gamma])) for y in (function(x), module.by_torch(x))
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["layer", "batch stats", "add + rms", "masked instance"])
def test_gradcheck_and_gradgradcheck(name):
    function = nc.torch.function(CATALOG[name].program)
    inputs = [x.requires_grad_(x.is_floating_point()) for x in map(double, CATALOG[name].inputs())]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_inside_a_module_that_is_copied_and_pickled(target):
    for module in (
        (original := Norm(target)),
        copy.deepcopy(original),
        pickle.loads(pickle.dumps(original)),
    ):
        assert_same_value_and_gradients(module, module, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_under_torch_compile():
    module = Norm("numpy")
    compiled = torch.compile(module, fullgraph=True)
    for rows in 3, 5, 7:
        assert_same_value_and_gradients(compiled, module, rows)


def test_bfloat16(target):
    x = torch.from_numpy(normal(4, 64)).bfloat16().requires_grad_()
    wide = x.detach().double().requires_grad_()
    y, expected = (
        nc.torch.function(nc.layer_norm, target)(x),
        torch.nn.functional.layer_norm(wide, (64,)),
    )
    for result in y, expected:
        result.backward(x.detach().flip(0).to(result.dtype))
    torch.testing.assert_close((y, x.grad), (expected.bfloat16(), wide.grad.bfloat16()))


def test_contiguous_input_is_not_copied(monkeypatch):
    function, x, seen = nc.torch.function(nc.rms_norm), torch.ones(4, 8), []
    kernel = function.jitted.kernel(x.numpy())
    run = kernel.function
    monkeypatch.setattr(
        kernel, "function", lambda array: seen.append(array.ctypes.data) or run(array)
    )
    function(x)
    assert seen == [x.data_ptr()]


def test_an_input_changed_before_backward_is_noticed():
    h = torch.ones(2, 3, requires_grad=True) * 2
    y = nc.torch.function(nc.rms_norm)(h)
    h += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_other_devices_are_refused():
    with pytest.raises(
        nc.DTypeError, match=r"argument 2 must be a dense CPU tensor .*, got .* on meta"
    ):
        nc.torch.function(nc.rms_norm)(torch.ones(3), torch.ones(3, device="meta"))


def test_a_modules_attributes_and_buffers_are_watched():
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.eps = 1.0
            self.register_buffer("gain", torch.ones(1))

        def program(self, x):
            return (x + self.eps) * self.gain

    function, one = nc.torch.function((module := Scale()).program), torch.ones(1)
    assert function(one) == function(one) == 2
    module.eps = 2.0
    assert function(one) == 3
    module.gain.data.mul_(2)
    assert function(one) == 6


def test_mixing_torch_in_is_refused_clearly():
    weight = torch.ones(3, requires_grad=True)
    with pytest.raises(nc.DTypeError, match=r"arguments of nc\.torch\.function"):
        nc.torch.function(lambda x: x * weight)(torch.ones(3))
    with pytest.raises(nc.TraceError, match="rsqrt cannot be traced"):
        nc.torch.function(lambda x: torch.rsqrt(x))(weight)


def test_a_channels_last_tensor_eagerly_and_compiled():
    norm = nc.torch.function(nc.instance_norm)
    x = torch.from_numpy(normal(2, 6, 5, 7)).contiguous(memory_format=torch.channels_last)
    expected = torch.nn.functional.instance_norm(x)
    assert norm(x).stride() == x.stride()
    torch.testing.assert_close(norm(x), expected)
    compiled = torch.compile(lambda x: norm(x).view(2, -1), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), expected.reshape(2, -1))


def residual_norm(x, gamma):
    return x + nc.torch.function(nc.layer_norm)(x, gamma)


def torch_residual_norm(x, gamma):
    return x + torch.nn.functional.layer_norm(x, gamma.shape, gamma)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def open_axes(example):
    return (tuple(dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in example),)


def exported(function, example, strict):
    shapes = open_axes(example)
    return torch.export.export(Calls(function), example, dynamic_shapes=shapes, strict=strict)


def in_onnxruntime(function, example, dynamo):
    names = [f"input{i}" for i in range(len(example))]
    options = {"input_names": names, "dynamo": dynamo}
    if dynamo:
        program = torch.onnx.export(
            Calls(function), example, dynamic_shapes=open_axes(example), **options
        )
        model = program.model_proto.SerializeToString()
    else:
        axes = {name: list(range(x.ndim)) for name, x in zip(names, example, strict=True)}
        torch.onnx.export(
            Calls(function), example, file := io.BytesIO(), dynamic_axes=axes, **options
        )
        model = file.getvalue()
    session = onnxruntime.InferenceSession(model)

    def run(*tensors):
        feed = {name: x.numpy() for name, x in zip(names, tensors, strict=True)}
        first, *others = map(torch.from_numpy, session.run(None, feed))
        return (first, *others) if others else first

    return run


RECORDERS = {
    "jit.trace": torch.jit.trace,
    "make_fx": lambda f, example: make_fx(Calls(f), tracing_mode="symbolic")(*example),
    "export": lambda *call: exported(*call, strict=False).module(),
    "strict export": lambda *call: exported(*call, strict=True).module(),
    "legacy ONNX": lambda *call: in_onnxruntime(*call, dynamo=False),
    "ONNX": lambda *call: in_onnxruntime(*call, dynamo=True),
}


@pytest.fixture(params=RECORDERS)
def record(request):
    with warnings.catch_warnings(action="ignore"):
        yield lambda function, *example: RECORDERS[request.param](function, example)


def tensor(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed))


@pytest.mark.parametrize("shape", [(3, 8), (4, 4)])
def test_a_recorded_program_runs_on_other_tensors(record, shape):
    recorded = record(residual_norm, tensor(*shape), tensor(shape[1]))
    others = tensor(5, shape[1], seed=1), tensor(shape[1], seed=1)
    torch.testing.assert_close(recorded(*others), torch_residual_norm(*others))


def test_a_recorded_program_fixes_only_the_sizes_that_it_must(record):
    norm = nc.torch.function(nc.group_norm)
    recorded, x = record(lambda x: norm(x, 3), tensor(2, 6, 4, 5)), tensor(3, 6, 7, 2)
    torch.testing.assert_close(recorded(x), torch.nn.functional.group_norm(x, 3))


def test_recorded_integers_keep_their_dtype(record):
    scale = nc.torch.function(lambda u, shift: (u / 255 if u.dtype == np.uint8 else u) + shift)
    recorded = record(lambda u: scale(u, [1, 2]), torch.zeros(2, dtype=torch.uint8))
    assert recorded(torch.tensor([255, 0], dtype=torch.uint8)).tolist() == [2, 2]


def test_a_recorded_choice_between_bools(record):
    choose, x = nc.torch.function(lambda x: np.where(x > 0, x < 1, x < -1)), tensor(5, 8, seed=1)
    recorded = record(lambda x: choose(x), tensor(3, 8))
    assert torch.equal(recorded(x), torch.where(x > 0, x < 1, x < -1))


@pytest.mark.parametrize("name", CATALOG)
def test_the_catalog_recorded(record, name):
    entry = CATALOG[name]
    function, names = nc.torch.function(entry.program), list(entry.shapes)
    inputs = [torch.from_numpy(x) for x in entry.inputs()]

    def call(*tensors):
        return function(**{names[i]: x for i, x in enumerate(tensors)}, **entry.options or {})

    got = as_tuple(record(call, *map(torch.ones_like, inputs))(*inputs))
    expected = as_tuple(entry.formula(*map(double, entry.inputs())))
    torch.testing.assert_close(got, tuple(y.float() for y in expected))


@pytest.mark.filterwarnings("ignore")
def test_a_saved_export_runs_without_normc(tmp_path):
    for strict in False, True:
        program = exported(residual_norm, (tensor(3, 8), tensor(8)), strict)
        torch.export.save(program, tmp_path / f"{strict}.pt2")
    others = tensor(5, 8, seed=1), tensor(8, seed=1)
    torch.save((others, torch_residual_norm(*others)), tmp_path / "case.pt")
    script = """
import sys, torch
sys.modules["normc"] = None
inputs, expected = torch.load("case.pt")
for name in "False.pt2", "True.pt2":
    torch.testing.assert_close(torch.export.load(name).module()(*inputs), expected)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "under",
    [
        lambda f, x: torch.jit.trace(f, x),
        lambda f, x: make_fx(f)(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: forward_tangent(lambda x, _: f(x))(x, None),
    ],
    ids=["jit.trace", "make_fx", "jvp", "forward mode"],
)
def test_a_captured_tensor_does_not_become_a_constant(under):
    with pytest.raises(nc.NormcError, match="pass that tensor as an argument"):
        under(lambda x: nc.torch.function(lambda y: y * x)(x.sin()), tensor(3))


def forward_tangent(function):
    def tangent(x, gamma):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x**2), gamma)).tangent

    return tangent


@pytest.mark.parametrize(
    "transform",
    [
        forward_tangent,
        lambda f: torch.func.vmap(f, (0, None)),
        lambda f: torch.func.grad(lambda *a: f(*a).sin().sum(), 1),
        lambda f: torch.func.jacfwd(f),
        lambda f: lambda *a: torch.autograd.functional.jacobian(f, a, vectorize=True),
    ],
    ids=["forward mode", "vmap", "grad", "jacfwd", "batched gradients"],
)
def test_torchs_transforms(transform):
    arguments = double(normal(3, 8)), double(normal(8))
    got, expected = (transform(f)(*arguments) for f in (residual_norm, torch_residual_norm))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("name", ["layer", "group", "GRN"])
def test_a_hessian_by_torch_func(name):
    entry = CATALOG[name]
    x, *others = map(double, entry.inputs())
    names = list(entry.shapes)[1:]

    def ours(x):
        arguments = dict(zip(names, others, strict=True)) | (entry.options or {})
        return nc.torch.function(entry.program)(x, **arguments).sin().sum()

    expected = torch.func.hessian(lambda x: entry.formula(x, *others).sin().sum())(x)
    torch.testing.assert_close(torch.func.hessian(ours)(x), expected)


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs_as_torch_ops(seed):
    graph = derived(random_graph(seed, dtypes=(nc.f32, nc.f64, nc.f16)), seed)
    arrays = sample_inputs(graph, {"N": 4, "M": 3}, np.random.default_rng(seed))
    results = [y.numpy() for y in evaluate(graph, [*map(torch.from_numpy, arrays)])]
    exact = as_tuple(nc.interpret(graph, *arrays))
    assert [y.dtype for y in results] == [y.dtype for y in exact]
    assert agrees(graph, arrays, results, exact)
