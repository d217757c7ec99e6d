"""Elementary functions for the scalar code inside loops, which is bound by latency and by mispredicted branches.

The polynomials of `mathlib` are long chains of dependent instructions. Here a table does most of the work, the rest is
a short polynomial whose terms are computed side by side, and all special cases share one branch to the math library.
The opcode `lookup(index)` is an element of the tuple of floats in the node's `detail`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from decimal import Context, Decimal
from fractions import Fraction
from functools import cache, partial

from wengert.backends.cpu.mathlib import HALF_PI, LN2, FloatLayout
from wengert.core.dtypes import float64, int64, uint64
from wengert.core.ir.scalar import Expr, call, literal

_FLOAT64 = FloatLayout(float64)
_INDEX_BITS = 7
_TABLE_SIZE = 1 << _INDEX_BITS
_INDEX_SHIFT = _FLOAT64.mantissa_bits - _INDEX_BITS  # The position of a table's index in the bits of a float.
_PRECISE = Context(prec=40)
_MAX_MULTIPLIED_EXPONENT = 16

_Table = tuple[float, ...]
_fma = partial(call, "fma")


def _lookup(table: _Table, index: Expr) -> Expr:
    return Expr("lookup", (index & (_TABLE_SIZE - 1),), float64, table)


def _split(numbers: Iterable[Fraction]) -> tuple[_Table, _Table]:
    """Return a table of the nearest floats, and a table of their rounding errors."""
    high, low = zip(*[_FLOAT64.split_constant(number, 2) for number in numbers], strict=True)
    return high, low


def _estrin(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial as a balanced tree (Estrin's scheme). The constant term comes first."""
    terms = [literal(coefficient, float64) for coefficient in coefficients]
    while len(terms) > 1:
        terms = [_fma(terms[n + 1], x, terms[n]) if n + 1 < len(terms) else terms[n] for n in range(0, len(terms), 2)]
        x = x * x
    return terms[0]


def _unless_special(is_usual: Expr, name: str, args: Sequence[Expr], result: Expr) -> Expr:
    return Expr("library_fallback", (~is_usual, *args, result), float64, name)


@cache
def _exp_tables() -> tuple[_Table, _Table]:
    """Return the powers `2**(n / _TABLE_SIZE)`, and their relative rounding errors."""
    high, low = _split(Fraction(_PRECISE.power(2, _PRECISE.divide(n, _TABLE_SIZE))) for n in range(_TABLE_SIZE))
    return high, tuple(error / power for power, error in zip(high, low, strict=True))


def _exp(x: Expr) -> Expr:
    powers, errors = _exp_tables()
    n, bits = _FLOAT64.round_product(x, _TABLE_SIZE / math.log(2))
    r = _FLOAT64.subtract_multiple(x, n, LN2 / _TABLE_SIZE, parts=2)
    exponent = bits >> _INDEX_BITS << _FLOAT64.mantissa_bits
    scale = (_lookup(powers, bits).bitcast(uint64) + exponent).bitcast(float64)
    square = r * r
    low_terms = _fma(square, _fma(r, 1 / 6, 1 / 2), r + _lookup(errors, bits))
    result = _fma(scale, _fma(square * square, _fma(r, 1 / 120, 1 / 24), low_terms), scale)
    return _unless_special(abs(x) < 700, "exp", [x], result)


# `_log` reduces its argument to a range from about 0.69 to 1.38, cut into intervals. One interval is centered on 1.
_INDEX_OF_ONE = 80
_LOG_RANGE_START = (_FLOAT64.bias << _FLOAT64.mantissa_bits) - ((2 * _INDEX_OF_ONE + 1) << (_INDEX_SHIFT - 1))
_LOG_HIGH_UNIT = Fraction(1, 1 << 42)  # Multiples of this unit add up exactly, for every exponent.


@cache
def _log_tables() -> tuple[_Table, _Table, _Table]:
    """Return tables of a rough `1 / middle` of each interval, and of the high and low parts of `-log(reciprocal)`.

    A reciprocal has so few bits that `z * reciprocal - 1` is exact for every `z` in its interval.
    """
    rows = []
    for steps in range(-_INDEX_OF_ONE, _TABLE_SIZE - _INDEX_OF_ONE):
        middle, scale = (1 + steps / 256, 128) if steps < 0 else (1 + steps / 128, 256)
        reciprocal = round(scale / middle) / scale
        logarithm = -Fraction(_PRECISE.ln(Decimal.from_float(reciprocal)))
        rows.append((reciprocal, *_split_logarithm(logarithm)))
    reciprocals, high, low = zip(*rows, strict=True)
    return reciprocals, high, low


