"""Putting off Ctrl-C until state is whole again."""

import importlib
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType


class _Holder:
    def __init__(self) -> None:
        self.usual, self.was_signalled = signal.getsignal(signal.SIGINT), False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.was_signalled = True


def _handler() -> object:
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


def hold() -> None:
    """From now to the end of the enclosing `released` block."""
    if callable(handler := _handler()) and not isinstance(handler, _Holder):
        signal.signal(signal.SIGINT, _Holder())


@contextmanager
def released() -> Iterator[None]:
    try:
        yield
    finally:
        if isinstance(holder := _handler(), _Holder):
            signal.signal(signal.SIGINT, holder.usual)
            if holder.was_signalled:
                signal.raise_signal(signal.SIGINT)


@contextmanager
def postponed() -> Iterator[None]:
    """For a block that Ctrl-C would leave broken."""
    if isinstance(_handler(), _Holder):
        yield
        return
    with released():
        hold()
        yield


def imported(name: str) -> ModuleType:
    """Ctrl-C inside an import can leave Python's import lock held, and every other thread waiting for it."""
    with postponed():
        return importlib.import_module(name)
