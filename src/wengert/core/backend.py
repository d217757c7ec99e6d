"""The one hook through which the lower layers reach a backend. It is filled on first use, to keep imports quick."""

import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

import numpy as np

from wengert.core.program import Program


class Executable(Protocol):
    def __call__(self, inputs: Sequence[np.ndarray], spare: Collection[int] = ()) -> list[np.ndarray]:
        """Arrays that nothing else holds. Of the inputs it may take the `spare` ones for that, once it cannot fail."""

    def listing(self) -> list[str]:
        """A line for each kernel."""


def compiler() -> Callable[[Program, Mapping[int, int]], Executable]:
    """It takes a program and, for some of its outputs, the input that each will replace."""
    found: Callable[[Program, Mapping[int, int]], Executable]
    found = importlib.import_module("wengert.backends.cpu.executable").Executable
    return found
