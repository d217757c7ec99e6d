"""The hooks through which the tools of `wg.debug` observe ops, derivative rules and kernels.

A tool subclasses `DebugHook` and installs an instance for the current thread. The rest of the library reports events by
calling this module's `on_*` functions, which pass each event to the thread's hooks. Code that runs for every op tests
`if active_hooks` first, so that this test is the only cost while no tool is in use.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple, Protocol

from wengert.core.cotangent_types import Cotangent
from wengert.core.values import Value
from wengert.utils.source_info import SourceLocation, user_location

Evaluation = Callable[[], Sequence[Value]]  # Evaluates an op, and returns its results.
Derivation = Callable[[], Sequence[Cotangent]]  # Runs a jvp or vjp rule, and returns the tangents or cotangents.
UNKNOWN_LOCATION = SourceLocation("")


class NamedOp(Protocol):
    """An `Op` or a `MultiOp`. Their module imports this one, so the classes cannot be imported here."""

    @property
    def name(self) -> str: ...


class KernelInfo(NamedTuple):
    """The description of one kernel of a compiled program, for the profiler."""

    description: str
    location: SourceLocation | None
    bytes_written: int  # The total size of the kernel's outputs, in bytes.


class DebugHook:
    """The base class of debugging tools. By default, each method leaves the computation unchanged."""

    times_kernels = False  # Whether executables must call `on_kernel_start`, which slows them down.
    detects_nans = False  # Whether the hook traces NaNs back through writes, so that no write may be done in place.

    def on_evaluate(self, op: NamedOp, args: Sequence[Value], run: Evaluation) -> Sequence[Value]:
        """Wrap the evaluation of `op` on NumPy or device arrays. An override calls `run` to get the results."""
        return run()

    def on_differentiate(self, incoming: Sequence[Cotangent], run: Derivation) -> Sequence[Cotangent]:
        """Wrap a jvp or vjp rule, which `run` applies to the `incoming` tangents or cotangents."""
        return run()

    def on_result(self, value: Value) -> Value:
        """Inspect or replace the result of a public array function.

        Such a function may apply NumPy's operators directly to arrays, and `on_evaluate` does not see those.
        """
        return value

    def on_output(self, what: str, values: Sequence[Value]) -> None:
        """Inspect values that are handed to the user. `what` names their destination for messages, such as "item()"."""

    def on_kernel_start(self, kernel: KernelInfo | None) -> None:
        """Note that the previous kernel has ended and `kernel` starts. None means that no kernel follows."""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Wrap one-time work that later calls do not repeat. `name` is "tracing" or "compiling"."""
        yield


class _ThreadDebugState(threading.local):
    hooks: tuple[DebugHook, ...] = ()
    # Set while an op is replayed or differentiated, when the Python stack does not show the line that the op came from.
    location: SourceLocation | None = None


active_hooks: list[DebugHook] = []  # The hooks of all threads. A global list is quicker to test than a thread-local.
thread = _ThreadDebugState()


@contextmanager
def using_hooks(*hooks: DebugHook) -> Iterator[None]:
    """Replace this thread's hooks with `hooks` for the block."""
    outer_hooks, thread.hooks = thread.hooks, hooks
    active_hooks.extend(hooks)
    try:
        yield
    finally:
        thread.hooks = outer_hooks
        for hook in hooks:
            active_hooks.remove(hook)


def times_kernels() -> bool:
    """Return whether a hook of this thread wants executables to report the start of each kernel."""
    return any(hook.times_kernels for hook in thread.hooks)


def location_of(op: str) -> SourceLocation:
    """Return the location for the running op named `op`: the one that `at_location` set, or else the user's line."""
    if thread.location is None:
        return user_location(op)
    return thread.location._replace(op=thread.location.op or op)


def complete_location(location: SourceLocation) -> SourceLocation:
    """Return `location`, with the current file and line filled in if it has none.

    An op that was traced inside one of wengert's own jitted functions has no user's line. The op is attributed to
    the line that calls that function.
    """
    if location.file:
        return location
    outer = location_of(location.op)
    return outer._replace(op=location.op or outer.op, is_derivative=location.is_derivative or outer.is_derivative)


@contextmanager
def at_location(location: SourceLocation | None) -> Iterator[None]:
    """Attribute the ops in the block to `location`. With None, each op is attributed to the user's current line."""
    outer_location, thread.location = thread.location, location
    try:
        yield
    finally:
        thread.location = outer_location


# Each function below calls the `DebugHook` method of the same name on every hook of this thread.


def on_evaluate(op: NamedOp, args: Sequence[Value], run: Evaluation) -> Sequence[Value]:
    for hook in thread.hooks:
        run = partial(hook.on_evaluate, op, args, run)
    return run()


def on_differentiate(location: SourceLocation, incoming: Sequence[Cotangent], run: Derivation) -> Sequence[Cotangent]:
    """Run a derivative rule, and attribute its ops to the derivative of the op at `location`."""
    for hook in thread.hooks:
        run = partial(hook.on_differentiate, incoming, run)
    with at_location(complete_location(location)._replace(is_derivative=True)):
        return run()


def on_result(value: Value) -> Value:
    for hook in thread.hooks:
        value = hook.on_result(value)
    return value


def on_output(what: str, values: Sequence[Value]) -> None:
    for hook in thread.hooks:
        hook.on_output(what, values)


def on_kernel_start(kernel: KernelInfo | None) -> None:
    for hook in thread.hooks:
        hook.on_kernel_start(kernel)


@contextmanager
def phase(name: str) -> Iterator[None]:
    with ExitStack() as scopes:
        scopes.enter_context(at_location(None))
        for hook in thread.hooks:
            scopes.enter_context(hook.phase(name))
        yield
