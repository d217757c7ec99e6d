"""The decisions of `autograph` during one trace: which loops and branches Python has to run, and why.

A *statement* here is the key by which `autograph` knows a loop or branch of the user's code.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from wengert.tensors.possible_aliases import AliasConflict

_ALIAS_REASON = "it may leave two names for one tensor, which is then written to; assign a copy, as in `x = y.clone()`"


class ControlPlan:
    """What has been found out about the statements of a function and its callees, over all attempts to trace it.

    Attributes:
        python_only: The statements that must not be staged, each with the reason.
        reasons: For each statement that Python has run, why it was not staged.
        staging: The statements whose blocks are being traced, outermost first.
        failures: By statement and depth in `staging`, how many attempts in a row have failed.
        carry_types: The types that the carry of a loop has reached, by the loop and the types that it started from.
        open_tries: The number of running `try` blocks that have handlers.
        raised: The exception of the latest `raise` statement.
        restarted_for: The statements for which the whole trace has started over.
        warned: The statements that have caused a warning.
    """

    def __init__(self) -> None:
        self.python_only: dict[Hashable, str] = {}
        self.reasons: dict[Hashable, str] = {}
        self.staging: list[Hashable] = []
        self.failures: Counter[Hashable] = Counter()
        self.carry_types: dict[Hashable, object] = {}
        self.open_tries = 0
        self.raised: BaseException | None = None
        self.restarted_for: set[Hashable] = set()
        self.warned: set[Hashable] = set()

    def notes(self) -> tuple[str, ...]:
        """Return the lines for `explain`."""
        return tuple(
            f"{x} {'is unrolled' if str(x).startswith('the loop') else 'runs in Python'}, because {reason}"
            for x, reason in self.reasons.items()
        )

    def note_alias_conflict(self, statement: Hashable) -> None:
        self.python_only[statement] = self.reasons[statement] = _ALIAS_REASON


def alias_conflict_error(conflict: AliasConflict) -> RuntimeError:
    """Return the error for a conflict in a function that cannot run a second time."""
    return RuntimeError(f"autograph: {conflict.statement} cannot be compiled, because {_ALIAS_REASON}")


class _Current(threading.local):
    plan: ControlPlan | None = None


current = _Current()


@contextmanager
def following(plan: ControlPlan) -> Iterator[None]:
    outer, current.plan = current.plan, plan
    try:
        yield
    finally:
        current.plan = outer
