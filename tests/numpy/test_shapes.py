"""Edge cases, views and errors of the functions that change shapes, and of `shares_memory`."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy


@pytest.mark.parametrize(
    "code",
    [
        "np.shape([[v[0], 1]]), np.shape(['a', 'b']), np.ndim(None), np.ndim(m), np.size(m, -1), np.size([[1, 2]])",
        "np.broadcast_shapes((2, 1), 3, ()), np.broadcast_shapes()",
        "np.reshape(m, np.array([2, -1]))",
        "np.reshape(m, -1, copy=True)",
        "np.ravel(m)",
        "np.ravel(1.5), np.squeeze([[2]]), np.transpose([1, 2], 0), np.flip(3)",
        "np.atleast_2d(v, 1, [[[2]]])",
        "np.atleast_3d(m)",
        "np.rot90(m, 4)",
        "np.rot90(m, -1)",
        "np.rollaxis(c, 1, 1)",
        "np.broadcast_arrays(m, [1.0], True)",
        "np.roll(v, 0)",
        "np.roll(v, np.array(2)), np.roll(v, [1, 2]), np.roll(m, np.array([1, -1]), (1, 0)), np.roll(m, 1, ())",
        "np.resize(v, 5)",
        "np.resize(v, ()), np.resize([], 2), np.resize(m, (0, 3))",
        "np.tile(v, 1)",
        "np.tile(2, np.array([2, 0])), np.tile(m, ())",
        "np.repeat(v, 1)",
        "np.repeat(v, 2.0), np.repeat(v, v > 2), np.repeat(3, 2, 0), np.repeat([], []), np.repeat(m, m[0], -1)",
        "np.trim_zeros(v)",
        "np.trim_zeros([0, 1, 0, 2, 0]), np.trim_zeros((0, 1, 0), 'B'), np.trim_zeros(0 * v, 'f')",
        "np.lib.stride_tricks.sliding_window_view(v, 5, writeable=True)",
        "np.lib.stride_tricks.sliding_window_view(m, (2, 0))",
        "np.shares_memory(m, m.T), np.shares_memory(m, m.copy()), np.shares_memory(m[0], m[1])",
        "np.shares_memory(v, v[:0])",
        "np.shares_memory(v[::2], v[1::2]), np.may_share_memory(v[::2], v[1::2]), np.may_share_memory(v[:2], v[2:])",
        "np.shares_memory((z := v + 1j).real, z.imag), np.shares_memory(z, z.imag), np.shares_memory(v, [1.0])",
        "np.shares_memory(np.broadcast_to(v, (2, 5)), v), np.shares_memory(np.diag(m), m[:, 3])",
    ],
)
def test_results_and_views_match_numpy(code):
    assert_like_numpy(code)


@pytest.mark.parametrize(
    "code",
    [
        "np.size(m, 2)",
        "np.reshape(m, 5)",
        "np.squeeze(m, 0)",
        "np.expand_dims(v, (0, 0))",
        "np.transpose(m, (0,))",
        "np.transpose(m, (0, 2))",
        "np.matrix_transpose(v)",
        "np.rollaxis(m, 0, 3)",
        "np.broadcast_to(v, (5, 1))",
        "np.broadcast_to(v, (2, 5)).fill(0)",
        "np.broadcast_to(v, (9000, 5))[0].fill(0)",
        "np.broadcast_arrays(v, m)",
        "np.broadcast_shapes(2, 3)",
        "np.fliplr(v)",
        "np.flipud(1)",
        "np.rot90(v)",
        "np.rot90(m, 1, (0, -2))",
        "np.rot90(c, 1, (0, 1, 2))",
        "np.roll(m, [[1]], 0)",
        "np.roll(m, (1, 2, 3), (0, 1))",
        "np.resize(v, -1)",
        "np.tile(v, -1)",
        "np.repeat(v, v)",
        "np.repeat(v, [1, 2])",
        "np.lib.stride_tricks.sliding_window_view(v, 6)",
        "np.lib.stride_tricks.sliding_window_view(m, 2)",
        "np.lib.stride_tricks.sliding_window_view(v, 2).fill(0)",
    ],
)
def test_errors_match_numpy(code):
    assert_raises_like_numpy(code)


def test_trim_zeros_trims_the_chosen_axes():
    x = wnp.array([[0, 0, 0], [0, 1, 0]])
    assert wnp.trim_zeros(x).tolist() == [[1]]
    assert wg.jit(lambda x: wnp.trim_zeros(x, "f", axis=-1))(x).tolist() == [[0, 0], [1, 0]]


def test_a_view_cannot_change_a_scalar():
    total = wnp.ones(3).sum()
    wnp.atleast_1d(total)[0] = 0
    assert total == 3


def test_read_only_views_see_writes_to_their_base():
    def f(x):
        x = x.copy()
        views = wnp.broadcast_to(x, (2, 3)), wnp.lib.stride_tricks.sliding_window_view(x, 2)
        x[1] = 5
        assert wnp.may_share_memory(x, views[0])
        return views

    for run in (f, wg.jit(f)):
        assert [view.tolist() for view in run(wnp.zeros(3))] == [[[0, 5, 0], [0, 5, 0]], [[0, 5], [5, 0]]]


def test_a_broadcast_view_can_be_an_argument_and_a_carry():
    x = wnp.broadcast_to(wnp.arange(3.0), (2, 3))
    assert_same(wg.jit(lambda x: x + 1)(x), x.numpy() + 1)
    assert_same(wg.grad(lambda x: (x * x).sum())(x), 2 * x.numpy())
    assert_same(wg.fori_loop(0, 2, lambda i, x: wnp.broadcast_to(x[0] + 1, (2, 3)), x), x.numpy() + 2)


def test_a_new_shift_is_not_traced_again():
    traces = []
    rolled = wg.jit(lambda x, shift: traces.append(1) or wnp.roll(x, shift))
    for shift in (1, -7, 2):
        assert_same(rolled(wnp.arange(5), shift), np.roll(np.arange(5), shift))
    assert len(traces) == 1


def test_a_tensor_shares_memory_with_the_array_that_it_wraps():
    array = np.zeros(4)
    assert wnp.shares_memory(wg.asarray(array, copy=False)[1:], array)
    assert not wnp.shares_memory(wg.asarray(array, copy=False)[1:], array[:1])


def test_numpys_own_sliding_window_view_is_differentiable():
    gradient = wg.grad(lambda x: np.lib.stride_tricks.sliding_window_view(x, 2).sum())(wnp.zeros(4))
    assert gradient.tolist() == [1, 2, 2, 1]
