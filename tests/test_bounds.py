"""No value may escape its enclosure, with no tolerance, against 200-bit arithmetic."""

import mpmath
import numpy as np
import pytest

import lipschitz
import normc as nc
from catalog import CATALOG
from normc.bounds import Box, epsilon, linear
from normc.checking.samples import sample_inputs
from random_graphs import random_graph
from support import normal
from test_numerics import textbook_layer_norm

exact = np.vectorize(mpmath.mpf, otypes=[object])


@pytest.fixture(autouse=True)
def precision():
    with mpmath.workprec(200):
        yield


def exact_parts(x, left, right, mixed, eps, centered=True):
    """Uses the quotient rule on the variance, a route that the bounds do not share."""
    z, a, b, c = map(exact, (x, left, right, mixed))
    if centered:
        z, a, b, c = (v - v[0] - (v - v[0]).mean() for v in (z, a, b, c))
    t = (z * z).mean() + eps
    ta, tb, tab = 2 * (z * a).mean(), 2 * (z * b).mean(), 2 * (a * b + z * c).mean()
    r = 1 / mpmath.sqrt(t)
    ra, rb, rab = (
        -r * ta / (2 * t),
        -r * tb / (2 * t),
        r * (3 * ta * tb / (4 * t * t) - tab / (2 * t)),
    )
    return z * r, a * r + z * ra, c * r + a * rb + b * ra + z * rab


def assert_inside(box, numbers, note=None):
    for lo, number, hi in zip(np.ravel(box.lo), np.ravel(numbers), np.ravel(box.hi), strict=True):
        assert not (number < lo or number > hi), (float(lo), number, float(hi), note)


def awkward_box(rng, n, may_be_extreme):
    scale = 10.0 ** rng.choice(
        [0, 0, 0, -3, 3, 9] + [-300, -160, -20, 100, 160, 300] * may_be_extreme
    )
    shape = rng.choice(["normal", "normal", "constant", "ties", "outlier"])
    center = rng.standard_normal(n) * (shape != "constant")
    center = np.round(center) if shape == "ties" else center
    center[0] += 100 * (shape == "outlier")
    radius = rng.choice([0, 0, 1e-15, 1e-6, 0.01, 0.3, 3]) * rng.choice(
        [1, rng.random(n).round(1)][rng.integers(2)] * np.ones(n), n
    )
    offset = rng.choice([0, 0, 1e9])
    return Box(scale * (center - radius) + offset, scale * (center + radius) + offset)


def points_of(box, rng):
    """Vertices, inner points, and the points of least variance."""
    n = len(box.lo)
    level = rng.choice(np.concatenate([box.lo, box.hi, [0, box.lo.mean()]]))
    lonely = np.clip(level, box.lo, box.hi)
    index = rng.integers(n)
    lonely[index] = rng.choice([box.lo[index], box.hi[index]])
    inner = np.clip(box.lo + rng.random(n) * box.width, box.lo, box.hi)
    return [np.where(rng.random(n) < 0.5, box.lo, box.hi)] * 2 + [
        inner,
        lonely,
        np.clip(level, box.lo, box.hi),
    ]


def awkward_problem(seed):
    rng = np.random.default_rng(seed)
    n = rng.choice([1, 2, 2, 3, 4, 9, 30])
    boxes = [awkward_box(rng, n, rng.random() < 0.3) for _ in range(4)]
    samples = [[points_of(box, rng)[rng.integers(5)] for box in boxes] for _ in range(12)]
    return rng, boxes, samples, float(rng.choice([1e-5, 1e-5, 1e-12, 0.25, 1e-300]))


@pytest.mark.parametrize("seed", range(150))
def test_nothing_escapes_the_norms(seed):
    rng, boxes, samples, eps = awkward_problem(seed)
    n = len(boxes[0].lo)
    gamma, beta = rng.standard_normal((2, n))
    layer = nc.bounds.layer_norm(*boxes, gamma, beta, eps=eps)
    loose = nc.bounds.layer_norm(*boxes, gamma, beta, eps=eps, method="epsilon")
    rms, l2 = nc.bounds.rms_norm(*boxes, gamma, eps=eps), nc.bounds.l2_normalize(*boxes, eps)
    for box, wider in zip(layer, loose, strict=True):
        assert np.all((wider.lo <= box.lo) & (box.lo <= box.hi) & (box.hi <= wider.hi))
    for sample in samples:
        for box, numbers, shift in zip(layer, exact_parts(*sample, eps), (beta, 0, 0), strict=True):
            assert_inside(box, numbers * gamma + shift)
        for box, numbers in zip(rms, exact_parts(*sample, eps, False), strict=True):
            assert_inside(box, numbers * gamma)
        for box, numbers in zip(l2, exact_parts(*sample, mpmath.mpf(eps) / n, False), strict=True):
            assert_inside(box, numbers / mpmath.sqrt(n))


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_nothing_escapes_the_rule_for_long_rows(seed, monkeypatch):
    monkeypatch.setattr(linear, "DENSE_LIMIT", 0)
    _, boxes, samples, eps = awkward_problem(seed)
    result = nc.bounds.layer_norm(*boxes, eps=eps)
    for sample in samples:
        for box, numbers in zip(result, exact_parts(*sample, eps), strict=True):
            assert_inside(box, numbers)


