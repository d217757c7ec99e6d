"""Edge cases of the elementwise functions that are not ufuncs."""

import math

import numpy as np
import pytest
import scipy.integrate

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_close
from tests.support.heavy import heavy_case
from tests.support.numpy_oracle import assert_same_outcome, expressions

CLIP_AND_ROUND = """
    np.clip(x, None, None), np.clip(x), np.clip(3, 0, 2)
    np.clip([1, 5], 2, 3.5), np.clip(x, 3, 1), np.clip(x, np.nan, 1)
    np.clip(n.astype("uint8"), -5, 999), np.clip(n.astype("int8"), 0, np.int64(999))
    np.clip(x.astype("float32"), 0, 0.1)
    np.clip(z, 0, 1 + 1j), np.clip(z, max=1), np.clip(n, 0, 2, dtype=float), np.clip(1, [0, 2], 3)
    np.clip(x, 0, 1, x) is x, x
    np.clip(x, 0, 1, out=x, where=n > 0)
    np.clip(x, 0, 1, out=n)
    np.clip(x, 0, 1, out=n, casting="unsafe")
    np.clip(x, 0)
    np.clip(x, 0, 1, max=2)
    np.clip(x, [0, 1], 2)
    np.round([0.5, 1.5, 2.5, -0.5]), np.round(2.675, 2), np.round(7), np.round(z / 3, 2), np.round(1j / 3, 1)
    np.round(123456.0, -5) == 1e5, np.round(np.float32(2.675), 2), np.round(x / 7, 15), np.round(np.inf, 2)
    np.round([5, 15, 25, -15, 149], -1), np.round(n, 2)
    np.round(n.astype("int8"), -3), np.round(n, -30), np.round(n > 0)
    np.round(x, 1, x) is x, np.around(x, out=x) is x, np.fix(x, x) is x, x
    round(np.float64(123456), -5) == 1e5
    np.round(x, 1.5)
    np.round(x, out=n)
    np.round(n > 0, 1)
"""

PARTS = """
    np.real(np.complex128(1j)), np.imag(np.float64(2)), np.real(np.array(1j)), np.imag([1, 2]), np.iscomplex([1, 1j])
    np.real(z).fill(7), np.imag(z).fill(8), np.real(x).fill(9), z, x
    np.angle(-1), np.angle([0.0, -0.0]), np.angle(1j, deg=True), np.iscomplex(1j), np.isreal(np.float64(1))
    np.real_if_close(z), np.real_if_close([1 + 4e-15j])
    np.real_if_close([1 + 4e-13j], 1e4), np.real_if_close([1e-3j], 0.1)
    np.unwrap([0, np.pi, 0, -np.pi, 9]), np.unwrap([0, 2, 0, -2, 5], period=4), np.unwrap([0, 2, 5, 2, 9], period=5)
    np.unwrap([0, 4, np.nan, 1]), np.unwrap(x, 5), np.unwrap(x * 99, period=360), np.unwrap(n, period=2.5)
    np.unwrap(1.0)
    np.unwrap(z)
"""

SPECIAL_VALUES = """
    np.isposinf(np.inf), np.isneginf([-np.inf, np.nan]), np.isposinf(x * np.inf, n), n
    np.isposinf(z)
    np.nan_to_num(np.nan), np.nan_to_num(3)
    np.nan_to_num(z * np.inf, nan=1), np.nan_to_num(x.astype("float16") * np.inf)
    np.nan_to_num(y := x * np.inf, copy=False, posinf=1) is y, y
    np.nan_to_num(x).fill(0), np.nan_to_num(n).fill(0), x, n
    np.nan_to_num(x, nan=[1, 2])
    np.isclose(1, 1 + 1e-9), np.isclose([np.inf, np.inf, np.nan, 1], [np.inf, -np.inf, np.nan, np.inf], equal_nan=True)
    np.isclose(2**24, 2**24 + 1, rtol=0), np.isclose(np.uint8(1), np.uint8(2), atol=1), np.isclose(1, 2, rtol=0.5)
    np.isclose(x, [1, 2])
    np.allclose(x, x + 1e-9) is True, np.allclose([], []) is True, np.allclose(np.nan, np.nan) is False
    np.array_equal(x, x) is True, np.array_equal(x, x[0]), np.array_equal(x, None), np.array_equal([[1], [1, 2]], x)
    np.array_equal([np.nan], [np.nan]), np.array_equal([np.nan], [np.nan], True), np.array_equal(n, n, True)
    np.array_equiv([1, 2], [[1, 2], [1, 2]]) is True, np.array_equiv(x, [1, 2]), np.array_equiv(1, [])
    np.sinc(0), np.sinc([0, 1e-300, np.inf]), np.sinc(np.zeros(1, "float16")), np.sinc(0j), np.i0(-x)
    np.i0(z)
"""

BITS = """
    np.packbits([[1, 0, 2], [0, -1, 0]], -1), np.packbits(True, 0), np.unpackbits(np.uint8(5), count=0)
    np.packbits(x)
    np.packbits(n, 2)
    np.packbits(n, bitorder="middle")
    np.unpackbits(n)
    np.unpackbits(np.uint8(5), count=-9)
"""


@expressions(CLIP_AND_ROUND, PARTS, SPECIAL_VALUES, BITS)
def test_matches_numpy(expression):
    assert_same_outcome(expression)


@pytest.mark.parametrize("order", [1, 2, heavy_case(3), heavy_case(4), heavy_case(5)])
def test_derivatives_of_sinc_are_accurate_near_zero(order):
    def exact(x):  # `sinc(x)` is the integral of `cos(pi t x)` over `t` from 0 to 1.
        integrand = lambda t: (math.pi * t) ** order * np.cos(math.pi * (t * x + order / 2))
        return scipy.integrate.fixed_quad(integrand, 0, 1, n=40)[0]

    derivative = wnp.sinc
    for _ in range(order):
        derivative = wg.grad(derivative)
    points = [0, 1e-200, 1e-7, -0.01, 0.31, 0.33, 0.63, 0.95, -1, 5.5]
    assert_close(wg.vmap(derivative)(wnp.array(points)), list(map(exact, points)), 1e-13 * math.pi**order)


def test_unselected_and_replaced_elements_have_a_zero_gradient():
    x = wnp.array([0.0, -1.0])
    assert wg.grad(lambda x: wg.where(x > 0, wnp.sinc(wnp.sqrt(x)), 1).sum())(x).tolist() == [0, 0]
    assert wg.grad(lambda x: wnp.nan_to_num(wnp.sqrt(x)).sum())(wnp.array([4.0, -1.0])).tolist() == [0.25, 0]
