"""The elementwise ops. Each declaration is all that any transform or backend knows of the op."""

import math
from collections.abc import Callable

import numpy as np

from wengert.core.backend import LARGE
from wengert.core.dtypes import int32, real_of
from wengert.core.ir import scalar
from wengert.core.ir.scalar import Expr, call, select
from wengert.core.values import Tracer, Value
from wengert.ops.pointwise import (
    ALL,
    BITS,
    BOOLS,
    FLOATS,
    INTEGERS,
    NUMBERS,
    ORDERED,
    REALS,
    Elementwise,
    flat,
    imag,
    join,
    predicate,
    real,
    where,
)

# Identities. They differ in what they pass on to derivatives, and compile to nothing.

stop_gradient = Elementwise("stop_gradient", lambda x: x, takes=ALL, expression=lambda x: x)
positive = Elementwise("positive", lambda x: x, lambda g: g, takes=ALL, expression=lambda x: x)
# The value of y with the history of x: what a leaf holds after `assign`.
reassign = Elementwise("reassign", lambda x, y: y, lambda g: g, None, takes=ALL, expression=lambda x, y: y)

# Comparison and logic

equal = predicate("equal", np.equal, takes=ALL)
not_equal = predicate("not_equal", np.not_equal, takes=ALL)
less = predicate("less", np.less)
less_equal = predicate("less_equal", np.less_equal)
greater = predicate("greater", np.greater, lambda x, y: x > y)
greater_equal = predicate("greater_equal", np.greater_equal, lambda x, y: x >= y)
isnan = predicate("isnan", np.isnan, scalar.isnan, ALL)
isinf: Elementwise = predicate(
    "isinf",
    np.isinf,
    lambda x: scalar.equal(abs(x), math.inf) if x.dtype.kind == "f" else x < x,
    on_complex=lambda z: isinf(real(z)) | isinf(imag(z)),
)
isfinite: Elementwise = predicate(
    "isfinite",
    np.isfinite,
    lambda x: abs(x) < math.inf if x.dtype.kind == "f" else x <= x,
    on_complex=lambda z: isfinite(real(z)) & isfinite(imag(z)),
)
signbit = predicate("signbit", np.signbit, lambda x: call("copysign", 1, x) < 0, FLOATS)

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


def _rounding(name: str, function: np.ufunc, on_complex: Callable[[Value], Value] | None = None) -> Elementwise:
    return Elementwise(
        name,
        lambda x: function(x) if x.dtype.kind == "f" else x,
        flat,
        takes=ORDERED,
        expression=lambda x: call(function.__name__, x) if x.dtype.kind == "f" else x,
        on_complex=on_complex,
    )


floor = _rounding("floor", np.floor)
ceil = _rounding("ceil", np.ceil)
trunc = _rounding("trunc", np.trunc)
round: Elementwise = _rounding("round", np.rint, lambda z: join(round(real(z)), round(imag(z))))


def _modulus(z: Value) -> Value:
    return hypot(real(z), imag(z))


def _direction(z: Value) -> Value:
    size = _modulus(z)
    return where(equal(size, 0), 0, join(divide(real(z), size), divide(imag(z), size)))


sign = Elementwise(
    "sign",
    np.sign,
    flat,
    takes=REALS,
    expression=lambda x: select(scalar.isnan(x), x, (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)),
    on_complex=_direction,
)
abs_ = Elementwise("abs", np.abs, lambda g, x: g * sign(x), takes=ORDERED, on_complex=_modulus)
copysign: Elementwise = Elementwise(
    "copysign", np.copysign, lambda g, x, y: g * (sign(x) * copysign(1, y)), flat, takes=FLOATS
)
nextafter = Elementwise("nextafter", np.nextafter, lambda g: g, flat, takes=FLOATS)


def _share(g: Value, loses: Value, ties: Value) -> Value:
    return where(loses, 0, where(ties, 0.5 * g, g))


maximum = Elementwise(
    "maximum",
    np.maximum,
    lambda g, x, y: _share(g, x < y, equal(x, y)),
    lambda g, x, y: _share(g, y < x, equal(x, y)),
    takes=ORDERED,
)
minimum = Elementwise(
    "minimum",
    np.minimum,
    lambda g, x, y: _share(g, x > y, equal(x, y)),
    lambda g, x, y: _share(g, y > x, equal(x, y)),
    takes=ORDERED,
)
relu = Elementwise(
    "relu",
    lambda x: np.maximum(x, 0),
    lambda g, out: where(out <= 0, 0, g),
    takes=REALS,
    expression=lambda x: select(x <= 0, 0, x),
)

# Arithmetic

