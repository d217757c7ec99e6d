"""Applies an update rule to the parameters of a step, in one of three ways that give the same bits.

- A very small step runs op by op.
- Any other eager step on the CPU flattens each parameter, and launches one program that serves all lengths. So nothing
  is compiled for a new shape, or for another subset of the parameters.
- Otherwise, as inside a transform or on another device, each parameter group is one jitted call.

The compiled updates overwrite the old arrays if nothing else refers to them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from wengert.arrays.elementwise import where
from wengert.arrays.shaping import stack
from wengert.core import tree
from wengert.core.devices import CPU
from wengert.core.dtypes import DType, compute_dtype, float32
from wengert.core.tree import Tree
from wengert.core.values import Value
from wengert.interpreters.recording import detached
from wengert.ops.pointwise import make_complex
from wengert.optim.optimizer import holds_numpy_value
from wengert.optim.slots import MASTER, STEP, Slots
from wengert.tensors.cell import Cell, Donation
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.number import TracedNumber
from wengert.tensors.operands import default_float, to_value
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.jit.compiled import library_jit
from wengert.transforms.jit.direct import DirectJit

if TYPE_CHECKING:
    from wengert.backends.cpu.executable import CPUExecutable

# `rule(x, g, slots, lr=..., **options)` returns the new value of the parameter `x`, given its gradient `g`, and assigns
# to the slots. `x` and `g` are real, and at least float32. The rule treats each element alike, whatever the shape.
UpdateRule = Callable[..., Tensor]
RuleOperands = tuple[Tensor, Tensor, Slots]  # a parameter, its gradient and its slots

# A very small update runs faster op by op than through a compiled call. Its cost is estimated as 1 for each
# parameter, 3 for each slot, and 1 for each `_ELEMENTS_PER_COST` elements.
_MAX_EAGER_COST = 6
_ELEMENTS_PER_COST = 4096


class GroupUpdate(NamedTuple):
    """The part of a step that belongs to one parameter group. `options` are the rule's other keyword arguments."""

    lr: Tensor
    options: dict[str, Tree]
    operands: Sequence[RuleOperands]


def apply_rule(rule: UpdateRule, groups: Sequence[GroupUpdate], steps: Tensor) -> None:
    """Update the parameters and their slots in place, and increment `steps`."""
    frame = thread_state.frame
    is_eager_on_cpu = _is_eager_on_cpu(frame, groups)
    is_op_by_op = is_eager_on_cpu and _is_very_small(groups)
    if is_eager_on_cpu and not is_op_by_op and _can_launch_directly(frame, groups):
        _launch_for_each_parameter(frame, rule, groups, steps)
        return
    for group in groups:
        counter = steps if group is groups[-1] else None
        if is_op_by_op:
            _update_group(rule, group.options | {"lr": group.lr.item()}, group.operands, counter)
        else:
            _jitted_update_group(rule, group.options | {"lr": group.lr}, group.operands, counter)


def _is_eager_on_cpu(frame: Frame, groups: Sequence[GroupUpdate]) -> bool:
    if frame.parent is not None or frame.mode.device not in (None, CPU):
        return False
    for group in groups:
        for x, gradient, _ in group.operands:
            if not (holds_numpy_value(frame.resolve(x)) and holds_numpy_value(frame.resolve(gradient))):
                return False
    return True


def _can_launch_directly(frame: Frame, groups: Sequence[GroupUpdate]) -> bool:
    """Return False if the step needs `jit`, which heeds `no_jit` and the NaN detector, and finds views that overlap."""
    if frame.mode.inlining or frame.mode.detects_nans:
        return False
    return all(x._tag is frame.tag and not x._is_read_only for group in groups for x, _, _ in group.operands)


def _is_very_small(groups: Sequence[GroupUpdate]) -> bool:
    cost = 0
    for group in groups:
        for x, _, slots in group.operands:
            cost += 1 + 3 * len(slots) + x.size // _ELEMENTS_PER_COST
            if cost > _MAX_EAGER_COST:
                return False
    return True


def _update_group(
    rule: UpdateRule, options: Mapping[str, Tree], operands: Sequence[RuleOperands], steps: Tensor | None
) -> None:
    """Apply `rule` to each parameter of one group in place, and increment `steps` if it is given."""
    for x, gradient, slots in operands:
        old, g = x.detach(), gradient.detach()
        dtype = compute_dtype(x.dtype)
        if g.dtype != dtype:
            g = g.astype(dtype)
        if MASTER in slots:
            # A half-precision parameter has a float32 master copy. Where that copy no longer rounds to the parameter,
            # the user has assigned to the parameter, so start from the parameter's value.
            old = where(slots[MASTER].astype(x.dtype) == old, slots[MASTER], old.astype(float32))
        if dtype.kind == "c":  # as in PyTorch, the real and imaginary parts are independent parameters
            parts = rule(stack([old.real, old.imag]), stack([g.real, g.imag]), slots, **options)
            new = wrap(make_complex(*[to_value(part, "step") for part in parts]))
        else:
            new = rule(old, g, slots, **options)
        if MASTER in slots:
            slots[MASTER].assign(new)
        x.assign(new)
    if steps is not None:  # this is `steps += 1` without the overhead of a tensor op
        thread_state.frame.put(steps, thread_state.frame.read(steps) + 1, tracked=False)


