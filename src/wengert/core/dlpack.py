"""Exchanging memory with other array libraries through DLPack.

NumPy makes and reads the capsules, but does not know bfloat16. Such an array passes through NumPy as uint16, and the
type code in the capsule is rewritten.
"""

import ctypes
import sys
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np

from wengert.core.dtypes import bfloat16, uint16

if TYPE_CHECKING:
    from typing_extensions import CapsuleType

_UNSIGNED, _BFLOAT = 1, 4  # DLPack's type codes
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # bytes into the structure, by the capsule's name

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exporter(Protocol):
    def __dlpack__(self, /, **options: object) -> "CapsuleType": ...


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])


def to_capsule(
    array: np.ndarray, max_version: tuple[int, int] | None, dl_device: tuple[int, int] | None, copy: bool | None
) -> object:
    is_bfloat = array.dtype.kind == "V"
    capsule = (array.view(uint16) if is_bfloat else array).__dlpack__(
        max_version=max_version, dl_device=dl_device, copy=copy
    )
    if is_bfloat:
        _type_code(capsule).value = _BFLOAT
    return capsule


class _BfloatAsUnsigned:
    """Exports another library's array, with bfloat16 labelled as uint16."""

    def __init__(self, source: Exporter) -> None:
        self.source, self.is_bfloat = source, False

    def __dlpack__(self, /, **options: object) -> "CapsuleType":
        capsule = self.source.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == _BFLOAT:
            code.value, self.is_bfloat = _UNSIGNED, True
        return capsule


def to_array(source: Exporter, copy: bool | None = None) -> np.ndarray:
    exporter = _BfloatAsUnsigned(_detached(source))
    array = np.from_dlpack(exporter, copy=copy)
    return array.view(bfloat16()) if exporter.is_bfloat else array


def _detached(source: Exporter) -> Exporter:
    """PyTorch exports a parameter, or a view of one, only once it is detached. Other tensors keep its refusal."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(source, torch.Tensor):
        return source
    base = source if source._base is None else source._base
    return cast("Exporter", source.detach() if base.is_leaf else source)


def as_array(x: object) -> np.ndarray:
    """`np.asarray`, also for PyTorch's parameters and bfloat16 tensors, which refuse that."""
    torch = sys.modules.get("torch")
    is_refused = torch and isinstance(x, torch.Tensor) and (x.requires_grad or x.dtype == torch.bfloat16)
    return to_array(cast("Exporter", x)) if is_refused else np.asarray(x)
