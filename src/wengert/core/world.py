"""Ranks, the communicator between them, and the named axes that may span them.

A *world* is a group of ranks that run the same program and call collectives together, like a process group in
`torch.distributed`. Its ranks are the processes of an MPI job, or the devices along one axis of a mesh.

Ranks that call different collectives would hang or mix up their data. So every collective starts with a *consistency
check*: the ranks compare a description of what they are about to do, and all of them raise if it differs. Other state
that the ranks must agree on, such as their weights and the order of their data, is queued in `job` and compared in the
same message.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from wengert.core.op import staging
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value

SourceTargetPairs = tuple[tuple[int, int], ...]


class ReplicatedTensors(NamedTuple):
    """The description of some tensors that must be equal on all ranks that register the same description."""

    caller: str  # the function that asked for the comparison
    names: tuple[str, ...]
    types: tuple[ArrayType, ...]
    remedy: str  # the advice in the error message


class AverageRequest(NamedTuple):
    """Values that the next consistency check averages over the ranks, if every rank has a request with the same key."""

    key: bytes
    values: np.ndarray


class SizedText(NamedTuple):
    """A message that contains a shape or a size, such as "with 4 shards".

    The sizes are kept apart from the text, so that `jit` can replace symbolic sizes with their values in each call.
    """

    before: str
    sizes: Shape | int
    after: str = ""

    def __str__(self) -> str:
        return f"{self.before}{self.sizes}{self.after}"


CallDetail = str | SizedText


class CollectiveSignature(NamedTuple):
    """The description of a collective call that the ranks compare in the consistency check, and show in its error."""

    operation: str  # such as "psum over 'i' at train.py:12"
    details: tuple[CallDetail, ...] = ()  # the arguments, such as "on float32 of shape (3,)"
    branches: tuple[str, ...] | None = None  # the branches that led here in compiled code; None in eager code
    payload: str = ""  # the dtype and shape that are sent, which under `vmap` differ from those in `details`
    shard_orders: tuple[tuple[str, str], ...] = ()  # entries of `ShardOrders`
    model_label: str | None = None  # the model or optimizer whose gradients are averaged, if it is known


class Communicator(Protocol):
    """The collectives on NumPy arrays that a world provides. Callers run the consistency check before each of them."""

    def check_consistency(self, signature: CollectiveSignature) -> None:
        """Wait for all ranks, as a barrier does, and raise on all of them if their signatures differ."""

    def all_reduce_sum(self, x: np.ndarray) -> np.ndarray:
        """Return the elementwise sum of every rank's `x`. For booleans, return the logical or."""

    def all_to_all(self, x: np.ndarray) -> np.ndarray:
        """Send `x[n]` to rank `n`, and return an array whose row `n` came from rank `n`."""

    def permute(self, x: np.ndarray, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
        """Send row `source` to row `target` for each pair, and return this rank's rows.

        Rows are numbered across all ranks, as if every rank's `x` were concatenated. A row that is no target is zero.
        """

    def broadcast(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Return the `arrays` of rank 0."""


class World:
    """The processes of a job, which are called ranks. Get it from `wg.distributed.init()`.

    Pass it to `pmap` as `devices` to map over the shards of all ranks.

    Attributes:
        rank: The index of this process, from 0.
        size: The number of processes.

    >>> world = wg.distributed.init()
    >>> world.rank, world.size
    (0, 1)
    """

    def __init__(self, rank: int = 0, size: int = 1, communicator: Communicator | None = None) -> None:
        self.rank, self.size = rank, size
        self._communicator = communicator  # None in a world of one rank
        # The rank as an array, for use in programs. On a mesh, it holds a different number on each device.
        self._rank_array: Value = np.array(rank, np.int64)

    def _is_other_axis_of_same_mesh(self, other: World) -> bool:
        """Return whether the two worlds run along different axes of one mesh."""
        return False

    def barrier(self) -> None:
        """Wait until every rank has called `barrier`. It cannot be called inside `jit`."""
        if staging.level is not None:
            raise RuntimeError("barrier: a compiled function would wait only while it is traced; call it outside")
        if self._communicator is not None:
            self._communicator.check_consistency(CollectiveSignature("barrier"))

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}>"


SINGLE_RANK = World()  # the world of one rank, which an axis has unless it spans processes or devices


class ShardOrders:
    """The order of the data in each pass over a sharded dataset that has begun since the last consistency check.

    Ranks that shuffle differently before `Dataset.shard` read overlapping shards, so the next check compares these
    entries. Each consists of the source line of the `shard` call and a description, such as "seed 0 in pass 1".
    """

    def __init__(self) -> None:
        self.latest: dict[str, str] = {}  # only the latest pass for each line
        self.all: set[tuple[str, str]] = set()

    def __setitem__(self, line: str, order: str) -> None:
        self.latest[line] = order
        self.all.add((line, order))


class _JobState:
    """This process's world, and the data that waits for the next consistency check."""

    def __init__(self) -> None:
        self.world = SINGLE_RANK  # until `wg.distributed.init` is called
        self.orders = ShardOrders()
        self.fingerprints: dict[ReplicatedTensors, np.ndarray] = {}  # see `ops/replica_check.py`
        self.average_requests: list[AverageRequest] = []
        self.averages: dict[int, np.ndarray] = {}  # the results, by the index that the request had on this rank
        # Set once a `pmap` over the ranks has received shards that are not scalars. Those may be slices of a weight, so
        # from then on a weight that differs between the ranks need not be a mistake.
        self.may_split_weights = False


job = _JobState()


class Axis(NamedTuple):
    """An axis that `vmap` or `pmap` maps over. Each rank of `world` holds an equal, contiguous range of its shards."""

    name: Hashable
    local_size: int  # the number of shards on each rank
    world: World = SINGLE_RANK

    @property
    def size(self) -> int:
        """The number of shards on all ranks together."""
        return self.local_size * self.world.size
