"""The `cache` transformation.

A dataset is a chain of *stages*, each of which reads from the stage upstream of it. An `Epoch` holds the seeds of one
pass over the data, and the options that later stages set. `elements(epoch, start)` iterates over that pass from
position `start` on. A `FunctionStage` calls a user's function, and has a seed for that function's random draws. A
*rank* is one process of a distributed job.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from wengert.core.tree import Tree
from wengert.core.world import job
from wengert.data.snapshot import snapshot
from wengert.data.stages.base import Elements, Epoch, Stage
from wengert.data.stages.functions import FunctionStage
from wengert.data.stages.shuffle import ShuffleStage


class CacheStage(Stage):
    """Stores one complete epoch of its input in memory, and replays it.

    A checkpoint does not contain the stored elements. So whichever epoch fills the cache uses the order and the random
    draws of the first epoch, and a resumed run stores the same elements as the original run did.

    Attributes:
        function_seeds: The seeds that the functions upstream had in the first epoch.
        stored: At most one epoch, keyed by its seeds, because restoring a checkpoint may change the seeds.
        is_same_on_all_ranks: Whether the functions drew the stored epoch's random numbers from the stream that all
            ranks share. Only then may a shard read the stored epoch.
    """

    def __init__(self, input: Stage) -> None:
        super().__init__(input)
        self.position_map = None  # Every epoch has the same order, so a later train/test split cannot leak.
        self.function_seeds: Sequence[int] = ()
        self.stored: dict[tuple[int, ...], list[Tree]] = {}
        self.is_same_on_all_ranks = False

    def elements(self, epoch: Epoch, start: int) -> Elements:
        function_seeds = epoch.function_seeds[: len(self.find_all(FunctionStage))]
        shuffle_seeds = [epoch.shuffles[shuffle][0] for shuffle in self.find_all(ShuffleStage)]
        seeds = (*function_seeds, *shuffle_seeds)
        must_match_ranks = epoch.is_sharded and job.world.size > 1
        stored = self.stored.get(seeds)
        if stored is not None and (self.is_same_on_all_ranks or not must_match_ranks):
            return map(snapshot, stored[start:])  # These are copies, because the reader may write to them.
        elements = self.input.elements(epoch.as_first()._replace(is_sharded=must_match_ranks), 0)
        return itertools.islice(self._fill(elements, seeds, must_match_ranks), start, None)

    def _fill(self, elements: Elements, seeds: tuple[int, ...], is_same_on_all_ranks: bool) -> Elements:
        """Pass `elements` through, and store copies of them once the last element has been read."""
        copies = []
        for element in elements:
            copies.append(snapshot(element))
            yield element
        self.stored = {seeds: copies}
        self.length = len(copies)
        self.is_same_on_all_ranks = is_same_on_all_ranks


def set_cached_seeds(stage: Stage, function_seeds: Sequence[int]) -> None:
    """Give each cache up to `stage` the seeds of the functions that lie upstream of that cache."""
    for cache in stage.find_all(CacheStage):
        cache.function_seeds = function_seeds[: len(cache.find_all(FunctionStage))]