def test_a_point_gives_a_thin_box():
    x, *directions = normal(4, 3, 768, dtype=np.float64)
    assert all(box.width.max() < 1e-9 for box in nc.bounds.layer_norm(x + 1e9, *directions))


def test_the_value_is_attained():
    box = Box.around(normal(3, dtype=np.float64), 0.4)
    grid = np.stack(np.meshgrid(*np.linspace(box.lo, box.hi, 61).T), -1).reshape(-1, 3)
    for name in "layer_norm", "rms_norm":
        result, samples = (
            getattr(nc.bounds, name)(box, None, None, None).value,
            getattr(nc, name)(grid),
        )
        assert result.contains(samples)
        for end, attained in (result.hi, samples.max(0)), (-result.lo, -samples.min(0)):
            exact_case = (end > 0) | (name == "rms_norm")
            np.testing.assert_allclose(end[exact_case], attained[exact_case], atol=0.01)


def test_differentials_are_close_to_their_linear_range():
    x, *directions = normal(4, 64, dtype=np.float64)
    result = nc.bounds.layer_norm(Box.around(x, 1e-4), *directions)
    base = np.array(exact_parts(x, *directions, 1e-5), float)
    moves = [
        np.array(exact_parts(x + 1e-4 * step, *directions, 1e-5), float) - base
        for step in np.eye(64)
    ]
    np.testing.assert_allclose([box.width for box in result], 2 * np.abs(moves).sum(0), rtol=0.01)


def test_the_epsilon_rule_by_hand():
    x, left = Box([[0, 2]], [[2, 4]]), np.array([[1.0, -1]])
    np.testing.assert_allclose(epsilon.centered_radii(x), [[3, 3]])
    assert epsilon.magnitude(Box([-3, 1], [2, 5])).tolist() == [3, 5]
    assert 2 <= epsilon.mean_radius([1, 3]) < 2 + 1e-12
    result = nc.bounds.layer_norm(
        x, left, 2 * left, 3 * left, [1, -2], [5, 5], eps=0.25, method="epsilon"
    )
    # t = 2, qL = 6, qR = 12, qLR = 22, rL = 24, rR = 48, rLR = 1728 + 88
    np.testing.assert_allclose([box.hi[0] for box in result], [[11, 17], [74, 148], [5550, 11100]])


def test_the_epsilon_rule_has_its_fifth_power_term():
    """With t, u, a and b all 1 and c = 0, that term is half of the bound."""
    row = np.array([1.0, -1])
    result = nc.bounds.layer_norm(row, row, row, None, eps=1.0, method="epsilon")
    np.testing.assert_allclose(result.second.hi, [1 + 1 + 1 + 3] * 2)


def test_flat_boxes_and_trailing_shapes():
    flat = Box.around(normal(24, dtype=np.float64), 0.1)
    rows, cube = (
        epsilon.rows_from_flat(flat, 6),
        Box(flat.lo.reshape(4, 2, 3), flat.hi.reshape(4, 2, 3)),
    )
    for method in "tight", "epsilon":
        by_rows = nc.bounds.layer_norm(rows, rows, rows, rows, method=method)
        by_axes = nc.bounds.layer_norm(cube, cube, cube, cube, axis=(1, 2), method=method)
        row = Box(rows.lo[2], rows.hi[2])
        np.testing.assert_array_equal(by_axes.second.hi.reshape(4, 6), by_rows.second.hi)
        np.testing.assert_allclose(
            nc.bounds.layer_norm(row, row, row, row, method=method).second.hi, by_rows.second.hi[2]
        )
    with pytest.raises(nc.ShapeError, match="rows of width 5"):
        epsilon.rows_from_flat(flat, 5)


