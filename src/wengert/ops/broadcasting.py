"""Broadcast and sum, each the transpose of the other, and what all reductions share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wengert.core.backend import LARGE, kernels
from wengert.core.dtypes import accumulation_dtype, is_half
from wengert.core.op import Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops.linear import Linear
from wengert.ops.shaping import pad_batch, reshape

_FEW = 256  # elements: so few are copied faster than viewed, and summed one by one with little rounding


@dataclass(slots=True, unsafe_hash=True)
class Broadcast(Linear):
    shape: Shape

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        if math.prod(self.shape) > _FEW:
            return np.broadcast_to(x, self.shape)
        result = np.empty(self.shape, x.dtype)
        result[...] = x
        return result

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(self.shape, args[0].dtype)

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return unbroadcast(g, shape)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        (x,) = args
        return broadcast(pad_batch(x, len(self.shape)), (x.shape[0], *self.shape))


@dataclass(slots=True, unsafe_hash=True)
class Reduction(Op):
    """Folds `axes`, which are in order, with the scalar opcode `combine`."""

    axes: tuple[int, ...]
    keepdims: bool = False
    combine = ""

    def describe(self) -> str:
        return f"{self.name}{list(self.axes)}"

    def kept_shape(self, shape: Shape) -> Shape:
        return tuple([1 if axis in self.axes else size for axis, size in enumerate(shape)])

    def count(self, shape: Shape) -> int:
        return math.prod([shape[axis] for axis in self.axes])

    def in_kernel(self, x: np.ndarray) -> np.ndarray | None:
        result = kernels().fold(self.combine, x, self.axes)
        return None if result is None else result.reshape(self.infer(ArrayType(x.shape, x.dtype)).shape)

    def infer(self, *args: ArrayType) -> ArrayType:
        ((shape, dtype),) = args
        dropped = tuple(size for axis, size in enumerate(shape) if axis not in self.axes)
        return ArrayType(self.kept_shape(shape) if self.keepdims else dropped, dtype)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))(*args)


class Sum(Reduction, Linear):
    __slots__ = ()
    combine = "add"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        if x.size >= LARGE and (result := self.in_kernel(x)) is not None:
            return result
        # NumPy sums pairwise only along contiguous memory. Elsewhere a narrow total would stop growing.
        is_long = x.size > _FEW and self.count(x.shape) > _FEW
        is_naive = is_long and not (x.flags.c_contiguous and self.axes[0] == x.ndim - len(self.axes))
        if is_naive or is_half(x.dtype):
            return np.asarray(x.sum(self.axes, accumulation_dtype(x.dtype), keepdims=self.keepdims), x.dtype)
        total: np.ndarray = x.sum(self.axes, x.dtype, keepdims=self.keepdims)
        return total

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return broadcast(reshape(g, self.kept_shape(shape)) if g.shape else g, shape)


def broadcast(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else Broadcast(shape)(x)


def unbroadcast(x: Value, shape: Shape) -> Value:
    """Sum over the axes along which an array of `shape` would be repeated to match `x`."""
    if x.shape == shape:
        return x
    extra = x.ndim - len(shape)
    axes = tuple([i for i, size in enumerate(x.shape) if i < extra or (shape[i - extra] == 1 and size != 1)])
    total = Sum(axes, keepdims=len(axes) > extra)(x) if axes else x
    return reshape(total, total.shape[total.ndim - len(shape) :]) if total.ndim > len(shape) else total


def as_batches(args: Sequence[Value], batched: Sequence[bool]) -> list[Value]:
    """Every argument as a batch, those that were not repeated."""
    size = args[batched.index(True)].shape[0]
    return [x if is_batch else broadcast(x, (size, *x.shape)) for x, is_batch in zip(args, batched, strict=True)]
