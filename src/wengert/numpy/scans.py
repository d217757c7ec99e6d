"""Reductions and running reductions along the first axis, for any function of two arrays.

An associative function takes a logarithmic number of vectorized steps. Any other function runs in a compiled loop.
"""

from __future__ import annotations

from collections.abc import Callable

from wengert.arrays.elementwise import where
from wengert.arrays.shaping import concat
from wengert.tensors.tensor import Tensor
from wengert.transforms.control import scan

Combine = Callable[[Tensor, Tensor], Tensor]


def reduce_pairwise(combine: Combine, x: Tensor) -> Tensor:
    """Reduce a non-empty `x` with an associative and commutative function, by halving it until one row is left."""
    while len(x) > 1:
        half = len(x) // 2
        x = concat([combine(x[:half], x[half : 2 * half]), x[2 * half :]])
    return x[0].clone()


def scan_by_doubling(combine: Combine, x: Tensor, segments: Tensor | None = None) -> Tensor:
    """Return the running reduction of `x` with an associative function, by the method of Hillis and Steele.

    After each step, a row has been combined with twice as many earlier rows. `segments` gives each row a sorted label,
    and the reduction starts afresh where the label changes.
    """
    distance = 1
    while distance < len(x):
        combined = combine(x[:-distance], x[distance:])
        if segments is not None:
            is_same_segment = segments[:-distance] == segments[distance:]
            combined = where(is_same_segment.reshape(-1, *[1] * (x.ndim - 1)), combined, x[distance:])
        x = concat([x[:distance], combined])
        distance *= 2
    return x.clone()


def scan_in_order(combine: Combine, x: Tensor) -> Tensor:
    """Return the running reduction of `x`, one row after another."""
    if len(x) < 2:
        return x.clone()

    def step(total: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        total = combine(total, row)
        return total, total

    return concat([x[:1], scan(step, x[0].clone(), x[1:])[1]])
