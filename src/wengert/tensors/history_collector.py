"""When history is pruned: often while that frees memory, and otherwise so seldom that it takes no noticeable time."""

import gc
import operator
import weakref

from wengert.interpreters.graph import Node, ancestors, clock
from wengert.interpreters.recording import NODE_WORK
from wengert.tensors import leak_warning, pruning
from wengert.utils.locks import Lock

_SLACK = 64 << 10  # bytes of orphans that may gather between two sweeps
_CYCLES = 16 << 20  # bytes of lasting history, beyond which Python is asked to collect its garbage
_PATIENCE = 64  # the most work between two sweeps, for each node that a sweep visits
_FEW = 16  # nodes
_CENSUS = 256  # the least work between two countings of the live nodes
_WEIGHING = 2048  # the least work on large values between two estimates of the history's bytes


class HistoryCollector:
    """Holds a weak reference to every node, since a loss that is kept in a list is no ancestor of any later result.

    Work is counted in recorded nodes, and a node with large values counts as several. Sweeps follow a schedule, which
    suits the loop that is running. Between them a census, which is much quicker, tells whether another has begun.
    """

    def __init__(self) -> None:
        self.nodes: list[weakref.ref[Node]] = []
        self.budget = self._granted = 0
        self._period = self._due = float(_FEW)  # the work between two sweeps, and until the next
        self._peak = 0  # live nodes at recent sweeps
        self._swept_at = self._counted_at = -1
        self._counted = self._listed = 0  # the length of `nodes` after the last census, and after the last run
        self._uncounted = self._unweighed = 0.0  # work since the last census, and on large values since an estimate
        self._lightest = 0  # bytes: the least estimate since the last sweep
        self._cycles_at = _CYCLES
        self._warning = leak_warning.LeakWarning()
        self._lock = Lock()

    def run(self, latest: Node) -> None:
        work = (self._granted - self.budget) / NODE_WORK
        self._due -= work
        self._uncounted += work
        self._unweighed += work - (len(self.nodes) - self._listed)
        self._grant(_CENSUS)
        if self._needs_census() and (lock := self._lock.current).acquire(blocking=False):
            try:
                count = self._census()
                if self._has_lasting_orphan():  # the schedule was made for an earlier loop
                    self._period, self._due = float(_FEW), 0
                if self._due <= 0 or count > 4 * self._peak + 2 * _FEW or self._has_doubled():
                    self._sweep(count)
                self._counted, self._counted_at, self._uncounted = len(self.nodes), next(clock), 0
            finally:
                lock.release()
        self._listed = len(self.nodes)
        self._grant(min(self._due, _CENSUS))
        if self._warning.suspects:
            self._grant(0)  # so that every node comes here
            self._warning.follow(latest)

    def prune(self) -> int:
        """Returns about how many bytes that has released."""
        nodes = ancestors(self._live())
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

    def _needs_census(self) -> bool:
        if self._due <= 0 or self._warning.suspects:
            return self._due <= 0
        has_ended = self._counted > _CENSUS and not any(map(operator.call, self.nodes[:1]))  # a large history
        return has_ended or self._uncounted >= max(2 * self._counted, _CENSUS) or self._needs_weighing()

    def _needs_weighing(self) -> bool:
        return self._unweighed > _WEIGHING + self._counted / 32

    def _has_doubled(self) -> bool:
        """Whether the history has grown large. The schedule may have been made for far smaller values."""
        if not self._needs_weighing():
            return False
        size = leak_warning.estimate_bytes(self._live())
        self._unweighed, self._lightest = 0, min(size, self._lightest)
        return size > max(leak_warning.LIMIT / 2, 2 * self._lightest)

    def _has_lasting_orphan(self) -> bool:
        """Looks only at the oldest nodes, where a loop that has lost its first model begins."""
        oldest = filter(None, map(operator.call, self.nodes[:_FEW]))
        return any(self._swept_at < x.time < self._counted_at and pruning.has_lost_leaf(x) for x in oldest)

    def _live(self) -> list[Node]:
        return list(filter(None, map(operator.call, self.nodes)))

    def _census(self) -> int:
        known = self.nodes[:]  # other threads go on appending
        self.nodes[: len(known)] = filter(operator.call, known)
        return len(self.nodes)

    def _sweep(self, count: int) -> None:
        size, is_intact = leak_warning.estimate_bytes(self._live()), pruning.is_intact(self._live())
        # A small history stays whole, so that `draw` shows it even if its leaves were temporary.
        released = 0 if is_intact or (count < 4 * _FEW and size < _SLACK / 2) else self.prune()
        size = leak_warning.estimate_bytes(self._live()) if released else size
        if size > self._cycles_at and gc.isenabled() and any(x.time < self._swept_at for x in self._live()[:1]):
            # A discarded model in a reference cycle keeps all later history alive. Python's collector may not run
            # in time, because it is triggered by the number of objects and not by their size.
            gc.collect()
            in_cycles = 0 if pruning.is_intact(self._live()) else self.prune()
            self._cycles_at = _CYCLES if in_cycles > _CYCLES / 2 else 2 * size
            released, size = released + in_cycles, leak_warning.estimate_bytes(self._live())
        left, elapsed = self._census(), self._period - self._due
        longest = min(max(_PATIENCE * max(left, _FEW), self._period / 2), self._period * (8 if is_intact else 2))
        period = min(elapsed * _SLACK / released, longest) if released else longest
        soon = elapsed * max(self._warning.inspect(self._live(), size + pruning.NODE_BYTES * left), 1 / 8)
        self._period = self._due = max(min(max(period, left), soon), left / 8, 1)
        self._peak = left if released > _SLACK else max(count, self._peak // 2)
        self._swept_at, self._lightest, self._unweighed = next(clock), size, 0
