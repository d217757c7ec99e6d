"""The options and methods of `ufunc`. Each case is an expression, which must do in `wengert.numpy` as in NumPy."""

import copy
import pickle

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.numpy_oracle import assert_like_numpy, assert_same_outcome, expressions

CALLS = """
    np.add(x, 1, x), x
    np.add(x, 1, out=(x,)) is x
    np.add(x, 1, out=(None,))
    np.add(x, 1, None)
    np.add(x, 1, out=(x, x))
    np.add(x, 1, x, out=x)
    np.add(x)
    np.add(x, 1, out=[0])
    np.add(x, 1, out=n)
    np.add(x, 1, out=n, casting="unsafe")
    np.add(x[0], 1, out=x)
    np.add(x, 1, out=x[0])
    np.add(x[:, :-1], x[:, 1:], out=x[:, 1:]), x
    np.add(1, 2, out=np.zeros(()))
    np.add(x, 1, out=x, where=[True, False, True])
    np.add(x, 1, out=x, where=False)
    np.add(x, 1, out=x, where=[1, 0, 1])
    np.add(x, 1, out=x, where=n)
    np.add(x, 1, out=x, where=[True, False])
    np.add(1, 2, where=x > -9)
    np.add(n, n, dtype="int8")
    np.add(x, x, dtype=int)
    np.add(x, x, dtype=int, casting="unsafe")
    np.add(x, 0.1, dtype="float32")
    np.add(x, x, dtype="float32", casting="safe")
    np.add(x, n, casting="no")
    np.add(x, 1.0, casting="no")
    np.add(x, n, casting="equiv")
    np.add(x, n, casting="safe")
    np.add(x, n, casting="often")
    np.add(x, n, casting="often", out=x)
    np.add(x, n, order="F", subok=False)
    np.add(n, n, signature="dd->d")
    np.add(n, n, signature=(None, None, "float32"), casting="unsafe")
    np.add(n, n, signature="dd->d", dtype=float)
    np.add(x, [1, 2])
    np.add(x, None)
    np.add(n.astype("int8"), 300)
    np.add(n.astype("int8"), 300, dtype="int16")
    np.add(True, True), np.add(1, 2), np.add(1, 2.5), np.add(1, 2j), np.add(np.float32(1), 2.5)
    np.sqrt(n, dtype="float32")
    np.sqrt(-x, dtype=complex)
    np.sqrt(n, dtype=int)
    np.gcd(x, 6, dtype=int, casting="unsafe")
    np.divide(n, 2, dtype="float32")
    np.less(x, 2, out=x)
    np.less(n, 2, dtype=bool), np.less(x, 2, dtype=bool)
    np.less(n.astype("uint8"), -1, out=n), np.less(n.astype("uint8"), 999, dtype=bool)
    np.less([1, 2], 2), np.less(1, 2)
    np.logical_and(x, n, out=x), np.logical_or(x, 0), np.logical_not(z)
    np.absolute(z, out=x), np.absolute(z, dtype=float)
    np.subtract(n > 0, n > 1)
    np.power(n, -1)
    np.divmod(x, 2, x, None), x
    np.divmod(x, 2, out=(None, x)), x
    np.divmod(x, 2, out=x)
    np.divmod(x, 2, out=(x,))
    np.modf(x, x), x
    np.modf(x, out=(x, n))
    np.frexp(x, out=(x, n), where=x > 0)
    np.frexp(n, dtype=float)
    np.ldexp(x, 2, dtype="float32"), np.ldexp(1, 2), np.ldexp(2.0, n)
    np.ldexp(x, x)
    np.add.nin, np.modf.nout, np.add.nargs, np.add.identity, np.maximum.identity, np.add.signature is None
    "dd->d" in np.add.types, np.add.ntypes == len(np.add.types)
"""

