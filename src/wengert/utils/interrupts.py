"""Defers Ctrl-C until the end of a block that would leave inconsistent state if it were interrupted.

Python delivers signals only to the main thread, so in other threads these functions do nothing.
"""

import importlib
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType


class _DeferringHandler:
    """A handler of SIGINT that only notes the signal, and remembers the handler that it has replaced."""

    def __init__(self) -> None:
        self.previous_handler = signal.getsignal(signal.SIGINT)
        self.was_signaled = False

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        self.was_signaled = True


def _current_handler() -> object:
    """Return the handler of SIGINT, or None outside the main thread."""
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


def start_deferring() -> None:
    """Defer Ctrl-C from this point to the end of the enclosing `deliver_on_exit` block."""
    handler = _current_handler()
    if callable(handler) and not isinstance(handler, _DeferringHandler):
        signal.signal(signal.SIGINT, _DeferringHandler())


@contextmanager
def deliver_on_exit() -> Iterator[None]:
    """At the end of the block, undo any `start_deferring`, and deliver a Ctrl-C that has been deferred."""
    try:
        yield
    finally:
        handler = _current_handler()
        if isinstance(handler, _DeferringHandler):
            signal.signal(signal.SIGINT, handler.previous_handler)
            if handler.was_signaled:
                signal.raise_signal(signal.SIGINT)


@contextmanager
def deferred() -> Iterator[None]:
    """Defer Ctrl-C for the whole block. If it is deferred already, the enclosing block delivers it."""
    if isinstance(_current_handler(), _DeferringHandler):
        yield
        return
    with deliver_on_exit():
        start_deferring()
        yield


def import_uninterrupted(name: str) -> ModuleType:
    """Import a module with Ctrl-C deferred.

    An interrupted import can leave Python's import lock held, and every other thread waiting for it.
    """
    with deferred():
        return importlib.import_module(name)
