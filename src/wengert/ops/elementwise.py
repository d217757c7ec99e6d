"""The elementwise ops. Each declaration is all that any transform or backend knows of the op."""

import math
from collections.abc import Callable

import numpy as np

from wengert.core import scalar
from wengert.core.scalar import Expr, call, select
from wengert.core.values import Tracer, Value
from wengert.ops.pointwise import ALL, BITS, BOOLS, INTEGERS, NUMBERS, Elementwise, flat, predicate, where

# Identities. They differ in what they pass on to derivatives, and compile to nothing.

stop_gradient = Elementwise("stop_gradient", lambda x: x, takes=ALL, expression=lambda x: x)
positive = Elementwise("positive", lambda x: x, lambda g: g, takes=ALL, expression=lambda x: x)
# The value of y with the history of x: what a leaf holds after `assign`.
reassign = Elementwise("reassign", lambda x, y: y, lambda g: g, None, takes=ALL, expression=lambda x, y: y)

# Comparison and logic

equal = predicate("equal", np.equal)
not_equal = predicate("not_equal", np.not_equal)
less = predicate("less", np.less)
less_equal = predicate("less_equal", np.less_equal)
greater = predicate("greater", np.greater, lambda x, y: x > y)
greater_equal = predicate("greater_equal", np.greater_equal, lambda x, y: x >= y)
isnan = predicate("isnan", np.isnan, scalar.isnan)
isinf = predicate("isinf", np.isinf, lambda x: scalar.equal(abs(x), math.inf) if x.dtype.kind == "f" else x < x)
isfinite = predicate("isfinite", np.isfinite, lambda x: abs(x) < math.inf if x.dtype.kind == "f" else x <= x)

logical_and = Elementwise("logical_and", np.logical_and, takes=BOOLS, expression=lambda x, y: x & y)
logical_or = Elementwise("logical_or", np.logical_or, takes=BOOLS, expression=lambda x, y: x | y)
logical_xor = Elementwise("logical_xor", np.logical_xor, takes=BOOLS, expression=lambda x, y: x ^ y)
logical_not = Elementwise("logical_not", np.logical_not, takes=BOOLS, expression=lambda x: ~x)
bitwise_and = Elementwise("bitwise_and", np.bitwise_and, takes=BITS)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, takes=BITS)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, takes=BITS)
bitwise_invert = Elementwise("bitwise_invert", np.invert, takes=BITS)


def _shift(left: bool) -> Callable[[Expr, Expr], Expr]:
    def expression(x: Expr, y: Expr) -> Expr:
        last = 8 * x.dtype.itemsize - 1
        within = (y >= 0) & (y <= last)
        by = select(within, y, last)
        if not left and x.dtype.kind == "i":
            return x >> by
        return select(within, x << by if left else x >> by, 0)

    return expression


bitwise_left_shift = Elementwise("bitwise_left_shift", np.left_shift, takes=INTEGERS, expression=_shift(left=True))
bitwise_right_shift = Elementwise("bitwise_right_shift", np.right_shift, takes=INTEGERS, expression=_shift(left=False))

# Steps and kinks. At a kink the slope is the subgradient of least norm.


def _rounding(name: str, function: np.ufunc) -> Elementwise:
    return Elementwise(
        name,
        lambda x: function(x) if x.dtype.kind == "f" else x,
        flat,
        takes=ALL,
        expression=lambda x: call(function.__name__, x) if x.dtype.kind == "f" else x,
    )


floor = _rounding("floor", np.floor)
ceil = _rounding("ceil", np.ceil)
trunc = _rounding("trunc", np.trunc)
round = _rounding("round", np.rint)
sign = Elementwise(
    "sign",
    np.sign,
    flat,
    takes=NUMBERS,
    expression=lambda x: select(scalar.isnan(x), x, (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)),
)
abs_ = Elementwise("abs", np.abs, lambda g, x: g * sign(x), takes=ALL)


def _share(g: Value, loses: Value, ties: Value) -> Value:
    return where(loses, 0, where(ties, 0.5 * g, g))


maximum = Elementwise(
    "maximum",
    np.maximum,
    lambda g, x, y: _share(g, x < y, equal(x, y)),
    lambda g, x, y: _share(g, y < x, equal(x, y)),
    takes=ALL,
)
minimum = Elementwise(
    "minimum",
    np.minimum,
    lambda g, x, y: _share(g, x > y, equal(x, y)),
    lambda g, x, y: _share(g, y > x, equal(x, y)),
    takes=ALL,
)
relu = Elementwise(
    "relu",
    lambda x: np.maximum(x, 0),
    lambda g, out: where(out <= 0, 0, g),
    takes=NUMBERS,
    expression=lambda x: select(x <= 0, 0, x),
)

# Arithmetic

