"""Ops that rearrange elements: reshape and transpose, and what NumPy builds from the two."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.shapes import Shape, as_axes, as_ints
from wengert.core.values import ArrayType, Value
from wengert.ops.linear import Linear


@dataclass(slots=True, unsafe_hash=True)
class Reshape(Linear):
    shape: Shape
    makes_view = True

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
        return transpose(g, inverse(self.axes))

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return transpose(args[0], (0, *[axis + 1 for axis in self.axes]))


def reshape(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else Reshape(shape)(x)


def transpose(x: Value, axes: tuple[int, ...]) -> Value:
    return x if axes == tuple(range(len(axes))) else Transpose(axes)(x)


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def swap_last(x: Value) -> Value:
    n = x.ndim
    return Transpose((*range(n - 2), n - 1, n - 2))(x)


def moved(ndim: int, sources: Sequence[int], destinations: Sequence[int]) -> tuple[int, ...]:
    """The permutation that takes each source axis to its destination and keeps the others in order."""
    order = [axis for axis in range(ndim) if axis not in sources]
    for destination, source in sorted(zip(destinations, sources, strict=True)):
        order.insert(destination, source)
    return tuple(order)


def to_end(ndim: int, axes: Sequence[int]) -> tuple[int, ...]:
    return moved(ndim, axes, range(ndim - len(axes), ndim))


def moveaxis(x: Value, source: int, destination: int) -> Value:
    return transpose(x, moved(x.ndim, [source], [destination]))


def pad_batch(x: Value, ndim: int) -> Value:
    """A batch whose examples have `ndim` axes, the new ones first, so that they broadcast as single examples do."""
    return reshape(x, (x.shape[0], *[1] * (ndim + 1 - x.ndim), *x.shape[1:]))


def permutation(axes: object, ndim: int, caller: str) -> tuple[int, ...]:
    order = as_axes(axes, ndim, caller, "axes")
    if len(order) != ndim:
        raise ValueError(f"{caller}: axes {axes} must name each of the {ndim} axes once")
    return order


def squeezed(shape: Shape, axis: object) -> Shape:
    axes = [i for i, size in enumerate(shape) if size == 1] if axis is None else as_axes(axis, len(shape), "squeeze")
    if any(shape[i] != 1 for i in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {shape} must have size 1; index the axis to drop it")
    return tuple(size for i, size in enumerate(shape) if i not in axes)


def expanded(shape: Shape, axis: object, caller: str) -> Shape:
    ndim = len(shape) + len(as_ints(axis, caller, "axis"))
    axes, sizes = as_axes(axis, ndim, caller), iter(shape)
    return tuple(1 if i in axes else next(sizes) for i in range(ndim))
