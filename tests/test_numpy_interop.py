"""Tensors work with NumPy's functions and with the libraries that are built on NumPy."""

import copy
import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.special
from matplotlib.figure import Figure

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.derivatives import numerical_gradient
from tests.support.heavy import sample_cases
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from tests.support.processes import run_python

CALLS = [
    "np.arctan2(np.sin(x), np.power(x, 2))",
    "np.sum(x, 0, None, None, True)",
    "np.var(x, ddof=1, axis=1)",
    "np.amax(x, 1)",
    "np.clip(x, a_min=0, a_max=None)",
    "np.concatenate([x, np.ones((1, 3))], 0)",
    "np.vstack([x, x[0]])",
    "np.hstack([x, x])",
    "np.where(x > 0, x, 2 * x)",
    "np.cumsum(x)",
    "np.sort(x, axis=None, kind='stable')",
    "np.transpose(x)",
    "np.ravel(x)",
    "np.swapaxes(x[None], 0, 2)",
    "np.reshape(x, -1, order='C')",
    "np.diag(x[0], -1)",
    "np.diag(x[0], 2)",
    "np.diag(x, 1)",
    "np.trace(x[None] * x[:, None], 1)",
    "np.outer(x, x[0])",
    "np.einsum('ij,kj', x, x, optimize=True)",
    "np.dot(x, x.T)",
    "np.linalg.norm(x, 1, 0)",
    "np.linalg.solve(x, x[0])",
    "np.linalg.svd(x, False)[1]",
    "np.fft.rfft(x, 4, 0).imag",
    "np.median(x, 0)",
    "np.quantile(x, 0.3, axis=1)",
    "np.pad(x, 1, mode='edge')",
    "np.interp(x, [-1, 1], [0, 4])",
    "np.ones(3) @ x + np.float64(2) * x[0]",
    "np.roll(x, 1, 0)",
    "np.tile(x, 2)",
    "np.diff(x, 1, 0)",
    "np.cross(x, x[::-1] ** 2)",
    "np.take(x, [4, 1])",
    "np.mean(a=x, dtype=np.float64) + np.percentile(x, 30)",
    "np.linalg.eigvalsh(x) * np.linalg.eigh(x, UPLO='U')[0]",
    "np.linalg.cholesky(x + 9 * np.eye(3))",
    "np.linalg.svd(x, compute_uv=False) + np.linalg.pinv(x, 1e-9)",
    "np.linspace(x[0], 5, 4, False)",
    "np.stack(x, 1) + np.concatenate(x[None])",
    "np.column_stack([x[0], x, np.append(x[0, :2], 1)])",
    "np.kron(x[0], x) + np.vdot(x, x)",
    "np.inner(x, x[:2]) + np.angle(np.fft.fft2(x))[1, 1]",
    "np.mean(x) * np.size(x) * np.ndim(x) * np.shape(x)[0] + np.zeros_like(x)",
    "np.round(x, 1) * x",
    "np.cbrt(x) + np.add.reduce(x)",
    "np.reshape(x, -1, order='F')",
    "np.sum(x, where=x > 0) + np.nanmax(x)",
    "np.histogram([0, 1, 1], 2, weights=x[0])[0]",
    "np.pad(x, 1, 'mean')",
    "np.linalg.qr(x, 'r')",
    "np.sort(x * 1j).imag",
]


@eager_and_jit
@pytest.mark.parametrize("call", sample_cases(CALLS, every=3))
def test_numpy_functions_give_numpy_values_and_keep_the_gradient(wrap, call):
    f, x = lambda x: eval(call, {"np": np, "x": x}), normal(3, 3)
    result = wrap(f)(wg.asarray(x))
    assert isinstance(result, wg.Tensor)
    assert_same(result, f(x))
    assert_close(wrap(wg.grad(lambda x: np.sin(f(x)).sum()))(x), numerical_gradient(lambda x: np.sin(f(x)).sum(), x))


@pytest.mark.parametrize(
    "call",
    ["special.j0(x)", "special.airy(x)[0]", "special.jv.outer(x[0] ** 2, x[1] ** 2)", "np.lib.scimath.sqrt(x * x)",
     "special.erf(x, dtype=float)"],
)  # fmt: skip
def test_a_function_that_wengert_lacks_runs_on_arrays_and_has_no_derivative(call):
    f, x = lambda x: eval(call, {"np": np, "special": scipy.special, "x": x}), normal(3, 3)
    assert isinstance(f(wg.tensor(x)), np.ndarray)
    assert_same([f(wg.tensor(x)), f(wg.Variable(x))], [f(x)] * 2)
    with pytest.raises(TypeError, match=r"no derivative.*\.numpy\(\)"):
        wg.grad(lambda x: wg.sum(f(x)))(x)


