"""The base class of all optimizers: parameter groups, the three ways to take a step, and saving and loading the state.

A subclass passes the declarations of its options to `__init__`, and implements `_slot_specs` and `_apply_updates`.
A *slot* is a tensor that the optimizer keeps for one parameter, such as a momentum. The slot `MASTER` is the float32
copy of a half-precision parameter. A layer is *unbuilt* until its first call has created its weights, and an optimizer
may be made before that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from wengert.arrays.creation import full, zeros
from wengert.core import tree
from wengert.core.devices import CPU, Device
from wengert.core.dtypes import DType, float64, int64
from wengert.core.values import NUMPY_TYPES, ArrayType
from wengert.interpreters.recording import GradTracer
from wengert.optim.groups import LearningRate, ParamGroup
from wengert.optim.old_pickles import in_current_form
from wengert.optim.options import Option, OptionSchema
from wengert.optim.pairing import GradientPair, pair_gradients
from wengert.optim.parameters import NamedParameter, as_tree, find_parameters, named_leaves, parameter_id
from wengert.optim.slots import MASTER, Slots, SlotSpec, SlotTable
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Commit, in_frame_of
from wengert.tensors.operands import to_value
from wengert.tensors.restorable import (
    ReadOnlyTensor,
    Restorable,
    Snapshot,
    convert_saved,
    prepare_assignment,
    require_names,
)
from wengert.tensors.tape import GradientTape
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.jit.bindings import Guarded
from wengert.utils.arguments import as_list, require_callable
from wengert.utils.habit_hooks import explains_arguments, explains_foreign_attributes

GroupedParameter = tuple[ParamGroup, NamedParameter]
ParameterUpdate = tuple[ParamGroup, NamedParameter, Tensor]  # the tensor is the parameter's gradient


@explains_foreign_attributes
class Optimizer(Guarded, Restorable):
    """The base class of the optimizers. Use it in annotations and with `isinstance`; it is not meant to be subclassed.

    Every optimizer can take a step in three ways: `step` uses each parameter's `.grad` or a tree of gradients,
    `apply_gradients` takes pairs of a gradient and a variable, and `minimize` takes a loss function. All three work
    inside `jit`. Frozen weights, and state such as running statistics, are never changed.

    Args:
        params: A module, `module.parameters()`, a tensor, or a tree of these. Or a list of parameter groups, each a
            dict with the key "params" and any options that differ for those parameters.
        lr: The learning rate: a number, a Variable, or a schedule, which is a function of the number of steps taken.

    Attributes:
        param_groups: One mapping for each group, in which its options can be read and set.

    >>> weight, bias = wg.Variable(1.0), wg.Variable(1.0)
    >>> optimizer = wg.optim.SGD([{"params": weight}, {"params": bias, "lr": 0.5}], lr=0.25)
    >>> optimizer.param_groups[1]["lr"] /= 4
    >>> [group["lr"] for group in optimizer.param_groups]
    [0.25, 0.125]
    """

    def __init__(self, params: object, lr: LearningRate, **options: Option) -> None:
        self._caller = type(self).__name__
        self._steps = zeros((), dtype=int64, device=CPU)
        schema = OptionSchema(self._caller, options)
        self.param_groups = tuple(
            ParamGroup(schema, self._steps, settings, lr) for settings in _group_settings(params, self._caller)
        )
        self._slots = SlotTable({})
        self._pending_slots: dict[str, Tensor] = {}  # slots loaded before their layers were built, by `state_dict` key
        if all(leaf is None for group in self.param_groups for leaf in group.leaves().values()):
            raise ValueError(f"{self._caller}: there are no parameters to optimise")
        for _, parameter in self._parameters(skip_unbuilt=True):
            if parameter.tensor.grad_fn is not None:
                raise ValueError(
                    f"{self._caller}: {parameter.name} was computed from other tensors, so it gets no gradient of its "
                    "own; pass those, or make it a leaf with detach() or its module's requires_grad_()"
                )

    def __setattr__(self, name: str, value: object) -> None:
        # Keras users write `optimizer.learning_rate = ...` or `optimizer.momentum = ...`, which would have no effect.
        groups = vars(self).get("param_groups", ())
        if name == "learning_rate" or any(name in group.options for group in groups):
            raise AttributeError(f"{self._caller}: set optimizer.lr, or another option in optimizer.param_groups[n]")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(in_current_form(state))

    @property
    def lr(self) -> float:
        """The learning rate of the next step, for the groups that have no "lr" of their own.

        Assign a number, a Variable or a schedule to change it. A new number does not retrace a jitted step.
        """
        groups = self._groups_with_default_lr() or self.param_groups
        lr: float = groups[0]["lr"]
        return lr

    @lr.setter
    def lr(self, lr: LearningRate) -> None:
        groups = self._groups_with_default_lr()
        if not groups:
            raise ValueError(f'{self._caller}: each group has its own rate; set optimizer.param_groups[n]["lr"]')
        for group in groups:
            group["lr"] = lr

    def _groups_with_default_lr(self) -> Sequence[ParamGroup]:
        """Return the groups that `lr` refers to. If there is only one group, `lr` always refers to it."""
        return [group for group in self.param_groups if not group.has_own_lr or len(self.param_groups) == 1]

    @property
    def steps(self) -> Tensor:
        """The number of steps taken so far, as a read-only int64 scalar that later steps do not change."""
        return ReadOnlyTensor.snapshot_of(self._steps)

    def _parameters(self, skip_unbuilt: bool = False) -> list[GroupedParameter]:
        """Return each parameter with its group. The search runs on every call, since a model may have changed."""
        groups, caller = self.param_groups, self._caller
        parameters = [(group, p) for group in groups for p in find_parameters(group.leaves(), caller, skip_unbuilt)]
        if len(groups) > 1:
            # A tensor that one group reaches only through a closure belongs to the group that holds it directly.
            direct_ids = {id(p.tensor) for _, p in parameters if not p.is_indirect}
            parameters = [(group, p) for group, p in parameters if not (p.is_indirect and id(p.tensor) in direct_ids)]
            group_by_id: dict[int, ParamGroup] = {}
            for group, parameter in parameters:
                if group_by_id.setdefault(id(parameter.tensor), group) is not group:
                    raise ValueError(f"{caller}: {parameter.name} is in two groups")
        if not parameters and not skip_unbuilt:
            raise ValueError(f"{caller}: there are no parameters to optimise")
        return parameters

    def _params_tree(self) -> object:
        """Return the `params` of the only group, or a list of the `params` of each group."""
        trees = [group.params for group in self.param_groups]
        return trees if len(trees) > 1 else trees[0]

    # Steps

    @explains_arguments
    def zero_grad(self) -> None:
        """Set the `.grad` of every parameter to None."""
        for _, parameter in self._parameters(skip_unbuilt=True):
            parameter.tensor.grad = None

    def step(self, gradients: object = None) -> None:
        """Update the parameters in place. A parameter whose gradient is None is skipped.

        Args:
            gradients: A tree with the structure of the parameters, or the result of `wg.grad` for a model that contains
                them. By default, each parameter's `.grad` is used.

        >>> w = wg.Variable(3.0)
        >>> optimizer = wg.optim.SGD(w, lr=0.25)
        >>> (w * w).backward()
        >>> optimizer.step()
        >>> w.item()
        1.5
        >>> optimizer.step(wg.grad(lambda w: w * w)(w))
        >>> w.item()
        0.75
        """
        parameters = self._parameters()
        if gradients is None:
            self._apply_updates(
                [(group, p, g) for group, p in parameters if p.is_trainable and (g := p.tensor.grad) is not None]
            )
            return
        if callable(gradients) and tree.kind_of(gradients) is None:  # a module is callable too, but it is a tree
            raise TypeError(f"{self._caller}: step takes gradients; give a function to minimize")
        pairs = pair_gradients(gradients, self._params_tree(), [p.tensor for _, p in parameters])
        self._apply_updates(_as_updates(pairs, parameters, "step"))

    def apply_gradients(self, pairs: Iterable[GradientPair]) -> None:
        """Update the given variables in place.

        Args:
            pairs: Pairs `(gradient, variable)`. Each variable must be one of this optimizer's parameters. A gradient
                has the shape of its variable, or is None to skip the variable.

        >>> w = wg.Variable(3.0)
        >>> wg.optim.SGD(w, lr=0.25).apply_gradients([(wg.tensor(4.0), w)])
        >>> w.item()
        2.0
        """
        pairs = as_list(pairs, "apply_gradients", "pairs")
        self._apply_updates(_as_updates(pairs, self._parameters(), "apply_gradients"))

    def minimize(self, f: Callable[[], Tensor], var_list: object = None) -> Tensor:
        """Compute the gradient of `f()` and take one step. No `.grad` is read or changed.

        Args:
            f: A function without arguments that returns the loss, a tensor of one element.
            var_list: The parameters to update, as a module, a tensor or a tree of these. By default, all of them.

        Returns:
            The loss from before the step, detached.

        >>> w = wg.Variable(3.0)
        >>> wg.optim.SGD(w, lr=0.25).minimize(lambda: w * w), w.item()
        (Tensor(9., dtype=float32), 1.5)
        """
        loss, updates = self._loss_and_updates(require_callable(f, "minimize"), as_tree(var_list))
        self._apply_updates(updates)
        return loss

    def _loss_and_updates(self, f: Callable[[], object], var_list: object) -> tuple[Tensor, list[ParameterUpdate]]:
        """Return the detached value of `f()`, and its gradients with respect to `var_list` or to all parameters."""
        with GradientTape() as tape:
            built = self._parameters(skip_unbuilt=True)
            tape.watch([p.tensor for _, p in built if p.is_trainable and not p.tensor.requires_grad])
            loss = f()
        if not isinstance(loss, Tensor) or loss.size != 1:
            actual = f"shape {loss.shape}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"minimize: the function must return a tensor of one element, not {actual}")
        parameters = self._parameters()  # `f` may have built more layers
        chosen = [p for _, p in parameters] if var_list is None else find_parameters(named_leaves(var_list), "minimize")
        variables = [p.tensor for p in chosen if p.is_trainable]
        pairs = list(zip(tape.gradient(loss, variables), variables, strict=True))
        updates = _as_updates(pairs, parameters, "minimize")
        if not updates:
            is_recording = thread_state.frame.mode.recording
            reason = "no parameter that can learn affects it" if is_recording else "it ran under no_grad"
            raise ValueError(f"minimize: the loss has no gradient, because {reason}")
        return loss.detach(), updates

    def _apply_updates(self, updates: list[ParameterUpdate]) -> None:
        """Take one step: update these parameters and their slots, and increment the step count."""
        raise NotImplementedError

    # Slots

    def _slot_specs(self, group: ParamGroup, x: Tensor) -> dict[str, SlotSpec]:
        """Return the slots that the parameter `x` needs with the options of `group`, by name."""
        raise NotImplementedError

    def _slots_of(self, group: ParamGroup, parameter: NamedParameter) -> Slots:
        """Return a parameter's slots.

        They are created on first use. If an option or the parameter's dtype or device has changed, they are created
        again, and take over the old values.
        """
        if self._pending_slots:
            self._slots = self._slots_from_state(self._pending_slots, f"{self._caller}: the restored state")
            self._pending_slots = {}
        x = parameter.tensor
        specs = self._slot_specs(group, x)
        slots = self._slots.get(x) or {}
        if (specs or slots) and not _slots_are_current(slots, specs, x):
            with in_frame_of(x):  # so that the slots outlive a transform that the first step runs in
                fresh = {
                    name: full(shape, initial_value, dtype=dtype, device=_slot_device(dtype, x))
                    for name, ((shape, dtype), initial_value) in specs.items()
                }
                slots = {name: slot.assign(slots[name]) if name in slots else slot for name, slot in fresh.items()}
            self._slots[x] = slots
        return slots

    def _qualified_name(self, group: ParamGroup, parameter: NamedParameter) -> str:
        """Return the index of the group followed by the parameter's name, such as "0.body.weight"."""
        index = next(n for n, other in enumerate(self.param_groups) if other is group)
        return f"{index}.{parameter.name}"

    def _slot_key_prefix(self, group: ParamGroup, parameter: NamedParameter) -> str:
        return f"slots.{self._qualified_name(group, parameter)}."

    def _slots_from_state(self, state: Mapping[str, Tensor], where: str) -> SlotTable:
        """Return the table for the "slots." entries of a saved state. Raise if they do not match the parameters."""
        slots_by_parameter: dict[Tensor, Slots] = {}
        expected_keys: list[str] = []
        for group, parameter in self._parameters():
            prefix = self._slot_key_prefix(group, parameter)
            specs = self._slot_specs(group, parameter.tensor)
            if any(prefix + name in state for name in specs):  # a parameter that never had a gradient has no slots
                expected_keys += [prefix + name for name in specs if name != MASTER]
                with in_frame_of(parameter.tensor):
                    slots_by_parameter[parameter.tensor] = {
                        name: convert_saved(state[prefix + name], slot_type, prefix + name, where)
                        for name, (slot_type, _) in specs.items()
                        if prefix + name in state
                    }
        require_names([key for key in state if not key.endswith(f".{MASTER}")], expected_keys, where)
        return SlotTable(slots_by_parameter)

    def state_dict(self) -> dict[str, Tensor]:
        """Return a read-only snapshot of the step count, each group's learning rate, and each parameter's state.

        Options other than the learning rate are not included.

        >>> w = wg.Variable(3.0)
        >>> optimizer = wg.optim.SGD({"w": w}, momentum=0.9)
        >>> _ = optimizer.minimize(lambda: w * w)
        >>> list(optimizer.state_dict())
        ['steps', 'lr.0', 'slots.0.w.momentum']
        """
        state: dict[str, Tensor] = {"steps": self.steps, **self._pending_slots}
        for n, group in enumerate(self.param_groups):
            state[f"lr.{n}"] = wrap(to_value(group.current_lr(), "lr", float64))
        for group, parameter in self._parameters(skip_unbuilt=True):
            if self._slots.get(parameter.tensor) is not None:
                slots = self._slots_of(group, parameter)
                prefix = self._slot_key_prefix(group, parameter)
                state |= {prefix + name: slots[name] for name in self._slot_specs(group, parameter.tensor)}
        return Snapshot(state)

    def _prepare_load(self, state: Mapping[str, Tensor], where: str) -> list[Commit]:
        """Check `state`, and return functions that load it. `where` is the start of each error message."""
        groups_by_lr_key = {f"lr.{n}": group for n, group in enumerate(self.param_groups)}
        saved_slots = {key: x for key, x in state.items() if key.startswith("slots.")}
        require_names([key for key in state if key not in saved_slots], ["steps", *groups_by_lr_key], where)
        commits = [prepare_assignment(self._steps, state["steps"], "steps", where)]
        for key, group in groups_by_lr_key.items():
            lr = convert_saved(state[key], ArrayType((), float64), key, where)
            commits.append(partial(group.lr_cell.assign, lr))  # a group with a schedule goes on using the schedule
        try:
            slots, pending = self._slots_from_state(saved_slots, where), {}
        except tree.UnbuiltError:
            # The shapes can be checked only once the layers are built. The names of the slots can be checked now,
            # which catches the state of another kind of optimizer.
            slots, pending = SlotTable({}), saved_slots
            saved_names = {key.rpartition(".")[2] for key in saved_slots} - {MASTER}
            valid_names = {name for group in self.param_groups for name in self._slot_specs(group, zeros(()))}
            require_names(sorted(saved_names), sorted(saved_names & valid_names), f"{where}, among the slots")
        return [*commits, lambda: vars(self).update(_slots=slots, _pending_slots=pending)]

    def __repr__(self) -> str:
        return f"{self._caller}({', '.join(map(repr, self.param_groups))})"


