"""What the rewritten code tells the runtime about each control statement.

A *block* is a body of such a statement, rewritten as a nested function. `break`, `continue` and `return`, the *exits*,
cannot jump out of a nested function. So they assign a code to the hidden variable `EXIT`, and the statements after them
run only while that variable is `RUNNING`.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from wengert.transforms.autograph.source import HIDDEN

RUNTIME = HIDDEN + "runtime"  # The variable that holds the module `runtime`.
SITES = HIDDEN + "sites"  # The variable that holds the function's sites.
EXIT = HIDDEN + "exit"
RESULT = HIDDEN + "result"  # The value of a `return` statement.
VALUE = HIDDEN + "value"  # Stands for the value of a block, such as one arm of `a if c else b`, when paths are merged.
TOTAL = HIDDEN + "total"  # The running result of a builtin such as `sum`.
IS_BOUND = HIDDEN + "has "  # The prefix of a flag that says whether a variable has been assigned.

RUNNING, CONTINUE, BREAK, RETURN = range(4)


@dataclass(eq=False)
class Site:
    """A loop, an `if` statement or a conditional expression in the user's code. A *live* variable may be read later.

    Attributes:
        kind: What messages call it, such as "loop".
        file: The path of its file.
        line: Its first line.
        assigned: The variables that its blocks may rebind.
        live_before: The variables that are live when it starts.
        live_after: For each way in which a block may end, such as `RUNNING` or `BREAK`, the variables that are live.
        live_in_step: For a loop, the variables that are live at the start of a step.
        updated: The variables that it rebinds only with operators such as `+=`, which keep a tensor the same object.
        may_continue: Whether it is a loop with a `continue` statement.
        is_tiny: Whether it is a loop over a literal `range` of a few steps, with a short body.
    """

    kind: str
    file: str
    line: int
    assigned: tuple[str, ...] = ()
    live_before: frozenset[str] = frozenset()
    live_after: Mapping[int, frozenset[str]] = field(default_factory=lambda: {RUNNING: frozenset()})
    live_in_step: frozenset[str] = frozenset()
    updated: frozenset[str] = frozenset()
    may_continue: bool = False
    is_tiny: bool = False

    def __str__(self) -> str:
        return f"the {self.kind} at {os.path.basename(self.file)}:{self.line}"

    @cached_property
    def as_branch(self) -> Site:
        """The site of the branch that decides whether an unrolled loop takes another step."""
        return replace(self, kind="exit from the loop")

    @cached_property
    def outputs(self) -> list[str]:
        """The variables whose new values may be read."""
        return [name for name in self.assigned if any(name in live for live in self.live_after.values())]

    @property
    def may_stop_early(self) -> bool:
        return BREAK in self.live_after or RETURN in self.live_after


def describe_variable(name: str) -> str:
    return "the result" if name in (RESULT, VALUE, TOTAL) else f"`{name.removeprefix(IS_BOUND)}`"
