"""How the tools of `wg.debug` see what runs. What runs often asks `if watchers` first, and costs no more."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from wengert.utils.source_info import Place, users_place

if TYPE_CHECKING:
    from wengert.core.op import Cotangent, MultiOp, Op
    from wengert.core.values import Value

Evaluation = Callable[[], "Sequence[Value]"]
Derivation = Callable[[], "Sequence[Cotangent]"]
NOWHERE = Place("")


class Kernel(NamedTuple):
    """A step of a compiled program."""

    description: str
    place: Place | None
    written: int  # bytes


class Watcher:
    times_kernels = False

    def evaluate(self, op: Op | MultiOp, args: Sequence[Value], run: Evaluation) -> Sequence[Value]:
        """An op on arrays, of the host or of a device."""
        return run()

    def derive(self, given: Sequence[Cotangent], run: Derivation) -> Sequence[Cotangent]:
        """An op's rule, on the tangents or the cotangent that it is `given`."""
        return run()

    def made(self, value: Value) -> Value:
        """What one of our functions returns. It may have used NumPy's own operators, which are no ops."""
        return value

    def delivered(self, what: str, values: Sequence[Value]) -> None:
        """They reach the user."""

    def began(self, kernel: Kernel | None) -> None:
        """The kernel before it has ended."""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Work that a later call will not repeat."""
        yield


class _Thread(threading.local):
    watchers: tuple[Watcher, ...] = ()
    place: Place | None = None  # of the op that is being replayed or differentiated


watchers: list[Watcher] = []  # those of all threads
thread = _Thread()


@contextmanager
def watched_by(*own: Watcher) -> Iterator[None]:
    """These, and no others."""
    before, thread.watchers = thread.watchers, own
    watchers.extend(own)
    try:
        yield
    finally:
        thread.watchers = before
        for watcher in own:
            watchers.remove(watcher)


def place_of(op: str) -> Place:
    return users_place(op) if thread.place is None else thread.place._replace(op=thread.place.op or op)


def completed(place: Place) -> Place:
    """An op in a function that we compile ourselves has the line from which that is called."""
    if place.file:
        return place
    outer = place_of(place.op)
    return outer._replace(op=place.op or outer.op, is_derivative=place.is_derivative or outer.is_derivative)


@contextmanager
def at(place: Place | None) -> Iterator[None]:
    """With None, each op has the line that the user's code is at."""
    before, thread.place = thread.place, place
    try:
        yield
    finally:
        thread.place = before


def evaluate(op: Op | MultiOp, args: Sequence[Value], run: Evaluation) -> Sequence[Value]:
    for watcher in thread.watchers:
        run = partial(watcher.evaluate, op, args, run)
    return run()


def derive(place: Place, given: Sequence[Cotangent], run: Derivation) -> Sequence[Cotangent]:
    for watcher in thread.watchers:
        run = partial(watcher.derive, given, run)
    with at(completed(place)._replace(is_derivative=True)):
        return run()


def made(value: Value) -> Value:
    for watcher in thread.watchers:
        value = watcher.made(value)
    return value


def deliver(what: str, values: Sequence[Value]) -> None:
    for watcher in thread.watchers:
        watcher.delivered(what, values)


def begin(kernel: Kernel | None) -> None:
    for watcher in thread.watchers:
        watcher.began(kernel)


@contextmanager
def phase(name: str) -> Iterator[None]:
    with ExitStack() as scopes:
        for scope in [at(None), *[watcher.phase(name) for watcher in thread.watchers]]:
            scopes.enter_context(scope)
        yield
