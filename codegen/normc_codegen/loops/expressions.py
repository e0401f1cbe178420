"""The expressions of the loop IR: typed numbers, or vectors of them, and the buffers they read."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable

import attrs

from normc_codegen.schedule.storage import dense_strides
from normc_ir.core.sizes import Dim, Size


class Type(enum.Enum):
    """The floats and bool are named as in the graph IR. An index is an i64."""

    bool = "bool"
    i16 = "i16"
    i32 = "i32"
    i64 = "i64"
    bf16 = "bf16"
    f16 = "f16"
    f32 = "f32"
    f64 = "f64"

    @property
    def bytes(self) -> int:
        return 1 if self is Type.bool else int(self.name[-2:]) // 8


FLOATS = (Type.f32, Type.f64)  # the types that arithmetic is done in


class Opcode(enum.Enum):
    """A target spells each of these, unless `vector_math.RULES` defines it from the others."""

    add = "+"
    subtract = "-"
    multiply = "*"
    divide = "/"  # on integers, of one that is not negative by one that is positive
    remainder = "%"  # likewise
    less = "<"
    less_equal = "<="
    equal = "=="
    not_equal = "!="
    logical_and = "&"  # on integers, of their bits
    logical_or = "|"
    shift_left = "<<"
    shift_right = ">>"  # keeps the sign
    logical_not = "not"
    negative = "negative"
    where = "where"
    maximum = "max"  # as in NumPy, a NaN wins
    minimum = "min"
    fma = "fma"  # a * b + c, rounded once where the processor can
    sqrt = "sqrt"
    abs = "abs"
    sign = "sign"
    isfinite = "isfinite"
    floor = "floor"
    copysign = "copysign"
    ldexp = "ldexp"  # x * 2^n, for a whole n within ±250, or ±2040 in f64
    scale = "scale"  # the same for any whole n
    exp = "exp"
    log = "log"
    tanh = "tanh"
    power = "power"
    multiply_or_zero = "multiply_or_zero"
    divide_or_zero = "divide_or_zero"
    library_power = "pow"  # the C library's, a lane at a time
    convert = "convert"  # the nearest number of another type
    bits = "bits"  # the same bits as another type
    narrow = "narrow"  # f32 to f16 by the processor
    spread = "spread"  # a number in every lane
    first_lanes = "first_lanes"  # true in as many lanes as its argument says
    low_half = "low_half"  # of the lanes
    high_half = "high_half"
    lane_sum = "lane_sum"
    lane_max = "lane_max"
    lane_min = "lane_min"
    lane_any = "lane_any"


COMPARISONS = (Opcode.less, Opcode.less_equal, Opcode.equal, Opcode.not_equal)


def _operator(code: Opcode, reflected: bool = False) -> Callable[[Expr, Expr | float], Expr]:
    return lambda a, b: apply(code, b, a) if reflected else apply(code, a, b)


@attrs.frozen(eq=False)
class Expr:
    type: Type
    lanes: int

    __add__, __radd__ = _operator(Opcode.add), _operator(Opcode.add, True)
    __sub__, __rsub__ = _operator(Opcode.subtract), _operator(Opcode.subtract, True)
    __mul__, __rmul__ = _operator(Opcode.multiply), _operator(Opcode.multiply, True)
    __truediv__, __rtruediv__ = _operator(Opcode.divide), _operator(Opcode.divide, True)
    __floordiv__, __rfloordiv__ = _operator(Opcode.divide), _operator(Opcode.divide, True)
    __mod__ = _operator(Opcode.remainder)
    __lt__, __gt__ = _operator(Opcode.less), _operator(Opcode.less, True)
    __le__, __ge__ = _operator(Opcode.less_equal), _operator(Opcode.less_equal, True)
    __and__, __or__ = _operator(Opcode.logical_and), _operator(Opcode.logical_or)
    __lshift__, __rshift__ = _operator(Opcode.shift_left), _operator(Opcode.shift_right)

    def __neg__(self) -> Expr:
        return apply(Opcode.negative, self)

    def __invert__(self) -> Expr:
        return apply(Opcode.logical_not, self)

    def __abs__(self) -> Expr:
        return apply(Opcode.abs, self)

    def to(self, type: Type) -> Expr:
        return self if type is self.type else Op(type, self.lanes, Opcode.convert, (self,))

    def bits_as(self, type: Type) -> Expr:
        return Op(type, self.lanes, Opcode.bits, (self,))


@attrs.frozen(eq=False)
class Var(Expr):
    name: str  # a hint


@attrs.frozen(order=False)
class Const(Expr):
    value: float


@attrs.frozen(order=False)
class Length(Expr):
    """A symbolic size."""

    dim: Size


@attrs.frozen(eq=False)
class Op(Expr):
    """An argument with one lane stands for the same number in every lane."""

    code: Opcode
    arguments: tuple[Expr, ...]


@attrs.frozen(eq=False)
class Buffer:
    """An array. One with a `base` is another view of the same elements."""

    name: str  # a hint
    type: Type
    shape: tuple[Dim, ...] = ()
    strides: tuple[Dim, ...] = attrs.field()  # in elements
    base: Buffer | None = None
    is_stream: bool = False  # whether its pass runs through it once, and so finds it in no cache

    @strides.default
    def _dense(self) -> tuple[Dim, ...]:
        return dense_strides(self.shape)

    @property
    def memory(self) -> Buffer:
        return self.base or self

    def at(self, *index: Expr) -> Element:
        return Element(self.type, 1, self, index)


@attrs.frozen(eq=False)
class Element(Expr):
    """A place in a buffer, to read or to store to. Its lanes follow `index` along one dimension.

    If only `live` of the lanes exist, a store skips the others. A read repeats the first lane in
    them, so that they change no maximum and take no slow path of their own.
    """

    buffer: Buffer
    index: tuple[Expr, ...]
    along: int = 0
    live: Expr | None = None


FALSE, TRUE = Const(Type.bool, 1, False), Const(Type.bool, 1, True)


def whole(value: int) -> Const:
    return Const(Type.i64, 1, value)


def length(dim: Dim) -> Expr:
    return Length(Type.i64, 1, dim) if isinstance(dim, Size) else whole(dim)


def index_variable(name: str) -> Var:
    return Var(Type.i64, 1, name)


def literal_of(x: Expr) -> int | None:
    return int(x.value) if isinstance(x, Const) else None


_ON_INTEGERS: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.add: operator.add,
    Opcode.subtract: operator.sub,
    Opcode.multiply: operator.mul,
    Opcode.divide: operator.floordiv,
    Opcode.remainder: operator.mod,
    Opcode.maximum: max,
    Opcode.minimum: min,
}


def _folded(code: Opcode, a: Expr, b: Expr) -> Expr | None:
    """Index arithmetic that needs no instruction."""
    match code, literal_of(a), literal_of(b):
        case _, int(first), int(second):
            return whole(_ON_INTEGERS[code](first, second))
        case (Opcode.add | Opcode.subtract, _, 0) | (Opcode.multiply | Opcode.divide, _, 1):
            return a
        case (Opcode.add, 0, _) | (Opcode.multiply, 1, _):
            return b
        case (Opcode.multiply, 0, _) | (Opcode.multiply, _, 0) | (Opcode.remainder, _, 1):
            return whole(0)
    return None


def apply(code: Opcode, *given: Expr | float) -> Expr:
    """An op on arguments of one type, after the condition of a `where`. Numbers take that type."""
    first = int(code is Opcode.where)
    type = next(x.type for x in given[first:] if isinstance(x, Expr))
    arguments = tuple([x if isinstance(x, Expr) else Const(type, 1, x) for x in given])
    assert all(x.type is type for x in arguments[first:]), (code, arguments)
    if type is Type.i64 and code in _ON_INTEGERS and (folded := _folded(code, *arguments)):
        return folded
    lanes = max([x.lanes for x in arguments])
    is_test = code in COMPARISONS or code is Opcode.isfinite
    return Op(Type.bool if is_test else type, lanes, code, arguments)


def where(condition: Expr, chosen: Expr | float, other: Expr | float) -> Expr:
    return apply(Opcode.where, condition, chosen, other)


def maximum(a: Expr | float, b: Expr | float) -> Expr:
    return apply(Opcode.maximum, a, b)


def minimum(a: Expr | float, b: Expr | float) -> Expr:
    return apply(Opcode.minimum, a, b)


def equal(a: Expr, b: Expr | float) -> Expr:
    return apply(Opcode.equal, a, b)


def fma(a: Expr | float, b: Expr | float, c: Expr | float) -> Expr:
    return apply(Opcode.fma, a, b, c)


def across_lanes(code: Opcode, x: Expr) -> Expr:
    return x if x.lanes == 1 else Op(x.type, 1, code, (x,))


def divided_up(dividend: Expr, divisor: Expr | int) -> Expr:
    return (dividend + (divisor - 1)) // divisor
