"""The disk cache of compiled object code, which lets a later run skip LLVM.

A failure of the cache is never an error: a file that is missing, damaged or cannot be written is compiled again. Each
file starts with a checksum of its key and its code.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from wengert.utils.cache import cache_folder
from wengert.utils.files import atomic_write

CAPACITY = 256 << 20  # bytes
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".code"
_EVICTIONS_PER_CAPACITY = 64  # Listing the folder is slow, so it is done about this often per `CAPACITY` written.


def folder() -> Path | None:
    """Return the cache's folder, or None if it cannot be created or if other users can write to it.

    The files in the folder are run as machine code, so nobody else may be able to change them.
    """
    path = cache_folder() / "kernels"
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError:
        return None
    if not hasattr(os, "getuid"):  # Windows has no POSIX permissions.
        return path
    others_can_write = status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return None if others_can_write else path


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    """Return the code that is stored under `key`, or None if there is none or it is damaged."""
    cache = folder()
    if cache is None:
        return None
    path = cache / (key + _SUFFIX)
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # Eviction goes by modification time, so this marks the file as recently used.
    checksum, code = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes, capacity: int = CAPACITY) -> None:
    """Store `code` under `key`, which is a hash in hexadecimal. Other processes may use the cache at the same time."""
    cache = folder()
    if cache is None:
        return
    with contextlib.suppress(OSError):
        # There is no need to wait for the disk, because the checksum exposes a file that a power failure has damaged.
        with atomic_write(cache / (key + _SUFFIX), durable=False, private=True) as draft:
            draft.write_bytes(_checksum(key, code) + code)
        # The key serves as a uniform random number, so that processes need no shared count of the bytes written.
        uniform = int(key[:8], 16) / 16**8
        if uniform < _EVICTIONS_PER_CAPACITY * len(code) / capacity:
            _evict(cache, capacity)


def _evict(cache: Path, capacity: int) -> None:
    """Delete the least recently used files, until the others take at most `capacity` bytes."""
    entries = []
    for path in cache.glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):  # Another process may have just deleted the file.
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > capacity:
            path.unlink(missing_ok=True)
