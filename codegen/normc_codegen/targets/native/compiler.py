"""Turn LLVM's assembly language into machine code in this process, through llvmlite."""

import functools
import os
import platform
import re
import sys
import threading
import weakref
from typing import Any

from normc_codegen.machine import Processor
from normc_ir.core.errors import ArgumentError, MissingExtraError, NormcError, import_extra

_PURPOSE = 'target="native"'
_MACHINES = "x86_64", "amd64", "aarch64", "arm64"
_OLDEST_LLVMLITE = 0, 45

# Held while anything is compiled or freed. A fork waits for it, so that no child inherits a lock,
# of llvmlite's or of a half-imported module, whose thread it lacks.
COMPILING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILING.acquire,
        after_in_parent=COMPILING.release,
        after_in_child=COMPILING.release,
    )


@functools.cache
def llvm() -> Any:
    """llvmlite's binding, or an error that says why there can be no machine code here."""
    # The threads are POSIX's, and the entry reads CPython's objects.
    is_known = platform.machine() in _MACHINES and sys.maxsize > 2**32
    if not (is_known and os.name == "posix" and sys.implementation.name == "cpython"):
        raise ArgumentError(
            f"{_PURPOSE} needs CPython on x86-64 or aarch64, and not Windows; "
            f'got {platform.platform()}. Use target="auto"'
        )
    with COMPILING:
        version = import_extra("llvmlite", _PURPOSE).__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_LLVMLITE:
            raise MissingExtraError(
                f"{_PURPOSE} needs a newer llvmlite than {version}. "
                "Install it with: pip install --upgrade llvmlite"
            )
        binding = import_extra("llvmlite.binding", _PURPOSE)
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.initialize_native_asmparser()
    return binding


def is_available() -> bool:
    try:
        llvm()
    except NormcError:
        return False
    return True


@functools.cache
def host() -> Processor:
    features = llvm().get_host_cpu_features().flatten()
    return Processor(llvm().get_process_triple(), llvm().get_host_cpu_name(), features)


def _target_machine(processor: Processor) -> Any:
    target = llvm().Target.from_triple(processor.triple)
    # Some processors otherwise get each 512-bit vector as two of 256.
    features = processor.features + ",-prefer-256-bit" * processor.has("avx512f")
    return target.create_target_machine(processor.name, features, opt=2, jit=True)


_unused: list[Any] = []  # engines, each followed by its context


def _free(*objects: Any) -> None:
    """The collector may call this under any lock, so it leaves them for later rather than wait."""
    _unused.extend(objects)
    if COMPILING.acquire(blocking=False):
        try:
            while _unused:
                _unused.pop(0).close()
        finally:
            COMPILING.release()


class MachineCode:
    """It stays in memory for as long as this object lives."""

    def __init__(self, assembly: str, processor: Processor) -> None:
        binding = llvm()
        with COMPILING:
            context = binding.create_context()
            module, machine = binding.parse_assembly(assembly, context), _target_machine(processor)
            module.triple, module.data_layout = processor.triple, str(machine.target_data)
            module.verify()
            # The loops are already as they should be, so only their variables need registers.
            with binding.create_new_module_pass_manager() as passes:
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
                options = binding.create_pipeline_tuning_options()
                with options, binding.create_pass_builder(machine, options) as builder:
                    passes.run(module, builder)
            self._engine = binding.create_mcjit_compiler(module, machine)
            self._engine.finalize_object()
        weakref.finalize(self, _free, self._engine, context).atexit = False
        _free()

    def address(self, function: str) -> int:
        with COMPILING:
            return int(self._engine.get_function_address(function))
