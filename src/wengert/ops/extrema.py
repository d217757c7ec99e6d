"""The reductions that are primitives beside the plain sum: extrema, their positions, and lengths."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from wengert.core.backend import LARGE
from wengert.core.dtypes import constant, float_info, int64
from wengert.core.op import RESULT, Cotangent, MaskedCotangent
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Reduction, Sum
from wengert.ops.cotangents import dense
from wengert.ops.linear import full_mask
from wengert.ops.pointwise import by_part, cast, parts_of, restricted, where
from wengert.ops.shaping import reshape


class Extremum(Reduction):
    """The greatest or least element. Tied elements share its derivative equally."""

    __slots__ = ()
    uses_mask = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        if x.size >= LARGE and (result := self.in_kernel(x)) is not None:
            return result
        return np.asarray(getattr(np, self.combine).reduce(x, self.axes, keepdims=self.keepdims))

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0, RESULT)

    def _winners(self, x: Value, result: Value) -> tuple[Value, Value]:
        """Which elements attain the result, and how many do."""
        wins = ew.equal(x, reshape(result, self.kept_shape(x.shape))) | ew.isnan(x)
        return wins, Sum(self.axes, keepdims=True)(cast(wins, x.dtype))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        wins, count = self._winners(args[0], result)
        assert tangents[0] is not None
        return Sum(self.axes, self.keepdims)(where(wins, tangents[0] / count, 0))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        wins, count = self._winners(saved[0], saved[RESULT])
        return MaskedCotangent(where(wins, reshape(g, count.shape) / count, 0), wins)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        part = self.vjp(index, g.value, saved, shape)
        assert isinstance(part, MaskedCotangent)
        return MaskedCotangent(part.value, part.mask & reshape(full_mask(g), self.kept_shape(shape)))


class Max(Extremum):
    __slots__ = ()
    combine = "maximum"


class Min(Extremum):
    __slots__ = ()
    combine = "minimum"


class ArgExtremum(Reduction):
    """The first position, along one axis, of the greatest or least element or of a NaN."""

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
    """A reduction with a real result, which states its gradient and gets both derivative modes."""

    __slots__ = ()
    uses_mask = True

    def gradient(self, x: Value, result: Value) -> Value:
        """For each element, the derivative of the result that the element is part of."""
        raise NotImplementedError

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0, RESULT)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        terms = map(ew.multiply, parts_of(tangents[0]), parts_of(self.gradient(args[0], result)))
        return Sum(self.axes, self.keepdims)(reduce(ew.add, terms))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        weight = reshape(g, self.kept_shape(shape))
        return by_part(lambda part: ew.multiply(weight, part), self.gradient(saved[0], saved[RESULT]))

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        mask = reshape(full_mask(g), self.kept_shape(shape))
        return restricted(dense(self.vjp(index, g.value, saved, shape)), mask)


def safe_scale(parts: Sequence[Value], axes: tuple[int, ...]) -> Value:
    """A factor after which no square under- or overflows: a power of two, which rounds nothing.

    It leaves room for the sum of 2**32 squares at either end of its range.
    """
    largest, dtype = Max(axes, keepdims=True)(reduce(ew.maximum, map(ew.abs_, parts))), parts[0].dtype
    bound = 2.0 ** (float_info(dtype).maxexp // 4)
    down, up = constant(bound**-2.5, dtype), constant(bound**2.5, dtype)
    return where(largest > bound, down, where(largest < 1 / bound, up, constant(1, dtype)))


class Length(SmoothReduction):
    """The root of the sum of squares. No square under- or overflows, and its derivative at 0 is 0."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(self.expand(*args))

    def expand(self, *args: Value) -> Value:
        (x,), add = args, Sum(self.axes, self.keepdims)
        if not self.count(x.shape):
            return add(x)
        scale = safe_scale([x], self.axes)
        root = ew.sqrt(add(ew.square(ew.multiply(x, scale))))
        return ew.divide(root, reshape(scale, root.shape))

    def gradient(self, x: Value, result: Value) -> Value:
        return ew.cosine(x, reshape(result, self.kept_shape(x.shape)))
