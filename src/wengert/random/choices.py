"""Random picks and orders."""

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
from wengert.ops.gathering import refuse
from wengert.random.distributions import dtype_for, margin, shape_for, unit
from wengert.random.integers import randint
from wengert.random.keys import as_key, bits, children, compiled_if_large
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import as_inexact
from wengert.tensors.tensor import Tensor, as_tensor, wrap


def _complement(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """Uniform on (0, 1], and accurate close to 0."""
    return margin(key, shape, wrap(np.ones((), dtype)))


@compiled_if_large
def _gumbel(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    """An unlikely class wins only by a draw close to 1, so the distance from 1 is what must be accurate."""
    return -ew.log(-ew.log1p(-ew.minimum(_complement(key, shape, dtype), 1 - float(float_info(dtype).epsneg))))


def _require_room(count: int, dtype: DType, caller: str) -> None:
    if dtype.kind in "iu" and count - 1 > np.iinfo(dtype).max:
        raise ValueError(f"{caller}: the numbers below {count} do not fit {dtype}; pass a wider dtype")


def _required(condition: Tensor, message: str) -> Tensor:
    """0, once the condition is known to hold everywhere."""
    return wrap(refuse(to_value(~condition.all(), "random"), ValueError, message))


def categorical(
    key: ArrayLike, logits: ArrayLike, axis: int = -1, shape: Ints | None = None, dtype: DTypeLike = int64
) -> Tensor:
    """Classes, drawn with the probabilities `softmax(logits, axis)`. `shape` may add draws before the other axes."""
    scores, chosen = as_inexact(logits, "categorical").detach(), dtype_for(dtype, "categorical", "iu")
    at, scores = as_axis(axis, scores.ndim, "categorical"), scores.astype(compute_dtype(scores.dtype))
    if not scores.shape[at]:
        raise ValueError(f"categorical: logits of shape {scores.shape} have no class along axis {at}")
    _require_room(scores.shape[at], chosen, "categorical")
    best = scores.max(at)
    sizes = list(shape_for(shape, "categorical", best))
    sizes.insert(len(sizes) - best.ndim + at, scores.shape[at])
    offset = expand_dims(ew.where(abs(best) > 100, best, 0), at)  # beside large logits the noise would round away
    shifted = ew.where(scores == offset, 0, scores - offset)  # infinite logits share equally
    noisy = _gumbel(as_key(key, "categorical").to(scores.device), tuple(sizes), scores.dtype) + shifted
    zero = _required(best > -math.inf, "categorical: each row of logits needs one above -inf, and no NaN")
    return (noisy.argmax(at - scores.ndim) + zero).astype(chosen)


def _items(x: ArrayLike, axis: int, dtype: DTypeLike | None, caller: str) -> tuple[Tensor, int]:
    if (items := as_tensor(x, caller)).ndim:
        return items, as_axis(axis, items.ndim, caller)
    (count,) = as_shape(as_int(x, caller, "a count"), caller)
    _require_room(count, int64 if dtype is None else as_dtype(dtype, caller), caller)
    return arange(count), 0


def _shuffled(key: Tensor, count: int) -> Tensor:
    """Sorts by random bits, often enough that a tie in every round is unlikely."""
    order = arange(count)
    for _ in range(math.ceil(3 * math.log(max(count, 1)) / math.log(2**32 - 1))):
        key, spent = children(key, (2,))
        order = take(order, argsort(bits(spent, (count,), uint32)))
    return order


def permutation(key: ArrayLike, x: ArrayLike, axis: int = 0, *, dtype: DTypeLike | None = None) -> Tensor:
    """The slices of `x` along `axis` in a random order. An integer stands for `arange` of it."""
    items, at = _items(x, axis, dtype, "permutation")
    return take(items, _shuffled(as_key(key, "permutation"), items.shape[at]), at).astype(
        items.dtype if dtype is None else dtype
    )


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
    """Random slices of `a` along `axis`, with chances in proportion to `p`. An integer stands for `arange` of it."""
    key, sizes, (items, at) = as_key(key, "choice"), as_shape(shape, "choice"), _items(a, axis, dtype, "choice")
    count, draws = items.shape[at], math.prod(sizes)
    if draws > count and not (replace and count):
        raise ValueError(f"choice: {draws} draws need more than {count} items{'' if replace else ', or replace=True'}")
    if p is None or not draws:
        picks = randint(key, sizes, 0, max(count, 1)) if replace else _shuffled(key, count)[:draws]
    else:
        picks = _weighted(key, as_inexact(p, "choice").detach(), count, sizes, replace)
    return take(items, picks.reshape(sizes), at).astype(items.dtype if dtype is None else dtype)


def _weighted(key: Tensor, weights: Tensor, count: int, shape: Shape, replace: bool) -> Tensor:
    if weights.shape != (count,):
        raise ValueError(f"choice: p must have shape ({count},), a weight for each item, not {weights.shape}")
    weights, needed = weights.astype(compute_dtype(weights.dtype)), 1 if replace else math.prod(shape)
    is_usable = ((weights >= 0) & ew.isfinite(weights)).all() & ((weights > 0).sum() >= needed)
    zero = _required(is_usable, f"choice: p must be finite and not negative, and at least {needed} of it positive")
    if not replace:
        return top_k(_gumbel(key.to(weights.device), (count,), weights.dtype) + ew.log(weights), needed).indices + zero
    # In float32 a small weight would vanish in the running sum, and without the scaling that sum could overflow.
    running = cumulative_sum(weights.astype(float64) / weights.max())
    # Extend the float32 draw to 46 bits in float64; `margin` supplies the low bits.
    leading = unit(key, shape, weights.dtype)
    return searchsorted(running, running[-1] * (1 - leading.astype(float64) + margin(key, shape, leading))) + zero
