"""What a function has read from outside the program while it was traced: random numbers, the clock and files.

A trace would keep such values as constants. A generator that the function reaches shows a draw in its state. The global
generators are shared with other threads, and the other sources have no state at all, so for those the calls that this
thread makes are observed.
"""

import io
import os
import pickle
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

from wengert.transforms.jit.bindings import Bindings
from wengert.utils import bytecode
from wengert.utils.packages import is_library, is_standard_or_ours, module_of, package_of

_SOURCES = {"random", "secrets", "uuid", "os", "posix", "nt", "time", "datetime"}  # modules
_ENTROPY = {"urandom", "getrandom"}
_CLOCKS = {"datetime.now", "datetime.utcnow", "datetime.today", "date.today"}  # beside the functions of `time`
_SOURCE_READERS = {"importlib", "_frozen_importlib_external", "linecache", "tokenize", "zipimport"}  # packages
_LOADING = {"open", "load", "loadtxt", "genfromtxt", "fromfile", "read_text", "read_bytes"}
_UNSEEDED = {"default_rng", "RandomState", "SeedSequence", "Random", "SystemRandom", "secrets", "uuid4", *_ENTROPY}
DRAWS = "it draws from `random` or `np.random`; use wg.random"


class Calls:
    """The Python code that a thread has run, and what that has done to make a trace unrepeatable."""

    def __init__(self) -> None:
        self.modules: dict[CodeType, str] = {}  # of all code that has run
        self.files: dict[str, str | None] = {}  # those that it has read, each with its version
        self.fault: str | None = None


class _Observers(threading.local):
    def __init__(self) -> None:
        self.stack: list[Calls] = []


_observers = _Observers()


def _note(frame: FrameType, event: str, callee: object) -> None:
    module = module_of(frame)
    if module.startswith("wengert."):
        return
    fault = _fault(frame, event, callee, module)
    path = _file_read(callee) if event == "c_call" and package_of(module) not in _SOURCE_READERS else None
    for calls in _observers.stack:
        calls.modules[frame.f_code] = module
        calls.fault = calls.fault or fault
        if path is not None and path not in calls.files:
            calls.files[path] = version_of(path)


def _fault(frame: FrameType, event: str, callee: object, module: str) -> str | None:
    if event == "call" and frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
        return DRAWS
    name = getattr(callee, "__qualname__", "") if event == "c_call" else ""
    if name in _ENTROPY:
        return None if _is_seeding_legacy_generator(frame.f_back) else DRAWS
    is_clock = name in _CLOCKS or (name not in ("", "sleep") and getattr(callee, "__module__", "") == "time")
    return "it reads the clock; pass the time as an argument" if is_clock and not is_library(module) else None


def _is_seeding_legacy_generator(frame: FrameType | None) -> bool:
    """`RandomState(seed)` takes entropy first, and then replaces it by the seed."""
    if frame is None or "numpy.random" not in sys.modules:
        return False
    if not any(f is sys.modules["numpy.random"].RandomState for f in bytecode.running_call(frame)[:1]):
        return False
    is_computed = bytecode.instructions(frame.f_code)[bytecode.running_index(frame) - 1].opname == "BINARY_OP"
    return is_computed or not any(bytecode.last_argument(frame) is x for x in (None, bytecode.UNKNOWN))


def _file_read(method: object) -> str | None:
    """The path, if this is a method of a file that is open for reading alone."""
    file = getattr(method, "__self__", None)
    is_read = isinstance(file, io.IOBase) and getattr(file, "mode", "") in ("r", "rt", "rb")
    return os.path.abspath(name) if is_read and isinstance(name := getattr(file, "name", None), str) else None


def version_of(path: str) -> str | None:
    """A text that changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


@contextmanager
def observing(is_needed: bool) -> Iterator[Calls | None]:
    """Note this thread's calls, which slows it. Gives None if that is not needed, or a profiler has Python's hook."""
    before = sys.getprofile()
    if not is_needed or before not in (None, _note):
        yield None
        return
    _observers.stack.append(calls := Calls())
    sys.setprofile(_note)
    try:
        yield calls
    finally:
        sys.setprofile(before)
        _observers.stack.pop()


def may_read_files(bindings: Bindings) -> bool:
    return not bindings.names.isdisjoint(_LOADING)


def may_draw(bindings: Bindings) -> bool:
    """Whether the code reaches a source of random numbers or a clock, or a library that may use them."""
    packages = set(map(package_of, bindings.libraries)) - {"numpy", ""}
    return _reaches_numpy_random(bindings) or any(x in _SOURCES or not is_standard_or_ours(x) for x in packages)


def _reaches_numpy_random(bindings: Bindings) -> bool:
    """NumPy imports its `random` on first use, so until then only the name shows."""
    is_named = "numpy" in bindings.libraries and "random" in bindings.names
    return is_named or any(name.startswith("numpy.random") for name in bindings.libraries)


class Draws:
    """The states of the generators at the start of a trace."""

    def __init__(self, bindings: Bindings) -> None:
        self._bindings, self._own, self._has_drawn = bindings, list(bindings.generators), False
        self._states = self._read_states()
        self._globals_changed = False

    def _read_states(self) -> tuple[list[object], list[object]]:
        legacy = [sys.modules["numpy.random"].mtrand._rand] if "numpy.random" in sys.modules else []
        own = list(map(_state, self._own))
        if "torch" in map(package_of, self._bindings.libraries):
            own.append(sys.modules["torch"].get_rng_state().numpy().tobytes())
        return own, [random.getstate(), *map(_state, legacy)]

    def add(self, generators: list[object]) -> None:
        """`generators` starts with those that are known already."""
        self.compare()
        self._own = list(generators)
        self.restart()

    def compare(self) -> None:
        own, shared = self._read_states()
        self._has_drawn |= own != self._states[0]
        self._globals_changed |= shared != self._states[1]

    def restart(self) -> None:
        """Forgive the draws since the last `compare`."""
        self._states = self._read_states()

    def fault(self, calls: Calls | None) -> str | None:
        """Why the trace cannot stand for later calls, if a draw or a clock is a reason."""
        self.compare()
        if calls is None:  # the code's names are all that is known
            is_ours = may_draw(self._bindings)
            fault = DRAWS if is_ours and not self._bindings.names.isdisjoint(_UNSEEDED) else None
        else:
            is_ours, fault = self._globals_changed and _names_a_draw(calls, self._bindings), calls.fault
        is_alone = threading.active_count() == 1
        return DRAWS if self._has_drawn or (self._globals_changed and (is_alone or is_ours)) else fault


def _names_a_draw(calls: Calls, bindings: Bindings) -> bool:
    """Whether code has run that names a method of the global generators, as any code that draws from them does."""
    classes = [random.Random, *([sys.modules["numpy.random"].RandomState] if "numpy.random" in sys.modules else [])]
    methods = {name for cls in classes for name in dir(cls) if not name.startswith("_")}

    def may_hold_generator(module: str) -> bool:
        if is_library(module):
            return not (is_standard_or_ours(module) or package_of(module) == "numpy")
        return "random" in bindings.libraries or _reaches_numpy_random(bindings)

    return any(may_hold_generator(module) and methods & set(code.co_names) for code, module in calls.modules.items())


def _state(generator: object) -> object:
    return generator.getstate() if isinstance(generator, random.Random) else pickle.dumps(generator)
