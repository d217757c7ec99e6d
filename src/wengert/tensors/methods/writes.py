"""The methods that change a tensor in place: item assignment, and the writes that record no history."""

from __future__ import annotations

from typing import Self

import numpy as np

from wengert.core import dtypes
from wengert.core.dtypes import DType
from wengert.core.shapes import Shape, broadcasts_to
from wengert.core.values import Tracer, Value
from wengert.ops import elementwise as ew, shaping
from wengert.ops.broadcasting import broadcast
from wengert.ops.indexing import MaskedAssignment, selection
from wengert.ops.pointwise import Elementwise
from wengert.tensors import operands
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.methods import TensorT
from wengert.tensors.methods.autograd import AutogradMethods
from wengert.tensors.operands import ArrayLike, to_value


class WriteMethods(AutogradMethods[TensorT]):
    __slots__ = ()

    @staticmethod
    def _binary(op: Elementwise, a: object, b: object) -> TensorT:
        """Apply an elementwise op to two operands."""
        raise NotImplementedError

    def __setitem__(self, index: object, value: ArrayLike) -> None:
        frame = thread_state.frame
        parts = operands.to_index(index)
        mask = parts[0] if len(parts) == 1 and isinstance(parts[0], Tracer) and parts[0].dtype.kind == "b" else None
        # A traced mask selects an unknown number of elements. The write works if all of them get the same value.
        selected = (
            MaskedAssignment(self.shape, mask)
            if mask is not None and mask.ndim + _ndim(value) <= self.ndim
            else selection(self.shape, parts)
        )
        new_part = _broadcast_for_write(value, selected.shape, self._value.dtype)
        frame.write(self, new_part, frame.mode.recording, selected)

    def assign(self, value: ArrayLike) -> Self:
        """Replace the values without recording history, and return this tensor. A leaf stays a leaf.

        Args:
            value: An array of this tensor's shape, or one number. It is converted to this tensor's dtype.

        >>> wg.Variable([1.0, 2.0]).assign(0)
        Variable([0., 0.], dtype=float32, requires_grad=True)
        """
        new = to_value(value, "assign", self._value.dtype)
        if new.shape and new.shape != self.shape:
            raise ValueError(f"assign: the value has shape {new.shape}, but the tensor has {self.shape}")
        thread_state.frame.write(self, broadcast(new, self.shape), tracked=False)
        return self

    def assign_add(self, value: ArrayLike) -> Self:
        """Add `value`, which must broadcast to this tensor's shape, without recording history. Return this tensor.

        >>> wg.Variable([1.0, 2.0]).assign_add(1)
        Variable([2., 3.], dtype=float32, requires_grad=True)
        """
        return self._write_result("assign_add", self._binary(ew.add, self.detach(), value), tracked=False)

    def assign_sub(self, value: ArrayLike) -> Self:
        """Like `assign_add`, but subtract `value`.

        >>> w = wg.Variable([1.0, 2.0])
        >>> (w * w).sum().backward()
        >>> w.assign_sub(0.25 * w.grad)
        Variable([0.5, 1. ], dtype=float32, requires_grad=True)
        """
        return self._write_result("assign_sub", self._binary(ew.subtract, self.detach(), value), tracked=False)

    def zero_(self) -> Self:
        """Set every element to zero without recording history, and return this tensor."""
        return self.assign(0)

    def _write_result(self, caller: str, result: Cell, tracked: bool) -> Self:
        """Store the result of an in-place op, which may change neither the shape nor the kind of dtype.

        A `tracked` write records history, as `x += 1` does. Otherwise the result is stored as a constant.
        """
        if result.shape != self.shape:
            raise ValueError(f"{caller}: the result has shape {result.shape}, but the tensor has {self.shape}")
        if not np.can_cast(dtypes.compute_dtype(result.dtype), dtypes.compute_dtype(self.dtype), "same_kind"):
            raise TypeError(f"{caller}: a {result.dtype} result does not fit a {self.dtype} tensor; convert it first")
        thread_state.frame.write(self, to_value(result, caller, self._value.dtype), tracked)
        return self


def _ndim(value: ArrayLike) -> int:
    return value.ndim if isinstance(value, Cell) else to_value(value, "setitem").ndim


def _broadcast_for_write(data: ArrayLike, shape: Shape, dtype: DType) -> Value:
    """Convert and broadcast the right side of `x[index] = data`. As in NumPy, leading axes of size 1 are dropped."""
    value = to_value(data, "setitem", dtype)
    if isinstance(value, np.ndarray) and value.base is not None:
        value = value.copy()  # A view of the target's own array would keep that array from being written in place.
    extra_axes = value.ndim - len(shape)
    can_squeeze = extra_axes > 0 and all(size == 1 for size in value.shape[:extra_axes])
    squeezed = shaping.reshape(value, value.shape[extra_axes:]) if can_squeeze else value
    if not broadcasts_to(squeezed.shape, shape, "setitem"):
        raise ValueError(f"setitem: a value of shape {value.shape} does not broadcast to shape {shape}")
    return broadcast(squeezed, shape)
