"""A Python number among the arguments of a compiled function, which the user's code cannot tell from a real one.

The program computes with such numbers in 64 bits. That mostly gives Python's result, but Python may also raise, change
the type (`10 ** -n`) or need more bits. So the trace keeps the arithmetic that was done on them, and repeats it in
Python before each call, as a guard.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self, cast

import numpy as np

from wengert.core.dtypes import SCALAR_DTYPES, DTypeLike, Scalar
from wengert.core.tree import exact
from wengert.core.values import Value
from wengert.ops import elementwise as ew, pointwise
from wengert.ops.pointwise import Elementwise
from wengert.tensors import operands
from wengert.tensors.cell import Cell, FrameTag, tag_of
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import in_frame_of
from wengert.tensors.number import Number
from wengert.utils.packages import module_of, package_of

Function = Callable[..., object]

_EXACT_IN_FLOAT = 2**53
_LARGEST_EXPONENT = 1 << 16  # that a guard works out: the trace may be of a path on which the exponent is small
# These never raise on floats, and always give the same type.
_TOTAL_ON_FLOATS = (operator.add, operator.sub, operator.mul, operator.neg, operator.pos, operator.abs)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


def fits_64_bits(x: object) -> bool:
    return type(x) in SCALAR_DTYPES and (type(x) is not int or -(2**63) <= x < 2**63)


def _kind(x: object) -> Hashable:
    """All about a number that decides whether the program's arithmetic on it is Python's."""
    return type(x).__name__, type(x) is int and abs(x) <= _EXACT_IN_FLOAT, fits_64_bits(x)


class NumberRef(NamedTuple):
    """Refers to an earlier number of an `NumberGuards`."""

    position: int


class NumberOperation(NamedTuple):
    result: int  # the position of the slot that receives the result
    function: Function
    args: tuple[object, ...]  # each is a constant, or the `NumberRef` that holds a number of the trace
    describe: Callable[[object], Hashable] | None  # the part of the result that the trace depends on, if any
    expected: Hashable


class NumberGuards:
    """The operations of one trace on its Python numbers."""

    def __init__(self) -> None:
        self._inputs: dict[int, int] = {}  # for each slot that holds an argument, the position of the program's input
        self._operations: list[NumberOperation] = []
        self._count = 0

    def _new_slot(self) -> NumberRef:
        self._count += 1
        return NumberRef(self._count - 1)

    def argument(self, position: int, staged: Cell, example: Scalar) -> PythonNumber:
        slot = self._new_slot()
        self._inputs[slot.position] = position
        return PythonNumber.standing_for(example, staged._value, self, slot)

    def record(
        self, function: Function, args: Sequence[object], describe: Callable[[object], Hashable] | None, result: object
    ) -> NumberRef:
        slot = self._new_slot()
        given = tuple(x._slot if isinstance(x, PythonNumber) else x for x in args)
        self._operations.append(
            NumberOperation(slot.position, function, given, describe, describe and describe(result))
        )
        return slot

    def finish(self) -> Self | None:
        """Drop the operations that no guard needs. None if there are no guards."""
        needed: set[int] = set()
        for x in reversed(self._operations):
            if x.describe is not None or x.result in needed:
                needed.update([x.result], [arg.position for arg in x.args if type(arg) is NumberRef])
        self._operations = [x for x in self._operations if x.result in needed]
        self._inputs = {slot: position for slot, position in self._inputs.items() if slot in needed}
        return self if self._operations else None

    def holds(self, values: Sequence[Value]) -> bool:
        """Whether the trace is right for a call with these inputs."""
        numbers = {slot: cast("np.ndarray", values[position]).item() for slot, position in self._inputs.items()}
        for slot, function, given, describe, expected in self._operations:
            args = [numbers[x.position] if type(x) is NumberRef else x for x in given]
            if function in (pow, operator.lshift) and len(args) == 2 and _is_huge(args[1]):
                return False
            numbers[slot] = result = _outcome(function, args)
            if describe is not None and describe(result) != expected:
                return False
        return True


def _itself(x: object) -> object:
    return x


def _is_huge(exponent: object) -> bool:
    return type(exponent) is int and exponent > _LARGEST_EXPONENT


def _outcome(function: Function, args: Sequence[object]) -> object:
    """The result, or the class of the error."""
    try:
        return function(*args)
    except (ArithmeticError, ValueError, TypeError) as error:
        return type(error)


def _is_called_by_user() -> bool:
    """wengert's own code treats the number as the tensor that it is. Call this directly from a special method."""
    return package_of(module_of(sys._getframe(2))) != "wengert"


