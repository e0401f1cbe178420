import copy
import io
import pickle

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
        nc.DTypeError, match=r"argument 2 must be a dense CPU tensor, got .* on meta"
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


class Residual(torch.nn.Module):
    def forward(self, x, gamma):
        return residual_norm(x, gamma)


def exported(*example):
    shapes = {0: torch.export.Dim("rows")}, None
    program = torch.export.export(Residual(), example, dynamic_shapes=shapes)
    assert "normc" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    return program.module()


def in_onnxruntime(*example):
    options = {"input_names": ["x", "gamma"], "dynamic_axes": {"x": {0: "rows"}}, "dynamo": False}
    torch.onnx.export(Residual(), example, file := io.BytesIO(), **options)
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda x, g: torch.from_numpy(session.run(None, {"x": x.numpy(), "gamma": g.numpy()})[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "record",
    [
        lambda *example: torch.jit.trace(residual_norm, example),
        lambda *example: make_fx(residual_norm, tracing_mode="symbolic")(*example),
        exported,
        in_onnxruntime,
    ],
    ids=["jit.trace", "make_fx", "export", "ONNX"],
)
def test_a_recorded_program_runs_on_other_tensors(record):
    recorded = record(*map(torch.from_numpy, (normal(3, 8), normal(8))))
    others = [torch.from_numpy(x) for x in (normal(5, 8, seed=1), normal(8, seed=1))]
    torch.testing.assert_close(recorded(*others), torch_residual_norm(*others))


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
    ],
    ids=["forward mode", "vmap", "grad", "jacfwd"],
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
