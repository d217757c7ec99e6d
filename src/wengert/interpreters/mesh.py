"""Several devices as one, which runs each program on all of them. Its arrays have a part on each."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce

import numpy as np

from wengert.core.devices import CPU, DeviceArray
from wengert.core.dtypes import int64
from wengert.core.ir.program import Program
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value, type_of
from wengert.core.world import Intent, World
from wengert.interpreters.placement import Accelerator, Run
from wengert.ops.transfer import move, parts_of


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
        return np.asarray(CPU._receive(parts_of(x)[0]))

    def _wait(self, x: DeviceArray) -> None:
        for part in parts_of(x):
            part.device._wait(part)

    def _reshaped(self, x: DeviceArray, shape: Shape) -> DeviceArray | None:
        parts = tuple(device._reshaped(part, shape) for device, part in zip(self.members, parts_of(x), strict=True))
        return DeviceArray(self, parts, ArrayType(shape, x.dtype)) if all(parts) else None

    def _compile(self, program: Program, updates: Mapping[int, int]) -> Run:
        return self.members[0]._compile_for(self, program, updates) or self._in_threads(program)

    def _in_threads(self, program: Program) -> Run:
        runs = [device._compile(program, {}) for device in self.members]

        def on_member(
            number: int, inputs: Sequence[DeviceArray], tables: list[dict[int, Rendezvous]]
        ) -> list[DeviceArray]:
            for axis, seats in zip(self.axes, tables, strict=True):
                axis.link.table, axis.link.rank = seats[number], int(axis.ranks[number])
            try:
                return runs[number]([parts_of(x)[number] for x in inputs], ())
            except BaseException:
                for table in {table for seats in tables for table in seats.values()}:
                    table.barrier.abort()
                raise

        def run(inputs: Sequence[DeviceArray], spare: Collection[int]) -> list[DeviceArray]:
            tables = [
                {n: table for group in axis.groups for table in [Rendezvous(axis.size)] for n in group}
                for axis in self.axes
            ]
            with ThreadPoolExecutor(len(runs)) as pool:
                futures = [pool.submit(on_member, number, inputs, tables) for number in range(len(runs))]
            for future in sorted(futures, key=lambda x: isinstance(x.exception(), threading.BrokenBarrierError)):
                future.result()  # so the cause is raised, and not what it did to the others
            return [
                DeviceArray(self, parts, type_of(parts[0]))
                for parts in zip(*[x.result() for x in futures], strict=True)
            ]

        return run


mesh_of = cache(Mesh)