REDUCTIONS = """
    np.add.reduce(x), np.add.reduce(x, None), np.add.reduce(x, (1, 0)), np.add.reduce(x, ()), np.add.reduce(x, -1)
    np.add.reduce(x, (0, 1), keepdims=True), np.maximum.reduce(x, (), keepdims=True)
    np.add.reduce(x, (0, 0))
    np.add.reduce(x, 2)
    np.add.reduce(3), np.add.reduce(3, None), np.subtract.reduce(3.0), np.add.reduce(3, initial=2)
    np.add.reduce(3, 1)
    np.add.reduce([]), np.multiply.reduce([]), np.logical_and.reduce([]), np.hypot.reduce([]), np.logaddexp.reduce([])
    np.bitwise_and.reduce(n[:0].astype("uint8")), np.bitwise_and.reduce(n[:0] > 0), np.gcd.reduce(n[:0])
    np.maximum.reduce([])
    np.maximum.reduce(x[:0], 1), np.maximum.reduce(x[:0], initial=2), np.subtract.reduce(x[:0], 1)
    np.maximum.reduce(x[:0, :0])
    np.subtract.reduce([])
    np.subtract.reduce([], initial=2), np.subtract.reduce(x, 1, initial=2), np.subtract.reduce(x, ())
    np.subtract.reduce(x, None)
    np.subtract.reduce(x, 1, where=x > 0, initial=1)
    np.subtract.reduce(x, 1, where=x > 0)
    np.add.reduce(x, initial=None), np.add.reduce(n, initial=2.5), np.add.reduce(x, (), initial=2)
    np.add.reduce([], initial=None)
    np.add.reduce(x, where=x > 0, initial=None)
    np.add.reduce(x, initial=[1, 2, 3])
    np.add.reduce(x, where=False), np.add.reduce(x, 1, where=[True, False, True]), np.add.reduce(x, (), where=x > 0)
    np.add.reduce(x[0], where=x > 0)
    np.minimum.reduce(x, where=x > 0)
    np.minimum.reduce(x, None, where=x > 0, initial=np.inf)
    np.minimum.reduce(n, initial=np.inf)
    np.add.reduce(n > 0), np.add.reduce(n.astype("uint8"))
    np.multiply.reduce(n.astype("int8")), np.maximum.reduce(n > 0)
    np.add.reduce(n > 0, dtype=bool), np.add.reduce(n * 40, dtype="int8"), np.add.reduce(x, dtype=int)
    np.add.reduce(x.astype("float16")), np.divide.reduce(x.astype("float16")), np.logical_or.reduce(x.astype("float16"))
    np.divide.reduce(n), np.power.reduce([2, 3, 2]), np.floor_divide.reduce([99, 2, 3]), np.arctan2.reduce(x)
    np.divide.reduce(n, dtype=int)
    np.hypot.reduce([-3.0]), np.hypot.reduce(x, None), np.logaddexp2.reduce(x, 1)
    np.gcd.reduce([-4]), np.gcd.reduce([12, 18, -8]), np.lcm.reduce([4, 6, 10]), np.lcm.reduce(n, 1)
    np.logical_and.reduce(x), np.logical_or.reduce(z), np.logical_xor.reduce(n, None)
    np.logical_and.reduce(x, dtype=int)
    np.equal.reduce(n > 0), np.not_equal.reduce(n > 0, 1)
    np.equal.reduce(n)
    np.bitwise_or.reduce(x)
    np.bitwise_or.reduce(x[:1])
    np.ldexp.reduce(x)
    np.maximum.reduce(z), np.minimum.reduce(z, None), np.fmax.reduce(z, 1), np.maximum.reduce(z, initial=1)
    np.fmax.reduce([np.nan, 1, np.nan]), np.fmin.reduce([np.nan]), np.maximum.reduce([1, np.nan, 2])
    np.add.reduce(x, out=x[0]), x
    np.add.reduce(x, out=(x[0],)), x
    np.add.reduce(x, 0, None, n[0]), n
    np.add.reduce(n, out=x[0]), np.logical_or.reduce(n, out=x[1])
    np.add.reduce(x, out=x)
    np.add.reduce(x, out=x[:1], keepdims=True)
    np.sin.reduce(x)
    np.divmod.reduce(x)
"""

