"""`profile`, which measures time and bytes written for each op, compiled kernel and line of the user's code.

A *debug hook* is called around each op, derivative rule, kernel and *phase*, such as tracing or compiling. The hook
here times each of those as a *span*. Spans nest, and each is charged only the time that is not in its children. All
times are in nanoseconds.
"""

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
from wengert.core.cotangent_types import Cotangent, DeferredCotangent, MaskedCotangent
from wengert.core.devices import DeviceArray
from wengert.core.op import Op, staging
from wengert.core.values import Value
from wengert.debug.hook_scope import install_hook
from wengert.utils.files import atomic_write
from wengert.utils.source_info import SourceLocation

_MAX_EVENTS = 200_000  # in a trace file
_MAX_NAME_LENGTH = 72  # characters in a table
Grouping = Literal["op", "kernel", "line"]


class Activity(NamedTuple):
    """The thing that a span measures: an op, a derivative rule, a kernel or a phase.

    Attributes:
        location: The op and its source location. For a phase, `location.op` is the name of the phase.
        kernel: The description of the kernel, if this is one.
    """

    location: SourceLocation
    kernel: str = ""
    is_phase: bool = False

    def row_name(self, by: Grouping) -> str:
        """Return the name of this activity's row in the table grouped `by`, or "" if that table leaves it out."""
        location = self.location
        if by == "kernel":
            return f"{self.kernel}  ({location.file_and_line})" if self.kernel else ""
        if self.is_phase:
            return f"({location.op})"
        if by == "line":
            return f"{location.file_and_line}  {location.source}" if location.file else "(no line)"
        return f"{location.op}, derivative" if location.is_derivative else location.op


@dataclass(slots=True)
class ProfileSpan:
    """One execution of an activity."""

    activity: Activity
    start: int
    bytes_written: int = 0
    child_time: int = 0


@dataclass(slots=True)
class ProfileTotals:
    """The sums over a number of spans. `self_time` leaves out the time of their children."""

    calls: int = 0
    self_time: int = 0
    bytes_written: int = 0

    def add(self, calls: int, self_time: int, bytes_written: int) -> None:
        self.calls += calls
        self.self_time += self_time
        self.bytes_written += bytes_written

    def merge(self, other: ProfileTotals) -> None:
        self.add(other.calls, other.self_time, other.bytes_written)


def _count_bytes(values: Sequence[Cotangent]) -> int:
    """Return the total size of the arrays in `values`. A broadcast view, which has a stride of 0, counts as nothing."""
    # A deferred cotangent is a sum that has not been computed yet, so it has written nothing.
    arrays = [x.value if isinstance(x, MaskedCotangent) else x for x in values if not isinstance(x, DeferredCotangent)]
    return sum(x.size * x.dtype.itemsize for x in arrays if 0 not in getattr(x, "strides", ()))


class ProfilerHook(debug_hooks.DebugHook):
    """Opens and closes the spans, and sums them for each activity."""

    times_kernels = True

    def __init__(self) -> None:
        self.totals: defaultdict[Activity, ProfileTotals] = defaultdict(ProfileTotals)
        self.events: list[tuple[ProfileSpan, int]] = []  # the closed spans, each with its end time
        self.open_spans: list[ProfileSpan] = []  # outermost first
        self.start = perf_counter_ns()
        self.end: int | None = None

    def _close_spans(self, depth: int) -> None:
        """Close the innermost spans until only `depth` spans are open."""
        now = perf_counter_ns()
        while len(self.open_spans) > depth:
            span = self.open_spans.pop()
            duration = now - span.start
            self.totals[span.activity].add(1, duration - span.child_time, span.bytes_written)
            if self.open_spans:
                self.open_spans[-1].child_time += duration
            if len(self.events) < _MAX_EVENTS:
                self.events.append((span, now))

    def _current_activity(self) -> Activity | None:
        return self.open_spans[-1].activity if self.open_spans else None

    def _is_already_timed(self, location: SourceLocation) -> bool:
        """Return whether an op at `location` is part of tracing, of a phase, or of a rule or kernel with a span."""
        current = self._current_activity()
        return staging.level is not None or (current is not None and (current.is_phase or current.location == location))

    @contextmanager
    def _span(self, activity: Activity) -> Iterator[ProfileSpan]:
        depth = len(self.open_spans)
        span = ProfileSpan(activity, perf_counter_ns())
        self.open_spans.append(span)
        try:
            yield span
        finally:
            self._close_spans(depth)

    def on_evaluate(
        self, op: debug_hooks.NamedOp, args: Sequence[Value], run: debug_hooks.Evaluation
    ) -> Sequence[Value]:
        location = debug_hooks.location_of(op.name)
        if self._is_already_timed(location):
            return run()
        with self._span(Activity(location)) as span:
            results = run()
            for y in results:
                if isinstance(y, DeviceArray) and not y.device._members:  # An array on several devices is skipped.
                    y.device._wait(y)  # A device runs asynchronously.
            is_view = isinstance(op, Op) and op.makes_view
            if not span.child_time and not is_view:  # Any children have counted the bytes already.
                span.bytes_written = _count_bytes(results)
        return results

    def on_differentiate(self, incoming: Sequence[Cotangent], run: debug_hooks.Derivation) -> Sequence[Cotangent]:
        location = debug_hooks.location_of("")
        if self._is_already_timed(location):
            return run()
        with self._span(Activity(location)) as span:
            outgoing = run()
            if not span.child_time:  # A rule that passes a cotangent on unchanged writes nothing.
                span.bytes_written = _count_bytes([x for x in outgoing if all(x is not g for g in incoming)])
        return outgoing

    def on_kernel_start(self, kernel: debug_hooks.KernelInfo | None) -> None:
        current = self._current_activity()
        if current is not None and current.kernel:  # A kernel ends when the next one starts.
            self._close_spans(len(self.open_spans) - 1)
            current = self._current_activity()
        if kernel is not None and not (current is not None and current.is_phase):
            # A kernel that comes from no op is listed as a copy.
            location = debug_hooks.complete_location(kernel.location or SourceLocation("copy"))
            activity = Activity(location, kernel.description)
            self.open_spans.append(ProfileSpan(activity, perf_counter_ns(), kernel.bytes_written))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        with self._span(Activity(SourceLocation(name), is_phase=True)):
            yield


