"""Guards on the NumPy arrays that a traced function closes over, which may change in place between calls.

By default an array is a constant of the program, and is compared with a snapshot before each call. That is slow for a
large array, and retraces often for an array that keeps changing. Such arrays are *tracked* instead: a breakpoint on
each instruction that loads the array shows how the user's code uses it. A tracked array needs no snapshot in two cases:

- Every load passes the array straight to wengert. The array then becomes an input of the program.
- The code reads only the array's shape or dtype, or nothing at all. The contents then do not matter.

Any other use, such as a NumPy computation, ends the tracking, and the array gets a snapshot after all.

A *breakpoint* here is a function that `sys.settrace` runs just before a chosen bytecode instruction. `Bindings` lists
the arrays that the function can reach, with the variables, attributes and items through which it reaches them.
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
from wengert.tensors.operands import capturing_numpy_arrays
from wengert.transforms.jit.bindings import Bindings, ItemAccess
from wengert.utils import bytecode
from wengert.utils.breakpoints import Breakpoints
from wengert.utils.packages import callers

LARGE_ARRAY_BYTES = 1 << 16  # An array of at least this many bytes is too slow to compare on every call.
_HUGE_FILE_BYTES = 1 << 26  # A read-only memory map of more bytes than this is assumed never to change.
_METADATA_ATTRIBUTES = ("shape", "dtype", "ndim", "size")


class ArrayGuard:
    """Guards the shape and dtype of an array. After `take_snapshot`, it guards the contents too."""

    def __init__(self, name: str, array: np.ndarray) -> None:
        self.name, self.array, self.shape, self.dtype = name, array, array.shape, array.dtype
        self.snapshot: bytes | None = None

    def take_snapshot(self) -> None:
        if self.snapshot is None and not _is_immutable(self.array):
            self.snapshot = np.asarray(self.array).tobytes("A")

    def holds(self) -> bool:
        array, snapshot = np.asarray(self.array), self.snapshot
        if array.shape != self.shape or array.dtype != self.dtype:
            return False
        if snapshot is None:
            return True
        if len(snapshot) < LARGE_ARRAY_BYTES or self.dtype.hasobject:
            return snapshot == array.tobytes("A")
        return snapshot.startswith(array.ravel("A").view(np.uint8).data)  # Unlike `==`, this needs no copy.

    def as_array(self) -> np.ndarray:
        """Return the snapshot as an array, or the array itself if there is none. The array must be in C order."""
        return self.array if self.snapshot is None else np.frombuffer(self.snapshot, self.dtype).reshape(self.shape)


def _is_immutable(array: np.ndarray) -> bool:
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    is_huge_file = isinstance(base, mmap) and memoryview(base).readonly and array.nbytes > _HUGE_FILE_BYTES
    return isinstance(base, bytes) or is_huge_file


class ArrayLoad(NamedTuple):
    """An instruction in the user's code that loads a tracked array.

    Attributes:
        guards: The guards of the arrays that the instruction may load.
        consumer: The index of the instruction that takes the array, its transpose or its slice. None if it is unknown.
        is_transposed: Whether the consumer takes `array.T`.
        is_sliced: Whether the consumer takes `array[...]`.
    """

    guards: Sequence[ArrayGuard]
    consumer: int | None
    is_transposed: bool = False
    is_sliced: bool = False


class ArrayReference(NamedTuple):
    """A tracked array that a variable or attribute holds, either directly (`item` is None) or inside a container."""

    guard: ArrayGuard
    item: ItemAccess | None


class CapturedArrays:
    """The captured arrays of one trace.

    Args:
        add_input: Makes an array an input of the program, and returns its tracer. With None, all arrays are constants.
        changing_ids: The ids of the arrays that are known to change in place.

    Attributes:
        guards: The guard of each array, by the id of the array.
    """

    def __init__(self, add_input: Callable[[ArrayGuard], Value] | None, changing_ids: Collection[int]) -> None:
        self.guards: dict[int, ArrayGuard] = {}
        self._add_input = add_input
        self._changing_ids = changing_ids
        self._inputs: dict[ArrayGuard, Value] = {}  # The tracers of the arrays that have become inputs.
        self._tracked: set[ArrayGuard] = set()
        self._references_by_name: dict[str, list[ArrayReference]] = {}
        # The loads that have run, but whose array has not yet been passed to wengert.
        self._unmatched_loads: list[tuple[FrameType, ArrayLoad]] = []

    def add(self, bindings: Bindings, breakpoints: Breakpoints | None, skips_large: bool) -> None:
        """Guard the arrays in `bindings` that have no guard yet. Without `breakpoints`, none of them is tracked."""
        for name, array in bindings.arrays:
            if id(array) in self.guards or (skips_large and array.nbytes >= LARGE_ARRAY_BYTES):
                continue
            guard = self.guards[id(array)] = ArrayGuard(name, array)
            is_worth_tracking = array.nbytes >= LARGE_ARRAY_BYTES or id(array) in self._changing_ids
            names = _trackable_names(bindings, array) if breakpoints is not None and is_worth_tracking else []
            if names:
                self._tracked.add(guard)
                for variable, item in names:
                    self._references_by_name.setdefault(variable, []).append(ArrayReference(guard, item))
            else:
                guard.take_snapshot()
        if breakpoints is not None:
            self.track_loads_in(bindings.codes, breakpoints)

    def track_loads_in(self, codes: Sequence[CodeType], breakpoints: Breakpoints) -> None:
        """Put a breakpoint on each instruction in `codes` that loads a tracked array."""
        for code, (variable, references) in product(codes, self._references_by_name.items()):
            for index in bytecode.loads(code, variable):
                load = _describe_load(code, index, references)
                if load is not None:
                    breakpoints.add(code, index, partial(self._on_load, load))

    @contextmanager
    def tracking_conversions(self) -> Iterator[None]:
        """While the function runs, match each load of a tracked array with the array's conversion to a tensor."""
        try:
            with capturing_numpy_arrays(self._on_conversion) if self._tracked and self._add_input else nullcontext():
                yield
        finally:
            # An array that was loaded but not converted went to other code, which may have read its contents.
            self.guard_contents([guard for _, load in self._unmatched_loads for guard in load.guards])
            self._unmatched_loads.clear()

    def _on_load(self, load: ArrayLoad, frame: FrameType) -> None:
        self._unmatched_loads.append((frame, load))
        for guard in load.guards:
            guard.take_snapshot()  # The code may be about to write to the array.

    def _on_conversion(self, array: np.ndarray) -> Value | None:
        """Return the tracer for an array that has been passed to wengert, or None if the array is to be a constant."""
        user_frame = next(callers())
        for position, (frame, load) in reversed(list(enumerate(self._unmatched_loads))):
            if frame is user_frame and load.consumer == bytecode.running_index(frame):
                if load.is_sliced and any(_is_view_of(array, guard.array) for guard in load.guards):
                    del self._unmatched_loads[position]
                    self.guards[id(array)] = ArrayGuard(load.guards[0].name, array)  # Only the slice is compared.
                    break
                for guard in () if load.is_sliced else load.guards:
                    if _is_same_array(array, guard.array, load.is_transposed) and self._can_be_input(guard):
                        del self._unmatched_loads[position]
                        value = self._input_for(guard)
                        return transpose(value, tuple(range(value.ndim))[::-1]) if load.is_transposed else value
        # No load matches. An array that is already an input can stay an input, and any other array is a constant.
        own_guard = self.guards.get(id(array))
        if own_guard is not None and not (own_guard in self._inputs and self._can_be_input(own_guard)):
            self.guard_contents([own_guard])
        return None if own_guard is None or own_guard not in self._tracked else self._inputs[own_guard]

    def _can_be_input(self, guard: ArrayGuard) -> bool:
        array = guard.array
        is_plain = type(array) is np.ndarray and array.flags.c_contiguous and array.dtype in dtypes.ALL
        return is_plain and guard in self._tracked and guard.holds()

    def _input_for(self, guard: ArrayGuard) -> Value:
        assert self._add_input is not None
        if guard not in self._inputs:
            self._inputs[guard] = self._add_input(guard)
        return self._inputs[guard]

    def guard_contents(self, guards: Collection[ArrayGuard] | None = None) -> None:
        """Stop tracking these arrays, by default all, and guard their contents, because the trace depends on them."""
        for guard in list(self._tracked if guards is None else guards):
            self._tracked.discard(guard)
            guard.take_snapshot()

    def finish(self, is_cached: bool) -> None:
        """Release the trace's frame, and the snapshots that no later call has to compare."""
        for guard in self._tracked if is_cached else ():
            guard.snapshot = None
        self._add_input, self._inputs = None, {}


