"""Splits after a shuffle, whose parts keep their elements while their order changes from pass to pass.

`take`, `skip` and `shard` note here which positions of the shuffled sequence they pick. Two parts with no position in
common are a split. For each, the shuffle repeats the order of its first pass, and permutes it only within the part.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar
from weakref import WeakSet

import numpy as np

from wengert.utils.source_info import warn

T = TypeVar("T")
_PEEK = 10  # elements, or batches, that a `take` may have and still count as a look at the data


class Interval(NamedTuple):
    """Of positions in a shuffled sequence."""

    start: float = 0
    stop: float = math.inf

    def overlaps(self, other: Interval) -> bool:
        return self.start < other.stop and other.start < self.stop

    def contains(self, other: Interval) -> bool:
        return self.start <= other.start and other.stop <= self.stop

    def intersection(self, other: Interval) -> Interval:
        return Interval(max(self.start, other.start), min(self.stop, other.stop))


WHOLE = Interval()


def _leak(caller: str, is_placed: bool) -> ValueError:
    reason = "its other part has been read in more than the first order"
    return ValueError(
        f"{caller}: this split of a shuffled data set would leak, because "
        f"{reason if is_placed else 'a filter or repeat lies between it and the shuffle'}; "
        "split before shuffle, or shuffle with reshuffle_each_iteration=False"
    )


class Range:
    """What `take` or `skip` picks. The record outlives their data sets, since a loop may build those anew each time."""

    def __init__(self, positions: Interval) -> None:
        self.positions = positions
        self.pool = WHOLE  # the positions in the first order from which a later pass draws its elements
        self.reach = positions  # those from which the passes so far have drawn
        self.passes, self.is_short, self.skips_batches = 0, False, False
        self.stages: WeakSet[object] = WeakSet()

    def note_pass(self, is_first_order: bool) -> None:
        self.passes += 1
        if not is_first_order:
            self.reach = self.pool

    def is_split_from(self, new: Interval) -> bool:
        """Whether this range and a new one make a split. A peek or a resumed epoch that has been dropped makes none."""
        if self.positions.overlaps(new):
            return False
        start, stop = self.positions
        is_peek = self.is_short and stop - start < new.start - stop
        is_resumed_epoch = self.skips_batches and self.passes == 1 and self.reach.start < start != new.stop
        return bool(self.stages) or not (self.passes == 0 or is_peek or is_resumed_epoch)


class Ranges:
    """The ranges of one shuffle. Shuffles with equal `settings` and `contents()` have the same orders."""

    def __init__(self, settings: Hashable = None, contents: Callable[[], object] = object) -> None:
        self.settings, self.contents = settings, contents
        self.ranges: dict[Interval, Range] = {}

    def _counterparts(self, new: Interval) -> list[Range]:
        found = [x for x in self.ranges.values() if x.is_split_from(new)]
        for other in [x for x in _in_use if x.settings == self.settings and x is not self]:
            # A range that this shuffle has too belongs to an earlier construction of the same split.
            theirs = [x for x in other.ranges.values() if x.positions not in self.ranges and x.is_split_from(new)]
            found += theirs if theirs and other.contents() == self.contents() else []
        return found

    def add(self, positions: Interval, caller: str, is_placed: bool) -> Range:
        counterparts = self._counterparts(positions)
        if any(not is_placed or x.reach.overlaps(positions) for x in counterparts):
            raise _leak(caller, is_placed)
        if not counterparts and any(x.passes and not x.positions.overlaps(positions) for x in self.ranges.values()):
            warn(
                f"{caller}: an earlier take or skip of this shuffle counts as a peek or a resumed epoch, so later "
                "passes may repeat its elements; if it was held out, make both parts before reading either"
            )
        new = self.ranges.setdefault(positions, Range(positions))
        for other in counterparts:
            earlier, later = (new, other) if positions < other.positions else (other, new)
            earlier.pool = earlier.pool.intersection(Interval(0, later.positions.start))
            later.pool = later.pool.intersection(Interval(earlier.pool.stop))
        for outer in self.ranges.values():
            if outer.positions.contains(positions):
                new.pool = new.pool.intersection(outer.pool)
        new.reach = new.reach.intersection(new.pool)  # what earlier peeks have seen is no part of the split
        if is_placed:
            _in_use.add(self)
        return new


_in_use: WeakSet[Ranges] = WeakSet()


class Shards:
    """The shards that alternate with one period. A lone shard is no split, and draws a new sample in each pass."""

    def __init__(self) -> None:
        self.indices: set[int] = set()
        self.was_resampled = False

    def note_pass(self, is_first_order: bool) -> None:
        self.was_resampled |= not is_first_order

    def add(self, index: int, is_placed: bool) -> None:
        if len(self.indices) == 1 and index not in self.indices and (self.was_resampled or not is_placed):
            raise _leak("shard", is_placed)
        self.indices.add(index)


def permuted(
    run: Sequence[T], start: int, pool: Interval, periods: Sequence[int], rng: np.random.Generator
) -> Iterator[T]:
    """A run of elements from position `start` on, each moved at random within its shard and its side of `pool`."""
    positions = np.arange(start, start + len(run))
    parts = [*[positions % period for period in periods], np.searchsorted(pool, positions, "right")]
    order = np.empty(len(run), np.int64)
    order[np.lexsort([positions, *parts])] = np.lexsort([rng.permutation(len(run)), *parts])
    return map(run.__getitem__, order.tolist())


class Anchor(NamedTuple):
    """Where a stage lies in a shuffled sequence: its element `n` begins at the position `extent.start + n * unit`."""

    ranges: Ranges
    shards: dict[int, Shards]  # keyed by the number of positions after which the shards repeat
    unplaced: Anchor | None = None  # for the stages behind a filter or repeat, whose positions do not correspond
    extent: Interval = WHOLE
    unit: int = 1

    @property
    def periods(self) -> list[int]:
        """Of the shards that make a split."""
        return sorted(period for period, shards in self.shards.items() if len(shards.indices) > 1)

    def scaled(self, by: int) -> Anchor:
        return self._replace(unit=self.unit * by)

    def lost(self) -> Anchor:
        return self.unplaced or self

    def window(self, first: int, stop: int | None) -> Anchor:
        start = self.extent.start
        picked = Interval(start + first * self.unit, math.inf if stop is None else start + stop * self.unit)
        return self._replace(extent=self.extent.intersection(picked))

    def add_range(self, stage: object, is_skip: bool) -> Range:
        added = self.ranges.add(self.extent, "skip" if is_skip else "take", self.unplaced is not None)
        added.stages.add(stage)
        added.is_short = self.extent.stop - self.extent.start <= _PEEK * self.unit
        added.skips_batches = is_skip and self.unit > 1
        return added

    def add_shard(self, count: int, index: int) -> Shards:
        shards = self.shards.setdefault(count * self.unit, Shards())
        shards.add(index, self.unplaced is not None)
        return shards
