"""Compile the Numba target's loops, and keep the machine code on disk."""

import contextlib
import functools
import hashlib
import linecache
import operator
import os
import pickle
import platform
import re
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.compiler import Compiler, CompileResult

from normc_codegen.runtime.common import once_per_process
from normc_codegen.runtime.elementary import to_f32, to_f64
from normc_codegen.runtime.memory import getitem, setitem, write_uncached
from normc_codegen.runtime.vectors import define, define_operators, define_types

# Machine code is filed under this file's text, read now in case the file changes later.
SOURCE = "".join(linecache.getlines((lambda: 0).__code__.co_filename))
CACHED_FUNCTIONS = 2000
DIRECT: dict[Any, Any] = {}

fetestexcept = numba.types.ExternalFunction("fetestexcept", numba.int32(numba.int32))
feclearexcept = numba.types.ExternalFunction("feclearexcept", numba.int32(numba.int32))
# C's FE_OVERFLOW | FE_UNDERFLOW. On an unknown processor every flag counts: slow, but right.
FLAGS_BY_MACHINE = {"x86_64": 0x18, "aarch64": 0xC, "arm64": 0xC, "AMD64": 0x6, "ARM64": 0x6}
OUT_OF_RANGE = FLAGS_BY_MACHINE.get(platform.machine(), -1)


@numba.extending.register_jitable
def left_range() -> bool:
    """Whether this thread overflowed or underflowed since it last asked."""
    raised: bool = fetestexcept(OUT_OF_RANGE) != 0
    if raised:
        feclearexcept(OUT_OF_RANGE)
    return raised


class DiskCache:
    """Stands in for Numba's cache, which trusts damaged files and folders that others can write."""

    def __init__(self, name: str) -> None:
        self.name = name

    def locate(self, signature: Any, context: Any) -> Path:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(os.environ.get("NORMC_CACHE_DIR") or Path(home, "normc"))
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self.require_private(folder.stat())
        versions = sys.version, np.__version__, numba.__version__, context.codegen().magic_tuple()
        key = hashlib.sha256(repr((self.name, signature, versions)).encode())
        return folder / f"{key.hexdigest()}.loops"

    def require_private(self, status: os.stat_result) -> None:
        if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            raise PermissionError("others could have written this")

    def checksum(self, path: Path, code: bytes) -> bytes:
        return hashlib.sha256(path.name.encode() + code).digest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(Exception):  # whatever is wrong with the cache, compiling works
            path = self.locate(signature, context)
            with path.open("rb") as file:
                self.require_private(os.fstat(file.fileno()))
                checksum, code = file.read(32), file.read()
            if checksum == self.checksum(path, code):
                context.refresh()
                return CompileResult._rebuild(context, *pickle.loads(code))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            path = self.locate(signature, result.target_context)
            code = numba.core.serialize.dumps(result._reduce())
            with tempfile.NamedTemporaryFile(
                dir=path.parent, suffix=".loops", delete=False
            ) as file:
                file.write(self.checksum(path, code) + code)
            os.replace(file.name, path)
            entries = list(path.parent.glob("*.loops"))
            if len(entries) > CACHED_FUNCTIONS:
                for old in sorted(entries, key=os.path.getmtime)[: CACHED_FUNCTIONS // 4]:
                    old.unlink()


class WithoutAliasing(Compiler):
    """Tells LLVM that a pass's outputs overlap nothing. The threads' board is shared."""

    def define_pipelines(self) -> Any:
        self.state.flags.noalias = "board" not in self.state.func_id.arg_names
        return super().define_pipelines()


@once_per_process
@functools.cache
def define_vectors() -> str:
    """Once in a process, since each meaning of an operator slows every later compilation.

    Returns the text of the file that did it.
    """
    define_types()
    define_operators()
    define(operator.getitem, getitem)
    define(operator.setitem, setitem)
    return SOURCE


def helpers_in(source: str) -> dict[str, str]:
    helpers = source.partition("\n# The helpers below")[2]
    return {
        m[1]: m[0] for m in re.finditer(r"(?ms)^(?:def|class) (\w+).*?\n(?=\n\n\S|\Z)", helpers)
    }


def compiled(function: Callable[..., Any], wide: bool = False, uncached: bool = False) -> Any:
    return machine_code_for(function, wide, uncached)  # one cache key, however it was called


@functools.cache
def machine_code_for(function: Callable[..., Any], wide: bool, uncached: bool) -> Any:
    """`function` as machine code, which computes in float64 if `wide`."""
    own, first = helpers_in(SOURCE), helpers_in(define_vectors())
    # Where another file's helpers differ, the machine code depends on those too.
    borrowed = [first[name] for name in own if first.get(name, own[name]) != own[name]]
    # Numba finds code by module and name, so both must mean the same in every process.
    digest = hashlib.sha256(f"{SOURCE}{borrowed}{wide}{uncached}".encode()).hexdigest()
    name = f"{function.__name__}_{digest}"
    names = function.__globals__ | {"real": to_f64 if wide else to_f32, "__name__": "sys"}
    if uncached:
        names["write"] = write_uncached
    copy = types.FunctionType(function.__code__, names)
    copy.__qualname__ = name
    machine_code = numba.njit(
        copy,
        nogil=True,
        error_model="numpy",
        no_cfunc_wrapper=True,
        pipeline_class=WithoutAliasing,
        _nrt="scratch" in function.__code__.co_names,  # counting references slows a small call
    )
    if SOURCE:
        machine_code._cache = DiskCache(name)
    return machine_code


def first_direct_call(loops: Callable[..., Any], *arrays: Any) -> Any:
    DIRECT[loops] = compiled(loops).compile(tuple(map(numba.typeof, arrays)))
    return DIRECT[loops](*arrays)


def direct_call(loops: Callable[..., Any]) -> Any:
    """`compiled(loops)` for arguments whose types never change, so that Numba need not ask."""
    return DIRECT.get(loops) or functools.partial(first_direct_call, loops)
