"""The way to a compiled program for a call like the last one, where that was of the simplest kind."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from wengert.api.tracing import Trace
from wengert.core import tree
from wengert.core.tree import Tree
from wengert.tensors.frames import Frame
from wengert.tensors.tensor import Tensor

_allocate = object.__new__


class Shortcut:
    """For a function of plain tensors alone that changes nothing.

    Such calls can be so small that the general way, which builds a key and gathers cells, takes most of their time.
    """

    def __init__(self, trace: Trace, frame: Frame) -> None:
        self.mode, self.types, self.run = frame.mode, trace.call.types, trace.call.executable
        self.holds, self.structure = trace.bindings.hold, trace.results.structure

    @staticmethod
    def serves(trace: Trace, args: Sequence[object]) -> bool:
        outputs = trace.results.outputs
        has_state = (
            trace.changes
            or trace.origins
            or trace.without_grad
            or trace.closure
            or trace.call.effects
            or trace.outcomes
        )
        are_plain = all(type(x) is Tensor and type(x._value) is np.ndarray for x in args)
        are_new = all(type(x.blank) is Tensor and not (x.is_leaf or x.spent) for x in outputs)
        in_order = list(map(id, trace.results.leaves)) == list(map(id, outputs))
        return (
            bool(outputs)
            and are_plain
            and are_new
            and in_order
            and not (has_state or trace.aliases or trace.has_history)
        )

    def __call__(self, frame: Frame, args: Sequence[object]) -> Tree:
        """The result, or None for a call of another kind."""
        home, arrays = frame.home, []
        if frame.mode is not self.mode or frame.watched or len(args) != len(self.types):
            return None
        for n, (shape, dtype) in enumerate(self.types):
            x = args[n]
            if type(x) is not Tensor or x._home is not home:
                return None
            value = x._value
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                return None
            arrays.append(value)
        if not self.holds():
            return None
        made = []
        for value in self.run(arrays):
            result = _allocate(Tensor)
            result._value, result._home, result._grad, result._views = value, home, None, None
            made.append(result)
        return made[0] if self.structure is tree.LEAF else tree.build(self.structure, iter(made))
