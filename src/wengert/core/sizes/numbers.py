"""`Size` and `SymbolicFloat`: numbers that depend on symbols, and that Python code can use like an int and a float.

Arithmetic builds a new symbolic number. Anything that needs an answer now, such as `if`, `range` or `hash`, gets the
answer for the current call, and the trace's scope records a guard. To *pin* a number is to guard its exact value.

Abstract symbols, which have no scope, allow no guards. There `==` tells whether two sizes are provably equal, and any
other question that the bounds leave open raises `UndecidedSizeError`.
"""

from __future__ import annotations

import math
import numbers
import operator
import sys
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self, TypeVar, cast

import numpy as np

from wengert.core.sizes import polynomials
from wengert.core.sizes.polynomials import Factor, Formula, Function, GuardRecorder, Polynomial, Symbol
from wengert.utils.packages import module_of, package_of

T = TypeVar("T")

_MAX_EXPANDED_POWER = 8
_TYPICAL_SYMBOL_VALUE = 256  # `estimate` assumes this value for a symbol without a smaller upper bound.

open_scopes: list[GuardRecorder] = []  # The scopes of the running traces that have symbols, in all threads.


class _ReboundSymbols(threading.local):
    """The sizes that symbols of ended traces stand for in this thread, in place of their examples. See `captured`."""

    def __init__(self) -> None:
        self.sizes: dict[Symbol, int] = {}


rebound = _ReboundSymbols()


class UndecidedSizeError(Exception):
    """The compiler has asked a question about abstract symbols whose answer depends on their values."""


