"""The element types, and how they combine. A dtype is NumPy's own object."""

import sys
from functools import cache, lru_cache
from typing import TypeAlias

import numpy as np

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
_BY_LAYOUT = {(dtype.kind, dtype.itemsize): dtype for dtype in ALL}

# The dtype that holds a Python scalar without loss.
SCALAR_DTYPES: dict[type, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}
_KIND_RANK = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


@cache
def bfloat16() -> DType:
    """Imported when first wanted, because ml_dtypes can take several times as long to load as NumPy."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_half(dtype: DType) -> bool:
    """Whether it is a float that is only for storage."""
    return dtype.itemsize == 2 and dtype.kind in "fV"


def kind(dtype: DType) -> str:
    """NumPy's letter for the kind, but "f" for bfloat16 too."""
    return "f" if dtype.kind == "V" else dtype.kind


def is_inexact(dtype: DType) -> bool:
    """Whether it is a float or complex, and so has derivatives."""
    return dtype.kind not in "biu"


def compute_dtype(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done."""
    return float32 if is_half(dtype) else dtype


def accumulation_dtype(dtype: DType) -> DType:
    """The dtype in which a long sum or product of `dtype` is kept."""
    return {"f": float64, "c": complex128}.get(kind(dtype), dtype)


def real_of(dtype: DType) -> DType:
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def complex_of(dtype: DType) -> DType:
    return complex128 if real_of(dtype) == float64 else complex64


def float_info(dtype: DType) -> np.finfo:
    """`np.finfo`, for bfloat16 too."""
    library = sys.modules["ml_dtypes"] if dtype.kind == "V" else np
    info: np.finfo = library.finfo(dtype)
    return info


def as_dtype(dtype: DTypeLike, caller: str) -> DType:
    """The one object that stands for `dtype`, in native byte order."""
    try:
        parsed = bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    except TypeError:
        remedy = (
            "give a shape as one tuple, and other numbers by keyword"
            if isinstance(dtype, int)
            else "pass one such as wg.float32"
        )
        raise TypeError(f"{caller}: {dtype!r} is not a dtype; {remedy}") from None
    is_brain_float = parsed.kind == "V" and parsed.name == "bfloat16"
    found = bfloat16() if is_brain_float else _BY_LAYOUT.get((parsed.kind, parsed.itemsize))
    if found is None:
        raise TypeError(f"{caller}: dtype {parsed} is not supported; use bfloat16, {', '.join(map(str, ALL))}")
    return found


@cache
def promote(a: DType, b: DType) -> DType:
    """NumPy's promotion, except that an integer never widens a float."""
    if is_inexact(a) != is_inexact(b):
        return a if is_inexact(a) else b
    return a if a == b else as_dtype(np.promote_types(compute_dtype(a), compute_dtype(b)), "promote")


def promote_weak(strong: DType | None, weak: DType, default_float: DType) -> DType:
    """A Python scalar, held as `weak`, adopts the other operand's dtype unless it is of a higher kind."""
    if strong is not None and _KIND_RANK[weak.kind] <= _KIND_RANK[kind(strong)]:
        return strong
    if weak.kind == "c":
        return complex_of(strong if strong is not None and is_inexact(strong) else default_float)
    return default_float if weak.kind == "f" else weak


def constant(number: Scalar, dtype: DType) -> np.ndarray:
    """`number` as an array without axes, which NumPy takes faster than a Python scalar."""
    # Zeros, and so complex numbers, stay out of the cache, where 0.0 and -0.0 would be one key.
    return _cached_constant(number, dtype) if number and type(number) is not complex else np.array(number, dtype)


@lru_cache(maxsize=1024)
def _cached_constant(number: Scalar, dtype: DType) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.array(number, dtype)
    array.flags.writeable = False
    return array


def short_name(dtype: DType) -> str:
    return {"b": "bool", "V": "bf16"}.get(dtype.kind) or f"{dtype.kind}{8 * dtype.itemsize}"
