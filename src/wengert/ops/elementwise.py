"""The elementwise ops. Each is declared once, with everything that the transforms and backends need to know.

A declaration gives the op's name, its NumPy function, and one derivative rule for each operand. A rule returns `g`, a
tangent or cotangent, times the partial derivative. Its other parameters name the values that it needs: the operands `x`
and `y`, and the result `out`. `Elementwise` describes the keyword arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from wengert.core.dtypes import int32, real_of
from wengert.core.eager_kernels import MIN_KERNEL_SIZE
from wengert.core.ir import scalar
from wengert.core.ir.scalar import Expr, call, select
from wengert.core.shapes import is_small_part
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
    imag,
    make_complex,
    predicate,
    real,
    where,
    zero_partial,
)

# Identities, which differ only in their derivatives. The compiler removes them.


def snapshot(x: np.ndarray) -> np.ndarray:
    """Return `x`, copied if it is a small view. The view would keep its base from being freed or written in place."""
    base = x.base
    return x.copy(order="K") if type(base) is np.ndarray and is_small_part(x.nbytes, base.nbytes) else x


stop_gradient = Elementwise("stop_gradient", snapshot, input_kinds=ALL, expression=lambda x: x)
positive = Elementwise("positive", snapshot, lambda g: g, input_kinds=ALL, expression=lambda x: x)
# `reassign(x, y)` has the value of `y` but the derivative of `x`. `Tensor.assign` uses it on a leaf.
reassign = Elementwise("reassign", lambda x, y: y, lambda g: g, None, input_kinds=ALL, expression=lambda x, y: y)

# Comparison and logic

equal = predicate("equal", np.equal, input_kinds=ALL)
not_equal = predicate("not_equal", np.not_equal, input_kinds=ALL)
less = predicate("less", np.less)
less_equal = predicate("less_equal", np.less_equal)
greater = predicate("greater", np.greater, lambda x, y: x > y)
greater_equal = predicate("greater_equal", np.greater_equal, lambda x, y: x >= y)
isnan = predicate("isnan", np.isnan, scalar.isnan, ALL)
isinf: Elementwise = predicate(
    "isinf",
    np.isinf,
    lambda x: scalar.equal(abs(x), math.inf) if x.dtype.kind == "f" else x < x,  # never true for integers
    on_complex=lambda z: isinf(real(z)) | isinf(imag(z)),
)
isfinite: Elementwise = predicate(
    "isfinite",
    np.isfinite,
    lambda x: abs(x) < math.inf if x.dtype.kind == "f" else x <= x,  # always true for integers
    on_complex=lambda z: isfinite(real(z)) & isfinite(imag(z)),
)
signbit = predicate("signbit", np.signbit, lambda x: call("copysign", 1, x) < 0, FLOATS)

logical_and = Elementwise("logical_and", np.logical_and, input_kinds=BOOLS, expression=lambda x, y: x & y)
logical_or = Elementwise("logical_or", np.logical_or, input_kinds=BOOLS, expression=lambda x, y: x | y)
logical_xor = Elementwise("logical_xor", np.logical_xor, input_kinds=BOOLS, expression=lambda x, y: x ^ y)
logical_not = Elementwise("logical_not", np.logical_not, input_kinds=BOOLS, expression=lambda x: ~x)
bitwise_and = Elementwise("bitwise_and", np.bitwise_and, input_kinds=BITS)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, input_kinds=BITS)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, input_kinds=BITS)
bitwise_invert = Elementwise("bitwise_invert", np.invert, input_kinds=BITS)


def _shift_expression(left: bool) -> Callable[[Expr, Expr], Expr]:
    """Return the expression of a bit shift. As in NumPy, a count that is out of range shifts all bits out."""

    def expression(x: Expr, y: Expr) -> Expr:
        max_count = 8 * x.dtype.itemsize - 1
        in_range = (y >= 0) & (y <= max_count)
        count = select(in_range, y, max_count)
        if not left and x.dtype.kind == "i":
            return x >> count
        return select(in_range, x << count if left else x >> count, 0)

    return expression


bitwise_left_shift = Elementwise(
    "bitwise_left_shift", np.left_shift, input_kinds=INTEGERS, expression=_shift_expression(left=True)
)
bitwise_right_shift = Elementwise(
    "bitwise_right_shift", np.right_shift, input_kinds=INTEGERS, expression=_shift_expression(left=False)
)

# Piecewise functions. At a kink, the derivative is the subgradient of least norm.


def _rounding_op(name: str, function: np.ufunc, on_complex: Callable[[Value], Value] | None = None) -> Elementwise:
    return Elementwise(
        name,
        lambda x: function(x) if x.dtype.kind == "f" else x,
        zero_partial,
        input_kinds=ORDERED,
        expression=lambda x: call(function.__name__, x) if x.dtype.kind == "f" else x,
        on_complex=on_complex,
    )


floor = _rounding_op("floor", np.floor)
ceil = _rounding_op("ceil", np.ceil)
trunc = _rounding_op("trunc", np.trunc)
round: Elementwise = _rounding_op("round", np.rint, lambda z: make_complex(round(real(z)), round(imag(z))))


def _modulus(z: Value) -> Value:
    return hypot(real(z), imag(z))


def _complex_sign(z: Value) -> Value:
    size = _modulus(z)
    return where(equal(size, 0), 0, make_complex(divide(real(z), size), divide(imag(z), size)))


sign = Elementwise(
    "sign",
    np.sign,
    zero_partial,
    input_kinds=REALS,
    expression=lambda x: select(scalar.isnan(x), x, (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)),
    on_complex=_complex_sign,
)
abs_ = Elementwise("abs", np.abs, lambda g, x: g * sign(x), input_kinds=ORDERED, on_complex=_modulus)
copysign: Elementwise = Elementwise(
    "copysign", np.copysign, lambda g, x, y: g * (sign(x) * copysign(1, y)), zero_partial, input_kinds=FLOATS
)
nextafter = Elementwise("nextafter", np.nextafter, lambda g: g, zero_partial, input_kinds=FLOATS)


def _extremum_partial(g: Value, loses: Value, ties: Value) -> Value:
    """Return the derivative rule of `maximum` or `minimum` for one operand. Tied operands each get half of `g`."""
    return where(loses, 0, where(ties, 0.5 * g, g))


maximum = Elementwise(
    "maximum",
    np.maximum,
    lambda g, x, y: _extremum_partial(g, x < y, equal(x, y)),
    lambda g, x, y: _extremum_partial(g, y < x, equal(x, y)),
    input_kinds=ORDERED,
)
minimum = Elementwise(
    "minimum",
    np.minimum,
    lambda g, x, y: _extremum_partial(g, x > y, equal(x, y)),
    lambda g, x, y: _extremum_partial(g, y > x, equal(x, y)),
    input_kinds=ORDERED,
)
relu = Elementwise(
    "relu",
    lambda x: np.maximum(x, 0),
    lambda g, out: where(out <= 0, 0, g),
    input_kinds=REALS,
    expression=lambda x: select(x <= 0, 0, x),
)

# Arithmetic

add = Elementwise("add", np.add, lambda g: g, lambda g: g, input_kinds=ALL)
subtract = Elementwise("subtract", np.subtract, lambda g: g, lambda g: -g, input_kinds=NUMBERS)
negative = Elementwise("negative", np.negative, lambda g: -g, input_kinds=NUMBERS)
multiply = Elementwise("multiply", np.multiply, lambda g, y: g * y, lambda g, x: g * x, input_kinds=ALL)
divide = Elementwise("divide", np.divide, lambda g, y: g / y, lambda g, y, out: -g * (out / y))
square = Elementwise("square", np.square, lambda g, x: g * (2 * x), input_kinds=NUMBERS, expression=lambda x: x * x)
reciprocal = Elementwise("reciprocal", lambda x: 1 / x, lambda g, out: -g * out * out, expression=lambda x: 1 / x)
sqrt = Elementwise("sqrt", np.sqrt, lambda g, out: g / (2 * out))


def _divmod(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Return the quotient and remainder of Python's `divmod`, with NumPy's results for a divisor of zero."""
    by_zero = scalar.equal(y, 0)
    if x.dtype.kind == "f":
        modulo = call("fmod", x, y)
        quotient = call("rint", (x - modulo) / y)
    else:
        by_minus_one = scalar.equal(y, -1) if x.dtype.kind == "i" else by_zero
        # The processor traps on division by 0, and on the most negative integer divided by -1.
        safe_divisor = select(by_zero | by_minus_one, 1, y)
        modulo = call("fmod", x, safe_divisor)
        quotient = select(by_minus_one, -x, x / safe_divisor)
    is_exact = scalar.equal(modulo, 0)
    # So far the quotient is truncated toward zero, as in C. Python rounds it down.
    needs_floor = ~is_exact & ((modulo < 0) ^ (y < 0))
    quotient = select(needs_floor, quotient - 1, quotient)
    modulo = select(needs_floor, modulo + y, modulo)
    if x.dtype.kind != "f":
        return select(by_zero, 0, quotient), modulo
    quotient = select(by_zero | scalar.equal(abs(x), math.inf), x / y, call("copysign", quotient, x / y))
    return quotient, select(is_exact, call("copysign", 0, y), modulo)


