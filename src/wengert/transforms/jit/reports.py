"""How `jit` words what it has traced, and why."""

import reprlib
from collections.abc import Sequence

from wengert.core import tree
from wengert.core.values import Value, type_of
from wengert.tensors.frames import Mode, thread_state
from wengert.transforms.jit.tracing import Arguments, Trace


def described(arguments: Arguments, values: Sequence[Value]) -> str:
    """All that makes up a signature."""
    frame, usual = thread_state.frame, Mode()._asdict()
    parts = [str(type_of(x)) + " with history" * bool(frame.recorder.node_of(x)) for x in values]
    parts += [f"{name} = {reprlib.repr(x)}" for name, x in arguments.untraced().items()]
    parts += [f"{name} = {x}" for name, x in frame.mode._asdict().items() if x != usual[name]]
    return f"({', '.join(parts)})"


def types(trace: Trace) -> str:
    return f"({', '.join(map(str, trace.call.types[: trace.arity]))})"


def reason(known: Sequence[Trace], path: Sequence[int]) -> str:
    if path:
        return f"guard {len(path)} had another outcome"
    if not known:
        return "a new signature"
    if (name := known[0].assumptions.changed()) is not None:
        return f"`{name}` changed"
    if known[0].arithmetic is not None:
        return "Python's arithmetic on a number had another outcome, or a captured tensor changed in kind"
    return "a captured tensor changed in kind"


def unhashable(arguments: Arguments) -> TypeError:
    inside = [(name, *tree.flatten(x)) for name, x in arguments.untraced().items()]
    parts = [(name + path, x) for name, xs, structure in inside for path, x in zip(structure.paths(), xs, strict=True)]
    for name, leaf in [*parts, *arguments.untraced().items()]:
        try:
            hash(leaf)
        except TypeError:
            return TypeError(
                f"jit: {name} is static, so it must be hashable, but is a {type(leaf).__name__}; "
                "use tuples throughout or a frozen dataclass, or make its class a tree with wg.tree.register"
            )
    return TypeError("jit: a static field of a tree among the arguments is not hashable; make it a tuple")
