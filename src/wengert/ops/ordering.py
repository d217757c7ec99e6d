"""The order of elements, and their positions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import int64
from wengert.core.op import Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import broadcast


class ArgSort(Op):
    """The positions that sort the last axis. Equal elements keep their order, and NaN comes last."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(args[0].argsort(stable=True), int64)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(args[0].shape, int64)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


argsort = ArgSort()


@dataclass(slots=True, unsafe_hash=True)
class Count(Op):
    """0, 1, 2 and so on in `shape`. The argument only takes the op to its level, where it costs no memory."""

    shape: Shape

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.arange(self.infer().size, dtype=int64).reshape(self.shape)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(self.shape, int64)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return broadcast(self(*args), (args[0].shape[0], *self.shape))
