"""Special functions compared with SciPy over their whole domains, and their derivatives in the tails."""

import math

import numpy as np
import pytest
import scipy.integrate
import scipy.special
import scipy.stats

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.jit import eager_and_heavy_jit, eager_and_jit

SIZES = np.concatenate([np.logspace(-37, 37, 2001), np.linspace(0, 30, 3001)])
ENDS = [0.0, -0.0, 1, -1, 2, -2, math.inf, -math.inf, math.nan]
SHARES = np.concatenate([SIZES[SIZES < 1], 1 - SIZES[SIZES < 1], 0.5 + SIZES[SIZES < 0.5]])
DOMAINS = {
    **dict.fromkeys(["erf", "erfc", "log_ndtr", "gammaln", "digamma"], np.concatenate([SIZES, -SIZES, ENDS])),
    **dict.fromkeys(["erfcx", "ndtr", "gamma", "expit", "log_expit", "entr"], np.concatenate([SIZES, -SIZES, ENDS])),
    **dict.fromkeys(["i0", "i0e", "i1", "i1e"], np.concatenate([SIZES, -SIZES, ENDS])),
    "ndtri": np.concatenate([SHARES, -SHARES, np.logspace(-307, -37, 301), ENDS]),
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
    absolute = 40 * info.eps if name in ("gammaln", "digamma") else info.tiny
    allowed = 8 * info.eps * (1 + np.minimum(np.abs(x), 40) ** 2 * (name in ("erfc", "erfcx", "ndtr", "log_ndtr")))
    allowed *= 2 if name in ("gamma", "i0", "i0e", "i1", "i1e") else 1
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


def grid(*axes):
    return [x.ravel() for x in np.meshgrid(*axes)]


def value_and_derivatives(f, *point):
    """Return the value, the gradient and the Hessian of `f` at a point."""
    of_vector, vector = lambda v: f(*v), np.array(point, float)
    return [g(vector).numpy() for g in (of_vector, wg.grad(of_vector), wg.hessian(of_vector))]


@eager_and_heavy_jit
@pytest.mark.parametrize("name", ["xlog1py", "rel_entr", "betaln", "gammainc", "gammaincc", "betainc"])
def test_edge_cases_of_several_arguments(wrap, name):
    edges = [-math.inf, -2, -1, -0.5, 0, 0.5, 1, 2, 30, math.inf, math.nan]
    args = grid(*[edges] * getattr(scipy.special, name).nin)
    np.testing.assert_allclose(wrap(getattr(wg.special, name))(*args), getattr(scipy.special, name)(*args), 1e-13)


@eager_and_heavy_jit
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["gammainc", "gammaincc", "betainc"])
def test_incomplete_functions(wrap, dtype, name):
    parameters = [1e-12, 1e-3, 0.4, 0.99, 1, 2.5, 9.9, 10, 150, 1e5]
    shares = np.array([1e-100, 1e-20, 1e-6, 0.02, 0.3, 0.5])
    if name == "betainc":
        a, b, share = grid(parameters, parameters, [*shares, *1 - shares[2:]])
        args = [a, b, np.nan_to_num(scipy.special.betaincinv(a, b, share), nan=0.5)]
    else:
        a, share = grid(parameters, shares)
        args = [np.tile(a, 2), np.concat([scipy.special.gammaincinv(a, share), scipy.special.gammainccinv(a, share)])]
    args, info = [x.astype(dtype) for x in args], np.finfo(dtype)
    expected = getattr(scipy.special, name)(*[x.astype(float) for x in args])
    # SciPy's own error in float64 reaches 1e-12 at the large parameters.
    np.testing.assert_allclose(wrap(getattr(wg.special, name))(*args), expected, max(2 * info.eps, 2e-12), info.tiny)


def test_incomplete_functions_of_huge_parameters():
    a = np.array([1e8, 1e12, 1e30, 1e300])
    assert_close(wg.special.gammainc(a, a), 0.5 + 1 / (3 * np.sqrt(2 * np.pi * a)), 1e-13)
    assert_close(wg.special.betainc(a, a, 0.5), [0.5] * 4, 1e-13)


@pytest.mark.heavy
def test_a_large_eager_call_runs_in_blocks():
    a, x = np.linspace(0.1, 20, 101)[:, None], np.linspace(0, 30, 99)
    np.testing.assert_allclose(wg.special.gammainc(a, x), scipy.special.gammainc(a, x), 1e-12)


@pytest.mark.parametrize("point", [(0.3, 0.2), (0.3, 5), (1, 1), (4, 9), (60, 50), (0.5, 0.7, 0.9), (40, 30, 0.55)])
def test_derivatives_of_incomplete_functions_are_integrals_of_the_score(point):
    *parameters, x = point
    if len(parameters) == 1:
        f, distribution, logs = wg.special.gammainc, scipy.stats.gamma(*parameters), [np.log]
        shared_digamma = shared_trigamma = 0
    else:
        f, distribution, logs = wg.special.betainc, scipy.stats.beta(*parameters), [np.log, lambda t: np.log1p(-t)]
        shared_digamma, shared_trigamma = scipy.special.polygamma([0, 1], sum(parameters))
    _, gradient, hessian = value_and_derivatives(f, *point)
    assert_close(gradient[-1], distribution.pdf(x), 1e-12)
    for i, (parameter, log) in enumerate(zip(parameters, logs, strict=True)):
        digamma, trigamma = scipy.special.polygamma([0, 1], parameter) - [shared_digamma, shared_trigamma]
        score = lambda t, log=log, digamma=digamma: log(t) - digamma
        integral = lambda g: scipy.integrate.quad(lambda u: 20 * u**19 * distribution.pdf(u**20) * g(u**20), 0, x**0.05)
        assert_close(gradient[i], integral(score)[0], 1e-8)
        assert_close(hessian[i, i], integral(lambda t, s=score, c=trigamma: s(t) ** 2 - c)[0], 1e-8)
        assert_close(hessian[i, -1], distribution.pdf(x) * score(x), 1e-11)


