"""The functions that call the user's code: results, side effects, and the choice between a loop and `vmap`."""

import itertools
import math
import operator

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp
from tests.support.numpy_oracle import assert_same_outcome
from wengert.numpy.purity import is_pure

M = np.arange(6.0).reshape(2, 3)


def counting():
    counter = itertools.count()
    return lambda x: x + next(counter)


def decorated(np):
    @np.vectorize(otypes=[float], excluded=["table"])
    def look_up(key, table, scale=1):
        """Look a key up."""
        return table[key] * scale

    assert (look_up.__name__, look_up.__doc__) == ("look_up", "Look a key up.")
    return look_up([1, 2], table={1: 5, 2: 6}, scale=[[1], [2]])


def refilling(np):
    buffer = np.zeros(3)
    return lambda row: np.add(row, 1, out=buffer)


CALLS = [
    lambda np: np.vectorize(lambda x: math.sqrt(x) if x > 0 else 0)(M),
    lambda np: np.vectorize(lambda x: math.sqrt(x) if x > 0 else 0, "f")(M),
    lambda np: np.vectorize(lambda x: x * 100 // 100)(np.array([1, 100], "int8")),
    lambda np: np.vectorize(lambda n: n**n % 7)([2, 50]),
    lambda np: np.vectorize(counting())(M),
    lambda np: np.vectorize(counting(), cache=True)(M),
    lambda np: np.vectorize(lambda x: "big" if x > 1 else "small")(M),
    lambda np: np.vectorize(len)(["a", "bcd"]),
    lambda np: np.vectorize({1: 2.5}.get)([1, 1]),
    lambda np: np.vectorize(divmod)(M, 2),
    lambda np: np.vectorize(lambda x: np.sin(x) > 0)(2),
    lambda np: np.vectorize(lambda p, x: p[0] * x, excluded={0})([2, 3], M),
    lambda np: np.vectorize(lambda: 1)(),
    lambda np: np.vectorize(abs)([]),
    lambda np: np.vectorize(abs, [int])(M[:0]),
    lambda np: np.vectorize(lambda x: [x, x])(M),
    lambda np: np.vectorize(abs, otypes=float),
    lambda np: np.vectorize(abs, signature="(n)"),
    lambda np: np.vectorize(lambda v: (v.max(), v[v >= 0]), signature="(n) -> (), (k)")(M),
    lambda np: np.vectorize(lambda x: np.array([x, 1]), "i", signature="()->(n)")(M),
    lambda np: np.vectorize(lambda v: v[v > 0], signature="(n)->(k)")(M),
    lambda np: np.vectorize(operator.add, signature="(n),(n)->(n)")(M, [1]),
    lambda np: np.vectorize(abs, signature="(m,n)->()")([1]),
    lambda np: np.vectorize(abs, "d", signature="(n)->(n)")(M[:0]),
    lambda np: np.vectorize(abs, "d", signature="(n)->(k)")(M[:0]),
    lambda np: np.vectorize(refilling(np), signature="(n)->(n)")(M),
    decorated,
    lambda np: np.apply_along_axis(counting(), 0, M),
    lambda np: np.apply_along_axis(refilling(np), 1, M),
    lambda np: np.apply_along_axis(lambda v: 1 if v[0] == 0 else 2.5, 1, M),
    lambda np: np.apply_along_axis(sorted, -1, M, reverse=True),
    lambda np: np.apply_along_axis(lambda v: (v.min(), v.max()), 0, M),
    lambda np: np.apply_along_axis(np.unique, 0, M),
    lambda np: np.apply_along_axis(np.take, 1, M, [[0], [2]]),
    lambda np: np.apply_along_axis(np.sort, 0, [2, 1]),
    lambda np: np.apply_along_axis(len, 1, M[:0]),
    lambda np: np.apply_along_axis(lambda v: v[v > 0], 1, M),
    lambda np: np.apply_over_axes(lambda x, axis: x.sum(), M, 0),
    lambda np: np.piecewise(M, M > 1, [lambda x: x - x.mean(), -1]),
    lambda np: np.piecewise(M, [M > 9, M > 1], [lambda x: x[0], lambda x, k: x * k], k=2),
    lambda np: np.piecewise([1, 2], [True, False], [lambda x: x + 0.5]),
    lambda np: np.piecewise(2.0, [False, True], [1, lambda x: x * len(x)]),
    lambda np: np.piecewise(2.0, False, [1, 3]),
    lambda np: np.piecewise(M, [[False, True]], [np.negative]),
    lambda np: np.piecewise(M, [M > 1], [1, 2, 3]),
    lambda np: [x.astype(float) for x in np.frompyfunc(divmod, 2, 2)(M, 2)],
    lambda np: np.frompyfunc(oct, 1, 1)([7, 30]),
    lambda np: np.frompyfunc(math.factorial, 1, 1)([3, 30]),
    lambda np: np.frompyfunc(abs, 1, 1)(-2),
    lambda np: np.frompyfunc(max, 2, 1).outer([1, 4], M).astype(float),
    lambda np: np.frompyfunc(operator.sub, 2, 1).reduce(M, 1, keepdims=True, initial=9).astype(float),
    lambda np: np.frompyfunc(operator.sub, 2, 1).accumulate(M, dtype=object).astype(float),
    lambda np: np.frompyfunc(operator.add, 2, 1, identity=0).reduce([]),
    lambda np: np.frompyfunc(operator.add, 2, 1).reduce([]),
]


@pytest.mark.parametrize("call", CALLS, ids=range(len(CALLS)))
def test_edge_cases_match_numpy(call):
    assert_same_outcome(call, epsilons=0)


def test_the_users_code_keeps_its_default_dtype():
    assert wnp.apply_along_axis(lambda v: wg.ones(1), 0, M).dtype == wg.float32
    assert wnp.vectorize(lambda x: wg.ones(()))(M).dtype == wg.float32


def test_math_works_under_grad_unless_it_would_lose_the_gradient():
    f = wnp.vectorize(lambda w, t: w * math.exp(t) if w > 0 else 0.0)
    assert wg.grad(lambda w: f(w, [0, 1]).sum())(wnp.array([2.0, -1.0])).tolist() == [1, 0]
    with pytest.raises(TypeError, match="drop its gradient"):
        wg.grad(lambda t: f(1, t).sum())(wnp.ones(2))


def test_side_effects_happen_for_each_element_under_grad():
    def total(x):
        count = wnp.zeros(1)
        by_tensor = wnp.vectorize(lambda x: x * wnp.add(count, 1, count)[0], "d")
        return by_tensor(x).sum() + (x * wnp.vectorize(counting(), "d")(0 * x)).sum()

    assert wg.grad(total)(wnp.ones(3)).tolist() == [1, 3, 5]


def test_a_formula_is_traced_once_whatever_the_size():
    def program(size):
        def f(x):
            rows = wnp.apply_along_axis(lambda v: v / v.sum(), 1, x)
            return wnp.vectorize(lambda a: wnp.sin(a) * 2)(rows)

        return str(wg.make_program(f)(wnp.ones((size, 2))))

    assert len(program(3).splitlines()) == len(program(30).splitlines())


def test_only_formulas_are_pure():
    log = []
    assert is_pure(lambda x: wnp.exp(-(x**2)) + abs(x), elementwise=True)
    for f in (lambda x: x - x.mean(), lambda x: x[::-1], lambda x: x @ x):
        assert is_pure(f)
        assert not is_pure(f, elementwise=True)
    for f in (lambda x: x if x else 0, lambda x: log.append(x), lambda x: x * np.random.rand(), print, counting()):
        assert not is_pure(f)


def test_compiled_piecewise_calls_other_functions_on_the_selection():
    centered = wg.jit(lambda x: wnp.piecewise(x, [x > 0], [lambda x: x - x.mean()]))
    assert centered(wnp.array([-5.0, 1.0, 3.0])).tolist() == [0, -1, 1]
    powers = wg.jit(lambda n: wnp.piecewise(n, [n >= 0], [lambda n: 2**n]))
    assert powers(wnp.array([-1, 3])).tolist() == [0, 8]
