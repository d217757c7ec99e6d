"""Means, variances and standard deviations. A result that fits its dtype is finite even if a plain sum overflows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import float_info, real_of
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import bounds, derive, is_bounded
from wengert.core.values import ArrayType, Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Reduction, Sum
from wengert.ops.extrema import SmoothReduction, safe_scale
from wengert.ops.linear import Linear
from wengert.ops.pointwise import complex_parts, map_complex_parts, scalar_value, where
from wengert.ops.shaping import reshape
from wengert.ops.slicing import Slice, full_window


def divided_sum(x: Value, sum_op: Sum, count: Value) -> Value:
    """Return `sum_op(x) / count` for a real `x`. Where the sum overflows, the terms are scaled down first."""
    terms = sum_op.count(x.shape)
    scale = 0.5 ** derive(int.bit_length, int(min(bounds(terms)[1], 2**56)) if is_bounded(terms) else terms, low=0)
    plain_sum = sum_op(x)
    scaled_sum = sum_op(ew.multiply(x, scale))
    fits = ew.isfinite(plain_sum)
    mean = ew.divide(where(fits, plain_sum, scaled_sum), where(fits, count, ew.multiply(count, scale)))
    # The mean of finite numbers is finite, but the division may still round it up to infinity.
    largest = float(float_info(x.dtype).max)
    return where(ew.isinf(mean) & ew.isfinite(scaled_sum), ew.copysign(largest, scaled_sum), mean)


class Mean(Reduction, Linear):
    """The mean of a real operand over `axes`."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        total = Sum(self.axes, self.keepdims).evaluate(x)
        is_finite = np.isfinite(total).all() if total.ndim else math.isfinite(total)
        return total / self.count(x.shape) if is_finite else np.asarray(self.expand(x))

    def expand(self, *args: Value) -> Value:
        (x,) = args
        return divided_sum(x, Sum(self.axes, self.keepdims), scalar_value(self.count(x.shape), x.dtype))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        """Use a plain `Sum`, because `sparse_jacobian` knows the sparsity pattern of that op."""
        assert tangents[0] is not None
        return ew.divide(Sum(self.axes, self.keepdims)(tangents[0]), self.count(args[0].shape))

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        is_mask = g.dtype.kind == "b"  # The mask of a `MaskedCotangent` is only broadcast, not divided.
        share = g if is_mask else ew.divide(g, self.count(shape))
        return Sum(self.axes, self.keepdims).transpose(index, share, shape)


@dataclass(slots=True, unsafe_hash=True)
class Dispersion(SmoothReduction):
    """The base class of the variance and the standard deviation over `axes`, which must not be empty.

    Attributes:
        degrees_of_freedom: The divisor of the sum of squared deviations: the number of elements minus the correction.
    """

    degrees_of_freedom: float = 1.0

    def infer(self, *args: ArrayType) -> ArrayType:
        shape, dtype = Reduction.infer(self, *args)
        return ArrayType(shape, real_of(dtype))

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        info = float_info(x.dtype)
        variance = np.asarray(self._variance(complex_parts(x)))
        if np.all((variance >= info.tiny / info.eps) & (variance <= info.max)):
            return np.asarray(self.from_scaled_variance(variance, np.ones((), variance.dtype)))
        return np.asarray(self.expand(x))  # the squares may have underflowed or overflowed, so scale first

    def expand(self, *args: Value) -> Value:
        parts = complex_parts(args[0])
        scale = safe_scale(parts, self.axes)
        variance = self._variance([ew.multiply(part, scale) for part in parts])
        return self.from_scaled_variance(variance, reshape(scale, variance.shape))

    def from_scaled_variance(self, variance: Value, scale: Value) -> Value:
        """Return the op's result for an operand `x`, given the `variance` of `x * scale`."""
        raise NotImplementedError

    def _variance(self, parts: Sequence[Value]) -> Value:
        """Return the variance of an array, given as its real and imaginary `parts` or as one real part.

        The first element is subtracted before the mean is taken, so that a large common offset adds no rounding error.
        """
        shape = parts[0].shape
        squares = []
        first = Slice(full_window(self.keepdims_shape(shape)))
        for x in parts:
            shifted = ew.subtract(x, first(x))
            mean = ew.divide(Sum(self.axes, keepdims=True)(shifted), self.count(shape))
            squares.append(Sum(self.axes, self.keepdims)(ew.square(ew.subtract(shifted, mean))))
        return ew.divide(sum(squares[1:], squares[0]), self.degrees_of_freedom)

    def half_deviations(self, x: Value) -> Value:
        """Return `(x - mean(x)) / 2`, which cannot overflow as the whole difference can.

        The mean is subtracted twice. The second time removes the rounding error of the first.
        """
        mean = Mean(self.axes, keepdims=True)
        half = ew.multiply(x, 0.5)
        rough = ew.subtract(half, ew.stop_gradient(mean(half)))
        return ew.subtract(rough, mean(rough))


class Variance(Dispersion):
    """The variance over `axes`. It is real even for a complex operand."""

    __slots__ = ()

    def from_scaled_variance(self, variance: Value, scale: Value) -> Value:
        return ew.divide(ew.divide(variance, scale), scale)

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0,)

    def gradient(self, x: Value, result: Value) -> Value:
        return map_complex_parts(lambda part: ew.divide(self.half_deviations(part), self.degrees_of_freedom / 4), x)


class StandardDeviation(Dispersion):
    """The standard deviation over `axes`. Its derivative is 0 where all elements are equal."""

    __slots__ = ()

    def from_scaled_variance(self, variance: Value, scale: Value) -> Value:
        return ew.divide(ew.sqrt(variance), scale)

    def gradient(self, x: Value, result: Value) -> Value:
        std = reshape(result, self.keepdims_shape(x.shape))
        return map_complex_parts(
            lambda part: ew.divide(ew.direction_cosine(self.half_deviations(part), std), self.degrees_of_freedom / 2), x
        )
