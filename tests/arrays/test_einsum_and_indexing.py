"""Random einsum subscripts and random indices give NumPy's result, or an error where NumPy raises."""

import math
import os
import re

import numpy as np
import pytest

import wengert as wg
from tests.support.fuzzing import is_error, result_or_error, seeded_generators


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("WENGERT_TRACEBACK", "full")
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return tmp_path / "sample"


def agree(ours, theirs, naming, case):
    """Both give the same array, or both an error. It returns the two classes."""
    try:
        expected = np.asarray(theirs())
    except (ValueError, IndexError, TypeError, OverflowError) as error:
        expected = error
    try:
        found = result_or_error(ours, errors=(ValueError, IndexError, TypeError, OverflowError), naming=naming)
    except Exception as error:
        error.add_note(repr(case))
        raise
    assert is_error(found) == is_error(expected), (case, found, expected)
    if not is_error(found):
        assert (found.shape, found.dtype, found.tolist()) == (expected.shape, expected.dtype, expected.tolist()), case
    return type(found), type(expected)


def random_einsum(r):
    sizes = {label: r.choice([0, 1, 2, 2, 3, 3]) for label in "abcAZ"}
    batch, terms, arrays = [r.randint(1, 3) for _ in range(2)], [], []
    for _ in range(r.choice([1, 1, 2, 2, 3, 5])):
        parts = [(label, [sizes[label]]) for label in r.choices(list(sizes), k=r.randint(0, 3))]
        if r.random() < 0.3:
            parts.insert(r.randint(0, len(parts)), ("...", batch[r.randint(0, 2) :]))
        terms.append("".join(label for label, _ in parts))
        shape = [size if r.random() < 0.93 else r.choice([1, 1, 2]) for _, part in parts for size in part]
        values = np.array(r.choices(range(-2, 4), k=math.prod(shape))).reshape(shape)
        arrays.append(values.astype(r.choice(["int64", "int64", "int8", "bool", "float64"])))
    text = ",".join(terms)
    if r.random() < 0.7:
        labels = [label for label in [*sizes, "..."] if label in text and r.random() < 0.6]
        text += "->" + "".join(r.sample(labels, len(labels)))
    for _ in range(r.choice([0, 0, 0, 1, 2])):
        at = r.randint(0, len(text))
        text = text[:at] + r.choice(["", "...", "->", *"   .,->ab1é\t\nĀ"]) + text[at + r.randint(0, 1) :]
    return text, arrays


def check_einsum(text, arrays, wrap=lambda f: f):
    if any(0 in x.shape and any(x.shape) for x in arrays) and re.search(r"(\w)[^,>]*\1", text):
        return  # NumPy takes a diagonal of shape (0, 2), and reads memory that is not the array's
    ours = lambda: wrap(lambda *xs: wg.einsum(text, *xs))(*map(wg.tensor, arrays))
    found, expected = agree(ours, lambda: np.einsum(text, *arrays), "einsum", (text, arrays))
    assert found is wg.Tensor or issubclass(expected, found), (text, found, expected)


def test_einsum_agrees_with_numpy(path):
    for n, r in enumerate(seeded_generators()):
        check_einsum(*random_einsum(r), *[wg.jit] * (n % 30 == 0))


def random_index(r, shape):
    parts, axis = [], 0
    for _ in range(r.randint(0, len(shape) + 1)):
        size = shape[axis] if axis < len(shape) else 1
        position = lambda size=size: r.randint(-size, size - 1) if size and r.random() < 0.95 else r.choice([size, -9])
        end = lambda: r.choice([None, None, r.randint(-5, 5), r.randint(-5, 5), np.int8(1), 10**30, -(10**30)])
        places = r.choice([(), (0,), (1,), (2,), (2,), (2, 1), (1, 2), (2, 0)])
        array = np.array([position() for _ in range(math.prod(places))], "int64").reshape(places)
        covered = shape[axis : axis + r.randint(0, 2)] if r.random() < 0.9 else places
        mask = np.array(r.choices([True, False], k=math.prod(covered)), bool).reshape(covered)
        odd = [1.0, "a", b"a", 2**63, -(10**30), [2**70], [0.5], [[0], [0, 0]], [None], [slice(1)], {}, np.ones(0)]
        odd += [slice(0.5), slice("a", 1), slice(None, None, 0), slice(True), slice(np.ones(2, int)), [True, 0], (0,)]
        odd += [range(size), np.float32(0), np.array(["a"]), np.uint64(0), np.True_, [np.int8(0)], [[]], 1j]
        usual = [position(), slice(end(), end(), end()), slice(end(), end()), None, ..., array, array.tolist(), mask]
        usual += [array.astype(r.choice(["int8", "uint8", "uint32", ">i4"])), mask.tolist()]
        parts.append(part := r.choice(odd if r.random() < 0.05 else usual))
        axis += mask.ndim if part is mask else part is not None and part is not ...
    return parts[0] if len(parts) == 1 and r.random() < 0.5 else tuple(parts)


def check_index(r, x, index, is_traced=False):
    def written(x, index, value):
        x = x + 0
        x[index] = value
        return x

    def ours(f, *args):
        if not is_traced:
            return f(wg.tensor(x), index, *args)
        parts = index if isinstance(index, tuple) else (index,)
        arrays = {n: wg.tensor(i) for n, i in enumerate(parts) if isinstance(i, np.ndarray) and i.dtype.kind in "biu"}
        traced = lambda x, arrays: f(x, tuple(arrays.get(n, part) for n, part in enumerate(parts)), *args)
        return wg.jit(traced)(wg.tensor(x), arrays)

    found, _ = agree(lambda: ours(lambda x, i: x[i]), lambda: x[index], "index", (x.shape, index))
    shape = x[index].shape if found is wg.Tensor else ()
    shape = r.choice([shape, shape, (), shape[1:], (*shape[:-1], 1), (*shape[:-1], 5)][: 6 if shape else 1])
    value = -1 - np.arange(math.prod(shape)).reshape(shape)

    def theirs():
        y = x.copy()
        y[index] = value
        return y

    agree(lambda: ours(written, value), theirs, "", (x.shape, index, shape))


def test_indexing_agrees_with_numpy(path):
    for n, r in enumerate(seeded_generators()):
        shape = tuple(r.choice([0, 1, 2, 2, 3, 3, 4]) for _ in range(r.randint(0, 4)))
        check_index(r, np.arange(math.prod(shape)).reshape(shape), random_index(r, shape), n % 30 == 0)


def test_rare_subscripts_and_indices(path):
    x = wg.ones((2, 3))
    for text, words in [("...j->j", "add `...`"), ("ij- >j", "letters"), (". ..j", "letters")]:
        with pytest.raises(ValueError, match=f"einsum.*{words}"):
            wg.einsum(text, x)
    assert wg.einsum(" ... j -> ... ", x).tolist() == [3, 3]
    assert wg.einsum("...ij->j", x).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match=r"einsum.*65 axes"):
        wg.einsum("...,ab", wg.ones((1,) * 63), x)
    for index, error, words in [
        (slice(3 / 2), TypeError, "not 1.5"),
        (slice(None, None, 0), ValueError, "zero"),
        ((None,) * 63, IndexError, "65 axes"),
        (([], 3), IndexError, "out of range"),
    ]:
        with pytest.raises(error, match=f"index: .*{words}"):
            x[index]
    picked = lambda x, i: x[[], i]
    assert picked(x, [7]).shape == wg.jit(picked)(x, wg.tensor([7])).shape == (0,)
    assert wg.grad(lambda x: picked(x, [7]).sum())(x).tolist() == [[0] * 3] * 2
