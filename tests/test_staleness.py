"""A jitted function gives the result of calling it now, and compiles little to do so."""

import abc
import collections
import dataclasses
import enum
import functools
import importlib
import itertools
import math
import os
import random
import sys
import types
import typing

import numpy as np
import pytest

import normc as nc
from normc.jit import kernel as kernels
from normc.jit import traces
from support import assert_accurate, normal

X = normal(3, 4)
MODULES = abc, collections, dataclasses, enum, functools, itertools, math, os, random, types, typing
NAMES = {module.__name__: module for module in MODULES} | {"np": np, "nc": nc}

# Each entry defines f, and after "--" changes what f reads. These can be checked without tracing.
VISIBLE = """
c = 2; f = lambda x: x * c -- c = 3
c = 0.0; f = lambda x: 1 / (x * x * c) -- c = -0.0
c = types.SimpleNamespace(); f = lambda x: x * getattr(c, "e", 2) -- c.e = 3
c = types.SimpleNamespace(); f = lambda x: x * (c.e if hasattr(c, "e") else 2) -- c.e = 3
c = types.SimpleNamespace(e=2); n = "e"; f = lambda x: x * getattr(c, n) -- c.e = 3
c = types.SimpleNamespace(e=2); f = lambda x: x * c.__dict__["e"] -- c.e = 3
c = types.SimpleNamespace(g=np.exp); f = lambda x: c.g(x) -- c.g = np.tanh
c = types.SimpleNamespace(g=lambda x: x); f = lambda x: c.g(x) -- c.g = lambda x: -x
c = {"a": [1, {"b": 2}]}; f = lambda x: x * c["a"][1]["b"] -- c["a"][1]["b"] = 3
c = {}; f = lambda x: x * c.get("e", 2) -- c["e"] = 3
c = {1}; f = lambda x: x * len(c) -- c.add(2)
c = collections.OrderedDict(a=1, b=2); f = lambda x: x * [*c.values()][0] -- c.move_to_end("a")
c = np.ones(4); f = lambda x: x * c -- c[2] = 3
c = np.ones(8); v = c[::2]; f = lambda x: x * v.sum() -- c[2] = 3
c = (np.ones(4),); f = lambda x: x * c[0] -- c[0][2] = 3
c = np.ones(4); f = lambda x, c=c: x * c -- c[2] = 3
f = lambda x, c=2: x * c -- f.__defaults__ = (3,)
f = lambda x, *, c=2: x * c -- f.__kwdefaults__["c"] = 3
f = lambda x: x * 2 -- f.__code__ = (lambda x: x * 3).__code__
f = lambda x: x * f.c; f.c = 2 -- f.c = 3
f = lambda x: abs(x) -- abs = np.exp
c = [2]; f = functools.partial(lambda x, c: x * c[0], c=c) -- c[0] = 3
c = 2; g = nc.jit(lambda x: x * c); f = lambda x: g(x) -- c = 3
c = 2; g = nc.grad(lambda x: (x * x * c).sum()); f = lambda x: g(x) -- c = 3
c = 2; f = lambda x: sum(x * c for _ in range(2)) -- c = 3
c = {"e": 2}; g = c.get; f = lambda x: x * g("e") -- c["e"] = 3
m = types.ModuleType("m"); m.e = 2; f = lambda x: x * m.e -- m.e = 3
n = nc.layers.RMSNorm(4); f = lambda x: n(x) -- n.eps = 3.0
n = nc.layers.RMSNorm(4); f = n -- n.weight[1] = 3
class C: e = 2|c = C(); f = lambda x: x * c.e -- C.e = 3
class C: e = 2|c = C(); f = lambda x: x * c.e -- c.e = 3
class C: e = 2|class D: e = 3|c = C(); f = lambda x: x * c.e -- c.__class__ = D
class C: e = 2|class D(C): pass|f = lambda x: x * D().e -- C.e = 3
class C: __slots__ = "e"|c = C(); c.e = 2; f = lambda x: x * getattr(c, "e") -- c.e = 3
class C: e = property(lambda s: s._e)|c = C(); c._e = 2; f = lambda x: x * c.e -- c._e = 3
class C: __getitem__ = lambda s, k: s.d[k]|c = C(); c.d = [2]; f = lambda x: x * c[0] -- c.d[0] = 3
class C: __getattr__ = lambda s, k: d[k]|c = C(); d = {"e": 2}; f = lambda x: x * c.e -- d["e"] = 3
class C: __float__ = lambda s: e|c = C(); e = 2.0; f = lambda x: x * float(c) -- e = 3.0
class C(dict): __missing__ = lambda s, k: e|c = C(); e = 2; f = lambda x: x * c[0] -- e = 3
class C: g = lambda s, x: x * s.e|c = C(); c.e = 2; f = c.g -- c.e = 3
class C: g = lambda s, x: x|c = C(); f = lambda x: c.g(x) -- C.g = lambda s, x: -x
class C: g = classmethod(lambda k, x: x * k.e)|C.e = 2; f = lambda x: C.g(x) -- C.e = 3
class C: g = lambda s, x: x * e|class D(C): g = lambda s, x: super().g(x)|e = 2; f = D().g -- e = 3
class C(nc.layers.RMSNorm): pass|n = C(4); f = lambda x: n(x) -- n.weight[1] = 3
@dataclasses.dataclass|class C: e: float|c = C(2); f = lambda x: x * [c][0].e -- c.e = 3
class C(typing.NamedTuple): e: list|c = C([2]); f = lambda x: x * c.e[0] -- c.e[0] = 3
class M(type): __call__ = lambda k: c|C = M("C", (), {}); c = 2; f = lambda x: x * C() -- c = 3
class M(type): __getattr__ = lambda *_: c|C = M("C", (), {}); c = 2; f = lambda x: x * C.e -- c = 3
class M(type): e = property(lambda k: c)|C = M("C", (), {}); c = 2; f = lambda x: x * C.e -- c = 3
n = {}; exec("class C: pass", n); c = n["C"](); f = lambda x: x * getattr(c, "e", 2) -- c.e = 3
class C: __e__ = [2]|c = C(); f = lambda x: x * getattr(c, "__e__")[0] -- C.__e__[0] = 3
class C:| def __init__(s): s.e = e|e = 2; c = C(); f = lambda x: x * type(c)().e -- e = 3
class C(enum.Enum): A = 1; B = 2|c = C.A; f = lambda x: x if c is C.A else -x -- c = C.B
"""
# These hide their state, so the function is traced on every call.
HIDDEN = """
c = types.SimpleNamespace(e=2); f = lambda x: (lambda e: x * e)(**vars(c)) -- c.e = 3
c = collections.UserDict(e=2); f = lambda x: x * c["e"] -- c["e"] = 3
c = collections.deque([2]); f = lambda x: x * c[0] -- c[0] = 3
d = {"e": 2}; c = types.MappingProxyType(d); f = lambda x: x * c["e"] -- d["e"] = 3
class C: pass|class D(C): e = 2|f = lambda x: x * C.__subclasses__()[0].e -- D.e = 3
c = bytearray([2]); f = lambda x: x * c[0] -- c[0] = 3
c = np.array([[2], None], object); f = lambda x: x * c[0][0] -- c[0][0] = 3
c = 2; f = lambda x: x * globals()["c"] -- c = 3
c = 2; f = lambda x: x * eval("c") -- c = 3
c = 2; g = functools.cache(lambda: c); f = lambda x: x * g() -- c = 3; g.cache_clear()
c = 2; g = np.vectorize(lambda t: t * c); f = lambda x: x * g(1.0) -- c = 3
c = 2; g = np.frompyfunc(lambda t: t * c, 1, 1); f = lambda x: x * g(1.0) -- c = 3
os.environ["SCALE"] = "2"; f = lambda x: x * int(os.environ["SCALE"]) -- os.environ["SCALE"] = "3"
path.write_text("2"); f = lambda x: x * int(path.read_text()) -- path.write_text("3")
p = str(path); np.savetxt(p, [2]); f = lambda x: x * np.loadtxt(p) -- np.savetxt(p, [3])
"""
# Each call of these has another result.
ADVANCING = """
r = np.random.default_rng(0); f = lambda x: x + r.random() + r.random(x.shape)
np.random.seed(0); f = lambda x: x + np.random.rand()
random.seed(0); f = lambda x: x + random.random()
c = itertools.count(4); f = lambda x: x + next(c) + len(x)
c = list(range(20)); f = lambda x: x + c.pop() + len(x)
c = 4|def f(x): global c; c += 1; return x * c * len(x)
c = types.SimpleNamespace(n=4)|def f(x): c.n += 1; return x * c.n * len(x)
c = np.zeros(1)|def f(x): c[0] += 1; return x * c * len(x)
c = [0] * 4|def f(x): c.append(0); return x * len(c) * len(x)
"""


