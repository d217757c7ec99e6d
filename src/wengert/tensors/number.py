"""What a Python number becomes when a transform traces it."""

from __future__ import annotations

import typing
from typing import Self

from wengert.core.dtypes import OF_SCALAR, DType, promote_weak, real_of
from wengert.core.values import Value
from wengert.ops.pointwise import Elementwise, cast
from wengert.tensors import operands
from wengert.tensors.cell import Home, Step
from wengert.tensors.frames import here
from wengert.tensors.tensor import NOT_IMPLEMENTED, Tensor, as_tensor, wrap


class Number(Tensor):
    """A tensor that acts as the number would: it keeps 64 bits, adapts to the array it meets, and is immutable."""

    __slots__ = ("_weak",)
    _weak: DType

    @classmethod
    def holding(cls, value: Value, home: Home, default_float: DType) -> Self:
        number = cls._new(value, home)
        number._weak = promote_weak(None, value.dtype, real_of(default_float))
        return number

    @property
    def dtype(self) -> DType:
        return self._weak

    def _like(self, value: Value, home: Home) -> Tensor:
        """An array of numbers, such as a batch of them, is an ordinary tensor."""
        return Tensor._new(cast(value, self._weak), home) if value.shape else self._twin(value, home)

    def _twin(self, value: Value, home: Home) -> Self:
        return self.holding(value, home, self._weak)

    def __hash__(self) -> int:
        return hash(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def _view(self, step: Step) -> Tensor:
        return wrap(step.get(operands.to_value(self, "index")))

    def _unary(self, op: Elementwise) -> Tensor:
        return _exactly(op, self)

    def _infix(self, op: Elementwise, a: object, b: object) -> Tensor:
        if operands.is_weak(a) and operands.is_weak(b):
            return _exactly(op, a, b)
        if isinstance(a, list | tuple) or isinstance(b, list | tuple):
            return NOT_IMPLEMENTED  # `[x] * n` repeats a list
        return super()._infix(op, a, b)

    def _in_place(self, op: Elementwise, other: object) -> Self:
        """A new tensor. No user's variable has this class as its type, so none is misled."""
        return typing.cast("Self", self._infix(op, self, other))


def _exactly(op: Elementwise, *numbers: object) -> Number:
    default_float = real_of(operands.result_dtype(op.name, (*numbers, 0.0)))
    return Number.holding(operands.apply(op, numbers, exactly=True), here.frame.home, default_float)


def as_cell(x: object, caller: str) -> Tensor:
    """A leaf of a transform's argument or result as a tensor. A Python number stays weak."""
    if isinstance(x, int | float | complex) and type(x) in OF_SCALAR:
        frame = here.frame
        value = operands.to_value(x, caller, OF_SCALAR[type(x)])
        return Number.holding(value, frame.home, frame.mode.default_float)
    return as_tensor(x, caller)
