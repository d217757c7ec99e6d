"""The public collectives, which combine values across the shards of a named axis of `pmap` or `vmap`.

A *shard* is one index along the mapped axis. Each collective takes one axis name or a tuple of names. With a tuple, the
shards are numbered in row-major order, and one primitive from `ops/collectives.py` is applied for each axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import TypeVar, cast

import numpy as np

from wengert import tree
from wengert.arrays.precision import computes_half_in_float32
from wengert.core.dtypes import int64
from wengert.core.shapes import as_axis, as_int
from wengert.core.values import Value
from wengert.core.world import Axis, CallDetail, CollectiveSignature, SizedText, SourceTargetPairs
from wengert.ops import extrema, reductions
from wengert.ops.collectives import AllGather, AllToAll, Collective, PPermute, PSum
from wengert.ops.elementwise import multiply, positive
from wengert.ops.gathering import gather
from wengert.ops.linear import zeros_like
from wengert.ops.pointwise import where
from wengert.ops.shaping import moveaxis, reshape
from wengert.tensors.frames import thread_state
from wengert.tensors.number import as_tensor_or_number
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.named_axes import describe_collective, find_axes, index_along

T = TypeVar("T")


class CollectiveCall:
    """One call of a collective, with its named axes treated as a single axis of `size` shards.

    Before the ranks (the processes of a distributed job) exchange data, they check that they are all making the same
    call. `details` describe the call's arguments for that check, so they must be the same on all ranks.
    """

    def __init__(self, caller: str, axis_name: Hashable, *details: CallDetail) -> None:
        self.caller, self.axis_name, self.details = caller, axis_name, details
        self.axes = find_axes(axis_name, caller)
        self.sizes = [axis.size for axis in self.axes]
        self.size = math.prod(self.sizes)

    def map_leaves(self, x: T, f: Callable[[CollectiveCall, Value], Value]) -> T:
        """Apply `f(call, value)` to each leaf of `x`, with the leaf's dtype and shape added to the call's details."""

        def on_leaf(leaf: object) -> Tensor:
            cell = as_tensor_or_number(leaf, self.caller)
            operand = SizedText(f"on {cell.dtype} of shape ", cell.shape)
            call = CollectiveCall(self.caller, self.axis_name, operand, *self.details)
            result = f(call, thread_state.frame.read(cell))
            # `positive` is the identity. It gives the result its own autograd node, even if `f` returns its input.
            return cell._new_like(positive(result), thread_state.frame.tag)

        return tree.map(on_leaf, x)

    def apply(self, op: Callable[[Axis, CollectiveSignature], Collective], x: Value, axis: Axis) -> Value:
        """Apply a collective primitive over one of the axes."""
        signature = describe_collective(axis.world, f"{self.caller} over {axis.name!r}", self.details)
        return op(axis, signature)(x, index_along(axis))

    def sum(self, x: Value) -> Value:
        # An axis that spans ranks is summed last, when the other sums have left the least data to send.
        for axis in sorted(self.axes, key=lambda axis: axis.world.size):
            x = self.apply(PSum, x, axis)
        return x

    def all_gather(self, x: Value) -> Value:
        nested = x
        for axis in reversed(self.axes):
            nested = self.apply(AllGather, nested, axis)
        return reshape(nested, (self.size, *x.shape))

    def all_to_all(self, x: Value) -> Value:
        nested = reshape(x, (*self.sizes, *x.shape[1:]))
        for n, axis in enumerate(self.axes):
            nested = moveaxis(self.apply(AllToAll, moveaxis(nested, n, 0), axis), 0, n)
        return reshape(nested, x.shape)

    def extremum(self, x: Value, kind: type[extrema.Extremum]) -> Value:
        return reductions.extremum(self.all_gather(x), kind, 0, False)

    def index(self) -> Value:
        index: Value = np.zeros((), int64)
        for axis in self.axes:
            index = multiply(index, axis.size) + index_along(axis)
        return index


def axis_index(axis_name: Hashable) -> Tensor:
    """Return the index of this shard along a named axis, as an int64 scalar.

    Args:
        axis_name: The `axis_name` of an enclosing `pmap` or `vmap`. With a tuple of names, the shards of those axes are
            numbered in row-major order.

    >>> wg.pmap(lambda x: x * wg.axis_index("i"), axis_name="i")(wg.ones(3))
    Tensor([0., 1., 2.], dtype=float32)
    """
    return wrap(CollectiveCall("axis_index", axis_name).index())


def _widen_to_int64(leaf: object, caller: str, kinds: str) -> Tensor:
    """Return `leaf` as a tensor, in int64 if its dtype is narrower and of one of these NumPy `kinds` ("b" is bool)."""
    cell = as_tensor_or_number(leaf, caller)
    return cell.astype(int64) if cell.dtype.kind in kinds and cell.dtype.itemsize < 8 else cell


def psum(x: T, axis_name: Hashable) -> T:
    """Return the elementwise sum of `x` over all shards. Every shard gets the same result, of the shape of `x`.

    Booleans are counted in int64. `psum(1, axis_name)` is the number of shards, as a Python integer.

    Args:
        x: A tensor or a tree of tensors.
        axis_name: The `axis_name` of an enclosing `pmap` or `vmap`, or a tuple of such names.

    >>> wg.pmap(lambda x: x / wg.psum(x, "i"), axis_name="i")(wg.tensor([1.0, 3.0]))
    Tensor([0.25, 0.75], dtype=float32)
    """
    call = CollectiveCall("psum", axis_name)
    if type(x) is int and x == 1:
        return cast("T", call.size)
    return call.map_leaves(tree.map(lambda leaf: _widen_to_int64(leaf, "psum", "b"), x), CollectiveCall.sum)


def pmean(x: T, axis_name: Hashable) -> T:
    """Return the elementwise mean of `x` over all shards. Every shard gets the same result, of the shape of `x`.

    Args:
        x: A tensor or a tree of tensors.
        axis_name: The `axis_name` of an enclosing `pmap` or `vmap`, or a tuple of such names.

    >>> wg.pmap(lambda x: x - wg.pmean(x, "i"), axis_name="i")(wg.tensor([1.0, 3.0])).tolist()
    [-1.0, 1.0]
    """
    call = CollectiveCall("pmean", axis_name)
    mean = computes_half_in_float32(lambda leaf: call.map_leaves(leaf, CollectiveCall.sum) / call.size)
    return tree.map(lambda leaf: mean(_widen_to_int64(leaf, "pmean", "biu")), x)


def pmax(x: T, axis_name: Hashable) -> T:
    """Return the elementwise maximum of `x` over all shards. Shards that tie for it share the derivative equally.

    Args:
        x: A tensor or a tree of tensors.
        axis_name: The `axis_name` of an enclosing `pmap` or `vmap`, or a tuple of such names.

    >>> wg.pmap(lambda x: wg.pmax(x, "i"), axis_name="i")(wg.tensor([1, 3])).tolist()
    [3, 3]
    """
    return CollectiveCall("pmax", axis_name).map_leaves(x, partial(CollectiveCall.extremum, kind=extrema.Max))


def pmin(x: T, axis_name: Hashable) -> T:
    """Return the elementwise minimum of `x` over all shards. Shards that tie for it share the derivative equally.

    Args:
        x: A tensor or a tree of tensors.
        axis_name: The `axis_name` of an enclosing `pmap` or `vmap`, or a tuple of such names.

    >>> wg.pmap(lambda x: wg.pmin(x, "i"), axis_name="i")(wg.tensor([1, 3])).tolist()
    [1, 1]
    """
    return CollectiveCall("pmin", axis_name).map_leaves(x, partial(CollectiveCall.extremum, kind=extrema.Min))


def _move_shard_axis(stack: Value, axis: int, tiled: bool, caller: str, argument: str) -> Value:
    """Move the first axis of `stack` to `axis`. If `tiled`, concatenate the shards along their own `axis` instead."""
    axis = as_axis(axis, stack.ndim - 1 if tiled else stack.ndim, caller, argument)
    moved = moveaxis(stack, 0, axis)
    shape = moved.shape
    return reshape(moved, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])) if tiled else moved


def all_gather(x: T, axis_name: Hashable, *, axis: int = 0, tiled: bool = False) -> T:
    """Return the `x` of all shards, stacked. Every shard gets the same result.

    Args:
        x: A tensor or a tree of tensors.
        axis_name: The `axis_name` of an enclosing `pmap` or `vmap`, or a tuple of such names.
        axis: The position in the result of the new axis, whose length is the number of shards.
        tiled: Whether to concatenate along the existing `axis` of `x`, instead of adding an axis.

    >>> wg.pmap(lambda x: wg.all_gather(x, "i"), axis_name="i", out_axes=None)(wg.arange(3))
    Tensor([0, 1, 2], dtype=int64)
    """

    def on_value(call: CollectiveCall, value: Value) -> Value:
        return _move_shard_axis(call.all_gather(value), axis, bool(tiled), "all_gather", "axis")

    return CollectiveCall("all_gather", axis_name).map_leaves(x, on_value)


def all_to_all(x: T, axis_name: Hashable, split_axis: int, concat_axis: int, *, tiled: bool = False) -> T:
    """Send slice `n` of `x` to shard `n`, and return the slices that this shard receives, stacked.

    Args:
        x: A tensor or a tree of tensors.
        axis_name: The `axis_name` of an enclosing `pmap` or `vmap`, or a tuple of such names.
        split_axis: The axis of `x` that is sliced and removed. Its length must be the number of shards.
        concat_axis: The position in the result of the new axis, along which the received slices are stacked.
        tiled: Whether to keep the number of axes. Then `split_axis` is cut into equal blocks, so its length must be a
            multiple of the number of shards, and the received blocks are concatenated along `concat_axis`.

    >>> wg.pmap(lambda row: wg.all_to_all(row, "i", 0, 0), axis_name="i")(wg.tensor([[1, 2], [3, 4]])).tolist()
    [[1, 3], [2, 4]]
    """

    def on_value(call: CollectiveCall, value: Value) -> Value:
        shape = value.shape
        axis = as_axis(split_axis, value.ndim, "all_to_all", "split_axis")
        subject = f"all_to_all: axis {split_axis} of shape {shape}"
        if tiled:
            if shape[axis] % call.size:
                raise ValueError(f"{subject} must be a multiple of the number of shards, {call.size}")
            value = reshape(value, (*shape[:axis], call.size, shape[axis] // call.size, *shape[axis + 1 :]))
        elif shape[axis] != call.size:
            raise ValueError(f"{subject} must be as long as the number of shards, {call.size}; or pass tiled=True")
        received = call.all_to_all(moveaxis(value, axis, 0))
        return _move_shard_axis(received, concat_axis, bool(tiled), "all_to_all", "concat_axis")

    return CollectiveCall("all_to_all", axis_name, f"split_axis={split_axis}").map_leaves(x, on_value)


def _as_pairs(perm: Iterable[tuple[int, int]]) -> SourceTargetPairs:
    try:
        return tuple(sorted((as_int(a, "ppermute", "perm"), as_int(b, "ppermute", "perm")) for a, b in perm))
    except (TypeError, ValueError):
        raise TypeError(f"ppermute: perm must be pairs of integers, (source, target), not {perm!r:.80}") from None


def ppermute(x: T, axis_name: Hashable, perm: Iterable[tuple[int, int]]) -> T:
    """Send `x` from shard to shard, and return what this shard receives. A shard that is no target gets zeros.

    Args:
        x: A tensor or a tree of tensors.
        axis_name: The `axis_name` of an enclosing `pmap` or `vmap`, or a tuple of such names.
        perm: Pairs `(source, target)` of shard indices. No shard may be a source twice, or a target twice.

    >>> wg.pmap(lambda x: wg.ppermute(x, "i", [(0, 1), (1, 2)]), axis_name="i")(wg.tensor([5, 6, 7]))
    Tensor([0, 5, 6], dtype=int64)
    """
    pairs = _as_pairs(perm)
    call = CollectiveCall("ppermute", axis_name, f"perm={pairs}")
    for role, shards in zip(("source", "target"), zip(*pairs, strict=True), strict=False):
        if len(set(shards)) < len(shards) or not 0 <= min(shards) <= max(shards) < call.size:
            raise ValueError(f"ppermute: the {role}s must be distinct shards from 0 to {call.size - 1}, not {shards}")

    def on_value(call: CollectiveCall, value: Value) -> Value:
        if len(call.axes) == 1:
            return call.apply(partial(PPermute, pairs=pairs), value, call.axes[0])
        # Over several axes, each shard gathers the values of all shards and picks its source's. -1 means no source.
        sources = np.full(call.size, -1)
        sources[[target for _, target in pairs]] = [source for source, _ in pairs]
        source = gather(sources, [call.index()])
        return where(source >= 0, gather(call.all_gather(value), [source]), zeros_like(value))

    return call.map_leaves(x, on_value)


# All collectives, so that a transform can find out whether a function may call one.
ALL = (axis_index, psum, pmean, pmax, pmin, all_gather, all_to_all, ppermute)
