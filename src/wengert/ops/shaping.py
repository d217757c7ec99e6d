"""`Reshape` and `Transpose`, and helpers that compute shapes and permutations for them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.shapes import Shape, as_axes, as_ints
from wengert.core.sizes.numbers import provably_equal
from wengert.core.values import ArrayType, Value
from wengert.ops.linear import Linear


@dataclass(slots=True, unsafe_hash=True)
class Reshape(Linear):
    """Gives the elements of its operand, in row-major order, the new `shape`, which has no -1."""

    shape: Shape
    makes_view = True
    may_hold_sizes = True  # An empty NumPy array can be reshaped to `(0, n)` for a symbolic `n`.

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return args[0].reshape(self.shape)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(self.shape, args[0].dtype)

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return reshape(g, shape)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        (x,) = args
        return reshape(x, (x.shape[0], *self.shape))


@dataclass(slots=True, unsafe_hash=True)
class Transpose(Linear):
    """Permutes the axes of its operand: axis `i` of the result is axis `axes[i]` of the operand."""

    axes: tuple[int, ...]
    makes_view = True

    def describe(self) -> str:
        return f"transpose{list(self.axes)}"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return args[0].transpose(self.axes)

    def infer(self, *args: ArrayType) -> ArrayType:
        (x,) = args
        return ArrayType(tuple(x.shape[axis] for axis in self.axes), x.dtype)

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return transpose(g, inverse_permutation(self.axes))

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return transpose(args[0], (0, *[axis + 1 for axis in self.axes]))


def reshape(x: Value, shape: Shape) -> Value:
    return x if provably_equal(x.shape, shape) else Reshape(shape)(x)


def transpose(x: Value, axes: tuple[int, ...]) -> Value:
    return x if axes == tuple(range(len(axes))) else Transpose(axes)(x)


def inverse_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    """Return the permutation that undoes `axes`."""
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def swap_last(x: Value) -> Value:
    """Swap the last two axes of `x`."""
    n = x.ndim
    return Transpose((*range(n - 2), n - 1, n - 2))(x)


def moveaxis_permutation(ndim: int, sources: Sequence[int], destinations: Sequence[int]) -> tuple[int, ...]:
    """Return the permutation that moves each source axis to its destination and keeps the other axes in order."""
    order = [axis for axis in range(ndim) if axis not in sources]
    for destination, source in sorted(zip(destinations, sources, strict=True)):
        order.insert(destination, source)
    return tuple(order)


def permutation_to_end(ndim: int, axes: Sequence[int]) -> tuple[int, ...]:
    """Return the permutation that moves `axes` to the end."""
    return moveaxis_permutation(ndim, axes, range(ndim - len(axes), ndim))


def moveaxis(x: Value, source: int, destination: int) -> Value:
    return transpose(x, moveaxis_permutation(x.ndim, [source], [destination]))


def pad_batch(x: Value, ndim: int) -> Value:
    """Insert axes of size 1 after the batch axis, until each batch element has `ndim` axes.

    The batch then broadcasts against other operands as a single batch element would.
    """
    return reshape(x, (x.shape[0], *[1] * (ndim + 1 - x.ndim), *x.shape[1:]))


def as_permutation(axes: object, ndim: int, caller: str) -> tuple[int, ...]:
    """Return the user's `axes` as non-negative integers, or raise unless they are a permutation of `ndim` axes."""
    order = as_axes(axes, ndim, caller, "axes")
    if len(order) != ndim:
        raise ValueError(f"{caller}: axes {axes} must name each of the {ndim} axes once")
    return order


def squeezed_shape(shape: Shape, axis: object) -> Shape:
    """Return `shape` without the axes in `axis`, or without all axes of size 1 if `axis` is None."""
    axes = [i for i, size in enumerate(shape) if size == 1] if axis is None else as_axes(axis, len(shape), "squeeze")
    if any(shape[i] != 1 for i in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {shape} must have size 1; index the axis to drop it")
    return tuple(size for i, size in enumerate(shape) if i not in axes)


def expanded_shape(shape: Shape, axis: object, caller: str) -> Shape:
    """Return `shape` with axes of size 1 inserted at the positions in `axis`, as `expand_dims` does."""
    ndim = len(shape) + len(as_ints(axis, caller, "axis"))
    axes = as_axes(axis, ndim, caller)
    sizes = iter(shape)
    return tuple(1 if i in axes else next(sizes) for i in range(ndim))
