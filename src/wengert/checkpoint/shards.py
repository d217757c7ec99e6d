"""Weights in several safetensors files, with an index in JSON that says which file holds each tensor."""

from __future__ import annotations

import codecs
import json
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np

from wengert.checkpoint import format


def is_index(path: Path) -> bool:
    """A safetensors file may begin with a brace too, but the size of its header has zero bytes."""
    with path.open("rb") as file:
        head = file.read(64)
    return b"\0" not in head and head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")


def _weight_map(path: Path) -> dict[str, str]:
    if path.stat().st_size > format.MAX_HEADER:
        raise ValueError(f"{path} is larger than {format.MAX_HEADER:,} bytes, which is the limit for an index")
    index: dict[str, object] = {}
    with suppress(ValueError):
        text = path.read_text("utf-8-sig")
        index = json.loads(text) if format.nesting(text) <= format.MAX_DEPTH else {}
    files = index.get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(
            f'{path} is damaged, or is no index of safetensors files: it needs a "weight_map" from the names of '
            "tensors to those of files"
        )
    return files


def _shard_path(index: Path, file: str) -> Path:
    relative = PureWindowsPath(file)  # which knows both kinds of slash, and drives
    if relative.anchor or ".." in relative.parts or not relative.parts or not file.isprintable():
        raise ValueError(f"{index} names the file {file!r:.80}, which is not inside its folder")
    with suppress(OSError):  # the name is too long
        if (index.parent / file).is_file():
            return index.parent / file
    raise FileNotFoundError(f"{index} names the file {file!r:.80}, which is missing; download all the files beside it")


def read(index: Path) -> format.Contents:
    files, arrays = _weight_map(index), dict[str, np.ndarray]()
    for file, path in {file: _shard_path(index, file) for file in files.values()}.items():
        found = format.read(path).arrays
        absent = [name for name in files if files[name] == file and name not in found]
        if mismatched := absent or [name for name in found if name not in files]:
            fault = "lacks the tensor" if absent else "has the unlisted tensor"
            raise ValueError(
                f"{index} does not match its files: {file:.200} {fault} {mismatched[0]!r:.80}; "
                "download the index and the files of one revision"
            )
        arrays |= {name: x for name, x in found.items() if files[name] == file}
    return format.Contents({name: arrays[name] for name in files}, {})
