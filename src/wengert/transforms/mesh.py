"""Several devices as one, which runs each program on all of them. Its arrays have a part on each."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import cast

import numpy as np

from wengert.core.devices import CPU, Placed
from wengert.core.dtypes import int64
from wengert.core.program import Program
from wengert.core.values import Value, type_of
from wengert.core.world import Intent, World
from wengert.ops.shaping import reshape
from wengert.ops.transfer import Spread, Way
from wengert.transforms.placement import Accelerator


class Table:
    """Where the threads of one run lay their arrays down."""

    def __init__(self, size: int) -> None:
        self.barrier, self.arrays = threading.Barrier(size), dict[int, np.ndarray]()


class ThreadLink(threading.local):
    """Between the devices of a mesh, each of which has a thread for the time of a call. Arrays go through the host."""

    table: Table | None = None
    rank = 0

    def _everyones(self, x: np.ndarray) -> list[np.ndarray]:
        if (table := self.table) is None:
            raise TypeError("pmap: over several devices Python cannot read the result of a collective; use wg.cond")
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


class Mesh(Accelerator):
    def __init__(self, members: tuple[Accelerator, ...]) -> None:
        super().__init__("+".join(device.name for device in members))
        self._members = self.members = members
        self.link = ThreadLink()
        self.world = World(0, len(members), self.link)
        self.world._position = reshape(Spread(CPU, self, Way.ROWS)(np.arange(len(members), dtype=int64)), ())

    def _description(self) -> str:
        return "a mesh"

    def _upload(self, array: np.ndarray) -> Value:
        return Spread(CPU, self, Way.ALL)(array)

    def _download(self, x: Placed) -> np.ndarray:
        return np.asarray(_parts(x)[0].lower()).reshape(x.shape)

    def _wait(self) -> None:
        for device in self.members:
            device._wait()

    def _compile(self, program: Program) -> Callable[[Sequence[Placed]], list[Placed]]:
        runs = [device._compile(program) for device in self.members]

        def on_member(rank: int, inputs: Sequence[Placed], table: Table) -> list[Placed]:
            self.link.table, self.link.rank = table, rank
            try:
                return runs[rank]([_parts(x)[rank] for x in inputs])
            except BaseException:
                table.barrier.abort()
                raise

        def run(inputs: Sequence[Placed]) -> list[Placed]:
            table = Table(len(runs))
            with ThreadPoolExecutor(len(runs)) as pool:
                futures = [pool.submit(on_member, rank, inputs, table) for rank in range(len(runs))]
            for future in sorted(futures, key=lambda x: isinstance(x.exception(), threading.BrokenBarrierError)):
                future.result()  # so the cause is raised, and not what it did to the others
            return [
                Placed(self, parts, type_of(parts[0])) for parts in zip(*[x.result() for x in futures], strict=True)
            ]

        return run


def _parts(x: Placed) -> tuple[Placed, ...]:
    return cast("tuple[Placed, ...]", x.memory)


mesh_of = cache(Mesh)
