"""Ops with side effects, and the journal that makes each effect happen only once per call.

When a guard fails partway through a compiled call, the call starts over with another trace. The effects that have
already happened, such as a print, must not happen again, so their results are recorded and replayed.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from wengert.core.op import MultiOp


class EffectJournal:
    """The results of the effects that one call has performed so far, in order.

    Attributes:
        entries: The label and the results of each effect.
        position: The index of the next effect in the current attempt at the call.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[str, list[np.ndarray]]] = []
        self.position = 0

    def replay_or_run(self, label: str, run: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
        """Return the recorded results of the next effect, calling `run` first if no earlier attempt got this far."""
        if self.position == len(self.entries):
            self.entries.append((label, run()))
        recorded_label, results = self.entries[self.position]
        if recorded_label != label:
            raise RuntimeError(
                f"callback: {recorded_label} has changed something that decides which callbacks the compiled function "
                "makes; return that from the callback instead"
            )
        self.position += 1
        return results


class _JournalState(threading.local):
    journal: EffectJournal | None = None


_state = _JournalState()


@contextmanager
def recording_effects(journal: EffectJournal | None) -> Iterator[None]:
    """Record effects in `journal` during the block, replaying it from its start. With None, nothing is recorded."""
    outer_journal = _state.journal
    _state.journal = journal
    if journal is not None:
        journal.position = 0
    try:
        yield
    finally:
        _state.journal = outer_journal


@contextmanager
def replayable_effects() -> Iterator[Callable[[], None]]:
    """Record the block's effects, and yield a function that rewinds the journal to where the block began.

    After rewinding, the block can run the same code again without repeating its effects.
    """
    outer_journal = _state.journal
    _state.journal = outer_journal or EffectJournal()
    try:
        yield partial(setattr, _state.journal, "position", _state.journal.position)
    finally:
        _state.journal = outer_journal


class Effect(MultiOp):
    """An op with a side effect. Compiled code calls back into Python to perform it, on every run."""

    can_fail = has_effects = True

    @property
    def label(self) -> str:
        """The name by which the journal recognizes this effect, and which errors show."""
        raise NotImplementedError

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Perform the side effect, and return the op's results."""
        raise NotImplementedError

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        journal = _state.journal
        return self.perform(args) if journal is None else journal.replay_or_run(self.label, partial(self.perform, args))
