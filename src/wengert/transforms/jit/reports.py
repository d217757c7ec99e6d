"""The text with which `jit` explains what it has traced, and why.

A call's *signature* is its cache key. Where Python reads a traced value, as in `if x > 0`, the program gets a *guard*
that checks for the same outcome on later calls. A *path* is the sequence of those outcomes.
"""

from __future__ import annotations

import os
import reprlib
import traceback
from collections import deque
from collections.abc import Sequence
from typing import cast

from wengert.core import tree
from wengert.core.devices import CPU
from wengert.core.dtypes import float32
from wengert.core.shapes import Shape
from wengert.core.sizes.polynomials import split_constant
from wengert.core.sizes.scope import SizeGuard
from wengert.core.values import Value, format_type
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.staged_call import DynamicProgram
from wengert.tensors.frames import Mode, thread_state
from wengert.tensors.operands import default_float
from wengert.transforms.jit.arguments import CallArguments
from wengert.transforms.jit.entry import CacheEntry
from wengert.utils.packages import is_library, module_of

MAX_TRACES = 64  # `jit` warns about a function that is traced more often, and `explain` lists this many traces.
_CAPTURED_TENSOR_CHANGED = "a captured tensor changed its shape, dtype or autograd state"

_READS_NUMBER = (
    "reads a changing value as a Python number",
    "return the tensor and convert it outside the jitted function, or pass it to wg.callback",
)
_INDEXES = (
    "slices by a changing number, or selects with a changing mask",
    "leave out `dynamic=False`, or use wg.dynamic_slice for a slice of fixed size and wg.where in place of a mask",
)
# The cause and the remedy for a guard that keeps failing, by the method of the tensor that the user's line calls.
_GUARD_CAUSES = {
    "__bool__": (
        "branches on a changing value",
        "use wg.cond, wg.while_loop or wg.where instead of `if` or `while`, or wrap the function in wg.autograph, or "
        "drop an `if` that only skips empty work",
    ),
    "__index__": (
        "uses a changing number as a Python integer, such as the end of a `range` or an index into a list",
        "use wg.fori_loop or wg.autograph, or index a tensor",
    ),
    **dict.fromkeys(["__getitem__", "__setitem__"], _INDEXES),
    **dict.fromkeys(["item", "__float__", "__int__", "__complex__", "__format__", "__repr__"], _READS_NUMBER),
    **dict.fromkeys(["__hash__", "__floor__", "__ceil__", "__array__"], _READS_NUMBER),
}


class TraceLog:
    """A description of each recent trace of a function. `static_reason` says why its sizes cannot be symbolic."""

    def __init__(self) -> None:
        self.count = 0
        self.static_reason: str | None = None
        self.latest: deque[str] = deque(maxlen=MAX_TRACES)

    def add(self, signature: str, cause: str, uncacheable_reason: str | None, notes: Sequence[str]) -> None:
        ending = "" if uncacheable_reason is None else f", and is not kept because {uncacheable_reason}"
        self.latest.append(f"{signature}: {cause}{ending}" + "".join(f"\n    {note}" for note in notes))
        self.count += 1

    def lines(self) -> list[str]:
        first = self.count - len(self.latest) + 1
        lines = [f"trace {number} {text}" for number, text in enumerate(self.latest, first)]
        return [*lines, f"sizes are static, because with symbols {self.static_reason}"] if self.static_reason else lines


def describe_signature(arguments: CallArguments, values: Sequence[Value], dynamic: DynamicProgram | None) -> str:
    """Describe the types of the traced arguments, the static values, and any settings that are not the default."""
    frame, defaults = thread_state.frame, Mode()._asdict() | {"default_float": float32}
    shapes = [x.shape for x in values] if dynamic is None else dynamic.pattern
    parts = [
        format_type(shape, x.dtype) + (" with history" if frame.recorder.node_of(x) else "")
        for x, shape in zip(values, shapes, strict=True)
    ]
    parts += [f"{name} = {reprlib.repr(x)}" for name, x in arguments.untraced().items()]
    settings = frame.mode._asdict() | {"default_float": default_float()}
    parts += [f"{name} = {x}" for name, x in settings.items() if x != defaults[name]]
    return f"({', '.join(parts)})"


def describe_error(error: BaseException) -> str:
    """Name an error of a trace, and the innermost line of the user's code that it came through."""
    lines = [
        f"{os.path.basename(frame.f_code.co_filename)}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(module_of(frame))
    ]
    return f"{lines[-1] if lines else 'it'} raises {type(error).__name__}: {error}"


