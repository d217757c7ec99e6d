"""Edge cases and errors of `pad`."""

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.assertions import assert_same
from tests.support.numpy_oracle import assert_like_numpy, assert_raises_like_numpy


@pytest.mark.parametrize(
    "code",
    [
        "np.pad(v, 0)",
        "[np.pad(c.ravel(), (3, 5), mode) for mode in ('edge', 'wrap', 'reflect', 'symmetric')]",
        "np.pad(v, 0, 'mean')",
        "np.pad(m, [[1], [2]], constant_values=1.7), np.pad(m, np.array([1, 2]), constant_values=(3, 4)), np.pad(3, 1)",
        "np.pad([], 1), np.pad(m[:0], [(0, 0), (1, 2)], 'maximum'), np.pad(v, 2, 'empty')[2:-2]",
        "np.pad(m * m, 2, 'mean', stat_length=2), np.pad(v, 1, 'mean', stat_length=0)",
        "np.pad(v, 1, 'median', stat_length=1.6)",
        "np.pad(m, 3, 'linear_ramp', end_values=(-5, 4)), np.pad(v + 1j, 2, 'linear_ramp'), np.pad(v + 1j, 1, 'mean')",
        "np.pad(v.astype('f4'), 1, 'linear_ramp'), np.pad(v.astype('f2'), 1, 'median')",
        "np.pad(v * v, (13, 22), 'reflect', reflect_type='odd')",
        "np.pad(v * v, (22, 13), 'symmetric', reflect_type='odd')",
        "np.pad([1, 4, 9, float('nan')], 2, 'reflect', reflect_type='odd')",
        "np.pad([2], 3, 'reflect', reflect_type='odd')",
        "np.pad(v + 1j * v[::-1], 1, 'maximum')",
    ],
)
def test_results_and_views_match_numpy(code):
    assert_like_numpy(code)


def test_the_median_of_complex_numbers_pads_as_in_numpy():
    assert_like_numpy("np.pad(z, 1, 'median')")


@pytest.mark.parametrize(
    "code",
    [
        "np.pad(v, -1)",
        "np.pad(v, 1.0)",
        "np.pad(m, (1, 2, 3))",
        "np.pad(v, 1, 'nearest')",
        "np.pad(v, 1, 'edge', constant_values=1)",
        "np.pad(v, 1, 'maximum', stat_length=0)",
        "np.pad(v, 1, 'linear_ramp', end_values=(1, 2, 3))",
        "np.pad([], 1, 'wrap')",
    ],
)
def test_errors_match_numpy(code):
    assert_raises_like_numpy(code)


def test_widths_may_be_a_dict():
    assert wnp.pad(wnp.ones((1, 1, 1)), {0: 1, -1: (2, 3)}).shape == (3, 1, 6)


def test_jit_guards_on_a_traced_width():
    padded = wg.jit(lambda x, width: wnp.pad(x, (width, 1), "edge"))
    for width in (1, 2):
        assert_same(padded(wnp.arange(3), width), np.pad(np.arange(3), (width, 1), "edge"))
