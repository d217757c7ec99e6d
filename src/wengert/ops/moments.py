"""Means, variances and standard deviations. A result that fits the dtype is finite, whatever the sums on the way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import constant, float_info, real_of
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Reduction, Sum
from wengert.ops.extrema import SmoothReduction, safe_scale
from wengert.ops.linear import Linear
from wengert.ops.pointwise import by_part, parts_of, where
from wengert.ops.shaping import reshape
from wengert.ops.slicing import Slice


def divided_sum(x: Value, add: Sum, count: Value) -> Value:
    """The sum of a real `x` over the number of its terms. Where the sum overflows, one of smaller terms stands in."""
    scale, largest = 0.5 ** add.count(x.shape).bit_length(), float(float_info(x.dtype).max)
    plain, scaled = add(x), add(ew.multiply(x, scale))
    fits = ew.isfinite(plain)
    mean = ew.divide(where(fits, plain, scaled), where(fits, count, ew.multiply(count, scale)))
    return where(ew.isinf(mean) & ew.isfinite(scaled), ew.copysign(largest, scaled), mean)  # rounded up to infinity


class Mean(Reduction, Linear):
    """Of real numbers."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        total = Sum(self.axes, self.keepdims).evaluate(x)
        is_finite = np.isfinite(total).all() if total.ndim else math.isfinite(total)
        return total / self.count(x.shape) if is_finite else np.asarray(self.expand(x))

    def expand(self, *args: Value) -> Value:
        (x,) = args
        return divided_sum(x, Sum(self.axes, self.keepdims), constant(self.count(x.shape), x.dtype))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        """As a plain sum, whose sparsity pattern is known."""
        assert tangents[0] is not None
        return ew.divide(Sum(self.axes, self.keepdims)(tangents[0]), self.count(args[0].shape))

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        share = g if g.dtype.kind == "b" else ew.divide(g, self.count(shape))
        return Sum(self.axes, self.keepdims).transpose(index, share, shape)


@dataclass(slots=True, unsafe_hash=True)
class Spread(SmoothReduction):
    """A function of the squared distances from the mean, whose sum is divided by `freedom`. The axes are not empty."""

    freedom: float = 1.0

    def infer(self, *args: ArrayType) -> ArrayType:
        shape, dtype = Reduction.infer(self, *args)
        return ArrayType(shape, real_of(dtype))

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,), info = args, float_info(args[0].dtype)
        variance = np.asarray(self._variance(parts_of(x)))
        is_in_range = np.all((variance >= info.tiny / info.eps) & (variance <= info.max))
        return np.asarray(self.rescaled(variance, np.ones((), variance.dtype)) if is_in_range else self.expand(x))

    def expand(self, *args: Value) -> Value:
        parts = parts_of(args[0])
        scale = safe_scale(parts, self.axes)
        variance = self._variance([ew.multiply(part, scale) for part in parts])
        return self.rescaled(variance, reshape(scale, variance.shape))

    def rescaled(self, variance: Value, scale: Value) -> Value:
        """The result, from the `variance` of the argument times `scale`."""
        raise NotImplementedError

    def _variance(self, parts: Sequence[Value]) -> Value:
        """The first element is subtracted before the mean is taken, so that a large offset adds no rounding error."""
        shape, squares = parts[0].shape, []
        first = Slice(tuple(map(range, self.kept_shape(shape))))
        for x in parts:
            shifted = ew.subtract(x, first(x))
            mean = ew.divide(Sum(self.axes, keepdims=True)(shifted), self.count(shape))
            squares.append(Sum(self.axes, self.keepdims)(ew.square(ew.subtract(shifted, mean))))
        return ew.divide(sum(squares[1:], squares[0]), self.freedom)

    def half_distances(self, x: Value) -> Value:
        """From the mean. Half of any distance fits the dtype. The second mean is the rounding error of the first."""
        mean, half = Mean(self.axes, keepdims=True), ew.multiply(x, 0.5)
        rough = ew.subtract(half, ew.stop_gradient(mean(half)))
        return ew.subtract(rough, mean(rough))


class Variance(Spread):
    __slots__ = ()

    def rescaled(self, variance: Value, scale: Value) -> Value:
        return ew.divide(ew.divide(variance, scale), scale)

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0,)

    def gradient(self, x: Value, result: Value) -> Value:
        return by_part(lambda part: ew.divide(self.half_distances(part), self.freedom / 4), x)


class StandardDeviation(Spread):
    """Its derivative is 0 where all elements are equal."""

    __slots__ = ()

    def rescaled(self, variance: Value, scale: Value) -> Value:
        return ew.divide(ew.sqrt(variance), scale)

    def gradient(self, x: Value, result: Value) -> Value:
        size = reshape(result, self.kept_shape(x.shape))
        return by_part(lambda part: ew.divide(ew.cosine(self.half_distances(part), size), self.freedom / 2), x)
