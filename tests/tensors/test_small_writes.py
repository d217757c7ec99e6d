"""Eager writes to a small part of a tensor: their derivatives, what they must not overwrite, and what they allocate."""

import itertools
import tracemalloc

import numpy as np
import pytest

import wengert as wg
from tests.support.heavy import heavy_case, sample_cases
from wengert.interpreters import view_update
from wengert.ops import views
from wengert.tensors import small_writes


@pytest.fixture(autouse=True)
def write_small_arrays_like_large_ones(monkeypatch):
    monkeypatch.setattr(small_writes, "MIN_ARRAY_SIZE", 0)


def rows(x, w, sin):
    for i in range(2, len(x)):
        x[i] = sin(x[i - 1]) * x[i - 2] + w[0]


def columns(x, w, sin):
    for j in range(1, x.shape[1]):
        x[:, j] += x[:, j - 1] * w[1]


def elements(x, w, sin):
    for i in range(1, len(x)):
        x[i, i % 5] = x[i - 1, (i - 1) % 5] * w[i % 2]
        x[i][2] *= sin(x[i - 1][2])


def through_views(x, w, sin):
    flat, inner = x.reshape(-1), x[1:].T
    for i in range(1, len(x) - 1):
        inner[::2, i] = sin(inner[::2, i - 1]) * x.T[::2, i] + w[0]
        flat[3 * i] = flat[3 * i - 2] * x.reshape(-1)[i]


def copied_rows(x, w, sin):
    x[0] = x[0] * w[0]
    for i in range(1, len(x), 2):
        x[i] = x[i - 1]
        x[i, 1:] = x[i, :-1]


def index_arrays(x, w, sin):
    for i in range(2, len(x)):
        x[[i, i - 2], [0, -1]] = x[[i - 1, i - 1], [1, 1]] * w
        x[i, [1, 3]] += sin(x[i - 1, [0, 2]])


def repeated_indices(x, w, sin):
    for i in range(1, len(x)):
        x[i, [1, 1 - x.shape[1]]] = x[i - 1, :2] * w
        x[i, 0] = x[i, 1] * w[0]


LINEAR = [rows, columns, elements, through_views, copied_rows, index_arrays]
X, W = np.random.default_rng(0).uniform(0.5, 1, (7, 6)), np.array([0.7, 0.4])
WEIGHTS = np.cos(np.arange(X.size)).reshape(X.shape)


def loss_of(program, xp):
    def loss(x, w):
        x = x.copy()
        program(x, w, xp.sin)
        return (x * x * WEIGHTS).sum()

    return loss


def complex_step(f, x):
    steps = 1e-30j * np.eye(x.size).reshape(-1, *x.shape)
    return np.array([f(x + step).imag * 1e30 for step in steps]).reshape(x.shape)


