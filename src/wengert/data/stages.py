"""The stages of a data set.

What a stage gives depends only on the `Pass`, and it can start at any position: that is how an iterator is restored.
While the elements are rows of arrays in memory it gives only their numbers, and a batch takes all its rows at once.
"""

from __future__ import annotations

import copy
import itertools
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from wengert.core.tree import Tree
from wengert.core.world import job
from wengert.data.columns import Columns
from wengert.data.digests import Mark, Order, marking, reporting_order
from wengert.data.prefetch import prefetched
from wengert.data.snapshot import snapshot, snapshots
from wengert.data.splits import WHOLE, Anchor, Interval, Range, Ranges, Shards, permuted
from wengert.random.stream import Side
from wengert.tensors.frames import thread_state

Elements: TypeAlias = Iterator[Tree]
_DRAWS = 1024  # random numbers that a shuffle takes at a time
_EMPTY_PASSES = 10_000  # in a row, after which an endless repeat stops waiting for an element
_SLOW_PASSES, _SLOW_SECONDS = 20, 30.0  # without a first element after both of these, it raises rather than hangs


class Pass(NamedTuple):
    """All that is random about one pass, and what the stages downstream ask of it."""

    keys: Sequence[int]  # for each of the user's functions
    shuffles: Mapping[Shuffle, tuple[int, int]]  # the seed of each, and how many passes it has begun before
    frozen: int = 0  # so many stages repeat their first pass, to stay paired with a branch that is cached
    rounds: tuple[int, ...] = ()  # of the repeats downstream
    pool: Interval = WHOLE  # of the take or skip downstream
    is_sharded: bool = False  # a shard lies downstream, so all ranks must see the same elements
    line: str = ""  # of that shard, if it deals the elements out to the ranks
    pinned: int | None = None  # shuffles have their first order, and ignore so many of the rounds
    expected: Mark = Mark()  # where the generator had come to, if the pass is computed again
    report: Callable[[Mark | Order], None] = lambda _: None  # to the iterator

    def first(self) -> Pass:
        """The pass that a cache keeps."""
        return self._replace(frozen=0, rounds=(), pool=WHOLE, pinned=0)

    def at(self, stage: Stage) -> Pass:
        return self.first() if len(stage.upstream) < self.frozen else self

    def order(self, shuffle: Shuffle) -> tuple[int, ...]:
        """The numbers that tell this pass of a shuffle from its other passes."""
        if not shuffle.varies:
            return ()
        return (self.shuffles[shuffle][1], *self.rounds) if self.pinned is None else (0, *self.rounds[self.pinned :])

    def is_first(self, shuffles: Iterable[Shuffle]) -> bool:
        return all(self.at(shuffle).order(shuffle) in ((), (0,), (0, 0)) for shuffle in shuffles)


class Stage:
    length: int | None = None
    is_endless = False
    columns: Columns | None = None  # if the elements are numbers of its rows
    anchor: Anchor | None = None  # if each pass has another order

    def __init__(self, source: Stage | None = None) -> None:
        self.upstream: Sequence[Stage] = () if source is None else source.chain
        if source is not None:
            self.source, self.length, self.is_endless = source, source.length, source.is_endless
            self.columns, self.anchor = source.columns, source.anchor

    @property
    def chain(self) -> Sequence[Stage]:
        """All stages up to this one. It is not stored, since a reference cycle would keep the data alive."""
        return [*self.upstream, self]

    @property
    def root(self) -> Stage:
        return self.chain[0]

    @property
    def shuffles(self) -> list[Shuffle]:
        return [stage for stage in self.chain if isinstance(stage, Shuffle)]

    @property
    def functions(self) -> list[Calling]:
        return [stage for stage in self.chain if isinstance(stage, Calling)]

    @property
    def caches(self) -> list[Cache]:
        return [stage for stage in self.chain if isinstance(stage, Cache)]

    def numbering(self) -> tuple[object, ...]:
        """The settings that decide which element has which position. A checkpoint holds a digest of them."""
        return ()

    def contents(self) -> str:
        """Of a source, a text that differs between ranks whose data differ. It is empty where that is not known."""
        return ""

    def placement(self) -> tuple[object, ...]:
        """Branches can be paired only if they agree in this."""
        return ()

    def over(self, source: Stage) -> Self:
        """The same stage on another source of the same kind of elements."""
        stage = copy.copy(self)
        stage.source, stage.length = source, self.length_for(source.length)
        return stage

    def length_for(self, length: int | None) -> int | None:
        return length

    def elements(self, run: Pass, start: int) -> Elements:
        raise NotImplementedError

    def values(self, run: Pass, start: int) -> Elements:
        elements = self.elements(run, start)
        return elements if self.columns is None else map(self.columns.row, elements)


