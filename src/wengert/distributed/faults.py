"""Aborts the whole job when one rank (process) fails.

Otherwise the job would hang: the failed rank would wait for the others in `MPI_Finalize`, and they would wait for it in
their next collective. A rank fails by an uncaught exception, or by exiting with a nonzero status.
"""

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

from wengert.distributed.consistency import PROGRAM_END, CollectiveMismatchError, ReplicaMismatchError

if TYPE_CHECKING:
    from wengert.distributed.mpi import MPICommunicator

# The wait before the processes are killed, so that the launcher can forward what this rank has printed.
_ABORT_DELAY_SECONDS = 0.3
# The same wait after `sys.exit`. It is longer because all ranks may be exiting, while only one prints the reason.
_ABORT_DELAY_AFTER_EXIT_SECONDS = 1
# The time that a rank gets to join its threads after `sys.exit` with an error, before the job is aborted anyway.
_SHUTDOWN_TIMEOUT_SECONDS = 3


def _ended_with_exception() -> bool:
    """Return whether an exception ended the program. This works even if the user has replaced our `sys.excepthook`."""
    traceback: TracebackType | None = getattr(sys, "last_traceback", None)
    # Python sets `sys.last_traceback` for an uncaught exception. Tools such as pytest set it too, but their tracebacks
    # start in a frame that has a caller.
    return traceback is not None and traceback.tb_frame.f_back is None


class FailureHandler:
    """The hooks into Python's ways of ending a program, which abort the job if this rank fails."""

    def __init__(self, communicator: MPICommunicator) -> None:
        self.communicator = communicator
        self.pid = os.getpid()
        self.previous_excepthook = sys.excepthook
        self.exit_status = 0  # nonzero once `sys.exit` is ending the program with an error

    def install(self) -> None:
        sys.excepthook = self.on_exception
        for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            setattr(module, name, self.exit)
        atexit.register(self.at_exit)

    @property
    def is_active(self) -> bool:
        """Whether this process is the rank itself, not a child forked from it, and MPI has not been finalized."""
        return os.getpid() == self.pid and not self.communicator.is_finalized

    def abort(self, status: int) -> None:
        rank, size = self.communicator.rank, self.communicator.size
        with suppress(OSError, ValueError):  # the streams may be closed
            sys.stdout.flush()
            print(f"rank {rank} of {size} failed with status {status}, so the job ends", file=sys.stderr, flush=True)
        time.sleep(_ABORT_DELAY_AFTER_EXIT_SECONDS if self.exit_status else _ABORT_DELAY_SECONDS)
        self.communicator.abort(status)

    def on_exception(self, cls: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            self.previous_excepthook(cls, error, traceback)
        finally:
            if self.is_active:
                self.abort(1)

    def exit(self, code: object = None) -> NoReturn:
        """Do what `sys.exit` does, with an exception that reports its code if it ends the program."""
        error = SystemExit() if code is None else SystemExit(code)
        raise _ReportingSystemExit(error, self) if threading.current_thread() is threading.main_thread() else error

    def on_exit_code(self, code: object) -> None:
        """Note that `sys.exit(code)` is ending the program, and start the shutdown timeout if that is a failure."""
        if code not in (None, 0) and self.is_active:
            # An exit status has 8 bits, and a failure must not become 0.
            status = code % 256 if isinstance(code, int) else 1
            self.exit_status = status or 1
            timer = threading.Timer(_SHUTDOWN_TIMEOUT_SECONDS, self.abort, [self.exit_status])
            timer.daemon = True
            timer.start()

    def at_exit(self) -> None:
        """Abort the job if this rank has failed. Otherwise, wait until all ranks have ended too."""
        if self.is_active and (self.exit_status or _ended_with_exception()):
            self.abort(self.exit_status or 1)
        while self.is_active:
            try:
                # This waits for all ranks, and raises unless they have all reached the end of the program.
                self.communicator.check_consistency(PROGRAM_END)
            except CollectiveMismatchError:
                continue  # another rank has called a collective instead; it gets the error too, and may handle it
            except ReplicaMismatchError as error:  # the last optimizer step or pass over the data differed
                self.on_exception(ReplicaMismatchError, error, None)
            break


class _ReportingSystemExit(SystemExit):
    """A `SystemExit` that tells the handler its code, but only if it really ends the program.

    Python passes the exit status to no hook, and the user's code may catch a `SystemExit`. But if the exception is not
    caught, the interpreter reads its `code` after all Python frames have ended. So a read of `code` without a calling
    frame means that the program is exiting.
    """

    def __init__(self, error: SystemExit, handler: FailureHandler) -> None:
        super().__init__(*error.args)
        self.handler = handler

    def __getattribute__(self, name: str) -> object:
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            self.handler.on_exit_code(value)
        return value