def defined(source, **more):
    exec(source.replace("|", "\n"), names := NAMES | more | {"__name__": "user"})
    return names


def counter(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.fixture
def compiled(monkeypatch):
    return counter(monkeypatch, kernels, "Kernel")


@pytest.mark.parametrize("entry", (VISIBLE + HIDDEN.lstrip()).strip().splitlines())
def test_a_change_is_seen(entry, monkeypatch, tmp_path):
    monkeypatch.setenv("SCALE", "")
    source, change = entry.split(" -- ")
    names, traced = (
        defined(source, path=tmp_path / "c"),
        counter(monkeypatch, traces, "record_call"),
    )
    program, results = nc.jit(names["f"]), []
    for step in "", change:
        exec(step, names)
        with np.errstate(divide="ignore"):
            results.append(names["f"](X))
        for _ in range(3):
            traced.clear()
            np.testing.assert_allclose(program(X), results[-1], 1e-5)
        assert not traced or entry in HIDDEN
    assert not np.allclose(*results)


@pytest.mark.parametrize("source", ADVANCING.strip().splitlines())
def test_a_function_that_advances_runs_once_a_call(source, compiled):
    plain = defined(source)["f"]
    expected = [plain(X) for _ in range(8)]
    program = nc.jit(defined(source)["f"])
    np.testing.assert_allclose([program(X) for _ in range(8)], expected, 1e-5, 1e-6)
    assert len(compiled) <= 3


def test_a_reloaded_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (file := tmp_path / "reloaded_helper.py").write_text("def scale(x): return x * 2")
    helper = importlib.import_module("reloaded_helper")
    program = nc.jit(lambda x: helper.scale(x))
    np.testing.assert_array_equal(program(X), X * 2)
    file.write_text("def scale(x): return x * 32")
    importlib.reload(helper)
    np.testing.assert_array_equal(program(X), X * 32)


def test_arguments_that_are_equal_but_differ():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        scale: float = dataclasses.field(compare=False)

    program = nc.jit(lambda x, settings: x * settings.scale)
    for scale in 2.0, 4.0:
        np.testing.assert_array_equal(program(X, Settings(scale)), X * scale)


def softmax(x, mask=0):
    e = np.exp(x + mask - (x + mask).max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    "program",
    [
        softmax,
        lambda x: softmax(x / math.sqrt(x.shape[-1]), -np.arange(x.shape[-1], dtype=x.dtype)),
        lambda x: softmax(x.reshape(x.shape[0], -1)),
        lambda x: x + 1e3 - (x + 1e3).sum(-1, keepdims=True) / x.shape[-1] > 1e3,
    ],
)
def test_a_growing_axis_becomes_a_symbol(program, compiled, target):
    jitted = nc.jit(program, target=target)
    for length in range(2, 40):
        x = normal(2, 6, 1, length)
        assert_accurate(jitted(x), program(x.astype(np.float64)))
    assert len(compiled) <= 3


def test_decoding_from_one_token_with_a_mask(compiled):
    jitted = nc.jit(softmax)
    for length in range(1, 30):
        x, mask = normal(1, 12, 1, length), normal(length)
        assert_accurate(jitted(x, mask), softmax(x.astype(np.float64), mask))
    assert len(compiled) <= 3


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_changing_float_becomes_an_input(dtype, compiled, target):
    def program(x, c):
        return np.where(x == c, 9, x * (1 - c) if c > 0 else x)

    jitted, numbers = nc.jit(program, target=target), np.linspace(0.1, 0.9, 20)
    x = numbers.astype(dtype)
    for c in numbers.tolist():
        expected = np.where(x == c, 9, x.astype(float) * (1 - c))
        got = jitted(x, c)
        assert got.dtype == dtype
        assert_accurate(got, expected)
    assert len(compiled) <= 3
    assert_accurate(jitted.kernel(x, c)(x), expected)


def test_a_tiny_number_becomes_an_input_in_float64(compiled):
    jitted, x = nc.jit(lambda x, c: x * c), np.ones(2)
    assert [jitted(x, 10.0**-n)[0] for n in range(40, 50)] == [10.0**-n for n in range(40, 50)]
    assert len(compiled) <= 3


def test_a_shared_kernel_keeps_numbers_beyond_float32(target):
    jitted = nc.jit(lambda x, c: x / np.sqrt(x * x + c), target=target)
    for c in 0.1, 0.2, 0.3, 1e-60, 1e60:
        x = np.float32([c**0.5])
        np.testing.assert_allclose(jitted(x, c), 0.5**0.5, 1e-6)
