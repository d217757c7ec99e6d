"""The fast path for repeated calls of a jitted function notices every change of the arguments."""

import numpy as np
import pytest

import wengert as wg
from tests.support.assertions import assert_same
from tests.support.inputs import normal


class TestRepeatedCalls:
    """From the third call on, a function without side effects takes the fast path."""

    def warmed(self, f, *args):
        f = wg.jit(f)
        for _ in range(4):
            f(*args)
        assert f._cache.fast_entry is not None
        return f

    @pytest.mark.parametrize(
        "other",
        [np.ones(3), np.ones((2, 1), "f"), np.arange(2), np.float32(2), np.ones(2, "f")],
        ids=["float64", "axes", "integers", "scalar", "same"],
    )
    def test_another_type_is_noticed(self, other):
        f = self.warmed(lambda x: x + x, wg.ones(2))
        assert_same(f(wg.asarray(other)), other + other)

    def test_another_layout_is_noticed(self):
        f, x = self.warmed(lambda x: x * 2, wg.ones((2, 2))), normal(2, 2, dtype=np.float32)
        assert_same([f(wg.asarray(x).T), f(wg.broadcast_to(wg.asarray(x[0]), (2, 2)))], [2 * x.T, 2 * x[[0, 0]]])

    def test_another_tree_is_noticed(self):
        one, two = wg.ones(2), wg.full(2, 2.0)
        f = self.warmed(lambda pair: {"gap": pair["a"] - pair["b"]}, {"a": one, "b": two})
        assert f({"b": one, "a": two})["gap"].tolist() == [1, 1]
        assert f({"a": 5.0, "b": two})["gap"].tolist() == [3, 3]

    def test_a_captured_tensor_stays_live_and_differentiable(self):
        scale, x = wg.ones(2), wg.ones(2)
        f = self.warmed(lambda x: x * scale, x)
        scale[0] = 3
        assert f(x).tolist() == [3, 1]
        scale.requires_grad_()
        f(x).sum().backward()
        assert scale.grad.tolist() == [1, 1]

    def test_a_failed_check_still_raises(self):
        f = self.warmed(lambda x, i: x[i], wg.ones(2), wg.tensor([1]))
        with pytest.raises(IndexError, match="2"):
            f(wg.ones(2), wg.tensor([2]))
