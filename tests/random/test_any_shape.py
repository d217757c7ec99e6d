"""Eager draws compile nothing for a new shape, and draws under a dynamic `jit` keep their sizes symbolic."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.compilations import compiles_nothing
from tests.support.heavy import heavy_case
from wengert import random

KEY = random.key(3)


def ramp(*shape):
    return wg.tensor(np.linspace(0.1, 0.9, np.prod(shape), dtype=np.float32).reshape(shape))


EAGER_DRAWS = {
    "bernoulli by column": lambda shape: random.bernoulli(KEY, ramp(shape[-1]), shape),
    "randint": lambda shape: random.randint(KEY, shape, 0, 9),
    "normal": lambda shape: random.normal(KEY, shape),
    "split": lambda shape: random.split(KEY, shape),
    "dropout": lambda shape: wg.nn.dropout(wg.ones(shape), key=KEY),
}


@pytest.mark.parametrize("name", [*list(EAGER_DRAWS)[:1], *map(heavy_case, list(EAGER_DRAWS)[1:])])
def test_an_eager_draw_of_a_new_shape_compiles_nothing(name):
    draw = EAGER_DRAWS[name]
    for shape in [(5,)] * 60 + [(70_000,)]:
        draw(shape)
    shapes = [(2,), (3, 1, 7), (33, 5), (257, 263), (2, 3, 11_003)]
    with compiles_nothing():
        samples = list(map(draw, shapes))
    with wg.no_jit():
        for shape, sample in zip(shapes, samples, strict=True):
            assert_close(sample, draw(shape), 1e-5 if name == "normal" else 0)


@pytest.mark.heavy
def test_a_large_draw_is_differentiable_although_it_was_compiled_under_no_grad():
    draw = lambda high: random.uniform(KEY, (300, 301), wg.float64, 0.0, high)
    with wg.no_grad():
        unit = draw(np.ones(301))
    assert_close(wg.grad(lambda high: draw(high).sum())(np.full(301, 2.0)), unit.numpy().sum(0))


SYMBOLIC_DRAWS = {
    "uniform": lambda x: random.uniform(KEY, x.shape, minval=-x[0]),
    "normal": lambda x: random.normal(KEY, x.shape),
    "truncated_normal": lambda x: random.truncated_normal(KEY, -2, 2, x.shape),
    "exponential": lambda x: random.exponential(KEY, x.shape),
    "bernoulli": lambda x: random.bernoulli(KEY, x),
    "randint": lambda x: random.randint(KEY, x.shape, 0, x.shape[0]),
    "gamma": lambda x: random.gamma(KEY, 3 * x),
    "categorical": lambda x: random.categorical(KEY, x),
    "permutation": lambda x: random.permutation(KEY, x),
    "choice": lambda x: random.choice(KEY, x, x.shape[1:]),
    "choice by weight": lambda x: random.choice(KEY, x, x.shape[0] // 2, replace=False, p=x[:, 0]),
    "split": lambda x: random.split(KEY, x.shape[0]),
}


@pytest.mark.parametrize("name", [*list(SYMBOLIC_DRAWS)[:1], *map(heavy_case, list(SYMBOLIC_DRAWS)[1:])])
def test_one_trace_of_a_draw_serves_small_and_large_shapes(name):
    draw, traces = SYMBOLIC_DRAWS[name], []
    compiled = wg.jit(lambda x: traces.append(1) or draw(x), dynamic=True)
    for shape in [(7, 5), (6, 9), (260, 255)]:
        assert_close(compiled(ramp(*shape)), draw(ramp(*shape)), 1e-4)
    assert len(traces) == 1


@pytest.mark.heavy
def test_an_error_about_weights_shows_the_number_of_draws():
    draw = wg.jit(lambda p: random.choice(KEY, p.shape[0], p.shape[0] - 1, replace=False, p=p), dynamic=True)
    draw(wg.ones(4))
    with pytest.raises(ValueError, match="at least 5 of"):
        draw(wg.zeros(6))
