"""Reads and writes named NumPy arrays as a safetensors file, with our metadata and checksums.

A file may be damaged or come from anywhere, so `read` checks it before trusting any part. docs/checkpoints.md describes
the format.
"""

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
from wengert.core.tree import MAX_DEPTH, Tree
from wengert.utils.files import atomic_write
from wengert.utils.lfs import refuse_lfs_pointer

VERSION = 1
MAX_HEADER = 100_000_000  # in bytes; the safetensors library has the same limit

# Dtypes, by their codes in a safetensors header.
_FLOAT8_DTYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}  # with their names in ml_dtypes
_INTEGER_DTYPES = {f"{kind}{bits}" for kind in "IU" for bits in (8, 16, 32, 64)}
_READABLE_DTYPES = {"BOOL", "BF16", "F16", "F32", "F64", "C64", *_FLOAT8_DTYPES, *_INTEGER_DTYPES}

# For `json_depth`: the bytes to drop, and a table that maps a quote to 0 and a bracket to +1 or -1, as an int8.
_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGES = bytes.maketrans(b'"[]{}', b"\x00\x01\xff\x01\xff")


class Contents(NamedTuple):
    """The contents of one file."""

    arrays: dict[str, np.ndarray]
    metadata: dict[str, object]  # our JSON object, which is empty for a file that another library wrote


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    """Return the CRC-32 of the metadata's JSON text and of the arrays' bytes."""
    crc = zlib.crc32(text.encode())
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def _types_checksum(arrays: Mapping[str, np.ndarray]) -> str:
    """Return the CRC-32 of the arrays' names, dtypes and shapes."""
    types = [[name, arrays[name].dtype.name, arrays[name].shape] for name in sorted(arrays)]
    return f"{zlib.crc32(json.dumps(types).encode()):08x}"


def _header_size(path: Path) -> int:
    """Return the length of the JSON header, which a safetensors file gives in its first 8 bytes."""
    with path.open("rb") as file:
        return int.from_bytes(file.read(8), "little")


def write(path: Path, contents: Contents) -> None:
    """Write `contents` to `path` atomically."""
    # safetensors ignores an array's strides, so the arrays must be contiguous.
    arrays = {name: np.require(x, requirements="C") for name, x in contents.arrays.items()}
    # safetensors has no complex128, so such an array is stored as float64, with a last axis for its two parts.
    complex_names = [name for name, x in arrays.items() if x.dtype == complex128]
    for name in complex_names:
        x = arrays[name]
        if x.ndim == MAX_AXES:
            raise ValueError(f"save: {name} has 64 axes, and complex128 needs a further one in the file; reshape it")
        arrays[name] = x.reshape(-1).view(float64).reshape(*x.shape, 2)
    metadata = {**contents.metadata, "complex128": complex_names, "types": _types_checksum(arrays)}
    text = json.dumps(metadata, allow_nan=False)
    header_entries = {"wengert.format": str(VERSION), "wengert": text, "wengert.crc32": _checksum(text, arrays)}
    too_large_message = (
        f"save: the header of {path} would be larger than {MAX_HEADER:,} bytes, which is the limit; "
        "keep long lists of numbers in tensors, or save several files"
    )
    with atomic_write(path) as temporary_path:
        try:
            safetensors.numpy.save_file(arrays, temporary_path, header_entries)
        except safetensors.SafetensorError as error:
            if "too large" in str(error) and "header" in str(error):
                raise ValueError(too_large_message) from None
            raise OSError(f"could not write {path}: {error}") from None
        if _header_size(temporary_path) > MAX_HEADER:  # safetensors may write a header that it cannot read
            raise ValueError(too_large_message)


def read(path: Path) -> Contents:
    """Return the contents of a safetensors file, or raise ValueError if it is damaged or of another format."""
    with path.open("rb") as file:  # unlike safetensors, this raises Python's usual errors for a bad path
        head = file.read(64)
    refuse_lfs_pointer(head, path)  # a clone without Git LFS has a small text stub in place of the file
    has_json_header = head[8:9] == b"{"  # the header follows the 8 bytes that give its size
    # These are the first bytes of a zip archive and of a pickle, the two formats of `torch.save`.
    if head.startswith((b"PK\x03\x04", b"\x80")) and not has_json_header:
        raise ValueError(f"{path} is a zip archive or a pickle, which is never opened; convert it to safetensors")
    size = int.from_bytes(head[:8], "little")
    if has_json_header and size > MAX_HEADER:
        raise ValueError(
            f"{path} is damaged or too large: its header claims {size:,} bytes, and the limit is {MAX_HEADER:,} bytes"
        )
    try:
        header_entries, arrays = _read_safetensors(path)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged, or is no safetensors file that can be read here: {error!s:.200}"
        ) from None
    is_ours = "wengert.format" in header_entries or "wengert.crc32" in header_entries
    metadata = _parse_metadata(header_entries, arrays, path) if is_ours else {}
    for name in metadata.get("complex128", ()):
        if name not in arrays or arrays[name].dtype != float64 or arrays[name].shape[-1:] != (2,):
            raise ValueError(f"{path} is damaged: it has no pairs of float64 for the complex tensor {name!r:.80}")
        arrays[name] = arrays[name].view(complex128)[..., 0]
    # A file may store True as any nonzero byte, but compiled code assumes that the byte is 1.
    arrays |= {name: np.asarray(x.view(np.uint8) != 0) for name, x in arrays.items() if x.dtype.kind == "b"}
    return Contents(arrays, metadata)


