"""Reads a sharded model, as Hugging Face publishes it: safetensors files, and a JSON index of their tensors."""

from __future__ import annotations

import codecs
import json
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np

from wengert.checkpoint import format
from wengert.core.tree import MAX_DEPTH


def is_index(path: Path) -> bool:
    """Return whether the file is JSON text.

    A safetensors file may start with a brace too, but its first 8 bytes, the size of its header, include null bytes.
    """
    with path.open("rb") as file:
        head = file.read(64)
    return b"\0" not in head and head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def _read_weight_map(path: Path) -> dict[str, str]:
    """Return the name of the file that holds each tensor, by the tensor's name."""
    if path.stat().st_size > format.MAX_HEADER:
        raise ValueError(f"{path} is larger than {format.MAX_HEADER:,} bytes, which is the limit for an index")
    index: dict[str, object] = {}
    with suppress(ValueError):
        text = path.read_text("utf-8-sig")
        index = json.loads(text) if format.json_depth(text) <= MAX_DEPTH else {}
    files = index.get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(
            f'{path} is damaged, or is no index of safetensors files: it needs a "weight_map" from the names of '
            "tensors to those of files"
        )
    return files


def _shard_path(index: Path, file: str) -> Path:
    """Return the path of a file that the index names. Raise if it is missing or outside the index's folder."""
    relative = PureWindowsPath(file)  # on every system, this class recognizes both kinds of slash, and drive letters
    if relative.anchor or ".." in relative.parts or not relative.parts or not file.isprintable():
        raise ValueError(f"{index} names the file {file!r:.80}, which is not inside its folder")
    with suppress(OSError):  # raised for a name that is too long
        if (index.parent / file).is_file():
            return index.parent / file
    raise FileNotFoundError(f"{index} names the file {file!r:.80}, which is missing; download all the files beside it")


def read(index: Path) -> format.Contents:
    """Return the arrays of all shards, in the order of the index. Raise if a shard does not match the index."""
    file_by_name = _read_weight_map(index)
    paths = {file: _shard_path(index, file) for file in file_by_name.values()}
    arrays: dict[str, np.ndarray] = {}
    for file, path in paths.items():
        shard = format.read(path).arrays
        missing = [name for name in file_by_name if file_by_name[name] == file and name not in shard]
        unlisted = [name for name in shard if name not in file_by_name]
        if missing or unlisted:
            problem = (
                f"lacks the tensor {missing[0]!r:.80}" if missing else f"has the unlisted tensor {unlisted[0]!r:.80}"
            )
            raise ValueError(
                f"{index} does not match its files: {file:.200} {problem}; "
                "download the index and the files of one revision"
            )
        arrays |= {name: x for name, x in shard.items() if file_by_name[name] == file}
    return format.Contents({name: arrays[name] for name in file_by_name}, {})
