"""Runs a `HostCall` step: compiled code calls back into Python, which evaluates an op on the program's buffers."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace

import numpy as np

from wengert.compiler.kernels import HostCall, StridedView
from wengert.core.op import no_fp_warnings


def _array_at(address: int, view: StridedView, read_only: bool) -> np.ndarray:
    """Return a NumPy array over the memory at `address`, without copying it."""
    shape, dtype = view.type
    if not view.type.size:
        return np.empty(shape, dtype)
    itemsize = view.access.buffer.dtype.itemsize
    strides = tuple(stride * itemsize for stride in view.access.strides)
    interface = {"version": 3, "data": (address, read_only), "typestr": dtype.str, "shape": shape, "strides": strides}
    # The final view restores bfloat16, which the array interface cannot describe.
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


def run_host_call(step: HostCall, arguments_address: int) -> None:
    """Evaluate the step's op. `arguments_address` points to the addresses of its operands and then of its results."""
    views = [*step.args, *step.results]
    arg_count = len(step.args)
    addresses = (ctypes.c_int64 * len(views)).from_address(arguments_address)
    arrays = [_array_at(addresses[n], view, read_only=n < arg_count) for n, view in enumerate(views)]
    results = no_fp_warnings().run(step.op.evaluate, arrays[:arg_count])
    for destination, result in zip(arrays[arg_count:], results, strict=True):
        destination[...] = result
