"""`randint`, which samples uniform integers. A word here is one uint32 or uint64 of random bits."""

from __future__ import annotations

import numpy as np

from wengert.arrays import elementwise as ew
from wengert.arrays.indexing import as_index_array
from wengert.core.dtypes import DType, DTypeLike, int64, uint32, uint64
from wengert.core.shapes import Ints, Shape
from wengert.ops.gathering import raise_if_any
from wengert.random.compiled_draws import compiled_if_frequent, compiled_if_large
from wengert.random.distributions import dtype_for, sample_shape
from wengert.random.keys import as_key, bits, split_unchecked
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.tensor import Tensor, wrap
from wengert.utils.habit_hooks import explains_arguments


def _multiply_high(a: Tensor, b: Tensor) -> Tensor:
    """Return the upper word of the two-word product of the unsigned integers `a` and `b`."""
    half = 4 * a.dtype.itemsize
    mask = (1 << half) - 1
    a_high, a_low, b_high, b_low = a >> half, a & mask, b >> half, b & mask
    middle = a_high * b_low + (a_low * b_low >> half)
    return a_high * b_high + (middle >> half) + (a_low * b_high + (middle & mask) >> half)


def _scale_fraction(high: Tensor, low: Tensor, span: Tensor) -> Tensor:
    """Return `floor(span * f)`, where `f` is the fraction in [0, 1) whose bits are the words `high` and `low`."""
    carry = _multiply_high(low, span)
    # The comparison is true where adding `carry` to the lower word of `high * span` wraps around.
    return _multiply_high(high, span) + (high * span + carry < carry).astype(span.dtype)


@compiled_if_large
@compiled_if_frequent
def _uniform_below(key: Tensor, shape: Shape, dtype: DType, span: Tensor) -> Tensor:
    """Sample unsigned integers uniformly below `span`, with a bias below 2**-32. A span of 0 means all of `dtype`.

    For a span of up to half a word, the sample is a two-word number modulo `span`, as in JAX. For a wider span, JAX's
    arithmetic overflows and leaves only `low % span`. We keep that sample too, unless `low` falls in the last,
    incomplete run of `span` values, which would favor small results. That sample is redrawn from `high` and `extra`.
    """
    high, low, extra = (bits(subkey, shape, dtype) for subkey in split_unchecked(key, (3,)))
    span = span.astype(dtype)
    half_word = 2 ** (4 * dtype.itemsize)
    remainder = low % span
    word_mod_span = (half_word % span) ** 2 % span
    narrow_sample = (high % span * word_mod_span + remainder) % span
    is_in_complete_run = low - remainder <= ~span + 1  # the right side is `2**bits - span`
    wide_sample = ew.where(is_in_complete_run, remainder, _scale_fraction(high, extra, span))
    return ew.where(span == 0, low, ew.where(span <= half_word, narrow_sample, wide_sample))


def _as_bound(bound: ArrayLike, argument: str, offset: int, dtype: DType) -> tuple[Tensor, Tensor | bool]:
    """Return `bound - offset` as a 64-bit integer, and whether that number is outside the range of `dtype`."""
    wide_dtype = uint64 if dtype == uint64 else int64
    limits = np.iinfo(dtype)
    lowest, highest = limits.min + offset, limits.max + offset
    if type(bound) is int:
        is_outside = not lowest <= bound <= highest
        return wrap(to_value(0 if is_outside else bound - offset, "randint", wide_dtype)), is_outside
    x = wrap(as_index_array(bound, "randint", argument))
    x_limits = np.iinfo(x.dtype)
    return x.astype(wide_dtype) - offset, (x < max(lowest, x_limits.min)) | (x > min(highest, x_limits.max))


@explains_arguments
def randint(
    key: ArrayLike, shape: Ints, minval: ArrayLike, maxval: ArrayLike, dtype: DTypeLike | None = None
) -> Tensor:
    """Sample integers uniformly from `minval` up to but excluding `maxval`.

    An empty range, or one that does not fit `dtype`, raises `ValueError`.

    Args:
        key: A key from `key`, `split` or `next_key`.
        shape: The shape of the result. As in JAX, and unlike in NumPy and PyTorch, it comes before the bounds.
        minval: The smallest possible result, which broadcasts to `shape`.
        maxval: One more than the largest possible result, which broadcasts to `shape`.
        dtype: An integer dtype. By default the result is int64, but wherever the bounds fit int32, its values are
            those that int32 would give, so that they match JAX's.

    >>> dice = wg.random.randint(wg.random.key(0), (100,), 1, 7)
    >>> wg.unique_values(dice)
    Tensor([1, 2, 3, 4, 5, 6], dtype=int64)
    """
    key = as_key(key, "randint")
    out_dtype = dtype_for(int64 if dtype is None else dtype, "randint", "iu")
    first, is_first_outside = _as_bound(minval, "minval", 0, out_dtype)
    # Use the inclusive bound `maxval - 1`, which fits the dtype even where `maxval` does not.
    last, is_last_outside = _as_bound(maxval, "maxval", 1, out_dtype)
    sizes = sample_shape(shape, "randint", first, last)

    # The check returns zeros. Adding them to the span makes a compiled program run the check before it draws.
    is_invalid = (first > last) | is_first_outside | is_last_outside
    message = (
        f"randint: minval must be below maxval, and the range must fit {out_dtype}; "
        "the arguments are (key, shape, minval, maxval)"
    )
    zeros = wrap(raise_if_any(to_value(is_invalid, "randint"), ValueError, message))
    span = (last - first + 1).astype(uint64) + zeros.astype(uint64)

    fits_32_bits = (first >= -(2**31)) & (last < 2**31) if dtype is None else out_dtype.itemsize < 8
    are_python_ints = type(minval) is type(maxval) is int
    if isinstance(fits_32_bits, Tensor) and not are_python_ints:
        # The bounds may be traced or differ between elements, so draw with both word sizes and select.
        offsets_32 = _uniform_below(key, sizes, uint32, span)
        offsets_64 = _uniform_below(key, sizes, uint64, span)
        offsets = ew.where(fits_32_bits, offsets_32, offsets_64)
    else:
        offsets = _uniform_below(key, sizes, uint32 if fits_32_bits else uint64, span)
    return (first + offsets.astype(first.dtype)).astype(out_dtype)
