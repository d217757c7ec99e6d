"""Sparse Jacobians and Hessians, compared with dense ones."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.heavy import sample_cases
from tests.support.inputs import normal
from wengert import nn

N = 12
BAND = np.eye(N) * 2 - np.eye(N, k=1)
ORDER = np.random.default_rng(0).permutation(N)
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
    @pytest.mark.parametrize("name", sample_cases(EXACT | BY_THE_POINT, every=3))
    def test_against_the_dense_jacobian(self, name):
        f, seen = (EXACT | BY_THE_POINT)[name], False
        jacobian = wg.sparse_jacobian(f)
        for x in (normal(N), -normal(N), normal(N, seed=1) / 9):
            found, expected = jacobian(x), dense(f, x)
            assert_close(found.toarray(), expected, 1e-9)
            seen |= expected != 0
        assert found.nnz == seen.sum() if name in EXACT else found.nnz < seen.size or name == "argmax"

    def test_a_hessian_with_a_full_row(self):
        f = lambda x: (x[1:] ** 2 * x[:-1]).sum() + x[0] * wg.sin(x).sum()
        found = wg.sparse_hessian(f)(x := normal(40))
        assert_close(found.toarray(), wg.hessian(f)(x))
        assert found.nnz == 5 * 40 - 6

    def test_more_colours_than_one_batch(self):
        f = lambda x: wg.tanh(x.reshape(3, 35) @ normal(35, 35))
        assert_close(wg.sparse_jacobian(f)(x := normal(105)).toarray(), dense(f, x))

    @pytest.mark.parametrize(
        ("f", "entries"),
        [
            (lambda x: (x - x.mean())[:2], 2),
            (lambda x: wg.concat([x, ((x - x.mean()) ** 2).sum()[None]]), 2),
            (lambda x: x + (x[0] * wg.linspace(1, 2, len(x))).sum(), 2),
            (lambda x: wg.concat([x * x[0], x.sum()[None]]), 3),
        ],
    )
    def test_dense_intermediate_values_cost_nothing(self, f, entries):
        x, t = normal(60_000), normal(60_000, seed=1)
        found = wg.sparse_jacobian(f)(x)
        assert entries * len(x) - 1 <= found.nnz <= entries * len(x)
        assert_close(found @ t, wg.jvp(f, (x,), (t,))[1])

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
        assert_close(wg.sparse_jacobian(f)(np.array([0.0, 4, 0, 1])).toarray(), expected)

    def test_a_dense_jacobian_is_refused(self):
        with pytest.raises(MemoryError, match=r"sparse_jacobian: .* dense"):
            wg.sparse_jacobian(lambda x: x - x.mean())(normal(100_000))

    def test_the_jacobian_follows_changed_arguments_and_captured_tensors(self):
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
            assert_close(jacobian(x, n / 2, skip=n // 4).toarray(), wg.jacrev(f)(x, n / 2, n // 4))

    def test_python_may_read_another_argument(self):
        jacobian = wg.sparse_jacobian(lambda x, a: x * float(wg.exp(a)) if a > 0 else wg.zeros(1))
        for a in np.linspace(-0.3, 2, 9):
            assert_close(jacobian(np.ones(1), a).toarray(), [[np.exp(a) * (a > 0)]])

    def test_modifying_a_result_does_not_affect_the_next_call(self):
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
    def test_invalid_calls_raise(self, f, x, error, words):
        with pytest.raises(error, match=words):
            wg.sparse_jacobian(f)(x)

    def test_no_derivative_is_silently_dropped(self):
        with pytest.raises(TypeError, match="inside grad"):
            wg.grad(lambda x: wg.sparse_jacobian(wg.sin)(x).sum())(wg.ones(2))
