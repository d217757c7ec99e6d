"""The ops that move an array to another device, shard it over a mesh of devices, or gather it from a mesh.

An array on a mesh is a `DeviceArray` whose shape is that of one shard, and whose memory is a tuple with the shard of
each member device. `Shard` and `Unshard` are each other's transposes.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from wengert.core.devices import CPU, Device, DeviceArray, device_of
from wengert.core.op import bind
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value, type_of
from wengert.ops.linear import Linear, zeros_like
from wengert.ops.shaping import moveaxis
from wengert.ops.slicing import Assemble, Slice, Window, full_window


@dataclass(slots=True, unsafe_hash=True)
class Transfer(Linear):
    """Copies an array from one device to another."""

    source: Device
    target: Device

    def perform(self, x: Value) -> Value:
        """Like `evaluate`, but `x` and the result may also be device arrays."""
        return self.target._receive(x)

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return cast("np.ndarray", self.perform(args[0]))

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return move(g, self.source)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        # The batch axis goes last for the transfer, so that the sharded axes keep their numbers.
        last = args[0].ndim - 1
        return moveaxis(self(moveaxis(args[0], 0, last)), last, 0)


class Replication(enum.Enum):
    """How an array is laid out along a mesh axis over which it is not sharded."""

    ALL = enum.auto()  # `Shard` gives each device a copy. `Unshard`, its transpose, sums over the devices.
    FIRST = enum.auto()  # `Shard` gives the first device the array and the others zeros. `Unshard` reads the first.


# The sharding of an array: for each mesh axis, the array axis that is sharded over it, or else a `Replication`.
Sharding = tuple[int | Replication, ...]


def _shard_windows(mesh: Device, sharding: Sharding, shape: Shape) -> Iterator[Window | None]:
    """Yield each member device's slice of an array of `shape`, or None for a device that holds only zeros."""
    for coordinates in np.ndindex(mesh._sizes):
        window = list(full_window(shape))
        holds_zeros = False
        for axis, position, count in zip(sharding, coordinates, mesh._sizes, strict=True):
            if isinstance(axis, int):
                window[axis] = range(position * shape[axis] // count, (position + 1) * shape[axis] // count)
            elif axis is Replication.FIRST and position > 0:
                holds_zeros = True
        yield None if holds_zeros else tuple(window)


def _global_shape(x: DeviceArray, sharding: Sharding) -> Shape:
    """Return the shape of the whole array, given `x` on a mesh, which has the shape of one shard."""
    shard_counts = dict(zip(sharding, x.device._sizes, strict=True))
    return tuple(size * shard_counts.get(axis, 1) for axis, size in enumerate(x.shape))


def shards_of(x: Value) -> tuple[DeviceArray, ...]:
    """Return the shard on each member device of an array that is on a mesh."""
    assert isinstance(x, DeviceArray)
    return cast("tuple[DeviceArray, ...]", x.memory)


def _gather_shards(x: DeviceArray, sharding: Sharding, target: Device) -> Value:
    """Assemble the shards of `x`, which is on a mesh, into one array on `target`. Overlapping shards are summed."""
    shape = _global_shape(x, sharding)
    windows, shards = [], []
    for window, shard in zip(_shard_windows(x.device, sharding, shape), shards_of(x), strict=True):
        if window is not None:
            windows.append(window)
            shards.append(target._receive(shard))
    if len(shards) == 1:
        return shards[0]
    return Assemble(shape, tuple(windows), tiles=Replication.ALL not in sharding)(*shards)


class ShardedArray(DeviceArray):
    """A lazy result of `Unshard`, whose shards are still on the mesh.

    Its device is the mesh's first member, and the shards are gathered there only when an op reads `memory`. So a result
    of `pmap` that is passed to the next `pmap` with the same sharding is never copied.

    Attributes:
        copies: The array on the mesh, followed by the gathered array once that exists.
        sharding: The layout of the array on the mesh.
    """

    __slots__ = ("copies", "sharding")

    def __init__(self, on_mesh: DeviceArray, sharding: Sharding) -> None:
        self.copies = [on_mesh]
        self.sharding = sharding
        super().__init__(on_mesh.device._members[0], None, ArrayType(_global_shape(on_mesh, sharding), on_mesh.dtype))
        del self.memory  # An empty slot sends reads to `__getattr__`.

    @property
    def shards(self) -> tuple[DeviceArray, ...]:
        """The shard on each member device."""
        return shards_of(self.copies[0])

    def lower(self) -> Value:
        return _gather_shards(self.copies[0], self.sharding, CPU)

    def __getattr__(self, name: str) -> object:
        if name != "memory":
            raise AttributeError(name)
        if all(axis is Replication.FIRST for axis in self.sharding):
            return self.shards[0].memory
        if len(self.copies) == 1:
            self.copies.append(cast("DeviceArray", _gather_shards(self.copies[0], self.sharding, self.device)))
        return self.copies[1].memory


# The reference count that `sys.getrefcount` reports for an object to which only one container refers.
_REFCOUNT_PROBE = [object()]
_UNSHARED_REFCOUNT = sys.getrefcount(_REFCOUNT_PROBE[0])


def owns_memory(x: DeviceArray) -> bool:
    """Return whether no other array refers to the memory of `x`, so that the memory may be donated."""
    if isinstance(x, ShardedArray):
        return _are_unshared(x.copies)
    if sys.getrefcount(x.memory) != _UNSHARED_REFCOUNT:
        return False
    return not x.device._members or _are_unshared(shards_of(x))


def _are_unshared(arrays: Sequence[DeviceArray]) -> bool:
    # The loop is over indices, because a loop variable would add a reference to each array.
    return all(sys.getrefcount(arrays[n]) == _UNSHARED_REFCOUNT and owns_memory(arrays[n]) for n in range(len(arrays)))


@dataclass(slots=True, unsafe_hash=True)
class Shard(Transfer):
    """Distributes an array over the mesh `target`."""

    sharding: Sharding

    def perform(self, x: Value) -> Value:
        mesh = self.target
        if isinstance(x, ShardedArray) and x.copies[0].device is mesh:
            # `Unshard` uses `FIRST` only along a mesh axis on which all shards are equal, so they also fit `ALL`.
            current = tuple(Replication.ALL if axis is Replication.FIRST else axis for axis in x.sharding)
            if current == self.sharding:
                return x.copies[0]
        windows = list(_shard_windows(mesh, self.sharding, x.shape))
        slices = {
            window: x if window == full_window(x.shape) else Slice(window)(x)
            for window in windows
            if window is not None
        }
        zeros = zeros_like(next(iter(slices.values())))
        shards = [
            device._receive(zeros if window is None else slices[window])
            for device, window in zip(mesh._members, windows, strict=True)
        ]
        return DeviceArray(mesh, tuple(shards), type_of(zeros))

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return Unshard(self.target, self.source, self.sharding)(g)


@dataclass(slots=True, unsafe_hash=True)
class Unshard(Transfer):
    """Gathers an array from the mesh `source` onto one device."""

    sharding: Sharding

    def perform(self, x: Value) -> Value:
        on_mesh = cast("DeviceArray", x if isinstance(x, DeviceArray) else self.source._upload(np.asarray(x)))
        if self.target is self.source._members[0] and Replication.ALL not in self.sharding:
            return ShardedArray(on_mesh, self.sharding)
        return _gather_shards(on_mesh, self.sharding, self.target)

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return Shard(self.target, self.source, self.sharding)(g)


def move(x: Value, target: Device | None) -> Value:
    """Return `x` on `target`, differentiably. A value that is being traced has no device, and is returned unchanged.

    Moving to a mesh replicates `x`. A value that is moved from a mesh must be the same on all of the mesh's devices.
    """
    source = device_of(x)
    if source is None or target is None or source is target:
        return x
    if source._members:
        take_first = Unshard(source, source._primary, (Replication.FIRST,) * len(source._sizes))
        return move(take_first(x), target)
    op = Shard(source, target, (Replication.ALL,) * len(target._sizes)) if target._members else Transfer(source, target)
    return bind(op, (x,))
