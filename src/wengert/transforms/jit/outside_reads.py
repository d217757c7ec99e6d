"""Detects that a function drew random numbers, or read the clock or a file, while it was traced.

The program would keep such values as constants. So a draw or a clock read makes the trace uncacheable, and a file gets
a guard on its inode, size and modification time.

There are two means of detection. `DrawDetector` compares the states of random generators before and after tracing. That
is not enough for the global generators, from which other threads draw too, nor for stateless sources such as the clock.
For both, a `CallLog` records the calls of this thread through `sys.setprofile`.

`Bindings` is the result of a static search from the function. It has the `names` that the code mentions, and the
`libraries` and `random_generators` that the code can reach.
"""

from __future__ import annotations

import ctypes
import io
import os
import pickle
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType

from wengert.transforms.jit.bindings import Bindings
from wengert.utils import bytecode
from wengert.utils.packages import is_library, is_standard_or_ours, module_of, package_of

_NONDETERMINISTIC_MODULES = {"random", "secrets", "uuid", "os", "posix", "nt", "time", "datetime"}
_ENTROPY_FUNCTIONS = {"urandom", "getrandom"}
_DATETIME_CLOCKS = {"datetime.now", "datetime.utcnow", "datetime.today", "date.today"}
# These packages read source files, for imports and tracebacks. Such files need no guard.
_SOURCE_READERS = {"importlib", "_frozen_importlib_external", "linecache", "tokenize", "zipimport"}
_FILE_READ_FUNCTIONS = {"open", "load", "loadtxt", "genfromtxt", "fromfile", "read_text", "read_bytes"}
# Code that mentions one of these names may take entropy from the operating system.
_ENTROPY_NAMES = {"default_rng", "RandomState", "SeedSequence", "Random", "SystemRandom", "secrets", "uuid4"}
_ENTROPY_NAMES |= _ENTROPY_FUNCTIONS
# Code that mentions one of these names may reach any library, as a lazy proxy for a module does.
_IMPORT_FUNCTIONS = {"import_module", "__import__"}

_DRAW_REASON = "it draws from `random` or `np.random`; use wg.random"
_CLOCK_REASON = "it reads the clock; pass the time as an argument"


class CallLog:
    """A record of the calls that one thread made during a trace.

    Attributes:
        modules: Each code object that has run, with the name of its module.
        files: The path of each file that was read, with its `file_version`.
        uncacheable_reason: Set by the first call that takes entropy or reads the clock.
    """

    def __init__(self) -> None:
        self.modules: dict[CodeType, str] = {}
        self.files: dict[str, str | None] = {}
        self.uncacheable_reason: str | None = None


class _ActiveLogs(threading.local):
    def __init__(self) -> None:
        self.stack: list[CallLog] = []  # Traces can nest, and each has its own log.


_active_logs = _ActiveLogs()


def _on_profile_event(frame: FrameType, event: str, callee: object) -> None:
    module = module_of(frame)
    if module.startswith("wengert."):
        return
    reason = _uncacheable_reason_of_call(frame, event, callee, module)
    path = _path_read_by(callee) if event == "c_call" and package_of(module) not in _SOURCE_READERS else None
    for log in _active_logs.stack:
        log.modules[frame.f_code] = module
        log.uncacheable_reason = log.uncacheable_reason or reason
        if path is not None and path not in log.files:
            log.files[path] = file_version(path)


def _uncacheable_reason_of_call(frame: FrameType, event: str, callee: object, module: str) -> str | None:
    """Return a reason if the call takes entropy, or if the user's own code reads the clock. Otherwise return None."""
    # Without a seed, which is its parameter `a`, `Random.seed` takes entropy.
    if event == "call" and frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
        return _DRAW_REASON
    name = getattr(callee, "__qualname__", "") if event == "c_call" else ""
    if name in _ENTROPY_FUNCTIONS:
        return None if _is_creating_seeded_random_state(frame.f_back) else _DRAW_REASON
    is_clock = name in _DATETIME_CLOCKS or (name not in ("", "sleep") and getattr(callee, "__module__", "") == "time")
    return _CLOCK_REASON if is_clock and not is_library(module) else None


def _is_creating_seeded_random_state(frame: FrameType | None) -> bool:
    """Return whether `frame` is calling `np.random.RandomState(seed)`, which takes entropy but then discards it."""
    random_state = getattr(sys.modules.get("numpy.random"), "RandomState", None)  # The module may still be loading.
    if frame is None or random_state is None:
        return False
    if not any(isinstance(f, type) and issubclass(f, random_state) for f in bytecode.running_call(frame)[:1]):
        return False
    # A seed that is the result of arithmetic cannot be None. Any other seed must be found and checked.
    is_seed_computed = bytecode.instructions(frame.f_code)[bytecode.running_index(frame) - 1].opname == "BINARY_OP"
    return is_seed_computed or not any(bytecode.last_argument(frame) is x for x in (None, bytecode.UNKNOWN))


def _path_read_by(method: object) -> str | None:
    """Return the file's path if `method` belongs to a file that is open only for reading. Otherwise return None."""
    file = getattr(method, "__self__", None)
    is_read_only = isinstance(file, io.IOBase) and getattr(file, "mode", "") in ("r", "rt", "rb")
    name = getattr(file, "name", None) if is_read_only else None
    return os.path.abspath(name) if isinstance(name, str) else None


