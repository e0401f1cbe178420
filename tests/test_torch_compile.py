"""Calls whose numbers, sizes and outside state change, eagerly and under torch.compile."""

import dataclasses
import types

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import normc as nc
import normc.torch
from normc.jit.kernel import Kernel
from support import double, normal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
REFUSAL = nc.NormcError, torch._dynamo.exc.TorchDynamoException  # the second quotes the first
NEEDS_OBJECTS = pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo passes no object")


@pytest.fixture(params=["no compile", "eager", "aot_eager", "dynamic"])
def run_as(request):
    """Makes a function that may be compiled three times."""
    torch._dynamo.reset()
    backend = "eager" if request.param == "eager" else "aot_eager"
    options = {"backend": backend, "dynamic": request.param == "dynamic" or None}
    with torch._dynamo.config.patch(recompile_limit=3):
        if request.param == "no compile":
            yield lambda function: function
        else:
            yield lambda function: torch.compile(function, fullgraph=True, **options)


@pytest.fixture
def kernels(monkeypatch):
    made, make = [], Kernel.__init__
    monkeypatch.setattr(Kernel, "__init__", lambda *args: made.append(args) or make(*args))
    return made


def assert_same(ours, theirs, shape, *others):
    """In value and in gradient."""
    x = double(normal(*shape)).requires_grad_()
    results = (function(x, *others) for function in (ours, theirs))
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sin().sum(), x)) for y in results))


def test_a_changing_float(run_as, kernels):
    norm = nc.torch.function(lambda x, eps: nc.rms_norm(x, eps=eps))
    ours = run_as(lambda x, eps: norm(x, eps=eps))
    for eps in np.linspace(0.1, 0.9, 12).tolist():
        assert_same(ours, lambda x, eps: functional.rms_norm(x, (8,), eps=eps), (3, 8), eps)
    assert len(kernels) <= 6  # three, each with its backward pass


def test_a_changing_int(run_as, kernels):
    scale = nc.torch.function(lambda x, step: x / step)
    ours = run_as(lambda x, step: scale(x, step))
    for step in range(2, 14):
        assert_same(ours, torch.div, (3, 8), step)
    assert len(kernels) <= 6


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def test_a_growing_axis(run_as, kernels):
    function = nc.torch.function(lambda x: softmax(x))
    ours = run_as(lambda x: function(x))
    for length in range(2, 14):
        assert_same(ours, lambda x: x.softmax(-1), (2, 3, length))
    assert len(kernels) <= 6


def test_a_transform_compiles_no_kernel(kernels):
    norm, x = nc.torch.function(nc.rms_norm), double(normal(3, 8))
    got = torch.func.vmap(lambda row: norm(row, eps=0.3))(x)
    torch.testing.assert_close(got, functional.rms_norm(x, (8,), eps=0.3))
    assert not kernels


def test_growing_images_with_fixed_groups(run_as):
    norm = nc.torch.function(nc.group_norm)
    ours = run_as(lambda x, groups: norm(x, groups))
    for side in range(3, 9):
        assert_same(ours, functional.group_norm, (2, 6, side, side + 1), 3)


def test_an_int_that_is_an_axis(run_as):
    function = nc.torch.function(lambda x, axis: x.sum(axis))
    ours = run_as(lambda x, axis: function(x, axis))
    for axis in 2, 3, 0:
        assert_same(ours, torch.sum, (2, 3, 4, 5), axis)


@pytest.mark.parametrize("dynamic", [None, True])
def test_inductor_with_changing_sizes_and_eps(dynamic):
    norm, backend = nc.torch.function(nc.layer_norm), CompileCounterWithBackend("inductor")
    options = {"fullgraph": True, "dynamic": dynamic, "backend": backend}
    ours = torch.compile(lambda x, eps: x + norm(x, eps=eps), **options)

    def theirs(x, eps):
        return x + functional.layer_norm(x, x.shape[1:], eps=eps)

    torch._dynamo.reset()
    for size in range(3, 9):
        assert_same(ours, theirs, (size, size + 2), 1 / size)
    assert backend.frame_count <= 3


@dataclasses.dataclass(eq=False)
class Settings:
    scale: float = 1.0


@pytest.mark.parametrize(
    ("program", "values"),
    [
        (lambda x, a: x * len(a), ["ab", "abc"]),
        pytest.param(lambda x, a: x * a.scale, [Settings(2.0), Settings(3.0)], marks=NEEDS_OBJECTS),
        (lambda x, a: x * a(1), [lambda one: one + 1, lambda one: one + 2]),
        (lambda x, a: x * np.dtype(a).itemsize - x * (a is np.float32), [np.float16, np.float32]),
        (lambda x, a: x * a[1], [(0.5, 2.0), (0.5, 3.0)]),
        (lambda x, a: x * (a * 2), [[1.0], [1.5]]),
        (lambda x, a: x * a, [np.array([2.0]), np.array([3.0])]),
        (lambda x, a: x * a, [np.float64(2), np.float64(3)]),
        (lambda x, a: x * a, [np.int64(2), np.int64(3)]),
    ],
    ids=["str", "object", "function", "type", "tuple", "list", "array", "float64", "int64"],
)
def test_other_arguments_may_change(run_as, program, values):
    function = nc.torch.function(program)
    ours = run_as(lambda x, a: function(x, a))
    for scale, value in zip([2, 3, 2], [*values, values[0]], strict=True):
        assert_same(ours, lambda x, _, scale=scale: x * scale, (3,), value)


