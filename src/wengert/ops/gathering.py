"""Ops that index with integer arrays: gather, scatter, and the range check that makes both safe."""

import math
import typing
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import accumulation_dtype, bool_, compute_dtype, int64
from wengert.core.eager_kernels import MIN_KERNEL_SIZE, eager_kernels
from wengert.core.op import Op
from wengert.core.shapes import Shape, broadcast_shapes
from wengert.core.sizes.numbers import estimate, guard_at_most, is_bounded, is_symbolic, open_scopes
from wengert.core.sizes.substitution import SizeMap, map_sizes
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import Sum, broadcast, broadcast_batch_axis
from wengert.ops.cotangents import PiecewiseCotangent
from wengert.ops.elementwise import add, equal, less, maximum, minimum
from wengert.ops.linear import broadcast_scalar, full_mask, zeros_like
from wengert.ops.ordering import iota
from wengert.ops.pointwise import cast, where
from wengert.ops.shaping import pad_batch, reshape
from wengert.ops.slicing import concat

_INT64_MAX = 2**63 - 1
_VARYING = "varying"  # How a message shows a *bounded size*: one that the body of a loop or a branch computes.
_MIN_SCATTER_KERNEL_SIZE = MIN_KERNEL_SIZE // 4  # `np.add.at` is slow, so a kernel pays off early
MANY_UPDATES = 1 << 13  # with more updates than this, `scatter_add` accumulates in double precision


@dataclass(slots=True, unsafe_hash=True)
class BoundsCheck(Op):
    """The identity on integers, which raises unless all of them lie from `low` to `high`, inclusive.

    Attributes:
        error: The class of the exception.
        message: Its text, in which `{}` stands for the offending number.
        details: Further arguments for `message.format`. Sizes belong here, because they may be symbolic.
    """

    low: int
    high: int
    error: type[Exception]
    message: str
    details: tuple[object, ...] = ()
    can_fail = True

    def describe(self) -> str:
        return f"check[{self.low}..{self.high}]"

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> Value:
        return self(where(is_active, args[0], self.low))

    def verify(self, least: int, greatest: int) -> None:
        """Raise unless the operand's minimum `least` and maximum `greatest` are in range."""
        if least < self.low or greatest > self.high:
            raise self.error(self.message.format(least if least < self.low else greatest, *self.details))

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        (x,) = args
        if x.size:
            self.verify(int(x.min()), int(x.max()))
        return x

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


class SizeCheck(BoundsCheck):
    """A check on which the shapes of later arrays rely.

    So under `vmap` it raises even for a batch element that does not take the enclosing branch or loop step.
    """

    __slots__ = ()

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> Value:
        return self(*args)


def saturated_int64(x: Value) -> Value:
    """Return the integers `x` as int64. A uint64 that does not fit becomes the largest int64 instead of wrapping."""
    return cast(minimum(x, _INT64_MAX) if x.dtype.kind == "u" and x.dtype.itemsize == 8 else x, int64)


def check_bounds(x: Value, low: int, high: int | None, error: type[Exception], message: str, *details: object) -> Value:
    """Return the integers `x` as int64, raising `error` unless they lie from `low` to `high` (None for no limit)."""
    x, high = saturated_int64(x), _INT64_MAX if high is None else high
    if open_scopes:  # The message is formatted after the run has ended, when a bounded size no longer has a value.
        details = map_sizes(details, typing.cast("SizeMap", lambda size: _VARYING if is_bounded(size) else size))
    if not (open_scopes and (is_bounded(low) or is_bounded(high))):
        return BoundsCheck(low, high, error, message, details)(x)
    is_wrong, no_error = less(x, low) | less(high, x), -_INT64_MAX - 1
    BoundsCheck(no_error, no_error, error, message, details)(where(is_wrong, maximum(x, no_error + 1), no_error))
    return where(is_wrong, 0, x)


def raise_if_any(is_wrong: Value, error: type[Exception], message: str) -> Value:
    """Raise `error` if any element of `is_wrong` is nonzero. In a compiled program, the check happens when it runs.

    Returns int64 zeros. Add them to a value to make that value depend on the check.
    """
    return check_bounds(is_wrong, 0, 0, error, message)


