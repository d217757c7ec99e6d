"""Settings that hold for a block of code, in the running thread."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, _GeneratorContextManager, contextmanager, nullcontext
from typing import TypeVar, overload

from wengert.core.devices import CPU, Device, as_device, device_of
from wengert.core.dtypes import DTypeLike, as_dtype, kind
from wengert.tensors.cell import root_of
from wengert.tensors.frames import Mode, thread_state
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import require_callable

F = TypeVar("F", bound=Callable[..., object])


@overload
def no_grad() -> _GeneratorContextManager[None]: ...
@overload
def no_grad(f: F, /) -> F: ...
def no_grad(f: F | None = None, /) -> _GeneratorContextManager[None] | F:
    """Compute without history: inside the block every tensor is a constant to every derivative.

    It also decorates a function. A `grad` or `jvp` that is called inside it works as usual.
    """
    if f is not None:
        require_callable(f, "no_grad")
    scope = override_mode(lambda mode: mode._replace(recording=False))
    return scope if f is None else scope(f)


@contextmanager
def override_mode(change: Callable[[Mode], Mode]) -> Iterator[None]:
    frame = thread_state.frame
    before = frame.mode
    frame.set_mode(change(before))
    try:
        yield
    finally:  # a tape may have opened or closed meanwhile
        frame.set_mode(before._replace(taping=frame.mode.taping))


def default_dtype(dtype: DTypeLike) -> _GeneratorContextManager[None]:
    """Make Python floats, and new tensors that are given no dtype, `dtype` instead of float32.

    >>> with wg.default_dtype(wg.float64):
    ...     wg.ones(2).dtype
    dtype('float64')
    """
    chosen = as_dtype(dtype, "default_dtype")
    if kind(chosen) != "f":
        raise TypeError(f"default_dtype: {chosen} is not a float; use wg.float32 or wg.float64")
    return override_mode(lambda mode: mode._replace(default_float=chosen))


def no_jit() -> _GeneratorContextManager[None]:
    """Run every jitted function, loop and branch eagerly inside the block, so that `print` and pdb see values."""
    return override_mode(lambda mode: mode._replace(inlining=True, eager=True))


def device(device: Device | str) -> _GeneratorContextManager[None]:
    """Make new tensors on `device`, and refuse to compute on those of another."""
    chosen = as_device(device, "device")
    return override_mode(lambda mode: mode._replace(device=chosen))


def device_guard(x: Tensor) -> AbstractContextManager[None]:
    """Return a scope in which new tensors are created on the device of `x`."""
    own, scope = device_of(root_of(x)._value), thread_state.frame.mode.device
    return nullcontext() if own is None or (own is CPU and scope is None) else device(x.device)


def no_device_scope() -> _GeneratorContextManager[None]:
    """Suspends `device`, for work that is done wherever its operands lie."""
    return override_mode(lambda mode: mode._replace(device=None))
