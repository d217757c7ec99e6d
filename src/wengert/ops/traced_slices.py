"""Slices whose bounds the body of a loop or a branch computes, as in `x[i : i + k]` or `x[:i]`.

The length of such a slice may be a *bounded size*: a symbol whose value differs from step to step. Its *capacity* is
its upper bound, for which memory is planned. A *formula* is a traced integer written as a polynomial over symbols.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from wengert.core.dtypes import int64
from wengert.core.op import Stager, staging
from wengert.core.sizes.bounded import BoundedScope
from wengert.core.sizes.numbers import bounds, is_bounded, provably_equal, resolve
from wengert.core.sizes.ranges import Positions, count_steps, positions
from wengert.core.values import Tracer, Value, unwrapped
from wengert.ops import elementwise as ew
from wengert.ops.gathering import saturated_int64
from wengert.ops.pointwise import scalar_value, where

Integer: TypeAlias = int | Value
_HUGE = 2**62  # No axis is this long, so a slice bound beyond it selects up to an end of the axis.


class BodyStager(Stager):
    """The level that stages the body of a loop or a branch. `interpreters/bounded_sizes.py` implements it."""

    sizes: BoundedScope

    def formula_of(self, x: Integer) -> int:
        """Return the integer scalar `x` as a polynomial, with a symbol for each loop counter or opaque integer."""
        raise NotImplementedError

    def is_size(self, formula: int) -> bool:
        """Return whether `formula` depends only on sizes, so that it can be part of a shape."""
        raise NotImplementedError

    def bounded_size(self, length: Value, capacity: int, key: int) -> int:
        """Return the int64 scalar `length`, from 0 to `capacity`, as a size. Equal keys give the same symbol."""
        raise NotImplementedError

    def size_at_most(self, length: Value, limit: int) -> int:
        """Return the int64 scalar `length` as a size. The caller knows that it lies from 0 to `limit`."""
        raise NotImplementedError

    def note_mask(self, mask: Value, total: Value, indices: Sequence[Value]) -> None:
        """Record that `mask` has `total` true elements, at `indices`."""
        raise NotImplementedError

    def capacity_of(self, formula: int) -> int | None:
        """Return an upper bound of `formula` that is the same in every step, or None if none is known."""
        raise NotImplementedError


def body_stager_of(x: Value) -> BodyStager | None:
    """Return the body that is being traced, if `x` is one of its values and is not batched."""
    body, x = staging.level, unwrapped(x)
    return (
        body if isinstance(body, BodyStager) and isinstance(x, Tracer) and x.level in (body, body.constants) else None
    )


def traced_slice(
    body: BodyStager, start: Integer | None, stop: Integer | None, step: int, size: int
) -> tuple[Positions, Value | None]:
    """Return the positions that a slice takes from an axis of `size`, and the offset that shifts them, if any.

    The offset is clamped, so the positions lie within the axis even for a batch element that does not take this
    branch or loop step. `vmap` runs the step for such an element too, with its checks switched off.
    """
    first, last = (0, size) if step > 0 else (-1, size - 1)
    ends = (first, last) if step > 0 else (last, first)
    begin, end = (
        default if bound is None else _clamp(body, bound, first, last, size)
        for bound, default in zip((start, stop), ends, strict=True)
    )
    capacity = body.capacity_of(size)
    assert capacity is not None
    if isinstance(begin, int) and not is_bounded(begin) and not is_bounded(size):
        capacity = count_steps(begin, ends[1], step)
    low, high = -math.inf, math.inf  # The bounds of the distance from `start` to `stop`.
    if start is not None and stop is not None:
        low, high = bounds((body.formula_of(stop) - body.formula_of(start)) * (1 if step > 0 else -1))
    # Clamping never lengthens a slice whose bounds are in order.
    if low >= 0 and high <= bounds(capacity)[1] * abs(step) and high < _HUGE:
        capacity = min(count_steps(0, int(high), abs(step)), capacity)
    length = _length(body, *((begin, end) if step > 0 else (end, begin)), abs(step), capacity)
    if low == high == 1:
        body.sizes.single_positions.append(length)
    if provably_equal(length, 0):
        return range(0), None
    if isinstance(begin, int):
        return positions(begin, length, step), None
    span = (length - 1) * step
    lowest, highest = (0, size - 1 - span) if step > 0 else (-span, size - 1)
    return positions(0, length, step), ew.maximum(ew.minimum(begin, highest), lowest)


def _clamp(body: BodyStager, bound: Integer, first: int, last: int, size: int) -> Integer:
    """Return the slice bound as Python reads it: add `size` if it is negative, and clamp it to `[first, last]`."""
    if type(bound) is int:
        bound = max(-_HUGE, min(bound, _HUGE))
    formula = body.formula_of(bound)
    if body.is_size(formula) and not is_bounded(formula) and not is_bounded(size):
        return max(formula + size, first) if formula < 0 else min(formula, last)
    value = bound if isinstance(bound, int) else saturated_int64(bound)
    if body.sizes.proves_order(0, formula, last):
        return formula if body.is_size(formula) else value
    value = _as_value(value)
    if body.sizes.proves_order(0, formula, _HUGE):
        return ew.minimum(value, last)
    return where(value < 0, ew.maximum(ew.add(value, size), first), ew.minimum(value, last))


def _length(body: BodyStager, low: Integer, high: Integer, step: int, capacity: int) -> int:
    """Return `len(range(low, high, step))` for a positive `step`, which is at most `capacity`."""
    distance = resolve(body.formula_of(high) - body.formula_of(low))
    length = (distance + step - 1) // step
    if body.is_size(distance) and body.sizes.proves_order(0, distance) and body.sizes.proves_order(length, capacity):
        return length
    if provably_equal(capacity, 0):
        return 0
    count = _as_value(high) if provably_equal(body.formula_of(low), 0) else ew.subtract(_as_value(high), low)
    count = count if step == 1 else ew.floor_divide(count + (step - 1), step)
    return body.bounded_size(ew.maximum(count, 0), capacity, length)


def _as_value(x: Integer) -> Value:
    return scalar_value(x, int64) if isinstance(x, int) else x