_jitted_update_group = library_jit(_update_group, "step", 0)  # argument 0, the rule, is static


def _update_flat(
    rule: UpdateRule,
    structure: tree.Structure,
    flags: Sequence[bool | None],
    weak_dtype: DType,
    slot_names: Sequence[str],
    numbers: Tensor,
    gradient: Tensor,
    x: Tensor,
    *flat_slots: Tensor,
) -> None:
    """Update one parameter. All tensors are flattened.

    The rule's options are a tree with this `structure`. `flags` has its bool leaves, and None for each other leaf. The
    values of those other leaves are in `numbers`: flags `(True, None)` and numbers `[0.1]` give the leaves True, 0.1.
    """
    tag = thread_state.frame.tag
    scalars = (TracedNumber.from_value(to_value(numbers[n], "step"), tag, weak_dtype) for n in range(len(flags)))
    options = tree.unflatten(structure, [next(scalars) if flag is None else flag for flag in flags])
    slot_shape = (2, *x.shape) if x.dtype.kind == "c" else x.shape
    slots = {
        name: slot.reshape(() if name == STEP else slot_shape)
        for name, slot in zip(slot_names, flat_slots, strict=True)
    }
    _update_group(rule, options, [(x, gradient, slots)], None)


@cache
def _compiled_rule(
    rule: UpdateRule, structure: tree.Structure, flags: tuple[bool | None, ...], weak_dtype: DType
) -> DirectJit:
    return DirectJit(partial(_update_flat, rule, structure, flags, weak_dtype), "step")


class _ParameterLaunch(NamedTuple):
    """The arguments of one call of `_update_flat`. `cells` are the parameter and its slots, and hold `values`."""

    compiled: DirectJit
    static: tuple[Hashable, ...]
    read_only: list[Value]
    cells: list[Cell]
    values: list[Value]

    def prepare(self, donation: Donation, writes: list[tuple[Cell, Value]]) -> Callable[[], object]:
        """Return a native function that computes the update, and append the arrays that it will fill to `writes`."""
        compiled, static, read_only, cells, values = self
        first = len(read_only)
        donated = [n for n, cell in enumerate(cells, first) if donation.can_donate(cell, known_references=1)]
        arrays = [*read_only, *map(detached, values)]
        call = compiled.call_for(static, tuple([((x.size,), x.dtype) for x in arrays]))
        replaced = call.updates.values()
        outputs, launch = cast("CPUExecutable", call.executable(CPU)).prepare_flat_update(arrays, replaced, donated)
        writes += zip([cells[n - first] for n in replaced], outputs, strict=True)
        return launch


def _launch_for_each_parameter(frame: Frame, rule: UpdateRule, groups: Sequence[GroupUpdate], steps: Tensor) -> None:
    """Take the whole step, or change nothing: whatever can fail comes before the first launch."""
    parameters: list[_ParameterLaunch] = []
    for lr, options, operands in groups:
        leaves, structure = tree.flatten(options | {"lr": lr.item()})
        compiled = _compiled_rule(
            rule, structure, tuple([x if type(x) is bool else None for x in leaves]), default_float()
        )
        numbers = np.array([x for x in leaves if type(x) is not bool], np.float64)
        for x, gradient, slots in operands:
            cells: list[Cell] = [x, *slots.values()]
            read_only = [numbers, detached(frame.read(gradient))]
            values = [frame.resolve(cell)._value for cell in cells]
            parameters.append(_ParameterLaunch(compiled, (tuple(slots),), read_only, cells, values))

    writes: list[tuple[Cell, Value]] = [(steps, frame.read(steps) + 1)]
    finished: list[object] = []
    try:
        with Donation(frame.tag, [cell for parameter in parameters for cell in parameter.cells]) as donation:
            launches = [parameter.prepare(donation, writes) for parameter in parameters]
            finished += map(operator.call, launches)  # No bytecode runs between the launches, so Ctrl-C has to wait.
        _commit(frame, writes)
    except KeyboardInterrupt:
        if len(finished) == len(parameters):  # Donated arrays have been overwritten, so the step must be completed.
            _commit(frame, writes)
        raise


def _commit(frame: Frame, writes: Sequence[tuple[Cell, Value]]) -> None:
    for cell, value in writes:
        if cell._value is not value:
            frame.put(cell, value, tracked=False)
