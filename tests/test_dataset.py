"""Data sets beside plain Python lists."""

import gc
import itertools
import threading
import time

import numpy as np
import pytest
from hypothesis import given, seed, settings, strategies as st
from support import close

import wengert as wg
from wengert.data import Dataset


def numbers(count, in_memory=True):
    return Dataset.from_tensor_slices(np.arange(count)) if in_memory else Dataset.from_generator(lambda: range(count))


def plain(elements):
    return [x.tolist() if isinstance(x, wg.Tensor) else x for x in elements]


def runs(xs, size, least):
    return [run for n in range(0, len(xs), size) if len(run := xs[n : n + size]) >= least]


# For each stage, what it does to a data set and to a list.
STAGES = {
    "take": (lambda d, n: d.take(n * 3), lambda xs, n: xs[: n * 3]),
    "skip": (lambda d, n: d.skip(n - 1), lambda xs, n: xs[n - 1 :]),
    "shard": (lambda d, n: d.shard(n, n // 2), lambda xs, n: xs[n // 2 :: n]),
    "equal": (lambda d, n: d.shard(n, 0, drop_remainder=True), lambda xs, n: [x[0] for x in runs(xs, n, n)]),
    "map": (lambda d, n: d.map(lambda x: x + n), lambda xs, n: [x + n for x in xs]),
    "filter": (lambda d, n: d.filter(lambda x: x % 4 != n), lambda xs, n: [x for x in xs if x % 4 != n]),
    "repeat": (lambda d, n: d.repeat(n - 1), lambda xs, n: xs * (n - 1)),
    "endless": (lambda d, n: d.repeat().take(5 * n), lambda xs, n: list(itertools.islice(itertools.cycle(xs), 5 * n))),
    "batch": (lambda d, n: d.batch(n).map(wg.sum), lambda xs, n: list(map(sum, runs(xs, n, 1)))),
    "whole": (lambda d, n: d.batch(n, True).map(wg.sum), lambda xs, n: list(map(sum, runs(xs, n, n)))),
    "cache": (lambda d, n: d.cache(), lambda xs, n: xs),
    "prefetch": (lambda d, n: d.prefetch(n), lambda xs, n: xs),
}
quickly = settings(max_examples=300, database=None, deadline=None)
pipelines = lambda names: st.lists(st.tuples(st.sampled_from(names), st.integers(1, 4)), max_size=5)


@seed(0)
@quickly
@given(st.integers(0, 14), st.booleans(), pipelines(list(STAGES)))
def test_any_pipeline_does_what_lists_do(count, in_memory, pipeline):
    data, expected = numbers(count, in_memory), list(range(count))
    for name, n in pipeline:
        data, expected = STAGES[name][0](data, n), STAGES[name][1](expected, n)
    if in_memory and "filter" not in dict(pipeline):
        assert len(data) == len(expected)
    assert plain(data) == plain(data) == expected


@seed(0)
@quickly
@given(st.booleans(), pipelines([*STAGES, *["shuffle"] * 4]), st.integers(0, 2), st.integers(0, 20), st.booleans())
@pytest.mark.filterwarnings("ignore:.*leaks")
def test_any_pipeline_resumes_at_its_place(in_memory, pipeline, epochs, taken, by_iterator):
    def make():
        data = numbers(11, in_memory)
        for name, n in pipeline:
            data = data.shuffle([None, 3, 6, 99][n - 1]) if name == "shuffle" else STAGES[name][0](data, n)
        return data

    data, resumed = make(), make()
    for _ in range(epochs):
        list(data)
    iterator = iter(data)
    list(itertools.islice(iterator, taken))
    if by_iterator:
        (other := iter(resumed)).load_state_dict(iterator.state_dict())
        assert plain(other) == plain(iterator)
    else:
        resumed.load_state_dict(data.state_dict())
    assert plain(resumed) == plain(data)


@pytest.mark.parametrize("size", [None, 4])
def test_a_shuffle_is_uniform_within_its_buffer_and_new_in_each_pass(size):
    data = numbers(6).shuffle(size, seed=1)
    passes = np.array([next(iter(data.batch(6))) for _ in range(1200)])
    assert (np.sort(passes) == np.arange(6)).all()
    close(np.bincount(passes[:, 0]) / 1200, np.full(size or 6, 1 / (size or 6)), 0.035)
    fixed = numbers(50).shuffle(size, reshuffle_each_iteration=False)
    assert plain(fixed) == plain(fixed.take(9)) + plain(fixed.skip(9)) != list(range(50))


@pytest.mark.parametrize("wrap", [lambda f: f, wg.jit])
def test_a_random_map_differs_by_element_and_pass_but_not_by_thread_or_by_other_draws(wrap):
    data = numbers(4).map(wrap(lambda x: x + wg.random.uniform(wg.random.next_key()))).repeat(2)
    wg.random.seed(0)
    first, second = plain(data), plain(data)
    assert len({x % 1 for x in first + second}) == 16
    wg.random.seed(0)
    assert [(x.item(), wg.random.next_key())[0] for x in data.prefetch()] == first


def test_a_split_after_a_shuffle_warns():
    for split in (Dataset.take, Dataset.skip):
        with pytest.warns(UserWarning, match="leaks") as caught:
            split(numbers(9).shuffle().map(abs), 3)
        assert caught[0].filename == __file__
    (data := numbers(9).shuffle(seed=0).repeat(1)).shard(2, 0)
    with pytest.warns(UserWarning, match="second shard"):
        data.shard(2, 1)


def test_slices_are_a_snapshot_of_any_tree_and_batches_take_them_at_once(monkeypatch):
    array, tensor = np.arange(6.0).reshape(3, 2), wg.Variable([1.0, 2, 3])
    data = Dataset.from_tensor_slices({"x": (array, tensor), "name": np.array(["a", "b", "c"]), "n": [[1], [2], [3]]})
    array[:], first = 0, next(iter(data))
    tensor.assign(0)
    first["x"][0].assign(9)
    monkeypatch.setattr(wg.data.columns.Columns, "row", None)
    (batch,) = data.shuffle(1).repeat().take(3).batch(5)
    assert (plain(batch["x"]), batch["name"], batch["n"].shape) == (
        [[[0, 1], [2, 3], [4, 5]], [1, 2, 3]],
        list("abc"),
        (3, 1),
    )
    assert (batch["x"][0].dtype, batch["x"][1].requires_grad, first["name"]) == (wg.float64, False, "a")


def test_map_spreads_a_tuple_unless_it_takes_one_argument():
    pairs = Dataset.from_tensor_slices(([1, 2], [10, 20]))
    assert plain(pairs.map(lambda a, b: a + b)) == plain(pairs.map(lambda pair: pair[0] + pair[1])) == [11, 22]


def test_padding_rounds_up_only_what_varies():
    rows = [
        {"x": [1, 2, 3], "y": [0.5, 1], "s": "a"},
        {"x": [], "y": [2, 3], "s": "b"},
        {"x": [4], "y": [4, 5], "s": "c"},
    ]
    data = Dataset.from_generator(lambda: rows)
    first, last = data.padded_batch(2, padding_values={"x": -1, "y": 0, "s": None}, pad_to_multiple=4)
    assert (first["x"].tolist(), first["x"].dtype, first["s"]) == ([[1, 2, 3, -1], [-1] * 4], wg.int64, ["a", "b"])
    assert (last["y"].shape, first["y"].tolist()) == ((1, 2), [[0.5, 1], [2, 3]])
    _, last = data.padded_batch(2, pad_to_multiple={"x": 4, "y": 1, "s": None})
    assert (last["x"].shape, last["y"].shape) == ((1, 4), (1, 2))
    assert [x.shape for x in data.map(lambda row: row["x"]).padded_batch(2, pad_to_multiple=4)] == [(2, 4), (1, 4)]


def test_a_generator_may_use_its_buffer_again_and_an_error_does_not_end_a_pass():
    buffer, faults = np.zeros(1), [KeyError()]

    def generate():
        for buffer[0] in range(4):
            if buffer[0] == 2 and faults:
                raise faults.pop()
            yield buffer

    iterator = iter(Dataset.from_generator(generate).batch(2))
    assert next(iterator).tolist() == [[0], [1]]
    with pytest.raises(KeyError):
        next(iterator)
    assert plain(iterator) == [[[2], [3]]]


def test_jit_does_not_freeze_a_pass():
    data = numbers(50).shuffle(seed=0).batch(50)
    f = wg.jit(lambda: sum(data))
    assert f().tolist() != f().tolist()


def test_a_cache_keeps_only_a_whole_pass_and_its_own_copy():
    calls = []
    data = numbers(3).map(lambda x: calls.append(1) or x).cache()
    next(iter(data))
    for x in data:
        x += 5
    assert (plain(data), len(calls)) == ([0, 1, 2], 4)


def test_a_prefetching_thread_keeps_the_default_dtype_runs_little_ahead_and_ends():
    seen = []
    with wg.default_dtype(wg.float64):
        iterator = iter(numbers(99).map(lambda x: seen.append(1) or x / 2).prefetch(3))
        assert next(iterator).dtype == wg.float64
    time.sleep(0.05)
    del iterator
    gc.collect()
    for thread in [x for x in threading.enumerate() if x.name == "wengert prefetch"]:
        thread.join(10)
        assert not thread.is_alive()
    assert len(seen) <= 4


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda: Dataset.from_tensor_slices((np.ones(3), np.ones(4))), ValueError, r"\(3,\).*\(4,\)"),
        (lambda: Dataset.from_tensor_slices([np.ones((3, 2)), np.ones(3)]), ValueError, "tuple"),
        (lambda: Dataset.from_generator(x for x in "ab"), TypeError, "one pass"),
        (lambda: len(numbers(3).repeat()), TypeError, "endless"),
        (lambda: numbers(3).repeat().shuffle(), ValueError, "buffer_size"),
        (lambda: numbers(3).shard(2, 2), ValueError, "index"),
        (lambda: numbers(3).repeat().filter(bool).cache(), ValueError, "endless"),
        (lambda: iter(numbers(8).batch(4)).load_state_dict(iter(numbers(8).batch(2)).state_dict()), ValueError, "of 4"),
        (lambda: numbers(3).batch(0), ValueError, "batch_size"),
        (lambda: list(numbers(3).map(wg.arange).batch(3)), ValueError, "padded_batch"),
        (lambda: list(numbers(3).map(wg.arange).padded_batch(3, padding_values=0.5)), ValueError, "0.5"),
        (lambda: list(numbers(3).map(lambda x: next(iter(())))), RuntimeError, "StopIteration"),
        (lambda: numbers(3).load_state_dict(numbers(3).shuffle().state_dict()), ValueError, "shuffles"),
    ],
)
def test_misuse_is_named(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse()
