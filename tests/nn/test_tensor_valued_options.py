"""An option that is one number, such as a rate, may be a tensor: traced, batched or differentiated."""

import numpy as np
import pytest
import scipy.special

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.inputs import normal
from wengert import nn, optim

X, LABELS = normal(2, 3), np.array([0, 2])
OPTIONS = {
    "label_smoothing": lambda s: nn.cross_entropy(X, LABELS, label_smoothing=s),
    "rate": lambda rate: nn.dropout(X, rate, key=wg.random.key(0)).sum(),
    "delta": lambda delta: nn.huber_loss(X, 0 * X, delta=delta + 0.1),
    "warmup_steps": lambda steps: optim.cosine_decay(1.0, 10, warmup_steps=8 * steps)(3),
    "boundaries": lambda at: optim.piecewise_constant([-1, 8 * at], [1.0, 2.0, 3.0])(3),
}
over_all = pytest.mark.parametrize(
    "over",
    [wg.vmap, lambda f: wg.jit(wg.vmap(f)), lambda f: lambda xs: wg.scan(lambda c, x: (c, f(x)), 0, xs)[1]],
    ids=["vmap", "jit", "scan"],
)


@over_all
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.heavy
def test_one_that_python_cannot_read_works_and_is_checked(over, name):
    f, values = OPTIONS[name], np.array([0.0, 0.25, 0.5, 1.0])
    assert_close(over(f)(values), [f(x).item() for x in values])
    for wrong in (-1.0, np.nan):
        with pytest.raises(ValueError, match=name[:7]):
            over(f)(np.array([0.5, wrong]))


@pytest.mark.parametrize("wrap", [lambda f: f, wg.jit], ids=["eager", "jit"])
def test_one_that_is_zero_has_its_derivative(wrap):
    costs = -scipy.special.log_softmax(X, 1)
    derivative = lambda name: wg.grad(wrap(OPTIONS[name]))(np.float64(0))
    assert_close(derivative("label_smoothing"), costs.mean() - costs[[0, 1], LABELS].mean())
    assert_close(derivative("rate"), X.sum())


def test_no_smoothing_ignores_an_impossible_class():
    assert nn.cross_entropy([[0.0, -np.inf]], [0], label_smoothing=wg.tensor(0.0)) == 0


@pytest.mark.parametrize("rate", [0.0, 0.5, 1.0])
@pytest.mark.parametrize(
    "f",
    [
        lambda rate: nn.dropout(wg.ones(9), rate),
        lambda rate: wg.vmap(lambda x: nn.dropout(x, rate))(wg.ones((2, 9))),
        lambda rate: wg.scan(lambda _, x: (None, nn.dropout(x, rate)), None, wg.ones((2, 9)))[1],
    ],
    ids=["plain", "vmap", "scan"],
)
def test_a_traced_rate_draws_as_the_number_does(f, rate):
    def run(f):
        wg.random.seed(0)
        return [f(rate), wg.random.next_key()]

    assert_same(run(wg.jit(f)), run(f))


def test_a_rate_does_not_widen_what_it_drops_from():
    assert nn.dropout(wg.ones(3, wg.float16), wg.tensor(0.5)).dtype == wg.float16


def test_a_traced_correction():
    assert_close(wg.jit(lambda x, n: wg.var(x, correction=n))(X, 1), X.var(ddof=1))


@pytest.mark.parametrize("f", [wg.var, wg.std])
@pytest.mark.parametrize("correction", ["1", np.str_("1"), np.complex64(1 + 2j), np.ones(2)])
def test_a_correction_is_one_real_number(f, correction):
    with pytest.raises(TypeError, match=f"{f.__name__}: correction must be one real number"):
        f(X, correction=correction)


def test_a_wrong_one_is_shown_under_jit():
    with pytest.raises(ValueError, match=r"delta must be positive, not -1\.5$"):
        wg.jit(lambda delta: nn.huber_loss(X, X, delta=delta))(wg.tensor(-1.5))
