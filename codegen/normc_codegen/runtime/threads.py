"""Share the blocks of a pass among threads.

Numba's own threading layers abort in a forked child, or when two threads call at once. These are
plain Python threads that wait for work in machine code, since taking the GIL or waking from sleep
takes as long as a whole block.
"""

import itertools
import os
import queue
import threading
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from normc_codegen.runtime.common import SHARED
from normc_codegen.runtime.compiling import compiled
from normc_codegen.runtime.vectors import I64
from normc_ir.core.types import Array

# The board on which one caller at a time posts a pass for the helpers.
CALLERS = 0
OPEN = 1
HELPING = 2
CLAIMED = 3
FROM_BACK = 4
TASK = 5  # the task's code, its data, and its number of blocks
SPINS = 800  # how long an idle helper stays awake: a few hundred microseconds
TASK_TYPE = ir.FunctionType(ir.VoidType(), [I64, I64])

pause = numba.types.ExternalFunction(
    "sched_yield" if os.name == "posix" else "clock", numba.int32()
)


@intrinsic
def advance(context: Any, board: Any, index: Any, step: Any) -> Any:
    """Add to a counter atomically, and return its earlier value."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        data = context.make_array(board)(context, builder, operands[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [operands[1]]), operands[2], "seq_cst")

    return numba.int64(board, numba.intp, numba.int64), generate


def call_on_block(context: Any, builder: Any, kinds: Any, values: Any, block: Any) -> None:
    """Call compiled loops by their address, and note in `failed` if they left float32's range.

    A row of `places` lists each array's offset in bytes, and its shape. A negative offset is the
    complement of one into `parts`.
    """
    address, *tables, arrays = values
    places, failed, parts = (
        context.make_array(kind)(context, builder, table)
        for kind, table in zip(kinds[1:4], tables, strict=True)
    )
    row = builder.gep(places.data, [builder.mul(block, builder.extract_value(places.shape, 1))])
    numbers = (builder.load(cgutils.gep(builder, row, i)) for i in itertools.count())
    items = cgutils.unpack_tuple(builder, arrays)
    for index, kind in enumerate(kinds[4]):
        if isinstance(kind, numba.types.Array):
            view = context.make_array(kind)(context, builder, items[index])
            offset = next(numbers)
            view.data = builder.select(
                cgutils.is_neg_int(builder, offset),
                cgutils.pointer_add(builder, parts.data, builder.not_(offset), view.data.type),
                cgutils.pointer_add(builder, view.data, offset),
            )
            view.nitems = I64(1)
            for axis in range(kind.ndim):
                view.shape = builder.insert_value(view.shape, size := next(numbers), axis)
                view.nitems = builder.mul(view.nitems, size)
            items[index] = view._getvalue()
    signature = numba.boolean, list(kinds[4])
    loops = builder.inttoptr(address, context.call_conv.get_function_type(*signature).as_pointer())
    status, left_range = context.call_conv.call_function(builder, loops, *signature, items)
    flag = builder.or_(status.is_error, left_range)  # the redo reports an error
    builder.store(builder.zext(flag, ir.IntType(8)), builder.gep(failed.data, [block]))


@intrinsic
def as_task(context: Any, kinds: Any) -> Any:
    """`call_on_block` as the addresses of code and of data, which any thread can run."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        data = cgutils.alloca_once_value(builder, operands[0])
        code = ir.Function(builder.module, TASK_TYPE, builder.module.get_unique_name("task"))
        code.linkage = "internal"
        inner = ir.IRBuilder(code.append_basic_block())
        values = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(code.args[0], data.type)))
        call_on_block(context, inner, kinds, values, code.args[1])
        inner.ret_void()
        return cgutils.pack_array(builder, [builder.ptrtoint(x, I64) for x in (code, data)])

    return numba.types.UniTuple(numba.int64, 2)(kinds), generate


@intrinsic
def run_task(context: Any, code: Any, data: Any, block: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        builder.call(builder.inttoptr(operands[0], TASK_TYPE.as_pointer()), operands[1:])

    return numba.void(numba.int64, numba.int64, numba.int64), generate


def lead_pass(
    board: Array, address: int, places: Array, failed: Array, parts: Array, *arrays: Any
) -> bool:
    """The caller works from the front and helpers from the back, so each keeps its data cached."""
    code, data = as_task((address, places, failed, parts, arrays))
    count = len(places)
    if advance(board, CALLERS, 1):  # the helpers are busy with another thread's call
        advance(board, CALLERS, -1)
        for block in range(count):
            run_task(code, data, block)
    else:
        board[TASK], board[TASK + 1], board[TASK + 2] = code, data, count
        board[CLAIMED] = board[FROM_BACK] = block = 0
        advance(board, OPEN, 1)
        while advance(board, CLAIMED, 1) < count:
            run_task(code, data, block)
            block += 1
        advance(board, OPEN, -1)
        while advance(board, HELPING, 0):
            pause()
        advance(board, CALLERS, -1)
    any_failed = False
    for block in range(count):
        any_failed |= failed[block]
    return any_failed


def follow_passes(board: Array) -> None:
    """Take blocks from the board, until none has come for a while."""
    idle = 0
    while idle < SPINS:
        idle += 1
        if advance(board, OPEN, 0):
            advance(board, HELPING, 1)
            # While this thread is helping, the caller cannot leave and take its data away.
            while advance(board, OPEN, 0) and advance(board, CLAIMED, 1) < board[TASK + 2]:
                block = board[TASK + 2] - 1 - advance(board, FROM_BACK, 1)
                run_task(board[TASK], board[TASK + 1], block)
                idle = 0
            advance(board, HELPING, -1)
        pause()


def thread_count() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, int(numba.config.NUMBA_NUM_THREADS))


class Helpers:
    """The threads of one process. The GIL guards all but the board."""

    def __init__(self) -> None:
        self.board = np.zeros(TASK + 3, np.int64)
        self.follow = compiled(follow_passes)
        self.follow.compile((numba.typeof(self.board),))  # so that no helper ever has to
        self.alarms: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.started = 0
        self.awake: list[None] = []
        if hasattr(os, "register_at_fork"):  # a forked child starts threads of its own
            os.register_at_fork(after_in_child=lambda: SHARED.pop("helpers", None))

    def serve(self) -> None:
        while True:
            self.alarms.get()
            self.follow(self.board)
            self.awake.pop()

    def wake(self, wanted: int) -> None:
        wanted = min(wanted, thread_count() - 1)
        while len(self.awake) < wanted:
            if self.started < wanted:
                self.started += 1
                threading.Thread(target=self.serve, daemon=True).start()
            self.awake.append(None)
            self.alarms.put(None)


def address_of(loops: Any, arrays: list[Any]) -> int:
    # A block of a Fortran-ordered array is not one itself.
    kinds = tuple(
        k.copy(layout="A") if getattr(k, "layout", "") == "F" else k
        for k in map(numba.typeof, arrays)
    )
    loops.compile(kinds)
    result = loops.overloads[kinds]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


def in_parallel(address: int, places: Array, parts: Array, arrays: list[Any]) -> Any:
    """Run the blocks at `places`, and return those that left float32's range."""
    helpers = SHARED.get("helpers") or SHARED.setdefault("helpers", Helpers())
    if len(places) - 1 > len(helpers.awake):
        helpers.wake(len(places) - 1)
    failed = np.empty(len(places), np.bool_)
    return (
        failed.nonzero()[0]
        if compiled(lead_pass)(helpers.board, address, places, failed, parts, *arrays)
        else ()
    )
