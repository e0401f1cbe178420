"""What is timed: each program as normc's user, a textbook and torch's user would write it."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches NumPy the name "bfloat16")
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import custom_norms
import normc as nc
import transformer_norms
import vision_norms

EPS = 1e-5


# Textbook formulas. `xp` is numpy, jax.numpy or torch.


def along(parameter, x, axis):
    return (
        parameter if axis in (-1, x.ndim - 1) else parameter.reshape(-1, *[1] * (x.ndim - 1 - axis))
    )


def standardized(xp, x, axes, eps=EPS):
    centered = x - x.mean(axes, keepdims=True)
    return centered / xp.sqrt((centered * centered).mean(axes, keepdims=True) + eps)


def rms(xp, x, gamma, eps=EPS):
    return x / xp.sqrt((x * x).mean(-1, keepdims=True) + eps) * gamma


def l2(xp, x):
    return x / xp.sqrt((x * x).sum(-1, keepdims=True) + 1e-12)


def layer(xp, x, gamma, beta):
    return standardized(xp, x, -1) * gamma + beta


def group(xp, x, gamma, beta, axis=1):
    if axis == 1:
        y = standardized(xp, x.reshape(len(x), 32, -1), -1)
    else:
        y = standardized(xp, x.reshape(len(x), -1, 32, x.shape[-1] // 32), (1, 3))
    return y.reshape(x.shape) * along(gamma, x, axis) + along(beta, x, axis)


def instance(xp, x, gamma, beta):
    return standardized(xp, x, (2, 3)) * along(gamma, x, 1) + along(beta, x, 1)


def batch(xp, x, gamma, beta, axis=1):
    axes = tuple(i for i in range(x.ndim) if i != axis % x.ndim)
    return standardized(xp, x, axes) * along(gamma, x, axis) + along(beta, x, axis)


def batch_eval(xp, x, gamma, beta, mean, var):
    gamma, beta, mean, var = (along(parameter, x, 1) for parameter in (gamma, beta, mean, var))
    return (x - mean) / xp.sqrt(var + EPS) * gamma + beta


def add_rms(xp, x, residual, gamma):
    h = x + residual
    return h, rms(xp, h, gamma, 1e-6)


def ada(xp, x, scale, shift):
    return standardized(xp, x, -1, 1e-6) * (1 + scale[:, None]) + shift[:, None]


def group_silu(xp, x, gamma, beta):
    h = group(xp, x, gamma, beta)
    return h / (1 + xp.exp(-h))


# The same with torch's fused ops. `F` is torch.nn.functional.


def channels_first(function):
    """A channels-last array is a permuted view to torch, which has kernels for that layout."""
    return lambda F, x, *rest: function(F, x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)


def torch_group(F, x, gamma, beta):
    return F.group_norm(x, 32, gamma, beta)


def torch_batch(F, x, gamma, beta):
    return F.batch_norm(x, None, None, gamma, beta, training=True)


def torch_add_rms(F, x, residual, gamma):
    h = x + residual
    return h, F.rms_norm(h, gamma.shape, gamma, 1e-6)


def torch_ada(F, x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


@dataclass(frozen=True)
class Program:
    function: Callable  # normc's
    textbook: Callable
    torch: Callable
    parameters: Callable  # the other inputs' names and shapes, given the shape of x
    options: dict = field(default_factory=dict)


def vectors(axis, *names):
    return lambda shape: dict.fromkeys(names, (shape[axis],))


FIRST, LAST = vectors(1, "gamma", "beta"), vectors(-1, "gamma", "beta")
PROGRAMS = {
    "rms": Program(
        nc.rms_norm, rms, lambda F, x, g: F.rms_norm(x, g.shape, g, EPS), vectors(-1, "gamma")
    ),
    "l2": Program(nc.l2_normalize, l2, lambda F, x: F.normalize(x, dim=-1), vectors(-1)),
    "layer": Program(nc.layer_norm, layer, lambda F, x, g, b: F.layer_norm(x, g.shape, g, b), LAST),
    "group": Program(nc.group_norm, group, torch_group, FIRST, {"groups": 32}),
    "group, channels last": Program(
        nc.group_norm,
        functools.partial(group, axis=-1),
        channels_first(torch_group),
        LAST,
        {"groups": 32, "channel_axis": -1},
    ),
    "instance": Program(
        nc.instance_norm, instance, lambda F, x, g, b: F.instance_norm(x, weight=g, bias=b), FIRST
    ),
    "batch train": Program(nc.batch_norm_train, batch, torch_batch, FIRST),
    "batch train, channels last": Program(
        nc.batch_norm_train,
        functools.partial(batch, axis=-1),
        channels_first(torch_batch),
        LAST,
        {"channel_axis": -1},
    ),
    "batch eval": Program(
        nc.batch_norm_eval,
        batch_eval,
        lambda F, x, g, b, m, v: F.batch_norm(x, m, v, g, b),
        vectors(1, "gamma", "beta", "mean", "var"),
    ),
    "add + rms": Program(
        transformer_norms.add_rms_norm,
        add_rms,
        torch_add_rms,
        lambda shape: {"residual": shape, "gamma": shape[-1:]},
    ),
    "adaLN": Program(
        transformer_norms.ada_layer_norm,
        ada,
        torch_ada,
        lambda shape: dict.fromkeys(("scale", "shift"), shape[::2]),
    ),
    "group + SiLU": Program(
        vision_norms.group_norm_silu, group_silu, lambda F, *a: F.silu(torch_group(F, *a)), FIRST
    ),
}


def custom(formula):
    def on_tensors(F, x, gamma):
        return formula(sys.modules["torch"], x, gamma)

    return Program(
        lambda x, gamma: formula(np, x, gamma), formula, on_tensors, vectors(-1, "gamma")
    )


PROGRAMS |= {formula.__name__: custom(formula) for formula in custom_norms.SHAPES}


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple
    dtype: str = "float32"
    training: bool = False  # a call gives the outputs, and then the gradient of every input

    def __str__(self):
        return f"{self.name} {list(self.shape)}" + f" {self.dtype}" * (self.dtype != "float32")

    @property
    def program(self):
        return PROGRAMS[self.name]

    def inputs(self):
        rng = np.random.default_rng(0)
        shapes = {"x": self.shape} | self.program.parameters(self.shape)
        arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        return {
            name: (abs(x) + 0.5 if name == "var" else x).astype(self.dtype)
            for name, x in arrays.items()
        }

    def cotangents(self):
        rng = np.random.default_rng(1)
        return [
            rng.standard_normal(self.shape, np.float32).astype(self.dtype)
            for _ in self.graph().outputs
        ]

    def graph(self):
        """With a symbolic batch size, as a user would emit it."""
        shapes = {"x": self.shape} | self.program.parameters(self.shape)
        dtype = {"float16": nc.f16, "bfloat16": nc.bf16, "float32": nc.f32, "float64": nc.f64}[
            self.dtype
        ]
        types = {name: dtype[("N", *s[1:]) if s[1:] else s] for name, s in shapes.items()}
        return nc.trace(self.program.function, **types, **self.program.options)


FORWARD = [
    Case("rms", (1, 4096)),
    Case("rms", (512, 768)),
    Case("rms", (4096, 4096)),
    Case("l2", (50000, 256)),
    Case("layer", (1, 768)),
    Case("layer", (512, 768)),
    Case("layer", (16384, 64)),
    Case("layer", (4096, 4096)),
    Case("group", (2, 320, 64, 64)),
    Case("instance", (8, 64, 56, 56)),
    Case("batch train", (32, 64, 56, 56)),
    Case("batch eval", (32, 64, 56, 56)),
    Case("batch train", (4096, 256)),
    Case("add + rms", (2048, 2048)),
    Case("adaLN", (4, 256, 1152)),
    Case("group + SiLU", (2, 320, 64, 64)),
]
# Other layouts, types and sizes that are not round numbers.
VARIED = [
    Case("group, channels last", (2, 64, 64, 320)),
    Case("batch train, channels last", (32, 56, 56, 64)),
    Case("rms", (512, 4096), "float16"),
    Case("layer", (2048, 768), "float16"),
    Case("layer", (3001, 97)),
    Case("rms", (777, 1531)),
    Case("instance", (5, 37, 45, 61)),
]
TRAINING = [
    Case(name, shape, training=True)
    for name, shapes in {
        "rms": [(32, 768), (4096, 4096)],
        "layer": [(32, 768), (512, 768), (4096, 4096)],
        "group": [(2, 64, 16, 16), (2, 320, 64, 64)],
        "instance": [(2, 16, 16, 16), (8, 64, 56, 56)],
        "batch train": [(8, 32, 16, 16), (32, 64, 56, 56)],
        "add + rms": [(32, 768), (2048, 2048)],
        "adaLN": [(2, 16, 384), (4, 256, 1152)],
    }.items()
    for shape in shapes
]
# Shapes apart from those that the loops were tuned on.
FURTHER = [
    Case("rms", (1, 2560)),
    Case("rms", (8, 5120)),
    Case("rms", (384, 1024)),
    Case("rms", (20000, 128)),
    Case("l2", (3000, 384)),
    Case("layer", (4, 1280)),
    Case("layer", (197, 768)),
    Case("layer", (12000, 96)),
    Case("layer", (1500, 1280)),
    Case("layer", (100000, 24)),
    Case("layer", (2500, 5120)),
    Case("group", (1, 640, 32, 32)),
    Case("group", (16, 128, 14, 14)),
    Case("group, channels last", (4, 32, 32, 256)),
    Case("instance", (1, 128, 96, 96)),
    Case("batch train", (3000, 384)),
    Case("batch train", (64, 256, 7, 7)),
    Case("batch train, channels last", (16, 28, 28, 96)),
    Case("batch eval", (4, 96, 38, 38)),
    Case("add + rms", (300, 3584)),
    Case("adaLN", (2, 1024, 768)),
    Case("group + SiLU", (1, 512, 48, 48)),
    Case("layer", (577, 1024), "float16"),
]
FURTHER_TRAINING = [
    Case(name, shape, training=True)
    for name, shapes in {
        "rms": [(8, 2048), (1200, 1536)],
        "layer": [(197, 384), (9000, 96), (2000, 2560)],
        "group": [(4, 128, 8, 8), (2, 256, 40, 40)],
        "instance": [(1, 32, 20, 20), (4, 48, 70, 70)],
        "batch train": [(256, 200), (24, 128, 28, 28)],
        "add + rms": [(10, 1024), (700, 2304)],
        "adaLN": [(1, 64, 256), (3, 400, 768)],
    }.items()
    for shape in shapes
]
CUSTOM = [Case(formula.__name__, shape) for formula, shape in custom_norms.SHAPES.items()]
CUSTOM_TRAINING = [replace(case, training=True) for case in CUSTOM]
