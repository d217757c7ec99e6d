"""Decides when the top-level history is pruned. `pruning.py` does the pruning.

A loop such as `w = w - lr * grad(w)` extends the history forever, although no backward pass can use its early part. A
*sweep* prunes such history, but visits every live node. So sweeps are frequent while they free memory, and otherwise
so rare that they take no noticeable time. Between sweeps, a much quicker *census* counts the live nodes, to notice
when the program has moved on to another loop that the schedule does not suit.

Time is measured in *work*. Recording a node is one unit of work, and a node with large values counts as several.

The *recorder* is the level that builds the history. It appends each new node to the collector's `nodes`, subtracts the
node's work from `budget`, and calls `run` when the budget is used up. The budget is in array elements, and one unit
of work is `NODE_WORK` elements.
"""

from __future__ import annotations

import gc
import operator
import weakref

from wengert.interpreters.graph import Node, ancestors, clock
from wengert.interpreters.recording import NODE_WORK
from wengert.tensors import leak_warning, pruning
from wengert.utils.locks import Lock

_TARGET_GARBAGE_BYTES = 64 << 10  # The schedule aims to let this much prunable history gather between two sweeps.
_FULL_GC_BYTES = 16 << 20  # If more history than this survives a sweep, run Python's garbage collector.
_MAX_WORK_PER_SWEPT_NODE = 64  # The work between two sweeps is at most this times the number of live nodes.
_FEW_NODES = 16  # The work before the first sweep. Also a number of nodes that is too small to matter.
_MIN_CENSUS_WORK = 256  # The least work between two censuses.
_MIN_ESTIMATE_WORK = 2048  # The least work on large values between two estimates of the history's bytes.


