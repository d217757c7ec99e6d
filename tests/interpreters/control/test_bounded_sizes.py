"""Slices and selections whose length is computed inside a loop, against NumPy and finite differences."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wengert as wg
import wengert.numpy as wnp
from tests.support.devices import webgpu_device
from tests.support.heavy import sample_cases
from wengert.interpreters.control.control_flow_op import walk_ops
from wengert.ops.size_values import BoundedSize

N = 5
RNG = np.random.default_rng(0)
A = RNG.uniform(0.1, 1, (N, N)) + N * np.eye(N)
ROW_STARTS, COLUMNS = np.array([0, 2, 2, 3, 6, 7]), np.array([0, 3, 1, 0, 2, 4, 4])


def python_loop(lower, upper, f):
    for i in range(lower, upper):
        f(i)


def traced_loop(lower, upper, f):
    wg.fori_loop(lower, upper, lambda i, _: f(i), None)


def cholesky(xp, loop, a):
    def row(i):
        def element(j):
            a[i, j] = (a[i, j] - xp.dot(a[i, :j], a[j, :j])) / a[j, j]

        loop(0, i, element)
        a[i, i] = xp.sqrt(a[i, i] - a[i, :i] @ a[i, :i])

    loop(0, N, row)


def elimination(xp, loop, a):
    def step(k):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= xp.outer(a[k + 1 :, k], a[k, k + 1 :])

    loop(0, N, step)


def slice_of_the_outer_loop(xp, loop, a):
    def row(i):
        head = a[i, :i] * 0.1

        def column(j):
            a[i, j] += head @ a[:i, j]

        loop(i, N, column)

    loop(0, N, row)


def reversed_prefix(xp, loop, a):
    def step(k):
        a[0, :k] += 0.1 * xp.flip(a[1, :k]) * a[0, :k][::-1]
        a[2, k] = (a[3, :k][1:] - a[3, :k][:-1]).sum() + a[3, :k][-1]

    loop(1, N, step)


def sparse_rows(xp, loop, a):
    starts, columns, entries = xp.asarray(ROW_STARTS), xp.asarray(COLUMNS), a.ravel().copy()

    def row(i):
        a[0, i] = entries[starts[i] : starts[i + 1]] @ a[1][columns[starts[i] : starts[i + 1]]]

    loop(0, N, row)


def windows(xp, loop, a):
    def step(i):
        a[0, i] = (a[i : i + 2, i : i + 2] * a[3:, :2]).sum() + a[1, i : i + 2].max()

    loop(0, N - 1, step)


def masks(xp, loop, a):
    def step(i):
        small = a < 0.3 * (i + 1)
        a[small] = a[small] ** 2 + a.T[small] / 8
        a[i, i] += a[a > 0.5].mean() + a[a > 0.5].std() + xp.nonzero(a[i] > 0.5)[0].sum()

    loop(0, 3, step)


def dense_masks(xp, loop, a):
    def step(i):
        large = a > 0.3 * (i + 1)
        a[large] = xp.sqrt(a[large] - 0.3 * (i + 1)) + a.T[large] * a[0, 0] / 8  # The root is NaN outside the mask.
        a[i, i] += a[a > 0.5].mean() + a[a > 0.5].std() + (a[a > 99] * 2).sum()

    loop(0, 3, step)


def two_masks(xp, loop, a):
    def step(i):
        small = a < 0.3 * (i + 1)
        a[small] += a[small.T]

    loop(0, 2, step)


def sizes_as_numbers(xp, loop, a):
    def step(i):
        head = a[i, :i]
        a[0, i] = head.sum() * (1 / head.shape[0]) + (xp.arange(i) * head).max() + (a[:, i : i + 1] * a).sum()

    loop(1, N, step)


PROGRAMS = [cholesky, masks, elimination, slice_of_the_outer_loop, reversed_prefix, sparse_rows, windows]
PROGRAMS += [sizes_as_numbers, dense_masks, two_masks]


def run(program, xp, loop, a):
    a = a.copy()
    program(xp, loop, a)
    return a


def expected(program, a=A):
    return run(program, np, python_loop, a)


def traced(program):
    return lambda a: run(program, wnp, traced_loop, a)


def difference_quotient(program, direction):
    return (expected(program, A + 1e-6 * direction) - expected(program, A - 1e-6 * direction)) / 2e-6


@pytest.mark.parametrize("program", PROGRAMS)
def test_op_by_op(program):
    assert_allclose(traced(program)(wnp.asarray(A)), expected(program))


@pytest.mark.parametrize("program", sample_cases(PROGRAMS, 8))
@pytest.mark.parametrize("dynamic", sample_cases([False, True], 2))
def test_compiled(program, dynamic):
    assert_allclose(wg.jit(traced(program), dynamic=dynamic)(wnp.asarray(A)), expected(program))


@pytest.mark.parametrize("program", sample_cases(PROGRAMS, 4))
def test_forward_mode(program):
    _, tangent = wg.jvp(traced(program), (wnp.asarray(A),), (wnp.asarray(A.T),))
    assert_allclose(tangent, difference_quotient(program, A.T), atol=1e-6)


@pytest.mark.parametrize("program", sample_cases(PROGRAMS, 8))
@pytest.mark.parametrize("compile", sample_cases([lambda f: f, wg.jit], 2))
def test_reverse_mode(program, compile):
    gradient = compile(wg.grad(lambda a: (traced(program)(a) * A).sum()))(wnp.asarray(A))
    assert_allclose(np.vdot(np.asarray(gradient), A.T), np.vdot(difference_quotient(program, A.T), A), rtol=1e-6)


@pytest.mark.parametrize("program", sample_cases([elimination, sparse_rows, reversed_prefix, dense_masks], 4))
def test_batches_with_equal_lengths(program):
    assert_allclose(wg.vmap(traced(program))(wnp.asarray([A, A.T])), [expected(program), expected(program, A.T)])


@pytest.mark.parametrize("step", sample_cases([1, -2, 3, -1], 4))
@pytest.mark.parametrize(
    "form", [lambda a, b: (a, b), lambda a, b: (a, None), lambda a, b: (-4, b), lambda a, b: (a, a + 2)]
)
def test_bounds_are_clamped_as_in_python(step, form):
    x = np.arange(1, N + 1)
    pairs = np.array(list(itertools.product([-7, -5, -2, -1, 0, 1, 4, 5, 6], repeat=2)))

    def digits(xp, pair):
        part = xp.asarray(x)[slice(*form(pair[0], pair[1]), step)]
        return (part * 10 ** xp.arange(part.shape[0])).sum()

    _, found = wg.scan(lambda _, pair: (None, digits(wnp, pair)), None, wg.tensor(pairs))
    assert_array_equal(found, [digits(np, pair) for pair in pairs])


def count_sizes(f, *args):
    return sum(isinstance(op, BoundedSize) for op in walk_ops(wg.make_program(f)(*args)))


def test_lengths_are_static_or_shared_where_that_is_known():
    assert count_sizes(traced(windows), wnp.asarray(A)) == 0
    assert count_sizes(traced(dense_masks), wnp.asarray(A)) == 0
    assert count_sizes(traced(elimination), wnp.asarray(A)) == 1


def loop_over(values, f):
    return wg.scan(lambda _, i: (None, f(i)), None, wg.tensor(values))[1]


def test_a_demanded_length_is_static_and_checked():
    x, w = wg.arange(5.0), wg.ones(3)
    assert count_sizes(lambda: loop_over([0, 2], lambda i: x[i : i + 3] * w)) == 0
    assert_array_equal(loop_over([0, 2, -4], lambda i: x[i : i + 3] * w), [[0, 1, 2], [2, 3, 4], [1, 2, 3]])
    with pytest.raises(ValueError, match=r"multiply: .* has the length 2 and must have the length 3"):
        loop_over([0, 3], lambda i: x[i : i + 3] * w)
    with pytest.raises(ValueError, match=r"matmul: .* has the length 3 and must have that of another"):
        loop_over([2, 4], lambda i: x[:i] @ w[:i])


def test_what_needs_an_element_raises_without_one():
    x = wg.arange(5.0)
    with pytest.raises(ValueError, match=r"max: .* has no element"):
        loop_over([1, 0], lambda i: x[:i].max())
    with pytest.raises(IndexError, match="2 is out of range"):
        loop_over([3, 2], lambda i: x[:i][2])


@pytest.mark.parametrize("use", [len, lambda x: x, lambda x: x.shape[0] < 2, lambda x: x.shape[0] == 1])
def test_python_cannot_read_a_length(use):
    with pytest.raises(TypeError, match="differs from step to step"):
        loop_over([1, 2], lambda i: use(wg.arange(5.0)[:i]))


def test_a_branch_that_is_not_taken_demands_nothing():
    x = wg.arange(5.0)

    def step(i):
        return wg.cond(i == 2, lambda: (x[:i] * wg.ones(2)).sum(), lambda: x[:i].sum())

    assert_array_equal(loop_over([2, 4], step), [1, 6])


@pytest.mark.heavy
@pytest.mark.parametrize("program", [reversed_prefix, windows])
def test_on_xla(program):
    a = wnp.asarray(A).to("xla:0")
    assert_allclose(wg.jit(traced(program))(a).to("cpu"), expected(program))
    gradient = wg.jit(wg.grad(lambda a: traced(program)(a).sum()))(a).to("cpu")
    assert_allclose(np.vdot(np.asarray(gradient), A.T), difference_quotient(program, A.T).sum(), rtol=1e-6)


@pytest.mark.heavy
@pytest.mark.parametrize("transform", [lambda f: f, wg.grad])
def test_webgpu_refuses(transform):
    f = transform(lambda x: wg.fori_loop(0, 4, lambda i, total: total + x[:i].sum() ** 2, 0.0))
    with pytest.raises(NotImplementedError, match="computes a size"):
        wg.jit(f)(wg.ones(4).to(webgpu_device()))
