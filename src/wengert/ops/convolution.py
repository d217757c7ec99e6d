"""Windows that slide over the spatial axes of an array with its channels last, and the convolution that uses them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from wengert.core.op import Cotangent, Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import as_batches
from wengert.ops.contraction import Bilinear, matmul
from wengert.ops.linear import Linear, filled
from wengert.ops.shaping import moveaxis, reshape, swap_last, transpose
from wengert.ops.slicing import Assemble, Slice, flip, shape_of, whole


class Sliding(NamedTuple):
    """How a window moves over one axis of length `size`, which is padded `before` and `after`."""

    size: int
    window: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def padded(self) -> int:
        return self.before + self.size + self.after

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def places(self) -> int:
        return (self.padded - self.span) // self.stride + 1


Geometry = tuple[Sliding, ...]


@dataclass(slots=True, unsafe_hash=True)
class Windows(Linear):
    """From `(..., *padded sizes, channels)` to `(..., *places, *window, channels)`."""

    geometry: Geometry

    def strides(self, old: tuple[int, ...], shape: Shape) -> list[int]:
        """Those of the result, which has `shape`, as a view."""
        pairs = list(zip(self.geometry, old[-1 - len(self.geometry) : -1], strict=True))
        moves = [axis.stride * step for axis, step in pairs] + [axis.dilation * step for axis, step in pairs]
        return [step * (n > 1) for step, n in zip([*old[: -1 - len(pairs)], *moves, old[-1]], shape, strict=True)]

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        shape = self.infer(ArrayType(x.shape, x.dtype)).shape
        return np.lib.stride_tricks.as_strided(x, shape, self.strides(x.strides, shape), writeable=False)

    def infer(self, *args: ArrayType) -> ArrayType:
        (shape, dtype), geometry = args[0], self.geometry
        middle = [axis.places for axis in geometry] + [axis.window for axis in geometry]
        return ArrayType((*shape[: -1 - len(geometry)], *middle, shape[-1]), dtype)

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        leading, channels = whole(shape[: -1 - len(self.geometry)]), range(shape[-1])
        targets, parts = [], []
        for offsets in itertools.product(*[range(axis.window) for axis in self.geometry]):
            pairs = zip(self.geometry, offsets, strict=True)
            runs = [range(n * axis.dilation, axis.padded, axis.stride)[: axis.places] for axis, n in pairs]
            targets.append((*leading, *runs, channels))
            parts.append(Slice((*leading, *[range(axis.places) for axis in self.geometry], *offsets, channels))(g))
        return Assemble(shape, tuple(targets), tiles=False)(*parts)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


def _interior(shape: Shape, geometry: Geometry) -> tuple[Shape, tuple[range, ...]]:
    """The padded shape of an array like `shape`, and the array's place in it."""
    leading, channels = shape[: -1 - len(geometry)], shape[-1]
    inside = [range(axis.before, axis.before + axis.size) for axis in geometry]
    return (*leading, *[axis.padded for axis in geometry], channels), (*whole(leading), *inside, range(channels))


def windows(x: Value, geometry: Geometry, fill: float = 0) -> Value:
    shape, inside = _interior(x.shape, geometry)
    borders = [
        (*inside[:axis], run, *whole(shape[axis + 1 :]))
        for axis, part in enumerate(inside)
        for run in (range(part.start), range(part.stop, shape[axis]))
        if run
    ]
    parts = [filled(shape_of(border), fill, x.dtype) for border in borders]
    return Windows(geometry)(Assemble(shape, (inside, *borders), tiles=True)(x, *parts) if borders else x)


@dataclass(slots=True, unsafe_hash=True)
class Folded(Op):
    """A stack of matrix products. After the stack's axis, the first argument has `rows` axes of rows and then columns.

    That spares a copy of a view which is no matrix. It appears only once all derivatives have been taken.
    """

    rows: int

    def as_matrices(self, a: Value) -> Value:
        return _matrices(a, a.ndim - 1 - self.rows)

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(matmul(self.as_matrices(args[0]), args[1]))

    def infer(self, *args: ArrayType) -> ArrayType:
        a, b = args
        return ArrayType((a.shape[0], math.prod(a.shape[1 : 1 + self.rows]), b.shape[-1]), a.dtype)


