"""Operations that act outside the program, and the journal by which they do so only once a call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from wengert.core.op import MultiOp


class Journal:
    """What the effects of one call have given. A call that starts over, on another path, does not repeat them."""

    def __init__(self) -> None:
        self.entries: list[tuple[str, list[np.ndarray]]] = []
        self.position = 0

    def recall(self, label: str, run: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
        if self.position == len(self.entries):
            self.entries.append((label, run()))
        earlier, results = self.entries[self.position]
        if earlier != label:
            raise RuntimeError(
                f"callback: {earlier} has changed something that decides which callbacks the compiled function makes; "
                "return that from the callback instead"
            )
        self.position += 1
        return results


class _Current(threading.local):
    journal: Journal | None = None


_current = _Current()


@contextmanager
def attempt(journal: Journal | None) -> Iterator[None]:
    """Read `journal` from its start."""
    before, _current.journal = _current.journal, journal
    if journal is not None:
        journal.position = 0
    try:
        yield
    finally:
        _current.journal = before


@contextmanager
def repeatable() -> Iterator[Callable[[], None]]:
    """Gives a function that rewinds the journal, so that the block can run something again without its effects."""
    before, _current.journal = _current.journal, _current.journal or Journal()
    try:
        yield partial(setattr, _current.journal, "position", _current.journal.position)
    finally:
        _current.journal = before


class Effect(MultiOp):
    """Compiled code leaves it to Python, on every run."""

    can_fail = has_effects = True

    @property
    def label(self) -> str:
        raise NotImplementedError

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        raise NotImplementedError

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        journal = _current.journal
        return self.perform(args) if journal is None else journal.recall(self.label, partial(self.perform, args))
