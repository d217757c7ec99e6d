"""Loops and branches update their arrays in place, give the values of NumPy, and carry nothing that is dead."""

import numpy as np
import pytest

import wengert as wg
from tests.support.plans import compile_plan
from wengert.compiler.kernels import Conditional, Kernel, WhileLoop, walk_steps
from wengert.compiler.memory import assign_offsets

N = 24
MATRIX = np.sin(np.arange(N * N, dtype=np.float64)).reshape(N, N)


def loops_of(plan):
    return [step for step in walk_steps(plan.steps) if isinstance(step, WhileLoop)]


def nests_in_loops(plan):
    steps = walk_steps(inner for step in plan.steps if isinstance(step, WhileLoop) for inner in step.body)
    return [nest for step in steps if isinstance(step, Kernel) for nest in step.nests]


def array_sizes_in_loops(plan):
    return sorted(nest.size for nest in nests_in_loops(plan) if nest.size != 1)


def check(f, *args):
    """Compare the compiled function with the same Python code on NumPy's arrays, and return its plan."""
    staged = wg.autograph(f)
    tensors = [wg.asarray(x) for x in args]
    results = wg.jit(staged, dynamic=False)(*tensors)
    for result, expected in zip(results, f(*args), strict=True):
        np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-10, atol=1e-12)
    plan = compile_plan(staged, *tensors)
    assert loops_of(plan)
    return plan


def test_nested_loops_and_branches_touch_single_elements():
    def f(a):
        a = a * 1
        for i in range(1, N):
            for j in range(N):
                if a[i, j] > 0:
                    a[i, j] += a[i - 1, j]
        return (a,)

    plan = check(f, MATRIX)
    assert any(isinstance(step, Conditional) for step in walk_steps(plan.steps))
    assert array_sizes_in_loops(plan) == []


def test_an_update_from_another_row_needs_no_temporary_row():
    def f(a):
        a = a * 1
        for i in range(N):
            a[i] -= a[i // 2] * a[i, 3]
        return (a,)

    assert array_sizes_in_loops(check(f, MATRIX)) == [N]


def test_an_overlapping_update_copies_only_its_window():
    def f(a):
        a = a * 1
        for i in range(N):
            a[i, 1:-1] += 0.5 * (a[i // 2, 2:] - a[i // 2, :-2])
        return (a,)

    assert array_sizes_in_loops(check(f, MATRIX)) == [N - 2, N - 2]


def test_a_value_that_was_read_survives_a_later_write():
    def f(a):
        a = a * 1
        for i in range(N):
            row, element = a[i] * 2, a[i, 0] * 1
            a[i] = a[:, i]
            a[:, 0] = row + element
        return (a,)

    assert max(array_sizes_in_loops(check(f, MATRIX))) == N


def test_a_window_of_an_elementwise_result_costs_only_its_size():
    def f(a):
        a = a * 1
        for i in range(N):
            a[i, 0] = (a * a + 1)[i, 1]
        return (a,)

    assert array_sizes_in_loops(check(f, MATRIX)) == []


def test_carries_that_depend_on_each_other_are_overwritten_together():
    def f(a):
        x, v = a * 1, a * 0
        for _ in range(N * N):
            x, v = x + 0.01 * v, v - 0.01 * x
        return x, v

    assert array_sizes_in_loops(check(f, MATRIX)) == [N * N]


def test_a_written_window_is_read_back_instead_of_stored_twice():
    def f(a):
        a, b = a * 1, a * 2
        for _ in range(N * N):
            b[1:-1] = 0.3 * (a[:-2] + a[1:-1] + a[2:])
            a[1:-1] = 0.3 * (b[:-2] + b[1:-1] + b[2:])
        return a, b

    assert array_sizes_in_loops(check(f, MATRIX)) == [(N - 2) * N] * 2


@pytest.mark.parametrize("steps", [6, 7, np.array(4), np.array(5)])
def test_swapped_and_replaced_carries_alternate_between_buffers(steps):
    def step(_, state):
        u, v, w = state
        v = v * 1
        v[1:-1] = 0.5 * (u[:-2] + u[2:])
        return v, u, w[::-1] + 0.1 * w

    def f(a, *count):
        return wg.fori_loop(0, count[0] if count else steps, step, (a, a * 2, a * 3))

    expected = MATRIX, MATRIX * 2, MATRIX * 3
    for i in range(steps):
        expected = step(i, expected)
    args = [wg.asarray(x) for x in ([MATRIX] if isinstance(steps, int) else [MATRIX, steps])]
    np.testing.assert_allclose(np.array([np.asarray(x) for x in wg.jit(f)(*args)]), expected, rtol=1e-10)
    (loop,) = loops_of(compile_plan(f, *args))
    second_steps = [step.branches[1] for step in loop.body if isinstance(step, Conditional)]
    kernels = [step for body in [loop.body, *second_steps] for step in body if isinstance(step, Kernel)]
    assert loop.alternates
    assert all(nest.stores[0].value.opcode != "load" for kernel in kernels for nest in kernel.nests if nest.shape)


def test_dead_constant_and_unchanged_carries_are_removed_at_every_level():
    def f(x):
        def inner(i, state):
            total, dead, mask, same = state
            return total + wg.where(mask, same, -1).sum(), dead * total, mask | (dead > 0), same

        def outer(i, state):
            return wg.fori_loop(0, i, inner, state)

        return wg.fori_loop(0, 5, outer, (wg.zeros((), x.dtype), x, wg.ones(x.shape, wg.bool), x))[0]

    x = wg.asarray(MATRIX)
    np.testing.assert_allclose(float(wg.jit(f)(x)), 10 * MATRIX.sum())
    plan = compile_plan(f, x)
    assert {buffer.size for loop in loops_of(plan) for buffer in loop.carry} == {1}
    assert array_sizes_in_loops(plan) == []  # The sum is invariant, and has left both loops.


def test_a_read_and_its_check_stay_inside_a_loop_that_takes_no_step():
    def f(x, count):
        def step(i, state):
            total, index = state
            return total + x[index], index

        return wg.fori_loop(0, count, step, (wg.zeros((), x.dtype), wg.asarray(10**12)))[0]

    compiled, x = wg.jit(f), wg.ones(4)
    assert float(compiled(x, wg.asarray(0))) == 0
    with pytest.raises(IndexError):
        compiled(x, wg.asarray(1))


def test_a_bounded_temporary_is_planned_at_its_capacity():
    def f(a):
        a = a * 1
        for i in range(1, N):
            a[0, i:] = a[0, : N - i] * 0.5 + 1
        return (a,)

    _, workspace_bytes = assign_offsets(check(f, MATRIX))
    assert 8 * (N - 1) <= workspace_bytes < MATRIX.nbytes
