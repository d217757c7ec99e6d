"""The tensor that a compiled function receives in place of a Python number, and that behaves exactly like one.

The compiled program computes with such numbers in 64 bits. That mostly gives Python's result, but Python may also
raise, change the type (`10 ** -n`) or need more bits. So the trace records the arithmetic on these numbers, and a guard
replays it in Python before each call.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self, cast

import numpy as np

from wengert.core.dtypes import SCALAR_DTYPES, DTypeLike, Scalar
from wengert.core.exact_comparison import exact
from wengert.core.ir.analysis import Dataflow
from wengert.core.sizes.numbers import Symbolic
from wengert.core.values import Value
from wengert.ops import elementwise as ew, pointwise
from wengert.ops.pointwise import Elementwise
from wengert.tensors import operands
from wengert.tensors.cell import Cell, FrameTag, tag_of
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import in_frame_of
from wengert.tensors.number import TracedNumber
from wengert.utils.packages import module_of, package_of

Function = Callable[..., object]

_MAX_EXACT_FLOAT_INTEGER = 2**53  # A float64 holds all integers up to this magnitude exactly.
# A guard fails instead of computing a larger power, which could take hours for a branch that the call would not take.
_MAX_GUARD_EXPONENT = 1 << 16
# These functions never raise on floats, and always give a float.
_SAFE_ON_FLOATS = (operator.add, operator.sub, operator.mul, operator.neg, operator.pos, operator.abs)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


def fits_64_bits(x: object) -> bool:
    return type(x) in SCALAR_DTYPES and (type(x) is not int or -(2**63) <= x < 2**63)


def _type_and_range(x: object) -> Hashable:
    """Return the properties of a number that decide whether the program's arithmetic on it matches Python's."""
    return type(x).__name__, type(x) is int and abs(x) <= _MAX_EXACT_FLOAT_INTEGER, fits_64_bits(x)


class NumberRef(NamedTuple):
    """Refers to an argument or an earlier result. `position` counts both kinds in the order of their creation."""

    position: int


class NumberOperation(NamedTuple):
    """One recorded operation on Python numbers.

    Attributes:
        result: The position of the result's `NumberRef`.
        args: Constants and `NumberRef`s.
        guarded_property: Extracts the property of the result that the trace depends on. None means no guard.
        expected: The value that this property had while tracing.
    """

    result: int
    function: Function
    args: tuple[object, ...]
    guarded_property: Callable[[object], Hashable] | None
    expected: Hashable


# Tells the liveness analysis in `finish` which numbers each operation reads and writes.
_DATAFLOW = Dataflow[NumberOperation, int](
    reads=lambda operation: [x.position for x in operation.args if type(x) is NumberRef],
    writes=lambda operation: [operation.result],
)


class NumberGuards:
    """The operations of one trace on its Python numbers, and the guards on their results."""

    def __init__(self) -> None:
        self._inputs: dict[int, int] = {}  # Maps an argument's `NumberRef.position` to its program input.
        self._operations: list[NumberOperation] = []
        self._count = 0

    def _new_ref(self) -> NumberRef:
        self._count += 1
        return NumberRef(self._count - 1)

    def argument(self, position: int, staged: Cell, example: Scalar) -> PythonNumber:
        """Return the number for the program's input at `position`, whose value in the traced call is `example`."""
        ref = self._new_ref()
        self._inputs[ref.position] = position
        return PythonNumber.from_example(example, staged._value, self, ref)

    def record(
        self,
        function: Function,
        args: Sequence[object],
        guarded_property: Callable[[object], Hashable] | None,
        result: object,
    ) -> NumberRef:
        """Record that `function(*args)` gave `result`, and guard that `guarded_property` of it stays the same."""
        ref = self._new_ref()
        recorded_args = tuple(x._ref if isinstance(x, PythonNumber) else x for x in args)
        expected = None if guarded_property is None else guarded_property(result)
        self._operations.append(NumberOperation(ref.position, function, recorded_args, guarded_property, expected))
        return ref

    def finish(self) -> Self | None:
        """Drop the operations that no guard needs. Return this object, or None if there are no guards."""
        live = _DATAFLOW.liveness(self._operations, (), must_run=lambda x: x.guarded_property is not None)
        self._operations = live.steps
        self._inputs = {ref: position for ref, position in self._inputs.items() if ref in live.values}
        return self if self._operations else None

    def holds(self, values: Sequence[Value]) -> bool:
        """Return whether all guards hold for a call with these inputs."""
        numbers = {ref: cast("np.ndarray", values[position]).item() for ref, position in self._inputs.items()}
        for ref, function, recorded_args, guarded_property, expected in self._operations:
            args = [numbers[x.position] if type(x) is NumberRef else x for x in recorded_args]
            if function in (pow, operator.lshift) and len(args) == 2 and _is_huge(args[1]):
                return False
            numbers[ref] = result = _result_or_error(function, args)
            if guarded_property is not None and guarded_property(result) != expected:
                return False
        return True


