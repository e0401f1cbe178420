"""exp, log, tanh and power for the Numba target. The C library takes one number at a time."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import overload, register_jitable

from normc_codegen.runtime.elementary import (
    absolute,
    call_avx512,
    copysign,
    each,
    floor,
    fma,
    is_avx512,
    maximum,
    minimum,
    to_f32,
    to_f64,
    where,
)
from normc_codegen.runtime.vectors import I32, I64, element, elementwise, shaped_like

# Below this, exp is 0 even in float64. Such a 0 raises no flag, so a mask causes no redo.
EXP_VANISHES = -746
EXPM1_SERIES = tuple(1 / math.factorial(k) for k in range(1, 14))
LOG_SERIES = tuple(2 / k for k in range(1, 21, 2))


def in_float64(wide: Any) -> Callable[[Any], Any]:
    """Marks a formula for float32, and names the one that float64 gets instead."""

    def decorate(formula: Any) -> Any:
        @overload(formula, jit_options={"error_model": "numpy", "forceinline": True}, strict=False)
        def choose(*kinds: Any) -> Any:
            return wide if numba.float64 in map(element, kinds) else formula

        return formula

    return decorate


@elementwise()
def polynomial(builder: Any, x: Any, *coefficients: Any) -> Any:
    """The constant term comes first."""
    *others, total = coefficients
    for coefficient in reversed(others):
        total = fma(builder, total, x, coefficient)
    return total


def float_format(x: Any) -> tuple[Any, int, int]:
    """The integer type of the same size, the number of fraction bits, and the exponent's bias."""
    if getattr(x.type, "element", x.type) == ir.FloatType():
        return shaped_like(x, I32), 23, 127
    return shaped_like(x, I64), 52, 1023


@elementwise()
def ldexp(builder: Any, x: Any, n: Any) -> Any:
    """x * 2^n, for a whole number n within ±250, or ±2040 in float64."""
    integer, fraction, bias = float_format(x)
    if is_avx512(x) and fraction == 23:
        usual_rounding = I32(4)
        return call_avx512(builder, "scalef.ps", ir.FloatType(), [x, n], [], [usual_rounding])
    shift = n.type(1.5 * 2**fraction)  # adding it leaves n in the low bits
    rounded = builder.bitcast(builder.fadd(n, shift), integer)
    biased = builder.add(builder.sub(rounded, builder.bitcast(shift, integer)), integer(2 * bias))
    half = builder.lshr(biased, integer(1))  # two factors, so that each is a normal number
    for exponent in half, builder.sub(biased, half):
        x = builder.fmul(x, builder.bitcast(builder.shl(exponent, integer(fraction)), x.type))
    return x


def exponent_bits(builder: Any, x: Any) -> Any:
    integer, fraction, _ = float_format(x)
    bits, least = (builder.bitcast(value, integer) for value in (x, x.type(0.5**0.5)))
    return builder.and_(builder.sub(bits, least), integer(-(2**fraction)))


@elementwise()
def exponent_of(builder: Any, x: Any) -> Any:
    """The n for which x / 2^n is within a factor √2 of 1, if x is a positive normal number."""
    integer, fraction, _ = float_format(x)
    n = builder.ashr(exponent_bits(builder, x), integer(fraction))
    return builder.sitofp(builder.trunc(n, shaped_like(x, I32)), x.type)


@elementwise()
def mantissa_of(builder: Any, x: Any) -> Any:
    """x / 2^exponent_of(x)."""
    bits = exponent_bits(builder, x)
    return builder.bitcast(builder.sub(builder.bitcast(x, bits.type), bits), x.type)


@register_jitable(error_model="numpy", forceinline=True)
def exp_parts(x: Any) -> Any:
    """In float64, the p and the whole number n for which exp(x) = (1 + p) * 2^n."""
    n = fma(x, 1.4426950408889634, 1.5 * 2**52) - 1.5 * 2**52
    r = fma(n, 4.2009150726810846e-11, fma(n, -0.6931471806019545, x))  # log(2), in two parts
    return r * polynomial(r, *EXPM1_SERIES), n


def exp_f64(x: Any) -> Any:
    p, n = exp_parts(minimum(maximum(x, EXP_VANISHES), 710))
    return ldexp(where(x < EXP_VANISHES, 0, 1 + p), n)


@in_float64(exp_f64)
def exp(x: Any) -> Any:
    """Within 2 units in the last place."""
    f = np.float32
    near = minimum(maximum(x, f(-110)), f(100))  # both ends are out of range
    n = fma(near, f(1.442695), f(1.5 * 2**23)) - f(1.5 * 2**23)  # the nearest whole number
    r = fma(n, f(2.12194440e-4), fma(n, f(-0.693359375), near))
    fitted = polynomial(r, f(0.166665201), f(0.0416683943), f(0.00836878062), f(0.00138144648))
    mantissa = polynomial(r, f(1), f(1), f(0.499999934), fitted)
    return ldexp(where(x < f(EXP_VANISHES), f(0), mantissa), n)


def tanh_f64(x: Any) -> Any:
    p, n = exp_parts(2 * minimum(absolute(x), 20))
    scale = ldexp(1, n)
    expm1 = fma(p, scale, scale - 1)
    return copysign(expm1 / (expm1 + 2), x)


@in_float64(tanh_f64)
def tanh(x: Any) -> Any:
    f = np.float32
    size = minimum(absolute(x), f(10))
    s = size * size
    series = polynomial(s, f(-1 / 3), f(2 / 15), f(-17 / 315), f(62 / 2835), f(-0.00886))
    far = f(1) - f(2) / (exp(size + size) + f(1))
    return copysign(where(size < f(0.35), fma(size * s, series, size), far), x)


def log_from_parts_f64(t: Any, n: Any) -> Any:
    return fma(n, 0.6931471805599453, t * polynomial(t * t, *LOG_SERIES))


@in_float64(log_from_parts_f64)
def log_from_parts(t: Any, n: Any) -> Any:
    """log(2^n * (1 + t) / (1 - t))."""
    f = np.float32
    return fma(n, f(0.6931472), t * polynomial(t * t, f(2), f(2 / 3), f(2 / 5), f(2 / 7), f(2 / 9)))


@register_jitable(error_model="numpy", forceinline=True)
def log(x: Any) -> Any:
    f = np.float32
    is_tiny = x < f(2.0**-126)
    normal = x * where(is_tiny, f(2.0**64), f(1))
    m, n = mantissa_of(normal), exponent_of(normal) - where(is_tiny, f(64), f(0))
    special = where(x == f(0), f(-np.inf), where(x > f(0), x, f(np.nan)))
    return where((x > f(0)) & (x < f(np.inf)), log_from_parts((m - f(1)) / (m + f(1)), n), special)


def power_f64(x: Any, y: Any) -> Any:
    return each(np.power, x, y)


@in_float64(power_f64)
def power(x: Any, y: Any) -> Any:
    """Through float64, since exp magnifies the rounding of y * log(x). Edge cases are C's."""
    f = np.float32
    size = to_f32(exp(to_f64(y) * log(to_f64(absolute(x)))))
    size = where((y == f(0)) | (absolute(x) == f(1)), f(1), size)
    is_odd = (floor(y) == y) & (floor(y * f(0.5)) != y * f(0.5))
    is_complex = (x < f(0)) & (x > f(-np.inf)) & (floor(y) != y)
    return where(is_complex, f(np.nan), where(is_odd, copysign(size, x), size))
