"""A mesh: a grid of accelerators that acts as one device, on which `pmap` runs.

An array on a mesh has one shard on each member, and every member runs the same program on its own shards. Collectives
communicate along one axis of the grid.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce

import numpy as np

from wengert.core.devices import CPU, DeviceArray
from wengert.core.dtypes import int64
from wengert.core.executable import Executable
from wengert.core.ir.program import Program
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.core.world import CollectiveSignature, World
from wengert.interpreters.placement import Accelerator
from wengert.ops.transfer import move, shards_of


class Rendezvous:
    """The state through which the threads of one group of devices exchange arrays."""

    def __init__(self, size: int) -> None:
        self.barrier = threading.Barrier(size)
        self.arrays_by_rank: dict[int, np.ndarray] = {}


class ThreadCommunicator(threading.local):
    """Implements `Communicator` between the threads of a `ThreadedExecutable`, through host memory.

    Each thread drives one device, and sets its own `rendezvous` and `rank` before it runs the program.
    """

    rendezvous: Rendezvous
    rank: int

    def _all_gather(self, x: np.ndarray) -> list[np.ndarray]:
        """Return every rank's `x`, in the order of the ranks."""
        rendezvous = self.rendezvous
        rendezvous.arrays_by_rank[self.rank] = x
        rendezvous.barrier.wait()
        arrays = [rendezvous.arrays_by_rank[rank] for rank in range(rendezvous.barrier.parties)]
        rendezvous.barrier.wait()  # No thread may store its next array before all have read the current arrays.
        return arrays

    def check_consistency(self, signature: CollectiveSignature) -> None:
        """Skip the consistency check. All members run the same program, so they call the same collectives."""

    def all_reduce_sum(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(reduce(np.add, self._all_gather(x)))

    def all_to_all(self, x: np.ndarray) -> np.ndarray:
        return np.stack([rows[self.rank] for rows in self._all_gather(x)])

    def permute(self, x: np.ndarray, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
        all_rows = np.concat(self._all_gather(x))
        result = np.zeros_like(x)
        for source, target in pairs:
            target_rank, target_row = divmod(target, len(x))
            if target_rank == self.rank:
                result[target_row] = all_rows[source]
        return result

    def broadcast(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return {name: self._all_gather(x)[0] for name, x in arrays.items()}


class MeshAxis(World):
    """The world for collectives along one axis of a mesh.

    The members whose coordinates differ only along this axis form a group, and communicate only within that group. One
    object serves all groups, because they all run the same program.

    Attributes:
        groups: For each group, the indices of its devices in `mesh.members`, in the order of their ranks.
        ranks: For each member of the mesh, its rank in its group.
    """

    def __init__(self, mesh: Mesh, axis: int) -> None:
        self.mesh = mesh
        self.communicator = ThreadCommunicator()
        super().__init__(0, mesh._sizes[axis], self.communicator)
        member_indices = np.arange(len(mesh.members)).reshape(mesh._sizes)
        self.groups: list[list[int]] = np.moveaxis(member_indices, axis, -1).reshape(-1, self.size).tolist()
        self.ranks = np.indices(mesh._sizes, int64)[axis].ravel()
        shards = tuple(device._upload(np.asarray(rank)) for device, rank in zip(mesh.members, self.ranks, strict=True))
        self._rank_array = DeviceArray(mesh, shards, ArrayType((), int64))

    def _is_other_axis_of_same_mesh(self, other: World) -> bool:
        return isinstance(other, MeshAxis) and other.mesh is self.mesh and other is not self


class Mesh(Accelerator):
    """A grid of accelerators. Get one from `get_mesh`.

    Args:
        members: The devices, in row-major order.
        sizes: The shape of the grid.
    """

    def __init__(self, members: tuple[Accelerator, ...], sizes: tuple[int, ...]) -> None:
        super().__init__("+".join(device.name for device in members))
        self._members = self.members = members
        self._sizes = sizes
        self.axes = [MeshAxis(self, axis) for axis in range(len(sizes))]

    def _description(self) -> str:
        return "a mesh"

    def _upload(self, array: np.ndarray) -> Value:
        return move(array, self)

    def _download(self, x: DeviceArray) -> np.ndarray:
        return np.asarray(CPU._receive(shards_of(x)[0]))

    def _wait(self, x: DeviceArray) -> None:
        for shard in shards_of(x):
            shard.device._wait(shard)

    def _reshape_view(self, x: DeviceArray, shape: Shape) -> DeviceArray | None:
        views = tuple(
            member._reshape_view(shard, shape) for member, shard in zip(self.members, shards_of(x), strict=True)
        )
        return DeviceArray(self, views, ArrayType(shape, x.dtype)) if all(views) else None

    def _compile(self, program: Program, updates: Mapping[int, int]) -> Executable:
        return self.members[0]._compile_for_mesh(self, program, updates) or ThreadedExecutable(self, program)


class ThreadedExecutable(Executable):
    """Runs a program on each member of a mesh in a thread of its own, for a backend that cannot replicate programs."""

    def __init__(self, mesh: Mesh, program: Program) -> None:
        self.mesh = mesh
        self.types = [atom.type for atom in program.outputs]
        self.executables = [member._compile(program, {}) for member in mesh.members]

    def __call__(self, inputs: Sequence[Value], donated: Collection[int] = ()) -> list[Value]:
        # For each axis of the mesh, the rendezvous that each member shares with its neighbors along that axis.
        rendezvous: list[dict[int, Rendezvous]] = [{} for _ in self.mesh.axes]
        for axis, by_member in zip(self.mesh.axes, rendezvous, strict=True):
            for group in axis.groups:
                by_member.update(dict.fromkeys(group, Rendezvous(axis.size)))
        count = len(self.executables)
        with ThreadPoolExecutor(count) as pool:
            futures = [pool.submit(self._run_member, member, inputs, rendezvous) for member in range(count)]
        # A member that fails breaks the barriers of the others. Raise its error, and not theirs.
        for future in sorted(futures, key=lambda x: isinstance(x.exception(), threading.BrokenBarrierError)):
            future.result()
        shards_by_output = zip(*[future.result() for future in futures], strict=True)
        return [DeviceArray(self.mesh, shards, type) for shards, type in zip(shards_by_output, self.types, strict=True)]

    def _run_member(self, member: int, inputs: Sequence[Value], rendezvous: list[dict[int, Rendezvous]]) -> list[Value]:
        for axis, by_member in zip(self.mesh.axes, rendezvous, strict=True):
            axis.communicator.rendezvous = by_member[member]
            axis.communicator.rank = int(axis.ranks[member])
        try:
            return self.executables[member]([shards_of(x)[member] for x in inputs])
        except BaseException:
            for shared in {shared for by_member in rendezvous for shared in by_member.values()}:
                shared.barrier.abort()
            raise


# Devices are compared by identity, so the same members and sizes must always give the same mesh.
get_mesh = cache(Mesh)
