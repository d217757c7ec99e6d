"""`Broadcast` and `Sum`, which are each other's transpose, and the base class of the reductions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wengert.core.dtypes import accumulation_dtype, is_half
from wengert.core.eager_kernels import MIN_KERNEL_SIZE, eager_kernels
from wengert.core.op import Op
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import provably_equal
from wengert.core.values import ArrayType, Value
from wengert.ops.linear import Linear
from wengert.ops.shaping import pad_batch, reshape

# Up to this many elements, a copy is faster than a broadcast view, and a sequential sum has little rounding error.
_SMALL_SIZE = 256


@dataclass(slots=True, unsafe_hash=True)
class Broadcast(Linear):
    """Broadcasts its operand to `shape`, by NumPy's rules."""

    shape: Shape
    may_hold_sizes = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        if math.prod(self.shape) > _SMALL_SIZE:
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
    """The base class of ops that reduce one operand over some of its axes.

    Attributes:
        axes: The axes to reduce, non-negative and in ascending order.
        keepdims: Whether the reduced axes stay in the result, with size 1.
        combine: The scalar opcode that combines two elements, such as "add". Subclasses set it.
    """

    axes: tuple[int, ...]
    keepdims: bool = False
    combine = ""

    def describe(self) -> str:
        return f"{self.name}{list(self.axes)}"

    def keepdims_shape(self, shape: Shape) -> Shape:
        """Return `shape` with each reduced axis set to size 1."""
        return tuple([1 if axis in self.axes else size for axis, size in enumerate(shape)])

    def count(self, shape: Shape) -> int:
        """Return how many elements of an operand of `shape` go into each element of the result."""
        return math.prod([shape[axis] for axis in self.axes])

    def try_kernel(self, x: np.ndarray) -> np.ndarray | None:
        """Reduce `x` with a compiled kernel, or return None if no kernel supports its layout and dtype."""
        result = eager_kernels().reduce(self.combine, x, self.axes)
        return None if result is None else result.reshape(self.infer(ArrayType(x.shape, x.dtype)).shape)

    def infer(self, *args: ArrayType) -> ArrayType:
        ((shape, dtype),) = args
        reduced_shape = tuple(size for axis, size in enumerate(shape) if axis not in self.axes)
        return ArrayType(self.keepdims_shape(shape) if self.keepdims else reduced_shape, dtype)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))(*args)


class Sum(Reduction, Linear):
    """The sum over `axes`. On bools it is a logical or."""

    __slots__ = ()
    combine = "add"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        if x.size >= MIN_KERNEL_SIZE and (result := self.try_kernel(x)) is not None:
            return result
        # NumPy sums pairwise only along contiguous memory. Otherwise it adds terms one by one, and a float32 total
        # stops growing once it dwarfs the terms, so such sums accumulate in a wider dtype.
        is_long = x.size > _SMALL_SIZE and self.count(x.shape) > _SMALL_SIZE
        is_sequential = is_long and not (x.flags.c_contiguous and self.axes[0] == x.ndim - len(self.axes))
        if is_sequential or is_half(x.dtype):
            return np.asarray(x.sum(self.axes, accumulation_dtype(x.dtype), keepdims=self.keepdims), x.dtype)
        total: np.ndarray = x.sum(self.axes, x.dtype, keepdims=self.keepdims)
        return total

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return broadcast(reshape(g, self.keepdims_shape(shape)) if g.shape else g, shape)


def broadcast(x: Value, shape: Shape) -> Value:
    return x if provably_equal(x.shape, shape) else Broadcast(shape)(x)


def unbroadcast(x: Value, shape: Shape) -> Value:
    """Undo a broadcast from `shape` to `x.shape` by summing `x` over the broadcast axes."""
    if provably_equal(x.shape, shape):
        return x
    new_axes = x.ndim - len(shape)
    kept_sizes = enumerate(zip(x.shape[new_axes:], shape, strict=True), new_axes)
    axes = (*range(new_axes), *[axis for axis, (size, target) in kept_sizes if _is_stretched(target, size)])
    total = Sum(axes, keepdims=len(axes) > new_axes)(x) if axes else x
    return reshape(total, total.shape[total.ndim - len(shape) :]) if total.ndim > len(shape) else total


def _is_stretched(old_size: int, new_size: int) -> bool:
    """Return whether a broadcast may have stretched an axis. The test adds no guard on symbolic sizes."""
    return provably_equal(old_size, 1) and not provably_equal(new_size, 1)


def broadcast_batch_axis(args: Sequence[Value], batched: Sequence[bool]) -> list[Value]:
    """Return `args` with a leading batch axis on each, broadcasting those that are not `batched`."""
    size = args[batched.index(True)].shape[0]
    return [x if is_batch else broadcast(x, (size, *x.shape)) for x, is_batch in zip(args, batched, strict=True)]
