import warnings

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases

import normc as nc
from catalog import CATALOG
from normc.checking.samples import sample_inputs
from normc.cli import main
from normc.onnx import OnnxError, export, find_norms, load
from normc_ir.core.node import OPS
from random_graphs import random_graph
from support import as_tuple, assert_accurate, normal

PREFIXES = (
    "layer_normalization",
    "rms_normalization",
    "group_normalization",
    "instancenorm",
    "batchnorm",
    "l1normalization",
    "l2normalization",
    "lpnormalization",
    "mvn",
)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # from the cases of other ops
    CASES = [
        case
        for case in collect_testcases(None)
        if case.name.removeprefix("test_").startswith(PREFIXES)
    ]


def in_onnxruntime(model, *arrays):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(
        None, {x.name: array for x, array in zip(model.graph.input, arrays, strict=True)}
    )


def model_of(signature, body, opset=21, functions=""):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "other": 1, "com.microsoft": 1]>'
    return onnx.parser.parse_model(f"{header} model {signature} {{ {body} }} {functions}")


def test_all_of_onnxs_cases_are_found():
    assert len(CASES) >= (108 if onnx.__version__.startswith("1.18") else 122)


@pytest.mark.parametrize("runner", ["interpreter", "numpy", "native"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_onnxs_own_cases(case, runner):
    graph = load(case.model)
    for inputs, expected in case.data_sets:
        results = (
            nc.interpret(graph, *inputs)
            if runner == "interpreter"
            else nc.compile(graph, runner)(*inputs)
        )
        for got, reference in zip(as_tuple(results), expected, strict=True):
            np.testing.assert_allclose(got, reference, case.rtol, case.atol, strict=True)


def test_group_norm_has_a_scale_per_group_in_opset_18():
    model = model_of(
        "(float[N,6,5] x, float[2] s, float[2] b) => (float[N,6,5] y)",
        "y = GroupNormalization<num_groups=2>(x, s, b)",
        18,
    )
    x, scale, bias = normal(3, 6, 5), normal(2), normal(2, seed=1)
    assert_accurate(
        nc.interpret(load(model), x, scale, bias),
        nc.group_norm(x, 2, scale.repeat(3), bias.repeat(3)),
    )


def test_symbolic_sizes_initializers_and_shape_arithmetic():
    model = model_of(
        "(float[batch,?,4] x) => (float[?,?] y) <float[4] gain = {1, 2, 3, 4}, "
        "int64 zero = {0}, int64[1] axes = {0}, int64[1] rest = {-1}>",
        """shape = Shape(x) rows = Gather(shape, zero) count = Cast<to=1>(rows)
        first = Unsqueeze(rows, axes) flat = Concat<axis=0>(first, rest)
        scaled = Mul(x, gain) shared = Div(scaled, count) y = Reshape(shared, flat)""",
    )
    graph, x = load(model), normal(2, 3, 4)
    assert str(graph.outputs[0].type) == "f32[batch, 4*N]"
    assert_accurate(nc.compile(graph)(x), in_onnxruntime(model, x)[0])


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("[wave] y = Sin(x)", 21, r"node 'wave' \(Sin\): this op is not supported"),
        ("[theirs] y = other.Sqrt(x)", 21, "node 'theirs' .* of other"),
        ("[root] y = Sqrt(x)", 99, "node 'root' .* opset must be 7 to 29, got 99"),
        ("[norm] y = LpNormalization<p=3>(x)", 21, "node 'norm' .* p must be 1 or 2"),
        ("[norm] y = LpNormalization<novel=1>(x)", 21, "node 'norm' .*novel"),
        ("[shape] y = Reshape(x, x)", 21, "node 'shape' .* known at load"),
    ],
)
def test_refusals_name_the_node(body, opset, message):
    with pytest.raises(OnnxError, match=message):
        load(model_of("(float[2] x) => (float[2] y)", body, opset))


def test_a_truncated_file(tmp_path):
    data = export(CATALOG["layer"].graph()).SerializeToString()
    for length in range(len(data)):
        (tmp_path / "cut.onnx").write_bytes(data[:length])
        with pytest.raises(OnnxError, match="truncated"):
            load(tmp_path / "cut.onnx")


NAMED = {
    "rms": "RMS",
    "layer": "Layer",
    "instance": "Instance",
    "group": "Group",
    "batch eval": "Batch",
    "gemma": "RMS",
    "add + rms": "RMS",
    "group + SiLU": "Group",
}


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("name", CATALOG)
def test_exports_match_in_onnxruntime_and_load_back(name, dtype):
    graph, inputs = CATALOG[name].graph(dtype), CATALOG[name].inputs(dtype)
    onnx.checker.check_model(model := export(graph), full_check=True)
    expected = as_tuple(nc.interpret(graph, *inputs))
    tolerance = {"llama": 2e-3, "gemma": 1e-5}.get(name)  # an inner cast may land one unit off
    for results in in_onnxruntime(model, *inputs), as_tuple(nc.interpret(load(model), *inputs)):
        for got, reference in zip(results, expected, strict=True):
            assert got.dtype == reference.dtype
            assert_accurate(got, reference, tolerance)
    if name in NAMED and dtype != np.float64:
        assert f"{NAMED[name]}Normalization" in [node.op_type for node in model.graph.node]


