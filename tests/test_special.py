"""Special functions compared with SciPy over their whole domains, and their derivatives in the tails."""

import math

import numpy as np
import pytest
import scipy.special

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.jit import eager_and_jit

SIZES = np.concatenate([np.logspace(-37, 37, 2001), np.linspace(0, 30, 3001)])
ENDS = [0.0, -0.0, 1, -1, 2, -2, math.inf, -math.inf, math.nan]
SHARES = np.concatenate([SIZES[SIZES < 1], 1 - SIZES[SIZES < 1], 0.5 + SIZES[SIZES < 0.5]])
DOMAINS = {
    **dict.fromkeys(["erf", "erfc", "log_ndtr", "gammaln", "digamma"], np.concatenate([SIZES, -SIZES, ENDS])),
    **dict.fromkeys(["erfinv", "logit"], np.concatenate([SHARES, -SHARES, ENDS])),
}


@eager_and_jit
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", DOMAINS)
def test_values(wrap, dtype, name):
    x, info = DOMAINS[name].astype(dtype), np.finfo(dtype)
    x = x[x != -math.inf] if name == "gammaln" else x  # SciPy gives -inf there, and C gives inf
    if name == "digamma":  # near a pole, SciPy rounds pi * x
        x = x[~((x < 0) & (np.abs(np.nan_to_num(x) - np.round(np.nan_to_num(x))) < 0.1)) | (x == np.round(x))]
    with np.errstate(all="ignore"):
        expected = getattr(scipy.special, name)(x.astype(float)).astype(dtype)
    # Near the zeros of the gamma functions only the absolute error is small. In the tails, SciPy is inaccurate.
    absolute = 40 * info.eps if "gamma" in name else info.tiny
    allowed = 8 * info.eps * (1 + np.minimum(np.abs(x), 40) ** 2 * (name in ("erfc", "log_ndtr")))
    actual, finite = wrap(getattr(wg.special, name))(x).numpy(), np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    excess = np.abs(actual[finite] - expected[finite]) - allowed[finite] * np.abs(expected[finite]) - absolute
    assert excess.max() <= 0, x[finite][excess.argmax()]


def test_higher_derivatives_of_gammaln():
    x, f = np.array([-3.3, -0.5, 0.01, 1, 7.7, 1e4]), wg.special.digamma
    for n in range(1, 5):
        f = wg.grad(lambda x, f=f: f(x).sum())
        np.testing.assert_allclose(f(x), scipy.special.polygamma(n, x), rtol=1e-11)


@eager_and_jit
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_ndtr_far_in_the_tails(wrap, dtype):
    x, derivative = np.array([-1e10, -1e3, 50, 1e10], dtype), wg.grad(wg.special.log_ndtr)
    assert_close(wrap(wg.vmap(derivative))(x), [1e10, 1e3 + 1e-3, 0, 0])
    assert_close(wrap(wg.vmap(wg.grad(derivative)))(x), [-1, -1 + 1e-6, 0, 0])


def test_xlogy_at_zero():
    assert_close(wg.special.xlogy([0.0, 0, 0, 1], [0.0, math.inf, math.nan, 0]), [0, 0, math.nan, -math.inf])
    assert_close(wg.grad(wg.special.xlogy, 1)(0.0, 0.0), 0)
    assert_close(wg.grad(wg.grad(wg.special.xlogy, 1))(0.0, 2.0), 0.5)
