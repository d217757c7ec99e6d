"""Computing the elements of an iterator ahead, in a thread."""

import queue
import threading
from collections.abc import Iterator
from typing import TypeVar

from wengert.tensors.frames import Mode, thread_state

T = TypeVar("T")


def prefetched(elements: Iterator[T], size: int) -> Iterator[T]:
    """The thread starts with the first element, and ends with the last or when the result is dropped."""
    ready: queue.SimpleQueue[tuple[T] | BaseException | None] = queue.SimpleQueue()
    room, is_dropped = threading.Semaphore(size - 1), threading.Event()
    mode = Mode(recording=thread_state.frame.mode.recording, default_float=thread_state.frame.mode.default_float)

    def produce() -> None:
        thread_state.frame.set_mode(mode)
        try:
            for element in elements:
                ready.put((element,))
                room.acquire()
                if is_dropped.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=produce, name="wengert prefetch", daemon=True).start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            room.release()
            yield item[0]
    finally:
        is_dropped.set()
        room.release()