def _floor_divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return `x // y`. An infinite `x` gives infinity, as the Array API standard requires, where NumPy gives NaN."""
    quotient: np.ndarray = np.floor_divide(x, y)
    return np.where(np.isinf(x), x / y, quotient) if x.dtype.kind == "f" and np.isinf(x).any() else quotient


floor_divide = Elementwise(
    "floor_divide",
    _floor_divide,
    zero_partial,
    zero_partial,
    input_kinds=REALS,
    expression=lambda x, y: _divmod(x, y)[0],
)
remainder = Elementwise(
    "remainder",
    np.remainder,
    lambda g: g,
    lambda g, x, y: -g * floor_divide(x, y),
    input_kinds=REALS,
    expression=lambda x, y: _divmod(x, y)[1],
)


def _pow(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return `x ** y` as C does. For a scalar exponent of 0.5 NumPy uses `sqrt`, which differs at -0.0 and -inf."""
    has_square_root = y.item() == 0.5 if y.size == 1 else 0.5 in y
    if has_square_root and x.dtype.kind == "f" and np.signbit(x).any():
        x = np.where((y == 0.5) & ((x == 0) | np.isinf(x)), abs(x), x)
    power: np.ndarray = np.power(x, y)
    return power


def _pow_by_squaring(x: Expr, exponent: Expr, bits: int) -> Expr:
    """Return `x ** exponent` for a non-negative integer exponent of at most `bits` bits."""
    result = scalar.literal(1, x.dtype)
    for bit in range(bits):
        result = select(scalar.equal(exponent >> bit & 1, 1), result * x, result)
        x = x * x
    return result


