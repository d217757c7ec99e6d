"""The base class of the optimizers that update each element from its own gradient, such as SGD and Adam.

A subclass supplies an update rule for one real array. This file does the rest: averaging over ranks, clipping, half
precision and complex parameters. A whole group is updated in one compiled call, which reuses the old buffers if it can.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from wengert.arrays.elementwise import clip, where
from wengert.arrays.shaping import stack
from wengert.core.devices import CPU
from wengert.core.dtypes import compute_dtype, float32, int64, is_half, real_of
from wengert.core.tree import Tree
from wengert.core.values import ArrayType
from wengert.core.world import job
from wengert.ops.pointwise import make_complex
from wengert.optim.clipping import clip_by_global_norm
from wengert.optim.groups import LearningRate, ParamGroup
from wengert.optim.optimizer import Optimizer, ParameterUpdate, holds_numpy_value
from wengert.optim.options import Option
from wengert.optim.replica_check import averaging_log
from wengert.optim.slots import MASTER, Slots, SlotSpec
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import to_value
from wengert.tensors.scalar_arguments import check_positive
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.jit.compiled import library_jit

# `rule(x, g, slots, lr=..., **options)` returns the new value of the parameter `x`, given its gradient `g`, and assigns
# to the slots. `x` and `g` are real, and at least float32.
UpdateRule = Callable[..., Tensor]
_RuleOperands = tuple[Tensor, Tensor, Slots]  # a parameter, its gradient and its slots

_STEP_COUNT_TYPE = ArrayType((), int64)
# A very small update is over sooner op by op than through a compiled call. Its cost is estimated as 1 for each
# parameter, 3 for each slot, and 1 for each `_ELEMENTS_PER_COST` elements.
_MAX_EAGER_COST = 6
_ELEMENTS_PER_COST = 4096


def _update_group(
    rule: UpdateRule, options: Mapping[str, Tree], operands: Sequence[_RuleOperands], steps: Tensor | None
) -> None:
    """Apply `rule` to each parameter of one group in place, and increment `steps` if it is given."""
    for x, gradient, slots in operands:
        old, g = x.detach(), gradient.detach()
        dtype = compute_dtype(x.dtype)
        if g.dtype != dtype:
            g = g.astype(dtype)
        if MASTER in slots:
            # Where the master copy does not round to the parameter, the user has assigned to the parameter, which wins.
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


_compiled_update_group = library_jit(_update_group, "step", 0)  # argument 0, the rule, is static


def _is_faster_eagerly(operands: Sequence[_RuleOperands]) -> bool:
    """Return whether this is a very small update on the CPU, outside all transforms."""
    frame = thread_state.frame
    if frame.parent is not None or frame.mode.device not in (None, CPU):
        return False
    cost = 0
    for x, gradient, slots in operands:
        cost += 1 + 3 * len(slots) + x.size // _ELEMENTS_PER_COST
        if cost > _MAX_EAGER_COST or not (holds_numpy_value(x) and holds_numpy_value(gradient)):
            return False
    return True


class FirstOrderOptimizer(Optimizer):
    """An optimizer that is defined by its options, by `_initial_slots` and by `_rule`."""

    _rule: ClassVar[UpdateRule]  # a static method

    def __init__(
        self, params: object, lr: LearningRate, clip_norm: float | None, clip_value: float | None, **options: Option
    ) -> None:
        super().__init__(params, lr, **options)
        for name, bound in {"clip_norm": clip_norm, "clip_value": clip_value}.items():
            if bound is not None:
                check_positive(bound, self._caller, name)
        self.clip_norm, self.clip_value = clip_norm, clip_value
        # `average_gradients(optimizer)` sets this to a function that averages named gradients over the ranks.
        self._average_over_ranks: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]] | None = None

    def _initial_slots(self, options: Mapping[str, Tree]) -> dict[str, float]:
        """Return the initial value of each slot that the rule needs with these options.

        A slot named "step" is an integer scalar. Every other slot has the shape of the `x` that the rule receives.
        """
        raise NotImplementedError

    def _slot_specs(self, group: ParamGroup, x: Tensor) -> dict[str, SlotSpec]:
        dtype = x.dtype
        initial_values = self._initial_slots(group.options)
        if is_half(dtype):
            initial_values = initial_values | {MASTER: 0}
        if not initial_values:
            return {}
        shape = (2, *x.shape) if dtype.kind == "c" else x.shape  # the real and imaginary parts are stacked
        slot_type = ArrayType(shape, real_of(compute_dtype(dtype)))
        return {
            name: (_STEP_COUNT_TYPE if name == "step" else slot_type, value) for name, value in initial_values.items()
        }

    def _apply_updates(self, updates: list[ParameterUpdate]) -> None:
        if self._average_over_ranks is not None or self.clip_value is not None or self.clip_norm is not None:
            updates = self._average_and_clip(updates)
        # All slots and learning rates are computed first, so that an error in one of them changes no parameter.
        operands_by_group_id: dict[int, list[_RuleOperands]] = {}
        for group, parameter, g in updates:
            slots = self._slots_of(group, parameter)
            operands_by_group_id.setdefault(id(group), []).append((parameter.tensor, g, slots))
        learning_rates = [group.current_lr() for group in self.param_groups]
        for group, lr in zip(self.param_groups, learning_rates, strict=True):
            operands = operands_by_group_id.get(id(group), [])
            options = group.rule_arguments()
            steps = self._steps if group is self.param_groups[-1] else None  # the last group counts the step
            if _is_faster_eagerly(operands):
                options["lr"] = lr.item()
                _update_group(self._rule, options, operands, steps)
            else:
                options["lr"] = lr
                _compiled_update_group(self._rule, options, operands, steps)
        if job.world.size > 1:
            updated = {f"parameter {self._qualified_name(group, p)}": p.tensor for group, p, _ in updates}
            averaging_log.check_step(self._caller, updated)

    def _average_and_clip(self, updates: list[ParameterUpdate]) -> list[ParameterUpdate]:
        gradients = [g for _, _, g in updates]
        if self._average_over_ranks is not None:
            by_name = {self._qualified_name(group, parameter): g.detach() for group, parameter, g in updates}
            means = self._average_over_ranks(by_name)
            gradients = [means[name] for name in by_name]
        if self.clip_value is not None:
            gradients = [clip(g.detach(), -self.clip_value, self.clip_value) for g in gradients]
        if self.clip_norm is not None:
            gradients, _ = clip_by_global_norm([g.detach() for g in gradients], self.clip_norm)
        return [(group, parameter, g) for (group, parameter, _), g in zip(updates, gradients, strict=True)]
