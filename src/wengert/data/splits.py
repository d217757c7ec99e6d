"""Keeps a train/test split from leaking when it is made after a shuffle.

The problem:

    shuffled = data.shuffle()
    train, test = shuffled.take(800), shuffled.skip(800)

If the shuffle simply had a new order in each epoch, as in `tf.data`, test elements would move into `train`. But a
`shuffled.take(800)` with no counterpart is meant to be a new sample in each epoch, so the order cannot just be frozen.

The solution: `take`, `skip` and `shard` record here which positions of the shuffled sequence they select. Two
selections with no position in common are the parts of a split. Each part gets a *pool*: the positions of the shuffle's
*first order*, its order in the first epoch, that belong to the part: here 0 to 800 and 800 to the end. In later epochs
the shuffle replays its first order, and permutes the elements only within the pool. Suppose that `train` is read for
two epochs before `test` is created. The second epoch has then drawn from all positions, so the leak has happened, and
creating `test` raises an error.

A *stage* is one step of a dataset's pipeline, such as a `take`. A *range* is the interval of positions that a `take` or
`skip` selects.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar
from weakref import WeakSet

import numpy as np

from wengert.utils.source_info import warn

T = TypeVar("T")
_MAX_PEEK = 10  # A `take` of at most this many elements or batches may be a *peek*: a look at the data, not a split.


class Interval(NamedTuple):
    """The positions from `start` up to, but not including, `stop` in a shuffled sequence."""

    start: float = 0
    stop: float = math.inf

    def overlaps(self, other: Interval) -> bool:
        return self.start < other.stop and other.start < self.stop

    def contains(self, other: Interval) -> bool:
        return self.start <= other.start and other.stop <= self.stop

    def intersection(self, other: Interval) -> Interval:
        return Interval(max(self.start, other.start), min(self.stop, other.stop))


ALL_POSITIONS = Interval()


def _leak_error(caller: str, is_exact: bool) -> ValueError:
    if is_exact:
        reason = "its other part has been read after a reshuffle, which mixed the two parts"
    else:
        reason = "a filter or repeat lies between it and the shuffle"
    return ValueError(
        f"{caller}: this split of a shuffled dataset would leak, because {reason}; "
        "split before shuffle, or shuffle with reshuffle_each_iteration=False"
    )


class RangeRecord:
    """The positions that a `take` or `skip` selects, and how they have been read.

    The record outlives its stages, because `test = list(shuffled.skip(800))` holds data out but drops the dataset.

    Attributes:
        positions: The selected positions.
        pool: The positions of the first order from which later epochs may draw.
        drawn_from: The positions of the first order from which the epochs so far may have drawn.
        epochs: The number of times that the range has been read.
        is_short: Whether the range has few enough elements or batches to be a peek.
        skips_batches: Whether the range is a `skip` after `batch` or `shard`.
        live_stages: The stages that select this range and still exist.
    """

    def __init__(self, positions: Interval) -> None:
        self.positions = positions
        self.pool = ALL_POSITIONS
        self.drawn_from = positions
        self.epochs = 0
        self.is_short = False
        self.skips_batches = False
        self.live_stages: WeakSet[object] = WeakSet()

    def note_epoch(self, is_first_order: bool) -> None:
        self.epochs += 1
        if not is_first_order:
            self.drawn_from = self.pool

    def forms_split_with(self, new: Interval) -> bool:
        """Return whether this range and a new range are two parts of a split."""
        if self.positions.overlaps(new):
            return False
        if self.live_stages:
            return True
        # The dataset has been dropped. If it was read, its elements may have been kept as a test set.
        return self.epochs > 0 and not self._looks_like_peek(new) and not self._looks_like_resumed_epoch(new)

    def _looks_like_peek(self, new: Interval) -> bool:
        """Recognize `print(list(batches.take(1)))`, followed by a distant range such as `batches.skip(20)`."""
        start, stop = self.positions
        gap = new.start - stop
        return self.is_short and stop - start < gap

    def _looks_like_resumed_epoch(self, new: Interval) -> bool:
        """Recognize `batches.skip(21)`, read once to finish an epoch, followed by a range such as `batches.take(20)`.

        The two parts of a real split would be adjacent, and the first part would have been read in the first order.
        """
        start = self.positions.start
        was_reshuffled = self.drawn_from.start < start
        return self.skips_batches and self.epochs == 1 and was_reshuffled and start != new.stop


class RangeRegistry:
    """The ranges that have been selected from one shuffle.

    A split may also take its parts from two identical pipelines, as in `load().shuffle(seed=0).take(800)` and
    `load().shuffle(seed=0).skip(800)`. Pipelines are identical if `pipeline_key` and `describe_data()` are equal.
    """

    def __init__(self, pipeline_key: Hashable = None, describe_data: Callable[[], object] = object) -> None:
        self.pipeline_key = pipeline_key
        self.describe_data = describe_data
        self.records: dict[Interval, RangeRecord] = {}

    def add(self, positions: Interval, caller: str, is_exact: bool) -> RangeRecord:
        """Record a range, and narrow the pools if it completes a split. Raise if that split would leak.

        `is_exact` is False after a `filter` or `repeat`, where `positions` are not the true positions in the shuffle.
        """
        other_parts = self._other_parts(positions)
        if any(not is_exact or part.drawn_from.overlaps(positions) for part in other_parts):
            raise _leak_error(caller, is_exact)
        has_read_disjoint_range = any(x.epochs and not x.positions.overlaps(positions) for x in self.records.values())
        if has_read_disjoint_range and not other_parts:
            warn(
                f"{caller}: an earlier take or skip of this shuffle counts as a peek or a resumed epoch, so later "
                "passes may repeat its elements; if it was held out, make both parts before reading either"
            )
        record = self.records.setdefault(positions, RangeRecord(positions))
        for part in other_parts:
            # Any positions between the two parts go to the pool of the earlier part.
            earlier, later = (record, part) if positions < part.positions else (part, record)
            earlier.pool = earlier.pool.intersection(Interval(stop=later.positions.start))
            later.pool = later.pool.intersection(Interval(start=earlier.pool.stop))
        for enclosing in self.records.values():
            if enclosing.positions.contains(positions):  # `train.take(100)` must stay within `train`.
                record.pool = record.pool.intersection(enclosing.pool)
        # Any reads of this range before it became part of a split count as peeks, and not as a leak.
        record.drawn_from = record.drawn_from.intersection(record.pool)
        if is_exact:
            _live_registries.add(self)
        return record

    def _other_parts(self, new: Interval) -> list[RangeRecord]:
        """Return the ranges of this pipeline, and of identical pipelines, that form a split with `new`."""
        parts = [record for record in self.records.values() if record.forms_split_with(new)]
        similar = [other for other in _live_registries if other.pipeline_key == self.pipeline_key and other is not self]
        for other in similar:
            # Skip the ranges that this pipeline has too: the other pipeline is then an earlier copy of the same split.
            candidates = [x for x in other.records.values() if x.positions not in self.records]
            candidates = [x for x in candidates if x.forms_split_with(new)]
            if candidates and other.describe_data() == self.describe_data():  # This may read all the data.
                parts += candidates
        return parts


_live_registries: WeakSet[RangeRegistry] = WeakSet()


class ShardRecord:
    """The shards that were selected from a shuffle with the same *period*: the step between a shard's positions.

    `shuffled.shard(2, 0)` and `shuffled.shard(2, 1)` are a split. Either one alone draws a new sample in each epoch.
    """

    def __init__(self) -> None:
        self.indices: set[int] = set()
        self.was_reshuffled = False

    def note_epoch(self, is_first_order: bool) -> None:
        self.was_reshuffled |= not is_first_order

    def add(self, index: int, is_exact: bool) -> None:
        """Record a shard. Raise if it completes a split that would leak."""
        completes_split = len(self.indices) == 1 and index not in self.indices
        if completes_split and (self.was_reshuffled or not is_exact):
            raise _leak_error("shard", is_exact)
        self.indices.add(index)


class PositionMap(NamedTuple):
    """Maps the elements of a stage to positions in the shuffle upstream.

    Element `n` starts at position `extent.start + n * stride`. After `shuffled.batch(32).skip(2)`, for example,
    `extent.start` is 64 and `stride` is 32.

    After a `filter` or `repeat`, the positions cannot be computed, and the map is inexact. An inexact map has separate
    records, which serve only to detect a split and to refuse it.

    Attributes:
        ranges: The shuffle's records of `take` and `skip`.
        shards: The shuffle's records of `shard`, keyed by period: the number of positions after which a shard recurs.
        inexact_map: The map for stages after a `filter` or `repeat`, or None if this map is itself inexact.
    """

    ranges: RangeRegistry
    shards: dict[int, ShardRecord]
    inexact_map: PositionMap | None = None
    extent: Interval = ALL_POSITIONS
    stride: int = 1

    @staticmethod
    def for_shuffle(pipeline_key: Hashable, describe_data: Callable[[], object]) -> PositionMap:
        """Return the map of a shuffle itself, with empty records."""
        return PositionMap(RangeRegistry(pipeline_key, describe_data), {}, PositionMap(RangeRegistry(), {}))

    @property
    def is_exact(self) -> bool:
        return self.inexact_map is not None

    @property
    def split_periods(self) -> list[int]:
        """The periods of which more than one shard has been selected."""
        return sorted(period for period, record in self.shards.items() if len(record.indices) > 1)

    def grouped(self, size: int) -> PositionMap:
        """Return the map of a stage that yields one element for every `size` elements of this stage."""
        return self._replace(stride=self.stride * size)

    def sliced(self, first: int, stop: int | None) -> PositionMap:
        """Return the map of the elements `[first:stop]`."""
        start = self.extent.start
        selected = Interval(start + first * self.stride, math.inf if stop is None else start + stop * self.stride)
        return self._replace(extent=self.extent.intersection(selected))

    def made_inexact(self) -> PositionMap:
        return self.inexact_map or self

    def record_range(self, stage: object, is_skip: bool) -> RangeRecord:
        """Record that `stage`, a `take` or `skip`, selects this map's extent."""
        record = self.ranges.add(self.extent, "skip" if is_skip else "take", self.is_exact)
        record.live_stages.add(stage)
        record.is_short = self.extent.stop - self.extent.start <= _MAX_PEEK * self.stride
        record.skips_batches = is_skip and self.stride > 1
        return record

    def record_shard(self, num_shards: int, index: int) -> ShardRecord:
        record = self.shards.setdefault(num_shards * self.stride, ShardRecord())
        record.add(index, self.is_exact)
        return record


def permute_within_parts(
    elements: Sequence[T], start: int, pool: Interval, periods: Sequence[int], rng: np.random.Generator
) -> Iterator[T]:
    """Permute `elements`, which have the positions from `start` on, so that each stays in its part of the split.

    Two positions are in the same part if they are equal modulo each of `periods`, and both lie before, inside or after
    `pool`.
    """
    positions = np.arange(start, start + len(elements))
    part_labels = [positions % period for period in periods]
    part_labels.append(np.searchsorted(pool, positions, "right"))
    # Both sorts group the indices by part. Within a part, `destinations` is in order, and `sources` is random.
    destinations = np.lexsort([positions, *part_labels])
    sources = np.lexsort([rng.permutation(len(elements)), *part_labels])
    permutation = np.empty(len(elements), np.int64)
    permutation[destinations] = sources
    return map(elements.__getitem__, permutation.tolist())
