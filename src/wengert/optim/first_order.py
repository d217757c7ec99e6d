"""The base class of the optimizers that update each element from its own gradient, such as SGD and Adam.

A subclass supplies an update rule for one real array. This file adds averaging over ranks, clipping and the *slots*
(the state for each parameter, such as a momentum). `updates.py` applies the rule.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import ClassVar

from wengert.arrays.elementwise import clip
from wengert.core.dtypes import compute_dtype, int64, is_half, real_of
from wengert.core.tree import Tree
from wengert.core.values import ArrayType
from wengert.core.world import job
from wengert.optim.clipping import clip_by_global_norm
from wengert.optim.groups import LearningRate, ParamGroup
from wengert.optim.optimizer import Optimizer, ParameterUpdate
from wengert.optim.options import Option
from wengert.optim.replica_check import averaging_log
from wengert.optim.slots import MASTER, STEP, SlotSpec
from wengert.optim.updates import GroupUpdate, RuleOperands, UpdateRule, apply_rule
from wengert.tensors.scalar_arguments import check_positive
from wengert.tensors.tensor import Tensor

_STEP_COUNT_TYPE = ArrayType((), int64)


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
            name: (_STEP_COUNT_TYPE if name == STEP else slot_type, value) for name, value in initial_values.items()
        }

    def _apply_updates(self, updates: list[ParameterUpdate]) -> None:
        if self._average_over_ranks is not None or self.clip_value is not None or self.clip_norm is not None:
            updates = self._average_and_clip(updates)
        # All slots and learning rates are computed first, so that an error in one of them changes no parameter.
        operands_by_group_id: dict[int, list[RuleOperands]] = {}
        for group, parameter, g in updates:
            slots = self._slots_of(group, parameter)
            operands_by_group_id.setdefault(id(group), []).append((parameter.tensor, g, slots))
        groups = [
            GroupUpdate(group.current_lr(), group.rule_arguments(), operands_by_group_id.get(id(group), []))
            for group in self.param_groups
        ]
        apply_rule(self._rule, groups, self._steps)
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