def _identity(x: object) -> object:
    return x


def _is_huge(exponent: object) -> bool:
    return type(exponent) is int and exponent > _MAX_GUARD_EXPONENT


def _result_or_error(function: Function, args: Sequence[object]) -> object:
    """Return `function(*args)`, or the class of the error that it raises."""
    try:
        return function(*args)
    except (ArithmeticError, ValueError, TypeError) as error:
        return type(error)


def _is_called_by_user() -> bool:
    """Return whether code outside wengert called this function's caller. To wengert, the number is a tensor."""
    return package_of(module_of(sys._getframe(2))) != "wengert"


class PythonNumber(TracedNumber):
    """A number argument of the function being traced, or a result of Python arithmetic on such arguments."""

    __slots__ = ("_example", "_guards", "_ref")
    _guards: NumberGuards
    _example: Scalar  # The number's value in the call that is being traced.
    _ref: NumberRef

    @classmethod
    def from_example(cls, example: Scalar, value: Value, guards: NumberGuards, ref: NumberRef) -> Self:
        frame = thread_state.frame
        number = cls.from_value(value, frame.tag, operands.default_float())
        number._example, number._guards, number._ref = example, guards, ref
        return number

    def _new_proxy(self, value: Value, tag: FrameTag) -> Self:
        """Return a plain `TracedNumber`, because the guards cannot replay the arithmetic of an inner transform."""
        return cast("Self", TracedNumber.from_value(value, tag, self._weak_dtype))

    def _is_live(self) -> bool:
        """Return whether the number's trace is still running. The user's code may keep the number for longer."""
        # The tag describes the number's frame. That frame must be a transform's, and must not have ended.
        return tag_of(self).outer is not None and not tag_of(self).recorder.closed

    def specialize(self) -> Scalar:
        """Return the actual Python number, and guard that it stays the same."""
        # `exact` makes a key that tells apart even 1, 1.0 and True, or 0.0 and -0.0.
        self._guards.record(_identity, [self], exact, self._example)
        return self._example

    def _is_number_of_same_trace(self, x: object) -> bool:
        if isinstance(x, PythonNumber):
            return x._guards is self._guards
        return type(x) in SCALAR_DTYPES and not isinstance(x, Symbolic)

    def __getattribute__(self, name: str) -> object:
        """`isinstance` reads `__class__` if the real class does not match. User code gets the number's class."""
        if name == "__class__" and _is_called_by_user():
            return type(self._example)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> object:
        """Offer the other attributes of Python's numbers, such as `bit_length`. Using one guards the value."""
        if name.startswith("_") or not hasattr(self._example, name):
            raise AttributeError(f"{type(self._example).__name__!r} object has no attribute {name!r}")
        return getattr(self.item(), name)

    # Reading the value adds a guard to the number's own trace, even from inside the body of a loop.

    def item(self) -> float:
        with in_frame_of(self):
            return super().item()

    def __bool__(self) -> bool:
        with in_frame_of(self):
            return super().__bool__()

    def _as_size(self) -> int:
        with in_frame_of(self):
            return super()._as_size()

    _as_slice_bound = _as_size

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.item(), dtype)

    def __repr__(self) -> str:
        return repr(self.item()) if _is_called_by_user() and self._is_live() else super().__repr__()

    def _evaluate(self, function: Function, op: Elementwise | None, args: Sequence[object]) -> object:
        """Return `function(*args)`, staged as `op` if that matches Python, and otherwise as a guarded constant."""
        examples = [x._example if isinstance(x, PythonNumber) else x for x in args]
        result = _result_or_error(function, examples)
        with in_frame_of(self):
            if op is None or not _is_stageable(function, examples, result):
                ref = self._guards.record(function, args, exact, result)
                if not fits_64_bits(result):
                    return function(*examples)
                value = operands.to_value(result, "jit", SCALAR_DTYPES[type(result)])
            else:
                ref = self._record_staged(function, args, examples, result)
                value = _stage(op, args, type(result))
            return PythonNumber.from_example(cast("Scalar", result), value, self._guards, ref)

    def _record_staged(
        self, function: Function, args: Sequence[object], examples: Sequence[object], result: object
    ) -> NumberRef:
        """Record a staged operation, with the guards under which the program's result matches Python's."""
        types = set(map(type, examples))
        if _needs_exact_floats(function, types):
            for x in args:
                if isinstance(x, PythonNumber) and type(x._example) is int:
                    self._guards.record(_identity, [x], _type_and_range, x._example)
        always_matches = function in _COMPARISONS or (function in _SAFE_ON_FLOATS and float in types)
        return self._guards.record(function, args, None if always_matches else _type_and_range, result)


