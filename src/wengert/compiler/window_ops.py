"""Pairs the ops that read a part of an array with the ops that write the same part."""

from collections.abc import Sequence

from wengert.core.op import Op, Operation
from wengert.core.values import Value
from wengert.ops.dynamic_slicing import DynamicSlice, DynamicUpdate, ShiftedWindow
from wengert.ops.gathering import Gather, Scatter, ScatterAdd
from wengert.ops.slicing import Slice, Update

# A read takes the array and then any indices. A write takes the array, the new part and then the indices.
READS = Slice | DynamicSlice | Gather
WRITES = Update | DynamicUpdate | Scatter


def read_for(write: Operation) -> Op:
    """Return the op that reads the elements that `write` changes."""
    if isinstance(write, Update):
        return Slice(write.window)
    if isinstance(write, DynamicUpdate):
        return DynamicSlice(write.window, write.axes)
    assert isinstance(write, Scatter)
    return Gather(write.count)


def write_for(read: Operation) -> Op:
    """Return the op that overwrites the elements that `read` takes."""
    if isinstance(read, Slice):
        return Update(read.window)
    if isinstance(read, DynamicSlice):
        return DynamicUpdate(read.window, read.axes)
    assert isinstance(read, Gather)
    return Scatter(read.count)


def add_at(read: Op, total: Value, part: Value, indices: Sequence[Value]) -> Value:
    """Return `total` with `part` added to the elements that `read` takes. For bools, adding is a logical or."""
    if isinstance(read, Gather):  # An index may repeat.
        return ScatterAdd(read.count)(total, part, *indices)
    assert isinstance(read, Slice | DynamicSlice)
    return (ShiftedWindow(read.window) if isinstance(read, Slice) else read.shifted_by(indices)).add(total, part)
