"""The arguments of a public function as tensors that go together."""

from wengert.core.devices import in_use
from wengert.core.dtypes import DType, is_inexact
from wengert.ops.transfer import move
from wengert.tensors import operands
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import floating, to_value
from wengert.tensors.placement import common_device
from wengert.tensors.tensor import Tensor, wrap


def as_inexact(x: object, caller: str) -> Tensor:
    """`x` as a tensor of floats or complex numbers. Integers become the default float."""
    return x if isinstance(x, Tensor) and x._weak_dtype is None and is_inexact(x.dtype) else wrap(floating(x, caller))


def as_tensor_like(like: Tensor, x: object, caller: str, dtype: DType | None = None) -> Tensor:
    """`x` as a tensor. Data that is none yet is put where `like` is."""
    value = to_value(x, caller, dtype)
    is_free = in_use and not (isinstance(x, Tensor) or thread_state.frame.mode.is_tracing)
    return wrap(move(value, like.device) if is_free else value)


def promote_args(caller: str, *arrays: object, inexact: bool = False) -> list[Tensor]:
    """The arrays as tensors of one dtype, on one device."""
    dtype = operands.result_dtype(caller, (*arrays, 0.0) if inexact else arrays)
    device = common_device(caller, arrays) if in_use and not thread_state.frame.mode.is_tracing else None
    return [wrap(move(to_value(x, caller, dtype), device)) for x in arrays]