def file_version(path: str) -> str | None:
    """Return a string that changes when the file changes, or None if the file cannot be found."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


@contextmanager
def logging_calls(is_needed: bool) -> Iterator[CallLog | None]:
    """Log this thread's calls inside the block, which slows the thread down.

    Yield None in place of a log unless it `is_needed`, or if a profiler is using `sys.setprofile`.
    """
    previous_hook = sys.getprofile()
    if not is_needed or previous_hook not in (None, _on_profile_event):
        yield None
        return
    log = CallLog()
    _active_logs.stack.append(log)
    sys.setprofile(_on_profile_event)
    try:
        yield log
    finally:
        sys.setprofile(previous_hook)
        _active_logs.stack.pop()


def may_read_files(bindings: Bindings) -> bool:
    return not bindings.names.isdisjoint(_FILE_READ_FUNCTIONS)


def may_read_clock_or_entropy(bindings: Bindings) -> bool:
    """Return whether the code names a source of changing values whose state cannot be saved."""
    # `bindings.libraries` would be too coarse: it includes the module `time` if the code merely mentions `x.time`.
    values = [
        x.value for x in bindings.bound if isinstance(x.value, ModuleType | BuiltinFunctionType | FunctionType | type)
    ]
    packages = {package_of(x.__name__ if isinstance(x, ModuleType) else x.__module__) for x in values}
    sources = {"torch", *_NONDETERMINISTIC_MODULES} - {"random"}
    return not (bindings.names.isdisjoint(_ENTROPY_NAMES) and packages.isdisjoint(sources))


def may_draw(bindings: Bindings) -> bool:
    """Return whether the code reaches a source of random numbers, a clock, or a library that may use either."""
    packages = set(map(package_of, bindings.libraries)) - {"numpy", ""}
    return _reaches_numpy_random(bindings) or any(
        x in _NONDETERMINISTIC_MODULES or not is_standard_or_ours(x) for x in packages
    )


def _reaches_numpy_random(bindings: Bindings) -> bool:
    # NumPy imports `numpy.random` on first use. Until then, only the name "random" in the code reveals a use.
    is_named = not bindings.libraries.isdisjoint(("numpy", "wengert.numpy")) and "random" in bindings.names
    return is_named or any(name.removeprefix("wengert.").startswith("numpy.random") for name in bindings.libraries)


class DrawDetector:
    """Detects random draws by comparing the states of generators with their states at the start of the trace.

    A change in a generator that the function reaches counts as the function's draw. A change in a global generator of
    `random`, `np.random` or PyTorch may come from another thread, and so needs more evidence. Importing `np.random` or
    PyTorch during the trace counts as a change, because the generator had no state to compare with.
    """

    def __init__(self, bindings: Bindings) -> None:
        self._bindings = bindings
        self._generators = list(bindings.random_generators)
        self._has_drawn = False
        self._globals_changed = False
        self.reset_states()

    def _read_states(self) -> tuple[list[object], list[object]]:
        """Return the states of the generators that the function reaches, and the states of the global generators."""
        reachable_states = list(map(_state_of, self._generators))
        torch_state = _torch_state()
        if "torch" in map(package_of, self._bindings.libraries):
            reachable_states.append(torch_state)
        numpy_global = [sys.modules["numpy.random"].mtrand._rand] if "numpy.random" in sys.modules else []
        return reachable_states, [random.getstate(), *map(_state_of, numpy_global), torch_state]

    def set_generators(self, generators: list[object]) -> None:
        """Replace the list of reachable generators, without losing the draws that have been made so far."""
        self.check()
        self._generators = list(generators)
        self.reset_states()

    def check(self) -> None:
        """Record whether any state has changed since `reset_states`."""
        reachable_states, global_states = self._read_states()
        self._has_drawn |= reachable_states != self._reachable_states
        self._globals_changed |= global_states != self._global_states

    def reset_states(self) -> None:
        """Compare with the current states from here on, which ignores the draws since the last `check`."""
        self._reachable_states, self._global_states = self._read_states()

    def uncacheable_reason(self, log: CallLog | None) -> str | None:
        """Return a reason if the function has drawn random numbers or read the clock. Otherwise return None."""
        self.check()
        if log is None:  # The names in the code are the only evidence.
            may_have_drawn = may_draw(self._bindings)
            reason = _DRAW_REASON if may_have_drawn and not self._bindings.names.isdisjoint(_ENTROPY_NAMES) else None
        else:
            may_have_drawn = self._globals_changed and _ran_code_that_may_draw(log, self._bindings)
            reason = log.uncacheable_reason
        is_only_thread = threading.active_count() == 1
        may_reach_any_library = not self._bindings.names.isdisjoint(_IMPORT_FUNCTIONS)
        drew_from_globals = self._globals_changed and (is_only_thread or may_have_drawn or may_reach_any_library)
        return _DRAW_REASON if self._has_drawn or drew_from_globals else reason


def _ran_code_that_may_draw(log: CallLog, bindings: Bindings) -> bool:
    """Return whether any code that has run names a method of the global generators, such as `randint`."""
    classes = [random.Random, *([sys.modules["numpy.random"].RandomState] if "numpy.random" in sys.modules else [])]
    methods = {name for cls in classes for name in dir(cls) if not name.startswith("_")}

    def may_use_generator(module: str) -> bool:
        if is_library(module):
            return not (is_standard_or_ours(module) or package_of(module) == "numpy")
        return "random" in bindings.libraries or _reaches_numpy_random(bindings)

    return any(may_use_generator(module) and methods & set(code.co_names) for code, module in log.modules.items())


def _torch_state() -> bytes | None:
    """Return the state of PyTorch's global generator, or None if PyTorch has not been imported."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    if generator is None:
        return None
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())  # `state.numpy()` would raise inside `torch.func.grad`.


def _state_of(generator: object) -> object:
    return generator.getstate() if isinstance(generator, random.Random) else pickle.dumps(generator)