@pytest.mark.parametrize(
    ("name", "program", "options"),
    [
        ("instance_norm", nc.instance_norm, {}),
        ("group_norm", nc.group_norm, {"groups": 2}),
        ("batch_norm", nc.batch_norm_train, {}),
    ],
)
def test_channel_norms(name, program, options):
    x, left = normal(2, 3, 5, 4, dtype=np.float64)
    gamma, options = normal(4, dtype=np.float64), options | {"channel_axis": -1}
    result = getattr(nc.bounds, name)(Box.around(x, 1e-6), left, left, None, gamma, **options)
    graph = nc.trace(program, nc.f64[x.shape], gamma=gamma, **options)
    for box, expected in zip(result, nc.interpret(nc.jvp(graph), x, left), strict=False):
        assert box.contains(expected)
        assert box.width.max() < 1e-3


@pytest.mark.parametrize(
    "program",
    [
        textbook_layer_norm,
        lambda x: (
            2 * (x - x.mean(-1, keepdims=True)) / (x.var(-1, keepdims=True) + 1e-5) ** 0.5 / 2
        ),
        lambda x: (x - x.mean(-1)[:, None]) * nc.rsqrt(1e-5 + np.maximum(x.var(-1), 0))[:, None],
    ],
)
def test_hand_written_norms_get_the_tight_rule(program):
    x, left = normal(2, 2, 12, dtype=np.float64)
    box = Box.around(x, 0.5)
    result = nc.bounds.enclose_differentials(
        nc.trace(program, nc.f32["N", 12]), box, left=left, right=left
    )
    for got, expected in zip(result, nc.bounds.layer_norm(box, left, left, None), strict=True):
        np.testing.assert_allclose(got.width, expected.width, rtol=1e-9)


def assert_encloses_graph(graph, centers, radius, rng):
    """The interpreter itself rounds, so here alone there is a tolerance."""
    floats = [node.name for node in graph.inputs if node.dtype.is_float]
    boxes = [x if x.dtype == bool else Box.around(x, radius) for x in centers]
    left, right, mixed = (
        {
            name: rng.standard_normal(x.shape)
            for name, x in zip(graph.input_names, centers, strict=True)
            if name in floats
        }
        for _ in range(3)
    )
    results = nc.bounds.enclose_differentials(graph, *boxes, left=left, right=right, mixed=mixed)
    results = [
        r
        for r, y in zip(
            [results] if len(graph.outputs) == 1 else results, graph.outputs, strict=True
        )
        if y.dtype.is_float
    ]
    twice = nc.jvp(nc.jvp(graph))
    for _ in range(3):
        point = [
            x if x.dtype == bool else x + radius * rng.uniform(-1, 1, x.shape) for x in centers
        ]
        outputs = nc.interpret(twice, *point, *left.values(), *right.values(), *mixed.values())
        outputs, count = [y for y in outputs if y.dtype != bool], len(results)
        for index, result in enumerate(results):
            for box, y in zip(result, (outputs[index + k * count] for k in (0, 1, 3)), strict=True):
                slack = 1e-9 * (1 + abs(y))
                assert np.all((box.lo - slack <= y) & (y <= box.hi + slack) | ~np.isfinite(y))
    return results


@pytest.mark.parametrize("name", CATALOG)
def test_every_example_can_be_enclosed(name):
    graph = nc.parse(str(CATALOG[name].graph(np.float64)).replace("f32", "f64"))
    results = assert_encloses_graph(
        graph, CATALOG[name].inputs(np.float64), 1e-5, np.random.default_rng(0)
    )
    assert all(box.width.max() < 1 for result in results for box in result)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    graph, rng = random_graph(seed, [nc.f64]), np.random.default_rng(seed)
    assert_encloses_graph(
        graph, sample_inputs(graph, {"N": 2, "M": 3}, rng), rng.choice([1e-3, 0.3]), rng
    )


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (nc.exp, mpmath.exp),
        (nc.tanh, mpmath.tanh),
        (lambda x: nc.log(abs(x)), lambda x: mpmath.log(abs(x))),
        (nc.sigmoid, lambda x: 1 / (1 + mpmath.exp(-x))),
        (lambda x: abs(x) ** 0.3, lambda x: abs(x) ** mpmath.mpf(0.3)),
        (lambda x: x**-3 + x**4, lambda x: x**-3 + x**4),
        (
            lambda x: x * nc.sqrt(np.ones_like(x) * 2) / 3 - 0.1,
            lambda x: x * mpmath.sqrt(2) / 3 - 0.1,
        ),
    ],
)
def test_elementwise_ops_hold_to_the_last_bit(function, reference):
    x = normal(400, dtype=np.float64) * 10.0 ** np.random.default_rng(0).integers(-8, 4, 400)
    box = nc.bounds.enclose(nc.trace(function, nc.f64["N"]), x)
    assert_inside(box, [reference(number) for number in exact(x)])
    assert np.mean(box.width < 1e-12 * abs(box.hi)) > 0.8


