"""Questions about dtypes, shapes and the library itself."""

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

Kind = DType | str | Sequence[DType | str]
_KINDS = {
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
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(x: DTypeLike | Tensor | np.ndarray, caller: str) -> DType:
    return as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray) else x, caller)


def finfo(type: DTypeLike | Tensor, /) -> FloatInfo:
    """The limits of a float dtype, or of the parts of a complex one."""
    dtype = dtypes.real_of(_dtype_of(type, "finfo"))
    if not dtypes.is_inexact(dtype):
        raise ValueError(f"finfo: {dtype} is not a float; use iinfo")
    info = dtypes.float_info(dtype)
    return FloatInfo(info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), dtype)


def iinfo(type: DTypeLike | Tensor, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    dtype = _dtype_of(type, "iinfo")
    if dtype.kind not in "iu":
        raise ValueError(f"iinfo: {dtype} is not an integer; use finfo")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: DTypeLike, kind: Kind) -> bool:
    """Whether `dtype` is the given one, or of a kind such as "integral" or "real floating", or any of several."""
    found = as_dtype(dtype, "isdtype")
    if isinstance(kind, tuple | list):
        return any(isdtype(found, one) for one in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise ValueError(f"isdtype: kind must be a dtype or one of {list(_KINDS)}, not {kind!r}")
    return dtypes.kind(found) in _KINDS[kind] if isinstance(kind, str) else bool(found == kind)


def result_type(*arrays_and_dtypes: ArrayLike | DTypeLike) -> DType:
    """The dtype in which these arrays, numbers and dtypes would be combined."""
    if not arrays_and_dtypes:
        raise ValueError("result_type: pass at least one array, number or dtype")
    given = [
        np.empty(0, as_dtype(x, "result_type")) if isinstance(x, np.dtype | type | str) else x
        for x in arrays_and_dtypes
    ]
    return result_dtype("result_type", given)


def can_cast(from_: DTypeLike | Tensor, to: DTypeLike, /) -> bool:
    """Whether NumPy counts the cast as safe."""
    return np.can_cast(_dtype_of(from_, "can_cast"), as_dtype(to, "can_cast"))


def broadcast_shapes(*shapes: Ints) -> Shape:
    """The shape to which arrays of these shapes broadcast."""
    return shape_rules.broadcast_shapes(
        "broadcast_shapes", *[shape_rules.as_shape(shape, "broadcast_shapes") for shape in shapes]
    )


class Info:
    """What the Array API standard lets a program ask of a library."""

    def capabilities(self) -> dict[str, bool | int]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_AXES}

    def default_device(self) -> Device:
        return thread_state.frame.mode.device or CPU

    def devices(self) -> tuple[Device, ...]:
        return tuple(devices())

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        as_device(device or CPU, "default_dtypes")
        real, whole = default_float(), dtypes.int64
        return {
            "real floating": real,
            "complex floating": dtypes.complex_of(real),
            "integral": whole,
            "indexing": whole,
        }

    def dtypes(self, *, device: DeviceLike = None, kind: Kind | None = None) -> dict[str, DType]:
        """Those that the standard names, which the halves are not."""
        as_device(device or CPU, "dtypes")
        return {x.name: x for x in dtypes.ALL if not dtypes.is_half(x) and (kind is None or isdtype(x, kind))}


def __array_namespace_info__() -> Info:  # noqa: N807
    return Info()
