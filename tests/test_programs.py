"""The built-ins and the examples against torch."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import demo
import masked_norms
import normc as nc
import transformer_norms
from catalog import BUILT_INS, CATALOG
from support import as_tuple, assert_accurate, double, normal, on, rms, standardized


def assert_matches_formula(entry, run, dtype):
    inputs = entry.inputs(dtype)
    expected = as_tuple(entry.formula(*map(double, inputs)))
    results = as_tuple(run(*inputs))
    assert results[0].dtype == dtype
    for got, reference in zip(results, expected, strict=True):
        assert_accurate(got, reference)


@pytest.mark.parametrize("name", CATALOG)
def test_kernel_matches_torch(name, target):
    entry = CATALOG[name]
    assert_matches_formula(entry, nc.compile(entry.graph(), target), np.float32)


@pytest.mark.parametrize("name", CATALOG)
def test_interpreter_matches_torch(name):
    entry = CATALOG[name]
    assert_matches_formula(entry, lambda *a: nc.interpret(entry.graph(), *a), np.float32)


@pytest.mark.parametrize("name", CATALOG)
def test_the_same_definition_runs_on_arrays(name):
    entry = CATALOG[name]

    def run(*arrays):
        return entry.program(**dict(zip(entry.shapes, arrays, strict=True)), **entry.options or {})

    assert_matches_formula(entry, run, np.float32)


@pytest.mark.parametrize("name", CATALOG)
def test_cross_check_with_cut_rows(name, tiny_blocks):
    report = nc.check(nc.compile(CATALOG[name].graph()))
    assert report.ok, report


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize("name", BUILT_INS)
def test_other_float_types(name, dtype, target):
    entry = BUILT_INS[name]
    assert_matches_formula(entry, nc.compile(entry.graph(dtype), target), dtype)


@pytest.mark.parametrize("spatial", [(), (7,), (4, 5), (2, 3, 4)])
@pytest.mark.parametrize("channel_axis", [1, -1])
def test_channel_programs_match_torchs_own_ops(spatial, channel_axis):
    x, gamma, beta, mean = normal(5, 6, *spatial), *(normal(6, seed=i) for i in range(3))
    var = abs(mean) + 0.5
    tx, tg, tb, tm, tv = map(double, (x, gamma, beta, mean, var))
    x = np.moveaxis(x, 1, channel_axis)
    pairs = [
        (nc.group_norm, (3, gamma, beta), F.group_norm(tx, 3, tg, tb)),
        (nc.batch_norm_train, (gamma, beta), F.batch_norm(tx, None, None, tg, tb, training=True)),
        (nc.batch_norm_eval, (gamma, beta, mean, var), F.batch_norm(tx, tm, tv, tg, tb)),
        (
            nc.instance_norm,
            (gamma, beta),
            F.instance_norm(tx, weight=tg, bias=tb) if spatial else tb.expand(5, 6),
        ),
    ]
    for program, arguments, expected in pairs:
        assert_accurate(
            program(x, *arguments, channel_axis=channel_axis), expected.movedim(1, channel_axis)
        )


@pytest.mark.parametrize("axis", [0, 1, (0, 2), (-1, -2), (0, 1, 2)])
def test_layer_norm_over_any_axes(axis):
    x = normal(3, 4, 5)
    axes = sorted(a % 3 for a in as_tuple(axis))
    gamma = normal(*(x.shape[a] for a in axes))
    spread = gamma.reshape([n if a in axes else 1 for a, n in enumerate(x.shape)])
    assert_accurate(
        nc.layer_norm(x, gamma, axis=axis), standardized(double(x), axes) * double(spread)
    )


def test_eps_may_be_an_input(target):
    kernel = nc.compile(nc.trace(nc.l2_normalize, nc.f32["N", 2], nc.f32[()]), target)
    x = np.float32([[3, 4]])
    assert_accurate(kernel(x, 0.0), [[0.6, 0.8]])
    assert_accurate(kernel(x, np.float32(75)), [[0.3, 0.4]])
    assert nc.l2_normalize(x, np.array(75.0)).dtype == np.float32
    for run in kernel, lambda *a: nc.interpret(kernel.graph, *a):
        with pytest.raises(nc.ArgumentError, match="eps must be finite and not negative, got -1"):
            run(x, -1.0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_llama_and_gemma_keep_their_cast_order(dtype, target):
    x, weight = (torch.from_numpy(a).to(dtype) for a in (normal(64, 256), normal(256)))
    normed = rms(x.float(), 1e-6)
    llama, gemma = weight * normed.to(dtype), (normed * (1 + weight.float())).to(dtype)
    arrays = [a.float().numpy().astype(str(dtype).removeprefix("torch.")) for a in (x, weight)]

    def differing(program, expected):
        return np.mean(on(target, program)(*arrays).astype(np.float32) != expected.float().numpy())

    assert differing(transformer_norms.llama_rms_norm, llama) < 0.002
    assert differing(transformer_norms.gemma_rms_norm, gemma) < 0.002
    assert differing(transformer_norms.llama_rms_norm, (weight.float() * normed).to(dtype)) > 0.1


def test_nan_padding_does_not_leak(target):
    x, valid = normal(2, 3, 9), np.arange(9) < np.array([[6], [9]])
    padded = np.where(valid[:, None], x, np.float32(np.nan))
    y = on(target, masked_norms.masked_instance_norm)(padded, valid)
    assert_accurate(y[0, :, :6], standardized(double(x[0, :, :6]), -1))
    assert not y[0, :, 6:].any()


def test_demo(capsys):
    assert demo.main()
    assert "def add_layer_norm(x, residual, gamma, beta" in capsys.readouterr().out


@pytest.mark.download
def test_a_real_checkpoints_layer_norm():
    import minilm_embeddings

    assert minilm_embeddings.main() < 1e-5
