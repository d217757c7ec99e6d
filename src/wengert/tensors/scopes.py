"""The context managers that change the running thread's `Mode` for a block of code, and `set_default_dtype`.

The `Mode` is the tuple of settings under which code runs, such as whether history is recorded. Each frame has one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, _GeneratorContextManager, contextmanager, nullcontext
from typing import TypeVar, overload

from wengert.core.devices import CPU, Device, as_device, device_of
from wengert.core.dtypes import DType, DTypeLike, as_dtype, kind
from wengert.tensors.cell import root_of
from wengert.tensors.frames import Mode, process_state, thread_state
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import require_callable

F = TypeVar("F", bound=Callable[..., object])


@overload
def no_grad() -> _GeneratorContextManager[None]: ...
@overload
def no_grad(f: F, /) -> F: ...
def no_grad(f: F | None = None, /) -> _GeneratorContextManager[None] | F:
    """Compute without recording history, inside a `with` block or a decorated function.

    The results are constants to `.backward()`, to tapes and to enclosing transforms. A `grad` or `jvp` that is called
    inside the block works as usual. A leaf may be changed in place inside the block, and stays a leaf.

    Args:
        f: The function to decorate. Both `@wg.no_grad` and `@wg.no_grad()` work.

    >>> w = wg.Variable([1.0, 2.0])
    >>> with wg.no_grad():
    ...     y = w * 2
    ...     w -= 0.5
    >>> y.requires_grad, w.requires_grad
    (False, True)
    """
    if f is not None:
        require_callable(f, "no_grad")
    scope = override_mode(lambda mode: mode._replace(recording=False))
    return scope if f is None else scope(f)


@contextmanager
def override_mode(change: Callable[[Mode], Mode]) -> Iterator[None]:
    """Run the block in the mode that `change` returns for the current mode."""
    frame = thread_state.frame
    before = frame.mode
    frame.set_mode(change(before))
    try:
        yield
    finally:  # `taping` says whether a tape is open, which may have changed inside the block.
        frame.set_mode(before._replace(taping=frame.mode.taping))


def default_dtype(dtype: DTypeLike) -> _GeneratorContextManager[None]:
    """Use `dtype` instead of float32 as the default float, inside a `with` block or a decorated function.

    The default applies to Python floats, and to creation functions, random draws and layers that are given no dtype.
    Existing tensors and NumPy arrays keep their dtypes.

    Args:
        dtype: A real floating-point dtype.

    >>> with wg.default_dtype(wg.float64):
    ...     wg.ones(2).dtype
    dtype('float64')
    """
    chosen = _as_float_dtype(dtype, "default_dtype")
    return override_mode(lambda mode: mode._replace(default_float=(chosen,)))


def set_default_dtype(dtype: DTypeLike) -> None:
    """Use `dtype` as the default float from now on, in every thread of the process.

    A `default_dtype` block still overrides it. Jitted functions are traced again for the new default.

    Args:
        dtype: A real floating-point dtype. The default at the start is float32.

    >>> wg.set_default_dtype(wg.float64)
    >>> wg.ones(2).dtype
    dtype('float64')
    >>> wg.set_default_dtype(wg.float32)
    """
    process_state.default_float = _as_float_dtype(dtype, "set_default_dtype")


def _as_float_dtype(dtype: DTypeLike, caller: str) -> DType:
    chosen = as_dtype(dtype, caller)
    if kind(chosen) != "f":
        raise TypeError(f"{caller}: {chosen} is not a float; use wg.float32 or wg.float64")
    return chosen


def no_jit() -> _GeneratorContextManager[None]:
    """Run every jitted function, loop and branch eagerly inside the block, so that `print` and pdb see values.

    >>> @wg.jit
    ... def double(x):
    ...     print(x)
    ...     return 2 * x
    >>> with wg.no_jit():
    ...     y = double(wg.ones(2))
    Tensor([1., 1.], dtype=float32)
    """
    # `inlining` makes jitted functions run as plain Python, and `eager` does the same for loops and branches.
    return override_mode(lambda mode: mode._replace(inlining=True, eager=True))


def device(device: Device | str) -> _GeneratorContextManager[None]:
    """Create new tensors on `device`, inside a `with` block or a decorated function.

    Existing tensors do not move. An op on a tensor from another device raises a ValueError, so move that tensor with
    `.to(device)` first. CPU scalars and random keys may be used on any device.

    Args:
        device: One of `wg.devices()`, or its name.

    >>> with wg.device("cpu"):
    ...     x = wg.ones(2)
    >>> x.device == wg.devices("cpu")[0]
    True
    """
    chosen = as_device(device, "device")
    return override_mode(lambda mode: mode._replace(device=chosen))


def device_guard(x: Tensor) -> AbstractContextManager[None]:
    """Return a scope in which new tensors are created on the device of `x`."""
    # A view's cached value may be out of date, so ask the tensor that it views. A traced value has no device.
    value_device = device_of(root_of(x)._value)
    if value_device is None or (value_device is CPU and thread_state.frame.mode.device is None):
        return nullcontext()
    return device(x.device)


def no_device_scope() -> _GeneratorContextManager[None]:
    """Suspend any enclosing `device` scope, so that each op runs on the device of its operands."""
    return override_mode(lambda mode: mode._replace(device=None))