@pytest.mark.parametrize(
    ("name", "point", "first", "second"),
    [
        ("i0", [0], 0, 0.5),
        ("i1", [0], 0.5, 0),
        ("i0e", [0], 0, 1.5),
        ("i1e", [0], 0.5, 0),
        ("i0e", [1e20], -0.5e-30 / math.sqrt(2 * math.pi), 0.75e-50 / math.sqrt(2 * math.pi)),
        ("erfcx", [0], -2 / math.sqrt(math.pi), 2),
        ("erfcx", [1e10], -1e-20 / math.sqrt(math.pi), 2e-30 / math.sqrt(math.pi)),
        ("expit", [50], math.exp(-50), -math.exp(-50)),
        ("log_expit", [0], 0.5, -0.25),
        ("entr", [0], math.inf, -math.inf),
        ("xlog1py", [0, -1], 0, 0),
        ("rel_entr", [0, 0], 0, 0),
        ("betaln", [1, 1e15], -1e-15, 1e-30),
        ("betaln", [2, 2], -5 / 6, 13 / 36),
        ("gammainc", [1, 0], 1, -1),
        ("gammainc", [2, 0], 0, 1),
        ("gammaincc", [3, 0], 0, 0),
        ("gammainc", [2, math.inf], 0, 0),
        ("betainc", [1, 3, 0], 3, -6),
        ("betainc", [3, 1, 1], 3, 6),
        ("betainc", [2, 2, 1], 0, -6),
    ],
)
def test_derivatives_with_respect_to_the_last_argument_at_special_points(name, point, first, second):
    *others, x = map(np.float64, point)
    f = lambda x: getattr(wg.special, name)(*others, x)
    for derivative in (wg.grad, wg.jacfwd):
        np.testing.assert_allclose([derivative(f)(x), derivative(derivative(f))(x)], [first, second], 1e-13)


def test_parameters_have_no_derivative_at_the_ends_of_the_support():
    two = np.full(2, 2.0)
    assert_close(wg.grad(lambda a: wg.special.gammainc(a, [0, math.inf]).sum())(two), [0, 0])
    assert_close(wg.grad(lambda a: wg.special.betainc(a, a / 4, [0, 1]).sum())(two), [0, 0])


def test_an_unselected_nan_does_not_reach_the_gradient():
    x = np.array([-1.0, 1.0])
    assert_close(wg.grad(lambda x: wg.where(x > 0, wg.special.gammainc(1, x), 0).sum())(x), [0, 1 / math.e])
    assert np.isnan(wg.grad(wg.special.gammainc, (0, 1))(1.0, -1.0)).all()


def test_betaln_of_large_arguments():
    b = np.logspace(-300, 300, 61)  # SciPy loses up to 8 digits here, so the reference is a closed form.
    for a in (1, 3, 30):
        expected = sum(np.log(max(k, 1) / (b + k)) for k in range(a))
        assert_close(wg.special.betaln(a, b), expected, 1e-14)


def test_gamma_gives_exact_factorials():
    assert wg.special.gamma(np.arange(1.0, 24)).tolist() == [math.factorial(n) for n in range(23)]


def test_polygamma():
    n, x = [[0], [1], [2], [7], [40]], np.array([-2, 0, 1e-3, 0.5, 7.7, 90, 1e6, math.inf, math.nan])
    np.testing.assert_allclose(wg.special.polygamma(n, x), scipy.special.polygamma(n, x), 1e-13)
    assert_close(wg.jit(wg.special.polygamma)(1, 1.0), math.pi**2 / 6)
    for order in (-1, 0.5, 151):
        with pytest.raises(ValueError, match="n must be an integer from 0 to 150"):
            wg.special.polygamma(order, x)


def test_multigammaln_outside_its_domain():
    assert_close(wg.special.multigammaln([0.7, 1.5], 3), [math.nan, scipy.special.multigammaln(1.5, 3)])
    with pytest.raises(ValueError, match="must not be negative"):
        wg.special.multigammaln(2.0, -1)


def test_bad_arguments():
    with pytest.raises(TypeError, match="gammainc: dtype complex"):
        wg.special.gammainc(1.0, [1j])
    with pytest.raises(ValueError, match="betaln"):
        wg.special.betaln(wg.ones(2), wg.ones(3))


@eager_and_heavy_jit
@pytest.mark.parametrize("name", [name for name in wg.special.__all__ if name not in ("polygamma", "multigammaln")])
def test_scipy_s_ufuncs_keep_the_gradient(wrap, name):
    ufunc, x = getattr(scipy.special, name), np.array([0.3, 0.7])
    f = lambda x: ufunc(*[x + 1, 2][: ufunc.nin - 1], x)
    assert_close(wrap(wg.grad(lambda x: f(x).sum()))(wg.asarray(x)), (f(x + 1e-6) - f(x - 1e-6)) / 2e-6)
