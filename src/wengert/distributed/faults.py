"""Ends the whole job when one rank fails. Left to MPI, that rank would wait at its exit, and the others for it."""

from __future__ import annotations

import atexit
import builtins
import os
import sys
import threading
import time
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from wengert.distributed.disagreement import ENDED

if TYPE_CHECKING:
    from wengert.distributed.mpi import MPILink

_FORWARDING = 0.3  # seconds for the launcher to pass on what was printed, before it kills the processes


class _Ending:
    status = 0


class _Exit(SystemExit):
    """Python tells no hook the status with which it exits. But it reads that from here, with no frame left above."""

    def __getattribute__(self, name: str) -> object:
        found = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            _Ending.status = found if isinstance(found, int) else int(found is not None)
        return found


def _exit(code: object = None) -> NoReturn:
    kind = _Exit if threading.current_thread() is threading.main_thread() else SystemExit
    raise kind if code is None else kind(code)


def watch(link: MPILink) -> None:
    report, process = sys.excepthook, os.getpid()

    def abort(status: int) -> None:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            print(f"rank {link.rank} of {link.size} failed with status {status}, so the job ends", file=sys.stderr)
            sys.stderr.flush()
        time.sleep(_FORWARDING)
        link.abort(status)

    def on_exception(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            report(kind, error, traceback)
        finally:
            if os.getpid() == process:
                abort(1)

    def at_exit() -> None:
        if os.getpid() != process:
            return None
        if _Ending.status:
            abort(_Ending.status % 256 or 1)
        while True:  # a rank that comes to a collective instead raises there
            with suppress(RuntimeError):
                return link.meet(ENDED)

    sys.excepthook = on_exception
    for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        setattr(owner, name, _exit)
    atexit.register(at_exit)
