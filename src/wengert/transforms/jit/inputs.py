"""Where the inputs of a traced program come from on each call, and what the trace assumed about them.

A *cell* is a tensor, seen as a mutable holder of an immutable array, its *value*. Cells are read through the current
*frame*, the scope of the running transform, which may put a stand-in with a tracer in a cell's place.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wengert.core.values import Value
from wengert.tensors.cell import Cell
from wengert.tensors.frames import Frame
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.arguments import Inputs, cell_signature
from wengert.transforms.jit.captured_arrays import ArrayGuard


class GradOf(NamedTuple):
    """The `.grad` of the input at an earlier position."""

    position: int


# An input that is not an argument: a tensor or a NumPy array that the function closes over, or a `.grad` that it reads.
InputSource = Cell | GradOf | ArrayGuard


@dataclass(frozen=True, slots=True)
class InputSpec:
    """A program's inputs are the `arity` traced leaves of the arguments, followed by an input for each of `sources`.

    Attributes:
        arity: The number of inputs that are arguments.
        sources: Where the other inputs come from.
        signatures: The shape, dtype and autograd state of each source. Those of the arguments are in the cache key.
        aliases: For each input, the position of the first input that is the same tensor. None if all are distinct.
        without_grad: The positions of the inputs whose `.grad` the function read and found to be None.
        stream_positions: The positions of the inputs that are the global random stream. Each call gets the stream's key
            from `Cell._claim`, so that threads that call at the same time draw different numbers.
        array_positions: The positions of the inputs that are NumPy arrays that the function closes over.
        copies_arrays: Whether those arrays must be read as they were before tracing, since the function wrote to them.
    """

    arity: int
    sources: tuple[InputSource, ...]
    signatures: tuple[Hashable, ...]
    aliases: list[int] | None
    without_grad: tuple[int, ...]
    stream_positions: tuple[int, ...]
    array_positions: tuple[int, ...]
    copies_arrays: bool

    @property
    def captured_tensors(self) -> list[Cell]:
        return [source for source in self.sources if isinstance(source, Cell)]

    def collect(self, frame: Frame, arguments: Inputs) -> Inputs | None:
        """Return all inputs of a call with these arguments, or None if the inputs are not as the trace assumed."""
        cells, values = arguments.cells.copy(), arguments.values.copy()
        for source, expected in zip(self.sources, self.signatures, strict=True):
            cell = source if isinstance(source, Cell) else self._read(source, frame, cells)
            if cell is None:
                return None
            cell = frame.resolve(cell)
            value = frame.read_with_history(cell)
            if source_signature(frame, source, cell, value) != expected:
                return None
            cells.append(cell)
            values.append(value)
        for position in self.without_grad:
            if frame.grad_of(cells[position]) is not None:
                return None
        if find_aliases(cells) != self.aliases:
            return None
        for position in self.stream_positions:
            values[position] = cells[position]._claim(values[position])
        return Inputs(cells, values, arguments.numpy_arguments)

    def collect_traced(self, frame: Frame, arguments: Inputs) -> Inputs:
        """Like `collect`, for the call that was just traced, whose inputs always fit."""
        inputs = self.collect(frame, arguments)
        assert inputs is not None
        return inputs

    def _read(self, source: GradOf | ArrayGuard, frame: Frame, cells: Sequence[Cell]) -> Cell | None:
        if isinstance(source, GradOf):
            grad = frame.grad_of(cells[source.position])
            return None if grad is None else frame.accumulator_of(grad)
        return Tensor._new(source.as_array() if self.copies_arrays else source.array, frame.tag)


def source_signature(frame: Frame, source: InputSource, cell: Cell, value: Value) -> Hashable:
    """Return the signature of a captured input. For a `.grad` it omits the shape, which is that of its tensor."""
    signature = cell_signature(frame, cell, value)
    return signature[1:] if type(source) is GradOf else signature


def find_aliases(cells: Sequence[Cell]) -> list[int] | None:
    """Return the position at which each cell first occurs, or None if all cells are distinct."""
    if len(set(map(id, cells))) == len(cells):
        return None
    first: dict[int, int] = {}
    return [first.setdefault(id(cell), position) for position, cell in enumerate(cells)]


class IdentityGuard(NamedTuple):
    """Guards a function that compares its arguments with outside tensors by identity, as in `x is w` or `table[x]`."""

    tensor_ids: Collection[int]  # The ids of those outside tensors.
    expected: list[int]  # For each argument, its id if it is one of those tensors, and otherwise 0.

    @classmethod
    def of(cls, tensor_ids: Collection[int], arguments: Sequence[Cell]) -> IdentityGuard:
        return cls(tensor_ids, [id(x) if id(x) in tensor_ids else 0 for x in arguments])

    def holds(self, arguments: Sequence[Cell]) -> bool:
        return self.of(self.tensor_ids, arguments).expected == self.expected
