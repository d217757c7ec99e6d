"""The methods that return a copy of a tensor, perhaps in another dtype or shape. Gradients flow back through each.

Values are immutable, so a copy need not move any data. Each method applies the identity op `positive`, which gives the
copy its own node in the autograd graph.
"""

from __future__ import annotations

from typing import Generic, cast

from wengert.core.dtypes import DTypeLike, as_dtype
from wengert.core.values import Value
from wengert.ops import elementwise as ew, pointwise, shaping
from wengert.tensors import operands
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.methods import Order, TensorT, is_column_major
from wengert.tensors.operands import to_value
from wengert.utils.habit_hooks import explains_arguments


class CopyMethods(Cell, Generic[TensorT]):
    __slots__ = ()

    def _wrap(self, value: Value) -> TensorT:
        """Return a new tensor that holds `value`."""
        raise NotImplementedError

    def copy(self, order: Order = "C") -> TensorT:
        """NumPy's name for `clone`. `order` has no effect, because a tensor hides its layout in memory."""
        is_column_major(order, "copy")  # This call only validates `order`.
        frame = thread_state.frame
        return cast("TensorT", self._new_like(ew.positive(frame.read(self)), frame.tag))

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> TensorT:
        """Return a copy in another dtype. With `copy=False`, return this tensor if it already has that dtype.

        >>> wg.tensor([1.7, -1.7]).astype(wg.int32)
        Tensor([ 1, -1], dtype=int32)
        """
        target = as_dtype(dtype, "astype")
        if not copy and self._weak_dtype is None and self.dtype == target:
            return cast("TensorT", self)
        value = thread_state.frame.read(self)
        operands.check_keeps_imaginary_part(value.dtype, target, "astype")
        return self._wrap(ew.positive(value) if value.dtype == target else pointwise.cast(value, target))

    @explains_arguments
    def flatten(self, order: Order = "C") -> TensorT:
        """Return a copy with one axis, in row-major order, or in column-major order for "F".

        >>> wg.tensor([[1, 2], [3, 4]]).flatten()
        Tensor([1, 2, 3, 4], dtype=int64)
        """
        value = to_value(self, "flatten")
        if is_column_major(order, "flatten"):
            value = shaping.transpose(value, tuple(reversed(range(self.ndim))))
        return self._wrap(ew.positive(shaping.reshape(value, (self.size,))))

    def conj(self) -> TensorT:
        """Return the complex conjugate."""
        return self._wrap(ew.positive(pointwise.conj(to_value(self, "conj"))))

    def conjugate(self) -> TensorT:
        """Python's name for `conj`, which its numbers have too."""
        return self.conj()
