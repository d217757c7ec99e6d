"""Marks and recognizes leaves, which are the tensors that the user made require grad, as with `requires_grad=True`.

The *owner* of a graph node is the cell whose `.grad` receives the node's cotangent. A leaf is a cell that owns a node
without parents, which is called a *source node*. `retain_grad` makes an intermediate result the owner of its node too.
A *recorder* is the level that builds an autograd graph. A leaf is *frozen* by `requires_grad_(False)`.
"""

from __future__ import annotations

import weakref

from wengert.core.values import Value
from wengert.interpreters.graph import Node
from wengert.interpreters.recording import GradTracer, Recorder
from wengert.tensors.cell import Cell


def owns_node(cell: Cell, node: Node) -> bool:
    return node.metadata is not None and node.metadata.owner is not None and node.metadata.owner() is cell


def leaf_node(cell: Cell, recorder: Recorder) -> Node | None:
    """Return the source node of `cell` if the cell is a leaf of the graph of `recorder`, and otherwise None."""
    node = recorder.node_of(cell._value)
    return node if node and not node.parents and owns_node(cell, node) else None


def track_as_leaf(cell: Cell, value: Value, recorder: Recorder) -> GradTracer:
    """Return `value` with a new source node that `cell` owns."""
    leaf = recorder.track(value)
    leaf.node.ensure_metadata().owner = weakref.ref(cell)
    return leaf


def track_as_leaf_again(cell: Cell, recorder: Recorder, frozen_leaf: tuple[Recorder, Node] | None) -> GradTracer:
    """Like `track_as_leaf`, for a cell that may have been a leaf before, with the recorder and node `frozen_leaf`.

    The cell keeps its hooks. If the old node has the same recorder, shape, dtype and device, the cell gets that node
    back, so that gradients reach the cell from the results that were computed before it was frozen.
    """
    leaf = track_as_leaf(cell, cell._value, recorder)
    if frozen_leaf is None:
        return leaf
    old_recorder, old_node = frozen_leaf
    old_metadata = old_node.ensure_metadata()
    new_metadata = leaf.node.ensure_metadata()
    has_same_type = old_node.shape == leaf.shape and old_node.dtype == leaf.dtype
    if old_recorder is recorder and has_same_type and old_metadata.device == new_metadata.device:
        return GradTracer(recorder, cell._value, old_node)
    new_metadata.hooks = old_metadata.hooks  # The dict is shared, because the hooks' handles remove entries from it.
    return leaf
