"""The protocols through which NumPy, the Array API standard and DLPack reach tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import ModuleType

import numpy as np

from wengert.core.values import Tracer
from wengert.tensors import conversion_checks, reading
from wengert.tensors.cell import Cell, root_of, share_memory, shared_part
from wengert.tensors.frames import thread_state
from wengert.utils.interrupts import import_uninterrupted
from wengert.utils.packages import callers, module_of, package_of

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_FRAMEWORKS = ("torch", "jax", "tensorflow")


def array_namespace(api_version: str | None) -> ModuleType:
    if api_version is not None and api_version not in API_VERSIONS:
        raise ValueError(f"__array_namespace__: api_version must be one of {API_VERSIONS}, not {api_version!r}")
    return sys.modules["wengert"]


def dispatch(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Handle a NumPy function that was called on a tensor. The handlers are in a higher layer, loaded on first use."""
    return _dispatcher().dispatch(function, args, kwargs)


def call_numpy(name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call the function `name` of `wengert.numpy`, for a method of a tensor."""
    return _dispatcher().call_by_name(name, args, kwargs)


@cache
def _dispatcher() -> ModuleType:
    return import_uninterrupted("wengert.numpy_dispatch")


def array_for_dlpack(cell: Cell, copy: bool | None) -> np.ndarray:
    """Return the array to export through DLPack, which shares memory with `cell` if possible and unless `copy` is true.

    The consumer may write to the array, which must not change an earlier copy of the tensor or a value that was saved
    for a backward pass. So the first export moves the tensor's values to a new array, which only the tensor and its
    views use.
    """
    frame = thread_state.frame
    # A parameter may go to another framework without `detach()`, since nobody expects gradients to follow it there.
    is_porting_weight = frame.is_leaf(cell) and package_of(module_of(next(callers()))) in _FRAMEWORKS
    if is_porting_weight:
        conversion_checks.check_outside_transforms(cell, "DLPack")
    else:
        conversion_checks.check_conversion(cell, "DLPack")
    root = root_of(frame.resolve(cell))  # The tensor that holds the values: `cell` itself, unless it is a view.
    # Only a plain NumPy array can be shared, outside all transforms. A weak scalar is stored in another dtype.
    if not copy and frame.parent is None and not isinstance(root._value, Tracer) and cell._weak_dtype is None:
        if shared_part(root) is None:  # The memory has not been exported before.
            share_memory(root, np.array(root._value), frame.tag)
        part = shared_part(cell)
        if part is not None and min(part.strides, default=0) >= 0:  # PyTorch aborts on a negative stride.
            whole = shared_part(root_of(cell))
            if not part.size or np.may_share_memory(part, whole):  # A reshape may have had to copy.
                return part
    if copy is False:
        raise BufferError("DLPack: a tensor with history or with a negative stride cannot be shared; allow a copy")
    return np.array(reading.to_numpy(cell))
