"""The named axes that are open, and what ranks tell each other about a collective over one."""

import itertools
from collections.abc import Hashable
from functools import cache

import numpy as np

from wengert.core.dtypes import int64
from wengert.core.values import Value
from wengert.core.world import Axis, Intent, World
from wengert.tensors.cell import TOP
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.tracing import TracingFrame
from wengert.utils.source_info import user_line


def named(axis_name: Hashable, caller: str) -> list[Axis]:
    if isinstance(axis_name, list):
        raise TypeError(f"{caller}: several names must be a tuple, not a list")
    if not isinstance(axis_name, Hashable):
        raise TypeError(f"{caller}: axis_name must be a name such as 'batch', not a {type(axis_name).__name__}")
    known = {axis.name: axis for axis in thread_state.frame.mode.axes if axis.name is not None}
    names = axis_name if isinstance(axis_name, tuple) and axis_name not in known else (axis_name,)
    for name in names:
        if name not in known:
            raise NameError(f"{caller}: no axis is named {name!r}; the names that are open are {list(known)}")
    if len(set(names)) < len(names):
        raise ValueError(f"{caller}: axis_name {axis_name} names an axis twice")
    return [known[name] for name in names]


@cache
def index_cell(name: Hashable) -> Tensor:
    """A map with this name gives it a value for each lane. Being a tensor, it is a live input of traces inside."""
    return Tensor._new(np.zeros((), int64), TOP)


def index_along(axis: Axis) -> Value:
    return thread_state.frame.read(index_cell(axis.name))


def intent(world: World, what: str, details: tuple[str, ...] = ()) -> Intent:
    """With the user's line, and the branches that have led there."""
    if world.size == 1:
        return Intent(what)
    traces = [frame for frame in reversed(thread_state.frame.stack()) if isinstance(frame, TracingFrame)]
    path = tuple(itertools.chain.from_iterable(frame.stager.branches for frame in traces))
    return Intent(f"{what} at {user_line()}", details, path if traces else None)
