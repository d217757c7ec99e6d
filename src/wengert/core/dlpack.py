"""Exchanges memory with other array libraries through DLPack.

NumPy creates and reads the DLPack capsules, but does not support bfloat16. So a bfloat16 array passes through NumPy as
uint16, and the type code in the capsule is overwritten.
"""

from __future__ import annotations

import ctypes
import sys
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np

from wengert.core.dtypes import bfloat16, uint16

if TYPE_CHECKING:
    from typing_extensions import CapsuleType

# Values of DLPack's `DLDataTypeCode`.
_UNSIGNED = 1
_BFLOAT = 4
# The byte offset of the type code in the C struct that a capsule points to, keyed by the capsule's name.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exporter(Protocol):
    """An array of any library that supports DLPack."""

    def __dlpack__(self, /, **options: object) -> CapsuleType: ...


def _type_code(capsule: object) -> ctypes.c_uint8:
    """Return a writable reference to the type code inside `capsule`."""
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name])


def to_capsule(
    array: np.ndarray, max_version: tuple[int, int] | None, dl_device: tuple[int, int] | None, copy: bool | None
) -> object:
    """Export `array`. The other arguments are those of `__dlpack__`."""
    is_bfloat = array.dtype.kind == "V"
    exported = array.view(uint16) if is_bfloat else array
    capsule = exported.__dlpack__(max_version=max_version, dl_device=dl_device, copy=copy)
    if is_bfloat:
        _type_code(capsule).value = _BFLOAT
    return capsule


class _BfloatAsUnsigned:
    """Exports another library's array with bfloat16 relabeled as uint16, and records whether it did relabel."""

    def __init__(self, source: Exporter) -> None:
        self.source, self.is_bfloat = source, False

    def __dlpack__(self, /, **options: object) -> CapsuleType:
        capsule = self.source.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == _BFLOAT:
            code.value, self.is_bfloat = _UNSIGNED, True
        return capsule


def to_array(source: Exporter, copy: bool | None = None) -> np.ndarray:
    """Import another library's array. `copy` is as in `np.from_dlpack`."""
    exporter = _BfloatAsUnsigned(_detach_if_leaf(source))
    array = np.from_dlpack(exporter, copy=copy)
    return array.view(bfloat16()) if exporter.is_bfloat else array


def _detach_if_leaf(source: Exporter) -> Exporter:
    """Detach a PyTorch leaf tensor, or a view of one, because PyTorch does not export a tensor that requires grad.

    A computed tensor is not detached, so that PyTorch raises instead of silently losing the gradient.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(source, torch.Tensor):
        return source
    base = source if source._base is None else source._base
    return cast("Exporter", source.detach() if base.is_leaf else source)


def as_array(x: object) -> np.ndarray:
    """Like `np.asarray`, but also accepts PyTorch's parameters and bfloat16 tensors, for which `np.asarray` raises."""
    torch = sys.modules.get("torch")
    needs_dlpack = torch and isinstance(x, torch.Tensor) and (x.requires_grad or x.dtype == torch.bfloat16)
    return to_array(cast("Exporter", x)) if needs_dlpack else np.asarray(x)
