"""Functions for the Numba target's loops. Each takes numbers and vectors alike."""

import platform
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from normc_codegen.runtime.vectors import (
    I32,
    WIDEST,
    Vector,
    call_llvm,
    cpu_features,
    element,
    elementwise,
    halves,
    lane_numbers,
    shaped_like,
    typed_like,
)


def conversion(value: Any, dtype: Any) -> Any:
    kind = typed_like([value], dtype)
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
    result = typed_like(kinds, scalar.return_type)

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        apply = context.get_function(function, scalar)
        values = [
            context.cast(builder, x, kind, typed_like(kinds, dtype))
            for x, kind, dtype in zip(
                cgutils.unpack_tuple(builder, operands[1]), kinds, scalar.args, strict=True
            )
        ]
        if not isinstance(result, Vector):
            return apply(builder, values)
        results = context.get_value_type(result)(None)
        for lane in map(I32, range(result.width)):  # unrolled: choosing a lane at run time is slow
            y = apply(builder, [builder.extract_element(x, lane) for x in values])
            results = builder.insert_element(results, y, lane)
        return results

    return result(function, numba.types.StarArgTuple.from_types(kinds)), generate


@elementwise()
def where(builder: Any, condition: Any, chosen: Any, other: Any) -> Any:
    return builder.select(condition, chosen, other)


@elementwise()
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once. Left to choose, LLVM fuses differently in two copies of a loop."""
    return call_llvm(builder, "fmuladd", a.type, a, b, c)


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
def sign(builder: Any, x: Any) -> Any:
    is_signed = builder.fcmp_ordered("!=", x, x.type(0))
    return builder.select(is_signed, copysign(builder, x.type(1), x), absolute(builder, x))


@elementwise()
def floor(builder: Any, x: Any) -> Any:
    return call_llvm(builder, "floor", x.type, x)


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
    """Whether it fills two registers of 512 bits."""
    return getattr(value.type, "count", 1) == WIDEST


def call_avx512(builder: Any, name: str, result: Any, vectors: Any, before: Any, after: Any) -> Any:
    """An instruction on each of a vector's two registers. Constants go before or after its mask."""
    kind, every_lane = ir.VectorType(result, 16), ir.IntType(16)(-1)
    name, rest = f"x86.avx512.mask.{name}.512", [*before, kind(None), every_lane, *after]
    registers = zip(*(halves(builder, vector) for vector in vectors), strict=True)
    low, high = (call_llvm(builder, name, kind, *operands, *rest) for operands in registers)
    return builder.shuffle_vector(low, high, lane_numbers(WIDEST))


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
