import math

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
from support import close, eager_and_jit, normal, slope

import wengert as wg
from wengert import nn

N = 12
BAND = np.eye(N) * 2 - np.eye(N, k=1)
ORDER = np.random.default_rng(0).permutation(N)
BIG = wg.tensor(1e6 + 1)
KERNEL = normal(3, 3, 1, 2, seed=3)


def written(x):
    y = wg.zeros_like(x)
    y[1:] = x[:-1] ** 2
    y[np.array([3, 5])] = x[np.array([9, 9])]
    return y


def counted(x):
    def step(i, y):
        y[i] = x[i] * x[i - 1]
        return y

    return wg.fori_loop(1, N, step, wg.zeros_like(x))


def halved(x):
    return wg.while_loop(lambda y: abs(y).sum() > 0.1, lambda y: wg.cond(y[0] > 0, lambda: y / 2, lambda: y / 3), x)


def only_reverse(x):
    cube = wg.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x * x * g,))
    return cube(x[1:] - x[:-1])


# Their patterns have no entry that is zero at every point.
EXACT = {
    "stencil": lambda x: x[:-2] - 2 * x[1:-1] * x[2:],
    "periodic": lambda x: wg.roll(x, 1) * wg.roll(x, -1),
    "grid": lambda x: wg.pad(x.reshape(3, 4), 1)[:-2].T.sum(0) + x[::4],
    "gather": lambda x: x[ORDER] * x,
    "scatter_add": lambda x: wg.scatter_add(x[:4], ORDER % 4, wg.sin(x)),
    "writes": written,
    "constant on the left": lambda x: wg.asarray(BAND) @ wg.exp(x),
    "constant on the right": lambda x: wg.exp(x) @ BAND,
    "blocks": lambda x: x.reshape(3, 2, 2) @ x.reshape(3, 2, 2),
    "fixed mask": lambda x: wg.where(np.arange(N) < 4, x, x[::-1]) + (ORDER < 3) * x[0],
    "cumsum": lambda x: wg.cumulative_sum(x * x),
    "cumprod": lambda x: wg.cumulative_prod(x.reshape(2, 6), axis=1),
    "rows": lambda x: nn.softmax(x.reshape(4, 3)),
    "arrow": lambda x: wg.concat([x * x[0], (x * x).sum()[None]]),
    "convolve": lambda x: wg.convolve(x, np.array([1.0, 2, 3])),
    "fft": lambda x: abs(wg.fft.fft(x.reshape(4, 3))),
    "inverse": lambda x: wg.linalg.inv(x.reshape(3, 2, 2)),
    "scan": lambda x: wg.scan(lambda last, y: (y, last * y), x[0], x)[1],
    "fori_loop": counted,
    "while_loop": lambda x: wg.while_loop(lambda y: abs(y).sum() < 99, lambda y: 2 * y + wg.sin(y), x),
    "detached": lambda x: x * x.detach().sum() + (x > 0).sum(),
    "only reverse": only_reverse,
    "jit and remat": lambda x: wg.remat(wg.jit(lambda y: y[1:] / y[:-1]))(x),
    "scalar": lambda x: x[2] * x[5],
    "constant": lambda x: wg.ones(3),
    "empty": lambda x: x[:0],
}
BY_THE_POINT = {
    "where": lambda x: wg.where(x > 0, wg.roll(x, 1), wg.roll(x, 2)),
    "sort": lambda x: wg.sort(x.reshape(3, 4)),
    "max": lambda x: x.reshape(4, 3).max(1),
    "argmax": lambda x: x[x.argmax()] * x[:2],
    "scatter": lambda x: wg.scatter_add(x[:2], (x[2:5] > 0).astype(int), x[5:8]),
    "cond": lambda x: wg.cond(x[0] > 0, lambda: x[:6], lambda: x[6:] ** 2),
    "spreading": lambda x: wg.while_loop(lambda y: abs(y).sum() < 40, lambda y: 2 * y + wg.pad(y, (1, 0))[:-1], x),
    "after a loop": lambda x: wg.linalg.outer(x[:2], x[2:4]) @ halved(x[4:6]) + wg.convolve(halved(x[6:8]), x[8:9]),
    "image": lambda x: nn.max_pool2d(nn.conv2d(x.reshape(1, 3, 4, 1), KERNEL, padding="same"), (1, 2)),
}


def dense(f, x):
    return wg.jacrev(f)(x).numpy().reshape(-1, x.size)


