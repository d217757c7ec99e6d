"""Plans memory: every temporary buffer gets a place in one workspace, which later ones reuse."""

import bisect
from collections import defaultdict

from wengert.compiler.kernels import Buffer, Plan, buffers

ALIGNMENT = 64


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Arena:
    def __init__(self) -> None:
        self.size = 0
        self.holes: list[tuple[int, int]] = []  # start and end, in order

    def take(self, nbytes: int) -> int:
        fitting = [hole for hole in self.holes if hole[1] - hole[0] >= nbytes]
        if not fitting:
            start = self.holes.pop()[0] if self.holes and self.holes[-1][1] == self.size else self.size
            self.size = start + nbytes
            return start
        start, end = hole = min(fitting, key=lambda hole: hole[1] - hole[0])
        at = self.holes.index(hole)
        self.holes[at : at + 1] = [(start + nbytes, end)] if start + nbytes < end else []
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        end, at = start + nbytes, bisect.bisect(self.holes, (start, start))
        if at < len(self.holes) and self.holes[at][0] == end:
            end = self.holes.pop(at)[1]
        if at and self.holes[at - 1][1] == start:
            at -= 1
            start = self.holes.pop(at)[0]
        self.holes.insert(at, (start, end))


def place(plan: Plan) -> tuple[dict[Buffer, int], int]:
    """The offset in bytes of each temporary, and the size of the workspace."""
    outside = {*plan.inputs, *plan.outputs}
    used = [[b for b in dict.fromkeys(buffers(step)) if b not in outside and b.data is None] for step in plan.steps]
    dying = defaultdict(list)
    for buffer, last in {buffer: n for n, group in enumerate(used) for buffer in group}.items():
        dying[last].append(buffer)
    arena, offsets = Arena(), dict[Buffer, int]()
    for n, group in enumerate(used):
        for buffer in group:
            if buffer not in offsets:
                offsets[buffer] = arena.take(aligned(max(buffer.nbytes, 1)))
        for buffer in dying[n]:
            arena.give_back(offsets[buffer], aligned(max(buffer.nbytes, 1)))
    return offsets, arena.size
