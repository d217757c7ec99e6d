"""Ranges of positions whose start or length may be symbolic, which Python's `range` cannot hold."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from wengert.core.sizes.numbers import Size, resolve


class SymbolicRange(NamedTuple):
    """The positions `start`, `start + step` and so on, of which there are `length`."""

    start: int
    length: int
    step: int

    @property
    def stop(self) -> int:
        return self.start + self.length * self.step


Positions: TypeAlias = range | SymbolicRange


def positions(start: int, length: int, step: int = 1) -> Positions:
    """Return `length` positions from `start` on, as a `range` unless a number is symbolic."""
    if type(start) is Size or type(length) is Size:
        start, length = resolve(start), resolve(length)
        if type(start) is Size or type(length) is Size:
            return SymbolicRange(start, length, step if type(length) is Size or length > 1 else 1)
    if length > 1:
        return range(start, start + length * step, step)
    return range(start, start + 1) if length == 1 else range(0)


def between(start: int, stop: int) -> Positions:
    """Like `range(start, stop)`, for `start <= stop`."""
    return positions(start, stop - start) if type(start) is Size or type(stop) is Size else range(start, stop)


def length_of(part: Positions) -> int:
    return len(part) if isinstance(part, range) else part.length


def subrange(part: Positions, selected: Positions) -> Positions:
    """Return the positions of `part` at the indices in `selected`."""
    return positions(part.start + selected.start * part.step, length_of(selected), part.step * selected.step)


def slice_positions(start: int | None, stop: int | None, step: int, size: int) -> Positions:
    """Return the positions that a slice takes from an axis of `size`. Clamping a symbolic bound adds a guard."""
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def clamp(bound: int) -> int:
        if bound < 0:
            return first if bound + size < first else bound + size
        return last if bound > last else bound

    start = (first if step > 0 else last) if start is None else clamp(start)
    stop = (last if step > 0 else first) if stop is None else clamp(stop)
    return positions(start, count_steps(start, stop, step), step)


def count_steps(start: int, stop: int, step: int) -> int:
    """Return `len(range(start, stop, step))`. With a symbolic bound, the range's direction is guarded."""
    distance = stop - start if step > 0 else start - stop
    return 0 if distance < 0 else (distance + abs(step) - 1) // abs(step)
