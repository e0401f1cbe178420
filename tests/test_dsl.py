"""Traced NumPy means what NumPy means, and mistakes are named."""

import numpy as np
import pytest

import normc as nc
from support import normal, type_of

EXPRESSIONS = """
x + v; 2 - x; x * 2.5; 1 / (2 + x * x); -x; +x; abs(x); x ** 2; abs(x) ** 0.5; 2 ** x; x ** 3
np.float64(2) * x; np.ones(4, np.float32) * x; np.arange(4) * x; np.int8(3) * x; x * True
np.exp(x); np.log(abs(x)); np.tanh(x); np.sign(x); np.square(x); np.reciprocal(x)
nc.rsqrt(abs(x)); nc.sigmoid(x); nc.stop_gradient(x); np.maximum(x, v); nc.minimum(0, x)
np.clip(x, -0.5, v); x.clip(0); nc.clip(x, None, 0); np.where(x > v, x, 0)
np.where(x > 0, 1.0, 0.0)
(x > 0) & (v <= 0); (x >= 0) | ~(v < 0); (x > 0) ^ (v > 0); (x > 0) + (v > 0); (x > 0) * x; x != v
np.isfinite(x); np.isnan(x); (x > 0).any(0); np.all(x > -1, axis=-1); (x > 0).max(1); (x > 0).mean()
x.sum(); x.sum(1); np.mean(x, (0, 2), keepdims=True); x.var(-1); np.std(x, 0, ddof=1)
x.max(0); x.min()
x.mean(1, where=x > -9); np.sum(x, where=v > 0); np.var(x, 0, correction=1); x.std(0, None, None, 1)
x.mean(-1, dtype=np.float64); x.astype(np.float16); x.astype(bool); nc.astype(x, nc.f64); x.var(())
np.linalg.norm(x); np.linalg.norm(x, axis=-1, keepdims=True); np.linalg.norm(x, 1, 0)
np.linalg.norm(x, np.inf, 1); x.reshape(-1, 2, 2); np.reshape(x, (x.shape[0], -1)); x.flatten()
x.T; x.transpose(1, 0, 2); np.moveaxis(x, 0, -1); x.swapaxes(0, 1); np.expand_dims(x, (0, -1))
x[None]; x[:, None]; x[..., None, :]; x[None].squeeze(0); nc.broadcast_to(v, x.shape)
np.zeros_like(x)
x @ v; v @ v; x @ x.swapaxes(1, 2); v @ x.swapaxes(1, 2); x @ np.ones((4, 2))
x / x.shape[0]; x * (x.shape[0] - 1); x * x.shape[0] ** -0.5; x / np.sqrt(x.shape[0]); x / x.size
"""


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().replace("\n", "; ").split("; "))
def test_a_trace_agrees_with_numpy(expression):
    function = eval(f"lambda x, v: {expression}")
    x, v = normal(5, 3, 4), normal(4)
    expected = np.asarray(function(x, v))
    graph = nc.trace(function, nc.f32["N", 3, 4], type_of(v))
    for got in nc.interpret(graph, x, v), nc.compile(graph)(x, v):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_in_place_operators_behave_as_on_arrays():
    def program(x):
        a = x * 2
        b = a
        a += np.float64(1)
        return b

    assert nc.jit(program)(np.float32([1])) == program(np.float32([1])) == 3

    def writes_to_its_argument(x):
        x -= 1

    with pytest.raises(nc.TraceError, match="would change an argument"):
        nc.trace(writes_to_its_argument, nc.f32[2])


def test_a_shape_error_names_everything():
    def program(x, gamma):
        return x * gamma

    with pytest.raises(nc.ShapeError) as caught:
        nc.trace(program, nc.f32["N", 768], nc.f32[512])
    for part in "multiply", "(gamma)", "[N, 768]", "[512]", "test_dsl.py:", "return x * gamma":
        assert part in str(caught.value)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("np.sort(x)", "numpy.sort is not supported"),
        ("np.sin(x)", "numpy.sin is not supported"),
        ("np.add.accumulate(x)", "add.accumulate is not supported"),
        ("x.cumsum()", "ndarray.cumsum is not supported"),
        ("x.mean(order=1)", "'order'"),
        ("x * (x.shape[0] in {1, 2})", "symbolic size"),
        ("x if x.sum() > 0 else -x", "use nc.where"),
        ("np.asarray(x)", "leave out np.asarray"),
        ("x[0]", "only None, : and ..."),
        ("x if x.shape[0] == 1 else -x", "symbolic size"),
        ("x.mean(2)", "axis 2 is out of range for shape [N, 4]"),
        ("x.reshape(-1, 3)", "cannot take shape"),
        ("x.astype(np.int32)", "dtype must be one of"),
        ("x * 1j", "complex128"),
        ("None", "result 1"),
    ],
)
def test_refusals(expression, message):
    with pytest.raises(nc.NormcError) as caught:
        nc.trace(eval(f"lambda x: {expression}"), nc.f32["N", 4])
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: nc.layer_norm(x, x[0, 0, :5]),
            r"layer_norm: gamma must have shape \[8\].*\[2, 3, 8\].*\[5\]",
        ),
        (lambda x: nc.batch_norm_train(x, x[0, 0]), "axis 1 of x .* channel_axis=-1"),
        (lambda x: nc.group_norm(x, 2), "2 groups for 3 channels"),
        (lambda x: nc.group_norm(x, 0), "0 groups"),
        (lambda x: nc.group_norm(x, 1.0), "groups must be an integer"),
        (lambda x: nc.instance_norm(x[0, 0]), "channel axes"),
        (lambda x: nc.rms_norm(x, axis=3), "axis 3 is out of range"),
        (lambda x: nc.rms_norm(x, axis=(1, -2)), "twice"),
        (lambda x: nc.rms_norm(x, eps=-1e-5), "eps must be finite and not negative, got -1e-05"),
        (lambda x: nc.rms_norm(x, eps=float("nan")), "eps must be finite"),
        (lambda x: nc.rms_norm(x, eps=np.float32(np.inf)), "eps must be finite"),
        (lambda x: nc.rms_norm(x, eps="small"), "eps must hold real numbers"),
        (lambda x: nc.rms_norm([[1], [1, 2]]), "x must be an array, got a ragged"),
        (lambda x: nc.rms_norm(None), "x must hold real numbers"),
        (lambda x: nc.rms_norm(x, epsilon=1), "epsilon"),
    ],
)
def test_bad_arguments_to_built_ins(call, message):
    with pytest.raises(nc.NormcError, match=message) as caught:
        call(normal(2, 3, 8))
    assert "test_dsl.py:" in str(caught.value)