add = Elementwise("add", np.add, lambda g: g, lambda g: g, takes=ALL)
subtract = Elementwise("subtract", np.subtract, lambda g: g, lambda g: -g, takes=NUMBERS)
negative = Elementwise("negative", np.negative, lambda g: -g, takes=NUMBERS)
multiply = Elementwise("multiply", np.multiply, lambda g, y: g * y, lambda g, x: g * x, takes=ALL)
divide = Elementwise("divide", np.divide, lambda g, y: g / y, lambda g, y, out: -g * (out / y))
square = Elementwise("square", np.square, lambda g, x: g * (2 * x), takes=NUMBERS, expression=lambda x: x * x)
reciprocal = Elementwise("reciprocal", np.reciprocal, lambda g, out: -g * out * out, expression=lambda x: 1 / x)
sqrt = Elementwise("sqrt", np.sqrt, lambda g, out: g / (2 * out))


def _divmod(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Python's `divmod`, and NumPy's where the divisor is zero."""
    by_zero = scalar.equal(y, 0)
    if x.dtype.kind == "f":
        rest = call("fmod", x, y)
        whole = call("rint", (x - rest) / y)
    else:
        by_minus_one = scalar.equal(y, -1) if x.dtype.kind == "i" else by_zero
        safe = select(by_zero | by_minus_one, 1, y)  # the processor traps on 1 // 0, and on the least integer // -1
        rest, whole = call("fmod", x, safe), select(by_minus_one, -x, x / safe)
    exact = scalar.equal(rest, 0)
    overshot = ~exact & ((rest < 0) ^ (y < 0))
    whole, rest = select(overshot, whole - 1, whole), select(overshot, rest + y, rest)
    if x.dtype.kind != "f":
        return select(by_zero, 0, whole), rest
    return select(by_zero, x / y, call("copysign", whole, x / y)), select(exact, call("copysign", 0, y), rest)


floor_divide = Elementwise(
    "floor_divide", np.floor_divide, flat, flat, takes=NUMBERS, expression=lambda x, y: _divmod(x, y)[0]
)
remainder = Elementwise(
    "remainder",
    np.remainder,
    lambda g: g,
    lambda g, x, y: -g * floor_divide(x, y),
    takes=NUMBERS,
    expression=lambda x, y: _divmod(x, y)[1],
)


def _pow_expression(x: Expr, y: Expr) -> Expr:
    exponent, one = y.number, scalar.literal(1, x.dtype)
    if exponent in (0, 1, 2, 3, 4):
        return {0: one, 1: x, 2: x * x, 3: x * x * x, 4: (x * x) * (x * x)}[int(exponent or 0)]
    if x.dtype.kind == "f":
        return call("sqrt", x) if exponent == 0.5 else 1 / x if exponent == -1 else call("pow", x, y)
    result = one
    for bit in range(8 * x.dtype.itemsize if exponent is None else int(exponent).bit_length()):
        result, x = select(scalar.equal(y >> bit & 1, 1), result * x, result), x * x
    return result


def _pow_by_base(g: Value, x: Value, y: Value) -> Value:
    if isinstance(y, Tracer) or not y.all():
        x = where(equal(y, 0) & equal(x, 0), 1, x)  # x**0 is flat at 0 too
    return g * (y * pow(x, y - 1))


def _pow_by_exponent(g: Value, x: Value, y: Value, out: Value) -> Value:
    return g * (out * log(where(equal(x, 0) & (y > 0), 1, x)))  # 0**y is flat for positive y


pow = Elementwise("pow", np.power, _pow_by_base, _pow_by_exponent, takes=NUMBERS, expression=_pow_expression)
pow.dtypes = frozenset(dtype for dtype in pow.dtypes if dtype.kind != "i")  # a signed exponent is checked first

# Exponentials and logarithms

exp = Elementwise("exp", np.exp, lambda g, out: g * out)
expm1 = Elementwise("expm1", np.expm1, lambda g, x: g * exp(x))
log = Elementwise("log", np.log, lambda g, x: g / x)
log1p = Elementwise("log1p", np.log1p, lambda g, x: g / (1 + x))
log2 = Elementwise("log2", np.log2, lambda g, x: g / (x * math.log(2)))
log10 = Elementwise("log10", np.log10, lambda g, x: g / x / math.log(10))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(x))
    result: np.ndarray = np.maximum(small, x >= 0) / (1 + small)
    return result


def _sigmoid_expression(x: Expr) -> Expr:
    small = call("exp", -abs(x))
    return select(x >= 0, 1, small) / (1 + small)


sigmoid = Elementwise("sigmoid", _sigmoid, lambda g, out: g * (out * (1 - out)), expression=_sigmoid_expression)

# Trigonometric and hyperbolic functions

sin: Elementwise = Elementwise("sin", np.sin, lambda g, x: g * cos(x))
cos: Elementwise = Elementwise("cos", np.cos, lambda g, x: -g * sin(x))
tan = Elementwise("tan", np.tan, lambda g, out: g * (1 + out * out))
asin = Elementwise("asin", np.arcsin, lambda g, x: g / sqrt((1 - x) * (1 + x)))
acos = Elementwise("acos", np.arccos, lambda g, x: -g / sqrt((1 - x) * (1 + x)))
atan = Elementwise("atan", np.arctan, lambda g, x: g / (1 + x * x))
sinh: Elementwise = Elementwise("sinh", np.sinh, lambda g, x: g * cosh(x))
cosh: Elementwise = Elementwise("cosh", np.cosh, lambda g, x: g * sinh(x))
tanh = Elementwise("tanh", np.tanh, lambda g, out: g * (1 - out * out))
