"""Decides which eager writes, such as `x[i] = y`, are done by a single `ViewUpdate` op.

That op can overwrite the array in place, so its forward and backward costs depend only on the size of the written part.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np

from wengert.core.op import staging
from wengert.core.shapes import is_small_part
from wengert.core.values import NUMPY_TYPES, Value
from wengert.interpreters.eager_values import is_eager
from wengert.ops.indexing import Selection
from wengert.ops.views import ViewOp
from wengert.tensors.cell import Cell, ReshapeView, TransposeView, ViewInfo
from wengert.tensors.view_merging import WindowView

MIN_ARRAY_SIZE = 1024  # Copying a smaller array takes less time than finding out whether it must be copied.


def is_small_eager_write(root: Cell, path: Sequence[tuple[Cell, ViewOp]], part: Value, watched: Container[int]) -> bool:
    """Return whether one `ViewUpdate` should write `part` to `root`.

    Args:
        root: The cell that holds the values.
        path: The pairs of a base and the view op that is applied to it, from the written elements up to `root`.
        part: The new values of those elements.
        watched: The ids of the cells that a tape watches.
    """
    if not path or staging.level is not None or not is_eager(root._value) or root._value.size < MIN_ARRAY_SIZE:
        return False
    return (
        is_eager(part)
        and is_small_part(part.size, root._value.size)
        and all(_selects_distinct_elements(op) for _, op in path)
        and all(_can_bypass_view(view) and id(view) not in watched for view, _ in path[:-1])
    )


def _selects_distinct_elements(op: ViewOp) -> bool:
    """Return whether `op` only selects and rearranges elements, at known positions of which none repeats."""
    if not isinstance(op, Selection):
        return isinstance(op, ReshapeView | TransposeView | WindowView)
    if not all(type(operand) in NUMPY_TYPES for operand in op.operands):
        return False
    if not op.indices or 0 in op.shape:
        return True
    sizes = [op.expanded_shape[axis] for axis in op.axes]
    positions = np.ravel_multi_index(tuple(map(np.asarray, op.indices)), sizes, mode="wrap")
    return bool(np.unique(positions).size == positions.size)


def _can_bypass_view(view: Cell) -> bool:
    """Return whether a write through `view` can be recorded on the root alone, without a graph node for `view`.

    It cannot if the view was taken under `no_grad`, and so must stop gradients, or if the view's node has metadata,
    such as hooks.
    """
    view_info = view._tag
    assert isinstance(view_info, ViewInfo)
    return view_info.recording and (view_info.node is None or view_info.node.metadata is None)
