"""The ops that are defined from simpler ones, once for every target and every vector width.

A target may use an instruction of its own for one, if that gives the same bits.
"""

import math
from collections.abc import Callable, Sequence

from normc_codegen.loops.expressions import (
    Const,
    Expr,
    Op,
    Opcode,
    Type,
    across_lanes,
    apply,
    equal,
    fma,
    where,
)

# Below this, exp is 0 even in float64. Making that 0 outright spares a mask the slow path.
_EXP_VANISHES = -746
_EXPM1_SERIES = [1 / math.factorial(k) for k in range(1, 14)]
_EXP_FITTED = [1, 1, 0.499999934, 0.166665201, 0.0416683943, 0.00836878062, 0.00138144648]
_TANH_FITTED = [-1 / 3, 2 / 15, -17 / 315, 62 / 2835, -0.00886]
_LOG_SERIES = [2 / k for k in range(1, 21, 2)]
# The integer type of the same size, the number of fraction bits, and the exponent's bias.
_FORMATS = {Type.f32: (Type.i32, 23, 127), Type.f64: (Type.i64, 52, 1023)}


def _like(x: Expr, value: float) -> Expr:
    return Const(x.type, 1, value)


def _is_nan(x: Expr) -> Expr:
    return apply(Opcode.not_equal, x, x)


def _copysign(size: Expr | float, sign: Expr) -> Expr:
    return apply(Opcode.copysign, size, sign)


def _at_most(x: Expr, limit: float) -> Expr:
    """One instruction, where `minimum` needs three. A NaN stays."""
    return where(x > limit, limit, x)


def _at_least(x: Expr, limit: float) -> Expr:
    return where(x < limit, limit, x)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    total = _like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _maximum(a: Expr, b: Expr) -> Expr:
    if a.type is Type.bool:
        return a | b
    larger = where(b > a, b, a)
    return where(_is_nan(b), b, larger) if b.type in _FORMATS else larger


def _minimum(a: Expr, b: Expr) -> Expr:
    smaller = where(b < a, b, a)
    return where(_is_nan(b), b, smaller) if b.type in _FORMATS else smaller


def _sign(x: Expr) -> Expr:
    return where(abs(x) > 0, _copysign(1, x), abs(x))


# Across lanes. The order of the additions is fixed here.


