"""The stages of a data set.

What a stage gives depends only on the `Pass`, and it can start at any position: that is how an iterator is restored.
While the elements are rows of arrays in memory it gives only their numbers, and a batch takes all its rows at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import numpy as np

from wengert.core.tree import Tree
from wengert.data.columns import Columns
from wengert.data.prefetch import prefetched
from wengert.random.stream import Side
from wengert.tensors.tensor import Tensor
from wengert.tree import map as each

Elements: TypeAlias = Iterator[Tree]
_DRAWS = 1024  # random numbers that a shuffle takes at a time


class Pass(NamedTuple):
    """All that is random about one pass."""

    key: int  # for the user's functions
    shuffles: Mapping[Shuffle, tuple[int, int]]  # the seed of each, and how many passes it has begun before
    rounds: tuple[int, ...] = ()  # of the repeats downstream


class Stage:
    length: int | None = None
    is_endless = False
    columns: Columns | None = None  # if the elements are numbers of its rows
    reshuffles = False  # each pass has another order
    functions = 0  # the user's, up to here
    deals: Mapping[str, Sequence[Shuffle]] = MappingProxyType({})  # by its line, what comes before each shard for ranks

    def __init__(self, source: Stage | None = None) -> None:
        self.shuffles: list[Shuffle] = [] if source is None else source.shuffles
        if source is not None:
            self.source, self.length, self.is_endless = source, source.length, source.is_endless
            self.columns, self.reshuffles, self.functions = source.columns, source.reshuffles, source.functions
            self.deals = source.deals

    def elements(self, run: Pass, start: int) -> Elements:
        raise NotImplementedError

    def values(self, run: Pass, start: int) -> Elements:
        elements = self.elements(run, start)
        return elements if self.columns is None else map(self.columns.row, elements)


class Slices(Stage):
    def __init__(self, columns: Columns) -> None:
        super().__init__()
        self.columns, self.length, self.numbers = columns, columns.length, range(columns.length)

    def elements(self, run: Pass, start: int) -> Elements:
        return iter(self.numbers[start:])


class Generated(Stage):
    def __init__(self, generate: Callable[[], Iterable[object]]) -> None:
        super().__init__()
        self.generate = generate

    def elements(self, run: Pass, start: int) -> Elements:
        return itertools.islice(self.generate(), start, None)


class Window(Stage):
    """Every `step`-th element from `first` up to `stop`."""

    def __init__(self, source: Stage, first: int, stop: int | None, step: int = 1) -> None:
        super().__init__(source)
        self.first, self.stop, self.step = first, stop, step
        most = stop if source.is_endless else source.length
        self.length = None if most is None else len(range(most)[first:stop:step])
        self.is_endless = source.is_endless and stop is None

    def elements(self, run: Pass, start: int) -> Elements:
        first = self.first + start * self.step
        count = None if self.stop is None else max(self.stop - first, 0)
        return itertools.islice(self.source.elements(run, first), 0, count, self.step)


class EqualShard(Stage):
    """Element `index` of each whole group of `count`."""

    def __init__(self, source: Stage, count: int, index: int) -> None:
        super().__init__(source)
        self.count, self.index, self.length = count, index, source.length and source.length // count

    def elements(self, run: Pass, start: int) -> Elements:
        groups = _groups(self.source.elements(run, start * self.count), self.count)
        return (group[self.index] for group in groups if len(group) == self.count)


def _groups(elements: Elements, size: int) -> Iterator[list[Tree]]:
    return iter(lambda: list(itertools.islice(elements, size)), [])


class Calling(Stage):
    """Calls the user's function, with a random stream that depends on the pass and the element alone."""

    def __init__(self, source: Stage, f: Callable[[Tree], object]) -> None:
        super().__init__(source)
        self.f, self.columns, self.functions, self.stream = f, None, source.functions + 1, Side()

    def calls(self, run: Pass, start: int) -> Iterator[tuple[Tree, object]]:
        """Unlike `map`, a generator does not let a `StopIteration` from the function end the data unseen."""
        (seed,) = np.random.SeedSequence([run.key, self.functions, *run.rounds]).generate_state(1, np.uint64).tolist()
        for position, element in enumerate(self.source.values(run, start), start):
            yield element, self.stream.call(seed + position, self.f, element)


class Map(Calling):
    def elements(self, run: Pass, start: int) -> Elements:
        return (result for _, result in self.calls(run, start))


