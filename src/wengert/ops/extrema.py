"""The reductions for maxima and minima, their indices, and the Euclidean norm."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import constant, float_info, int64
from wengert.core.eager_kernels import MIN_KERNEL_SIZE
from wengert.core.op import RESULT
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import provably_equal
from wengert.core.values import ArrayType, Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Reduction, Sum
from wengert.ops.cotangents import to_dense
from wengert.ops.linear import full_mask
from wengert.ops.pointwise import cast, complex_parts, map_complex_parts, mask_cotangent, where
from wengert.ops.shaping import reshape


class Extremum(Reduction):
    """The maximum or minimum over `axes`. Tied elements share the derivative equally.

    Attributes:
        identity: The result of an empty reduction, which is allowed only for floats. Subclasses set it.
    """

    __slots__ = ()
    uses_mask = True
    identity = math.nan

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        if not x.size:
            shape = self.infer(ArrayType(x.shape, x.dtype)).shape
            return np.full(shape, self.identity if math.prod(shape) else 0, x.dtype)
        if x.size >= MIN_KERNEL_SIZE and (result := self.try_kernel(x)) is not None:
            return result
        return np.asarray(getattr(np, self.combine).reduce(x, self.axes, keepdims=self.keepdims))

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0, RESULT)

    def _find_extrema(self, x: Value, result: Value) -> tuple[Value, Value]:
        """Return a mask of the elements of `x` that equal `result` or are NaN, and their count along `axes`."""
        is_extreme = ew.equal(x, reshape(result, self.keepdims_shape(x.shape))) | ew.isnan(x)
        return is_extreme, Sum(self.axes, keepdims=True)(cast(is_extreme, x.dtype))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        is_extreme, count = self._find_extrema(args[0], result)
        assert tangents[0] is not None
        return Sum(self.axes, self.keepdims)(where(is_extreme, tangents[0] / count, 0))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        is_extreme, count = self._find_extrema(saved[0], saved[RESULT])
        # The mask keeps a NaN derivative of any other element out of the gradient, as it does for `where`.
        return MaskedCotangent(where(is_extreme, reshape(g, count.shape) / count, 0), is_extreme)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        cotangent = self.vjp(index, g.value, saved, shape)
        assert isinstance(cotangent, MaskedCotangent)
        return MaskedCotangent(cotangent.value, cotangent.mask & reshape(full_mask(g), self.keepdims_shape(shape)))


class Max(Extremum):
    __slots__ = ()
    identity = -math.inf
    combine = "maximum"


class Min(Extremum):
    __slots__ = ()
    identity = math.inf
    combine = "minimum"


class ArgExtremum(Reduction):
    """The int64 index of the first maximum or minimum along one axis. A NaN counts as the extreme value."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(getattr(args[0], self.name)(self.axes[0], keepdims=self.keepdims), int64)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(super().infer(*args).shape, int64)


class ArgMax(ArgExtremum):
    __slots__ = ()
    combine = "maximum"


class ArgMin(ArgExtremum):
    __slots__ = ()
    combine = "minimum"


class SmoothReduction(Reduction):
    """A reduction with a real result. A subclass defines `gradient`, from which the jvp and vjp are derived."""

    __slots__ = ()
    uses_mask = True

    def gradient(self, x: Value, result: Value) -> Value:
        """Return, for each element of `x`, the derivative of the `result` that it is reduced into."""
        raise NotImplementedError

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0, RESULT)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        terms = map(ew.multiply, complex_parts(tangents[0]), complex_parts(self.gradient(args[0], result)))
        return Sum(self.axes, self.keepdims)(reduce(ew.add, terms))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        weight = reshape(g, self.keepdims_shape(shape))
        return map_complex_parts(lambda part: ew.multiply(weight, part), self.gradient(saved[0], saved[RESULT]))

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        mask = reshape(full_mask(g), self.keepdims_shape(shape))
        return mask_cotangent(to_dense(self.vjp(index, g.value, saved, shape)), mask)


def safe_scale(parts: Sequence[Value], axes: tuple[int, ...]) -> Value:
    """Return a factor that keeps the squares of `parts` from underflowing or overflowing in a sum over `axes`.

    `parts` holds a real array, or the real and imaginary parts of a complex one. The factor keeps `axes` with size 1.
    It is a power of two, so multiplying by it is exact, and it leaves room for a sum of 2**32 squares.
    """
    largest = Max(axes, keepdims=True)(reduce(ew.maximum, map(ew.abs_, parts)))
    dtype = parts[0].dtype
    bound = 2.0 ** (float_info(dtype).maxexp // 4)
    scale_down, scale_up = constant(bound**-2.5, dtype), constant(bound**2.5, dtype)
    return where(largest > bound, scale_down, where(largest < 1 / bound, scale_up, constant(1, dtype)))


class EuclideanNorm(SmoothReduction):
    """The Euclidean norm of a real operand over `axes`.

    The operand is scaled first, so that no square underflows or overflows. The derivative at 0 is 0.
    """

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(self.expand(*args))

    def expand(self, *args: Value) -> Value:
        (x,) = args
        sum_op = Sum(self.axes, self.keepdims)
        if provably_equal(self.count(x.shape), 0):
            return sum_op(x)
        scale = safe_scale([x], self.axes)
        root = ew.sqrt(sum_op(ew.square(ew.multiply(x, scale))))
        return ew.divide(root, reshape(scale, root.shape))

    def gradient(self, x: Value, result: Value) -> Value:
        return ew.direction_cosine(x, reshape(result, self.keepdims_shape(x.shape)))
