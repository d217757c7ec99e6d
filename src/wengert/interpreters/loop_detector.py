"""Notices that a trace is unrolling a long Python loop, and names the remedy."""

from __future__ import annotations

import sys
from collections import Counter
from types import CodeType, FrameType

from wengert.utils.packages import is_library, module_of
from wengert.utils.source_info import user_line, warn

_MIN_EQUATIONS = 1000  # Inspecting the Python stack is slow, so it starts only after this many equations.
_LONG_LOOP = 1000


class LoopDetector:
    """Counts how often each call in the user's code has added equations to a trace, and warns of a long loop."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[CodeType, int]] = Counter()
        self._latest_call: FrameType | None = None  # One call may add many equations, as a backward pass does.
        self._has_warned = False

    def note_equation(self, position: int) -> None:
        if position < _MIN_EQUATIONS or self._has_warned:
            return
        call = sys._getframe()
        while call.f_back is not None and is_library(module_of(call.f_back)):
            call = call.f_back
        if call is self._latest_call or call.f_back is None:
            return
        self._latest_call, key = call, (call.f_back.f_code, call.f_back.f_lasti)
        self._counts[key] += 1
        if self._counts[key] == _LONG_LOOP:
            self._has_warned = True
            warn(
                f"jit: a Python loop has run {user_line()} {_LONG_LOOP} times and is being unrolled, which is slow to "
                "compile; wrap the function in wg.autograph to compile the loop as a loop"
            )