class HistoryCollector:
    """The `GraphCollector` of the top-level recorder.

    It holds a weak reference to every node, because a walk from the latest node would miss some nodes, such as an
    earlier loss that is kept in a list.
    No local variable may hold a node while `prune` runs, or that node would count as being in use.
    """

    def __init__(self) -> None:
        self.nodes: list[weakref.ref[Node]] = []
        self.budget = self._initial_budget = 0
        self._sweep_interval = self._work_until_sweep = float(_FEW_NODES)
        self._recent_peak_count = 0  # The number of live nodes at recent sweeps.
        self._last_sweep_time = self._last_census_time = -1  # Readings of `clock`, which numbers the nodes.
        self._count_after_census = self._count_after_run = 0  # Lengths of `nodes`.
        self._work_since_census = 0.0
        self._large_work_since_estimate = 0.0  # The work that large values add to the one unit of each node.
        self._smallest_estimate = 0  # The least estimate of the history's bytes since the last sweep.
        self._full_gc_threshold = _FULL_GC_BYTES
        self._warning = leak_warning.LeakWarning()  # Warns about a loop whose history grows and cannot be pruned.
        self._lock = Lock()

    def run(self, latest: Node) -> None:
        """Take a census or sweep if one is due, and set the next budget. `latest` has just been recorded."""
        work = (self._initial_budget - self.budget) / NODE_WORK
        self._work_until_sweep -= work
        self._work_since_census += work
        self._large_work_since_estimate += work - (len(self.nodes) - self._count_after_run)
        self._set_budget(_MIN_CENSUS_WORK)
        if self._needs_census() and (lock := self._lock.current).acquire(blocking=False):
            try:
                count = self._census()
                if self._has_lasting_orphan():  # The schedule was made for an earlier loop, so start again.
                    self._sweep_interval = float(_FEW_NODES)
                    self._work_until_sweep = 0
                has_many_more_nodes = count > 4 * self._recent_peak_count + 2 * _FEW_NODES
                if self._work_until_sweep <= 0 or has_many_more_nodes or self._has_doubled_in_bytes():
                    self._sweep(count)
                self._count_after_census = len(self.nodes)
                self._last_census_time = next(clock)
                self._work_since_census = 0
            finally:
                lock.release()
        self._count_after_run = len(self.nodes)
        self._set_budget(min(self._work_until_sweep, _MIN_CENSUS_WORK))
        if self._warning.suspects:  # A warning is pending, and waits for the next step of the leaking loop.
            self._set_budget(0)  # The warning must see every new node.
            self._warning.on_new_node(latest)

    def prune(self) -> int:
        """Prune the history, and return roughly how many bytes that has released."""
        nodes = ancestors(self._live_nodes())
        exposed = pruning.find_exposed(nodes)  # The nodes whose gradient can still be requested.
        released = pruning.sever_orphans(nodes, exposed)  # An orphan is a node with no exposed ancestor.
        pruning.merge_freed(nodes, exposed)  # This shortens the chains of nodes whose saved values have been freed.
        snapshot = self.nodes[:]
        self.nodes[: len(snapshot)] = [ref for ref in snapshot if (node := ref()) and any(node.parents)]
        return released

    def after_garbage_collection(self, phase: str, info: dict[str, int]) -> None:
        """Drop the dead references after a full collection, so that they do not look like a leak to a memory test."""
        if info["generation"] == 2 and phase == "stop" and (lock := self._lock.current).acquire(blocking=False):
            try:
                self._census()
            finally:
                lock.release()

    def _set_budget(self, work: float) -> None:
        self.budget = self._initial_budget = int(work * NODE_WORK)

    def _needs_census(self) -> bool:
        if self._work_until_sweep <= 0 or self._warning.suspects:
            return self._work_until_sweep <= 0
        # If the oldest node of a large history has died, the whole history has probably gone.
        has_ended = self._count_after_census > _MIN_CENSUS_WORK and not any(map(operator.call, self.nodes[:1]))
        is_due = self._work_since_census >= max(2 * self._count_after_census, _MIN_CENSUS_WORK)
        return has_ended or is_due or self._needs_estimate()

    def _needs_estimate(self) -> bool:
        # An estimate first lists all live nodes, so a longer history is estimated less often.
        return self._large_work_since_estimate > _MIN_ESTIMATE_WORK + self._count_after_census / 32

    def _has_doubled_in_bytes(self) -> bool:
        """Return whether the history is large and has doubled, as when the sweep interval was set for small arrays."""
        if not self._needs_estimate():
            return False
        size = leak_warning.estimate_bytes(self._live_nodes())
        self._large_work_since_estimate = 0
        self._smallest_estimate = min(size, self._smallest_estimate)
        return size > max(leak_warning.LIMIT / 2, 2 * self._smallest_estimate)

    def _has_lasting_orphan(self) -> bool:
        """Return whether a node has outlived a leaf that its op used. Only nodes recorded after the last sweep and
        before the last census count.

        Only the oldest nodes are tested, because they are the ones that used a loop's initial parameters.
        """
        oldest = filter(None, map(operator.call, self.nodes[:_FEW_NODES]))
        return any(self._last_sweep_time < x.time < self._last_census_time and pruning.has_lost_leaf(x) for x in oldest)

    def _live_nodes(self) -> list[Node]:
        return list(filter(None, map(operator.call, self.nodes)))

    def _census(self) -> int:
        """Drop the references to dead nodes, and return the number of live nodes."""
        snapshot = self.nodes[:]  # Other threads go on appending.
        self.nodes[: len(snapshot)] = filter(operator.call, snapshot)
        return len(self.nodes)

    def _sweep(self, count_before: int) -> None:
        """Prune the history if that is worthwhile, and schedule the next sweep."""
        size = leak_warning.estimate_bytes(self._live_nodes())
        is_intact = pruning.is_intact(self._live_nodes())  # An intact history has nothing to prune.
        # A small history stays whole, so that `debug.draw` shows it even if its leaves were temporary.
        is_small = count_before < 4 * _FEW_NODES and size < _TARGET_GARBAGE_BYTES / 2
        released = 0 if is_intact or is_small else self.prune()
        if released:
            size = leak_warning.estimate_bytes(self._live_nodes())
        if size > self._full_gc_threshold and gc.isenabled() and self._has_node_from_before_last_sweep():
            released += self._prune_after_full_gc(size)
            size = leak_warning.estimate_bytes(self._live_nodes())
        count = self._census()
        self._sweep_interval = self._work_until_sweep = self._next_interval(count, size, released, is_intact)
        is_productive = released > _TARGET_GARBAGE_BYTES
        self._recent_peak_count = count if is_productive else max(count_before, self._recent_peak_count // 2)
        self._last_sweep_time = next(clock)
        self._smallest_estimate = size
        self._large_work_since_estimate = 0

    def _has_node_from_before_last_sweep(self) -> bool:
        return any(oldest.time < self._last_sweep_time for oldest in self._live_nodes()[:1])

    def _prune_after_full_gc(self, size: int) -> int:
        """Run Python's garbage collector, prune again, and return the bytes released from a history of `size` bytes.

        A discarded model in a reference cycle keeps all later history alive. Python's collector may not run in time,
        because it is triggered by the number of objects and not by their size.
        """
        gc.collect()
        released = 0 if pruning.is_intact(self._live_nodes()) else self.prune()
        self._full_gc_threshold = _FULL_GC_BYTES if released > _FULL_GC_BYTES / 2 else 2 * size
        return released

    def _next_interval(self, count: int, size: int, released: int, is_intact: bool) -> float:
        """Return the work until the next sweep. This sweep `released` bytes, and left `count` nodes of `size` bytes."""
        elapsed = self._sweep_interval - self._work_until_sweep
        # Back off exponentially, up to a limit that is proportional to the cost of a sweep.
        limit = max(_MAX_WORK_PER_SWEPT_NODE * max(count, _FEW_NODES), self._sweep_interval / 2)
        interval = min(self._sweep_interval * (8 if is_intact else 2), limit)
        if released:
            interval = min(interval, elapsed * _TARGET_GARBAGE_BYTES / released)
        interval = max(interval, count)  # Sweeping must not cost more than recording does.
        # The leak warning may need an earlier sweep, to see the history pass the size at which it warns.
        delay_factor = self._warning.inspect(self._live_nodes(), size + pruning.NODE_BYTES * count)
        interval = min(interval, elapsed * max(delay_factor, 1 / 8))
        return max(interval, count / 8, 1)
