"""Writes a file atomically: a reader sees the old file or the complete new file, even if the writer is killed.

The new contents are written to a draft in a hidden scratch folder beside the target, and the draft is then renamed.
A killed writer leaves its scratch folder behind, so each write also removes the abandoned scratch folders near it.
"""

import os
import re
import secrets
import shutil
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

PARTIAL = ".partial"  # the suffix of a scratch folder
_SCRATCH_NAME = re.compile(rf"\..*\.(?P<host>[0-9a-f]{{8}})_[0-9a-f]{{8}}{re.escape(PARTIAL)}", re.DOTALL)
_STALE_SECONDS = 24 * 3600  # Without a usable lock, a scratch folder is abandoned after this long without a write.
# Listing a large folder is slow, so a folder with n times this many entries is searched only at every n-th write.
_ENTRIES_PER_WRITE = 1000
_searches_to_skip: dict[Path, int] = {}


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, durable: bool = True, private: bool = False) -> Iterator[Path]:
    """Yield the path of a draft to write to. If the block ends without an error, the draft replaces `path`.

    Args:
        path: The target. Missing folders are created. If it is a symbolic link, the file that it points to is replaced.
        durable: Whether to wait until the file is on the disk, so that it survives a power failure. That is slow, and
            a cache that validates its files can do without it.
        private: Whether only the owner may access the file. Otherwise an existing file keeps its permissions.
    """
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    # The draft gets a folder to itself, because a library that writes it may put temporary files beside it.
    short_name = os.fsencode(path.name)[:200].decode(errors="ignore")  # A file name has at most 255 bytes.
    scratch = path.with_name(f".{short_name}.{_host_id()}_{secrets.token_hex(4)}{PARTIAL}")
    try:
        scratch.mkdir(0o700 if private else 0o777)
        with (scratch / "lock").open("wb") as lock:
            _try_lock(lock)
            draft = scratch / "draft"
            draft.touch()
            permissions = 0o600 if private else (path if path.is_file() else draft).stat().st_mode
            yield draft
            draft.chmod(permissions | 0o200)  # Syncing needs write access.
            if durable:
                with draft.open("rb+") as file:
                    os.fsync(file.fileno())
            os.replace(draft, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if durable:
        _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """Wait until a rename in `folder` is on the disk."""
    with suppress(OSError):  # Some systems cannot open or sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _host_id() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _try_lock(file: BinaryIO) -> bool:
    """Lock `file`, and return whether that worked. The system releases the lock however the process ends."""
    if sys.platform != "win32":
        with suppress(OSError):  # Another process holds the lock, or the file system has no locks.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def _is_abandoned(scratch: Path, is_from_this_host: bool) -> bool:
    """Return whether the writer of a scratch folder is gone."""
    entries = list(scratch.iterdir())
    # A writer locks before it creates its draft, so a draft beside a free lock has no writer. That holds only on this
    # host, because a shared file system may not show the locks of other hosts.
    has_draft = len(entries) > 1  # The first entry to be created is the lock file.
    if is_from_this_host and has_draft:
        with (scratch / "lock").open("rb+") as lock:
            if _try_lock(lock):
                return True
    last_write = max(entry.stat().st_mtime for entry in [scratch, *entries])
    return time.time() - last_write > _STALE_SECONDS


def _remove_abandoned(folder: Path) -> None:
    """Delete the scratch folders that killed processes have left in `folder`."""
    to_skip = _searches_to_skip.pop(folder, 0)
    if to_skip:
        if to_skip > 1:
            _searches_to_skip[folder] = to_skip - 1
        return
    names: list[str] = []
    with suppress(OSError):  # A folder may be writable but not readable.
        names = os.listdir(folder)
    for match in filter(None, map(_SCRATCH_NAME.fullmatch, names)):
        scratch = folder / match[0]
        with suppress(OSError):  # Its writer has just finished, or it belongs to another user.
            if _is_abandoned(scratch, is_from_this_host=match["host"] == _host_id()):
                shutil.rmtree(scratch)
    if len(names) >= _ENTRIES_PER_WRITE:
        _searches_to_skip[folder] = len(names) // _ENTRIES_PER_WRITE
