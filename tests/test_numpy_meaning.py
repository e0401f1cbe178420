"""Under jit, an expression has the values and the type that it has on plain arrays."""

import random
import warnings

import ml_dtypes
import numpy as np
import pytest

import normc as nc

DTYPES = [
    bool,
    ml_dtypes.bfloat16,
    *["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"],
]
NUMBERS = "2", "3", "0.5", "0.1", "1.5", "True", "a.shape[0]", "(a.shape[0] - 1)"
UNARY = """
-{}; abs({}); np.square({}); np.sqrt(abs({})); np.tanh({}); np.sign({}); np.exp(np.minimum({}, 2))
{}[None].sum(-1); {}.mean(-1, keepdims=True); {}.max(); {}[None].min(-1); {}.std()
{}.var(0, ddof=np.int64(1)); {}[None].any(-1); {}.all()
{}.sum(dtype=bool); {}[None].sum(-1, dtype=np.float32); {}.mean(dtype=np.float64)
np.linalg.norm({}, 1, -1); np.linalg.norm({}); {}.astype(np.float32); {}.astype(np.float16)
{}.astype(bool); np.ones_like({}); np.copy({}); {} ** 2; np.fabs({}); np.isfinite({}); {}[None].T.T
np.sum({}, where=b > 1); np.clip({}, 1, None); np.logical_not({}); nc.sigmoid({}); +{}
"""
BINARY = """
{} + {}; {} - {}; {} * {}; {} / (abs({}) + 1); np.maximum({}, {}); np.minimum({}, {})
np.where(a > 1, {}, {}); np.clip({}, {}, 3); np.logical_and({}, {})
np.ones((4, 1)) * {} @ (b * {}).T
"""
COMPARISONS = "{} < {}", "{} <= {}", "{} == {}", "np.maximum({}, 0.1) == {}"


def forms(text):
    return text.strip().replace("\n", "; ").split("; ")


def expression(rng, depth):
    def leaf():
        return rng.choice(["a", "b", "captured", "scalar", rng.choice(NUMBERS)])

    if not depth:
        return rng.choice("ab")
    if rng.random() < 0.15:  # of leaves only, since rounding could tip any other
        return f"({rng.choice(COMPARISONS).format(rng.choice('ab'), leaf())})"
    if rng.random() < 0.5:
        return f"({rng.choice(forms(UNARY)).format(expression(rng, depth - 1))})"
    operands = [expression(rng, depth - 1), rng.choice([leaf(), expression(rng, depth - 1)])]
    rng.shuffle(operands)
    return f"({rng.choice(forms(BINARY)).format(*operands)})"


class Wrapped(Exception):
    """NumPy's integers left their range, or a half lost digits: the documented difference."""


class Watched(np.ndarray):
    """Repeats each of NumPy's steps in float64, to notice those."""

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        plain = [np.asarray(x) if isinstance(x, Watched) else x for x in inputs]
        options = {k: np.asarray(v) if isinstance(v, Watched) else v for k, v in options.items()}
        result = np.asarray(getattr(ufunc, method)(*plain, **options))
        if result.dtype.kind in "iu":
            wide = [np.asarray(x, float) for x in plain]
            if np.any(result != getattr(ufunc, method)(*wide, **options | {"dtype": float})):
                raise Wrapped
        elif not np.isfinite(result).all():
            raise Wrapped
        return result.view(Watched)


def compare(seed, target):
    """Whether NumPy gave a result to compare with."""
    rng, data = random.Random(seed), np.random.default_rng(seed)

    def array(*shape):
        return data.choice([0, 0.1, 0.5, 1, 1.5, 2, 3], shape).astype(rng.choice(DTYPES))

    a, b, captured, scalar = array(4, 3), array(4, 3), array(3), array(1)[0]
    text = expression(rng, rng.randint(1, 3))
    function = eval(
        f"lambda a, b: {text}", {"np": np, "nc": nc, "captured": captured, "scalar": scalar}
    )
    try:
        with warnings.catch_warnings(action="error"):
            function(a.view(Watched), b.view(Watched))
            expected = np.asarray(function(a, b))
    except (Wrapped, TypeError, ValueError, OverflowError, RuntimeWarning, IndexError):
        return False
    case = f"{text} on {[x.dtype.name for x in (a, b, captured, scalar)]}"
    got = nc.jit(function, target=target)(a, b)
    assert got.shape == expected.shape, case
    assert got.dtype == (np.float64 if expected.dtype.kind in "iu" else expected.dtype), case
    # Small integers and bools give half precision too, and NumPy rounds that at every step.
    is_narrow = "float16" in text or min(x.itemsize for x in (a, b, captured, scalar)) <= 2
    tolerance = 0.04 if is_narrow or any(map(text.count, "<=")) else 1e-5
    scale = tolerance * (1 + abs(expected.astype(float)).max())
    np.testing.assert_allclose(got.astype(float), expected.astype(float), 0, scale, err_msg=case)
    return True


