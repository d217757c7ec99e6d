"""The way to a compiled program for a call like the last one, where that was of the simplest kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from wengert.api.tracing import Trace
from wengert.core import tree
from wengert.core.tree import Tree
from wengert.core.values import Tracer
from wengert.tensors.frames import Frame
from wengert.tensors.tensor import Tensor

Shortcut = Callable[[Frame, Sequence[object]], Tree]  # gives None for a call of another kind
_allocate = object.__new__


def _only_computes(trace: Trace) -> bool:
    """Whether it changes nothing, needs nothing checked but its inputs, and returns new plain tensors."""
    outputs = trace.results.outputs
    has_state = trace.changes or trace.without_grad or trace.closure or trace.call.effects or trace.outcomes
    are_new = all(type(x.blank) is Tensor and not (x.is_leaf or x.spent) for x in outputs)
    in_order = list(map(id, trace.results.leaves)) == list(map(id, outputs))
    return bool(outputs) and are_new and in_order and not (has_state or trace.aliases or trace.has_history)


def shortcut(trace: Trace, frame: Frame, example: Sequence[object]) -> Shortcut | None:
    """For a function of plain tensors alone that changes nothing, given the arguments of a call that `trace` fits.

    Such calls can be so small that the general way, which builds a key and gathers cells, takes most of their time.
    """
    cells: list[object] = []
    layout, captured = tree.fingerprint(example, cells), trace.origins
    is_flat = list(map(id, cells)) == list(map(id, example))
    if not _only_computes(trace) or any(type(x) is not Tensor or frame.node_of(x) for x in (*cells, *captured)):
        return None
    if any(isinstance(x._value, Tracer) for x in captured if isinstance(x, Tensor)):
        return None
    mode, holds, structure, executable = frame.mode, trace.bindings.hold, trace.results.structure, trace.call.executable

    def call(frame: Frame, args: Sequence[object]) -> Tree:
        if frame.mode is not mode or frame.watched or not holds():
            return None
        if not is_flat:
            leaves: list[object] = []
            try:
                if tree.fingerprint(args, leaves) != layout:
                    return None
            except tree.UnbuiltError:
                return None
            args = leaves
        home, values = frame.home, []
        for x in (*args, *captured) if captured else args:
            if type(x) is not Tensor or x._home is not home:
                return None
            values.append(x._value)
        made = []
        for value in executable.run(values) or ():
            result = _allocate(Tensor)
            result._value, result._home, result._grad, result._views = value, home, None, None
            if structure is tree.LEAF:
                return result
            made.append(result)
        return tree.build(structure, iter(made)) if made else None

    return call
