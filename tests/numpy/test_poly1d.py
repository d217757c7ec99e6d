"""The class `poly1d`, and the functions of polynomials that take it."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_close
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy, expressions

CASES = """
    p(0.5), p([1, 2]), p(q), q(1j), np.polyval(p, 2), np.polyval([1, 0, 2], q)
    p.c, q.coef, q.coeffs, q.coefficients, q.order, q.o, len(q), list(q), np.asarray(q), p.r, q.roots, np.roots(q)
    p + q, p - q, p - p, p * q, -p, +p, q**0, q**3, p / q, [1, 0, 0] / q
    p + 1, 1.5 + p, 1 - p, p * 2, 0 * p, p * [1, 2], p / 2, 2 / q, p * np.float64(2), np.float64(2) * q
    p.deriv(), q.deriv(2), p.integ(), q.integ(2, k=[1, 2]), np.polyder(q), np.polyint(p, k=3)
    np.polyadd(p, [1]), np.polysub([1], q), np.polymul([0, 2], q), np.polydiv([1, 2, 1], q), np.polydiv(q, p)
    p[0], p[2], p[3], p[-1], q[2]
    p.__setitem__(1, 7) or p, q.__setitem__(4, 1) or q
    p.c.__setitem__(0, 5) or p
    [bool(x) for x in (p == p, p == q, p != q, q == np.poly1d([2, -1]), p == 1)]
    str(p), str(q), repr(p), str(np.poly1d(p, variable="t")), np.poly1d(np.poly1d(q, variable="t")).variable
    np.poly1d([1, 2], r=True), np.poly1d(3), np.poly1d([]), np.poly1d([0, 0])
    np.poly1d(np.polyfit([0, 1, 2], [1, 3, 7], 2))(3).round(9)
"""
ERRORS = """
    np.poly1d([[1, 2], [3, 4]])
    p**-1
    p**0.5
    p.__setitem__(-1, 1)
    hash(p)
"""


def evaluate(expression, np):
    results = eval(expression, {"np": np, "p": np.poly1d([1.0, -3, 2]), "q": np.poly1d([0, 2, -1])})
    is_polynomial = lambda x: isinstance(x, np.poly1d)
    return [("poly1d", x.coeffs) if is_polynomial(x) else x for x in wg.tree.flatten(results, is_polynomial)[0]]


@expressions(CASES)
def test_results_match_numpy(expression):
    assert_like_numpy(lambda np: evaluate(expression, np))


@expressions(ERRORS)
def test_errors_match_numpy(expression):
    assert_raises_like_numpy(lambda np: evaluate(expression, np))


def test_coefficients_change_only_in_place():
    p = wnp.poly1d([1, 2])
    p.coeffs *= 2
    assert p.c.tolist() == [2, 4]
    with pytest.raises(AttributeError, match="cannot be replaced"):
        p.coeffs = wnp.ones(2)


def test_leading_zeros_have_derivatives():
    f = lambda c: (wnp.poly1d(c) * wnp.poly1d([1, 1]) + 1).integ().deriv()(2.0)
    assert_close(wg.vmap(wg.grad(f))(np.array([[0.0, 0, 0], [1, 2, 3]])), [[12, 6, 3]] * 2)


def test_transforms_take_and_return_a_polynomial():
    p = wnp.poly1d([1.0, -3, 2])
    assert wg.jit(lambda p: p.deriv())(p) == wnp.poly1d([2, -3])
    assert wg.grad(lambda p: p(2.0))(p) == wnp.poly1d([4, 2, 1])
    assert_close(wg.grad(p)(2.0), 1)


def test_a_traced_polynomial_prints():
    texts = []
    wg.vmap(lambda c: texts.append(str(wnp.poly1d(c))) or c)(np.eye(2))
    assert texts[0].startswith("poly1d(")
