"""The iterator over one epoch of a dataset, and the state that a checkpoint stores of iterators and datasets.

A dataset is a chain of *stages*, and is represented here by its last stage. An `Epoch` holds the seeds that decide the
elements of one pass. Datasets that derive from a common dataset are *branches*.

The state is a dict of int64 tensors. Its names are part of the checkpoint format:

    keys       the seed of each stage that calls a user's function
    shuffles   for each shuffle, its seed and the number of earlier epochs

An iterator's state also has these entries. A `RowCursor` is a position that does not depend on batch sizes or shards
(see `resuming.py`).

    position   the number of elements that have been read since `origin`
    origin     the `RowCursor` at which this iterator resumed a run with other batch sizes or shards, or zeros
    place      the `RowCursor` of the next element
    layout     two checksums of the stages' settings, which show whether `place` and `position` are still valid
    frozen     how many leading stages replay their first epoch to match a cached branch's order (omitted if 0)
    generator  the `GeneratorProgress`, if the source is a generator that has been read
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from wengert.arrays.creation import asarray
from wengert.core.dtypes import int64
from wengert.core.tree import Tree
from wengert.core.values import ArrayType
from wengert.core.world import job
from wengert.data.branches import begin_epochs
from wengert.data.replay_check import GeneratorProgress
from wengert.data.resuming import ResumablePipeline, RowCursor
from wengert.data.stages.base import Epoch, Stage, StageReport
from wengert.data.stages.cache import CacheStage, set_cached_seeds
from wengert.data.stages.functions import FunctionStage, PerElementStage
from wengert.data.stages.selection import ShardStage
from wengert.data.stages.shuffle import ShuffleStage
from wengert.random.stream import shared_key
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Commit
from wengert.tensors.restorable import Restorable, Snapshot, convert_saved, require_names
from wengert.tensors.tensor import Tensor
from wengert.utils.locks import Lock

_MAX_POSITION = 2**48  # This leaves room to multiply a position by a batch size in 64 bits.

# An iterator gets its epoch when it is first read, not when it is created. `zip` creates all its iterators before it
# reads any, so iterators that start at the same time are read together.
# This dict holds the iterators that have no epoch yet, oldest first.
_unstarted: WeakValueDictionary[int, DatasetIterator] = WeakValueDictionary()
_serial_numbers = itertools.count()
_epoch_lock = Lock()  # It protects `_unstarted`, and the seeds and counters in the stages.


def draw_seed() -> int:
    """Draw a seed from the global stream. It is the same on all ranks, so that their shards do not overlap."""
    return int.from_bytes(shared_key().numpy().astype(">u4").tobytes()) % 2**63


def _start_iterators(source: Stage) -> None:
    """Give an epoch to each unstarted iterator whose dataset has this source. The caller holds `_epoch_lock`."""
    waiting = [iterator for iterator in list(_unstarted.values()) if iterator._stage.root is source]
    while waiting:
        # Two iterators over the very same dataset are two epochs, so the second waits for the next turn of the loop.
        together: dict[Stage, DatasetIterator] = {}
        for iterator in waiting:
            together.setdefault(iterator._stage, iterator)
        epochs = begin_epochs({stage: iterator._function_seed for stage, iterator in together.items()})
        for stage, iterator in together.items():
            iterator._seek(epochs[stage])
        waiting = [iterator for iterator in waiting if together[iterator._stage] is not iterator]


class DatasetIterator(Iterator[Tree], Restorable):
    """An iterator over one epoch of a dataset, as `iter(dataset)` returns it. A checkpoint can store its position.

    >>> dataset = wg.data.Dataset.from_tensor_slices(range(4))
    >>> iterator = iter(dataset)
    >>> next(iterator).item()
    0
    >>> resumed = iter(dataset)
    >>> resumed.load_state_dict(iterator.state_dict())
    >>> [x.item() for x in resumed]
    [1, 2, 3]
    """

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        # Inside a transform, a drawn seed may be a tracer, so a seed is drawn there only if a `map` or `filter` needs
        # one. Otherwise a generator gets the seed 0, which tells it to draw from the surrounding random stream.
        seeded_stages = FunctionStage if thread_state.frame.parent is None else PerElementStage
        self._function_seed = draw_seed() if stage.find_all(seeded_stages) else 0
        self._reports: list[StageReport] = []  # What the stages have reported since the last element was read.
        self._elements: Iterator[Tree] | None = None
        with _epoch_lock.current:
            self._serial_number = next(_serial_numbers)
            _unstarted[self._serial_number] = self

    def _seek(self, epoch: Epoch, position: int = 0, origin: RowCursor | None = None) -> None:
        """Move to the element of `epoch` that comes `position` elements after `origin`, by default the first row."""
        self._epoch = epoch
        self._position = position
        self._start_row = origin or RowCursor()
        self._generator_progress = epoch.expected_progress
        self._elements = None
        _unstarted.pop(self._serial_number, None)

    def _ensure_started(self) -> None:
        with _epoch_lock.current:
            if self._serial_number in _unstarted:
                _start_iterators(self._stage.root)

    def _open(self) -> Iterator[Tree]:
        """Return the elements from the current position on."""
        self._ensure_started()
        stage = self._stage
        if any(self._start_row):
            stage = ResumablePipeline(stage).starting_at(self._start_row)
        for shard in self._stage.find_all(ShardStage):
            description = shard.describe_input(self._epoch) if shard.location else ""
            if description:
                job.orders[shard.location] = description  # The ranks compare these at their next collective operation.
        self._reports = []
        epoch = self._epoch._replace(expected_progress=self._generator_progress, report=self._reports.append)
        return stage.values(epoch, self._position)

    def _process_reports(self) -> None:
        """Keep a generator's progress for `state_dict`, and pass on the orders that the ranks must compare."""
        for report in self._reports:
            if isinstance(report, GeneratorProgress):
                self._generator_progress = report
            else:
                job.orders[report.subject] = report.description
        self._reports.clear()

    def __next__(self) -> Tree:
        if self._elements is None:
            self._elements = self._open()
        try:
            element = next(self._elements)
        except StopIteration:
            self._process_reports()
            # No element is left that a resumed run could repeat or miss, so there is no progress to check.
            self._generator_progress = GeneratorProgress()
            raise
        except BaseException:
            # The exception has ended the stages' generators, but not the epoch. The next call opens them again.
            self._elements = None
            raise
        if self._reports:
            self._process_reports()
        self._position += 1
        return element

    def state_dict(self) -> dict[str, Tensor]:
        """Return the seeds of the epoch and the position in it, as a few integers. No elements are included."""
        self._ensure_started()
        pipeline = ResumablePipeline(self._stage)
        entries: dict[str, object] = {
            "position": self._position,
            "origin": self._start_row,
            "place": pipeline.cursor_after(self._position, self._start_row),
            "layout": [pipeline.base_digest, pipeline.full_digest],
        }
        if self._epoch.frozen_stages:
            entries["frozen"] = self._epoch.frozen_stages
        if self._generator_progress.yielded:
            entries["generator"] = self._generator_progress
        return _make_state(self._epoch, **entries)

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        """Check `state`, and return the functions that restore it. `where` starts any error message."""
        if "length" in state:  # Only the oldest format has "length" and "key".
            position, origin = self._read_legacy_position(state, where), RowCursor()
        else:
            position, origin = self._read_position(state, where)
        epoch = _read_epoch(self._stage, state, where)
        seeds = [_read_integers(state, "key", (), where)] if "key" in state else epoch.function_seeds
        # Functions may have been added or removed since the state was saved, so the seeds are repeated or cut to fit.
        function_count = len(self._stage.find_all(FunctionStage))
        epoch = epoch._replace(function_seeds=np.resize(np.array(seeds, int64), function_count).tolist())
        if "frozen" in state:
            epoch = epoch._replace(frozen_stages=_read_integers(state, "frozen", (), where))
        if "generator" in state:
            progress = GeneratorProgress(*_read_integers(state, "generator", (3,), where))
            epoch = epoch._replace(expected_progress=progress)
        return [partial(self._restore, epoch, position, origin)]

    def _restore(self, epoch: Epoch, position: int, origin: RowCursor) -> None:
        with _epoch_lock.current:
            self._seek(epoch, position, origin)
            _restore_seeds(self._stage, epoch, has_begun=True)

    def _read_position(self, state: Mapping[str, Tensor], where: str) -> tuple[int, RowCursor]:
        """Return the saved position as a count of this dataset's elements, and the cursor where the count starts."""
        names = ["position", "origin", "place", "layout", "keys", "shuffles"]
        require_names(state.keys() - {"frozen", "generator"}, names, where)
        position = _read_integers(state, "position", (), where)
        origin = RowCursor(*_read_integers(state, "origin", (2,), where))
        next_row = RowCursor(*_read_integers(state, "place", (2,), where))
        base_digest, full_digest = _read_integers(state, "layout", (2,), where)
        if max(position, *origin, *next_row) > _MAX_POSITION:
            raise ValueError(f"{where}: the saved state is damaged; its position is impossibly large")
        pipeline = ResumablePipeline(self._stage)
        if full_digest != pipeline.full_digest:  # The stages have changed, so only the row is still meaningful.
            position, origin = 0, next_row
        elif not any(origin):
            return position, origin
        # The base is the dataset without its final batches and shards. A `RowCursor` counts the base's elements.
        if base_digest != pipeline.base_digest or (origin.repetition and pipeline.repeat is None):
            raise ValueError(
                f"{where}: the iterator was saved over a dataset of another size or with other stages, so its "
                "position cannot be found in this one; build the dataset as before, or leave the iterator out to "
                "begin a new pass. Only batch and shard may change, if no shuffle, filter, take, skip, or repeat of an "
                "unknown length follows them"
            )
        return position, origin

    def _read_legacy_position(self, state: Mapping[str, Tensor], where: str) -> int:
        """Return the position from the oldest format, which stores a count of elements, a length and a single seed."""
        require_names(state, ["position", "length", "key", "shuffles"], where)
        position: int = _read_integers(state, "position", (), where)
        saved_length = int(convert_saved(state["length"], ArrayType((), int64), "length", where))  # -1 means unknown
        length = self._stage.length
        if length is not None and (saved_length not in (length, -1) or position > length):
            raise ValueError(
                f"{where}: it was saved at element {position} of {saved_length}, but this dataset has {length}"
            )
        return position


