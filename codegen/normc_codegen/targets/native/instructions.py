"""Spell the loop IR's ops, loads and stores in LLVM's assembly language."""

import struct
from collections.abc import Callable, Iterator

import numpy as np

from normc_codegen import machine
from normc_codegen.loops.expressions import FLOATS, Const, Element, Expr, Op, Opcode, Type, length
from normc_codegen.loops.vector_math import RULES, conversion
from normc_codegen.machine import Processor
from normc_codegen.targets.native.assembly import Function, Operand, i32, i64

CACHE_LINE = 64  # bytes
# Half precision is held as its bits.
_TYPES = {Type.bool: "i1", Type.f16: "i16", Type.bf16: "i16", Type.f32: "float", Type.f64: "double"}
# On floats, and on integers.
BINARY = {
    Opcode.add: ("fadd", "add"),
    Opcode.subtract: ("fsub", "sub"),
    Opcode.multiply: ("fmul", "mul"),
    Opcode.divide: ("fdiv", "udiv"),
    Opcode.remainder: ("", "urem"),
    Opcode.less: ("fcmp olt", "icmp slt"),
    Opcode.less_equal: ("fcmp ole", "icmp sle"),
    Opcode.equal: ("fcmp oeq", "icmp eq"),
    Opcode.not_equal: ("fcmp une", "icmp ne"),
    Opcode.logical_and: ("", "and"),
    Opcode.logical_or: ("", "or"),
    Opcode.shift_left: ("", "shl"),
    Opcode.shift_right: ("", "ashr"),
}
INTRINSICS = {
    Opcode.fma: "fmuladd",
    Opcode.sqrt: "sqrt",
    Opcode.abs: "fabs",
    Opcode.floor: "floor",
    Opcode.copysign: "copysign",
    Opcode.library_power: "pow",
    Opcode.lane_any: "vector.reduce.or",
}


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_of(type: Type, lanes: int = 1) -> str:
    return _vector(_TYPES.get(type, type.name), lanes)


def stored_type(type: Type, lanes: int = 1) -> str:
    return _vector("i8", lanes) if type is Type.bool else type_of(type, lanes)


def _suffix(type: Type, lanes: int) -> str:
    """How the name of an intrinsic spells a type."""
    return f"v{lanes}" * (lanes > 1) + (type.name if type in FLOATS else type_of(type))


def _constant(x: Const, lanes: int) -> Operand:
    if x.type in FLOATS:
        with np.errstate(all="ignore"):
            value = float(np.float32(x.value)) if x.type is Type.f32 else x.value
        text = f"0x{struct.pack('>d', value).hex()}"
    else:
        text = str(int(x.value))
    return Operand(
        type_of(x.type, lanes), text if lanes == 1 else f"splat ({type_of(x.type)} {text})"
    )


def _lane_numbers(numbers: range, type: str = "i32") -> Operand:
    return Operand(f"<{len(numbers)} x {type}>", f"<{', '.join(f'{type} {n}' for n in numbers)}>")


