"""The tensor that a Python number becomes as an argument of a transform, a loop's carry or a compiled result.

Python's integers never overflow, but traced ones are int64. So integer arithmetic checks for overflow, except where a
bound on the number of bits rules it out.
"""

from __future__ import annotations

import typing
from typing import Self

import numpy as np

from wengert.core.dtypes import SCALAR_DTYPES, float64, int64
from wengert.core.sizes.numbers import Size
from wengert.core.values import Tracer, Value
from wengert.interpreters.bounded_sizes import BodyInterpreter
from wengert.ops import elementwise as ew
from wengert.ops.gathering import check_bounds, raise_if_any
from wengert.ops.pointwise import Elementwise, cast
from wengert.ops.traced_slices import body_stager_of
from wengert.ops.views import ViewOp
from wengert.tensors import operands
from wengert.tensors.cell import Cell
from wengert.tensors.frames import thread_state
from wengert.tensors.numpy_tensor import as_class, class_for_argument
from wengert.tensors.tensor import NOT_IMPLEMENTED, Tensor, WeakScalar, as_tensor

_MAY_OVERFLOW = (ew.add, ew.subtract, ew.multiply, ew.pow, ew.bitwise_left_shift)
_BITWISE = (ew.bitwise_and, ew.bitwise_or, ew.bitwise_xor)
_MAX_BITS = 63  # The bits of an int64 without its sign.
_COUNTER_BITS = 31  # The bits that are assumed for the counter of a loop with traced bounds, and for a symbolic size.


class TracedIntegerError(OverflowError):
    """Python's integers would give a result that an int64 cannot hold, such as `2 ** 64` or `2 ** -1`."""


