"""Functions for the Numba target's loops. Each takes numbers and vectors alike."""

import platform
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

from normc_codegen.runtime.vectors import (
    I32,
    Vector,
    call_llvm,
    cpu_features,
    element,
    elementwise,
    halves,
    lane_numbers,
    shaped_like,
    width,
)


def conversion(value: Any, dtype: Any) -> Any:
    kind = Vector(dtype) if isinstance(value, Vector) else dtype
    return kind(kind), lambda context, builder, signature, operands: operands[0]


@intrinsic
def to_f32(context: Any, value: Any) -> Any:
    return conversion(value, numba.float32)


@intrinsic
def to_f64(context: Any, value: Any) -> Any:
    return conversion(value, numba.float64)


@intrinsic
def real(context: Any, value: Any) -> Any:
    """To the type that loops compute in. `compiled` also builds them with float64 for this."""
    return conversion(value, numba.float32)


@intrinsic
def each(context: Any, function: Any, *kinds: Any) -> Any:
    """Apply a function that has no vector form, one lane at a time."""
    scalar = function.get_call_type(context, tuple(map(element, kinds)), {})
    is_vector = any(isinstance(kind, Vector) for kind in kinds)
    result = Vector(scalar.return_type) if is_vector else scalar.return_type

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        apply = context.get_function(function, scalar)
        values = [
            context.cast(builder, x, kind, Vector(dtype) if is_vector else dtype)
            for x, kind, dtype in zip(
                cgutils.unpack_tuple(builder, operands[1]), kinds, scalar.args, strict=True
            )
        ]
        if not is_vector:
            return apply(builder, values)
        results = cgutils.alloca_once(builder, context.get_value_type(result))
        with cgutils.for_range(builder, I32(width())) as loop:
            y = apply(builder, [builder.extract_element(x, loop.index) for x in values])
            builder.store(builder.insert_element(builder.load(results), y, loop.index), results)
        return builder.load(results)

    return result(function, numba.types.StarArgTuple.from_types(kinds)), generate


@elementwise()
def where(builder: Any, condition: Any, chosen: Any, other: Any) -> Any:
    return builder.select(condition, chosen, other)


@elementwise()
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once. Left to choose, LLVM fuses differently in two copies of a loop."""
    return call_llvm(builder, "fmuladd", a.type, a, b, c)


@elementwise()
def polynomial(builder: Any, x: Any, *coefficients: Any) -> Any:
    """The constant term comes first."""
    *others, total = coefficients
    for coefficient in reversed(others):
        total = fma(builder, total, x, coefficient)
    return total


@elementwise()
def logical_not(builder: Any, x: Any) -> Any:
    return builder.not_(x)


@elementwise()
def sqrt(builder: Any, x: Any) -> Any:
    return call_llvm(builder, "sqrt", x.type, x)


@elementwise()
def absolute(builder: Any, x: Any) -> Any:
    return call_llvm(builder, "fabs", x.type, x)


@elementwise()
def copysign(builder: Any, size: Any, sign: Any) -> Any:
    return call_llvm(builder, "copysign", size.type, size, sign)


@elementwise()
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """As in NumPy, a NaN wins."""
    is_nan = builder.fcmp_unordered("uno", b, b)
    return builder.select(is_nan, b, builder.select(builder.fcmp_ordered(">", b, a), b, a))


@elementwise()
def minimum(builder: Any, a: Any, b: Any) -> Any:
    is_nan = builder.fcmp_unordered("uno", b, b)
    return builder.select(is_nan, b, builder.select(builder.fcmp_ordered("<", b, a), b, a))


@elementwise(numba.int32)
def to_bits(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, shaped_like(x, I32))


@elementwise(numba.float32)
def from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, shaped_like(bits, ir.FloatType()))


def is_avx512(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType) and "+avx512f" in cpu_features()


def call_avx512(builder: Any, name: str, result: Any, vectors: Any, before: Any, after: Any) -> Any:
    """An instruction on each of a vector's two registers. Constants go before or after its mask."""
    kind, every_lane = ir.VectorType(result, 16), ir.IntType(16)(-1)
    name, rest = f"x86.avx512.mask.{name}.512", [*before, kind(None), every_lane, *after]
    registers = zip(*(halves(builder, vector) for vector in vectors), strict=True)
    low, high = (call_llvm(builder, name, kind, *operands, *rest) for operands in registers)
    return builder.shuffle_vector(low, high, lane_numbers())


