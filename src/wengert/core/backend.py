"""The one hook through which the lower layers reach a backend. It is filled on first use, to keep imports quick."""

import importlib
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from wengert.core.program import Program

# Takes the program's inputs, which it leaves alone, and returns arrays that nothing else holds.
Executable: TypeAlias = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def compile_program(program: Program) -> Executable:
    executable: Executable = importlib.import_module("wengert.backends.cpu.executable").Executable(program)
    return executable
