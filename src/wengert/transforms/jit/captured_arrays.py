"""The NumPy arrays that a traced function closes over, and that may change in place between calls.

The safe way is to compare an array with a snapshot before each call. For an array that is large, or is known to
change, the trace finds out how the user's code uses it. If each use hands it straight to wengert, it becomes a live
input of the program; if only its shape is read, or nothing, its contents do not matter. Neither needs a snapshot.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from mmap import mmap
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np

from wengert.core import dtypes
from wengert.core.values import Value
from wengert.ops.shaping import transpose
from wengert.tensors.operands import capturing
from wengert.transforms.jit.bindings import Bindings, Item
from wengert.utils import bytecode
from wengert.utils.breakpoints import Breakpoints
from wengert.utils.packages import callers

LARGE = 1 << 16  # bytes
_HUGE = 1 << 26  # bytes of a file that is mapped read-only, beyond which it is taken not to change
_LAYOUT = ("shape", "dtype", "ndim", "size")


class ArrayGuard:
    """An array's layout and, once `take` has been called, its contents."""

    def __init__(self, name: str, array: np.ndarray) -> None:
        self.name, self.array, self.shape, self.dtype = name, array, array.shape, array.dtype
        self.contents: bytes | None = None

    def take(self) -> None:
        if self.contents is None and not _is_immutable(self.array):
            self.contents = np.asarray(self.array).tobytes("A")

    def holds(self) -> bool:
        array, contents = np.asarray(self.array), self.contents
        if array.shape != self.shape or array.dtype != self.dtype:
            return False
        if contents is None:
            return True
        if len(contents) < LARGE or self.dtype.hasobject:
            return contents == array.tobytes("A")
        return contents.startswith(array.ravel("A").view(np.uint8).data)  # compares without a copy

    def as_array(self) -> np.ndarray:
        """For an array in C order."""
        return self.array if self.contents is None else np.frombuffer(self.contents, self.dtype).reshape(self.shape)


def _is_immutable(array: np.ndarray) -> bool:
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    is_huge_file = isinstance(base, mmap) and memoryview(base).readonly and array.nbytes > _HUGE
    return isinstance(base, bytes) or is_huge_file


class Load(NamedTuple):
    """A place in the user's code that loads one of these arrays."""

    guards: Sequence[ArrayGuard]
    consumer: int | None  # the position of the instruction that takes the array, its transpose or its slice
    is_transposed: bool = False
    is_sliced: bool = False


class Holding(NamedTuple):
    """A variable or attribute holds the array, or else a container with the array under this key."""

    guard: ArrayGuard
    item: Item | None


