"""The stages of a data set.

A stage gives its elements from some position on, which is how an iterator is restored. While they are rows of arrays in
memory it gives only their numbers, and a batch then takes all its rows at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from wengert.core.tree import Tree
from wengert.data.columns import Columns
from wengert.data.prefetch import prefetched
from wengert.tensors.tensor import Tensor
from wengert.tree import map as each

Elements: TypeAlias = Iterator[Tree]
_DRAWS = 1024  # random numbers that a shuffle takes at a time


def _from(elements: Elements, start: int) -> Elements:
    """What is passed over is computed at once, so that it draws from the random stream before that is restored."""
    next(itertools.islice(elements, start, start), None)
    return elements


class Stage:
    length: int | None = None
    is_endless = False
    columns: Columns | None = None  # if the elements are numbers of its rows
    reshuffles = False  # each pass has another order

    def __init__(self, source: Stage | None = None) -> None:
        self.shuffles: list[Shuffle] = [] if source is None else source.shuffles
        if source is not None:
            self.source, self.length, self.is_endless = source, source.length, source.is_endless
            self.columns, self.reshuffles = source.columns, source.reshuffles

    def elements(self, start: int) -> Elements:
        raise NotImplementedError

    def values(self, start: int) -> Elements:
        return self.elements(start) if self.columns is None else map(self.columns.row, self.elements(start))


class Slices(Stage):
    def __init__(self, columns: Columns) -> None:
        super().__init__()
        self.columns, self.length, self.numbers = columns, columns.length, range(columns.length)

    def elements(self, start: int) -> Elements:
        return iter(self.numbers[start:])


class Generated(Stage):
    def __init__(self, generate: Callable[[], Iterable[object]]) -> None:
        super().__init__()
        self.generate = generate

    def elements(self, start: int) -> Elements:
        return _from(iter(self.generate()), start)


class Window(Stage):
    """Every `step`-th element from `first` up to `stop`."""

    def __init__(self, source: Stage, first: int, stop: int | None, step: int = 1) -> None:
        super().__init__(source)
        self.first, self.stop, self.step = first, stop, step
        if source.length is not None or (source.is_endless and stop is not None):
            self.length = len(range(stop or 0 if source.length is None else source.length)[first:stop:step])
        self.is_endless = source.is_endless and stop is None

    def elements(self, start: int) -> Elements:
        first = self.first + start * self.step
        count = None if self.stop is None else max(self.stop - first, 0)
        return itertools.islice(self.source.elements(first), 0, count, self.step)


class EqualShard(Stage):
    """Element `index` of each whole run of `count`."""

    def __init__(self, source: Stage, count: int, index: int) -> None:
        super().__init__(source)
        self.count, self.index, self.length = count, index, source.length and source.length // count

    def elements(self, start: int) -> Elements:
        runs = _runs(self.source.elements(start * self.count), self.count)
        return (run[self.index] for run in runs if len(run) == self.count)


def _runs(elements: Elements, size: int) -> Iterator[list[Tree]]:
    return iter(lambda: list(itertools.islice(elements, size)), [])


def _apply_each(f: Callable[[Tree], object], elements: Elements) -> Elements:
    """Unlike `map`, a generator does not let a `StopIteration` from `f` end the data unseen."""
    for element in elements:
        yield f(element)


class Map(Stage):
    def __init__(self, source: Stage, f: Callable[[Tree], object]) -> None:
        super().__init__(source)
        self.f, self.columns = f, None

    def elements(self, start: int) -> Elements:
        return _apply_each(self.f, self.source.values(start))


class Filter(Stage):
    def __init__(self, source: Stage, keeps: Callable[[Tree], object]) -> None:
        super().__init__(source)
        self.keeps, self.columns, self.length, self.is_endless = keeps, None, None, False

    def elements(self, start: int) -> Elements:
        return _from((x for x in self.source.values(0) if self.keeps(x)), start)


class Shuffle(Stage):
    """The order is decided by the seed and the number of passes that have begun."""

    def __init__(self, source: Stage, size: int | None, seed: int, reshuffles: bool) -> None:
        super().__init__(source)
        self.size, self.seed, self.passes, self.counts = size, seed, 0, reshuffles
        self.shuffles, self.reshuffles = [*source.shuffles, self], source.reshuffles or reshuffles

    def elements(self, start: int) -> Elements:
        rng = np.random.default_rng([self.seed, self.passes])
        self.passes += self.counts
        return _from(self._mixed(self.source.elements(0), rng), start)

    def _mixed(self, elements: Elements, rng: np.random.Generator) -> Elements:
        waiting = list(itertools.islice(elements, self.size))
        places = (place for _ in itertools.count() for place in rng.integers(len(waiting), size=_DRAWS).tolist())
        for element, place in zip(elements, places, strict=False):
            yield waiting[place]
            waiting[place] = element
        yield from map(waiting.__getitem__, rng.permutation(len(waiting)).tolist())


class Batch(Stage):
    def __init__(self, source: Stage, size: int, drops: bool, join: Callable[[Sequence[Tree]], object]) -> None:
        super().__init__(source)
        self.size, self.least, self.join, self.columns = size, size if drops else 1, join, None
        self.length = source.length and (source.length + size - self.least) // size

    def elements(self, start: int) -> Elements:
        runs = _runs(self.source.elements(start * self.size), self.size)
        return (self.join(run) for run in runs if len(run) >= self.least)


class Repeat(Stage):
    def __init__(self, source: Stage, count: int | None) -> None:
        super().__init__(source)
        self.count, self.reshuffles = count, False  # to take from it is to bound the steps, not to split the data
        self.length = 0 if 0 in (count, source.length) else count and source.length and count * source.length
        self.is_endless = self.length != 0 and (source.is_endless or (count is None and source.length is not None))

    def elements(self, start: int) -> Elements:
        if not self.source.length:
            return _from(self._rounds(0, iter(())), start)
        done, rest = divmod(min(start, self.length or start), self.source.length)
        for _ in range(done):  # the shuffles count the passes
            self.source.elements(0)
        return self._rounds(done + 1, self.source.elements(rest)) if rest else self._rounds(done, iter(()))

    def _rounds(self, done: int, begun: Elements) -> Elements:
        yield from begun
        for _ in itertools.count() if self.count is None else range(done, self.count):
            elements = self.source.elements(0)
            if not (first := list(itertools.islice(elements, 1))):
                return
            yield from itertools.chain(first, elements)


class Cache(Stage):
    def __init__(self, source: Stage) -> None:
        super().__init__(source)
        self.kept: list[Tree] | None = None
        self.reshuffles = False

    def elements(self, start: int) -> Elements:
        if self.kept is not None:
            return map(_snapshot, self.kept[start:])
        counts = [shuffle.passes for shuffle in self.shuffles]
        elements = self._keeping(self.source.elements(0))
        for shuffle, count in zip(self.shuffles, counts, strict=True):  # a restored run must keep the same order
            shuffle.passes = count
        return _from(elements, start)

    def _keeping(self, elements: Elements) -> Elements:
        kept = []
        for element in elements:
            kept.append(_snapshot(element))
            yield element
        self.kept, self.length = kept, len(kept)


def _snapshot(element: object) -> object:
    """So that a write to an element does not reach the later passes."""
    return each(lambda x: x.clone() if isinstance(x, Tensor) else x.copy() if isinstance(x, np.ndarray) else x, element)


class Prefetch(Stage):
    def __init__(self, source: Stage, size: int) -> None:
        super().__init__(source)
        self.size, self.columns = size, None

    def elements(self, start: int) -> Elements:
        return prefetched(self.source.values(start), self.size)
