"""Named arrays in a safetensors file. docs/checkpoints.md describes the format."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from wengert.core import dtypes
from wengert.core.dtypes import complex128, float32, float64
from wengert.core.shapes import MAX_AXES
from wengert.core.tree import DEEPEST, Tree
from wengert.utils.files import atomic_write
from wengert.utils.lfs import refuse_lfs_pointer

VERSION = 1
MAX_HEADER = 100_000_000  # bytes, as in the safetensors library
MAX_DEPTH = DEEPEST  # containers inside each other
_EIGHT_BITS = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_KINDS = {"BOOL", "BF16", "F16", "F32", "F64", "C64", *_EIGHT_BITS, *(f"{x}{n}" for x in "IU" for n in (8, 16, 32, 64))}
_NOT_NESTING = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b'"[]{}', b"\x00\x01\xff\x01\xff")  # as int8


class Contents(NamedTuple):
    arrays: dict[str, np.ndarray]
    notes: dict[str, object]  # empty for a file that another library wrote


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    total = zlib.crc32(text.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def _types_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    types = [[name, arrays[name].dtype.name, arrays[name].shape] for name in sorted(arrays)]
    return f"{zlib.crc32(json.dumps(types).encode()):08x}"


def _header_size(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(file.read(8), "little")


def write(path: Path, contents: Contents) -> None:
    # The library writes an array's memory as it lies, and has no complex128.
    arrays = {name: np.require(x, requirements="C") for name, x in contents.arrays.items()}
    pairs = [name for name, x in arrays.items() if x.dtype == complex128]
    if full := [name for name in pairs if arrays[name].ndim == MAX_AXES]:
        raise ValueError(f"save: {full[0]} has 64 axes, and complex128 needs a further one in the file; reshape it")
    arrays |= {name: arrays[name].reshape(-1).view(float64).reshape(*arrays[name].shape, 2) for name in pairs}
    text = json.dumps({**contents.notes, "complex128": pairs, "types": _types_checksum(arrays)}, allow_nan=False)
    metadata = {"wengert.format": str(VERSION), "wengert": text, "wengert.crc32": _checksum(text, arrays)}
    too_large = (
        f"save: the header of {path} would be larger than {MAX_HEADER:,} bytes, which is the limit; "
        "keep long lists of numbers in tensors, or save several files"
    )
    with atomic_write(path) as partial:
        try:
            safetensors.numpy.save_file(arrays, partial, metadata)
        except safetensors.SafetensorError as error:
            if "too large" in str(error) and "header" in str(error):
                raise ValueError(too_large) from None
            raise OSError(f"could not write {path}: {error}") from None
        if _header_size(partial) > MAX_HEADER:  # only the library knows the size, and it may not check it
            raise ValueError(too_large)


def read(path: Path) -> Contents:
    with path.open("rb") as file:  # raises the usual errors
        head = file.read(64)
    refuse_lfs_pointer(head, path)
    if head.startswith((b"PK\x03\x04", b"\x80")) and head[8:9] != b"{":
        raise ValueError(f"{path} is a zip archive or a pickle, which is never opened; convert it to safetensors")
    if head[8:9] == b"{" and (size := int.from_bytes(head[:8], "little")) > MAX_HEADER:
        raise ValueError(
            f"{path} is damaged or too large: its header claims {size:,} bytes, and the limit is {MAX_HEADER:,} bytes"
        )
    try:
        metadata, arrays = _opened(path)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged, or is no safetensors file that can be read here: {error!s:.200}"
        ) from None
    notes = _notes(metadata, arrays, path) if metadata.keys() & {"wengert.format", "wengert.crc32"} else {}
    for name in notes.get("complex128", ()):
        if name not in arrays or arrays[name].dtype != float64 or arrays[name].shape[-1:] != (2,):
            raise ValueError(f"{path} is damaged: it has no pairs of float64 for the complex tensor {name!r:.80}")
        arrays[name] = arrays[name].view(complex128)[..., 0]
    # A bool that is neither 0 nor 1 would count as more than one in compiled code.
    arrays |= {name: np.asarray(x.view(np.uint8) != 0) for name, x in arrays.items() if x.dtype.kind == "b"}
    return Contents(arrays, notes)


def _opened(path: Path) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    with safetensors.safe_open(path, "numpy") as opened:
        metadata, arrays = opened.metadata() or {}, {}
        _require_known(metadata.get("wengert.format"), path)
        kinds = {name: opened.get_slice(name).get_dtype() for name in opened.offset_keys()}
        if "BF16" in kinds.values():
            dtypes.bfloat16()  # which makes NumPy know it
        narrow = _with_eight_bits(path) if _EIGHT_BITS.keys() & kinds.values() else {}
        for name, kind in kinds.items():
            if kind not in _KINDS:
                raise ValueError(f"{path}: {name!r:.80} has the dtype {kind}, which is not supported; save it as F32")
            shape = opened.get_slice(name).get_shape()
            try:
                arrays[name] = narrow[name].reshape(shape) if name in narrow else opened.get_tensor(name)
            except (ValueError, OverflowError):  # too many axes, or huge ones beside an empty one
                raise ValueError(
                    f"{path} is damaged: {name!r:.80} has the shape {shape!s:.80}, which no array can have"
                ) from None
    return metadata, arrays


def _notes(metadata: Mapping[str, str], arrays: Mapping[str, np.ndarray], path: Path) -> dict[str, Tree]:
    text, notes = metadata.get("wengert", ""), None
    if metadata.get("wengert.crc32") != _checksum(text, arrays):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    require_shallow((nesting(text) - 2) // 3, path)  # a dict takes three levels of JSON
    with suppress(ValueError):
        notes = json.loads(text)
    if "wengert.format" not in metadata or not isinstance(notes, dict) or not _has_names(notes):
        raise ValueError(f"{path} is damaged: its metadata is not that of format {VERSION}")
    if "types" in notes and notes["types"] != _types_checksum(arrays):  # the first release wrote none
        raise ValueError(f"{path} is damaged: the checksum of its tensors' names, shapes and dtypes does not match")
    return notes


def _has_names(notes: Mapping[str, object]) -> bool:
    lists = [notes.get(key, []) for key in ("complex128", "parts")]
    return all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists)


def nesting(text: str) -> int:
    """How deep JSON goes. Its parser recurses, and under a high recursion limit would overflow the stack."""
    marks = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_NESTING)
    steps = np.frombuffer(marks.translate(_STEPS), np.int8)
    is_quoted = np.logical_xor.accumulate(steps == 0)
    return int(steps[~is_quoted].cumsum(dtype=np.int16).max(initial=0))  # the sum peaks before it can wrap


def require_shallow(depth: int, path: Path) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{path} is damaged: its metadata is nested more than {MAX_DEPTH} levels deep, the limit")


def _require_known(version: str | None, path: Path) -> None:
    if version is not None and version not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{path} has format {version:.20}, and this release knows them up to {VERSION}; upgrade wengert"
        )


def _with_eight_bits(path: Path) -> dict[str, np.ndarray]:
    """Those arrays, flat and as float32, which holds them exactly."""
    import ml_dtypes

    deserialize: Callable[[bytes], list[tuple[str, Tree]]] = safetensors.deserialize
    return {
        name: np.frombuffer(x["data"], getattr(ml_dtypes, _EIGHT_BITS[x["dtype"]])).astype(float32)
        for name, x in deserialize(path.read_bytes())
        if x["dtype"] in _EIGHT_BITS
    }
