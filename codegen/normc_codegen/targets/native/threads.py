"""Share the blocks of a pass among threads.

The helpers are POSIX threads that run only machine code, since taking the GIL or waking from sleep
takes as long as a whole block. They serve one call at a time; any other does its blocks alone.
"""

import ctypes
import enum
import os
import time

import numpy as np

from normc_codegen import machine
from normc_codegen.targets.native.assembly import NULL, Function, Module, Operand, address, i32, i64

MOST_THREADS = 256
_LINE = 8  # numbers in a cache line


class _Field(enum.IntEnum):
    """Places on the board. Those that different threads write lie in different cache lines."""

    THREADS = 0  # how many may work, the caller included
    OWNED = _LINE
    SERIAL = _LINE + 1  # of the latest pass
    LATEST = _LINE + 2  # when a small pass last found the helpers asleep
    OPEN = 2 * _LINE  # that number while helpers may join the pass, and otherwise 0
    FUNCTION = 2 * _LINE + 1
    CLOSURE = 2 * _LINE + 2
    BLOCKS = 2 * _LINE + 3
    WORKERS = 2 * _LINE + 4
    HELPING = 3 * _LINE
    STATUS = 3 * _LINE + 1
    # Each thread then has two lines.
    NEXT_BLOCK = 4 * _LINE
    STATE = 5 * _LINE
    ALARM = 5 * _LINE + 1  # a lock, which it waits for to sleep


_UNBORN, _AWAKE, _ASLEEP = range(3)


def python_function(name: str) -> Operand:
    return address(ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0)


class Board:
    """The memory through which the threads of this process work together."""

    def __init__(self) -> None:
        size = _Field.NEXT_BLOCK + 2 * _LINE * MOST_THREADS
        # Never freed, since helpers may still be reading it while the interpreter shuts down.
        allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
            ("calloc", ctypes.CDLL(None))
        )
        self.address = (allocate(size + _LINE, 8) + 63) // 64 * 64
        self.numbers = np.ctypeslib.as_array((ctypes.c_int64 * size).from_address(self.address))
        os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        """A forked child starts helpers of its own."""
        threads, self.numbers[:] = int(self.numbers[_Field.THREADS]), 0
        self.allow(threads)

    def allow(self, threads: int) -> None:
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        alarms = self.numbers[_Field.ALARM :: 2 * _LINE][:threads]
        for thread in np.flatnonzero(alarms == 0):
            alarms[thread] = new_lock()
        self.numbers[_Field.THREADS] = len(alarms)


class _Writer:
    """One function that works on the board."""

    def __init__(self, code: Function, board: Board) -> None:
        self.code, self.board = code, address(board.address)

    def place(self, field: _Field, thread: Operand | None = None) -> Operand:
        place = self.code.offset(self.board, int(field))
        return self.code.offset(place, thread, f"[{2 * _LINE} x i64]") if thread else place

    def get(self, field: _Field, thread: Operand | None = None, type: str = "i64") -> Operand:
        return self.code.value(
            type, f"load atomic {type}, {self.place(field, thread)} seq_cst, align 8"
        )

    def set(
        self, field: _Field, value: Operand, thread: Operand | None = None, order: str = "release"
    ) -> None:
        self.code.do(f"store atomic {value}, {self.place(field, thread)} {order}, align 8")

    def change(
        self, how: str, field: _Field, value: Operand, thread: Operand | None = None
    ) -> Operand:
        """Atomically. It gives the old value."""
        return self.code.value(
            "i64", f"atomicrmw {how} {self.place(field, thread)}, {value} seq_cst"
        )

    def first_block(self, thread: Operand, blocks: Operand, workers: Operand) -> Operand:
        return self.code.binary("udiv", self.code.binary("mul", thread, blocks), workers)


def _work(module: Module, board: Board) -> Function:
    """A thread does its own stretch of blocks, which its cache may hold, and then others'."""
    code = Function(module, "i32", "i64")
    on, (own,) = _Writer(code, board), code.parameters
    function, closure = (on.get(field, type="ptr") for field in (_Field.FUNCTION, _Field.CLOSURE))
    blocks, workers = on.get(_Field.BLOCKS), on.get(_Field.WORKERS)
    with code.count(own, code.binary("add", own, workers)) as turn:
        thread = code.binary("urem", turn, workers)
        end = on.first_block(code.binary("add", thread, 1), blocks, workers)
        with code.repeat() as done:
            block = on.change("add", _Field.NEXT_BLOCK, i64(1), thread)
            with code.when(code.compare("sge", block, end)):
                code.jump(done)
            status = code.call("i32", function, closure, block)
            with code.when(code.compare("ne", status, 0), is_rare=True):
                on.change("or", _Field.STATUS, code.cast("zext", status, "i64"))
    return code


def _wait(code: Function, waited: Operand, is_x86: bool) -> Operand:
    """Spin once. Now and then it yields, for the thread it waits on may need this very core."""
    count = code.binary("add", code.load("i64", waited), 1)
    code.store(count, waited)
    code.do(f'call void asm sideeffect "{"pause" if is_x86 else "yield"}", ""()')
    with code.when(code.compare("eq", code.binary("urem", count, machine.SPINS_PER_YIELD), 0)):
        code.call("i32", "sched_yield")
    return count


