"""Functions that make tensors. With `requires_grad=True`, each returns a new leaf."""

import math

import numpy as np

from wengert.core import dlpack
from wengert.core.devices import CPU, DeviceLike, as_device, device_of
from wengert.core.dtypes import DType, DTypeLike, accumulation_dtype, as_dtype, is_inexact
from wengert.core.shapes import Ints, as_int, as_shape, broadcasts_to, checked_shape
from wengert.core.values import Value
from wengert.interpreters.recording import detached
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import broadcast
from wengert.ops.pointwise import cast, real, where
from wengert.tensors.cell import share
from wengert.tensors.conversion_checks import check_conversion
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import ArrayLike, default_float, result_dtype, to_value
from wengert.tensors.placement import placed
from wengert.tensors.reading import only_element
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.utils.arguments import as_flag


def _chosen(dtype: DTypeLike | None, caller: str) -> DType | None:
    return None if dtype is None else as_dtype(dtype, caller)


def _made(caller: str, value: Value, device: DeviceLike, requires_grad: bool) -> Tensor:
    value = placed(value, device, caller)
    made = Tensor._new(detached(value) if requires_grad else value, thread_state.frame.tag)
    return made.requires_grad_() if requires_grad else made


def tensor(
    data: ArrayLike, /, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A new tensor with a copy of `data`. Python floats become float32 and ints int64; NumPy's dtypes are kept.

    Tensors in `data` keep their history, unless `requires_grad` makes the result a leaf.

    >>> wg.tensor([[1, 2], [3, 4.5]])
    Tensor([[1. , 2. ],
            [3. , 4.5]], dtype=float32)
    """
    value = to_value(data, "tensor", _chosen(dtype, "tensor"))
    return _made("tensor", ew.positive(value) if isinstance(data, Tensor) else value, device, requires_grad)


def asarray(
    obj: ArrayLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Like `tensor`, but a tensor that is already what was asked for is returned as it is, unless `copy` is True.

    With `copy=False` the result shares the memory of a NumPy array, and what would need a copy raises `ValueError`.
    """
    chosen = _chosen(dtype, "asarray")
    if isinstance(obj, Tensor) and device is not None:
        if (moved := obj.to(device)) is not obj and copy is False:
            raise ValueError(f"asarray: copy is False, but the tensor is on {obj.device.name}")
        obj = moved
    is_wanted = (
        isinstance(obj, Tensor) and (chosen or obj.dtype) == obj.dtype and (obj.requires_grad or not requires_grad)
    )
    if isinstance(obj, Tensor) and is_wanted and not copy and (obj._weak_dtype is None or copy is False):
        return obj
    if copy is not False:
        return tensor(obj, chosen, device=device, requires_grad=requires_grad)
    array = np.asarray(obj) if isinstance(obj, np.ndarray | memoryview) else None
    if (
        array is None
        or as_device(device or CPU, "asarray") is not CPU
        or array.dtype != (chosen or as_dtype(array.dtype, "asarray"))
    ):
        raise ValueError(f"asarray: copy is False, but this {type(obj).__name__} would have to be copied or converted")
    return _sharing(array).requires_grad_(requires_grad)


def _sharing(array: np.ndarray) -> Tensor:
    array = array.view(as_dtype(array.dtype, "asarray"))
    shared = wrap(array)
    share(shared, array, thread_state.frame.tag)
    return shared


def from_dlpack(x: object, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of another library's array, unless `copy` is True."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: a {type(x).__name__} does not support DLPack; use asarray")
    is_moved = as_device(device or CPU, "from_dlpack") is not CPU
    if is_moved and copy is False:
        raise ValueError("from_dlpack: copy is False, but only memory on the CPU can be shared")
    try:
        array = dlpack.to_array(x, None if copy is None else as_flag(copy, "from_dlpack", "copy"))
    except (RuntimeError, BufferError) as error:
        raise BufferError(f"from_dlpack: {error} Only an array on the CPU can be read.") from None
    return tensor(array, device=device) if copy or is_moved else _sharing(array)


def _full(
    caller: str, shape: Ints, fill: ArrayLike, dtype: DTypeLike | None, device: DeviceLike, requires_grad: bool
) -> Tensor:
    sizes, value = as_shape(shape, caller), to_value(fill, caller, _chosen(dtype, caller))
    if not broadcasts_to(value.shape, sizes):
        raise ValueError(f"{caller}: a fill_value of shape {value.shape} does not broadcast to shape {sizes}")
    if not isinstance(value := placed(value, device, caller), np.ndarray):
        return _made(caller, broadcast(ew.positive(value), sizes), device, requires_grad)
    is_zero = not any(value.tobytes())  # fresh pages are zero already
    return _made(caller, np.zeros(sizes, value.dtype) if is_zero else np.full(sizes, value), device, requires_grad)


def zeros(
    shape: Ints, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of zeros."""
    return _full("zeros", shape, 0.0, dtype, device, requires_grad)


def ones(
    shape: Ints, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A tensor of ones."""
    return _full("ones", shape, 1.0, dtype, device, requires_grad)


def empty(
    shape: Ints, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A tensor to be filled in. It starts as zeros."""
    return _full("empty", shape, 0.0, dtype, device, requires_grad)


def full(
    shape: Ints,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor in which every element is `fill_value`."""
    return _full("full", shape, fill_value, dtype, device, requires_grad)


def _full_like(
    caller: str, x: ArrayLike, fill: ArrayLike, dtype: DTypeLike | None, device: DeviceLike, requires_grad: bool
) -> Tensor:
    like = as_tensor(x, caller)
    where = device or (device_of(like._value) if isinstance(x, Tensor) else None)
    return _full(caller, like.shape, fill, like.dtype if dtype is None else dtype, where, requires_grad)


def zeros_like(
    x: ArrayLike, /, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Zeros with the shape and dtype of `x`."""
    return _full_like("zeros_like", x, 0, dtype, device, requires_grad)


def ones_like(
    x: ArrayLike, /, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Ones with the shape and dtype of `x`."""
    return _full_like("ones_like", x, 1, dtype, device, requires_grad)


def empty_like(
    x: ArrayLike, /, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A tensor to be filled in, with the shape and dtype of `x`. It starts as zeros."""
    return _full_like("empty_like", x, 0, dtype, device, requires_grad)


def full_like(
    x: ArrayLike,
    /,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`fill_value` with the shape and dtype of `x`."""
    return _full_like("full_like", x, fill_value, dtype, device, requires_grad)


def _number(x: object, caller: str, argument: str) -> float:
    if isinstance(x, Tensor):
        check_conversion(x, caller)
        return only_element(x, caller)
    if not isinstance(x, int | float | np.integer | np.floating) or not math.isfinite(x):
        error = ValueError if isinstance(x, float) else TypeError
        raise error(f"{caller}: {argument} must be a finite number, not {x!r}")
    return x if isinstance(x, int | float) else x.item()


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """The numbers from `start` up to but without `stop`, or from 0 up to `start`.

    >>> wg.arange(3)
    Tensor([0, 1, 2], dtype=int64)
    """
    given = (0, start, step) if stop is None else (start, stop, step)
    first, last, stride = [_number(x, "arange", name) for x, name in zip(given, ("start", "stop", "step"), strict=True)]
    if stride == 0:
        raise ValueError("arange: step must not be zero")
    if not math.isfinite(count := (last - first) / stride):
        raise ValueError(f"arange: from {first} to {last} in steps of {stride} is no number of elements")
    checked_shape((max(int(count), 0),), "arange")
    chosen = _chosen(dtype, "arange") or result_dtype("arange", (first, last, stride))
    return _made("arange", cast(np.arange(first, last, stride), chosen), device, requires_grad)


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: int,
    dtype: DTypeLike | None = None,
    *,
    endpoint: bool = True,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, differentiable in both.

    >>> wg.linspace(0, 1, 5)
    Tensor([0.  , 0.25, 0.5 , 0.75, 1.  ], dtype=float32)
    """
    count = as_int(num, "linspace", "num")
    if count < 0:
        raise ValueError(f"linspace: num must not be negative, but is {count}")
    natural = result_dtype("linspace", (start, stop, 0.0))
    first, last = (to_value(end, "linspace", accumulation_dtype(natural)) for end in (start, stop))
    steps = max(count - bool(endpoint), 1)
    ticks = np.arange(*checked_shape((count,), "linspace"), dtype=first.dtype).reshape(
        count, *[1] * max(first.ndim, last.ndim)
    )
    scale = where(ew.isinf(real(ew.subtract(last, first))), np.array(2, first.dtype), 1)  # so that the span fits
    low, high = ew.divide(first, scale), ew.divide(last, scale)
    points = ew.multiply(ew.add(ew.multiply(ticks, ew.divide(ew.subtract(high, low), steps)), low), scale)
    chosen = _chosen(dtype, "linspace") or natural
    points = where(ticks == steps, last, where(ticks == 0, first, points))
    return _made("linspace", cast(points if is_inexact(chosen) else ew.floor(points), chosen), device, requires_grad)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Ones on the diagonal that lies `k` above the main one, and zeros elsewhere."""
    rows, columns = as_shape((n_rows, n_rows if n_cols is None else n_cols), "eye")
    matrix = np.eye(rows, columns, as_int(k, "eye", "k"), _chosen(dtype, "eye") or default_float())
    return _made("eye", matrix, device, requires_grad)
