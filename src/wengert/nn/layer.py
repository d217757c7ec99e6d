"""What the built-in layers share: a dtype, and weights that are made when the size of the input is known."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from wengert.core.devices import Device, in_use
from wengert.core.dtypes import DType, DTypeLike, as_dtype, compute_dtype, kind
from wengert.core.shapes import Shape, as_positive_int
from wengert.core.values import ArrayType
from wengert.core.world import job
from wengert.nn.initializers import Initializer, glorot_uniform
from wengert.nn.layout import Walk
from wengert.nn.module import MisfitError, Module
from wengert.nn.neighbours import neighbours
from wengert.random.keys import fold_in
from wengert.random.stream import next_key
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import Commit, in_frame_of
from wengert.tensors.operands import default_float, to_value
from wengert.tensors.restorable import fitted
from wengert.tensors.scopes import device
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.tensors.variable import Variable
from wengert.utils.arguments import as_flag

Activation = Callable[[Tensor], Tensor] | None


def checked_initializer(given: Initializer | None, default: Initializer, caller: str) -> Initializer:
    if given is None:
        return default
    try:
        inspect.signature(given).bind("key", "shape", "dtype")
    except TypeError:
        raise TypeError(
            f"{caller}: weight_init must be a function of a key, a shape and a dtype, such as "
            f"nn.initializers.he_normal() returns, not {given!r:.60}"
        ) from None
    return given


def checked_activation(activation: Activation, caller: str) -> Activation:
    if activation is not None and not callable(activation):
        hint = "; input_size is a keyword" * isinstance(activation, int)
        raise TypeError(f"{caller}: activation must be a function such as wg.nn.relu, not {activation!r}{hint}")
    return activation


class Layer(Module):
    """Without a dtype of its own, it leaves that of its input alone."""

    def __init__(self, *, name: str | None = None, dtype: DTypeLike | None = None) -> None:
        super().__init__(name=name)
        self._dtype = None if dtype is None else as_dtype(dtype, self._caller)
        if self._dtype is not None and kind(self._dtype) != "f":
            raise TypeError(f"{self._caller}: dtype must be a float, not {self._dtype}")

    @property
    def _caller(self) -> str:
        return type(self).__name__

    @property
    def dtype(self) -> DType | None:
        return self._dtype

    def _will_be(self, dtype: DType) -> None:
        self._dtype = None if self._dtype is None else dtype

    def _input(self, x: object, *axes: str | int) -> Tensor:
        """`x` in the layer's dtype, if it has these axes: each is a name or a size, and the first may be "..."."""
        if isinstance(x, tuple) and any(isinstance(part, Tensor) for part in x):
            raise MisfitError(
                self, "got a tuple, but wants one tensor; after a recurrent layer, pick its outputs with [0]"
            )
        given = x if isinstance(x, Tensor) and x._weak_dtype is None else wrap(to_value(x, self._caller, None))
        fixed = axes[1:] if axes[:1] == ("...",) else axes
        sizes = zip(reversed(given.shape), reversed(fixed), strict=False)
        has_axes = given.ndim == len(fixed) or (given.ndim > len(fixed) and fixed is not axes)
        if not has_axes or any(isinstance(wanted, int) and size != wanted for size, wanted in sizes):
            raise MisfitError(self, f"got an input of shape {given.shape}, but wants ({', '.join(map(str, axes))})")
        dtype = self.dtype
        return given if dtype is None or given.dtype == dtype else wrap(to_value(x, self._caller, dtype))


class Spec(NamedTuple):
    shape: Shape
    initializer: Initializer
    trainable: bool = True


class Plans:
    """What a layer remembers until it is built."""

    def __init__(self) -> None:
        # Drawn now, so that the weights do not depend on when, or inside which transform, the first call comes.
        self.key = next_key()
        self.learns = True
        self.device: Device | None = None  # or else that of the first input
        self.loaded: Mapping[str, Tensor] = {}


