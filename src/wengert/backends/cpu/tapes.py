"""The memory of the tapes on which compiled loops save values for their backward passes.

A tape is a stack of bytes that belongs to one call. Compiled code finds its tapes through the call's `TapeTable`, and
moves their cursors itself. It calls Python only when a *record*, the values of one push, does not fit.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import cast

import numpy as np

from wengert.backends.cpu.allocator import array_factory
from wengert.core.dtypes import int64, uint8
from wengert.core.values import ArrayType
from wengert.ops.tape import LoopTape

INITIAL_CAPACITY = 2048  # In bytes. The table itself has this much room for each tape, which spares an allocation.

# The positions of the words that describe a tape. Each word is an address minus the address of the table.
START, CURSOR, LIMIT = range(3)


class TapeTable(np.ndarray):
    """An array of words: its own `id`, three words for each tape, and then each tape's initial memory.

    The table is one of the arrays of a call, so it is released with the tapes however the call ends.

    Attributes:
        blocks: The memory of each tape that has grown, by the position of the tape's words.
    """

    blocks: dict[int, np.ndarray]

    def move(self, position: int, capacity: int) -> None:
        """Copy the tape whose words are at `position` to a new block of `capacity` bytes."""
        start, cursor = self[position : position + LIMIT].tolist()
        block = array_factory(ArrayType((capacity,), uint8))()
        table_address, block_address = self.ctypes.data, block.ctypes.data
        if cursor > start:
            ctypes.memmove(block_address, table_address + start, cursor - start)
        new_start = block_address - table_address
        self[position : position + LIMIT + 1] = new_start, new_start + cursor - start, new_start + capacity
        self.blocks[position] = block


class TapeAllocator:
    """Allocates the tapes for each call of a program, with the capacities that the latest forward pass has needed.

    Attributes:
        positions: The position of each tape's words in the table.
        used_bytes: By position, how much each tape held when a loop last finished filling it. Compiled code stores
            these words, so a loop that fails or is interrupted does not enlarge the tapes of later calls.
    """

    def __init__(self, tapes: Iterable[LoopTape]) -> None:
        self.positions = {tape: 1 + 3 * n for n, tape in enumerate(dict.fromkeys(tapes))}
        self.used_bytes = np.zeros(1 + 3 * len(self.positions), int64)
        words = [0]
        end = 8 * (1 + 3 * len(self.positions))
        for _ in self.positions:
            words += [end, end, end + INITIAL_CAPACITY]
            end += INITIAL_CAPACITY
        self._initial_words = np.array(words, int64)
        self._word_count = end // 8

    def new_table(self) -> TapeTable:
        table = TapeTable(self._word_count, int64)
        table[: len(self._initial_words)] = self._initial_words
        table[0] = id(table)
        table.blocks = {}
        for position, used in enumerate(self.used_bytes.tolist()):
            if used > INITIAL_CAPACITY:
                table.move(position, 1 << (used - 1).bit_length())
        return table

    def grow(self, table_id: int, position: int, record_bytes: int) -> None:
        """Make room for a record on a tape. No earlier record of that tape is in use during a push."""
        table = cast("TapeTable", ctypes.cast(table_id, ctypes.py_object).value)
        start, cursor, limit = table[position : position + LIMIT + 1].tolist()
        table.move(position, max(2 * (limit - start), cursor - start + record_bytes))
