"""Edge cases, views and errors of the functions that join and split arrays."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy


@pytest.mark.parametrize(
    "code",
    [
        "np.concatenate([v])",
        "np.concatenate(m), np.hstack(c), np.vstack(v), np.stack(m, 1), np.column_stack([range(3), m])",
        "np.concatenate([m.astype('f4'), [[1, 2, 3, 4]]]), np.concatenate([[], [1]]), np.hstack([v.astype('f4'), 1.0])",
        "np.concatenate([v.astype('f4'), 1.0, 2], axis=None)",
        "np.concatenate([v[:2], v[2:] * 2], out=v[::-1])",
        "np.concatenate([v, v], dtype=int, casting='unsafe'), np.vstack([m, m], dtype='f4')",
        "np.stack([v[:4]] * 3, out=m, casting='unsafe')",
        "np.block(m)",
        "np.block([m])",
        "np.block([1, v, 2]), np.block([[1], [2]]), np.block([[[v]], [[v]]]), np.block([c, c]), np.block(3)",
        "np.append(v, [])",
        "np.append([], 1), np.append(m, [[0.5] * 4], 0), np.append(v.astype('f4'), 1.0)",
        "np.insert(v, [], [])",
        "np.insert(m, 1, 2.7), np.insert(v, 5, [1, 2]), np.insert(v, [2, 2, 0], [7, 8, 9]), np.insert([], 0, 1)",
        "np.insert(m, [1], [[7], [8], [9]], 1), np.insert(m, [1], [7, 8, 9], 1), np.insert(m, 1, [7, 8, 9, 9], 0)",
        "np.insert(v, slice(1, None, 2), [[7, 8]]), np.insert(c, 1, [[5], [6]], 2), np.insert(m, (0, 3), 9, 0)",
        "np.delete(v, [])",
        "np.delete(m, [[0, -1], [3, 3]]), np.delete(v, v > 2), np.delete(m, slice(None, None, -2), 1)",
        "np.delete(v, [[1]])",
        "np.delete(v, np.array([1, 2], 'u1')), np.delete([1], 0)",
        "np.split(m, 2.0, 1)",
        "np.split(v, np.array([2, 4]))",
        "np.split(v, [])",
        "np.array_split(v, 7)",
        "np.hsplit(v, range(1, 3))",
        "np.unstack(m, axis=1)",
    ],
)
def test_results_and_views_match_numpy(code):
    assert_like_numpy(code)


@pytest.mark.parametrize(
    "code",
    [
        "np.concatenate([])",
        "np.concatenate(x for x in m)",
        "np.concatenate([1, 2])",
        "np.concatenate([v, m])",
        "np.concatenate([v, v], 1)",
        "np.concatenate([v, v], dtype=int)",
        "np.concatenate([m[0], v], casting='no')",
        "np.concatenate([v], out=v, dtype=float)",
        "np.concatenate([v, v], out=v)",
        "np.stack([v, v[1:]])",
        "np.vstack(x for x in m)",
        "np.hstack([m, v])",
        "np.block([[1], 2])",
        "np.block([(1, 2)])",
        "np.block([[1], []])",
        "np.append(m, v, 0)",
        "np.insert(v, 6, 0)",
        "np.insert(v, [0, 7], 0)",
        "np.insert(v, 1.0, 0)",
        "np.insert(v, [[1]], 0)",
        "np.insert(v, [1, 2], [1, 2, 3])",
        "np.delete(v, 5)",
        "np.delete(v, [0, -6])",
        "np.delete(v, [1.0])",
        "np.delete(v, [True, False])",
        "np.split(v, 2)",
        "np.array_split(v, 0)",
        "np.vsplit(v, 1)",
        "np.dsplit(m, 1)",
        "np.unstack(v[0])",
    ],
)
def test_errors_match_numpy(code):
    assert_raises_like_numpy(code)


def test_an_error_names_the_function_that_was_called():
    with pytest.raises(ValueError, match=r"vstack: shapes \(1, 2\) and \(1, 3\)"):
        wnp.vstack([[1, 2], [1, 2, 3]])


def test_insert_takes_a_mask():
    assert wnp.insert([1, 2, 3], [True, False, True], 0).tolist() == [0, 1, 2, 0, 3]


def test_constant_positions_work_in_a_loop():
    def step(np, x):
        return np.insert(np.delete(x, [0, 2]), np.array([1, 2]), x[:2])

    x = np.arange(5.0)
    assert_same(wg.fori_loop(0, 2, lambda i, x: step(wnp, x), wnp.array(x)), step(np, step(np, x)))


def test_a_traced_position_is_checked():
    with pytest.raises(IndexError, match="delete: index 3"):
        wg.jit(wnp.delete)(wnp.zeros(3), 3)
