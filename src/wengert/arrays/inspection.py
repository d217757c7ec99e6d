"""Functions that answer questions about dtypes, shapes and the library's own capabilities."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core import dtypes, shapes as shape_rules
from wengert.core.devices import CPU, Device, DeviceLike, as_device, devices
from wengert.core.dtypes import DType, DTypeLike, as_dtype
from wengert.core.shapes import MAX_AXES, Ints, Shape
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import ArrayLike, default_float, result_dtype
from wengert.tensors.tensor import Tensor

DTypeKind = DType | str | Sequence[DType | str]
# The Array API's names for the kinds of dtype, with the NumPy kind codes that each name covers.
_KIND_CODES = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


@dataclass(frozen=True)
class FloatInfo:
    """The limits of a floating-point dtype, as `finfo` returns them. `eps` is the gap from 1 to the next float."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    """The limits of an integer dtype, as `iinfo` returns them."""

    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(x: DTypeLike | Tensor | np.ndarray, caller: str) -> DType:
    return as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray) else x, caller)


def finfo(type: DTypeLike | Tensor, /) -> FloatInfo:
    """Return the limits of a floating-point dtype, or of a tensor's dtype. A complex dtype gives those of its parts.

    The result has the attributes `bits`, `eps`, `max`, `min`, `smallest_normal` and `dtype`.

    >>> wg.finfo(wg.float16).max
    65504.0
    """
    dtype = dtypes.real_of(_dtype_of(type, "finfo"))
    if not dtypes.is_inexact(dtype):
        raise ValueError(f"finfo: {dtype} is not a float; use iinfo")
    info = dtypes.float_info(dtype)
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), dtype)


def iinfo(type: DTypeLike | Tensor, /) -> IntegerInfo:
    """Return the limits of an integer dtype, or of a tensor's dtype: `bits`, `max`, `min` and `dtype`.

    >>> wg.iinfo(wg.int8).min
    -128
    """
    dtype = _dtype_of(type, "iinfo")
    if dtype.kind not in "iu":
        raise ValueError(f"iinfo: {dtype} is not an integer; use finfo")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: DTypeLike, kind: DTypeKind) -> bool:
    """Return whether `dtype` is of the given kind.

    Args:
        dtype: The dtype to test.
        kind: A dtype, the name of a kind, or a tuple of these, of which any may match. The names are "bool",
            "signed integer", "unsigned integer", "integral", "real floating", "complex floating" and "numeric".

    >>> wg.isdtype(wg.uint8, ("bool", "integral"))
    True
    """
    dtype = as_dtype(dtype, "isdtype")
    if isinstance(kind, tuple | list):
        return any(isdtype(dtype, option) for option in kind)
    if isinstance(kind, str) and kind not in _KIND_CODES:
        raise ValueError(f"isdtype: kind must be a dtype or one of {list(_KIND_CODES)}, not {kind!r}")
    return dtypes.kind(dtype) in _KIND_CODES[kind] if isinstance(kind, str) else bool(dtype == kind)


def result_type(*arrays_and_dtypes: ArrayLike | DTypeLike) -> DType:
    """Return the dtype to which these arrays, numbers and dtypes are promoted when they are combined.

    A Python number adapts to the arrays. Unlike in NumPy, an integer array never widens a float.

    >>> wg.result_type(wg.int64, wg.float32)
    dtype('float32')
    """
    if not arrays_and_dtypes:
        raise ValueError("result_type: pass at least one array, number or dtype")
    operands = [
        np.empty(0, as_dtype(x, "result_type")) if isinstance(x, np.dtype | type | str) else x
        for x in arrays_and_dtypes
    ]
    return result_dtype("result_type", operands)


def can_cast(from_: DTypeLike | Tensor, to: DTypeLike, /) -> bool:
    """Return whether `from_`, a dtype or a tensor, can be cast to the dtype `to` under NumPy's "safe" casting rule.

    >>> wg.can_cast(wg.int16, wg.float32), wg.can_cast(wg.float64, wg.float32)
    (True, False)
    """
    return np.can_cast(_dtype_of(from_, "can_cast"), as_dtype(to, "can_cast"))


def broadcast_shapes(*shapes: Ints) -> Shape:
    """Return the shape to which arrays of the given shapes broadcast, or raise `ValueError` if they do not.

    >>> wg.broadcast_shapes((2, 1), (3,))
    (2, 3)
    """
    return shape_rules.broadcast_shapes(
        "broadcast_shapes", *[shape_rules.as_shape(shape, "broadcast_shapes") for shape in shapes]
    )


class NamespaceInfo:
    """The inspection interface of the Array API standard, as `__array_namespace_info__` returns it."""

    def capabilities(self) -> dict[str, bool | int]:
        """Return which optional features of the standard are supported."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_AXES}

    def default_device(self) -> Device:
        """Return the device on which new tensors are created."""
        return thread_state.frame.mode.device or CPU

    def devices(self) -> tuple[Device, ...]:
        """Return the available devices."""
        return tuple(devices())

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        """Return the default dtype of each kind. The defaults are the same on every device."""
        as_device(device or CPU, "default_dtypes")
        real, integer = default_float(), dtypes.int64
        return {
            "real floating": real,
            "complex floating": dtypes.complex_of(real),
            "integral": integer,
            "indexing": integer,
        }

    def dtypes(self, *, device: DeviceLike = None, kind: DTypeKind | None = None) -> dict[str, DType]:
        """Return the standard's dtypes of the given `kind`, by name. Half precision is not in the standard."""
        as_device(device or CPU, "dtypes")
        return {x.name: x for x in dtypes.ALL if not dtypes.is_half(x) and (kind is None or isdtype(x, kind))}


def __array_namespace_info__() -> NamespaceInfo:  # noqa: N807
    """Return an object that describes the library's capabilities, devices and dtypes."""
    return NamespaceInfo()
