"""Symbolic sizes compute what Python's ints compute, and their guards hold only where the trace is right."""

import itertools
import math
import operator
import random

import pytest

from wengert.core.sizes.numbers import UndecidedSizeError, bounds, exact_quotient, from_symbol, provably_at_most
from wengert.core.sizes.polynomials import Symbol, SymbolValues
from wengert.core.sizes.ranges import slice_positions
from wengert.core.sizes.scope import SizeScope
from wengert.core.sizes.substitution import evaluate_sizes, size_evaluator

GRID = list(itertools.product([2, 3, 4, 5, 7, 8, 12, 25], repeat=2))


def random_expression(rng, depth=3):
    """Return a function of two integers, made of the operators that shapes use."""
    if not depth or rng.random() < 0.15:
        constant = rng.randrange(-3, 9)
        return rng.choice([lambda m, n: m, lambda m, n: n, lambda m, n: m, lambda m, n: constant])
    a, b, divisor = random_expression(rng, depth - 1), random_expression(rng, depth - 1), rng.choice([-2, 2, 3, 4, 6])
    op = rng.choice([operator.add, operator.sub, operator.sub, operator.mul, operator.floordiv, operator.mod])
    if op in (operator.floordiv, operator.mod):
        return rng.choice([lambda m, n: op(a(m, n), divisor)] * 3 + [lambda m, n: op(a(m, n), n)])
    return lambda m, n: op(a(m, n), b(m, n))


def test_values_and_bounds_agree_with_python():
    rng, symbols = random.Random(0), [Symbol("m", 2), Symbol("n", 2)]
    for _ in range(400):
        f = random_expression(rng)
        size = f(*map(from_symbol, symbols))
        (low, high), evaluate = bounds(size), size_evaluator((1, (size,)))
        for point in GRID:
            values = SymbolValues(zip(symbols, point, strict=True))
            assert low <= evaluate_sizes(size, values) == f(*point) <= high
            assert evaluate(values) == (1, (f(*point),))


def trace(f, *examples):
    """Call `f` on symbols. Return a function from other values to the traced result, or to None if a guard fails."""
    scope = SizeScope()
    symbols = [scope.new_symbol(example, 2) for example in examples]
    with scope.opened():
        result = f(*map(from_symbol, symbols))
        result, guards = type(result)(map(scope.abstract, result)), scope.guards_at(0)

    def replay(*point):
        values = SymbolValues(zip(symbols, point, strict=True))
        return None if guards.first_failure(values) else evaluate_sizes(result, values)

    return replay


def test_a_trace_is_right_wherever_its_guards_hold():
    rng, reused = random.Random(1), 0
    for _ in range(400):
        a, b, c, d = (random_expression(rng, 2) for _ in range(4))
        compare = rng.choice([operator.eq, operator.eq, operator.lt, operator.ge])

        def f(m, n, a=a, b=b, c=c, d=d, compare=compare):
            return [c(m, n) if compare(a(m, n), b(m, n)) else d(m, n), max(a(m, n), d(m, n)), m, n]

        example = rng.choice([point for point in GRID if compare(a(*point), b(*point))] or GRID)
        replay = trace(f, *example)
        assert replay(*example) == f(*example)
        for point in GRID:
            assert replay(*point) in (None, f(*point))
            reused += replay(*point) is not None
    assert reused > 100 * len(GRID)


def test_slices_take_the_positions_that_python_takes():
    for start, stop, step in itertools.product([None, -9, -2, 0, 3], [None, -4, -1, 2, 30], [1, 2, -1, -3]):

        def ends(size, start=start, stop=stop, step=step):
            part = slice_positions(start, stop, step, size)
            return [part.start, part.stop]

        replay = trace(ends, 8)
        for size in range(2, 40):
            if (found := replay(size)) is not None:
                wanted = range(size)[start:stop:step]
                assert len(wanted) < 2 or range(*found, step) == wanted
                assert len(wanted) != 1 or found[0] == wanted[0]
        assert replay(8) is not None


def test_floats_of_sizes_are_computed_again_for_each_call():
    f = lambda m, n: [m / n, n**-0.5, math.ceil(m / 3), round(0.8 * n), -1.0 * (m - m)]
    replay = trace(f, 4, 9)
    assert [repr(replay(*point)) for point in GRID] == [repr(f(*point)) for point in GRID]


def test_what_can_be_proved_about_abstract_sizes():
    m, n = from_symbol(Symbol("m", 2)), from_symbol(Symbol("n", 2))
    assert (m + 1) * (m - 1) == m * m - 1
    assert (m * n) // (4 * m) == n // 4
    assert (n // 2) // 3 == n // 6
    assert exact_quotient(6 * m * n + 2 * m, 2 * m) == 3 * n + 1
    assert exact_quotient(m * n + 1, m) is None
    assert all(itertools.starmap(provably_at_most, [(m, m * n), (2 * (n // 2), n), (2 * (n // 4), n // 2), (n % 5, 4)]))
    assert not any(itertools.starmap(provably_at_most, [(m, n), (n, 2 * (n // 2)), (3, n)]))
    with pytest.raises(UndecidedSizeError, match="m"):
        range(m)
