import gc
import math
import pickle
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import normc as nc
from normc.jit.sharing import MAX_KERNELS
from support import normal

SHIFT = 1.0
ONE = np.float32([1])


@nc.jit
def scaled_rms(x, gamma):
    return 2 * nc.rms_norm(x, gamma)


def test_new_batch_sizes_share_a_kernel():
    gamma = normal(8)
    for program in nc.layer_norm, scaled_rms:
        assert len({program.kernel(normal(n, 8), gamma) for n in (0, 1, 8, 100)}) == 1
    shapes = (1, 8, 7, 7), (2, 8, 8, 5)
    assert len({nc.group_norm.kernel(normal(*shape), 2, gamma) for shape in shapes}) == 1


def test_sizes_become_numbers_where_the_program_needs_them():
    @nc.jit
    def program(x):
        return x * math.sqrt(len(x)) if x.shape[0] > 1 else -x

    assert [program(np.ones((n, 2)))[0, 0] for n in (4, 1, 9)] == [2, -1, 3]


def test_static_arguments_are_part_of_the_key():
    program = nc.jit(lambda x, c: 1 / (x * c))
    assert [program(ONE, c)[0] for c in (0.0, -0.0, 2, 4.0, 0.0)] == [
        np.inf,
        -np.inf,
        0.5,
        0.25,
        np.inf,
    ]


def test_keywords_in_any_order():
    program, a, b = nc.jit(lambda a, b: a - b), np.float32([5]), np.float32([3])
    for _ in range(2):
        assert program(b=a, a=a) == 0
        assert program(b=b, a=a) == program(a, b=b) == program(a=a, b=b) == 2


def test_what_a_function_captures_may_change(monkeypatch):
    table, settings, options = np.float32([1]), SimpleNamespace(scale=1.0), {"bias": 0.0}

    def shifted(x):
        return x + SHIFT

    program = nc.jit(lambda x: shifted(x) * (table + 0) * settings.scale + options["bias"])
    assert program(ONE) == program(ONE) == 2
    table[0] = 2
    assert program(ONE) == 4
    settings.scale = 2.0
    assert program(ONE) == 8
    options["bias"] = 1.0
    assert program(ONE) == 9
    monkeypatch.setitem(globals(), "SHIFT", 2.0)
    assert program(ONE) == 13


def test_methods_see_their_object_change():
    class Scale:
        @nc.jit
        def __call__(self, x):
            return x * self.factor

    scale = Scale()
    for scale.factor in 2.0, 3.0:
        assert scale(ONE) == scale(ONE) == scale.factor


def test_a_function_that_counts_its_traces_is_traced_once_per_type():
    traces = []
    program = nc.jit(lambda x: traces.append(1) or x + 1)
    for _ in range(3):
        program(ONE), program(ONE.astype(np.float64))
    assert len(traces) == 2


def test_caches_are_bounded():
    program = nc.jit(lambda x, c: x + c)
    first = weakref.ref(program.kernel(ONE, -1).function)
    for c in range(2 * MAX_KERNELS):
        program.kernel(ONE, c)
    gc.collect()
    assert first() is None


def test_pickling():
    x = normal(2, 8)
    for program in nc.rms_norm, scaled_rms, nc.jit(nc.rms_norm), scaled_rms.kernel(x, x[0]):
        np.testing.assert_array_equal(
            pickle.loads(pickle.dumps(program))(x, x[0]), program(x, x[0])
        )


def test_bad_arguments():
    with pytest.raises(nc.ArgumentError, match="target must be one of numpy"):
        nc.jit(abs, target="cuda")
    with pytest.raises(nc.DTypeError, match="c must be an array or hashable, got dict"):
        nc.jit(lambda x, c: x)(ONE, {})


def test_type_tests_go_as_they_do_on_arrays():
    def program(x, gain):
        x = x * gain if isinstance(gain, np.ndarray) else x
        return x * (2 if isinstance(x.shape[0], int) else 3) * (5 if x.shape[0] in {1, 2} else 7)

    for rows in 2, 3:
        x = normal(rows, 4)
        np.testing.assert_allclose(nc.jit(program)(x, x[0]), program(x, x[0]), rtol=1e-6)


def test_integer_arguments_keep_their_dtype_and_promote_as_in_numpy():
    pixels = np.uint8([0, 51, 255])
    for program in (
        lambda x, w: x / np.iinfo(x.dtype).max,
        lambda x, w: w * x[None],
        lambda x, w: x.mean(),
    ):
        for _ in range(2):
            np.testing.assert_allclose(
                nc.jit(program)(pixels, ONE), program(pixels, ONE), strict=True
            )


def test_a_function_may_not_store_a_traced_value():
    state = SimpleNamespace(total=0.0)

    def program(x):
        state.total = state.total + x.sum()
        return x

    with pytest.raises(nc.TraceError, match="stores a traced value"):
        nc.jit(program)(ONE)


def test_layers_trace_and_their_changes_are_seen():
    layer, x = nc.layers.BatchNorm(8).eval(), normal(2, 8)
    program = nc.jit(lambda x: 2 * layer(x))
    for layer.running_mean[0] in 0, 5:
        np.testing.assert_allclose(program(x), 2 * layer(x), rtol=1e-6)
    layer.train()
    with pytest.raises(nc.TraceError, match="training mode"):
        program(x)


class Labelled:
    """As pandas and xarray do, it converts to an array, but takes NumPy's operators for itself."""

    __array_ufunc__ = None

    def __array__(self, dtype=None, copy=None):
        return np.float32([[3, 4], [4, 3]])


class Sparse:
    def toarray(self):
        return np.ones((2, 2))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_an_argument_with_operators_of_its_own_is_refused():
    square, plain = nc.jit(lambda x: x * x), np.asarray(Labelled())
    for value, way in (
        (np.matrix(plain), "np.asarray"),
        (Labelled(), "np.asarray"),
        (Sparse(), "toarray"),
    ):
        np.testing.assert_array_equal(square(plain), plain * plain)
        with pytest.raises(nc.DTypeError, match=f"x must be a plain array.*{way}"):
            square(value)
    for value in np.matrix(plain), Labelled():
        np.testing.assert_allclose(nc.l2_normalize(value), plain / 5, 1e-6)


@pytest.mark.parametrize("copy", [np.copy, np.positive, lambda x: x.astype(x.dtype)])
def test_a_copy_of_an_argument_may_change_in_place(copy):
    def program(x):
        h = copy(x)
        h -= h.mean()
        return h, x

    np.testing.assert_allclose(nc.jit(program)(x := normal(5)), program(x), atol=1e-6)


def test_a_functions_name_does_not_choose_the_error(target):
    def reshape_norm(x, eps):
        return nc.rms_norm(x, eps=eps)

    with pytest.raises(nc.ArgumentError, match="eps must be finite"):
        nc.jit(reshape_norm, target=target)(ONE, np.float32(-1))
