"""Converts the arguments of NumPy's functions to tensors, with the dtypes that NumPy would give them.

The tensors follow NumPy's dtype rules, so the functions of this package can use operators and methods on them.
"""

from __future__ import annotations

import enum
from typing import Final, Literal, TypeAlias, cast

import numpy as np

from wengert.arrays.elementwise import where
from wengert.arrays.nn_primitives import check_in_range
from wengert.core import dtypes
from wengert.core.dtypes import DType, DTypeLike, as_dtype, float64, is_inexact
from wengert.core.shapes import as_axis
from wengert.core.values import Value
from wengert.ops import pointwise
from wengert.tensors.cell import ReshapeView
from wengert.tensors.frames import thread_state
from wengert.tensors.numpy_tensor import NumPyTensor, common_dtype, natural_dtype, operand_type
from wengert.tensors.operands import to_value
from wengert.tensors.placement import place
from wengert.tensors.tensor import Tensor
from wengert.utils.source_info import warn

Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]


class NoValue(enum.Enum):
    """The default that means "not given", where NumPy treats an omitted argument differently even from None."""

    NO_VALUE = enum.auto()

    def __repr__(self) -> str:
        return "<no value>"


NO_VALUE: Final = NoValue.NO_VALUE


def as_array(x: object, caller: str, dtype: DTypeLike | None = None) -> Tensor:
    """Return `x` as `np.asarray` would. The result shares the elements of a tensor that already has the dtype."""
    if isinstance(x, NumPyTensor) and dtype is None:
        return x
    source = natural_dtype(x, caller)
    target = source if dtype is None else as_dtype(dtype, caller)
    frame = thread_state.frame
    if isinstance(x, Tensor) and x._weak_dtype is None:
        if source is target:
            return x if x._follows_numpy else cast("Tensor", frame.view(x, ReshapeView(x.shape), NumPyTensor))
        return NumPyTensor._new(_converted(x, source, target, caller), frame.tag)
    return NumPyTensor._new(place(_converted(x, source, target, caller)), frame.tag)


def _converted(x: object, source: DType, target: DType, caller: str) -> Value:
    if source.kind != "c" or target.kind in "bc" or not isinstance(x, Tensor | np.ndarray):
        return to_value(x, caller, target)
    warn(f"{caller}: casting complex values to {target} discards the imaginary part", np.exceptions.ComplexWarning)
    return pointwise.cast(pointwise.real(to_value(x, caller)), target)


def from_value(value: Value) -> Tensor:
    """Wrap `value` as an array on the default device. Callers compute index arrays on bare values, which is faster."""
    return NumPyTensor._new(place(value), thread_state.frame.tag)


def as_inexact(x: object, caller: str) -> Tensor:
    """Return `x` as an array of floats or complex numbers. Integers and bools become float64."""
    array = as_array(x, caller)
    return array if is_inexact(array.dtype) else array.astype(float64)


def as_indices(x: object, caller: str, argument: str = "indices") -> Tensor:
    """Return `x` as an array of int64, or raise `TypeError` if it holds floats. An empty `x` may have any dtype."""
    array = as_array(x, caller)
    if is_inexact(array.dtype) and array.size:
        raise TypeError(f"{caller}: {argument} must be integers, not {array.dtype}; convert with astype")
    return as_array(array, caller, dtypes.int64)


def as_positions(indices: Tensor, size: int, last: int, message: str, caller: str, *details: object) -> Tensor:
    """Return `indices` with `size` added to the negative ones. Raise `IndexError` unless all lie in `[-size, last]`.

    `message` and `details` are as for `check_in_range`.
    """
    checked = check_in_range(indices, last, IndexError, message, caller, first=-size, details=details)
    return as_array(where(checked < 0, checked + size, checked), caller)


def promote(caller: str, *arrays: object, inexact: bool = False) -> list[Tensor]:
    """Return `arrays` in their common dtype. As for a ufunc, a Python number takes the dtype of the other arrays.

    With `inexact`, a common dtype of integers or bools becomes float64.
    """
    dtype = common_dtype(*[operand_type(x, caller) for x in arrays])
    if inexact and not is_inexact(dtype):
        dtype = float64
    return [as_array(x, caller, dtype) for x in arrays]


def promote_as_arrays(
    caller: str, *arrays: object, dtype: DTypeLike | None = None, casting: Casting = "safe"
) -> list[Tensor]:
    """Return `arrays` in `dtype`, or in their common dtype. Unlike in `promote`, a Python float counts as float64."""
    given = [as_array(x, caller) for x in arrays]
    target = common_dtype(*[x.dtype for x in given]) if dtype is None else as_dtype(dtype, caller)
    if dtype is not None or casting in ("no", "equiv"):
        for x in given:
            check_cast(x.dtype, target, casting, caller)
    return [x if x.dtype is target else as_array(x, caller, target) for x in given]


def require_ndim(x: object, ndim: int, caller: str) -> Tensor:
    """Return `x` as an array, or raise `ValueError` if it has fewer than `ndim` axes."""
    array = as_array(x, caller)
    if array.ndim < ndim:
        raise ValueError(f"{caller}: the array needs {ndim} or more axes, but has shape {array.shape}; reshape it")
    return array


def have_same_size(x: Tensor | np.ndarray, y: Tensor | np.ndarray) -> bool:
    """Return whether two arrays have the same number of elements.

    The shapes are compared first, because comparing two products of symbolic sizes would pin one of the sizes.
    """
    return x.shape == y.shape or x.size == y.size


def with_leading_axes(x: Tensor, ndim: int) -> Tensor:
    """Return a view of `x` with axes of size 1 in front, so that it has at least `ndim` axes."""
    return x if x.ndim >= ndim else x.reshape((1,) * (ndim - x.ndim) + x.shape)


def without_leading_axes(x: Tensor, ndim: int) -> Tensor:
    """Drop axes of size 1 from the front of `x` while it has more than `ndim`, as an assignment does to its source."""
    while x.ndim > ndim and x.shape[0] == 1:
        x = x[0]
    return x


def along_axis(x: object, axis: int | None, caller: str, *, min_ndim: int = 0) -> tuple[Tensor, int]:
    """Return `x` as an array, and `axis` as a nonnegative number. An axis of None flattens `x`, as it does in NumPy.

    Some of NumPy's functions treat a scalar as a vector of one element. They pass `min_ndim=1`.
    """
    array = with_leading_axes(as_array(x, caller), min_ndim)
    return (array.reshape(-1), 0) if axis is None else (array, as_axis(axis, array.ndim, caller))


def check_cast(source: DType, target: DType, casting: Casting, caller: str) -> None:
    """Raise `TypeError` unless NumPy's rule `casting` allows a conversion from `source` to `target`."""
    are_floats = dtypes.kind(source) == dtypes.kind(target) == "f"  # NumPy does not count bfloat16 among the floats.
    if not (np.can_cast(source, target, casting) or (are_floats and casting == "same_kind")):
        raise TypeError(f"{caller}: cannot cast {source} to {target} by the rule {casting!r}; convert with astype")
