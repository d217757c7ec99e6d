"""Steps that call back into Python."""

import ctypes
from types import SimpleNamespace

import numpy as np

from wengert.compiler.kernels import HostCall, StridedView
from wengert.core.op import no_fp_warnings


def _array(address: int, place: StridedView, is_input: bool) -> np.ndarray:
    (shape, dtype), size = place.type, place.access.buffer.dtype.itemsize
    strides = tuple(stride * size for stride in place.access.strides)
    layout = {"version": 3, "data": (address, is_input), "typestr": dtype.str, "shape": shape, "strides": strides}
    if not place.type.size:
        return np.empty(shape, dtype)
    return np.asarray(SimpleNamespace(__array_interface__=layout)).view(dtype)  # bfloat16 has no typestr


def perform(step: HostCall, arguments: int) -> None:
    places, count = [*step.args, *step.results], len(step.args)
    addresses = (ctypes.c_int64 * len(places)).from_address(arguments)
    arrays = [_array(addresses[n], place, n < count) for n, place in enumerate(places)]
    for target, result in zip(arrays[count:], no_fp_warnings().run(step.op.evaluate, arrays[:count]), strict=True):
        target[...] = result