class CapturedArrays:
    """`stage` makes an input of the program. Without it no array becomes live."""

    def __init__(self, stage: Callable[[ArrayGuard], Value] | None, changing: Collection[int]) -> None:
        self.guards: dict[int, ArrayGuard] = {}  # by the id of the array
        self._live: dict[ArrayGuard, Value] = {}
        self._stage, self._changing = stage, changing
        self._tracked: set[ArrayGuard] = set()  # those that NumPy has not been seen to read
        self._open: list[tuple[FrameType, Load]] = []  # the loads that have run, and whose array wengert has not got

    def add(self, bindings: Bindings, breakpoints: Breakpoints | None, skips_large: bool) -> None:
        """Take on the arrays that `bindings` has found since the last call. Without `breakpoints` none is tracked."""
        by_name: dict[str, list[Holding]] = {}
        for name, array in bindings.arrays:
            if id(array) in self.guards or (skips_large and array.nbytes >= LARGE):
                continue
            guard = self.guards[id(array)] = ArrayGuard(name, array)
            is_worthwhile = array.nbytes >= LARGE or id(array) in self._changing
            if breakpoints is not None and is_worthwhile and (names := _names_of(bindings, array)):
                self._tracked.add(guard)
                for variable, item in names:
                    by_name.setdefault(variable, []).append(Holding(guard, item))
            else:
                guard.take()
        for code, (variable, holdings) in product(bindings.codes, by_name.items()):
            for index in bytecode.loads(code, variable):
                if breakpoints is not None and (load := _load_at(code, index, holdings)) is not None:
                    breakpoints.add(code, index, partial(self._on_load, load))

    @contextmanager
    def converting(self) -> Iterator[None]:
        """While the function runs, match each load of a tracked array with its conversion to a tensor."""
        try:
            with capturing(self._convert) if self._tracked and self._stage else nullcontext():
                yield
        finally:
            self.read([guard for _, load in self._open for guard in load.guards])
            self._open.clear()

    def _on_load(self, load: Load, frame: FrameType) -> None:
        self._open.append((frame, load))
        for guard in load.guards:
            guard.take()  # the code may be about to write

    def _convert(self, array: np.ndarray) -> Value | None:
        """The live value of an array that wengert has been given, or None if it is to be a constant."""
        caller = next(callers())
        for position, (frame, load) in reversed(list(enumerate(self._open))):
            if frame is caller and load.consumer == bytecode.running_index(frame):
                if load.is_sliced and any(_is_view_of(array, guard.array) for guard in load.guards):
                    del self._open[position]
                    self.guards[id(array)] = ArrayGuard(load.guards[0].name, array)  # only the slice is compared
                    break
                for guard in () if load.is_sliced else load.guards:
                    if _shows(array, guard.array, load.is_transposed) and self._can_be_live(guard):
                        del self._open[position]
                        value = self._live_value(guard)
                        return transpose(value, tuple(range(value.ndim))[::-1]) if load.is_transposed else value
        known = self.guards.get(id(array))
        if known is not None and not (known in self._live and self._can_be_live(known)):
            self.read([known])
        return None if known is None or known not in self._tracked else self._live[known]

    def _can_be_live(self, guard: ArrayGuard) -> bool:
        array = guard.array
        is_plain = type(array) is np.ndarray and array.flags.c_contiguous and array.dtype in dtypes.ALL
        return is_plain and guard in self._tracked and guard.holds()

    def _live_value(self, guard: ArrayGuard) -> Value:
        assert self._stage is not None
        if guard not in self._live:
            self._live[guard] = self._stage(guard)
        return self._live[guard]

    def read(self, guards: Collection[ArrayGuard] | None = None) -> None:
        """Note that the trace depends on the contents of these arrays, by default all of them."""
        for guard in list(self._tracked if guards is None else guards):
            self._tracked.discard(guard)
            guard.take()

    def finish(self, is_cached: bool) -> None:
        """Let go of the trace's frame, and of the contents that no later call has to compare."""
        for guard in self._tracked if is_cached else ():
            guard.contents = None
        self._stage, self._live = None, {}


def _names_of(bindings: Bindings, array: np.ndarray) -> list[tuple[str, Item | None]]:
    """The names that hold `array`, or a container of it. Empty if the code can get at it in another way too."""
    found: list[tuple[str, Item | None]] = []
    for route in bindings.routes[id(array)]:
        item = route if isinstance(route, Item) else None
        for name in [route] if item is None else bindings.routes[item.container]:
            if not isinstance(name, str):
                return []
            found.append((name, item))
    return found


def _load_at(code: CodeType, index: int, holdings: Sequence[Holding]) -> Load | None:
    """None if the code reads no contents of these arrays there."""
    instructions, guards = bytecode.instructions(code), [x.guard for x in holdings]
    if any(x.item for x in holdings):
        subscript = bytecode.consumer(instructions, index)
        is_item = subscript is not None and instructions[subscript].opname == "BINARY_SUBSCR"
        if subscript is None or not (is_item and all(x.item for x in holdings)):
            return Load(guards, None)
        if subscript == index + 2 and isinstance(key := instructions[index + 1].argument, str):
            is_constant = instructions[index + 1].opname in bytecode.CONSTANT_LOADS
            guards = [x.guard for x in holdings if x.item and (x.item.key == key or not is_constant)]
        index = subscript
    attribute = bytecode.attribute_taken(instructions, index)
    is_length = instructions[index - 1].argument == "len" and instructions[index + 1].opname == "CALL"
    if attribute in _LAYOUT or is_length or not guards:
        return None
    consumer = bytecode.consumer(instructions, index + (attribute == "T"))
    if consumer and consumer > index + 1 and attribute is None and bytecode.is_subscript(instructions[consumer]):
        return Load(guards, bytecode.consumer(instructions, consumer), is_sliced=True)
    return Load(guards, consumer, attribute == "T")


def _is_view_of(part: np.ndarray, array: np.ndarray) -> bool:
    return part is not array and np.may_share_memory(part, array)


def _shows(given: np.ndarray, array: np.ndarray, is_transposed: bool) -> bool:
    return given.__array_interface__ == array.T.__array_interface__ if is_transposed else given is array