class Filter(Calling):
    def __init__(self, source: Stage, f: Callable[[Tree], object]) -> None:
        super().__init__(source, f)
        self.length = None

    def elements(self, run: Pass, start: int) -> Elements:
        return itertools.islice((element for element, is_kept in self.calls(run, 0) if is_kept), start, None)


class Shuffle(Stage):
    def __init__(self, source: Stage, size: int | None, seed: int, varies: bool) -> None:
        super().__init__(source)
        self.size, self.seed, self.passes, self.varies = size, seed, 0, varies
        self.shuffles, self.reshuffles = [*source.shuffles, self], source.reshuffles or varies

    def elements(self, run: Pass, start: int) -> Elements:
        seed, passes = run.shuffles[self]
        rng = np.random.default_rng([seed, passes, *run.rounds] if self.varies else seed)
        return itertools.islice(self._mixed(self.source.elements(run, 0), rng), start, None)

    def describe(self, seed: int, passes: int) -> str:
        return f"seed {seed}" + f" in pass {passes + 1}" * self.varies

    def _mixed(self, elements: Elements, rng: np.random.Generator) -> Elements:
        waiting = list(itertools.islice(elements, self.size))
        places = (place for _ in itertools.count() for place in rng.integers(len(waiting), size=_DRAWS).tolist())
        for element, place in zip(elements, places, strict=False):
            yield waiting[place]
            waiting[place] = element
        yield from map(waiting.__getitem__, rng.permutation(len(waiting)).tolist())


class Batch(Stage):
    """`join` takes elements, or with `by_number` the numbers of rows."""

    def __init__(
        self, source: Stage, size: int, drops: bool, join: Callable[[Sequence[Tree]], object], by_number: bool = False
    ) -> None:
        super().__init__(source)
        self.size, self.least, self.join, self.columns = size, size if drops else 1, join, None
        self.read = source.elements if by_number else source.values
        self.length = source.length and (source.length + size - self.least) // size

    def elements(self, run: Pass, start: int) -> Elements:
        groups = _groups(self.read(run, start * self.size), self.size)
        return (self.join(group) for group in groups if len(group) >= self.least)


class Repeat(Stage):
    def __init__(self, source: Stage, count: int | None) -> None:
        super().__init__(source)
        self.count = count
        self.reshuffles &= count is not None  # to take from an endless one is to bound the steps, not to split the data
        self.length = 0 if 0 in (count, source.length) else count and source.length and count * source.length
        self.is_endless = self.length != 0 and (source.is_endless or count is None)

    def elements(self, run: Pass, start: int) -> Elements:
        if not self.source.length:
            return itertools.islice(self._rounds(run, 0, 0), start, None)
        return self._rounds(run, *divmod(start, self.source.length))

    def _rounds(self, run: Pass, first: int, start: int) -> Elements:
        for n in itertools.count(first) if self.count is None else range(first, self.count):
            elements = self.source.elements(run._replace(rounds=(*run.rounds, n)), start if n == first else 0)
            if not (head := list(itertools.islice(elements, 1))):
                return
            yield from itertools.chain(head, elements)


class Cache(Stage):
    def __init__(self, source: Stage) -> None:
        super().__init__(source)
        self.kept: list[Tree] | None = None
        self.reshuffles = False

    def elements(self, run: Pass, start: int) -> Elements:
        if self.kept is not None:
            return map(snapshot, self.kept[start:])
        # Whichever pass fills it, in a restored run too, has the order of the first.
        first = Pass(run.key, {shuffle: (seed, 0) for shuffle, (seed, _) in run.shuffles.items()})
        return itertools.islice(self._keeping(self.source.elements(first, 0)), start, None)

    def _keeping(self, elements: Elements) -> Elements:
        kept = []
        for element in elements:
            kept.append(snapshot(element))
            yield element
        self.kept, self.length = kept, len(kept)


def snapshot(element: object) -> object:
    """A copy that no later write reaches."""
    return each(lambda x: x.clone() if isinstance(x, Tensor) else x.copy() if isinstance(x, np.ndarray) else x, element)


class Prefetch(Stage):
    def __init__(self, source: Stage, size: int) -> None:
        super().__init__(source)
        self.size, self.columns = size, None

    def elements(self, run: Pass, start: int) -> Elements:
        return prefetched(self.source.values(run, start), self.size)
