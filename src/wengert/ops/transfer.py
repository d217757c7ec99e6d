"""Moving an array to another device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from wengert.core.devices import Device, device_of
from wengert.core.op import bind
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops.linear import Linear


@dataclass(slots=True, unsafe_hash=True)
class Transfer(Linear):
    source: Device
    target: Device

    def __call__(self, *args: Value) -> Value:
        return move(args[0], self.target)

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return cast("np.ndarray", self.target._upload(np.asarray(args[0])))

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return move(g, self.source)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


def move(x: Value, target: Device | None) -> Value:
    """A traced value stays as it is."""
    source = device_of(x)
    return x if source is None or target is None or source is target else bind(Transfer(source, target), (x,))
