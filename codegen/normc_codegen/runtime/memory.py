"""How the Numba target's loops move vectors to and from memory."""

import functools
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from normc_codegen.runtime.vectors import (
    I32,
    I64,
    Lanes,
    Vector,
    call_llvm,
    either,
    lane_numbers,
    live_lanes,
    splat,
)

LINE = 64  # bytes in a cache line


class Elements:
    """The elements of an array at an index that ends in lanes."""

    def __init__(self, context: Any, builder: Any, kinds: Any, operands: Any) -> None:
        self.builder, self.kind = builder, kinds[0]
        array = context.make_array(self.kind)(context, builder, operands[0])
        is_bare = isinstance(kinds[1], Lanes)
        *leading, last = [operands[1]] if is_bare else cgutils.unpack_tuple(builder, operands[1])
        self.start, self.count = cgutils.unpack_tuple(builder, last, 2)
        self.row, self.first = (
            cgutils.get_item_pointer(context, builder, self.kind, array, [*leading, index])
            for index in (I64(0), self.start)
        )
        self.stride = cgutils.unpack_tuple(builder, array.strides)[-1]
        self.itemsize = context.get_abi_sizeof(self.first.type.pointee)
        self.width = last_of(kinds[1]).width
        self.stored = ir.VectorType(self.first.type.pointee, self.width)
        self.pointer = builder.bitcast(self.first, self.stored.as_pointer())
        self.is_plain = builder.icmp_signed("==", self.count, I64(self.width))
        if self.kind.layout != "C":
            is_dense = builder.icmp_signed("==", self.stride, I64(self.itemsize))
            self.is_plain = builder.and_(self.is_plain, is_dense)

    def masked(self, dense: str, strided: str) -> tuple[str, Any, Any, Any]:
        """For a short or strided access: LLVM's intrinsic, its pointers, alignment and mask."""
        builder, width = self.builder, self.width
        mask = live_lanes(builder, self.count, width)
        if self.kind.layout == "C":
            return f"masked.{dense}", self.pointer, I32(1), mask
        steps = builder.zext(lane_numbers(width), ir.VectorType(I64, width))
        first = splat(builder, builder.ptrtoint(self.first, I64), width)
        places = builder.add(first, builder.mul(steps, splat(builder, self.stride, width)))
        pointers = builder.inttoptr(places, ir.VectorType(self.first.type, width))
        return f"masked.{strided}", pointers, I32(1), mask

    def load(self) -> Any:
        builder = self.builder

        def load_some() -> Any:
            name, *where = self.masked("load", "gather")
            filler = splat(builder, builder.load(self.first, align=1), self.width)
            return call_llvm(builder, name, self.stored, *where, filler)

        whole = functools.partial(builder.load, self.pointer, align=1)
        value = either(builder, self.is_plain, whole, load_some)
        is_bool = self.kind.dtype == numba.boolean
        return builder.icmp_unsigned("!=", value, self.stored(None)) if is_bool else value

    def store(self, value: Any) -> None:
        builder = self.builder
        value = builder.zext(value, self.stored)  # bools take a byte each
        with builder.if_else(self.is_plain, likely=True) as (whole, some):
            with whole:
                builder.store(value, self.pointer, align=1)
            with some:
                name, *where = self.masked("store", "scatter")
                call_llvm(builder, name, ir.VoidType(), value, *where)


def last_of(index: Any) -> Any:
    return index[-1] if isinstance(index, numba.types.BaseTuple) and len(index) else index


def vector_at(array: Any, index: Any) -> Any:
    """The type of `array[index]`, or None unless the index ends in lanes."""
    is_vector = isinstance(array, numba.types.Array) and isinstance(last_of(index), Lanes)
    return Vector(array.dtype, last_of(index).width) if is_vector else None


