"""`vmap` of loops and branches: which values get a batch axis, and when the lanes run in turn."""

import re

import numpy as np
import pytest

import wengert as wg
from tests.support.heavy import sample_cases
from wengert.interpreters.control.batch_analysis import BatchAnalysis

SIZE = 1000
X = np.random.default_rng(0).normal(size=(3, SIZE))
LENGTHS = np.array([SIZE, 0, 40])


def running_sum(x, n):
    def step(i, y):
        y[i] = y[i - 1] + x[i]
        return y

    return wg.fori_loop(1, n, step, wg.zeros_like(x))


def sum_of_positives(x, n):
    def step(i, y):
        def add(y):
            y[i] = x[i] * (i < n)
            return y

        return wg.cond(x[i] > 0, add, lambda y: y, y)

    return wg.fori_loop(1, SIZE, step, wg.zeros_like(x))


def rows_of_running_sums(x, n):
    return wg.fori_loop(0, 2, lambda _, y: y + running_sum(x, n) / 2, wg.zeros_like(x))


def expected(f, x, n):
    inside = (np.arange(SIZE) > 0) & (np.arange(SIZE) < n)
    return x * inside * (x > 0) if f is sum_of_positives else np.cumsum(x * inside) * inside


def selects_whole_arrays(program):
    return bool(re.search(rf"\[3, ?{SIZE}\] = where", str(program)))


@pytest.mark.parametrize("f", [running_sum, sum_of_positives, rows_of_running_sums])
def test_lanes_that_write_different_elements_select_no_whole_arrays(f):
    assert not selects_whole_arrays(wg.make_program(wg.vmap(f))(X, LENGTHS))
    actual = wg.jit(wg.vmap(f))(X, LENGTHS)
    np.testing.assert_allclose(actual.numpy(), [expected(f, *lane) for lane in zip(X, LENGTHS, strict=True)])


@pytest.mark.heavy
def test_derivatives_of_lanes_in_turn():
    def total(x, n):
        return running_sum(x, n).sum()

    slopes = np.maximum(LENGTHS[:, None] - np.arange(SIZE), 0) * (np.arange(SIZE) > 0)
    np.testing.assert_allclose(wg.jit(wg.vmap(wg.grad(total)))(X, LENGTHS).numpy(), slopes)
    shared = wg.jit(wg.grad(lambda x: wg.vmap(total, (None, 0))(x, LENGTHS).sum()))(X[0])
    np.testing.assert_allclose(shared.numpy(), slopes.sum(0))
    _, tangent = wg.jit(lambda x: wg.jvp(lambda x: wg.vmap(total)(x, LENGTHS), (x,), (x,)))(X)
    np.testing.assert_allclose(tangent.numpy(), (slopes * X).sum(1))


def prefix_in_loop(x, n):
    return wg.fori_loop(0, 3, lambda i, total: total + x[: n + i].sum(), x[0] * 0)


def prefix_in_branch(x, n):
    return wg.cond(x[0] < 100, lambda: x[:n].sum() + x[: n + 1].sum() + x[: n + 2].sum(), lambda: x[0])


def prefix_in_diverging_loop(x, n):
    return wg.fori_loop(n, n + 3, lambda i, total: total + x[:i].sum(), x[0] * 0)


@pytest.mark.parametrize("f", sample_cases([prefix_in_loop, prefix_in_branch, prefix_in_diverging_loop], 3))
def test_slices_whose_length_differs_by_lane(f):
    x, lengths = X[:, :9], np.array([5, 0, 2])
    counts = np.clip(lengths[:, None] + 2 - np.arange(9), 0, 3)
    np.testing.assert_allclose(wg.jit(wg.vmap(f))(x, lengths).numpy(), (counts * x).sum(1))
    np.testing.assert_allclose(wg.jit(wg.vmap(wg.grad(f)))(x, lengths).numpy(), counts)


def test_a_result_may_depend_on_its_lane_through_a_size_alone():
    def count(n):
        return wg.fori_loop(0, 2, lambda i, total: total + wg.ones_like(wg.ones(9)[: n + i]).sum(), wg.zeros(()))

    assert wg.vmap(count)(np.array([5, 0, 2])).tolist() == [11, 1, 5]


def test_a_shared_condition_leaves_the_counter_unbatched():
    def halve(x, n):
        return wg.while_loop(lambda state: state[0] < n, lambda state: (state[0] + 1, state[1] / 2), (0, x))

    f = wg.vmap(halve, (0, None), (None, 0))
    assert not selects_whole_arrays(wg.make_program(f)(X, wg.tensor(3)))
    count, halved = f(X, wg.tensor(3))
    assert count.tolist() == 3
    np.testing.assert_array_equal(halved.numpy(), X / 8)


def test_a_condition_becomes_batched_through_the_carry():
    def steps(x):
        state = wg.while_loop(lambda s: s[1] < 10, lambda s: (s[0] + 1, s[1] + s[2], s[2] + x), (0, 0, 0))
        return state[0]

    assert wg.vmap(steps)(np.array([1, 10])).tolist() == [5, 2]


def test_steps_on_whole_arrays_stay_in_lockstep():
    program = wg.make_program(wg.vmap(lambda x, n: wg.fori_loop(0, n, lambda _, y: wg.sin(y), x)))(X, LENGTHS)
    assert selects_whole_arrays(program)


def test_callbacks_keep_the_order_of_lockstep():
    seen = []

    def f(x, n):
        def step(i, y):
            wg.callback(lambda i, n: seen.append((int(i), int(n))), None, i, n)
            y[i] = 1
            return y

        return wg.fori_loop(0, n, step, x)

    wg.vmap(f)(X, np.array([2, 1, 3]))
    assert seen == [(0, 2), (0, 1), (0, 3), (1, 2), (1, 3), (2, 3)]


def test_a_collective_keeps_lockstep():
    def f(x, n):
        def step(i, y):
            y[i] = wg.psum(x[i], "lanes")
            return y

        return wg.fori_loop(0, n, step, wg.zeros_like(x))

    actual = wg.vmap(f, axis_name="lanes")(X, np.array([2, 2, 2]))
    np.testing.assert_allclose(actual[:, :2].numpy(), np.tile(X[:, :2].sum(0), (3, 1)))


def test_an_empty_batch_of_diverging_loops():
    assert wg.vmap(running_sum)(X[:0], LENGTHS[:0]).shape == (0, SIZE)


def test_the_analysis_of_a_nest_is_not_exponential_in_its_depth(monkeypatch):
    def nest(depth, x):
        if not depth:
            return x + 1
        # Each fixed point needs three rounds, in which the batch axis spreads from `x` to `b` and then to `a`.
        zero = wg.zeros((), dtype=x.dtype)
        (a, _), _ = wg.scan(lambda c, _: ((c[1], nest(depth - 1, c[0] + x)), None), (zero, zero), wg.zeros(2))
        return a

    calls = []
    of_op = BatchAnalysis.of_op
    monkeypatch.setattr(BatchAnalysis, "of_op", lambda *args: calls.append(None) or of_op(*args))
    wg.make_program(wg.vmap(lambda x: nest(8, x)))(wg.ones(3))
    assert 8 <= len(calls) < 2**8
