"""Loads whole optimizers that earlier releases pickled, whose attributes and parameter groups had another form."""

from __future__ import annotations

from typing import cast

from wengert.optim.groups import LearningRate, ParamGroup
from wengert.optim.options import DecayOption, DecayPairOption, FlagOption, NumberOption, Option, OptionSchema
from wengert.optim.slots import Slots, SlotTable
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable
from wengert.utils.old_paths import keep_old_path

_NEW_NAMES = {"_loaded": "_pending_slots", "_averaged": "_average_over_ranks"}
# The old groups did not declare their options. Every option that is not listed here is a `NumberOption`.
_OPTION_CLASSES: dict[str, type[Option]] = {
    "betas": DecayPairOption,
    "alpha": DecayOption,
    "amsgrad": FlagOption,
    "centered": FlagOption,
    "nesterov": FlagOption,
}


class _OldVariableSchedule:
    """Receives the pickled attributes of a learning rate that is a Variable."""

    rate: Variable


class _OldGroup:
    """Receives the pickled attributes of a parameter group."""

    caller: str
    steps: Tensor
    params: object
    has_own_rate: bool
    cell: Tensor | float  # the learning rate, unless there is a schedule
    schedule: LearningRate | _OldVariableSchedule | None
    options: dict[str, object]

    def to_param_group(self) -> ParamGroup:
        options = {name: _OPTION_CLASSES.get(name, NumberOption)(value) for name, value in self.options.items()}
        lr = self.schedule.rate if isinstance(self.schedule, _OldVariableSchedule) else self.schedule
        if lr is None:
            lr = self.cell
        group = ParamGroup(OptionSchema(self.caller, options), self.steps, {"params": self.params}, lr)
        group.has_own_lr = self.has_own_rate
        return group


keep_old_path("wengert.optim.groups", {"Group": _OldGroup, "_Following": _OldVariableSchedule})


def in_current_form(attributes: dict[str, object]) -> dict[str, object]:
    """Return the attributes of a pickled optimizer, converted if an earlier release wrote them."""
    if "_loaded" not in attributes:
        return attributes
    converted = {_NEW_NAMES.get(name, name): value for name, value in attributes.items()}
    old_groups = cast("tuple[_OldGroup, ...]", attributes["param_groups"])
    converted["param_groups"] = tuple(group.to_param_group() for group in old_groups)
    if not isinstance(attributes["_slots"], SlotTable):  # the first release kept a plain dict
        converted["_slots"] = SlotTable(cast("dict[Tensor, Slots]", attributes["_slots"]))
    return converted
