"""The transformation behind `batch` and `padded_batch`.

A dataset is a chain of *stages*, each of which reads from the stage upstream of it. An `Epoch` holds the seeds of one
pass over the data, and the options that later stages set. `elements(epoch, start)` iterates over that pass from
position `start` on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from wengert.core.tree import Tree
from wengert.data.stages.base import Elements, Epoch, Stage, in_groups


class BatchStage(Stage):
    """Combines each group of `batch_size` consecutive elements into one element.

    Attributes:
        min_size: The size below which the last batch is dropped.
        collate: Makes a batch from a list of elements, or from a list of row indices if `collates_indices` is set.
    """

    def __init__(
        self,
        input: Stage,
        batch_size: int,
        drop_remainder: bool,
        collate: Callable[[Sequence[Tree]], object],
        collates_indices: bool = False,
    ) -> None:
        super().__init__(input)
        self.batch_size = batch_size
        self.min_size = batch_size if drop_remainder else 1
        self.collate = collate
        self.collates_indices = collates_indices
        self.columns = None  # This stage yields batches, not indices of rows in memory.
        self.length = self.output_length(input.length)
        # Record which shuffled positions each batch covers, so that a later `take` and `skip` can stay disjoint.
        if input.position_map is not None:
            self.position_map = input.position_map.grouped(batch_size)

    def position_settings(self) -> tuple[object, ...]:
        return "batch", self.batch_size, self.min_size

    def output_length(self, input_length: int | None) -> int | None:
        if input_length is None:
            return None
        return (input_length + self.batch_size - self.min_size) // self.batch_size

    def elements(self, epoch: Epoch, start: int) -> Elements:
        # If the input's elements are row indices, `values` replaces them with the rows.
        read = self.input.elements if self.collates_indices else self.input.values
        groups = in_groups(read(epoch, start * self.batch_size), self.batch_size)
        return (self.collate(group) for group in groups if len(group) >= self.min_size)
