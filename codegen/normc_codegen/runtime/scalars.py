"""Helpers that the Numba target's loops call, written so that LLVM can vectorize them."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, register_jitable

real = np.float32  # the type that loops compute in; `compiled` also builds them for float64


@intrinsic
def add(context: Any, total: Any, term: Any) -> Any:
    """The one addition that may be reordered. Elsewhere that would undo careful centring."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.fadd(*operands, flags=["reassoc", "nsz", "contract"])

    return total(total, total), generate


@intrinsic
def larger(context: Any, a: Any, b: Any) -> Any:
    """A maximum that keeps NaN, in a form that LLVM knows as a reduction."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        kind = operands[0].type
        function = ir.FunctionType(kind, [kind, kind])
        return builder.call(
            builder.module.declare_intrinsic("llvm.maximum", [kind], function), operands
        )

    return a(a, a), generate


@register_jitable
def stretch(start: int, length: int, limit: int) -> Any:
    """The ends of a range. Numba checks signed indices, which stops a loop from vectorizing."""
    return np.uintp(start), np.uintp(min(start + length, limit))


@register_jitable(error_model="numpy")
def spread(total: Any, squares: Any, count: Any) -> Any:
    """From sums around a pivot: the mean's offset, the variance, and whether that has cancelled."""
    drift = total / count
    variance = squares / count - drift * drift
    return drift, variance, drift * drift > np.float32(4) * variance


@register_jitable
def flush(run: Any, total: Any) -> None:
    """Move short sums into float64 totals, before their rounding builds up."""
    run, total = run.reshape(run.size), total.reshape(run.size)
    for index in range(run.size):
        total[index] += run[index]
        run[index] = 0


def half_type(context: Any) -> Any:
    triple, _, features = context.codegen().magic_tuple()
    if triple.startswith("x86") and "+f16c" not in features:
        raise TypeError("float16 in Numba needs a processor with F16C; use the NumPy target")
    return ir.HalfType()


@intrinsic
def from_f16(context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.fpext(builder.bitcast(operands[0], half_type(context)), ir.FloatType())

    return numba.float32(numba.uint16), generate


@intrinsic
def f16_bits(context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.bitcast(builder.fptrunc(operands[0], half_type(context)), ir.IntType(16))

    return numba.uint16(numba.float32), generate


@register_jitable
def to_f16(value: Any) -> Any:
    """Tiny values are rounded first, by adding 0.75, so that converting them is no underflow."""
    x, shift = np.float32(value), np.float32(0.75)
    return f16_bits((x + shift) - shift if abs(x) < np.float32(2.0**-14) else x)


@register_jitable
def from_bf16(bits: Any) -> Any:
    return np.uint32(np.uint32(bits) << np.uint32(16)).view(np.float32)


@register_jitable
def to_bf16(value: Any) -> Any:
    x = np.float32(value)
    bits = np.float32(x).view(np.uint32)
    nearest_even = np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1)))
    return np.uint16(0x7FC0 if math.isnan(x) else nearest_even >> np.uint32(16))


@register_jitable(fastmath={"contract"}, forceinline=True)
def exp(x: Any) -> Any:
    """Within 2 units in the last place. The library's exp would stop a loop from vectorizing."""
    if isinstance(x, np.float64):
        return np.exp(x)
    f = np.float32
    x = min(max(x, f(-110)), f(100))  # both ends are out of range; a NaN comes first, so it stays
    rounded = f(x * f(1.442695) + f(12582912))  # the sum's low bits hold the nearest whole number
    n = rounded - f(12582912)
    r = x - n * f(0.693359375) + n * f(2.12194440e-4)
    series = f(1 / 24) + r * (f(1 / 120) + r * (f(1 / 720) + r * f(1 / 5040)))
    series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * series)))
    exponent = np.int32(rounded.view(np.int32) - 0x4B400000 + 254)
    half = np.int32(exponent >> 1)  # 2^n in two factors, so that each is a normal number
    return series * np.int32(half << 23).view(f) * np.int32((exponent - half) << 23).view(f)


@register_jitable(fastmath={"contract"}, error_model="numpy", forceinline=True)
def tanh(x: Any) -> Any:
    if isinstance(x, np.float64):
        return np.tanh(x)
    f = np.float32
    size = min(abs(x), f(10))
    s = size * size
    series = f(-1 / 3) + s * (f(2 / 15) + s * (f(-17 / 315) + s * (f(62 / 2835) - s * f(0.00886))))
    far = f(1) - f(2) / (exp(size + size) + f(1))
    return np.copysign(size + size * s * series if size < f(0.35) else far, x)


@register_jitable(fastmath={"contract"}, error_model="numpy", forceinline=True)
def log(x: Any) -> Any:
    if isinstance(x, np.float64):
        return np.log(x)
    f = np.float32
    is_tiny = x < f(2.0**-126)
    bits = f(x * (f(2.0**24) if is_tiny else f(1))).view(np.int32)
    n = np.int32(bits - 0x3F3504F3) >> 23  # so that x / 2^n is within a factor √2 of 1
    m = np.int32(bits - (n << 23)).view(f)
    t = (m - f(1)) / (m + f(1))
    s = t * t
    series = t * (f(2) + s * (f(2 / 3) + s * (f(2 / 5) + s * (f(2 / 7) + s * f(2 / 9)))))
    result = series + (f(np.int32(n)) - (f(24) if is_tiny else f(0))) * f(0.6931472)
    special = f(-np.inf) if x == 0 else x if x > 0 else f(np.nan)
    return result if (x > 0) & (x < f(np.inf)) else special
