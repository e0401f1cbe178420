"""Share the blocks of a pass among threads.

Numba's own threading layers abort in a forked child, or when two threads call at once. These are
plain Python threads. Each makes one call into machine code per pass and claims blocks there, since
waiting for the GIL or waking from sleep takes as long as a whole block.
"""

import itertools
import os
import queue
import threading
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from normc_codegen.runtime.common import SHARED
from normc_codegen.runtime.compiling import compiled
from normc_ir.types import Array

# The counters of one pass. A flag for each block follows them: whether it left float32's range.
CLAIMED = 0
FROM_BACK = 1
DONE = 2
HELPING = 3
FLAGS = 4
SPINS = 400  # how long an idle helper stays awake: a few hundred microseconds

pause = numba.types.ExternalFunction(
    "sched_yield" if os.name == "posix" else "clock", numba.int32()
)


@intrinsic
def advance(context: Any, counters: Any, index: Any, step: Any) -> Any:
    """Add to a counter atomically, and return its earlier value."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        data = context.make_array(counters)(context, builder, operands[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [operands[1]]), operands[2], "seq_cst")

    return numba.int64(counters, numba.intp, numba.int64), generate


@intrinsic
def run_block(context: Any, address: Any, arrays: Any, place: Any) -> Any:
    """Call compiled loops on a block. `place` lists each array's offset in bytes, and its shape.

    Called by name they would be optimized again, and their sums would round differently.
    """

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        data = context.make_array(place)(context, builder, operands[2]).data
        numbers = (builder.load(cgutils.gep(builder, data, i)) for i in itertools.count())
        items = cgutils.unpack_tuple(builder, operands[1])
        for index, kind in enumerate(arrays):
            if isinstance(kind, numba.types.Array):
                view = context.make_array(kind)(context, builder, items[index])
                view.data = cgutils.pointer_add(builder, view.data, next(numbers))
                view.nitems = view.nitems.type(1)
                for axis in range(kind.ndim):
                    view.shape = builder.insert_value(view.shape, size := next(numbers), axis)
                    view.nitems = builder.mul(view.nitems, size)
                view.meminfo = view.meminfo.type(None)  # borrowed, so no thread counts references
                items[index] = view._getvalue()
        kinds = numba.boolean, list(arrays)
        loops = builder.inttoptr(
            operands[0], context.call_conv.get_function_type(*kinds).as_pointer()
        )
        status, left_range = context.call_conv.call_function(builder, loops, *kinds, items)
        return builder.select(status.is_error, cgutils.true_bit, left_range)  # the redo reports it

    return numba.boolean(address, arrays, place), generate


def take_blocks(
    counters: Array, posted: Array, is_caller: bool, address: int, places: Array, *arrays: Any
) -> None:
    """The caller works from the front and helpers from the back, so each keeps its data cached."""
    block, count = -1, len(places)
    advance(posted if is_caller else counters[HELPING:], 0, 1)
    while advance(counters, CLAIMED, 1) < count:
        block = block + 1 if is_caller else count - 1 - advance(counters, FROM_BACK, 1)
        counters[FLAGS + block] = run_block(address, arrays, places[block])
        advance(counters, DONE, 1)
    if is_caller:
        while advance(counters, DONE, 0) < count:
            pause()
        for _ in range(SPINS):  # let the helpers give the GIL back first
            if not advance(counters, HELPING, 0):
                break
            pause()


def linger(counters: Array, posted: Array, seen: int) -> None:
    """Leave a pass, and stay awake for a moment in case another follows."""
    advance(counters, HELPING, -1)
    for _ in range(SPINS):
        if advance(posted, 0, 0) != seen:
            break
        pause()


def help_out(jobs: Any, posted: Array) -> None:
    while True:
        take, counters, task = jobs.get()
        take(counters, posted, False, *task)
        del take, task
        compiled(linger)(counters, posted, posted[0] if jobs.empty() else -1)


def address_of(loops: Any, arrays: list[Any]) -> int:
    """Compile all that `in_parallel` needs for such arrays, so that no helper ever has to."""
    counters = np.zeros(FLAGS, np.int64)
    compiled(linger)(counters, counters, 1)
    compiled(take_blocks)(counters, counters, False, 0, np.zeros((0, 0), np.int64), *arrays)
    # A block of a Fortran-ordered array is not one itself.
    kinds = tuple(
        k.copy(layout="A") if getattr(k, "layout", "") == "F" else k
        for k in map(numba.typeof, arrays)
    )
    loops.compile(kinds)
    result = loops.overloads[kinds]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


def in_parallel(address: int, places: Array, arrays: list[Any]) -> list[int]:
    """Run the blocks at `places`, and return those that left float32's range."""
    if (pid := os.getpid()) not in SHARED:  # a forked child starts threads of its own
        SHARED.setdefault(pid, (queue.SimpleQueue(), np.zeros(1, np.int64), []))
    jobs, posted, threads = SHARED[pid]
    take, counters = compiled(take_blocks), np.zeros(FLAGS + len(places), np.int64)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for index in range(min(allowed or 1, numba.config.NUMBA_NUM_THREADS, len(places)) - 1):
        if index >= len(threads):
            threads.append(
                thread := threading.Thread(target=help_out, args=(jobs, posted), daemon=True)
            )
            thread.start()
        jobs.put((take, counters, (address, places, *arrays)))
    take(counters, posted, True, address, places, *arrays)
    failed: list[int] = counters[FLAGS:].nonzero()[0].tolist()
    return failed
