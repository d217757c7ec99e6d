"""Keeps code from being staged if a `try` or `with` statement may catch its errors.

Compiled code raises only after the traced function has returned, which is too late for a handler in that function.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from types import CodeType, FunctionType, GeneratorType

from wengert.transforms.autograph.attempts import require_python
from wengert.transforms.jit.autograph_state import current_state
from wengert.utils.packages import is_standard_or_ours, package_of


@contextmanager
def catching_errors() -> Iterator[None]:
    """Mark the body of a statement that may catch errors."""
    state = current_state()
    state.open_tries += 1
    try:
        yield
    finally:
        state.open_tries -= 1


def note_manager(manager: object) -> object:
    """Note whether `manager` may catch errors, and return it.

    The rewriter turns `with m:` into `with note_manager(m), inside_manager():`.
    """
    state = current_state()
    state.managers.append(may_catch := _may_catch(manager))
    if may_catch:
        require_python(f"it has a `with` statement whose {type(manager).__name__} may catch errors")
    return manager


def inside_manager() -> AbstractContextManager[None]:
    managers = current_state().managers
    return catching_errors() if managers and managers.pop() else nullcontext()


def _may_catch(manager: object) -> bool:
    """Return whether a context manager may swallow an exception, or replace it."""
    if isinstance(generator := getattr(manager, "gen", None), GeneratorType):  # It comes from `contextmanager`.
        module = generator.gi_frame.f_globals.get("__name__") if generator.gi_frame else None
        return package_of(module) != "wengert" and _has_handler(generator.gi_code)
    method = getattr(type(manager), "__exit__", None)
    if not isinstance(method, FunctionType):  # Files and locks have methods that are written in C.
        return not is_standard_or_ours(type(manager).__module__)
    return package_of(method.__module__) != "wengert" and _may_return_true_or_raise(method.__code__)


def _has_handler(code: CodeType) -> bool:
    """Return whether the generator `code` may catch or raise an error. A plain `finally` block does not count.

    A `finally` block ends in `POP_EXCEPT` and `RERAISE`. `SEND` means `yield from`, whose target may have a handler.
    """
    return any(
        x.opname in ("CHECK_EXC_MATCH", "SEND", "RAISE_VARARGS") or (x.opname == "POP_EXCEPT" and y.opname != "RERAISE")
        for x, y in pairwise(dis.get_instructions(code))
    )


def _may_return_true_or_raise(code: CodeType) -> bool:
    instructions = list(dis.get_instructions(code))
    return any(x.opname == "RAISE_VARARGS" or (x.opname == "RETURN_CONST" and x.argval) for x in instructions) or any(
        y.opname == "RETURN_VALUE" and (x.opname != "LOAD_CONST" or x.argval or y.is_jump_target)
        for x, y in pairwise(instructions)
    )
