"""Drops the parts of the top-level history that no backward pass can use.

A gradient can be requested only for an *exposed* node: a node that has hooks, or that something other than its children
refers to, such as a tensor, a view, a tape or a running pass. Reference counts tell which nodes are exposed, so any
other reference keeps a node too. A node's *frontier* is the set of its nearest exposed ancestors: follow each path
through its parents up to the first exposed node. There are two rules:

- A node with an empty frontier is an *orphan*. No gradient behind it can be requested, so it drops its ancestors.
- A node is *blocked* if every path to its frontier crosses a node whose saved values were freed. Any pass along those
  paths raises, so the node becomes a freed node whose parents are its frontier, which raises the same error.

A node is *freed* if a backward pass has released its saved values, so that its `saved` is None. A *source* is a node
without parents, and a *leaf* is a tensor whose `.grad` receives the cotangent of a source. That tensor is the node's
`owner`. An op with several results has a `MultiOutputNode`, which is the parent of one `OutputNode` for each result.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter

import numpy as np

from wengert.interpreters.graph import MultiOutputNode, Node, OutputNode, source_node
from wengert.tensors.cell import TOP_LEVEL_TAG, Cell

NODE_BYTES = 250  # Roughly the memory of a node without its saved values.

# A node with a larger frontier is treated as exposed. Otherwise copying frontiers would take quadratic time.
_MAX_FRONTIER_SIZE = 1024


def is_intact(nodes: list[Node]) -> bool:
    """Return whether no node is freed and all sources are live leaves. If so, there is nothing to prune."""
    if None in map(attrgetter("saved"), nodes):
        return False
    parents = set(_parents_of(nodes)).difference(nodes)
    if multi_output_nodes := [node for node in parents if isinstance(node, MultiOutputNode)]:
        parents = parents.union(_parents_of(multi_output_nodes)).difference(nodes, multi_output_nodes)
    return all(node is None or _is_live_leaf(node) for node in parents)


def _parents_of(nodes: Sequence[Node]) -> Iterator[Node | None]:
    return chain.from_iterable(map(attrgetter("parents"), nodes))


def _is_live_leaf(node: Node) -> bool:
    owner = node.metadata and node.metadata.owner and node.metadata.owner()
    return not node.parents and isinstance(owner, Cell) and TOP_LEVEL_TAG.recorder.node_of(owner._value) is node


def has_lost_leaf(node: Node) -> bool:
    """Return whether the op of `node` had a leaf as an argument, and that leaf tensor has been deleted."""
    op_node = node.parents[0] if isinstance(node, OutputNode) else node
    if op_node is None:
        return False
    owners = [x.metadata.owner for x in op_node.parents if x and not x.parents and x.metadata]
    return any(owner is not None and owner() is None for owner in owners)


def _refcounts(nodes: list[Node]) -> list[int]:
    return list(map(sys.getrefcount, nodes))


# The count for a node that only the list refers to. It is measured because it depends on the Python version.
(_UNREFERENCED_COUNT,) = _refcounts([source_node(np.empty(0))])


def find_exposed(nodes: list[Node]) -> set[Node]:
    """Return the exposed nodes. `nodes` must include all their ancestors, and be the caller's only reference."""
    child_counts = Counter(map(id, _parents_of(nodes)))
    return {
        node
        for node, refcount in zip(nodes, _refcounts(nodes), strict=True)
        if refcount > _UNREFERENCED_COUNT + child_counts.get(id(node), 0) or (node.metadata and node.metadata.hooks)
    }


def sever_orphans(nodes: Sequence[Node], exposed: set[Node]) -> int:
    """Make each orphan drop its ancestors, and return roughly how many bytes that frees. `nodes` are oldest first."""
    needed = set(exposed)
    released = 0
    for node in nodes:
        if not needed.isdisjoint(node.parents):
            needed.add(node)
        elif any(node.parents):
            released += NODE_BYTES + sum(x.size * x.dtype.itemsize for x in node.saved or ())
            node.drop_ancestors()
    return released


def merge_freed(nodes: Sequence[Node], exposed: set[Node]) -> None:
    """Connect each blocked node directly to its frontier. `nodes` are oldest first, and have no orphans left."""
    if all(node.saved is not None for node in nodes):
        return
    last_child = {parent: node for node in nodes for parent in node.parents}
    frontiers: dict[Node | None, frozenset[Node]] = {}  # The part that each node adds to its children's frontiers.
    blockers: dict[Node | None, Node] = {}  # For each blocked node, the newest freed node on its paths.
    for node in nodes:
        parents = [parent for parent in node.parents if parent in frontiers]
        frontier = frontiers[parents[0]] if parents else frozenset()
        for parent in parents[1:]:
            if not frontiers[parent] <= frontier:
                frontier = frontier | frontiers[parent]
        for parent in parents:
            if last_child[parent] is node:
                frontiers.pop(parent, None)
        blocker = _find_blocker(node, [blockers.get(parent) for parent in parents]) if parents else None
        if blocker is not None and not _is_view(node):
            _replace_with_freed_node(node, blocker, frontier)
        if node in exposed or len(frontier) > _MAX_FRONTIER_SIZE:
            frontiers[node] = frozenset([node])
        elif frontier:
            frontiers[node] = frontier
            if blocker is not None:
                blockers[node] = blocker


def _is_view(node: Node) -> bool:
    """Return whether `node` is a view, which must keep its real parent.

    A tape differentiates through a view even if the view was taken while the tape was not recording.
    """
    return node.op is not None and node.op.makes_view


def _find_blocker(node: Node, parent_blockers: list[Node | None]) -> Node | None:
    """Return the newest freed node that blocks `node`, or None if some path to its frontier is usable."""
    if node.saved is None:
        return None if _is_view(node) else node
    # One output of a multi-output op need not depend on every argument, so it is never blocked by its parents.
    if isinstance(node, OutputNode) or not all(parent_blockers):
        return None
    return max(filter(None, parent_blockers), key=attrgetter("time"))


def _replace_with_freed_node(node: Node, blocker: Node, frontier: frozenset[Node]) -> None:
    """Turn `node` into a freed node that raises the error of `blocker`, and whose parents are `frontier`."""
    if blocker is not node:
        node.ensure_metadata().freed_message = sys.intern(blocker.freed_message())
    # A tape ignores a node whose creation `time` is before the tape opened. Copy the blocker's `time`, so that a tape
    # that ignored the blocker ignores this node too.
    node.time, node.parents, node.saved = blocker.time, tuple(frontier), None
