"""Context managers, numbers that change their type on one path, and huge integers all behave as in plain Python."""

import contextlib
import itertools
import math

import numpy as np
import pytest

import wengert as wg
import wengert.numpy as wnp

X = np.array([3.0, -1, 4, 1.5, -5, 9])


def check(f, x=X):
    """Compare with Python and NumPy, and return the reasons that `explain` gives."""
    jitted = wg.jit(wg.autograph(f))
    assert np.asarray(jitted(wnp.array(x))).item() == f(x.copy())
    return "\n".join(line for line in jitted.explain().splitlines() if ", because" in line)


def total(x):
    total = 0.0
    for v in x:
        total += v
    return total * len("total")


def test_a_function_may_mention_its_own_name():
    assert not check(total)


class Swallows:
    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        return kind is not None


@contextlib.contextmanager
def swallows():
    with contextlib.suppress(ValueError):
        yield


@contextlib.contextmanager
def cleans_up():
    try:
        yield
    finally:
        math.sqrt(1)


@pytest.mark.parametrize("manager", [lambda: contextlib.suppress(ValueError), Swallows, swallows])
def test_a_context_manager_may_swallow_an_error(manager):
    def f(x):
        s = last = 0.0
        for v in x:
            last = v
        with manager():
            for v in x:
                if v < 0:
                    raise ValueError
                s += v
            last = 0.0
        for v in x:
            with manager():
                if v < 0:
                    raise ValueError
                s += v
        return s + last

    assert "`with`" in check(f)


@pytest.mark.parametrize("manager", [wg.no_grad, lambda: np.errstate(all="ignore"), cleans_up])
def test_other_context_managers_stay_compiled(manager):
    def f(x):
        s = 0.0
        with manager():
            for v in x:
                with manager():
                    twice = 2 * v
                s += twice
        return s

    assert not check(f)


def squares_a_maximum(x):
    m = 50000
    for v in x:
        if v > m:
            m = v
    return m * m


def squares_inside_the_loop(x):
    m, s = 10**10, 0.0
    for v in x:
        m = max(m, v)
        scaled = m * 10
        s += scaled * scaled / 2
    return s


def squares_an_item(x):
    state = (max(50000, x[0]), 0)
    return state[0] * abs(state[1] + 50000)


def scales_in_steps(x):
    m = 40 if x[0] < 100 else x[0]
    m += 1
    return 2**m


def adds_bools(x):
    a = b = True
    if x[0] > 100:
        a, b = x[1] > 0, x[2] > 0
    return a + b


def keeps_a_long_integer(x):
    n = 2**53 + 1
    if x[0] > 100:
        n = n / 2
    return n % 2


def keeps_an_index(x):
    k = 0
    if x[0] > 100:
        k = math.inf
    return x[k]


def keeps_a_step_size(x):
    h, t, steps = 0.1, 0.0, 0
    if x[0] > 100:
        h = x[1]
    while t < 1:
        t += h
        steps += 1
    t = 0.0
    while t < 1:
        t += min(0.1, x[0])
        steps += 1
    return steps


def indexes_with_a_bool(x):
    k = 0
    if x[0] > 0:
        k = True
    return x[k].sum()


@pytest.mark.parametrize(
    ("f", "dtype"),
    [
        (squares_a_maximum, "int32"),
        (squares_inside_the_loop, "int64"),
        (squares_an_item, "int32"),
        (scales_in_steps, "int32"),
        (adds_bools, "float64"),
        (keeps_a_long_integer, "float64"),
        (indexes_with_a_bool, "float64"),
        (keeps_an_index, "float64"),
        (keeps_a_step_size, "float32"),
    ],
)
def test_a_branch_that_is_not_taken_changes_no_arithmetic(f, dtype):
    assert "type of a Python number" in check(f, X.astype(dtype))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_harmless_promotions_stay_compiled(dtype):
    def f(x):
        s, best = 0, 10**9
        for v in x:
            if v > 0:
                s += v
            if v < best + 1:
                best = v
        return s * 2 + best * 2

    assert not check(f, X.astype(dtype))


def test_rounding_does_not_stop_vmap():
    def f(rate):
        t, steps = 0.0, 0
        while t < 1:
            t += min(0.3, rate)
            steps += 1
        return steps

    assert wg.jit(wg.vmap(wg.autograph(f)))(wg.tensor([0.125, 2.0])).tolist() == [f(0.125), f(2.0)]


@pytest.mark.parametrize("convert", [int, math.floor])
def test_a_float_may_become_a_huge_integer(convert):
    def f(x):
        s = 0
        for v in x:
            s += convert(v) % 7
        return s

    check(f, np.array([3.0, 1e30, 4.0]))
    check(lambda x: convert(x[0]) % 7, np.array([1e30]))
    with pytest.raises(ValueError, match="NaN"):
        wg.jit(wg.autograph(f))(wnp.array([1.0, math.nan]))


def test_grids_and_complex_numbers_are_compiled():
    def f(x):
        s, z = 0.0, 0j
        for i, j, k in itertools.product(range(1, 6, 2), range(len(x)), range(2, 0, -1)):
            s = s / 2 + x[i] * j - k
        for i, j in itertools.product(range(int(x[0])), repeat=2):
            s = s / 2 + x[i] * j
        for i, j in np.ndindex(x.reshape(2, 3).shape):
            z = z / 2 + complex(x[j], i)
        for i, j in np.ndindex(3, 0):
            s += i + j
        return s + z

    assert not check(f)


def test_the_reason_quotes_what_needs_the_counter():
    def f(x):
        for i in range(len(x)):
            x = x + [1, 2][i % 2]
        return x[0]

    assert "for `[1, 2][i % 2]`" in check(f)
