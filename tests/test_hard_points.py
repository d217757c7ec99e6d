"""Values and derivatives where the textbook formula fails. Where no finite answer is right, it must be NaN."""

import itertools
import math

import numpy as np
import pytest
import scipy.linalg
from support import close, eager_and_jit, normal, same, slope

import wengert as wg

la, inf, nan = wg.linalg, math.inf, math.nan


def written_twice(x):
    y = wg.zeros(2, x.dtype)
    y[[0, 0]] = x
    return y.sum()


SLOPES = {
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
@pytest.mark.parametrize("case", SLOPES)
def test_slopes(wrap, case):
    f, x, expected = SLOPES[case]
    for derivative in (wg.grad, wg.jacfwd):
        np.testing.assert_allclose(wrap(derivative(f))(np.array(x, float)), expected, rtol=1e-12)


CURVATURES = {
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
@pytest.mark.parametrize("case", CURVATURES)
def test_curvatures(wrap, case):
    f, x, expected = CURVATURES[case]
    for outer, inner in itertools.product((wg.jacfwd, wg.jacrev), repeat=2):
        close(wrap(outer(inner(f)))(np.array(x, float)), expected)


@eager_and_jit
@pytest.mark.parametrize(("size", "rank"), [(1, 0), (2, 0), (2, 1), (3, 1), (3, 2), (5, 3), (5, 4)])
def test_the_determinant_of_a_singular_matrix_in_any_order(wrap, size, rank):
    rng, first, second = np.random.default_rng(size), wrap(wg.grad(la.det)), wrap(wg.hessian(la.det))
    singular = np.diag(np.arange(size) < rank) @ rng.integers(-3, 4, (size, size)).astype(float)
    for a in (singular, singular.T[::-1], singular[rng.permutation(size)], singular + singular[:1]):
        # The determinant is linear in each entry, so a step of any size gives its slope.
        close(first(a), slope(np.linalg.det, a, 0.5), 1e-10)
        close(second(a)[0, -1], slope(lambda a: slope(np.linalg.det, a, 0.5)[0, -1], a, 0.5), 1e-10)


@eager_and_jit
def test_the_third_derivative_of_the_determinant_at_the_identity(wrap):
    close(wrap(wg.grad(wg.grad(wg.grad(lambda t: la.det((1 + t) * np.eye(3))))))(np.float64(0)), 6)


@eager_and_jit
@pytest.mark.parametrize("a", [[[-1e8, 0], [0, -1]], [[1, 1e8], [0, -1]], [[-50, 1], [0, -60]]])
def test_expm_of_stiff_matrices(wrap, a):
    np.testing.assert_allclose(wrap(la.expm)(np.float32(a)), scipy.linalg.expm(np.float64(a)), rtol=1e-4)


def test_pinv_of_an_ill_conditioned_matrix_has_the_slope_of_inv():
    slopes = [wg.grad(lambda a, f=f: f(a).sum())(scipy.linalg.hilbert(8)) for f in (la.pinv, la.inv)]
    np.testing.assert_allclose(*slopes, rtol=1e-3)


@pytest.mark.parametrize(
    "f", [lambda a: la.eigh(a[:2] @ a[:2].mT.conj())[1], lambda a: la.svd(a, False).U, lambda a: la.svd(a.T, False).Vh]
)
def test_complex_vectors_keep_the_phase_that_they_come_with(f):
    loss = lambda x: f(x[0] + 1j * wg.asarray(x[1])).real.sum()
    close(wg.grad(loss)(normal(2, 3, 2)), slope(loss, normal(2, 3, 2)))


@eager_and_jit
def test_large_integers_keep_their_differences(wrap):
    t = wg.arange(10) + 1_700_000_000
    close(
        wrap(lambda t: [t.var(), wg.interp(t[1], t[:3:2], [0.0, 1.0]), wg.searchsorted(t, 1_700_000_004.0)])(t),
        [8.25, 0.5, 4],
    )
    same(wrap(lambda t: round(t * 5, -1))(t), np.round(t.numpy() * 5, -1))


@eager_and_jit
def test_small_terms_are_not_swamped(wrap):
    np.testing.assert_allclose(wrap(wg.logsumexp)(np.array([0.0, -40])), math.exp(-40))
    np.testing.assert_allclose(wrap(wg.grad(wg.grad(wg.asin)))(np.float32(3e-13)), 3e-13, rtol=1e-6)
    assert (
        0.45 < wrap(lambda x: wg.random.categorical(wg.random.key(0), x, shape=(2000,)).mean())(wg.full(2, 1e8)) < 0.55
    )


def rebuilt(a):
    w, v = la.eigh(a)
    return ((v * wg.exp(w)) @ v.T)[0, 1]


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (rebuilt, np.linalg.qr(normal(3, 3))[0] @ np.linalg.qr(normal(3, 3))[0].T),
        (lambda a: la.eigvals(a).real.max(), np.array([[1.0, 1], [0, 1]])),
        (lambda a: la.qr(a).Q.sum(), np.ones((3, 2))),
        (lambda a: la.svd(a, False).U.sum(), np.ones((3, 2))),
        (lambda a: la.pinv(a, rtol=0.5).sum(), np.diag([1.0, 0.3])),
        (lambda a: la.slogdet(a).logabsdet, np.ones((2, 2))),
    ],
)
def test_a_derivative_that_rounding_would_decide_is_nan(f, a):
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
def test_a_failed_matrix_spoils_only_itself(wrap, f, bad):
    good = np.array([[2.0, 0.5], [0.5, 1]])
    stack, loss = np.stack([good, bad]), lambda a: abs(f(a)).sum()
    assert wg.isnan(wrap(f)(stack)[1]).all()
    same([wrap(f)(stack)[0], wrap(wg.grad(loss))(stack)[0]], [f(good), wg.grad(loss)(good)])


