"""Small operations on stacks of matrices, in which the rules of linear algebra are written."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from wengert.core.dtypes import float_info, int64
from wengert.core.op import Cotangent, MaskedCotangent
from wengert.core.shapes import Shape
from wengert.core.values import Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Sum
from wengert.ops.contraction import Matmul
from wengert.ops.cotangents import dense
from wengert.ops.extrema import Max
from wengert.ops.linear import full_mask
from wengert.ops.pointwise import imag, real, restricted, where
from wengert.ops.shaping import reshape
from wengert.ops.slicing import slice_axis


class MaskedMatmul(Matmul):
    """A matrix product that keeps unselected rows and columns out of its gradients.

    Tangents are written with it, so that a vector or a matrix that has no derivative spoils nothing unless it is used.
    """

    __slots__ = ()
    uses_mask = True

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        used = [selected(g, -1), selected(g, -2)]  # the rows of the first factor, and the columns of the second
        other = where(used[1 - index], saved[1 - index], 0)
        return restricted(dense(self.vjp(index, g.value, [other, other], shape)), used[index])


def product(*factors: Value) -> Value:
    """Of stacks with the same leading axes, from left to right."""
    return reduce(MaskedMatmul(), factors)


def selected(g: MaskedCotangent, *axes: int) -> Value:
    """Whether any element along `axes`, which count from the end and are kept, was selected."""
    return Sum(tuple(g.value.ndim + axis for axis in axes), keepdims=True)(full_mask(g))


def offsets(a: Value) -> np.ndarray:
    """For each element of a matrix, how far above the diagonal it lies."""
    rows, columns = a.shape[-2:]
    above: np.ndarray = np.arange(columns, dtype=int64) - np.arange(rows, dtype=int64)[:, None]
    return above


def diagonal(a: Value) -> Value:
    """Of square matrices."""
    return Sum((a.ndim - 1,))(where(offsets(a) == 0, a, 0))


def as_row(x: Value) -> Value:
    return reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Value) -> Value:
    return reshape(x, (*x.shape, 1))


def columns(a: Value, start: int, stop: int | None = None) -> Value:
    return slice_axis(a, a.ndim - 1, start, a.shape[-1] if stop is None else stop)


def rows(a: Value, start: int, stop: int | None = None) -> Value:
    return slice_axis(a, a.ndim - 2, start, a.shape[-2] if stop is None else stop)


def summed(a: Value) -> Value:
    return Sum((a.ndim - 2, a.ndim - 1))(a)


def magnitude(x: Value) -> Value:
    return ew.hypot(real(x), imag(x)) if x.dtype.kind == "c" else ew.abs_(x)


def largest(a: Value) -> Value:
    """The greatest modulus in each matrix, as a constant with the matrix's axes."""
    sizes, axes = magnitude(ew.stop_gradient(a)), (a.ndim - 2, a.ndim - 1)
    return (Max if a.shape[-1] * a.shape[-2] else Sum)(axes, keepdims=True)(sizes)


def epsilon(a: Value) -> float:
    return float(float_info(a.dtype).eps)


def noise(a: Value) -> float:
    """The relative error of a factorisation. NumPy does those of float32 in float64, and only rounds them."""
    return epsilon(a) * (16 if epsilon(a) < 1e-10 else 2)


def nan_unless(condition: Value, x: Value) -> Value:
    """Marks tangents that do not exist. It multiplies, because a selection would give reverse mode a silent 0."""
    return x * where(condition, np.ones((), x.dtype), np.nan)


def safe_reciprocal(x: Value, scale: Value) -> Value:
    """NaN where `x` is only the rounding error of numbers of the size `scale`. Dividing by that would give noise."""
    return 1 / where(magnitude(x) > noise(x) * scale, x, np.nan)


def inverse_gaps(values: Value) -> Value:
    """`1 / (values[j] - values[i])` at `[i, j]`, and 0 on the diagonal."""
    gaps = as_row(values) - as_column(values)
    return where(offsets(gaps) == 0, 0, safe_reciprocal(gaps, largest(as_row(values))))
