"""One-dimensional cross-correlation, on which `wg.convolve` is built."""

from collections.abc import Sequence

import numpy as np

from wengert.core.cotangent_types import Cotangent
from wengert.core.dtypes import accumulation_dtype
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import broadcast_batch_axis
from wengert.ops.contraction import Bilinear
from wengert.ops.linear import broadcast_scalar
from wengert.ops.pointwise import conj
from wengert.ops.slicing import concat, flip


class Correlate(Bilinear):
    """Cross-correlation along the last axis, in NumPy's "valid" mode: `out[..., i] = sum_k x[..., i + k] * w[..., k]`.

    The operands are `x` of shape `(..., n)` and `w` of shape `(..., m)`, with equal leading axes and `m <= n`. The
    result is `(..., n - m + 1)`.
    """

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        x, w = args
        result = np.empty((*x.shape[:-1], x.shape[-1] - w.shape[-1] + 1), x.dtype)
        x, w = (arg.astype(accumulation_dtype(arg.dtype), copy=False) for arg in args)
        for index in np.ndindex(x.shape[:-1]):
            result[index] = np.convolve(x[index], w[index][::-1], "valid")
        return result

    def infer(self, *args: ArrayType) -> ArrayType:
        x, w = args
        return ArrayType((*x.shape[:-1], x.shape[-1] - w.shape[-1] + 1), x.dtype)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        other = conj(saved[1 - index])
        if index == 1:
            return self(other, g)
        short, long = sorted((g, other), key=lambda x: x.shape[-1])
        return self(_zero_pad(long, short.shape[-1] - 1), flip(short, short.ndim - 1))

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*broadcast_batch_axis(args, batched))


correlate = Correlate()


def _zero_pad(x: Value, count: int) -> Value:
    """Return `x` with `count` zeros added at each end of its last axis."""
    zeros = broadcast_scalar((*x.shape[:-1], count), 0, x.dtype)
    return concat([zeros, x, zeros], x.ndim - 1)
