"""Memory for the results and workspaces of compiled programs. Fresh pages are slow, so large blocks are used again."""

import math
import os
import sys
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from wengert.compiler.memory import ALIGNMENT
from wengert.core.dtypes import DType
from wengert.core.shapes import Shape, checked_shape
from wengert.core.values import ArrayType

SMALLEST = 1 << 16  # bytes; the system's allocator keeps smaller blocks well enough
CAPACITY = 1 << 30  # the most bytes that are remembered, whether in use or not
_MOST_OF_A_SIZE = 256


# An array, and where its first aligned byte is. Every array in it, and every view of one, holds it as its base.
Block = tuple[np.ndarray, int]


def _new_block(nbytes: int) -> Block:
    memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    return memory, -memory.ctypes.data % ALIGNMENT


# The count of references to a block that is free, as a loop over blocks sees it.
(_FREE,) = [sys.getrefcount(memory) for memory, _ in [_new_block(0)]]


def _rounded(nbytes: int) -> int:
    """Up by at most an eighth, so that arrays of like sizes take the same blocks."""
    unit = 1 << max(nbytes.bit_length() - 4, 0)
    return -(-nbytes // unit) * unit


class Allocator:
    def __init__(self, capacity: int = CAPACITY) -> None:
        self.capacity, self.total = capacity, 0
        self.blocks: dict[int, list[Block]] = {}  # by size, in the order in which the sizes last needed a new one
        self.lock = threading.RLock()

    def empty(self, shape: Shape, dtype: DType, nbytes: int) -> np.ndarray:
        """`nbytes` is rounded. Looking needs no lock: a thread that looks at a block holds it, so no other takes it."""
        for memory, start in self.blocks.get(nbytes, ()):
            if sys.getrefcount(memory) == _FREE:
                return np.ndarray(shape, dtype, memory, start)
        with self.lock:
            self._make_room(nbytes)
            memory, start = block = _new_block(nbytes)
            if nbytes <= self.capacity:
                self.blocks[nbytes] = [*self.blocks.pop(nbytes, ()), block]
                self.total += nbytes
        return np.ndarray(shape, dtype, memory, start)

    def is_only_user(self, array: np.ndarray) -> bool:
        """Whether `array` lies in one of the blocks, and no other array shows any of it."""
        blocks = self.blocks.get(_rounded(array.nbytes), ())
        return any(memory is array.base and sys.getrefcount(memory) == _FREE + 1 for memory, _ in blocks)

    def _make_room(self, nbytes: int) -> None:
        """Forget old blocks. One that is still in use goes when its arrays do."""
        if len(self.blocks.get(nbytes, ())) == _MOST_OF_A_SIZE:
            self._forget_one(nbytes)
        while self.blocks and self.total + nbytes > self.capacity:
            self._forget_one(next(iter(self.blocks)))

    def _forget_one(self, size: int) -> None:
        self.total -= size
        self.blocks[size] = self.blocks[size][1:]  # a new list: a thread that is counting references holds the old one
        if not self.blocks[size]:
            del self.blocks[size]


allocator = Allocator()
if hasattr(os, "register_at_fork"):
    _release = allocator.lock.release
    os.register_at_fork(before=allocator.lock.acquire, after_in_parent=_release, after_in_child=_release)


def maker(type: ArrayType) -> Callable[[], np.ndarray]:
    nbytes = math.prod(checked_shape(type.shape, "jit")) * type.dtype.itemsize
    return partial(np.empty, *type) if nbytes < SMALLEST else partial(allocator.empty, *type, _rounded(nbytes))
