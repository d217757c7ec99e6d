"""The tensor that stands for a NumPy argument of a compiled function, and that `isinstance` takes for that."""

import sys
from typing import Self, cast

from wengert.core.values import Value
from wengert.tensors.cell import Cell, FrameTag, ReshapeView
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor
from wengert.utils.packages import is_library, module_of


class NumpyArgument(Tensor):
    __slots__ = ("_numpy_class",)
    _numpy_class: type

    @classmethod
    def viewing(cls, tensor: Cell, argument: object) -> Self:
        view = cast("Self", thread_state.frame.view(tensor, ReshapeView(tensor._value.shape), cls))
        view._numpy_class = type(argument)
        return view

    def _proxy(self, value: Value, home: FrameTag) -> Self:
        return cast("Self", Tensor._new(value, home))

    def __getattribute__(self, name: str) -> object:
        """`isinstance` asks for `__class__` when the real class does not match. Libraries need the truth."""
        if name == "__class__" and not is_library(module_of(sys._getframe(1))):
            return self._numpy_class
        return super().__getattribute__(name)
