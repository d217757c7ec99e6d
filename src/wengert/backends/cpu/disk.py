"""Object code kept between runs. Whatever goes wrong here costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from wengert.utils.cache import cache_folder

CAPACITY = 256 << 20  # bytes
_DIGEST = hashlib.sha256().digest_size
_SUFFIX = ".code"


def folder() -> Path | None:
    """The cache, unless someone else could write to it: what lies there is run as machine code."""
    path = cache_folder() / "kernels"
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError:
        return None
    is_private = not hasattr(os, "getuid") or (
        status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )
    return path if is_private else None


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    if (place := folder()) is None:
        return None
    try:
        stored = (path := place / (key + _SUFFIX)).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # what was used longest ago goes first
    return stored[_DIGEST:] if stored[:_DIGEST] == _checksum(key, stored[_DIGEST:]) else None


def write(key: str, code: bytes, capacity: int = CAPACITY) -> None:
    """Under its final name the file is whole, so other processes may read and write at the same time."""
    if (place := folder()) is None:
        return
    with contextlib.suppress(OSError):
        handle, temporary = tempfile.mkstemp(_SUFFIX, "partial", place)
        with os.fdopen(handle, "wb") as file:
            file.write(_checksum(key, code) + code)
        os.replace(temporary, place / (key + _SUFFIX))
        # Listing the folder is slow, so it is done about once for each 64th of the capacity that is written.
        if int(key[:8], 16) / 16**8 < 64 * len(code) / capacity:
            _trim(place, capacity)


def _trim(place: Path, capacity: int) -> None:
    entries = []
    for path in place.glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):
            entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (capacity := capacity - size) < 0:
            path.unlink(missing_ok=True)
