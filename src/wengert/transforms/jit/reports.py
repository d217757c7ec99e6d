"""The text with which `jit` explains what it has traced, and why.

A call's *signature* is its cache key. Where Python reads a traced value, as in `if x > 0`, the program gets a *guard*
that checks for the same outcome on later calls. A *path* is the sequence of those outcomes.
"""

from __future__ import annotations

import reprlib
from collections import deque
from collections.abc import Sequence

from wengert.core import tree
from wengert.core.devices import CPU
from wengert.core.dtypes import float32
from wengert.core.values import Value, type_of
from wengert.tensors.frames import Mode, thread_state
from wengert.tensors.operands import default_float
from wengert.transforms.jit.arguments import CallArguments
from wengert.transforms.jit.entry import CacheEntry

MAX_TRACES = 64  # `jit` warns about a function that is traced more often, and `explain` lists this many traces.
_CAPTURED_TENSOR_CHANGED = "a captured tensor changed its shape, dtype or autograd state"

_READS_NUMBER = (
    "reads a changing value as a Python number",
    "return the tensor and convert it outside the jitted function, or pass it to wg.callback",
)
_INDEXES = (
    "slices by a changing number, or selects with a changing mask",
    "use wg.dynamic_slice or wg.dynamic_update_slice for a slice of fixed size, and wg.where in place of a mask",
)
# The cause and the remedy for a guard that keeps failing, by the method of the tensor that the user's line calls.
_GUARD_CAUSES = {
    "__bool__": ("branches on a changing value", "use wg.cond, wg.while_loop or wg.where instead of `if` or `while`"),
    "__index__": (
        "uses a changing number as a Python integer, such as the end of a `range` or an index into a list",
        "use wg.fori_loop, or index a tensor",
    ),
    **dict.fromkeys(["__getitem__", "__setitem__"], _INDEXES),
    **dict.fromkeys(["item", "__float__", "__int__", "__complex__", "__format__", "__repr__"], _READS_NUMBER),
    **dict.fromkeys(["__hash__", "__floor__", "__ceil__", "__array__"], _READS_NUMBER),
}


class TraceLog:
    """A description of each of a function's latest traces."""

    def __init__(self) -> None:
        self.count = 0
        self.latest: deque[str] = deque(maxlen=MAX_TRACES)

    def add(self, signature: str, cause: str, uncacheable_reason: str | None) -> None:
        ending = "" if uncacheable_reason is None else f", and is not kept because {uncacheable_reason}"
        self.latest.append(f"{signature}: {cause}{ending}")
        self.count += 1

    def lines(self) -> list[str]:
        first = self.count - len(self.latest) + 1
        return [f"trace {number} {text}" for number, text in enumerate(self.latest, first)]


def describe_signature(arguments: CallArguments, values: Sequence[Value]) -> str:
    """Describe the types of the traced arguments, the static values, and any settings that are not the default."""
    frame, defaults = thread_state.frame, Mode()._asdict() | {"default_float": float32}
    parts = [f"{type_of(x)} with history" if frame.recorder.node_of(x) else str(type_of(x)) for x in values]
    parts += [f"{name} = {reprlib.repr(x)}" for name, x in arguments.untraced().items()]
    settings = frame.mode._asdict() | {"default_float": default_float()}
    parts += [f"{name} = {x}" for name, x in settings.items() if x != defaults[name]]
    return f"({', '.join(parts)})"


def describe_cache_miss(entries: Sequence[CacheEntry], path: Sequence[int]) -> str:
    """Say why none of a signature's `entries` served a call. `path` ends at the guard that failed, if one did."""
    if path:
        return f"guard {len(path)} had another outcome"
    if not entries:
        return "a new signature"
    if (name := entries[0].assumptions.first_changed_name()) is not None:
        return f"`{name}` changed"
    if entries[0].number_guards is not None:
        return f"Python's arithmetic on a number had another outcome, or {_CAPTURED_TENSOR_CHANGED}"
    return _CAPTURED_TENSOR_CHANGED


def describe_failed_guard(entries: Sequence[CacheEntry], path: tuple[int, ...]) -> str:
    """Say which line of the user's code made the guard at the end of `path`, and what to write instead."""
    position = len(path) - 1
    # An entry that was traced with other Python state may share the earlier outcomes and end before this guard.
    entry = next(x for x in entries if len(x.guard_outcomes) > position and x.guard_outcomes[:position] == path[:-1])
    location = entry.guard_locations[position]
    function = location.public_function
    cause, remedy = _GUARD_CAUSES.get(function) or (
        f"calls {function}, whose result has a size that depends on a changing value",
        "keep that size fixed, for example by padding",
    )
    return f"{location.file_and_line or 'its code'} {cause}; {remedy}"


def list_kernels(entry: CacheEntry) -> list[str]:
    types = ", ".join(map(str, entry.call.types[: entry.inputs.arity]))
    guards = f" with guards {list(entry.guard_outcomes)}" if entry.guard_outcomes else ""
    return [f"kernels for ({types}){guards}", *[f"  {line}" for line in entry.call.executable(CPU).listing()]]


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
