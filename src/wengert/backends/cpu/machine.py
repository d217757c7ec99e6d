"""The processor that code is made for, and the step from LLVM text to loaded machine code."""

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

from wengert.backends.cpu import disk
from wengert.backends.cpu.builder import Function, module
from wengert.utils import interrupts

T = TypeVar("T")

# Held for every call of LLVM, and across a fork, so that a child never inherits LLVM in the middle of a change.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_OWN_SOURCE = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()  # all else that shapes the code is in its text
_library_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 32


def once(load: Callable[..., T]) -> Callable[..., T]:
    """A cache for loaded code. With `functools.cache` two threads could each load it, and one copy be freed in use."""
    cached = cache(load)

    @wraps(load)
    def locked(*args: Hashable) -> T:
        with lock:
            return cached(*args)

    return locked


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    vector_registers: int
    # JITLink maps code and its constants as one block. LLVM's other linker may put them any distance apart, so there
    # the code must use 64-bit addresses.
    has_jitlink: bool = True


@cache
def host() -> Target:
    with interrupts.deferred(), lock:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # some systems do not say, and then the name of the processor decides
            features = ""
    present = features.split(",")
    vector_bytes = 64 if "+avx512f" in present else 32 if "+avx" in present else 16
    registers = 16 if triple.startswith("x86") and vector_bytes < 64 else 32
    return Target(triple, cpu, features, vector_bytes, registers, "windows" not in triple)


class Library:
    """Loaded code, with the address of each function. It stays loaded at least as long as this object lives."""

    def __init__(self, addresses: Mapping[str, int]) -> None:
        self._addresses = addresses

    def __getitem__(self, name: str) -> int:
        return self._addresses[name]


# The next load unloads what has been dropped. A finalizer would do so at any moment: beside a fork, or under Ctrl-C.
_unloaders: dict[weakref.ref[Library], Callable[[], None]] = {}
_dropped: list[weakref.ref[Library]] = []


class Toolchain:
    def __init__(self, target: Target) -> None:
        self.target = target
        model = "small" if target.has_jitlink else "large"
        self.machine = llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, target.features, opt=2, reloc="pic", codemodel=model, jit=True
        )

    def assemble(self, functions: Sequence[Function]) -> bytes:
        """Object code. The text is vector code already, so one pass is enough: the one that puts slots in registers."""
        bits = 8 * self.target.vector_bytes
        text = module(functions, f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"')
        key = hashlib.sha256(f"{llvmlite.__version__} {self.target} {_OWN_SOURCE} {text}".encode()).hexdigest()
        if (code := disk.read(key)) is None:
            disk.write(key, code := self._compile(text))
        return code

    def _compile(self, text: str) -> bytes:
        with lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
            parsed.triple, parsed.data_layout = self.target.triple, str(self.machine.target_data)
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.run(parsed, llvm.create_pass_builder(self.machine, llvm.create_pipeline_tuning_options(0)))
            code: bytes = self.machine.emit_object(parsed)
            return code


toolchain = cache(Toolchain)


@lru_cache(1)
def _linker(has_jitlink: bool, generation: int) -> object:
    """A linker never frees 9 KiB of each library, so each generation gets a new one, freed with its last library."""
    return llvm.create_lljit_compiler(use_jit_link=has_jitlink, suppress_errors=True)


def load(functions: Sequence[Function], symbols: Mapping[str, int] | None = None) -> Library:
    """Compile and link. What the code calls is looked up in `symbols`, and then in the running process."""
    with interrupts.deferred(), lock:  # llvmlite frees an object twice if Ctrl-C strikes while it closes that
        while _dropped:
            _unloaders.pop(_dropped.pop())()
        builder = llvm.JITLibraryBuilder().add_object_img(toolchain(host()).assemble(functions)).add_current_process()
        for name, address in (symbols or {}).items():
            builder.import_symbol(name, address)
        for function in functions:
            builder.export_symbol(function.name)
        number = next(_library_numbers)
        linked = builder.link(_linker(host().has_jitlink, number // _LIBRARIES_PER_LINKER), f"wengert{number}")
        library = Library(linked)
        _unloaders[weakref.ref(library, _dropped.append)] = linked.close
        return library
