"""Shared by the tests: seeded data, the contract's tolerance, and torch's unfused formulas."""

import functools

import numpy as np

import normc as nc
from normc_ir.core.types import as_dtype


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def type_of(array):
    return as_dtype(array.dtype)[array.shape]


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


@functools.cache
def on(target, program):
    """One jitted function per program and target, so that the tests share its kernels."""
    return nc.jit(program, target=target)


def double(array):
    import torch  # here, since the tests under emulation have none

    return torch.from_numpy(np.array(array, bool if array.dtype == bool else np.float64))


def assert_accurate(got, expected, tolerance=None):
    """The contract for a norm of an input, restated here so that the product cannot loosen it."""
    expected = np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    tolerance = tolerance or (1e-12 if got.dtype == np.float64 else 1e-5)
    last_place = {"float16": 2**-10, "bfloat16": 2**-7}.get(got.dtype.name, 0)
    allowed = tolerance * (1 + abs(expected)) + last_place * abs(expected)
    error = abs(got.astype(np.float64) - expected)
    assert np.all(error <= allowed), f"error {error.max()}, {(error / allowed).max()} of allowed"


def standardized(x, axes, eps=1e-5):
    centered = x - x.mean(axes, keepdim=True)
    centered = centered - centered.mean(axes, keepdim=True)
    return centered / ((centered**2).mean(axes, keepdim=True) + eps).sqrt()


def rms(x, eps=1e-5):
    return x / ((x**2).mean(-1, keepdim=True) + eps).sqrt()
