"""Settings that hold for a block of code, in the running thread."""

from collections.abc import Callable, Iterator
from contextlib import _GeneratorContextManager, contextmanager
from typing import TypeVar, overload

from wengert.core.dtypes import DTypeLike, canonical, kind
from wengert.tensors.frames import here

F = TypeVar("F", bound=Callable[..., object])


@overload
def no_grad() -> _GeneratorContextManager[None]: ...
@overload
def no_grad(f: F, /) -> F: ...
def no_grad(f: F | None = None, /) -> _GeneratorContextManager[None] | F:
    """Compute without history: inside the block every tensor is a constant to every derivative.

    It also decorates a function. A `grad` or `jvp` that is called inside it works as usual.
    """
    return _not_recording() if f is None else _not_recording()(f)


@contextmanager
def _not_recording() -> Iterator[None]:
    frame = here.frame
    before = frame.mode.recording
    frame.set_mode(frame.mode._replace(recording=False))
    try:
        yield
    finally:
        frame.set_mode(frame.mode._replace(recording=before))


@contextmanager
def default_dtype(dtype: DTypeLike) -> Iterator[None]:
    """Make Python floats, and new tensors that are given no dtype, `dtype` instead of float32.

    >>> with wg.default_dtype(wg.float64):
    ...     wg.ones(2).dtype
    dtype('float64')
    """
    chosen, frame = canonical(dtype, "default_dtype"), here.frame
    if kind(chosen) != "f":
        raise TypeError(f"default_dtype: {chosen} is not a float; use wg.float32 or wg.float64")
    before = frame.mode.default_float
    frame.set_mode(frame.mode._replace(default_float=chosen))
    try:
        yield
    finally:
        frame.set_mode(frame.mode._replace(default_float=before))