add = Elementwise("add", np.add, lambda g: g, lambda g: g, takes=ALL)
subtract = Elementwise("subtract", np.subtract, lambda g: g, lambda g: -g, takes=NUMBERS)
negative = Elementwise("negative", np.negative, lambda g: -g, takes=NUMBERS)
multiply = Elementwise("multiply", np.multiply, lambda g, y: g * y, lambda g, x: g * x, takes=ALL)
divide = Elementwise("divide", np.divide, lambda g, y: g / y, lambda g, y, out: -g * (out / y))
square = Elementwise("square", np.square, lambda g, x: g * (2 * x), takes=NUMBERS, expression=lambda x: x * x)
reciprocal = Elementwise("reciprocal", lambda x: 1 / x, lambda g, out: -g * out * out, expression=lambda x: 1 / x)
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
    return select(by_zero | scalar.equal(abs(x), math.inf), x / y, call("copysign", whole, x / y)), select(
        exact, call("copysign", 0, y), rest
    )


def _floor_divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """An infinity stays one, as the Array API standard has it. NumPy gives NaN."""
    whole: np.ndarray = np.floor_divide(x, y)
    return np.where(np.isinf(x), x / y, whole) if x.dtype.kind == "f" and np.isinf(x).any() else whole


floor_divide = Elementwise(
    "floor_divide", _floor_divide, flat, flat, takes=REALS, expression=lambda x, y: _divmod(x, y)[0]
)
remainder = Elementwise(
    "remainder",
    np.remainder,
    lambda g: g,
    lambda g, x, y: -g * floor_divide(x, y),
    takes=REALS,
    expression=lambda x, y: _divmod(x, y)[1],
)


def _pow(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """NumPy takes a root for a repeated exponent of 0.5, which differs from C's `pow` at -0.0 and -inf."""
    if (y.item() == 0.5 if y.size == 1 else 0.5 in y) and x.dtype.kind == "f" and np.signbit(x).any():
        x = np.where((y == 0.5) & ((x == 0) | np.isinf(x)), abs(x), x)
    power: np.ndarray = np.power(x, y)
    return power


def _by_squaring(x: Expr, exponent: Expr, bits: int) -> Expr:
    result = scalar.literal(1, x.dtype)
    for bit in range(bits):
        result, x = select(scalar.equal(exponent >> bit & 1, 1), result * x, result), x * x
    return result


def _complex_pow(z: Expr, w: Expr) -> Expr:
    """NumPy's cases. C's `cpow` takes a logarithm even for a small whole exponent, so that `1j**2` would not be -1."""
    part = w.cast(real_of(w.dtype))
    count = select(abs(part) < 100, part, 0).cast(int32)
    whole = _by_squaring(z, abs(count), 7)
    for n, power in enumerate([z, z * z, z * (z * z)], 1):
        whole = select(scalar.equal(count, n), power, whole)
    general = select(count < 0, 1 / whole, whole)
    if w.number not in range(-99, 100):  # a known whole exponent needs no `cpow`, which WebGPU lacks
        general = select(scalar.equal(w, count.cast(w.dtype)), general, call("pow", z, w))
    of_zero = select(part > 0, scalar.literal(0, z.dtype), complex(math.nan, math.nan))
    return select(scalar.equal(z, 0) & ~scalar.equal(w, 0), of_zero, general)


def _pow_expression(x: Expr, y: Expr) -> Expr:
    exponent, one = y.number, scalar.literal(1, x.dtype)
    for n, power in enumerate([one, x, x * x, x * x * x]):
        if exponent == n:
            return power
    if x.dtype.kind == "c":
        return _complex_pow(x, y)
    if x.dtype.kind != "f":
        return _by_squaring(x, y, exponent.bit_length() if isinstance(exponent, int) else 8 * x.dtype.itemsize)
    if exponent == 0.5:
        return select(scalar.equal(x, -math.inf), math.inf, abs(call("sqrt", x)))
    general = select(scalar.equal(y, 0), one, call("pow", x, y))
    return (x * x) * (x * x) if exponent == 4 else 1 / x if exponent == -1 else general


def _pow_by_base(g: Value, x: Value, y: Value) -> Value:
    if isinstance(y, Tracer) or not y.all():
        x = where(equal(y, 0) & equal(x, 0), 1, x)  # x**0 is flat at 0 too
    return g * (y * pow(x, y - 1))


def _pow_by_exponent(g: Value, x: Value, y: Value, out: Value) -> Value:
    return g * (out * log(where(equal(x, 0) & (real(y) > 0), 1, x)))  # 0**y is flat for positive y


pow = Elementwise("pow", _pow, _pow_by_base, _pow_by_exponent, takes=NUMBERS, expression=_pow_expression)
pow.large = reciprocal.large = LARGE  # each is one pass in NumPy
pow.dtypes = frozenset(dtype for dtype in pow.dtypes if dtype.kind != "i")  # a signed exponent is checked first

# Exponentials and logarithms

exp = Elementwise("exp", np.exp, lambda g, out: g * out)


def _complex_expm1(z: Value) -> Value:
    x, y = real(z), imag(z)
    near = join(subtract(multiply(expm1(x), cos(y)), multiply(2, square(sin(divide(y, 2))))), multiply(exp(x), sin(y)))
    return where((abs_(x) < 1) & isfinite(y), near, subtract(exp(z), 1))


def _complex_log1p(z: Value) -> Value:
    x, y = real(z), imag(z)
    near = divide(log1p(add(multiply(x, add(x, 2)), square(y))), 2)
    return where((abs_(x) < 0.5) & (abs_(y) < 0.5), join(near, atan2(y, add(x, 1))), log(join(add(x, 1), y)))


expm1 = Elementwise("expm1", np.expm1, lambda g, x: g * exp(x), takes=FLOATS, on_complex=_complex_expm1)
log = Elementwise("log", np.log, lambda g, x: g / x)
log1p = Elementwise("log1p", np.log1p, lambda g, x: g / (1 + x), takes=FLOATS, on_complex=_complex_log1p)
log2 = Elementwise("log2", np.log2, lambda g, x: g / (x * math.log(2)))
log10 = Elementwise("log10", np.log10, lambda g, x: g / x / math.log(10))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(x))
    result: np.ndarray = np.maximum(small, x >= 0) / (1 + small)
    return result


