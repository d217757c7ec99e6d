"""An unselected part of a result does not affect the gradient, even if it overflows or has no derivative."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.derivatives import numerical_gradient
from tests.support.inputs import normal
from tests.support.jit import eager_and_heavy_jit, eager_and_jit

la = wg.linalg
DEPENDENT = np.c_[normal(4, 2), normal(4, 2).sum(1), normal(4, seed=1)]

PARTS = {
    "a left singular vector": (lambda a: la.svd(a).U[0, 0] ** 2, normal(4, 1) * normal(3, seed=1)),
    "a right singular vector": (lambda a: la.svd(a, False).Vh[0, 1] ** 2, normal(3, 1) * normal(5, seed=1)),
    "a complex singular vector": (lambda a: abs(la.svd(a * (1 + 2j)).U[0, 0]), normal(3, 1) * normal(3, seed=1)),
    "an approximation of low rank": (
        lambda a: ((r := la.svd(a)).U[:, :2] * r.S[:2] @ r.Vh[:2])[0, 1],
        normal(5, 2) @ normal(2, 4, seed=1),
    ),
    "an eigenvector": (lambda a: la.eigh(a).eigenvectors[0, -1] ** 2, np.eye(3) + np.outer([1, 2, 3], [1, 2, 3])),
    "a general eigenvector": (lambda a: abs(la.eig(a).eigenvectors[:, 0]).sum(), np.diag([3.0, 1, 1])),
    "an eigenvalue beside a defective one": (
        lambda a: la.eigvals(a).real.max(),
        np.array([[3.0, 1, 2], [0, 1, 1], [0, 0, 1]]),
    ),
    "the columns of Q before a dependent one": (lambda a: la.qr(a).Q[:, :2].sum(), DEPENDENT),
    "the rows of R before a dependent column": (lambda a: la.qr(a, "complete").R[:2].sum(), DEPENDENT),
}


@eager_and_heavy_jit
@pytest.mark.parametrize("case", PARTS)
def test_a_differentiable_part_of_a_decomposition_keeps_its_derivative(wrap, case):
    f, a = PARTS[case]
    for derivative in (wg.grad, wg.jacfwd):
        assert_close(wrap(derivative(f))(a), numerical_gradient(f, a))


@eager_and_heavy_jit
@pytest.mark.parametrize(
    "f",
    [
        lambda a: la.svd(a).U, lambda a: la.eigh(a).eigenvectors, lambda a: la.eig(a).eigenvectors, la.svdvals,
        la.eigvalsh, la.eigvals, la.det, la.pinv, la.expm, lambda a: la.lstsq(a, a[..., :1] ** 2).solution,
        lambda a: wg.prod(a, -1), lambda a: wg.cumulative_prod(a, -1), lambda a: a.var(-1), lambda a: a.std(-1),
        lambda a: la.slogdet(a).logabsdet, la.inv, la.cholesky, lambda a: la.qr(a).Q, lambda a: la.solve(a, a * a),
        lambda a: wg.fft.rfft(wg.sin(a)),
    ],
)  # fmt: skip
def test_an_unused_matrix_of_a_stack_has_a_gradient_of_zero(wrap, f):
    good = np.array([[2.0, 0.5], [0.3, 1]])
    found = wrap(wg.grad(lambda stack: abs(f(stack)[0]).sum()))(np.stack([good, good * np.nan]))
    assert_close(found, [numerical_gradient(lambda a: abs(f(a)).sum(), good), np.zeros((2, 2))])


@eager_and_jit
@pytest.mark.parametrize("later", [1e200, np.inf, np.nan])
def test_later_factors_do_not_affect_the_gradient_of_a_cumulative_product(wrap, later):
    f, x = lambda x: wg.cumulative_prod(x)[:3].sum(), np.array([2, 3, 5, *[later] * 6])
    assert_close(wrap(wg.grad(f))(x), [19, 12, 6, *[0] * 6])
    assert_close(wrap(wg.hessian(f))(x)[:3, :3], [[0, 6, 3], [6, 0, 2], [3, 2, 0]])


@eager_and_jit
def test_partial_products_may_leave_the_range_of_float32(wrap):
    x = np.float32([1e-30, 1e-30, 1e30, 1e30])
    np.testing.assert_allclose(wrap(wg.grad(lambda x: wg.cumulative_prod(x)[-1]))(x), 1 / x, 1e-6)


def unrolled(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, wg.stack(ys)


def roots(scan, x):
    return scan(lambda c, v: (c, wg.sqrt(v)), 0.0, x)[1]


def closed_over(scan, x):
    each = wg.sqrt(x)
    return scan(lambda c, v: (c + each[0] * v, v), 0.0, wg.ones(2, dtype=x.dtype))[0]


LOOPS = {
    "a stacked output": lambda scan, x: roots(scan, x)[0],
    "outputs by where": lambda scan, x: wg.where(x > 0, roots(scan, x), 0).sum(),
    "the scanned sequence": lambda scan, x: scan(lambda c, v: (c, 2 * v), 0.0, wg.sqrt(x))[1][0],
    "the steps up to an output": lambda scan, x: scan(lambda c, v: (c + wg.sqrt(v),) * 2, 0.0, x)[1][0],
    "a part of the carry": lambda scan, x: scan(lambda c, v: (wg.sqrt(c), v), wg.sqrt(x), x)[0][0],
    "the outputs beside an unused carry": lambda scan, x: scan(lambda c, v: (c + wg.sqrt(v), v), 0.0, x)[1].sum(),
    "the last of the carries": lambda scan, x: scan(lambda c, v: (wg.sqrt(v), v), 0.0, x[::-1])[0],
    "a carry that the next step selects from": lambda scan, x: scan(lambda c, v: (wg.sqrt(x) + c[0], v), x, wg.ones(2))[
        0
    ][0],
    "a tensor that the body closes over": closed_over,
    "a loop in a loop": lambda scan, x: scan(lambda c, v: (c, roots(scan, v)), 0.0, wg.stack([x, x]))[1][1, 0],
    "a loop in a loop, of roots": lambda scan, x: scan(
        lambda c, v: (c, scan(lambda c, v: (c, 2 * v), 0.0, v)[1]), 0.0, wg.sqrt(wg.stack([x, x]))
    )[1][1, 0],
    "a compiled loop": lambda scan, x: wg.jit(lambda s: scan(lambda c, v: (c, 2 * v), 0.0, s)[1])(wg.sqrt(x))[0],
}
AT = np.array([4.0, 0, -1])


@eager_and_jit
@pytest.mark.parametrize("name", LOOPS)
def test_unselected_outputs_of_a_scan_have_a_gradient_of_zero(wrap, name):
    plain = lambda x: LOOPS[name](unrolled, wg.asarray(x))
    expected = [
        numerical_gradient(lambda t: plain([t, 1, 1] * np.ones(3)).item(), 4.0),
        *wg.grad(plain)(AT)[1:].tolist(),
    ]
    assert np.isfinite(expected).all()
    assert_close(wrap(wg.grad(lambda x: LOOPS[name](wg.scan, x)))(AT), expected, 1e-6)


@eager_and_jit
@pytest.mark.parametrize(
    "f",
    [
        lambda x: wg.while_loop(lambda c: c[0] > 3, wg.sqrt, x)[0],
        lambda x: wg.while_loop(lambda c: c[0] > 3, lambda c: c - 2, wg.sqrt(x) + 2)[0],
        lambda x: wg.remat(wg.sqrt)(x)[0],
        lambda x: wg.remat(lambda s: s[0])(wg.sqrt(x)),
        lambda x: wg.cond(x[0] > 0, lambda s: s[0], lambda s: s.sum(), wg.sqrt(x)),
        lambda x: wg.cond(x[0] > 0, lambda s, t: s, lambda s, t: t, wg.sqrt(x[0]), wg.sqrt(x[1])),
    ],
)
@pytest.mark.heavy
def test_a_selection_passes_through_other_control_flow(wrap, f):
    assert_close(wrap(wg.grad(f))(AT), [0.25, 0, 0])
    assert_close(wrap(wg.vmap(wg.grad(f)))(np.stack([AT, AT])), [[0.25, 0, 0]] * 2)
    assert_close(wrap(wg.jvp)(wg.grad(f), (AT,), (np.ones(3),))[1], [-1 / 32, 0, 0])
