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


def assert_agrees_with_numpy(wengert_version, numpy_version, naming, case):
    """Assert that both functions return the same array or both raise. Return the types of the two outcomes."""
    try:
        expected = np.asarray(numpy_version())
    except (ValueError, IndexError, TypeError, OverflowError) as error:
        expected = error
    try:
        actual = result_or_error(
            wengert_version, errors=(ValueError, IndexError, TypeError, OverflowError), naming=naming
        )
    except Exception as error:
        error.add_note(repr(case))
        raise
    assert is_error(actual) == is_error(expected), (case, actual, expected)
    if not is_error(actual):
        assert (actual.shape, actual.dtype, actual.tolist()) == (expected.shape, expected.dtype, expected.tolist()), (
            case
        )
    return type(actual), type(expected)


def random_einsum(rng):
    """Return random subscripts and operands. Some have mismatched sizes or a corrupted character."""
    sizes = {label: rng.choice([0, 1, 2, 2, 3, 3]) for label in "abcAZ"}
    batch, terms, arrays = [rng.randint(1, 3) for _ in range(2)], [], []
    for _ in range(rng.choice([1, 1, 2, 2, 3, 5])):
        parts = [(label, [sizes[label]]) for label in rng.choices(list(sizes), k=rng.randint(0, 3))]
        if rng.random() < 0.3:
            parts.insert(rng.randint(0, len(parts)), ("...", batch[rng.randint(0, 2) :]))
        terms.append("".join(label for label, _ in parts))
        shape = [size if rng.random() < 0.93 else rng.choice([1, 1, 2]) for _, part in parts for size in part]
        values = np.array(rng.choices(range(-2, 4), k=math.prod(shape))).reshape(shape)
        arrays.append(values.astype(rng.choice(["int64", "int64", "int8", "bool", "float64"])))
    text = ",".join(terms)
    if rng.random() < 0.7:
        labels = [label for label in [*sizes, "..."] if label in text and rng.random() < 0.6]
        text += "->" + "".join(rng.sample(labels, len(labels)))
    for _ in range(rng.choice([0, 0, 0, 1, 2])):
        position = rng.randint(0, len(text))
        text = (
            text[:position] + rng.choice(["", "...", "->", *"   .,->ab1é\t\nĀ"]) + text[position + rng.randint(0, 1) :]
        )
    return text, arrays


def check_einsum(text, arrays, wrap=lambda f: f):
    if any(0 in x.shape and any(x.shape) for x in arrays) and re.search(r"(\w)[^,>]*\1", text):
        return  # NumPy takes a diagonal of shape (0, 2), and reads memory that is not the array's
    wengert_version = lambda: wrap(lambda *xs: wg.einsum(text, *xs))(*map(wg.tensor, arrays))
    actual, expected = assert_agrees_with_numpy(
        wengert_version, lambda: np.einsum(text, *arrays), "einsum", (text, arrays)
    )
    assert actual is wg.Tensor or issubclass(expected, actual), (text, actual, expected)


def test_einsum_agrees_with_numpy(path):
    for n, rng in enumerate(seeded_generators()):
        check_einsum(*random_einsum(rng), wrap=wg.jit if n % 30 == 0 else lambda f: f)


