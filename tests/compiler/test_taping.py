"""Reverse mode through compiled loops, which saves values on tapes. The oracle is the same loop, run by Python."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import heavy_case, sample_cases
from tests.support.inputs import normal
from tests.support.random_loops import check_loop_program
from wengert.compiler.taping.expansion import expand_loop_vjps
from wengert.compiler.taping.nests import linearize_by_taping
from wengert.core.sizes.numbers import from_symbol
from wengert.core.sizes.polynomials import Symbol
from wengert.core.sizes.substitution import substitute_sizes
from wengert.core.values import type_of
from wengert.interpreters.control.control_flow_op import walk_ops
from wengert.interpreters.control.loop import Loop
from wengert.interpreters.control.loop_vjp import LoopVJP
from wengert.interpreters.control.scan import Scan
from wengert.interpreters.staging import trace_to_program
from wengert.ops.tape import Pop


@pytest.mark.parametrize("seed", sample_cases(range(1, 41), 10))
def test_a_random_nest_matches_python_and_finite_differences(seed):
    check_loop_program(seed)


def expanded_ops(f, *args):
    """Return all ops of the value and gradient of `f`, once the loops use tapes."""
    program = wg.make_program(wg.value_and_grad(wg.autograph(f)))(*map(wg.asarray, args))
    return list(walk_ops(expand_loop_vjps(program, linearize_by_taping)))


def taped_shapes(f, *args):
    return sorted(type.shape for op in expanded_ops(f, *args) if isinstance(op, Pop) for type in op.types)


def recurrence(x):
    y = x * 0
    for i in range(1, len(x)):
        y[i] = wg.sin(y[i - 1]) + x[i] * x[i - 1]
    return (y * y).sum()


def cholesky(a):
    low = wg.zeros_like(a)
    for i in range(len(a)):
        for j in range(i + 1):
            rest = a[i, j] - wg.dot(low[i, :j], low[j, :j])
            low[i, j] = wg.sqrt(rest) if i == j else rest / low[j, j]
    return wg.sin(low).sum()


def newton(x):
    total = 0.0
    for value in x:
        root = value * value + 1
        while abs(root * root - value * value - 1) > 1e-13:
            root = (root + (value * value + 1) / root) / 2
        total = total + wg.cos(root)
    return total


class TestWhatIsTaped:
    def test_a_linear_stencil_needs_no_tape(self):
        def smooth(u):
            u = u * 1
            for _ in range(20):
                for i in range(1, len(u) - 1):
                    u[i] = 0.5 * (u[i - 1] + u[i + 1])
            return (u * u).sum()

        assert taped_shapes(smooth, normal(30)) == []

    def test_only_values_of_the_changing_array_are_taped(self):
        assert taped_shapes(recurrence, normal(30)) == [()]

    def test_long_slices_are_read_again_after_undoing_the_writes(self):
        assert set(taped_shapes(cholesky, np.eye(300))) == {()}

    def test_the_forward_loop_runs_once(self):
        assert sum(isinstance(op, Loop) for op in expanded_ops(newton, normal(30))) == 4

    def test_remat_on_the_body_keeps_the_memory_constant(self):
        f = lambda x: wg.while_loop(lambda y: y.sum() < 100, wg.remat(lambda y: y * (1 + wg.tanh(y))), x).sum()
        assert taped_shapes(f, np.ones(3)) == []


POSITIVE_DEFINITE = normal(6, 6) @ normal(6, 6).T + np.eye(6)
PROGRAMS = {
    "recurrence": (recurrence, normal(9)),
    "cholesky": (cholesky, POSITIVE_DEFINITE),
    "newton": (newton, normal(9)),
}
TRANSFORMS = {
    "grad": wg.grad,
    "hessian": wg.hessian,
    "reverse over reverse": lambda f: wg.grad(lambda x: wg.sin(wg.grad(f)(x)).sum()),
    "third derivative": lambda f: wg.grad(lambda x: wg.jvp(wg.grad(f), (x,), (x,))[1].var()),
    "grad in a branch": lambda f: lambda x: wg.cond(x.sum() > -99, wg.grad(f), lambda x: x, x),
    "grad in a loop": lambda f: lambda x: wg.scan(lambda y, _: (y - 0.01 * wg.grad(f)(y), None), x, length=3)[0],
    "two pullbacks": lambda f: lambda x: [pullback(x.sum() * n) for pullback in [wg.vjp(f, x)[1]] for n in (1, 2)],
}


@pytest.mark.parametrize("program", ["recurrence", heavy_case("cholesky"), heavy_case("newton")])
@pytest.mark.parametrize("transform", sample_cases(TRANSFORMS, 4))
def test_transforms_of_the_backward_pass(program, transform):
    f, x = PROGRAMS[program]
    with wg.no_jit():
        expected = TRANSFORMS[transform](f)(wg.asarray(x))
    assert_same(wg.jit(TRANSFORMS[transform](wg.autograph(f)))(wg.asarray(x)), expected, 1e-8)


@pytest.mark.heavy
@pytest.mark.parametrize("program", PROGRAMS)
def test_batched_gradients_and_gradients_from_outside(program):
    f, x = PROGRAMS[program]
    batch, compiled = wg.asarray(np.stack([x, 2 * x, 3 * x])), wg.jit(wg.autograph(f))
    expected = wg.stack([wg.grad(f)(x) for x in batch])
    assert_close(wg.jit(wg.vmap(wg.grad(wg.autograph(f))))(batch), expected, 1e-9)
    assert_close(wg.vmap(wg.grad(compiled))(batch), expected, 1e-9)
    assert_close(wg.grad(lambda batch: wg.vmap(compiled)(batch).sum())(batch), expected, 1e-9)


def test_one_program_differentiates_loops_of_any_length():
    f = wg.jit(wg.grad(wg.autograph(recurrence)), dynamic=True)
    for n in (5, 40, 2, 17):
        assert_close(f(wg.asarray(normal(n))), wg.grad(recurrence)(wg.asarray(normal(n))), 1e-9)
    assert "trace 3" not in f.explain()


def test_an_element_that_is_overwritten_or_never_read_contributes_zero_even_if_it_is_nan():
    @wg.autograph
    def f(x):
        y, unused = wg.zeros_like(x), wg.zeros_like(x)
        for i in range(len(x)):
            y[i] = unused[i] = wg.sqrt(x[i])
            if x[i] < 0:
                y[i] = x[i]
        return y.sum() + unused[0]

    assert_close(wg.jit(wg.grad(f))(wg.tensor([4.0, -1.0, 1.0, -9.0] * 3)), [0.5, 1, 0.5, 1] + [0.25, 1, 0.5, 1] * 2)


def test_of_repeated_indices_only_the_last_write_gets_a_gradient():
    indices = np.array([[0, 3, 0], [299, -1, 2]] * 5)

    def f(x):
        y = wg.zeros(300, dtype=x.dtype)
        for i in range(len(x)):
            y[wg.asarray(indices)[i]] = x[i] * (1 + y[2])
        return wg.sin(y).sum()

    x = wg.asarray(normal(10, 3))
    assert_close(wg.jit(wg.grad(wg.autograph(f)))(x), wg.grad(f)(x), 1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), [heavy_case(wg.bfloat16, 0.05), heavy_case(wg.complex128, 1e-9)])
def test_other_dtypes(dtype, tolerance):
    def f(x):
        y = x * 1
        for i in range(1, len(x)):
            y[i] = y[i - 1] * x[i] + (y[:i] * x[:i]).sum() / 8
        return (abs(y) ** 2).sum()

    x = wg.asarray(normal(12) + 1j * normal(12, seed=1) if dtype == wg.complex128 else normal(12)).astype(dtype) / 2
    found, expected = (g(x).astype(wg.complex128) for g in (wg.jit(wg.grad(wg.autograph(f))), wg.grad(f)))
    assert_close(found, expected, tolerance)


def test_custom_rules_callbacks_and_draws_in_the_body():
    seen = []
    doubled_gradient = wg.custom_vjp(lambda x: x * x)
    doubled_gradient.defvjp(lambda x: (x * x, x), lambda x, g: (4 * x * g,))

    def f(x):
        y = wg.zeros_like(x)
        for i in range(1, len(x)):
            wg.callback(lambda value: seen.append(float(value)), None, y[i - 1].detach())
            y[i] = doubled_gradient(x[i]) * wg.random.normal(wg.random.fold_in(wg.random.key(0), i)) + wg.sin(y[i - 1])
        return y.sum()

    x, second = wg.asarray(normal(12)), lambda f: wg.grad(lambda x: (wg.grad(f)(x) ** 2).sum())
    assert_close(wg.jit(wg.grad(wg.autograph(f)))(x), wg.grad(f)(x), 1e-6)
    assert_close(seen[:11], seen[11:], 1e-6)
    assert_close(wg.jit(second(wg.autograph(f)))(x), second(f)(x), 1e-6)


def test_a_backward_pass_is_paired_only_with_a_loop_of_the_same_sizes():
    n, x = Symbol("n"), np.array(2.0)
    generic = Scan(trace_to_program(lambda v: [v[0] * 3], [type_of(x)]), 1, 0, from_symbol(n), reverse=False)

    def results_and_gradients(args):
        results = [substitute_sizes(generic, {n: length})(*args)[0] for length in (3, 5)]
        vjp = LoopVJP(generic, (True,), (1,), (False,))
        return results + [substitute_sizes(vjp, {n: length})(*args, np.array(1.0))[0] for length in (5, 3)]

    program = expand_loop_vjps(trace_to_program(results_and_gradients, [type_of(x)]))
    assert program.replay([x]) == [2 * 3**3, 2 * 3**5, 3**5, 3**3]
    assert sum(isinstance(op, Scan) and not op.reverse for op, _, _ in program.equations) == 2
