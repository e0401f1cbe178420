"""Sizes, integers, element types and onnxruntime's own norms, against onnxruntime or NumPy."""

import numpy as np
import pytest

import normc as nc
from normc.onnx import OnnxError, load
from support import as_tuple, assert_accurate, normal
from test_onnx import in_onnxruntime, model_of


def assert_matches_onnxruntime(model, *arrays):
    graph, expected = load(model), in_onnxruntime(model, *arrays)
    for target in "numpy", "native":
        for got, reference in zip(
            as_tuple(nc.compile(graph, target)(*arrays)), expected, strict=True
        ):
            assert got.dtype == reference.dtype
            assert_accurate(got, reference)


@pytest.mark.parametrize(
    "step",
    [
        *(f"i = {op}(n, three)" for op in ("Add", "Sub", "Div", "Mod", "Max", "Min", "Pow")),
        "j = Sub(three, n) i = Div(j, three)",
        "j = Neg(n) i = Mod(j, three)",
        "j = Add(n, n) k = Sub(j, three) i = Mul(k, n)",
        "j = Greater(n, three) i = Where(j, n, three)",
        "j = Equal(n, three) i = Cast<to=7>(j)",
        "j = Sub(shape, three) i = ReduceProd(j)",
        "i = ReduceSum(shape)",
        "i = Clip(n, zero, three)",
        "i = Identity(shape)",
        "j = Constant<value=int64{300}>() i = Cast<to=2>(j)",
        "j = Constant<value=int32{-7}>() k = Cast<to=6>(three) i = Div(j, k)",
        "j = Cast<to=9>(three) i = Cast<to=7>(j)",
    ],
)
def test_arithmetic_on_sizes(step):
    model = model_of(
        "(float[N,2] x) => (float[N,2] y) <int64 zero = {0}, int64 three = {3}>",
        f"shape = Shape(x) n = Gather(shape, zero) {step} f = Cast<to=1>(i) y = Add(x, f)",
    )
    for rows in 1, 3, 8:
        assert_matches_onnxruntime(model, normal(rows, 2))


@pytest.mark.parametrize(
    ("types", "body", "shapes"),
    [
        ("float[?,4] a, float[?,4] b", "y = Add(a, b)", [(3, 4), (3, 4)]),
        ("float[P,?] a, float[Q,4] b", "y = Max(a, b)", [(3, 4), (3, 4)]),
        ("float[?,?] a, float[?,?] b", "y = MatMul(a, b)", [(3, 4), (4, 2)]),
        ("float[?,?] a, float[?] b", "y = LayerNormalization(a, b)", [(3, 4), (4,)]),
        ("float[?,?,?] a, float[4] b", "y = InstanceNormalization(a, b, b)", [(3, 4, 5), (4,)]),
        ("float[?,4] a, float[?,2] b", "s = Shape(b) y = Reshape(a, s)", [(3, 4), (6, 2)]),
    ],
)
def test_unknown_sizes_that_must_be_equal(types, body, shapes):
    model = model_of(f"({types}) => (float[] y)", body)
    assert_matches_onnxruntime(model, *(normal(*s, seed=i) for i, s in enumerate(shapes)))


def test_sizes_that_cannot_be_equal():
    with pytest.raises(OnnxError, match="cannot broadcast"):
        load(model_of("(float[?,4] a, float[?,3] b) => (float[] y)", "y = Add(a, b)"))


@pytest.mark.parametrize(
    "body",
    [
        "y, z = SimplifiedLayerNormalization<epsilon=0.1>(x, g)",
        'y, "", "", z = com.microsoft.SkipLayerNormalization(x, s, g)',
        'y, "", "", z = com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, s, g, b, g)',
        'y, "", "", z = com.microsoft.SkipSimplifiedLayerNormalization(x, s, g, b)',
    ],
)
def test_onnxruntimes_norms(body):
    model = model_of(
        "(float[?,?,4] x, float[?,4] s, float[4] g, float[4] b) => (float[] y, float[] z)", body
    )
    assert_matches_onnxruntime(model, normal(2, 3, 4), normal(3, 4), normal(4), normal(4, seed=1))


FORMULAS = {
    "Clip(x, low, high)": lambda x: x.clip(0, 1),
    "Relu(x)": lambda x: x.clip(0),
    "MatMul(x, x)": lambda x: x @ x,
    "ReduceL2(x)": lambda x: np.sqrt((x * x).sum(keepdims=True)),
    "ReduceMean(x)": lambda x: x.mean(keepdims=True),
    "Sigmoid(x)": lambda x: 1 / (1 + np.exp(-x)),
    "Reciprocal(x)": lambda x: 1 / x,
    "Pow(x, two)": lambda x: x**2,
    "LpNormalization(x)": lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
    "MeanVarianceNormalization<axes=[0, 1]>(x)": lambda x: (x - x.mean()) / x.std(),
    "RMSNormalization<epsilon=0.0>(x, x)": lambda x: x * x / np.sqrt((x * x).mean(-1)[:, None]),
}


@pytest.mark.parametrize(("name", "dtype"), [("float16", nc.f16), ("bfloat16", nc.bf16)])
@pytest.mark.parametrize("call", FORMULAS)
def test_half_precision_keeps_its_declared_type(call, name, dtype):
    model = model_of(
        f"({name}[3,3] x) => ({name}[] y) "
        f"<int64 zero = {{0}}, float one = {{1}}, int64 two = {{2}}>",
        f"low = CastLike(zero, x) high = CastLike(one, x) y = {call}",
    )
    x = normal(3, 3, dtype=dtype.dtype)
    got = nc.compile(load(model))(x)
    assert got.dtype == x.dtype
    assert_accurate(got, FORMULAS[call](x.astype(np.float64)))


@pytest.mark.parametrize("step", ["s = Add(a, b)", "s = Constant<value=int64[1]{2049}>()"])
def test_a_cast_to_half_precision_rounds(step):
    body = f"{step} h = Cast<to=10>(s) y = Cast<to=1>(h)"
    graph = load(model_of("(float16[1] a, float16[1] b) => (float[1] y)", body))
    assert nc.compile(graph)(np.float16([2048]), np.float16([1])) == np.float16(2049) == 2048
