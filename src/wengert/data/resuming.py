"""Going on at the same row with another batch size or number of shards.

The last stages of a data set only regroup the rows of a base: they batch, shard, map, prefetch, and may repeat once. A
checkpoint holds the next row of that base. To go on with other sizes, the last stages are built anew on the rest of it.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from wengert.data.stages import Batch, Elements, Map, Pass, Prefetch, Repeat, Shard, Stage


class Cursor(NamedTuple):
    round: int = 0  # of the repeat, if there is one among the last stages
    row: int = 0


class _Rest(Stage):
    """All but the first rows. Unlike `skip`, it makes no split."""

    def __init__(self, source: Stage, first: int) -> None:
        super().__init__(source)
        self.first, self.length = first, source.length and max(source.length - first, 0)

    def elements(self, run: Pass, start: int) -> Elements:
        return self.source.elements(run, self.first + start)


def _regrouping(stage: Stage) -> tuple[list[Stage], Stage]:
    """The stages at the end that give each element a fixed number of their source's, in order, and that source."""
    stages: list[Stage] = []
    while isinstance(stage, Batch | Shard | Map | Prefetch):
        stages.insert(0, stage)
        stage = stage.source
    return stages, stage


def _unit(stages: Iterable[Stage]) -> int:
    return math.prod(stage.size for stage in stages if isinstance(stage, Batch | Shard))


def _rebuilt(stages: Iterable[Stage], source: Stage) -> Stage:
    return reduce(lambda below, stage: stage.over(below), stages, source)


def _digest(stage: Stage) -> int:
    return zlib.crc32(repr([settings for x in stage.chain if (settings := x.numbering())]).encode())


class Layout:
    """A data set as a base, the `inner` stages, perhaps a repeat, and the `outer` stages."""

    def __init__(self, stage: Stage) -> None:
        self.outer, self.base = _regrouping(stage)
        self.inner: list[Stage] = []
        self.repeat: Repeat | None = None
        if isinstance(self.base, Repeat) and self.base.period:
            self.repeat, (self.inner, self.base) = self.base, _regrouping(self.base.source)
        lowest = self.outer if self.repeat is None else self.inner
        while lowest and isinstance(lowest[0], Map | Prefetch):  # in the base, a map draws for each row as before
            self.base = lowest.pop(0)
        self.digests = [_digest(self.base), _digest(stage)]

    def _from(self, place: Cursor) -> Stage:
        """The source of the outer stages, from `place` on."""
        rest = _Rest(self.base, place.row)
        if self.repeat is None:
            return rest
        return Repeat(self.repeat.source, self.repeat.count, place.round, _rebuilt(self.inner, rest))

    def starting_at(self, place: Cursor) -> Stage:
        return _rebuilt(self.outer, self._from(place))

    def place_after(self, count: int, origin: Cursor) -> Cursor:
        """The row that follows `count` elements, of which the first began at `origin`."""
        source, position = self._from(origin), count * _unit(self.outer)
        round, position = source.locate(position) if isinstance(source, Repeat) else (0, position)
        return Cursor(round, position * _unit(self.inner) + (origin.row if round == origin.round else 0))
