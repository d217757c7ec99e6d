"""Copies a function's writes back into the NumPy arrays that were passed to a transform.

The function gets such an argument as a tensor, so its writes would otherwise not reach the caller.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from wengert.tensors import conversion_checks, reading
from wengert.tensors.cell import Cell


def check_writable(caller: str, array: np.ndarray, others: Iterable[np.ndarray]) -> None:
    """Raise if `array` is read-only, or if it overlaps any of `others`.

    Each array became a separate tensor, so the function would not have seen its write through an overlapping array.
    """
    if not array.flags.writeable:
        raise ValueError(f"{caller}: the function writes to a NumPy argument that is read-only; pass a copy")
    if any(np.shares_memory(array, other) for other in others):
        raise RuntimeError(
            f"{caller}: the function writes to a NumPy argument of shape {array.shape} whose elements it also reaches "
            "through another array; pass the base once and take views inside"
        )


def check_no_history(caller: str, cell: Cell) -> None:
    """Raise if `cell` is being differentiated, because a NumPy array would silently drop the derivative."""
    if conversion_checks.is_differentiated(cell):
        raise conversion_checks.lost_gradient_error(cell, f"{caller}: writing to a NumPy argument the values")


def write_back(array: np.ndarray, cell: Cell) -> None:
    array[...] = reading.to_numpy(cell)
