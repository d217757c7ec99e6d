"""One pass over a data set, and the place in it that a checkpoint keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from wengert.api.creation import asarray
from wengert.api.state import Commit, Restorable, fitted, require_names
from wengert.core.dtypes import int64
from wengert.core.tree import Tree
from wengert.core.values import ArrayType
from wengert.data.stages import Pass, Stage
from wengert.random.stream import next_key
from wengert.tensors.tensor import Tensor

_UNDRAWN = -1


def drawn_seed() -> int:
    return int.from_bytes(next_key().numpy().astype(">u4").tobytes()) % 2**63


class Place:
    """By default the start of the next pass."""

    def __init__(self, stage: Stage, position: int = 0, key: int = _UNDRAWN) -> None:
        self.stage, self.position, self.key = stage, position, key
        self.shuffles = {shuffle: (shuffle.seed, shuffle.passes) for shuffle in stage.shuffles}
        self.is_over = False

    def begin(self) -> Iterator[Tree]:
        if self.key == _UNDRAWN:
            self.key = drawn_seed() if self.stage.functions else 0
        for shuffle, (_, passes) in self.shuffles.items():
            shuffle.passes = passes + 1
        return self.stage.values(Pass(self.key, self.shuffles), self.position)

    def state(self) -> dict[str, Tensor]:
        shuffles = np.array(list(self.shuffles.values()), int64).reshape(-1, 2)
        return {"position": asarray(self.position), "key": asarray(self.key), "shuffles": asarray(shuffles)}


def saved_place(stage: Stage, state: Mapping[str, Tensor], where: str) -> Callable[[], Place]:
    """Raises if `state` does not fit. The result sets the shuffles back, and gives the place."""
    shapes = {"position": (), "key": (), "shuffles": (len(stage.shuffles), 2)}
    require_names(state, shapes, where)
    position, key, shuffles = (fitted(state[x], ArrayType(shapes[x], int64), x, where).tolist() for x in shapes)
    if position < 0 or (stage.length is not None and position > stage.length):
        raise ValueError(f"{where}: it was saved at element {position}, but here the data set has {stage.length}")

    def rewind() -> Place:
        for shuffle, (seed, passes) in zip(stage.shuffles, shuffles, strict=True):
            shuffle.seed, shuffle.passes = seed, passes
        return Place(stage, position, key)

    return rewind


class DatasetIterator(Iterator[Tree], Restorable):
    """It tells `on_load` of a place that it is restored to."""

    def __init__(self, place: Place, on_load: Callable[[Place], None]) -> None:
        self._place, self._on_load = place, on_load
        self._elements: Iterator[Tree] | None = place.begin()

    def __next__(self) -> Tree:
        if self._elements is None:
            self._elements = self._place.begin()
        try:
            element = next(self._elements)
        except StopIteration:
            self._place.is_over = True
            raise
        self._place.position += 1
        return element

    def state_dict(self) -> dict[str, Tensor]:
        """The seeds of the pass, and how many elements have been taken."""
        return self._place.state()

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        rewind = saved_place(self._place.stage, state, where)

        def commit() -> None:
            self._place, self._elements = rewind(), None
            self._on_load(self._place)

        return [commit]
