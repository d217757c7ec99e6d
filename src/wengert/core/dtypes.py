"""The supported dtypes and their promotion rules.

Dtypes are `np.dtype` objects. NumPy has no bfloat16, so that one comes from ml_dtypes. Its `kind` is "V" (void), and no
other supported dtype has that kind.
"""

from __future__ import annotations

import sys
from functools import cache, lru_cache
from typing import TypeAlias

import numpy as np

from wengert.core.sizes.numbers import Size, SymbolicFloat

DType: TypeAlias = np.dtype
DTypeLike: TypeAlias = np.dtype | type | str
Scalar: TypeAlias = bool | int | float | complex

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

# Every dtype except bfloat16, which is loaded on demand.
ALL = (
    bool_,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
    float16,
    float32,
    float64,
    complex64,
    complex128,
)
_NON_NUMERIC_KINDS = {"U": "strings", "S": "strings", "T": "strings", "M": "dates", "m": "dates", "O": "objects"}
_BY_KIND_AND_SIZE = {(dtype.kind, dtype.itemsize): dtype for dtype in ALL}

# The dtype that holds a Python scalar without loss.
SCALAR_DTYPES: dict[type, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}
SCALAR_DTYPES |= {Size: int64, SymbolicFloat: float64}  # These stand for Python numbers when sizes are symbolic.
# The order of the kinds in promotion: bool < integer < float < complex.
_KIND_RANK = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


@cache
def bfloat16() -> DType:
    """Return the bfloat16 dtype. It is a function because ml_dtypes can take several times NumPy's time to import."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_half(dtype: DType) -> bool:
    """Return whether `dtype` is float16 or bfloat16. Both are storage formats: arithmetic is done in float32."""
    return dtype.itemsize == 2 and dtype.kind in "fV"


def kind(dtype: DType) -> str:
    """Return `dtype.kind`, except that bfloat16 is "f" like the other floats."""
    return "f" if dtype.kind == "V" else dtype.kind


def is_inexact(dtype: DType) -> bool:
    """Return whether `dtype` is floating-point or complex. Only values of these dtypes have derivatives."""
    return dtype.kind not in "biu"


def compute_dtype(dtype: DType) -> DType:
    """Return the dtype in which arithmetic on `dtype` is done."""
    return float32 if is_half(dtype) else dtype


def accumulation_dtype(dtype: DType) -> DType:
    """Return the dtype of the accumulator for a long sum or product of `dtype`."""
    return {"f": float64, "c": complex128}.get(kind(dtype), dtype)


def real_of(dtype: DType) -> DType:
    """Return the dtype of the real part of a complex `dtype`. Any other dtype is returned unchanged."""
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def complex_of(dtype: DType) -> DType:
    """Return complex128 for float64 and complex128, and complex64 for any other dtype."""
    return complex128 if real_of(dtype) == float64 else complex64


def float_info(dtype: DType) -> np.finfo:
    """Like `np.finfo`, but also accepts bfloat16."""
    library = sys.modules["ml_dtypes"] if dtype.kind == "V" else np
    info: np.finfo = library.finfo(dtype)
    return info


def as_dtype(dtype: DTypeLike, caller: str) -> DType:
    """Convert a user's `dtype` argument to the canonical object, which has native byte order and compares with `is`."""
    try:
        parsed = bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    except TypeError:
        if isinstance(dtype, bool):  # as in PyTorch's `x.sum(0, True)`
            remedy = "pass a flag such as keepdims= by keyword"
        elif isinstance(dtype, int):
            remedy = "give a shape as one tuple, as in zeros((2, 3)), and other numbers by keyword"
        else:
            remedy = "pass one such as wg.float32"
        raise TypeError(f"{caller}: {dtype!r} is not a dtype; {remedy}") from None
    is_bfloat16 = parsed.kind == "V" and parsed.name == "bfloat16"
    canonical = bfloat16() if is_bfloat16 else _BY_KIND_AND_SIZE.get((parsed.kind, parsed.itemsize))
    if canonical is None:
        if contents := _NON_NUMERIC_KINDS.get(parsed.kind):
            raise TypeError(
                f"{caller}: dtype {parsed} is not supported: a tensor holds only numbers, not {contents}; "
                "use NumPy itself for those"
            )
        raise TypeError(f"{caller}: dtype {parsed} is not supported; use bfloat16, {', '.join(map(str, ALL))}")
    return canonical


@cache
def promote(a: DType, b: DType) -> DType:
    """Return the common dtype of `a` and `b`. The rules are NumPy's, except that an integer never widens a float."""
    if is_inexact(a) != is_inexact(b):
        return a if is_inexact(a) else b
    return a if a == b else as_dtype(np.promote_types(compute_dtype(a), compute_dtype(b)), "promote")


def promote_weak(strong: DType | None, weak: DType, default_float: DType) -> DType:
    """Return the common dtype of an array and a weakly typed Python scalar.

    The scalar takes the array's dtype, unless the scalar is of a higher kind, as a float is for an integer array.

    Args:
        strong: The dtype of the array, or None if all operands are Python scalars.
        weak: The dtype in which the scalar is stored.
        default_float: The dtype that a Python float gets if it cannot take the array's.
    """
    if strong is not None and _KIND_RANK[weak.kind] <= _KIND_RANK[kind(strong)]:
        return strong
    if weak.kind == "c":
        return complex_of(strong if strong is not None and is_inexact(strong) else default_float)
    return default_float if weak.kind == "f" else weak


def constant(number: Scalar, dtype: DType) -> np.ndarray:
    """Return `number` as a 0-d array, which ufuncs handle faster than a Python scalar. Do not write to the array."""
    # 0.0 and -0.0 would be the same cache key, so zeros are not cached. Nor are complex numbers, as a part may be zero.
    return nonzero_constant(number, dtype) if number and type(number) is not complex else np.array(number, dtype)


@lru_cache(maxsize=1024)
def nonzero_constant(number: Scalar, dtype: DType) -> np.ndarray:
    """The cached case of `constant`, for a real number other than 0. Eager operators call it directly to save time."""
    with np.errstate(over="ignore"):
        array = np.array(number, dtype)
    array.flags.writeable = False
    return array


def short_name(dtype: DType) -> str:
    """Return the name of `dtype` in a program listing, such as "f32"."""
    return {"b": "bool", "V": "bf16"}.get(dtype.kind) or f"{dtype.kind}{8 * dtype.itemsize}"
