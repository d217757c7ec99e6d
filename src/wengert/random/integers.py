"""Uniform integers."""

import numpy as np

from wengert.arrays import elementwise as ew
from wengert.arrays.indexing import integers
from wengert.core.dtypes import DType, DTypeLike, int64, uint32, uint64
from wengert.core.shapes import Ints, Shape
from wengert.ops.gathering import refuse
from wengert.random.distributions import dtype_for, shape_for
from wengert.random.keys import as_key, bits, children, compiled_if_frequent, compiled_if_large
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.tensor import Tensor, wrap


def _high_product(a: Tensor, b: Tensor) -> Tensor:
    """The upper word of the product of two unsigned words."""
    half = 4 * a.dtype.itemsize
    mask = (1 << half) - 1
    a_high, a_low, b_high, b_low = a >> half, a & mask, b >> half, b & mask
    middle = a_high * b_low + (a_low * b_low >> half)
    return a_high * b_high + (middle >> half) + (a_low * b_high + (middle & mask) >> half)


def _scaled(high: Tensor, low: Tensor, span: Tensor) -> Tensor:
    """`span` times the fraction whose digits are two words, rounded down."""
    carry = _high_product(low, span)
    return _high_product(high, span) + (high * span + carry < carry).astype(span.dtype)


@compiled_if_large
@compiled_if_frequent
def _offsets(key: Tensor, shape: Shape, dtype: DType, span: Tensor) -> Tensor:
    """Uniform below `span`, where 0 stands for all of `dtype`. Two words for each draw keep the bias below 2**-32.

    JAX takes the remainder of two words, but for a span wider than half a word its arithmetic leaves only the lower.
    That draw is kept unless it falls in the last, incomplete run of `span` values, which would favour small offsets.
    """
    (high, low, spare), span = (bits(one, shape, dtype) for one in children(key, (3,))), span.astype(dtype)
    root, remainder = 2 ** (4 * dtype.itemsize), low % span
    narrow = (high % span * ((root % span) ** 2 % span) + remainder) % span
    wide = ew.where(low - remainder <= ~span + 1, remainder, _scaled(high, spare, span))
    return ew.where(span == 0, low, ew.where(span <= root, narrow, wide))


def _bound(given: ArrayLike, argument: str, excess: int, dtype: DType) -> tuple[Tensor, Tensor | bool]:
    """`given - excess` in 64 bits of `dtype`'s signedness, and whether it lies outside `dtype`."""
    limits, joint = np.iinfo(dtype), uint64 if dtype == uint64 else int64
    least, greatest = limits.min + excess, limits.max + excess
    if type(given) is int:
        is_outside = not least <= given <= greatest
        return wrap(to_value(0 if is_outside else given - excess, "randint", joint)), is_outside
    x = wrap(integers(given, "randint", argument))
    own = np.iinfo(x.dtype)
    return x.astype(joint) - excess, (x < max(least, own.min)) | (x > min(greatest, own.max))


def randint(
    key: ArrayLike, shape: Ints, minval: ArrayLike, maxval: ArrayLike, dtype: DTypeLike | None = None
) -> Tensor:
    """Uniform integers from `minval` up to but without `maxval`.

    Without a `dtype` they are int64, and are drawn as int32 wherever the bounds fit that, as JAX's are.
    """
    key, chosen = as_key(key, "randint"), dtype_for(int64 if dtype is None else dtype, "randint", "iu")
    first, is_first_outside = _bound(minval, "minval", 0, chosen)
    last, is_last_outside = _bound(maxval, "maxval", 1, chosen)  # it fits the dtype even where `maxval` does not
    sizes = shape_for(shape, "randint", first, last)
    is_wrong = (first > last) | is_first_outside | is_last_outside
    message = f"randint: minval must be below maxval, and the range must fit {chosen}; the shape comes before them"
    zeros = wrap(refuse(to_value(is_wrong, "randint"), ValueError, message))
    span = (last - first + 1).astype(uint64) + zeros.astype(uint64)
    is_narrow = (first >= -(2**31)) & (last < 2**31) if dtype is None else chosen.itemsize < 8
    if isinstance(is_narrow, Tensor) and not type(minval) is type(maxval) is int:
        offsets = ew.where(is_narrow, _offsets(key, sizes, uint32, span), _offsets(key, sizes, uint64, span))
    else:
        offsets = _offsets(key, sizes, uint32 if is_narrow else uint64, span)
    return (first + offsets.astype(first.dtype)).astype(chosen)
