"""Named arrays in a safetensors file. docs/checkpoints.md describes the format."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from wengert.core import dtypes
from wengert.core.dtypes import complex128, float32, float64
from wengert.core.files import replacing
from wengert.core.tree import Tree

VERSION = 1
_EIGHT_BITS = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


class Contents(NamedTuple):
    arrays: dict[str, np.ndarray]
    notes: dict[str, object]  # empty for a file that another library wrote


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def write(path: Path, contents: Contents) -> None:
    # The library writes an array's memory as it lies, and has no complex128.
    arrays = {name: np.require(x, requirements="C") for name, x in contents.arrays.items()}
    pairs = [name for name, x in arrays.items() if x.dtype == complex128]
    arrays |= {name: arrays[name].reshape(-1).view(float64).reshape(*arrays[name].shape, 2) for name in pairs}
    text = json.dumps({**contents.notes, "complex128": pairs}, allow_nan=False)
    metadata = {"wengert.format": str(VERSION), "wengert": text, "wengert.crc32": _checksum(text, arrays)}
    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(arrays, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None


def read(path: Path) -> Contents:
    with path.open("rb") as file:  # raises the usual errors
        head = file.read(9)
    if head.startswith((b"PK\x03\x04", b"\x80")) and not head.endswith(b"{"):
        raise ValueError(f"{path} is a zip archive or a pickle, which is never opened; convert it to safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as opened:
            metadata, names = opened.metadata() or {}, opened.offset_keys()
            _require_known(metadata.get("wengert.format"), path)
            kinds = {opened.get_slice(name).get_dtype() for name in names}
            if "BF16" in kinds:
                dtypes.bfloat16()  # which makes NumPy know it
            arrays = _with_eight_bits(path) if kinds & _EIGHT_BITS.keys() else {}
            arrays = {name: arrays[name] if name in arrays else opened.get_tensor(name) for name in names}
        notes = json.loads(metadata["wengert"]) if "wengert.format" in metadata else {}
        if notes and metadata["wengert.crc32"] != _checksum(metadata["wengert"], arrays):
            raise ValueError(f"{path} is damaged: its checksum does not match")
        for name in notes.get("complex128", ()):
            arrays[name] = arrays[name].view(complex128)[..., 0]
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or is no safetensors file that can be read here: {error}") from None
    return Contents(arrays, notes)


def _require_known(version: str | None, path: Path) -> None:
    if version is not None and version not in map(str, range(1, VERSION + 1)):
        raise ValueError(f"{path} has format {version}, and this release knows them up to {VERSION}; upgrade wengert")


def _with_eight_bits(path: Path) -> dict[str, np.ndarray]:
    """Those arrays, as float32, which holds them exactly."""
    import ml_dtypes

    deserialize: Callable[[bytes], list[tuple[str, Tree]]] = safetensors.deserialize
    return {
        name: np.frombuffer(x["data"], getattr(ml_dtypes, _EIGHT_BITS[x["dtype"]])).astype(float32).reshape(x["shape"])
        for name, x in deserialize(path.read_bytes())
        if x["dtype"] in _EIGHT_BITS
    }
