"""Functions that reach across the shards of a named axis of `pmap` or `vmap`.

Each takes one name or a tuple of them, whose shards are then numbered with the last name running fastest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial, reduce
from typing import TypeVar, cast

import numpy as np

from wengert import tree
from wengert.arrays.precision import rounded_once
from wengert.core.dtypes import int64
from wengert.core.shapes import as_axis, as_int
from wengert.core.values import Value
from wengert.core.world import Axis, Intent, Pairs
from wengert.ops import extrema, reductions
from wengert.ops.collectives import AllGather, AllToAll, Collective, PPermute, PSum
from wengert.ops.elementwise import positive
from wengert.ops.gathering import gather
from wengert.ops.linear import zeros_like
from wengert.ops.pointwise import where
from wengert.ops.shaping import moveaxis, reshape
from wengert.tensors.frames import thread_state
from wengert.tensors.number import as_cell
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.named_axes import index_along, intent, named

T = TypeVar("T")


class Across:
    """Ops across some axes, for one call of a collective. All ranks must give the same `details`."""

    def __init__(self, caller: str, axis_name: Hashable, *details: str) -> None:
        self.caller, self.axis_name, self.details = caller, axis_name, details
        self.axes = named(axis_name, caller)
        self.sizes = [axis.size for axis in self.axes]
        self.size = math.prod(self.sizes)

    def each(self, x: T, f: Callable[[Across, Value], Value]) -> T:
        def on_leaf(leaf: object) -> Tensor:
            cell = as_cell(leaf, self.caller)
            call = Across(self.caller, self.axis_name, f"on {cell.dtype} of shape {cell.shape}", *self.details)
            return cell._like(positive(f(call, thread_state.frame.read(cell))), thread_state.frame.tag)

        return tree.map(on_leaf, x)

    def apply(self, op: Callable[[Axis, Intent], Collective], x: Value, axis: Axis) -> Value:
        return op(axis, intent(axis.world, f"{self.caller} over {axis.name!r}", self.details))(x, index_along(axis))

    def total(self, x: Value) -> Value:
        # An axis that spans ranks goes last, when it has the least to send.
        in_order = sorted(self.axes, key=lambda axis: axis.world.size)
        return reduce(lambda x, axis: self.apply(PSum, x, axis), in_order, x)

    def stacked(self, x: Value) -> Value:
        nested = reduce(lambda x, axis: self.apply(AllGather, x, axis), reversed(self.axes), x)
        return reshape(nested, (self.size, *x.shape))

    def swapped(self, x: Value) -> Value:
        nested = reshape(x, (*self.sizes, *x.shape[1:]))
        for n, axis in enumerate(self.axes):
            nested = moveaxis(self.apply(AllToAll, moveaxis(nested, n, 0), axis), 0, n)
        return reshape(nested, x.shape)

    def extremum(self, x: Value, kind: type[extrema.Extremum]) -> Value:
        return reductions.extremum(self.stacked(x), kind, 0, False)

    def index(self) -> Value:
        start: Value = np.zeros((), int64)
        return reduce(lambda index, axis: index * axis.size + index_along(axis), self.axes, start)


def axis_index(axis_name: Hashable) -> Tensor:
    """The number of this shard along the named axis or axes.

    >>> wg.pmap(lambda x: x * wg.axis_index("i"), axis_name="i")(wg.ones(3))
    Tensor([0., 1., 2.], dtype=float32)
    """
    return wrap(Across("axis_index", axis_name).index())


def _counted(leaf: object, caller: str, kinds: str) -> Tensor:
    cell = as_cell(leaf, caller)
    return cell.astype(int64) if cell.dtype.kind in kinds and cell.dtype.itemsize < 8 else cell


def psum(x: T, axis_name: Hashable) -> T:
    """The sum of `x`, a tree, over all shards of the named axis or axes. Every shard gets it.

    >>> wg.pmap(lambda x: x / wg.psum(x, "i"), axis_name="i")(wg.tensor([1.0, 3.0]))
    Tensor([0.25, 0.75], dtype=float32)
    """
    call = Across("psum", axis_name)
    if type(x) is int and x == 1:  # the number of shards, which Python may need
        return cast("T", call.size)
    return call.each(tree.map(lambda leaf: _counted(leaf, "psum", "b"), x), Across.total)


def pmean(x: T, axis_name: Hashable) -> T:
    """The mean of `x`, a tree, over all shards of the named axis or axes. Every shard gets it."""
    call = Across("pmean", axis_name)
    mean = rounded_once(lambda leaf: call.each(leaf, Across.total) / call.size)
    return tree.map(lambda leaf: mean(_counted(leaf, "pmean", "biu")), x)


def pmax(x: T, axis_name: Hashable) -> T:
    """The elementwise maximum of `x`, a tree, over all shards. Tied shards share its derivative equally."""
    return Across("pmax", axis_name).each(x, partial(Across.extremum, kind=extrema.Max))


def pmin(x: T, axis_name: Hashable) -> T:
    """Like `pmax`, for the minimum."""
    return Across("pmin", axis_name).each(x, partial(Across.extremum, kind=extrema.Min))


def _placed(stack: Value, axis: int, tiled: bool, caller: str, argument: str) -> Value:
    """With its first axis moved to `axis`, or if `tiled`, joined to the one that is there."""
    axis = as_axis(axis, stack.ndim - tiled, caller, argument)
    moved = moveaxis(stack, 0, axis)
    shape = moved.shape
    return reshape(moved, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])) if tiled else moved


def all_gather(x: T, axis_name: Hashable, *, axis: int = 0, tiled: bool = False) -> T:
    """The `x` of all shards, stacked along a new `axis`, or if `tiled`, concatenated along that. Every shard gets it.

    >>> wg.pmap(lambda x: wg.all_gather(x, "i"), axis_name="i", out_axes=None)(wg.arange(3))
    Tensor([0, 1, 2], dtype=int64)
    """
    on_value = lambda call, value: _placed(call.stacked(value), axis, bool(tiled), "all_gather", "axis")
    return Across("all_gather", axis_name).each(x, on_value)


def all_to_all(x: T, axis_name: Hashable, split_axis: int, concat_axis: int, *, tiled: bool = False) -> T:
    """Send slice `n` of `split_axis` to shard `n`, and stack the slices that arrive along a new `concat_axis`.

    If `tiled`, `split_axis` is cut into equal parts instead, and those are concatenated along `concat_axis`.

    >>> wg.pmap(lambda row: wg.all_to_all(row, "i", 0, 0), axis_name="i")(wg.tensor([[1, 2], [3, 4]])).tolist()
    [[1, 3], [2, 4]]
    """

    def on_value(call: Across, value: Value) -> Value:
        shape, cut = value.shape, as_axis(split_axis, value.ndim, "all_to_all", "split_axis")
        if shape[cut] % call.size if tiled else shape[cut] != call.size:
            raise ValueError(
                f"all_to_all: axis {split_axis} of shape {shape} must be {'a multiple of' if tiled else 'as long as'} "
                f"the number of shards, {call.size}" + "; or pass tiled=True" * (not tiled)
            )
        parts = reshape(value, (*shape[:cut], call.size, *[shape[cut] // call.size] * bool(tiled), *shape[cut + 1 :]))
        return _placed(call.swapped(moveaxis(parts, cut, 0)), concat_axis, bool(tiled), "all_to_all", "concat_axis")

    return Across("all_to_all", axis_name, f"split_axis={split_axis}").each(x, on_value)


def _as_pairs(perm: Iterable[tuple[int, int]]) -> Pairs:
    try:
        return tuple(sorted((as_int(a, "ppermute", "perm"), as_int(b, "ppermute", "perm")) for a, b in perm))
    except (TypeError, ValueError):
        raise TypeError(f"ppermute: perm must be pairs of integers, (source, target), not {perm!r:.80}") from None


def ppermute(x: T, axis_name: Hashable, perm: Iterable[tuple[int, int]]) -> T:
    """Send `x` from shard to shard, for each pair `(source, target)` in `perm`. A shard that is no target gets zeros.

    >>> wg.pmap(lambda x: wg.ppermute(x, "i", [(0, 1), (1, 2)]), axis_name="i")(wg.tensor([5, 6, 7]))
    Tensor([0, 5, 6], dtype=int64)
    """
    pairs = _as_pairs(perm)
    call = Across("ppermute", axis_name, f"perm={pairs}")
    for role, shards in zip(("source", "target"), zip(*pairs, strict=True), strict=False):
        if len(set(shards)) < len(shards) or not 0 <= min(shards) <= max(shards) < call.size:
            raise ValueError(f"ppermute: each {role} must be another of the shards 0 to {call.size - 1}, not {shards}")

    def on_value(call: Across, value: Value) -> Value:
        if len(call.axes) == 1:
            return call.apply(partial(PPermute, pairs=pairs), value, call.axes[0])
        sources = np.full(call.size, -1)
        sources[[target for _, target in pairs]] = [source for source, _ in pairs]
        source = gather(sources, [call.index()])
        return where(source >= 0, gather(call.stacked(value), [source]), zeros_like(value))

    return call.each(x, on_value)


ALL = (axis_index, psum, pmean, pmax, pmin, all_gather, all_to_all, ppermute)