SCANS = """
    np.add.accumulate(x), np.add.accumulate(n > 0, 1), np.multiply.accumulate(n.astype("int8"), -1)
    np.add.accumulate(n > 0, dtype=bool), np.add.accumulate(n * 40, dtype="int8"), np.add.accumulate(x, dtype=int)
    np.add.accumulate([]), np.subtract.accumulate([]), np.maximum.accumulate([]), np.subtract.accumulate(x[:, :0])
    np.add.accumulate(3)
    np.add.accumulate(x, None)
    np.add.accumulate(x[0], None), np.add.accumulate(x, (1,))
    np.add.accumulate(x, out=x), x
    np.add.accumulate(x, out=(x,)), x
    np.add.accumulate(x, out=n)
    np.maximum.accumulate([1, np.nan, 2]), np.fmax.accumulate([np.nan, 1, np.nan, 2]), np.minimum.accumulate(z, 1)
    np.divide.accumulate(n, 1), np.logical_and.accumulate(n, 1), np.hypot.accumulate(-x, 1), np.gcd.accumulate(-n, 1)
    np.add.reduceat(x, [0, 2, 1, 1], 1), np.subtract.reduceat(x, [0, 2, 0], -1), np.add.reduceat(n > 0, [0])
    np.maximum.reduceat(z, [0, 1], 1), np.add.reduceat(n, [1, 0], dtype="float32"), np.add.reduceat(x, np.array([1]))
    np.add.reduceat(x, []), np.add.reduceat(x[:, :0], [0])
    np.add.reduceat(x, [2])
    np.add.reduceat(x, [-1])
    np.add.reduceat(x, [[0]])
    np.add.reduceat(x, 0)
    np.add.reduceat(x, np.array([0.5]))
    np.add.reduceat(3, [0])
    np.add.reduceat(x, [0, 0], out=x), x
    np.multiply.outer(x, n), np.add.outer(1, 2)
    np.add.outer([], n), np.less.outer([1, 2], [2]), np.divmod.outer(n, [2])
    np.add.outer(x[0].astype("float32"), 2.0)
    np.add.outer(n[:, 0], x[0], out=x, where=n > 0), np.add.outer(n, n, dtype="int8", order="F")
    np.sin.outer(x, x)
"""

UPDATES = """
    np.add.at(x, [0, 0, 1], 1), x
    np.add.at(x, ([0, 0, -1], [1, 1, 2]), [1, 2, 3]), x
    np.add.at(x, (slice(None), [0, 0, 2]), n), x
    np.add.at(x, slice(1), 2), np.add.at(x, ..., n), np.add.at(x, (0, 1), 5), np.add.at(x, None, 1), x
    np.add.at(x, x > 0, 1), np.add.at(x, np.array([True, False]), [1, 2, 3]), x
    np.add.at(x, [], 1), np.add.at(x, x > 99, 1), x
    np.add.at(x[0], [1, 1], 1), np.add.at(x.T, [2, 2], 1), x
    np.add.at(x[0], [1, 2, 0], x[0].copy()), x
    np.add.at(x, [2], 1)
    np.add.at(x, [0.5], 1)
    np.add.at(x, [0, 1], [1, 2])
    np.add.at(x, [0])
    np.add.at([1, 2], [0], 1)
    np.add.at(n, [0, 0], 0.6), np.multiply.at(n, [1, 1], 1.5), n
    np.add.at(b := n > 0, [0, 0], True), b
    np.add.at(b := n > 0, [0, 0], -1), b
    np.add.at(u := np.zeros(2, "uint8"), [0, 0], 200), np.subtract.at(u, [1, 1], 3), np.add.at(u, [0], 300), u
    np.maximum.at(u := np.ones(2, "int8"), [0, 0], np.array([200, 100])), u
    np.add.at(f := np.ones(2, 'float32'), [0, 0], 0.1), np.add.at(z, [0, 0], 2), np.add.at(x, [0], True), f, z, x
    np.add.at(s := np.zeros(()), (), 1), s
    np.subtract.at(x, [0, 0], n), np.multiply.at(x, [1, 1, 1], 2), x
    np.divide.at(x, [0, 0], 2), np.power.at(n, [1, 1], 2), x, n
    np.maximum.at(x, [0, 0, 1], [[0], [9], [np.nan]]), np.minimum.at(z, [0, 0], 0), x, z
    np.logical_or.at(n, [0, 0], 0), np.logical_xor.at(x, [1, 1], 2), n, x
    np.bitwise_or.at(n, [0, 0], [[8], [16]]), np.gcd.at(n, [1, 1], 6), n
    np.less.at(n, [0, 0], 1), n
    np.negative.at(x, [0, 0, 1]), np.sqrt.at(n, ([1, 1], [2, 2])), x, n
    np.negative.at(x, [0], 1)
    np.modf.at(x, [0])
    np.bitwise_or.at(x, [0], 1)
"""

