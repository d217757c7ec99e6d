"""float16 and bfloat16 are for storage: functions and the backward pass compute in float32, and round once."""

import math

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.heavy import torch
from tests.support.inputs import normal
from tests.support.jit import eager_and_heavy_jit, eager_and_jit
from wengert import nn

half_dtypes = pytest.mark.parametrize("half", ["float16", "bfloat16"])
TERMS = 320  # a bfloat16 sum of ones stops at 256


def wide(x):
    """Return `x` as a float64 NumPy array."""
    return x.detach().astype(wg.float64).numpy()


def python_loop(w, step=lambda w, x: w * x):
    return wg.stack([step(w, x) for x in wg.ones(TERMS, dtype=w.dtype)]).sum()


def sum_of_loop_states(w):
    """The cotangent of the state grows by 1 with each step of the backward pass."""
    states = [w]
    for _ in range(TERMS - 1):
        states.append(states[-1] * 1)
    return wg.stack(states).sum()


def while_loop(w):
    step = lambda state: (state[0] + 1, state[1] + w)
    return wg.while_loop(lambda state: state[0] < TERMS, step, (0, 0 * w))[1]


@wg.custom_vjp
def product(w, x):
    return w * x


product.defvjp(lambda w, x: (w * x, (w, x)), lambda saved, g: (g * saved[1], g * saved[0]))
jitted = wg.jit(lambda w, x: w * x)
ones = lambda w, *shape: wg.ones(shape or TERMS, dtype=w.dtype)
# Each function uses `w` in TERMS terms of a sum, so its gradient is TERMS.
SUMS = {
    "a Python loop": python_loop,
    "a Python loop's state": sum_of_loop_states,
    "calls of a jitted function": lambda w: python_loop(w, jitted),
    "calls of a custom rule": lambda w: python_loop(w, product),
    "slices": lambda w: python_loop(w[None], lambda w, x: w[0]),
    "scan": lambda w: wg.scan(lambda _, x: (None, w * x), None, ones(w))[1].sum(),
    "scan's carry": lambda w: wg.scan(lambda c, _: (c * 1, c), w, length=TERMS)[1].sum(),
    "nested scans": lambda w: wg.fori_loop(
        0, 2, lambda _, c: wg.fori_loop(0, TERMS // 2, lambda _, d: d + w, c), 0 * w
    ),
    "fori_loop": lambda w: wg.fori_loop(0, TERMS, lambda _, c: c + w, 0 * w),
    "while_loop": while_loop,
    "cond in a loop": lambda w: wg.fori_loop(
        0, 2 * TERMS, lambda i, c: wg.cond(i % 2 == 0, lambda: c + w, lambda: c), 0 * w
    ),
    "broadcasting": lambda w: wg.broadcast_to(w, (TERMS, 2))[:, 0].sum(),
    "repeat": lambda w: wg.repeat(w[None], TERMS).sum(),
    "concat": lambda w: wg.concat([w[None]] * TERMS).sum(),
    "where": lambda w: wg.where(wg.arange(2 * TERMS) < TERMS, w, 0).sum(),
    "an embedding": lambda w: nn.embedding(np.zeros(TERMS, int), w.reshape(1, 1)).sum(),
    "vmap": lambda w: wg.vmap(lambda x: w * x)(ones(w)).sum(),
    "vmap of a custom rule": lambda w: wg.vmap(lambda x: product(w, x))(ones(w)).sum(),
    "a convolution": lambda w: nn.conv1d(ones(w, 1, TERMS, 1), w.reshape(1, 1, 1)).sum(),
    "a wider use": lambda w: python_loop(w, lambda w, x: w.astype(wg.float64)),
}


@eager_and_heavy_jit
@pytest.mark.parametrize("name", SUMS)
@pytest.mark.heavy
def test_a_gradient_of_many_terms(wrap, name):
    actual = wrap(wg.grad(SUMS[name]))(wg.ones((), dtype=wg.bfloat16))
    assert (actual.dtype, actual.item()) == (wg.bfloat16, TERMS)


@half_dtypes
def test_the_user_sees_only_gradients_of_the_tensor_s_dtype(half):
    w, seen = wg.Variable(1.0, dtype=half), []
    middle = w * 1
    middle.retain_grad()
    middle.register_hook(lambda g: seen.append(g.dtype) or 2 * g)
    python_loop(middle).backward()
    assert [*seen, middle.grad.dtype, w.grad.dtype] == [w.dtype] * 3
    assert w.grad.item() == 2 * TERMS
    second = wg.grad(wg.grad(lambda w: python_loop(w, lambda w, x: w * w)))(w)
    assert (second.dtype, second.item()) == (w.dtype, 2 * TERMS)


@eager_and_jit
def test_an_intermediate_cotangent_need_not_fit_float16(wrap):
    assert wrap(wg.grad(lambda x: x / 1024 * 1024 * 1024))(np.float16(2**-6)).item() == 1024


@pytest.mark.heavy
@half_dtypes
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_long_recurrence_has_the_gradient_of_float64(half, kind):
    wg.random.seed(0)
    x = wg.asarray(1 + normal(1, 2000, 2), half)
    ours, theirs = getattr(nn, kind)(3, dtype=half).build(x), getattr(torch.nn, kind)(2, 3, batch_first=True).double()
    weights = ours.input_weight.T, ours.hidden_weight.T, ours.bias, 0 * ours.bias
    for target, source in zip(theirs.parameters(), weights, strict=True):
        target.data = torch.tensor(wide(source))
    theirs(torch.tensor(wide(x)))[0].sum().backward()
    ours(x)[0].sum().backward()
    assert_close(wide(ours.hidden_weight.grad.T), theirs.weight_hh_l0.grad, 0.01)
    assert_close(wide(ours.bias.grad), theirs.bias_ih_l0.grad, 0.01)


@eager_and_jit
def test_keywords_and_sequences_are_widened_like_positional_arguments(wrap):
    big = np.full(4, 200, np.float16)
    for f, expected in [
        (lambda x: nn.rms_norm(x=2 * x), [1] * 4),
        (lambda x: nn.rms_norm([2 * x[0], 2 * x[1]]), [1] * 2),
        (lambda x: nn.mse_loss(predictions=x * (wg.arange(4) == 0), targets=-x * (wg.arange(4) == 0)), 40_000),
        (lambda x: nn.dense(x, weight=x[:, None] / 2, bias=-200 * x[:1]), [40_000]),
    ]:
        actual = wrap(f)(big)
        assert (actual.dtype, actual.tolist()) == (wg.float16, expected)


def test_an_lstm_cell_rounds_once():
    x, h, c, a, b = (
        wg.asarray(normal(*shape, seed=n), wg.bfloat16) for n, shape in enumerate([[9]] * 3 + [(9, 36)] * 2)
    )
    expected = nn.lstm_cell(wide(x), (wide(h), wide(c)), wide(a), wide(b))[1]
    actual = nn.lstm_cell(x, state=(h, c), input_weight=a, hidden_weight=b)[1]
    assert [y.tolist() for y in actual] == [y.astype(wg.bfloat16).tolist() for y in expected]


@eager_and_jit
def test_options_and_python_numbers_do_not_decide_the_dtype(wrap):
    x = wg.ones((2, 2), dtype=wg.float16)
    assert wrap(nn.scaled_dot_product_attention)(x, x, x, mask=wg.zeros((2, 2))).dtype == wg.float16
    assert wrap(nn.scaled_dot_product_attention)(x, x, value=wg.ones((2, 2))).dtype == wg.float32
    assert wrap(nn.leaky_relu)(x, 0.1).dtype == wg.float16


def test_dropout_scales_by_the_unrounded_rate():
    x = wg.asarray(np.arange(1.0, 200), wg.bfloat16)
    actual = nn.dropout(x, 0.1, key=wg.random.key(0))
    assert actual.tolist() == wg.where(actual == 0, 0, wg.asarray(wide(x) / 0.9, wg.bfloat16)).tolist()


class TestAccumulation:
    @staticmethod
    def accumulate(count, dtype="bfloat16", wrap=lambda f: f):
        w = wg.Variable(wg.ones(2, dtype=dtype))
        step = wrap(lambda: (w * 3).sum().backward())
        for _ in range(count):
            step()
        return w, step

    @eager_and_jit
    @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
    def test_grad_keeps_accumulating_past_half_precision(self, wrap, dtype):
        w, _ = self.accumulate(1024, dtype, wrap)
        assert w.grad.dtype == w.dtype
        assert w.grad.tolist() == [3072, 3072]

    def test_accumulation_in_a_compiled_call_continues_outside_it(self):
        w, step = self.accumulate(0)
        wg.jit(lambda: [step() for _ in range(101)])()
        assert w.grad.dtype == w.dtype
        assert w.grad.tolist() == [304, 304]  # 303, rounded
        for _ in range(3):
            (w * -100).sum().backward()
        assert w.grad.tolist() == [3, 3]

    @eager_and_jit
    @pytest.mark.parametrize(
        "write",
        [lambda w: w.grad.zero_(), lambda w: w.grad.__setitem__(0, 0), lambda w: setattr(w, "grad", 0 * w.grad)],
    )
    def test_writing_to_grad_discards_the_accumulated_rounding_error(self, wrap, write):
        w, step = self.accumulate(101, wrap=wrap)
        wrap(write)(w)
        step()
        assert w.grad[0].item() == 3

    def test_a_sum_of_gradients_is_differentiable(self):
        w = wg.Variable(wg.full(2, 3, dtype="bfloat16"))
        for _ in range(3):
            (w * w).sum().backward(create_graph=True)
        assert wg.gradients(w.grad.sum(), [w])[0].tolist() == [6, 6]


la, inf, nan = wg.linalg, math.inf, math.nan


@eager_and_jit
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
class TestHalfPrecisionValues:
    def test_every_value_widens_and_every_midpoint_rounds_as_in_numpy(self, wrap, half):
        dtype = getattr(wg, half)
        all_values = np.arange(2**16, dtype=np.uint16).view(dtype)
        with np.errstate(all="ignore"):
            wide = all_values.astype(np.float32)
            midpoints = wide[:-1] / 2 + wide[1:] / 2
            x = np.concatenate(
                [
                    wide,
                    midpoints,
                    np.nextafter(midpoints, 0),
                    np.nextafter(midpoints, inf),
                    np.float32([65519, 65520, 1e30]),
                ]
            )
            expected = x.astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(wrap(lambda x: wg.astype(x, wg.float32))(all_values), wide)
        np.testing.assert_array_equal(wrap(lambda x: wg.astype(x, dtype))(x).astype(wg.float32), expected)

    def test_repeated_reads_add_up_in_float32(self, wrap, half):
        assert float(wrap(wg.grad(lambda w: w[np.zeros(4096, int)].sum()))(wg.ones(1, half))[0]) == 4096

    def test_arithmetic_is_in_float32(self, wrap, half):
        x = wg.full(100_000, 300, half)
        results = wrap(
            lambda x: [
                x.mean(),
                (x / 1e5)[0] * 1e5,
                la.vector_norm(x[:4]) / 2,
                wg.grad(lambda s: (s * x / 1e5).sum())(x[0]),
            ]
        )(x)
        assert {y.dtype for y in results} == {x.dtype}
        assert_close([float(y) for y in results], [300] * 4, 1e-2)
