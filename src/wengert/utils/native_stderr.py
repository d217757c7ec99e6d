"""Keeps the messages that native libraries print out of the user's terminal."""

import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STDERR = 2
_lock = threading.RLock()  # Two threads would restore the descriptor in the wrong order.


@contextmanager
def logging_stderr(logger_name: str) -> Iterator[None]:
    """Send everything that the process writes to standard error inside the block to a logger, at the level INFO.

    Native code writes to the file descriptor and not to `sys.stderr`, so the descriptor is redirected. That affects all
    threads, so keep the block short.
    """
    if sys.__stderr__ is None:  # The process has no standard error, as under `pythonw`.
        yield
        return
    with _lock, tempfile.TemporaryFile("w+", errors="replace") as capture:
        original = os.dup(_STDERR)
        try:
            os.dup2(capture.fileno(), _STDERR)
            yield
        finally:
            os.dup2(original, _STDERR)
            os.close(original)
            capture.seek(0)
            for line in capture:
                logging.getLogger(logger_name).info(line.rstrip())