def _needs_exact_floats(function: Function, types: set[type]) -> bool:
    """Return whether the program rounds integer operands to floats where Python uses their exact values."""
    return function is operator.truediv or (function in _COMPARISONS and len(types) > 1)


def _is_stageable(function: Function, args: Sequence[object], result: object) -> bool:
    types = set(map(type, args))
    if _needs_exact_floats(function, types) and any(type(x) is int and abs(x) > _MAX_EXACT_FLOAT_INTEGER for x in args):
        return False
    return fits_64_bits(result) and all(map(fits_64_bits, args)) and (type(result) is not complex or complex in types)


def _stage(op: Elementwise, args: Sequence[object], result_type: type) -> Value:
    """Stage `op`. Bools and integers first take the result's type, as in Python's `True + True` and `10 ** -1`."""
    dtype = SCALAR_DTYPES[result_type]
    frame = thread_state.frame

    def convert_operand(x: object) -> object:
        is_integer = type(x._example if isinstance(x, PythonNumber) else x) in (bool, int)
        if not is_integer or result_type is bool:
            return x
        return TracedNumber.from_value(operands.to_value(x, op.name, dtype), frame.tag, operands.default_float())

    return pointwise.cast(operands.promote_and_apply(op, list(map(convert_operand, args)), in_64_bits=True), dtype)


def _define_special_method(name: str, function: Function, op: Elementwise, is_reflected: bool = False) -> None:
    """Give `PythonNumber` the special method `name`. With a tensor operand, it defers to `TracedNumber`."""

    def method(self: PythonNumber, *others: object) -> object:
        if _is_called_by_user() and self._is_live() and all(map(self._is_number_of_same_trace, others)):
            args = (*others, self) if is_reflected else (self, *others)
            if function is divmod:
                return tuple(self._evaluate(*_BINARY_OPERATORS[part], args) for part in ("floordiv", "mod"))
            has_option = len(args) > (1 if function is round else 2)  # `ndigits`, or the modulus of `pow`.
            return self._evaluate(function, None if has_option else op, args)
        if not is_reflected and any(isinstance(x, np.ndarray | np.generic) for x in others):
            return NotImplemented  # NumPy then calls its ufunc, which promotes as it does for a Python number.
        return getattr(TracedNumber, name, lambda *_: NotImplemented)(self, *others)

    setattr(PythonNumber, name, method)


_BINARY_OPERATORS: dict[str, tuple[Function, Elementwise]] = {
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
_UNREFLECTED_OPERATORS: dict[str, tuple[Function, Elementwise]] = {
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
for _name, (_function, _op) in _BINARY_OPERATORS.items():
    _define_special_method(f"__{_name}__", _function, _op)
    _define_special_method(f"__i{_name}__", _function, _op)
    _define_special_method(f"__r{_name}__", _function, _op, is_reflected=True)
for _name, (_function, _op) in _UNREFLECTED_OPERATORS.items():
    _define_special_method(f"__{_name}__", _function, _op)