def test_random_graphs_and_every_op_export():
    seen = set()
    for seed in range(150):
        graph = random_graph(
            seed, [nc.f64, nc.f64, nc.f32] if seed % 5 == 0 else [nc.f64], casts=False
        )
        for derived in graph, nc.vjp_pair(graph)[seed % 2]:
            seen.update(node.op.name for node in derived.nodes)
            onnx.checker.check_model(model := export(derived), full_check=True)
            if seed % 5:
                inputs = sample_inputs(derived, {"N": 2, "M": 3}, np.random.default_rng(seed))
                for got, expected in zip(
                    in_onnxruntime(model, *inputs),
                    as_tuple(nc.interpret(derived, *inputs)),
                    strict=True,
                ):
                    np.testing.assert_allclose(
                        got, expected, rtol=1e-7, atol=1e-7, err_msg=str(seed)
                    )
    assert OPS.keys() - seen <= {"checked_eps"}


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = torch.nn.Conv1d(4, 4, 1), torch.nn.Linear(6, 6)
        self.norms = torch.nn.ModuleList(
            [torch.nn.GroupNorm(2, 4), torch.nn.BatchNorm1d(4), torch.nn.LayerNorm(6)]
        )
        self.gain = torch.nn.Parameter(torch.ones(6))
        for seed, parameter in enumerate(self.parameters()):
            parameter.data = torch.from_numpy(normal(*parameter.shape, seed=seed))

    def forward(self, x):
        for norm in self.norms:
            x = torch.nn.functional.gelu(norm(self.linear(self.conv(x).tanh())))
        x = self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        return torch.nn.functional.normalize(self.linear(x), dim=-1).softmax(-1)


def assert_norms_match_onnxruntime(path, *inputs):
    norms, model = find_norms(path), onnx.load(path)
    del model.graph.output[:]
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for norm in norms for name in (norm.input, norm.output)
    )
    values = in_onnxruntime(model, *inputs)
    for norm, x, y in zip(norms, values[::2], values[1::2], strict=True):
        assert_accurate(nc.compile(norm.graph)(x), y)
    return norms


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("opset", "layer_norm"), [(13, "decomposed layer norm"), (17, "LayerNormalization")]
)
def test_finding_the_norms_of_a_torch_export(opset, layer_norm, tmp_path, capsys):
    path, x = str(tmp_path / "model.onnx"), normal(3, 4, 6)
    torch.onnx.export(
        Network().eval(),
        (torch.from_numpy(x),),
        path,
        dynamo=False,
        opset_version=opset,
        input_names=["x"],
        dynamic_axes={"x": {0: "batch"}},
    )
    norms = assert_norms_match_onnxruntime(path, x)
    assert [norm.kind for norm in norms] == [
        "InstanceNormalization",
        "BatchNormalization",
        layer_norm,
        "decomposed RMS norm",
        "decomposed L2 norm",
    ]
    assert ["Add" in norms[i].output or "Layer" in norms[i].output for i in (0, 2)] == [True, True]
    assert (
        main(["list", path]) == main(["emit", f"{path}:2", "-o", str(tmp_path / "one.onnx")]) == 0
    )
    assert f"2: {layer_norm} of f32[" in capsys.readouterr().out
    assert_accurate(nc.interpret(load(tmp_path / "one.onnx"), x), nc.interpret(norms[2].graph, x))


def test_a_norm_whose_input_has_no_known_rank():
    model = model_of(
        "(float[2,3,2] x) => (float[2,3,2] y) <float[2] g = {1, 2}>",
        "h = other.Mystery(x) y = LayerNormalization(h, g)",
    )
    assert [str(norm.graph.inputs[0].type) for norm in find_norms(model)] == ["f32[N, 2]"]


@pytest.mark.download
def test_the_layer_norms_of_a_real_model():
    from huggingface_hub import hf_hub_download

    tokens = np.random.default_rng(0).integers(1000, 20000, (2, 9))
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    norms = assert_norms_match_onnxruntime(
        path, tokens, np.ones_like(tokens), np.zeros_like(tokens)
    )
    assert [norm.kind for norm in norms] == ["decomposed layer norm"] * 13
    assert all(norm.output.endswith("LayerNorm/Add_1_output_0") for norm in norms[:-1])


@pytest.mark.parametrize("axis", [0, 1])
def test_an_exported_maximum_keeps_a_nan(axis):
    def extremes(x):
        return x.max(axis), x.min(axis)

    x = np.float32([[np.nan, 1, 2, 0], [1, np.nan, 2, 0], [1, 2, 3, np.inf], [1, 2, -np.inf, 0]])
    model = export(nc.trace(extremes, nc.f32[4, 4]))
    np.testing.assert_array_equal(in_onnxruntime(model, x), extremes(x))


@pytest.mark.parametrize(
    "step",
    [
        "zero = Constant<value=float{0}>() m = Less(x, zero) i = Where(m, a, a)",
        "i = Pow(a, x)",
        "i = ReduceMean(a)",
        "i = ReduceL2(a)",
    ],
)
def test_integer_results_are_not_computed_as_floats(step):
    body = f"a = Constant<value=int64[2]{{2, 5}}>() {step} f = Cast<to=1>(i) y = Add(x, f)"
    with pytest.raises(OnnxError, match="integers are supported only in shape arithmetic"):
        load(model_of("(float[2] x) => (float[2] y)", body))
