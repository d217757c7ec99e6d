"""Several devices as one, which runs each program on all of them. Its arrays have a part on each."""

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
from wengert.core.world import Intent, World
from wengert.interpreters.placement import Accelerator
from wengert.ops.transfer import move, shards_of


class Rendezvous:
    """Where the threads of one group lay their arrays down."""

    def __init__(self, size: int) -> None:
        self.barrier, self.arrays = threading.Barrier(size), dict[int, np.ndarray]()


class ThreadLink(threading.local):
    """Between devices, each of which has a thread for the time of a call. Arrays go through the host."""

    table: Rendezvous
    rank: int

    def _everyones(self, x: np.ndarray) -> list[np.ndarray]:
        table = self.table
        table.arrays[self.rank] = x
        table.barrier.wait()
        found = [table.arrays[rank] for rank in range(table.barrier.parties)]
        table.barrier.wait()
        return found

    def meet(self, intent: Intent) -> None:
        """All run the same program."""

    def total(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(reduce(np.add, self._everyones(x)))

    def swap(self, x: np.ndarray) -> np.ndarray:
        return np.stack([rows[self.rank] for rows in self._everyones(x)])

    def route(self, x: np.ndarray, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
        rows, result = np.concat(self._everyones(x)), np.zeros_like(x)
        for source, target in pairs:
            if target // len(x) == self.rank:
                result[target % len(x)] = rows[source]
        return result

    def share(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return {name: self._everyones(x)[0] for name, x in arrays.items()}


class MeshAxis(World):
    """The world of each device along one axis of a mesh.

    Attributes:
        groups: The numbers of the devices in each such world, by rank.
        ranks: That of each device.
    """

    def __init__(self, mesh: Mesh, axis: int) -> None:
        self.mesh, self.link = mesh, ThreadLink()
        super().__init__(0, mesh._sizes[axis], self.link)
        numbers = np.arange(len(mesh.members)).reshape(mesh._sizes)
        self.groups: list[list[int]] = np.moveaxis(numbers, axis, -1).reshape(-1, self.size).tolist()
        self.ranks = np.indices(mesh._sizes, int64)[axis].ravel()
        parts = tuple(device._upload(np.asarray(rank)) for device, rank in zip(mesh.members, self.ranks, strict=True))
        self._position = DeviceArray(mesh, parts, ArrayType((), int64))

    def _crosses(self, other: World) -> bool:
        return isinstance(other, MeshAxis) and other.mesh is self.mesh and other is not self


class Mesh(Accelerator):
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
        for part in shards_of(x):
            part.device._wait(part)

    def _reshape_view(self, x: DeviceArray, shape: Shape) -> DeviceArray | None:
        parts = tuple(
            member._reshape_view(part, shape) for member, part in zip(self.members, shards_of(x), strict=True)
        )
        return DeviceArray(self, parts, ArrayType(shape, x.dtype)) if all(parts) else None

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
        parts_by_output = zip(*[future.result() for future in futures], strict=True)
        return [DeviceArray(self.mesh, parts, type) for parts, type in zip(parts_by_output, self.types, strict=True)]

    def _run_member(self, member: int, inputs: Sequence[Value], rendezvous: list[dict[int, Rendezvous]]) -> list[Value]:
        for axis, by_member in zip(self.mesh.axes, rendezvous, strict=True):
            axis.link.table = by_member[member]
            axis.link.rank = int(axis.ranks[member])
        try:
            return self.executables[member]([shards_of(x)[member] for x in inputs])
        except BaseException:
            for shared in {shared for by_member in rendezvous for shared in by_member.values()}:
                shared.barrier.abort()
            raise


mesh_of = cache(Mesh)
