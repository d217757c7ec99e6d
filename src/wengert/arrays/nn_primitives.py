"""The primitives that `wengert.nn` and `wengert.numpy` need, and that `wg` has no public function for.

Layers are written on tensors, as a user's layers are. These thin functions are their only access to ops and values,
much as `jax.lax` is for Flax. Convolution and pooling have their primitives in `arrays/windows.py`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from wengert.arrays.indexing import as_index_array
from wengert.core.dtypes import DType
from wengert.core.shapes import Ints
from wengert.core.values import Tracer
from wengert.interpreters.recording import GradTracer, detached
from wengert.ops import elementwise as ew
from wengert.ops.extrema import Max, Min
from wengert.ops.gathering import check_bounds, gather, raise_if_any
from wengert.ops.ordering import iota
from wengert.ops.reductions import extremum
from wengert.ops.shaping import reshape
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.tensor import Tensor, unary, wrap

_CALLER = "nn"  # the name for error messages


def relu(x: ArrayLike, /) -> Tensor:
    """Return `x` where it is positive, and 0 elsewhere. The derivative at 0 is 0.

    >>> wg.nn.relu(wg.tensor([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """
    return unary(ew.relu, x)


def sigmoid(x: ArrayLike, /) -> Tensor:
    """Return `1 / (1 + exp(-x))`, computed without overflow."""
    return unary(ew.sigmoid, x)


def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]`, for indices that `check_in_range` has returned."""
    return wrap(gather(to_value(table, _CALLER), [to_value(indices, _CALLER)]))


def one_hot_mask(indices: Tensor, count: int) -> Tensor:
    """Return bools of shape `(*indices.shape, count)` that are true at each index."""
    return wrap(ew.equal(reshape(to_value(indices, _CALLER), (*indices.shape, 1)), iota((count,))))


def upper_bound(x: Tensor, axis: Ints) -> Tensor:
    """Return the maximum of floats over `axis`, as with `keepdims=True`. The result has no derivative.

    An empty axis gives -inf and no error, so `jit` needs no guard that a symbolic size is nonzero.
    """
    return wrap(extremum(to_value(x.detach(), _CALLER), Max, axis, True, allows_empty=True))


def lower_bound(x: Tensor, axis: Ints) -> Tensor:
    """Like `upper_bound`, for the minimum. An empty axis gives inf."""
    return wrap(extremum(to_value(x.detach(), _CALLER), Min, axis, True, allows_empty=True))


def with_derivative_of(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return the detached tensor `value`, with the derivative of `surrogate`, as a straight-through estimator does.

    Unlike `surrogate + stop_gradient(value - surrogate)`, this is exact, and compiled code never computes `surrogate`.
    """
    return wrap(ew.reassign(to_value(surrogate, _CALLER), to_value(value, _CALLER)))


# Conversions of arguments


def as_strong_tensor(x: object, caller: str, dtype: DType | None = None) -> Tensor:
    """Return `x` as a tensor of `dtype`, or of its natural dtype. A traced Python number loses its weak type."""
    if isinstance(x, Tensor) and x._weak_dtype is None and dtype is None:
        return x
    return wrap(to_value(x, caller, dtype))


def as_integer_tensor(x: object, caller: str, argument: str) -> Tensor:
    """Return `x` as a tensor, and raise a TypeError unless it holds integers."""
    return wrap(as_index_array(x, caller, argument))


# Checks of values. They become part of a compiled program, and raise when it runs.


def check_in_range(
    indices: object,
    last: int,
    error: type[Exception],
    message: str,
    caller: str,
    *,
    first: int = 0,
    details: Sequence[object] = (),
) -> Tensor:
    """Return `indices` as int64, and raise `error` unless all lie from `first` to `last`.

    `{}` in `message` is replaced by an index that is out of range. Sizes, which may be symbolic, go in `details`,
    which `message.format` gets after that index.
    """
    return wrap(check_bounds(as_index_array(indices, caller, "indices"), first, last, error, message, *details))


def raise_if(condition: Tensor, message: str, error: type[Exception] = ValueError) -> None:
    """Raise `error` if any of `condition` is true. Unlike Python's `if`, this needs no guard and works under `vmap`."""
    raise_if_any(to_value(condition, _CALLER), error, message)


# Questions about how a tensor is being computed. Layers ask them to skip work that cannot matter.


def is_tracing() -> bool:
    """Return whether ops are being recorded into a program, as under `jit`."""
    return thread_state.frame.mode.is_tracing


def may_be_differentiated(x: Tensor) -> bool:
    """Return False if `x` is a plain array that has no history and that no transform is tracking."""
    return isinstance(to_value(x, _CALLER), Tracer)


def has_history(x: Tensor) -> bool:
    """Return whether a backward pass could reach `x`, whether it comes from `.backward()`, a tape or `grad`."""
    return isinstance(to_value(x, _CALLER), GradTracer)


def is_concrete_on_host(x: Tensor) -> bool:
    """Return whether Python can read the values of `x` without adding a guard or waiting for a device."""
    return not isinstance(detached(to_value(x, _CALLER)), Tracer)


def host_array(x: Tensor) -> np.ndarray:
    """Return the values of a tensor that `is_concrete_on_host`, without a copy. The result must not be modified."""
    return np.asarray(detached(to_value(x, _CALLER)))
