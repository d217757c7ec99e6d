"""Memory for the results and workspaces of compiled programs. Fresh pages are slow, so large blocks are used again."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from wengert.compiler.memory import ALIGNMENT
from wengert.core.dtypes import DType
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType

SMALLEST = 1 << 16  # bytes; the system's allocator keeps smaller blocks well enough
CAPACITY = 1 << 30  # the most bytes that are remembered, whether in use or not
_MOST_OF_A_SIZE = 256


class Block:
    def __init__(self, nbytes: int) -> None:
        self.memory = np.empty(nbytes + ALIGNMENT, np.uint8)
        self.start = -self.memory.ctypes.data % ALIGNMENT

    def holders(self) -> int:
        """Every array in the block, and every view of one, holds `memory` as its base."""
        return sys.getrefcount(self.memory)


_FREE = Block(0).holders()


def _rounded(nbytes: int) -> int:
    """Up by at most an eighth, so that arrays of like sizes take the same blocks."""
    unit = 1 << max(nbytes.bit_length() - 4, 0)
    return -(-nbytes // unit) * unit


class Allocator:
    def __init__(self, capacity: int = CAPACITY) -> None:
        self.capacity, self.total = capacity, 0
        self.blocks: dict[int, deque[Block]] = {}  # by size; the size that was used longest ago comes first
        self.lock = threading.RLock()

    def empty(self, shape: Shape, dtype: DType, nbytes: int) -> np.ndarray:
        nbytes = _rounded(nbytes)
        with self.lock:
            blocks = self.blocks[nbytes] = self.blocks.pop(nbytes) if nbytes in self.blocks else deque()
            for block in reversed(blocks):
                if block.holders() == _FREE:
                    break
            else:
                self._make_room(nbytes)
                block = Block(nbytes)
                if nbytes <= self.capacity:
                    blocks.append(block)
                    self.total += nbytes
            return np.ndarray(shape, dtype, block.memory, block.start)

    def is_only_user(self, array: np.ndarray) -> bool:
        """Whether `array` lies in one of the blocks, and no other array shows any of it."""
        with self.lock:
            blocks = self.blocks.get(_rounded(array.nbytes), ())
            return any(block.memory is array.base and block.holders() == _FREE + 1 for block in blocks)

    def _make_room(self, nbytes: int) -> None:
        """Forget old blocks. One that is still in use goes when its arrays do."""
        if len(self.blocks[nbytes]) == _MOST_OF_A_SIZE:
            self.blocks[nbytes].popleft()
            self.total -= nbytes
        for size in list(self.blocks) if self.total + nbytes > self.capacity else ():
            while self.blocks[size] and self.total + nbytes > self.capacity:
                self.blocks[size].popleft()
                self.total -= size
            if not self.blocks[size] and size != nbytes:
                del self.blocks[size]


allocator = Allocator()
if hasattr(os, "register_at_fork"):
    _release = allocator.lock.release
    os.register_at_fork(before=allocator.lock.acquire, after_in_parent=_release, after_in_child=_release)


def maker(type: ArrayType) -> Callable[[], np.ndarray]:
    nbytes = type.size * type.dtype.itemsize
    return partial(np.empty, *type) if nbytes < SMALLEST else partial(allocator.empty, *type, nbytes)