class Weighted(Layer):
    """A subclass states its Variables in `_specs`, and ends its `__init__` by calling this one."""

    def __init__(self, input_size: int | None, name: str | None, dtype: DTypeLike | None) -> None:
        super().__init__(name=name, dtype=default_float() if dtype is None else dtype)
        self.input_size: int | None = None
        self._names: Sequence[str] = ()
        self._plans: Plans | None = Plans()
        if input_size is not None:
            self._build(as_positive_int(input_size, self._caller, "input_size"))

    def _specs(self, size: int) -> dict[str, Spec | None]:
        """None stands for a Variable that is left out."""
        raise NotImplementedError

    def _refuse(self, size: int) -> str | None:
        """Why the layer cannot be built for this size."""
        return None

    @property
    def dtype(self) -> DType | None:
        """That of the weights."""
        first = getattr(self, self._names[0]) if self._names else None
        return first.dtype if isinstance(first, Tensor) else self._dtype

    def _is_built(self) -> bool:
        return self._plans is None

    def _note_call(self, given: Tensor | None = None) -> None:
        weights = {name: x for name in self._names if isinstance(x := getattr(self, name), Tensor)}
        is_training = self.training and thread_state.frame.mode.transform != "build"
        neighbours.note_call(self._caller, weights, self._averages(), given if is_training else None)

    def _sized(self, x: object, *axes: str) -> Tensor:
        """Like `_input`. The last axis is the one whose size the layer learns."""
        given = self._input(x, *axes[:-1], self.input_size or axes[-1])
        if self._plans is not None:
            self._build(given.shape[-1], given.device)
        if job.world.size > 1:
            self._note_call(given)
        if in_use and not isinstance(x, Tensor) and self._names:
            return given.to(getattr(self, self._names[0]).device)
        return given

    def _build(self, size: int, where: Device | None = None) -> None:
        plans, dtype, specs = self._plans, self._dtype, self._specs(size)
        assert plans is not None
        assert dtype is not None
        if complaint := "its input has no elements on the last axis" if not size else self._refuse(size):
            raise MisfitError(self, complaint)
        made = {}
        where = plans.device or where
        with in_frame_of(plans.key), nullcontext() if where is None else device(where._keeper):
            for n, (name, spec) in enumerate(specs.items()):
                if spec is not None and name in vars(self):
                    made[name] = self._tied(name, spec)
                elif spec is not None:
                    type = ArrayType(spec.shape, dtype if spec.trainable else compute_dtype(dtype))
                    value = self._initial(name, spec.initializer, type, fold_in(plans.key, n), plans.loaded.get(name))
                    made[name] = Variable(value, spec.trainable, name, dtype=type.dtype)
                    made[name].requires_grad_(spec.trainable and plans.learns)
        weights = tuple(name for name, spec in specs.items() if spec is not None and spec.trainable)
        vars(self).update({name: made.get(name) for name in specs}, input_size=size, _names=weights, _plans=None)
        vars(self).pop("_weight_init", None)  # layers that differ only in how they began are the same kind of tree

    def _tied(self, name: str, spec: Spec) -> Variable:
        """One that the user has set before the layer was built."""
        given = vars(self)[name]
        if not isinstance(given, Variable) or given.shape != spec.shape:
            raise MisfitError(self, f"{name} must be a Variable of shape {spec.shape}, but was set to {given!r:.80}")
        return given

    def _will_start(self, bias: bool, weight_init: Initializer | None) -> None:
        self._has_bias = as_flag(bias, self._caller, "bias")
        self._weight_init = checked_initializer(weight_init, glorot_uniform(), self._caller)

    def _initial(
        self, name: str, initializer: Initializer, type: ArrayType, key: Tensor, loaded: Tensor | None
    ) -> Tensor:
        if loaded is not None:
            try:
                return fitted(loaded, type, name, "the restored state does not fit")
            except ValueError as error:
                raise MisfitError(self, str(error)) from None
        value = as_tensor(initializer(key, *type), self._caller)
        if value.shape != type.shape:
            raise MisfitError(self, f"the initializer of {name} gave shape {value.shape}, not {type.shape}")
        return value

    def _awaited(self) -> Sequence[str]:
        return [name for name, spec in self._specs(1).items() if spec is not None and name not in vars(self)]

    def _postpone(self, state: Mapping[str, Tensor]) -> Commit:
        plans = self._plans
        assert plans is not None
        return lambda: setattr(plans, "loaded", {**plans.loaded, **state})

    def _will_lie_on(self, device: Device) -> None:
        if self._plans is not None:
            self._plans.device = device

    def _will_learn(self, learns: bool) -> None:
        if self._plans is not None:
            self._plans.learns = learns

    def __getstate__(self) -> dict[str, object]:
        """A pickle of an unbuilt layer would look like a copy of weights, and be none."""
        Walk(self).built()
        return vars(self)

    def __getattr__(self, name: str) -> object:
        hint = "; its weights are made by its first call, or by build" * (vars(self).get("_plans") is not None)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}")
