"""Functions such as `nonzero` and `unique_values`, whose result has a shape that depends on the values."""

import math

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_close, assert_same

nan = math.nan


class TestSizesThatDependOnValues:
    def test_unique_and_nonzero(self):
        x = np.array([[3, nan, 0], [3, -0.0, nan]])
        assert_same(tuple(wg.unique_all(x)), tuple(np.unique_all(x)))
        assert_same(
            [wg.unique_values(x), *wg.unique_counts(x), *wg.unique_inverse(x)],
            [np.sort(np.unique_values(x)), *np.unique_counts(x), *np.unique_inverse(x)],
        )
        assert_same(wg.nonzero(x), np.nonzero(x))

    def test_unique_values_and_boolean_indexing_are_differentiable(self):
        assert_close(
            wg.grad(lambda x: (wg.unique_values(x) ** 2).sum() + x[x > 1].sum())(wg.tensor([2.0, 1, 3])), [5, 2, 7]
        )

    @pytest.mark.parametrize("f", [wg.nonzero, wg.unique_all, lambda x: x[x > 0], lambda x: wg.repeat(x, x)])
    def test_vmap_raises_and_suggests_where(self, f):
        with pytest.raises(TypeError, match=r"vmap.*where"):
            wg.vmap(f)(wg.ones((2, 2), wg.int64))
