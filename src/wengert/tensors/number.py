"""What a Python number becomes when a derivative, a loop or a compiled function's result holds it."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import Self

from wengert.core.dtypes import SCALAR_DTYPES, float64, int64
from wengert.core.values import Tracer, Value
from wengert.ops import elementwise as ew
from wengert.ops.gathering import raise_if_any
from wengert.ops.pointwise import Elementwise, cast
from wengert.tensors import operands
from wengert.tensors.cell import ViewOp
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import NOT_IMPLEMENTED, Tensor, WeakScalar, as_tensor

_MAY_OVERFLOW = (ew.add, ew.subtract, ew.multiply, ew.pow, ew.bitwise_left_shift)
_ALL_BITS = 63
_COUNTER_BITS = 31  # taken for the counter of a loop whose bounds are traced


class Number(WeakScalar):
    """A weak tensor that is immutable and hashes by its value, as a Python number does."""

    __slots__ = ("_bits",)
    _bits: int  # of an integer's magnitude, where a bound is known

    def __hash__(self) -> int:
        return hash(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def _view(self, step: ViewOp) -> Tensor:
        return self._like(step.get(thread_state.frame.read(self)), thread_state.frame.tag)

    def _unary(self, op: Elementwise) -> Tensor:
        return Number.computed(op, (self,))

    def _infix(self, op: Elementwise, a: object, b: object) -> Tensor:
        if isinstance(a, list | tuple) or isinstance(b, list | tuple):
            return NOT_IMPLEMENTED  # `[x] * n` repeats a list
        if not (operands.is_weak(a) and operands.is_weak(b)):
            return super()._infix(op, a, b)
        result = Number.computed(op, (a, b))
        if result._value.dtype == int64:
            result._bits = min(bits := _bits_of_result(op, a, b), _ALL_BITS)
            if _needs_check(op, a, b, bits) or not isinstance(result._value, Tracer):
                _check(op, [operands.to_value(x, op.name, int64) for x in (a, b)], result._value)
        return result

    def _in_place(self, op: Elementwise, other: object) -> Self:
        """A new tensor. No user's variable has this class as its type, so none is misled."""
        return typing.cast("Self", self._infix(op, self, other))


def as_counter(x: Tensor, *bounds: object) -> Tensor:
    """Note that `x` counts the steps of a loop between these bounds, which may be traced."""
    if isinstance(x, Number):
        x._bits = max(_bits(bound) if isinstance(bound, int) else _COUNTER_BITS for bound in bounds)
    return x


def _bits(x: object) -> int:
    return abs(x).bit_length() if isinstance(x, int) else getattr(x, "_bits", _ALL_BITS)


def _bits_of_result(op: Elementwise, a: object, b: object) -> int:
    if op is ew.multiply:
        return _bits(a) + _bits(b)
    if op is ew.remainder:
        return _bits(b)
    if op in (ew.pow, ew.bitwise_left_shift):
        if not isinstance(b, int):  # a traced exponent may be of any size
            return _ALL_BITS + 1
        return _bits(a) * b if op is ew.pow else _bits(a) + b
    return max(_bits(a), _bits(b)) + 1


def _needs_check(op: Elementwise, a: object, b: object, bits: int) -> bool:
    """A check keeps a small loop from being one kernel, which slows it many times, so counting and indexing have none.

    A count that grows by less than 2³¹ a step takes over 2³² steps to overflow.
    """
    if op in (ew.floor_divide, ew.remainder):
        return not (isinstance(b, int) and b)
    return bits > _ALL_BITS and not (op in (ew.add, ew.subtract) and min(_bits(a), _bits(b)) <= _COUNTER_BITS)


def _check(op: Elementwise, args: Sequence[Value], result: Value) -> None:
    """Raise unless Python's integers would have given `result` too."""
    if op in (ew.floor_divide, ew.remainder):
        raise_if_any(ew.equal(args[1], 0), ZeroDivisionError, f"{op.name}: integer division by zero")
    elif op in _MAY_OVERFLOW:
        x, y = (cast(arg, float64) for arg in args)
        estimate = x * ew.pow(2.0, y) if op is ew.bitwise_left_shift else op(x, y)
        # An int64 result that has overflowed differs from the true result by a multiple of 2**64.
        has_wrapped = ew.abs_(estimate - cast(result, float64)) >= 2.0**63
        message = f"{op.name}: a traced Python integer needs more than 64 bits; use a float, or a tensor if it may wrap"
        raise_if_any(has_wrapped, OverflowError, message)


def as_cell(x: object, caller: str) -> Tensor:
    """A leaf of a transform's argument or result as a tensor. A Python number stays weak."""
    if type(x) in SCALAR_DTYPES:
        frame = thread_state.frame
        value = operands.to_value(x, caller, SCALAR_DTYPES[type(x)])
        return Number.holding(value, frame.tag, frame.mode.default_float)
    return as_tensor(x, caller)
