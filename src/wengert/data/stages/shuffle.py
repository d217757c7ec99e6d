"""The `shuffle` transformation.

A dataset is a chain of *stages*, each of which reads from the stage upstream of it. An `Epoch` holds the seeds of one
pass over the data, and the options that later stages set. `elements(epoch, start)` iterates over that pass from
position `start` on.

The *first order* is a shuffle's order in its first epoch. If `take` and `skip`, or several `shard` calls, divide the
shuffled elements into the *parts* of a train/test split, then later epochs must not move an element to another part.
`position_map` records those selections (see `splits.py`). `epoch.pool` is the range of positions in the first order
that belongs to the part being read. A shard's *period* is the distance between the positions that it selects.
"""

from __future__ import annotations

import itertools

import numpy as np

from wengert.data.splits import ALL_POSITIONS, PositionMap, permute_within_parts
from wengert.data.stages.base import Elements, Epoch, Stage, in_groups

_DRAWS_AT_ONCE = 1024  # Random indices are drawn in bulk, because each call to NumPy is slow.


class ShuffleStage(Stage):
    """Shuffles with a buffer, as `tf.data` does.

    Attributes:
        buffer_size: The number of elements that each output is drawn from. None means all elements.
        reshuffles: Whether each epoch has a new order.
        epochs_begun: The number of orders that have been handed to iterators so far.
        latest_readers: The keys of the derived datasets (*branches*) that have begun an epoch in the latest order. A
            new order begins when one of those branches is read again. See `branches.py`.
    """

    def __init__(self, input: Stage, buffer_size: int | None, seed: int, reshuffles: bool) -> None:
        super().__init__(input)
        self.buffer_size = buffer_size
        self.seed = seed
        self.reshuffles = reshuffles
        self.epochs_begun = 0
        self.latest_readers: set[tuple[object, ...]] = set()
        if reshuffles or input.position_map is not None:
            self.position_map = PositionMap.for_shuffle(self._pipeline_key(), self.root.describe_data)

    def _pipeline_key(self) -> tuple[object, ...]:
        """Return a key that is equal for pipelines that put equal data in equal orders."""
        generator = getattr(self.root, "function_key", None)
        settings = [(x.position_settings(), x.alignment_settings()) for x in self.chain if x.position_settings()]
        return generator, *settings

    @property
    def split_periods(self) -> list[int]:
        """The periods of the shards downstream that split this shuffle's elements between them."""
        return [] if self.position_map is None else self.position_map.split_periods

    def position_settings(self) -> tuple[object, ...]:
        return "shuffle", self.buffer_size, self.reshuffles

    def alignment_settings(self) -> tuple[object, ...]:
        return "shuffle", self.buffer_size, self.seed

    def order_id(self, epoch: Epoch) -> tuple[int, ...]:
        """Return the numbers that, together with the seed, determine the order in `epoch`."""
        if not self.reshuffles:
            return ()
        if epoch.ignored_repetitions is not None:  # A stage downstream has asked for the first order.
            return 0, *epoch.repetitions[epoch.ignored_repetitions :]
        _, earlier_epochs = epoch.shuffles[self]
        # `repetitions` has the index of the current pass of each `repeat` downstream.
        return earlier_epochs, *epoch.repetitions

    def describe_order(self, epoch: Epoch) -> str:
        """Return a text that is equal on two ranks if they shuffle alike in `epoch`."""
        seed, earlier_epochs = epoch.shuffles[self]
        description = f"seed {seed}"
        if self.reshuffles:
            description += f" in pass {earlier_epochs + 1}"
        if self.split_periods:
            description += f" split in periods of {self.split_periods}"
        return description

    def elements(self, epoch: Epoch, start: int) -> Elements:
        epoch = epoch.for_stage(self)  # This is the first epoch if the stage must stay aligned with a cache.
        is_split = epoch.pool != ALL_POSITIONS or (epoch.is_sharded and self.split_periods)
        shuffled = self._shuffle_within_parts(epoch) if is_split else self._shuffle_freely(epoch)
        return itertools.islice(shuffled, start, None)

    def _shuffle_freely(self, epoch: Epoch) -> Elements:
        """Fill the buffer, and then repeatedly yield a random element of it and put the next input in its slot."""
        elements = self.input.elements(epoch._replace(pool=ALL_POSITIONS), 0)
        seed, _ = epoch.shuffles[self]
        rng = np.random.default_rng([seed, *self.order_id(epoch)])
        buffer = list(itertools.islice(elements, self.buffer_size))
        slots = (slot for _ in itertools.count() for slot in rng.integers(len(buffer), size=_DRAWS_AT_ONCE).tolist())
        for element, slot in zip(elements, slots, strict=False):
            yield buffer[slot]
            buffer[slot] = element
        yield from map(buffer.__getitem__, rng.permutation(len(buffer)).tolist())

    def _shuffle_within_parts(self, epoch: Epoch) -> Elements:
        """Replay the first epoch's order, and permute it so that no element leaves its part of the split."""
        first_order = self._shuffle_freely(epoch._replace(ignored_repetitions=len(epoch.repetitions)))
        if is_in_first_order(self, epoch):
            yield from first_order
            return
        seed, _ = epoch.shuffles[self]
        order_ids = [number for shuffle in self.find_all(ShuffleStage) for number in shuffle.order_id(epoch)]
        rng = np.random.default_rng([seed, *order_ids])
        start = 0
        for group in in_groups(first_order, self.buffer_size):
            yield from permute_within_parts(group, start, epoch.pool, self.split_periods, rng)
            start += len(group)


def is_in_first_order(stage: Stage, epoch: Epoch) -> bool:
    """Return whether all shuffles up to `stage` have the same order in `epoch` as in their first epoch."""
    # NumPy pads a short seed with zeros, so `(0,)` for the first epoch and `(0, 0)` for its first repetition give the
    # same order as `()`, which is the id of a shuffle that never reshuffles.
    first_ids = ((), (0,), (0, 0))
    return all(shuffle.order_id(epoch.for_stage(shuffle)) in first_ids for shuffle in stage.find_all(ShuffleStage))