def _fold(x: Expr, merge: Callable[[Expr, Expr], Expr]) -> Expr:
    while x.lanes > 1:
        halves = Opcode.low_half, Opcode.high_half
        x = merge(*(Op(x.type, x.lanes // 2, half, (x,)) for half in halves))
    return x


def _lane_extreme(x: Expr, choose: Callable[[Expr, Expr], Expr]) -> Expr:
    """One test for NaN is much cheaper than one at each step."""
    return where(across_lanes(Opcode.lane_any, _is_nan(x)), math.nan, _fold(x, choose))


def _lane_max(x: Expr) -> Expr:
    if x.type is Type.bool:
        return across_lanes(Opcode.lane_any, x)
    return _lane_extreme(x, lambda a, b: where(a > b, a, b))


# Transcendental functions


def _ldexp(x: Expr, n: Expr) -> Expr:
    integer, fraction, bias = _FORMATS[x.type]
    shift = _like(n, 1.5 * 2**fraction)  # adding it leaves n in the low bits
    biased = (n + shift).bits_as(integer) - shift.bits_as(integer) + 2 * bias
    half = biased >> 1  # two factors, so that each is a normal number
    for exponent in half, biased - half:
        x = x * (exponent << fraction).bits_as(x.type)
    return x


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    """The small r and the whole n for which exp(x) = exp(r) * 2^n."""
    shift = 1.5 * 2 ** _FORMATS[x.type][1]
    n = fma(x, math.log2(math.e), shift) - shift
    # log(2) in two parts. The first is so short that its product is exact, fused or not.
    is_single = x.type is Type.f32
    high, low = (
        (0.693359375, -2.12194440e-4)
        if is_single
        else (0.6931471806019545, -4.2009150726810846e-11)
    )
    return fma(n, -low, fma(n, -high, x)), n


def _exp(x: Expr) -> Expr:
    """Within 2 units in the last place."""
    if x.type is Type.f32:
        r, n = _reduced(_at_most(_at_least(x, -110), 100))  # both ends are out of range
        mantissa = _polynomial(r, _EXP_FITTED)
    else:
        r, n = _reduced(_at_most(_at_least(x, _EXP_VANISHES), 710))
        mantissa = 1 + r * _polynomial(r, _EXPM1_SERIES)
    return apply(Opcode.ldexp, where(x < _EXP_VANISHES, 0, mantissa), n)


def _tanh(x: Expr) -> Expr:
    if x.type is Type.f64:
        r, n = _reduced(2 * _at_most(abs(x), 20))
        scale = apply(Opcode.ldexp, 1, n)
        expm1 = fma(r * _polynomial(r, _EXPM1_SERIES), scale, scale - 1)
        return _copysign(expm1 / (expm1 + 2), x)
    size = _at_most(abs(x), 10)
    square = size * size
    near = fma(size * square, _polynomial(square, _TANH_FITTED), size)
    r, n = _reduced(size + size)
    far = 1 - 2 / (apply(Opcode.ldexp, _polynomial(r, _EXP_FITTED), n) + 1)
    return _copysign(where(size < 0.35, near, far), x)


def _log(x: Expr) -> Expr:
    integer, fraction, _ = _FORMATS[x.type]
    is_tiny = x < 2.0**-126
    bits = (x * where(is_tiny, _like(x, 2.0**64), 1)).bits_as(integer)
    # x = 2^n * (1 + t) / (1 - t), with that quotient within a factor √2 of 1.
    exponent = (bits - _like(x, 0.5**0.5).bits_as(integer)) & -(2**fraction)
    mantissa = (bits - exponent).bits_as(x.type)
    n = (exponent >> fraction).to(Type.i32).to(x.type) - where(is_tiny, _like(x, 64), 0)
    t = (mantissa - 1) / (mantissa + 1)
    series = _LOG_SERIES[:5] if x.type is Type.f32 else _LOG_SERIES
    special = where(equal(x, 0), -math.inf, where(x > 0, x, math.nan))
    return where(
        (x > 0) & (x < math.inf), fma(n, math.log(2), t * _polynomial(t * t, series)), special
    )


def _power(x: Expr, y: Expr) -> Expr:
    """Its edge cases are C's."""
    if isinstance(y, Const) and y.value in (-1.5, -0.5, 0.5, 1.5, 2.5):
        root = abs(apply(Opcode.sqrt, where(equal(x, -math.inf), math.inf, x)))
        for _ in range(int(abs(y.value))):
            root = root * abs(x)
        return root if y.value > 0 else 1 / root
    if x.type is Type.f64:
        return apply(Opcode.library_power, x, y)
    # Through float64, since exp magnifies the rounding of y * log(x).
    size = _exp(y.to(Type.f64) * _log(abs(x).to(Type.f64))).to(Type.f32)
    size = where(equal(y, 0) | equal(abs(x), 1), 1, size)
    is_whole, is_even = (equal(apply(Opcode.floor, z), z) for z in (y, y * 0.5))
    is_complex = (x < 0) & (x > -math.inf) & ~is_whole
    return where(is_complex, math.nan, where(is_whole & ~is_even, _copysign(size, x), size))


# Half precision


def _rounded_to_odd(x: Expr) -> Expr:
    """A float64 as a float32 that rounds to the same float16."""
    bits = x.bits_as(Type.i64)
    sticky = ((bits & 2**29 - 1) + (2**29 - 1)) & 2**29
    return ((bits & -(2**29)) | sticky).bits_as(Type.f64).to(Type.f32)


def _from_float16(x: Expr) -> Expr:
    bits = x.bits_as(Type.i16).to(Type.i32)
    size = (bits & 0x7FFF) << 13
    normal = (size + where(size >= 0x7C00 << 13, _like(size, 224 << 23), 112 << 23)).bits_as(
        Type.f32
    )
    small = (bits & 0x3FF).to(Type.f32) * 2.0**-24
    return _copysign(where(size < 1 << 23, small, normal), bits.bits_as(Type.f32))


def _to_float16(x: Expr) -> Expr:
    size = _at_most(abs(x), 65536)
    bits = size.bits_as(Type.i32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    small = (size + 0.5).bits_as(Type.i32) & 0x7FF
    half = where(_is_nan(x), 0x7E00, where(size < 2.0**-14, small, normal))
    return (half | (x.bits_as(Type.i32) >> 16) & 0x8000).to(Type.i16).bits_as(Type.f16)


def _to_bfloat16(x: Expr) -> Expr:
    bits = x.bits_as(Type.i32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(_is_nan(x), 0x7FC0, nearest_even).to(Type.i16).bits_as(Type.bf16)


def conversion(x: Expr, type: Type, has_float16: bool) -> Expr | None:
    """`x.to(type)` from simpler ops, or None if it is one instruction."""
    match x.type, type:
        case Type.f64, Type.f16:
            return _rounded_to_odd(x).to(type)
        case (Type.f64, Type.bf16) | (Type.f16 | Type.bf16, Type.f64):
            return x.to(Type.f32).to(type)
        case Type.bf16, _:
            return (x.bits_as(Type.i16).to(Type.i32) << 16).bits_as(Type.f32)
        case _, Type.bf16:
            return _to_bfloat16(x)
        case Type.f16, _ if not has_float16:
            return _from_float16(x)
        case _, Type.f16 if has_float16:
            return Op(type, x.lanes, Opcode.narrow, (x,))
        case _, Type.f16:
            return _to_float16(x)
    return None


RULES: dict[Opcode, Callable[..., Expr]] = {
    Opcode.maximum: _maximum,
    Opcode.minimum: _minimum,
    Opcode.sign: _sign,
    Opcode.isfinite: lambda x: abs(x) < math.inf,
    Opcode.lane_sum: lambda x: _fold(x, Expr.__add__),
    Opcode.lane_max: _lane_max,
    Opcode.lane_min: lambda x: _lane_extreme(x, lambda a, b: where(a < b, a, b)),
    Opcode.ldexp: _ldexp,
    Opcode.scale: lambda x, n: apply(Opcode.ldexp, x, _at_most(_at_least(n, -2040), 2040)),
    Opcode.exp: _exp,
    Opcode.tanh: _tanh,
    Opcode.log: _log,
    Opcode.power: _power,
    Opcode.multiply_or_zero: lambda a, b: where(equal(a, 0) | equal(b, 0), 0, a * b),
    Opcode.divide_or_zero: lambda a, b: where(equal(a, 0) | equal(abs(b), math.inf), 0, a / b),
}
