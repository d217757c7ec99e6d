"""The stages that a dataset starts with: arrays in memory, files, or a user's generator.

A dataset is a chain of *stages*, each of which reads from the stage upstream of it. An `Epoch` holds the seeds of one
pass over the data, and the options that later stages set. `elements(epoch, start)` iterates over that pass from
position `start` on. A *rank* is one process of a distributed job.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from wengert.core.world import job
from wengert.data.columns import Columns
from wengert.data.replay_check import with_replay_check
from wengert.data.snapshot import snapshot_each
from wengert.data.stages.base import Elements, Epoch, Stage
from wengert.data.stages.functions import FunctionStage
from wengert.tensors.frames import thread_state


class ArraySource(Stage):
    """The rows of arrays in memory. It yields their indices."""

    def __init__(self, columns: Columns) -> None:
        super().__init__()
        self.columns = columns
        self.length = columns.length
        self.row_indices = range(columns.length)

    def position_settings(self) -> tuple[object, ...]:
        return "slices", self.length

    def describe_data(self) -> str:
        assert self.columns is not None
        return f"rows of checksum {self.columns.checksum:08x}"

    def elements(self, epoch: Epoch, start: int) -> Elements:
        return iter(self.row_indices[start:])


class FileSource(Stage):
    """The elements that `read` finds in each of the files, one file after the other."""

    def __init__(self, files: Sequence[Path], read: Callable[[Path], Iterable[object]]) -> None:
        super().__init__()
        self.files = files
        self.read = read

    def describe_data(self) -> str:
        # The paths themselves are left out, because the folders may differ from host to host.
        sizes = [file.stat().st_size for file in self.files]
        order = sorted(range(len(self.files)), key=self.files.__getitem__)
        return f"files whose sizes and order have the checksum {zlib.crc32(repr([sizes, order]).encode()):08x}"

    def elements(self, epoch: Epoch, start: int) -> Elements:
        elements = (element for file in self.files for element in self.read(file))
        return itertools.islice(elements, start, None)


class GeneratorSource(FunctionStage):
    """The elements of the iterable that a user's function returns. The function is called once in each epoch."""

    def __init__(self, generate: Callable[[], Iterable[object]], function_key: object) -> None:
        super().__init__(None, function_key)
        self.generate = generate
        self.exhausted: Iterable[object] | None = None  # the iterator that the latest complete epoch used up

    def elements(self, epoch: Epoch, start: int) -> Elements:
        epoch = epoch.for_stage(self)  # This is the first epoch if the stage must stay aligned with a cache.
        if thread_state.frame.parent is not None:
            # Inside a transform, seeds and elements may be tracers, so there is no seeding and no checksum.
            elements = self._run_generator(epoch._replace(shard_location=""))
        else:
            elements = self._run_seeded_and_checked(epoch)
        return snapshot_each(itertools.islice(elements, start, None), "from_generator")

    def _run_seeded_and_checked(self, epoch: Epoch) -> Elements:
        """Give the generator its own random stream, and check that a resumed epoch replays the same elements."""
        if epoch.function_seeds[0]:
            stream, seed = self.stream_and_seed(epoch)
            elements = stream.iterate(seed, lambda: self._run_generator(epoch))
        else:  # The iterator was created inside a transform, where it could not draw a seed.
            elements = self._run_generator(epoch)
        # All ranks restore the progress that rank 0 saved. `call_id` limits the check to that rank and its repetition.
        call_id = zlib.crc32(repr([job.world.rank, *epoch.repetitions]).encode())
        return with_replay_check(elements, call_id, epoch.expected_progress, epoch.report)

    def _run_generator(self, epoch: Epoch) -> Elements:
        iterable = self.generate()
        # `shard_location` is set if a `shard` downstream divides the elements among the ranks, whose orders must agree.
        elements = self.with_order_check(iterable, epoch, None)
        if epoch.shard_location and isinstance(iterable, list | tuple | np.ndarray):
            elements = list(elements)  # This reports the order at once, so the ranks compare it before the first step.
        is_empty = True
        for element in elements:
            is_empty = False
            yield element
        if is_empty and iterable is self.exhausted:
            raise ValueError(
                "from_generator: the function returned an iterator that an earlier pass has used up; "
                "make a new iterator inside the function"
            )
        if not is_empty and isinstance(iterable, Iterator):
            self.exhausted = iterable
