"""The capacity of a size is at least each value that the size takes."""

import pytest

from wengert.compiler.capacities import Capacities
from wengert.compiler.kernels import Access, BindSize, Buffer
from wengert.core.dtypes import int64
from wengert.core.sizes.numbers import derive, from_symbol
from wengert.core.sizes.polynomials import Symbol


@pytest.mark.parametrize(
    ("size", "is_tight"),
    [
        (lambda n: 20 - n, True),
        (lambda n: derive(min, n, 3) * n, True),
        (lambda n: 2 - derive(min, n - 7, 2), False),
        (lambda n: derive(min, n - 7, 1) * derive(min, n - 8, 1), False),
    ],
)
def test_a_capacity_allows_for_negative_factors(size, is_tight):
    symbol = Symbol("n", 0, 10, is_bounded=True)
    capacities = Capacities([BindSize(symbol=symbol, capacity=10, value=Access(Buffer(int64, 1), 0, ()))])
    capacity, greatest = capacities.of(size(from_symbol(symbol))), max(map(size, range(11)))
    assert capacity == greatest if is_tight else capacity >= greatest
