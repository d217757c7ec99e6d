"""Functions that create arrays, or convert other data to arrays.

They share some of NumPy's options. `order` is checked but has no effect, because a tensor hides its layout in memory.
`subok` and `like` choose the class of the result in NumPy, and here the result is always a tensor. `device` is one of
`wg.devices()`, or its name.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from wengert.arrays import creation, elementwise as ew
from wengert.arrays.nn_primitives import raise_if
from wengert.core.devices import DeviceLike
from wengert.core.dtypes import DType, DTypeLike, as_dtype, float64
from wengert.core.shapes import MAX_AXES, Ints, as_int, as_shape
from wengert.numpy.arguments import as_array, with_leading_axes, without_leading_axes
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.cell import root_of
from wengert.tensors.methods import Order
from wengert.tensors.numpy_tensor import NumPyScalar, NumPyTensor, as_class
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor

__all__ = [
    "array", "asanyarray", "asarray", "asarray_chkfinite", "ascontiguousarray", "asfortranarray", "astype", "copy",
    "empty", "empty_like", "eye", "from_dlpack", "frombuffer", "fromiter", "fromstring", "full", "full_like",
    "identity", "ones", "ones_like", "require", "zeros", "zeros_like",
]  # fmt: skip

_REQUIREMENTS = {
    *("C", "C_CONTIGUOUS", "CONTIGUOUS", "F", "F_CONTIGUOUS", "FORTRAN", "A", "ALIGNED"),
    *("W", "WRITEABLE", "O", "OWNDATA", "E", "ENSUREARRAY"),
}


def _check_order(order: Order, caller: str) -> None:
    if order is not None and str(order).upper() not in ("C", "F", "A", "K"):
        raise ValueError(f"{caller}: order must be 'C', 'F', 'A' or 'K', not {order!r}")


def _dtype_or(dtype: DTypeLike | None, default: DType, caller: str) -> DType:
    return default if dtype is None else as_dtype(dtype, caller)


def _as_ndarray(x: Tensor) -> Tensor:
    """Return the new tensor `x` as an array, not a NumPy-style scalar, so that it is writable even without axes."""
    return as_class(x, NumPyTensor)


def _on_device(x: Tensor, device: DeviceLike) -> Tensor:
    return x if device is None else x.to(device)


def parse_array(x: object, caller: str, dtype: DTypeLike | None = None) -> Tensor:
    """Like `as_array`, but also take the rarer inputs of `np.array`, such as a deque, a `Fraction` or "1.5"."""
    if isinstance(x, Tensor):
        return as_array(x, caller, dtype)
    target = None if dtype is None else as_dtype(dtype, caller)
    if isinstance(x, Sequence) and not isinstance(x, list | tuple | range | str | bytes | bytearray | memoryview):
        x = np.array(x) if hasattr(x, "typecode") else list(x)  # An `array.array` has a dtype of its own.
    try:
        return as_array(x, caller, target)
    except (TypeError, OverflowError):
        if isinstance(x, np.ndarray) and hasattr(x, "mask"):
            raise
        # No gradient can get lost here, because `np.array` raises for a tensor that is being differentiated.
        parsed = np.array(x, target)
    return as_array(parsed, caller, as_dtype(parsed.dtype, caller))


def _asarray(x: object, dtype: DTypeLike | None, order: Order, copy: bool | None, caller: str) -> Tensor:
    _check_order(order, caller)
    is_tensor = isinstance(x, Tensor) and x._weak_dtype is None and type(x) is not NumPyScalar
    if copy is None or copy:
        result = parse_array(x, caller, dtype)
        if type(result) is NumPyScalar:
            return _as_ndarray(result.clone())
        return result.copy() if copy and is_tensor and result.dtype == cast("Tensor", x).dtype else result
    source = np.asarray(x) if isinstance(x, memoryview) else x
    if is_tensor or isinstance(source, np.ndarray):
        source = cast("Tensor | np.ndarray", source)
        if source.dtype == _dtype_or(dtype, as_dtype(source.dtype, caller), caller):
            return as_array(creation.asarray(source, copy=False), caller)
    raise ValueError(f"{caller}: copy is False, but this {type(x).__name__} has to be copied; pass copy=None")


@numpy_function
def array(
    object: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    order: Order = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int = 0,
    like: ArrayLike | None = None,
) -> Tensor:
    """Return a copy of `object` with at least `ndmin` axes. Gradients flow back to the tensors in a list.

    >>> import wengert.numpy as np
    >>> print(wg.grad(lambda x: np.array([[x, 1], [0, x * x]]).sum())(np.float64(3)))
    7.0
    """
    result = _asarray(object, dtype, order, copy, "array")
    if as_int(ndmin, "array", "ndmin") > MAX_AXES:
        raise ValueError(f"array: ndmin must be at most {MAX_AXES}, not {ndmin}")
    if ndmax and result.ndim > ndmax:
        raise ValueError(f"array: the data has shape {result.shape}, which is more axes than ndmax={ndmax}")
    return with_leading_axes(result, ndmin)


@numpy_function
def asarray(
    a: ArrayLike,
    dtype: DTypeLike | None = None,
    order: Order = None,
    *,
    device: DeviceLike = None,
    copy: bool | None = None,
    like: ArrayLike | None = None,
) -> Tensor:
    """Return `a` as an array. If `a` is a tensor that already has `dtype`, the result shares its elements.

    Unlike in NumPy, a `numpy.ndarray` is copied, unless you pass `copy=False`.
    """
    result = _asarray(a, dtype, order, copy, "asarray")
    return result if device is None else creation.asarray(result, device=device, copy=False if copy is False else None)


@numpy_function
def asanyarray(
    a: ArrayLike,
    dtype: DTypeLike | None = None,
    order: Order = None,
    *,
    device: DeviceLike = None,
    copy: bool | None = None,
    like: ArrayLike | None = None,
) -> Tensor:
    """The same as `asarray`, since there are no subclasses to pass through."""
    return asarray(a, dtype, order, device=device, copy=copy)


@numpy_function
def ascontiguousarray(a: ArrayLike, dtype: DTypeLike | None = None, *, like: ArrayLike | None = None) -> Tensor:
    """Return `a` as an array with at least one axis. Every view is copied, even a contiguous one, unlike in NumPy."""
    return with_leading_axes(_asarray(a, dtype, None, _is_view(a) or None, "ascontiguousarray"), 1)


@numpy_function
def asfortranarray(a: ArrayLike, dtype: DTypeLike | None = None, *, like: ArrayLike | None = None) -> Tensor:
    """Return `a` as an array with at least one axis. A view or a matrix is copied, as it usually is in NumPy."""
    needs_copy = _is_view(a) or (isinstance(a, Tensor) and sum(size > 1 for size in a.shape) > 1)
    return with_leading_axes(_asarray(a, dtype, None, needs_copy or None, "asfortranarray"), 1)


def _is_view(x: object) -> bool:
    return isinstance(x, Tensor) and root_of(x) is not x


@numpy_function
def asarray_chkfinite(a: ArrayLike, dtype: DTypeLike | None = None, order: Order = None) -> Tensor:
    """Return `a` as an array, or raise `ValueError` if it has a NaN or an infinity."""
    x = _asarray(a, dtype, order, None, "asarray_chkfinite")
    raise_if(~ew.isfinite(x).all(), "asarray_chkfinite: the array has a NaN or an infinity; see nan_to_num")
    return x


@numpy_function
def require(
    a: ArrayLike,
    dtype: DTypeLike | None = None,
    requirements: Iterable[str] | None = None,
    *,
    like: ArrayLike | None = None,
) -> Tensor:
    """Return `a` as an array. A view is copied if it must be contiguous, be writeable or own its data."""
    flags = {flag.upper() for flag in requirements or ()}
    if unknown := flags - _REQUIREMENTS:
        raise KeyError(f"require: {sorted(unknown)} are not requirements; choose from {sorted(_REQUIREMENTS)}")
    letters = {flag[0] for flag in flags}
    if letters >= {"C", "F"}:
        raise ValueError("require: an array cannot have both the orders 'C' and 'F'; ask for one")
    return _asarray(a, dtype, None, (_is_view(a) and bool(letters - {"A", "E"})) or None, "require")


@numpy_function
def copy(a: ArrayLike, order: Order = "K", subok: bool = False) -> Tensor:
    """Return a copy of `a`, through which gradients flow back."""
    return _asarray(a, None, order, True, "copy")


@numpy_function
def astype(x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: DeviceLike = None) -> Tensor:
    """Return a copy of `x` in `dtype`. With `copy=False`, a tensor that already has `dtype` is not copied."""
    if not isinstance(x, Tensor | np.ndarray | np.generic):
        raise TypeError(f"astype: x must be an array, not a {type(x).__name__}; use np.array(x, dtype)")
    result = _asarray(x, as_dtype(dtype, "astype"), None, copy or None, "astype")
    is_scalar = isinstance(x, NumPyScalar | np.generic)
    return _on_device(as_class(result, NumPyScalar) if is_scalar else result, device)


@numpy_function
def empty(
    shape: Ints,
    dtype: DTypeLike | None = None,
    order: Order = "C",
    *,
    device: DeviceLike = None,
    like: ArrayLike | None = None,
) -> Tensor:
    """Return an array to be filled in later. Unlike in NumPy, it always holds zeros."""
    return _full(shape, 0, _dtype_or(dtype, float64, "empty"), order, device, "empty")


@numpy_function
def zeros(
    shape: Ints,
    dtype: DTypeLike | None = None,
    order: Order = "C",
    *,
    device: DeviceLike = None,
    like: ArrayLike | None = None,
) -> Tensor:
    """Return an array of zeros, by default of float64."""
    return _full(shape, 0, _dtype_or(dtype, float64, "zeros"), order, device, "zeros")


@numpy_function
def ones(
    shape: Ints,
    dtype: DTypeLike | None = None,
    order: Order = "C",
    *,
    device: DeviceLike = None,
    like: ArrayLike | None = None,
) -> Tensor:
    """Return an array of ones, by default of float64."""
    return _full(shape, 1, _dtype_or(dtype, float64, "ones"), order, device, "ones")


@numpy_function
def full(
    shape: Ints,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    order: Order = "C",
    *,
    device: DeviceLike = None,
    like: ArrayLike | None = None,
) -> Tensor:
    """Return an array filled with `fill_value`, which may be an array that broadcasts to `shape`."""
    return _full(shape, fill_value, dtype, order, device, "full")


def _full(
    shape: Ints, fill_value: ArrayLike, dtype: DTypeLike | None, order: Order, device: DeviceLike, caller: str
) -> Tensor:
    _check_order(order, caller)
    sizes = as_shape(shape, caller)
    if type(fill_value) is int and dtype is not None:
        return _as_ndarray(creation.full(sizes, fill_value, as_dtype(dtype, caller), device=device))
    # Unlike a Python integer, a float need not fit the dtype: NumPy casts even a NaN to an integer.
    fill = parse_array(np.array(fill_value) if type(fill_value) in (float, complex) else fill_value, caller, dtype)
    return _as_ndarray(creation.full(sizes, without_leading_axes(fill, len(sizes)), device=device))


def _full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None,
    order: Order,
    shape: Ints | None,
    device: DeviceLike,
    caller: str,
) -> Tensor:
    prototype = a if isinstance(a, np.ndarray) else parse_array(a, caller)
    sizes = prototype.shape if shape is None else shape
    return _full(sizes, fill_value, prototype.dtype if dtype is None else dtype, order, device, caller)


@numpy_function
def empty_like(
    prototype: ArrayLike,
    /,
    dtype: DTypeLike | None = None,
    order: Order = "K",
    subok: bool = True,
    shape: Ints | None = None,
    *,
    device: DeviceLike = None,
) -> Tensor:
    """Return an array to be filled in later, by default with the shape and dtype of `prototype`. It holds zeros."""
    return _full_like(prototype, 0, dtype, order, shape, device, "empty_like")


@numpy_function
def zeros_like(
    a: ArrayLike,
    dtype: DTypeLike | None = None,
    order: Order = "K",
    subok: bool = True,
    shape: Ints | None = None,
    *,
    device: DeviceLike = None,
) -> Tensor:
    """Return zeros, by default with the shape and dtype of `a`."""
    return _full_like(a, 0, dtype, order, shape, device, "zeros_like")


@numpy_function
def ones_like(
    a: ArrayLike,
    dtype: DTypeLike | None = None,
    order: Order = "K",
    subok: bool = True,
    shape: Ints | None = None,
    *,
    device: DeviceLike = None,
) -> Tensor:
    """Return ones, by default with the shape and dtype of `a`."""
    return _full_like(a, 1, dtype, order, shape, device, "ones_like")


@numpy_function
def full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    order: Order = "K",
    subok: bool = True,
    shape: Ints | None = None,
    *,
    device: DeviceLike = None,
) -> Tensor:
    """Return an array filled with `fill_value`, by default with the shape and dtype of `a`."""
    return _full_like(a, fill_value, dtype, order, shape, device, "full_like")


@numpy_function
def eye(
    N: int,  # noqa: N803
    M: int | None = None,  # noqa: N803
    k: int = 0,
    dtype: DTypeLike | None = float,
    order: Order = "C",
    *,
    device: DeviceLike = None,
    like: ArrayLike | None = None,
) -> Tensor:
    """Return a matrix of `N` rows and `M` columns, with ones on the diagonal `k` and zeros elsewhere."""
    _check_order(order, "eye")
    return creation.eye(N, M, k, _dtype_or(dtype, float64, "eye"), device=device)


@numpy_function
def identity(n: int, dtype: DTypeLike | None = None, *, like: ArrayLike | None = None) -> Tensor:
    """Return the identity matrix with `n` rows."""
    return eye(n, dtype=dtype)


def fromiter(iter: Iterable[ArrayLike], dtype: DTypeLike, count: int = -1, *, like: ArrayLike | None = None) -> Tensor:
    """Return an array of the first `count` items of `iter`, by default of all. Gradients flow back to the items."""
    count = as_int(count, "fromiter", "count")
    items = list(itertools.islice(iter, count if count >= 0 else None))
    if len(items) < count:
        raise ValueError(f"fromiter: count is {count}, but the iterator has only {len(items)} items")
    element, item_shape = (isinstance(dtype, np.dtype | tuple) and np.dtype(dtype).subdtype) or (dtype, ())
    result = parse_array(items, "fromiter", element)
    if items and result.shape[1:] != item_shape:
        raise ValueError(
            f"fromiter: the items have shape {result.shape[1:]}, not {item_shape}; use np.array(list(iter))"
        )
    return result.reshape(len(items), *item_shape)


@numpy_function
def frombuffer(
    buffer: bytes | bytearray | memoryview,
    dtype: DTypeLike | None = float,
    count: int = -1,
    offset: int = 0,
    *,
    like: ArrayLike | None = None,
) -> Tensor:
    """Return a vector that shares the memory of `buffer`, or a copy if it is read-only, unaligned or byte-swapped."""
    native = _dtype_or(dtype, float64, "frombuffer")
    values = np.frombuffer(buffer, native if dtype is None or native.kind == "V" else dtype, count, offset)
    can_share = values.flags.writeable and values.flags.aligned and values.dtype.isnative
    return _asarray(values, None, None, not can_share, "frombuffer")


@numpy_function
def fromstring(
    string: str | bytes, dtype: DTypeLike = float, count: int = -1, *, sep: str, like: ArrayLike | None = None
) -> Tensor:
    """Return a vector of the numbers in `string`, which `sep` separates."""
    return as_array(np.fromstring(string, as_dtype(dtype, "fromstring"), count, sep=sep), "fromstring")


@numpy_function
def from_dlpack(x: object, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """Return an array that shares the memory of another library's array on the CPU."""
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)  # DLPack would drop the gradient.
    return as_array(creation.from_dlpack(x, device=device, copy=copy), "from_dlpack")