def random_index(rng, shape):
    """Return a random index for an array of `shape`. Some are invalid or of an unusual type."""
    parts, axis = [], 0
    for _ in range(rng.randint(0, len(shape) + 1)):
        size = shape[axis] if axis < len(shape) else 1
        position = lambda size=size: (
            rng.randint(-size, size - 1) if size and rng.random() < 0.95 else rng.choice([size, -9])
        )
        end = lambda: rng.choice([None, None, rng.randint(-5, 5), rng.randint(-5, 5), np.int8(1), 10**30, -(10**30)])
        array_shape = rng.choice([(), (0,), (1,), (2,), (2,), (2, 1), (1, 2), (2, 0)])
        array = np.array([position() for _ in range(math.prod(array_shape))], "int64").reshape(array_shape)
        mask_shape = shape[axis : axis + rng.randint(0, 2)] if rng.random() < 0.9 else array_shape
        mask = np.array(rng.choices([True, False], k=math.prod(mask_shape)), bool).reshape(mask_shape)
        unusual = [1.0, "a", b"a", 2**63, -(10**30), [2**70], [0.5], [[0], [0, 0]], [None], [slice(1)], {}, np.ones(0)]
        unusual += [
            slice(0.5),
            slice("a", 1),
            slice(None, None, 0),
            slice(True),
            slice(np.ones(2, int)),
            [True, 0],
            (0,),
        ]
        unusual += [range(size), np.float32(0), np.array(["a"]), np.uint64(0), np.True_, [np.int8(0)], [[]], 1j]
        usual = [position(), slice(end(), end(), end()), slice(end(), end()), None, ..., array, array.tolist(), mask]
        usual += [array.astype(rng.choice(["int8", "uint8", "uint32", ">i4"])), mask.tolist()]
        part = rng.choice(unusual if rng.random() < 0.05 else usual)
        parts.append(part)
        if part is mask:
            axis += mask.ndim
        elif part is not None and part is not ...:
            axis += 1
    return parts[0] if len(parts) == 1 and rng.random() < 0.5 else tuple(parts)


def check_index(rng, x, index, is_traced=False):
    """Compare reading and writing `x[index]` with NumPy. With `is_traced`, index arrays are arguments of `jit`."""

    def write_into_copy(x, index, value):
        x = x + 0
        x[index] = value
        return x

    def wengert_version(f, *args):
        if not is_traced:
            return f(wg.tensor(x), index, *args)
        parts = index if isinstance(index, tuple) else (index,)
        arrays = {n: wg.tensor(i) for n, i in enumerate(parts) if isinstance(i, np.ndarray) and i.dtype.kind in "biu"}
        traced = lambda x, arrays: f(x, tuple(arrays.get(n, part) for n, part in enumerate(parts)), *args)
        return wg.jit(traced)(wg.tensor(x), arrays)

    actual, _ = assert_agrees_with_numpy(
        lambda: wengert_version(lambda x, i: x[i]), lambda: x[index], "index", (x.shape, index)
    )
    shape = x[index].shape if actual is wg.Tensor else ()
    shape = rng.choice([shape, shape, (), shape[1:], (*shape[:-1], 1), (*shape[:-1], 5)][: 6 if shape else 1])
    value = -1 - np.arange(math.prod(shape)).reshape(shape)

    def numpy_version():
        y = x.copy()
        y[index] = value
        return y

    assert_agrees_with_numpy(
        lambda: wengert_version(write_into_copy, value), numpy_version, "", (x.shape, index, shape)
    )


def test_indexing_agrees_with_numpy(path):
    for n, rng in enumerate(seeded_generators()):
        shape = tuple(rng.choice([0, 1, 2, 2, 3, 3, 4]) for _ in range(rng.randint(0, 4)))
        check_index(rng, np.arange(math.prod(shape)).reshape(shape), random_index(rng, shape), n % 30 == 0)


def test_rare_subscripts_and_indices(path):
    x = wg.ones((2, 3))
    for text, fragment in [("...j->j", "add `...`"), ("ij- >j", "letters"), (". ..j", "letters")]:
        with pytest.raises(ValueError, match=f"einsum.*{fragment}"):
            wg.einsum(text, x)
    assert wg.einsum(" ... j -> ... ", x).tolist() == [3, 3]
    assert wg.einsum("...ij->j", x).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match=r"einsum.*65 axes"):
        wg.einsum("...,ab", wg.ones((1,) * 63), x)
    for index, error, fragment in [
        (slice(3 / 2), TypeError, "not 1.5"),
        (slice(None, None, 0), ValueError, "zero"),
        ((None,) * 63, IndexError, "65 axes"),
        (([], 3), IndexError, "out of range"),
    ]:
        with pytest.raises(error, match=f"index: .*{fragment}"):
            x[index]
    select_nothing = lambda x, i: x[[], i]
    assert select_nothing(x, [7]).shape == wg.jit(select_nothing)(x, wg.tensor([7])).shape == (0,)
    assert wg.grad(lambda x: select_nothing(x, [7]).sum())(x).tolist() == [[0] * 3] * 2