def getitem(array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return Elements(context, builder, signature.args, operands).load()

    return (vector(array, index), generate) if (vector := vector_at(array, index)) else None


def setitem(array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        Elements(context, builder, signature.args, operands).store(operands[2])

    vector = vector_at(array, index)
    return (numba.void(array, index, vector), generate) if vector else None


@intrinsic
def write(context: Any, array: Any, index: Any, value: Any) -> Any:
    """`array[index] = value`, for a result. `compiled` may put `write_uncached` in its place."""
    return setitem(array, index, value)


@intrinsic
def write_uncached(context: Any, array: Any, index: Any, value: Any) -> Any:
    """Send whole cache lines straight to memory, which spares reading them first."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        place = Elements(context, builder, signature.args, operands)
        alignment = min(LINE, place.width * place.itemsize)
        # In two parts, so that LLVM sees that the test is the same all along a row.
        offset = builder.mul(place.start, I64(place.itemsize))
        skew = builder.urem(builder.or_(builder.ptrtoint(place.row, I64), offset), I64(alignment))
        is_lined_up = builder.and_(place.is_plain, cgutils.is_null(builder, skew))
        with builder.if_else(is_lined_up, likely=True) as (direct, usual):
            with direct:
                value = builder.zext(operands[2], place.stored)
                store = builder.store(value, place.pointer, align=alignment)
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
            with usual:
                place.store(operands[2])

    return numba.void(array, index, vector_at(array, index)), generate


@intrinsic
def prefetch(context: Any, array: Any, index: Any, beyond: Any) -> Any:
    """Ask for the memory `beyond` bytes past `array[index]`. It need not exist."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        place = Elements(context, builder, signature.args, operands)
        for offset in range(0, place.width * place.itemsize, LINE):
            distance = builder.add(operands[2], I64(offset))
            line = cgutils.pointer_add(builder, place.first, distance, cgutils.voidptr_t)
            call_llvm(builder, "prefetch", ir.VoidType(), line, I32(0), I32(3), I32(1))

    return numba.void(array, index, numba.intp), generate


@intrinsic
def scratch(context: Any, shape: Any, zero: Any) -> Any:
    """Zeros of the type of `zero`, at the start of a cache line, so that no vector spans two."""
    kind = numba.types.Array(numba.types.unliteral(zero), len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        sizes, item = cgutils.unpack_tuple(builder, operands[0]), context.get_data_type(kind.dtype)
        strides = [I64(context.get_abi_sizeof(item))]
        for size in reversed(sizes):
            strides.insert(0, builder.mul(strides[0], size))
        memory = context.nrt.meminfo_alloc_aligned(builder, strides[0], LINE)
        data = context.nrt.meminfo_data(builder, memory)
        cgutils.memset(builder, data, strides[0], 0)
        array = context.make_array(kind)(context, builder)
        data = builder.bitcast(data, item.as_pointer())
        return populate_array(array, data, sizes, strides[1:], strides[-1], memory)._getvalue()

    return kind(numba.types.UniTuple(numba.intp, len(shape)), zero), generate


@intrinsic
def flat_view(context: Any, array: Any) -> Any:
    """A contiguous array along one axis. Numba's `reshape` is a call into C."""
    kind = array.copy(ndim=1)

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        old = context.make_array(array)(context, builder, operands[0])
        new = context.make_array(kind)(context, builder)
        populate_array(new, old.data, [old.nitems], [old.itemsize], old.itemsize, None)
        return new._getvalue()

    return kind(array), generate


@intrinsic(prefer_literal=True)
def aligned_copy(context: Any, array: Any, size: Any, data: Any) -> Any:
    """An array of this size, copied to the start of a cache line if `data` has many rows."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        view = context.make_array(array)(context, builder, operands[0])
        rows = context.make_array(data)(context, builder, operands[2])
        length = I64(size.literal_value)
        with builder.goto_entry_block():  # not `alloca_once`, whose zeros take minutes to optimize
            copy = builder.alloca(view.data.type.pointee, length)
        copy.align = LINE
        with builder.if_then(builder.icmp_signed(">=", rows.nitems, builder.mul(length, I64(16)))):
            cgutils.raw_memcpy(builder, copy, view.data, length, view.itemsize)
            view.data = copy
        return impl_ret_borrowed(context, builder, array, view._getvalue())

    return array(array, size, data), generate
