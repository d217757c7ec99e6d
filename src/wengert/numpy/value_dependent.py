"""Reads the few facts about values on which the dtype or the length of one of NumPy's results depends.

For example, `eigvals` is real if no eigenvalue has an imaginary part. Such a function has a general result that is
always correct, which NumPy narrows when the values allow it. So the fact need not be readable under every transform.
"""

from __future__ import annotations

from wengert.core.values import WrapperTracer, strip_closed_tracers
from wengert.interpreters.batching import BatchTracer
from wengert.tensors.operands import to_value
from wengert.tensors.tensor import Tensor, wrap


def known_minimum(counts: Tensor) -> int:
    """Return the least of `counts`, which are not negative, or 0 if they cannot be read.

    Under `vmap` the minimum is over all examples, which must share one dtype and shape. Under `jit` it becomes a guard.
    It cannot be read in the body of `scan`, `cond` and the like, nor in a `jit` that is inside `vmap`.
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
