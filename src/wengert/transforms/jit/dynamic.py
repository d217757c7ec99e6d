"""Decides which sizes of a jitted function's calls are symbolic, and gives them their symbols.

A *family* is a signature without the sizes of the arguments' axes. The calls of one family can share a dynamic trace.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from wengert.core import tree
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import from_symbol
from wengert.core.sizes.polynomials import Symbol
from wengert.core.sizes.scope import SizeScope
from wengert.interpreters.control.staged_call import MIN_DYNAMIC_SIZE
from wengert.tensors.cell import Cell
from wengert.tensors.variable import Variable
from wengert.transforms.jit.arguments import is_traced

STATIC_TRACES = 3  # By default, a function is specialized to this many shapes, or values of a computed size.
_MAX_FAMILIES = 256

Axis = tuple[int, int]  # The position of a traced argument, and one of its axes.


class SymbolicSizes(NamedTuple):
    """The symbols for one trace.

    Attributes:
        scope: The scope of the symbols. It also gets a symbol for each size that the function computes from data.
        pattern: For each traced argument, the symbol or the static size of each axis.
        known_sizes: The first few sizes that are computed from data, if a compiled program has already found them. The
            trace must use these values, because NumPy may round differently and find others.
        origin: The shapes of the arguments, and their dynamic axes.
    """

    scope: SizeScope
    pattern: Sequence[Sequence[Symbol | int]]
    known_sizes: Sequence[int]
    origin: tuple[Sequence[Shape], set[Axis]]

    @classmethod
    def create(cls, shapes: Sequence[Shape], dynamic_axes: set[Axis], known_sizes: Sequence[int]) -> SymbolicSizes:
        scope = SizeScope()
        pattern = [
            [
                scope.new_symbol(size, MIN_DYNAMIC_SIZE)
                if (position, axis) in dynamic_axes and size >= MIN_DYNAMIC_SIZE
                else size
                for axis, size in enumerate(shape)
            ]
            for position, shape in enumerate(shapes)
        ]
        return cls(scope, pattern, known_sizes, (shapes, dynamic_axes))

    def renewed(self) -> SymbolicSizes:
        """Return fresh symbols for the same axes, for another attempt at the trace."""
        return self.create(*self.origin, self.known_sizes)

    def shapes(self) -> list[Shape]:
        return [tuple(from_symbol(x) if isinstance(x, Symbol) else x for x in axes) for axes in self.pattern]


class SizeHistory:
    """The shapes for which one function has been traced.

    Attributes:
        dynamic: The option of `jit`.
        uses_symbols: Whether traces have symbols, at least for the sizes that they compute from data.
    """

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic
        self.uses_symbols = dynamic is True
        self._traced_shapes: dict[Hashable, list[Sequence[Shape]]] = {}  # By family, the first few distinct shapes.
        self._changed_axes: dict[Hashable, set[Axis]] = {}
        self._latest_were_cached: deque[bool] = deque(maxlen=4)

    def note_outcome(self, is_cached: bool) -> None:
        self._latest_were_cached.append(is_cached)

    @property
    def changes_python_state(self) -> bool:
        """Whether the function keeps changing Python's state, and so gains nothing from symbols.

        Also, a function that stores a size, as in `self.batch = x.shape[0]`, can be cached only if that size is static.
        """
        return self._latest_were_cached.count(False) >= 2

    def note_trace(self, family: Hashable, cells: Sequence[Cell], shapes: Sequence[Shape]) -> set[Axis]:
        """Record that the function is about to be traced for these arguments. Return the axes to make dynamic."""
        if family not in self._traced_shapes and len(self._traced_shapes) == _MAX_FAMILIES:
            self._traced_shapes.clear()
            self._changed_axes.clear()
        traced = self._traced_shapes.setdefault(family, [shapes])
        changed = self._changed_axes.setdefault(family, set())
        changed.update(axis for axis in _axes_of(shapes) if _size_at(axis, shapes) != _size_at(axis, traced[0]))
        if self.dynamic:
            # Weights and random keys seldom change their shapes, and code that knows those shapes is faster.
            is_fixed = [isinstance(cell, Variable) or cell._is_key for cell in cells]
            return changed | {(position, axis) for position, axis in _axes_of(shapes) if not is_fixed[position]}
        if shapes not in traced and len(traced) < STATIC_TRACES:
            traced.append(shapes)
        return set() if shapes in traced else changed


class DeclaredAxes:
    """The axes that vary among the calls of a library function, such as the batch and the image of a convolution.

    The other axes, such as the channels, stay static, because kernels that know their inner sizes are faster. The first
    shape gets static code too, so that a program whose shapes never change loses nothing. Later shapes share a trace.

    Args:
        axes_by_argument: For the position of an argument, the axes that vary in each array of that argument.
    """

    def __init__(self, axes_by_argument: Mapping[int, slice]) -> None:
        self._axes_by_argument = axes_by_argument
        self._first_shapes: dict[Hashable, Sequence[Shape]] = {}  # By family and static sizes.

    def note_trace(self, family: Hashable, args: Sequence[object], shapes: Sequence[Shape]) -> set[Axis]:
        """Record that the function is about to be traced for these arguments. Return the axes to make dynamic."""
        slices = [
            self._axes_by_argument.get(argument, slice(0))
            for argument, arg in enumerate(args)
            for _ in filter(is_traced, tree.flatten(arg)[0])
        ]
        varying = {(n, axis) for n, part in enumerate(slices) for axis in range(len(shapes[n]))[part]}
        key = family, *[_size_at(axis, shapes) for axis in _axes_of(shapes) if axis not in varying]
        if key not in self._first_shapes and len(self._first_shapes) == _MAX_FAMILIES:
            self._first_shapes.clear()
        return set() if self._first_shapes.setdefault(key, shapes) == shapes else varying


def _axes_of(shapes: Sequence[Shape]) -> list[Axis]:
    return [(position, axis) for position, shape in enumerate(shapes) for axis in range(len(shape))]


def _size_at(axis: Axis, shapes: Sequence[Shape]) -> int:
    position, index = axis
    return shapes[position][index]
