"""Call machine code from Python as a built-in function, which takes a fraction of a microsecond.

An entry is bound to arrays of certain dtypes, shapes and strides. Given just such arrays, it makes
the results, runs the program and returns them. Given anything else it returns None, and so it does
if the program fails. One function serves all entries, and reads what it needs from a table.
"""

import ctypes
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from normc_codegen import machine
from normc_codegen.targets.native.assembly import NULL, Function, Module, Operand, address, i64
from normc_codegen.targets.native.compiler import COMPILING, MachineCode, host
from normc_codegen.targets.native.threads import Board, python_function, write_threads
from normc_ir.core.types import Array

Entry = Callable[..., Any]
_METH_FASTCALL = 0x80
_HEADER = object.__basicsize__ // 8


class _ArrayField(enum.IntEnum):
    """In words, as NumPy's C interface fixes them. An object's header ends in its type."""

    TYPE = _HEADER - 1
    DATA = _HEADER
    RANK = _HEADER + 1
    SHAPE = _HEADER + 2
    STRIDES = _HEADER + 3
    DTYPE = _HEADER + 5


class _TableField(enum.IntEnum):
    """The frame follows, and then each argument's dtype, rank, and size and stride by dimension."""

    MAIN = 0
    ARGUMENTS = 1
    RESULTS = 2
    RELEASES_GIL = 3
    FRAME_LENGTH = 4
    FRAME = 5


def _write_entry(module: Module) -> None:
    """Its `self` is a tuple of the table, a function that makes each result, and what must live."""
    code = Function(module, "ptr", "ptr", "ptr", "i64", name="entry")
    own, arguments, given = code.parameters

    def python(result: str, name: str, *operands: Operand) -> Operand:
        return code.call(result, python_function(name), *operands)

    def word(pointer: Operand, index: Operand | int, type: str = "i64") -> Operand:
        return code.load(
            type, code.offset(pointer, index if isinstance(index, Operand) else int(index))
        )

    def return_none_unless(condition: Operand) -> None:
        code.do(f"br {condition}, label %{(matches := code.label())}, label %none")
        code.do(f"{matches}:")

    def expect(value: Operand) -> None:
        expected = code.load("ptr", cursor)
        code.store(code.offset(expected, 1), cursor)
        return_none_unless(code.compare("eq", value, word(expected, 0)))

    def put_in_frame(position: Operand, array: Operand) -> None:
        code.store(word(array, _ArrayField.DATA), code.offset(code.offset(frame, 1), position))

    table = word(python("ptr", "PyTuple_GetItem", own, i64(0)), _ArrayField.DATA, "ptr")
    return_none_unless(code.compare("eq", given, word(table, _TableField.ARGUMENTS)))
    length, template = (
        word(table, _TableField.FRAME_LENGTH),
        code.offset(table, int(_TableField.FRAME)),
    )
    frame = code.value("ptr", f"alloca i64, {length}")
    code.call("ptr", "memcpy", frame, template, code.binary("mul", length, 8))
    cursor = code.variable(code.offset(template, length))
    with code.count(i64(0), given) as position:
        array = word(arguments, position, "ptr")
        return_none_unless(code.compare("eq", word(array, _ArrayField.TYPE), id(np.ndarray)))
        expect(word(array, _ArrayField.DTYPE))
        expect(rank := code.cast("sext", word(array, _ArrayField.RANK, "i32"), "i64"))
        with code.count(i64(0), rank) as dim:
            for field in _ArrayField.SHAPE, _ArrayField.STRIDES:
                expect(word(word(array, field, "ptr"), dim))
        put_in_frame(position, array)

    results = python("ptr", "PyTuple_New", count := word(table, _TableField.RESULTS))
    with code.when(code.compare("eq", results, NULL), is_rare=True):
        code.leave(NULL)
    with code.count(i64(0), count) as position:
        make = python("ptr", "PyTuple_GetItem", own, code.binary("add", position, 1))
        result = python("ptr", "PyObject_CallNoArgs", make)
        with code.when(code.compare("eq", result, NULL), is_rare=True):
            python("void", "Py_DecRef", results)
            code.leave(NULL)
        python("i32", "PyTuple_SetItem", results, position, result)
        put_in_frame(code.binary("add", given, position), result)

    releases, thread = (
        code.compare("ne", word(table, _TableField.RELEASES_GIL), 0),
        code.stack("ptr"),
    )
    with code.when(releases):
        code.store(python("ptr", "PyEval_SaveThread"), thread)
    status = code.call("i32", word(table, _TableField.MAIN, "ptr"), frame)
    with code.when(releases):
        python("void", "PyEval_RestoreThread", code.load("ptr", thread))

    with code.when(code.compare("eq", status, 0)):
        with code.when(code.compare("eq", count, 1)):
            python("void", "Py_IncRef", only := python("ptr", "PyTuple_GetItem", results, i64(0)))
            python("void", "Py_DecRef", results)
            code.leave(only)
        code.leave(results)
    python("void", "Py_DecRef", results)
    code.jump("none", "none")
    python("void", "Py_IncRef", none := address(id(None)))
    code.leave(none)


class _Runtime(NamedTuple):
    board: Board
    run_blocks: int
    run_small_blocks: int
    method: Any  # a PyMethodDef


@functools.cache
def _runtime() -> _Runtime:
    module, board = Module(), Board()
    write_threads(module, board, host().is_x86)
    _write_entry(module)
    code, name = MachineCode(str(module), host()), ctypes.create_string_buffer(b"entry")
    method = (ctypes.c_void_p * 4)(ctypes.addressof(name), code.address("entry"), _METH_FASTCALL)
    # Helpers run this code until the process ends, even once Python has freed its objects.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, name, method)))
    return _Runtime(board, code.address("run_blocks"), code.address("run_small_blocks"), method)


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def bind(
    code: MachineCode,
    arguments: Sequence[Array],
    results: Sequence[Callable[[], Array]],
    constants: Sequence[Array],
    symbols: Sequence[int],
    elements: int,
) -> Entry:
    """The entry to a program whose arrays are the arguments, the results and then the constants."""
    with COMPILING:
        runtime = _runtime()
        if elements >= machine.SHARED_FROM:
            runtime.board.allow(machine.thread_count())
    run_blocks = runtime.run_small_blocks if elements < machine.WORTH_WAKING else runtime.run_blocks
    frame = [run_blocks, *[0] * (len(arguments) + len(results))]
    frame += [*(x.ctypes.data for x in constants), *symbols]
    releases_gil = elements >= machine.HOLD_THE_GIL_BELOW
    table = [code.address("main"), len(arguments), len(results), releases_gil, len(frame), *frame]
    for x in arguments:
        table += (
            id(x.dtype),
            x.ndim,
            *(n for pair in zip(x.shape, x.strides, strict=True) for n in pair),
        )
    own = np.array(table, np.int64), *results, code, constants, [x.dtype for x in arguments]
    entry: Entry = _new_function(runtime.method, own, None)
    return entry
