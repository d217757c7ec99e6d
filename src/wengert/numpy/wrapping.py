"""The decorator that gives a function the conventions that all of NumPy's functions share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec, TypeVar, cast

import numpy as np

from wengert.core.devices import CPU, Device, device_of
from wengert.core.dtypes import float64
from wengert.core.values import NUMPY_TYPES
from wengert.numpy.arguments import Casting, as_array, check_cast
from wengert.tensors.cell import root_of
from wengert.tensors.conversion_checks import check_conversion
from wengert.tensors.frames import thread_state
from wengert.tensors.numpy_tensor import NumPyScalar, NumPyTensor, as_class
from wengert.tensors.tensor import Tensor

P = ParamSpec("P")
T = TypeVar("T")
_FLOAT64 = (float64,)  # The value of `Mode.default_float`.


def numpy_function(f: Callable[P, T]) -> Callable[P, T]:
    """Make `f`, which is written with wengert's functions, a function of `wengert.numpy`.

    - While `f` runs, the default dtype is float64, and new tensors go to the device of the arguments. A function that
      calls the user's code must therefore not have this decorator, and uses `as_numpy_result` instead.
    - The tensors in the result follow NumPy's rules for dtypes. A tensor without axes that did not follow them yet
      becomes a `NumPyScalar`, which is immutable like NumPy's scalars.
    - If `f` has a parameter `out`, the result is written there. `f` may inspect `out`, but not write to it.
    """
    code = inspect.unwrap(f).__code__
    positional = code.co_varnames[: code.co_argcount]
    out_position = positional.index("out") if "out" in positional else None

    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        result = in_numpy_mode(f, args, kwargs)
        out = args[out_position] if out_position is not None and out_position < len(args) else kwargs.get("out")
        if unwrap_out(out) is None:
            return as_numpy_result(result)
        casting = cast("Casting", kwargs.get("casting", "same_kind"))
        return cast("T", write_out(result, out, f.__name__, casting))

    return call


def in_numpy_mode(f: Callable[..., T], args: Sequence[object], kwargs: dict[str, object]) -> T:
    """Call `f` with float64 as the default dtype, and with the accelerator of its arguments as the default device."""
    frame = thread_state.frame
    before = frame.mode
    device = before.device or _accelerator_of(args)
    if before.default_float is _FLOAT64 and device is before.device:
        return f(*args, **kwargs)
    frame.set_mode(before._replace(default_float=_FLOAT64, device=device))
    try:
        return f(*args, **kwargs)
    finally:
        frame.set_mode(before)


def _accelerator_of(args: Iterable[object]) -> Device | None:
    for x in args:
        if isinstance(x, Tensor):
            value = root_of(x)._value
            if type(value) not in NUMPY_TYPES and (device := device_of(value)) not in (None, CPU):
                return device
        elif type(x) in (list, tuple) and (device := _accelerator_of(cast("Sequence[object]", x)[:1])):
            return device
    return None


def map_tensors(f: Callable[[Tensor], Tensor], result: T) -> T:
    """Apply `f` to a result that is a tensor, or to each tensor in a result that is a list or a tuple."""
    if isinstance(result, Tensor):
        return cast("T", f(result))
    if not isinstance(result, list | tuple):
        return result
    items = [map_tensors(f, item) for item in result]
    return cast("T", getattr(type(result), "_make", type(result))(items))  # A named tuple is built by `_make`.


def _as_numpy_tensor(x: Tensor) -> Tensor:
    return x if x._follows_numpy else as_class(x, NumPyTensor if x.shape else NumPyScalar)


def as_numpy_result(result: T) -> T:
    """Return `result` with tensors that follow NumPy's rules for dtypes."""
    return map_tensors(_as_numpy_tensor, result)


def as_target(x: object, caller: str, argument: str) -> Tensor | np.ndarray:
    """Check that `x` is an array that a function can write into, and return it. It may be one of NumPy's own."""
    if not isinstance(x, Tensor | np.ndarray) or type(x) is NumPyScalar:
        raise TypeError(f"{caller}: {argument} must be an array that can be written to, not {x!r:.60}")
    return x


def unwrap_out(out: object) -> object:
    """Return the array that `out` names. NumPy accepts both `out=x` and `out=(x,)`."""
    return out[0] if isinstance(out, tuple) and len(out) == 1 else out


def write_out(result: object, out: object, caller: str, casting: Casting = "same_kind") -> Tensor | np.ndarray:
    """Store `result` in the array `out`, and return `out`. Gradients flow through the write."""
    target, source = as_target(unwrap_out(out), caller, "out"), as_array(result, caller)
    if source.shape != target.shape:
        raise ValueError(f"{caller}: the result has shape {source.shape}, but out has shape {target.shape}")
    check_cast(source.dtype, target.dtype, casting, caller)
    if isinstance(target, np.ndarray):
        check_conversion(source, f"{caller}: an in-place write into a NumPy array")
    target[...] = as_array(source, caller, target.dtype)
    return target
