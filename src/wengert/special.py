"""Elementwise special functions of real numbers, with the names and the conventions of `scipy.special`."""

from __future__ import annotations

from wengert.arrays.precision import computes_half_in_float32
from wengert.ops.special import bessel, error_function, gamma as gamma_ops, logarithms
from wengert.tensors.operands import ArrayLike, to_inexact_value
from wengert.tensors.tensor import Tensor, binary, unary, wrap

__all__ = ["digamma", "erf", "erfc", "erfinv", "gammaln", "i0", "i0e", "i1", "i1e", "log_ndtr", "logit", "xlogy"]


def erf(x: ArrayLike, /) -> Tensor:
    """Return the error function of each element."""
    return unary(error_function.erf, x)


def erfc(x: ArrayLike, /) -> Tensor:
    """Return the complementary error function `1 - erf(x)`, computed so that it is accurate for large `x`."""
    return unary(error_function.erfc, x)


def erfinv(x: ArrayLike, /) -> Tensor:
    """Return the inverse of `erf`. It is infinite at -1 and 1, and NaN beyond them."""
    return unary(error_function.erfinv, x)


def gammaln(x: ArrayLike, /) -> Tensor:
    """Return the logarithm of the absolute value of the gamma function. This is `lgamma` in PyTorch."""
    return unary(gamma_ops.gammaln, x)


def digamma(x: ArrayLike, /) -> Tensor:
    """Return the digamma function, which is the derivative of `gammaln`."""
    return unary(gamma_ops.polygamma(0), x)


def logit(x: ArrayLike, /) -> Tensor:
    """Return `log(x / (1 - x))`, the inverse of the sigmoid. It is infinite at 0 and 1, and NaN beyond them."""
    return unary(logarithms.logit, x)


def xlogy(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """Return `x * log(y)`, except that the result is 0 where `x` is 0, even if `y` is 0 too.

    >>> wg.special.xlogy(wg.tensor([0.0, 1.0]), 0.0)
    Tensor([  0., -inf], dtype=float32)
    """
    return binary(logarithms.xlogy, x, y)


@computes_half_in_float32
def log_ndtr(x: ArrayLike, /) -> Tensor:
    """Return the logarithm of the standard normal cumulative distribution function, accurate far into both tails.

    >>> print(f"{wg.special.log_ndtr(wg.tensor(-40.0)):.1f}")
    -804.6
    """
    value = to_inexact_value(x, "log_ndtr")
    if value.dtype.kind == "c":
        raise TypeError(f"log_ndtr: dtype {value.dtype} is not supported, only floats are")
    return wrap(error_function.log_ndtr(value))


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
