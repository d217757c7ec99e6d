"""The element types, and how they combine. A dtype is NumPy's own object."""

from functools import cache, lru_cache
from typing import TypeAlias

import numpy as np

DType: TypeAlias = np.dtype
DTypeLike: TypeAlias = np.dtype | type | str
Scalar: TypeAlias = bool | int | float

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

ALL = (bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64)
_BY_LAYOUT = {(dtype.kind, dtype.itemsize): dtype for dtype in ALL}

# The dtype that holds a Python scalar without loss.
OF_SCALAR: dict[type, DType] = {bool: bool_, int: int64, float: float64}
_KIND_RANK = {"b": 0, "u": 1, "i": 1, "f": 2}


def canonical(dtype: DTypeLike, caller: str) -> DType:
    """The one object that stands for `dtype`, in native byte order."""
    try:
        parsed = np.dtype(dtype)
    except TypeError:
        remedy = "give a shape as one tuple" if isinstance(dtype, int) else "pass one such as wg.float32"
        raise TypeError(f"{caller}: {dtype!r} is not a dtype; {remedy}") from None
    found = _BY_LAYOUT.get((parsed.kind, parsed.itemsize))
    if found is None:
        raise TypeError(f"{caller}: dtype {parsed} is not supported; use one of {', '.join(map(str, ALL))}")
    return found


@cache
def promote(a: DType, b: DType) -> DType:
    """NumPy's promotion, except that an integer never widens a float."""
    if (a.kind == "f") != (b.kind == "f"):
        return a if a.kind == "f" else b
    return canonical(np.promote_types(a, b), "promote")


def promote_weak(strong: DType | None, weak: DType, default_float: DType) -> DType:
    """A Python scalar, held as `weak`, adopts the other operand's dtype unless it is of a higher kind."""
    if strong is not None and _KIND_RANK[weak.kind] <= _KIND_RANK[strong.kind]:
        return strong
    return default_float if weak.kind == "f" else weak


def constant(number: Scalar, dtype: DType) -> np.ndarray:
    """`number` as an array without axes, which NumPy takes faster than a Python scalar."""
    # Zeros stay out of the cache, where 0.0 and -0.0 would be one key.
    return _cached_constant(number, dtype) if number else np.array(number, dtype)


@lru_cache(maxsize=1024)
def _cached_constant(number: Scalar, dtype: DType) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.array(number, dtype)
    array.flags.writeable = False
    return array


def short_name(dtype: DType) -> str:
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"
