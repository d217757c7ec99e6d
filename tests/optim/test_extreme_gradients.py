"""Optimizers and clipping on gradients whose squares overflow or underflow."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.heavy import torch
from tests.support.inputs import normal
from tests.support.jit import eager_and_jit
from wengert import optim


def single(x):
    return np.asarray(x, np.float32)


@pytest.mark.heavy
@eager_and_jit
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("Adam", {"amsgrad": True, "betas": (0.5, 0.5), "eps": 0.0}),
        ("AdamW", {"betas": (0.9, 0.0), "eps": 0.0}),
        ("RMSprop", {}),
        ("RMSprop", {"centered": True, "momentum": 0.5, "alpha": 0.6, "eps": 0.0}),
        ("Adagrad", {"eps": 0.0}),
    ],
)
def test_optimizers_follow_float64_through_gradients_of_any_size(wrap, name, options):
    sizes = np.array([1, 1e16, 1e17, 1e20, 1e30, 1e38, 1e-16, 1e-17, 1e-25, 1e-35])
    gradients = single(np.tanh(normal(8, 10)) * sizes)
    if "betas" not in options:
        gradients = np.c_[gradients, np.r_[gradients[:1], np.ones((7, 10), np.float32)]]  # one odd gradient, then 1
    w, reference = wg.Variable(wg.zeros(gradients.shape[1])), torch.zeros(gradients.shape[1], dtype=torch.float64)
    optimizer, other = getattr(optim, name)(w, 0.1, **options), getattr(torch.optim, name)([reference], 0.1, **options)
    step = wrap(optimizer.step)
    for g in gradients:
        step(g)
        optimizer.load_state_dict(optimizer.state_dict())
        reference.grad = torch.tensor(g).double()
        other.step()
    assert_close(w.detach(), reference, 1e-5)


def test_adam_recovers_from_a_gradient_whose_square_overflows_float64():
    w = wg.Variable(np.float64(0))
    optimizer = optim.Adam(w, lr=0.1, betas=(0.0, 0.01))
    for g in [1e200, *[1.0] * 220]:
        before = w.item()
        optimizer.step(np.float64(g))
    assert_close(w.item() - before, -0.1)
    assert_close([x for name, x in optimizer.state_dict().items() if name.endswith("square")], [1])


def test_a_huge_gradient_is_remembered_in_a_wider_dtype():
    w, wider = wg.Variable(0.0), wg.Variable(np.float64(0))
    first, second = optim.Adagrad(w, lr=1.0), optim.Adagrad(wider, lr=1.0)
    first.step(np.float32(3e30))
    second.load_state_dict(first.state_dict())
    second.step(np.float64(0))
    second.step(np.float64(4e30))
    assert_close(wider.detach(), -0.8)


@eager_and_jit
def test_clipping_float64_gradients_whose_squares_overflow(wrap):
    clipped, norm = wrap(optim.clip_by_global_norm)([np.array([3e200]), np.array(4e200)], 1.0)
    assert_close([clipped[0][0], clipped[1], norm], [0.6, 0.8, 5e200])
