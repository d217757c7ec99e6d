"""Ops that produce indices: `ArgSort`, and `Iota`, which is JAX's `iota`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import float32, int32, int64
from wengert.core.op import Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import broadcast

_MIN_PACKED_SORT = 1024  # from this length on, it pays to pack each float32 with its index and sort those


class ArgSort(Op):
    """The int64 indices that sort the last axis. The sort is stable, and puts NaN last."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        if x.dtype != float32 or not _MIN_PACKED_SORT <= x.shape[-1] < 2**32:
            return np.asarray(x.argsort(stable=True), int64)
        # NumPy's stable sort is not vectorized. With the index in the low 32 bits all keys differ, so any sort will do.
        bits = (x + 0).view(int32)  # adding 0 turns -0.0 into 0.0
        ordered_bits = bits ^ ((bits >> 31) & (2**31 - 1))  # integers in the same order as the floats
        keys = np.where(np.isnan(x), 2**31 - 1, ordered_bits).astype(int64)
        packed = (keys << 32) | np.arange(x.shape[-1])
        return np.asarray(np.sort(packed) & (2**32 - 1))

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(args[0].shape, int64)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


argsort = ArgSort()


@dataclass(slots=True, unsafe_hash=True)
class Iota(Op):
    """The int64 array `arange(prod(shape)).reshape(shape)`.

    The values of its one operand are ignored. If the operand is a tracer, the op becomes part of that trace, so
    compiled code computes the numbers instead of storing them as a constant.
    """

    shape: Shape
    may_hold_sizes = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.arange(self.infer().size, dtype=int64).reshape(self.shape)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(self.shape, int64)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return broadcast(self(*args), (args[0].shape[0], *self.shape))


def iota(shape: Shape) -> Value:
    """Return `arange(prod(shape)).reshape(shape)` as int64, also if `shape` is symbolic."""
    return Iota(shape)(np.zeros((), int64))