@pytest.mark.parametrize(("target", "seeds"), [("numpy", range(600)), ("native", range(600, 700))])
def test_random_expressions(target, seeds):
    assert sum(compare(seed, target) for seed in seeds) > len(seeds) / 2


F16, F32 = np.float16, np.float32
DARK = np.uint8([10])


@pytest.mark.parametrize(
    ("program", "argument"),
    [
        (lambda x: np.where(x == -1e30, 0, x), F32([-1e30, 1])),
        (
            lambda x: np.where(x > 0, x * x, -1e30) / 1e30 * (np.where(x > 0, x, -1e30) == -1e30),
            F32([-1, 1e15]),
        ),
        (lambda h: h == 1e-5, F16([1e-5, 1])),
        (lambda h: h == 2049, F16([2048, 1])),
        (lambda h: h == h.shape[0], np.full((2049, 1), 2048, F16)),
        (lambda h: np.clip(h, -0.1, 0.1) <= 0.1, F16([1, -1])),
        (lambda h: np.clip(h, -0.1, 0.1).astype(F32) == F32(F16(0.1)), F16([1, -1])),
        (lambda h: (h + 1).astype(F16).astype(F32), F16([2048])),
        (lambda h: (h + 1).astype(F16, copy=False) - h, F16([2048])),
        (lambda x: (x + 1).astype(F32).astype(float), F32([2**24])),
        (lambda x: (x - DARK) / 0.001, np.uint8([250])),
        (lambda a: a.astype(F32) / abs(a).max(), np.int16([3, -6])),
        (lambda m: m.astype(int).sum() * F32(2), np.array([True, True])),
        (lambda h: h * np.prod(h.shape[:-1]), np.full((300, 4), 60000, F16)),
        (lambda x: x * {"n3": 2}.get(f"n{x.shape[0]}", 1), np.ones((3, 2), F32)),
        (lambda x: x if np.isscalar(x.max()) and isinstance(x.size / 2, float) else -x, F32([[1]])),
        (lambda t: t / 1e9, 2**60 + np.arange(4)),
    ],
)
def test_the_very_same_values_and_type(program, argument, target):
    np.testing.assert_allclose(
        nc.jit(program, target=target)(argument), program(argument), 1e-7, strict=True
    )


def test_integers_that_float64_cannot_tell_apart_are_refused():
    times = 2**60 + np.arange(4)
    for program in lambda t: t - t.min(), lambda t: t == t.max():
        jitted = nc.jit(program)
        np.testing.assert_array_equal(jitted(times - 2**60), program(times - 2**60))
        with pytest.raises(nc.ArgumentError, match=r"t must hold integers below 2\*\*53"):
            jitted(times)
    with pytest.raises(nc.ArgumentError, match=r"argument 1 must hold integers below"):
        nc.jit(lambda n: (times + n) - times)(np.arange(4))


def test_a_number_is_told_from_an_array_with_no_axes():
    program = nc.jit(lambda x, s: x * s if isinstance(s, float) else x)
    for s, expected in [(np.float64(2), 2), (np.array(2.0), 1), (2.0, 2), (np.float32(2), 1)] * 2:
        assert program(np.ones(1), s) == expected


def test_a_program_cannot_hide_a_refusal():
    def program(x):
        try:
            return x * float(x.max())
        except TypeError:
            return x

    with pytest.raises(nc.TraceError, match=r"float\(\) needs the value"):
        nc.jit(program)(F32([2]))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_captured_array_with_operators_of_its_own_is_refused():
    matrix = np.matrix(np.eye(2))
    with pytest.raises(nc.DTypeError, match="argument 2 must be a plain array, got a matrix"):
        nc.jit(lambda x: x * matrix)(np.ones((2, 2)))


def test_integers_do_not_take_fractions_in_place():
    def program(n):
        n = n.copy()
        n /= 2
        return n

    with pytest.raises(nc.DTypeError, match="cannot store float64 in int64"):
        nc.jit(program)(np.arange(3))
