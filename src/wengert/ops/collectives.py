"""Ops across the lanes of a named axis."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import Sum, broadcast
from wengert.ops.elementwise import multiply
from wengert.ops.linear import Linear


@dataclass(slots=True, unsafe_hash=True)
class PSum(Linear):
    """The sum over the `size` lanes of an axis, in every lane. It is its own transpose."""

    axis_name: Hashable
    size: int

    def describe(self) -> str:
        return f"psum[{self.axis_name!r}]"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(self.expand(*args))

    def expand(self, *args: Value) -> Value:
        """What gets past the axis's level is the same in every lane."""
        return multiply(args[0], self.size)

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return self(g)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)

    def across(self, lanes: Value) -> Value:
        """The op on the batch that holds its own axis."""
        return broadcast(Sum((0,), keepdims=True)(lanes), lanes.shape)
