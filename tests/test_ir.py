import pickle
import shutil

import numpy as np
import pytest

import normc as nc
from catalog import CATALOG
from normc_ir import ops, passes
from normc_ir.core.node import OPS, Family, constant, placeholder
from support import normal

HEADER = "normc 1\ngraph f(x: f32[N, 4]) {\n"


def op_names(graph):
    return [node.op.name for node in graph.nodes]


def test_nodes_are_immutable_and_checked_when_built():
    x, y = placeholder("x", nc.f32["N", 4]), placeholder("y", nc.f32["N", 5])
    with pytest.raises(AttributeError):
        x.name = "z"
    with pytest.raises(nc.ShapeError, match=r"add: .*f32\[N, 4\] and f32\[N, 5\]"):
        ops.add(x, y)
    with pytest.raises(nc.DTypeError, match="one dtype"):
        ops.add(x, x.retyped(nc.f64))


def test_the_verifier():
    x, y = placeholder("x", nc.f32["N"]), placeholder("y", nc.f32["N"])
    with pytest.raises(nc.GraphError, match="not one of the graph's inputs"):
        nc.Graph("f", [x], [x + y])
    with pytest.raises(nc.GraphError, match="names must differ"):
        nc.Graph("f", [x, x], [x])
    with pytest.raises(nc.GraphError, match=r"size M .* cannot be read"):
        nc.Graph("f", [x], [constant(1.0).spread(nc.Shape(["M"]))])


def test_sizes_are_products():
    graph = nc.trace(lambda x: x.reshape(-1, 2, x.shape[1] * 3), nc.f32["2*N", "T", 6])
    assert graph.outputs[0].shape == ("2*N", 2, "3*T")
    assert nc.compile(graph)(normal(4, 5, 6)).shape == (4, 2, 15)
    with pytest.raises(nc.ShapeError, match=r"\(3, 5, 6\)"):
        nc.interpret(graph, normal(3, 5, 6))


@pytest.mark.parametrize("op", OPS.values(), ids=str)
def test_every_op_is_complete(op):
    assert op is ops.input_ or op.evaluate or op.body
    assert len(op.partials) == op.arity or (op.family is Family.COMPOSITE and op.body)
    assert op.interval or op.body or op.family is Family.LEAF
    assert len(op.transposes) in (0, op.arity)


def test_folding_merging_and_dead_code():
    def program(x):
        scale = nc.sqrt(np.ones_like(x) * 4)
        return (x + 1) * (x + 1) * scale, nc.exp(x)

    graph = nc.trace(program, nc.f32[3])
    assert "sqrt" not in op_names(passes.fold_constants(graph))
    assert op_names(passes.merge_common_subexpressions(graph)).count("add") == 1
    assert "exp" not in op_names(passes.remove_dead_code(graph, keep=[0]))
    assert nc.interpret(nc.optimize(graph), np.float32([0, 1, 2]))[0].tolist() == [2, 8, 18]


def test_passes_respect_signed_zeros_and_nan():
    graph = nc.trace(lambda x: (1 / (x * 0.0), 1 / (x * -0.0), x / x), nc.f32[2])
    results = nc.compile(nc.optimize(graph))(np.float32([1, np.inf]))
    np.testing.assert_array_equal(results, [[np.inf, np.nan], [-np.inf, np.nan], [1, np.nan]])


@pytest.mark.parametrize("name", CATALOG)
def test_text_and_pickle_round_trip(name):
    graph = CATALOG[name].graph()
    assert str(nc.parse(str(graph))) == str(pickle.loads(pickle.dumps(graph))) == str(graph)


@pytest.mark.parametrize("dtype", [nc.f16, nc.bf16, nc.f32, nc.f64])
def test_constants_round_trip_bit_for_bit(dtype):
    bits = np.random.default_rng(0).integers(0, 256, 8000, np.uint8).view(dtype.dtype)
    with np.errstate(all="ignore"):
        table = np.concatenate([bits[bits == bits], np.array([-0.0, np.inf, np.nan], dtype.dtype)])
    for part in table[-200:], table:  # listed, and encoded, in emitted files
        graph = nc.parse(str(nc.trace(lambda x, part=part: part, dtype[()])))
        assert graph.outputs[0].params["value"].tobytes() == part.tobytes()
        assert nc.compile(graph)(0.0).tobytes() == part.tobytes()


@pytest.mark.parametrize(
    ("text", "position", "message"),
    [
        ("", (1, 1), "expected 'normc'"),
        ("normc 2\ngraph", (1, 7), "version 1, got version 2"),
        (HEADER + "  y: f32[N, 4] = frob(x)", (3, 18), "expected an op, got 'frob'"),
        (HEADER + "  y: f32[N, 4] = add(x, z)", (3, 25), "'z' is not defined"),
        (HEADER + "  y: f32[N, 5] = exp(x)", (3, 3), "exp gives f32[N, 4]"),
        (HEADER + "  y: f32[N, 1] = sum(x, axes=[2])", (3, 3), "sum: axes"),
        (HEADER + "  y: f32[3] = constant(value=[1, 2])", (3, 30), "2 elements do not fill"),
        (HEADER + "  x: f32[N, 4] = exp(x)", (3, 3), "defined twice"),
        (HEADER + "  return x", (3, 11), "the end of the text"),
    ],
)
def test_bad_text_gives_line_and_column(text, position, message):
    with pytest.raises(nc.ParseError) as caught:
        nc.parse(text)
    assert (caught.value.line, caught.value.column) == position
    assert message in str(caught.value)


def test_every_intermediate_value():
    def program(x):
        h = x + 1
        return h * h

    graph = nc.trace(program, nc.f32[2])
    values = nc.interpret(graph, np.float32([1, 2]), intermediates=True)
    assert len(values) == len(graph.nodes)
    assert (values["h"].tolist(), values["h"].dtype) == ([2, 3], np.float64)


def test_the_drawing():
    graph = nc.Graph('a "b"', [x := placeholder('"\\', nc.f32[2])], [ops.exp(x)])
    assert "n0 -> n1" in graph.to_dot()
    svg = graph._repr_svg_()
    assert "<svg" in svg if shutil.which("dot") else svg is None


def test_a_deep_graph_needs_no_recursion():
    def program(x):
        for _ in range(1500):
            x = x + 1
        return x

    graph = nc.parse(str(nc.trace(program, nc.f32["N"])))
    assert nc.compile(graph)(np.float32([0])) == nc.interpret(graph, np.float32([0])) == 1500
