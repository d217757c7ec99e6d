"""`LazyArray`, which represents a variable while a program is lowered, and the address arithmetic of its views."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from wengert.compiler.kernels import (
    NO_BUFFER,
    Access,
    Buffer,
    access_of,
    accesses_in,
    cost,
    dense_access,
    load,
    map_accesses,
)
from wengert.core.dtypes import int64
from wengert.core.ir.scalar import Expr, literal, rewrite, select, walk
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import Size, estimate
from wengert.core.sizes.ranges import length_of
from wengert.ops.dynamic_slicing import ShiftedWindowOp
from wengert.ops.slicing import Window, window_shape

_MEMORY_TRAFFIC_COST = 3  # The extra cost, in instructions, of a load that reads a new element in each iteration.


class LazyArray(NamedTuple):
    """An array that is defined by the expression for its elements, and need not exist in memory."""

    expr: Expr
    shape: Shape

    @property
    def access(self) -> Access | None:
        """The array's access if it is a plain strided view of a buffer, and otherwise None."""
        return access_of(self.expr) if self.expr.opcode == "load" and not self.expr.args else None

    @property
    def window(self) -> tuple[Access, LazyArray] | None:
        """The access and the dynamic offset, if the array is a strided view whose start is computed at run time."""
        if self.expr.opcode != "load" or not self.expr.args or (access := access_of(self.expr)) is None:
            return None
        offset = LazyArray(self.expr.args[0], self.shape)
        return (access, offset) if math.prod(offset.without_repeats().shape) == 1 else None

    def without_repeats(self) -> LazyArray:
        """Return the array with size 1 on each axis along which its elements provably repeat."""
        strides = [access.strides for access in accesses_in(walk([self.expr]))]
        varies = [any(x[axis] for x in strides) for axis in range(len(self.shape))]
        return LazyArray(self.expr, tuple(n if flag else 1 for n, flag in zip(self.shape, varies, strict=True)))

    def reindex(self, shape: Shape, translate: Callable[[Access], Access]) -> LazyArray:
        """Return a view of this `shape`. `translate` adapts each access in the expression to the new axes."""
        return LazyArray(map_accesses([self.expr], translate)[0], shape)

    def broadcast(self, shape: Shape, trailing: int = 0) -> LazyArray:
        """Broadcast to `shape`, after appending `trailing` axes of size 1."""
        if self.shape == shape:
            return self
        leading_strides = (0,) * (len(shape) - trailing - len(self.shape))
        return self.reindex(
            shape, lambda access: access.with_strides(leading_strides + access.strides + (0,) * trailing)
        )


def dense_view(buffer: Buffer, shape: Shape) -> LazyArray:
    return LazyArray(load(dense_access(buffer, shape)), shape)


def position_expr(strides: tuple[int, ...]) -> Expr:
    """Return the sum of each loop's counter times its stride."""
    return Expr("position", (), int64, Access(NO_BUFFER, 0, strides))


def size_expr(size: int, ndim: int) -> Expr:
    """Return `size` as an int64, for an expression inside `ndim` loops."""
    return (
        Expr("position", (), int64, Access(NO_BUFFER, size, (0,) * ndim))
        if type(size) is Size
        else literal(size, int64)
    )


def cost_per_element(x: LazyArray) -> int:
    """Estimate the cost of computing one element of `x`, in instructions."""
    nodes = walk([x.expr])
    size = estimate(math.prod(x.shape))
    # A buffer that is smaller than `x` is broadcast, so its elements are read repeatedly and likely stay in cache.
    large_loads = sum(estimate(access.buffer.size) >= size for access in accesses_in(nodes))
    return cost(nodes) + _MEMORY_TRAFFIC_COST * large_loads


def slice_access(access: Access, window: Window) -> Access:
    """Return the access to `array[window]`. A window has a range for each axis, or an integer, which removes it."""
    offset = access.offset
    strides = []
    for index, stride in zip(window, access.strides, strict=True):
        if isinstance(index, int):
            offset += stride * index
        else:
            offset += stride * index.start
            strides.append(0 if length_of(index) in (0, 1) else stride * index.step)
    return Access(access.buffer, offset, tuple(strides))


def shifted_access(array: Access, op: ShiftedWindowOp, offsets: Sequence[LazyArray]) -> tuple[Access, Expr | None]:
    """Return the access to the window of `op`, and any dynamic offset, which all its elements share."""
    loops = window_shape(op.window)
    terms = [
        offset.broadcast(loops).expr if stride == 1 else offset.broadcast(loops).expr * size_expr(stride, len(loops))
        for axis, offset in zip(op.axes, offsets, strict=True)
        if (stride := array.strides[axis])
    ]
    return slice_access(array, op.window), sum(terms[1:], terms[0]) if terms else None


def shifted_window(x: LazyArray, op: ShiftedWindowOp, offsets: Sequence[LazyArray]) -> LazyArray:
    """Return the window of `op` in `x`, by shifting each load. The elements outside the window are never computed."""

    def shift(node: Expr) -> Expr:
        if (access := access_of(node)) is None:
            return node
        access, offset = shifted_access(access, op, offsets)
        if offset is not None and node.opcode == "load":
            return load(access, sum(node.args, offset))
        sliced = Expr(node.opcode, node.args, node.dtype, access)
        return sliced if offset is None else sliced + offset

    return LazyArray(rewrite([x.expr], shift)[0], window_shape(op.window))


def replace_nodes(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Return the expression with each subtree that is a key of `replacements` swapped for its value."""
    new_nodes = dict(replacements)
    for node in walk([root], lambda node: () if node in replacements else node.args):
        if node not in new_nodes:
            args = tuple([new_nodes[arg] for arg in node.args])
            new_nodes[node] = node if args == node.args else Expr(node.opcode, args, node.dtype, node.detail)
    return new_nodes[root]


def indexed_access(
    array: Access, array_shape: Shape, indices: Sequence[LazyArray], loops: Shape
) -> tuple[Access, Expr]:
    """Return the access and the dynamic offset that address `array[*indices]`.

    `loops` is the shape of that selection. Negative indices count from the end of their axis.
    """
    unindexed_strides = array.strides[len(indices) :]
    index_exprs = [index.broadcast(loops, trailing=len(unindexed_strides)).expr for index in indices]
    first_term, *other_terms = [
        select(index < 0, index + size_expr(size, len(loops)), index) * size_expr(stride, len(loops))
        for index, size, stride in zip(index_exprs, array_shape, array.strides, strict=False)
    ]
    access = array.with_strides((0,) * (len(loops) - len(unindexed_strides)) + unindexed_strides)
    return access, sum(other_terms, first_term)
