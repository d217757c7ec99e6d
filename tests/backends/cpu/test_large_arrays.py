"""Eager ops on arrays large enough to use compiled kernels and threads, compared with NumPy."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import heavy_case, torch
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from wengert.backends.cpu import toolchain

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0])
PAIRS = [
    ((40_001,), (40_001,)),
    ((), (600_007,)),
    ((301, 177), (177,)),
    ((301, 1), (301, 177)),
    ((3, 200_003), (3, 1)),
    ((20_000, 3), (3,)),
    ((7, 90, 80), (7, 1, 80)),
    ((40_000, 1), (0,)),
]


def with_special_values(shape, dtype, seed=0):
    x = normal(*shape, seed=seed, dtype=dtype)
    x.reshape(-1)[5 : 5 + len(SPECIAL)] = SPECIAL[: max(x.size - 5, 0)]
    return x


@pytest.mark.parametrize("shapes", PAIRS)
@pytest.mark.parametrize("dtype", [np.float32, heavy_case(np.float64)])
def test_elementwise_ops_in_any_layout(shapes, dtype):
    x, y = (with_special_values(shape, dtype, seed) for seed, shape in enumerate(shapes))
    formulas = [
        lambda xp, x, y: x / y,
        lambda xp, x, y: xp.where(x < y, x, y * 2),
        lambda xp, x, y: xp.tanh(x) + xp.exp(y),
        lambda xp, x, y: xp.maximum(xp.broadcast_to(x, (2, *np.broadcast_shapes(*shapes))), y).T * 3,
        lambda xp, x, y: (x > 0).astype(np.int8) * 3 // 2 + (y > 0),
        lambda xp, x, y: (x + y)[..., ::-1] ** 2,
    ]
    for f in formulas:
        with np.errstate(all="ignore"):
            assert_same(f(wg, wg.asarray(x), wg.asarray(y)), f(np, x, y), epsilons=8)


@pytest.mark.parametrize("shapes", PAIRS[:5])
def test_elementwise_gradients_ignore_unselected_elements(shapes):
    x, y = (normal(*shape, seed=seed) for seed, shape in enumerate(shapes))
    f = lambda x, y: wg.where(x * y > 0, wg.log(x * y) + wg.tanh(x), 0).sum()
    counts = (x * y > 0).astype(float)
    grad_x, grad_y = counts * (1 / x + 1 - np.tanh(x) ** 2), counts / y
    for found, expected, like in zip(wg.grad(f, (0, 1))(x, y), (grad_x, grad_y), (x, y), strict=True):
        axes = [n for n, size in enumerate((1,) * (expected.ndim - like.ndim) + like.shape) if size == 1]
        assert_close(found, expected.sum(tuple(axes)).reshape(like.shape), 1e-9)


@eager_and_jit
@pytest.mark.parametrize("shape", [(5000, 37), (70, 1031), (19, 4500), (3, 41, 2077), (33, 5, 18, 40)])
def test_reductions_along_every_axis(wrap, shape):
    x = normal(*shape, dtype=np.float32)
    axes = [*range(len(shape)), (0, len(shape) - 2)[: len(shape) - 1]]
    found = wrap(
        lambda x: [(x.sum(axis), x.max(axis), (x > 2).any(axis), (x * 2, (x * 2).min(axis))) for axis in axes]
    )(wg.asarray(x))
    for axis, parts in zip(axes, found, strict=True):
        assert_same(
            parts, (x.sum(axis, float).astype("f"), x.max(axis), (x > 2).any(axis), (x * 2, 2 * x.min(axis))), 1e-5
        )


@eager_and_jit
@pytest.mark.parametrize("sizes", [(130, 300, 70), (2000, 70, 3), (5, 900, 100), (1, 700, 600), (600, 700, 1)])
def test_products_of_views(wrap, sizes):
    m, k, n = sizes
    a, b = normal(2, m, 2 * k), normal(2, n, k, seed=1)
    views = [
        lambda xp, a, b: a[0, :, :k] @ b[0].T,
        lambda xp, a, b: a[..., ::-2] @ b.mT,
        lambda xp, a, b: a.reshape(2, 2 * k, m)[:1, k:].mT @ b.reshape(2, k, n),
        lambda xp, a, b: xp.broadcast_to(a[0, :1, :k], (m, k)) @ xp.broadcast_to(b[0, 0][:, None], (k, n)),
    ]
    for f in views:
        assert_close(wrap(lambda a, b, f=f: f(wg, a, b))(wg.asarray(a), wg.asarray(b)), f(np, a, b), 1e-10)


@pytest.mark.heavy
@pytest.mark.parametrize(("channels", "window", "dilation"), [(1, 5, 1), (24, 3, 1), (211, 3, 1), (307, 2, 2)])
def test_convolutions_with_many_channels_per_window(channels, window, dilation):
    arrays = normal(3, 17, 13, channels), normal(window, window, channels, 21, seed=1) / channels
    x, w = (torch.tensor(a, requires_grad=True) for a in arrays)
    torch.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), None, 1, 1, dilation).sin().sum().backward()
    loss = lambda x, w: wg.sin(wg.nn.conv2d(x, w, padding=1, dilation=dilation)).sum()
    assert_same(wg.grad(loss, (0, 1))(*arrays), [x.grad, w.grad], 1e-10)


def test_multithreaded_scatters_and_cumulative_sums():
    x, rows = normal(9000, 70), np.random.default_rng(0).integers(50, size=9000)
    expected = np.zeros((50, 70))
    np.add.at(expected, rows, x)
    assert_close(wg.jit(lambda x, rows: wg.segment_sum(x, rows, 50))(x, rows), expected, 1e-10)
    for axis in (0, 1):
        assert_close(wg.jit(wg.cumulative_sum, static_argnames="axis")(x, axis=axis), x.cumsum(axis), 1e-10)


def test_a_long_sort_is_stable():
    x = with_special_values((2, 3000), np.float32).round(1)
    x[1, ::7] = -np.nan
    assert_same(wg.argsort(x), x.argsort(stable=True))


def test_a_new_shape_compiles_nothing(monkeypatch):
    def step(rows, columns):
        x, w = wg.tensor(normal(rows, 300)), wg.Variable(normal(300, columns))
        wg.tanh(x @ w + w[0]).sum(0).sum().backward()

    step(256, 260)
    monkeypatch.setattr(toolchain, "load", None)
    step(333, 411)
