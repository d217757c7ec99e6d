"""The methods of `Tensor`, as one mixin class for each topic.

`tensor.py` imports the mixins, so they cannot import `Tensor`, and name it by the type variable `TensorT` instead.
"""

from typing import Literal, TypeAlias, TypeVar

import numpy as np

from wengert.tensors.cell import Cell

TensorT = TypeVar("TensorT", bound=Cell)
Out: TypeAlias = Cell | np.ndarray | None  # NumPy's argument `out`: the array that receives the result.
Order: TypeAlias = Literal["C", "F", "A", "K"] | None  # Only "F", column-major, differs from the usual order.


def is_column_major(order: Order, caller: str) -> bool:
    """Check NumPy's argument `order`, and return whether it is "F"."""
    if not isinstance(order, str | None) or order not in ("C", "F", "A", "K", None):
        remedy = "; to merge only some axes, use reshape" if isinstance(order, int) else ""
        raise ValueError(f'{caller}: order must be "C", "F", "A" or "K", not {order!r}{remedy}')
    return order == "F"
