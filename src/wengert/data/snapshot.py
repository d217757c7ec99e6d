"""Copies of elements, so that the user's code may fill one buffer again and again."""

from __future__ import annotations

import copy
import dataclasses
from array import array
from collections import UserDict, deque
from types import SimpleNamespace

import numpy as np

from wengert.core import tree
from wengert.core.holders import ATOMS
from wengert.tensors.tensor import Tensor


def snapshot(x: object) -> object:
    """A copy of the arrays and containers in `x`, which no later write reaches. Other objects are kept as they are."""
    if type(x) in ATOMS:
        return x
    if isinstance(x, Tensor):
        return x.clone()
    if type(x) is tuple:
        return tuple(map(snapshot, x))
    if type(x) is list:
        return x.copy() if ATOMS.issuperset(map(type, x)) else list(map(snapshot, x))
    if type(x) is dict:
        return {key: snapshot(value) for key, value in x.items()}
    if isinstance(x, np.ndarray | np.generic):
        return x if isinstance(x, np.memmap) and x.mode == "r" else copy.deepcopy(x)
    if isinstance(x, bytearray | array | set):
        return copy.copy(x)
    if isinstance(x, memoryview):
        return np.array(x).data
    if hasattr(x, "__dict__") and (dataclasses.is_dataclass(type(x)) or isinstance(x, SimpleNamespace)):
        duplicate = copy.copy(x)  # this keeps the attributes that are not fields, too
        vars(duplicate).update({name: snapshot(value) for name, value in vars(x).items()})
        return duplicate
    if (kind := tree.kind_of(x)) is not None:
        children, meta = kind.split(x)
        return kind.join(meta, list(map(snapshot, children)))
    if isinstance(x, dict | UserDict | list | deque):
        container = copy.copy(x)
        for key, value in x.items() if isinstance(x, dict | UserDict) else enumerate(x):
            container[key] = snapshot(value)
        return container
    if hasattr(type(x), "__array__") and callable(method := getattr(x, "clone", None) or getattr(x, "copy", None)):
        return method()  # an array of PyTorch, pandas or the like
    return x
