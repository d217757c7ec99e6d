"""A group of parameters with its options."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from numbers import Real

from wengert.core.dtypes import float64
from wengert.core.tree import Tree
from wengert.nn.module import Module, Parameters
from wengert.optim.members import as_tree, parts_of
from wengert.tensors.frames import thread_state
from wengert.tensors.number import Number, as_cell
from wengert.tensors.operands import ArrayLike, default_float, to_value
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable
from wengert.transforms.jit.bindings import Watched
from wengert.utils.arguments import as_flag

Rate = float | Tensor | Callable[[Tensor], ArrayLike]
_BELOW_ONE = ("betas", "alpha")
_FLAGS = ("amsgrad", "centered", "nesterov")


class _Following(Watched):
    """The schedule that a Variable is."""

    def __init__(self, rate: Variable) -> None:
        self.rate = rate

    def __call__(self, step: Tensor) -> Tensor:
        return self.rate.detach()


class Group(Mapping[str, Tree], Watched):
    """Reads and writes like a dict of `params`, `lr` and the other options."""

    def __init__(self, caller: str, steps: Tensor, given: Mapping[str, object], defaults: Mapping[str, object]) -> None:
        if unknown := given.keys() - defaults.keys() - {"params"}:
            raise TypeError(f"{caller}: a group has {sorted(unknown)}, but the options are {sorted(defaults)}")
        self.caller, self.steps, self.params, self.has_own_rate = caller, steps, as_tree(given["params"]), "lr" in given
        parts = parts_of(self.params)
        has_layers = any(isinstance(x, Module) for x in parts.values())
        self.parts = None if has_layers and not isinstance(self.params, Module | Parameters) else parts
        self.cell = as_cell(0.0, caller)  # so that a new rate is no new program
        self.schedule: Callable[[Tensor], ArrayLike] | None = None
        self.options: dict[str, Tree] = {name: x for name, x in defaults.items() if name != "lr"}
        for name, default in defaults.items():
            self[name] = given.get(name, default)

    def __getstate__(self) -> dict[str, object]:
        """A pickle of the tensor would round the rate to float32."""
        return vars(self) | {"cell": self.cell.item()}

    def __setstate__(self, state: Mapping[str, object]) -> None:
        vars(self).update(state, cell=as_cell(state["cell"], "pickle"))

    def current_parts(self) -> Mapping[str, object]:
        """A list or dict of layers is live, as a module is: a layer that is put into it later is trained too."""
        return parts_of(self.params) if self.parts is None else self.parts

    def rate(self) -> Tensor:
        """That of the next step."""
        if self.schedule is None:
            return self.cell
        value = to_value(self.schedule(self.steps.clone()), "the schedule", float64)
        if value.shape:
            raise ValueError(f"{self.caller}: the schedule must give one number, not shape {value.shape}")
        return Number.holding(value, thread_state.frame.tag, default_float())

    def __getitem__(self, name: str) -> Tree:
        if name == "lr":
            return self.rate().clone() if thread_state.frame.mode.is_tracing else self.rate().item()
        return self.params if name == "params" else self.options[name]

    def __setitem__(self, name: str, value: object) -> None:
        if name == "lr" and isinstance(value, Variable):
            self.schedule = _Following(value)
        elif name == "lr":
            if not callable(value):
                self.cell.assign(value if isinstance(value, Tensor) else self._number(name, value))
            self.schedule = value if callable(value) else None
        elif name not in self.options:
            raise KeyError(f"{self.caller}: {name!r} is not among the options that can be set, {['lr', *self.options]}")
        elif name == "betas":
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise TypeError(f"{self.caller}: betas must be a pair of numbers, not {value!r}")
            self.options[name] = tuple(self._number(name, x) for x in value)
        else:
            self.options[name] = as_flag(value, self.caller, name) if name in _FLAGS else self._number(name, value)

    def _number(self, name: str, value: object) -> float:
        if not isinstance(value, Real):
            raise TypeError(f"{self.caller}: {name} must be a number, not {type(value).__name__}")
        if not 0 <= float(value) < (1 if name in _BELOW_ONE else math.inf):
            bound = "lie from 0 to below 1" if name in _BELOW_ONE else "be finite and not negative"
            raise ValueError(f"{self.caller}: {name} must {bound}, but is {value}")
        return float(value)

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self.options])

    def __len__(self) -> int:
        return 2 + len(self.options)

    def __repr__(self) -> str:
        return repr({name: self[name] for name in self if name != "params"})