@pytest.mark.parametrize("f", [lambda x: np.linalg.qr(x, "raw"), lambda x: np.where(x > 0, "plus", "minus")])
def test_an_argument_that_wengert_rejects_goes_to_numpy_unless_that_would_lose_history(f):
    assert_same(f(wg.asarray(normal(2, 2))), f(normal(2, 2)))
    with pytest.raises((TypeError, ValueError)):
        wg.vmap(f)(normal(3, 2, 2))


def test_a_rejected_argument_raises_for_a_tensor_with_history():
    with pytest.raises(ValueError, match="qr: mode"):
        np.linalg.qr(wg.Variable(normal(2, 2)), "raw")


def test_scipy_s_special_functions_give_arrays_unless_a_derivative_is_needed():
    x = normal(3)
    assert isinstance(scipy.special.erf(wg.tensor(x)), np.ndarray)
    assert_close(wg.grad(lambda x: scipy.special.erf(x).sum())(x), 2 / np.sqrt(np.pi) * np.exp(-x * x))


def test_a_call_has_numpy_s_dtypes_and_its_result_keeps_the_rules_of_wg():
    counts = wg.arange(3)
    assert (np.mean(counts).dtype, np.sin(wg.ones(2)).dtype) == (np.float64, np.float32)
    assert (np.cumsum(counts) / 3).dtype == (np.ones(3, int) / counts).dtype == wg.float32


def test_numpy_s_functions_write_into_tensors():
    def f(x):
        y = wg.zeros(2, x.dtype)
        assert np.square(x, out=y) is y
        np.add.at(y, [0, 0], x)
        return y.sum()

    assert_close(wg.value_and_grad(f)(np.array([1.0, 2.0]))[1], [3, 5])


def test_an_array_can_be_out_unless_that_would_lose_history():
    out = np.zeros(2)
    assert np.add(1, wg.ones(2), out=out) is out
    assert out.tolist() == [2, 2]
    for f in (np.sin, scipy.special.j0):
        with pytest.raises(TypeError, match=r"\.numpy\(\)"):
            f(wg.Variable([1.0, 2.0]), out=out)


def test_a_function_that_wengert_lacks_cannot_write_into_a_tensor():
    with pytest.raises(TypeError, match="cannot be `out`"):
        scipy.special.j0(np.ones(2), out=wg.ones(2))
    with pytest.raises(TypeError, match="cannot write into a tensor"):
        scipy.special.j0.at(wg.ones(2), [0])


class TestCopies:
    @pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
    @pytest.mark.parametrize(
        "make",
        [lambda: wg.Variable([1.0, 2.0], name="w"), lambda: wg.tensor([1.0, 2.0], "bfloat16", requires_grad=True)],
    )
    def test_a_copy_of_a_leaf_is_a_leaf_of_its_own(self, duplicate, make):
        w = make()
        w.sum().backward()
        copied = duplicate(w)
        assert (type(copied), repr(copied)) == (type(w), repr(w))
        (copied.assign_add(1) ** 2).sum().backward()
        assert (w.tolist(), w.grad.tolist(), copied.grad.tolist()) == ([1, 2], [1, 1], [5, 7])

    def test_copying_keeps_shared_tensors_shared_and_separates_a_view_from_its_base(self):
        x = wg.zeros(2)
        a, b, part = copy.deepcopy([x, x, x[:1]])
        a += 1
        assert (b.tolist(), part.tolist(), x.tolist()) == ([1, 1], [0], [0, 0])

    def test_a_copy_inside_grad_keeps_the_derivative(self):
        assert_close(wg.grad(lambda x: copy.deepcopy({"x": x})["x"] ** 2)(wg.Variable(3.0)), 6)


