"""The transformations that call a user's function, `map` and `filter`, and the random streams of such functions.

A dataset is a chain of *stages*, each of which reads from the stage upstream of it. An `Epoch` holds the seeds of one
pass over the data, and the options that later stages set. `elements(epoch, start)` iterates over that pass from
position `start` on.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from wengert.core.tree import Tree
from wengert.data.order_check import with_order_report
from wengert.data.snapshot import snapshot_each
from wengert.data.stages.base import Elements, Epoch, Stage
from wengert.random.stream import LocalStream


class FunctionStage(Stage):
    """A stage that calls a user's function, and gives the function a separate random stream.

    The function's draws then do not depend on what the training loop draws in between, or on prefetching.

    Attributes:
        function_key: Identifies the function. It stays equal when a loop defines the function again in each epoch.
        seed_index: The index of this stage's seed in `Epoch.function_seeds`.
        seed_salt: Makes the streams differ between stages that get the same seed.
    """

    def __init__(self, input: Stage | None, function_key: object) -> None:
        super().__init__(input)
        self.function_key = function_key
        self.columns = None  # This stage yields the elements themselves, not indices of rows in memory.
        # In a distributed job, each rank (process) draws its own numbers, unless a `shard` follows this stage.
        self.per_rank_stream = LocalStream()
        self.shared_stream = LocalStream(is_shared=True)
        self.seed_index = len(self.find_all(FunctionStage)) - 1
        self.seed_salt = len(self.find_all(PerElementStage))

    def stream_and_seed(self, epoch: Epoch) -> tuple[LocalStream, int]:
        """Return the function's random stream, and the seed of that stream in this epoch."""
        entropy = [epoch.function_seeds[self.seed_index], self.seed_salt, *epoch.repetitions]
        (seed,) = np.random.SeedSequence(entropy).generate_state(1, np.uint64).tolist()
        stream = self.shared_stream if epoch.is_sharded else self.per_rank_stream
        return stream, seed

    def with_order_check(self, elements: Iterable[Tree], epoch: Epoch, length: int | None) -> Iterable[Tree]:
        """Pass `elements` through. Before a shard, also report their order, so that the ranks can compare it."""
        if not epoch.shard_location:
            return elements
        repetitions = "".join(f" in repetition {n}" for n in epoch.repetitions)
        subject = f"{epoch.shard_location} over stage {len(self.chain)}'s elements{repetitions}"
        return with_order_report(elements, length, subject, epoch.report)


class PerElementStage(FunctionStage):
    """A stage that calls a function on each element. The draws of a call depend only on the epoch and the position."""

    def __init__(self, input: Stage, f: Callable[[Tree], object], function_key: object) -> None:
        super().__init__(input, function_key)
        self.f = f

    def calls(self, epoch: Epoch, start: int) -> Iterator[tuple[Tree, object]]:
        """Yield each element of the input together with the function's result for it."""
        # This is a generator, and not the built-in `map`, so that a `StopIteration` from the function is an error and
        # does not silently end the epoch.
        epoch = epoch.for_stage(self)  # This is the first epoch if the stage must stay aligned with a cache.
        stream, seed = self.stream_and_seed(epoch)
        for position, element in enumerate(self.input.values(epoch, start), start):
            yield element, stream.call(seed + position, self.f, element)


class MapStage(PerElementStage):
    def elements(self, epoch: Epoch, start: int) -> Elements:
        results = (result for _, result in self.calls(epoch, start))
        remaining = self.length - start if self.length else self.length
        return snapshot_each(self.with_order_check(results, epoch, remaining), "map")


class FilterStage(PerElementStage):
    def __init__(self, input: Stage, predicate: Callable[[Tree], object], function_key: object) -> None:
        super().__init__(input, predicate, function_key)
        self.length = None
        if input.position_map is not None:
            # An element's position in the shuffle upstream is unknown from here on, so a train/test split is refused.
            self.position_map = input.position_map.made_inexact()

    def position_settings(self) -> tuple[object, ...]:
        return ("filter",)

    def elements(self, epoch: Epoch, start: int) -> Elements:
        kept = (element for element, is_kept in self.calls(epoch, 0) if is_kept)
        return itertools.islice(kept, start, None)
