"""A parameter group: some of an optimizer's parameters, with the learning rate and the options that apply to them.

`jit` guards every attribute of an object that derives from `Guarded`, so a jitted step notices a changed option.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from wengert.core.dtypes import float64
from wengert.core.tree import Tree
from wengert.nn.module import Module, Parameters
from wengert.optim.options import OptionSchema, as_nonnegative
from wengert.optim.parameters import as_tree, named_leaves
from wengert.tensors.frames import thread_state
from wengert.tensors.number import TracedNumber, as_tensor_or_number
from wengert.tensors.operands import ArrayLike, default_float, to_value
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable
from wengert.transforms.jit.bindings import Guarded

LearningRate = float | Tensor | Callable[[Tensor], ArrayLike]


class _VariableSchedule(Guarded):
    """A schedule that ignores the step count and returns the current value of a Variable."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable

    def __call__(self, step: Tensor) -> Tensor:
        return self.variable.detach()


class ParamGroup(Mapping[str, Tree], Guarded):
    """An item of `Optimizer.param_groups`. It reads like a dict of "params", "lr" and the optimizer's other options.

    Every key but "params" can be assigned to.
    """

    def __init__(
        self, schema: OptionSchema, steps: Tensor, settings: Mapping[str, object], default_lr: LearningRate
    ) -> None:
        """Check the group's settings, and fill in the defaults.

        Args:
            schema: The declarations of the optimizer's options, with its class name (`caller`) for error messages.
            steps: The optimizer's step count.
            settings: The dict that the user wrote for this group.
            default_lr: The learning rate, unless `settings` has "lr".
        """
        names = ["lr", *schema.options]
        if unknown := settings.keys() - {"params", *names}:
            raise TypeError(f"{schema.caller}: a group has {sorted(unknown)}, but the options are {sorted(names)}")
        self.schema = schema
        self.steps = steps
        self.params = as_tree(settings["params"])
        leaves = named_leaves(self.params)
        has_modules = any(isinstance(leaf, Module) for leaf in leaves.values())
        is_container_of_modules = has_modules and not isinstance(self.params, Module | Parameters)
        self._fixed_leaves = None if is_container_of_modules else leaves
        self.has_own_lr = "lr" in settings
        # The learning rate is kept in a tensor, so that a new value does not cause a retrace.
        self.lr_cell = as_tensor_or_number(0.0, schema.caller)
        self.schedule: Callable[[Tensor], ArrayLike] | None = None  # if there is one, it overrides `lr_cell`
        self["lr"] = settings.get("lr", default_lr)
        self.options: dict[str, Tree] = {
            name: option.validate(settings.get(name, option.default), schema.caller, name)
            for name, option in schema.options.items()
        }

    def __getstate__(self) -> dict[str, object]:
        # The learning rate is stored as a Python float, because pickling the tensor would round it to float32.
        return vars(self) | {"lr_cell": self.lr_cell.item()}

    def __setstate__(self, state: Mapping[str, object]) -> None:
        vars(self).update(state, lr_cell=as_tensor_or_number(state["lr_cell"], "pickle"))

    def leaves(self) -> Mapping[str, object]:
        """Return the modules and tensors in `params` by name.

        A list or dict of modules is read again on each call, so that a layer that is added to it later is trained too.
        """
        return named_leaves(self.params) if self._fixed_leaves is None else self._fixed_leaves

    def current_lr(self) -> Tensor:
        """Return the learning rate of the next step."""
        if self.schedule is None:
            return self.lr_cell
        value = to_value(self.schedule(self.steps.clone()), "the schedule", float64)
        if value.shape:
            raise ValueError(f"{self.schema.caller}: the schedule must give one number, not shape {value.shape}")
        # A `TracedNumber` is weakly typed like a Python float, so it does not widen the dtype of the parameters.
        return TracedNumber.from_value(value, thread_state.frame.tag, default_float())

    def rule_arguments(self) -> dict[str, Tree]:
        """Return the options as keyword arguments for the optimizer's function that updates one parameter."""
        declarations = self.schema.options
        return {name: declarations[name].rule_argument(value) for name, value in self.options.items()}

    def __getitem__(self, name: str) -> Tree:
        if name == "lr":
            lr = self.current_lr()
            return lr.clone() if thread_state.frame.mode.is_tracing else lr.item()
        return self.params if name == "params" else self.options[name]

    def __setitem__(self, name: str, value: object) -> None:
        caller = self.schema.caller
        if name == "lr":
            self._set_lr(value)
        elif name in self.options:
            self.options[name] = self.schema.options[name].validate(value, caller, name)
        else:
            raise KeyError(f"{caller}: {name!r} is not among the options that can be set, {['lr', *self.options]}")

    def _set_lr(self, lr: object) -> None:
        if isinstance(lr, Variable):
            self.schedule = _VariableSchedule(lr)
        elif callable(lr):
            self.schedule = lr
        else:
            self.lr_cell.assign(lr if isinstance(lr, Tensor) else as_nonnegative(lr, self.schema.caller, "lr"))
            self.schedule = None

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self.options])

    def __len__(self) -> int:
        return 2 + len(self.options)

    def __repr__(self) -> str:
        return repr({name: self[name] for name in self if name != "params"})
