"""`wengert.numpy.random` draws NumPy's numbers, as tensors."""

import pickle
import threading

import numpy as np
import pytest
import scipy.stats

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same


def seeded_globally(xp):
    xp.random.seed(3)
    return xp.random


SOURCES = [seeded_globally, lambda xp: xp.random.default_rng(3), lambda xp: xp.random.RandomState(3)]


@pytest.mark.parametrize("source", SOURCES)
def test_the_draws_are_numpys(source):
    def draws(xp):
        rng = source(xp)
        return rng.normal(xp.ones(3)), rng.choice(xp.arange(5), 4), rng.permutation(4), rng.poisson(2.0, 3) / 3

    actual = draws(wnp)
    assert all(isinstance(x, wg.Tensor) for x in actual)
    assert_same(actual, draws(np))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("shape", [(7,), (5, 2)])
def test_shuffle_keeps_every_row(source, shape):
    def shuffled(xp):
        x, items = xp.arange(np.prod(shape)).reshape(shape), list(range(5))
        rng = source(xp)
        rng.shuffle(x)
        rng.shuffle(items)
        return x, items

    assert_same(shuffled(wnp), shuffled(np))


def test_a_library_gets_arrays_from_the_generator():
    sample = lambda xp: scipy.stats.norm.rvs(size=3, random_state=xp.random.default_rng(0))
    assert type(sample(wnp)) is np.ndarray
    assert_same(sample(wnp), sample(np))


GENERATOR = wnp.random.default_rng(0)


@pytest.mark.parametrize(
    "draw", [lambda: wnp.random.rand(2), lambda: GENERATOR.random(2), lambda: wnp.random.default_rng().random(2)]
)
def test_jit_does_not_freeze_a_draw_while_other_threads_run(draw):
    f, finished = wg.jit(lambda x: x + draw()), threading.Event()
    threading.Thread(target=finished.wait).start()
    try:
        assert len({f(wg.zeros(2)).sum().item() for _ in range(3)}) == 3
    finally:
        finished.set()


def test_a_draw_with_a_fixed_seed_is_compiled_once():
    f = wg.jit(lambda x: x + wnp.random.RandomState(0).rand(2) + wnp.random.default_rng(0).random(2))
    assert f(wg.zeros(2)).tolist() == f(wg.zeros(2)).tolist()
    assert "trace 2" not in f.explain()


@pytest.mark.parametrize("source", SOURCES[1:])
def test_a_copy_of_a_generator_goes_on_with_tensors(source):
    rng = source(wnp)
    rng.standard_normal()
    draw = pickle.loads(pickle.dumps(rng)).standard_normal(3)
    assert isinstance(draw, wg.Tensor)
    assert_same(draw, rng.standard_normal(3))


def test_a_star_import_brings_only_numpys_names():
    names = {}
    exec("from wengert.numpy.random import *", names)
    assert names.keys() - {"__builtins__"} == set(np.random.__all__)