def _describe_size_guard(guard: SizeGuard) -> str:
    return f"{guard.describe()}, from {guard.location.file_and_line}" if guard.location.file else guard.describe()


def describe_new_shapes(entry: CacheEntry, shapes: Sequence[Shape]) -> str:
    """Say why a dynamic entry of the same family does not serve arguments of these shapes."""
    assert entry.dynamic is not None
    values = entry.dynamic.match_pattern(shapes)
    guard = None if values is None else entry.dynamic.guards.first_failure(values)
    return "a size is 0 or 1, or was static" if guard is None else f"the sizes fail {_describe_size_guard(guard)}"


def describe_cache_miss(entries: Sequence[CacheEntry], path: Sequence[int], size_guard: SizeGuard | None) -> str:
    """Say why none of a signature's `entries` served a call. `path` ends at the guard that failed, if one did."""
    if path:
        return f"guard {len(path)} had another outcome"
    if size_guard is not None:
        return f"a computed size fails {_describe_size_guard(size_guard)}"
    if not entries:
        return "a new signature"
    if (name := entries[0].assumptions.first_changed_name()) is not None:
        return f"`{name}` changed"
    if entries[0].number_guards is not None:
        return f"Python's arithmetic on a number had another outcome, or {_CAPTURED_TENSOR_CHANGED}"
    return _CAPTURED_TENSOR_CHANGED


def describe_failed_guard(entries: Sequence[CacheEntry], path: tuple[int, ...], size_guard: SizeGuard | None) -> str:
    """Say which line of the user's code caused `size_guard` or the last guard of `path`, and how to rewrite it."""
    if size_guard is not None:
        line = size_guard.location.file_and_line or "its code"
        return f"{line} reads a changing size as a Python integer; use x.shape[0] for len(x), and wg.fori_loop to loop"
    position = len(path) - 1
    # An entry that was traced with other Python state may share the earlier outcomes and end before this guard.
    entry = next(x for x in entries if len(x.guard_outcomes) > position and x.guard_outcomes[:position] == path[:-1])
    location = entry.guard_locations[position]
    function = location.public_function
    cause, remedy = _GUARD_CAUSES.get(function) or (
        f"calls {function}, whose result has a size that depends on a changing value",
        "leave out `dynamic=False`, or keep that size fixed",
    )
    return f"{location.file_and_line or 'its code'} {cause}; {remedy}"


def list_kernels(entry: CacheEntry) -> list[str]:
    dynamic = entry.dynamic
    program = entry.program if dynamic is None else dynamic.program
    types = ", ".join(str(var.type) for var in program.inputs[: entry.inputs.arity])
    guards = f" with guards {list(entry.guard_outcomes)}" if entry.guard_outcomes else ""
    if dynamic is None:
        lines = cast("Call", entry.call).executable(CPU).listing()
    else:
        lines = [f"requires {_describe_size_guard(guard)}" for guard in dynamic.all_guards if not _is_trivial(guard)]
        for stage, _, symbol, _ in dynamic.computed_sizes:
            lines += [*(_list_stage(stage.call) if stage else []), f"read {symbol}"]
        lines += _list_stage(dynamic.last_stage.call)
    return [f"kernels for ({types}){guards}", *[f"  {line}" for line in lines]]


def _is_trivial(guard: SizeGuard) -> bool:
    """Return whether the guard only says that an integer does not overflow."""
    return abs(split_constant(guard.polynomial)[1]) >= 2**30


def _list_stage(call: Call) -> list[str]:
    if not call.symbols:
        return call.executable(CPU).listing()
    compiled = call.compile_for_all_sizes(CPU)
    return ["compiled for each size"] if compiled is None else compiled.listing()


def unhashable_argument_error(arguments: CallArguments) -> TypeError:
    """Return an error that names the innermost static value that cannot be hashed."""
    candidates = []
    for name, x in arguments.untraced().items():
        leaves, structure = tree.flatten(x)
        candidates += [(name + path, leaf) for path, leaf in zip(structure.paths(), leaves, strict=True)]
    for name, x in [*candidates, *arguments.untraced().items()]:
        try:
            hash(x)
        except TypeError:
            return TypeError(
                f"jit: {name} is static, so it must be hashable, but is a {type(x).__name__}; "
                "use tuples throughout or a frozen dataclass, or make its class a tree with wg.tree.register"
            )
    return TypeError("jit: a static field of a tree among the arguments is not hashable; make it a tuple")
