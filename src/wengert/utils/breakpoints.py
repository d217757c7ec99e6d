"""Calls functions just before chosen instructions of Python code run in this thread, as a debugger would."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

from wengert.utils import bytecode

TraceFunction = Callable[[FrameType, str, object], "TraceFunction | None"]


class Breakpoints:
    def __init__(self) -> None:
        self.are_possible = sys.gettrace() is None  # Python has one hook, which a debugger or an outer trace may hold
        self.were_lost = False  # a debugger took the hook while they were active
        self._actions: dict[CodeType, dict[int, Callable[[FrameType], None]]] = {}

    def add(self, code: CodeType, index: int, action: Callable[[FrameType], None]) -> None:
        """`index` is a position among `bytecode.instructions(code)`."""
        self._actions.setdefault(code, {})[index] = action

    @contextmanager
    def active(self) -> Iterator[None]:
        """They serve one block, and are then dropped."""
        if not self._actions:
            yield
            return
        sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no such events unless some frame has asked first
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            self.were_lost = sys.gettrace() != self._on_call
            if not self.were_lost:
                sys.settrace(None)
            self._actions = {}

    def _on_call(self, frame: FrameType, event: str, argument: object) -> TraceFunction | None:
        if frame.f_code not in self._actions:
            return None
        frame.f_trace = self._on_instruction  # Python 3.13 heeds the next line only in a frame that is traced
        frame.f_trace_opcodes = True
        return self._on_instruction

    def _on_instruction(self, frame: FrameType, event: str, argument: object) -> TraceFunction:
        if event == "opcode" and (action := self._actions.get(frame.f_code, {}).get(bytecode.running_index(frame))):
            action(frame)
        return self._on_instruction
