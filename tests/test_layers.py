import copy
import pickle

import numpy as np
import pytest
import torch

import normc as nc
from normc.layers import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from support import assert_accurate, double, normal


def assert_same_state(layer, module):
    state, expected = layer.state_dict(), module.state_dict()
    assert list(state) == list(expected)
    for key, value in state.items():
        assert_accurate(value, expected[key])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("make", "module"),
    [
        (lambda **k: BatchNorm(4, **k), torch.nn.BatchNorm2d(4)),
        (lambda **k: BatchNorm(4, affine=False, **k), torch.nn.BatchNorm2d(4, affine=False)),
        (lambda **k: LayerNorm((5, 6), **k), torch.nn.LayerNorm((5, 6))),
        (lambda **k: LayerNorm(6, bias=False, **k), torch.nn.LayerNorm(6, bias=False)),
        (lambda **k: RMSNorm(6, **k), torch.nn.RMSNorm(6, eps=1e-5)),
        (lambda **k: GroupNorm(2, 4, **k), torch.nn.GroupNorm(2, 4)),
        (lambda **k: InstanceNorm(4, **k), torch.nn.InstanceNorm2d(4)),
        (lambda **k: InstanceNorm(4, affine=True, **k), torch.nn.InstanceNorm2d(4, affine=True)),
    ],
)
def test_a_layer_matches_torch(make, module, training, target):
    layer, module = (
        make(target=target).train(training),
        copy.deepcopy(module).double().train(training),
    )
    assert_same_state(layer, module)
    for seed, parameter in enumerate(module.parameters()):
        parameter.data = double(normal(*parameter.shape, seed=seed))
    layer.load_state_dict(module.state_dict())
    x, cotangent = normal(3, 4, 5, 6), normal(3, 4, 5, 6, seed=1)
    expected = module(tx := double(x).requires_grad_())
    expected.backward(double(cotangent))
    assert_accurate(layer(x), expected.detach())
    grad_x, gradients = layer.backward(x, cotangent)
    assert_accurate(grad_x, tx.grad)
    assert list(gradients) == [key for key, _ in module.named_parameters()]
    for key, gradient in gradients.items():
        assert_accurate(gradient, getattr(module, key).grad)
    assert_same_state(layer, module)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("rank", range(4))
def test_batch_norm_tracks_torch(rank, momentum):
    kind = getattr(torch.nn, f"BatchNorm{max(rank, 1)}d")
    layer, module = BatchNorm(3, momentum=momentum), kind(3, momentum=momentum).double()
    for step, training in enumerate([True, True, False, True, True, False]):
        x = normal(4 + step, 3, *(2, 3, 4)[:rank]) * (step + 1) + step
        assert_accurate(layer.train(training)(x), module.train(training)(double(x)).detach())
        assert_same_state(layer, module)


def test_running_variance(target):
    layer = BatchNorm(1, target=target)
    layer(np.float32([[1], [2], [3], [4]]))
    assert_accurate(np.hstack([layer.running_mean, layer.running_var]), [0.25, 1.0666667])
    assert nc.layers.unbiased_running_variance(3.0, 4) == 4


def test_a_batch_of_one_or_none(target):
    layer = BatchNorm(2, target=target)
    assert layer(normal(0, 2)).shape == (0, 2)
    assert (layer.num_batches_tracked, layer.running_var.tolist()) == (0, [1, 1])
    assert layer.backward(normal(0, 2), normal(0, 2))[1]["weight"].tolist() == [0, 0]
    assert layer(normal(1, 2)).tolist() == [[0, 0]]
    assert_accurate(layer.running_var, [0.9, 0.9])


