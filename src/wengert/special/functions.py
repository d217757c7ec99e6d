"""The public special functions, which convert their arguments and apply the ops."""

from __future__ import annotations

import math

import numpy as np

from wengert.arrays.precision import computes_half_in_float32
from wengert.core.op import no_fp_warnings
from wengert.core.shapes import as_int, broadcast_shapes, checked_shape
from wengert.core.values import Value
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Sum, broadcast
from wengert.ops.pointwise import where
from wengert.ops.shaping import reshape
from wengert.ops.special import bessel, beta, error_function, gamma as gamma_ops, logarithms
from wengert.special import incomplete
from wengert.tensors.operands import ArrayLike, promote_to_values, to_value
from wengert.tensors.reading import static_values
from wengert.tensors.tensor import Tensor, binary, unary, wrap


def _to_floats(caller: str, *operands: ArrayLike) -> list[Value]:
    """Return `operands` as values of their common float dtype, and check that their shapes broadcast."""
    values = promote_to_values(caller, operands, inexact=True)
    if values[0].dtype.kind == "c":
        raise TypeError(f"{caller}: dtype {values[0].dtype} is not supported, only floats are")
    broadcast_shapes(caller, *[x.shape for x in values])
    return values


def erf(x: ArrayLike, /) -> Tensor:
    """Return the error function of each element."""
    return unary(error_function.erf, x)


def erfc(x: ArrayLike, /) -> Tensor:
    """Return the complementary error function `1 - erf(x)`, computed so that it is accurate for large `x`."""
    return unary(error_function.erfc, x)


def erfinv(x: ArrayLike, /) -> Tensor:
    """Return the inverse of `erf`. It is infinite at -1 and 1, and NaN beyond them."""
    return unary(error_function.erfinv, x)


def erfcx(x: ArrayLike, /) -> Tensor:
    """Return `exp(x**2) * erfc(x)`, which does not underflow for large `x`."""
    return unary(error_function.erfcx, x)


def ndtr(x: ArrayLike, /) -> Tensor:
    """Return the standard normal cumulative distribution function."""
    return unary(error_function.ndtr, x)


def ndtri(x: ArrayLike, /) -> Tensor:
    """Return the inverse of `ndtr`. It is infinite at 0 and 1, and NaN beyond them."""
    return unary(error_function.ndtri, x)


def gamma(x: ArrayLike, /) -> Tensor:
    """Return the gamma function. It is infinite at 0, with the sign of the zero, and NaN at negative integers."""
    return unary(gamma_ops.gamma, x)


def gammaln(x: ArrayLike, /) -> Tensor:
    """Return the logarithm of the absolute value of the gamma function. This is `lgamma` in PyTorch."""
    return unary(gamma_ops.gammaln, x)


def digamma(x: ArrayLike, /) -> Tensor:
    """Return the digamma function, which is the derivative of `gammaln`."""
    return unary(gamma_ops.polygamma(0), x)


@computes_half_in_float32
def _polygamma(x: ArrayLike, *, orders: np.ndarray) -> Tensor:
    (value,) = _to_floats("polygamma", x)
    shape = broadcast_shapes("polygamma", orders.shape, value.shape)
    first, *others = np.unique(orders).tolist() or [0]
    result = gamma_ops.polygamma(first)(value)
    for order in others:
        result = where(orders == order, gamma_ops.polygamma(order)(value), result)
    return wrap(broadcast(result, shape))


def polygamma(n: ArrayLike, x: ArrayLike) -> Tensor:
    """Return the `n`th derivative of `digamma` at `x`.

    Args:
        n: An integer from 0 to 150, or an array of them. It cannot be batched by `vmap`, nor be an array that `jit`
            traces.
        x: The argument, which broadcasts with `n`.
    """
    orders = static_values(wrap(to_value(n, "polygamma")), "polygamma", "pass n as a Python integer or a list")
    if orders.dtype.kind == "c" or not np.isin(orders, range(gamma_ops.MAX_POLYGAMMA_ORDER + 1)).all():
        raise ValueError(f"polygamma: n must be an integer from 0 to {gamma_ops.MAX_POLYGAMMA_ORDER}, not {orders}")
    return _polygamma(x, orders=orders.astype(int))


@computes_half_in_float32
def _multigammaln(a: ArrayLike, *, d: int) -> Tensor:
    (value,) = _to_floats("multigammaln", a)
    checked_shape((*value.shape, d), "multigammaln")  # Each element has `d` terms.
    terms = gamma_ops.gammaln(reshape(value, (*value.shape, 1)) - np.arange(d, dtype=value.dtype) / 2)
    total = ew.add(Sum((value.ndim,))(terms), d * (d - 1) / 4 * math.log(math.pi))
    return wrap(where(value > (d - 1) / 2, total, math.nan))


