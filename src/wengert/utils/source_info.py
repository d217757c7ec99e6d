"""Tells the user's stack frames from wengert's, so that errors, warnings and debugging tools show the user's line."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import warnings
from collections.abc import Callable
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
# These packages call wengert on the user's behalf, so their frames do not count as the user's either.
_INTERMEDIARY_PACKAGES = ("contextlib", "copy", "numpy")
_search_stops: set[CodeType] = set()  # The code of the functions that are decorated with `stops_location_search`.


class SourceLocation(NamedTuple):
    """The line of the user's code that an op came from.

    Attributes:
        op: The name of the op.
        file: The path of the user's file, or "" if it is not known.
        line: The line number in that file.
        public_function: The wengert function or layer that the line calls, such as "softmax" for an `exp` op.
        is_derivative: Whether the location is that of the op's derivative rule, rather than of the op itself.
    """

    op: str
    file: str = ""
    line: int = 0
    public_function: str = ""
    is_derivative: bool = False

    @property
    def description(self) -> str:
        """A phrase that names the op, such as "the derivative of exp in softmax"."""
        prefix = "the derivative of " if self.is_derivative else ""
        function = self.public_function
        shows_function = function not in ("", self.op) and not function.startswith("_")
        return f"{prefix}{self.op} in {function}" if shows_function else prefix + self.op

    @property
    def file_and_line(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else ""

    @property
    def source(self) -> str:
        """The text of the line, or "" if it cannot be read."""
        return linecache.getline(self.file, self.line).strip()

    def message_suffix(self) -> str:
        """Return " at file:line", and the text of that line below it, to end a message. Unknown parts are omitted."""
        position = f" at {self.file}:{self.line}" if self.file else ""
        return f"{position}\n    {self.source}" if self.source else position


def _is_user_frame(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in _INTERMEDIARY_PACKAGES and not frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY)


def stops_location_search(f: Callable[P, T]) -> Callable[P, T]:
    """Make `user_location` ignore the callers of `f`, which is a function that traces the user's code for `jit`.

    A cached trace also serves later calls from other lines, so it must not record the line of its first caller.
    """
    _search_stops.add(f.__code__)
    return f


def user_location(op: str) -> SourceLocation:
    """Return the location of the op named `op`: the innermost stack frame in the user's code, if there is one."""
    frame: FrameType | None = sys._getframe()
    public_function = ""
    while frame is not None:
        if _is_user_frame(frame):
            return SourceLocation(op, frame.f_code.co_filename, frame.f_lineno, public_function)
        if frame.f_code in _search_stops:
            break
        # The search goes outward, so the name that is assigned last is that of the function that the user called.
        if "<" not in frame.f_code.co_qualname:  # Lambdas and nested functions, such as wrappers, have no public name.
            public_function = frame.f_code.co_name
        if frame.f_code.co_name == "__call__" and frame.f_globals["__name__"].startswith("wengert.nn."):
            public_function = type(frame.f_locals["self"]).__name__
        frame = frame.f_back
    return SourceLocation(op)


def user_line() -> str:
    """Return the user's current line as "file.py:12". The folder is omitted, because it may differ between ranks."""
    return user_location("").file_and_line or "the top of a compiled function"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the user's line."""
    frame, depth = sys._getframe(), 1
    while frame.f_back is not None and not _is_user_frame(frame):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, category, stacklevel=depth)


def filter_traceback(error: BaseException) -> None:
    """Remove wengert's frames from the traceback of `error`, unless `WENGERT_TRACEBACK=full` is set.

    Call this just before a bare `raise`. Dropping the frames also drops their references to any context manager whose
    exit was interrupted by Ctrl-C. That context manager is then finalized, which completes its cleanup.
    """
    if os.environ.get("WENGERT_TRACEBACK") == "full":
        return
    user_entries = []
    entry = error.__traceback__
    while entry is not None:
        if _is_user_frame(entry.tb_frame):
            user_entries.append(entry)
        entry = entry.tb_next
    filtered = None
    for entry in reversed(user_entries):
        filtered = TracebackType(filtered, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = filtered


def api_boundary(f: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that runs the user's code, so that the tracebacks of its errors show only that code."""

    @functools.wraps(f)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return f(*args, **kwargs)
        except BaseException as error:
            filter_traceback(error)
            raise

    return run
