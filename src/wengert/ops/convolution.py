"""Convolution, and the sliding windows that it is built on. Arrays have their channels last."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from wengert.core.cotangent_types import Cotangent
from wengert.core.op import Op
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import estimate, provably_at_most, provably_equal
from wengert.core.sizes.ranges import Positions, between, length_of, positions
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import broadcast_batch_axis
from wengert.ops.contraction import Bilinear, matmul
from wengert.ops.linear import Linear, broadcast_scalar
from wengert.ops.shaping import moveaxis, reshape, swap_last, transpose
from wengert.ops.slicing import Assemble, Slice, flip, full_window, window_shape


class WindowDimension(NamedTuple):
    """How a window slides along one spatial axis.

    Attributes:
        size: The length of the input, without padding.
        window: The number of elements in the window.
        stride: The step from one position of the window to the next.
        dilation: The step between the elements of one window.
        before: The padding at the start of the axis.
        after: The padding at the end of the axis.
    """

    size: int
    window: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def padded_size(self) -> int:
        return self.before + self.size + self.after

    @property
    def span(self) -> int:
        """The length of input that one window stretches over, including the gaps from dilation."""
        return (self.window - 1) * self.dilation + 1

    @property
    def output_size(self) -> int:
        """The number of positions of the window, which is the length of the output."""
        return (self.padded_size - self.span) // self.stride + 1


Geometry = tuple[WindowDimension, ...]  # one for each spatial axis


@dataclass(slots=True, unsafe_hash=True)
class Windows(Linear):
    """A view of every window of an input that is already padded.

    The operand is `(..., *padded_sizes, channels)`, and the result `(..., *output_sizes, *window_sizes, channels)`.
    """

    geometry: Geometry

    def strides(self, input_strides: tuple[int, ...], shape: Shape) -> list[int]:
        """Return the strides of the result, which has `shape`, as a view of an operand with `input_strides`."""
        first_spatial = -1 - len(self.geometry)
        spatial = list(zip(self.geometry, input_strides[first_spatial:-1], strict=True))
        between_windows = [axis.stride * step for axis, step in spatial]
        within_window = [axis.dilation * step for axis, step in spatial]
        steps = [*input_strides[:first_spatial], *between_windows, *within_window, input_strides[-1]]
        return [0 if size == 1 else step for step, size in zip(steps, shape, strict=True)]

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        shape = self.infer(ArrayType(x.shape, x.dtype)).shape
        return np.lib.stride_tricks.as_strided(x, shape, self.strides(x.strides, shape), writeable=False)

    def infer(self, *args: ArrayType) -> ArrayType:
        shape, dtype = args[0]
        geometry = self.geometry
        spatial = [axis.output_size for axis in geometry] + [axis.window for axis in geometry]
        return ArrayType((*shape[: -1 - len(geometry)], *spatial, shape[-1]), dtype)

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        """Add the cotangent of each offset within the window to the input positions that the offset reads."""
        leading = full_window(shape[: -1 - len(self.geometry)])
        channels = between(0, shape[-1])
        outputs = [between(0, axis.output_size) for axis in self.geometry]
        targets, parts = [], []
        for offsets in itertools.product(*[range(axis.window) for axis in self.geometry]):
            pairs = zip(self.geometry, offsets, strict=True)
            read_positions = [positions(n * axis.dilation, axis.output_size, axis.stride) for axis, n in pairs]
            targets.append((*leading, *read_positions, channels))
            parts.append(Slice((*leading, *outputs, *offsets, channels))(g))
        return Assemble(shape, tuple(targets), tiles=False)(*parts)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


def _padded_layout(shape: Shape, geometry: Geometry) -> tuple[Shape, tuple[Positions, ...]]:
    """Return the shape of an array of `shape` after padding, and the region that the unpadded array occupies."""
    leading, channels = shape[: -1 - len(geometry)], shape[-1]
    inside = [positions(axis.before, axis.size) for axis in geometry]
    return (*leading, *[axis.padded_size for axis in geometry], channels), (
        *full_window(leading),
        *inside,
        between(0, channels),
    )


def sliding_windows(x: Value, geometry: Geometry, fill: float = 0) -> Value:
    """Pad `x`, of shape `(..., *sizes, channels)`, with `fill`, and return its windows as `Windows` lays them out."""
    shape, inside = _padded_layout(x.shape, geometry)
    # The slices of the padded array that hold `fill`: up to two for each axis, which do not overlap.
    borders = [
        (*inside[:axis], padding, *full_window(shape[axis + 1 :]))
        for axis, interior in enumerate(inside)
        for padding in (between(0, interior.start), between(interior.stop, shape[axis]))
        if not provably_equal(length_of(padding), 0)
    ]
    parts = [broadcast_scalar(window_shape(border), fill, x.dtype) for border in borders]
    return Windows(geometry)(Assemble(shape, (inside, *borders), tiles=True)(x, *parts) if borders else x)


@dataclass(slots=True, unsafe_hash=True)
class FoldedMatmul(Op):
    """A stack of matrix products that folds (merges) several axes of the left operand into its rows and its columns.

    The operands are `(stack, *row_axes, *column_axes)` and `(stack, k, n)`, where the column axes have `k` elements in
    all. The result is `(stack, m, n)`, where the row axes have `m` elements in all. A backend can then multiply a view
    of overlapping windows without first copying it into a matrix (im2col). The op appears only after all
    differentiation is done, so it has no derivative rules.

    Attributes:
        row_ndim: The number of row axes.
    """

    row_ndim: int

    def as_matrices(self, a: Value) -> Value:
        """Reshape the left operand to `(stack, m, k)`."""
        return _to_matrices(a, a.ndim - 1 - self.row_ndim)

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(matmul(self.as_matrices(args[0]), args[1]))

    def infer(self, *args: ArrayType) -> ArrayType:
        a, b = args
        return ArrayType((a.shape[0], math.prod(a.shape[1 : 1 + self.row_ndim]), b.shape[-1]), a.dtype)


# The roles of the three arrays in a convolution. `Convolve(geometry, role)` computes the array that has that role.
IMAGE, WEIGHT, OUTPUT = range(3)
_MIN_MATMUL_COLUMNS = 8  # a matrix product with fewer columns than this leaves most of each SIMD vector unused


@dataclass(slots=True, unsafe_hash=True)
class Convolve(Bilinear):
    """A grouped convolution of real arrays, or its transpose with respect to the image or the weight.

    A convolution relates three arrays: the image `(groups, batch, *sizes, in_channels)`, the weight `(groups,
    *window_sizes, in_channels, out_channels)` and the output `(groups, batch, *output_sizes, out_channels)`. The op
    computes one of them from the other two, which are its operands in that order. So each vjp of the op is the same op,
    computing another of the three arrays.

    `geometry` says how the window slides along each spatial axis. `result_role` says which array the op computes:
    `OUTPUT` for the convolution, `IMAGE` for the transposed convolution, and `WEIGHT` for the weight's gradient.
    """

    geometry: Geometry
    result_role: int = OUTPUT

    def describe(self) -> str:
        return f"convolve[{('image', 'weight', 'output')[self.result_role]}]"

    @property
    def operand_roles(self) -> list[int]:
        """The roles of the two operands."""
        return [role for role in (IMAGE, WEIGHT, OUTPUT) if role != self.result_role]

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(self.expand(*args))

    def infer(self, *args: ArrayType) -> ArrayType:
        (a, dtype), (b, _) = args
        if self.result_role == IMAGE:
            return ArrayType((*b[:2], *[axis.size for axis in self.geometry], a[-2]), dtype)
        if self.result_role == WEIGHT:
            return ArrayType((a[0], *[axis.window for axis in self.geometry], a[-1], b[-1]), dtype)
        return ArrayType((*a[:2], *[axis.output_size for axis in self.geometry], b[-1]), dtype)

    def expand(self, *args: Value) -> Value:
        """Compute the result as a product with the matrix that has one row for each window."""
        a, b = args
        shape = self.infer(*[ArrayType(x.shape, x.dtype) for x in args]).shape
        if self.result_role == IMAGE:
            return self._image_cotangent(a, b, shape)
        view = sliding_windows(a, self.geometry)
        row_axes = len(self.geometry) + 1  # the batch and the output positions
        if self.result_role == WEIGHT:  # swap the row axes with the column axes, of which there are as many
            view = transpose(view, (0, *range(1 + row_axes, view.ndim), *range(1, 1 + row_axes)))
        return reshape(FoldedMatmul(row_axes)(view, _to_matrices(b)), shape)

    def _image_cotangent(self, weight: Value, output: Value, shape: Shape) -> Value:
        """Return the transposed convolution of `output` with `weight`, which has the image's `shape`."""
        geometry = self.geometry
        has_unit_strides = all(axis.stride == 1 for axis in geometry)
        # More padding than this would make the padding of the transposed geometry negative.
        has_small_padding = all(
            provably_at_most(n, axis.span - 1) for axis in geometry for n in (axis.before, axis.after)
        )
        if has_unit_strides and has_small_padding and estimate(shape[-1]) >= _MIN_MATMUL_COLUMNS:
            # With stride 1, the transpose is itself a convolution, with the flipped weight.
            transposed_geometry = [
                axis._replace(
                    size=axis.output_size, before=axis.span - 1 - axis.before, after=axis.span - 1 - axis.after
                )
                for axis in geometry
            ]
            flipped = reduce(flip, range(1, 1 + len(geometry)), swap_last(weight))
            return Convolve(tuple(transposed_geometry)).expand(output, flipped)
        padded, inside = _padded_layout(shape, geometry)
        rows = matmul(_to_matrices(output), swap_last(_to_matrices(weight)))
        window_cotangents = reshape(rows, output.shape[:-1] + weight.shape[1:-1])
        return Slice(inside)(Windows(geometry).transpose(0, window_cotangents, padded))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        op = Convolve(self.geometry, self.operand_roles[index])
        by_role = {self.result_role: g, self.operand_roles[1 - index]: saved[1 - index]}
        return op(*[by_role[role] for role in op.operand_roles])

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        """Merge the mapped axis into the batch axis if the weight is shared, and otherwise into the group axis."""
        mapped_size = args[batched.index(True)].shape[0]
        if self.result_role != WEIGHT and not batched[self.operand_roles.index(WEIGHT)]:
            batch_size = args[batched.index(True)].shape[2]
            operands = [
                _merge_with_next_axis(moveaxis(x, 0, 1), 1) if is_batched else x
                for x, is_batched in zip(args, batched, strict=True)
            ]
            result = self(*operands)
            return moveaxis(reshape(result, (result.shape[0], mapped_size, batch_size, *result.shape[2:])), 1, 0)
        a, b = broadcast_batch_axis(args, batched)
        result = self(_merge_with_next_axis(a, 0), _merge_with_next_axis(b, 0))
        return reshape(result, (*a.shape[:2], *result.shape[1:]))


def _to_matrices(x: Value, column_axes: int = 1) -> Value:
    """Reshape `x` to `(groups, rows, columns)`, merging its last `column_axes` axes into the columns."""
    return reshape(x, (x.shape[0], math.prod(x.shape[1:-column_axes]), math.prod(x.shape[-column_axes:])))


def _merge_with_next_axis(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))
