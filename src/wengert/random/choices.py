"""Samplers that choose or reorder items: `categorical`, `permutation` and `choice`."""

from __future__ import annotations

import math

import numpy as np

from wengert.arrays import elementwise as ew
from wengert.arrays.creation import arange
from wengert.arrays.indexing import take
from wengert.arrays.sequences import cumulative_sum
from wengert.arrays.shaping import expand_dims
from wengert.arrays.sorting import argsort, searchsorted, top_k
from wengert.core.dtypes import DType, DTypeLike, as_dtype, compute_dtype, float64, float_info, int64, uint32
from wengert.core.shapes import Ints, Shape, as_axis, as_int, as_shape
from wengert.core.sizes.numbers import derive
from wengert.ops.gathering import check_bounds
from wengert.random.compiled_draws import compiled_if_large
from wengert.random.distributions import dtype_for, minus_uniform, sample_shape, unit_uniform
from wengert.random.integers import randint
from wengert.random.keys import as_key, bits, split_unchecked
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.placement import place
from wengert.tensors.promotion import as_inexact
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.utils.habit_hooks import explains_arguments

_MAX_UNSHIFTED_LOGIT = 100  # Beyond this magnitude, adding noise to a logit would round away too much of the noise.


def _place_key(key: Tensor, like: Tensor) -> Tensor:
    """Return `key` on the device of `like`, so that the random numbers are computed there."""
    return wrap(place(to_value(key, "random"), like.device))


