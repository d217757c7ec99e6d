"""Translates accesses to loops of another shape, which is how an array is reshaped without a copy."""

from collections.abc import Callable, Iterable

from wengert.compiler.kernels import Access, collapse_axes
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import exact_quotient


def _reshaped_strides(strides: tuple[int, ...], old_shape: Shape, new_shape: Shape) -> tuple[int, ...] | None:
    """Return the strides with which `new_shape` visits the same elements in the same order, or None if none do."""
    axes = collapse_axes(old_shape, strides)
    new_strides = []
    for size in reversed(new_shape):
        if size == 1:
            new_strides.append(0)
            continue
        axis_size, stride = axes.pop()
        outer_size = exact_quotient(axis_size, size)
        if outer_size is None:
            return None
        new_strides.append(stride)
        if outer_size != 1:
            axes.append((outer_size, stride * size))
    return tuple(reversed(new_strides))


def reshape_mapping(
    accesses: Iterable[Access], old_shape: Shape, new_shape: Shape
) -> Callable[[Access], Access] | None:
    """Return a function that translates each of `accesses` to loops over `new_shape`, or None if that needs a copy."""
    new_strides = {}
    for old_strides in {access.strides for access in accesses}:
        strides = _reshaped_strides(old_strides, old_shape, new_shape)
        if strides is None:
            return None
        new_strides[old_strides] = strides
    return lambda access: access.with_strides(new_strides[access.strides])
