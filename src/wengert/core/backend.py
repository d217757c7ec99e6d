"""The one hook through which the lower layers reach a backend. It is filled on first use, to keep imports quick."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache
from typing import Protocol, cast

import numpy as np

from wengert.core.ir.program import Program
from wengert.core.values import Value
from wengert.utils.interrupts import import_uninterrupted

# From a program's inputs to its outputs, or to None if those are not arrays of the right types.
Runner = Callable[[Sequence[object]], list[np.ndarray] | None]


class Executable(Protocol):
    run: Runner  # a call, with no Python in between; valid as long as the executable lives

    def __init__(self, program: Program, updates: Mapping[int, int], is_timed: bool = False) -> None:
        """`updates` has, for some outputs, the input that each will replace. A timed one announces its kernels."""

    @staticmethod
    def prepare() -> None:
        """Make the code that is the same for all programs."""

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Arrays that nothing else holds. The inputs are left alone."""

    def update(self, inputs: Sequence[np.ndarray], spare: Collection[int], outputs: list[np.ndarray]) -> None:
        """Like a call that may overwrite the `spare` inputs. Then it fills `outputs`, even after Ctrl-C."""

    def listing(self) -> list[str]:
        """A line for each kernel."""


@cache
def compiler() -> type[Executable]:
    return cast("type[Executable]", import_uninterrupted("wengert.backends.cpu.executable").Executable)


LARGE = 1 << 15  # elements, from which an eager op runs in a kernel


class Kernels(Protocol):
    """Each gives None where NumPy is to do the work."""

    def pointwise(self, key: Hashable, f: Callable[..., Value], args: Sequence[np.ndarray]) -> np.ndarray | None: ...
    def fold(self, combine: str, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray | None: ...
    def product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray | None: ...


@cache
def kernels() -> Kernels:
    return cast("Kernels", import_uninterrupted("wengert.backends.cpu.eager"))
