"""Tells whether Python can read the values of a tensor, and reads the few facts on which NumPy's results depend.

For example, the dtype of `eigvals` is real if no eigenvalue has an imaginary part. The complex result is correct too,
so `eigvals` returns that instead of raising if a transform hides the values.
"""

from __future__ import annotations

from collections.abc import Iterable

from wengert.core.devices import DeviceArray
from wengert.core.values import Tracer, WrapperTracer, strip_closed_tracers
from wengert.interpreters.batching import BatchTracer
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import to_value
from wengert.tensors.tensor import Tensor, wrap


def is_tracked(x: Tensor) -> bool:
    """Return whether `x` is traced or has history, so that Python numbers cannot stand in for it."""
    value = strip_closed_tracers(thread_state.frame.read(x))
    return isinstance(value, Tracer) and not isinstance(value, DeviceArray)


def may_be_tracked(arrays: Iterable[Tensor]) -> bool:
    """Return whether any of `arrays` is tracked, or a transform is running.

    Inside a transform, a function of untracked arrays may still use tracked tensors from its closure.
    """
    return thread_state.frame.parent is not None or any(map(is_tracked, arrays))


def known_minimum(counts: Tensor) -> int:
    """Return the least of `counts`, which are not negative, or 0 if they cannot be read.

    Under `vmap` the minimum is over all examples, which must share one dtype and shape. Under `jit` it becomes a guard.
    The counts cannot be read in the body of `scan`, `cond` and the like, nor in a `jit` that is inside `vmap`.
    """
    value = strip_closed_tracers(to_value(counts, "known_minimum"))
    while isinstance(value, BatchTracer | WrapperTracer):
        value = strip_closed_tracers(value.storage())
    try:
        return int(wrap(value).min()) if value.size else 0
    except TypeError:
        return 0


def is_known_true(condition: Tensor) -> bool:
    """Return whether all of `condition` is true, in every example. This is False if `known_minimum` cannot read it."""
    return bool(known_minimum(condition.all()))
