"""A transform takes a NumPy argument as a tensor. What the function writes to that tensor goes back into the array."""

from collections.abc import Iterable

import numpy as np

from wengert.tensors import conversion_checks, reading
from wengert.tensors.cell import Cell


def check_writable(caller: str, array: np.ndarray, others: Iterable[np.ndarray]) -> None:
    """`others` are the remaining arrays that the function reads, which would not show the write."""
    if not array.flags.writeable:
        raise ValueError(f"{caller}: the function writes to a NumPy argument that is read-only; pass a copy")
    if any(np.shares_memory(array, other) for other in others):
        raise RuntimeError(
            f"{caller}: the function writes to a NumPy argument of shape {array.shape} whose elements it also reaches "
            "through another array; pass the base once and take views inside"
        )


def check_no_history(caller: str, cell: Cell) -> None:
    if conversion_checks.is_differentiated(cell):
        raise conversion_checks.lost_gradient(cell, f"{caller}: writing to a NumPy argument the values")


def write_back(array: np.ndarray, cell: Cell) -> None:
    array[...] = reading.to_numpy(cell)
