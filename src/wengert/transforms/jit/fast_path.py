"""The fast entry of `jit`'s cache: a specialized function for a repeated call that is pure and takes plain tensors.

Such a call can be so small that computing a cache key and collecting inputs would take most of its time. The
`jit_call` row of the benchmarks measures this path.

The *frame* is the scope of the running transform, or the top level. Its `mode` holds settings such as the device, and
`watched` holds the tensors that gradient tapes watch. A tensor's `_tag` tells which frame the tensor belongs to.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from wengert.core import tree
from wengert.core.devices import CPU, device_of
from wengert.core.tree import Tree
from wengert.core.values import NUMPY_TYPES, Value
from wengert.interpreters.control.call import Call
from wengert.interpreters.placement import Accelerator
from wengert.tensors.frames import Frame, process_state
from wengert.tensors.key import KeyTensor
from wengert.tensors.numpy_tensor import NumPyScalar, NumPyTensor
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.entry import CacheEntry

# Takes the running frame and the positional arguments. It returns None for a call that it cannot serve.
FastEntry = Callable[[Frame, Sequence[object]], Tree]

# The classes of tensor that hold nothing but a value.
_PLAIN_CLASSES = (Tensor, KeyTensor, NumPyTensor, NumPyScalar)
_allocate = object.__new__


def _is_pure(entry: CacheEntry) -> bool:
    """Return whether the entry changes nothing, has no guards on values, and returns only new plain tensors."""
    inputs, results = entry.inputs, entry.results
    if entry.changes or entry.call.has_effects or entry.closure or entry.has_history or results.varies_by_call:
        return False
    if entry.guard_outcomes or entry.identity_guard or results.size_outputs or inputs.without_grad or inputs.aliases:
        return False
    are_plain = all(type(x.prototype) in _PLAIN_CLASSES and not (x.is_leaf or x.is_freed) for x in results.outputs)
    leaves_are_outputs = list(map(id, results.leaves)) == list(map(id, results.outputs))
    return bool(results.outputs) and are_plain and leaves_are_outputs


def make_fast_entry(entry: CacheEntry, frame: Frame, example_args: Sequence[object]) -> FastEntry | None:
    """Return a fast entry for calls like the one with `example_args`, which `entry` has served, if it qualifies."""
    if not isinstance(entry.call, Call) or not _is_pure(entry):
        return None
    example_leaves: list[object] = []
    fingerprint = tree.fingerprint(example_args, example_leaves)  # A key for the structure. This also fills the list.
    captured: Sequence[Tree] = entry.inputs.sources
    values: list[Value] = []
    input_classes: list[type[Tensor]] = []
    for x in (*example_leaves, *captured):
        if not isinstance(x, Tensor) or type(x) not in _PLAIN_CLASSES or frame.node_of(x):
            return None
        values.append(x._value)
        input_classes.append(type(x))
    mode, default_float = frame.mode, process_state.default_float
    device = mode.device if isinstance(mode.device, Accelerator) else CPU
    if any(device_of(x) is not device or (device is CPU and type(x) not in NUMPY_TYPES) for x in values):
        return None
    # `run` checks the shapes and dtypes of its inputs itself. Not every backend has such a function.
    run = entry.call.executable(device, values).checked_call()
    if run is None:
        return None

    # Arguments on a device select that device, so the call needs no scope around it.
    accepted_modes = [mode, mode._replace(device=None)] if example_leaves else [mode]
    args_are_leaves = list(map(id, example_leaves)) == list(map(id, example_args))
    argument_count = len(example_args)
    structure = entry.results.structure
    classes = [type(output.prototype) for output in entry.results.outputs]
    first_class, is_one_tensor = classes[0], structure is tree.LEAF

    def call(frame: Frame, args: Sequence[Tree]) -> Tree:
        if frame.mode is not mode and frame.mode not in accepted_modes:
            return None
        # This use of `entry` also keeps alive the executable behind `run`, which `entry` owns.
        if frame.watched or process_state.default_float is not default_float or not entry.assumptions.hold():
            return None
        if not args_are_leaves:
            leaves: list[Tree] = []
            try:
                if tree.fingerprint(args, leaves) != fingerprint:
                    return None
            except tree.UnbuiltError:  # An argument holds a layer that has yet to create its weights.
                return None
            args = leaves
        elif len(args) != argument_count:
            return None
        tag = frame.tag
        values: list[Value] = []
        if captured:
            args = (*args, *captured)
        for x in args:
            if type(x) is not input_classes[len(values)] or x._tag is not tag:
                return None
            values.append(x._value)
        outputs = run(values)
        if outputs is None:  # A shape or dtype differs from the trace's.
            return None
        if is_one_tensor:
            result = _allocate(first_class)
            result._value, result._tag, result._grad, result._views = outputs[0], tag, None, None
            return result
        results: list[object] = []
        for value in outputs:
            result = _allocate(classes[len(results)])
            result._value, result._tag, result._grad, result._views = value, tag, None, None
            results.append(result)
        return tree.build(structure, iter(results))

    return call
