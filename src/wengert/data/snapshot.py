"""Copies of elements, so that the user's code may fill one buffer again and again."""

from __future__ import annotations

import copy
import dataclasses
from array import array
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace

import numpy as np

from wengert.core import tree
from wengert.data.digests import is_foreign_array
from wengert.data.reuse import LARGE, ReuseCheck
from wengert.tensors.tensor import Tensor
from wengert.utils.holders import ATOMS


def snapshots(elements: Iterable[object], caller: str) -> Iterator[object]:
    """A snapshot of each element. Raises if an object that is not copied comes again changed."""
    check = ReuseCheck(caller)
    see = check.see
    for element in elements:
        copied = snapshot(element, see)
        check.end_element()
        yield copied
    check.end_pass()


def _is_copied_array(x: object) -> bool:
    """A large sparse matrix is most likely a graph that all elements share."""
    if hasattr(type(x), "nnz"):
        return hasattr(x, "copy") and getattr(x, "nnz", 0) * 16 <= LARGE
    return is_foreign_array(x)


def snapshot(x: object, see: Callable[[object], object] = id) -> object:
    """A copy of the arrays and containers in `x`, which no later write reaches. `see` gets the other objects."""
    if type(x) in ATOMS:
        return x
    if isinstance(x, Tensor):
        return x.clone()
    if type(x) is tuple:
        return tuple([snapshot(item, see) for item in x])
    if type(x) is list:
        return x.copy() if ATOMS.issuperset(map(type, x)) else [snapshot(item, see) for item in x]
    if type(x) is dict:
        is_flat = ATOMS.issuperset(map(type, x.values()))
        return x.copy() if is_flat else {key: snapshot(value, see) for key, value in x.items()}
    if isinstance(x, np.ndarray | np.generic):
        return x if isinstance(x, np.memmap) and x.mode == "r" else copy.deepcopy(x)
    if isinstance(x, bytearray | array | set):
        return copy.copy(x)
    if isinstance(x, memoryview):
        return np.array(x).data
    if hasattr(x, "__dict__") and (dataclasses.is_dataclass(type(x)) or isinstance(x, SimpleNamespace)):
        duplicate = copy.copy(x)  # this keeps the attributes that are not fields, too
        vars(duplicate).update({name: snapshot(value, see) for name, value in vars(x).items()})
        return duplicate
    if (kind := tree.kind_of(x)) is not None:
        children, meta = kind.split(x)
        return kind.join(meta, [snapshot(child, see) for child in children])
    if _is_copied_array(x) and callable(method := getattr(x, "clone", None) or getattr(x, "copy", None)):
        # Pillow's copy of an image from a file is of a plainer class, which has lost the file's name and format.
        if type(duplicate := method()) is type(x) or not hasattr(x, "fp"):
            return duplicate
    elif isinstance(x, dict | UserDict | list | deque):
        container = copy.copy(x)
        for key, value in x.items() if isinstance(x, dict | UserDict) else enumerate(x):
            container[key] = snapshot(value, see)
        return container
    see(x)
    return x