def _help(module: Module, board: Board, work: Function, is_x86: bool) -> Function:
    code = Function(module, "ptr", "ptr")
    on, own = _Writer(code, board), code.cast("ptrtoint", code.parameters[0], "i64")
    seen, waited = code.variable(i64(0)), code.variable(i64(0))

    def take_alarm() -> None:
        code.call(
            "i32",
            python_function("PyThread_acquire_lock"),
            on.get(_Field.ALARM, own, "ptr"),
            i32(1),
        )

    take_alarm()
    with code.repeat():
        serial = on.get(_Field.OPEN)
        with code.when(code.compare("sgt", serial, code.load("i64", seen))):
            code.store(serial, seen)
            # While this thread is helping, the caller cannot leave and take its closure away.
            on.change("add", _Field.HELPING, i64(1))
            is_open = code.compare("eq", on.get(_Field.OPEN), serial)
            with code.when(
                code.binary("and", is_open, code.compare("slt", own, on.get(_Field.WORKERS)))
            ):
                code.call("i32", work.pointer, own)
                code.store(i64(0), waited)
            on.change("sub", _Field.HELPING, i64(1))
        with code.when(code.compare("sgt", _wait(code, waited, is_x86), machine.SPINS)):
            on.set(_Field.STATE, i64(_ASLEEP), own)
            take_alarm()
            code.store(i64(0), waited)
    return code


def _wake(on: _Writer, thread: Operand, help: Function) -> None:
    """A helper that dozes off just now misses this pass, and the others do its share."""
    code = on.code
    with code.when(code.compare("ne", state := on.get(_Field.STATE, thread), _AWAKE)):
        on.set(_Field.STATE, i64(_AWAKE), thread)
        with code.when(code.compare("eq", state, _ASLEEP)):
            code.call(
                "void",
                python_function("PyThread_release_lock"),
                on.get(_Field.ALARM, thread, "ptr"),
            )
        with code.when(code.compare("eq", state, _UNBORN)):
            argument = code.cast("inttoptr", thread, "ptr")
            code.call("i32", "pthread_create", code.stack("ptr"), NULL, help.pointer, argument)


def _run_blocks(module: Module, board: Board, is_x86: bool) -> Function:
    work = _work(module, board)
    help = _help(module, board, work, is_x86)
    code = Function(module, "i32", "ptr", "ptr", "i64", "i64")
    on, (function, closure, blocks, threads) = _Writer(code, board), code.parameters
    workers = code.call("i64", "llvm.smin.i64", blocks, threads)
    with (
        code.when(code.compare("sgt", workers, 1)),
        code.when(code.compare("eq", on.change("xchg", _Field.OWNED, i64(1)), 0)),
    ):
        posted = _Field.FUNCTION, _Field.CLOSURE, _Field.BLOCKS, _Field.WORKERS
        for field, value in zip(posted, (function, closure, blocks, workers), strict=True):
            on.set(field, value)
        with code.count(i64(0), workers) as thread:
            on.set(_Field.NEXT_BLOCK, on.first_block(thread, blocks, workers), thread)
        on.set(_Field.SERIAL, serial := code.binary("add", on.get(_Field.SERIAL), 1))
        on.set(_Field.OPEN, serial)
        with code.count(i64(1), workers) as thread:
            _wake(on, thread, help)
        code.call("i32", work.pointer, i64(0))
        on.set(_Field.OPEN, i64(0), order="seq_cst")
        waited = code.variable(i64(0))
        with code.repeat() as done:
            with code.when(code.compare("eq", on.get(_Field.HELPING), 0)):
                code.jump(done)
            _wait(code, waited, is_x86)
        status = on.change("xchg", _Field.STATUS, i64(0))
        on.set(_Field.OWNED, i64(0))
        code.leave(code.cast("trunc", status, "i32"))
    with code.count(i64(0), blocks) as block:
        status = code.call("i32", function, closure, block)
        with code.when(code.compare("ne", status, 0), is_rare=True):
            code.leave(status)
    return code


def write_threads(module: Module, board: Board, is_x86: bool) -> None:
    """`i32 run_blocks(function, closure, count)` calls `function(closure, block)` for each block.

    `run_small_blocks` does the same, but lets sleeping helpers be unless passes keep coming.
    """
    run = _run_blocks(module, board, is_x86).pointer
    for name in "run_blocks", "run_small_blocks":
        code = Function(module, "i32", "ptr", "ptr", "i64", name=name)
        on = _Writer(code, board)
        if name == "run_small_blocks":
            is_asleep = code.compare("ne", on.get(_Field.STATE, i64(1)), _AWAKE)
            with code.when(
                code.binary("and", is_asleep, code.compare("sgt", code.parameters[2], 1))
            ):
                code.call(
                    "i32",
                    "clock_gettime",
                    i32(time.CLOCK_MONOTONIC),
                    clock := code.stack("[2 x i64]"),
                )
                seconds, nanoseconds = (code.load("i64", code.offset(clock, n)) for n in (0, 1))
                now = code.binary("add", code.binary("mul", seconds, 10**9), nanoseconds)
                idle = code.binary("sub", now, on.change("xchg", _Field.LATEST, now))
                with code.when(code.compare("sgt", idle, machine.BUSY_NANOSECONDS)):
                    code.leave(code.call("i32", run, *code.parameters, i64(1)))
        code.leave(code.call("i32", run, *code.parameters, on.get(_Field.THREADS)))
