"""The interface of a compiled program, which every backend implements."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from wengert.core.sizes.polynomials import SymbolValues
from wengert.core.values import Value
from wengert.utils import interrupts

# Runs a program if the inputs are plain arrays of the types that it was compiled for, and otherwise returns None.
CheckedCall = Callable[[Sequence[Value]], Sequence[Value] | None]


class Executable:
    """A program that has been compiled for one device. `Device._compile` returns one.

    An input may be *donated*, which lets the executable reuse that input's memory for the output that replaces it.
    """

    def __call__(self, inputs: Sequence[Value], donated: Collection[int] = ()) -> list[Value]:
        """Return the outputs. Only the inputs at the `donated` positions may be overwritten."""
        raise NotImplementedError

    def call_into(self, outputs: list[Value], inputs: Sequence[Value], donated: Collection[int]) -> None:
        """Append the outputs to `outputs`, even if Ctrl-C arrives after a donated input has been overwritten.

        `__call__` starts to defer Ctrl-C just before it overwrites an input.
        """
        with interrupts.deliver_on_exit():
            outputs += self(inputs, donated)

    def checked_call(self) -> CheckedCall | None:
        """Return the quickest way to run the program, for `jit`'s fast path, or None if there is no special way.

        The returned function is valid for as long as this executable is alive.
        """
        return None

    def listing(self) -> list[str]:
        """Return a line of text for each kernel, if the backend makes its own kernels."""
        return []


class ExecutableFactory(Protocol):
    """A program with symbolic sizes that has been compiled for all their values."""

    def __call__(self, sizes: SymbolValues) -> Executable:
        """Return the executable for these values of the symbols. This compiles nothing."""

    def listing(self) -> list[str]:
        """Return a line of text for each kernel."""
