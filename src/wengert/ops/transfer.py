"""Moving an array to another device, or to and from a mesh of several."""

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
    source: Device
    target: Device

    def perform(self, x: Value) -> Value:
        """On an array of the host or of a device."""
        return self.target._receive(x)

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return cast("np.ndarray", self.perform(args[0]))

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return move(g, self.source)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        last = args[0].ndim - 1
        return moveaxis(self(moveaxis(args[0], 0, last)), last, 0)


class Replication(enum.Enum):
    """What the devices along an axis of a mesh hold of an array that is not cut there."""

    ALL = enum.auto()  # each a copy; collecting sums them
    FIRST = enum.auto()  # and the others zeros


# For each axis of a mesh, the array's axis that is cut along it, or the way in which none is.
Ways = tuple[int | Replication, ...]


def _windows(mesh: Device, ways: Ways, shape: Shape) -> Iterator[Window | None]:
    """For each device its part of an array of `shape`, or None if it has none."""
    for seat in np.ndindex(mesh._sizes):
        window = list(full_window(shape))
        for way, position, count in zip(ways, seat, mesh._sizes, strict=True):
            if isinstance(way, int):
                window[way] = range(position * shape[way] // count, (position + 1) * shape[way] // count)
        yield None if any(n and way is Replication.FIRST for way, n in zip(ways, seat, strict=True)) else tuple(window)


def _whole_shape(x: DeviceArray, ways: Ways) -> Shape:
    counts = dict(zip(ways, x.device._sizes, strict=True))
    return tuple(size * counts.get(axis, 1) for axis, size in enumerate(x.shape))


def shards_of(x: Value) -> tuple[DeviceArray, ...]:
    """Return the part on each member device of an array that is on a mesh."""
    assert isinstance(x, DeviceArray)
    return cast("tuple[DeviceArray, ...]", x.memory)


def _joined(x: DeviceArray, ways: Ways, target: Device) -> Value:
    shape = _whole_shape(x, ways)
    pairs = zip(_windows(x.device, ways, shape), shards_of(x), strict=True)
    windows, parts = zip(
        *[(window, target._receive(part)) for window, part in pairs if window is not None], strict=True
    )
    return parts[0] if len(parts) == 1 else Assemble(shape, windows, tiles=Replication.ALL not in ways)(*parts)


class Sharded(DeviceArray):
    """An array that came from a mesh, and whose parts are still there.

    It counts as lying on the first device, and is brought together there when an op needs it.
    """

    __slots__ = ("forms", "ways")

    def __init__(self, spread: DeviceArray, ways: Ways) -> None:
        self.forms, self.ways = [spread], ways  # on the mesh, and then perhaps in one piece
        super().__init__(spread.device._members[0], None, ArrayType(_whole_shape(spread, ways), spread.dtype))
        del self.memory

    @property
    def parts(self) -> tuple[DeviceArray, ...]:
        return shards_of(self.forms[0])

    def lower(self) -> Value:
        return _joined(self.forms[0], self.ways, CPU)

    def __getattr__(self, name: str) -> object:
        if name != "memory":
            raise AttributeError(name)
        if all(way is Replication.FIRST for way in self.ways):
            return self.parts[0].memory
        if len(self.forms) == 1:
            self.forms.append(cast("DeviceArray", _joined(self.forms[0], self.ways, self.device)))
        return self.forms[1].memory


_PROBE = [object()]
_ALONE = sys.getrefcount(_PROBE[0])  # the count of what one container holds


def owns_memory(x: DeviceArray) -> bool:
    """Whether no other array shows the memory of `x`."""

    def are_private(xs: Sequence[DeviceArray]) -> bool:
        return all(sys.getrefcount(xs[n]) == _ALONE and owns_memory(xs[n]) for n in range(len(xs)))

    if isinstance(x, Sharded):
        return are_private(x.forms)
    return sys.getrefcount(x.memory) == _ALONE and (not x.device._members or are_private(shards_of(x)))


@dataclass(slots=True, unsafe_hash=True)
class Shard(Transfer):
    ways: Ways

    def perform(self, x: Value) -> Value:
        mesh, copies = (
            self.target,
            tuple(Replication.ALL if way is Replication.FIRST else way for way in getattr(x, "ways", ())),
        )
        if isinstance(x, Sharded) and x.forms[0].device is mesh and copies == self.ways:
            return x.forms[0]
        windows = list(_windows(mesh, self.ways, x.shape))
        pieces = {
            window: x if window == full_window(x.shape) else Slice(window)(x)
            for window in windows
            if window is not None
        }
        blank = zeros_like(next(iter(pieces.values())))
        parts = [
            device._receive(blank if window is None else pieces[window])
            for device, window in zip(mesh._members, windows, strict=True)
        ]
        return DeviceArray(mesh, tuple(parts), type_of(blank))

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return Unshard(self.target, self.source, self.ways)(g)


@dataclass(slots=True, unsafe_hash=True)
class Unshard(Transfer):
    ways: Ways

    def perform(self, x: Value) -> Value:
        spread = cast("DeviceArray", x if isinstance(x, DeviceArray) else self.source._upload(np.asarray(x)))
        if self.target is self.source._members[0] and Replication.ALL not in self.ways:
            return Sharded(spread, self.ways)
        return _joined(spread, self.ways, self.target)

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return Shard(self.target, self.source, self.ways)(g)


def move(x: Value, target: Device | None) -> Value:
    """A traced value stays as it is. One on a mesh must be the same on all its devices."""
    source = device_of(x)
    if source is None or target is None or source is target:
        return x
    if source._members:
        return move(Unshard(source, source._primary, (Replication.FIRST,) * len(source._sizes))(x), target)
    op = Shard(source, target, (Replication.ALL,) * len(target._sizes)) if target._members else Transfer(source, target)
    return bind(op, (x,))
