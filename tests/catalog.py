"""Every built-in and example, with its input shapes and its formula in torch's primitive ops."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import masked_norms
import normc as nc
import transformer_norms
import vision_norms
from normc_ir.core.types import as_dtype
from support import normal, rms, standardized


class Entry(NamedTuple):
    program: Callable
    shapes: dict
    formula: Callable
    options: dict | None = None

    def inputs(self, dtype=np.float32):
        arrays = {
            name: normal(*shape, seed=i) for i, (name, shape) in enumerate(self.shapes.items())
        }
        special = {"valid": lambda x: x > -0.5, "var": lambda x: (abs(x) + 0.1).astype(dtype)}
        return [special.get(name, lambda x: x.astype(dtype))(x) for name, x in arrays.items()]

    def graph(self, dtype=np.float32):
        """With a symbolic leading size wherever the first input's recurs."""
        batch = next(iter(self.shapes.values()))[0]
        types = {
            name: as_dtype(x.dtype)[
                ["N" if (i, n) == (0, batch) else n for i, n in enumerate(x.shape)]
            ]
            for name, x in zip(self.shapes, self.inputs(dtype), strict=True)
        }
        return nc.trace(self.program, **types, **self.options or {})


def _affine(y, gamma, beta):
    return y * gamma[:, None, None] + beta[:, None, None]


def _group(x, gamma, beta):
    return _affine(standardized(x.reshape(len(x), 2, -1), -1).reshape(x.shape), gamma, beta)


def _batch_stats(x, gamma, beta):
    mean = x.mean((0, 2, 3))
    var = ((x - mean[:, None, None]) ** 2).mean((0, 2, 3))
    return _affine(standardized(x, (0, 2, 3)), gamma, beta), mean, var


def _batch_eval(x, gamma, beta, mean, var):
    return _affine((x - mean[:, None, None]) / torch.sqrt(var[:, None, None] + 1e-5), gamma, beta)


def _qk(q, k, q_gamma, k_gamma):
    pairs = (q, q_gamma), (k, k_gamma)
    return tuple((rms(x.unflatten(-1, (-1, 4)), 1e-6) * gamma).flatten(-2) for x, gamma in pairs)


def _grn(x, gamma, beta):
    response = (x**2).sum((1, 2), keepdim=True).sqrt()
    return gamma * x * response / (response.mean(-1, keepdim=True) + 1e-6) + beta + x


def _masked(x, mask, axes):
    count = mask.sum(axes, keepdim=True).clamp(min=1)
    centered = (x - (x * mask).sum(axes, keepdim=True) / count) * mask
    return centered / torch.sqrt((centered**2).sum(axes, keepdim=True) / count + 1e-5)


_ROWS = {"x": (3, 5, 8), "gamma": (8,)}
_IMAGE = {"x": (3, 6, 4, 5), "gamma": (6,), "beta": (6,)}
_WEIGHTED = {"x": (3, 8), "weight": (8,)}

BUILT_INS = {
    "rms": Entry(nc.rms_norm, _ROWS, lambda x, g: rms(x) * g),
    "l2": Entry(
        nc.l2_normalize, {"x": (3, 8)}, lambda x: x / ((x**2).sum(-1, True) + 1e-12).sqrt()
    ),
    "layer": Entry(
        nc.layer_norm, _ROWS | {"beta": (8,)}, lambda x, g, b: standardized(x, -1) * g + b
    ),
    "instance": Entry(
        nc.instance_norm, _IMAGE, lambda x, g, b: _affine(standardized(x, (2, 3)), g, b)
    ),
    "group": Entry(nc.group_norm, _IMAGE, _group, {"groups": 2}),
    "batch stats": Entry(nc.batch_norm_train_stats, _IMAGE, _batch_stats),
    "batch train": Entry(nc.batch_norm_train, _IMAGE, lambda *a: _batch_stats(*a)[0]),
    "batch eval": Entry(nc.batch_norm_eval, _IMAGE | {"mean": (6,), "var": (6,)}, _batch_eval),
}
EXAMPLES = {
    "llama": Entry(transformer_norms.llama_rms_norm, _WEIGHTED, lambda x, w: rms(x, 1e-6) * w),
    "gemma": Entry(
        transformer_norms.gemma_rms_norm, _WEIGHTED, lambda x, w: rms(x, 1e-6) * (1 + w)
    ),
    "add + rms": Entry(
        transformer_norms.add_rms_norm,
        {"x": (3, 8), "residual": (3, 8), "gamma": (8,)},
        lambda x, r, g: (x + r, rms(x + r, 1e-6) * g),
    ),
    "qk": Entry(
        transformer_norms.qk_norm,
        {"q": (3, 5, 16), "k": (3, 5, 8), "q_gamma": (4,), "k_gamma": (4,)},
        _qk,
    ),
    "adaLN": Entry(
        transformer_norms.ada_layer_norm,
        {"x": (3, 5, 8), "scale": (3, 8), "shift": (3, 8)},
        lambda x, s, b: standardized(x, -1, 1e-6) * (1 + s[:, None]) + b[:, None],
    ),
    "group + SiLU": Entry(
        vision_norms.group_norm_silu,
        _IMAGE,
        lambda *a: _group(*a) * torch.sigmoid(_group(*a)),
        {"groups": 2},
    ),
    "channel layer": Entry(
        vision_norms.channel_layer_norm,
        _IMAGE,
        lambda x, g, b: _affine(standardized(x, 1, 1e-6), g, b),
    ),
    "GRN": Entry(vision_norms.global_response_norm, _IMAGE | {"x": (3, 4, 5, 6)}, _grn),
    "weight": Entry(
        vision_norms.weight_norm,
        {"direction": (3, 6, 2, 2), "length": (3,)},
        lambda v, g: g[:, None, None, None] * v / (v**2).sum((1, 2, 3), True).sqrt(),
    ),
    "masked instance": Entry(
        masked_norms.masked_instance_norm,
        {"x": (3, 4, 9), "valid": (3, 9)},
        lambda x, m: _masked(x, m[:, None], -1),
    ),
    "masked batch": Entry(
        masked_norms.masked_batch_norm,
        {"x": (3, 9, 4), "valid": (3, 9), "gamma": (4,), "beta": (4,)},
        lambda x, m, g, b: (_masked(x, m[..., None], (0, 1)) * g + b) * m[..., None],
    ),
}
CATALOG = BUILT_INS | EXAMPLES
