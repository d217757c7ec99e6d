"""Where in the user's code something happens."""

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

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GO_BETWEENS = ("contextlib", "copy", "numpy")  # they call us on the user's behalf
_search_stops: set[CodeType] = set()


class SourceLocation(NamedTuple):
    """An op, the user's line if one is known, and the function of ours that was `called` there."""

    op: str
    file: str = ""
    line: int = 0
    public_function: str = ""
    is_derivative: bool = False

    @property
    def description(self) -> str:
        inside = (
            f" in {self.public_function}"
            if self.public_function not in ("", self.op) and self.public_function[0] != "_"
            else ""
        )
        return "the derivative of " * self.is_derivative + self.op + inside

    @property
    def file_and_line(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else ""

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def quoted(self) -> str:
        """To go at the end of a sentence."""
        return f" at {self.file}:{self.line}" * bool(self.file) + f"\n    {self.source}" * bool(self.source)


def _is_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in _GO_BETWEENS and not frame.f_code.co_filename.startswith(_PACKAGE)


def stops_location_search(f: Callable[P, T]) -> Callable[P, T]:
    """Make `user_location` ignore the callers of `f`. A cached trace also serves calls from other lines."""
    _search_stops.add(f.__code__)
    return f


def user_location(op: str) -> SourceLocation:
    """The search stops at the running trace, which outlives its first caller."""
    frame: FrameType | None = sys._getframe()
    called = ""
    while frame is not None:
        if _is_users(frame):
            return SourceLocation(op, frame.f_code.co_filename, frame.f_lineno, called)
        if frame.f_code in _search_stops:
            break
        called = called if "<" in frame.f_code.co_qualname else frame.f_code.co_name  # not that of a decorator's own
        if frame.f_code.co_name == "__call__" and frame.f_globals["__name__"].startswith("wengert.nn."):
            called = type(frame.f_locals["self"]).__name__
        frame = frame.f_back
    return SourceLocation(op)


def user_line() -> str:
    """Without the folder, which may differ from host to host."""
    return user_location("").file_and_line or "the top of a compiled function"


def warn(message: str) -> None:
    """At the user's line."""
    frame, depth = sys._getframe(), 1
    while frame.f_back is not None and not _is_users(frame):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, stacklevel=depth)


def filter_traceback(error: BaseException) -> None:
    """Call it before a bare `raise`. It also lets go of a scope whose exit Ctrl-C has cut short, which then closes."""
    if os.environ.get("WENGERT_TRACEBACK") == "full":
        return
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    for outer in reversed(entries):
        if _is_users(outer.tb_frame):
            entry = TracebackType(entry, outer.tb_frame, outer.tb_lasti, outer.tb_lineno)
    error.__traceback__ = entry


def api_boundary(f: Callable[P, T]) -> Callable[P, T]:
    """Marks a function that runs the user's code. The traceback of what it raises shows only that."""

    @functools.wraps(f)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return f(*args, **kwargs)
        except BaseException as error:
            filter_traceback(error)
            raise

    return run
