"""Tensors in the hands of NumPy and of other libraries."""

import importlib
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import ModuleType

import numpy as np

from wengert.core import tree
from wengert.core.values import Tracer
from wengert.tensors import reading
from wengert.tensors.cell import Cell, forget_views, owns_array, root_of
from wengert.tensors.frames import here

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

Answer = Callable[[Sequence[object], Mapping[str, object]], object]

_exported: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


@cache
def _answers() -> Mapping[object, Answer]:
    """Our version of each NumPy function. They lie in a higher layer, which is loaded when NumPy first asks."""
    answers: Mapping[object, Answer] = importlib.import_module("wengert.numpy_functions").answers()
    return answers


def namespace(api_version: str | None) -> ModuleType:
    if api_version is not None and api_version not in API_VERSIONS:
        raise ValueError(f"__array_namespace__: api_version must be one of {API_VERSIONS}, not {api_version!r}")
    return sys.modules["wengert"]


def dispatch(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call our version of a NumPy function, or failing that NumPy's own on the plain values."""
    if (ours := _answers().get(function)) is not None and (result := ours(args, kwargs)) is not NotImplemented:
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
    root = root_of(cell := frame.local(cell))
    if not copy and not isinstance(root._value, Tracer) and cell._weak is None:
        forget_views(root)
        if not (owns_array(root) or id(root._value) in _exported):
            root._value = np.array(root._value)
        whole = _exported[id(root._value)] = np.asarray(root._value)
        part = frame.peek(cell)
        # PyTorch aborts on a negative stride.
        if (
            isinstance(part, np.ndarray)
            and min(part.strides, default=0) >= 0
            and (not part.size or np.may_share_memory(part, whole))
        ):
            return part
    if copy is False:
        raise BufferError(
            "DLPack: a tensor with history, or a view that runs backwards, cannot share its memory; allow a copy"
        )
    return np.array(reading.to_numpy(cell))
