"""Read from a function's bytecode how it uses each of its variables."""

import dis
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

# The attributes that are taken in turn from a variable. After them, anything may happen to the
# value, so bytecode that is not understood gives the empty path, which is always safe.
Path = tuple[str, ...]

_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_LOCAL = {dis.opname[opcode] for opcode in (*dis.haslocal, *dis.hasfree)}
_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_IDLE = {"EXTENDED_ARG", "MAKE_CELL", "LOAD_CLOSURE"}  # an inner function's uses are read too
_REACHES_OUT = {"IMPORT_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_LOOKS_AROUND = {"__subclasses__", "__globals__", "__builtins__", "__mro__", "__bases__", "mro"}
_FINDS_CLASSES = {"type", "__class__", "__init__", "__post_init__"}


class Uses(NamedTuple):
    globals: dict[str, set[Path]]
    locals: dict[str, set[Path]]  # with the parameters and the closure's variables
    reaches_out: bool  # whether it imports, looks around, or assigns to a variable that outlives it
    finds_classes: bool  # whether it may get from an object to its class, and so make another


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname not in _IDLE)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.lru_cache(1024)
def uses_in(code: CodeType) -> Uses:
    steps = list(_instructions(code))
    globals_: dict[str, set[Path]] = defaultdict(set)
    locals_: dict[str, set[Path]] = defaultdict(set)
    for position, step in enumerate(steps):
        if step.opname in _GLOBAL | _LOCAL:
            following = map(steps.__getitem__, range(position + 1, len(steps)))
            taken = itertools.takewhile(lambda later: later.opname in _ATTRIBUTE, following)
            *others, last = step.argval if isinstance(step.argval, tuple) else [step.argval]
            found = globals_ if step.opname in _GLOBAL else locals_
            found[last].add(tuple(later.argval for later in taken))
            for name in others:
                found[name].add(())
    if "super" in globals_ and code.co_argcount:  # it finds `self` unasked
        locals_[code.co_varnames[0]].add(())
    reaches_out = any(
        step.opname in _REACHES_OUT
        or (step.opname in _ATTRIBUTE and step.argval in _LOOKS_AROUND)
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in steps
    )
    names = (step.argval for step in steps if step.opname in _GLOBAL | _ATTRIBUTE)
    return Uses(dict(globals_), dict(locals_), reaches_out, not _FINDS_CLASSES.isdisjoint(names))