class PythonNumber(Number):
    __slots__ = ("_arithmetic", "_example", "_slot")
    _arithmetic: NumberGuards
    _example: Scalar  # its value in the call that is being traced
    _slot: NumberRef

    @classmethod
    def standing_for(cls, example: Scalar, value: Value, arithmetic: NumberGuards, slot: NumberRef) -> Self:
        frame = thread_state.frame
        number = cls.holding(value, frame.tag, frame.mode.default_float)
        number._example, number._arithmetic, number._slot = example, arithmetic, slot
        return number

    def _proxy(self, value: Value, home: FrameTag) -> Self:
        """Inside a further transform, or after the call, it is an ordinary traced number."""
        return cast("Self", Number.holding(value, home, self._weak_dtype))

    def _is_live(self) -> bool:
        """Whether its trace is still running. Python may keep the number for longer."""
        return tag_of(self).outer is not None and not tag_of(self).recorder.closed

    def pinned(self) -> Scalar:
        """The real number, under a guard that it stays the same."""
        self._arithmetic.record(_itself, [self], exact, self._example)
        return self._example

    def _combines_with(self, x: object) -> bool:
        return type(x) in SCALAR_DTYPES or (isinstance(x, PythonNumber) and x._arithmetic is self._arithmetic)

    def __getattribute__(self, name: str) -> object:
        """`isinstance` asks for `__class__` when the real class does not match."""
        if name == "__class__" and _is_called_by_user():
            return type(self._example)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> object:
        """Methods such as `is_integer` and `bit_length`, whose results guard the value."""
        if name.startswith("_") or not hasattr(self._example, name):
            raise AttributeError(f"{type(self._example).__name__!r} object has no attribute {name!r}")
        return getattr(self.item(), name)

    # Reading the value is a guard of the trace that the number belongs to, also inside the body of a loop.

    def item(self) -> float:
        with in_frame_of(self):
            return super().item()

    def __bool__(self) -> bool:
        with in_frame_of(self):
            return super().__bool__()

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.item(), dtype)

    def __repr__(self) -> str:
        return repr(self.item()) if _is_called_by_user() and self._is_live() else super().__repr__()

    def _evaluate(self, function: Function, op: Elementwise | None, args: Sequence[object]) -> object:
        """`function(*args)`. It is staged as `op` where that gives the same number, and is otherwise a constant."""
        examples = [x._example if isinstance(x, PythonNumber) else x for x in args]
        result, arithmetic = _outcome(function, examples), self._arithmetic
        with in_frame_of(self):
            if op is None or not _is_stageable(function, examples, result):
                slot = arithmetic.record(function, args, exact, result)
                if not fits_64_bits(result):
                    return function(*examples)
                value = operands.to_value(result, "jit", SCALAR_DTYPES[type(result)])
            else:
                slot = self._record_conditions(function, args, examples, result)
                value = _staged(op, args, type(result))
            return PythonNumber.standing_for(cast("Scalar", result), value, arithmetic, slot)

    def _record_conditions(
        self, function: Function, args: Sequence[object], examples: Sequence[object], result: object
    ) -> NumberRef:
        """Guard that the operation stays one that the program gets right."""
        types = set(map(type, examples))
        if _needs_exact_floats(function, types):
            for x in args:
                if isinstance(x, PythonNumber) and type(x._example) is int:
                    self._arithmetic.record(_itself, [x], _kind, x._example)
        is_total = function in _COMPARISONS or (function in _TOTAL_ON_FLOATS and float in types)
        return self._arithmetic.record(function, args, None if is_total else _kind, result)


