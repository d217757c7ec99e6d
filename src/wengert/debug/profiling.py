"""Time and memory by op, kernel and line."""

from __future__ import annotations

import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Literal, NamedTuple

from wengert.core import debug_hooks
from wengert.core.devices import DeviceArray
from wengert.core.op import Cotangent, DeferredCotangent, MaskedCotangent, MultiOp, Op, staging
from wengert.core.values import Value
from wengert.debug.scopes import watched
from wengert.utils.files import atomic_write
from wengert.utils.source_info import SourceLocation

_MOST_EVENTS = 200_000  # in a trace file
_WIDEST = 72  # characters of a name
Grouping = Literal["op", "kernel", "line"]


class Work(NamedTuple):
    place: SourceLocation
    kernel: str = ""
    is_phase: bool = False

    def name(self, by: Grouping) -> str:
        if self.is_phase:
            return "" if by == "kernel" else f"({self.place.op})"
        if by == "line":
            return f"{self.place.file_and_line}  {self.place.source}" if self.place.file else "(no line)"
        if by == "kernel":
            return self.kernel and f"{self.kernel}  ({self.place.file_and_line})"
        return self.place.op + ", derivative" * self.place.is_derivative


@dataclass(slots=True)
class Span:
    work: Work
    start: int  # in nanoseconds, as all times are
    written: int = 0
    inside: int = 0  # the time of the spans in it


@dataclass(slots=True)
class Total:
    calls: int = 0
    time: int = 0
    written: int = 0

    def add(self, calls: int, time: int, written: int) -> None:
        self.calls, self.time, self.written = self.calls + calls, self.time + time, self.written + written


def _bytes(values: Sequence[Cotangent]) -> int:
    arrays = [x.value if isinstance(x, MaskedCotangent) else x for x in values if not isinstance(x, DeferredCotangent)]
    return sum(x.size * x.dtype.itemsize for x in arrays if 0 not in getattr(x, "strides", ()))


class Timer(debug_hooks.DebugHook):
    times_kernels = True

    def __init__(self) -> None:
        self.totals: defaultdict[Work, Total] = defaultdict(Total)
        self.events: list[tuple[Span, int]] = []  # each with its end
        self.open: list[Span] = []
        self.start = perf_counter_ns()
        self.end: int | None = None

    def _close(self, depth: int) -> None:
        now = perf_counter_ns()
        while len(self.open) > depth:
            span = self.open.pop()
            self.totals[span.work].add(1, now - span.start - span.inside, span.written)
            if self.open:
                self.open[-1].inside += now - span.start
            if len(self.events) < _MOST_EVENTS:
                self.events.append((span, now))

    def _is_inside(self, place: SourceLocation) -> bool:
        """Whether its time goes to something that is timed already: a phase, or the rule or kernel that it is in."""
        outer = self.open[-1].work if self.open else None
        return staging.level is not None or (outer is not None and (outer.is_phase or outer.place == place))

    @contextmanager
    def _timed(self, work: Work) -> Iterator[Span]:
        depth = len(self.open)
        self.open.append(span := Span(work, perf_counter_ns()))
        try:
            yield span
        finally:
            self._close(depth)

    def on_evaluate(self, op: Op | MultiOp, args: Sequence[Value], run: debug_hooks.Evaluation) -> Sequence[Value]:
        if self._is_inside(place := debug_hooks.location_of(op.name)):
            return run()
        with self._timed(Work(place)) as span:
            results = run()
            for y in results:
                if isinstance(y, DeviceArray) and not y.device._members:
                    y.device._wait(y)
            span.written = 0 if span.inside or (isinstance(op, Op) and op.makes_view) else _bytes(results)
        return results

    def on_differentiate(self, given: Sequence[Cotangent], run: debug_hooks.Derivation) -> Sequence[Cotangent]:
        if self._is_inside(place := debug_hooks.location_of("")):
            return run()
        with self._timed(Work(place)) as span:
            parts = run()
            span.written = 0 if span.inside else _bytes([x for x in parts if all(x is not g for g in given)])
        return parts

    def on_kernel_start(self, kernel: debug_hooks.KernelInfo | None) -> None:
        if self.open and self.open[-1].work.kernel:
            self._close(len(self.open) - 1)
        if kernel is not None and not (self.open and self.open[-1].work.is_phase):
            work = Work(debug_hooks.complete_location(kernel.location or SourceLocation("copy")), kernel.description)
            self.open.append(Span(work, perf_counter_ns(), kernel.written))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        with self._timed(Work(SourceLocation(name), is_phase=True)):
            yield


class Profile:
    """What `profile` has measured. Printing it shows the tables by line, op and kernel."""

    def __init__(self, timer: Timer) -> None:
        self._timer, self._thread = timer, threading.get_native_id()

    def table(self, by: Grouping = "line", rows: int = 15) -> str:
        """The `rows` lines, ops or kernels that took longest, with the memory that each has written its results to."""
        if by not in ("op", "kernel", "line"):
            raise ValueError(f'table: by must be "op", "kernel" or "line", not {by!r}')
        timer, groups = self._timer, defaultdict[str, Total](Total)
        whole = max((timer.end or perf_counter_ns()) - timer.start, 1)
        for work, total in timer.totals.items():
            groups[work.name(by)].add(total.calls, total.time, total.written)
        if by != "kernel":
            groups["(Python, and the profile itself)"].time = whole - sum(x.time for x in timer.totals.values())
        ranked = sorted([item for item in groups.items() if item[0]], key=lambda item: -item[1].time)
        if len(ranked) > rows:
            rest = Total()
            for _, total in ranked[rows:]:
                rest.add(total.calls, total.time, total.written)
            ranked[rows:] = [(f"({len(ranked) - rows} more)", rest)]
        lines = [
            f"{x.time / 1e6:10.3f} {x.time / whole:6.1%} {x.calls or '':>7} {x.written / 1e6:10.2f}  {_cut(name)}"
            for name, x in ranked
        ]
        return "\n".join([f"{'ms':>10} {'share':>6} {'calls':>7} {'MB':>10}  {by}", *lines])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the first 200,000 events as a Chrome trace, which Perfetto and chrome://tracing open."""
        events = [
            {
                "name": span.work.kernel or span.work.name("op"),
                "ph": "X",
                "ts": (span.start - self._timer.start) / 1e3,
                "dur": (end - span.start) / 1e3,
                "pid": os.getpid(),
                "tid": self._thread,
                "args": {
                    "op": span.work.place.description,
                    "line": span.work.place.file_and_line,
                    "bytes": span.written,
                },
            }
            for span, end in self._timer.events
        ]
        with atomic_write(path) as draft:
            draft.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __repr__(self) -> str:
        has_kernels = any(work.kernel for work in self._timer.totals)
        return "\n\n".join([self.table("line"), self.table("op"), *[self.table("kernel")] * has_kernels])


def _cut(name: str) -> str:
    return name if len(name) <= _WIDEST else f"{name[: _WIDEST - 25]} ... {name[-20:]}"


@contextmanager
def profile() -> Iterator[Profile]:
    """Measure the ops and compiled kernels that this thread runs in the block, and charge them to your lines.

    >>> with wg.debug.profile() as profile:
    ...     y = wg.tanh(wg.ones((100, 100)))
    >>> "tanh" in profile.table("op")
    True
    """
    with watched(timer := Timer(), "profile"):
        try:
            yield Profile(timer)
        finally:
            timer.end = perf_counter_ns()
