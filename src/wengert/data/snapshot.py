"""Copies the elements that a user's function produces, so that the function may reuse its buffers.

The problem:

    def generate():
        buffer = np.empty(3)
        for row in rows:
            buffer[:] = row
            yield buffer

`batch`, `shuffle`, `prefetch` and `cache` hold on to elements while the generator runs on. Without a copy, all of the
elements that they hold would show the latest row. Arrays and containers are copied here. Objects that cannot be copied
safely go to `reuse_check.py` instead.
"""

from __future__ import annotations

import copy
import dataclasses
from array import array
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace

import numpy as np

from wengert.core import tree
from wengert.data.checksum import is_foreign_array
from wengert.data.reuse_check import LARGE_BYTES, ReuseCheck
from wengert.tensors.tensor import Tensor
from wengert.utils.holder_adapters import ATOMIC_TYPES

_BYTES_PER_SPARSE_ENTRY = 16  # a value and its indices


def snapshot_each(elements: Iterable[object], caller: str) -> Iterator[object]:
    """Yield a snapshot of each element. Raise if an object that cannot be copied comes again and has changed."""
    check = ReuseCheck(caller)
    track = check.track
    for element in elements:
        copied = snapshot(element, track)
        check.end_element()
        yield copied
    check.end_epoch()


def _ignore(x: object) -> None:
    pass


def snapshot(x: object, on_uncopied: Callable[[object], None] = _ignore) -> object:
    """Return `x` with all arrays and containers in it copied. Call `on_uncopied` on the other mutable objects in it."""
    # The most common types come first, and a container of plain values is copied without recursion.
    if type(x) in ATOMIC_TYPES:  # An immutable scalar, such as a number or a string.
        return x
    if isinstance(x, Tensor):
        return x.clone()
    if type(x) is tuple:
        return tuple([snapshot(item, on_uncopied) for item in x])
    if type(x) is list:
        is_flat = ATOMIC_TYPES.issuperset(map(type, x))
        return x.copy() if is_flat else [snapshot(item, on_uncopied) for item in x]
    if type(x) is dict:
        is_flat = ATOMIC_TYPES.issuperset(map(type, x.values()))
        return x.copy() if is_flat else {key: snapshot(value, on_uncopied) for key, value in x.items()}
    if isinstance(x, np.ndarray | np.generic):
        is_read_only_file = isinstance(x, np.memmap) and x.mode == "r"
        return x if is_read_only_file else copy.deepcopy(x)
    if isinstance(x, bytearray | array | set):
        return copy.copy(x)
    if isinstance(x, memoryview):
        return np.array(x).data
    if hasattr(x, "__dict__") and (dataclasses.is_dataclass(type(x)) or isinstance(x, SimpleNamespace)):
        duplicate = copy.copy(x)  # Unlike `dataclasses.replace`, this also keeps attributes that are not fields.
        vars(duplicate).update({name: snapshot(value, on_uncopied) for name, value in vars(x).items()})
        return duplicate
    if (kind := tree.kind_of(x)) is not None:  # Any other container that counts as a tree, such as a named tuple.
        children, metadata = kind.split(x)
        return kind.join(metadata, [snapshot(child, on_uncopied) for child in children])
    if (copy_array := _copy_method_of_array(x)) is not None:
        duplicate = copy_array()
        # Pillow's copy of an image from a file has a plainer class, which lacks the file's name and format.
        is_degraded = type(duplicate) is not type(x) and hasattr(x, "fp")
        if not is_degraded:
            return duplicate
    elif isinstance(x, dict | UserDict | list | deque):
        container = copy.copy(x)
        for key, value in x.items() if isinstance(x, dict | UserDict) else enumerate(x):
            container[key] = snapshot(value, on_uncopied)
        return container
    on_uncopied(x)
    return x


def _copy_method_of_array(x: object) -> Callable[[], object] | None:
    """Return the method that copies `x`, if `x` is another library's array and should be copied."""
    if hasattr(type(x), "nnz"):  # A large sparse matrix is probably a graph that all elements share.
        should_copy = hasattr(x, "copy") and getattr(x, "nnz", 0) * _BYTES_PER_SPARSE_ENTRY <= LARGE_BYTES
    else:
        should_copy = is_foreign_array(x)
    if not should_copy:
        return None
    method = getattr(x, "clone", None) or getattr(x, "copy", None)
    return method if callable(method) else None
