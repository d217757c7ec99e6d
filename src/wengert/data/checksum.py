"""Checksums of a dataset's elements, which are equal in every process.

Checkpoints store these checksums, so changing the formula would break existing checkpoints.
"""

from __future__ import annotations

import os
import zlib
from collections import UserDict
from contextlib import suppress

import numpy as np

from wengert.core import tree
from wengert.tensors.tensor import Tensor
from wengert.utils.holder_adapters import ATOMIC_TYPES

_CHECKSUMMED_AS_TEXT = (int, float, str, bytes, os.PathLike)
# A larger dict or memory map is probably a table that all elements share, such as a vocabulary, and is skipped.
_MAX_DICT_ENTRIES = 2**12
_MAX_MEMMAP_BYTES = 2**24


def is_foreign_array(x: object) -> bool:
    """Return whether `x` is another library's array in memory, such as a PyTorch tensor or a loaded Pillow image."""
    if hasattr(type(x), "__array_interface__"):
        return getattr(x, "fp", None) is None  # A Pillow image keeps its file in `fp` until the pixels are loaded.
    return hasattr(type(x), "__array__") and (hasattr(x, "clone") or hasattr(x, "copy"))


def checksum(x: object, crc: int = 0) -> int:
    """Return the CRC-32 of the arrays, numbers and strings in the tree `x`, continuing from `crc`.

    Other objects are ignored.
    """
    if isinstance(x, dict) and len(x) > _MAX_DICT_ENTRIES:
        return crc
    if isinstance(x, np.memmap) and x.nbytes > _MAX_MEMMAP_BYTES:
        return crc
    # The atomic types are the immutable scalars, such as numbers and strings.
    if isinstance(x, _CHECKSUMMED_AS_TEXT) or (type(x) is list and ATOMIC_TYPES.issuperset(map(type, x))):
        with suppress(ValueError):  # Python refuses to print an integer with very many digits.
            return zlib.crc32(ascii(x).encode(), crc)
    elif isinstance(x, Tensor):
        return checksum(x.numpy(), crc)
    elif isinstance(x, np.ndarray | np.generic):
        if x.dtype.hasobject:
            return checksum(x.tolist(), crc)
        return zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data, crc)
    elif isinstance(x, dict | UserDict):
        for key in sorted(x, key=checksum):
            crc = checksum(x[key], crc)
    elif (kind := tree.kind_of(x)) is not None:  # Any other container that counts as a tree, such as a tuple.
        children, _ = kind.split(x)
        for child in children:
            crc = checksum(child, crc)
    elif isinstance(x, bytearray) or is_foreign_array(x):
        with suppress(TypeError, ValueError, RuntimeError):  # The array is on a device, or requires grad.
            return checksum(np.asarray(x), crc)
    return crc
