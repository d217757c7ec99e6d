"""Polynomials as vectors of coefficients, with the highest power first, and the class `poly1d` that wraps one.

A function that returns a polynomial returns a `poly1d` if any argument is a `poly1d`.

Where NumPy drops leading zeros, so do these functions. `jit` compiles a path for each number of zeros, `vmap` drops
only the zeros that all examples have, and the body of `scan` or `cond` drops none.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TypeAlias, TypeGuard, cast, overload

import numpy as np

from wengert.arrays.creation import arange, eye, ones, zeros, zeros_like
from wengert.arrays.nn_primitives import may_be_differentiated, raise_if, with_derivative_of
from wengert.arrays.sequences import convolve, cumulative_prod
from wengert.arrays.shaping import concat, stack
from wengert.core import tree
from wengert.core.dtypes import DTypeLike, float64, is_half
from wengert.core.shapes import as_int
from wengert.numpy import linalg
from wengert.numpy.arguments import as_array, as_inexact, promote, promote_as_arrays, with_leading_axes
from wengert.numpy.creation import parse_array
from wengert.numpy.value_dependent import is_known_true, known_minimum
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.cell import root_of
from wengert.tensors.operands import ArrayLike
from wengert.tensors.reading import is_traced
from wengert.tensors.tensor import Tensor

__all__ = [
    "poly", "poly1d", "polyadd", "polyder", "polydiv", "polyint", "polymul", "polysub", "polyval", "roots",
]  # fmt: skip

Polynomial: TypeAlias = "ArrayLike | poly1d"

_NEGLIGIBLE_REMAINDER = 1e-8  # NumPy's `polydiv` drops leading coefficients up to this size.


def _unwrap(p: object) -> object:
    """Return the coefficients of a `poly1d`, including its hidden leading zeros. Return any other `p` unchanged."""
    return p._all_coefficients if isinstance(p, poly1d) else p


def _wrap_like(result: Tensor, *arguments: object) -> Tensor | poly1d:
    return poly1d(result) if any(isinstance(p, poly1d | np.poly1d) for p in arguments) else result


def _as_coefficients(p: object, caller: str) -> Tensor:
    """Return `p` as a vector. A number is a polynomial of degree 0."""
    coefficients = as_array(_unwrap(p), caller)
    if coefficients.ndim > 1:
        raise ValueError(f"{caller}: the coefficients must be a vector, not shape {coefficients.shape}")
    return coefficients.reshape(-1)


def _count_leading(mask: Tensor) -> int:
    """Return how many elements at the start of `mask` are known to be true."""
    return known_minimum(cumulative_prod(mask).sum())


def as_degree(number: float, caller: str, argument: str) -> int:
    """Return the degree of a fit, or the order of a derivative, as an int. NumPy accepts a float for these."""
    if int(number) < 0:
        raise ValueError(f"{caller}: {argument} must not be negative, but is {number}")
    return int(number)


@overload
def polyval(p: Polynomial, x: ArrayLike) -> Tensor: ...
@overload
def polyval(p: Polynomial, x: poly1d) -> poly1d: ...
@numpy_function
def polyval(p: Polynomial, x: Polynomial) -> Tensor | poly1d:
    """Return the value of the polynomial `p` at `x`, by Horner's rule. Further axes of `p` broadcast with `x`.

    If `x` is a `poly1d`, the result is the composition of the two polynomials.
    """
    coefficients = as_array(_unwrap(p), "polyval")
    if not coefficients.ndim:
        raise TypeError("polyval: p must be a sequence of coefficients, not a number; write [p]")
    if isinstance(x, poly1d):
        return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients, poly1d(0))
    points = as_array(x, "polyval")
    total = as_array(zeros_like(points), "polyval")
    for coefficient in coefficients:
        total = total * points + coefficient
    return total


def _aligned(caller: str, *polynomials: Polynomial) -> list[Tensor]:
    """Return the polynomials with leading zeros that give them the same length."""
    arrays = [with_leading_axes(x, 1) for x in promote_as_arrays(caller, *map(_unwrap, polynomials))]
    length = max(x.shape[0] for x in arrays)
    return [as_array(concat([zeros((length - x.shape[0], *x.shape[1:]), x.dtype), x]), caller) for x in arrays]


@overload
def polyadd(a1: ArrayLike, a2: ArrayLike) -> Tensor: ...
@overload
def polyadd(a1: poly1d, a2: Polynomial) -> poly1d: ...
@overload
def polyadd(a1: Polynomial, a2: poly1d) -> poly1d: ...
@numpy_function
def polyadd(a1: Polynomial, a2: Polynomial) -> Tensor | poly1d:
    """Return the sum of two polynomials."""
    first, second = _aligned("polyadd", a1, a2)
    return _wrap_like(first + second, a1, a2)


@overload
def polysub(a1: ArrayLike, a2: ArrayLike) -> Tensor: ...
@overload
def polysub(a1: poly1d, a2: Polynomial) -> poly1d: ...
@overload
def polysub(a1: Polynomial, a2: poly1d) -> poly1d: ...
@numpy_function
def polysub(a1: Polynomial, a2: Polynomial) -> Tensor | poly1d:
    """Return the difference of two polynomials."""
    first, second = _aligned("polysub", a1, a2)
    return _wrap_like(first - second, a1, a2)


@overload
def polymul(a1: ArrayLike, a2: ArrayLike) -> Tensor: ...
@overload
def polymul(a1: poly1d, a2: Polynomial) -> poly1d: ...
@overload
def polymul(a1: Polynomial, a2: poly1d) -> poly1d: ...
@numpy_function
def polymul(a1: Polynomial, a2: Polynomial) -> Tensor | poly1d:
    """Return the product of two polynomials, without the leading zeros of either."""
    vectors = [_as_coefficients(x, "polymul") for x in promote_as_arrays("polymul", _unwrap(a1), _unwrap(a2))]
    factors = [x if x.size else zeros(1, x.dtype) for x in vectors]
    product = _wrap_like(convolve(factors[0], factors[1]), a1, a2)
    if isinstance(product, poly1d):
        return product
    # Drop the leading zeros from the product, not the factors: the product has a derivative with respect to each zero.
    return product[sum(_count_leading(x[:-1] == 0) for x in factors) :]


@overload
def polydiv(u: ArrayLike, v: ArrayLike) -> tuple[Tensor, Tensor]: ...
@overload
def polydiv(u: poly1d, v: Polynomial) -> tuple[poly1d, poly1d]: ...
@overload
def polydiv(u: Polynomial, v: poly1d) -> tuple[poly1d, poly1d]: ...
@numpy_function
def polydiv(u: Polynomial, v: Polynomial) -> tuple[Tensor | poly1d, Tensor | poly1d]:
    """Return the quotient and the remainder of `u` divided by `v`. The remainder has no leading zeros."""
    vectors = [_as_coefficients(p, "polydiv") for p in (u, v.coeffs if isinstance(v, poly1d) else v)]
    dividend, divisor = promote("polydiv", *[as_inexact(p, "polydiv") for p in vectors])
    if not dividend.size or not divisor.size:
        raise IndexError(f"polydiv: u and v need a coefficient, but have shapes {dividend.shape} and {divisor.shape}")
    remainder, terms = dividend.clone(), []
    for start in range(len(dividend) - len(divisor) + 1):
        terms.append(remainder[start] / divisor[0])
        remainder[start : start + len(divisor)] -= terms[-1] * divisor
    remainder = remainder[min(len(terms), len(remainder) - 1) :]
    quotient = stack(terms) if terms else zeros(1, dividend.dtype)
    remainder = remainder[_count_leading(abs(remainder[:-1]) <= _NEGLIGIBLE_REMAINDER) :]
    return _wrap_like(quotient, u, v), _wrap_like(remainder, u, v)


@overload
def polyder(p: ArrayLike, m: int = 1) -> Tensor: ...
@overload
def polyder(p: poly1d, m: int = 1) -> poly1d: ...
@numpy_function
def polyder(p: Polynomial, m: int = 1) -> Tensor | poly1d:
    """Return the derivative of order `m` of a polynomial."""
    coefficients = _as_coefficients(p, "polyder")
    for _ in range(as_degree(m, "polyder", "m")):
        coefficients = coefficients[:-1] * arange(len(coefficients) - 1, 0, -1)
    return _wrap_like(coefficients, p)


@overload
def polyint(p: ArrayLike, m: int = 1, k: ArrayLike | None = None) -> Tensor: ...
@overload
def polyint(p: poly1d, m: int = 1, k: ArrayLike | None = None) -> poly1d: ...
@numpy_function
def polyint(p: Polynomial, m: int = 1, k: ArrayLike | None = None) -> Tensor | poly1d:
    """Return a polynomial integrated `m` times. `k` has the constant of each integration, or one for all; 0 if None."""
    coefficients = _as_coefficients(p, "polyint")
    count = as_degree(m, "polyint", "m")
    constants = _as_coefficients(0.0 if k is None else k, "polyint")
    if len(constants) != 1 and len(constants) < count:
        raise ValueError(f"polyint: k must have one constant, or one for each of {count} integrations, not {k}")
    for step in range(count):
        integrated = coefficients / arange(len(coefficients), 0, -1)
        constant = constants if len(constants) == 1 else constants[step : step + 1]
        coefficients = as_array(concat(promote("polyint", integrated, constant)), "polyint")
    return _wrap_like(coefficients, p)


@numpy_function
def poly(seq_of_zeros: ArrayLike) -> Tensor:
    """Return the monic polynomial that has the given roots, or the characteristic polynomial of a square matrix.

    The result is real for a real matrix, and for roots that come in conjugate pairs. Under `jit`, `vmap` and `scan`,
    the test for conjugate pairs has the limits that `eigvals` describes.
    """
    given = as_inexact(seq_of_zeros, "poly")
    given = given.astype(float64) if is_half(given.dtype) else given
    if given.ndim > 1 and (given.shape != (len(given),) * 2 or not given.size):
        raise ValueError(f"poly: pass a vector of roots or a square matrix that is not empty, not shape {given.shape}")
    points = linalg.eigvals(given) if given.ndim == 2 else given.reshape(-1)
    if not points.size:
        return ones(())
    product, zero = ones(1, points.dtype), zeros(1, points.dtype)
    for root in points:
        product = concat([product, zero]) - root * concat([zero, product])
    if points.dtype.kind != "c":
        return product
    column = points[:, None]
    is_real = given.dtype.kind != "c" or is_known_true((column == points).sum(1) == (column == points.conj()).sum(1))
    return product.real if is_real else product


def _companion_eigenvalues(p: Tensor) -> Tensor:
    if len(p) < 2:
        return as_array(zeros(0), "roots")
    return linalg.eigvals(concat([(-p[1:] / p[0])[None], eye(len(p) - 2, len(p) - 1, dtype=p.dtype)]))


@numpy_function
def roots(p: Polynomial) -> Tensor:
    """Return the roots of a polynomial. The dtype is real if `p` and all roots are real, as `eigvals` describes.

    A leading zero that cannot be dropped, because only some examples of `vmap` have it, raises `ValueError`.
    """
    coefficients = as_inexact(_as_coefficients(p, "roots"), "roots")
    coefficients = coefficients[_count_leading(coefficients == 0) :]
    if not coefficients.size:
        return zeros(0)
    message = "roots: under this transform the number of roots is fixed, so p must not start with 0; slice it off"
    raise_if(coefficients[0] == 0, message)
    zero_count = _count_leading(coefficients[::-1] == 0)
    found = _companion_eigenvalues(coefficients[: len(coefficients) - zero_count])
    if not zero_count:
        return found
    found = concat([found, zeros(zero_count, found.dtype)])
    if not may_be_differentiated(coefficients):
        return found
    # The roots have a derivative with respect to the trailing zero coefficients too. So take the derivative from the
    # roots of the whole polynomial, by matching each root to the nearest of those.
    whole = _companion_eigenvalues(coefficients)
    nearest = whole[abs(found[:, None] - whole).argmin(1)]
    surrogate = nearest if found.dtype.kind == "c" else nearest.real
    return with_derivative_of(found.detach(), surrogate.astype(found.dtype))


class poly1d:  # noqa: N801
    """A polynomial that can be called, printed and combined with operators. `p[k]` is the coefficient of `x ** k`.

    It is a tree whose leaf is the coefficients, so transforms take and return it. Leading zeros are hidden, as in
    NumPy, but are kept, because the value of the polynomial has a derivative with respect to them.

    >>> import wengert.numpy as np
    >>> print(wg.grad(lambda c: np.poly1d(c)(2.0))(np.zeros(3)))
    [4. 2. 1.]

    Args:
        c_or_r: The coefficients, with the highest power first, or another `poly1d`.
        r: If True, `c_or_r` has the roots instead.
        variable: The name of the variable in printed output, by default "x".
    """

    _all_coefficients: Tensor
    variable: str

    def __init__(self, c_or_r: Polynomial, r: bool = False, variable: str | None = None) -> None:
        if isinstance(c_or_r, poly1d):
            self._all_coefficients, self.variable = c_or_r._all_coefficients, variable or c_or_r.variable
            return
        given = _as_coefficients(poly(c_or_r) if r else parse_array(c_or_r, "poly1d"), "poly1d")
        self._all_coefficients = given if given.size else as_array([0], "poly1d", given.dtype)
        self.variable = variable or "x"

    @property
    def coeffs(self) -> Tensor:
        """A view of the coefficients, from the highest power that is not zero."""
        return self._all_coefficients[_count_leading(self._all_coefficients[:-1] == 0) :]

    @coeffs.setter
    def coeffs(self, value: Tensor) -> None:
        if root_of(value) is not root_of(self._all_coefficients):  # `p.coeffs *= 2` assigns the view back.
            raise AttributeError("poly1d: coeffs cannot be replaced; write to its elements, or make a new poly1d")

    c = coef = coefficients = coeffs

    @property
    def order(self) -> int:
        """The degree."""
        return len(self.coeffs) - 1

    o = order

    @property
    def roots(self) -> Tensor:
        """The points at which the polynomial is 0."""
        return roots(self)

    r = roots

    def deriv(self, m: int = 1) -> poly1d:
        """Return the derivative of order `m`."""
        return polyder(self, m)

    def integ(self, m: int = 1, k: ArrayLike = 0) -> poly1d:
        """Return the polynomial integrated `m` times, with the constants `k` of `polyint`."""
        return polyint(self, m, k)

    @overload
    def __call__(self, val: ArrayLike) -> Tensor: ...
    @overload
    def __call__(self, val: poly1d) -> poly1d: ...
    def __call__(self, val: Polynomial) -> Tensor | poly1d:
        return polyval(self, val)

    def __len__(self) -> int:
        return self.order

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.coeffs)

    def __getitem__(self, power: int) -> Tensor:
        index, coefficients = as_int(power, "poly1d", "the index"), self._all_coefficients
        if 0 <= index < len(coefficients):
            return coefficients[-1 - index]
        return as_array(0, "poly1d", coefficients.dtype)[()]

    def __setitem__(self, power: int, value: ArrayLike) -> None:
        index = as_int(power, "poly1d", "the index")
        if index < 0:
            raise ValueError(f"poly1d: the index is a power of the variable, so it must not be negative, not {index}")
        if index >= len(self._all_coefficients):
            self._all_coefficients, _ = _aligned("poly1d", self, zeros(index + 1, self._all_coefficients.dtype))
        self._all_coefficients[-1 - index] = value

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.coeffs, dtype, copy=copy)

    def __repr__(self) -> str:
        if is_traced(self._all_coefficients):
            return f"poly1d({self._all_coefficients!r})"
        return repr(np.poly1d(self.coeffs.numpy()))

    def __str__(self) -> str:
        if is_traced(self._all_coefficients):
            return repr(self)
        return str(np.poly1d(self.coeffs.numpy(), variable=self.variable))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, poly1d):
            return NotImplemented
        first, second = _aligned("poly1d", self, other)
        return bool((first == second).all())

    def __pos__(self) -> poly1d:
        return self

    def __neg__(self) -> poly1d:
        return poly1d(-self._all_coefficients)

    def __add__(self, other: Polynomial) -> poly1d:
        return polyadd(self, other)

    def __sub__(self, other: Polynomial) -> poly1d:
        return polysub(self, other)

    def __rsub__(self, other: Polynomial) -> poly1d:
        return polysub(other, self)

    def __mul__(self, other: Polynomial) -> poly1d:
        return poly1d(self._all_coefficients * other) if _is_number(other) else polymul(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Polynomial) -> poly1d | tuple[poly1d, poly1d]:
        """Divide by a number, or return the quotient and the remainder of the division by a polynomial."""
        return poly1d(self._all_coefficients / other) if _is_number(other) else polydiv(self, poly1d(other))

    def __rtruediv__(self, other: Polynomial) -> poly1d | tuple[poly1d, poly1d]:
        """As in NumPy, a number is divided by each coefficient."""
        return poly1d(other / self.coeffs) if _is_number(other) else polydiv(other, self)

    def __pow__(self, exponent: int) -> poly1d:
        if getattr(exponent, "ndim", 0) or int(exponent) != exponent or exponent < 0:
            raise ValueError(f"poly1d: the exponent must be a whole number that is not negative, not {exponent!r}")
        return functools.reduce(poly1d.__mul__, [self] * int(exponent), poly1d(1))


def _is_number(x: object) -> TypeGuard[Tensor | complex]:
    return isinstance(x, int | float | complex) or getattr(x, "shape", None) == ()


def _unflatten(variable: str, children: list[object]) -> poly1d:
    """Rebuild a `poly1d` without checks, because a tree function may put anything in place of the coefficients."""
    p = object.__new__(poly1d)
    p._all_coefficients, p.variable = cast("Tensor", children[0]), variable
    return p


tree.register(poly1d, lambda p: ([p._all_coefficients], p.variable), _unflatten)
