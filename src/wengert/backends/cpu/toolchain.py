"""The interface to LLVM: describes the target processor, compiles LLVM text, and loads the machine code."""

from __future__ import annotations

import hashlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, lru_cache, wraps
from pathlib import Path
from typing import NamedTuple, TypeVar

import llvmlite
import llvmlite.binding as llvm

from wengert.backends.cpu import disk_cache
from wengert.backends.cpu.builder import Function, module_text
from wengert.utils import interrupts

T = TypeVar("T")

# This lock is held for every call of LLVM and across a fork, so that a child never inherits a half-changed LLVM.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

# This file sets the compiler's options, so it is part of the disk cache's key. Other files affect only the LLVM text.
_SOURCE_HASH = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
_LIBRARIES_PER_LINKER = 32
_library_numbers = itertools.count()


def locked_cache(load: Callable[..., T]) -> Callable[..., T]:
    """Cache a function that loads code, and call it under the lock.

    With `functools.cache` alone, two threads could each load the code, and one copy would be unloaded while in use.
    """
    cached = cache(load)

    @wraps(load)
    def locked(*args: Hashable) -> T:
        with lock:
            return cached(*args)

    return locked


class Target(NamedTuple):
    """The processor and the system that code is compiled for.

    Attributes:
        vector_bytes: The size of a vector register.
        vector_registers: The number of vector registers.
        has_jitlink: Whether LLVM's JITLink is available, which maps code and its constants as one block. LLVM's other
            linker may put them any distance apart, so the code must then use 64-bit addresses.
    """

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    has_jitlink: bool = True


@cache
def host_target() -> Target:
    """Initialize LLVM, and return the target that this process runs on."""
    with interrupts.deferred(), lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # Some systems do not report features. LLVM then infers them from the processor's name.
            features = ""
    flags = features.split(",")
    vector_bytes = 64 if "+avx512f" in flags else 32 if "+avx" in flags else 16
    vector_registers = 16 if triple.startswith("x86") and vector_bytes < 64 else 32
    return Target(triple, cpu, features, vector_bytes, vector_registers, has_jitlink="windows" not in triple)


class Library:
    """Loaded code. Indexing by a function's name gives its address, which is valid while this object is alive."""

    def __init__(self, addresses: Mapping[str, int]) -> None:
        self._addresses = addresses

    def __getitem__(self, name: str) -> int:
        return self._addresses[name]


# The code of a garbage-collected library is unloaded by the next `load`. A finalizer would be unsafe, because it can
# run at any moment, such as during a fork or while Ctrl-C is not deferred.
_unloaders: dict[weakref.ref[Library], Callable[[], None]] = {}
_collected_libraries: list[weakref.ref[Library]] = []


class ObjectCompiler:
    """Compiles LLVM functions to object code for one target."""

    def __init__(self, target: Target) -> None:
        self.target = target
        code_model = "small" if target.has_jitlink else "large"
        self.target_machine = llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, target.features, opt=2, reloc="pic", codemodel=code_model, jit=True
        )

    def object_code(self, functions: Sequence[Function], optimize: bool = False) -> bytes:
        """Return an object file that defines `functions`, from the disk cache if possible."""
        bits = 8 * self.target.vector_bytes
        # Without "no-builtins", LLVM would rewrite calls of the math library, which may change how they round.
        attributes = f'"no-builtins" "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        text = module_text(functions, attributes)
        options = f"{llvmlite.__version__} {self.target} {_SOURCE_HASH} {optimize}"
        key = hashlib.sha256(f"{options} {text}".encode()).hexdigest()
        code = disk_cache.read(key)
        if code is None:
            code = self._compile(text, optimize)
            disk_cache.write(key, code)
        return code

    def _compile(self, text: str, optimize: bool) -> bytes:
        with lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple = self.target.triple
            module.data_layout = str(self.target_machine.target_data)
            options = llvm.create_pipeline_tuning_options(2 if optimize else 0)
            pass_builder = llvm.create_pass_builder(self.target_machine, options)
            if optimize:
                passes = pass_builder.getModulePassManager()
            else:  # A kernel is already vectorized, and needs only SROA, which promotes stack slots to registers.
                passes = llvm.create_new_module_pass_manager()
                passes.add_sroa_pass()
            passes.run(module, pass_builder)
            code: bytes = self.target_machine.emit_object(module)
            return code


_compiler_for = cache(ObjectCompiler)


@lru_cache(1)
def _linker(has_jitlink: bool, generation: int) -> object:
    """Return the linker for this `generation` of libraries.

    A linker keeps 9 KiB for each library that it has unloaded, so it is replaced regularly. An old linker is freed
    together with its last library.
    """
    return llvm.create_lljit_compiler(use_jit_link=has_jitlink, suppress_errors=True)


def load(functions: Sequence[Function], symbols: Mapping[str, int] | None = None, optimize: bool = False) -> Library:
    """Compile and link `functions`. Their callees are looked up in `symbols`, and then in the running process.

    With `optimize`, LLVM's whole optimizer runs, which takes longer and pays only for loops of scalar code.
    """
    # Ctrl-C is deferred because llvmlite frees an object twice if it is interrupted while closing that object.
    with interrupts.deferred(), lock:
        while _collected_libraries:
            unload = _unloaders.pop(_collected_libraries.pop())
            unload()
        code = _compiler_for(host_target()).object_code(functions, optimize)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in (symbols or {}).items():
            builder.import_symbol(name, address)
        for function in functions:
            builder.export_symbol(function.name)
        number = next(_library_numbers)
        linker = _linker(host_target().has_jitlink, number // _LIBRARIES_PER_LINKER)
        linked = builder.link(linker, f"wengert{number}")
        library = Library(linked)
        _unloaders[weakref.ref(library, _collected_libraries.append)] = linked.close
        return library
