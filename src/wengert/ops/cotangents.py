"""Sums of cotangents, which may be dense, masked or deferred.

The cotangent of a half-precision value is float32 until the user gets it. A bfloat16 total stops growing at 256 terms.
"""

import math
from typing import Generic, TypeVar

import numpy as np

from wengert.core.backend import LARGE
from wengert.core.dtypes import DType, bool_, compute_dtype, is_half
from wengert.core.op import Cotangent, DeferredCotangent, MaskedCotangent
from wengert.core.shapes import Shape
from wengert.core.values import ELEMENTWISE, Value
from wengert.ops.linear import filled, full_mask
from wengert.ops.pointwise import cast

Place = TypeVar("Place")


class Parts(DeferredCotangent, Generic[Place]):
    """The cotangent of an array that small results came from, as a part for each and the place that it is for.

    Keeping the parts makes `x[i]` in a loop cost only its own size.
    """

    def __init__(self, shape: Shape, place: Place, part: Value | MaskedCotangent) -> None:
        self.shape, self.places, self.parts = shape, [place], [part]
        self.held = dense(part).size
        self.rest: Cotangent | None = None  # all terms of another kind

    def assemble(self, parts: list[Value]) -> Value:
        """Zeros with each of `parts` added at its place."""
        raise NotImplementedError

    def covers(self) -> bool:
        """Whether the places are known to reach every element."""
        return False

    def add(self, other: Cotangent) -> DeferredCotangent:
        rest: Cotangent | None = other
        if isinstance(other, Parts) and type(other) is type(self):
            if self.held > 2 * math.prod(self.shape):  # the sum is now smaller than its terms
                self.rest = self.resolve(with_mask=True)
                self.places, self.parts, self.held = [], [], 0
            self.held += other.held
            self.places += other.places
            self.parts += other.parts
            rest = other.rest
        if rest is not None:
            self.rest = rest if self.rest is None else accumulate(self.rest, rest)
        return self

    def resolve(self, with_mask: bool) -> Value | MaskedCotangent:
        rest = None if self.rest is None else resolve(self.rest, with_mask)
        total: Value | MaskedCotangent = self.assemble([dense(part) for part in self.parts])
        some_masked = any(isinstance(part, MaskedCotangent) for part in self.parts)
        if with_mask and (rest is None or isinstance(rest, MaskedCotangent)) and (some_masked or not self.covers()):
            total = MaskedCotangent(dense(total), self.assemble([mask_of(part) for part in self.parts]))
        return total if rest is None else resolve(accumulate(total, rest), with_mask)


def resolve(g: Cotangent, with_mask: bool) -> Value | MaskedCotangent:
    return g.resolve(with_mask) if isinstance(g, DeferredCotangent) else g


def dense(g: Cotangent) -> Value:
    g = resolve(g, with_mask=False)
    return g.value if isinstance(g, MaskedCotangent) else g


def converted(g: Cotangent, dtype: DType) -> Value | MaskedCotangent:
    g = resolve(g, with_mask=True)
    return MaskedCotangent(cast(g.value, dtype), g.mask) if isinstance(g, MaskedCotangent) else cast(g, dtype)


def widened(g: Cotangent) -> Cotangent:
    """A cotangent from outside the backward pass, such as a seed, in the dtype in which the pass sums it."""
    if isinstance(g, DeferredCotangent):
        return g
    dtype = (g.value if isinstance(g, MaskedCotangent) else g).dtype
    return converted(g, compute_dtype(dtype)) if is_half(dtype) else g


def zero_cotangent(x: Value) -> Value:
    return filled(x.shape, 0, compute_dtype(x.dtype))


def mask_of(g: Value | MaskedCotangent) -> Value:
    return full_mask(g) if isinstance(g, MaskedCotangent) else filled(g.shape, True, bool_)


def accumulate(a: Cotangent, b: Cotangent) -> Cotangent:
    """The sum of two cotangents. An element stays unselected only if it is so in both."""
    if type(a) is np.ndarray and type(b) is np.ndarray and a.size < LARGE:
        total: Value = a + b
        return total
    if isinstance(a, DeferredCotangent):
        return a.add(b)
    if isinstance(b, DeferredCotangent):
        return b.add(a)
    x, y = (a.value if isinstance(a, MaskedCotangent) else a), (b.value if isinstance(b, MaskedCotangent) else b)
    total = x + y if x.size < LARGE else ELEMENTWISE["add"](x, y)
    return (
        MaskedCotangent(total, a.mask | b.mask)
        if isinstance(a, MaskedCotangent) and isinstance(b, MaskedCotangent)
        else total
    )
