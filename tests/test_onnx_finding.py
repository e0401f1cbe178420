"""Each norm of a model is listed with a graph that matches onnxruntime, or is reported."""

import numpy as np
import onnx
import pytest

import normc as nc
from normc.cli import main
from normc.onnx import OnnxError, UnreadableNormWarning, find_norms, load
from support import assert_accurate, normal
from test_onnx import in_onnxruntime, model_of

pytestmark = pytest.mark.filterwarnings("error::normc.onnx.UnreadableNormWarning")

STORED = """<float[4] g = {1, 2, 3, 4}, float[4] b = {4, 1, 0, 2}, float eps = {0.01},
    int64[1] last = {-1}, int64[1] second = {1}, bool yes = {1}, int64 once = {1}>"""
X = normal(2, 3, 4)
MEAN_SQUARE = "q = Mul(x, x) v = ReduceMean(q, last) e = Add(v, eps) s = Sqrt(e)"
CENTERED = """m = ReduceMean(x, last) c = Sub(x, m) q = Mul(c, c) v = ReduceMean(q, last)
    e = Add(v, eps) s = Sqrt(e)"""
NO_RANK = (
    "shape = Shape(x) all = Greater(shape, last) kept = Compress(shape, all) h = Reshape(x, kept)"
)


def model_with(body, functions=""):
    return model_of(f"(float[B,T,4] x) => (float[?,?,?] y) {STORED}", body, functions=functions)


def matching_norms(model, *arrays):
    norms, names = find_norms(model), {model.graph.output[0].name}
    for norm in norms:
        names.update(norm.inputs, [norm.output])
    for node in model.graph.node:
        if node.op_type == "EmbedLayerNormalization":
            node.output.append(norms[0].input)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(names))
    values = dict(zip(sorted(names), in_onnxruntime(model, *arrays), strict=True))
    for norm in norms:
        takes_rows = len(norm.graph.inputs[0].shape) < values[norm.input].ndim
        *inputs, expected = (
            x.reshape(-1, x.shape[-1]) if takes_rows else x
            for x in map(values.get, (*norm.inputs, norm.output))
        )
        assert_accurate(nc.compile(norm.graph)(*inputs), expected)
    return norms


LISTED = {
    "p = LayerNormalization(x, g) q = LayerNormalization(x, b) y = Add(p, q)": ["x p", "x q"],
    f"{MEAN_SQUARE} p = Div(x, s) l = ReduceL2(x, last) r = Div(x, l) y = Add(p, r)": [
        "x p",
        "x r",
    ],
    f"{CENTERED} p = Div(c, s) y = LayerNormalization(p, g)": ["x p", "p y"],
    f"{CENTERED} r = Reciprocal(s) i = Mul(r, g) p = Mul(x, i) o = Mul(m, i) d = Sub(b, o) "
    "y = Add(p, d)": ["x y"],
    f"{CENTERED} w = Sin(g) p = Mul(w, c) y = Div(p, s)": ["x w y"],
    f"{MEAN_SQUARE} same = Cast<to=1>(x) p = Div(same, s) y = Mul(g, p)": ["x y"],
    "l = ReduceL1(x, second) y = Div(x, l)": ["x y"],
    "a = Abs(x) p = Pow(a, eps) l = ReduceSum(p, last) y = Div(x, l)": ["x y"],
    "w = Sin(g) y = LayerNormalization(x, w, b)": ["x w y"],
    "h = com.microsoft.Gelu(x) y = LayerNormalization<axis=2>(h, g)": ["h y"],
    "h = com.microsoft.Gelu(x) y = LpNormalization<axis=1>(h)": ["h y"],
    f"{NO_RANK} y = LayerNormalization(h, g)": ["h y"],
    f"{NO_RANK} l = ReduceL2(h, last) y = Div(h, l)": ["h y"],
    "y = SimplifiedLayerNormalization<epsilon=0.1>(x, g)": ["x y"],
    "h = Sin(x) y = com.microsoft.SkipLayerNormalization(x, h, g, b, g)": ["x h y"],
    f"{NO_RANK} y = com.microsoft.SkipSimplifiedLayerNormalization(h, x, g)": ["h x y"],
    "m = ReduceMean(x, last) y = Div(x, m)": [],
    "q = Mul(x, x) v = ReduceMean(q, last) y = Mul(x, v)": [],
}


@pytest.mark.parametrize("body", LISTED, ids=range(len(LISTED)))
def test_listed_norms_match_onnxruntime(body):
    norms = matching_norms(model_with(body), X)
    assert [" ".join([*norm.inputs, norm.output]) for norm in norms] == LISTED[body]


@pytest.mark.parametrize(
    "norm", ["z = LayerNormalization(x, g)", f"{CENTERED} p = Div(c, s) z = Mul(p, g)"]
)
@pytest.mark.parametrize(
    ("body", "place"),
    [
        (
            "[n] y = If(yes) <then_branch = t () => (float[B,T,4] z) { NORM }, "
            "else_branch = f () => (float[B,T,4] z) { z = Neg(x) }>",
            "n.then_branch",
        ),
        (
            "[n] y = Loop(once, yes, x) <body = t (int64 i, bool on, float[B,T,4] old) => "
            "(bool go, float[B,T,4] z) { go = Identity(on) NORM }>",
            "n.body",
        ),
        (
            "[n] y = Scan(x, g) <num_scan_inputs=1, body = t (float[B,T,4] old, float i) => "
            "(float[B,T,4] z) { NORM }>",
            "n.body",
        ),
        ("y = other.Block(x, g, last, eps)", ""),
    ],
)
def test_norms_in_subgraphs_and_functions(body, place, norm):
    function = (
        f'<domain: "other", opset_import: ["": 21]> Block (x, g, last, eps) => (z) {{ {norm} }}'
    )
    model = model_with(body.replace("NORM", norm), "" if place else function)
    (found,) = find_norms(model)
    assert found.subgraph == place
    assert_accurate(nc.compile(found.graph)(X), in_onnxruntime(model, X)[0])


