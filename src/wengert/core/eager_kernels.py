"""Lets ops evaluate large NumPy arrays with the CPU backend's kernels, which are loaded on first use."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Protocol, cast

import numpy as np

from wengert.core.values import Value
from wengert.utils.interrupts import import_uninterrupted

LARGE = 1 << 15  # From this many elements on, an eager op runs in a kernel instead of NumPy.


class EagerKernels(Protocol):
    """Multithreaded kernels for single ops. Each returns None for a dtype or layout that it leaves to NumPy."""

    def pointwise(self, key: Hashable, f: Callable[..., Value], args: Sequence[np.ndarray]) -> np.ndarray | None: ...

    def fold(self, combine: str, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray | None: ...

    def product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray | None: ...


@cache
def kernels() -> EagerKernels:
    return cast("EagerKernels", import_uninterrupted("wengert.backends.cpu.eager"))
