"""`Variable`, the tensor class for a model's parameters and state."""

from __future__ import annotations

from typing import Self

from wengert.core.devices import DeviceLike
from wengert.core.dtypes import DTypeLike, as_dtype, is_inexact
from wengert.core.values import Value
from wengert.interpreters.eager_values import copy_if_small_view
from wengert.interpreters.recording import detached
from wengert.tensors import conversion_checks, reading
from wengert.tensors.cell import FrameTag
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.placement import place_as_requested
from wengert.tensors.tensor import Tensor
from wengert.utils.habit_hooks import explains_arguments


class Variable(Tensor):
    """A tensor that holds a model's parameter or state. It works wherever a tensor does.

    A trainable variable is a leaf that requires grad, so tapes watch it and `.backward()` fills its `.grad`. Change it
    with `assign`, `assign_add` or `assign_sub`.

    Args:
        value: The initial value. It is copied, without its history.
        trainable: Whether the variable requires grad. Pass False for state such as a running mean. A variable of
            integers or bools is never trainable.
        name: A label that `repr` shows.
        dtype: The dtype, by default that of `value`.
        device: The device, by default that of the enclosing `wg.device` scope, or else that of `value`.

    >>> w = wg.Variable([1.0, 2.0], name="w")
    >>> w.assign_sub(0.5)
    Variable([0.5, 1.5], dtype=float32, name='w', requires_grad=True)
    >>> wg.Variable(0, name="step").trainable
    False
    """

    __slots__ = ("_is_state", "name")

    @explains_arguments
    def __init__(
        self,
        value: ArrayLike,
        trainable: bool = True,
        name: str | None = None,
        *,
        dtype: DTypeLike | None = None,
        device: DeviceLike = None,
    ) -> None:
        if not isinstance(trainable, bool) or not isinstance(name, str | None):
            raise TypeError(f"Variable: trainable must be a bool and name a string, not {trainable!r} and {name!r}")
        target_dtype = None if dtype is None else as_dtype(dtype, "Variable")
        initial_value = copy_if_small_view(detached(to_value(value, "Variable", target_dtype)))
        self._value = place_as_requested(initial_value, device, "Variable")
        self._tag, self._grad, self._views = thread_state.frame.tag, None, None
        self.name = name
        # State, such as a running mean, is created untrainable. This flag tells it from a parameter that stops
        # requiring grad later. Pickles store the attribute under this name.
        self._is_state = not (trainable and is_inexact(self.dtype))
        self.requires_grad_(not self._is_state)

    @property
    def trainable(self) -> bool:
        """Whether the variable requires grad. `requires_grad_` changes this."""
        return thread_state.frame.is_leaf(self)

    def _new_proxy(self, value: Value, tag: FrameTag) -> Self:
        proxy = self._new(value, tag)
        proxy.name, proxy._is_state = self.name, self._is_state
        return proxy

    def __reduce__(self) -> tuple[object, ...]:
        conversion_checks.check_outside_transforms(self, "pickle")
        arguments = (self.numpy(), self.trainable, self.name)
        slot_state = {"grad": self.grad, "_is_state": self._is_state}
        return type(self), arguments, (None, slot_state)

    def __repr__(self) -> str:
        extra_fields = [] if self.name is None else [f"name={self.name!r}"]
        return reading.format_repr(self, "Variable", *extra_fields)
