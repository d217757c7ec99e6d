"""Resumes an iterator at the same example after the batch size or the number of shards has changed.

The problem: a run over `examples.shard(4, rank).batch(32)` is saved after 10 batches, and resumed on 2 ranks with
batches of 16. "Batch 10" now means another place in the data, so a count of elements cannot serve as the position.

The solution: a dataset is viewed as a *base*, here `examples`, followed by *regrouping* stages. A regrouping stage
makes each of its elements from a fixed number of consecutive inputs: `batch`, `shard`, `map` and `prefetch`. A
checkpoint stores the next *row*, that is, the next element of the base: here 10 * 32 * 4 = 1280. The resumed iterator
applies its own regrouping stages to the base without its first 1280 rows. One `repeat` may lie among the regrouping
stages, and the checkpoint then also stores the repetition.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import NamedTuple

from wengert.data.stages.base import Elements, Epoch, Stage
from wengert.data.stages.batch import BatchStage
from wengert.data.stages.functions import MapStage
from wengert.data.stages.prefetch import PrefetchStage
from wengert.data.stages.repeat import RepeatStage
from wengert.data.stages.selection import ShardStage


class RowCursor(NamedTuple):
    """A position that does not depend on batch sizes or shards. Without a `repeat`, `repetition` is 0."""

    repetition: int = 0
    row: int = 0


class _RemainingRows(Stage):
    """The input without its first `count` elements. Unlike `skip`, this never counts as a train/test split."""

    def __init__(self, input: Stage, count: int) -> None:
        super().__init__(input)
        self.count = count
        self.length = None if input.length is None else max(input.length - count, 0)

    def elements(self, epoch: Epoch, start: int) -> Elements:
        return self.input.elements(epoch, self.count + start)


class ResumablePipeline:
    """A dataset, divided into `base`, then the stages `before_repeat`, then `repeat`, then the stages `final`.

    If there is no `repeat` of a known length among the regrouping stages, all regrouping stages are in `final`.

    Attributes:
        base_digest: A checksum of the base's settings. A saved `RowCursor` is valid while this is unchanged.
        full_digest: A checksum of all stages' settings. A saved count of elements is valid while this is unchanged.
    """

    def __init__(self, stage: Stage) -> None:
        self.base, self.final = _split_off_regrouping(stage)
        self.before_repeat: list[Stage] = []
        self.repeat: RepeatStage | None = None
        if isinstance(self.base, RepeatStage) and self.base.repetition_length:
            self.repeat = self.base
            self.base, self.before_repeat = _split_off_regrouping(self.repeat.input)
        # A map seeds its random draws by the element's position, and positions after the base restart at 0 on resuming.
        # So maps that directly follow the base count as part of it, and each row gets the same draws as before.
        after_base = self.final if self.repeat is None else self.before_repeat
        while after_base and isinstance(after_base[0], MapStage | PrefetchStage):
            self.base = after_base.pop(0)
        self.base_digest = _digest(self.base)
        self.full_digest = _digest(stage)

    def starting_at(self, cursor: RowCursor) -> Stage:
        """Return a stage that yields the dataset's elements from `cursor` on."""
        return _apply_stages(self.final, self._input_of_final(cursor))

    def cursor_after(self, count: int, origin: RowCursor) -> RowCursor:
        """Return the cursor after reading `count` elements of the dataset, starting at the cursor `origin`."""
        input = self._input_of_final(origin)
        repetition, position = 0, count * _inputs_per_element(self.final)
        if isinstance(input, RepeatStage):
            repetition, position = input.locate(position)
        first_row = origin.row if repetition == origin.repetition else 0
        return RowCursor(repetition, first_row + position * _inputs_per_element(self.before_repeat))

    def _input_of_final(self, cursor: RowCursor) -> Stage:
        """Return a stage that yields the input of the stages `final` from `cursor` on."""
        rows = _RemainingRows(self.base, cursor.row)
        if self.repeat is None:
            return rows
        rest_of_repetition = _apply_stages(self.before_repeat, rows)
        return RepeatStage(self.repeat.input, self.repeat.count, cursor.repetition, rest_of_repetition)


def _split_off_regrouping(stage: Stage) -> tuple[Stage, list[Stage]]:
    """Return the last stage that is not a regrouping stage, and the regrouping stages that follow it."""
    regrouping: list[Stage] = []
    while isinstance(stage, BatchStage | ShardStage | MapStage | PrefetchStage):
        regrouping.insert(0, stage)
        stage = stage.input
    return stage, regrouping


def _inputs_per_element(regrouping: Iterable[Stage]) -> int:
    count = 1
    for stage in regrouping:
        if isinstance(stage, BatchStage):
            count *= stage.batch_size
        elif isinstance(stage, ShardStage):
            count *= stage.num_shards
    return count


def _apply_stages(stages: Iterable[Stage], input: Stage) -> Stage:
    for stage in stages:
        input = stage.with_input(input)
    return input


def _digest(stage: Stage) -> int:
    """Return a checksum of the settings that decide each element's position, from the source up to `stage`."""
    settings = [x.position_settings() for x in stage.chain if x.position_settings()]
    return zlib.crc32(repr(settings).encode())
