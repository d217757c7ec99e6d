"""The op with which eager code writes to a small part of an array that has history, tangents or a batch axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import bool_
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.interpreters.batching import BatchInterpreter
from wengert.ops.broadcasting import broadcast_batch_axis
from wengert.ops.indexing import UndoLog
from wengert.ops.linear import Linear, broadcast_scalar, zeros_like
from wengert.ops.views import ViewOp, overwrite_through, owns_writable_memory, read_through, replace_through


@dataclass(slots=True, eq=False)
class ViewUpdate(Linear):
    """Replaces the elements of the first operand that `path` selects with the second operand.

    `path` selects no element twice. The operands are NumPy arrays, perhaps inside tracers of `grad`, `jvp` or `vmap`
    (see `eager_values.py`), so the op never enters a program. The cotangents in its vjp rules may be any tracers.

    Attributes:
        path: A chain of view ops, such as a slice and then a transpose. They only select and rearrange elements.
        in_place: Whether the first operand and its tangents may be overwritten, because the caller is done with them.
        undo_log: If given, receives a function for each overwritten array, which restores the array.
    """

    path: Sequence[ViewOp]
    in_place: bool
    undo_log: UndoLog | None = None

    @property
    def name(self) -> str:
        return "update"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        x, part = args
        result = x if self.in_place and owns_writable_memory(x) else np.array(x, order="C")
        if overwrite_through(result, self.path, np.asarray(part), self.undo_log):
            return result
        return np.array(replace_through(result, self.path, part), order="C")

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        g_part = read_through(g, self.path)
        return g_part if index else replace_through(g, self.path, zeros_like(g_part))

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        if index == 1:
            return self.transpose(index, g, shape)
        # Mask out the overwritten elements, so that a NaN in their derivatives cannot reach a gradient.
        return self.vjp_masked(index, MaskedCotangent(g, broadcast_scalar(shape, True, bool_)), saved, shape)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        op = ViewUpdate(list(map(_BatchedView, self.path)), self.in_place, self.undo_log)
        return op(*broadcast_batch_axis(args, batched))


@dataclass(slots=True)
class _BatchedView:
    """Applies `view_op` to each example along the first axis."""

    view_op: ViewOp

    def get(self, x: Value) -> Value:
        level = BatchInterpreter("vmap")
        return level.unwrap(self.view_op.get(level.wrap(x)))

    def put(self, x: Value, part: Value) -> Value:
        level = BatchInterpreter("vmap")
        return level.unwrap(self.view_op.put(level.wrap(x), level.wrap(part)))