ORDER_OF_COMPLEX_NUMBERS = """
    np.less(z, z[::-1]), np.less_equal(z, z[0]), np.greater(z, 1), np.greater_equal(1 + 1j, z)
    z < z[::-1], z <= z[0], z > 1, 1 + 1j >= z, x < z
    np.maximum(z, z[::-1]), np.minimum(z, 1), np.fmax(z, np.nan), np.maximum(z, complex(0, np.nan))
    np.floor_divide([np.inf, -np.inf, np.inf], [2, 2, 0])
    np.array([np.inf, 3]) // 2, np.inf // x, divmod(x * np.inf, 2)
"""


@expressions(CALLS, REDUCTIONS, SCANS, UPDATES, ORDER_OF_COMPLEX_NUMBERS)
def test_matches_numpy(expression):
    assert_same_outcome(expression)


def test_a_ufunc_is_pickled_and_copied_by_name():
    for f in (wnp.add, wnp.abs, wnp.cbrt):
        assert pickle.loads(pickle.dumps(f)) is f
        assert copy.deepcopy(f) is f
    assert pickle.loads(pickle.dumps(wnp.add.reduce))([1, 2]) == 3


def test_an_ellipsis_as_out_asks_for_an_array():
    result = wnp.add(1, 2, out=...)
    result[...] += 1
    assert result == 4
    assert not isinstance(result, np.generic)


@pytest.mark.parametrize("length", [2, 3, 6, 7, 21])
def test_scans_of_any_length(length):
    x = np.random.default_rng(length).integers(0, 256, (length, 2))
    starts = np.arange(0, length, 5)
    assert_like_numpy(lambda np: [np.bitwise_xor.accumulate(x), np.bitwise_xor.reduceat(x, starts)])


@pytest.mark.heavy
def test_bfloat16_is_reduced_in_bfloat16():
    x = wg.ones(3, dtype=wg.bfloat16)
    assert wnp.add.reduce(x).dtype == wnp.fmax.accumulate(x).dtype == wg.bfloat16
    assert wnp.logical_or.reduce(x).dtype == bool


def test_numpys_own_arrays_can_be_written():
    array = np.zeros(3)
    assert wnp.add([1, 2, 3], 1, out=array, where=[True, False, True]) is array
    wnp.multiply.at(array, [0, 0], 3)
    assert array.tolist() == [18, 0, 4]


def test_masked_elements_contribute_nothing_to_a_gradient():
    gradient = wg.grad(lambda x: wnp.sqrt(x, out=wnp.zeros(3), where=x > 0).sum())(wnp.array([4.0, 0.0, -1.0]))
    assert gradient.tolist() == [0.25, 0, 0]


@pytest.mark.parametrize("f", [wnp.add, wnp.maximum, wnp.subtract, wnp.hypot], ids=repr)
def test_results_are_copies(f):
    x = wnp.ones((1, 2))
    for result in (f.reduce(x), f.reduce(x, ()), f.accumulate(x), f.reduceat(x, [0])):
        result[...] = 7
    assert x.tolist() == [[1, 1]]
