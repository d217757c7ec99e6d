"""Adding and converting the three kinds of cotangent: dense arrays, `MaskedCotangent` and `DeferredCotangent`.

A masked cotangent also says which elements `where` or an index has selected, so that the others stay zero even if they
are multiplied by NaN. A deferred cotangent is a sum that has not been computed yet.

The cotangent of a half-precision value stays float32 until it reaches the user, because a bfloat16 sum of equal terms
stops growing after 256 of them.
"""

import math
from typing import Generic, TypeVar

import numpy as np

from wengert.core.cotangent_types import Cotangent, DeferredCotangent, MaskedCotangent
from wengert.core.dtypes import DType, bool_, compute_dtype, is_half
from wengert.core.eager_kernels import MIN_KERNEL_SIZE, is_large_array
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import provably_at_most
from wengert.core.values import ELEMENTWISE, Value
from wengert.ops.linear import broadcast_scalar, full_mask
from wengert.ops.pointwise import cast

PartKey = TypeVar("PartKey")


class PiecewiseCotangent(DeferredCotangent, Generic[PartKey]):
    """A cotangent that is stored as a list of small contributions, and summed only when it is read.

    The vjp of `x[i]` is zero nearly everywhere. Storing only the nonzero part makes each step of a loop over `x[i]`
    cost the size of `x[i]`, not of `x`.

    Attributes:
        shape: The shape of the whole cotangent.
        parts: The contributions.
        keys: For each part, what `assemble` needs to expand it to `shape`, such as the index that was read.
        stored_size: The number of elements that are stored.
        other_terms: The sum of all added cotangents that are not of this class, if there are any.
    """

    def __init__(self, shape: Shape, key: PartKey, part: Value | MaskedCotangent) -> None:
        self.shape = shape
        self.keys = [key]
        self.parts = [part]
        self.stored_size = to_dense(part).size
        self.other_terms: Cotangent | None = None

    def assemble(self, parts: list[Value]) -> Value:
        """Expand each of `parts` with its key, and sum them. `parts` holds the values or the masks of `self.parts`."""
        raise NotImplementedError

    def covers_all(self) -> bool:
        """Return whether the parts are known to contribute to every element, so that the sum needs no mask."""
        return False

    def add(self, other: Cotangent) -> DeferredCotangent:
        other_terms: Cotangent | None = other
        if isinstance(other, PiecewiseCotangent) and type(other) is type(self):
            if provably_at_most(2 * math.prod(self.shape) + 1, self.stored_size):  # The dense sum takes less memory.
                self.other_terms = self.resolve(with_mask=True)
                self.keys, self.parts = [], []
                self.stored_size = 0
            self.stored_size += other.stored_size
            self.keys += other.keys
            self.parts += other.parts
            other_terms = other.other_terms
        if other_terms is not None:
            self.other_terms = other_terms if self.other_terms is None else accumulate(self.other_terms, other_terms)
        return self

    def resolve(self, with_mask: bool) -> Value | MaskedCotangent:
        other_terms = None if self.other_terms is None else resolve(self.other_terms, with_mask)
        total: Value | MaskedCotangent = self.assemble([to_dense(part) for part in self.parts])
        some_masked = any(isinstance(part, MaskedCotangent) for part in self.parts)
        has_dense_term = other_terms is not None and not isinstance(other_terms, MaskedCotangent)
        if with_mask and not has_dense_term and (some_masked or not self.covers_all()):
            total = MaskedCotangent(to_dense(total), self.assemble([mask_of(part) for part in self.parts]))
        return total if other_terms is None else resolve(accumulate(total, other_terms), with_mask)


def resolve(g: Cotangent, with_mask: bool) -> Value | MaskedCotangent:
    """Sum up `g` if it is deferred. `with_mask` asks for a mask of the elements that its parts contribute to."""
    return g.resolve(with_mask) if isinstance(g, DeferredCotangent) else g


def to_dense(g: Cotangent) -> Value:
    """Return `g` as a plain value, without a mask."""
    g = resolve(g, with_mask=False)
    return g.value if isinstance(g, MaskedCotangent) else g


def cast_cotangent(g: Cotangent, dtype: DType) -> Value | MaskedCotangent:
    """Return `g` cast to `dtype`, keeping its mask."""
    g = resolve(g, with_mask=True)
    return MaskedCotangent(cast(g.value, dtype), g.mask) if isinstance(g, MaskedCotangent) else cast(g, dtype)


def widen_cotangent(g: Cotangent) -> Cotangent:
    """Cast a half-precision `g`, which enters the backward pass from outside, to float32. The pass sums in float32."""
    if isinstance(g, DeferredCotangent):
        return g
    dtype = (g.value if isinstance(g, MaskedCotangent) else g).dtype
    return cast_cotangent(g, compute_dtype(dtype)) if is_half(dtype) else g


def mask_of(g: Value | MaskedCotangent) -> Value:
    """Return the mask of `g` in the shape of its value. A dense cotangent selects every element."""
    return full_mask(g) if isinstance(g, MaskedCotangent) else broadcast_scalar(g.shape, True, bool_)


def accumulate(a: Cotangent, b: Cotangent) -> Cotangent:
    """Return the sum of two cotangents. An element is masked out only if it is masked out in both."""
    if type(a) is np.ndarray and type(b) is np.ndarray and a.size < MIN_KERNEL_SIZE:
        total: Value = a + b
        return total
    if isinstance(a, DeferredCotangent):
        return a.add(b)
    if isinstance(b, DeferredCotangent):
        return b.add(a)
    x = a.value if isinstance(a, MaskedCotangent) else a
    y = b.value if isinstance(b, MaskedCotangent) else b
    total = ELEMENTWISE["add"](x, y) if is_large_array(x) else x + y
    if isinstance(a, MaskedCotangent) and isinstance(b, MaskedCotangent):
        return MaskedCotangent(total, a.mask | b.mask)
    return total
