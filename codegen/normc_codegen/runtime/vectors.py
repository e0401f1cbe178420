"""Teach Numba vectors, so that `for j in lanes(n): y[j] = x[j] * 2` takes many elements a step.

LLVM's own vectorizer finishes a row one element at a time, and gives up on a loop that prefetches.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model

from normc_codegen.runtime.common import once_per_process

I32 = ir.IntType(32)
I64 = ir.IntType(64)
WIDEST = 32  # lanes


@functools.cache
def cpu_features() -> str:
    codegen = numba.core.registry.cpu_target.target_context.codegen()
    return str(codegen.magic_tuple()[2])


def width_for(length: int) -> int:
    """The lanes in a vector: two registers, so that sums do not wait on sums, or a short row."""
    widest = WIDEST if "+avx512f" in cpu_features() else WIDEST // 2
    return next((width for width in (4, 8, 16) if length <= width), widest)


@once_per_process
class Vector(numba.types.Type):
    """One number per lane. Lanes past the end of a row repeat the first, so they raise no flag."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")

    def unify(self, context: Any, other: Any) -> Any:
        return Vector(context.unify_pairs(self.dtype, element(other)), self.width)


@once_per_process
class Lanes(numba.types.Type):
    """An index that stands for a vector's worth of elements: the first, and how many exist."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Lanes({width})")


@once_per_process
class LaneIterator(numba.types.SimpleIteratorType):
    """A pointer to the next index, and the range's ends."""


def element(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, Vector) else numba.types.unliteral(kind)


def typed_like(kinds: Any, dtype: Any) -> Any:
    """The Numba type `dtype`, once for each lane if one of `kinds` is a vector."""
    return next((Vector(dtype, kind.width) for kind in kinds if isinstance(kind, Vector)), dtype)


def shaped_like(value: Any, kind: Any) -> Any:
    """The LLVM type `kind`, once for each lane if `value` is a vector."""
    return ir.VectorType(kind, value.type.count) if isinstance(value.type, ir.VectorType) else kind


def splat(builder: Any, value: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, width)(None), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, width)(None))


def halves(builder: Any, vector: Any) -> list[Any]:
    count = vector.type.count // 2
    picks = [ir.VectorType(I32, count)(list(range(i, i + count))) for i in (0, count)]
    return [builder.shuffle_vector(vector, vector, pick) for pick in picks]


def lane_numbers(width: int) -> Any:
    return ir.VectorType(I32, width)(list(range(width)))


def live_lanes(builder: Any, count: Any, width: int) -> Any:
    """A mask of the first `count` lanes, which LLVM cannot foresee.

    In lanes that it knows to be dead it computes with junk, which may raise a flag.
    """
    with builder.goto_entry_block():
        hidden_zero = builder.asm(ir.FunctionType(I32, [I32]), "", "=r,0", [I32(0)], False)
        hidden_zero.attributes.add("readnone")
    count = builder.add(builder.trunc(count, I32), hidden_zero)
    return builder.icmp_signed("<", lane_numbers(width), splat(builder, count, width))


def call_llvm(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Call one of LLVM's intrinsics. LLVM itself corrects the suffix that names the types."""
    kind = ir.FunctionType(result, [x.type for x in operands])
    suffix = "" if name.startswith("x86") else "." + "".join(filter(str.isalnum, str(kind)))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}{suffix}")
    return builder.call(function, operands)


def either(builder: Any, condition: Any, usual: Callable[[], Any], rare: Callable[[], Any]) -> Any:
    """Branch, and return the result of whichever ran."""
    outcomes = []
    with builder.if_else(condition, likely=True) as branches:
        for branch, emit in zip(branches, (usual, rare), strict=True):
            with branch:
                outcomes.append((emit(), builder.block))
    result = builder.phi(outcomes[0][0].type)
    for value, block in outcomes:
        result.add_incoming(value, block)
    return result