class Instructions:
    """Writes those of one statement. `lookup` finds variables, sizes and buffers."""

    def __init__(
        self, code: Function, processor: Processor, lookup: Callable[[object], Operand]
    ) -> None:
        self.code, self.processor, self.lookup = code, processor, lookup
        self.written: dict[Expr, Operand] = {}  # the rules of vector math share their parts

    def operand(self, x: Expr, lanes: int = 0) -> Operand:
        """A number is spread over `lanes`, if that is given."""
        lanes = lanes or x.lanes
        if isinstance(x, Const):
            return _constant(x, lanes)
        if x not in self.written:
            match x:
                case Op():
                    self.written[x] = self.op(x)
                case Element():
                    self.written[x] = self.read(x)
                case _:
                    self.written[x] = self.lookup(x)
        return self.written[x] if lanes == x.lanes else self.spread(self.written[x], lanes)

    def spread(self, x: Operand, lanes: int) -> Operand:
        type = _vector(x.type, lanes)
        first = self.code.value(type, f"insertelement {type} poison, {x}, i32 0")
        return self.code.value(
            type, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer"
        )

    def shuffle(self, element: Type, a: Operand, b: Operand, picks: range) -> Operand:
        type = type_of(element, len(picks))
        if len(picks) == 1:
            return self.code.value(type, f"extractelement {a}, i32 {picks[0]}")
        return self.code.value(type, f"shufflevector {a}, {b}, {_lane_numbers(picks)}")

    # Ops

    def op(self, x: Op) -> Operand:
        code, type, first = self.code, type_of(x.type, x.lanes), x.arguments[0]
        if own := self.avx512(x):
            return own
        if x.code in RULES:
            return self.operand(RULES[x.code](*x.arguments), x.lanes)
        if x.code is Opcode.convert:
            return self.convert(first, x.type)
        if x.code is Opcode.first_lanes:
            return self.first_lanes(first, x.lanes, "arithmetic")
        operands = [self.operand(a, max(a.lanes, x.lanes)) for a in x.arguments]
        a = operands[0]
        if x.code in BINARY:
            return Operand(
                type, code.binary(BINARY[x.code][first.type not in FLOATS], *operands).text
            )
        if x.code in INTRINSICS:
            name = f"llvm.{INTRINSICS[x.code]}.{_suffix(x.type, max(x.lanes, first.lanes))}"
            return code.call(type, name, *operands)
        match x.code:
            case Opcode.where:
                return code.select(*operands)
            case Opcode.negative:
                return code.value(type, f"fneg {a}")
            case Opcode.logical_not:
                return code.binary("xor", a, _constant(Const(Type.bool, 1, True), x.lanes))
            case Opcode.bits:
                return code.cast("bitcast", a, type)
            case Opcode.narrow:
                return code.cast("bitcast", code.cast("fptrunc", a, _vector("half", x.lanes)), type)
            case Opcode.low_half | Opcode.high_half:
                start = x.lanes * (x.code is Opcode.high_half)
                return self.shuffle(x.type, a, a, range(start, start + x.lanes))
        assert x.code is Opcode.spread, x.code
        return a

    def convert(self, x: Expr, to: Type) -> Operand:
        has_float16 = self.processor.has("f16c") or not self.processor.is_x86
        if simpler := conversion(x, to, has_float16):
            return self.operand(simpler)
        operand, widens = self.operand(x), to.bytes > x.type.bytes
        if x.type is Type.f16:
            operand = self.code.cast("bitcast", operand, _vector("half", x.lanes))
        if to not in FLOATS:
            name = "sext" if widens else "trunc"
        elif x.type in (*FLOATS, Type.f16):
            name = "fpext" if widens else "fptrunc"
        else:
            name = "sitofp"
        return self.code.cast(name, operand, type_of(to, x.lanes))

    def avx512(self, x: Op) -> Operand | None:
        """One instruction for each register, where the portable rule takes several."""
        if x.lanes < 16 or x.arguments[0].type is not Type.f32 or not self.processor.has("avx512f"):
            return None
        type = type_of(x.type, 16)
        unmasked = Operand(type, "zeroinitializer"), Operand("i16", "-1")
        if x.code is Opcode.ldexp:
            name, rest = "scalef.ps", (*unmasked, i32(4))  # with the usual rounding
        elif x.code is Opcode.convert and x.type is Type.f16:
            name, rest = "vcvtps2ph", (i32(8), *unmasked)  # to nearest
        else:
            return None
        operands = [self.operand(argument, x.lanes) for argument in x.arguments]

        def on_lanes(lanes: range) -> Operand:
            if len(lanes) == 16:
                registers = (self.shuffle(Type.f32, a, a, lanes) for a in operands)
                return self.code.call(type, f"llvm.x86.avx512.mask.{name}.512", *registers, *rest)
            low, high = on_lanes(lanes[: len(lanes) // 2]), on_lanes(lanes[len(lanes) // 2 :])
            return self.shuffle(x.type, low, high, range(len(lanes)))

        return on_lanes(range(x.lanes))

    def first_lanes(self, count: Expr, lanes: int, purpose: str) -> Operand:
        """A mask that LLVM can neither foresee, nor tell to be that for another purpose.

        In lanes that it knows to be dead it computes with junk, which may be slow. And given
        one mask for a load and for arithmetic, LLVM 22 has been seen to keep only the second.
        """
        code, key = self.code, (count, lanes, purpose)
        if key in code.constants:
            return code.constants[key]
        with code.writing_to(code.opening if isinstance(count, Const) else code.lines):
            number = code.cast("trunc", self.operand(count), "i32")
            hidden = code.value(
                "i32", f'call i32 asm "/* {purpose} */", "=r,0"({number}) memory(none)'
            )
            below = code.binary("icmp slt", _lane_numbers(range(lanes)), self.spread(hidden, lanes))
        mask = Operand(type_of(Type.bool, lanes), below.text)
        return code.constants.setdefault(key, mask) if isinstance(count, Const) else mask

    # Memory

    def address(self, x: Element) -> Operand:
        pointer = self.lookup(x.buffer.memory)
        for index, stride in zip(x.index, x.buffer.strides, strict=True):
            pointer = self.code.offset(
                pointer, self.operand(index * length(stride)), stored_type(x.type)
            )
        return pointer

    def masked(self, x: Element, live: Expr, how: str) -> tuple[str, Operand]:
        """LLVM's intrinsic to load or store the live lanes of a vector, and its mask."""
        suffix = f"v{x.lanes}i8" if x.type is Type.bool else _suffix(x.type, x.lanes)
        return f"llvm.masked.{how}.{suffix}.p0", self.first_lanes(live, x.lanes, "memory")

    def each_lane(self, x: Element, first: Operand) -> Iterator[tuple[Operand, Operand]]:
        """The number and the address of each live lane. This beats a gather or a scatter."""
        code, type = self.code, stored_type(x.type)
        stride = self.operand(length(x.buffer.strides[x.along]))
        if x.live and not isinstance(x.live, Const):
            with code.count(i64(0), self.operand(x.live)) as lane:
                yield lane, code.offset(first, code.binary("mul", lane, stride), type)
            return
        for number in range(int(x.live.value) if isinstance(x.live, Const) else x.lanes):
            yield i64(number), first
            first = code.offset(first, stride, type)

    def shuffled(self, x: Element, pointer: Operand, stride: int) -> Operand:
        """A whole vector with small gaps, picked from one that is wide enough to hold it."""
        picks = range(0, stride * x.lanes, stride)
        lowest, count = min(picks), abs(picks[-1]) + 1
        start = self.code.offset(pointer, lowest, stored_type(x.type))
        wide = self.code.load(stored_type(x.type, count), start)
        numbers = _lane_numbers(range(-lowest, stride * x.lanes - lowest, stride))
        return self.code.value(
            stored_type(x.type, x.lanes), f"shufflevector {wide}, {wide}, {numbers}"
        )

    def load(self, x: Element) -> Operand:
        code, pointer, type = self.code, self.address(x), stored_type(x.type, x.lanes)
        stride = x.buffer.strides[x.along] if x.lanes > 1 else 1
        if not x.live and isinstance(stride, int) and abs(stride) <= machine.SHUFFLED_STRIDE:
            return code.load(type, pointer) if stride == 1 else self.shuffled(x, pointer, stride)
        first = self.spread(code.load(stored_type(x.type), pointer), x.lanes)
        if x.live and stride == 1:
            name, mask = self.masked(x, x.live, "load")
            return code.call(type, name, pointer, i32(1), mask, first)
        vector = code.variable(first)
        for lane, place in self.each_lane(x, pointer):
            old, element = code.load(type, vector), code.load(stored_type(x.type), place)
            code.store(code.value(type, f"insertelement {old}, {element}, {lane}"), vector)
        return code.load(type, vector)

    def read(self, x: Element) -> Operand:
        value = self.load(x)
        if x.type is not Type.bool:
            return value
        is_set = self.code.binary("icmp ne", value, Operand(value.type, "zeroinitializer"))
        return Operand(type_of(Type.bool, x.lanes), is_set.text)

    def store(self, x: Element, new: Expr, bypasses_cache: bool) -> None:
        code, pointer = self.code, self.address(x)
        value = code.cast("zext", self.operand(new, x.lanes), stored_type(x.type, x.lanes))
        if x.lanes > 1 and x.buffer.strides[x.along] != 1:
            for lane, place in self.each_lane(x, pointer):
                code.store(
                    code.value(stored_type(x.type), f"extractelement {value}, {lane}"), place
                )
        elif x.live:
            name, mask = self.masked(x, x.live, "store")
            code.call("void", name, value, pointer, i32(1), mask)
        elif bypasses_cache:
            alignment, done = min(CACHE_LINE, x.lanes * x.type.bytes), code.label()
            skew = code.binary("and", code.cast("ptrtoint", pointer, "i64"), alignment - 1)
            with code.when(code.compare("eq", skew, 0)):
                code.do(f"store {value}, {pointer}, align {alignment}, !nontemporal !1")
                code.jump(done)
            code.store(value, pointer)
            code.jump(done, done)
        else:
            code.store(value, pointer)

    def prefetch(self, x: Element, beyond: int) -> None:
        pointer = self.address(x)
        for offset in range(0, x.lanes * x.type.bytes, CACHE_LINE):
            line = self.code.offset(pointer, i64(beyond + offset), "i8")
            self.code.call("void", "llvm.prefetch.p0", line, i32(0), i32(3), i32(1))