def _sigmoid_expression(x: Expr) -> Expr:
    small = call("exp", -abs(x))
    return select(x >= 0, 1, small) / (1 + small)


sigmoid = Elementwise(
    "sigmoid", _sigmoid, lambda g, out: g * (out * (1 - out)), takes=FLOATS, expression=_sigmoid_expression
)


def _logaddexp_expression(x: Expr, y: Expr) -> Expr:
    gap = select(scalar.equal(x, y), 0, abs(x - y))  # of two equal infinities too
    return call("maximum", x, y) + call("log1p", call("exp", -gap))


def _weight(x: Value, y: Value) -> Value:
    """The share of `exp(x)` in `exp(x) + exp(y)`."""
    return sigmoid(where(equal(x, y) & isinf(x), 0, x - y))


logaddexp = Elementwise(
    "logaddexp",
    np.logaddexp,
    lambda g, x, y: g * _weight(x, y),
    lambda g, x, y: g * _weight(y, x),
    takes=FLOATS,
    expression=_logaddexp_expression,
)

# Trigonometric and hyperbolic functions


def _one_less_square(x: Value) -> Value:
    """In the form in which neither it nor its derivative cancels."""
    return where(abs_(real(x)) < 0.5, 1 - x * x, (1 - x) * (1 + x))


sin: Elementwise = Elementwise("sin", np.sin, lambda g, x: g * cos(x))
cos: Elementwise = Elementwise("cos", np.cos, lambda g, x: -g * sin(x))
tan = Elementwise("tan", np.tan, lambda g, out: g * (1 + out * out))
asin = Elementwise("asin", np.arcsin, lambda g, x: g / sqrt(_one_less_square(x)))
acos = Elementwise("acos", np.arccos, lambda g, x: -g / sqrt(_one_less_square(x)))
atan = Elementwise("atan", np.arctan, lambda g, x: g / (1 + x * x))
sinh: Elementwise = Elementwise("sinh", np.sinh, lambda g, x: g * cosh(x))
cosh: Elementwise = Elementwise("cosh", np.cosh, lambda g, x: g * sinh(x))
tanh = Elementwise("tanh", np.tanh, lambda g, out: g * (1 - out * out))


# x / y for a side and the length that it is part of. At the origin that is 0, and has no derivative of its own.
cosine: Elementwise = Elementwise(
    "cosine",
    lambda x, y: np.where(y == 0, 0, x / y),
    lambda g, y: g / y,
    lambda g, y, out: -g * (out / y),
    takes=FLOATS,
    expression=lambda x, y: select(scalar.equal(y, 0), 0, x / y),
)
hypot = Elementwise(
    "hypot", np.hypot, lambda g, x, out: g * cosine(x, out), lambda g, y, out: g * cosine(y, out), takes=FLOATS
)
# Dividing twice by the radius keeps its square from under- and overflowing.
atan2 = Elementwise(
    "atan2",
    np.arctan2,
    lambda g, x, y: g * (y / (radius := hypot(x, y)) / radius),
    lambda g, x, y: -g * (x / (radius := hypot(x, y)) / radius),
    takes=FLOATS,
)
asinh = Elementwise("asinh", np.arcsinh, lambda g, x: g / (sqrt(1 + x * x) if x.dtype.kind == "c" else hypot(x, 1)))
acosh = Elementwise("acosh", np.arccosh, lambda g, x: g / (sqrt(x - 1) * sqrt(x + 1)))
atanh = Elementwise("atanh", np.arctanh, lambda g, x: g / _one_less_square(x))
