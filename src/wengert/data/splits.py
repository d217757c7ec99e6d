"""Splits after a shuffle, whose parts keep their elements while their order changes from pass to pass.

`take`, `skip` and `shard` note here where they cut the shuffled sequence. Once two of them begin at different places,
the data set is split. The shuffle then repeats the order of its first pass, and permutes it only within each part.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
_REMEDY = "split before shuffle, or shuffle with reshuffle_each_iteration=False"


class Cuts:
    """Where the parts of one sequence begin. A lone part is no split: `take` alone draws a new sample in each pass."""

    def __init__(self) -> None:
        self.starts: frozenset[int] = frozenset()
        self.was_resampled = False  # a part has been read in another order than the first

    def __bool__(self) -> bool:
        return len(self.starts) > 1

    def add(self, start: int, caller: str, is_placed: bool) -> None:
        if len(self.starts) == 1 and start not in self.starts:
            leak = f"{caller}: this split of a shuffled data set would leak, because"
            if not is_placed:
                raise ValueError(f"{leak} a filter or repeat lies between it and the shuffle; {_REMEDY}")
            if self.was_resampled:
                raise ValueError(f"{leak} its other part has been read in more than the first order; {_REMEDY}")
        self.starts |= {start}


class Splits:
    """All the cuts that are made after one shuffle."""

    def __init__(self, ranges: Cuts) -> None:
        self.ranges = ranges  # by `take` and `skip`, as positions in the shuffled sequence
        self.shards: dict[int, Cuts] = {}  # by the period with which the shards alternate
        self.unplaced: dict[int, Cuts] = {}  # after a filter or repeat, by the number of shards, or 1 for ranges

    def __bool__(self) -> bool:
        return bool(self.ranges) or any(self.shards.values())

    def __str__(self) -> str:
        return f"split at {sorted(self.ranges.starts) if self.ranges else []} and in periods of {self._periods()}"

    def _periods(self) -> list[int]:
        return sorted(period for period, cuts in self.shards.items() if cuts)

    def permuted(self, run: Sequence[T], start: int, rng: np.random.Generator) -> Iterator[T]:
        """A run of elements from position `start` on, with each moved to a random place of its own part."""
        positions = np.arange(start, start + len(run))
        parts = [positions % period for period in self._periods()]
        parts += [np.searchsorted(sorted(self.ranges.starts), positions, "right")] if self.ranges else []
        order = np.empty(len(run), np.int64)
        order[np.lexsort([positions, *parts])] = np.lexsort([rng.permutation(len(run)), *parts])
        return map(run.__getitem__, order.tolist())


class Anchor(NamedTuple):
    """Where a stage lies in a shuffled sequence: its element `n` begins at the position `offset + n * unit`."""

    splits: Splits
    offset: int = 0
    unit: int = 1  # 0 where positions do not correspond

    def moved(self, by: int) -> Anchor:
        return self._replace(offset=self.offset + by * self.unit)

    def scaled(self, by: int) -> Anchor:
        return self._replace(unit=self.unit * by)

    def cut_range(self, first: int, caller: str) -> Cuts:
        cuts = self.splits.ranges if self.unit else self.splits.unplaced.setdefault(1, Cuts())
        cuts.add(self.moved(first).offset if self.unit else first, caller, bool(self.unit))
        return cuts

    def cut_shard(self, count: int, index: int) -> Cuts:
        periods = self.splits.shards if self.unit else self.splits.unplaced
        cuts = periods.setdefault(count * (self.unit or 1), Cuts())
        cuts.add(index, "shard", bool(self.unit))
        return cuts
