"""Converts the arguments of a public function to tensors with a common dtype and device.

`caller` is the name of that function, which starts each error message.
"""

from __future__ import annotations

from wengert.core.dtypes import DType, is_inexact
from wengert.tensors.operands import promote_to_values, to_inexact_value, to_value
from wengert.tensors.placement import common_device, place
from wengert.tensors.tensor import Tensor, wrap


def as_inexact(x: object, caller: str) -> Tensor:
    """Return `x` as a tensor of floats or complex numbers. Integers and bools become the default float."""
    return (
        x
        if isinstance(x, Tensor) and x._weak_dtype is None and is_inexact(x.dtype)
        else wrap(to_inexact_value(x, caller))
    )


def as_tensor_like(like: Tensor, x: object, caller: str, dtype: DType | None = None) -> Tensor:
    """Return `x` as a tensor. If `x` is a NumPy array, a list or a number, the tensor is on the device of `like`."""
    value = to_value(x, caller, dtype)
    return wrap(value if isinstance(x, Tensor) else place(value, like.device))


def promote_args(caller: str, *arrays: object, inexact: bool = False) -> list[Tensor]:
    """Return `arrays` as tensors of one dtype on one device. With `inexact`, integers become the default float."""
    device = common_device(caller, arrays)
    return [wrap(place(value, device)) for value in promote_to_values(caller, arrays, inexact)]
