"""`set_default_dtype` holds in every thread, and compiled functions follow it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import wengert as wg


@pytest.fixture(autouse=True)
def _restore_default():
    yield
    wg.set_default_dtype(wg.float32)


def default():
    return wg.ones(1).dtype


def test_it_covers_numbers_draws_and_layers():
    wg.set_default_dtype(wg.float64)
    made = [wg.tensor(0.1), wg.arange(3) / 3, wg.random.normal(wg.random.key(0), (2,)), wg.nn.Dense(1)(wg.ones(2))]
    assert {x.dtype for x in made} == {wg.float64}


def test_it_reaches_a_thread_that_is_already_inside_a_scope():
    has_entered, has_changed = threading.Event(), threading.Event()

    def work():
        with wg.no_grad():
            has_entered.set()
            has_changed.wait()
            inside = default()
        return inside, default()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        has_entered.wait()
        wg.set_default_dtype(wg.float64)
        has_changed.set()
        assert future.result() == (wg.float64, wg.float64)


def test_a_block_overrides_it():
    with wg.default_dtype(wg.float32):
        wg.set_default_dtype(wg.float64)
        assert default() == wg.float32
    assert default() == wg.float64


def test_a_jitted_function_is_not_stale():
    f, counts = wg.jit(lambda n: n / 3), wg.arange(3)
    assert [f(counts).dtype for _ in range(3)] == [wg.float32] * 3
    wg.set_default_dtype(wg.float64)
    assert [f(counts).dtype for _ in range(3)] == [wg.float64] * 3


def test_only_a_real_float_is_taken():
    with pytest.raises(TypeError, match="set_default_dtype: int32 is not a float"):
        wg.set_default_dtype(wg.int32)
