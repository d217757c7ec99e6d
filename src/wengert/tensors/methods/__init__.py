"""The methods of `Tensor`, as one mixin class for each topic.

The mixins lie below `Tensor`, so they name it by the type variable `TensorT`.
"""

from typing import TypeVar

from wengert.tensors.cell import Cell

TensorT = TypeVar("TensorT", bound=Cell)
