"""The arrays in memory behind `Dataset.from_tensor_slices`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from wengert.core import tree
from wengert.core.tree import Tree
from wengert.data.checksum import checksum
from wengert.data.precision import convert_without_rounding
from wengert.tensors.operands import to_value
from wengert.tensors.reading import concrete_array
from wengert.tensors.tensor import as_tensor, wrap
from wengert.utils.locks import CachedProperty


class Columns:
    """A private copy of a tree of arrays whose first axes have the same size. A row is a tree of their slices.

    A column of strings or paths is a NumPy array of objects, and its slices stay Python objects.
    """

    def __init__(self, data: object) -> None:
        # A list is an array, as it is for NumPy. Only containers such as tuples and dicts are structure.
        leaves, self.structure = tree.flatten(data, lambda x: isinstance(x, list | range))
        names = [f"data{path}" for path in self.structure.paths()]
        self.arrays = [_as_column(x, f"from_tensor_slices: {name}") for x, name in zip(leaves, names, strict=True)]
        # For each distinct size of a first axis, a description of one array of that size. A scalar has the key `()`.
        first_axes = {x.shape[:1]: f"{name} has shape {x.shape}" for name, x in zip(names, self.arrays, strict=True)}
        if len(first_axes) != 1 or () in first_axes:
            problem = " and ".join(first_axes.values()) or "there are none"
            raise ValueError(f"from_tensor_slices: the arrays need first axes of the same size, but {problem}")
        self.length = len(self.arrays[0])

    @CachedProperty
    def checksum(self) -> int:
        return checksum(self.arrays)

    def row(self, index: int) -> Tree:
        leaves = [x[index] if x.dtype == object else wrap(np.array(x[index])) for x in self.arrays]
        return tree.build(self.structure, iter(leaves))

    def rows(self, indices: Sequence[int]) -> Tree:
        """Return the rows at `indices` as one batch."""
        gathered = [x.take(indices, 0) for x in self.arrays]
        return tree.build(self.structure, (x.tolist() if x.dtype == object else wrap(x) for x in gathered))


def _as_column(leaf: object, where: str) -> np.ndarray:
    strings = _as_strings(leaf)
    if strings is not None:
        return np.array(strings, object)
    try:
        tensor = convert_without_rounding(partial(as_tensor, leaf, where), [leaf])
        value = to_value(tensor.detach(), where)
    except ValueError as error:
        remedy = "To pass several arrays, use a tuple. For elements of different shapes, use from_generator"
        raise ValueError(f"{error}. {remedy}") from None
    return concrete_array(value)


def _as_strings(leaf: object) -> list[object] | None:
    """Return the items of a list, vector or pandas series if there are any and all are strings, bytes or paths."""
    if isinstance(leaf, list):
        return leaf if leaf and all(map(_is_string, leaf)) else None
    if isinstance(leaf, np.ndarray) or hasattr(leaf, "iloc"):
        array = np.asarray(leaf)
        if array.ndim == 1 and array.size and all(map(_is_string, array)):
            return list(array.tolist())
    return None


def _is_string(x: object) -> bool:
    return isinstance(x, str | bytes) or hasattr(x, "__fspath__")