class TestSharedMemory:
    @pytest.mark.parametrize("share", [lambda a: wg.asarray(a, copy=False), wg.from_dlpack])
    def test_writes_go_both_ways(self, share):
        array = np.zeros(3)
        x = share(array)
        array[0] = 1
        x[1] = 2
        kept = x.numpy()
        wg.jit(lambda x: x.assign_add(1))(x)
        assert_close([array, x, kept], [[2, 3, 1]] * 3)

    def test_snapshots_and_history_do_not_share_the_memory(self):
        array, w = np.ones(2), wg.ones(2, wg.float64, requires_grad=True)
        x = wg.asarray(array, copy=False)
        snapshots = [
            x.clone(),
            x.detach(),
            wg.tensor(x),
            copy.deepcopy(x),
            wg.Variable(x),
            x[[0, 1]],
            wg.broadcast_to(x, 2),
        ]
        y, view = (w * x).sum(), x[::-1]
        array[0] = 7
        y.backward()
        assert_close([*snapshots, w.grad], np.ones((8, 2)))
        for snapshot in snapshots:
            snapshot.zero_()
        assert_close([array, view], [[7, 1], [1, 7]])

    def test_history_keeps_its_value_through_a_write(self):
        x, w = wg.asarray(np.ones(2), copy=False), wg.ones(2, wg.float64, requires_grad=True)
        y = (w * x).sum()
        x[0] = 9
        y.backward()
        assert_close([w.grad, x], [[1, 1], [9, 1]])

    def test_an_export_shares_with_the_tensor_and_not_with_its_snapshots(self):
        x = wg.zeros(2)
        snapshot, first, second = x.clone(), np.from_dlpack(x), np.from_dlpack(x)
        first[0] = 1
        assert_close([x, second, snapshot], [[1, 0], [1, 0], [0, 0]])
        np.from_dlpack(x[1:], copy=False)[0] = 2
        x[0] += 2
        assert_close([x, first], [[3, 2]] * 2)
        assert_close(np.from_dlpack(wg.arange(3)[::-1]), [2, 1, 0])

    @pytest.mark.parametrize(
        "args", [([1.0],), (np.ones(2), wg.float32), (np.ones(2, ">f8"),), (wg.ones(2), wg.float64)]
    )
    def test_a_needed_copy_is_refused(self, args):
        with pytest.raises(ValueError, match="copy is False"):
            wg.asarray(*args, copy=False)


def test_matplotlib_draws_tensors_with_history(tmp_path):
    x, figure = wg.linspace(0, 1, 9, requires_grad=True), Figure()
    axes = figure.subplots()
    (line,) = axes.plot(x, x * x)
    points, (counts, *_) = axes.scatter(x, -x, c=x), axes.hist(x, bins=3)
    image = axes.imshow(x.reshape(3, 3))
    axes.fill_between(x, x, 2 * x)
    axes.errorbar(x, x, yerr=x)
    axes.contourf(x.reshape(3, 3))
    figure.add_subplot(projection="3d").plot_surface(*[x.reshape(3, 3)] * 3)
    figure.savefig(tmp_path / "figure.png")
    assert_close([line.get_xydata()[:, 1], points.get_offsets()[:, 1], image.get_array().ravel()], [x * x, -x, x])
    assert list(counts) == [3, 3, 3]


@pytest.mark.parametrize(
    "method", ["BFGS", "L-BFGS-B", "CG", "SLSQP", "TNC", "Newton-CG", "trust-exact", "trust-constr"]
)
def test_scipy_minimises_with_our_results_as_they_are(method):
    valley = lambda x: (10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
    second = {"hess": wg.jit(wg.hessian(valley))} if method.startswith(("N", "t")) else {}
    found = scipy.optimize.minimize(wg.jit(valley), np.zeros(3), jac=wg.jit(wg.grad(valley)), method=method, **second)
    assert_close(found.x, np.ones(3), 5e-3)


@pytest.mark.parametrize("solve", [scipy.optimize.least_squares, scipy.optimize.root])
def test_scipy_solves_with_our_jacobians(solve):
    f = lambda x: wg.exp(x) - np.array([2.0, 3.0])
    assert_close(solve(f, np.zeros(2), jac=wg.jacfwd(f)).x, np.log([2, 3]))


@pytest.mark.heavy
def test_libraries_of_the_array_api_run_on_tensors():
    source = """
        import einops.array_api, numpy as np, scipy.special, scipy.stats, sklearn, sklearn.decomposition, wengert as wg
        sklearn.set_config(array_api_dispatch=True)
        data = np.random.default_rng(0).standard_normal((20, 6))
        for f in (
            lambda x: scipy.special.logsumexp(x, axis=1),
            scipy.stats.zscore,
            lambda x: sklearn.decomposition.PCA(3, svd_solver="full").fit(x).transform(x),
        ):
            result = f(wg.asarray(data))
            np.testing.assert_allclose(result, f(data), atol=1e-12)
            print(type(result).__name__)
        moved = einops.array_api.rearrange(wg.asarray(data), "a (b c) -> c (a b)", c=2)
        np.testing.assert_array_equal(moved, einops.rearrange(data, "a (b c) -> c (a b)", c=2))
        gradient = wg.grad(scipy.special.logsumexp)(data)
        np.testing.assert_allclose(gradient, scipy.special.softmax(data), atol=1e-12)
        print(type(moved).__name__)"""
    assert run_python(source, SCIPY_ARRAY_API="1").split() == ["Tensor"] * 4


def test_a_function_that_raises_inside_numpy_is_not_called_again():
    calls = []

    def fail(row):
        calls.append(row)
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine"):
        np.apply_along_axis(fail, 0, wg.ones((2, 2)))
    assert len(calls) == 1
