"""Data sets beside plain Python lists."""

import array
import collections
import dataclasses
import gc
import itertools
import operator
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import scipy.sparse
from hypothesis import assume, given, seed, settings, strategies as st
from PIL import Image

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.heavy import heavy_case, torch
from wengert.core.world import World, job
from wengert.data import Dataset
from wengert.data.stages import repeat as repeat_stage
from wengert.tensors import frames


@pytest.fixture(autouse=True, scope="module")
def stop_empty_repeats_early():
    """Make the many endless repeats of empty datasets in this file end quickly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeat_stage, "_MAX_EMPTY", 50)
        yield


def numbers(count, in_memory=True):
    return Dataset.from_tensor_slices(np.arange(count)) if in_memory else Dataset.from_generator(lambda: range(count))


def plain(elements):
    return [x.tolist() if isinstance(x, wg.Tensor) else x for x in elements]


def runs(xs, size, least):
    return [run for n in range(0, len(xs), size) if len(run := xs[n : n + size]) >= least]


# For each stage, what it does to a dataset and to a list.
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
@pytest.mark.heavy
def test_any_pipeline_matches_the_same_operations_on_a_list(count, in_memory, pipeline):
    data, expected = numbers(count, in_memory), list(range(count))
    for name, n in pipeline:
        data, expected = STAGES[name][0](data, n), STAGES[name][1](expected, n)
    if in_memory and "filter" not in dict(pipeline):
        assert len(data) == len(expected)
    assert plain(data) == plain(data) == expected


@seed(0)
@quickly
@given(st.booleans(), pipelines([*STAGES, *["shuffle"] * 4]), st.integers(0, 2), st.integers(0, 20), st.booleans())
@pytest.mark.heavy
def test_any_pipeline_resumes_at_its_saved_position(in_memory, pipeline, epochs, taken, by_iterator):
    def make():
        data = numbers(11, in_memory)
        for name, n in pipeline:
            data = data.shuffle([None, 3, 6, 99][n - 1]) if name == "shuffle" else STAGES[name][0](data, n)
        return data

    try:
        data, resumed = make(), make()
    except ValueError as error:
        assume("would leak" not in str(error))
        raise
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
    assert_close(np.bincount(passes[:, 0]) / 1200, np.full(size or 6, 1 / (size or 6)), 0.035)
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


def rows_in(data):
    """The numbers in a pass, whether or not it is batched."""
    return [row for x in data for row in np.ravel(x).tolist()]


SPLITS = {
    "two": lambda d: [d.take(12), d.skip(12)],
    "three": lambda d: [d.take(12), d.skip(12).take(6), d.skip(18)],
    "mapped": lambda d: [d.map(abs).take(12), d.prefetch().skip(12)],
    "batched": lambda d: [d.batch(4).take(3), d.skip(12).batch(5)],
    "shards": lambda d: [d.shard(3, n) for n in range(3)],
    "shards of batches": lambda d: [d.batch(2).shard(2, n) for n in range(2)],
    "shards of a part": lambda d: [d.take(5), d.skip(5).shard(2, 0), d.skip(5).shard(2, 1)],
    "shuffled twice": lambda d: [(twice := d.shuffle(7, seed=2)).take(12), twice.skip(12)],
    "equal shuffles": lambda d: [d.shuffle(seed=5).take(12), d.shuffle(seed=5).skip(12)],
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(("in_memory", "size"), [(True, None), (False, 16)])
def test_the_parts_of_a_split_keep_their_elements_and_change_their_order(split, in_memory, size):
    parts = SPLITS[split](numbers(24, in_memory).shuffle(size, seed=0))
    members = []
    for n, part in enumerate(parts):
        passes = [rows_in(part) for _ in range(3 + n)]
        assert len(set(map(tuple, passes))) > 1
        assert all(sorted(rows) == sorted(passes[0]) for rows in passes)
        assert sorted(rows_in(part.repeat(3))) == sorted(passes[0] * 3)
        members += passes[0]
    assert sorted(members) == list(range(24)) != members


def test_take_without_a_matching_skip_draws_a_new_sample_in_each_epoch():
    data = numbers(30).shuffle(seed=0)
    assert len({row for _ in range(40) for row in plain(data.take(5))}) == 30
    data = numbers(30).shuffle(seed=0)
    training, testing = plain(data.take(20)), data.skip(20)
    assert {row for _ in range(40) for row in plain(data.take(20).take(5))} == set(training)
    assert sorted(training + plain(testing)) == list(range(30))


@pytest.mark.filterwarnings("ignore:.*counts as a peek")
def test_a_peek_and_a_resumed_epoch_do_not_freeze_a_sample():
    for peeks, resumed_at in [(1, 21), (3, 7), (0, 7)]:
        data = numbers(300).shuffle(seed=peeks).batch(10)
        for _ in range(peeks):
            list(data.take(1))
        list(data.skip(resumed_at))
        assert len({row for _ in range(20) for row in rows_in(data.take(20))}) == 300


def test_a_part_that_may_have_been_held_out_never_leaks_silently():
    data = numbers(300).shuffle(seed=0).batch(10)
    list(data.take(1))
    with pytest.warns(UserWarning, match="held out"):
        list(data.skip(20))
    with pytest.raises(ValueError, match="would leak"):
        data.take(20)
    with pytest.warns(UserWarning, match="held out"):
        data.take(15)


@pytest.mark.filterwarnings("ignore:.*counts as a peek")
def test_a_resumed_epoch_is_the_rest_of_its_order_after_a_peek_and_within_a_split():
    for part in (lambda d: (d, None), lambda d: (d.skip(20), d.take(20))):
        training, testing = part(numbers(100).shuffle(seed=0))
        data = training.batch(4)
        list(data.take(1)), list(data.take(1))
        data.load_state_dict(state := data.state_dict())
        epoch = plain(data)
        data.load_state_dict(state)
        assert plain(data.skip(7)) == epoch[7:]
        seen = {row for _ in range(40) for row in rows_in(data.take(10))}
        assert seen == set(range(100)) - set(plain(testing or []))


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize(("stop", "start"), [(12, 12), (2, 2), (12, 16)])
def test_a_part_that_was_read_and_dropped_does_not_leak(size, stop, start):
    parts = [lambda d: d.take(stop), lambda d: d.skip(start)]
    for first, second in (parts, parts[::-1]):
        data = numbers(20 * size).shuffle(seed=size).batch(size)
        held_out = set(rows_in(first(data)))
        for _ in range(5):
            assert held_out.isdisjoint(rows_in(second(data)))
        del data


def test_a_split_of_two_equal_constructions_does_not_leak():
    make = lambda offset=0: Dataset.from_tensor_slices(np.arange(100) + offset).shuffle(seed=1)
    training, testing = make().take(80), make().skip(80)
    first = np.random.default_rng([1, 0]).permutation(100).tolist()
    assert (set(plain(training.repeat(9))), set(plain(testing.repeat(9)))) == (set(first[:80]), set(first[80:]))
    assert len(set(plain(make(offset=1).take(80).repeat(9)))) == 100


def test_a_split_that_cannot_be_kept_apart_is_refused():
    list((filtered := numbers(9).shuffle().filter(bool)).take(3))
    with pytest.raises(ValueError, match=r"leak.*filter.*split before shuffle"):
        filtered.skip(3)
    list((data := numbers(9).shuffle()).take(3).repeat(2))
    with pytest.raises(ValueError, match=r"leak.*has been read.*reshuffle_each_iteration"):
        data.skip(3)


def test_branches_of_one_shuffle_stay_paired_and_get_a_new_order_in_each_epoch():
    data = Dataset.from_tensor_slices((np.arange(20), -np.arange(20))).shuffle(seed=0)
    xs, ys = (data.map(operator.itemgetter(n)) for n in range(2))
    ways = [
        lambda: zip(xs, ys, strict=True),
        lambda: (next(iter(xs)), zip(ys.prefetch(), xs, strict=True))[1],
        lambda: zip(data.map(lambda x, y: x), data.map(lambda x, y: y), strict=True),
        lambda: zip(list(data.map(lambda x, y: +x)), list(data.map(lambda x, y: +y)), strict=True),
        lambda: ((x, y) for (x, _), y in zip(data, ys, strict=True)),
    ]
    for way in ways:
        epochs = [[(x.item(), y.item()) for x, y in way()] for _ in range(3)]
        assert all(x == -y for pairs in epochs for x, y in pairs)
        assert len(set(map(tuple, epochs))) == 3
    assert any(a != b for a, b in zip(xs, xs, strict=True))


@pytest.mark.parametrize("tail", [lambda d: d, lambda d: d.repeat(3)])
@pytest.mark.parametrize("middle", [heavy_case(lambda d: d), lambda d: d.repeat(2)])
def test_a_branch_stays_paired_with_a_cached_one(middle, tail):
    def branches():
        data = numbers(8).shuffle().map(lambda x: x + wg.random.uniform(wg.random.next_key()))
        return tail(middle(data.map(abs)).cache()), tail(middle(data.map(wg.negative)))

    xs, ys = branches()
    for _ in range(3):
        assert all(x == -y for x, y in zip(xs, ys, strict=True))
        assert all(x == -y for y, x in zip(ys, xs, strict=True))
    assert plain(ys) != plain(ys)
    begun = iter(xs), iter(ys)
    next(zip(*begun, strict=True))
    restored = map(resumed_from, branches(), begun)
    assert all(x == -y for x, y in zip(*restored, strict=True))


def test_a_cached_part_does_not_freeze_the_other_part():
    data = numbers(30).shuffle(seed=0)
    testing, training = data.take(10).cache(), data.skip(10)
    assert len({tuple(y.item() for _, y in zip(testing, training, strict=False)) for _ in range(3)}) == 3


def test_branches_share_the_draws_before_the_fork_but_not_those_after_it():
    wg.random.seed(0)
    noisy = lambda x: x + wg.random.uniform(wg.random.next_key()) / 4
    data = numbers(30).filter(lambda _: wg.random.bernoulli(wg.random.next_key())).map(noisy)
    assert all(a == -b for a, b in zip(data.map(abs), data.map(wg.negative), strict=True))
    assert all(0 < abs(a - b) < 0.25 for a, b in zip(data.map(noisy), data.map(noisy), strict=True))


def test_repeat_goes_on_after_empty_passes():
    def scripted(*passes):
        remaining = iter(passes)
        return Dataset.from_generator(lambda: next(remaining, []))

    assert plain(scripted([], [1], [], [], [2, 3]).repeat(6)) == [1, 2, 3]
    assert plain(scripted([], [1], [], [], [2, 3]).repeat().take(3)) == [1, 2, 3]
    assert plain(scripted([1], *[[]] * 99, [2]).repeat(101)) == [1, 2]
    assert plain(numbers(3).shuffle(seed=0).take(1).filter(lambda x: x == 2).repeat().take(20)) == [2] * 20
    assert plain(scripted().repeat()) == plain(numbers(0).repeat()) == plain(numbers(0).repeat(10**12)) == []
    with pytest.raises(ValueError, match=r"repeat.*passes were empty"):
        list(scripted([1]).repeat())


def test_an_endless_repeat_does_not_wait_for_many_slow_empty_passes(monkeypatch):
    clock, passes = itertools.count(), []
    monkeypatch.setattr(repeat_stage, "time", types.SimpleNamespace(monotonic=lambda: 100 * next(clock)))
    with pytest.raises(ValueError, match="20 passes were empty"):
        list(Dataset.from_generator(lambda: passes.append(1) or []).repeat())
    assert len(passes) == 21


@pytest.mark.parametrize("functions", [(operator.itemgetter(0), operator.itemgetter(1)), (np.abs, np.positive)])
def test_branches_of_library_functions_stay_paired_when_read_in_turn(functions):
    shuffled = Dataset.from_tensor_slices(np.arange(20)[:, None] * [1, 1]).shuffle(seed=0)
    first, second = ([x.tolist() for x in shuffled.map(f)] for f in functions)
    assert first == second != sorted(first)


def test_an_iterator_that_was_used_up_is_no_empty_pass():
    once = iter([1, 2])
    with pytest.raises(ValueError, match="used up"):
        list(Dataset.from_generator(lambda: once).repeat(2))


@dataclasses.dataclass
class Example:
    x: list

    def __post_init__(self):
        self.alias = self.x


# For each kind of buffer, how to make an element, and how to reach the buffer in it.
BUFFERS = {
    "array": (lambda: np.zeros(1), lambda x: x),
    "tensor": (lambda: wg.zeros(1), lambda x: x),
    "shared tensor": (lambda: wg.asarray(np.zeros(1), copy=False), lambda x: x),
    "list": (lambda: [0], lambda x: x),
    "dict": (lambda: {0: 0}, lambda x: x),
    "nested": (lambda: ({"a": [np.zeros(1)]},), lambda x: x[0]["a"][0]),
    "bytes": (lambda: bytearray(1), lambda x: x),
    "memoryview": (lambda: memoryview(bytearray(1)), lambda x: x),
    "typed array": (lambda: array.array("i", [0]), lambda x: x),
    "deque": (lambda: collections.deque([[0]]), lambda x: x[0]),
    "UserDict": (lambda: collections.UserDict(a=[0]), lambda x: x["a"]),
    "dataclass": (lambda: Example([0]), lambda x: x.alias),
    "PyTorch": (lambda: torch.zeros(1), lambda x: x),
    "sparse matrix": (lambda: scipy.sparse.csr_array(np.ones((1, 1))), lambda x: x.data),
}


@pytest.mark.parametrize("kind", [heavy_case(kind) if kind == "PyTorch" else kind for kind in BUFFERS])
def test_a_buffer_may_be_filled_again_and_again(kind):
    element, inside = BUFFERS[kind][0](), BUFFERS[kind][1]

    def fill(n):
        inside(element)[0] = int(n)
        return element

    for data in (numbers(4).map(fill), Dataset.from_generator(lambda: map(fill, range(4)))):
        cached = data.cache()
        for later in (data, data.shuffle(), data.prefetch(4), cached, cached):
            found = list(later)
            assert sorted(int(inside(x)[0]) for x in found) == [0, 1, 2, 3]
            inside(found[0])[0] = 9


class Record:
    def __init__(self, value):
        self.value = value


def test_an_image_may_be_drawn_again_and_again_and_one_from_a_file_stays_unread(tmp_path):
    image = Image.new("L", (2, 2))
    data = numbers(3).map(lambda n: image.putpixel((0, 0), int(n)) or image)
    assert [x.getpixel((0, 0)) for x in list(data)] == [0, 1, 2]
    image.save(tmp_path / "a.png")
    (opened,) = Dataset.from_generator(lambda: [tmp_path / "a.png"]).map(Image.open)
    opened.verify()
    assert opened.format == "PNG"


@pytest.mark.parametrize("size", [1, 2**18])
def test_another_object_that_comes_again_changed_is_refused(size):
    record, buffer, ring = Record(0), np.zeros(size), [Record([]), Record([])]
    for fill in [
        lambda n: setattr(record, "value", int(n)) or {"x": record},
        lambda n: buffer.fill(int(n) == 5) or Record({"x": buffer}),
        lambda n: ring[int(n) % 2].value.append(1) or ring[int(n) % 2],
    ]:
        for data in (numbers(6).map(fill), Dataset.from_generator(lambda fill=fill: map(fill, range(6)))):
            with pytest.raises(ValueError, match=r"has come again.*make a new object"):
                list(data)


def test_shared_tables_and_files_are_neither_copied_nor_read_for_each_element(monkeypatch, tmp_path):
    sums, checksum = [], wg.data.reuse_check.checksum
    monkeypatch.setattr(wg.data.reuse_check, "checksum", lambda x: sums.append(x.size) or checksum(x))
    (tmp_path / "a").write_text("x\n" * 100)
    with (tmp_path / "a").open() as file:
        shared = Record(np.zeros(2**18)), scipy.sparse.eye_array(2**17, format="csr"), file, Record(file)
        for element in numbers(100).map(lambda _: file.readline() and shared):
            assert all(map(operator.is_, element, shared))
    assert sums.count(2**18) < 10


def test_large_python_numbers_are_not_rounded_to_float32():
    times = [1700000001.5, 1700000002, 0.1]
    each = Dataset.from_generator(lambda: times)
    for data in (each.batch(3), each.padded_batch(3), Dataset.from_tensor_slices(times).batch(3)):
        assert plain(data) == [times]
    assert plain(each.map(lambda t: [t]).batch(3)) == [[[t] for t in times]]
    assert plain(Dataset.from_generator(lambda: [[0.1], times]).padded_batch(2)) == [[[0.1, 0, 0], times]]
    assert plain(Dataset.from_generator(lambda: [1e300]).batch(1)) == [[1e300]]
    (batch,) = Dataset.from_generator(lambda: [0.1, 1 / 3, -1e7, np.nan, np.inf]).batch(5)
    assert batch.dtype == wg.float32


def resumed_from(data, iterator):
    (resumed := iter(data)).load_state_dict(iterator.state_dict())
    return resumed


def permuting():
    yield from wg.random.permutation(wg.random.next_key(), 8).tolist()
    yield wg.random.uniform(wg.random.next_key()).item()


@pytest.mark.parametrize("tail", [lambda d: d, lambda d: d.repeat(3).prefetch(), lambda d: d.shuffle(3).map(abs)])
def test_a_generator_draws_the_same_after_a_restore_and_anew_in_each_pass(tail):
    data = tail(Dataset.from_generator(permuting))
    seen = list(itertools.islice(first := iter(data), 4))
    rest = list(resumed_from(data, first))
    assert rest == list(first)
    assert set(seen + rest) > set(range(8))
    assert len(set(seen + rest + list(data))) == 8 + 2 * len(seen + rest) // 9


def test_a_generator_may_seed_its_stream_and_leaves_the_global_one_alone():
    def generate():
        wg.random.seed(5)
        with wg.no_grad():
            yield from permuting()

    wg.random.seed(5)
    expected, data = list(permuting()), Dataset.from_generator(generate)
    assert list(data) == list(data) == expected
    next(iter(data))
    before = wg.random.stream.state().tolist()
    wg.random.next_key()
    assert wg.random.stream.state().tolist() != before


def test_a_generator_may_be_read_inside_a_transform():
    total = lambda w: sum(w * x for x in numbers(4, in_memory=False))
    assert (wg.jit(total)(wg.ones(())).item(), wg.vmap(total)(wg.ones(2)).tolist()) == (6, [6, 6])


@pytest.mark.parametrize("tail", [lambda d: d, lambda d: d.batch(2).prefetch(), lambda d: d.shuffle().repeat()])
def test_a_restore_into_other_elements_of_a_generator_is_refused(tail):
    rng = np.random.default_rng(0)
    for generate in (lambda: rng.permutation(50), lambda lengths=iter([50, 2, 2]): range(next(lengths))):  # noqa: B008
        data = tail(Dataset.from_generator(generate))
        list(itertools.islice(first := iter(data), 4))
        resumed = resumed_from(data, first)
        for _ in range(2):
            with pytest.raises(ValueError, match=r"other elements.*wg\.random"):
                next(resumed)


def test_a_generator_loads_a_state_saved_by_the_first_release():
    state = {"position": 2, "length": -1, "key": 7, "shuffles": np.zeros((0, 2), np.int64)}
    noisy = lambda x: (int(x), wg.random.next_key().tolist())
    streamed, in_memory = (iter(numbers(4, x).map(noisy)) for x in (False, True))
    streamed.load_state_dict(state), in_memory.load_state_dict(state)
    assert list(streamed) == list(in_memory) != []


# Each gives a dataset of three epochs, for a number of shards, an index and a batch size.
REGROUPINGS = {
    "repeat last": lambda d, n, i, size: d.shard(n, i).batch(size).repeat(3),
    "repeat first": lambda d, n, i, size: d.repeat(3).shard(n, i).batch(size).prefetch(),
    "repeat between": lambda d, n, i, size: d.batch(size).map(abs).repeat(3).shard(n, i),
}


@pytest.mark.parametrize("way", REGROUPINGS)
@pytest.mark.parametrize("steps", [heavy_case(0), heavy_case(1), heavy_case(3), heavy_case(4), 5, heavy_case(7)])
@pytest.mark.heavy
def test_another_batch_size_or_number_of_shards_resumes_at_the_same_row(way, steps):
    wg.random.seed(0)
    noisy = lambda x: x + wg.random.uniform(wg.random.next_key())
    make = lambda *sizes: REGROUPINGS[way](numbers(24).shuffle().map(noisy), *sizes)
    first = iter(make(2, 0, 3))
    everything = rows_in(resumed_from(make(1, 0, 1), first))
    list(itertools.islice(first, steps))
    rest = everything[6 * steps :]
    assert rows_in(resumed_from(make(1, 0, 5), first)) == rest
    assert sorted(row for i in range(3) for row in rows_in(resumed_from(make(3, i, 4), first))) == sorted(rest)
    second = resumed_from(make(1, 0, 5), first)
    taken = len(rows_in(itertools.islice(second, 4)))
    for size in (5, 7):
        assert rows_in(resumed_from(make(1, 0, size), second)) == rest[taken:]


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_restored_cache_has_the_order_and_the_draws_of_the_original(is_filled):
    def make():
        data = numbers(9).shuffle().map(lambda x: x + wg.random.uniform(wg.random.next_key())).cache()
        return (list(data), data)[1] if is_filled else data

    original, restored = make(), make()
    expected = plain(original)
    next(iterator := iter(original))
    restored.load_state_dict(original.state_dict())
    assert (plain(restored), plain(resumed_from(make(), iterator))) == (expected, expected[1:])


def test_a_dataset_loads_a_state_saved_by_the_first_release():
    (data := numbers(9).shuffle()).load_state_dict({"shuffles": np.array([[7, 2]])})
    assert plain(data) == np.random.default_rng([7, 2]).permutation(9).tolist()


def test_a_stream_resumes_at_the_same_row_or_says_why_not():
    stream = numbers(10, in_memory=False)
    for make in (stream.batch, stream.repeat().batch):
        next(first := iter(make(3)))
        assert next(resumed_from(make(2), first)).tolist() == [3, 4]
    for make in [
        lambda n: stream.batch(n).repeat(),
        lambda n: numbers(10).shard(n, 0).shuffle().repeat(),
        lambda n: numbers(10).batch(n).repeat().take(9),
        lambda n: numbers(10).shuffle(n).repeat(),
        lambda n: numbers(n).repeat(),
    ]:
        next(first := iter(make(3)))
        with pytest.raises(ValueError, match="build the dataset as before"):
            resumed_from(make(2), first)


def test_ranks_compare_the_data_that_they_shard(monkeypatch, tmp_path):
    def compared(data, rank):
        monkeypatch.setattr(job, "world", World(rank, 2))
        monkeypatch.setattr(job, "orders", {})
        next(iter(data.map(lambda x: x).shard(2, rank).prefetch()))
        return job.orders

    for name in "ab":
        (tmp_path / name).write_text("x\ny\n")
    for source in [
        lambda names: Dataset.from_tensor_slices(np.array(list(map(ord, names)))),
        lambda names: Dataset.from_tensor_slices({"name": list(names)}),
        lambda names: Dataset.from_generator(lambda: [(name, np.ones(2)) for name in names + "cd"]),
        lambda names: Dataset.from_text_lines([tmp_path / name for name in names]),
    ]:
        assert compared(source("ab"), 0) == compared(source("ab"), 1) != compared(source("ba"), 1)


def test_a_dataset_frees_its_arrays_without_the_garbage_collector():
    data = numbers(4).shuffle().map(abs).shard(2, 0)
    rows = weakref.ref(data._stage.root.columns.arrays[0])
    list(data)
    del data
    assert rows() is None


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


def test_map_unpacks_a_tuple_unless_the_function_takes_one_argument():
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
        (lambda: numbers(3).batch(0), ValueError, "batch_size"),
        (lambda: list(numbers(3).map(wg.arange).batch(3)), ValueError, "padded_batch"),
        (lambda: list(numbers(3).map(wg.arange).padded_batch(3, padding_values=0.5)), ValueError, "0.5"),
        (lambda: list(numbers(3).map(lambda x: next(iter(())))), RuntimeError, "StopIteration"),
        (lambda: numbers(3).load_state_dict(numbers(3).shuffle().state_dict()), ValueError, "shuffles"),
    ],
)
def test_misuse_gives_a_clear_error(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse()


def test_branches_that_one_helper_makes_stay_paired():
    shuffled = Dataset.from_tensor_slices({"x": np.arange(20), "y": np.arange(20)}).shuffle(seed=0)
    first, second = (plain(shuffled.map(lambda row, name=name: row[name])) for name in "xy")
    assert first == second != sorted(first)


def test_all_batches_of_timestamps_have_one_dtype():
    stamps = [1700000000.0, 1700000128.0, 1700000001.5, 1700000002.5]
    batches = list(Dataset.from_generator(lambda: stamps).batch(2))
    assert [(x - 1699999990.0).tolist() for x in batches] == [[10, 138], [11.5, 12.5]]


def test_a_whole_number_as_the_default_of_floats(tmp_path):
    (tmp_path / "a.csv").write_text("a\nNA\nNA\n")
    (batch,) = Dataset.from_csv(tmp_path / "a.csv", {"a": float}, defaults={"a": 0}).batch(2)
    assert (batch["a"].dtype, batch["a"].tolist()) == (wg.float32, [0, 0])


def test_a_generator_may_be_collected_while_a_new_thread_makes_its_frame(monkeypatch):
    held, errors, make_frame = [iter(Dataset.from_generator(lambda: range(9)))], [], frames.Frame
    next(held[0])
    monkeypatch.setattr(sys, "unraisablehook", errors.append)
    monkeypatch.setattr(frames, "Frame", lambda: (held.clear(), gc.collect(), make_frame())[-1])
    assert (plain(numbers(2).prefetch()), held, errors) == ([0, 1], [], [])
