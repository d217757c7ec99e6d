"""One pass over a data set, and the place in it that a checkpoint keeps."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from wengert.arrays.creation import asarray
from wengert.core.dtypes import int64
from wengert.core.tree import Tree
from wengert.core.values import ArrayType
from wengert.core.world import job
from wengert.data.digests import Mark, Order
from wengert.data.resuming import Cursor, Layout
from wengert.data.stages import Calling, Mapped, Pass, Repeat, Shard, Shuffle, Stage
from wengert.random.stream import shared_key
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Commit
from wengert.tensors.restorable import Restorable, Snapshot, fitted, require_names
from wengert.tensors.tensor import Tensor
from wengert.utils.locks import Lock

_FARTHEST = 2**48  # elements, which leaves room to count their rows in 64 bits

# The iterators that have no order yet, oldest first. Those of one source get theirs together, when one is first read.
_unread: WeakValueDictionary[int, DatasetIterator] = WeakValueDictionary()
_numbers, _ordering = itertools.count(), Lock()


def drawn_seed() -> int:
    """The same on all ranks, so that their shards of a shuffled data set do not overlap."""
    return int.from_bytes(shared_key().numpy().astype(">u4").tobytes()) % 2**63


def _set_seeds(stage: Stage, run: Pass, begun: bool) -> None:
    with _ordering.current:
        _keep_keys(stage, run.keys)
        for shuffle, (seed, passes) in run.shuffles.items():
            shuffle.seed, shuffle.passes, shuffle.readers = seed, passes + begun, set()


def _keep_keys(stage: Stage, keys: Sequence[int]) -> None:
    for cache in stage.caches:
        cache.keys = keys[: len(cache.functions)]


def _as_state(run: Pass, **numbers: object) -> dict[str, Tensor]:
    numbers |= {"keys": run.keys, "shuffles": np.array(list(run.shuffles.values()), int64).reshape(-1, 2)}
    return Snapshot({name: asarray(np.array(x, int64)) for name, x in numbers.items()})


def _saved(state: Mapping[str, Tensor], name: str, shape: tuple[int, ...], where: str) -> Tree:
    numbers = fitted(state[name], ArrayType(shape, int64), name, where)
    if (numbers < 0).any():
        raise ValueError(f"{where}: the saved state is damaged; {name} has a negative number")
    return numbers.tolist()


def _saved_pass(stage: Stage, state: Mapping[str, Tensor], where: str) -> Pass:
    table = _saved(state, "shuffles", (len(stage.shuffles), 2), where)
    keys = _saved(state, "keys", (state["keys"].size,), where) if "keys" in state else []
    return Pass(keys, {shuffle: (seed, passes) for shuffle, (seed, passes) in zip(stage.shuffles, table, strict=True)})


def state_between_passes(stage: Stage) -> dict[str, Tensor]:
    with _ordering.current:
        _begin_unread(stage.root)
        keys = max((cache.keys for cache in stage.caches), key=len, default=())
        return _as_state(Pass(keys, {shuffle: (shuffle.seed, shuffle.passes) for shuffle in stage.shuffles}))


def prepare_load_between_passes(stage: Stage, state: Mapping[str, Tensor], where: str) -> list[Commit]:
    require_names(state.keys() - {"keys"}, ["shuffles"], where)  # the first release saved no keys
    return [partial(_set_seeds, stage, _saved_pass(stage, state, where), begun=False)]


def _branch(stage: Stage) -> tuple[object, ...]:
    """The same for data sets that a loop builds anew in each epoch, whatever their sizes and closures."""
    return tuple(x.code if isinstance(x, Calling) else type(x) for x in stage.chain)


def _order_for(shuffle: Shuffle, stages: Sequence[Stage]) -> tuple[int, int]:
    """The latest order if none of these branches has had it, and otherwise a new order."""
    branches = set(map(_branch, stages))
    # A sharded pass must not depend on which other branches its rank has read.
    is_sharded = any(isinstance(x, Shard) for stage in stages for x in stage.chain)
    if is_sharded or not shuffle.readers or branches & shuffle.readers:
        shuffle.passes, shuffle.readers = shuffle.passes + 1, set()
    shuffle.readers |= branches
    return shuffle.seed, shuffle.passes - 1


def _placements(stage: Stage) -> list[tuple[object, ...]]:
    return [placement for x in stage.chain if (placement := x.placement())]


def _paired_with_cache(stage: Stage, others: Iterable[Stage]) -> int:
    """How many of its stages a branch shares with the cached stages of another, which begins at the same element."""
    depths = [0]
    for other in others:
        if other is not stage and other.caches and _placements(other) == _placements(stage):
            cached = other.caches[-1].upstream
            shared = len(set(cached).intersection(stage.chain))
            # The rounds of a repeat before the cache differ, and so must those of this branch's matching repeat.
            repeats = sum(isinstance(x, Repeat) for x in cached[shared:])
            depths += [shared, *[len(x.chain) for x in stage.chain[shared:] if isinstance(x, Repeat)][:repeats]]
    return max(depths)


def _begin_unread(root: Stage) -> None:
    """Branches that are opened together, as by `zip`, make one pass over the stages that they share."""
    waiting = [x for x in list(_unread.values()) if x._stage.root is root]
    while waiting:
        together: dict[Stage, DatasetIterator] = {}
        for iterator in waiting:  # two iterators of one data set are two passes
            together.setdefault(iterator._stage, iterator)
        shuffles = {shuffle for stage in together for shuffle in stage.shuffles}
        orders = {x: _order_for(x, [stage for stage in together if x in stage.shuffles]) for x in shuffles}
        caches = [cache for stage in together for cache in stage.caches]
        kept = {function: key for x in caches for function, key in zip(x.functions, x.keys, strict=False)}
        fresh: dict[Calling, int] = {}
        for stage, iterator in together.items():
            frozen = _paired_with_cache(stage, together)
            cached = set(stage.chain[: max([frozen, *[len(cache.upstream) for cache in stage.caches]])])
            keys = [fresh.setdefault(function, iterator._key) for function in stage.functions]
            keys = [kept.get(x, key) if x in cached else key for x, key in zip(stage.functions, keys, strict=True)]
            _keep_keys(stage, keys)
            iterator._go_to(Pass(keys, {shuffle: orders[shuffle] for shuffle in stage.shuffles}, frozen))
        waiting = [x for x in waiting if together[x._stage] is not x]


class DatasetIterator(Iterator[Tree], Restorable):
    def __init__(self, stage: Stage) -> None:
        # Inside a transform no seed can be read. A generator with the key 0 draws from the stream around it.
        draws = any(isinstance(x, Mapped) or thread_state.frame.parent is None for x in stage.functions)
        self._stage, self._key = stage, drawn_seed() if draws else 0
        self._reports: list[Mark | Order] = []
        self._elements: Iterator[Tree] | None = None
        with _ordering.current:
            self._number = next(_numbers)
            _unread[self._number] = self

    def _go_to(self, run: Pass, position: int = 0, origin: Cursor | None = None) -> None:
        """`position` counts the elements since `origin`, the row at which a run with other sizes has left off."""
        self._run, self._position, self._origin, self._elements = run, position, origin or Cursor(), None
        self._mark = run.expected
        _unread.pop(self._number, None)

    def _restore(self, run: Pass, position: int, origin: Cursor) -> None:
        with _ordering.current:
            self._go_to(run, position, origin)
            _set_seeds(self._stage, run, begun=True)

    def _begin(self) -> None:
        with _ordering.current:
            if self._number in _unread:
                _begin_unread(self._stage.root)

    def _opened(self) -> Iterator[Tree]:
        self._begin()
        stage = Layout(self._stage).starting_at(self._origin) if any(self._origin) else self._stage
        for shard in self._stage.chain:
            if isinstance(shard, Shard) and shard.line and (description := shard.describe(self._run)):
                job.orders[shard.line] = description
        self._reports = []
        return stage.values(self._run._replace(expected=self._mark, report=self._reports.append), self._position)

    def _take_reports(self) -> None:
        for report in self._reports:
            if isinstance(report, Mark):
                self._mark = report
            else:
                job.orders[report.subject] = report.description
        self._reports.clear()

    def __next__(self) -> Tree:
        if self._elements is None:
            self._elements = self._opened()
        try:
            element = next(self._elements)
        except StopIteration:
            self._take_reports()
            self._mark = Mark()  # no element is left that a restored run could repeat or lose
            raise
        except BaseException:  # the generators have ended, but the pass has not
            self._elements = None
            raise
        if self._reports:
            self._take_reports()
        self._position += 1
        return element

    def state_dict(self) -> dict[str, Tensor]:
        """The seeds of the pass, and the place that it has reached."""
        self._begin()
        layout = Layout(self._stage)
        place = layout.place_after(self._position, self._origin)
        numbers = {"position": self._position, "origin": self._origin, "place": place, "layout": layout.digests}
        numbers |= {"frozen": self._run.frozen} if self._run.frozen else {}
        numbers |= {"generator": self._mark} if self._mark.taken else {}
        return _as_state(self._run, **numbers)

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        position, origin = (self._saved_count if "length" in state else self._saved_place)(state, where)
        run = _saved_pass(self._stage, state, where)
        keys = [_saved(state, "key", (), where)] if "key" in state else run.keys
        # Functions may have been added or removed since.
        run = run._replace(keys=np.resize(np.array(keys, int64), len(self._stage.functions)).tolist())
        if "frozen" in state:
            run = run._replace(frozen=_saved(state, "frozen", (), where))
        if "generator" in state:
            run = run._replace(expected=Mark(*_saved(state, "generator", (3,), where)))
        return [partial(self._restore, run, position, origin)]

    def _saved_place(self, state: Mapping[str, Tensor], where: str) -> tuple[int, Cursor]:
        names = ["position", "origin", "place", "layout", "keys", "shuffles"]
        require_names(state.keys() - {"frozen", "generator"}, names, where)
        position = _saved(state, "position", (), where)
        origin, place, digests = (_saved(state, name, (2,), where) for name in ("origin", "place", "layout"))
        if max(position, *origin, *place) > _FARTHEST:
            raise ValueError(f"{where}: the saved state is damaged; no run gets as far as its place")
        layout = Layout(self._stage)
        if digests[1] != layout.digests[1]:
            position, origin = 0, place
        if digests[1] == layout.digests[1] and not any(origin):
            return position, Cursor()
        if digests[0] != layout.digests[0] or (origin[0] and layout.repeat is None):
            raise ValueError(
                f"{where}: the iterator was saved over a data set of another size or with other stages, so its place "
                "cannot be found in this one; build the data set as before, or leave the iterator out to begin a new "
                "pass. Only batch and shard may change, if no shuffle, filter, take, skip, or repeat of an unknown "
                "length follows them"
            )
        return position, Cursor(*origin)

    def _saved_count(self, state: Mapping[str, Tensor], where: str) -> tuple[int, Cursor]:
        """From a state of the first release, which has only a count of elements."""
        require_names(state, ["position", "length", "key", "shuffles"], where)
        position = _saved(state, "position", (), where)
        length, own = int(fitted(state["length"], ArrayType((), int64), "length", where)), self._stage.length
        if own is not None and (length not in (own, -1) or position > own):
            raise ValueError(f"{where}: it was saved at element {position} of {length}, but this data set has {own}")
        return position, Cursor()
