"""Values and derivatives of linear algebra on singular, stiff and badly scaled matrices."""

import math

import numpy as np
import pytest
import scipy.linalg

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.derivatives import numerical_gradient
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit

la, inf, nan = wg.linalg, math.inf, math.nan


@eager_and_jit
@pytest.mark.parametrize(("size", "rank"), [(1, 0), (2, 0), (2, 1), (3, 1), (3, 2), (5, 3), (5, 4)])
@pytest.mark.heavy
def test_first_and_second_derivatives_of_det_at_a_singular_matrix(wrap, size, rank):
    rng, first, second = np.random.default_rng(size), wrap(wg.grad(la.det)), wrap(wg.hessian(la.det))
    singular = np.diag(np.arange(size) < rank) @ rng.integers(-3, 4, (size, size)).astype(float)
    for a in (singular, singular.T[::-1], singular[rng.permutation(size)], singular + singular[:1]):
        # The determinant is linear in each entry, so a step of any size gives the exact derivative.
        assert_close(first(a), numerical_gradient(np.linalg.det, a, 0.5), 1e-10)
        assert_close(
            second(a)[0, -1],
            numerical_gradient(lambda a: numerical_gradient(np.linalg.det, a, 0.5)[0, -1], a, 0.5),
            1e-10,
        )


@eager_and_jit
def test_the_third_derivative_of_the_determinant_at_the_identity(wrap):
    assert_close(wrap(wg.grad(wg.grad(wg.grad(lambda t: la.det((1 + t) * np.eye(3))))))(np.float64(0)), 6)


@eager_and_jit
@pytest.mark.parametrize("a", [[[-1e8, 0], [0, -1]], [[1, 1e8], [0, -1]], [[-50, 1], [0, -60]]])
def test_expm_of_stiff_matrices(wrap, a):
    np.testing.assert_allclose(wrap(la.expm)(np.float32(a)), scipy.linalg.expm(np.float64(a)), rtol=1e-4)


def test_pinv_of_an_ill_conditioned_matrix_has_the_gradient_of_inv():
    gradients = [wg.grad(lambda a, f=f: f(a).sum())(scipy.linalg.hilbert(8)) for f in (la.pinv, la.inv)]
    np.testing.assert_allclose(*gradients, rtol=1e-3)


@pytest.mark.parametrize(
    "f", [lambda a: la.eigh(a[:2] @ a[:2].mT.conj())[1], lambda a: la.svd(a, False).U, lambda a: la.svd(a.T, False).Vh]
)
def test_gradients_of_complex_vectors_follow_the_phase_convention(f):
    loss = lambda x: f(x[0] + 1j * wg.asarray(x[1])).real.sum()
    assert_close(wg.grad(loss)(normal(2, 3, 2)), numerical_gradient(loss, normal(2, 3, 2)))


def expm_entry_via_eigh(a):
    w, v = la.eigh(a)
    return ((v * wg.exp(w)) @ v.T)[0, 1]


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (expm_entry_via_eigh, np.linalg.qr(normal(3, 3))[0] @ np.linalg.qr(normal(3, 3))[0].T),
        (lambda a: la.eigvals(a).real.max(), np.array([[1.0, 1], [0, 1]])),
        (lambda a: la.qr(a).Q.sum(), np.ones((3, 2))),
        (lambda a: la.svd(a, False).U.sum(), np.ones((3, 2))),
        (lambda a: la.pinv(a, rtol=0.5).sum(), np.diag([1.0, 0.3])),
        (lambda a: la.slogdet(a).logabsdet, np.ones((2, 2))),
    ],
)
def test_a_derivative_that_depends_on_rounding_error_is_nan(f, a):
    assert wg.isnan(wg.grad(f)(a)).any()


@eager_and_jit
@pytest.mark.parametrize(
    ("f", "bad"),
    [
        (la.cholesky, -np.eye(2)), (la.inv, np.ones((2, 2))), (lambda a: la.solve_triangular(a, a), np.eye(2)[::-1]),
        (la.svdvals, np.full((2, 2), nan)), (la.eigvals, np.full((2, 2), inf)), (la.pinv, np.full((2, 2), nan)),
        (la.expm, np.full((2, 2), inf)), (la.eigvalsh, np.diag([nan, 1])),
    ],
)  # fmt: skip
@pytest.mark.heavy
def test_a_failed_matrix_gives_nan_for_its_batch_element_only(wrap, f, bad):
    good = np.array([[2.0, 0.5], [0.5, 1]])
    batch, loss = np.stack([good, bad]), lambda a: abs(f(a)).sum()
    assert wg.isnan(wrap(f)(batch)[1]).all()
    assert_same([wrap(f)(batch)[0], wrap(wg.grad(loss))(batch)[0]], [f(good), wg.grad(loss)(good)])


@pytest.mark.parametrize("wrap", [lambda f: f, wg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_norms_at_every_scale(wrap, dtype):
    row, limits = np.linspace(0.01, 1, 2000) * np.resize([1, -1], 2000), np.finfo(dtype)
    scales = 2.0 ** np.arange(limits.minexp + 7, limits.maxexp - 12, 1 if dtype == "f" else 3)
    norms, deviations = wrap(lambda x: (la.vector_norm(x, axis=1), x.std(1)))(wg.asarray(scales[:, None] * row, dtype))
    np.testing.assert_allclose(norms / scales, np.linalg.norm(row), 8 * limits.eps)
    np.testing.assert_allclose(deviations / scales, row.std(), 8 * limits.eps)