def multigammaln(a: ArrayLike, d: int) -> Tensor:
    """Return the logarithm of the multivariate gamma function of dimension `d`.

    The result is NaN where `a <= (d - 1) / 2`, for which SciPy raises an error.
    """
    dimension = as_int(d, "multigammaln", "d")
    if dimension < 0:
        raise ValueError(f"multigammaln: the dimension d must not be negative, but is {dimension}")
    return _multigammaln(a, d=dimension)


@computes_half_in_float32
def betaln(a: ArrayLike, b: ArrayLike, /) -> Tensor:
    """Return `gammaln(a) + gammaln(b) - gammaln(a + b)`, computed so that it is accurate for large arguments."""
    return wrap(no_fp_warnings().run(beta.betaln, *_to_floats("betaln", a, b)))


@computes_half_in_float32
def gammainc(a: ArrayLike, x: ArrayLike, /) -> Tensor:
    """Return the regularized lower incomplete gamma function, the distribution function of the gamma distribution.

    It is NaN if an argument is negative, and it is differentiable with respect to both.

    >>> print(f"{wg.grad(wg.special.gammainc)(2.0, 1.0):.4f}")
    -0.2762
    """
    return wrap(incomplete.gammainc(*_to_floats("gammainc", a, x)))


@computes_half_in_float32
def gammaincc(a: ArrayLike, x: ArrayLike, /) -> Tensor:
    """Return `1 - gammainc(a, x)`, computed so that it is accurate for large `x`."""
    return wrap(incomplete.gammaincc(*_to_floats("gammaincc", a, x)))


@computes_half_in_float32
def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike, /) -> Tensor:
    """Return the regularized incomplete beta function, the distribution function of the beta distribution.

    It is NaN if `a` or `b` is negative or `x` is outside [0, 1], and it is differentiable with respect to all three.
    """
    return wrap(incomplete.betainc(*_to_floats("betainc", a, b, x)))


def expit(x: ArrayLike, /) -> Tensor:
    """Return the sigmoid `1 / (1 + exp(-x))`."""
    return unary(logarithms.expit, x)


def log_expit(x: ArrayLike, /) -> Tensor:
    """Return `log(expit(x))`, which is accurate in both tails."""
    return unary(logarithms.log_expit, x)


def logit(x: ArrayLike, /) -> Tensor:
    """Return `log(x / (1 - x))`, the inverse of the sigmoid. It is infinite at 0 and 1, and NaN beyond them."""
    return unary(logarithms.logit, x)


def xlogy(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """Return `x * log(y)`, except that the result is 0 where `x` is 0, even if `y` is 0 too.

    >>> wg.special.xlogy(wg.tensor([0.0, 1.0]), 0.0)
    Tensor([  0., -inf], dtype=float32)
    """
    return binary(logarithms.xlogy, x, y)


def xlog1py(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """Return `x * log1p(y)`, except that the result is 0 where `x` is 0, even if `y` is -1."""
    return binary(logarithms.xlog1py, x, y)


def entr(x: ArrayLike, /) -> Tensor:
    """Return `-x * log(x)`, a term of an entropy. It is 0 at 0, and -inf for negative `x`."""
    return unary(logarithms.entr, x)


def rel_entr(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """Return `x * log(x / y)`, a term of a relative entropy. It is 0 if `x` is 0, and inf for negative arguments."""
    return binary(logarithms.rel_entr, x, y)


@computes_half_in_float32
def log_ndtr(x: ArrayLike, /) -> Tensor:
    """Return the logarithm of the standard normal cumulative distribution function, accurate far into both tails.

    >>> print(f"{wg.special.log_ndtr(wg.tensor(-40.0)):.1f}")
    -804.6
    """
    return wrap(error_function.log_ndtr(*_to_floats("log_ndtr", x)))


def i0(x: ArrayLike, /) -> Tensor:
    """Return the modified Bessel function of the first kind, of order 0."""
    return unary(bessel.i0, x)


def i0e(x: ArrayLike, /) -> Tensor:
    """Return `exp(-abs(x)) * i0(x)`, which does not overflow. At its kink at 0, the derivative is 0, as for `abs`."""
    return unary(bessel.i0e, x)


def i1(x: ArrayLike, /) -> Tensor:
    """Return the modified Bessel function of the first kind, of order 1, which is the derivative of `i0`."""
    return unary(bessel.i1, x)


def i1e(x: ArrayLike, /) -> Tensor:
    """Return `exp(-abs(x)) * i1(x)`, which does not overflow."""
    return unary(bessel.i1e, x)