IMAGE, WEIGHT, OUTPUT = range(3)
_FEW_CHANNELS = 8  # which would leave most of each vector of a product unused


@dataclass(slots=True, unsafe_hash=True)
class Convolve(Bilinear):
    """The convolution of real arrays, or one of its two transposes: of three parts it `gives` one from the others.

    The image is `(groups, batch, *sizes, in)`, the weight `(groups, *window, in, out)` and the output
    `(groups, batch, *places, out)`.
    """

    geometry: Geometry
    gives: int = OUTPUT

    def describe(self) -> str:
        return f"convolve[{('image', 'weight', 'output')[self.gives]}]"

    @property
    def takes(self) -> list[int]:
        return [part for part in (IMAGE, WEIGHT, OUTPUT) if part != self.gives]

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(self.expand(*args))

    def infer(self, *args: ArrayType) -> ArrayType:
        (a, dtype), (b, _) = args
        if self.gives == IMAGE:
            return ArrayType((*b[:2], *[axis.size for axis in self.geometry], a[-2]), dtype)
        if self.gives == WEIGHT:
            return ArrayType((a[0], *[axis.window for axis in self.geometry], a[-1], b[-1]), dtype)
        return ArrayType((*a[:2], *[axis.places for axis in self.geometry], b[-1]), dtype)

    def expand(self, *args: Value) -> Value:
        """As a product with the matrix that has a row for each window."""
        (a, b), geometry = args, self.geometry
        shape = self.infer(*[ArrayType(x.shape, x.dtype) for x in args]).shape
        if self.gives == IMAGE:
            return self._image(a, b, shape)
        view, half = windows(a, geometry), len(geometry) + 1
        if self.gives == WEIGHT:
            view = transpose(view, (0, *range(1 + half, view.ndim), *range(1, 1 + half)))
        return reshape(Folded(half)(view, _matrices(b)), shape)

    def _image(self, weight: Value, output: Value, shape: Shape) -> Value:
        geometry = self.geometry
        if shape[-1] >= _FEW_CHANNELS and all(x.stride == 1 and max(x.before, x.after) < x.span for x in geometry):
            # Then it is a convolution itself, by the flipped weight.
            back = [
                x._replace(size=x.places, before=x.span - 1 - x.before, after=x.span - 1 - x.after) for x in geometry
            ]
            flipped = reduce(flip, range(1, 1 + len(geometry)), swap_last(weight))
            return Convolve(tuple(back)).expand(output, flipped)
        padded, inside = _interior(shape, geometry)
        rows = matmul(_matrices(output), swap_last(_matrices(weight)))
        return Slice(inside)(
            Windows(geometry).transpose(0, reshape(rows, output.shape[:-1] + weight.shape[1:-1]), padded)
        )

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        op, known = Convolve(self.geometry, self.takes[index]), {self.gives: g, self.takes[1 - index]: saved[1 - index]}
        return op(*[known[part] for part in op.takes])

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        """Lanes that share the weight join the batch, and others become groups."""
        lanes = args[batched.index(True)].shape[0]
        if self.gives != WEIGHT and not batched[self.takes.index(WEIGHT)]:
            size = args[batched.index(True)].shape[2]
            result = self(*[_merged(moveaxis(x, 0, 1), 1) if on else x for x, on in zip(args, batched, strict=True)])
            return moveaxis(reshape(result, (result.shape[0], lanes, size, *result.shape[2:])), 1, 0)
        a, b = as_batches(args, batched)
        result = self(_merged(a, 0), _merged(b, 0))
        return reshape(result, (*a.shape[:2], *result.shape[1:]))


def _matrices(x: Value, columns: int = 1) -> Value:
    """A matrix for each group, whose columns are the last axes."""
    return reshape(x, (x.shape[0], math.prod(x.shape[1:-columns]), math.prod(x.shape[-columns:])))


def _merged(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))
