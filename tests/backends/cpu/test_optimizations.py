"""Each optimization of the CPU backend gives the same result as NumPy or PyTorch."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same
from tests.support.heavy import heavy_case, torch
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from tests.support.plans import compile_plan
from wengert.backends.cpu import schedule, toolchain
from wengert.compiler.kernels import MatmulStep, walk_steps


def products(f, *args):
    return [step for step in walk_steps(compile_plan(f, *args).steps) if isinstance(step, MatmulStep)]


@pytest.fixture(params=[16, 32, 64])
def every_vector_width(request, monkeypatch):
    target = toolchain.host_target()._replace(
        vector_bytes=request.param, vector_registers=32 if request.param != 32 else 16
    )
    monkeypatch.setattr(toolchain, "host_target", lambda: target)


@pytest.mark.parametrize(("m", "k", "n"), [(13, 20, 70), (64, 700, 33), (7, 1300, 130)])
def test_a_sum_of_products_accumulates_in_place(every_vector_width, m, k, n):
    a, b, c, d = args = [normal(*shape, seed=seed) for seed, shape in enumerate([(m, k), (k, n), (9, m), (9, n)])]
    f = lambda a, b, c, d: a @ b + c.T @ d
    assert [step.accumulates for step in products(f, *args)] == [False, True]
    assert_close(wg.jit(f)(*args), a @ b + c.T @ d, 1e-11)


def test_a_product_that_is_needed_again_is_not_added_to():
    a, b = normal(20, 20), normal(20, 20, seed=1)
    assert_same(wg.jit(lambda a, b: (a @ b + b @ a, a @ b))(a, b), (a @ b + b @ a, a @ b), 1e-12)


def test_a_carry_that_is_also_a_factor_is_read_before_it_is_added_to():
    expected, w = normal(30, 30), normal(30, 30, seed=1) / 30
    found = wg.jit(lambda x, w: wg.fori_loop(0, 3, lambda _, x: x + x @ w, x))(expected, w)
    for _ in range(3):
        expected = expected + expected @ w
    assert_close(found, expected, 1e-12)


@pytest.mark.heavy
@eager_and_jit
@pytest.mark.parametrize("steps", [1, 5, 150])
def test_the_gradient_of_a_weight_that_many_steps_share(wrap, steps):
    def loss(xp, w, h):
        for _ in range(steps):
            h = xp.tanh(h @ w)
        return (h * h).sum() + (w[0] ** 2).sum()

    w, h = normal(200, 200) / 14, normal(3, 200, seed=1)
    expected = torch.func.grad(lambda w: loss(torch, w, torch.tensor(h)))(torch.tensor(w))
    assert_close(wrap(wg.grad(lambda w: loss(wg, w, wg.asarray(h))))(w), expected, 1e-10)


def test_the_gradient_of_a_shared_weight_is_one_matmul():
    gradient = wg.grad(lambda w, h: wg.tanh(wg.tanh(wg.tanh(h @ w) @ w) @ w).sum())
    assert [x.depth for x in products(gradient, normal(200, 200), normal(3, 200)) if x.shape == (200, 200)] == [9]


@pytest.mark.parametrize("wrap", [lambda f: f, wg.jit, partial(wg.jit, dynamic=True)], ids=["eager", "jit", "dynamic"])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_deep_product_with_a_small_result(wrap, batch):
    two_products = lambda a, b: a.mT @ b + (a * a).mT @ b  # The second product adds to the result of the first.
    f = wrap(two_products)
    for depth in (4096, 100, 40_011):
        a, b = normal(*batch, depth, 9), normal(*batch, depth, 21, seed=1)
        assert_close(f(wg.asarray(a), wg.asarray(b)), two_products(a, b), 1e-10)


@eager_and_jit
@pytest.mark.parametrize("shape", [heavy_case((2048, 2048)), (1500, 3003)])
@pytest.mark.heavy
def test_results_that_outgrow_the_cache(every_vector_width, wrap, shape):
    x, row = normal(*shape, dtype=np.float32), normal(shape[1], dtype=np.float32)
    assert_same(wrap(lambda x, row: (x * row, x > row))(wg.asarray(x), wg.asarray(row)), (x * row, x > row), 1e-30)


def test_only_large_aligned_results_use_streaming_stores():
    streams = lambda f, *shape: bool(
        schedule.streamed_writes(compile_plan(f, wg.zeros(shape)).steps[0], toolchain.host_target())
    )
    assert streams(lambda x: x + 1, 4096, 1024)
    assert not streams(lambda x: x + 1, 64, 1024)
    assert not streams(lambda x: x + x[0], 4096, 1023)


@pytest.mark.parametrize(
    "shape", [(1, 70_001, 9), heavy_case((3, 301, 4100)), (43, 67, 200), heavy_case((9001, 17, 8))]
)
def test_long_reductions_that_take_several_rows_at_a_time(every_vector_width, shape):
    x = normal(*shape, dtype=np.float32)
    f = lambda x: [x.sum(1), x.sum(2), x.min(1), x.max(2), (x * x).sum((0, 1))]
    assert_same(wg.jit(f)(x), [y.astype(np.float32) for y in f(x.astype(float))], 2e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_])
def test_reductions_of_a_few_terms(dtype):
    x = (normal(5, 2, 3, 2) * 50).astype(dtype)
    f = lambda x: [x.max(2), x.min((1, 3), keepdims=True), x.sum(2), x.sum((1, 3))]
    assert_same(wg.jit(f)(x), f(x))


def test_short_reductions_keep_nan_and_sum_negative_zeros_to_positive_zero():
    x = np.array([[-0.0, -0.0], [1, np.nan], [np.nan, 1]])
    total, greatest = wg.jit(lambda x: (x.sum(1), x.max(1)))(x)
    assert_close(greatest, [0, np.nan, np.nan])
    assert not np.signbit(total[0].item())


@pytest.mark.parametrize("view", [np.s_[:, 100:400], np.s_[::-2, 7:], np.s_[:, ::3], np.s_[5:, ::-1]])
def test_eager_ops_on_large_views(view):
    x, y = normal(400, 500), normal(400, 500, seed=1)
    a, b = wg.asarray(x)[view], wg.asarray(y)[view]
    assert_same((a * b, wg.tanh(a), a - b[0]), (x[view] * y[view], np.tanh(x[view]), x[view] - y[view][0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "shape", [(1, 70_001, 1), (9001, 5, 1), (3, 4001, 3), (300, 33, 37), (2, 1, 20_000), (5, 999, 64)]
)
def test_eager_reductions_of_every_aspect_ratio(every_vector_width, shape, dtype):
    x = normal(*shape, dtype=dtype) - 9
    x[-1, -1, -1] = np.nan
    f = lambda x: [y for axes in (0, 1, 2, (0, 1), (1, 2)) for y in (x.sum(axes), x.max(axes), (-x).min(axes))]
    assert_same(f(wg.asarray(x)), [y.astype(dtype) for y in f(x.astype(float))])


@pytest.mark.parametrize("other", [(7, 1, 1), (5, 1, 1, 70), (5, 1, 30, 1)])
def test_eager_broadcasts_that_need_three_loops_or_more(other):
    x, y = normal(5, 7, 30, 70), normal(*other, seed=1)
    assert_same(wg.asarray(x) * wg.asarray(y), x * y)


def test_the_gradient_of_a_tall_shared_weight_does_not_copy_every_input():
    x, w = wg.ones((1, 20_000)), wg.ones((20_000, 2))
    gradient = wg.grad(lambda w: sum((x @ w).sum() for _ in range(300)))
    gradient(w)
    tracemalloc.start()
    try:
        assert_close(gradient(w), np.full(w.shape, 300))
        assert tracemalloc.get_traced_memory()[1] < 100 * 4 * x.size
    finally:
        tracemalloc.stop()