@dataclass(slots=True, unsafe_hash=True)
class Gather(Op):
    """Computes `x[i, j, ...]`. The operands are `x` and `count` integer arrays.

    The indices broadcast together and may be negative. The caller has checked that they are in range. The result has
    the shape of the indices, followed by the axes of `x` that are not indexed.
    """

    count: int
    uses_mask = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        x, indices = args[0], args[1:]
        is_large = indices[-1].size * math.prod(x.shape[self.count :]) >= MIN_KERNEL_SIZE
        if is_large and (result := eager_kernels().gather(x, indices)) is not None:
            return result
        picked: np.ndarray = x[indices]
        return picked

    def infer(self, *args: ArrayType) -> ArrayType:
        x, *indices = args
        return ArrayType(broadcast_shapes("index", *[i.shape for i in indices]) + x.shape[self.count :], x.dtype)

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return None if index else tuple(range(1, 1 + self.count))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        return self(tangents[0], *args[1:])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return GatherCotangent(shape, saved[1:-1], g)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return GatherCotangent(shape, saved[1:-1], g)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        batch_index, *indices = _batch_indices(args[1:], batched[1:], args[batched.index(True)].shape[0])
        return gather(args[0], [batch_index, *indices] if batched[0] else indices)


@dataclass(slots=True, unsafe_hash=True)
class Scatter(Op):
    """A copy of `x` after `x[i, j, ...] = updates`.

    The operands are `x`, `updates` and `count` integer arrays, which are as in `Gather`.
    `updates` has the shape of `x[i, j, ...]`. If an index repeats, the last update wins.
    """

    count: int
    uses_mask = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        result = np.array(args[0], order="C")
        self.write(result, args[1], args[2:])
        return result

    def write(self, target: np.ndarray, updates: np.ndarray, indices: Sequence[np.ndarray]) -> None:
        """Apply the `updates` to `target` in place."""
        # NumPy visits indices in memory order. Flattening them makes that row-major, which decides the last update.
        flat = tuple(i.ravel() for i in np.broadcast_arrays(*indices))
        target[flat] = updates.reshape(flat[0].shape + target.shape[self.count :])

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return tuple(range(2, 2 + self.count)) if index < 2 else None

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        dx, d_updates = (zeros_like(x) if t is None else t for x, t in zip(args[:2], tangents, strict=False))
        return self(dx, d_updates, *args[2:])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        # The result needs a mask even if `g` has none, or a NaN derivative of an overwritten element would spread.
        return self.vjp_masked(index, MaskedCotangent(g, broadcast_scalar((), True, bool_)), saved, shape)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        indices = saved[2:-1]
        slice_shape = g.value.shape[self.count :]
        index_shape = broadcast_shapes("index", *[i.shape for i in indices])
        if index == 0:
            # The overwritten elements of `x` get no cotangent, so they are cleared in both the value and the mask.
            value, mask = (
                self(x, broadcast_scalar(index_shape + slice_shape, 0, x.dtype), *indices)
                for x in (g.value, full_mask(g))
            )
            return MaskedCotangent(value, mask)
        if not index_shape:
            return MaskedCotangent(gather(g.value, indices), gather(full_mask(g), indices))
        # Only the last update of each element gets a cotangent.
        is_last = _is_last_update(indices, index_shape, g.value.shape[: self.count])
        is_last = reshape(is_last, index_shape + (1,) * len(slice_shape))
        is_selected = is_last & gather(full_mask(g), indices)
        return MaskedCotangent(where(is_selected, gather(g.value, indices), 0), is_selected)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        x, updates = broadcast_batch_axis(args, batched)[:2]
        return type(self)(self.count + 1)(x, updates, *_batch_indices(args[2:], batched[2:], x.shape[0]))