@eager_and_jit
def test_long_float32_totals(wrap):
    x = wg.full(3_000_000, 0.1)
    totals = wrap(
        lambda x: [
            wg.cumulative_sum(x)[-1],
            wg.segment_sum(x, wg.zeros(x.size, wg.int8), 1)[0],
            wg.vecdot(x, x) * 10,
            wg.dot(x, x) * 10,
            wg.convolve(x, x, "valid")[0] * 10,
            wg.grad(lambda w: (w[wg.zeros(x.size, wg.int8)] * x).sum())(x[:1])[0],
            la.vector_norm(x) ** 2 * 10,
        ]
    )(x)
    close(totals, [300_000] * 7, 1e-5)


@eager_and_jit
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
class TestHalves:
    def test_every_value_widens_and_every_midpoint_rounds_as_in_numpy(self, wrap, half):
        dtype = getattr(wg, half)
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        with np.errstate(all="ignore"):
            wide = every.astype(np.float32)
            middles = wide[:-1] / 2 + wide[1:] / 2
            x = np.concatenate(
                [wide, middles, np.nextafter(middles, 0), np.nextafter(middles, inf), np.float32([65519, 65520, 1e30])]
            )
            expected = x.astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(wrap(lambda x: wg.astype(x, wg.float32))(every), wide)
        np.testing.assert_array_equal(wrap(lambda x: wg.astype(x, dtype))(x).astype(wg.float32), expected)

    def test_repeated_reads_add_up_in_float32(self, wrap, half):
        assert float(wrap(wg.grad(lambda w: w[np.zeros(4096, int)].sum()))(wg.ones(1, half))[0]) == 4096

    def test_arithmetic_is_in_float32(self, wrap, half):
        x = wg.full(100_000, 300, half)
        results = wrap(
            lambda x: [
                x.mean(),
                (x / 1e5)[0] * 1e5,
                la.vector_norm(x[:4]) / 2,
                wg.grad(lambda s: (s * x / 1e5).sum())(x[0]),
            ]
        )(x)
        assert {y.dtype for y in results} == {x.dtype}
        close([float(y) for y in results], [300] * 4, 1e-2)


@eager_and_jit
def test_complex_gradients_descend(wrap):
    loss, z = lambda z: abs(wg.exp(z) - (1 + 2j)) ** 2, wg.asarray(np.complex128(0))
    step = wrap(lambda z: z - 0.05 * wg.grad(loss)(z))
    for _ in range(200):
        z = step(z)
    close(z, np.log(1 + 2j))


def test_the_gradient_of_a_real_variable_stays_real():
    x = wg.tensor(2.0, requires_grad=True)
    abs(x * (3 + 4j)).backward()
    same(x.grad, np.float32(5))


class TestSizesThatDependOnValues:
    def test_unique_and_nonzero(self):
        x = np.array([[3, nan, 0], [3, -0.0, nan]])
        same(tuple(wg.unique_all(x)), tuple(np.unique_all(x)))
        same(
            [wg.unique_values(x), *wg.unique_counts(x), *wg.unique_inverse(x)],
            [np.sort(np.unique_values(x)), *np.unique_counts(x), *np.unique_inverse(x)],
        )
        same(wg.nonzero(x), np.nonzero(x))

    def test_they_are_differentiable(self):
        close(wg.grad(lambda x: (wg.unique_values(x) ** 2).sum() + x[x > 1].sum())(wg.tensor([2.0, 1, 3])), [5, 2, 7])

    @pytest.mark.parametrize("f", [wg.nonzero, wg.unique_all, lambda x: x[x > 0], lambda x: wg.repeat(x, x)])
    def test_vmap_refuses_them_and_names_where(self, f):
        with pytest.raises(TypeError, match=r"vmap.*where"):
            wg.vmap(f)(wg.ones((2, 2), wg.int64))


@eager_and_jit
def test_sorting_puts_nan_last_and_keeps_equal_zeros_in_order(wrap):
    x = np.array([0.0, nan, -0.0, inf, -nan, -inf, 0.0])
    assert wrap(wg.argsort)(x).tolist() == [5, 0, 2, 6, 3, 1, 4]
    for side in ("left", "right"):
        same(wrap(lambda x, side=side: wg.searchsorted(wg.sort(x), x, side))(x), np.searchsorted(np.sort(x), x, side))
    same(wrap(wg.sort)(normal(9, 3001)), np.sort(normal(9, 3001)))


@pytest.mark.parametrize("wrap", [lambda f: f, wg.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_norms_at_every_scale(wrap, dtype):
    row, limits = np.linspace(0.01, 1, 2000) * np.resize([1, -1], 2000), np.finfo(dtype)
    scales = 2.0 ** np.arange(limits.minexp + 7, limits.maxexp - 12, 1 if dtype == "f" else 3)
    norms, deviations = wrap(lambda x: (la.vector_norm(x, axis=1), x.std(1)))(wg.asarray(scales[:, None] * row, dtype))
    np.testing.assert_allclose(norms / scales, np.linalg.norm(row), 8 * limits.eps)
    np.testing.assert_allclose(deviations / scales, row.std(), 8 * limits.eps)


def test_a_complex_constant_keeps_the_signs_of_its_zeros():
    sides = np.array([complex(-1, 0.0), complex(-1, -0.0)])
    assert wg.jit(lambda keep: wg.sqrt(wg.where(keep, sides, 0)))(wg.ones(2, bool)).tolist() == [1j, -1j]
