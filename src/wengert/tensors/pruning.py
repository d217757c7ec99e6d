"""Dropping the history that no backward pass can use.

A pass can be asked only about an *exposed* node: one that has hooks, or that anything but its children refers to, such
as a tensor, a view, a tape or a running pass. Reference counts tell which nodes those are, so an unknown holder errs on
the side of keeping. A node's *frontier* is the nearest exposed node on each path through its ancestors.

- A node with an empty frontier is an orphan. No gradient behind it can be asked for, so it forgets its ancestors.
- If every path to the frontier crosses a freed node, any pass that needs such a path raises. One freed node whose
  parents are the frontier does the same.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter

import numpy as np

from wengert.interpreters.graph import MultiOutputNode, Node, OutputNode, source_node
from wengert.tensors.cell import TOP, Cell

NODE_BYTES = 250
_WIDEST = 1024  # a node with a larger frontier is kept as if exposed, or copying frontiers would take quadratic time


def is_intact(nodes: list[Node]) -> bool:
    """Whether no node is freed and all sources are live leaves. That is quick to see, and leaves nothing to prune."""
    if None in map(attrgetter("saved"), nodes):
        return False
    parents = set(_parents_of(nodes)).difference(nodes)
    if joints := [node for node in parents if isinstance(node, MultiOutputNode)]:
        parents = parents.union(_parents_of(joints)).difference(nodes, joints)
    return all(node is None or _is_live_leaf(node) for node in parents)


def _parents_of(nodes: Sequence[Node]) -> Iterator[Node | None]:
    return chain.from_iterable(map(attrgetter("parents"), nodes))


def _is_live_leaf(node: Node) -> bool:
    owner = node.metadata and node.metadata.owner and node.metadata.owner()
    return not node.parents and isinstance(owner, Cell) and TOP.recorder.node_of(owner._value) is node


def has_lost_leaf(node: Node) -> bool:
    """Whether the op or the call that made `node` took a leaf that is gone."""
    step = node.parents[0] if isinstance(node, OutputNode) else node
    owners = [x.metadata.owner for x in (step.parents if step else ()) if x and not x.parents and x.metadata]
    return any(owner is not None and owner() is None for owner in owners)


def _references(nodes: list[Node]) -> list[int]:
    return list(map(sys.getrefcount, nodes))


(_UNREFERENCED,) = _references([source_node(np.empty(0))])


def exposed_among(nodes: list[Node]) -> set[Node]:
    """`nodes` must include the ancestors of each, and be the caller's only reference to them."""
    children = Counter(map(id, _parents_of(nodes)))
    return {
        node
        for node, references in zip(nodes, _references(nodes), strict=True)
        if references > _UNREFERENCED + children.get(id(node), 0) or (node.metadata is not None and node.metadata.hooks)
    }


def sever_orphans(nodes: Sequence[Node], exposed: set[Node]) -> int:
    """`nodes` come oldest first. Returns about how many bytes the orphans held."""
    needed, released = set(exposed), 0
    for node in nodes:
        if not needed.isdisjoint(node.parents):
            needed.add(node)
        elif any(node.parents):
            released += NODE_BYTES + sum(x.size * x.dtype.itemsize for x in node.saved or ())
            node.drop_ancestors()
    return released


def merge_freed(nodes: Sequence[Node], exposed: set[Node]) -> None:
    """`nodes` come oldest first, and their orphans have been severed."""
    if all(node.saved is not None for node in nodes):
        return
    last_child = {parent: node for node in nodes for parent in node.parents}
    frontiers: dict[Node | None, frozenset[Node]] = {}  # as the children of each node see it
    blockers: dict[
        Node | None, Node
    ] = {}  # where every path to the frontier is blocked, the newest node that blocks one
    for node in nodes:
        parents = [parent for parent in node.parents if parent in frontiers]
        frontier = frontiers[parents[0]] if parents else frozenset()
        for parent in parents[1:]:
            frontier = frontier if frontiers[parent] <= frontier else frontier | frontiers[parent]
        for parent in parents:
            if last_child[parent] is node:
                frontiers.pop(parent, None)
        blocker = _blocker(node, [blockers.get(parent) for parent in parents]) if parents else None
        if blocker is not None and not _is_view(node):
            _block(node, blocker, frontier)
        if node in exposed or len(frontier) > _WIDEST:
            frontiers[node] = frozenset([node])
        elif frontier:
            frontiers[node] = frontier
            if blocker is not None:
                blockers[node] = blocker


def _is_view(node: Node) -> bool:
    """A tape sees a view whenever it was made, so a view keeps its own parent."""
    return node.op is not None and node.op.makes_view


def _blocker(node: Node, behind_parents: list[Node | None]) -> Node | None:
    if node.saved is None:
        return None if _is_view(node) else node
    if isinstance(node, OutputNode) or not all(behind_parents):  # a call's result need not depend on every argument
        return None
    return max(filter(None, behind_parents), key=attrgetter("time"))


def _block(node: Node, blocker: Node, frontier: frozenset[Node]) -> None:
    if blocker is not node:
        node.ensure_metadata().freed_message = sys.intern(blocker.freed_message())
    # A tape that is still open stops at the blocker, which is older than the tape. So it must stop at this node too.
    node.time, node.parents, node.saved = blocker.time, tuple(frontier), None
