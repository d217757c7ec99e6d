"""Putting off Ctrl-C until state is whole again."""

import importlib
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType


class _DeferringHandler:
    def __init__(self) -> None:
        self.usual, self.was_signalled = signal.getsignal(signal.SIGINT), False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.was_signalled = True


def _handler() -> object:
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


def start_deferring() -> None:
    """From now to the end of the enclosing `deliver_on_exit` block."""
    if callable(handler := _handler()) and not isinstance(handler, _DeferringHandler):
        signal.signal(signal.SIGINT, _DeferringHandler())


@contextmanager
def deliver_on_exit() -> Iterator[None]:
    try:
        yield
    finally:
        if isinstance(holder := _handler(), _DeferringHandler):
            signal.signal(signal.SIGINT, holder.usual)
            if holder.was_signalled:
                signal.raise_signal(signal.SIGINT)


@contextmanager
def deferred() -> Iterator[None]:
    """For a block that Ctrl-C would leave broken."""
    if isinstance(_handler(), _DeferringHandler):
        yield
        return
    with deliver_on_exit():
        start_deferring()
        yield


def import_uninterrupted(name: str) -> ModuleType:
    """Ctrl-C inside an import can leave Python's import lock held, and every other thread waiting for it."""
    with deferred():
        return importlib.import_module(name)
