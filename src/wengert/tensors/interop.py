"""Tensors in the hands of NumPy and of other libraries."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import ModuleType

import numpy as np

from wengert.core import tree
from wengert.core.interrupts import imported
from wengert.core.values import Tracer
from wengert.tensors import reading
from wengert.tensors.cell import Cell, root_of, share, shared_part
from wengert.tensors.frames import here

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

Answer = Callable[[Sequence[object], Mapping[str, object]], object]


@cache
def _answers() -> Mapping[object, Answer]:
    """Our version of each NumPy function. They lie in a higher layer, which is loaded when NumPy first asks."""
    answers: Mapping[object, Answer] = imported("wengert.numpy_functions").answers()
    return answers


def namespace(api_version: str | None) -> ModuleType:
    if api_version is not None and api_version not in API_VERSIONS:
        raise ValueError(f"__array_namespace__: api_version must be one of {API_VERSIONS}, not {api_version!r}")
    return sys.modules["wengert"]


def dispatch(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Call our version of a NumPy function, or failing that NumPy's own on the plain values."""
    leaves, structure = tree.flatten((args, kwargs), lambda node: not isinstance(node, list | tuple | dict))
    cells = [x for x in leaves if isinstance(x, Cell)]
    if (ours := _answers().get(function)) is not None:
        try:
            if (result := ours(args, kwargs)) is not NotImplemented:
                return result
        except (TypeError, ValueError):
            # NumPy takes forms that we do not. Where there is nothing to lose, it has the last word.
            if any(isinstance(here.frame.peek(cell), Tracer) for cell in cells):
                raise
    name = f"np.{getattr(function, '__name__', function)}"
    if any(isinstance(x, Cell) for x in tree.flatten(kwargs.get("out"))[0]):
        raise TypeError(f"{name}: a tensor cannot be `out`; assign the result to it instead")
    for cell in cells:
        reading.refuse_unseen_cut(cell, name)
    args, kwargs = tree.unflatten(structure, [reading.to_numpy(x) if isinstance(x, Cell) else x for x in leaves])
    # Tensors in other containers would bring the call back here, so go past the dispatch.
    return (function if cells else getattr(function, "__wrapped__", function))(*args, **kwargs)


def shareable(cell: Cell, copy: bool | None) -> np.ndarray:
    """The array to hand out through DLPack. Whoever gets it may write, which no snapshot or history must see."""
    reading.refuse_unseen_cut(cell, "DLPack")
    if cell._value.dtype.kind == "V":
        raise BufferError("DLPack: NumPy cannot pass on bfloat16; convert to float32 first")
    frame = here.frame
    root = root_of(frame.local(cell))
    if not copy and frame.parent is None and not isinstance(root._value, Tracer) and cell._weak is None:
        if shared_part(root) is None:
            share(root, np.array(root._value), frame.home)
        part, whole = shared_part(cell), shared_part(root_of(cell))
        # PyTorch aborts on a negative stride.
        if (
            part is not None
            and min(part.strides, default=0) >= 0
            and (not part.size or np.may_share_memory(part, whole))
        ):
            return part
    if copy is False:
        raise BufferError("DLPack: a tensor with history, or one that runs backwards, cannot be shared; allow a copy")
    return np.array(reading.to_numpy(cell))
