"""The methods that return a live view: a write to the view reaches its base, and the view sees the base's writes."""

from __future__ import annotations

from typing import Generic, cast

from wengert.core.shapes import Ints, resolve_reshape
from wengert.ops import shaping
from wengert.tensors.cell import Cell, ReshapeView, TransposeView, ViewOp
from wengert.tensors.dtype_views import ImaginaryPart, RealPart
from wengert.tensors.methods import TensorT
from wengert.tensors.methods.writes import WriteMethods
from wengert.tensors.operands import ArrayLike


class ViewMethods(Cell, Generic[TensorT]):
    __slots__ = ()

    def _view(self, op: ViewOp) -> TensorT:
        """Return a new view of this tensor."""
        raise NotImplementedError

    def reshape(self, *shape: Ints) -> TensorT:
        """Return a view with another shape, given as a tuple or as separate sizes. One size may be -1.

        >>> wg.arange(6).reshape(2, -1).shape
        (2, 3)
        """
        return self._view(ReshapeView(resolve_reshape(shape[0] if len(shape) == 1 else shape, self.shape)))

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
