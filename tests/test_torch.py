import copy
import pickle

import pytest
import torch

import normc as nc
import normc.torch
import transformer_norms
from catalog import CATALOG
from support import double, normal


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