def close(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(actual.numpy(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("program", sample_cases([*LINEAR, repeated_indices], 3))
def test_derivatives_match_numpy(program):
    loss, reference = loss_of(program, wg), loss_of(program, np)
    dx = complex_step(lambda x: reference(x, W), X)

    def dw(w):
        return complex_step(lambda w: reference(X.astype(complex), w), w)

    x, w = wg.tensor(X, requires_grad=True), wg.tensor(W, requires_grad=True)
    y = loss(x, w)
    close(y, reference(X, W))
    y.backward(retain_graph=True)
    y.backward(retain_graph=True)
    close(x.grad, 2 * dx)
    close(w.grad, 2 * dw(W))

    def of_w(w):
        return loss(wg.tensor(X), w)

    v = np.array([1.0, -2.0])
    close(wg.jvp(of_w, (W,), (v,))[1], dw(W) @ v)
    close(wg.jacrev(of_w)(W), dw(W))
    close(wg.jacfwd(of_w)(W), dw(W))
    close(wg.vmap(wg.grad(of_w))(np.stack([W, -W])), [dw(W), dw(-W)])
    close(wg.grad(lambda ws: wg.vmap(of_w)(ws).sum())(np.stack([W, -W])), [dw(W), dw(-W)])
    hvp = (dw(W + 1e-6 * v) - dw(W - 1e-6 * v)) / 2e-6
    close(wg.hessian(of_w)(W) @ v, hvp, 1e-6)
    (slope,) = wg.gradients(y, w, create_graph=True)
    close(wg.gradients((slope * v).sum(), w)[0], hvp, 1e-6)
    close(wg.jvp(wg.grad(of_w), (W,), (v,))[1], hvp, 1e-6)
    close(wg.grad(lambda w: (wg.grad(of_w)(w) * v).sum())(W), hvp, 1e-6)


MODES = {
    "backward": lambda f: f(wg.tensor(W, requires_grad=True)).backward(),
    "grad": lambda f: wg.grad(f)(W),
    "jvp": lambda f: wg.jvp(f, (W,), (W,)),
    "vmap": lambda f: wg.vmap(f)(np.stack([W, W])),
    "jacfwd": lambda f: wg.jacfwd(f)(W),
    "jacrev": lambda f: wg.jacrev(f)(W),
    "second": lambda f: wg.grad(lambda w: wg.grad(f)(w).sum())(W),
}
CASES_WITHOUT_COPIES = [
    *[(program, "backward") for program in LINEAR],
    *[heavy_case(program, mode) for program in LINEAR for mode in ("grad", "jvp")],
    *[heavy_case(program, mode) for program in (rows, columns) for mode in ("vmap", "jacfwd", "jacrev", "second")],
]


@pytest.mark.parametrize(("program", "mode"), CASES_WITHOUT_COPIES)
def test_no_step_copies_the_array(program, mode, monkeypatch):
    """Every whole copy, and every dense cotangent, comes from one of NumPy's constructors."""
    data = np.resize(X, (60, 60)) / 4
    count = 0

    def counting(constructor):
        def construct(*args, **options):
            nonlocal count
            result = constructor(*args, **options)
            count += result.size >= data.size / 2
            return result

        return construct

    def loss(w):
        x = wg.tensor(data) * w[0]
        program(x, w, wg.sin)
        return x.sum()

    for name in ("array", "zeros", "empty"):
        monkeypatch.setattr(np, name, counting(getattr(np, name)))
    MODES[mode](loss)
    assert count <= 16


def assigned(row):
    return wg.zeros(64).assign(row)


@pytest.mark.parametrize(
    "take", [wg.Tensor.clone, wg.Tensor.detach, wg.Tensor.numpy, wg.Variable, assigned, wg.sin, lambda row: row[0]]
)
@pytest.mark.parametrize("has_history", [False, True])
def test_a_small_snapshot_keeps_its_value_and_makes_no_write_copy(take, has_history):
    buffer, row = wg.zeros((2000, 64)), wg.ones(64, requires_grad=has_history)
    buffer[0] = row
    kept = take(buffer[0])
    before = kept.tolist()
    tracemalloc.start()
    try:
        buffer[0] = 5 * row
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < buffer.size
    assert kept.tolist() == before


def test_values_that_others_hold_are_not_overwritten():
    z = wg.zeros(10, requires_grad=True)
    x = wg.exp(z)  # The derivative needs this result.
    x[0] = 5
    whole, constant = x.clone(), x.detach()
    x[1] = 6
    squares = x * x
    x[2] = 7
    seed = wg.ones(10) * 2
    x.backward(seed, retain_graph=True)
    assert whole.tolist() == constant.tolist() == [5] + [1] * 9
    assert seed.tolist() == [2] * 10
    assert z.grad.tolist() == [0] * 3 + [2] * 7
    assert wg.gradients(squares.sum(), z)[0].tolist() == [0] * 2 + [2] * 8


def test_a_tangent_that_the_caller_holds_is_not_overwritten():
    def clear_two(x):
        y = x + 1  # This has a new primal and the same tangent.
        y[0] = 0
        y[1] = 0
        return y

    tangent = wg.ones(10) * 2
    assert wg.jvp(clear_two, (wg.zeros(10),), (tangent,))[1].tolist() == [0, 0] + [2] * 8
    assert tangent.tolist() == [2] * 10


def test_a_write_under_vmap_keeps_a_copy_of_the_batch_intact():
    def mark(x):
        x[0] = 2
        before = x.clone()
        x[1] = 3
        return before

    batch = wg.ones((2, 6)) * 1
    original = batch.detach()
    assert wg.vmap(mark)(batch).tolist() == [[2, 1, 1, 1, 1, 1]] * 2
    assert batch.tolist() == [[2, 3, 1, 1, 1, 1]] * 2
    assert original.tolist() == [[1] * 6] * 2


def test_hooks_and_retained_gradients_see_their_own_version():
    w = wg.ones(6, requires_grad=True)
    x, seen = w * 1, []
    x.retain_grad()
    for i in range(1, 4):
        x[i] = 2 * x[i - 1]
        x.register_hook(seen.append)
    x.sum().backward()
    assert [g.tolist() for g in seen] == [[1] * 6, [1, 1, 3, 0, 1, 1], [1, 7, 0, 0, 1, 1]]
    assert x.grad.tolist() == [1] * 6
    assert w.grad.tolist() == [15, 0, 0, 0, 1, 1]


def test_a_view_between_two_writes_gets_its_cotangent():
    x, seen = wg.ones((3, 3), requires_grad=True) * 1, []
    x[0, 0] = 2
    view = x.T
    view.register_hook(seen.append)
    x[1, 1] = 3 * view[1:][0, 2]
    x.sum().backward()
    assert [g.tolist() for g in seen] == [[[0, 0, 0], [0, 0, 3], [0, 0, 0]]]


def test_overwritten_and_unread_elements_contribute_exactly_zero():
    z = wg.tensor([-1.0, 4, -1, -1, -1, -1], requires_grad=True)
    x = wg.sqrt(z)
    x[0] = x[1] * 2
    x[2] = wg.sqrt(z[3]) * x[0]
    x[3] = x[0]
    x[3].backward()
    assert z.grad.tolist() == [0, 0.5, 0, 0, 0, 0]


def test_a_freed_array_is_no_longer_listed_as_written():
    x = wg.zeros(10)
    x[0] = 1
    key = id(x._value)
    assert key in views.written_arrays
    del x
    assert key not in views.written_arrays


@pytest.mark.parametrize(("mode", "arrays_written"), [("backward", 1), ("jvp", 1), ("jvp", 2), ("vmap", 1)])
@pytest.mark.parametrize("index", [3, [5, -2]])
def test_ctrl_c_during_a_write_leaves_the_old_values_and_derivatives(mode, arrays_written, index, monkeypatch):
    calls = itertools.count(1)

    def overwrite_and_interrupt(*args):
        is_done = views.overwrite_through(*args)
        if next(calls) == arrays_written:
            raise KeyboardInterrupt
        return is_done

    def f(w):
        x = wg.ones(64, wg.float64) * w
        with pytest.raises(KeyboardInterrupt):
            x[index] = 10 * w
        return x.sum()

    monkeypatch.setattr(view_update, "overwrite_through", overwrite_and_interrupt)
    w = wg.tensor(np.array(2.0), requires_grad=mode == "backward")
    if mode == "vmap":
        assert wg.vmap(f)(wg.stack([w, 2 * w])).tolist() == [128, 256]
    else:
        y, dy = wg.jvp(f, (w,), (wg.ones_like(w),)) if mode == "jvp" else (y := f(w), *wg.gradients(y, w))
        assert (y.item(), dy.item()) == (128, 64)