def test_sums_and_products_hold_to_the_last_bit():
    a, b = normal(5, 200, dtype=np.float64), normal(200, 3, dtype=np.float64)
    graph = nc.trace(
        lambda a, b: (a @ b, a.sum(1), a.mean(1), a.var(1)), nc.f64[5, 200], nc.f64[200, 3]
    )
    A, B = exact(a), exact(b)
    expected = A @ B, A.sum(1), A.mean(1), ((A - A.mean(1, keepdims=True)) ** 2).mean(1)
    for box, numbers in zip(nc.bounds.enclose(graph, a, b), expected, strict=True):
        assert_inside(box, numbers)


def test_a_cast_is_enclosed():
    x = np.array([0.1, 1e-9, 65519.0, 1e6])
    box = nc.bounds.enclose(nc.trace(lambda x: x.astype(np.float16), nc.f64[4]), x)
    assert box.contains([float(np.float16(0.1)), 0, 65504, np.inf])


def test_overflow_and_division_by_zero_give_infinite_ends():
    graph = nc.trace(lambda x: (1 / x, x * x * x - x * x, nc.exp(x)), nc.f64[2])
    quotient, cubic, growth = nc.bounds.enclose(graph, Box([-1, 1e200], [1, 1e200]))
    assert (quotient.lo[0], quotient.hi[0], cubic.hi[1], growth.hi[1]) == (-np.inf, *[np.inf] * 3)
    assert not np.isnan([cubic.lo, cubic.hi, growth.lo]).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nc.bounds.layer_norm(x, x, x, x, eps=0), "eps must be positive"),
        (lambda x: nc.bounds.layer_norm(x, x, x, x, eps=np.inf), "eps must be finite"),
        (
            lambda x: nc.bounds.layer_norm(x, x, x, x, [1, np.nan, 1]),
            r"gamma must be finite, got nan at \[1\]",
        ),
        (
            lambda x: nc.bounds.layer_norm(x, x, x[0], x),
            r"right must have its input's shape \[2, 3\], got \[3\]",
        ),
        (lambda x: nc.bounds.layer_norm(x, x, x, x, x[:, 0]), r"gamma must have shape \[3\]"),
        (lambda x: nc.bounds.layer_norm(x, x, x, x, axis=2), "axis 2 is out of range"),
        (lambda x: nc.bounds.layer_norm(x, x, x, x, method="best"), "method must be one of"),
        (lambda x: Box(x, x - 1), r"lo must not be above hi, got 1.0 > 0.0 at \[0, 0\]"),
        (lambda x: Box(x, x * np.inf), "hi must be finite"),
        (lambda x: Box(x, x[0]), "one shape"),
        (
            lambda x: nc.bounds.enclose(nc.trace(nc.exp, nc.f32[3]), x),
            r"x must be f32\[3\], got shape",
        ),
        (
            lambda x: nc.bounds.enclose_differentials(
                nc.trace(nc.exp, nc.f32[2, 3]), x, left={"z": x}
            ),
            "got ..z",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(nc.NormcError, match=message):
        call(np.ones((2, 3)))


def test_the_lipschitz_example(tmp_path):
    rows = lipschitz.main(tmp_path / "plot.png")
    assert all(sampled <= certified for _, sampled, certified in rows)
    assert rows[0][2] < 1.1 * rows[0][1]
    assert (tmp_path / "plot.png").stat().st_size


@pytest.mark.parametrize("scale", [10.0**power for power in range(-6, 7, 2)])
def test_a_bound_whose_terms_nearly_overflow(scale):
    lo, hi = scale * np.array([0, -5.6e83, 1e74]), scale * np.array([0, 0, 1e74])
    value, zero = nc.bounds.layer_norm(Box(lo, hi), *np.zeros((3, 3))).value, np.zeros(3)
    for corner in lo, hi:
        assert_inside(value, exact_parts(corner, zero, zero, zero, 1e-5)[0])
