"""Kinds of values for one input: ordinary ones, and those that break careless kernels."""

import numpy as np

from normc_ir.core.types import Array, DType, f16

NOT_FINITE = np.nan, np.inf, -np.inf
_SPIKE = 2e4  # dwarfs any row that fits in a block, and fits in float16
_PLANTED = {
    "not finite": (np.inf, np.nan),
    "negative infinity": (-np.inf,),
    # Alone, a spike is as many deviations from the mean as a row of that length allows.
    "high spike": (_SPIKE,),
    "low spike": (-_SPIKE,),
    "outliers": (10, -30, 300, _SPIKE, -_SPIKE),
}


def _scale_and_shift(kind: str, dtype: DType) -> tuple[float, float]:
    offset, huge, tiny = (300, 1e4, 1e-4) if dtype == f16 else (1e6, 1e30, 1e-30)
    return {
        "ordinary": (1, 0),
        "large mean": (1, offset if dtype.precision > 8 else 30),
        "constant": (0, 12345.678),
        "zero": (0, 0),
        "large": (1e3, 0),
        "huge": (huge, 0),
        "huge constant": (0, huge),
        "huge and off-centre": (huge / 3000, huge),
        "tiny": (tiny, 0),
        # Variances near the usual values of eps, which nothing else would tell apart.
        "small": (2e-3, 0),
        "very small": (1e-6, 0),
        # Means that need care, yet leave a rounded sum such as x + r most of its digits.
        "mean 30": (1, 30),
        "mean -3000": (1, -3000),
        # A mean is large only beside its spread, whatever the size of either.
        "small and off-centre": (1e-6, -1e-3),
        "large and off-centre": (huge**0.2, huge**0.2 * 3000),
    }[kind]


def _in_stretches(kinds: list[str], noise: Array, dtype: DType, rng: np.random.Generator) -> Array:
    """One row or block needs care, and its neighbours do not."""
    stretches = zip(kinds, np.array_split(noise.ravel(), len(kinds)), strict=True)
    parts = [_numbers(kind, stretch, dtype, rng) for kind, stretch in stretches]
    return np.concatenate(parts).reshape(noise.shape)


def _numbers(kind: str, noise: Array, dtype: DType, rng: np.random.Generator) -> Array:
    if kind in _PLANTED:
        if noise.size:
            noise.flat[rng.integers(noise.size, size=len(_PLANTED[kind]))] = _PLANTED[kind]
        return noise
    if " then " in kind:
        return _in_stretches(kind.split(" then "), noise, dtype, rng)
    if kind.startswith("positive "):
        return np.abs(_numbers(kind.removeprefix("positive "), noise, dtype, rng))
    if kind == "whole":  # ties, and the zeros and ones of a mask that is held in floats
        return np.round(noise)
    scale, shift = _scale_and_shift(kind, dtype)
    return noise * scale + shift


def sample(kind: str, shape: tuple[int, ...], dtype: DType, rng: np.random.Generator) -> Array:
    """An array of this kind. A mask is true where such numbers would exceed -0.5."""
    noise = np.asarray(rng.standard_normal(shape))
    values = _numbers(kind, noise, dtype, rng)
    with np.errstate(over="ignore"):
        return np.array(values if dtype.is_float else values > -0.5, dtype.dtype)
