"""Special functions, with SciPy's names and values."""

from wengert.arrays.precision import rounded_once
from wengert.ops import special as ops
from wengert.tensors.operands import ArrayLike, floating
from wengert.tensors.tensor import Tensor, binary, unary, wrap

__all__ = ["digamma", "erf", "erfc", "erfinv", "gammaln", "log_ndtr", "logit", "xlogy"]


def erf(x: ArrayLike, /) -> Tensor:
    """The error function."""
    return unary(ops.erf, x)


def erfc(x: ArrayLike, /) -> Tensor:
    """`1 - erf(x)`, accurate where that is small."""
    return unary(ops.erfc, x)


def erfinv(x: ArrayLike, /) -> Tensor:
    """The inverse of `erf`."""
    return unary(ops.erfinv, x)


def gammaln(x: ArrayLike, /) -> Tensor:
    """The logarithm of the absolute value of the gamma function."""
    return unary(ops.gammaln, x)


def digamma(x: ArrayLike, /) -> Tensor:
    """The derivative of `gammaln`."""
    return unary(ops.polygamma(0), x)


def logit(x: ArrayLike, /) -> Tensor:
    """`log(x / (1 - x))`, the inverse of the sigmoid."""
    return unary(ops.logit, x)


def xlogy(x: ArrayLike, y: ArrayLike, /) -> Tensor:
    """`x * log(y)`, but 0 where `x` is 0."""
    return binary(ops.xlogy, x, y)


@rounded_once
def log_ndtr(x: ArrayLike, /) -> Tensor:
    """The logarithm of the standard normal distribution function, accurate far into both tails."""
    value = floating(x, "log_ndtr")
    if value.dtype.kind == "c":
        raise TypeError(f"log_ndtr: dtype {value.dtype} is not supported, only floats are")
    return wrap(ops.log_ndtr(value))