def convert(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    if not isinstance(source, Vector):
        return splat(builder, context.cast(builder, value, source, target.dtype), target.width)
    kind, old, new = context.get_value_type(target), source.dtype, target.dtype
    widens = old == numba.boolean or old.bitwidth < new.bitwidth
    if isinstance(old, numba.types.Float):
        return (builder.fpext if widens else builder.fptrunc)(value, kind)
    if isinstance(new, numba.types.Float):
        return (builder.uitofp if old == numba.boolean else builder.sitofp)(value, kind)
    return (builder.zext if widens else builder.trunc)(value, kind)


def define(function: Any, resolve: Callable[..., Any]) -> None:
    """Give `function` a meaning. Like an intrinsic, `resolve` maps types to signature and code."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, kinds: Any, keywords: Any) -> Any:
            found = resolve(*kinds)
            return found and found[0]

        def get_impl_key(self, signature: Any) -> Any:
            return resolve

    @lower_builtin(resolve, numba.types.VarArg(numba.types.Any))
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return resolve(*signature.args)[1](context, builder, signature, operands)

    infer_global(function, numba.types.Function(Template))


def lane_by_lane(emit: Callable[..., Any], kinds: Any, result: Any = None) -> Any:
    """Bring numbers to their widest float type, or else to int32, and to vectors if any is one."""
    dtypes = list(map(element, kinds))
    common = next((t for t in (numba.float64, numba.float32) if t in dtypes), numba.int32)
    dtypes = [t if t == numba.boolean else common for t in dtypes]
    dtypes.insert(0, result or dtypes[-1])
    dtypes = [typed_like(kinds, dtype) for dtype in dtypes]

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return emit(builder, *operands)

    return dtypes[0](*dtypes[1:]), generate


def elementwise(result: Any = None) -> Callable[[Any], Any]:
    """Turn a function of a builder and LLVM values into one of numbers and vectors alike."""

    def decorate(emit: Any) -> Any:
        define(emit, lambda *kinds: lane_by_lane(emit, kinds, result))
        return emit

    return decorate


def define_operator(function: Any, on_floats: Any, on_integers: Any, result: Any = None) -> None:
    def emit(builder: Any, *operands: Any) -> Any:
        is_float = not isinstance(operands[0].type.element, ir.IntType)
        return (on_floats if is_float else on_integers)(builder, *operands)

    def resolve(*kinds: Any) -> Any:
        return (Vector in map(type, kinds) and lane_by_lane(emit, kinds, result)) or None

    define(function, resolve)


def define_operators() -> None:
    build = ir.IRBuilder
    for name, on_floats, on_integers in [
        ("add", build.fadd, build.add),
        ("iadd", build.fadd, build.add),
        ("sub", build.fsub, build.sub),
        ("mul", build.fmul, build.mul),
        ("truediv", build.fdiv, None),
        ("neg", build.fneg, None),
        ("and_", None, build.and_),
        ("or_", None, build.or_),
        ("lshift", None, build.shl),
        ("rshift", None, build.ashr),
    ]:
        define_operator(getattr(operator, name), on_floats, on_integers)
    for name, symbol in {
        "lt": "<",
        "le": "<=",
        "gt": ">",
        "ge": ">=",
        "eq": "==",
        "ne": "!=",
    }.items():
        on_floats = build.fcmp_unordered if symbol == "!=" else build.fcmp_ordered
        define_operator(
            getattr(operator, name),
            lambda builder, a, b, compare=on_floats, how=symbol: compare(builder, how, a, b),
            lambda builder, a, b, how=symbol: builder.icmp_signed(how, a, b),
            numba.boolean,
        )


@intrinsic(prefer_literal=True)
def lanes(context: Any, *ends: Any) -> Any:
    """Like `range`, but each index stands for a vector of elements."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        start, stop = [I64(0), *cgutils.unpack_tuple(builder, operands[0])][-2:]
        position = cgutils.alloca_once_value(builder, start)
        return cgutils.pack_struct(builder, [position, start, stop])

    sizes = numba.types.StarArgUniTuple(numba.intp, len(ends))
    index = Lanes(width_for(getattr(ends[-1], "literal_value", WIDEST)))
    return LaneIterator(f"lanes({index})", index)(sizes), generate


def next_lanes(context: Any, builder: Any, signature: Any, operands: Any, result: Any) -> None:
    position, start, stop = cgutils.unpack_tuple(builder, operands[0], 3)
    first, step = builder.load(position), I64(signature.args[0].yield_type.width)
    left = builder.sub(stop, first)
    # Where a literal length is whole vectors, this lets LLVM drop the code for a short last one.
    is_even = cgutils.is_null(builder, builder.urem(builder.sub(stop, start), step))
    is_whole = builder.or_(is_even, builder.icmp_signed(">=", left, step))
    result.set_valid(builder.icmp_signed("<", first, stop))
    result.yield_(cgutils.pack_struct(builder, [first, builder.select(is_whole, step, left)]))
    builder.store(builder.add(first, step, flags=["nsw"]), position)


def shift_lanes(distance: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        first = builder.add(operands[0], builder.extract_value(operands[1], 0))
        return builder.insert_value(operands[1], first, 0)

    return (index(numba.intp, index), generate) if isinstance(index, Lanes) else None


def define_types() -> None:
    def represent(kind: type, spell: Callable[..., Any]) -> None:
        register_model(kind)(lambda dmm, it: models.PrimitiveModel(dmm, it, spell(dmm, it)))

    represent(Vector, lambda dmm, it: ir.VectorType(dmm[it.dtype].get_value_type(), it.width))
    represent(Lanes, lambda dmm, it: ir.LiteralStructType([I64, I64]))
    represent(LaneIterator, lambda dmm, it: ir.LiteralStructType([I64.as_pointer(), I64, I64]))
    for source in Vector, numba.types.Number, numba.types.Boolean:
        lower_cast(source, Vector)(convert)
    define(operator.add, shift_lanes)
    lower_builtin("iternext", LaneIterator)(iternext_impl(RefType.UNTRACKED)(next_lanes))
