"""A tensor that is a model's parameter or state."""

from typing import Self

from wengert.core.devices import DeviceLike
from wengert.core.dtypes import DTypeLike, as_dtype, is_inexact
from wengert.core.values import Value
from wengert.interpreters.recording import detached
from wengert.tensors import conversion_checks, reading
from wengert.tensors.cell import FrameTag
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.placement import place_as_requested
from wengert.tensors.tensor import Tensor


class Variable(Tensor):
    """A tensor that requires grad, so that tapes watch it. With `trainable=False`, or of integers, it is plain state.

    >>> w = wg.Variable([1.0, 2.0], name="w")
    >>> w.assign_sub(0.5)
    Variable([0.5, 1.5], dtype=float32, name='w', requires_grad=True)
    """

    __slots__ = ("_is_state", "name")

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
        start = detached(to_value(value, "Variable", None if dtype is None else as_dtype(dtype, "Variable")))
        self._value = place_as_requested(start, device, "Variable")
        self._tag, self._grad, self._views, self.name = thread_state.frame.tag, None, None, name
        self._is_state = not (trainable and is_inexact(self.dtype))  # unlike a parameter that is frozen later
        self.requires_grad_(not self._is_state)

    @property
    def trainable(self) -> bool:
        """Whether it requires grad now."""
        return thread_state.frame.is_leaf(self)

    def _proxy(self, value: Value, home: FrameTag) -> Self:
        twin = self._new(value, home)
        twin.name, twin._is_state = self.name, self._is_state
        return twin

    def __reduce__(self) -> tuple[object, ...]:
        conversion_checks.check_outside_transforms(self, "pickle")
        return (
            type(self),
            (self.numpy(), self.trainable, self.name),
            (None, {"grad": self.grad, "_is_state": self._is_state}),
        )

    def __repr__(self) -> str:
        return reading.show(self, "Variable", *([] if self.name is None else [f"name={self.name!r}"]))