def _one_minus_uniform(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Sample uniformly from (0, 1], with extra random bits that make samples near 0 accurate."""
    return minus_uniform(key, shape, wrap(np.ones((), dtype)))


@compiled_if_large
def _gumbel(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Sample the standard Gumbel distribution, as `-log(-log(u))` for a uniform `u`.

    An unlikely class wins only when its `u` is close to 1, so the formula uses `1 - u`, which is accurate there.
    """
    below_one = 1 - float(float_info(dtype).epsneg)
    one_minus_u = ew.minimum(_one_minus_uniform(key, shape, dtype), below_one)
    return -ew.log(-ew.log1p(-one_minus_u))


def _check_indices_fit(count: int, dtype: DType, caller: str) -> None:
    """Raise if `dtype` is an integer dtype that cannot hold every index below `count`."""
    if dtype.kind in "iu" and count - 1 > np.iinfo(dtype).max:
        raise ValueError(f"{caller}: the numbers below {count} do not fit {dtype}; pass a wider dtype")


def _check_all(condition: Tensor, message: str, *details: int) -> Tensor:
    """Raise `ValueError` unless `condition` is true everywhere, and return 0.

    The caller adds the 0 to its result, so that a compiled program runs the check before it uses that result.
    In `message`, `{1}` is replaced by the first of the `details`, which may be a symbolic size.
    """
    return wrap(check_bounds(to_value(~condition.all(), "random"), 0, 0, ValueError, message, *details))


@explains_arguments
def categorical(
    key: ArrayLike, logits: ArrayLike, axis: int = -1, shape: Ints | None = None, dtype: DTypeLike = int64
) -> Tensor:
    """Sample class indices with the probabilities `softmax(logits, axis)`.

    Args:
        key: A key from `key`, `split` or `next_key`.
        logits: Unnormalized log probabilities. A class with logit -inf is never drawn. NaN, or a distribution whose
            logits are all -inf, raises `ValueError`.
        axis: The axis of `logits` that runs over the classes.
        shape: The shape of the result, by default that of `logits` without `axis`. Add leading axes to draw several
            samples from each distribution.
        dtype: The integer dtype of the result.

    >>> logits = wg.tensor([[0.0, -wg.inf], [-wg.inf, 0.0]])
    >>> wg.random.categorical(wg.random.key(0), logits, shape=(3, 2)).tolist()
    [[0, 1], [0, 1], [0, 1]]
    """
    logits = as_inexact(logits, "categorical").detach()
    dtype = dtype_for(dtype, "categorical", "iu")
    axis = as_axis(axis, logits.ndim, "categorical")
    logits = logits.astype(compute_dtype(logits.dtype))
    class_count = logits.shape[axis]
    if not class_count:
        raise ValueError(f"categorical: logits of shape {logits.shape} have no class along axis {axis}")
    _check_indices_fit(class_count, dtype, "categorical")

    # The Gumbel-max trick: add Gumbel noise to each logit, and take the argmax.
    max_logit = logits.max(axis)
    noise_shape = list(sample_shape(shape, "categorical", max_logit))
    noise_shape.insert(len(noise_shape) - max_logit.ndim + axis, class_count)
    # Subtract the maximum from large logits, which leaves their probabilities the same. Logits of inf become 0 and tie.
    shift = expand_dims(ew.where(abs(max_logit) > _MAX_UNSHIFTED_LOGIT, max_logit, 0), axis)
    shifted = ew.where(logits == shift, 0, logits - shift)
    noisy = _gumbel(_place_key(as_key(key, "categorical"), logits), tuple(noise_shape), logits.dtype) + shifted
    zero = _check_all(max_logit > -math.inf, "categorical: each row of logits needs a logit above -inf, and no NaN")
    return (noisy.argmax(axis - logits.ndim) + zero).astype(dtype)


def _as_population(x: ArrayLike, axis: int, dtype: DTypeLike | None, caller: str) -> tuple[Tensor, int]:
    """Return the items to choose from, and the axis that they lie along. An integer `n` stands for `arange(n)`."""
    items = as_tensor(x, caller)
    if items.ndim:
        return items, as_axis(axis, items.ndim, caller)
    (count,) = as_shape(as_int(x, caller, "a count"), caller)
    _check_indices_fit(count, int64 if dtype is None else as_dtype(dtype, caller), caller)
    return arange(count), 0


def _count_rounds(count: int) -> int:
    return math.ceil(3 * math.log(max(count, 1)) / math.log(2**32 - 1))


def _shuffled_indices(key: Tensor, count: int) -> Tensor:
    """Return a random permutation of `arange(count)`.

    Each round sorts by 32 random bits. As in JAX, the rounds together draw at least `3 * log2(count)` bits, so that two
    items are unlikely to tie in all of them.
    """
    order = arange(count)
    for _ in range(derive(_count_rounds, count, low=0)):  # A symbolic `count` gets a guard on the number of rounds.
        key, subkey = split_unchecked(key, (2,))
        order = take(order, argsort(bits(subkey, (count,), uint32)))
    return order


@explains_arguments
def permutation(key: ArrayLike, x: ArrayLike, axis: int = 0, *, dtype: DTypeLike | None = None) -> Tensor:
    """Return a copy of `x` with its slices along `axis` in a random order.

    Args:
        key: A key from `key`, `split` or `next_key`.
        x: The tensor to shuffle, or an integer `n` to shuffle `arange(n)`.
        axis: The axis to shuffle.
        dtype: The dtype of the result, by default that of `x`, or int64 for an integer.

    >>> sorted(wg.random.permutation(wg.random.key(0), 4).tolist())
    [0, 1, 2, 3]
    """
    items, axis = _as_population(x, axis, dtype, "permutation")
    order = _shuffled_indices(as_key(key, "permutation"), items.shape[axis])
    return take(items, order, axis).astype(items.dtype if dtype is None else dtype)


@explains_arguments
def choice(
    key: ArrayLike,
    a: ArrayLike,
    shape: Ints = (),
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = 0,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Sample slices of `a` along an axis, with or without replacement.

    Args:
        key: A key from `key`, `split` or `next_key`.
        a: The tensor to choose from, or an integer `n` to choose from `arange(n)`.
        shape: The shape of the draws. It replaces `axis` in the shape of the result.
        replace: If False, no slice is chosen twice.
        p: A finite, nonnegative weight for each slice. Unlike in NumPy, the weights need not sum to 1. By default all
            slices are equally likely.
        axis: The axis to choose along.
        dtype: The dtype of the result, by default that of `a`, or int64 for an integer.

    >>> wg.random.choice(wg.random.key(0), wg.tensor([10, 20, 30]), (4,), p=[0, 5, 0])
    Tensor([20, 20, 20, 20], dtype=int64)
    """
    key = as_key(key, "choice")
    sizes = as_shape(shape, "choice")
    items, axis = _as_population(a, axis, dtype, "choice")
    count = items.shape[axis]
    draws = math.prod(sizes)
    if not (replace and count) and draws > count:
        remedy = "" if replace else ", or replace=True"
        raise ValueError(f"choice: {draws} draws need more than {count} items{remedy}")
    if p is not None and draws:
        indices = _weighted_indices(key, as_inexact(p, "choice").detach(), count, sizes, replace)
    elif replace:
        indices = randint(key, sizes, 0, max(count, 1))
    else:
        indices = _shuffled_indices(key, count)[:draws]
    return take(items, indices.reshape(sizes), axis).astype(items.dtype if dtype is None else dtype)


def _weighted_indices(key: Tensor, weights: Tensor, count: int, shape: Shape, replace: bool) -> Tensor:
    """Sample indices below `count` with probabilities proportional to `weights`."""
    if weights.shape != (count,):
        raise ValueError(f"choice: p must have shape ({count},), a weight for each item, not {weights.shape}")
    key = _place_key(key, weights)
    weights = weights.astype(compute_dtype(weights.dtype))
    min_positive = 1 if replace else math.prod(shape)
    is_valid = ((weights >= 0) & ew.isfinite(weights)).all() & ((weights > 0).sum() >= min_positive)
    message = "choice: p must be finite and not negative, and at least {1} of its weights must be positive"
    zero = _check_all(is_valid, message, min_positive)
    if not replace:  # the Gumbel top-k trick
        noisy = _gumbel(key, (count,), weights.dtype) + ew.log(weights)
        return top_k(noisy, math.prod(shape)).indices + zero
    # In float32 a small weight would vanish in the running sum. Dividing by the maximum keeps the sum from overflowing.
    cumulative = cumulative_sum(weights.astype(float64) / weights.max())
    # `minus_uniform` supplies the low bits that extend a float32 sample to 46 bits in float64.
    u = unit_uniform(key, shape, weights.dtype)
    one_minus_u = 1 - u.astype(float64) + minus_uniform(key, shape, u)
    return searchsorted(cumulative, cumulative[-1] * one_minus_u) + zero
