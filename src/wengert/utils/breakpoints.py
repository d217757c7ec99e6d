"""Calls functions just before chosen instructions of Python code run in this thread, as a debugger would."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

from wengert.utils import bytecode

TraceFunction = Callable[[FrameType, str, object], "TraceFunction | None"]


class Breakpoints:
    """A set of breakpoints, each with an action, that is implemented with `sys.settrace`.

    Attributes:
        are_possible: Whether the trace function is free. Python has only one in each thread, and a debugger or an
            enclosing `Breakpoints` may be using it.
        were_lost: Whether a debugger replaced the trace function while these breakpoints were active.
    """

    def __init__(self) -> None:
        self.are_possible = sys.gettrace() is None
        self.were_lost = False
        self._actions: dict[CodeType, dict[int, Callable[[FrameType], None]]] = {}

    def add(self, code: CodeType, index: int, action: Callable[[FrameType], None]) -> None:
        """Call `action` with the stack frame just before `bytecode.instructions(code)[index]` runs."""
        self._actions.setdefault(code, {})[index] = action

    @contextmanager
    def active(self) -> Iterator[None]:
        """Enable the breakpoints for the block, and remove them at its end."""
        if not self._actions:
            yield
            return
        # Python 3.12 sends no opcode events unless some frame has asked for them before `settrace` is called.
        sys._getframe().f_trace_opcodes = True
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
        frame.f_trace = self._on_instruction  # Python 3.13 ignores `f_trace_opcodes` unless this is set first.
        frame.f_trace_opcodes = True
        return self._on_instruction

    def _on_instruction(self, frame: FrameType, event: str, argument: object) -> TraceFunction:
        if event == "opcode":
            action = self._actions.get(frame.f_code, {}).get(bytecode.running_index(frame))
            if action is not None:
                action(frame)
        return self._on_instruction
