"""How the tools of `wg.debug` see what runs. What runs often asks `if watchers` first, and costs no more."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple, Protocol

from wengert.core.cotangent_types import Cotangent
from wengert.core.values import Value
from wengert.utils.source_info import SourceLocation, user_location

Evaluation = Callable[[], Sequence[Value]]
Derivation = Callable[[], Sequence[Cotangent]]
UNKNOWN_LOCATION = SourceLocation("")


class NamedOp(Protocol):
    """An `Op` or a `MultiOp`, which lie in a higher module."""

    @property
    def name(self) -> str: ...


class KernelInfo(NamedTuple):
    """A step of a compiled program."""

    description: str
    location: SourceLocation | None
    written: int  # bytes


class DebugHook:
    times_kernels = False

    def on_evaluate(self, op: NamedOp, args: Sequence[Value], run: Evaluation) -> Sequence[Value]:
        """An op on arrays, of the host or of a device."""
        return run()

    def on_differentiate(self, given: Sequence[Cotangent], run: Derivation) -> Sequence[Cotangent]:
        """An op's rule, on the tangents or the cotangent that it is `given`."""
        return run()

    def on_result(self, value: Value) -> Value:
        """What one of our functions returns. It may have used NumPy's own operators, which are no ops."""
        return value

    def on_output(self, what: str, values: Sequence[Value]) -> None:
        """They reach the user."""

    def on_kernel_start(self, kernel: KernelInfo | None) -> None:
        """The kernel before it has ended."""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Work that a later call will not repeat."""
        yield


class _Thread(threading.local):
    hooks: tuple[DebugHook, ...] = ()
    location: SourceLocation | None = None  # of the op that is being replayed or differentiated


active_hooks: list[DebugHook] = []  # those of all threads
thread = _Thread()


@contextmanager
def using_hooks(*own: DebugHook) -> Iterator[None]:
    """These, and no others."""
    before, thread.hooks = thread.hooks, own
    active_hooks.extend(own)
    try:
        yield
    finally:
        thread.hooks = before
        for watcher in own:
            active_hooks.remove(watcher)


def times_kernels() -> bool:
    """Return whether a hook of this thread wants executables to report the start of each kernel."""
    return any(hook.times_kernels for hook in thread.hooks)


def location_of(op: str) -> SourceLocation:
    return user_location(op) if thread.location is None else thread.location._replace(op=thread.location.op or op)


def complete_location(place: SourceLocation) -> SourceLocation:
    """An op in a function that we compile ourselves has the line from which that is called."""
    if place.file:
        return place
    outer = location_of(place.op)
    return outer._replace(op=place.op or outer.op, is_derivative=place.is_derivative or outer.is_derivative)


@contextmanager
def at_location(place: SourceLocation | None) -> Iterator[None]:
    """With None, each op has the line that the user's code is at."""
    before, thread.location = thread.location, place
    try:
        yield
    finally:
        thread.location = before


def on_evaluate(op: NamedOp, args: Sequence[Value], run: Evaluation) -> Sequence[Value]:
    for watcher in thread.hooks:
        run = partial(watcher.on_evaluate, op, args, run)
    return run()


def on_differentiate(place: SourceLocation, given: Sequence[Cotangent], run: Derivation) -> Sequence[Cotangent]:
    for watcher in thread.hooks:
        run = partial(watcher.on_differentiate, given, run)
    with at_location(complete_location(place)._replace(is_derivative=True)):
        return run()


def on_result(value: Value) -> Value:
    for watcher in thread.hooks:
        value = watcher.on_result(value)
    return value


def on_output(what: str, values: Sequence[Value]) -> None:
    for watcher in thread.hooks:
        watcher.on_output(what, values)


def on_kernel_start(kernel: KernelInfo | None) -> None:
    for watcher in thread.hooks:
        watcher.on_kernel_start(kernel)


@contextmanager
def phase(name: str) -> Iterator[None]:
    with ExitStack() as scopes:
        for scope in [at_location(None), *[watcher.phase(name) for watcher in thread.hooks]]:
            scopes.enter_context(scope)
        yield
