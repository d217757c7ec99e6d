"""The one hook through which the lower layers reach a backend. It is filled on first use, to keep imports quick."""

import importlib
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol, cast

import numpy as np

from wengert.core.program import Program


class Executable(Protocol):
    def __init__(self, program: Program, updates: Mapping[int, int]) -> None:
        """`updates` has, for some outputs, the input that each will replace."""

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Arrays that nothing else holds. The inputs are left alone."""

    def update(self, inputs: Sequence[np.ndarray], spare: Collection[int], outputs: list[np.ndarray]) -> None:
        """Like a call that may overwrite the `spare` inputs. Then it fills `outputs`, even after Ctrl-C."""

    def listing(self) -> list[str]:
        """A line for each kernel."""


def compiler() -> type[Executable]:
    return cast("type[Executable]", importlib.import_module("wengert.backends.cpu.executable").Executable)
