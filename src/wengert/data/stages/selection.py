"""The transformations that select elements by their position: `take`, `skip` and `shard`.

A dataset is a chain of *stages*, each of which reads from the stage upstream of it. An `Epoch` holds the seeds of one
pass over the data, and the options that later stages set. `elements(epoch, start)` iterates over that pass from
position `start` on.

After a shuffle, two selections with no position in common are the parts of a train/test *split*, and must not trade
elements in later epochs. So each selection files a `split_record` in the shuffle's `position_map`. A part's *pool* is
its range of positions in the *first order*, the shuffle's order in its first epoch. A *rank* is one process of a
distributed job.
"""

from __future__ import annotations

import itertools

from wengert.core.world import job
from wengert.data.splits import ALL_POSITIONS, Interval, RangeRecord, ShardRecord
from wengert.data.stages.base import Elements, Epoch, Stage, in_groups
from wengert.data.stages.shuffle import ShuffleStage, is_in_first_order


class SelectionStage(Stage):
    """A stage that selects elements by position. After a shuffle, it may be one part of a split (see `splits.py`)."""

    split_record: RangeRecord | ShardRecord | None = None

    def read_input(self, epoch: Epoch, start: int) -> Elements:
        """Iterate over the input from `start` on, and note in the split record that this part has been read."""
        if self.split_record is not None:
            self.split_record.note_epoch(is_in_first_order(self, epoch))
        return self.input.elements(epoch, start)


class SliceStage(SelectionStage):
    """The elements `input[first:stop]`. It implements both `take` and `skip`."""

    def __init__(self, input: Stage, first: int, stop: int | None) -> None:
        super().__init__(input)
        self.first = first
        self.stop = stop
        available = stop if input.is_endless else input.length
        self.length = None if available is None else len(range(available)[first:stop])
        self.is_endless = input.is_endless and stop is None
        if input.position_map is not None and (first, stop) != (0, None):
            self.position_map = input.position_map.sliced(first, stop)
            self.split_record = self.position_map.record_range(self, is_skip=stop is None)

    @property
    def pool(self) -> Interval:
        """The positions in the shuffle's first order from which this stage may draw its elements."""
        return self.split_record.pool if isinstance(self.split_record, RangeRecord) else ALL_POSITIONS

    def position_settings(self) -> tuple[object, ...]:
        return "window", self.first, self.stop  # Checkpoints depend on this exact name.

    def alignment_settings(self) -> tuple[object, ...]:
        return ("skip", self.first) if self.first else ()

    def elements(self, epoch: Epoch, start: int) -> Elements:
        epoch = epoch._replace(pool=epoch.pool.intersection(self.pool))
        input_start = self.first + start
        count = None if self.stop is None else max(self.stop - input_start, 0)
        return itertools.islice(self.read_input(epoch, input_start), count)


class ShardStage(SelectionStage):
    """Element `index` of each group of `num_shards` consecutive elements.

    Attributes:
        drop_remainder: Whether an incomplete last group is dropped, so that all shards are equally long.
        location: The source location of the user's call to `shard` in a job of several ranks, and otherwise "". The
            ranks use it to tell which of their shards correspond.
    """

    def __init__(self, input: Stage, num_shards: int, index: int, drop_remainder: bool, location: str) -> None:
        super().__init__(input)
        self.num_shards = num_shards
        self.index = index
        self.drop_remainder = drop_remainder
        self.location = location
        self.length = self.output_length(input.length)
        if input.position_map is not None and num_shards > 1:
            self.split_record = input.position_map.record_shard(num_shards, index)
            self.position_map = input.position_map.grouped(num_shards)

    def position_settings(self) -> tuple[object, ...]:
        # The index is left out, because all ranks restore the checkpoint that rank 0 wrote.
        return ("shard", self.num_shards, self.drop_remainder) if self.num_shards > 1 else ()

    def alignment_settings(self) -> tuple[object, ...]:
        return ("shard", self.num_shards, self.index) if self.num_shards > 1 else ()

    @property
    def spans_job(self) -> bool:
        """Whether there is one shard for each rank of the job. If not, each host may well have its own data."""
        return bool(self.location) and self.num_shards == job.world.size

    def describe_input(self, epoch: Epoch) -> str:
        """Return a description of the input's order and data. If ranks differ in it, their shards overlap."""
        parts = [shuffle.describe_order(epoch) for shuffle in self.find_all(ShuffleStage)]
        for stage in self.find_all(SliceStage):
            if stage.pool != ALL_POSITIONS:
                parts.append(f"split from {stage.pool.start} to {stage.pool.stop}")
        data = self.root.describe_data() if self.spans_job else ""
        if data:
            parts.append(f"{data} (every rank must load the same data, in the same order)")
        return ", ".join(parts)

    def output_length(self, input_length: int | None) -> int | None:
        if input_length is None:
            return None
        if self.drop_remainder:
            return input_length // self.num_shards
        return len(range(self.index, input_length, self.num_shards))

    def elements(self, epoch: Epoch, start: int) -> Elements:
        epoch = epoch._replace(is_sharded=True, shard_location=self.location if self.spans_job else "")
        elements = self.read_input(epoch, start * self.num_shards)
        if not self.drop_remainder:
            return itertools.islice(elements, self.index, None, self.num_shards)
        return (group[self.index] for group in in_groups(elements, self.num_shards) if len(group) == self.num_shards)
