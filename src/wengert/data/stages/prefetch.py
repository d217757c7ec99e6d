"""The `prefetch` transformation, which computes elements ahead in a background thread.

A dataset is a chain of *stages*, each of which reads from the stage upstream of it. An `Epoch` holds the seeds of one
pass over the data, and the options that later stages set. `elements(epoch, start)` iterates over that pass from
position `start` on. A stage calls `epoch.report` to tell the iterator about its progress, which a checkpoint may then
store.
"""

from __future__ import annotations

import queue
import threading
from collections import deque

from wengert.core.tree import Tree
from wengert.data.stages.base import Elements, Epoch, Stage, StageReport
from wengert.tensors.frames import Mode, thread_state


class PrefetchStage(Stage):
    def __init__(self, input: Stage, buffer_size: int) -> None:
        super().__init__(input)
        self.buffer_size = buffer_size
        self.columns = None  # This stage yields the elements themselves, not indices of rows in memory.

    def elements(self, epoch: Epoch, start: int) -> Elements:
        # A report from upstream is held back until the element that caused it is consumed. Otherwise the iterator's
        # state would depend on how far the thread has run ahead.
        reports: deque[tuple[int, StageReport]] = deque()
        produced = 0

        def count_produced(elements: Elements) -> Elements:
            nonlocal produced
            for element in elements:
                produced += 1
                yield element

        input_epoch = epoch._replace(report=lambda report: reports.append((produced, report)))
        elements = count_produced(self.input.values(input_epoch, start))
        for consumed, element in enumerate(_read_in_thread(elements, self.buffer_size)):
            while reports and reports[0][0] <= consumed:
                _, report = reports.popleft()
                epoch.report(report)
            yield element
        for _, report in reports:
            epoch.report(report)


def _read_in_thread(elements: Elements, buffer_size: int) -> Elements:
    """Yield `elements`, while a thread computes up to `buffer_size` of them ahead.

    The thread starts when the first element is requested. It ends after the last, or when this generator is dropped.
    """
    # The queue holds each element in a 1-tuple, and then an exception or None to mark the end.
    ready: queue.SimpleQueue[tuple[Tree] | BaseException | None] = queue.SimpleQueue()
    free_slots = threading.Semaphore(buffer_size - 1)
    is_dropped = threading.Event()
    # The thread inherits the caller's `no_grad` setting and default dtype.
    caller_mode = thread_state.frame.mode
    mode = Mode(recording=caller_mode.recording, default_float=caller_mode.default_float)

    def produce() -> None:
        thread_state.frame.set_mode(mode)
        try:
            for element in elements:
                ready.put((element,))
                free_slots.acquire()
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
            free_slots.release()
            yield item[0]
    finally:
        is_dropped.set()
        free_slots.release()