def test_state_survives_savez(tmp_path):
    layer, restored = BatchNorm(3, channel_axis=-1), BatchNorm(3, channel_axis=-1)
    layer(x := normal(4, 5, 3))
    np.savez(tmp_path / "state.npz", **layer.state_dict())
    with np.load(tmp_path / "state.npz") as state:
        restored.load_state_dict(state)
    np.testing.assert_equal(restored.state_dict(), layer.state_dict())
    np.testing.assert_array_equal(restored.eval()(x), layer.eval()(x))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (
            lambda n, s: n(normal(2, 3, 8)),
            r"x must have 8 channels on axis 1, got 3 in shape \[2, 3, 8\].*channel_axis=-1",
        ),
        (lambda n, s: n(normal(8)), "channel_axis 1 is out of range"),
        (lambda n, s: n(normal(2, 8, 0)), "elements to normalize over"),
        (
            lambda n, s: n.backward(normal(2, 8), normal(3, 8)),
            r"grad_output .* \[2, 8\], got \[3, 8\]",
        ),
        (lambda n, s: n.update_buffers(normal(8), normal(7), 4), r"var must have shape \[8\]"),
        (lambda n, s: n.update_buffers(normal(8), normal(8), 0), "count must be positive"),
        (lambda n, s: n.load_state_dict({"weight": s["weight"]}), "lacks .*'running_var'"),
        (lambda n, s: n.load_state_dict(s | {"gamma": 1}), "unexpected .*'gamma'"),
        (
            lambda n, s: n.load_state_dict(s | {"running_var": normal(7)}),
            r"running_var.*\[8\], got \[7\]",
        ),
        (
            lambda n, s: n.load_state_dict(s | {"running_var": np.full(8, 1e99)}),
            "not fit in float32",
        ),
        (lambda n, s: BatchNorm(8, momentum=1.5), r"momentum must be finite and in \[0, 1\]"),
        (lambda n, s: GroupNorm(3, 8), "groups must divide channels"),
        (lambda n, s: LayerNorm(8, eps=-1), "eps must be finite"),
        (lambda n, s: LayerNorm(8)(normal(8, 3)), r"must end in \[8\], got \[8, 3\]"),
    ],
)
def test_a_failure_is_named_and_changes_nothing(action, message):
    layer = BatchNorm(8)
    before = layer.state_dict()
    with pytest.raises(nc.NormcError, match=message):
        action(layer, {key: value + 1 for key, value in before.items()})
    np.testing.assert_equal(layer.state_dict(), before)


@pytest.mark.download
def test_a_real_resnets_batch_norm():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    layer, module = BatchNorm(64).eval(), torch.nn.BatchNorm2d(64).double().eval()
    layer.load_state_dict(weights, prefix="bn1.")
    module.load_state_dict(
        {key: torch.tensor(weights[f"bn1.{key}"]) for key in module.state_dict()}
    )
    x = normal(2, 64, 112, 112)
    assert_accurate(layer(x), module(double(x)).detach())


def test_a_layer_follows_changes_between_calls():
    layer, x = nc.layers.GroupNorm(2, 4), np.arange(24, dtype=np.float32).reshape(2, 4, 3) ** 2

    def check(layer):
        expected = nc.group_norm(x, layer.groups, layer.weight, layer.bias, eps=layer.eps)
        for _ in range(2):
            np.testing.assert_array_equal(layer(x), expected)

    check(layer)
    for name, value in ("eps", 50.0), ("groups", 4), ("bias", None), ("weight", np.arange(4)):
        layer.weight += 1
        layer.parameters()["weight"][0] += 1
        check(layer)
        setattr(layer, name, value)
        check(layer)
    layer.parameters()["weight"][0] += 1  # integers, which each call converts
    check(layer)
    layer.weight = np.ones(4, np.float32)
    check(layer)
    vars(layer).update(eps=0.5)
    check(layer)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer, 0)):
        twin.parameters()["weight"][0] += 1
        check(twin)
        check(layer)


def test_a_bfloat16_torch_state_loads():
    weight = torch.tensor([0.3, -1e30, 7], dtype=torch.bfloat16)
    layer = nc.layers.RMSNorm(3)
    layer.load_state_dict({"weight": weight})
    assert layer.weight.tolist() == weight.tolist()


def test_a_state_without_a_count_of_batches_loads():
    module, layer = torch.nn.BatchNorm1d(3), BatchNorm(3)
    module(torch.from_numpy(x := normal(5, 3)))
    layer.load_state_dict({k: v for k, v in module.state_dict().items() if "batches" not in k})
    expected = module.eval()(torch.from_numpy(x)).detach()
    np.testing.assert_allclose(layer.eval()(x), expected, atol=1e-6)
