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

from wengert.distributed.disagreement import ENDED, DisagreementError, DriftError

if TYPE_CHECKING:
    from wengert.distributed.mpi import MPILink

# Seconds before the processes are killed: for the launcher to pass on what was printed, and after an exit that all
# ranks may be making, for the one that says why.
_FORWARDING, _LAST_WORDS = 0.3, 1
_CLEANING_UP = 3  # seconds that a rank which exits with an error may take to end its threads


def _uncaught() -> bool:
    """Whether the program has ended with an exception, even if a later hook than ours has shown it."""
    traceback: TracebackType | None = getattr(sys, "last_traceback", None)
    return traceback is not None and traceback.tb_frame.f_back is None


class Watch:
    def __init__(self, link: MPILink) -> None:
        self.link, self.process, self.report, self.status = link, os.getpid(), sys.excepthook, 0
        sys.excepthook = self.on_exception
        for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            setattr(owner, name, self.exit)
        atexit.register(self.at_exit)

    @property
    def is_rank(self) -> bool:
        """Not a child that was forked from one."""
        return os.getpid() == self.process and self.link.is_open

    def abort(self, status: int) -> None:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            message = f"rank {self.link.rank} of {self.link.size} failed with status {status}, so the job ends"
            print(message, file=sys.stderr, flush=True)
        time.sleep(_LAST_WORDS if self.status else _FORWARDING)
        self.link.abort(status)

    def on_exception(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            self.report(kind, error, traceback)
        finally:
            if self.is_rank:
                self.abort(1)

    def exit(self, code: object = None) -> NoReturn:
        error = SystemExit() if code is None else SystemExit(code)
        raise _Exit(error, self) if threading.current_thread() is threading.main_thread() else error

    def on_status(self, code: object) -> None:
        if code not in (None, 0) and self.is_rank:
            self.status = code % 256 or 1 if isinstance(code, int) else 1
            timer = threading.Timer(_CLEANING_UP, self.abort, [self.status])
            timer.daemon = True
            timer.start()

    def at_exit(self) -> None:
        if self.is_rank and (self.status or _uncaught()):
            self.abort(self.status or 1)
        while self.is_rank:  # a rank that comes to a collective instead raises there
            try:
                return self.link.meet(ENDED)
            except DisagreementError:
                continue
            except DriftError as error:  # in the last step or pass
                return self.on_exception(DriftError, error, None)
        return None


class _Exit(SystemExit):
    """Python tells no hook the status with which it exits. But it reads that from here, with no frame left above."""

    def __init__(self, error: SystemExit, watch: Watch) -> None:
        super().__init__(*error.args)
        self.watch = watch

    def __getattribute__(self, name: str) -> object:
        found = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            self.watch.on_status(found)
        return found
