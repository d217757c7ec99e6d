"""Lets ops evaluate large NumPy arrays with the CPU backend's kernels, which are loaded on first use."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Protocol, cast

import numpy as np

from wengert.core.values import Value
from wengert.utils.interrupts import import_uninterrupted

MIN_KERNEL_SIZE = 1 << 15  # From this many elements on, an eager op runs in a kernel instead of NumPy.


def is_large_array(x: Value) -> bool:
    """Return whether `x` is a NumPy array that is large enough for a kernel."""
    return type(x) is np.ndarray and x.size >= MIN_KERNEL_SIZE


class EagerKernels(Protocol):
    """Multithreaded kernels for single ops. Each returns None if NumPy should handle the dtype or layout instead."""

    def pointwise(self, key: Hashable, f: Callable[..., Value], args: Sequence[np.ndarray]) -> np.ndarray | None:
        """Compute `f(*args)` in one fused kernel. `f` consists of elementwise ops, and `key` is its cache key."""

    def reduce(self, combine: str, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray | None:
        """Reduce `x` over `axes` with the ufunc that is called `combine`, and return the result flattened."""

    def gather(self, x: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return `x[*indices]`. The indices must be in range."""

    def scatter_add(self, x: np.ndarray, updates: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return a copy of `x` with `updates` added at `indices`, which must be in range."""

    def matmul(self, a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
        """Return the matrix product `a @ b`."""


@cache
def eager_kernels() -> EagerKernels:
    """Import and return the module that implements the kernels. It is in a higher layer, and slow to import."""
    return cast("EagerKernels", import_uninterrupted("wengert.backends.cpu.eager"))
