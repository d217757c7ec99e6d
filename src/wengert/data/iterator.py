"""One pass over a data set, and the place in it that a checkpoint keeps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from wengert.api.creation import asarray
from wengert.api.state import Commit, Restorable, Snapshot, fitted, require_names
from wengert.core.dtypes import int64
from wengert.core.tree import Tree
from wengert.core.values import ArrayType
from wengert.core.world import job
from wengert.data.stages import Pass, Shuffle, Stage
from wengert.random.stream import shared_key
from wengert.tensors.tensor import Tensor

Shuffles = dict[Shuffle, tuple[int, int]]


def drawn_seed() -> int:
    """The same on all ranks, so that their shards of a shuffled data set do not overlap."""
    return int.from_bytes(shared_key().numpy().astype(">u4").tobytes()) % 2**63


def next_orders(stage: Stage) -> Shuffles:
    return {shuffle: (shuffle.seed, shuffle.passes) for shuffle in stage.shuffles}


def set_orders(orders: Shuffles, begun: bool) -> None:
    for shuffle, (seed, passes) in orders.items():
        shuffle.seed, shuffle.passes = seed, passes + begun


def as_table(orders: Shuffles) -> Tensor:
    return asarray(np.array(list(orders.values()), int64).reshape(-1, 2))


def saved_orders(stage: Stage, state: Mapping[str, Tensor], where: str) -> Shuffles:
    table = fitted(state["shuffles"], ArrayType((len(stage.shuffles), 2), int64), "shuffles", where)
    if (table < 0).any():
        raise ValueError(f"{where}: the saved shuffles are damaged; they have a negative seed or count")
    return {shuffle: (seed, passes) for shuffle, (seed, passes) in zip(stage.shuffles, table.tolist(), strict=True)}


class DatasetIterator(Iterator[Tree], Restorable):
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._go_to(drawn_seed() if stage.functions else 0, next_orders(stage), 0)

    def _go_to(self, key: int, orders: Shuffles, position: int) -> None:
        self._key, self._orders, self._position = key, orders, position
        self._elements: Iterator[Tree] | None = None
        set_orders(orders, begun=True)

    def __next__(self) -> Tree:
        if self._elements is None:
            for line, shuffles in self._stage.deals.items():
                job.orders[line] = ", ".join(x.describe(*self._orders[x]) for x in shuffles)
            self._elements = self._stage.values(Pass(self._key, self._orders), self._position)
        try:
            element = next(self._elements)
        except BaseException as error:
            if not isinstance(error, StopIteration):  # the generators have ended, but the pass has not
                self._elements = None
            raise
        self._position += 1
        return element

    def state_dict(self) -> dict[str, Tensor]:
        """The seeds of the pass, and how many of its elements have been taken."""
        length = -1 if self._stage.length is None else self._stage.length
        numbers = {"position": self._position, "length": length, "key": self._key}
        return Snapshot({name: asarray(x) for name, x in numbers.items()}, shuffles=as_table(self._orders))

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        names, own = ("position", "length", "key"), self._stage.length
        require_names(state, [*names, "shuffles"], where)
        position, length, key = (int(fitted(state[name], ArrayType((), int64), name, where)) for name in names)
        if position < 0 or (own is not None and (length not in (own, -1) or position > own)):
            raise ValueError(f"{where}: it was saved at element {position} of {length}, but this data set has {own}")
        return [partial(self._go_to, key, saved_orders(self._stage, state, where), position)]
