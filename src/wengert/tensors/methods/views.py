"""The methods that return a view: a write to the view reaches the original tensor, and the other way round."""

from __future__ import annotations

from typing import Generic, cast

from wengert.core.shapes import Ints, as_axes, as_axis, resolve_reshape
from wengert.ops import shaping
from wengert.ops.views import ViewOp
from wengert.tensors.cell import Cell, ReshapeView, TransposeView
from wengert.tensors.dtype_views import ImaginaryPart, RealPart
from wengert.tensors.methods import Order, TensorT, is_column_major
from wengert.tensors.methods.writes import WriteMethods
from wengert.tensors.operands import ArrayLike
from wengert.utils.habit_hooks import explains_arguments


class ViewMethods(Cell, Generic[TensorT]):
    __slots__ = ()

    def _view(self, op: ViewOp) -> TensorT:
        """Return a new view of this tensor."""
        raise NotImplementedError

    def _flat_view(self) -> TensorT:
        return self._view(ReshapeView((self.size,)))

    def reshape(self, *shape: Ints, order: Order = "C") -> TensorT:
        """Return a view with another shape, given as a tuple or as separate sizes. One size may be -1.

        With `order="F"`, the elements are read and placed in column-major order.

        >>> wg.arange(6).reshape(2, -1).shape
        (2, 3)
        """
        sizes = resolve_reshape(shape[0] if len(shape) == 1 else shape, self.shape)
        if order == "C" or not is_column_major(order, "reshape"):
            return self._view(ReshapeView(sizes))
        reshaped = cast("ViewMethods[TensorT]", self.T)._view(ReshapeView(sizes[::-1]))
        return cast("ViewMethods[TensorT]", reshaped).T

    def ravel(self, order: Order = "C") -> TensorT:
        """Return a view with one axis. `flatten` returns a copy instead."""
        return self.reshape(self.size, order=order)

    @property
    def flat(self) -> TensorT:
        """A view with one axis, for iterating over all elements or indexing them by one number.

        >>> x = wg.zeros((2, 2))
        >>> x.flat[::3] = 1
        >>> x.tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        """
        return self._flat_view()

    @flat.setter
    def flat(self, value: ArrayLike) -> None:
        cast("WriteMethods[TensorT]", self.flat)[...] = value

    def transpose(self, *axes: Ints | None) -> TensorT:
        """Return a view with the axes in the given order, by default reversed, as in NumPy.

        PyTorch's method of this name is `swapaxes`.

        >>> wg.zeros((2, 3, 4)).transpose(2, 0, 1).shape
        (4, 2, 3)
        """
        given = axes[0] if len(axes) == 1 else axes or None
        if given is None:
            return self.T
        order = as_axes(given, self.ndim, "transpose", "axes")
        # On a matrix, `transpose(0, 1)` swaps the axes in PyTorch, but changes nothing in NumPy. So it raises, unless
        # the tensor comes from `wengert.numpy` (`_follows_numpy`).
        looks_like_swap = len(axes) == 2 and (self.ndim != 2 or (order == (0, 1) and not self._follows_numpy))
        if looks_like_swap or len(order) != self.ndim:
            remedy = f"to exchange two axes, write x.swapaxes{axes}" if looks_like_swap else "name each axis once"
            raise ValueError(f"transpose: this takes the new order of all axes of shape {self.shape}; {remedy}")
        return self._view(TransposeView(order))

    def swapaxes(self, axis1: int, axis2: int, /) -> TensorT:
        """Return a view with two axes exchanged.

        >>> wg.zeros((2, 3, 4)).swapaxes(0, -1).shape
        (4, 3, 2)
        """
        first, second = (as_axis(axis, self.ndim, "swapaxes") for axis in (axis1, axis2))
        order = list(range(self.ndim))
        order[first], order[second] = second, first
        return self._view(TransposeView(tuple(order)))

    @explains_arguments
    def squeeze(self, axis: Ints | None = None) -> TensorT:
        """Return a view without the given axes of size 1, by default without all such axes.

        >>> x = wg.zeros((1, 3, 1))
        >>> x.squeeze().shape, x.squeeze(0).shape
        ((3,), (3, 1))
        """
        return self._view(ReshapeView(shaping.squeezed_shape(self.shape, axis)))

    @property
    def T(self) -> TensorT:  # noqa: N802
        """A view with the axes reversed.

        >>> wg.zeros((2, 3, 4)).T.shape
        (4, 3, 2)
        """
        return self._view(TransposeView(tuple(reversed(range(self.ndim)))))

    @property
    def mT(self) -> TensorT:  # noqa: N802
        """A view with the last two axes swapped, which transposes each matrix of a batch.

        >>> wg.zeros((2, 3, 4)).mT.shape
        (2, 4, 3)
        """
        if (n := self.ndim) < 2:
            raise ValueError(f"mT: shape {self.shape} needs at least two axes")
        return self._view(TransposeView((*range(n - 2), n - 1, n - 2)))

    @property
    def real(self) -> TensorT:
        """A view of the real part."""
        return self._view(RealPart() if self.dtype.kind == "c" else ReshapeView(self.shape))

    @real.setter
    def real(self, value: ArrayLike) -> None:
        cast("WriteMethods[TensorT]", self.real)[...] = value

    @property
    def imag(self) -> TensorT:
        """A view of the imaginary part. For a real tensor it is zeros, and cannot be written."""
        return self._view(ImaginaryPart())

    @imag.setter
    def imag(self, value: ArrayLike) -> None:
        cast("WriteMethods[TensorT]", self.imag)[...] = value