class Slices(Stage):
    def __init__(self, columns: Columns) -> None:
        super().__init__()
        self.columns, self.length, self.numbers, self.table = columns, columns.length, range(columns.length), columns

    def numbering(self) -> tuple[object, ...]:
        return "slices", self.length

    def contents(self) -> str:
        return f"rows of checksum {self.table.checksum:08x}"

    def elements(self, run: Pass, start: int) -> Elements:
        return iter(self.numbers[start:])


class Read(Stage):
    """The elements of files."""

    def __init__(self, read: Callable[[], Iterable[object]], describe: Callable[[], str]) -> None:
        super().__init__()
        self.read, self.describe = read, describe

    def contents(self) -> str:
        return self.describe()

    def elements(self, run: Pass, start: int) -> Elements:
        return itertools.islice(self.read(), start, None)


class Calling(Stage):
    """Calls the user's function, with a random stream of its own.

    `code` stays the same when a loop makes the function anew.
    """

    def __init__(self, source: Stage | None, code: object) -> None:
        super().__init__(source)
        self.code, self.columns = code, None
        self.own_stream, self.shared_stream = Side(), Side(is_shared=True)
        self.index = len(self.functions) - 1
        self.number = sum(isinstance(stage, Mapped) for stage in self.chain)

    def stream(self, run: Pass) -> tuple[Side, int]:
        """And its seed for the pass."""
        entropy = [run.keys[self.index], self.number, *run.rounds]
        (seed,) = np.random.SeedSequence(entropy).generate_state(1, np.uint64).tolist()
        return self.shared_stream if run.is_sharded else self.own_stream, seed

    def compared(self, elements: Iterable[Tree], run: Pass, length: int | None) -> Iterable[Tree]:
        """Lets the ranks find out if the function permutes the elements differently on each."""
        if not run.line:
            return elements
        subject = f"{run.line} over stage {len(self.chain)}'s elements" + "".join(f" in round {n}" for n in run.rounds)
        return reporting_order(elements, length, subject, run.report)


class Generated(Calling):
    """The elements that the user's function gives."""

    def __init__(self, generate: Callable[[], Iterable[object]], code: object) -> None:
        super().__init__(None, code)
        self.generate = generate
        self.spent: Iterable[object] | None = None  # the iterator that the latest whole pass used up

    def elements(self, run: Pass, start: int) -> Elements:
        run = run.at(self)
        if thread_state.frame.parent is not None:  # inside a transform, keys and elements may have no values
            return snapshots(itertools.islice(self._generated(run._replace(line="")), start, None), "from_generator")
        stream, seed = self.stream(run)
        elements = stream.iterate(seed, lambda: self._generated(run)) if run.keys[0] else self._generated(run)
        round = zlib.crc32(repr([job.world.rank, *run.rounds]).encode())  # all ranks restore the mark of rank 0
        elements = marking(elements, round, run.expected, run.report)
        return snapshots(itertools.islice(elements, start, None), "from_generator")

    def _generated(self, run: Pass) -> Elements:
        given, is_empty = self.generate(), True
        elements = self.compared(given, run, None)
        if run.line and isinstance(given, list | tuple | np.ndarray):  # these can be compared before the first step
            elements = list(elements)
        for element in elements:
            is_empty = False
            yield element
        if is_empty and given is self.spent:
            raise ValueError(
                "from_generator: the function returned an iterator that an earlier pass has used up; "
                "make a new iterator inside the function"
            )
        if not is_empty and isinstance(given, Iterator):
            self.spent = given


