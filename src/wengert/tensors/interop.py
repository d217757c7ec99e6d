"""Tensors in the hands of NumPy and of other libraries."""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

import numpy as np

from wengert.core import tree
from wengert.tensors import reading
from wengert.tensors.cell import Cell, Lens, forget_views, owns_array
from wengert.tensors.frames import here

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

# Our version of each NumPy function. It returns NotImplemented for arguments that it does not take.
NUMPY_FUNCTIONS: dict[object, Callable[[Sequence[object], Mapping[str, object]], object]] = {}

_exported: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def namespace(api_version: str | None) -> ModuleType:
    if api_version is not None and api_version not in API_VERSIONS:
        raise ValueError(f"__array_namespace__: api_version must be one of {API_VERSIONS}, not {api_version!r}")
    return sys.modules["wengert"]


def dispatch(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call our version of a NumPy function, or failing that NumPy's own on the plain values."""
    if (ours := NUMPY_FUNCTIONS.get(function)) is not None and (result := ours(args, kwargs)) is not NotImplemented:
        return result
    name = f"np.{getattr(function, '__name__', function)}"
    if any(isinstance(x, Cell) for x in tree.flatten(kwargs.get("out"))[0]):
        raise TypeError(f"{name}: a tensor cannot be `out`; assign the result to it instead")
    leaves, structure = tree.flatten((args, kwargs), lambda node: not isinstance(node, list | tuple | dict))
    cells = [x for x in leaves if isinstance(x, Cell)]
    for cell in cells:
        reading.refuse_unseen_cut(cell, name)
    args, kwargs = tree.unflatten(structure, [reading.to_numpy(x) if isinstance(x, Cell) else x for x in leaves])
    # Tensors in other containers would bring the call back here, so go past the dispatch.
    return (function if cells else getattr(function, "__wrapped__", function))(*args, **kwargs)


def shareable(cell: Cell, copy: bool | None) -> np.ndarray:
    """The array to hand out through DLPack. Whoever gets it may write, which no snapshot or history must see."""
    reading.refuse_unseen_cut(cell, "DLPack")
    frame = here.frame
    cell = frame.local(cell)
    if isinstance(cell._value, np.ndarray | np.generic) and not isinstance(cell._home, Lens) and cell._weak is None:
        forget_views(cell)
        if not copy and not (owns_array(cell) or id(cell._value) in _exported):
            cell._value = np.array(cell._value)
        if not copy:
            _exported[id(cell._value)] = cell._value
        return cell._value
    if copy is False:
        raise BufferError(
            "DLPack: a view, or a tensor with history, cannot share its memory; detach() it, or allow a copy"
        )
    return np.array(reading.to_numpy(cell))
