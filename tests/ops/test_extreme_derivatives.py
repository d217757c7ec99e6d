"""First and second derivatives at points where the textbook formula overflows or divides by zero."""

import itertools
import math

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.jit import eager_and_jit

la, inf, nan = wg.linalg, math.inf, math.nan


def written_twice(x):
    y = wg.zeros(2, x.dtype)
    y[[0, 0]] = x
    return y.sum()


FIRST_DERIVATIVES = {
    "a running product with zeros": (lambda x: wg.cumulative_prod(x).sum(), [2, 0, 3, 0], [1, 8, 0, 0]),
    "a product that is finite only in order": (wg.prod, [1e200, 1e-200, 1e200, 1e-200], [1e-200, 1e200, 1e-200, 1e200]),
    "selu at zero": (lambda x: wg.nn.selu(x).sum(), [0], [1.0507009873554805]),
    "a length at zero": (la.vector_norm, [0, 0], [0, 0]),
    "a tiny length": (la.vector_norm, [3e-200, 4e-200], [0.6, 0.8]),
    "a huge length": (la.vector_norm, [3e200, 4e200], [0.6, 0.8]),
    "a 3-norm at zero": (lambda x: la.vector_norm(x, ord=3), [0, 0], [0, 0]),
    "a huge 3-norm": (lambda x: la.vector_norm(x, ord=3), [1e200, 0], [1, 0]),
    "a tiny length, squared": (lambda x: la.vector_norm(x) ** 2, [3e-100, 4e-100], [6e-100, 8e-100]),
    "a huge deviation, squared": (lambda x: x.std() ** 2, [1e100, 3e100], [-1e100, 1e100]),
    "a tiny deviation": (wg.std, [1e-200, 3e-200], [-0.5, 0.5]),
    "the nuclear norm at zero": (lambda a: la.matrix_norm(a, ord="nuc"), np.zeros((2, 2)), np.zeros((2, 2))),
    "the spectral norm at a tie": (lambda a: la.matrix_norm(a, ord=2), np.eye(2), np.eye(2) / 2),
    "hypot at the origin": (lambda x: wg.hypot(x[0], x[1]), [0, 0], [0, 0]),
    "a tiny angle's legs": (lambda x: wg.atan2(x[0], x[1]), [1e-200, 1e-200], [5e199, -5e199]),
    "asinh far out": (wg.asinh, 1e200, 1e-200),
    "acosh far out": (wg.acosh, 1e200, 1e-200),
    "expm1 far down": (wg.expm1, -100, math.exp(-100)),
    "a quotient of huge numbers": (lambda x: x[0] / x[1], [1e200, 1e200], [1e-200, -1e-200]),
    "logaddexp of infinities": (
        lambda x: wg.logaddexp(x[0], x[1]) + wg.logaddexp(x[2], x[0]),
        [-inf, -inf, 3],
        [0.5, 0.5, 1],
    ),
    "logaddexp far apart": (lambda x: wg.logaddexp(x[0], x[1]), [0, -100], [1, math.exp(-100)]),
    "logsumexp of huge equals": (wg.logsumexp, [1e300, 1e300], [0.5, 0.5]),
    "a row of -inf beside another": (
        lambda x: wg.logsumexp(wg.logsumexp(x, 1)),
        [[-inf, -inf], [0, 0]],
        [[0, 0], [0.5, 0.5]],
    ),
    "nanmean": (wg.nanmean, [1, nan, 3], [0.5, 0, 0.5]),
    "a median between infinities": (wg.median, [inf, 2, -inf], [0, 1, 0]),
    "the last of repeated writes": (written_twice, [1, 2], [0, 1]),
    "a zero matrix's determinant": (la.det, np.zeros((3, 3)), np.zeros((3, 3))),
    "a determinant that underflows": (la.det, np.eye(2) * 1e-200, np.eye(2) * 1e-200),
    "eigenvalues that repeat": (lambda a: wg.exp(la.eigvalsh(a)).sum(), np.zeros((3, 3)), np.eye(3)),
    "expm at zero": (lambda a: la.trace(la.expm(a)), np.zeros((2, 2)), np.eye(2)),
    "a modulus at zero": (lambda x: abs(x[0] + 1j * x[1]), [0, 0], [0, 0]),
}


@eager_and_jit
@pytest.mark.parametrize("case", FIRST_DERIVATIVES)
def test_first_derivatives(wrap, case):
    f, x, expected = FIRST_DERIVATIVES[case]
    for derivative in (wg.grad, wg.jacfwd):
        np.testing.assert_allclose(wrap(derivative(f))(np.array(x, float)), expected, rtol=1e-12)


SECOND_DERIVATIVES = {
    "a product with two zeros": (wg.prod, [0, 0, 5], [[0, 5, 0], [5, 0, 0], [0, 0, 0]]),
    "a running product": (lambda x: wg.cumulative_prod(x).sum(), [0, 0, 5], [[0, 6, 0], [6, 0, 0], [0, 0, 0]]),
    "softplus at zero": (lambda x: wg.logaddexp(x, 0), 0, 0.25),
    "powers at zero": (lambda x: (x ** np.arange(4.0)).sum(), 0, 2),
    "a power at a zero exponent": (lambda x: x[0] ** x[1], [2, 0], [[0, 0.5], [0.5, math.log(2) ** 2]]),
    "logsumexp beside -inf": (wg.logsumexp, [-inf, 0, 0], [[0, 0, 0], [0, 0.25, -0.25], [0, -0.25, 0.25]]),
    "a modulus at zero has none": (lambda x: abs(x * 1j) ** 2, 0, nan),
    "the variance of equals": (wg.var, [2, 2], [[0.5, -0.5], [-0.5, 0.5]]),
    "complex log1p at zero": (lambda x: wg.log1p(1j * x).real, 0, 1),
}


@eager_and_jit
@pytest.mark.parametrize("case", SECOND_DERIVATIVES)
@pytest.mark.heavy
def test_second_derivatives(wrap, case):
    f, x, expected = SECOND_DERIVATIVES[case]
    for outer, inner in itertools.product((wg.jacfwd, wg.jacrev), repeat=2):
        assert_close(wrap(outer(inner(f)))(np.array(x, float)), expected)


@eager_and_jit
def test_complex_gradients_descend(wrap):
    loss, z = lambda z: abs(wg.exp(z) - (1 + 2j)) ** 2, wg.asarray(np.complex128(0))
    step = wrap(lambda z: z - 0.05 * wg.grad(loss)(z))
    for _ in range(200):
        z = step(z)
    assert_close(z, np.log(1 + 2j))


def test_the_gradient_of_a_real_variable_stays_real():
    x = wg.tensor(2.0, requires_grad=True)
    abs(x * (3 + 4j)).backward()
    assert_same(x.grad, np.float32(5))
