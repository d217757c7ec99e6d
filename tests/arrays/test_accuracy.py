"""Array functions stay accurate on large integers, long sums, NaN and signed zeros."""

import math

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit

la, inf, nan = wg.linalg, math.inf, math.nan


@eager_and_jit
def test_large_integers_keep_their_differences(wrap):
    t = wg.arange(10) + 1_700_000_000
    assert_close(
        wrap(lambda t: [t.var(), wg.interp(t[1], t[:3:2], [0.0, 1.0]), wg.searchsorted(t, 1_700_000_004.0)])(t),
        [8.25, 0.5, 4],
    )
    assert_same(wrap(lambda t: round(t * 5, -1))(t), np.round(t.numpy() * 5, -1))


@eager_and_jit
def test_small_terms_are_not_rounded_away(wrap):
    np.testing.assert_allclose(wrap(wg.logsumexp)(np.array([0.0, -40])), math.exp(-40))
    np.testing.assert_allclose(wrap(wg.grad(wg.grad(wg.asin)))(np.float32(3e-13)), 3e-13, rtol=1e-6)
    assert (
        0.45 < wrap(lambda x: wg.random.categorical(wg.random.key(0), x, shape=(2000,)).mean())(wg.full(2, 1e8)) < 0.55
    )


@eager_and_jit
def test_long_float32_sums_stay_accurate(wrap):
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
    assert_close(totals, [300_000] * 7, 1e-5)


@eager_and_jit
def test_sorting_puts_nan_last_and_keeps_equal_zeros_in_order(wrap):
    x = np.array([0.0, nan, -0.0, inf, -nan, -inf, 0.0])
    assert wrap(wg.argsort)(x).tolist() == [5, 0, 2, 6, 3, 1, 4]
    for side in ("left", "right"):
        assert_same(
            wrap(lambda x, side=side: wg.searchsorted(wg.sort(x), x, side))(x), np.searchsorted(np.sort(x), x, side)
        )
    assert_same(wrap(wg.sort)(normal(9, 3001)), np.sort(normal(9, 3001)))


def test_round_does_not_overflow_in_intermediate_steps():
    assert round(wg.tensor(100, wg.float16), 3).item() == 100
    assert [round(wg.tensor(1.5), n).item() for n in (39, -46, 308)] == [1.5, 0, 1.5]


def test_expm1_of_a_complex_negative_zero_is_positive_zero():
    for f in (wg.expm1, wg.jit(wg.expm1)):
        assert not np.signbit(f(wg.asarray(complex(-0.0, 0.0))).numpy().real)


def test_a_diagonal_far_outside_the_matrix_leaves_zeros():
    assert [wg.eye(2, k=k).tolist() for k in (2**63, -(10**30))] == [[[0, 0], [0, 0]]] * 2


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_a_nan_reaches_only_the_outputs_of_a_convolution_that_it_overlaps(mode):
    signal, compiled = np.arange(1.0, 6.0), wg.jit(lambda a, v: wg.convolve(a, v, mode))
    for position in range(4):
        kernel = np.where(np.arange(4) == position, np.nan, np.arange(2.0, 6.0))
        for actual in (wg.convolve(signal, kernel, mode), compiled(signal, kernel)):
            np.testing.assert_allclose(actual, np.convolve(signal, kernel, mode))
