"""Plans memory: every temporary buffer gets a place in one workspace, which later ones reuse."""

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence

from wengert.compiler.kernels import Buffer, HostCall, Kernel, Plan, Repeat, Step, Verify, access_of, buffers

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


def _last_uses(steps: Sequence[Step]) -> tuple[list[list[Buffer]], dict[Buffer, int]]:
    """The buffers of each step, those in loops included, and the position of the last step that needs each buffer."""
    used: list[list[Buffer]] = []
    last: dict[Buffer, int] = {}

    def visit(steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Repeat):
                # What comes from before the loop is needed again in the next round.
                lasting = [*step.carry, *[buffer for buffer in buffers(step) if buffer in last]]
                used.append(step.carry)
                last.update(dict.fromkeys(step.carry, len(used) - 1))
                visit(step.body)
            else:
                used.append(lasting := list(buffers(step)))
            last.update(dict.fromkeys(lasting, len(used) - 1))

    visit(steps)
    return used, last


def place(plan: Plan) -> tuple[dict[Buffer, int], int]:
    """The offset in bytes of each temporary, and the size of the workspace."""
    outside, (used, last) = {*plan.inputs, *plan.outputs}, _last_uses(plan.steps)
    arena, offsets, dying = Arena(), dict[Buffer, int](), defaultdict(list)
    for n, group in enumerate(used):
        for buffer in group:
            if buffer not in offsets and buffer not in outside and buffer.data is None:
                offsets[buffer] = arena.take(aligned(max(buffer.nbytes, 1)))
                dying[last[buffer]].append(buffer)
        for buffer in dying[n]:
            arena.give_back(offsets[buffer], aligned(max(buffer.nbytes, 1)))
    return offsets, arena.size


def in_place(plan: Plan, updates: Mapping[int, int]) -> dict[int, int]:
    """Those `updates`, from output to input, for which the two may be the same memory.

    The output is first written after the last step that can fail, and the input is not read after that.
    """
    born: dict[Buffer, int] = {}
    last_read: dict[Buffer, int] = {}
    last_risk = -1
    for n, step in enumerate(plan.steps if updates else ()):
        last_read.update((access.buffer, n) for access in step.reads())
        for access in step.writes():
            born.setdefault(access.buffer, n)
        last_risk = n if isinstance(step, Verify | HostCall | Repeat) else last_risk  # Ctrl-C can end a loop

    def is_safe(new: Buffer, old: Buffer) -> bool:
        first, last = born.get(new, -1), last_read.get(old, -1)
        return first > last_risk and (last < first or (last == first and _keeps_step(plan.steps[first], new, old)))

    return {new: old for new, old in updates.items() if is_safe(plan.outputs[new], plan.inputs[old])}


def _keeps_step(step: Step, new: Buffer, old: Buffer) -> bool:
    """Whether each element of `old` is read only where that of `new` is computed."""
    if not isinstance(step, Kernel) or len(step.nests) > 1:
        return False
    (nest,) = step.nests
    store, *others = [store for store in nest.stores if store.access.buffer is new]
    loads = [node for node in nest.nodes if (access := access_of(node)) and access.buffer is old]
    is_plain = not others and store.combine is None and not nest.is_ordered
    return is_plain and all(not node.args and node.detail == store.access._replace(buffer=old) for node in loads)