class Profile:
    """The measurements of a `profile` block. Printing it shows the tables by line, by op and by kernel."""

    def __init__(self, hook: ProfilerHook) -> None:
        self._hook = hook
        self._thread_id = threading.get_native_id()

    def table(self, by: Grouping = "line", rows: int = 15) -> str:
        """Return a table of the time, the number of calls and the megabytes written, with the slowest rows first.

        Args:
            by: What a row stands for: a "line" of your code, an "op", or a compiled "kernel".
            rows: The number of rows to show. All further rows are summed into one.
        """
        if by not in ("op", "kernel", "line"):
            raise ValueError(f'table: by must be "op", "kernel" or "line", not {by!r}')
        hook = self._hook
        elapsed = max((hook.end or perf_counter_ns()) - hook.start, 1)
        groups: defaultdict[str, ProfileTotals] = defaultdict(ProfileTotals)
        for activity, totals in hook.totals.items():
            if name := activity.row_name(by):
                groups[name].merge(totals)
        if by != "kernel":
            measured = sum(totals.self_time for totals in hook.totals.values())
            groups["(Python, and the profile itself)"].self_time = elapsed - measured
        ranked = sorted(groups.items(), key=lambda item: -item[1].self_time)
        if len(ranked) > rows:
            others = ProfileTotals()
            for _, totals in ranked[rows:]:
                others.merge(totals)
            ranked[rows:] = [(f"({len(ranked) - rows} more)", others)]
        heading = f"{'ms':>10} {'share':>6} {'calls':>7} {'MB':>10}  {by}"
        return "\n".join([heading, *[_format_row(name, totals, elapsed) for name, totals in ranked]])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the first 200,000 events to `path` as a JSON trace, which Perfetto and chrome://tracing can open."""
        events = [
            {
                "name": span.activity.kernel or span.activity.row_name("op"),
                "ph": "X",  # a complete event, whose start "ts" and duration "dur" are in microseconds
                "ts": (span.start - self._hook.start) / 1e3,
                "dur": (end - span.start) / 1e3,
                "pid": os.getpid(),
                "tid": self._thread_id,
                "args": {
                    "op": span.activity.location.description,
                    "line": span.activity.location.file_and_line,
                    "bytes": span.bytes_written,
                },
            }
            for span, end in self._hook.events
        ]
        with atomic_write(path) as draft:
            draft.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __repr__(self) -> str:
        tables = [self.table("line"), self.table("op")]
        if any(activity.kernel for activity in self._hook.totals):
            tables.append(self.table("kernel"))
        return "\n\n".join(tables)


def _format_row(name: str, totals: ProfileTotals, elapsed: int) -> str:
    if len(name) > _MAX_NAME_LENGTH:
        ending = f" ... {name[-20:]}"  # The name of a kernel ends in its source line.
        name = name[: _MAX_NAME_LENGTH - len(ending)] + ending
    milliseconds = totals.self_time / 1e6
    megabytes = totals.bytes_written / 1e6
    return f"{milliseconds:10.3f} {totals.self_time / elapsed:6.1%} {totals.calls or '':>7} {megabytes:10.2f}  {name}"


@contextmanager
def profile() -> Iterator[Profile]:
    """Measure the ops and compiled kernels that this thread runs in the block, and attribute them to your source lines.

    Put the block around the outermost transform. A jitted function is traced and compiled again the first time that it
    is profiled, and that time has its own rows.

    Yields:
        A `Profile`. Print it, or use its methods `table` and `save`.

    >>> with wg.debug.profile() as profile:
    ...     y = wg.tanh(wg.ones((100, 100)))
    >>> "tanh" in profile.table("op")
    True
    """
    hook = ProfilerHook()
    with install_hook(hook, "profile"):
        try:
            yield Profile(hook)
        finally:
            hook.end = perf_counter_ns()
