"""Where in the user's code something happens."""

import sys
from pathlib import Path
from types import FrameType

_TRACING = "wengert.api.tracing"


def users_line() -> str:
    """Without the folder, which may differ from host to host. It is inside a trace, which outlives its first caller."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (module := frame.f_globals.get("__name__", "")) != _TRACING:
        if module.partition(".")[0] not in ("wengert", "contextlib"):
            return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        frame = frame.f_back
    return "the top of a compiled function"
