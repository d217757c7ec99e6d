"""The order of elements, and their positions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import float32, int32, int64
from wengert.core.op import Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import broadcast

_LONG = 1024


class ArgSort(Op):
    """The positions that sort the last axis. Equal elements keep their order, and NaN comes last."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        if x.dtype != float32 or not _LONG <= x.shape[-1] < 2**32:
            return np.asarray(x.argsort(stable=True), int64)
        # NumPy's stable sort is not vectorised. Keys that end in their position need no stable one.
        bits = (x + 0).view(int32)
        keys = np.where(np.isnan(x), 2**31 - 1, bits ^ (bits >> 31 & 2**31 - 1)).astype(int64)
        return np.asarray(np.sort(keys << 32 | np.arange(x.shape[-1])) & 2**32 - 1)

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