def _complex_pow(z: Expr, w: Expr) -> Expr:
    """Return `z ** w` with NumPy's special cases, which multiply out integer exponents below 100.

    C's `cpow` takes a logarithm even for those, so `1j ** 2` would not be exactly -1.
    """
    real_exponent = w.cast(real_of(w.dtype))
    int_exponent = select(abs(real_exponent) < 100, real_exponent, 0).cast(int32)
    int_power = _pow_by_squaring(z, abs(int_exponent), bits=7)  # 7 bits hold any exponent below 100
    for n, power in enumerate([z, z * z, z * (z * z)], 1):
        int_power = select(scalar.equal(int_exponent, n), power, int_power)
    general = select(int_exponent < 0, 1 / int_power, int_power)
    if w.number not in range(-99, 100):  # a small constant integer exponent needs no `cpow`, which WebGPU lacks
        general = select(scalar.equal(w, int_exponent.cast(w.dtype)), general, call("pow", z, w))
    power_of_zero = select(real_exponent > 0, scalar.literal(0, z.dtype), complex(math.nan, math.nan))
    return select(scalar.equal(z, 0) & ~scalar.equal(w, 0), power_of_zero, general)


def _pow_expression(x: Expr, y: Expr) -> Expr:
    exponent = y.number  # None unless the exponent is a constant
    one = scalar.literal(1, x.dtype)
    for n, power in enumerate([one, x, x * x, x * x * x]):
        if exponent == n:
            return power
    if x.dtype.kind == "c":
        return _complex_pow(x, y)
    if x.dtype.kind != "f":
        return _pow_by_squaring(x, y, exponent.bit_length() if isinstance(exponent, int) else 8 * x.dtype.itemsize)
    if exponent == 0.5:
        return select(scalar.equal(x, -math.inf), math.inf, abs(call("sqrt", x)))
    if exponent == 4:
        return (x * x) * (x * x)
    if exponent == -1:
        return 1 / x
    return select(scalar.equal(y, 0), one, call("pow", x, y))


