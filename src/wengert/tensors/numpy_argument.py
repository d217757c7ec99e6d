"""The tensor that a compiled function receives in place of a NumPy argument."""

from __future__ import annotations

import sys
from typing import Self, cast

from wengert.core.values import Value
from wengert.tensors.cell import Cell, FrameTag, ReshapeView
from wengert.tensors.frames import thread_state
from wengert.tensors.numpy_tensor import NumPyScalar, NumPyTensor, plain_class_of
from wengert.tensors.tensor import Tensor
from wengert.utils.packages import is_library, isinstance_caller_module


class NumpyArgument(Tensor):
    """A traced tensor that passes the user's `isinstance` checks for the class of the original argument."""

    __slots__ = ("_numpy_class",)
    _numpy_class: type

    def _new_proxy(self, value: Value, tag: FrameTag) -> Self:
        """Return an ordinary tensor with the same dtype rules, which does not pass for a NumPy array."""
        return cast("Self", plain_class_of(self)._new(value, tag))

    def __getattribute__(self, name: str) -> object:
        """`isinstance` reads `__class__` if the real class does not match. Only user code gets the NumPy class."""
        if name == "__class__" and not is_library(isinstance_caller_module(sys._getframe(1))):
            return self._numpy_class
        return super().__getattribute__(name)


class DoublePrecisionArgument(NumpyArgument, NumPyTensor):
    """A `NumpyArgument` for a float64 or complex128 array, whose operators promote dtypes as NumPy's do."""

    __slots__ = ()


def posing_as(argument: object, tensor: Cell) -> Cell:
    """Return a view of all of `tensor` that passes for an instance of the class of `argument`."""
    if type(tensor) is NumPyScalar:  # This class already passes for a NumPy scalar in `isinstance`.
        return tensor
    cls = DoublePrecisionArgument if tensor._follows_numpy else NumpyArgument
    view = cast("NumpyArgument", thread_state.frame.view(tensor, ReshapeView(tensor._value.shape), cls))
    view._numpy_class = type(argument)
    return view