@pytest.mark.parametrize("call", ["Block", "Block<e=2.0>", "Outer", "Outer<f=2.0>"])
def test_a_functions_attribute_and_its_default(call):
    function = """<domain: "other", opset_import: ["": 21]> Block <e: float = 0.5> (x, g) => (z)
        { z = LayerNormalization<epsilon: float = @e>(x, g) }
        <domain: "other", opset_import: ["": 21, "other": 1]> Outer <f: float = 0.25> (x, g) => (z)
        { h = other.Block(x, g) z = other.Block<e: float = @f>(h, g) }"""
    model = model_with(f"y = other.{call}(x, g)", function)
    (expected,), y = in_onnxruntime(model, X), X
    for norm in find_norms(model):
        y = nc.interpret(norm.graph, y)
    assert_accurate(y, expected)
    assert_accurate(nc.interpret(load(model), X), expected)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("h = other.Mystery(x) [n] y = LayerNormalization<axis=1>(h, g)", "rank of 'h'"),
        ("h = other.Mystery(x) [n] y = InstanceNormalization(h, g, b)", "rank of 'h'"),
        ("w = other.Mystery(x) [n] y = LayerNormalization(x, w)", "rank of 'w'"),
        ("[n] y = com.microsoft.GroupNorm(x, g, b)", "not supported"),
        ("[n] y = LRN<size=3>(x)", "not supported"),
        ("[n] y = LpNormalization<p=3>(x)", "p must be"),
        (f"{MEAN_SQUARE} r = other.Invert(s) [n] y = Mul(x, r)", "Invert.*not supported"),
    ],
)
def test_unreadable_norms_are_reported(body, reason, tmp_path, capsys):
    onnx.save(model_with(body), path := str(tmp_path / "model.onnx"))
    with pytest.warns(UnreadableNormWarning, match=f"'n'.*{reason}") as caught:
        assert find_norms(path) == []
    assert main(["list", path]) == 0
    assert capsys.readouterr().out == f"-: {caught[0].message}\n"


def test_functions_of_another_opset():
    function = """<domain: "other", opset_import: ["": 13]> Block (x) => (z)
        { l = ReduceL2<axes=[-1]>(x) z = Div(x, l) }
        <domain: "other", opset_import: ["": 21]> Inner (x) => (z) { z = LpNormalization(x) }
        <domain: "other", opset_import: ["": 13, "other": 1]> Outer (x) => (z)
        { z = other.Inner(x) }"""
    with pytest.warns(UnreadableNormWarning, match="other opsets") as caught:
        assert find_norms(model_with("h = other.Block(x) y = other.Outer(h)", function)) == []
    assert [warning.message.subgraph for warning in caught] == ["Block", "Inner"]


@pytest.mark.parametrize(
    "body", ["y = LayerNormalization(x, g)", f"{CENTERED} p = Div(c, s) y = Mul(p, g)"]
)
def test_external_weights(body, tmp_path):
    model, path = model_with(body), tmp_path / "model.onnx"
    (expected,), gain = in_onnxruntime(model, X), model.graph.initializer[0]
    gain.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(gain), "g"))
    onnx.save(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    assert_accurate(nc.interpret(find_norms(path)[0].graph, X), expected)
    (tmp_path / "w.bin").unlink()
    for source in path, onnx.load(path, load_external_data=False):
        with pytest.warns(UnreadableNormWarning, match="'g' in the external file 'w.bin'"):
            assert find_norms(source) == []
        with pytest.raises(OnnxError, match="external file"):
            load(source)


@pytest.mark.parametrize("command", ["list", "ir", "emit"])
@pytest.mark.parametrize("name", [b"AAAA", b"BBBB", b"CCCC", b"model", b"LpNorm"])
def test_a_name_that_is_not_utf8(name, command, tmp_path, capsys):
    model = model_of("(float[BBBB] AAAA) => (float[?] y)", "[CCCC] y = LpNormalization(AAAA)")
    path = tmp_path / "bad.onnx"
    path.write_bytes(model.SerializeToString().replace(name, b"\xff" * len(name)))
    assert main([command, str(path)]) == 2
    assert "must be UTF-8" in capsys.readouterr().err


@pytest.mark.download
def test_a_model_that_onnxruntime_has_optimized():
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokens = np.random.default_rng(0).integers(1000, 20000, (2, 9), np.int32)
    model = optimize_model(path, "bert", 12, 384).model
    tokens = tokens.astype(
        onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    )
    norms = matching_norms(model, tokens, np.ones_like(tokens), np.zeros_like(tokens))
    kinds = ["EmbedLayerNormalization", *["SkipLayerNormalization"] * 12]
    assert [norm.kind for norm in norms] == kinds