def doubled(x):
    return x * 2


def tripled(x):
    return x * 3


@pytest.mark.parametrize("wrap", [lambda program: program, nc.jit], ids=["plain", "jitted"])
def test_a_function_that_is_made_in_compiled_code(run_as, wrap):
    ours = run_as(lambda x, program: nc.torch.function(program)(x))
    for program in doubled, tripled:
        assert_same(ours, lambda x, _, program=program: program(x), (3,), wrap(program))


def test_state_that_changes_even_before_the_backward_pass(run_as, kernels):
    state = types.SimpleNamespace()
    function = nc.torch.function(lambda x: np.tanh(x * state.scale))
    ours = run_as(lambda x: function(x))

    def total(x, term):
        result = 0
        for state.scale in np.linspace(0.1, 0.9, 12).tolist():
            result = result + term(x)
        return result

    theirs = lambda x: (x * state.scale).tanh()  # noqa: E731
    assert_same(lambda x: total(x, ours), lambda x: total(x, theirs), (3, 8))
    assert len(kernels) <= 6


def test_state_that_changes_a_compiled_shape_is_refused():
    state = types.SimpleNamespace(axis=0)
    function = nc.torch.function(lambda x: x.sum(state.axis))
    ours = torch.compile(lambda x: function(x), fullgraph=True, backend="aot_eager")
    assert_same(ours, lambda x: x.sum(0), (3, 8))
    state.axis = 1
    with pytest.raises(nc.TraceError, match="shapes and dtypes must not depend"):
        ours(double(normal(3, 8)).requires_grad_())


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_state_that_changes_under_a_compiled_transform_is_refused(transform):
    state, x = types.SimpleNamespace(scale=2.0), double(normal(3, 8))
    function = nc.torch.function(lambda x: np.tanh(x * state.scale).sum())
    ours = torch.compile(transform(lambda x: function(x)), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(ours(x), transform(lambda x: (x * 2).tanh().sum())(x))
    state.scale = 3.0
    with pytest.raises(nc.TraceError, match="pass that state as an argument"):
        ours(x)


def changes_state(change):
    source = f"""
scale, state, items, gain = 1.0, Settings(), [1.0], torch.ones(3)
def make():
    cell = 1.0
    function = nc.torch.function(lambda x: x * scale * state.scale * items[0] * cell)
    with_gain = nc.torch.function(lambda x: x * gain)
    with_object = nc.torch.function(lambda x, settings: x * settings.scale)
    def forward(x):
        global scale
        nonlocal cell
        {change}
    return forward
"""
    exec(source, names := dict(globals()))
    return names["make"]()


@pytest.mark.parametrize(
    "change",
    [
        "scale = 3.0; return function(x)",
        "cell = 3.0; return function(x)",
        "state.scale = 3.0; return function(x)",
        "items[0] = 3.0; return function(x)",
        "gain.fill_(3); return with_gain(x)",
        pytest.param("return with_object(x, Settings(3.0))", marks=NEEDS_OBJECTS),
    ],
)
def test_state_that_the_compiled_code_itself_changes(change):
    torch._dynamo.reset()
    with pytest.raises(REFUSAL, match=r"pass that \w+ as an argument"):
        torch.compile(changes_state(change), fullgraph=True, backend="aot_eager")(torch.ones(3))
    torch._dynamo.reset()
    assert_same(torch.compile(changes_state(change), backend="aot_eager"), tripled, (3,))


class Annealed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.function = 1.0, nc.torch.function(self.program)

    def program(self, x):
        return x * self.scale

    def forward(self, x):
        self.scale = self.scale / 2
        return self.function(x)


def test_a_compiled_module_that_changes_its_own_state():
    torch._dynamo.reset()
    compiled = torch.compile(module := Annealed(), backend="aot_eager")
    for _ in range(4):
        assert_same(compiled, lambda x: x * module.scale, (3,))


def test_a_change_to_other_state_breaks_no_graph():
    forward = changes_state("items[0] = 5.0; return nc.torch.function(tripled)(x)")
    assert_same(torch.compile(forward, fullgraph=True, backend="aot_eager"), tripled, (3,))


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile], ids=["no compile", "compile"])
@pytest.mark.parametrize("first", ["no_grad", "inference_mode", "frozen"])
def test_a_captured_parameter_is_refused_once_it_is_trained(wrap, first):
    torch._dynamo.reset()
    layer, x = torch.nn.LayerNorm(8).requires_grad_(first != "frozen"), torch.ones(3, 8)
    function = nc.torch.function(lambda x: x * layer.weight)
    ours = wrap(lambda x: function(x))
    for _ in range(2):
        layer.weight.data *= 2
        with getattr(torch, first, torch.enable_grad)():
            torch.testing.assert_close(ours(x), x * layer.weight)
    layer.requires_grad_()
    with pytest.raises(nc.DTypeError, match=r"arguments of nc\.torch\.function"):
        ours(x)


def test_integers_keep_their_dtype(run_as):
    def program(gain, u):
        return (u / 255 if u.dtype in (np.uint8, torch.uint8) else u) * gain

    function = nc.torch.function(lambda gain, u: (u / 255 if u.dtype == np.uint8 else u) * gain)
    ours = run_as(lambda gain, u: function(u=u, gain=gain))
    for dtype in torch.uint8, torch.int32:
        for values in [255, 0, 0], [0, 255, 255]:
            assert_same(ours, program, (3,), torch.tensor(values, dtype=dtype))
