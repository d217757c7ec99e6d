"""The methods of `Tensor`, as one mixin class for each topic.

`tensor.py` imports the mixins, so they cannot import `Tensor`, and name it by the type variable `TensorT` instead.
"""

from typing import TypeVar

from wengert.tensors.cell import Cell

TensorT = TypeVar("TensorT", bound=Cell)