def _pow_base_partial(g: Value, x: Value, y: Value) -> Value:
    if not isinstance(y, Tracer) and not y.ndim and y.item() == 2:
        return g * (y * x)
    if isinstance(y, Tracer) or not y.all():
        x = where(equal(y, 0) & equal(x, 0), 1, x)  # the derivative of x**0 is 0 even at x = 0, not 0 * inf
    return g * (y * pow(x, y - 1))


def _pow_exponent_partial(g: Value, x: Value, y: Value, out: Value) -> Value:
    # For positive y, the derivative of 0**y is 0, not 0 * log(0).
    return g * (out * log(where(equal(x, 0) & (real(y) > 0), 1, x)))


pow = Elementwise(
    "pow", _pow, _pow_base_partial, _pow_exponent_partial, input_kinds=NUMBERS, expression=_pow_expression
)
# NumPy computes these two ops in a single pass, so they get the same size threshold for kernels as a ufunc.
pow.min_kernel_size = reciprocal.min_kernel_size = MIN_KERNEL_SIZE
# Signed integers are kept off the fast path, so that a negative exponent is checked for first.
pow.fast_path_dtypes = frozenset(dtype for dtype in pow.fast_path_dtypes if dtype.kind != "i")

# Exponentials and logarithms

exp = Elementwise("exp", np.exp, lambda g, out: g * out)


def _complex_expm1(z: Value) -> Value:
    """Return `exp(z) - 1`, in a form that avoids cancellation near 0."""
    x, y = real(z), imag(z)
    real_part = subtract(multiply(expm1(x), cos(y)), multiply(2, square(sin(divide(y, 2)))))
    # Adding 0 turns -0 into +0, which the Array API standard asks for.
    near_zero = make_complex(add(real_part, 0), multiply(exp(x), sin(y)))
    return where((abs_(x) < 1) & isfinite(y), near_zero, subtract(exp(z), 1))


def _complex_log1p(z: Value) -> Value:
    """Return `log(1 + z)`, in a form that does not round a small `z` away by adding 1 to it."""
    x, y = real(z), imag(z)
    log_modulus = divide(log1p(add(multiply(x, add(x, 2)), square(y))), 2)
    return where(
        (abs_(x) < 0.5) & (abs_(y) < 0.5),
        make_complex(log_modulus, atan2(y, add(x, 1))),
        log(make_complex(add(x, 1), y)),
    )


expm1 = Elementwise("expm1", np.expm1, lambda g, x: g * exp(x), input_kinds=FLOATS, on_complex=_complex_expm1)
log = Elementwise("log", np.log, lambda g, x: g / x)
log1p = Elementwise("log1p", np.log1p, lambda g, x: g / (1 + x), input_kinds=FLOATS, on_complex=_complex_log1p)
log2 = Elementwise("log2", np.log2, lambda g, x: g / (x * math.log(2)))
log10 = Elementwise("log10", np.log10, lambda g, x: g / x / math.log(10))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    """Return `1 / (1 + exp(-x))`, exponentiating only non-positive numbers so that nothing overflows."""
    small = np.exp(-np.abs(x))
    result: np.ndarray = np.maximum(small, x >= 0) / (1 + small)
    return result


