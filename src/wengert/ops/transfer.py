"""Moving an array to another device, or to and from a mesh of several."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import cast

import numpy as np

from wengert.core.devices import Device, Placed, Sharded, device_of
from wengert.core.op import bind
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value, type_of
from wengert.ops.linear import Linear
from wengert.ops.shaping import moveaxis


def _on_host(x: Value) -> np.ndarray:
    return np.asarray(x.lower() if isinstance(x, Placed) else x)


@dataclass(slots=True, unsafe_hash=True)
class Transfer(Linear):
    source: Device
    target: Device

    def perform(self, x: Value) -> Value:
        """On an array of the host or of a device."""
        return self.target._upload(_on_host(x))

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return cast("np.ndarray", self.perform(args[0]))

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return move(g, self.source)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        last = args[0].ndim - 1
        return moveaxis(self(moveaxis(args[0], 0, last)), last, 0)


class Way(enum.Enum):
    """What the devices of a mesh hold of an array that is spread, and so what is collected of theirs."""

    ROWS = enum.auto()
    ALL = enum.auto()  # each a copy; collecting sums them
    FIRST = enum.auto()  # and the others zeros


@dataclass(slots=True, unsafe_hash=True)
class Spread(Transfer):
    way: Way

    def perform(self, x: Value) -> Value:
        members, is_cut = self.target._members, self.way is Way.ROWS
        if isinstance(x, Sharded) and x.mesh is self.target and x.is_cut == is_cut and self.way is not Way.FIRST:
            return Placed(self.target, x.parts, type_of(x.parts[0]))
        array = _on_host(x)
        others = array if self.way is Way.ALL else np.zeros_like(array)
        pieces = np.split(array, len(members)) if is_cut else [array, *[others] * (len(members) - 1)]
        parts = tuple(device._upload(piece) for device, piece in zip(members, pieces, strict=True))
        return Placed(self.target, parts, type_of(parts[0]))

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return Collect(self.target, self.source, self.way)(g)


@dataclass(slots=True, unsafe_hash=True)
class Collect(Transfer):
    way: Way

    def perform(self, x: Value) -> Value:
        spread = x if isinstance(x, Placed) else self.source._upload(_on_host(x))
        given = cast("tuple[Placed, ...]", cast("Placed", spread).memory)
        parts = tuple(Placed(part.device, part.memory, type_of(x)) for part in given)  # a reshape leaves them alone
        if self.way is Way.ALL:
            return self.target._upload(np.asarray(reduce(np.add, map(_on_host, parts))))
        whole = Sharded(self.source, parts, is_cut=self.way is Way.ROWS)
        return whole if whole.device is self.target else self.target._upload(_on_host(whole))

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return Spread(self.target, self.source, self.way)(g)


def move(x: Value, target: Device | None) -> Value:
    """A traced value stays as it is. One on a mesh must be the same on all its devices."""
    source = device_of(x)
    if source is None or target is None or source is target:
        return x
    if source._members:
        return Collect(source, target, Way.FIRST)(x)
    return bind(Spread(source, target, Way.ALL) if target._members else Transfer(source, target), (x,))
