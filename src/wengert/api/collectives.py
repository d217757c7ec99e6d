"""Functions that reach across the examples of a named axis."""

import math
from collections.abc import Hashable
from typing import TypeVar

from wengert import tree
from wengert.ops.collectives import PSum
from wengert.tensors.frames import here
from wengert.tensors.number import as_cell
from wengert.tensors.tensor import Tensor

T = TypeVar("T")


def _axis_sizes(axis_name: Hashable, caller: str) -> list[tuple[Hashable, int]]:
    known = dict(here.frame.mode.axes)
    names = axis_name if isinstance(axis_name, tuple) and axis_name not in known else (axis_name,)
    for name in names:
        if name not in known:
            raise NameError(f"{caller}: no axis is named {name!r}; the names that are open are {list(known)}")
    if len(set(names)) < len(names):
        raise ValueError(f"{caller}: axis_name {axis_name} names an axis twice")
    return [(name, known[name]) for name in names]


def _total(leaf: object, axes: list[tuple[Hashable, int]], caller: str) -> Tensor:
    cell = as_cell(leaf, caller)
    cell = cell + 0 if cell.dtype.kind == "b" else cell
    value = here.frame.read(cell)
    for name, size in axes:
        value = PSum(name, size)(value)
    return cell._like(value, here.frame.home)


def psum(x: T, axis_name: Hashable) -> T:
    """The sum of `x`, a tree, over all examples along the named axis or axes. Every example gets it.

    >>> wg.vmap(lambda x: x / wg.psum(x, "batch"), axis_name="batch")(wg.tensor([1.0, 3.0]))
    Tensor([0.25, 0.75], dtype=float32)
    """
    axes = _axis_sizes(axis_name, "psum")
    return tree.map(lambda leaf: _total(leaf, axes, "psum"), x)


def pmean(x: T, axis_name: Hashable) -> T:
    """The mean of `x`, a tree, over all examples along the named axis or axes. Every example gets it."""
    axes = _axis_sizes(axis_name, "pmean")
    return tree.map(lambda leaf: _total(leaf, axes, "pmean") / math.prod(size for _, size in axes), x)