def _sigmoid_expression(x: Expr) -> Expr:
    small = call("exp", -abs(x))
    return select(x >= 0, 1, small) / (1 + small)


sigmoid = Elementwise(
    "sigmoid", _sigmoid, lambda g, out: g * (out * (1 - out)), input_kinds=FLOATS, expression=_sigmoid_expression
)


def _logaddexp_expression(x: Expr, y: Expr) -> Expr:
    gap = select(scalar.equal(x, y), 0, abs(x - y))  # for two equal infinities, x - y would be NaN
    return call("maximum", x, y) + call("log1p", call("exp", -gap))


def _softmax_weight(x: Value, y: Value) -> Value:
    """Return `exp(x) / (exp(x) + exp(y))`, which is 0.5 for two equal infinities."""
    return sigmoid(where(equal(x, y) & isinf(x), 0, x - y))


logaddexp = Elementwise(
    "logaddexp",
    np.logaddexp,
    lambda g, x, y: g * _softmax_weight(x, y),
    lambda g, x, y: g * _softmax_weight(y, x),
    input_kinds=FLOATS,
    expression=_logaddexp_expression,
)

# Trigonometric and hyperbolic functions


def _one_minus_square(x: Value) -> Value:
    """Return `1 - x**2`. The factored form avoids cancellation near 1, but its derivative cancels near 0."""
    return where(abs_(real(x)) < 0.5, 1 - x * x, (1 - x) * (1 + x))


sin: Elementwise = Elementwise("sin", np.sin, lambda g, x: g * cos(x))
cos: Elementwise = Elementwise("cos", np.cos, lambda g, x: -g * sin(x))
tan = Elementwise("tan", np.tan, lambda g, out: g * (1 + out * out))
asin = Elementwise("asin", np.arcsin, lambda g, x: g / sqrt(_one_minus_square(x)))
acos = Elementwise("acos", np.arccos, lambda g, x: -g / sqrt(_one_minus_square(x)))
atan = Elementwise("atan", np.arctan, lambda g, x: g / (1 + x * x))
sinh: Elementwise = Elementwise("sinh", np.sinh, lambda g, x: g * cosh(x))
cosh: Elementwise = Elementwise("cosh", np.cosh, lambda g, x: g * sinh(x))
tanh = Elementwise("tanh", np.tanh, lambda g, out: g * (1 - out * out))


# The direction cosine `x / y`, for a component `x` of a vector of length `y`. This is the derivative of a norm. For
# the zero vector it is 0, the subgradient of least norm, and its own derivative does not exist there.
direction_cosine: Elementwise = Elementwise(
    "direction_cosine",
    lambda x, y: np.where(y == 0, 0, x / y),
    lambda g, y: g / y,
    lambda g, y, out: -g * (out / y),
    input_kinds=FLOATS,
    expression=lambda x, y: select(scalar.equal(y, 0), 0, x / y),
)
hypot = Elementwise(
    "hypot",
    np.hypot,
    lambda g, x, out: g * direction_cosine(x, out),
    lambda g, y, out: g * direction_cosine(y, out),
    input_kinds=FLOATS,
)


def _over_squared_radius(numerator: Value, x: Value, y: Value) -> Value:
    """Return `numerator / (x**2 + y**2)`, dividing twice by the radius because its square may underflow or overflow."""
    radius = hypot(x, y)
    return numerator / radius / radius


atan2 = Elementwise(
    "atan2",
    np.arctan2,
    lambda g, x, y: g * _over_squared_radius(y, x, y),
    lambda g, x, y: -g * _over_squared_radius(x, x, y),
    input_kinds=FLOATS,
)
asinh = Elementwise("asinh", np.arcsinh, lambda g, x: g / (sqrt(1 + x * x) if x.dtype.kind == "c" else hypot(x, 1)))
acosh = Elementwise("acosh", np.arccosh, lambda g, x: g / (sqrt(x - 1) * sqrt(x + 1)))
atanh = Elementwise("atanh", np.arctanh, lambda g, x: g / _one_minus_square(x))
