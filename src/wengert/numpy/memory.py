"""Functions that tell whether two arrays have elements in common, so that a write to one shows in the other."""

from __future__ import annotations

import numpy as np

from wengert.core.values import Value
from wengert.tensors.cell import Cell, ViewInfo, root_of, shared_part
from wengert.tensors.dtype_views import CastView
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import ArrayLike
from wengert.tensors.reading import concrete_array

__all__ = ["may_share_memory", "shares_memory"]


def _addresses(x: Cell) -> np.ndarray:
    """Number from 1 the elements of the tensor that `x` is a view of, and return the numbers that `x` shows.

    The real and the imaginary part of an element each get a number, because a view may show only one of them.
    """
    view_ops = []
    while isinstance(view_info := x._tag, ViewInfo):
        view_ops.append(view_info.op)
        x = view_info.base
    numbers = np.arange(1, 2 * x.size, 2).reshape(x.shape)
    part: Value = numbers + 1j * (numbers + 1) if x.dtype.kind == "c" else numbers
    for view_op in reversed(view_ops):
        part = part if isinstance(view_op, CastView) else view_op.get(part)
    shown = concrete_array(part).ravel()
    shown = np.concatenate([shown.real, shown.imag]).astype(np.int64)
    addresses: np.ndarray = shown[shown > 0]  # The imaginary part of a real number is 0, and has no address.
    return addresses


def _overlap(a: ArrayLike, b: ArrayLike, is_exact: bool) -> bool:
    if isinstance(a, Cell) and isinstance(b, Cell):
        a, b = thread_state.frame.resolve(a), thread_state.frame.resolve(b)
        if root_of(a) is root_of(b):
            if not (a.size and b.size):
                return False
            first, second = _addresses(a), _addresses(b)
            if is_exact or not (first.size and second.size):
                return bool(np.isin(first, second).any())
            return bool(first.min() <= second.max() and second.min() <= first.max())
    # Tensors that are not views of one tensor overlap only if both use the memory of another library's array.
    x, y = (shared_part(array) if isinstance(array, Cell) else array for array in (a, b))
    if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)):
        return False
    return np.shares_memory(x, y) if is_exact else np.may_share_memory(x, y)


def shares_memory(a: ArrayLike, b: ArrayLike, /, max_work: int | None = -1) -> bool:
    """Return whether `a` and `b` have an element in common. `max_work=0` compares only their bounds.

    A copy shares nothing with its original, although wengert stores their values once until one of them is written.
    """
    return _overlap(a, b, is_exact=max_work != 0)


def may_share_memory(a: ArrayLike, b: ArrayLike, /, max_work: int | None = 0) -> bool:
    """Return whether `a` and `b` lie in overlapping ranges of one array. They may still have no element in common."""
    return _overlap(a, b, is_exact=max_work not in (0, None))
