"""`lstsq` and its derivatives on design matrices that are rank-deficient, badly scaled or very tall."""

import numpy as np
import pytest
import scipy.linalg

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.derivatives import numerical_gradient
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit

la = wg.linalg


def seasonal_design(rows, period, dtype=np.float64):
    """Return columns for an intercept and each harmonic of `period`. The last sine is zero up to rounding."""
    t = np.arange(rows, dtype=dtype)
    waves = [f(2 * np.pi * k * t / period) for k in range(1, period // 2 + 1) for f in (np.sin, np.cos)]
    return np.stack([t**0, *waves], 1)


DESIGN_MATRICES = {
    "months": seasonal_design(48, 12),
    "hours": seasonal_design(240, 24),
    "fewer rows than harmonics": seasonal_design(9, 12),
    "an intercept and every category": np.c_[np.ones(60), np.eye(4)[np.arange(60) % 4]],
    "a repeated column in other units": normal(30, 2)[:, [0, 1, 1]] * [1, 1, 1000],
    "a column of zeros": normal(30, 3) * [1e4, 0, 1],
    "a column of noise": normal(30, 3) * [1, 1e-15, 1],
    "small units throughout": normal(30, 3) * 1e-20,
    "mixed units": normal(300, 3) * [1e-4, 1, 1e6],
    "wide": normal(3, 7) * 3.0 ** np.arange(7),
    "low rank": normal(40, 2) @ normal(2, 6, seed=1),
    "a polynomial": np.vander(np.linspace(0, 100, 50), 5),
    "zeros": np.zeros((4, 2)),
}


class TestLeastSquares:
    @pytest.mark.parametrize(("dtype", "tol"), [("float64", 1e-8), ("float32", 1e-4)])
    @pytest.mark.parametrize("name", DESIGN_MATRICES)
    def test_the_solution_and_rank_match_numpy(self, name, dtype, tol):
        a = DESIGN_MATRICES[name]
        b = 5 + normal(len(a), seed=3)
        expected, _, rank, _ = np.linalg.lstsq(a, b)
        fit = la.lstsq(a.astype(dtype), b.astype(dtype))
        assert fit.rank == rank
        np.testing.assert_allclose(fit.solution, expected, 0, tol * abs(expected).max())

    @pytest.mark.parametrize(
        ("column", "slope"), [(1.7e9 + 60 * np.arange(1000.0), 2e-3), (np.linspace(0, 1e-5, 1000, dtype="f"), 2e5)]
    )
    def test_a_line_is_found_in_any_units(self, column, slope):
        fit = la.lstsq(np.stack([np.ones_like(column), column], 1), 5 + slope * (column - column[0]))
        np.testing.assert_allclose(fit.solution, [5 - slope * column[0], slope], 1e-5)

    @eager_and_jit
    def test_a_tall_matrix_keeps_its_full_rank(self, wrap):
        a = np.vander(np.linspace(0, 30, 50_000, dtype=np.float32), 3)
        solve = wrap(lambda a, b: (la.lstsq(a, b), la.matrix_rank(a), la.pinv(a)))
        fit, rank, p = solve(a, a @ np.float32([1, 2, 3]))
        assert fit.rank == rank == 3
        assert_close(fit.solution, [1, 2, 3], 1e-5)
        assert_close(p.numpy() @ a.astype(float), np.eye(3), 1e-4)

    @pytest.mark.parametrize("start", [1e5, 1.6e7])
    def test_the_units_of_a_column_do_not_matter(self, start):
        t = np.arange(1000, dtype=np.float32)
        fit = la.lstsq(np.stack([t**0, start + t], 1), 3 * t)
        np.testing.assert_allclose(fit.solution, [-3 * start, 3], 1e-6)

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_dependent_columns_give_the_minimum_norm_solution(self, dtype):
        a, b = normal(5000, 2) @ normal(2, 4, seed=1) * [1, 100, 0.1, 1], normal(5000, seed=2)
        fit = la.lstsq(a.astype(dtype), b.astype(dtype))
        assert fit.rank == la.matrix_rank(a.astype(dtype)) == 2
        np.testing.assert_allclose(fit.solution, np.linalg.lstsq(a, b)[0], 1e-4)

    def test_a_column_of_rounding_errors_counts_as_zeros(self):
        k = np.arange(8.0)
        assert_close(la.lstsq(np.stack([k, np.sin(np.pi * k)], 1), k**2).solution, [(k**3).sum() / (k**2).sum(), 0])

    def test_gradients_over_many_rows(self):
        a, b, direction = normal(200_000, 2), normal(200_000, seed=1), normal(200_000, 2, seed=2)
        expected = numerical_gradient(lambda t: scipy.linalg.lstsq(a + t * direction, b)[0].sum(), 0.0)
        for solve in (lambda a: la.lstsq(a, b).solution, lambda a: la.pinv(a) @ b):
            assert_close((wg.grad(lambda a, solve=solve: solve(a).sum())(a) * direction).sum(), expected, 1e-8)

    def test_one_matrix_for_a_batch_of_right_hand_sides(self):
        a, b = normal(5, 3), normal(4, 5, 2, seed=1)
        fit = la.lstsq(a, b)
        assert_close(fit.solution, np.linalg.pinv(a) @ b)
        assert fit.rank.tolist() == 3
