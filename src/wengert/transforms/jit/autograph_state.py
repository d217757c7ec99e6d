"""The decisions of `autograph` during one trace: which loops and branches Python has to run, and why.

A *statement* here is the key by which `autograph` knows a loop or branch of the user's code. Its `str` is a name such
as "the loop at model.py:12". A *check* is a run-time test in the compiled program, such as a bounds check.
"""

from __future__ import annotations

import re
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CellType
from typing import NamedTuple

import numpy as np

from wengert.ops.gathering import BoundsCheck
from wengert.tensors.possible_aliases import AliasConflict
from wengert.utils.source_info import SourceLocation, user_location

Converter = Callable[[Callable[..., object]], Callable[..., object]]
# The class of a run-time error with a pattern for its message, and the lines whose checks may raise that error.
CheckLines = Mapping[tuple[type[Exception], str], Mapping[SourceLocation, None]]

_ALIAS_REASON = "it may leave two names for one tensor, which is then written to; assign a copy, as in `x = y.clone()`"
_MAX_NAMED_LINES = 4


class Promotion(NamedTuple):
    """A result of the staged `statement`: a tensor that on some paths stands for one of the Python `numbers`."""

    tensor: object
    numbers: Sequence[object]
    statement: Hashable


class PromotionConflict(AliasConflict):
    """A signal to trace again without staging a statement, because promoting a Python number changed a result."""

    reason = "it would change the type of a Python number, and so a later result; give the variable one type throughout"


def _reason_for(conflict: AliasConflict) -> str:
    return conflict.reason if isinstance(conflict, PromotionConflict) else _ALIAS_REASON


class ControlReport(NamedTuple):
    """The part of a `AutographState` that a cache entry keeps.

    Attributes:
        notes: For `explain`, a line about each statement that Python has run.
        has_staged: Whether any statement has been staged.
        check_lines: Where the checks in staged statements come from.
    """

    notes: tuple[str, ...]
    has_staged: bool
    check_lines: CheckLines

    def locate(self, error: BaseException) -> str | None:
        """Return a note that names the user's lines whose compiled checks may have raised `error`."""
        matches = [
            x
            for (cls, pattern), x in self.check_lines.items()
            if type(error) is cls and re.fullmatch(pattern, str(error))
        ]
        places = list(dict.fromkeys(line.message_suffix() for lines in matches for line in lines))
        return "The compiled code failed" + "\nor".join(places[:_MAX_NAMED_LINES]) if places else None


class AutographState:
    """The facts about the statements of a function and its callees, collected over all attempts to trace it.

    Attributes:
        unrolling_reason: If it is set, no statement is staged, for this reason.
        roots: The functions that were given to `autograph`.
        python_only: The statements that must not be staged, each with the reason.
        reasons: For each statement that Python has run, why it was not staged.
        restarted_for: The statements for which the whole trace has started over.
        staging: The statements whose blocks are being traced, outermost first.
        has_staged: Whether any statement has been staged.
        failures: By statement and circumstances, how many staging attempts in a row have failed, and the last reason.
        python_steps: By loop, the number of steps that have been unrolled.
        carry_types: The types at the fixed point of a loop's carry, by the loop and the carry's initial types.
        array_copies: By the id of a NumPy array that has a traced index, the constant that stands for it.
        possible_numbers: By its id, each tensor that stands for a number on some paths, and the statement that made it.
        promotions: By its id, each tensor that stands for a constant of another type on some paths.
        tested_variables: The variables in the conditions of the running `while` loops.
        open_tries: The number of running `try` and `with` blocks that may catch errors.
        managers: For each context manager that is being entered, whether it may catch errors.
        raised: The exception of the latest `raise` statement.
    """

    def __init__(self, unrolling_reason: str | None = None) -> None:
        self.unrolling_reason = unrolling_reason
        self.roots: list[object] = []
        self.python_only: dict[Hashable, str] = {}
        self.reasons: dict[Hashable, str] = {}
        self.restarted_for: set[Hashable] = set()
        self.staging: list[Hashable] = []
        self.has_staged = False
        self.failures: dict[Hashable, tuple[int, str | None]] = {}
        self.python_steps: Counter[Hashable] = Counter()
        self.carry_types: dict[Hashable, Mapping[str, object]] = {}
        self.array_copies: dict[int, np.ndarray] = {}
        self.possible_numbers: dict[int, tuple[object, Hashable]] = {}
        self.promotions: dict[int, Promotion] = {}
        self.tested_variables: Sequence[CellType] = ()
        self.open_tries = 0
        self.managers: list[bool] = []
        self.raised: object = None
        self._check_lines: dict[tuple[type[Exception], str], dict[SourceLocation, None]] = {}

    def note_alias_conflict(self, conflict: AliasConflict) -> None:
        self.python_only[conflict.statement] = self.reasons[conflict.statement] = _reason_for(conflict)

    def note_check(self, check: BoundsCheck) -> None:
        details = [str(x) if type(x) in (int, str) else "\0" for x in check.details]
        pattern = re.escape(check.message.format("\0", *details)).replace("\0", ".*")
        location = user_location("")._replace(public_function="")
        self._check_lines.setdefault((check.error, pattern), {})[location] = None

    def report(self) -> ControlReport:
        verbs = {x: "is unrolled" if str(x).startswith("the loop") else "runs in Python" for x in self.reasons}
        notes = tuple(f"{x} {verbs[x]}, because {reason}" for x, reason in self.reasons.items())
        return ControlReport(notes, self.has_staged, self._check_lines)


def alias_conflict_error(conflict: AliasConflict) -> RuntimeError:
    """Return the error for a conflict in a function that cannot run a second time."""
    return RuntimeError(f"autograph: {conflict.statement} cannot be compiled, because {_reason_for(conflict)}")


class _Current(threading.local):
    state: AutographState | None = None
    converter: Converter | None = None  # While converted code runs, this converts the methods that wengert calls.


current = _Current()


@contextmanager
def using_state(state: AutographState, converter: Converter | None = None) -> Iterator[None]:
    outer = current.state, current.converter
    current.state, current.converter = state, converter
    try:
        yield
    finally:
        current.state, current.converter = outer


def current_state() -> AutographState:
    """Return the state of the running trace. Converted code that has outlived its trace gets a blank one."""
    return current.state or AutographState()
