"""`root`: its convergence check, and derivatives of a solution by the implicit function theorem."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.derivatives import numerical_gradient
from tests.support.heavy import heavy_case
from tests.support.inputs import normal
from tests.support.jit import count_calls, eager_and_jit

N = 12
BAND = np.eye(N) * 2 - np.eye(N, k=1)
BIG = wg.tensor(1e6 + 1)


def newton(f, x):
    return wg.fori_loop(0, 30, lambda _, x: x - f(x) / wg.grad(f)(x), x)


def by_scipy(f, x):
    return scipy.optimize.fsolve(lambda x: f(wg.asarray(x)), x, xtol=1e-13)


def few_steps(count):
    return lambda f, x: wg.fori_loop(0, count, lambda _, x: x - f(x) / wg.grad(f)(x), x)


def diffusion(u, source):
    padded = wg.pad(u, 1)
    return 2 * u - padded[:-2] - padded[2:] - source / (len(u) + 1) ** 2


SCALAR_EQUATIONS = {  # each with a parameter and a bracket
    "annuity": (lambda xp, r, pay: pay * (1 - (1 + r) ** -3650) / r - 1e5, 28.0, (5e-6, 0.1)),
    "absorbed": (lambda xp, x, a: (x + 1e4) - 1e4 - a, 0.0123, (-1, 1)),
    "versine": (lambda xp, x, a: 1 - xp.cos(x) - a, 1e-5, (0, 1)),
    "acid": (lambda xp, x, k: x * x / (1e-7 - x) - k, 1e-9, (0, 9e-8)),
    "logarithm": (lambda xp, x, a: xp.log(x) + a, 18.0, (1e-12, 1)),
    "offset": (lambda xp, x, a: (x - 1000) ** 2 - a, 1e-6, (1000, 2000)),
    "expanded": (lambda xp, x, a: x * x - 200 * x + 1e4 - a, 0.3, (100, 200)),
    "periodic": (lambda xp, x, a: xp.sin(x) - a, 0.3, (31415, 31417)),
}


class TestConvergence:
    @eager_and_jit
    @pytest.mark.parametrize("mode", [lambda f: f, wg.grad, wg.jacfwd], ids=["value", "reverse", "forward"])
    @pytest.mark.parametrize("scale", [1e-20, heavy_case(1e20)])
    @pytest.mark.heavy
    def test_too_few_steps_raise_at_any_scale(self, wrap, mode, scale):
        solve = lambda steps: wrap(mode(lambda a: wg.root(lambda x: scale * (x * x - a), 1.0, few_steps(steps))))(9.0)
        assert_close(solve(5), mode(wg.sqrt)(9.0))
        with pytest.raises(RuntimeError, match="has not converged"):
            solve(3)

    @pytest.mark.parametrize(
        "solve",
        [
            lambda: wg.vmap(lambda a: wg.root(lambda x: x * x - a, 1.0, few_steps(4)))(wg.tensor([1.0, 900.0])),
            lambda: wg.root(lambda x: x * x + 1, np.ones(1), lambda f, x: 0 * x),
            lambda: wg.root(wg.log, -1.0, lambda f, x: x),
            lambda: wg.root(lambda x: x - 1, np.zeros(5000), lambda f, x: np.arange(5000) > 0),
            lambda: wg.root(lambda p: [1e9 * (p[0] - 1), p[1] - 1], [0.0, 0.0], lambda f, x: [1.0, 1.1]),
        ],
    )
    def test_a_result_that_is_not_a_root_raises(self, solve):
        with pytest.raises(RuntimeError, match="has not converged"):
            solve()

    @pytest.mark.parametrize("mode", [wg.grad, wg.jacfwd])
    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_an_ill_conditioned_system_with_a_small_residual(self, mode, dtype):
        t = np.arange(1, 300) / 300
        exact = (t * (1 - t) / 2).astype(dtype)
        middle = lambda found: mode(lambda a: wg.root(lambda u: diffusion(u, a), exact, lambda *_: found)[149])
        assert_close(middle(exact)(dtype(1)), 1 / 8, 1e-3)
        with pytest.raises(RuntimeError, match="has not converged"):
            middle(exact / 9)(dtype(1))

    @pytest.mark.parametrize(
        ("f", "found"),
        [
            (lambda x: x * x - 2, 2**0.5 + 1e-3),
            (wg.sin, 1e-6),
            (lambda x: x**3, 1e-6),
            (wg.sqrt, 0.0),
            (lambda x: wg.log(x) + 20, np.exp(-20)),
            (lambda x: wg.sign(x - 0.3), 0.30001),
            (lambda x: (x + 1e6) - BIG, 0.95),
        ],
    )
    def test_ordinary_tolerances_and_rounding_pass(self, f, found):
        assert_close(wg.root(f, np.float32(1), lambda *_: found), found)

    @pytest.mark.parametrize("dtype", [wg.bfloat16, wg.float32])
    def test_a_loose_fixed_point_iteration_passes(self, dtype):
        w, b = (wg.asarray(x).astype(dtype) for x in (normal(200, 200) / 25, normal(200, seed=1)))

        def iterated(f, x):
            for _ in range(30):
                if abs(step := f(x)).max() < 1e-3:
                    break
                x = x + step
            return x

        solved = lambda b: wg.root(lambda x: wg.tanh(w @ x + b) - x, wg.zeros_like(b), iterated)
        assert wg.isfinite(wg.grad(lambda b: solved(b)[0])(b)).all()

    @pytest.mark.parametrize("power", [2, 3])
    def test_the_derivative_of_a_root_that_is_tiny(self, power):
        solve = lambda a, steps: wg.root(lambda x: x**power - a, 1e-5, few_steps(steps))
        derivative = lambda steps: wg.grad(lambda a: solve(a, steps))(1e-9**power)
        assert_close(derivative(40) * power * 1e-9 ** (power - 1), 1, 1e-4)
        with pytest.raises(RuntimeError, match="has not converged"):
            derivative(5)

    @eager_and_jit
    @pytest.mark.parametrize("mode", [lambda f: f, wg.grad, wg.jacfwd], ids=["value", "reverse", "forward"])
    @pytest.mark.heavy
    def test_a_root_far_from_zero(self, wrap, mode):
        solve = lambda steps: wrap(mode(lambda a: wg.root(lambda x: (x - 1000) ** 2 - a, 1010.0, few_steps(steps))))
        assert_close(solve(5)(9.0), mode(lambda a: 1000 + wg.sqrt(a))(9.0), 1e-4)
        with pytest.raises(RuntimeError, match="has not converged"):
            solve(1)(9.0)

    def test_a_value_that_is_close_may_have_a_derivative_that_is_not(self):
        solve = lambda a: wg.root(lambda x: (x - 1000) ** 2 - a, 1010.0, lambda *_: 1003.2)
        assert_close(solve(9.0), 1003.2)
        with pytest.raises(RuntimeError, match="has not converged"):
            wg.grad(solve)(9.0)

    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    @pytest.mark.parametrize("name", SCALAR_EQUATIONS)
    def test_scalar_solvers_with_their_default_tolerances(self, name, dtype):
        equation, a, bracket = SCALAR_EQUATIONS[name]
        exact = lambda a: scipy.optimize.brentq(lambda x: equation(np, x, a), *bracket, xtol=1e-300)
        expected = exact(a), (exact(a * 1.0001) - exact(a * 0.9999)) / (a * 2e-4)
        for method in (scipy.optimize.brentq, scipy.optimize.bisect):
            for cast in (float, lambda x: wg.tensor(dtype(x))):
                solver = lambda f, x0: method(lambda x: float(f(cast(x))), *bracket)  # noqa: B023
                solve = lambda a: wg.root(lambda x: equation(wg, x, a), dtype(1), solver)  # noqa: B023
                found = [x.item() for x in wg.value_and_grad(solve)(dtype(a))]
                np.testing.assert_allclose(found, expected, rtol=0.25 if dtype is np.float32 else 1e-3)  # f is coarse

    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    @pytest.mark.parametrize("method", ["hybr", "lm", "broyden1", "anderson", "df-sane"])
    def test_systems_with_their_default_tolerances(self, method, dtype):
        w, b = normal(6, 6).astype(dtype) / 8, normal(6, seed=1).astype(dtype)

        def solver(f, x0):
            found = scipy.optimize.root(lambda x: f(wg.asarray(x)).numpy(), np.zeros(6), method=method)
            return found.x

        solve = lambda b: wg.root(lambda x: x - wg.tanh(w @ x + b), wg.zeros_like(b), solver)
        gain = np.diag(1 - solve(b).numpy() ** 2)
        for mode in (wg.jacfwd, wg.jacrev):
            assert_close(mode(solve)(b), np.linalg.solve(np.eye(6) - gain @ w, gain), 1e-4)

    @pytest.mark.parametrize("inside", [wg.jit, lambda f: lambda x: wg.cond(x < 1, f, wg.sin, x)], ids=["jit", "cond"])
    def test_rounding_inside_another_function(self, inside):
        coarse, solver = inside(lambda x: (x + 1e4) - 1e4), lambda f, x0: 0.0123
        assert_close(wg.grad(lambda a: wg.root(lambda x: coarse(x) - a, 0.0, solver))(0.0123), 1)

    def test_the_noise_moves_no_index(self):
        table = wg.arange(5.0)
        line = lambda x, a: x - a * table[wg.ceil(a * 2).astype(int)]
        assert_close(wg.value_and_grad(lambda a: wg.root(lambda x: line(x, a), 0.0, newton))(2.0), (8, 4))

    def test_a_solver_that_diverges_gives_its_nan(self):
        assert wg.isnan(wg.root(lambda x: x * x + 1, 1.0, newton))

    @pytest.mark.parametrize("style", ["backward", "grad", "jvp"])
    def test_solvers_may_convert_what_they_see(self, style):
        def solved(a):
            by_numpy = lambda product, b: np.asarray(b) / np.asarray(product(np.ones(1)))
            secant = lambda f, x0: scipy.optimize.newton(lambda x: math.fsum([f(x), 0 * a]), np.asarray(x0) + 1)
            return wg.root(lambda x: x * x - a, a / 2, secant, linear_solver=by_numpy)

        a = wg.Variable(np.float64(4))
        derivatives = {
            "backward": lambda: solved(a).backward() or a.grad,
            "grad": lambda: wg.grad(solved)(a),
            "jvp": lambda: wg.jvp(solved, (a,), (1.0,))[1],
        }
        assert_close(derivatives[style]().item(), 0.25)


class TestRoot:
    cube_root = staticmethod(lambda a: wg.root(lambda x: x**3 - a, 1.0, newton))

    @eager_and_jit
    @pytest.mark.parametrize("outer", [heavy_case(wg.jacfwd), wg.jacrev])
    @pytest.mark.parametrize("inner", [wg.jacfwd, wg.jacrev])
    def test_to_second_order(self, wrap, outer, inner):
        a = np.array([8.0, 2.0])
        assert_close(wrap(wg.vmap(outer(inner(self.cube_root))))(a), -2 / 9 * a ** (-5 / 3), 1e-12)

    def test_the_solver_may_be_scipy_and_the_parameter_a_variable(self):
        w, picks = wg.Variable(normal(3, 3) / 4), wg.tensor([2, 0, 1])
        loss = lambda w: (wg.root(lambda x: wg.tanh(w @ x[picks] + 1) - x, np.zeros(3), by_scipy) ** 2).sum()
        loss(w).backward()
        assert_close(w.grad, numerical_gradient(lambda w: loss(wg.asarray(w)), w.numpy()))
        assert_close(wg.grad(loss)(w), w.grad)

    @pytest.mark.parametrize("is_iterative", [False, True])
    def test_inside_a_sparse_jacobian(self, is_iterative):
        def richardson(product, b):
            is_open = lambda v: abs(b - product(v)).max() > 1e-12
            return wg.while_loop(is_open, lambda v: v + (b - product(v)) / 5, wg.zeros_like(b))

        solved = lambda a: wg.root(lambda x: x * x - a, 1.0, newton, linear_solver=richardson if is_iterative else None)
        found = wg.sparse_jacobian(wg.vmap(solved))(np.array([4.0, 9.0]))
        assert_close(found.toarray(), np.diag([1 / 4, 1 / 6]))

    def test_trees_and_a_solver_that_has_no_derivative(self):
        def circle(r):
            f = lambda p: [p["x"] ** 2 + p["y"] ** 2 - r * r, p["x"] - p["y"]]
            answer = lambda *_: {"x": r.item() / 2**0.5, "y": [r.item() / 2**0.5]}
            return wg.root(f, {"x": 0.0, "y": np.zeros(1)}, answer)

        derivatives = wg.jvp(circle, (np.array(3.0),), (1.0,))[1]
        assert_close(derivatives["x"], 0.5**0.5, 1e-12)
        assert_close(derivatives["y"], [0.5**0.5], 1e-12)

    @pytest.mark.parametrize("mode", [wg.grad, wg.jacfwd])
    def test_a_linear_solver_of_the_user_s(self, mode):
        def iterated(product, b):
            return wg.fori_loop(0, 80, lambda _, v: v + (b - product(v)) / 2, wg.zeros_like(b))

        solve = lambda a, **how: wg.root(
            lambda x: BAND @ x - a, np.zeros(N), lambda *_: wg.linalg.solve(BAND, a), **how
        )
        assert_close(mode(lambda a: solve(a, linear_solver=iterated)[0])(normal(N)), np.linalg.inv(BAND)[0])

    @pytest.mark.parametrize("wrap", [lambda f: f, wg.jit], ids=["eager", "jit"])
    def test_second_order_does_not_go_through_the_linear_solver(self, wrap):
        def f(a):
            diagonally = lambda product, b: (b / (3 * a ** (2 / 3))).detach()
            return wg.root(lambda x: x**3 - a, np.ones(2), lambda *_: a ** (1 / 3), linear_solver=diagonally).sum()

        a = np.array([8.0, 2.0])
        assert_close(wg.hessian(wrap(f))(a), np.diag(-2 / 9 * a ** (-5 / 3)))

    @pytest.mark.parametrize(
        ("f", "x0", "solver", "error", "words"),
        [
            (lambda x: x.sum(), np.ones(2), lambda f, x: x, ValueError, "as many"),
            (wg.sin, np.ones(2), lambda f, x: x[:1], ValueError, "shape"),
            (wg.sin, 1, lambda f, x: x, TypeError, "floats"),
            (wg.sin, 1.0, None, TypeError, "solver"),
        ],
    )
    def test_invalid_calls_raise(self, f, x0, solver, error, words):
        with pytest.raises(error, match=words):
            wg.root(f, x0, solver)


@pytest.mark.heavy
def test_derivatives_of_a_dynamic_jit_use_the_sizes_of_each_call():
    def newton(f, x):
        return wg.fori_loop(0, 12, lambda _, x: x - f(x) / (2 * x), x)

    def solve(a):
        return wg.root(lambda x: x * x - a / a.shape[0], wg.ones_like(a), newton)

    compiled = wg.jit(solve, dynamic=True)
    gradient = count_calls(wg.grad(lambda a: solve(a).sum()))
    compiled_gradient = wg.jit(gradient, dynamic=True)
    for size in (3, 5):
        a = np.linspace(1, 2, size)
        expected = 0.5 / np.sqrt(a * size)
        np.testing.assert_allclose(wg.grad(lambda a: compiled(a).sum())(a), expected)
        np.testing.assert_allclose(wg.jvp(compiled, (a,), (np.ones(size),))[1], expected)
        np.testing.assert_allclose(compiled_gradient(a), expected)
    assert len(gradient.calls) == 1
