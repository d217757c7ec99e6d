"""Functions that create tensors.

They share three arguments. `dtype` is the dtype of the result. `device` is the device of the result, by default that
of the enclosing `wg.device` block, or else the CPU. With `requires_grad=True`, the result is a new leaf of the autograd
graph.
"""

from __future__ import annotations

import math

import numpy as np

from wengert.core import dlpack
from wengert.core.devices import CPU, DeviceLike, as_device, device_of
from wengert.core.dtypes import DType, DTypeLike, accumulation_dtype, as_dtype, float64, is_inexact
from wengert.core.shapes import Ints, as_int, as_shape, as_unbounded_int, broadcasts_to, checked_shape
from wengert.core.sizes.numbers import Size, Symbolic, SymbolicFloat, derive, exact_quotient, is_symbolic, resolve
from wengert.core.sizes.ranges import count_steps
from wengert.core.values import Value
from wengert.interpreters.recording import detached
from wengert.ops import elementwise as ew, matrices
from wengert.ops.broadcasting import broadcast
from wengert.ops.ordering import iota
from wengert.ops.pointwise import cast, real, where
from wengert.tensors.cell import share_memory
from wengert.tensors.conversion_checks import check_conversion
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import ArrayLike, default_float, result_dtype, to_value
from wengert.tensors.placement import place_as_requested
from wengert.tensors.reading import only_element
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.utils.arguments import as_flag
from wengert.utils.habit_hooks import explains_arguments


def _optional_dtype(dtype: DTypeLike | None, caller: str) -> DType | None:
    return None if dtype is None else as_dtype(dtype, caller)


def _new_tensor(caller: str, value: Value, device: DeviceLike, requires_grad: bool) -> Tensor:
    """Wrap `value` in a tensor on `device`. With `requires_grad`, it is a leaf without the history of `value`."""
    value = place_as_requested(value, device, caller)
    result = Tensor._new(detached(value) if requires_grad else value, thread_state.frame.tag)
    return result.requires_grad_() if requires_grad else result