def _trackable_names(bindings: Bindings, array: np.ndarray) -> list[tuple[str, ItemAccess | None]]:
    """Return the variables and attributes that hold `array`, or that hold a container with `array` as an item.

    Return an empty list if the code can also reach the array in another way, because no breakpoint would see that.
    """
    names: list[tuple[str, ItemAccess | None]] = []
    for access in bindings.accesses[id(array)]:
        item = access if isinstance(access, ItemAccess) else None
        for name in [access] if item is None else bindings.accesses[item.container_id]:
            if not isinstance(name, str):
                return []
            names.append((name, item))
    return names


def _describe_load(code: CodeType, index: int, references: Sequence[ArrayReference]) -> ArrayLoad | None:
    """Describe the load at `index` of a name with these `references`. Return None if it reads no array's contents."""
    instructions, guards = bytecode.instructions(code), [x.guard for x in references]
    if any(x.item for x in references):  # The name holds a container, so the array is the result of a subscript.
        subscript = bytecode.consumer(instructions, index)
        is_item = subscript is not None and instructions[subscript].opname == "BINARY_SUBSCR"
        if subscript is None or not (is_item and all(x.item for x in references)):
            return ArrayLoad(guards, None)
        # If the key is a string literal, as in `data["x"]`, only the array under that key is loaded.
        if subscript == index + 2 and isinstance(key := instructions[index + 1].argument, str):
            is_constant = instructions[index + 1].opname in bytecode.CONSTANT_LOADS
            guards = [x.guard for x in references if x.item and (x.item.key == key or not is_constant)]
        index = subscript
    attribute = bytecode.attribute_taken(instructions, index)
    # In `len(array)`, the load lies between the load of `len` and the call.
    is_length = instructions[index - 1].argument == "len" and instructions[index + 1].opname == "CALL"
    if attribute in _METADATA_ATTRIBUTES or is_length or not guards:
        return None
    is_transposed = attribute == "T"
    consumer = bytecode.consumer(instructions, index + 1 if is_transposed else index)
    # A subscript directly after the load uses the array as the index. A later subscript slices the array.
    if consumer and consumer > index + 1 and attribute is None and bytecode.is_subscript(instructions[consumer]):
        return ArrayLoad(guards, bytecode.consumer(instructions, consumer), is_sliced=True)
    return ArrayLoad(guards, consumer, is_transposed)


def _is_view_of(part: np.ndarray, array: np.ndarray) -> bool:
    return part is not array and np.may_share_memory(part, array)


def _is_same_array(candidate: np.ndarray, array: np.ndarray, is_transposed: bool) -> bool:
    """Return whether `candidate` is `array`, or with `is_transposed` whether it is `array.T`."""
    return candidate.__array_interface__ == array.T.__array_interface__ if is_transposed else candidate is array
