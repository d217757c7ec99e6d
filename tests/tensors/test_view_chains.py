"""A view of a view does not keep the intermediate views alive."""

import random
import weakref

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.jit import eager_and_jit


@pytest.mark.parametrize(
    "step", [lambda x: x[1:], lambda x: x.T, lambda x: x.T[:, 1:].T, lambda x: x.reshape(-1).reshape(20, 3)]
)
def test_a_loop_frees_its_earlier_views(step):
    x = step(step(wg.ones((20, 3))))
    early = weakref.ref(x)
    for _ in range(4):
        x = step(x)
    assert early() is None


def random_views(x, seed):
    choose = random.Random(seed)
    slices = [slice(1, None), slice(None, -1), slice(None, None, -1), slice(None, None, 2), slice(None, None, -2)]
    for _ in range(7):
        if choose.random() < 0.3:
            x = x.__array_namespace__().permute_dims(x, tuple(choose.sample(range(x.ndim), x.ndim)))
        else:
            items = [*slices, *[slice(None)] * 5]
            x = x[(*[choose.choice(items + [-1] * bool(size)) for size in x.shape[:-1]], choose.choice(items))]
    return x


@pytest.mark.parametrize("seed", range(20))
def test_merged_views_read_and_write_like_numpy_views(seed):
    array = np.arange(9.0 * 8 * 7).reshape(9, 8, 7)
    root = wg.tensor(array)
    view, expected = random_views(root, seed), random_views(array, seed)
    for x, part in ((root, view), (array, expected)):
        x += 1
        part *= -1
    assert_close(view, expected)
    assert_close(root, array)


@eager_and_jit
def test_a_gradient_passes_through_merged_views(wrap):
    def f(w):
        root = wg.zeros((4, 3))
        view = root[1:].T[::-1][1:].T
        view += w
        return (root * wg.arange(12.0).reshape(4, 3)).sum()

    assert_close(wrap(wg.grad(f))(wg.ones((3, 2))), np.arange(12).reshape(4, 3)[1:, 1::-1])
