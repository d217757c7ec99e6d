"""The NumPy arrays that a traced function closes over, and that may change in place between calls.

The safe way is to compare an array with a snapshot before each call. For an array that is large, or is known to
change, the trace finds out how the user's code uses it. If each use hands it straight to wengert, it becomes a live
input of the program; if only its shape is read, or nothing, its contents do not matter. Neither needs a snapshot.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from mmap import mmap
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

from wengert.api.bindings import Bindings
from wengert.core import bytecode, dtypes
from wengert.core.packages import callers
from wengert.core.values import Value
from wengert.ops.shaping import transpose
from wengert.tensors.operands import capturing

LARGE = 1 << 16  # bytes
_LAYOUT = ("shape", "dtype", "ndim", "size")

Tracer = Callable[[FrameType, str, object], "Tracer | None"]


class Snapshot:
    """An array's layout and, once `take` has been called, its contents."""

    def __init__(self, name: str, array: np.ndarray) -> None:
        self.name, self.array, self.shape, self.dtype = name, array, array.shape, array.dtype
        self.contents: bytes | None = None

    def take(self) -> None:
        if self.contents is None and not _is_immutable(self.array):
            self.contents = self.array.tobytes("A")

    def holds(self) -> bool:
        array, contents = self.array, self.contents
        if array.shape != self.shape or array.dtype != self.dtype:
            return False
        if contents is None:
            return True
        if len(contents) < LARGE or self.dtype.hasobject:
            return contents == array.tobytes("A")
        return contents.startswith(np.asarray(array).ravel("A").view(np.uint8).data)  # compares without a copy

    def as_array(self) -> np.ndarray:
        """For an array in C order."""
        return self.array if self.contents is None else np.frombuffer(self.contents, self.dtype).reshape(self.shape)


def _is_immutable(array: np.ndarray) -> bool:
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, bytes | mmap) and memoryview(base).readonly


class Load(NamedTuple):
    """A place in the user's code that loads a variable or attribute which holds one of these arrays."""

    snapshots: Sequence[Snapshot]
    consumer: int | None  # the position of the instruction that takes the array
    is_transposed: bool


class CapturedArrays:
    """`stage` makes an input of the program. Without it no array becomes live."""

    def __init__(self, stage: Callable[[Snapshot], Value] | None, changing: Collection[int]) -> None:
        self.snapshots: dict[int, Snapshot] = {}  # by the id of the array
        self._live: dict[Snapshot, Value] = {}
        self._stage, self._changing = stage, changing
        self._tracked: set[Snapshot] = set()  # those that NumPy has not been seen to read
        self._loads: dict[CodeType, dict[int, Load]] = {}  # by the position of the instruction
        self._open: list[tuple[FrameType, Load]] = []  # the loads that have run, and whose array wengert has not got

    def add(self, bindings: Bindings, may_track: bool, skips_large: bool) -> None:
        """Take on the arrays that `bindings` has found since the last call."""
        by_name: dict[str, list[Snapshot]] = {}
        for name, array in bindings.arrays:
            if id(array) in self.snapshots or (skips_large and array.nbytes >= LARGE):
                continue
            snapshot = self.snapshots[id(array)] = Snapshot(name, array)
            routes = bindings.routes[id(array)]
            names = [route for route in routes if isinstance(route, str)]
            is_worthwhile = array.nbytes >= LARGE or id(array) in self._changing
            if may_track and is_worthwhile and len(names) == len(routes):
                self._tracked.add(snapshot)
                for variable in names:
                    by_name.setdefault(variable, []).append(snapshot)
            else:
                snapshot.take()
        for code in bindings.codes:
            for variable, snapshots in by_name.items():
                for index in bytecode.loads(code, variable):
                    self._add_load(code, index, snapshots)

    def _add_load(self, code: CodeType, index: int, snapshots: Sequence[Snapshot]) -> None:
        instructions = bytecode.instructions(code)
        attribute = bytecode.attribute_taken(instructions, index)
        is_length = instructions[index - 1].argument == "len" and instructions[index + 1].opname == "CALL"
        if attribute not in _LAYOUT and not is_length:
            consumer = bytecode.consumer(instructions, index + (attribute == "T"))
            self._loads.setdefault(code, {})[index] = Load(snapshots, consumer, attribute == "T")

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """While the function runs, follow each load of a tracked array."""
        if not self._loads:
            yield
            return
        sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no such events unless some frame has asked first
        sys.settrace(self._on_call)
        try:
            with capturing(self._convert):
                yield
        finally:
            is_intact = sys.gettrace() == self._on_call  # a debugger may have taken over
            if is_intact:
                sys.settrace(None)
            self.read([x for _, load in self._open for x in load.snapshots] if is_intact else self._tracked)
            self._open.clear()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Tracer | None:
        if frame.f_code not in self._loads:
            return None
        frame.f_trace = self._on_instruction  # Python 3.13 heeds the next line only in a frame that is traced
        frame.f_trace_opcodes = True
        return self._on_instruction

    def _on_instruction(self, frame: FrameType, event: str, argument: object) -> Tracer:
        load = self._loads[frame.f_code].get(bytecode.running_index(frame)) if event == "opcode" else None
        if load is not None and not (self._open and self._open[-1] == (frame, load) and load.consumer is None):
            self._open.append((frame, load))
            for snapshot in load.snapshots:
                snapshot.take()  # the code may be about to write
        return self._on_instruction

    def _convert(self, array: np.ndarray) -> Value | None:
        """The live value of an array that wengert has been given, or None if it is to be a constant."""
        caller = next(callers())
        for position, (frame, load) in reversed(list(enumerate(self._open))):
            if frame is caller and load.consumer == bytecode.running_index(frame):
                for snapshot in load.snapshots:
                    if _shows(array, snapshot.array, load.is_transposed) and self._can_be_live(snapshot):
                        del self._open[position]
                        value = self._live_value(snapshot)
                        return transpose(value, tuple(range(value.ndim))[::-1]) if load.is_transposed else value
        known = self.snapshots.get(id(array))
        if known is not None and not (known in self._live and self._can_be_live(known)):
            self.read([known])
        return None if known is None or known not in self._tracked else self._live[known]

    def _can_be_live(self, snapshot: Snapshot) -> bool:
        array = snapshot.array
        is_plain = type(array) is np.ndarray and array.flags.c_contiguous and array.dtype in dtypes.ALL
        return is_plain and snapshot in self._tracked and snapshot.holds()

    def _live_value(self, snapshot: Snapshot) -> Value:
        assert self._stage is not None
        if snapshot not in self._live:
            self._live[snapshot] = self._stage(snapshot)
        return self._live[snapshot]

    def read(self, snapshots: Collection[Snapshot] | None = None) -> None:
        """Note that the trace depends on the contents of these arrays, by default all of them."""
        for snapshot in list(self._tracked if snapshots is None else snapshots):
            self._tracked.discard(snapshot)
            snapshot.take()

    def finish(self, is_cached: bool) -> None:
        """Let go of the trace's frame, and of the contents that no later call has to compare."""
        for snapshot in self._tracked if is_cached else ():
            snapshot.contents = None
        self._stage, self._loads, self._live = None, {}, {}


def _shows(given: np.ndarray, array: np.ndarray, is_transposed: bool) -> bool:
    return given.__array_interface__ == array.T.__array_interface__ if is_transposed else given is array
