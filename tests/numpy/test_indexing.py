"""Edge cases, errors, writes and traced indices of the functions that select and overwrite elements."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.numpy_oracle import assert_same_outcome

M = np.arange(6).reshape(2, 3)

CALLS = [
    lambda np: np.where([1, 0], 1, 2.5),
    lambda np: np.where(True, np.ones(2, "float32"), 0.1),
    lambda np: np.where([np.nan, 0], np.ones(2, "int32"), np.ones(2, "float32")),
    lambda np: np.where([True], 1),
    lambda np: np.where(1),
    lambda np: np.select([], []),
    lambda np: np.select([[1, 0]], [1]),
    lambda np: np.select([True], [1, 2]),
    lambda np: np.select(M > 1, M.astype("int8")),
    lambda np: np.choose([0, 2], [1, 2]),
    lambda np: np.choose([0, -1], [1, 2]),
    lambda np: np.choose([True, False], [1, 2.5]),
    lambda np: np.choose([0.0], [1, 2]),
    lambda np: np.choose(0, []),
    lambda np: np.choose([[5], [-1]], ([1, 2, 3], 7), mode="clip"),
    lambda np: np.choose([1, 0, 1], M, out=np.zeros(3)),
    lambda np: np.take(M, 6),
    lambda np: np.take(M, [True, False]),
    lambda np: np.take(M, [1.5]),
    lambda np: np.take(M, np.array([1.0])),
    lambda np: np.take(M, [], 1),
    lambda np: np.take(M, [0], 2),
    lambda np: np.take(M, [0], mode="fill"),
    lambda np: np.take(3.0, [0, -1], 0),
    lambda np: np.take([], [0], mode="wrap"),
    lambda np: np.take_along_axis(M, np.array([5, -1]), None),
    lambda np: np.take_along_axis(M, np.array([0]), 1),
    lambda np: np.take_along_axis(M, np.array([[0.0]]), 1),
    lambda np: np.take_along_axis(M, np.zeros((3, 1), int), 1),
    lambda np: np.compress([0, 1], M, 1),
    lambda np: np.compress([0, 1, 0, 0], M, 0),
    lambda np: np.compress([0, 1, 1], M, 0),
    lambda np: np.compress(M, M),
    lambda np: np.extract([0, 1], M),
    lambda np: np.argwhere(0),
    lambda np: np.argwhere(2),
    lambda np: np.count_nonzero([np.nan, 0, 1j]),
    lambda np: np.ravel_multi_index((1, 2), (2, 3)),
    lambda np: np.ravel_multi_index(M, (3, 6), order="F"),
    lambda np: np.ravel_multi_index((1, -1), (2, 3)),
    lambda np: np.ravel_multi_index((1,), (2, 3)),
    lambda np: np.ravel_multi_index((1.0,), 3),
    lambda np: np.ravel_multi_index((0, 0), (2**40, 2**40)),
    lambda np: np.unravel_index(2**60 + 1, (2**31, 2**31)),
    lambda np: np.unravel_index(6, (2, 3)),
    lambda np: np.unravel_index(-1, 3),
    lambda np: np.unravel_index(0, ()),
    lambda np: np.unravel_index([0], ()),
    lambda np: np.unravel_index(1, (2, 3), "K"),
]

WRITES = [
    lambda np, x: np.put(x, [0, 0, -1], [7.9, 8]),
    lambda np, x: np.put(x.T, [[1, 8]], 9, "wrap"),
    lambda np, x: np.put(x[0, :1].reshape(()), 0, 9),
    lambda np, x: np.put(x, 1, []),
    lambda np, x: np.put(x, 6, 1),
    lambda np, x: np.put([1], 0, 1),
    lambda np, x: np.put_along_axis(x, np.array([[1, 0]]), [8, 9], -1),
    lambda np, x: np.put_along_axis(x, np.array([4, -1]), 9, None),
    lambda np, x: np.put_along_axis(x, np.array([[3]]), 9, 1),
    lambda np, x: np.putmask(x, [0, 1, 1, 0, 0, 1], [7, 8, 9, 10]),
    lambda np, x: np.putmask(x[:, ::2], x[:, ::2] > 0, 1.5),
    lambda np, x: np.putmask(x, x > 0, np.ones(2)),
    lambda np, x: np.putmask(x, [True], 1),
    lambda np, x: np.place(x.T, x.T > 1, [7, 8, 9]),
    lambda np, x: np.place(x, x > 9, []),
    lambda np, x: np.place(x, x > 1, []),
    lambda np, x: np.copyto(x, x[::-1]),
    lambda np, x: np.copyto(x, [[[7, 8, 9]]], where=[True, False, True]),
    lambda np, x: np.copyto(x, 1.5),
    lambda np, x: np.copyto(x, 1.5, "unsafe"),
    lambda np, x: np.copyto(x, [1, 2]),
    lambda np, x: np.copyto(x[0], 1, where=x > 0),
    lambda np, x: np.copyto(x.astype("uint8"), 3, "safe"),
    lambda np, x: np.copyto(x.astype("uint8"), -3),
]


@pytest.mark.parametrize("call", CALLS, ids=range(len(CALLS)))
def test_edge_cases_match_numpy(call):
    assert_same_outcome(call, epsilons=0)


@pytest.mark.parametrize("write", WRITES, ids=range(len(WRITES)))
def test_writes_reach_tensors_and_numpy_arrays(write):
    def written(library, x):
        write(library, x)
        return x

    assert_same_outcome(lambda library: written(library, library.array(M)))
    assert_same_outcome(lambda library: written(library, M.copy()))


def test_results_are_copies():
    x = wnp.arange(3)
    for result in (wnp.where(True, x, x), wnp.take(x[None], 0, 0), wnp.choose(0, x[None]), wnp.unravel_index(x, 3)[0]):
        result[0] = 9
    assert x.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "call",
    [
        lambda n: wnp.choose(n, [1, 2]),
        lambda n: wnp.unravel_index(n, (1, 2)),
        lambda n: wnp.ravel_multi_index([n], 2),
        lambda n: wnp.place(wnp.zeros(1), n > 1, []),
    ],
)
def test_compiled_code_checks_indices_on_every_call(call):
    compiled = wg.jit(call)
    compiled(wnp.array([1]))
    with pytest.raises(ValueError, match=r"out of range|must not be empty"):
        compiled(wnp.array([2]))


@pytest.mark.parametrize(
    "call",
    [lambda x: wnp.select([x > 0], [wnp.sqrt(x)]), lambda x: wnp.choose(x > 0, [0, wnp.sqrt(x)])],
)
def test_unselected_nan_has_no_gradient(call):
    assert wg.grad(lambda x: call(x).sum())(wnp.array([4.0, -1.0])).tolist() == [0.25, 0]
