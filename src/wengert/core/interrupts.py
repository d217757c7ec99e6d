"""Putting off Ctrl-C until state is whole again."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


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