def tensor(
    data: ArrayLike, /, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Create a tensor from a copy of `data`.

    Args:
        data: A number, a NumPy array, a tensor, or nested lists of these. Unlike in PyTorch, gradients flow back to
            the tensors in `data`.
        dtype: The dtype of the result. By default arrays keep their dtype, Python ints become int64, and Python floats
            become the default float dtype, which is float32 unless you change it.
        device: The device of the result, such as "cpu".
        requires_grad: If True, the result is a new leaf, and no gradient flows back to `data`.

    >>> wg.tensor([[1, 2], [3, 4.5]])
    Tensor([[1. , 2. ],
            [3. , 4.5]], dtype=float32)
    """
    value = to_value(data, "tensor", _optional_dtype(dtype, "tensor"))
    if isinstance(data, Tensor):
        value = ew.positive(value)  # `+x` makes the copy, since `to_value` copies only data that is not a tensor
    return _new_tensor("tensor", value, device, requires_grad)


def asarray(
    obj: ArrayLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Convert `obj` to a tensor. A tensor that already has the requested dtype and device is returned as it is.

    Unlike in NumPy and PyTorch, a NumPy array is copied unless you pass `copy=False`.

    Args:
        obj: A number, a NumPy array, a tensor, or nested lists of these.
        dtype: The dtype of the result, by default inferred as in `tensor`.
        device: The device of the result.
        copy: If True, always copy. If False, share the memory of `obj`, and raise `ValueError` if that is impossible.
        requires_grad: If True, the result requires grad. It is a new leaf unless `obj` is returned as it is.

    >>> array = np.zeros(2)
    >>> shared = wg.asarray(array, copy=False)
    >>> array[0] = 1
    >>> shared
    Tensor([1., 0.], dtype=float64)
    """
    target_dtype = _optional_dtype(dtype, "asarray")
    if isinstance(obj, Tensor):
        if device is not None:
            moved = obj.to(device)
            if moved is not obj and copy is False:
                raise ValueError(f"asarray: copy is False, but the tensor is on {obj.device.name}")
            obj = moved
        is_as_requested = (target_dtype or obj.dtype) == obj.dtype and (obj.requires_grad or not requires_grad)
        # A weakly typed scalar is copied if that is allowed, so that the result has a fixed dtype.
        if is_as_requested and not copy and (obj._weak_dtype is None or copy is False):
            return obj
    if copy is not False:
        return tensor(obj, target_dtype, device=device, requires_grad=requires_grad)
    array = np.asarray(obj) if isinstance(obj, np.ndarray | memoryview) else None
    if (
        array is None
        or as_device(device or CPU, "asarray") is not CPU
        or array.dtype != (target_dtype or as_dtype(array.dtype, "asarray"))
    ):
        raise ValueError(f"asarray: copy is False, but this {type(obj).__name__} would have to be copied or converted")
    return _share_memory(array).requires_grad_(requires_grad)


def _share_memory(array: np.ndarray) -> Tensor:
    """Return a tensor that uses the memory of `array`, so that a write to either shows in both."""
    array = array.view(as_dtype(array.dtype, "asarray"))
    shared = wrap(array)
    share_memory(shared, array, thread_state.frame.tag)
    return shared


def from_dlpack(x: object, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """Return a tensor that shares the memory of another library's array, through the DLPack protocol.

    Args:
        x: An array on the CPU that has a `__dlpack__` method, such as a NumPy array or a PyTorch tensor.
        device: The device of the result. Any device other than the CPU needs a copy.
        copy: If True, always copy. If False, raise an error instead of copying.

    >>> wg.from_dlpack(np.arange(3.0))
    Tensor([0., 1., 2.], dtype=float64)
    """
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: a {type(x).__name__} does not support DLPack; use asarray")
    leaves_cpu = as_device(device or CPU, "from_dlpack") is not CPU
    if leaves_cpu and copy is False:
        raise ValueError("from_dlpack: copy is False, but only memory on the CPU can be shared")
    try:
        array = dlpack.to_array(x, None if copy is None else as_flag(copy, "from_dlpack", "copy"))
    except (RuntimeError, BufferError) as error:
        raise BufferError(f"from_dlpack: {error} Only an array on the CPU can be read.") from None
    return tensor(array, device=device) if copy or leaves_cpu else _share_memory(array)


def _full(
    caller: str, shape: Ints, fill: ArrayLike, dtype: DTypeLike | None, device: DeviceLike, requires_grad: bool
) -> Tensor:
    """Implement `full` and its special cases. Errors name the public function `caller`."""
    sizes = as_shape(shape, caller)
    value = to_value(fill, caller, _optional_dtype(dtype, caller))
    if not broadcasts_to(value.shape, sizes):
        raise ValueError(f"{caller}: a fill_value of shape {value.shape} does not broadcast to shape {sizes}")
    value = place_as_requested(value, device, caller)
    if not isinstance(value, np.ndarray) or is_symbolic(sizes):  # NumPy cannot make the array.
        value = broadcast(ew.positive(value), sizes)
    elif any(value.tobytes()):
        value = np.full(sizes, value)
    else:
        value = np.zeros(sizes, value.dtype)  # faster than `np.full`, because new memory pages are already zero
    return _new_tensor(caller, value, device, requires_grad)


@explains_arguments
def zeros(
    shape: Ints, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor of zeros with the given shape. The dtype is by default the default float dtype.

    As in NumPy, the shape is one argument: write `zeros((2, 3))`, not `zeros(2, 3)`.

    >>> wg.zeros(2)
    Tensor([0., 0.], dtype=float32)
    """
    return _full("zeros", shape, 0.0, dtype, device, requires_grad)


@explains_arguments
def ones(
    shape: Ints, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor of ones with the given shape. The dtype is by default the default float dtype."""
    return _full("ones", shape, 1.0, dtype, device, requires_grad)


@explains_arguments
def empty(
    shape: Ints, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor to be filled in later. It is the same as `zeros(shape)`: memory is always initialized."""
    return _full("empty", shape, 0.0, dtype, device, requires_grad)


@explains_arguments
def full(
    shape: Ints,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor of the given shape that is filled with `fill_value`.

    `fill_value` is a number or an array that broadcasts to `shape`, and the result is differentiable with respect to
    it. The dtype is by default inferred from `fill_value`, as in `tensor`.

    >>> wg.full(3, 7)
    Tensor([7, 7, 7], dtype=int64)
    """
    return _full("full", shape, fill_value, dtype, device, requires_grad)


def _full_like(
    caller: str, x: ArrayLike, fill: ArrayLike, dtype: DTypeLike | None, device: DeviceLike, requires_grad: bool
) -> Tensor:
    like = as_tensor(x, caller)
    device = device or (device_of(like._value) if isinstance(x, Tensor) else None)
    return _full(caller, like.shape, fill, like.dtype if dtype is None else dtype, device, requires_grad)


def zeros_like(
    x: ArrayLike, /, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Return zeros with the shape of `x`, and by default with its dtype and device."""
    return _full_like("zeros_like", x, 0, dtype, device, requires_grad)


def ones_like(
    x: ArrayLike, /, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Return ones with the shape of `x`, and by default with its dtype and device."""
    return _full_like("ones_like", x, 1, dtype, device, requires_grad)


def empty_like(
    x: ArrayLike, /, dtype: DTypeLike | None = None, *, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor to be filled in later. It is the same as `zeros_like(x)`: memory is always initialized."""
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
    """Return a tensor filled with `fill_value`, with the shape of `x`, and by default with its dtype and device."""
    return _full_like("full_like", x, fill_value, dtype, device, requires_grad)


def _as_finite_number(x: object, caller: str, argument: str) -> float:
    """Return an argument of `arange` as a Python number."""
    if isinstance(x, Tensor):
        check_conversion(x, caller)
        return x._as_size() if x.dtype.kind in "iu" and not x.shape else only_element(x, caller)
    if isinstance(x, Size | SymbolicFloat):
        return resolve(x)
    if not isinstance(x, int | float | np.integer | np.floating) or not math.isfinite(x):
        error = ValueError if isinstance(x, float) else TypeError
        raise error(f"{caller}: {argument} must be a finite number, not {x!r}")
    return x if isinstance(x, int | float) else x.item()


def _symbolic_arange(start: float, stop: float, step: float) -> Value:
    """Compute `numpy.arange` in 64 bits, for arguments that depend on symbolic sizes."""
    # Whole numbers count as ints, so that `arange(0.0, n)` provably has `n` elements.
    first, last, stride = (int(x) if type(x) is float and x.is_integer() else x for x in (start, stop, step))
    if isinstance(first, int) and isinstance(last, int) and isinstance(stride, int):
        count = exact_quotient(last - first, stride)
        count = count_steps(first, last, stride) if count is None else max(count, 0)
        return ew.add(ew.multiply(iota((count,)), stride), first)
    count = max(math.ceil((stop - start) / step), 0)
    rounded_step = (start + step) - start  # NumPy steps by the difference of the first two elements.
    return ew.add(ew.multiply(cast(iota((count,)), float64), rounded_step), start)


@explains_arguments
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
    """Return the numbers from `start` up to but excluding `stop`, in steps of `step`. `arange(n)` counts from 0.

    The dtype is by default int64 if all three numbers are integers, and otherwise the default float dtype. The numbers
    decide the shape of the result, so the result is not differentiable with respect to them, and `jit` guards on the
    value of a traced float. Use `linspace` if you need that derivative.

    >>> wg.arange(3)
    Tensor([0, 1, 2], dtype=int64)
    >>> wg.arange(1, 2, 0.25)
    Tensor([1.  , 1.25, 1.5 , 1.75], dtype=float32)
    """
    if stop is None:
        start, stop = 0, start
    start = _as_finite_number(start, "arange", "start")
    stop = _as_finite_number(stop, "arange", "stop")
    step = _as_finite_number(step, "arange", "step")
    if step == 0:
        raise ValueError("arange: step must not be zero")
    target_dtype = _optional_dtype(dtype, "arange") or result_dtype("arange", (start, stop, step))
    if any(isinstance(x, Symbolic) for x in (start, stop, step)):
        return _new_tensor("arange", cast(_symbolic_arange(start, stop, step), target_dtype), device, requires_grad)
    count = (stop - start) / step
    if not math.isfinite(count):
        raise ValueError(f"arange: the number of elements from {start} to {stop} in steps of {step} is not finite")
    checked_shape((max(int(count), 0),), "arange")
    return _new_tensor("arange", cast(np.arange(start, stop, step), target_dtype), device, requires_grad)


@explains_arguments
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
    """Return `num` evenly spaced numbers from `start` to `stop`. The result is differentiable with respect to both.

    Args:
        start: The first number, or an array of them.
        stop: The last number, or an array of them that broadcasts with `start`.
        num: The number of points.
        dtype: The dtype of the result, by default a floating-point dtype. An integer dtype rounds the points down.
        endpoint: If False, exclude `stop`, so that the spacing is `(stop - start) / num`.
        device: The device of the result.
        requires_grad: If True, the result is a new leaf.

    Returns:
        A tensor of shape `(num, *shape)`, where `shape` is the broadcast shape of `start` and `stop`.

    >>> wg.linspace(0, 1, 5)
    Tensor([0.  , 0.25, 0.5 , 0.75, 1.  ], dtype=float32)
    """
    count = as_int(num, "linspace", "num")
    if count < 0:
        raise ValueError(f"linspace: num must not be negative, but is {count}")
    inferred_dtype = result_dtype("linspace", (start, stop), inexact=True)
    first, last = (to_value(end, "linspace", accumulation_dtype(inferred_dtype)) for end in (start, stop))
    intervals = derive(max, count - bool(endpoint), 1, low=1)
    checked_shape((count,), "linspace")
    indices = cast(iota((count, *[1] * max(first.ndim, last.ndim))), first.dtype)
    # Where `last - first` overflows, compute with half of each and double the result.
    scale = where(ew.isinf(real(ew.subtract(last, first))), np.array(2, first.dtype), 1)
    low, high = ew.divide(first, scale), ew.divide(last, scale)
    spacing = ew.divide(ew.subtract(high, low), intervals)
    points = ew.multiply(ew.add(ew.multiply(indices, spacing), low), scale)
    points = where(ew.equal(indices, intervals), last, where(ew.equal(indices, 0), first, points))  # exact end points
    target_dtype = _optional_dtype(dtype, "linspace") or inferred_dtype
    if not is_inexact(target_dtype):
        points = ew.floor(points)
    return _new_tensor("linspace", cast(points, target_dtype), device, requires_grad)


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
    """Return a matrix with ones on one diagonal and zeros elsewhere.

    Args:
        n_rows: The number of rows.
        n_cols: The number of columns, by default `n_rows`.
        k: The diagonal that holds the ones. 0 is the main diagonal, and positive numbers are above it.
        dtype: The dtype of the result, by default the default float dtype.
        device: The device of the result.
        requires_grad: If True, the result is a new leaf.

    >>> wg.eye(2, 3, k=1).tolist()
    [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    rows, columns = as_shape((n_rows, n_rows if n_cols is None else n_cols), "eye")
    offset = as_unbounded_int(k, "eye", "k")
    matrix = matrices.eye(rows, columns, _optional_dtype(dtype, "eye") or default_float(), offset)
    return _new_tensor("eye", matrix, device, requires_grad)