class Part(Stage):
    """Picks some elements by their positions."""

    record: Range | Shards | None = None  # among the other parts of a shuffled source

    def from_source(self, run: Pass, start: int) -> Elements:
        if self.record is not None:
            self.record.note_pass(run.is_first(self.shuffles))
        return self.source.elements(run, start)


class Window(Part):
    """The elements from `first` up to `stop`."""

    def __init__(self, source: Stage, first: int, stop: int | None) -> None:
        super().__init__(source)
        self.first, self.stop = first, stop
        most = stop if source.is_endless else source.length
        self.length = None if most is None else len(range(most)[first:stop])
        self.is_endless = source.is_endless and stop is None
        if source.anchor is not None and (first, stop) != (0, None):
            self.anchor = source.anchor.window(first, stop)
            self.record = self.anchor.add_range(self, is_skip=stop is None)

    @property
    def pool(self) -> Interval:
        return self.record.pool if isinstance(self.record, Range) else WHOLE

    def numbering(self) -> tuple[object, ...]:
        return "window", self.first, self.stop

    def placement(self) -> tuple[object, ...]:
        return ("skip", self.first) if self.first else ()

    def elements(self, run: Pass, start: int) -> Elements:
        run, first = run._replace(pool=run.pool.intersection(self.pool)), self.first + start
        return itertools.islice(self.from_source(run, first), None if self.stop is None else max(self.stop - first, 0))


