"""Writing a file so that it appears whole or not at all."""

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

PARTIAL = ".partial"
_SCRATCH = re.compile(rf"\..*\.(?P<host>[0-9a-f]{{8}})_[0-9a-f]{{8}}{re.escape(PARTIAL)}", re.DOTALL)
_STALE = 24 * 3600  # seconds without a write, after which a draft counts as abandoned where no lock can tell
_ENTRIES = 1000  # of a folder that one write may spend on the search for drafts, on average
_unsearched: dict[Path, int] = {}  # for a large folder, the writes that are left before the next search


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _try_lock(file: BinaryIO) -> bool:
    """The system releases the lock when its process ends, in whatever way."""
    if sys.platform != "win32":
        with suppress(OSError):  # another process holds it, or the file system has no locks
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def _is_abandoned(scratch: Path, is_local: bool) -> bool:
    """A shared file system may not show the locks of other hosts. A writer takes its lock before it makes its draft."""
    entries = list(scratch.iterdir())
    if is_local and len(entries) > 1:
        with (scratch / "lock").open("rb+") as lock:
            if _try_lock(lock):
                return True
    return time.time() - max(x.stat().st_mtime for x in [scratch, *entries]) > _STALE


def _remove_abandoned(folder: Path) -> None:
    """Delete the drafts of processes that were killed while they wrote."""
    if (left := _unsearched.pop(folder, 0)) == 0:
        names: list[str] = []
        with suppress(OSError):  # a folder may be writable but not readable
            names = os.listdir(folder)
        for match in filter(None, map(_SCRATCH.fullmatch, names)):
            with suppress(OSError):  # its writer has just finished, or it is another user's
                if _is_abandoned(folder / match[0], match["host"] == _host()):
                    shutil.rmtree(folder / match[0])
        left = 1 + len(names) // _ENTRIES
    if left > 1:
        _unsearched[folder] = left - 1


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to. Once the block has ended without an error, and all is on the disk, that becomes `path`.

    The draft has a hidden folder to itself, because a library may put temporary files of its own beside it.
    """
    path = Path(os.path.realpath(path))  # a link stays one
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path.parent)
    stem = os.fsencode(path.name)[:200].decode(errors="ignore")  # a name has at most 255 bytes
    scratch = path.with_name(f".{stem}.{_host()}_{secrets.token_hex(4)}{PARTIAL}")
    try:
        scratch.mkdir()
        with (scratch / "lock").open("wb") as lock:
            _try_lock(lock)
            (draft := scratch / "draft").touch()
            permissions = (path if path.is_file() else draft).stat().st_mode
            yield draft
            draft.chmod(permissions | 0o200)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            os.replace(draft, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    with suppress(OSError):  # some systems cannot open or sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