class TracedNumber(WeakScalar):
    """A weak scalar that is immutable and hashes by its value, as a Python number does."""

    __slots__ = ("_max_bits",)
    _max_bits: int  # An upper bound on the bit length of an integer. It is unset if no bound is known.

    @classmethod
    def of(cls, value: Value) -> Self:
        """Return a number in the running frame that holds the 64-bit scalar `value`."""
        return cls.from_value(value, thread_state.frame.tag, operands.default_float())

    def __hash__(self) -> int:
        return hash(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def _view(self, op: ViewOp) -> Tensor:
        """Return a copy, because a write through a view would change the number."""
        return self._new_like(op.get(thread_state.frame.read(self)), thread_state.frame.tag)

    def _unary(self, op: Elementwise) -> Tensor:
        result = TracedNumber.from_op(op, (_bool_as_int(self),))
        result._max_bits = min(_max_bit_length(self) + (op is ew.bitwise_invert), _MAX_BITS)
        return result

    def _infix(self, op: Elementwise, a: object, b: object) -> Tensor:
        """Apply a binary operator. This number is one of `a` and `b`."""
        if isinstance(a, list | tuple) or isinstance(b, list | tuple):
            return NOT_IMPLEMENTED  # `[x] * n` must repeat the list.
        if a is self and isinstance(b, np.ndarray | np.generic):
            return NOT_IMPLEMENTED  # NumPy then calls its ufunc, which promotes as it does for a Python number.
        if not (operands.is_weak(a) and operands.is_weak(b)):
            return super()._infix(op, a, b)
        if op.result_dtype is None and op not in _BITWISE:
            a, b = _bool_as_int(a), _bool_as_int(b)
        if op is ew.pow and type(b) is int and b < 0:
            b = float(b)
        elif op is ew.pow and isinstance(b, Tensor) and operands.result_dtype("pow", (a, b)).kind == "i":
            message = "pow: a traced Python integer cannot be raised to the negative power {}; make the base a float"
            check_bounds(operands.to_value(b, "pow", int64), 0, None, TracedIntegerError, message)
        result = TracedNumber.from_op(op, (a, b))
        if result._value.dtype == int64:
            bits = _max_bit_length_of_result(op, a, b)
            result._max_bits = min(bits, _MAX_BITS)
            # A result that is not traced is always checked, because the check runs now and not in a compiled program.
            if _needs_check(op, a, b, bits) or not isinstance(result._value, Tracer):
                _check_matches_python(op, a, b, result._value)
        return result

    def _in_place(self, op: Elementwise, other: object) -> Self:
        """Return a new tensor, as `x += 1` does for a Python number. The result need not be of this class."""
        follows_numpy = isinstance(other, Tensor) and other._follows_numpy
        return typing.cast("Self", (typing.cast("Tensor", other) if follows_numpy else self)._infix(op, self, other))


def as_traced_number(x: object) -> TracedNumber:
    """Return an int, a symbolic size, or a scalar tensor of bools or integers as a traced Python int."""
    number = TracedNumber.of(operands.to_value(x, "int", int64))
    number._max_bits = _max_bit_length(x)
    return number


def _bool_as_int(x: object) -> object:
    """In Python's arithmetic a bool is an int, so that `True + True` is 2."""
    return as_traced_number(x) if isinstance(x, TracedNumber) and x._value.dtype.kind == "b" else x


def check_counter_bound(bound: object) -> None:
    """Raise unless a bound of a loop has no more bits than `mark_loop_counter` assumes."""
    if isinstance(bound, Tensor) and _max_bit_length(bound) > _COUNTER_BITS:
        message = "range: the traced bound {} needs more than 32 bits"
        check_bounds(
            operands.to_value(bound, "range", int64), -(2**_COUNTER_BITS), 2**_COUNTER_BITS, TracedIntegerError, message
        )


def mark_loop_counter(x: Tensor, *bounds: object) -> Tensor:
    """Return `x`, the counter of a loop between `bounds`, after bounding its bit length to save overflow checks."""
    if isinstance(x, TracedNumber):
        x._max_bits = max(
            min(_max_bit_length(bound), _MAX_BITS if isinstance(bound, int) else _COUNTER_BITS) for bound in bounds
        )
    return x


def copy_bit_bound(source: object, target: Cell) -> None:
    """Give `target`, which has the value of `source`, the bound on the bit length that is known for `source`."""
    if isinstance(source, TracedNumber) and isinstance(target, TracedNumber):
        target._max_bits = _max_bit_length(source)


def declare_counter_range(x: Tensor, start: object, stop: object, step: object = 1) -> None:
    """Tell the loop body being traced that `x` is in `range(start, stop, step)`, so that slices need no clamping.

    A `start` or `stop` that is a mutable tensor counts as unknown, because the body might write to it.
    """
    read = thread_state.frame.read
    if type(step) is int and isinstance(body := body_stager_of(value := read(x)), BodyInterpreter):
        ends = [read(n) if isinstance(n, TracedNumber) else n if isinstance(n, int) else None for n in (start, stop)]
        body.declare_range(value, ends[0], ends[1], step)


def _max_bit_length(x: object) -> int:
    if isinstance(x, Size):
        return _COUNTER_BITS
    if isinstance(x, Tensor) and (dtype := x._value.dtype).itemsize < 8:
        return 1 if dtype.kind == "b" else 8 * dtype.itemsize - (dtype.kind == "i")
    return abs(x).bit_length() if isinstance(x, int) else getattr(x, "_max_bits", _MAX_BITS)


def _max_bit_length_of_result(op: Elementwise, a: object, b: object) -> int:
    if op is ew.multiply:
        return _max_bit_length(a) + _max_bit_length(b)
    if op is ew.remainder:
        return _max_bit_length(b)
    if op in (ew.floor_divide, ew.bitwise_right_shift):
        return _max_bit_length(a)
    if op is ew.bitwise_and and (masks := [x for x in (a, b) if type(x) is int and x >= 0]):
        return min(masks).bit_length()
    if op in (ew.pow, ew.bitwise_left_shift):
        if not isinstance(b, int):  # A traced exponent may be of any size.
            return _MAX_BITS + 1
        return _max_bit_length(a) * b if op is ew.pow else _max_bit_length(a) + b
    return max(_max_bit_length(a), _max_bit_length(b)) + 1


def _needs_check(op: Elementwise, a: object, b: object, bits: int) -> bool:
    """Return whether an integer op, whose result has up to `bits` bits, may overflow or divide by zero.

    A check keeps a small loop from compiling to one kernel, which makes it many times slower. So adding a small number
    is not checked: a count that grows by less than 2³¹ a step takes over 2³² steps to overflow.
    """
    if op in (ew.floor_divide, ew.remainder):
        return not (isinstance(b, int) and b)
    if bits <= _MAX_BITS or op not in _MAY_OVERFLOW:
        return False
    return op not in (ew.add, ew.subtract) or min(_max_bit_length(a), _max_bit_length(b)) > _COUNTER_BITS


def _check_matches_python(op: Elementwise, a: object, b: object, result: Value) -> None:
    """Raise unless Python's integers would have given `result` too."""
    x, y = (operands.to_value(operand, op.name, int64) for operand in (a, b))
    message = f"{op.name}: a traced Python integer needs more than 64 bits; use a float, or a tensor if it may wrap"
    if op in (ew.floor_divide, ew.remainder):
        raise_if_any(ew.equal(y, 0), ZeroDivisionError, f"{op.name}: integer division by zero")
    elif op is ew.multiply and (factor := next((n for n in (a, b) if type(n) is int and n > 0), None)):
        check_bounds(y if factor is a else x, -(2**63 // factor), (2**63 - 1) // factor, TracedIntegerError, message)
    elif op in _MAY_OVERFLOW:
        x, y = cast(x, float64), cast(y, float64)
        estimate = x * ew.pow(2.0, y) if op is ew.bitwise_left_shift else op(x, y)
        # An int64 result that has overflowed differs from the true result by a multiple of 2**64.
        raise_if_any(ew.abs_(estimate - cast(result, float64)) >= 2.0**63, TracedIntegerError, message)


def as_tensor_or_number(x: object, caller: str) -> Tensor:
    """Convert a pytree leaf of a transform's argument or result to a tensor. A Python number stays weak."""
    if type(x) in SCALAR_DTYPES:
        frame = thread_state.frame
        value = operands.to_value(x, caller, SCALAR_DTYPES[type(x)])
        return TracedNumber.from_value(value, frame.tag, operands.default_float())
    cls = class_for_argument(x)  # NumPy data in double precision gets a class that keeps NumPy's dtype rules.
    return as_tensor(x, caller) if cls is Tensor else as_class(as_tensor(x, caller), cls)
