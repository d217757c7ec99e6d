"""Runs a `HostCall` step: compiled code calls back into Python, which evaluates an op on the program's buffers."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace

import numpy as np

from wengert.compiler.kernels import HostCall, StridedView
from wengert.core.op import no_fp_warnings
from wengert.core.sizes.polynomials import SymbolValues
from wengert.core.sizes.substitution import evaluate_sizes


def _array_at(address: int, view: StridedView, sizes: SymbolValues, read_only: bool) -> np.ndarray:
    """Return a NumPy array over the memory at `address`, without copying it."""
    (shape, dtype), strides = view.type, view.access.strides
    if sizes:
        shape, strides = evaluate_sizes((shape, strides), sizes)
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = tuple(stride * view.access.buffer.dtype.itemsize for stride in strides)
    interface = {"version": 3, "data": (address, read_only), "typestr": dtype.str, "shape": shape, "strides": strides}
    # The final view restores bfloat16, which the array interface cannot describe.
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


def run_host_call(step: HostCall, sizes: SymbolValues, arguments_address: int) -> None:
    """Evaluate the step's op. `arguments_address` points to the addresses of its operands and then of its results."""
    views = [*step.args, *step.results]
    arg_count = len(step.args)
    addresses = (ctypes.c_int64 * len(views)).from_address(arguments_address)
    arrays = [_array_at(addresses[n], view, sizes, read_only=n < arg_count) for n, view in enumerate(views)]
    op = evaluate_sizes(step.op, sizes) if sizes else step.op
    results = no_fp_warnings().run(op.evaluate, arrays[:arg_count])
    for destination, result in zip(arrays[arg_count:], results, strict=True):
        destination[...] = result
