"""Integer arithmetic at the ends of the range follows NumPy, and never crashes the process."""

import numpy as np
import pytest

import wengert as wg
from tests.support.jit import eager_and_jit


@eager_and_jit
@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u4", "u8"])
def test_integer_arithmetic_never_traps(wrap, dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, 64, 127, *[-1] * (limits.min < 0)], dtype)
    a, b = np.meshgrid(edges, edges)
    f = lambda a, b: [a // b, a % b, a << b, a >> b, abs(a), a * b]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wrap(f)(wg.asarray(a), wg.asarray(b)), f(a, b))
    assert wrap(lambda x: x.astype(dtype))(wg.tensor([wg.nan, wg.inf, -1e30, 3]))[3] == 3
