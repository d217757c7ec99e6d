"""The processes of a job, and the named axes that may span them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from wengert.core.op import staging
from wengert.core.values import ArrayType, Value

T = TypeVar("T")
Pairs = tuple[tuple[int, int], ...]  # each a source and a target


class Replicas(NamedTuple):
    """Tensors that must be equal on all ranks that report them."""

    caller: str
    names: tuple[str, ...]
    types: tuple[ArrayType, ...]
    remedy: str


class Offer(NamedTuple):
    """Values that are averaged if every rank offers some under the same key."""

    key: bytes
    values: np.ndarray


class Intent(NamedTuple):
    """What a rank is about to do together with the others. All must mean the same, and have come the same way."""

    what: str
    details: tuple[str, ...] = ()
    path: tuple[str, ...] | None = None  # the branches that compiled code has taken; unknown in eager code
    load: str = ""  # the type of what is sent, which a map around the collective changes
    orders: tuple[tuple[str, str], ...] = ()  # those of `job.orders`
    subject: str | None = None  # the model or optimizer, where it is known


class Link(Protocol):
    """Moves arrays between ranks. Each move follows a `meet`."""

    def meet(self, intent: Intent) -> None:
        """Wait for all ranks, and raise in all if their intents differ."""

    def total(self, x: np.ndarray) -> np.ndarray: ...

    def swap(self, x: np.ndarray) -> np.ndarray:
        """`x` has a row for each rank, and the result a row from each."""

    def route(self, x: np.ndarray, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
        """Rows, which are numbered through all ranks, go from source to target. One that gets nothing is zero."""

    def share(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Those of rank 0."""


class World:
    """The processes of a job. `wg.distributed.init()` gives it.

    Attributes:
        rank: The number of this process, from 0.
        size: How many there are.
    """

    def __init__(self, rank: int = 0, size: int = 1, link: Link | None = None) -> None:
        self.rank, self.size, self._link = rank, size, link
        self._position: Value = np.array(rank, np.int64)  # on a mesh, each device has its own

    def _crosses(self, other: World) -> bool:
        """Whether the two run along different axes of one mesh."""
        return False

    def barrier(self) -> None:
        """Wait until every rank has come to a barrier."""
        if staging.level is not None:
            raise RuntimeError("barrier: a compiled function would wait only while it is traced; call it outside")
        if self._link is not None:
            self._link.meet(Intent("barrier"))

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}>"


ALONE = World()  # of an axis that was given no world


class Orders:
    """How the passes that have begun since the ranks last met are shuffled, by the line that shards them."""

    def __init__(self) -> None:
        self.latest: dict[str, str] = {}
        self.all: set[tuple[str, str]] = set()

    def __setitem__(self, line: str, order: str) -> None:
        self.latest[line] = order
        self.all.add((line, order))


class _Job:
    def __init__(self) -> None:
        self.world = ALONE  # until `init` is called
        self.orders = Orders()
        self.offers: list[Offer] = []  # for the next meeting
        self.means: dict[int, np.ndarray] = {}  # of the offers that all ranks made, by their position on this rank
        # Fingerprints of tensors that must be equal on all ranks. They travel with the next collective's message.
        self.fingerprints: dict[Replicas, np.ndarray] = {}
        self.may_split_weights = False  # a `pmap` has taken more than a number for each shard


job = _Job()


class Axis(NamedTuple):
    """A mapped axis, of which each rank of `world` holds so many `lanes`."""

    name: Hashable
    lanes: int
    world: World = ALONE

    @property
    def size(self) -> int:
        return self.lanes * self.world.size

    def own(self) -> Value:
        """The numbers of this rank's lanes."""
        return self.world._position * self.lanes + np.arange(self.lanes, dtype=np.int64)
