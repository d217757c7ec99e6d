"""Computes with shapes, and validates the integers, shapes and axes that users pass.

The `as_*` functions convert a user's argument or raise. For the error message, they take `caller`, the name of the
public function, and `argument`, the name of its parameter.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import SupportsIndex, TypeAlias

import numpy as np

from wengert.core.sizes.bounded import broadcasts_as_one, demand_equal
from wengert.core.sizes.numbers import (
    Size,
    exact_quotient,
    example,
    is_bounded,
    is_symbolic,
    pin,
    provably_equal,
    resolve,
)

Shape: TypeAlias = tuple[int, ...]
Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


MAX_AXES = 64  # as in NumPy
_MAX_ELEMENTS = 2**56  # More than any memory holds, but small enough that the size in bytes fits in 64 bits.


def as_int(number: object, caller: str, argument: str) -> int:
    """Return `number` as an int that fits in int64. Under a dynamic `jit`, the result may be a symbolic `Size`."""
    integer = number if type(number) is int else as_unbounded_int(number, caller, argument)
    if type(integer) is int and not -(2**63) <= integer < 2**63:
        raise OverflowError(f"{caller}: {argument} must fit 64 bits, but is {integer}")
    return integer


def as_unbounded_int(number: object, caller: str, argument: str) -> int:
    """Return `number` as an int of any size. Bools, floats and arrays with axes are rejected."""
    if type(number) is int:  # The check against a protocol below takes many microseconds.
        return number
    if isinstance(number, bool) or not isinstance(number, SupportsIndex):
        raise TypeError(f"{caller}: {argument} must be an integer, not {type(number).__name__} {number!r}")
    if shape := getattr(number, "shape", ()):
        raise TypeError(f"{caller}: {argument} must be an integer, not an array of shape {shape}")
    return index_or_size(number)


def index_or_size(number: SupportsIndex) -> int:
    """Like `operator.index`, but a `Size` stays symbolic, and an integer tensor may become a `Size`."""
    if type(number) is Size:
        return resolve(number)
    as_size: Callable[[], int] | None = getattr(number, "_as_size", None)
    return operator.index(number) if as_size is None else as_size()


def as_positive_int(number: object, caller: str, argument: str) -> int:
    integer = as_int(number, caller, argument)
    if integer < 1:
        raise ValueError(f"{caller}: {argument} must be at least 1, not {integer}")
    return integer


def as_ints(
    numbers: object, caller: str, argument: str, convert: Callable[[object, str, str], int] = as_int
) -> tuple[int, ...]:
    """Return one integer, or a sequence or array of integers, as a tuple. `convert` validates each integer."""
    if isinstance(numbers, tuple | list | range) or (isinstance(numbers, Iterable) and getattr(numbers, "ndim", False)):
        return tuple([convert(n, caller, argument) for n in numbers])
    return (convert(numbers, caller, argument),)


def as_shape(shape: object, caller: str) -> Shape:
    sizes = as_ints(shape, caller, "shape", as_unbounded_int)
    if any(size < 0 for size in sizes):
        raise ValueError(f"{caller}: shape {sizes} has a negative size")
    return checked_shape(sizes, caller)


def checked_shape(shape: Shape, caller: str) -> Shape:
    """Return `shape`, or raise if it has too many axes or elements. Axes of size 0 are left out of the count."""
    if len(shape) > MAX_AXES:
        raise ValueError(f"{caller}: an array has at most {MAX_AXES} axes, not {len(shape)}")
    # A symbolic shape is checked when its array is allocated.
    if not is_symbolic(shape) and math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise MemoryError(f"{caller}: no memory holds an array of shape {shape}")
    return shape


def as_axis(axis: object, ndim: int, caller: str, argument: str = "axis") -> int:
    """Return `axis` as a non-negative index. A negative axis counts from the end."""
    index = axis if type(axis) is int else pin(as_int(axis, caller, argument))
    if not -ndim <= index < ndim:
        remedy = f"use {-ndim} to {ndim - 1}" if ndim else "a scalar has no axes"
        raise np.exceptions.AxisError(f"{caller}: {argument} {index} is out of range for {ndim} axes; {remedy}")
    return index % ndim


def as_axes(axes: object, ndim: int, caller: str, argument: str = "axis") -> tuple[int, ...]:
    """Return one or more distinct axes as non-negative indices, in the given order. None means all axes."""
    if axes is None:
        return tuple(range(ndim))
    indices = tuple([as_axis(axis, ndim, caller, argument) for axis in as_ints(axes, caller, argument)])
    if len(set(indices)) < len(indices):
        raise ValueError(f"{caller}: {argument} {axes} names an axis twice")
    return indices


def broadcast_shapes(caller: str, *shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if provably_equal(result[axis], 1):
                result[axis] = size
            elif provably_equal(size, 1) or _fits(size, result[axis], caller):
                continue
            elif demand_equal(result[axis], 1, caller):
                result[axis] = size
            else:
                raise ValueError(
                    f"{caller}: shapes {' and '.join(map(str, shapes))} do not broadcast; "
                    "aligned from the right, sizes must be equal or 1"
                )
    return tuple(result)


def _fits(size: int, target: int, caller: str) -> bool:
    """Return whether `size` equals `target` or 1. A bounded size may be assumed equal, as in `demand_equal`."""
    if type(size) is int and type(target) is int:
        return size in (target, 1)
    if broadcasts_as_one(target, size):
        return False
    return (not broadcasts_as_one(size, target) and demand_equal(size, target, caller)) or demand_equal(size, 1, caller)


def broadcasts_to(shape: Shape, target: Shape, caller: str = "broadcast") -> bool:
    """Return whether `shape` broadcasts to `target`. The caller must raise if it does not: see `demand_equal`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(
        provably_equal(size, 1) or _fits(size, goal, caller) or demand_equal(size, goal, caller) for size, goal in pairs
    )


