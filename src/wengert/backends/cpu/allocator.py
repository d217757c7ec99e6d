"""A caching allocator for the results and workspaces of kernels.

Fresh memory is slow, because the first write to each page is a page fault, so large blocks are kept and reused. Nothing
frees a block explicitly: every array in a block, and every view of such an array, refers to the block as its `base`,
so the block's reference count tells whether it is in use.
"""

from __future__ import annotations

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

_MIN_CACHED_BYTES = 1 << 16  # The system's allocator reuses smaller blocks well enough.
_CAPACITY = 1 << 30  # The cache tracks at most this many bytes, whether they are in use or free.
_MAX_BLOCKS_PER_SIZE = 256

_Block = tuple[np.ndarray, int]  # An array of bytes, and the offset of its first aligned byte.


def _new_block(nbytes: int) -> _Block:
    memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    return memory, -memory.ctypes.data % ALIGNMENT


# The reference count of a free block, as seen from inside a loop over blocks. It depends on the version of Python.
(_FREE_REFCOUNT,) = [sys.getrefcount(memory) for memory, _ in [_new_block(0)]]


def _size_class(nbytes: int) -> int:
    """Round `nbytes` up by at most an eighth, so that arrays of similar sizes can reuse each other's blocks."""
    unit = 1 << max(nbytes.bit_length() - 4, 0)
    return -(-nbytes // unit) * unit


class Allocator:
    """A thread-safe cache of aligned blocks of memory.

    Attributes:
        blocks: The blocks of each size, in order of eviction: the size that last got a new block comes last.
    """

    def __init__(self, capacity: int = _CAPACITY) -> None:
        self.capacity = capacity
        self.cached_bytes = 0
        self.blocks: dict[int, list[_Block]] = {}
        self.lock = threading.RLock()

    def empty(self, shape: Shape, dtype: DType, block_size: int) -> np.ndarray:
        """Return an uninitialized array in a block of `block_size` bytes."""
        # The search needs no lock. A thread that inspects a block holds a reference, so other threads see it as in use.
        for memory, start in self.blocks.get(block_size, ()):
            if sys.getrefcount(memory) == _FREE_REFCOUNT:
                return np.ndarray(shape, dtype, memory, start)
        with self.lock:
            self._make_room(block_size)
            memory, start = block = _new_block(block_size)
            if block_size <= self.capacity:
                self.blocks[block_size] = [*self.blocks.pop(block_size, ()), block]
                self.cached_bytes += block_size
        return np.ndarray(shape, dtype, memory, start)

    def is_only_user(self, array: np.ndarray) -> bool:
        """Return whether `array` lies in a cached block that no other array refers to."""
        blocks = self.blocks.get(_size_class(array.nbytes), ())
        return any(memory is array.base and sys.getrefcount(memory) == _FREE_REFCOUNT + 1 for memory, _ in blocks)

    def _make_room(self, block_size: int) -> None:
        """Evict old blocks until a new block fits. An evicted block that is in use is freed with its last array."""
        if len(self.blocks.get(block_size, ())) == _MAX_BLOCKS_PER_SIZE:
            self._evict_oldest(block_size)
        while self.blocks and self.cached_bytes + block_size > self.capacity:
            self._evict_oldest(next(iter(self.blocks)))

    def _evict_oldest(self, block_size: int) -> None:
        self.cached_bytes -= block_size
        # Make a new list, because a thread in `empty` may be searching the old list and relies on its references.
        self.blocks[block_size] = self.blocks[block_size][1:]
        if not self.blocks[block_size]:
            del self.blocks[block_size]


allocator = Allocator()
if hasattr(os, "register_at_fork"):
    _release = allocator.lock.release
    os.register_at_fork(before=allocator.lock.acquire, after_in_parent=_release, after_in_child=_release)


def array_factory(type: ArrayType) -> Callable[[], np.ndarray]:
    """Return a function that allocates an uninitialized array of this `type`."""
    nbytes = math.prod(checked_shape(type.shape, "jit")) * type.dtype.itemsize
    if nbytes < _MIN_CACHED_BYTES:
        return partial(np.empty, *type)
    return partial(allocator.empty, *type, _size_class(nbytes))
