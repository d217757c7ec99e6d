"""When history is pruned: often while that frees memory, and otherwise so seldom that it takes no noticeable time."""

import gc
import operator
import weakref

from wengert.core.locks import Lock
from wengert.tensors import leaks, pruning
from wengert.transforms.recording import NODE_WORK, Node, clock
from wengert.transforms.reverse import ancestry

_SLACK = 64 << 10  # bytes of orphans that may gather between two sweeps
_CYCLES = 16 << 20  # bytes of lasting history, beyond which Python is asked to collect its garbage
_PATIENCE = 64  # the most work between two sweeps, for each node that a sweep visits
_FEW = 16  # nodes
_CENSUS = 256  # the least work between two countings of the live nodes


class HistoryCollector:
    """Holds a weak reference to every node, since a loss that is kept in a list is no ancestor of any later result.

    Work is counted in recorded nodes, and a node with large values counts as several.
    """

    def __init__(self) -> None:
        self.nodes: list[weakref.ref[Node]] = []
        self.budget = self._granted = 0
        self._period = self._due = float(_FEW)  # the work between two sweeps, and until the next
        self._peak = 0  # live nodes at recent sweeps
        self._swept_at = -1
        self._cycles_at = _CYCLES
        self._warning = leaks.LeakWarning()
        self._lock = Lock()

    def run(self, latest: Node) -> None:
        self._due -= (self._granted - self.budget) / NODE_WORK
        self._grant(_CENSUS)
        lock = self._lock.current
        if (self._due <= 0 or not self._warning.suspects) and lock.acquire(blocking=False):
            try:
                count = self._census()
                if self._due <= 0 or count > 4 * self._peak + 2 * _FEW:
                    self._sweep(count)
                self._grant(min(self._due, 2 * count + _CENSUS))
            finally:
                lock.release()
        if self._warning.suspects:
            self._grant(0)  # so that every node comes here
            self._warning.follow(latest)

    def prune(self) -> int:
        """Returns about how many bytes that has released."""
        nodes = ancestry(self._live())
        exposed = pruning.exposed_among(nodes)
        released = pruning.sever_orphans(nodes, exposed)
        pruning.merge_freed(nodes, exposed)
        known = self.nodes[:]
        self.nodes[: len(known)] = [ref for ref in known if (node := ref()) and any(node.parents)]
        return released

    def after_garbage_collection(self, phase: str, info: dict[str, int]) -> None:
        """A full collection also drops the references to dead nodes, so that memory can be measured after it."""
        if info["generation"] == 2 and phase == "stop" and (lock := self._lock.current).acquire(blocking=False):
            try:
                self._census()
            finally:
                lock.release()

    def _grant(self, work: float) -> None:
        self.budget = self._granted = int(work * NODE_WORK)

    def _live(self) -> list[Node]:
        return list(filter(None, map(operator.call, self.nodes)))

    def _census(self) -> int:
        known = self.nodes[:]  # other threads go on appending
        self.nodes[: len(known)] = filter(operator.call, known)
        return len(self.nodes)

    def _sweep(self, count: int) -> None:
        size, is_intact = leaks.estimate_bytes(self._live()), pruning.is_intact(self._live())
        # A small history stays whole, so that `draw` shows it even if its leaves were temporary.
        released = 0 if is_intact or (count < 4 * _FEW and size < _SLACK / 2) else self.prune()
        size = leaks.estimate_bytes(self._live()) if released else size
        if size > self._cycles_at and gc.isenabled() and any(x.time < self._swept_at for x in self._live()[:1]):
            # An old model in a reference cycle holds all later history, and Python counts objects rather than bytes.
            gc.collect()
            in_cycles = 0 if pruning.is_intact(self._live()) else self.prune()
            self._cycles_at = _CYCLES if in_cycles > _CYCLES / 2 else 2 * size
            released, size = released + in_cycles, leaks.estimate_bytes(self._live())
        left, elapsed = self._census(), self._period - self._due
        longest = min(max(_PATIENCE * max(left, _FEW), self._period / 2), self._period * (8 if is_intact else 2))
        period = min(elapsed * _SLACK / released, longest) if released else longest
        soon = elapsed * max(self._warning.inspect(self._live(), size + pruning.NODE_BYTES * left), 1 / 8)
        self._period = self._due = max(min(max(period, left), soon), left / 8, 1)
        self._peak = left if released > _SLACK else max(count, self._peak // 2)
        self._swept_at = next(clock)
