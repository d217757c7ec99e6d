"""Arithmetic on shapes and axes, and the errors for those that users get wrong."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import SupportsIndex, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


MAX_AXES = 64  # as in NumPy
_MOST_ELEMENTS = 2**56  # beyond any address space, and few enough that their bytes can be counted in 64 bits


def as_int(number: object, caller: str, argument: str) -> int:
    if not -(2**63) <= (whole := number if type(number) is int else as_unbounded_int(number, caller, argument)) < 2**63:
        raise OverflowError(f"{caller}: {argument} must fit 64 bits, but is {whole}")
    return whole


def as_unbounded_int(number: object, caller: str, argument: str) -> int:
    if isinstance(number, bool) or not isinstance(number, SupportsIndex):
        raise TypeError(f"{caller}: {argument} must be an integer, not {type(number).__name__} {number!r}")
    if shape := getattr(number, "shape", ()):
        raise TypeError(f"{caller}: {argument} must be an integer, not an array of shape {shape}")
    return operator.index(number)


def as_positive_int(number: object, caller: str, argument: str) -> int:
    if (whole := as_int(number, caller, argument)) < 1:
        raise ValueError(f"{caller}: {argument} must be at least 1, not {whole}")
    return whole


def as_ints(
    numbers: object, caller: str, argument: str, each: Callable[[object, str, str], int] = as_int
) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    if isinstance(numbers, tuple | list | range) or (isinstance(numbers, Iterable) and getattr(numbers, "ndim", False)):
        return tuple([each(n, caller, argument) for n in numbers])
    return (each(numbers, caller, argument),)


def as_shape(shape: object, caller: str) -> Shape:
    sizes = as_ints(shape, caller, "shape", as_unbounded_int)
    if any(size < 0 for size in sizes):
        raise ValueError(f"{caller}: shape {sizes} has a negative size")
    return checked_shape(sizes, caller)


def checked_shape(shape: Shape, caller: str) -> Shape:
    if len(shape) > MAX_AXES:
        raise ValueError(f"{caller}: an array has at most {MAX_AXES} axes, not {len(shape)}")
    if math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise MemoryError(f"{caller}: no memory holds an array of shape {shape}")
    return shape


def as_axis(axis: object, ndim: int, caller: str, argument: str = "axis") -> int:
    """`axis`, counted from the front."""
    index = as_int(axis, caller, argument)
    if not -ndim <= index < ndim:
        remedy = f"use {-ndim} to {ndim - 1}" if ndim else "a scalar has no axes"
        raise np.exceptions.AxisError(f"{caller}: {argument} {index} is out of range for {ndim} axes; {remedy}")
    return index % ndim


def as_axes(axes: object, ndim: int, caller: str, argument: str = "axis") -> tuple[int, ...]:
    """Distinct axes, counted from the front. None means all."""
    if axes is None:
        return tuple(range(ndim))
    found = tuple([as_axis(axis, ndim, caller, argument) for axis in as_ints(axes, caller, argument)])
    if len(set(found)) < len(found):
        raise ValueError(f"{caller}: {argument} {axes} names an axis twice")
    return found


def broadcast_shapes(caller: str, *shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ValueError(
                    f"{caller}: shapes {' and '.join(map(str, shapes))} do not broadcast; "
                    "aligned from the right, sizes must be equal or 1"
                )
    return tuple(result)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def resolve_reshape(shape: object, old: Shape) -> Shape:
    """The shape to which `old` is reshaped, with its -1 worked out."""
    sizes, count = as_ints(shape, "reshape", "shape"), math.prod(old)
    known = math.prod([size for size in sizes if size != -1])
    filled = tuple([count // known if size == -1 and known else size for size in sizes])
    if sizes.count(-1) > 1 or min(filled, default=0) < 0 or math.prod(filled) != count:
        raise ValueError(
            f"reshape: cannot reshape {old} into {sizes}; the sizes must multiply to {count}, and one may be -1"
        )
    return filled if count and len(filled) <= MAX_AXES else checked_shape(filled, "reshape")


def row_major_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
