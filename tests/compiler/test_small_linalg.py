"""Linear algebra on small matrices, which compiled loops and batches compute without LAPACK."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
import scipy.linalg

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.derivatives import numerical_gradient
from tests.support.inputs import normal
from tests.support.plans import compile_plan
from wengert.compiler.kernels import HostCall, walk_steps
from wengert.ops.decompositions import Solve
from wengert.ops.determinants import Det

la, inf, nan = wg.linalg, np.inf, np.nan
BATCH = 67  # Enough matrices to be compiled, and not a whole number of vectors.
heavy = pytest.mark.heavy


def host_calls(f, *args):
    return [step.op.name for step in walk_steps(compile_plan(f, *args).steps) if isinstance(step, HostCall)]


def run_natively(f, *args):
    assert not host_calls(f, *args)
    return [x.numpy() for x in wg.jit(f)(*args)]


def assert_all_close(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        assert_close(x, y)


def run_on_each(f, matrices, dtype="d"):
    """Return the results of `f` for `matrices`, which are repeated to fill a batch."""
    batch = np.array(matrices, dtype)[np.arange(max(BATCH, len(matrices))) % len(matrices)]
    return [x[: len(matrices)] for x in run_natively(f, batch)]


def det_and_cofactors(a):
    return la.det(a), wg.grad(lambda a: la.det(a).sum())(a)


def exact_det(rows):
    if not rows:
        return 1
    return sum((-1) ** j * Fraction(x) * exact_det(minor(rows, 0, j)) for j, x in enumerate(rows[0]) if x)


def minor(rows, i, j):
    return [row[:j] + row[j + 1 :] for row in rows[:i] + rows[i + 1 :]]


def exact_cofactors(a):
    rows, n = np.asarray(a).tolist(), len(a)
    return np.array([[float((-1) ** (i + j) * exact_det(minor(rows, i, j))) for j in range(n)] for i in range(n)])


@pytest.mark.parametrize(
    ("n", "dtype"),
    [(3, "d"), *[pytest.param(n, dtype, marks=heavy) for n, dtype in [(1, "d"), (2, "f"), (5, "f"), (8, "d")]]],
)
def test_a_batch_matches_lapack(n, dtype):
    def routines(a, b, positive):
        triangular = la.solve_triangular(a, b), la.solve_triangular(a, b, lower=True)
        return la.solve(a, b), la.inv(a.mT), *triangular, la.cholesky(positive), *la.slogdet(a), *det_and_cofactors(a)

    a, b = normal(BATCH, n, n).astype(dtype), normal(BATCH, n, 6).astype(dtype)
    positive = a @ a.mT + np.eye(n, dtype=dtype)
    results = run_natively(routines, a, b, positive)
    a, b, positive = map(np.float64, (a, b, positive))
    expected = [
        np.linalg.solve(a, b),
        np.linalg.inv(a.mT),
        *[
            [scipy.linalg.solve_triangular(*system, lower=lower) for system in zip(a, b, strict=True)]
            for lower in (0, 1)
        ],
        np.linalg.cholesky(positive),
        *np.linalg.slogdet(a),
        np.linalg.det(a),
        np.linalg.det(a)[:, None, None] * np.linalg.inv(a).mT,
    ]
    for actual, value in zip(results, expected, strict=True):
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, value, rtol=1e-9 if dtype == "d" else 3e-7)


def test_a_failure_gives_nan_for_its_matrix_alone():
    good, indefinite = [[2, 0.5], [0.5, 1]], [[1, 2], [2, 1]]
    not_finite = [[[1, inf], [inf, 1]], [[inf, 0], [0, 1]], [[1, 0], [0, nan]]]
    matrices = [good, indefinite, [[1, 1], [1, 1]], [[0, 0], [0, 1]], *not_finite]
    results = run_on_each(
        lambda a: (la.inv(a), la.cholesky(a), la.solve_triangular(a, a), *det_and_cofactors(a)), matrices
    )
    del results[3]
    for result, successes in zip(results, [2, 1, 3, 4], strict=True):
        assert np.isfinite(result[:successes]).all()
        assert np.isnan(result[successes:]).all()


@heavy
def test_determinants_that_are_zero_or_not_finite():
    matrices = [[[1, 2], [2, 4]], [[0, 1], [0, 1]], [[inf, 0], [0, -1]], [[1, 0], [0, nan]], [[1, nan], [2, 1]]]
    det, sign, logarithm = run_on_each(lambda a: (la.det(a), *la.slogdet(a)), matrices)
    np.testing.assert_array_equal([det, logarithm], [[0, 0, -inf, nan, nan], [-inf, -inf, inf, nan, nan]])
    np.testing.assert_array_equal(sign[:3], [0, 0, -1])


@heavy
@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_cofactors_of_singular_matrices(n):
    rng = np.random.default_rng(n)
    matrices = [rng.integers(-2, 3, (n, k % n)) @ rng.integers(-2, 3, (k % n, n)) for k in range(BATCH)]
    det, cofactors = run_on_each(det_and_cofactors, matrices)
    assert_all_close([det, cofactors], [np.zeros(BATCH), np.array(list(map(exact_cofactors, matrices)))])


@heavy
@pytest.mark.parametrize(("dtype", "scale", "rtol"), [("d", 1e150, 1e-11), ("f", 1e18, 1e-6)])
def test_badly_scaled_matrices(dtype, scale, rtol):
    """Some partial products of the pivots overflow or underflow, although the results do not."""
    scales = [np.array(order) for order in set(itertools.permutations([scale] * 3 + [1 / scale] * 3))][:4]
    scales += [np.repeat([scale, 1 / scale], 3), np.repeat([1 / scale, scale], 3)]
    matrices = np.array([normal(6, 6) * s for x in scales for s in (x, x[:, None])], dtype)
    results = run_on_each(lambda a: (*det_and_cofactors(a), la.inv(a), la.slogdet(a)[1]), matrices, dtype)
    for a, *actual in zip(matrices, *results, strict=True):
        det, cofactors = float(exact_det(a.tolist())), exact_cofactors(a)
        for x, expected in zip(actual, [det, cofactors, cofactors.T / det, np.log(abs(det))], strict=True):
            np.testing.assert_allclose(x, expected, rtol)


@heavy
def test_determinants_at_the_ends_of_the_range():
    diagonals = [[5e-324, 1e308], [1e-160, -1e-160], [1e-200, 1e-200], [1e308, -1e308], [1.7e308, 1], [1e308, 0]]
    matrices = [np.diag(x)[::-1] for x in diagonals]
    det, cofactors, logarithm = run_on_each(lambda a: (*det_and_cofactors(a), la.slogdet(a)[1]), matrices)
    np.testing.assert_allclose(det, [-x * y for x, y in diagonals], 1e-15)
    np.testing.assert_allclose(cofactors, list(map(exact_cofactors, matrices)), 1e-15)
    np.testing.assert_allclose(logarithm, [*np.log(np.abs(diagonals[:-1])).sum(1), -inf], 1e-14)


def filter_step(xp, move, seen, mean, spread, total):
    mean, spread = move @ mean, move @ spread @ move.T + 0.1 * xp.eye(3, dtype=move.dtype)
    noise, surprise = spread + xp.eye(3, dtype=move.dtype), seen - mean
    weighted = xp.linalg.solve(noise, surprise)
    total = total + surprise @ weighted + xp.log(xp.linalg.det(noise))
    return mean + spread @ weighted, spread - spread @ xp.linalg.solve(noise, spread), total


def test_a_kalman_filter_and_its_gradient_run_without_lapack():
    move, seen, start = 0.5 * normal(3, 3), normal(5, 3), (np.zeros(3), np.eye(3), np.float64(0))

    def in_numpy(move):
        state = start
        for row in seen:
            state = filter_step(np, move, row, *state)
        return state[2]

    def compiled(move):
        return wg.fori_loop(0, 5, lambda t, state: filter_step(wg, move, wg.asarray(seen)[t], *state), start)[2]

    assert_all_close(
        run_natively(wg.value_and_grad(compiled), move), [in_numpy(move), numerical_gradient(in_numpy, move)]
    )


@heavy
def test_a_matrix_that_changes_in_place_is_factorized_again():
    def step(_, state):
        a, x = state
        x, a = la.solve(a, x), a.clone()
        a[0] += x
        return a, la.solve(a, x)

    a, x = start = normal(3, 3), normal(3)
    for _ in range(3):
        x = np.linalg.solve(a, x)
        a = a + np.outer([1, 0, 0], x)
        x = np.linalg.solve(a, x)
    assert_all_close(run_natively(lambda *state: wg.fori_loop(0, 3, step, state), *start), [a, x])


@heavy
def test_one_trace_serves_every_batch_size(monkeypatch):
    traces = []
    monkeypatch.setattr(Solve, "evaluate", None)
    monkeypatch.setattr(Det, "evaluate", None)

    def f(a, b):
        traces.append(None)
        a = a.reshape(-1, 3, 3)  # The order stays static, while the batch and the columns of `b` are symbolic.
        return la.solve(a, b), la.det(a)

    compiled = wg.jit(f, dynamic=True)
    for batch, columns in [(11, 2), (4, 9), (1000, 5)]:
        a, b = normal(batch, 3, 3), normal(batch, 3, columns)
        assert_all_close(compiled(a, b), (np.linalg.solve(a, b), np.linalg.det(a)))
    assert len(traces) == 1


def test_lapack_keeps_large_complex_and_single_matrices():
    for a in (normal(BATCH, 20, 20), 1j * normal(BATCH, 2, 2), normal(3, 3)):
        assert host_calls(la.det, a) == ["det"]
