"""Steps that call back into Python."""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np

from wengert.compiler.kernels import HostCall, Strided
from wengert.core.op import quiet

_STEP = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def _array(address: int, place: Strided, is_input: bool) -> np.ndarray:
    (shape, dtype), size = place.type, place.access.buffer.dtype.itemsize
    strides = tuple(stride * size for stride in place.access.strides)
    layout = {"version": 3, "data": (address, is_input), "typestr": dtype.str, "shape": shape, "strides": strides}
    if not place.type.size:
        return np.empty(shape, dtype)
    return np.asarray(SimpleNamespace(__array_interface__=layout)).view(dtype)  # bfloat16 has no typestr


class HostFunction:
    """A native function that evaluates the step. An exception cannot cross native frames, so it waits in `failure`."""

    def __init__(self, step: HostCall) -> None:
        self.failure = failure = threading.local()
        count = len(step.args)

        def run(arguments: int, task: int, thread: int) -> int:
            try:
                places = [*step.args, *step.results]
                addresses = (ctypes.c_int64 * len(places)).from_address(arguments)
                arrays = [_array(addresses[n], place, n < count) for n, place in enumerate(places)]
                for target, result in zip(arrays[count:], quiet().run(step.op.evaluate, arrays[:count]), strict=True):
                    target[...] = result
            except BaseException as error:
                failure.error = error
                return 1
            return 0

        self.function = _STEP(run)
        self.address = ctypes.cast(self.function, ctypes.c_void_p).value or 0

    def reraise(self) -> None:
        raise vars(self.failure).pop("error")