def _split_logarithm(logarithm: Fraction) -> tuple[float, float]:
    high = round(logarithm / _LOG_HIGH_UNIT) * _LOG_HIGH_UNIT
    return float(high), float(logarithm - high)


def _log(x: Expr) -> Expr:
    bits = x.bitcast(int64)
    offset = bits - _LOG_RANGE_START
    reciprocal, table_high, table_low = (_lookup(table, offset >> _INDEX_SHIFT) for table in _log_tables())
    exponent = offset >> _FLOAT64.mantissa_bits
    r = _fma((bits - (exponent << _FLOAT64.mantissa_bits)).bitcast(float64), reciprocal, -1)
    n, (ln2_high, ln2_low) = exponent.cast(float64), _split_logarithm(LN2)
    base = _fma(n, ln2_high, table_high)
    high = base + r
    low = base - high + r + _fma(n, ln2_low, table_low)
    result = _fma(r * r, _estrin(r, [(-1) ** (k + 1) / k for k in range(2, 9)]), low) + high
    smallest_normal = 1 << _FLOAT64.mantissa_bits
    is_positive_normal = (bits - smallest_normal).bitcast(uint64) < 2 * _FLOAT64.bias * smallest_normal
    return _unless_special(is_positive_normal, "log", [x], result)


@cache
def _sine_tables() -> tuple[_Table, _Table]:
    """Return the sines of equal steps around the circle, and their rounding errors."""
    steps = _TABLE_SIZE // 4
    angles = [(HALF_PI * n / steps).limit_denominator(1 << 64) for n in range(steps)]
    quarter = [
        Fraction(sum((-1) ** k * x ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(14))) for x in angles
    ]
    half = [*quarter, Fraction(1), *quarter[:0:-1]]
    return _split([*half, *[-sine for sine in half]])


def _sin_or_cos(name: str, x: Expr) -> Expr:
    """Write `x` as a tabulated angle plus a small `r`, and use the angle sum formula. Sine and cosine share nodes."""
    sines, errors = _sine_tables()
    quarter = _TABLE_SIZE // 4
    n, index = _FLOAT64.round_product(x, 2 * quarter / math.pi)
    r = _FLOAT64.subtract_multiple(x, n, HALF_PI / quarter, parts=3)
    if name == "cos":
        index = index + quarter
    sine, cosine = _lookup(sines, index), _lookup(sines, index + quarter)
    square = r * r
    sine_tail, cosine_tail = _estrin(square, [-1 / 6, 1 / 120, -1 / 5040]), _estrin(square, [-1 / 2, 1 / 24, -1 / 720])
    tail = _fma(cosine * r * square, sine_tail, _fma(sine * square, cosine_tail, _lookup(errors, index)))
    result = _fma(cosine, r, tail) + sine
    is_reducible = abs(x) < 1e9
    return _unless_special(is_reducible & (abs(x) > 0) if name == "sin" else is_reducible, name, [x], result)


def _pow(exponent: float, x: Expr) -> Expr:
    """Multiply out a power such as 3 or 2.5. The error is at most that of a change in the last bit of `x`."""
    whole, has_half = divmod(abs(round(2 * exponent)), 2)
    factors, square = [call("sqrt", x)] if has_half else [], x
    for bit in range(whole.bit_length()):
        if whole >> bit & 1:
            factors.append(square)
        square = square * square
    product = math.prod(factors[1:], start=factors[0])
    is_normal = (abs(product) > 1e-300) & (abs(product) < 1e300)
    return _unless_special(is_normal, "pow", [x, literal(exponent, float64)], product if exponent > 0 else 1 / product)


def expand(node: Expr) -> Expr:
    """Return an equivalent of `node` that has a lower latency in scalar code, or else `node`."""
    function: Callable[[Expr], Expr]
    match node.opcode:
        case "exp":
            function = _exp
        case "log":
            function = _log
        case "sin" | "cos" if node.dtype == float64:  # For float32, the polynomials of `mathlib` are short enough.
            function = partial(_sin_or_cos, node.opcode)
        case "pow" if isinstance(y := node.args[1].number, float) and _can_multiply_out(y):
            function = partial(_pow, y)
        case _:
            return node
    return function(node.args[0].cast(float64)).cast(node.dtype)


def _can_multiply_out(exponent: float) -> bool:
    return 0 < abs(exponent) <= _MAX_MULTIPLIED_EXPONENT and (2 * exponent).is_integer()