class Symbolic:
    """A number that is a function of symbols. `isinstance` takes it for the Python type that it stands for."""

    _python_type: type

    def __init__(self, polynomial: Polynomial) -> None:
        self.polynomial = polynomial
        self.symbols = polynomials.symbols_in(polynomial)

    if not TYPE_CHECKING:

        @property
        def __class__(self) -> type:
            return self._python_type

    @property
    def scope(self) -> GuardRecorder | None:
        """The scope that decides comparisons of this number, or None if any of its symbols is abstract.

        It is the scope of the newest bounded symbol if there is one, and otherwise the scope of the newest symbol.
        """
        return min(self.symbols, key=lambda x: (x.scope is not None, not x.is_bounded, -x.number)).scope

    def require_scope(self) -> GuardRecorder:
        if (scope := self.scope) is None:
            raise UndecidedSizeError(f"the value of {polynomials.format_polynomial(self.polynomial)} is needed")
        return scope

    def __hash__(self) -> int:
        return hash(self.polynomial if self.scope is None else pin(self))

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __float__(self) -> float:
        return float(cast("float", pin(self)))

    def __complex__(self) -> complex:
        return complex(float(self))

    def __getattr__(self, name: str) -> object:
        """Offer the other attributes of Python's numbers, such as `bit_length`. Using one pins the number."""
        if name.startswith("_") or not hasattr(self._python_type, name):
            raise AttributeError(f"{self._python_type.__name__!r} object has no attribute {name!r}")
        return getattr(pin(self), name)

    def __format__(self, spec: str) -> str:
        return format(pin(self), spec) if spec else self._text()

    def __repr__(self) -> str:
        return self._text()

    def _text(self) -> str:
        """Return the pinned digits to user code, which may compute with them, and the formula to wengert's own code."""
        number = resolve(self)
        if not isinstance(number, Symbolic):
            return repr(number)
        if number.scope is not None and package_of(module_of(sys._getframe(2))) != "wengert":
            return repr(pin(number))
        return polynomials.format_polynomial(number.polynomial)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return self._python_type, (pin(self),)

    # NumPy functions get the pinned Python number, which is weakly typed, as a 0-d array of the number would not be.

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(pin(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> object:
        return NotImplemented if any(map(_is_tensor, args)) else getattr(ufunc, method)(*map(pin, args), **kwargs)

    def __array_function__(
        self, function: Callable[..., object], types: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        if any(map(_is_tensor, args)):
            return NotImplemented
        return function(*map(_pin_nested, args), **{name: _pin_nested(x) for name, x in kwargs.items()})


# A shape is annotated as a tuple of ints, so type checkers see these classes as subclasses of int and float. At run
# time they must not be, because `range` and NumPy would then read the stored number and skip `__index__`.
if TYPE_CHECKING:
    _Int = int
    _Float = float
else:
    _Int = _Float = object


class Size(Symbolic, _Int):
    """An integer that depends on symbols. A shape under a dynamic `jit` holds these beside plain ints."""

    _python_type = int

    def __index__(self) -> int:
        return pin(self)

    __int__ = __index__


class SymbolicFloat(Symbolic, _Float):
    """A float that is computed from sizes, such as `n / 2`. Python computes it again for each call."""

    _python_type = float

    def __int__(self) -> int:
        return pin(math.trunc(self))


def _is_tensor(x: object) -> bool:
    return hasattr(type(x), "__array_ufunc__") and not isinstance(x, Symbolic | np.ndarray | np.generic)


def _pin_nested(x: object) -> object:
    return type(x)(map(_pin_nested, x)) if type(x) is list or type(x) is tuple else pin(x)


# Converting between numbers and polynomials


def from_polynomial(polynomial: Polynomial) -> int:
    """Return an int if the polynomial is constant, and otherwise a `Size`."""
    number = polynomials.as_constant(polynomial)
    return Size(polynomial) if number is None else number


def from_symbol(symbol: Symbol) -> int:
    return Size(polynomials.of_factor(symbol))


def to_polynomial(size: int) -> Polynomial:
    return size.polynomial if isinstance(size, Size) else polynomials.of_constant(int(size))


def derive(function: Callable[..., int], *args: float, low: float = -math.inf) -> int:
    """Return the integer `function(*args)`. If an argument is symbolic, the function runs when its value is known.

    `function` must be pure, and the result at least `low`.
    """
    if not any(isinstance(x, Symbolic) for x in args):
        return function(*args)
    for x in map(resolve, args):
        if isinstance(x, Symbolic) and x.scope is not None and is_bounded(x):
            pin(x)  # This raises, as it must: Python does not run between the steps of a compiled loop.
    return Size(polynomials.formula(function, tuple(map(_formula_argument, args)), low))


def _formula_argument(x: float) -> Polynomial | float:
    return x.polynomial if isinstance(x, Symbolic) else x if isinstance(x, float) else to_polynomial(x)


def derive_float(function: Function, *args: float) -> float:
    """Like `derive`, for a float result. `function` is kept alive forever, so it must not be a closure."""
    _FLOAT_FUNCTIONS.add(function)
    return _derive_float(function, *args)


def _derive_float(function: Function, *args: float) -> float:
    if not any(isinstance(x, Symbolic) for x in args):
        return function(*args)
    return SymbolicFloat(polynomials.formula(function, tuple(map(_formula_argument, args))))


def substitute(number: T, value_of: Callable[[Symbol], int]) -> T:
    """Return `number` with each symbol `s` replaced by `value_of(s)`, an int or a `Size`. Other objects pass as is."""
    return cast("T", _substitute(number.polynomial, value_of)) if isinstance(number, Symbolic) else number


def _substitute(polynomial: Polynomial, value_of: Callable[[Symbol], int]) -> float:
    if (factor := polynomials.as_factor(polynomial)) is not None:
        return _substitute_factor(factor, value_of)
    total: Polynomial = ()
    for monomial, coefficient in polynomial:
        term = polynomials.of_constant(coefficient)
        for factor in monomial:
            term = polynomials.multiply(term, to_polynomial(cast("int", _substitute_factor(factor, value_of))))
        total = polynomials.add(total, term)
    return from_polynomial(total)


def _substitute_factor(factor: Factor, value_of: Callable[[Symbol], int]) -> float:
    if not isinstance(factor, Formula):
        return value_of(cast("Symbol", factor))
    args = [_substitute(x, value_of) if isinstance(x, tuple) else x for x in factor.args]
    if factor.function is operator.floordiv:
        dividend, divisor = (to_polynomial(cast("int", x)) for x in args)
        return from_polynomial(polynomials.floor_divide(dividend, divisor))
    if factor.function in _FLOAT_FUNCTIONS:
        return _derive_float(factor.function, *args)
    return derive(cast("Callable[..., int]", factor.function), *args, low=factor.low)


def resolve(number: T) -> T:
    """Return `number` without the symbols that guards have replaced. The result is a plain number if none is left."""
    if isinstance(number, Symbolic):
        for symbol in number.symbols:
            if symbol.replacement is not None:
                return substitute(number, _resolve_symbol)
    return number


def _resolve_symbol(symbol: Symbol) -> int:
    if symbol.replacement is None:
        return from_symbol(symbol)
    return resolve(rebound.sizes[symbol] if symbol in rebound.sizes else from_polynomial(symbol.replacement))


def pin(number: T) -> T:
    """Return the plain number that `number` is in the current call, and guard it. Other objects are unchanged."""
    number = resolve(number)
    return cast("T", number.require_scope().pin(number.polynomial)) if isinstance(number, Symbolic) else number


def guard_at_most(a: int, b: int) -> bool:
    """Return `a <= b`, adding a guard if needed. Where no guard is possible, return whether `a <= b` is provable."""
    difference = resolve(b - a)
    can_guard = isinstance(difference, Size) and difference.scope is not None and not is_bounded(difference)
    return a <= b if can_guard else provably_at_most(a, b)


# Questions that add no guard


def is_symbolic(sizes: Iterable[int]) -> bool:
    """Return whether any of `sizes`, such as those of a shape, is a `Size`."""
    return Size in map(type, sizes)


def is_bounded(number: object) -> bool:
    """Return whether `number` depends on a size that the body of a loop or a branch computes."""
    return isinstance(number := resolve(number), Symbolic) and any(symbol.is_bounded for symbol in number.symbols)


def example(size: int) -> int:
    """Return the value of `size` in the call that is being traced. Use this only to choose which guard to add."""
    size = resolve(size)
    return int(size.require_scope().example(size.polynomial)) if isinstance(size, Size) else size


def bounds(size: int) -> polynomials.Bounds:
    """Return a lower and an upper bound of `size`."""
    size = resolve(size)
    return polynomials.bounds(size.polynomial) if isinstance(size, Size) else (size, size)


def provably_at_most(a: int, b: int) -> bool:
    """Return whether `a <= b` for all values of the symbols."""
    return bounds(b - a)[0] >= 0


def provably_equal(a: object, b: object) -> bool:
    """Return whether two sizes, or two nested tuples of them, are equal for all values of the symbols.

    Use this instead of `==` to choose a fast path without a guard. The general path must be right for equal sizes too.
    """
    if not open_scopes:
        return a == b
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(provably_equal, a, b))
    a, b = resolve(a), resolve(b)
    if isinstance(a, Symbolic):
        return isinstance(b, Symbolic) and a.polynomial == b.polynomial
    return not isinstance(b, Symbolic) and a == b


def exact_quotient(dividend: int, divisor: int) -> int | None:
    """Return `dividend // divisor` if the division provably leaves no remainder, and otherwise None."""
    if not isinstance(dividend, Size) and not isinstance(divisor, Size):
        return None if dividend % divisor else dividend // divisor
    quotient = polynomials.divide_exactly(to_polynomial(resolve(dividend)), to_polynomial(resolve(divisor)))
    return None if quotient is None else from_polynomial(quotient)


def estimate(size: int) -> int:
    """Return the magnitude of `size` if it is known, and otherwise a typical magnitude, for choosing a strategy.

    The estimate ignores the examples, so that the compiled code does not depend on which call came first.
    """
    if not isinstance(size, Size):
        return abs(size)
    degree = len(size.polynomial[0][0])
    leading = sum(abs(coefficient) for monomial, coefficient in size.polynomial if len(monomial) == degree)
    low, high = bounds(size)
    return int(min(max(-low, high), max(leading * _TYPICAL_SYMBOL_VALUE**degree, low)))


# Operators

_FLOAT_FUNCTIONS: set[Function] = set()


def _on_floats(function: Function) -> Function:
    """Return a wrapper of `function` that is in `_FLOAT_FUNCTIONS`, which marks its formulas as having float values."""

    def apply(*args: float) -> float:
        return function(*args)

    apply.__name__ = function.__name__
    _FLOAT_FUNCTIONS.add(apply)
    return apply


def _floor_divide(a: int, b: int) -> int:
    if not b:
        raise ZeroDivisionError("integer division or modulo by zero")
    return from_polynomial(polynomials.floor_divide(to_polynomial(resolve(a)), to_polynomial(resolve(b))))


def _power(base: int, exponent: int) -> int | None:
    is_small = not isinstance(exponent, Size) and 0 <= exponent <= _MAX_EXPANDED_POWER
    return math.prod([base] * exponent) if is_small else None


def _on_polynomials(function: Callable[[Polynomial, Polynomial], Polynomial]) -> Callable[[int, int], int]:
    return lambda a, b: from_polynomial(function(to_polynomial(a), to_polynomial(b)))


def _is_equal(a: int, b: int) -> bool:
    difference = a - b
    if not isinstance(difference, Size):
        return not difference
    return difference.scope is not None and difference.scope.is_zero(difference.polynomial)


def _is_at_most(a: int, b: int) -> bool:
    difference = b - a
    low, high = bounds(difference)
    if low >= 0 or high < 0:
        return low >= 0
    assert isinstance(difference, Size)
    return difference.require_scope().is_nonnegative(difference.polynomial)


def _define_operator(name: str, function: Function, on_sizes: Callable[[int, int], int | None] | None) -> None:
    """Define `__name__` and its reflection. `on_sizes` handles two integers, unless it returns None."""
    float_function = _on_floats(function)

    def apply(a: float, b: float) -> object:
        a, b = resolve(a), resolve(b)
        types = {type(a), type(b)}
        if types.isdisjoint(_SYMBOLIC_TYPES):
            return function(a, b)
        if not types <= _NUMBER_TYPES:
            is_plain = all(isinstance(x, numbers.Number | np.ndarray) and not _is_tensor(x) for x in (a, b))
            return function(pin(a), pin(b)) if is_plain else NotImplemented
        are_integers = types.isdisjoint((float, SymbolicFloat))
        if are_integers and on_sizes and (result := on_sizes(cast("int", a), cast("int", b))) is not None:
            return result
        return _apply_in_python(function, float_function, a, b)

    setattr(Symbolic, f"__{name}__", apply)
    if function not in _COMPARISONS:
        setattr(Symbolic, f"__r{name}__", lambda self, other: apply(other, self))


def _apply_in_python(function: Function, float_function: Function, *args: float) -> object:
    """Apply an operator that has no polynomial form. Python applies it again before each call."""
    scope = next(x.scope for x in args if isinstance(x, Size | SymbolicFloat))
    if scope is None and function in (operator.eq, operator.ne):
        return provably_equal(*map(_formula_argument, args)) == (function is operator.eq)
    if function in _COMPARISONS:
        return bool(pin(derive(cast("Callable[..., int]", function), *args)))
    is_float = function is operator.truediv or (function in _RING and any(isinstance(x, float) for x in args))
    if scope is None or (is_float and any(map(is_bounded, args))):
        return _derive_float(float_function, *args)
    examples = [scope.example(x.polynomial) if isinstance(x, Symbolic) else x for x in args]
    if type(function(*examples)) is not float:
        return function(*map(pin, args))
    result = cast("SymbolicFloat", _derive_float(float_function, *args))
    if function not in _RING:
        scope.guard_type(result.polynomial)  # For other sizes, Python may raise or give a complex number.
    return result


def _define_rounding(name: str, function: Callable[..., int]) -> None:
    def apply(self: float, ndigits: int | None = None) -> object:
        if ndigits is not None:
            return round(pin(self), ndigits)
        number = resolve(self)
        if isinstance(number, int):
            return number
        result = derive(function, number)
        if isinstance(result, Size) and result.scope is not None:
            result.scope.guard_type(result.polynomial)  # Rounding raises for infinity and NaN.
        return result

    setattr(Symbolic, f"__{name}__", apply)


_SYMBOLIC_TYPES = frozenset([Size, SymbolicFloat])
_NUMBER_TYPES = _SYMBOLIC_TYPES | {int, bool, float}
_RING = (operator.add, operator.sub, operator.mul)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_OPERATORS: dict[str, tuple[Function, Callable[[int, int], int | None] | None]] = {
    "add": (operator.add, _on_polynomials(polynomials.add)),
    "sub": (operator.sub, _on_polynomials(polynomials.subtract)),
    "mul": (operator.mul, _on_polynomials(polynomials.multiply)),
    "floordiv": (operator.floordiv, _floor_divide),
    "mod": (operator.mod, lambda a, b: a - a // b * b),
    "pow": (operator.pow, _power),
    "truediv": (operator.truediv, None),
    "and": (operator.and_, None),
    "or": (operator.or_, None),
    "xor": (operator.xor, None),
    "lshift": (operator.lshift, None),
    "rshift": (operator.rshift, None),
    "eq": (operator.eq, _is_equal),
    "ne": (operator.ne, lambda a, b: not _is_equal(a, b)),
    "le": (operator.le, _is_at_most),
    "lt": (operator.lt, lambda a, b: not _is_at_most(b, a)),
    "ge": (operator.ge, lambda a, b: _is_at_most(b, a)),
    "gt": (operator.gt, lambda a, b: not _is_at_most(a, b)),
}
for _name, (_function, _on_sizes) in _OPERATORS.items():
    _define_operator(_name, _function, _on_sizes)
_power_operator = vars(Symbolic)["__pow__"]
_ROUNDINGS: dict[str, Callable[..., int]] = {
    "round": round,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
}
for _name, _rounding in _ROUNDINGS.items():
    _define_rounding(_name, _rounding)
_DERIVED_METHODS: dict[str, Callable[..., object]] = {
    "pos": lambda x: x,
    "neg": lambda x: x * -1,
    "abs": lambda x: -x if x < 0 else x + 0,
    "invert": lambda x: ~pin(x),
    "pow": lambda a, b, modulus=None: _power_operator(a, b) if modulus is None else pow(*map(pin, (a, b, modulus))),
    "divmod": lambda a, b: (a // b, a % b),
    "rdivmod": lambda b, a: (a // b, a % b),
}
for _name, _method in _DERIVED_METHODS.items():
    setattr(Symbolic, f"__{_name}__", _method)