def _read_safetensors(path: Path) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """Return the text entries in a file's header, and its arrays in the order in which they are stored."""
    with safetensors.safe_open(path, "numpy") as file:
        header_entries = file.metadata() or {}
        _check_version(header_entries.get("wengert.format"), path)
        dtype_codes = {name: file.get_slice(name).get_dtype() for name in file.offset_keys()}
        if "BF16" in dtype_codes.values():
            dtypes.bfloat16()  # this registers the dtype with NumPy
        float8_arrays = _read_float8_arrays(path) if _FLOAT8_DTYPES.keys() & dtype_codes.values() else {}
        arrays = {}
        for name, code in dtype_codes.items():
            if code not in _READABLE_DTYPES:
                raise ValueError(f"{path}: {name!r:.80} has the dtype {code}, which is not supported; save it as F32")
            shape = file.get_slice(name).get_shape()
            try:
                arrays[name] = float8_arrays[name].reshape(shape) if name in float8_arrays else file.get_tensor(name)
            except (ValueError, OverflowError):  # it has too many axes, or is empty and has other axes that are huge
                raise ValueError(
                    f"{path} is damaged: {name!r:.80} has the shape {shape!s:.80}, which no array can have"
                ) from None
    return header_entries, arrays


def _read_float8_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the file's float8 arrays, flattened and converted to float32, which holds their values exactly."""
    import ml_dtypes

    deserialize: Callable[[bytes], list[tuple[str, Tree]]] = safetensors.deserialize
    return {
        name: np.frombuffer(x["data"], getattr(ml_dtypes, _FLOAT8_DTYPES[x["dtype"]])).astype(float32)
        for name, x in deserialize(path.read_bytes())
        if x["dtype"] in _FLOAT8_DTYPES
    }


def _parse_metadata(header_entries: Mapping[str, str], arrays: Mapping[str, np.ndarray], path: Path) -> dict[str, Tree]:
    """Return our JSON object from the header, after verifying both checksums."""
    text = header_entries.get("wengert", "")
    if header_entries.get("wengert.crc32") != _checksum(text, arrays):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    # A saved dict takes three levels of JSON. The outermost object and a leaf take one more each.
    check_depth((json_depth(text) - 2) // 3, path)
    metadata = None
    with suppress(ValueError):
        metadata = json.loads(text)
    if "wengert.format" not in header_entries or not isinstance(metadata, dict) or not _has_valid_name_lists(metadata):
        raise ValueError(f"{path} is damaged: its metadata is not that of format {VERSION}")
    if "types" in metadata and metadata["types"] != _types_checksum(arrays):  # the first release did not write "types"
        raise ValueError(f"{path} is damaged: the checksum of its tensors' names, shapes and dtypes does not match")
    return metadata


def _has_valid_name_lists(metadata: Mapping[str, object]) -> bool:
    """Return whether the names of the complex128 arrays, and of a checkpoint's parts, are lists of strings."""
    lists = [metadata.get(key, []) for key in ("complex128", "parts")]
    return all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists)


def json_depth(text: str) -> int:
    """Return how deeply a JSON text is nested, without parsing it.

    Python's parser is recursive. Under a high recursion limit, a deeply nested text would crash the interpreter.
    """
    without_escapes = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    quotes_and_brackets = without_escapes.translate(None, _OTHER_BYTES)
    changes = np.frombuffer(quotes_and_brackets.translate(_DEPTH_CHANGES), np.int8)
    is_in_string = np.logical_xor.accumulate(changes == 0)
    # int16 saves memory. A sum that wraps around has passed 32767 first, which is far above every limit.
    return int(changes[~is_in_string].cumsum(dtype=np.int16).max(initial=0))


def check_depth(depth: int, path: Path) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{path} is damaged: its metadata is nested more than {MAX_DEPTH} levels deep, the limit")


def _check_version(version: str | None, path: Path) -> None:
    if version is not None and version not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"{path} has format {version:.20}, and this release knows them up to {VERSION}; upgrade wengert"
        )