class TestSparse:
    @pytest.mark.parametrize("name", EXACT | BY_THE_POINT)
    def test_against_the_dense_jacobian(self, name):
        f, seen = (EXACT | BY_THE_POINT)[name], False
        jacobian = wg.sparse_jacobian(f)
        for x in (normal(N), -normal(N), normal(N, seed=1) / 9):
            found, expected = jacobian(x), dense(f, x)
            close(found.toarray(), expected, 1e-9)
            seen |= expected != 0
        assert found.nnz == seen.sum() if name in EXACT else found.nnz < seen.size or name == "argmax"

    def test_a_hessian_with_a_full_row(self):
        f = lambda x: (x[1:] ** 2 * x[:-1]).sum() + x[0] * wg.sin(x).sum()
        found = wg.sparse_hessian(f)(x := normal(40))
        close(found.toarray(), wg.hessian(f)(x))
        assert found.nnz == 5 * 40 - 6

    def test_more_colours_than_one_batch(self):
        f = lambda x: wg.tanh(x.reshape(3, 35) @ normal(35, 35))
        close(wg.sparse_jacobian(f)(x := normal(105)).toarray(), dense(f, x))

    @pytest.mark.parametrize(
        ("f", "entries"),
        [
            (lambda x: (x - x.mean())[:2], 2),
            (lambda x: wg.concat([x, ((x - x.mean()) ** 2).sum()[None]]), 2),
            (lambda x: x + (x[0] * wg.linspace(1, 2, len(x))).sum(), 2),
            (lambda x: wg.concat([x * x[0], x.sum()[None]]), 3),
        ],
    )
    def test_what_is_dense_only_on_the_way_costs_nothing(self, f, entries):
        x, t = normal(60_000), normal(60_000, seed=1)
        found = wg.sparse_jacobian(f)(x)
        assert entries * len(x) - 1 <= found.nnz <= entries * len(x)
        close(found @ t, wg.jvp(f, (x,), (t,))[1])

    @pytest.mark.parametrize(
        ("f", "expected"),
        [
            (lambda x: wg.sqrt(x[:-1]) + 3 * x[1:], [[np.inf, 3, 0, 0], [0, 0.25, 3, 0], [0, 0, np.inf, 3]]),
            (lambda x: wg.sqrt(x[:2]) - wg.sqrt(x[2:]), [[np.inf, 0, -np.inf, 0], [0, 0.25, 0, -0.5]]),
            (lambda x: wg.asarray(BAND[:2, :4]) @ x + wg.sqrt(x[:2]), [[np.inf, -1, 0, 0], [0, 2.25, -1, 0]]),
            (lambda x: wg.sqrt(x[:2] - 4) + x[2:], [[np.nan, 0, np.nan, 0], [0, np.inf, 0, 1]]),
        ],
    )
    def test_an_infinite_entry_leaves_the_others_of_its_row(self, f, expected):
        close(wg.sparse_jacobian(f)(np.array([0.0, 4, 0, 1])).toarray(), expected)

    def test_a_dense_one_is_refused(self):
        with pytest.raises(MemoryError, match=r"sparse_jacobian: .* dense"):
            wg.sparse_jacobian(lambda x: x - x.mean())(normal(100_000))

    def test_it_follows_arguments_and_captured_tensors(self):
        index, matrix, settings = wg.tensor([0, 1]), wg.Variable(np.eye(3)), {"power": 2}
        f = lambda x, scale, skip: scale * (matrix @ x)[index] ** settings["power"] + x[skip : skip + 2]
        jacobian, x = wg.sparse_jacobian(f), normal(3)
        changes = [
            lambda: None,
            lambda: index.assign([2, 0]),
            lambda: matrix.assign(BAND[:3, :3]),
            lambda: settings.update(power=3),
        ]
        for n, change in enumerate(changes * 2):
            change()
            close(jacobian(x, n / 2, skip=n // 4).toarray(), wg.jacrev(f)(x, n / 2, n // 4))

    def test_python_may_read_another_argument(self):
        jacobian = wg.sparse_jacobian(lambda x, a: x * float(wg.exp(a)) if a > 0 else wg.zeros(1))
        for a in np.linspace(-0.3, 2, 9):
            close(jacobian(np.ones(1), a).toarray(), [[np.exp(a) * (a > 0)]])

    def test_a_result_is_the_user_s_own(self):
        jacobian = wg.sparse_jacobian(lambda x: x[1:] * x[:-1])
        jacobian(wg.zeros(4)).eliminate_zeros()
        assert (found := jacobian(wg.ones(4))).nnz == found.sum() == 6
        assert found.dtype == np.float32

    @pytest.mark.parametrize(
        ("f", "x", "error", "words"),
        [
            (lambda x: x if x[0] > 0 else x[::-1], np.ones(2), TypeError, "every point"),
            (lambda x: (x, x), np.ones(2), TypeError, "one array"),
            (wg.sin, np.arange(2), TypeError, "real floats"),
            (lambda x: x * 1j, np.ones(2), TypeError, "real floats"),
            (nn.Dropout(0.5), np.ones(2), RuntimeError, "random stream"),
        ],
    )
    def test_refusals(self, f, x, error, words):
        with pytest.raises(error, match=words):
            wg.sparse_jacobian(f)(x)

    def test_it_does_not_cut_a_derivative_unseen(self):
        with pytest.raises(TypeError, match="inside grad"):
            wg.grad(lambda x: wg.sparse_jacobian(wg.sin)(x).sum())(wg.ones(2))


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
    @pytest.mark.parametrize("scale", [1e-20, 1e20])
    def test_too_few_steps_raise_at_any_scale(self, wrap, mode, scale):
        solve = lambda steps: wrap(mode(lambda a: wg.root(lambda x: scale * (x * x - a), 1.0, few_steps(steps))))(9.0)
        close(solve(5), mode(wg.sqrt)(9.0))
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
    def test_what_is_no_root(self, solve):
        with pytest.raises(RuntimeError, match="has not converged"):
            solve()

    @pytest.mark.parametrize("mode", [wg.grad, wg.jacfwd])
    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_an_ill_conditioned_system_with_a_small_residual(self, mode, dtype):
        t = np.arange(1, 300) / 300
        exact = (t * (1 - t) / 2).astype(dtype)
        middle = lambda found: mode(lambda a: wg.root(lambda u: diffusion(u, a), exact, lambda *_: found)[149])
        close(middle(exact)(dtype(1)), 1 / 8, 1e-3)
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
        close(wg.root(f, np.float32(1), lambda *_: found), found)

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
        slope = lambda steps: wg.grad(lambda a: wg.root(lambda x: x**power - a, 1e-5, few_steps(steps)))(1e-9**power)
        close(slope(40) * power * 1e-9 ** (power - 1), 1, 1e-4)
        with pytest.raises(RuntimeError, match="has not converged"):
            slope(5)

    @eager_and_jit
    @pytest.mark.parametrize("mode", [lambda f: f, wg.grad, wg.jacfwd], ids=["value", "reverse", "forward"])
    def test_a_root_far_from_zero(self, wrap, mode):
        solve = lambda steps: wrap(mode(lambda a: wg.root(lambda x: (x - 1000) ** 2 - a, 1010.0, few_steps(steps))))
        close(solve(5)(9.0), mode(lambda a: 1000 + wg.sqrt(a))(9.0), 1e-4)
        with pytest.raises(RuntimeError, match="has not converged"):
            solve(1)(9.0)

    def test_a_value_that_is_close_may_have_a_derivative_that_is_not(self):
        solve = lambda a: wg.root(lambda x: (x - 1000) ** 2 - a, 1010.0, lambda *_: 1003.2)
        close(solve(9.0), 1003.2)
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
            close(mode(solve)(b), np.linalg.solve(np.eye(6) - gain @ w, gain), 1e-4)

    @pytest.mark.parametrize("inside", [wg.jit, lambda f: lambda x: wg.cond(x < 1, f, wg.sin, x)], ids=["jit", "cond"])
    def test_rounding_inside_another_function(self, inside):
        coarse, solver = inside(lambda x: (x + 1e4) - 1e4), lambda f, x0: 0.0123
        close(wg.grad(lambda a: wg.root(lambda x: coarse(x) - a, 0.0, solver))(0.0123), 1)

    def test_the_noise_moves_no_index(self):
        table = wg.arange(5.0)
        line = lambda x, a: x - a * table[wg.ceil(a * 2).astype(int)]
        close(wg.value_and_grad(lambda a: wg.root(lambda x: line(x, a), 0.0, newton))(2.0), (8, 4))

    def test_a_solver_that_diverges_gives_its_nan(self):
        assert wg.isnan(wg.root(lambda x: x * x + 1, 1.0, newton))

    @pytest.mark.parametrize("style", ["backward", "grad", "jvp"])
    def test_solvers_may_convert_what_they_see(self, style):
        def solved(a):
            by_numpy = lambda product, b: np.asarray(b) / np.asarray(product(np.ones(1)))
            secant = lambda f, x0: scipy.optimize.newton(lambda x: math.fsum([f(x), 0 * a]), np.asarray(x0) + 1)
            return wg.root(lambda x: x * x - a, a / 2, secant, linear_solver=by_numpy)

        a = wg.Variable(np.float64(4))
        slopes = {
            "backward": lambda: solved(a).backward() or a.grad,
            "grad": lambda: wg.grad(solved)(a),
            "jvp": lambda: wg.jvp(solved, (a,), (1.0,))[1],
        }
        close(slopes[style]().item(), 0.25)


class TestRoot:
    cube_root = staticmethod(lambda a: wg.root(lambda x: x**3 - a, 1.0, newton))

    @eager_and_jit
    @pytest.mark.parametrize("outer", [wg.jacfwd, wg.jacrev])
    @pytest.mark.parametrize("inner", [wg.jacfwd, wg.jacrev])
    def test_to_second_order(self, wrap, outer, inner):
        a = np.array([8.0, 2.0])
        close(wrap(wg.vmap(outer(inner(self.cube_root))))(a), -2 / 9 * a ** (-5 / 3), 1e-12)

    def test_the_solver_may_be_scipy_and_the_parameter_a_variable(self):
        w, picks = wg.Variable(normal(3, 3) / 4), wg.tensor([2, 0, 1])
        loss = lambda w: (wg.root(lambda x: wg.tanh(w @ x[picks] + 1) - x, np.zeros(3), by_scipy) ** 2).sum()
        loss(w).backward()
        close(w.grad, slope(lambda w: loss(wg.asarray(w)), w.numpy()))
        close(wg.grad(loss)(w), w.grad)

    @pytest.mark.parametrize("is_iterative", [False, True])
    def test_inside_a_sparse_jacobian(self, is_iterative):
        def richardson(product, b):
            is_open = lambda v: abs(b - product(v)).max() > 1e-12
            return wg.while_loop(is_open, lambda v: v + (b - product(v)) / 5, wg.zeros_like(b))

        solved = lambda a: wg.root(lambda x: x * x - a, 1.0, newton, linear_solver=richardson if is_iterative else None)
        found = wg.sparse_jacobian(wg.vmap(solved))(np.array([4.0, 9.0]))
        close(found.toarray(), np.diag([1 / 4, 1 / 6]))

    def test_trees_and_a_solver_that_has_no_derivative(self):
        def circle(r):
            f = lambda p: [p["x"] ** 2 + p["y"] ** 2 - r * r, p["x"] - p["y"]]
            answer = lambda *_: {"x": r.item() / 2**0.5, "y": [r.item() / 2**0.5]}
            return wg.root(f, {"x": 0.0, "y": np.zeros(1)}, answer)

        slopes = wg.jvp(circle, (np.array(3.0),), (1.0,))[1]
        close(slopes["x"], 0.5**0.5, 1e-12)
        close(slopes["y"], [0.5**0.5], 1e-12)

    @pytest.mark.parametrize("mode", [wg.grad, wg.jacfwd])
    def test_a_linear_solver_of_the_user_s(self, mode):
        def iterated(product, b):
            return wg.fori_loop(0, 80, lambda _, v: v + (b - product(v)) / 2, wg.zeros_like(b))

        solve = lambda a, **how: wg.root(
            lambda x: BAND @ x - a, np.zeros(N), lambda *_: wg.linalg.solve(BAND, a), **how
        )
        close(mode(lambda a: solve(a, linear_solver=iterated)[0])(normal(N)), np.linalg.inv(BAND)[0])

    @pytest.mark.parametrize("wrap", [lambda f: f, wg.jit], ids=["eager", "jit"])
    def test_second_order_does_not_go_through_the_linear_solver(self, wrap):
        def f(a):
            diagonally = lambda product, b: (b / (3 * a ** (2 / 3))).detach()
            return wg.root(lambda x: x**3 - a, np.ones(2), lambda *_: a ** (1 / 3), linear_solver=diagonally).sum()

        a = np.array([8.0, 2.0])
        close(wg.hessian(wrap(f))(a), np.diag(-2 / 9 * a ** (-5 / 3)))

    @pytest.mark.parametrize(
        ("f", "x0", "solver", "error", "words"),
        [
            (lambda x: x.sum(), np.ones(2), lambda f, x: x, ValueError, "as many"),
            (wg.sin, np.ones(2), lambda f, x: x[:1], ValueError, "shape"),
            (wg.sin, 1, lambda f, x: x, TypeError, "floats"),
            (wg.sin, 1.0, None, TypeError, "solver"),
        ],
    )
    def test_refusals(self, f, x0, solver, error, words):
        with pytest.raises(error, match=words):
            wg.root(f, x0, solver)