class Shard(Part):
    """Element `index` of each group of `size`. It may drop a last group that is not whole.

    In a job of several ranks, `line` is the user's line that made it. Otherwise it is empty.
    """

    def __init__(self, source: Stage, size: int, index: int, drops: bool, line: str) -> None:
        super().__init__(source)
        self.size, self.index, self.drops, self.line = size, index, drops, line
        self.length = self.length_for(source.length)
        if source.anchor is not None and size > 1:
            self.record, self.anchor = source.anchor.add_shard(size, index), source.anchor.scaled(size)

    def numbering(self) -> tuple[object, ...]:
        return ("shard", self.size, self.drops) if self.size > 1 else ()  # all ranks restore the file of rank 0

    def placement(self) -> tuple[object, ...]:
        return ("shard", self.size, self.index) if self.size > 1 else ()

    @property
    def spans_job(self) -> bool:
        """Otherwise each host may have its own data."""
        return bool(self.line) and self.size == job.world.size

    def describe(self, run: Pass) -> str:
        """What the ranks must have in common, or their shards overlap."""
        contents = self.root.contents() if self.spans_job else ""
        data = [f"{contents} (every rank must load the same data, in the same order)"] if contents else []
        pools = [stage.pool for stage in self.upstream if isinstance(stage, Window) and stage.pool != WHOLE]
        splits = [f"split from {start} to {stop}" for start, stop in pools]
        return ", ".join([shuffle.describe(run) for shuffle in self.shuffles] + splits + data)

    def length_for(self, length: int | None) -> int | None:
        return length and (length // self.size if self.drops else len(range(self.index, length, self.size)))

    def elements(self, run: Pass, start: int) -> Elements:
        run = run._replace(is_sharded=True, line=self.line if self.spans_job else "")
        elements = self.from_source(run, start * self.size)
        if not self.drops:
            return itertools.islice(elements, self.index, None, self.size)
        return (group[self.index] for group in _groups(elements, self.size) if len(group) == self.size)


def _groups(elements: Elements, size: int | None) -> Iterator[list[Tree]]:
    return iter(lambda: list(itertools.islice(elements, size)), [])


class Mapped(Calling):
    """Calls the user's function on each element. What it draws depends on the pass and the position alone."""

    def __init__(self, source: Stage, f: Callable[[Tree], object], code: object) -> None:
        super().__init__(source, code)
        self.f = f

    def calls(self, run: Pass, start: int) -> Iterator[tuple[Tree, object]]:
        """Unlike `map`, a generator does not let a `StopIteration` from the function end the data unseen."""
        run = run.at(self)
        stream, seed = self.stream(run)
        for position, element in enumerate(self.source.values(run, start), start):
            yield element, stream.call(seed + position, self.f, element)


class Map(Mapped):
    def elements(self, run: Pass, start: int) -> Elements:
        results = (result for _, result in self.calls(run, start))
        return snapshots(self.compared(results, run, self.length and self.length - start), "map")


class Filter(Mapped):
    def __init__(self, source: Stage, f: Callable[[Tree], object], code: object) -> None:
        super().__init__(source, f, code)
        self.length, self.anchor = None, source.anchor and source.anchor.lost()

    def numbering(self) -> tuple[object, ...]:
        return ("filter",)

    def elements(self, run: Pass, start: int) -> Elements:
        return itertools.islice((element for element, is_kept in self.calls(run, 0) if is_kept), start, None)


class Shuffle(Stage):
    def __init__(self, source: Stage, size: int | None, seed: int, varies: bool) -> None:
        super().__init__(source)
        self.size, self.seed, self.passes, self.varies = size, seed, 0, varies
        self.readers: set[tuple[object, ...]] = set()  # the branches that have begun a pass in the latest order
        # Equal constructions have the same orders, so a split may take a part from each.
        settings = [(x.numbering(), x.placement()) for x in self.chain if x.numbering()]
        ranges = Ranges((getattr(self.root, "code", None), *settings), self.root.contents)
        self.anchor = Anchor(ranges, {}, Anchor(Ranges(), {})) if varies or source.anchor else None

    @property
    def periods(self) -> list[int]:
        return [] if self.anchor is None else self.anchor.periods

    def numbering(self) -> tuple[object, ...]:
        return "shuffle", self.size, self.varies

    def placement(self) -> tuple[object, ...]:
        return "shuffle", self.size, self.seed

    def describe(self, run: Pass) -> str:
        seed, passes = run.shuffles[self]
        split = f" split in periods of {self.periods}" * bool(self.periods)
        return f"seed {seed}" + f" in pass {passes + 1}" * self.varies + split

    def elements(self, run: Pass, start: int) -> Elements:
        run = run.at(self)
        keeps_parts = run.pool != WHOLE or (run.is_sharded and self.periods)
        return itertools.islice(self._within_parts(run) if keeps_parts else self._mixed(run), start, None)

    def _mixed(self, run: Pass) -> Elements:
        elements = self.source.elements(run._replace(pool=WHOLE), 0)
        rng = np.random.default_rng([run.shuffles[self][0], *run.order(self)])
        waiting = list(itertools.islice(elements, self.size))
        places = (place for _ in itertools.count() for place in rng.integers(len(waiting), size=_DRAWS).tolist())
        for element, place in zip(elements, places, strict=False):
            yield waiting[place]
            waiting[place] = element
        yield from map(waiting.__getitem__, rng.permutation(len(waiting)).tolist())

    def _within_parts(self, run: Pass) -> Elements:
        first, start = self._mixed(run._replace(pinned=len(run.rounds))), 0
        if run.is_first(self.shuffles):
            yield from first
            return
        orders = [number for shuffle in self.shuffles for number in run.order(shuffle)]
        rng = np.random.default_rng([run.shuffles[self][0], *orders])
        for group in _groups(first, self.size):
            yield from permuted(group, start, run.pool, self.periods, rng)
            start += len(group)


class Batch(Stage):
    """`join` takes elements, or with `by_number` the numbers of rows."""

    def __init__(
        self, source: Stage, size: int, drops: bool, join: Callable[[Sequence[Tree]], object], by_number: bool = False
    ) -> None:
        super().__init__(source)
        self.size, self.least, self.join, self.by_number = size, size if drops else 1, join, by_number
        self.columns, self.length = None, self.length_for(source.length)
        self.anchor = source.anchor and source.anchor.scaled(size)

    def numbering(self) -> tuple[object, ...]:
        return "batch", self.size, self.least

    def length_for(self, length: int | None) -> int | None:
        return length and (length + self.size - self.least) // self.size

    def elements(self, run: Pass, start: int) -> Elements:
        read = self.source.elements if self.by_number else self.source.values
        groups = _groups(read(run, start * self.size), self.size)
        return (self.join(group) for group in groups if len(group) >= self.least)


class Repeat(Stage):
    """A restored run may begin at a later round, `first`, of which only `head` is left."""

    def __init__(self, source: Stage, count: int | None, first: int = 0, head: Stage | None = None) -> None:
        super().__init__(source)
        self.count, self.first, self.head = count, first, head or source
        self.period, self.head_length = source.length, self.head.length
        # To take from an endless repeat is to bound the steps, not to split the data.
        if count != 1:
            self.anchor = None if count is None else source.anchor and source.anchor.lost()
        self.length = 0 if 0 in (count, source.length) else count and source.length and count * source.length
        self.is_endless = self.length != 0 and (source.is_endless or count is None)

    def numbering(self) -> tuple[object, ...]:
        return ("repeat",)  # a restored run may be given more passes

    def locate(self, position: int) -> tuple[int, int]:
        """The round of an element, and its position in that round. The length of a pass must be known."""
        if not self.period or self.head_length is None or position < self.head_length:
            return self.first, position
        rounds, position = divmod(position - self.head_length, self.period)
        return self.first + 1 + rounds, position

    def elements(self, run: Pass, start: int) -> Elements:
        if self.length == 0:
            return iter(())
        run = run.at(self)
        if self.period is None:
            return itertools.islice(self._rounds(run, 0, 0), start, None)
        return self._rounds(run, *self.locate(start))

    def _rounds(self, run: Pass, first: int, start: int) -> Elements:
        latest, began = None, time.monotonic()  # the latest round that had an element
        for n in itertools.count(first) if self.count is None else range(first, self.count):
            source = self.head if n == self.first else self.source
            elements = source.elements(run._replace(rounds=(*run.rounds, n)), start if n == first else 0)
            if peeked := list(itertools.islice(elements, 1)):
                latest = n
                yield from itertools.chain(peeked, elements)
            elif self.count is None:
                empty = n - (first if latest is None else latest)
                if latest is None and empty >= _EMPTY_PASSES:
                    return
                is_slow = latest is None and empty >= _SLOW_PASSES and time.monotonic() - began > _SLOW_SECONDS
                if is_slow or empty >= _EMPTY_PASSES:
                    raise ValueError(
                        f"repeat: the last {empty:,} passes were empty; check the data set's source and filters, or "
                        "give repeat a count"
                    )


class Cache(Stage):
    """Whichever pass fills it, in a restored run too, has the order and the random draws of the first."""

    def __init__(self, source: Stage) -> None:
        super().__init__(source)
        self.anchor = None
        self.keys: Sequence[int] = ()  # which every later pass gives to the functions upstream
        self.kept: dict[tuple[int, ...], list[Tree]] = {}  # one pass, by its seeds, which a restore may change
        self.is_shared = False  # the functions have drawn for that pass what they draw on all ranks

    def elements(self, run: Pass, start: int) -> Elements:
        seeds = (*run.keys[: len(self.functions)], *[run.shuffles[shuffle][0] for shuffle in self.shuffles])
        is_shared = run.is_sharded and job.world.size > 1
        if (kept := self.kept.get(seeds)) is not None and (self.is_shared or not is_shared):
            return map(snapshot, kept[start:])
        elements = self.source.elements(run.first()._replace(is_sharded=is_shared), 0)
        return itertools.islice(self._keeping(elements, seeds, is_shared), start, None)

    def _keeping(self, elements: Elements, seeds: tuple[int, ...], is_shared: bool) -> Elements:
        kept = []
        for element in elements:
            kept.append(snapshot(element))
            yield element
        self.kept, self.length, self.is_shared = {seeds: kept}, len(kept), is_shared


class Prefetch(Stage):
    def __init__(self, source: Stage, size: int) -> None:
        super().__init__(source)
        self.size, self.columns = size, None

    def elements(self, run: Pass, start: int) -> Elements:
        """Reports travel with the elements, so that they do not depend on how far the thread has run ahead."""
        reports: deque[tuple[int, Mark | Order]] = deque()
        made = 0

        def ahead(elements: Elements) -> Elements:
            nonlocal made
            for element in elements:
                made += 1
                yield element

        source = self.source.values(run._replace(report=lambda x: reports.append((made, x))), start)
        for taken, element in enumerate(prefetched(ahead(source), self.size)):
            while reports and reports[0][0] <= taken:
                run.report(reports.popleft()[1])
            yield element
        for _, report in reports:
            run.report(report)