def _needs_exact_floats(function: Function, types: set[type]) -> bool:
    """Python divides integers, and compares them with floats, without rounding them. The program converts them."""
    return function is operator.truediv or (function in _COMPARISONS and len(types) > 1)


def _is_stageable(function: Function, args: Sequence[object], result: object) -> bool:
    types = set(map(type, args))
    if _needs_exact_floats(function, types) and any(type(x) is int and abs(x) > _EXACT_IN_FLOAT for x in args):
        return False
    return fits_64_bits(result) and all(map(fits_64_bits, args)) and (type(result) is not complex or complex in types)


def _staged(op: Elementwise, args: Sequence[object], result_type: type) -> Value:
    """Bools and integers first take the result's type, as Python's do in `True + True` and `10 ** -1`."""
    dtype, frame = SCALAR_DTYPES[result_type], thread_state.frame

    def converted(x: object) -> object:
        is_integer = type(x._example if isinstance(x, PythonNumber) else x) in (bool, int)
        if not is_integer or result_type is bool:
            return x
        return Number.holding(operands.to_value(x, op.name, dtype), frame.tag, frame.mode.default_float)

    return pointwise.cast(operands.apply(op, list(map(converted, args)), exactly=True), dtype)


def _define(name: str, function: Function, op: Elementwise, is_reflected: bool = False) -> None:
    """Give PythonNumber the special method `name`. With any operand but a Python number, it is a tensor's method."""

    def method(self: PythonNumber, *others: object) -> object:
        if _is_called_by_user() and self._is_live() and all(map(self._combines_with, others)):
            args = (*others, self) if is_reflected else (self, *others)
            if function is divmod:
                return tuple(self._evaluate(*_BINARY[part], args) for part in ("floordiv", "mod"))
            has_option = len(args) > (1 if function is round else 2)  # `ndigits`, or the modulus of `pow`
            return self._evaluate(function, None if has_option else op, args)
        if not is_reflected and any(isinstance(x, np.ndarray | np.generic) for x in others):
            return NotImplemented  # NumPy then calls its ufunc, which promotes as it does for a Python number
        return getattr(Number, name, lambda *_: NotImplemented)(self, *others)

    setattr(PythonNumber, name, method)


_BINARY: dict[str, tuple[Function, Elementwise]] = {
    "add": (operator.add, ew.add),
    "sub": (operator.sub, ew.subtract),
    "mul": (operator.mul, ew.multiply),
    "truediv": (operator.truediv, ew.divide),
    "floordiv": (operator.floordiv, ew.floor_divide),
    "mod": (operator.mod, ew.remainder),
    "divmod": (divmod, ew.floor_divide),
    "pow": (pow, ew.pow),
    "and": (operator.and_, ew.bitwise_and),
    "or": (operator.or_, ew.bitwise_or),
    "xor": (operator.xor, ew.bitwise_xor),
    "lshift": (operator.lshift, ew.bitwise_left_shift),
    "rshift": (operator.rshift, ew.bitwise_right_shift),
}
_OTHERS: dict[str, tuple[Function, Elementwise]] = {
    "lt": (operator.lt, ew.less),
    "le": (operator.le, ew.less_equal),
    "gt": (operator.gt, ew.greater),
    "ge": (operator.ge, ew.greater_equal),
    "eq": (operator.eq, ew.equal),
    "ne": (operator.ne, ew.not_equal),
    "neg": (operator.neg, ew.negative),
    "pos": (operator.pos, ew.positive),
    "abs": (operator.abs, ew.abs_),
    "invert": (operator.invert, ew.bitwise_invert),
    "round": (round, ew.round),
    "floor": (math.floor, ew.floor),
    "ceil": (math.ceil, ew.ceil),
    "trunc": (math.trunc, ew.trunc),
}
for _name, (_function, _op) in _BINARY.items():
    _define(f"__{_name}__", _function, _op)
    _define(f"__i{_name}__", _function, _op)
    _define(f"__r{_name}__", _function, _op, is_reflected=True)
for _name, (_function, _op) in _OTHERS.items():
    _define(f"__{_name}__", _function, _op)
