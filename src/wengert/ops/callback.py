"""A call of the user's Python code as an operation, which a program makes on every run."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from wengert.core.dtypes import is_inexact
from wengert.core.op import Cotangent, MultiOp, Pullback
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import as_batches, broadcast
from wengert.ops.cotangents import dense
from wengert.ops.elementwise import not_equal
from wengert.ops.gathering import checked
from wengert.ops.pointwise import cast
from wengert.ops.reductions import any_true

_NO_DERIVATIVE = (
    "callback: the function has no derivative; give it one with wg.custom_vjp or wg.custom_jvp, or detach() its "
    "arguments"
)


class Journal:
    """What the callbacks of one call have returned. A call that starts over, on another path, does not repeat them."""

    def __init__(self) -> None:
        self.entries: list[list[np.ndarray]] = []
        self.position = 0

    def recall(self, run: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
        if self.position == len(self.entries):
            self.entries.append(run())
        self.position += 1
        return self.entries[self.position - 1]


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


class Callback(MultiOp):
    """Calls `function` for each element of its first argument that is True, on the same element of the others.

    That argument is one bool, or has the axes of a batch. It is the first result too, so that there always is one.
    """

    checks = effects = True

    def __init__(self, function: Callable[[list[np.ndarray]], list[np.ndarray]], types: Sequence[ArrayType]) -> None:
        self.function, self.types = function, types

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [args[0], *[ArrayType(args[0].shape + shape, dtype) for shape, dtype in self.types]]

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        def run() -> list[np.ndarray]:
            active, *inputs = args
            results = [np.zeros(active.shape + shape, dtype) for shape, dtype in self.types]
            with attempt(None):
                for lane in filter(active.__getitem__, np.ndindex(active.shape)):
                    for result, part in zip(results, self.function([np.array(x[lane]) for x in inputs]), strict=True):
                        result[lane] = part
            return [active.copy(), *results]

        return run() if _current.journal is None else _current.journal.recall(run)

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        results = self(*as_batches(args, batched))
        return results, [True] * len(results)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        if any(is_inexact(dtype) for _, dtype in self.types):
            raise TypeError(_NO_DERIVATIVE)
        return self(*args), [None] * (1 + len(self.types))

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        """Programs derive backward passes that may never run, so this one fails when it gets anything but zeros."""
        results = self(*args)

        def pullback(seeds: Sequence[Cotangent | None], _: Sequence[bool]) -> list[Cotangent | None]:
            reaches: Value = np.array(False)
            for seed in seeds:
                reaches = reaches if seed is None else reaches | any_true(not_equal(dense(seed), 0), None, False)
            zero = checked(reaches, 0, 0, TypeError, _NO_DERIVATIVE)
            return [broadcast(cast(zero, x.dtype), x.shape) if on else None for x, on in zip(args, wanted, strict=True)]

        return results, [is_inexact(y.dtype) for y in results], pullback