def demand_equal_shapes(a: Shape, b: Shape, caller: str) -> bool:
    """Return `a == b`. The caller must raise on False, because bounded sizes are assumed equal until run time."""
    return len(a) == len(b) and all(demand_equal(x, y, caller) for x, y in zip(a, b, strict=True))


def resolve_reshape(shape: object, old: Shape) -> Shape:
    """Validate the `shape` argument of `reshape` for an array of shape `old`, and replace a -1 with the right size."""
    sizes = as_ints(shape, "reshape", "shape")
    count = math.prod(old)
    given_sizes = [size for size in sizes if size >= 0]
    known_product = math.prod(given_sizes)
    can_guard = type(count) is Size and count.scope is not None and not is_bounded(count)
    if can_guard and len(given_sizes) < len(sizes) and known_product:
        _guard_matching_axes(old, sizes, known_product)
    resolved = tuple([count // known_product if size == -1 and known_product else size for size in sizes])
    if len(given_sizes) < len(sizes) - 1 or any(size < 0 for size in resolved) or math.prod(resolved) != count:
        raise ValueError(
            f"reshape: cannot reshape {old} into {sizes}; the sizes must multiply to {count}, and one may be -1"
        )
    # A non-empty result has as many elements as an array that exists, so only its number of axes can be too large.
    return (
        resolved if type(count) is int and count and len(resolved) <= MAX_AXES else checked_shape(resolved, "reshape")
    )


def _guard_matching_axes(old: Shape, new: Shape, known_product: int) -> None:
    """Guard that the leading and trailing sizes of a reshape merge the same axes of `old` as they do in this call.

    In `images.reshape(-1, 784)`, the last two axes then multiply to 784 and the -1 is the batch size. A guard only on
    the divisibility of all elements would give the -1 a size that no other shape provably equals.
    """
    for step in (1, -1):
        merged_sizes = list(itertools.accumulate(old[::step], operator.mul))
        for given in itertools.accumulate(itertools.takewhile(lambda size: size >= 0, new[::step]), operator.mul):
            if exact_quotient(math.prod(old), known_product) is not None:
                return
            if matches := [merged for merged in merged_sizes if example(merged) == example(given)]:
                bool(matches[0] == given)  # Evaluating the comparison records a guard that the sizes are equal.


def row_major_strides(shape: Shape) -> tuple[int, ...]:
    """Return the strides of a C-contiguous array of `shape`, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_small_part(part_size: int, whole_size: int) -> bool:
    """Return whether a pass over a whole array costs more than a few passes over a part of it."""
    return 4 * part_size < whole_size