def dataset_state(stage: Stage) -> dict[str, Tensor]:
    """Return the state of the dataset that ends in `stage`: the seeds and counters that decide its future epochs."""
    with _epoch_lock.current:
        _start_iterators(stage.root)
        # Only the seeds upstream of a cache outlast an epoch, and the last cache holds all of those seeds.
        seeds = max((cache.function_seeds for cache in stage.find_all(CacheStage)), key=len, default=())
        return _make_state(Epoch(seeds, {x: (x.seed, x.epochs_begun) for x in stage.find_all(ShuffleStage)}))


def prepare_dataset_load(stage: Stage, state: Mapping[str, Tensor], where: str) -> list[Commit]:
    """Validate a result of `dataset_state`, and return the functions that restore it."""
    require_names(state.keys() - {"keys"}, ["shuffles"], where)  # The oldest format has no "keys".
    return [partial(_restore_seeds, stage, _read_epoch(stage, state, where), has_begun=False)]


def _restore_seeds(stage: Stage, epoch: Epoch, has_begun: bool) -> None:
    """Set the stages' seeds and counters so that their next epoch is `epoch`, or its successor if it `has_begun`."""
    with _epoch_lock.current:
        set_cached_seeds(stage, epoch.function_seeds)
        for shuffle in stage.find_all(ShuffleStage):
            shuffle.seed, earlier_epochs = epoch.shuffles[shuffle]
            shuffle.epochs_begun = earlier_epochs + 1 if has_begun else earlier_epochs
            shuffle.latest_readers = set()


def _make_state(epoch: Epoch, **entries: object) -> dict[str, Tensor]:
    entries["keys"] = epoch.function_seeds
    entries["shuffles"] = np.array(list(epoch.shuffles.values()), int64).reshape(-1, 2)
    return Snapshot({name: asarray(np.array(integers, int64)) for name, integers in entries.items()})


def _read_epoch(stage: Stage, state: Mapping[str, Tensor], where: str) -> Epoch:
    shuffles = stage.find_all(ShuffleStage)
    orders = _read_integers(state, "shuffles", (len(shuffles), 2), where)
    seeds = _read_integers(state, "keys", (state["keys"].size,), where) if "keys" in state else []
    return Epoch(seeds, {shuffle: (seed, count) for shuffle, (seed, count) in zip(shuffles, orders, strict=True)})


def _read_integers(state: Mapping[str, Tensor], name: str, shape: tuple[int, ...], where: str) -> Tree:
    """Return `state[name]` as an int or as nested lists. Raise if it has another shape, or a negative entry."""
    integers = convert_saved(state[name], ArrayType(shape, int64), name, where)
    if (integers < 0).any():
        raise ValueError(f"{where}: the saved state is damaged; {name} has a negative number")
    return integers.tolist()
