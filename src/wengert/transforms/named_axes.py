"""Looks up the named axes of the enclosing `vmap` and `pmap` calls, for the collectives.

It also describes each collective call, so that the ranks (the processes or devices that an axis spans, together called
a *world*) can check that they are all making the same call.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from functools import cache

import numpy as np

from wengert.core.dtypes import int64
from wengert.core.values import Value
from wengert.core.world import Axis, CallDetail, CollectiveSignature, World
from wengert.ops.elementwise import add, multiply
from wengert.ops.ordering import iota
from wengert.tensors.cell import TOP_LEVEL_TAG
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.tracing import TracingFrame
from wengert.utils.source_info import user_line


def find_axes(axis_name: Hashable, caller: str) -> list[Axis]:
    """Return the axes of the enclosing maps for one name or for a tuple of names."""
    if isinstance(axis_name, list):
        raise TypeError(f"{caller}: several names must be a tuple, not a list")
    if not isinstance(axis_name, Hashable):
        raise TypeError(f"{caller}: axis_name must be a name such as 'batch', not a {type(axis_name).__name__}")
    open_axes = {axis.name: axis for axis in thread_state.frame.mode.axes if axis.name is not None}
    names = axis_name if isinstance(axis_name, tuple) and axis_name not in open_axes else (axis_name,)
    for name in names:
        if name not in open_axes:
            raise NameError(f"{caller}: no axis is named {name!r}; the enclosing maps have the names {list(open_axes)}")
    if len(set(names)) < len(names):
        raise ValueError(f"{caller}: axis_name {axis_name} names an axis twice")
    return [open_axes[name] for name in names]


@cache
def index_cell(name: Hashable) -> Tensor:
    """Return the tensor that holds a shard's index along the axis with this name.

    Inside a map with that name, reading the tensor gives the batch of all indices. The index is kept in a tensor so
    that a jitted function inside the map captures it as an input, and not as a constant.
    """
    return Tensor._new(np.zeros((), int64), TOP_LEVEL_TAG)


def index_along(axis: Axis) -> Value:
    return thread_state.frame.read(index_cell(axis.name))


def local_indices(axis: Axis) -> Value:
    """Return the indices along `axis` of this rank's shards."""
    return add(multiply(axis.world._rank_array, axis.local_size), iota((axis.local_size,)))


def describe_collective(world: World, description: str, details: tuple[CallDetail, ...] = ()) -> CollectiveSignature:
    """Describe a collective call for comparison between ranks, with the user's line and the branches that led there."""
    if world.size == 1:
        return CollectiveSignature(description)
    traces = [frame for frame in reversed(thread_state.frame.stack()) if isinstance(frame, TracingFrame)]
    path = tuple(itertools.chain.from_iterable(frame.stager.branches for frame in traces))
    return CollectiveSignature(f"{description} at {user_line()}", details, path if traces else None)
