"""The way to a compiled program for a call like the last one, where that was of the simplest kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from wengert.core import tree
from wengert.core.devices import DeviceArray
from wengert.core.tree import Tree
from wengert.core.values import Tracer, Value
from wengert.interpreters.control.call import Call
from wengert.interpreters.placement import Accelerator
from wengert.tensors.frames import Frame
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.tracing import Trace

Shortcut = Callable[[Frame, Sequence[object]], Tree]  # gives None for a call of another kind
_allocate = object.__new__


def _only_computes(trace: Trace) -> bool:
    """Whether it changes nothing, needs nothing checked but its inputs, and returns new plain tensors."""
    if trace.results.varies_by_call:
        return False
    outputs = trace.results.outputs
    has_state = trace.changes or trace.without_grad or trace.closure or trace.call.has_effects or trace.outcomes
    are_new = all(type(x.blank) is Tensor and not (x.is_leaf or x.spent) for x in outputs)
    in_order = list(map(id, trace.results.leaves)) == list(map(id, outputs))
    return (
        bool(outputs)
        and are_new
        and in_order
        and not (has_state or trace.aliases or trace.has_history or trace.identified)
    )


def _run_on(device: Accelerator, call: Call) -> Callable[[list[Value]], list[DeviceArray] | None]:
    hosted = device._level.compiled(call, (False,) * len(call.types))
    expected = [(device, *type) for type in call.types]

    def run(values: list[Value]) -> list[DeviceArray] | None:
        arrays = [x for x in values if type(x) is DeviceArray]
        if len(arrays) < len(values) or [(x.device, x.shape, x.dtype) for x in arrays] != expected:
            return None
        return hosted.run([arrays[n] for n in hosted.sources], ())

    return run


def shortcut(trace: Trace, frame: Frame, example: Sequence[object]) -> Shortcut | None:
    """For a function of plain tensors alone that changes nothing, given the arguments of a call that `trace` fits.

    Such calls can be so small that the general way, which builds a key and gathers cells, takes most of their time.
    """
    cells: list[object] = []
    layout, captured = tree.fingerprint(example, cells), trace.origins
    is_flat = list(map(id, cells)) == list(map(id, example))
    if not _only_computes(trace) or any(type(x) is not Tensor or frame.node_of(x) for x in (*cells, *captured)):
        return None
    mode, holds, structure = frame.mode, trace.assumptions.hold, trace.results.structure
    values = [x._value for x in (*cells, *captured) if isinstance(x, Tensor)]
    run: Callable[[list[Value]], Sequence[Value] | None]
    if isinstance(device := mode.device, Accelerator):
        if device._members or not all(type(x) is DeviceArray for x in values):
            return None
        run = _run_on(device, trace.call)
    elif any(isinstance(x, Tracer) for x in values):
        return None
    else:
        run = trace.call.executable.run
    also = [mode, mode._replace(device=None)] if cells else [mode]  # the arguments then name the device

    def call(frame: Frame, args: Sequence[object]) -> Tree:
        if (frame.mode is not mode and frame.mode not in also) or frame.watched or not holds():
            return None
        if not is_flat:
            leaves: list[object] = []
            try:
                if tree.fingerprint(args, leaves) != layout:
                    return None
            except tree.UnbuiltError:
                return None
            args = leaves
        home, values = frame.tag, []
        for x in (*args, *captured) if captured else args:
            if type(x) is not Tensor or x._tag is not home:
                return None
            values.append(x._value)
        made = []
        for value in run(values) or ():
            result = _allocate(Tensor)
            result._value, result._tag, result._grad, result._views = value, home, None, None
            if structure is tree.LEAF:
                return result
            made.append(result)
        return tree.build(structure, iter(made)) if made else None

    return call