def _group_settings(params: object, caller: str) -> Sequence[Mapping[str, object]]:
    """Return one dict for each parameter group. Parameters that are not given in groups make up a single group."""
    params = as_tree(params)
    is_group = lambda x: isinstance(x, Mapping) and "params" in x
    if not isinstance(params, list | tuple) or not any(map(is_group, params)):
        return [{"params": params}]
    if not all(map(is_group, params)):
        raise TypeError(f'{caller}: each group must be a dict with the key "params"')
    return params


def _as_updates(
    pairs: Sequence[GradientPair], parameters: Sequence[GroupedParameter], caller: str
) -> list[ParameterUpdate]:
    """Check pairs of a gradient and a variable, and return an update for each trainable variable with a gradient."""
    parameters_by_id = {parameter_id(p.tensor): (group, p) for group, p in parameters}
    updates: dict[int, ParameterUpdate] = {}
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[1], Tensor):
            raise TypeError(f"{caller}: expected pairs of a gradient and a variable, not {pair!r:.80}")
        gradient, x = pair[0], pair[1]
        key = parameter_id(x)
        if key not in parameters_by_id:
            raise ValueError(
                f"{caller}: a tensor of shape {x.shape} is not among this optimizer's parameters; "
                "each pair is (gradient, variable)"
            )
        group, parameter = parameters_by_id[key]
        if gradient is None or not parameter.is_trainable:
            continue
        if key in updates:
            raise ValueError(f"{caller}: {parameter.name} has two gradients; list a shared weight once")
        if not isinstance(gradient, Tensor) or gradient._weak_dtype:  # a traced Python number is weakly typed
            gradient = wrap(to_value(gradient, caller, x.dtype))
        if gradient.shape != x.shape:
            raise ValueError(f"{caller}: {parameter.name} has shape {x.shape}, but its gradient has {gradient.shape}")
        updates[key] = group, parameter, gradient
    return list(updates.values())


def holds_numpy_value(x: Cell) -> bool:
    """Return whether `x` holds an untraced NumPy value. Unlike `x.device`, this is cheap enough for every step."""
    value = x._value
    return type(value.value if type(value) is GradTracer else value) in NUMPY_TYPES


def _slot_device(dtype: DType, parameter: Tensor) -> Device:
    """Return the parameter's device, or the CPU for a step count, whose derived factors are computed in float64."""
    return CPU if dtype == int64 else parameter.device


def _slots_are_current(slots: Slots, specs: Mapping[str, SlotSpec], parameter: Tensor) -> bool:
    """Return whether all slots in `specs` exist, with the right dtype and on the right device."""
    for name, (slot_type, _) in specs.items():
        if name not in slots or slots[name].dtype != slot_type.dtype:
            return False
    if holds_numpy_value(parameter) and all(map(holds_numpy_value, slots.values())):
        return True  # all are on the CPU
    with in_frame_of(parameter):
        return all(slot.device is _slot_device(slot.dtype, parameter) for slot in slots.values())