def _is_last_update(indices: Sequence[Value], index_shape: Shape, indexed_shape: Shape) -> Value:
    """Return whether each position of `indices` is the last that points to its element of the indexed axes."""
    count = math.prod(index_shape)
    if is_symbolic((count,)) or count**2 >= estimate(math.prod(indexed_shape)):
        # Number the updates 0, 1, 2, ... and scatter those numbers. Each element keeps the number of its last update.
        numbers = iota(index_shape)
        last_numbers = Scatter(len(indices))(broadcast_scalar(indexed_shape, -1, int64), numbers, *indices)
        return gather(last_numbers, indices) <= numbers
    # A few updates are compared in pairs, so that a step of a loop does no work for the rest of a large array.
    is_overwritten_by = iota((count, 1)) < iota((1, count))
    for index, size in zip(indices, indexed_shape, strict=True):
        position = broadcast(where(index < 0, add(index, size), index), index_shape)
        is_overwritten_by = is_overwritten_by & equal(reshape(position, (count, 1)), reshape(position, (1, count)))
    return ~Sum((1,))(is_overwritten_by)


class ScatterAdd(Scatter):
    """Like `Scatter`, but adds the updates to `x`. Updates with the same index all count."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        x, updates, *indices = args
        if (
            updates.size >= _MIN_SCATTER_KERNEL_SIZE
            and (result := eager_kernels().scatter_add(x, updates, indices)) is not None
        ):
            return result
        return super().evaluate(*args)

    def write(self, target: np.ndarray, updates: np.ndarray, indices: Sequence[np.ndarray]) -> None:
        np.add.at(target, tuple(indices), updates)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return gather(g, saved[2:-1]) if index else g

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return MaskedCotangent(gather(g.value, saved[2:-1]), gather(full_mask(g), saved[2:-1])) if index else g


class GatherCotangent(PiecewiseCotangent[Sequence[Value]]):
    """The deferred cotangent of an array that was gathered from. Each key holds the index arrays of one gather."""

    def assemble(self, parts: list[Value]) -> Value:
        return sum_of_scatters(self.shape, self.keys, parts)


def sum_of_scatters(shape: Shape, keys: Sequence[Sequence[Value]], parts: Sequence[Value]) -> Value:
    """Add each part to zeros at the index arrays in its key. Keys with equally many index arrays share one scatter."""
    total: Value = broadcast_scalar(shape, 0, parts[0].dtype)
    for count in sorted(set(map(len, keys))):
        group = [(part, *key) for key, part in zip(keys, parts, strict=True) if len(key) == count]
        if len(group) == 1:
            updates, *indices = group[0]
        else:
            flat = [_flatten_updates(*member) for member in group]
            updates, *indices = [concat(arrays, 0) for arrays in zip(*flat, strict=True)]
        total = scatter_add(total, updates, indices)
    return total


def _flatten_updates(updates: Value, *indices: Value) -> list[Value]:
    """Return `updates` and `indices` with the axes of the broadcast indices flattened into one."""
    index_shape = broadcast_shapes("index", *[i.shape for i in indices])
    size = math.prod(index_shape)
    return [
        reshape(updates, (size, *updates.shape[len(index_shape) :])),
        *[reshape(broadcast(i, index_shape), (size,)) for i in indices],
    ]


def scatter_add(x: Value, updates: Value, indices: Sequence[Value]) -> Value:
    """Return `x` with `updates` added at `indices`.

    Many updates may hit one element, whose total would stop growing in a narrow dtype, so the sums use a wider one.
    """
    count = math.prod(broadcast_shapes("index", *[i.shape for i in indices]))
    dtype = compute_dtype(x.dtype) if guard_at_most(count, MANY_UPDATES) else accumulation_dtype(x.dtype)
    return cast(ScatterAdd(len(indices))(cast(x, dtype), cast(updates, dtype), *indices), x.dtype)


def gather(x: Value, indices: Sequence[Value]) -> Value:
    return Gather(len(indices))(x, *indices)


def _batch_indices(indices: Sequence[Value], batched: Sequence[bool], size: int) -> list[Value]:
    """Return an index for the batch axis followed by `indices`, reshaped to broadcast with the batch axis first."""
    ndim = max(i.ndim - is_batch for i, is_batch in zip(indices, batched, strict=True))
    padded = [pad_batch(i, ndim) if is_batch else i for i, is_batch in zip(indices, batched, strict=True)]
    return [pad_batch(iota((size,)), ndim), *padded]