@elementwise()
def ldexp(builder: Any, x: Any, n: Any) -> Any:
    """x * 2^n in float32, for a whole number n within ±250."""
    if is_avx512(x):
        usual_rounding = I32(4)
        return call_avx512(builder, "scalef.ps", ir.FloatType(), [x, n], [], [usual_rounding])
    integer = shaped_like(x, I32)
    rounded = builder.bitcast(builder.fadd(n, n.type(1.5 * 2**23)), integer)  # n is in its low bits
    biased = builder.sub(rounded, integer(0x4B400000 - 254))
    half = builder.ashr(biased, integer(1))  # two factors, so that each is a normal number
    for exponent in half, builder.sub(biased, half):
        x = builder.fmul(x, builder.bitcast(builder.shl(exponent, integer(23)), x.type))
    return x


def half_type(value: Any) -> Any:
    if platform.machine() in ("x86_64", "AMD64") and "+f16c" not in cpu_features():
        raise TypeError("float16 in Numba needs a processor with F16C; use the NumPy target")
    return shaped_like(value, ir.HalfType())


@elementwise(numba.float32)
def from_f16(builder: Any, bits: Any) -> Any:
    half = builder.bitcast(builder.trunc(bits, shaped_like(bits, ir.IntType(16))), half_type(bits))
    return builder.fpext(half, shaped_like(bits, ir.FloatType()))


@elementwise(numba.uint16)
def f16_bits(builder: Any, x: Any) -> Any:
    """A result that is too small for float16 must not look as if float32 had underflowed."""
    if is_avx512(x):
        no_flags = I32(8)
        return call_avx512(builder, "vcvtps2ph", ir.IntType(16), [x], [no_flags], [])
    shift = x.type(0.75)  # adding it rounds tiny values as float16 would
    size = call_llvm(builder, "fabs", x.type, x)
    is_tiny = builder.fcmp_ordered("<", size, x.type(2.0**-14))
    x = builder.select(is_tiny, builder.fsub(builder.fadd(x, shift), shift), x)
    return builder.bitcast(builder.fptrunc(x, half_type(x)), shaped_like(x, ir.IntType(16)))


@register_jitable(forceinline=True)
def to_f16(value: Any) -> Any:
    return f16_bits(to_f32(value))


@register_jitable(forceinline=True)
def from_bf16(bits: Any) -> Any:
    return from_bits(bits << 16)


@register_jitable(forceinline=True)
def to_bf16(value: Any) -> Any:
    x = to_f32(value)
    bits = to_bits(x)
    nearest_even = bits + 0x7FFF + ((bits >> 16) & 1)
    return where(absolute(x) <= np.float32(np.inf), nearest_even >> 16, 0x7FC0)  # or NaN


def approximates(exact: np.ufunc) -> Callable[[Any], Any]:
    """Marks a formula for float32, which is faster than the C library. Float64 gets `exact`."""

    def decorate(formula: Any) -> Any:
        options = {"error_model": "numpy", "forceinline": True}

        @overload(formula, jit_options=options)
        def choose(x: Any) -> Any:
            return formula if element(x) == numba.float32 else lambda x: each(exact, x)

        return formula

    return decorate


@approximates(np.exp)
def exp(x: Any) -> Any:
    """Within 2 units in the last place."""
    f = np.float32
    x = minimum(maximum(x, f(-110)), f(100))  # both ends are out of range
    n = fma(x, f(1.442695), f(1.5 * 2**23)) - f(1.5 * 2**23)  # the nearest whole number
    r = fma(n, f(2.12194440e-4), fma(n, f(-0.693359375), x))
    fitted = polynomial(r, f(0.166665201), f(0.0416683943), f(0.00836878062), f(0.00138144648))
    return ldexp(polynomial(r, f(1), f(1), f(0.499999934), fitted), n)


@approximates(np.tanh)
def tanh(x: Any) -> Any:
    f = np.float32
    size = minimum(absolute(x), f(10))
    s = size * size
    series = polynomial(s, f(-1 / 3), f(2 / 15), f(-17 / 315), f(62 / 2835), f(-0.00886))
    far = f(1) - f(2) / (exp(size + size) + f(1))
    return copysign(where(size < f(0.35), fma(size * s, series, size), far), x)


@approximates(np.log)
def log(x: Any) -> Any:
    f = np.float32
    is_tiny = x < f(2.0**-126)
    bits = to_bits(x * where(is_tiny, f(2.0**24), f(1)))
    n = (bits - 0x3F3504F3) >> 23  # so that x / 2^n is within a factor √2 of 1
    m = from_bits(bits - (n << 23))
    t = (m - f(1)) / (m + f(1))
    s = t * t
    series = t * polynomial(s, f(2), f(2 / 3), f(2 / 5), f(2 / 7), f(2 / 9))
    result = fma(to_f32(n) - where(is_tiny, f(24), f(0)), f(0.6931472), series)
    special = where(x == f(0), f(-np.inf), where(x > f(0), x, f(np.nan)))
    return where((x > f(0)) & (x < f(np.inf)), result, special)
