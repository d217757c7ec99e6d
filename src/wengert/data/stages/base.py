"""The base class of a dataset's stages, and the description of an epoch that the stages hand to each other.

A dataset is a chain of stages: one source, then any number of transformations. "Upstream" means toward the source. An
epoch is one pass over the dataset. The elements that a stage yields depend only on the `Epoch` that it is given, and a
stage can start at any position. So an iterator is restored from its seeds and its position alone.

While the elements are rows of arrays in memory, the stages yield row indices instead of rows. Shuffling then moves
only integers, and `batch` gathers all rows of a batch at once.

Datasets that derive from a common dataset are *branches*. They are *aligned* if their n-th elements come from the same
element of the common dataset. A shuffle's *first order* is its order in the first epoch. A *rank* is one process of a
distributed job.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias, TypeVar

from wengert.core.tree import Tree
from wengert.data.columns import Columns
from wengert.data.order_check import OrderReport
from wengert.data.replay_check import GeneratorProgress
from wengert.data.splits import ALL_POSITIONS, Interval, PositionMap

Elements: TypeAlias = Iterator[Tree]
StageReport: TypeAlias = GeneratorProgress | OrderReport
S = TypeVar("S", bound="Stage")


class Epoch(NamedTuple):
    """The seeds of one pass over a dataset, and the requests that downstream stages make of upstream stages.

    The iterator fills in the seeds. Each stage may change the requests before it hands the epoch to its input.

    Attributes:
        function_seeds: A seed for each stage that calls a user's function, from the source on.
        shuffles: For each shuffle stage, its seed and the number of epochs that it has begun before this one.
        frozen_stages: This many stages, from the source on, replay their first epoch. That keeps this dataset aligned
            with a cached branch that is read together with it (see `branches.py`).
        repetitions: For each `repeat` downstream, outermost first, the index of its current repetition.
        pool: The positions of a shuffle's first order from which the `take` or `skip` downstream may draw. This keeps
            the parts of a train/test split apart (see `splits.py`).
        is_sharded: Whether a `shard` lies downstream, so that all ranks must see the same elements.
        shard_location: The source location of that `shard`, if it has one shard for each rank of the job.
        ignored_repetitions: None, or a request to replay the first order. Given a number, shuffles behave as in their
            first epoch, and ignore that many leading entries of `repetitions`. The ignored entries belong to the
            repeats downstream of the stage that made the request.
        expected_progress: The progress that the generator has to reach again, if the epoch is being replayed.
        report: Tells the iterator how far a generator has come, or in which order elements have reached a shard.
    """

    function_seeds: Sequence[int]
    shuffles: Mapping[Stage, tuple[int, int]]
    frozen_stages: int = 0
    repetitions: tuple[int, ...] = ()
    pool: Interval = ALL_POSITIONS
    is_sharded: bool = False
    shard_location: str = ""
    ignored_repetitions: int | None = None
    expected_progress: GeneratorProgress = GeneratorProgress()
    report: Callable[[StageReport], None] = lambda _: None

    def as_first(self) -> Epoch:
        """Return the dataset's first epoch, which is the epoch that a cache stores."""
        return self._replace(frozen_stages=0, repetitions=(), pool=ALL_POSITIONS, ignored_repetitions=0)

    def for_stage(self, stage: Stage) -> Epoch:
        """Return the first epoch if `stage` is frozen, and otherwise this epoch."""
        return self.as_first() if len(stage.upstream) < self.frozen_stages else self


class Stage:
    """A source or a transformation. A transformation inherits the attributes of its input unless it changes them.

    Attributes:
        input: The stage that a transformation reads from. A source does not have this attribute.
        upstream: All stages before this one, from the source on.
        length: The number of elements in an epoch, or None if it is unknown or infinite.
        is_endless: Whether an epoch is known never to end.
        columns: The arrays in memory, if `elements` yields indices of their rows.
        position_map: The positions of this stage's elements in a shuffle upstream, if the order changes with the epoch.
    """

    length: int | None = None
    is_endless = False
    columns: Columns | None = None
    position_map: PositionMap | None = None

    def __init__(self, input: Stage | None = None) -> None:
        self.upstream: Sequence[Stage] = () if input is None else input.chain
        if input is not None:
            self.input = input
            self.length = input.length
            self.is_endless = input.is_endless
            self.columns = input.columns
            self.position_map = input.position_map

    @property
    def chain(self) -> Sequence[Stage]:
        """All stages from the source to this one. A stored list would be a reference cycle that holds the data."""
        return [*self.upstream, self]

    @property
    def root(self) -> Stage:
        """The source of the dataset."""
        return self.chain[0]

    def find_all(self, kind: type[S]) -> list[S]:
        """Return the stages of `chain` that are instances of `kind`."""
        return [stage for stage in self.chain if isinstance(stage, kind)]

    def position_settings(self) -> tuple[object, ...]:
        """Return the settings that decide at which position each element comes.

        Checkpoints store a checksum of the `repr` of these tuples, so changing them breaks existing checkpoints.
        """
        return ()

    def alignment_settings(self) -> tuple[object, ...]:
        """Return the settings in which two branches of a dataset must agree for their elements to be aligned."""
        return ()

    def describe_data(self) -> str:
        """Return a text that differs between sources whose data differ, or "" if the data are not known in advance."""
        return ""

    def with_input(self, input: Stage) -> Self:
        """Return a copy of this transformation that reads the same kind of elements from another stage."""
        stage = copy.copy(self)
        stage.input = input
        stage.length = self.output_length(input.length)
        return stage

    def output_length(self, input_length: int | None) -> int | None:
        """Return the number of elements that this transformation makes of `input_length` elements."""
        return input_length

    def elements(self, epoch: Epoch, start: int) -> Elements:
        """Iterate over the epoch from position `start` on. If `columns` is set, the elements are row indices."""
        raise NotImplementedError

    def values(self, epoch: Epoch, start: int) -> Elements:
        """Iterate as `elements` does, but with each row index replaced by its row."""
        elements = self.elements(epoch, start)
        return elements if self.columns is None else map(self.columns.row, elements)


def in_groups(elements: Elements, size: int | None) -> Iterator[list[Tree]]:
    """Iterate over lists of `size` consecutive elements. The last list may be shorter, and None makes a single list."""
    return iter(lambda: list(itertools.islice(elements, size)), [])
