"""Reductions and running reductions along the first axis, for any function of two arrays.

An associative function takes a logarithmic number of vectorized steps. Any other function runs in a compiled loop.
"""

from __future__ import annotations

from collections.abc import Callable

from wengert.arrays.elementwise import where
from wengert.arrays.shaping import concat, stack
from wengert.tensors.tensor import Tensor
from wengert.transforms.control import scan

Combine = Callable[[Tensor, Tensor], Tensor]


def reduce_pairwise(combine: Combine, x: Tensor) -> Tensor:
    """Reduce a non-empty `x` with an associative and commutative function, by halving it until one row is left."""
    while len(x) > 1:
        half = len(x) // 2
        x = concat([combine(x[:half], x[half : 2 * half]), x[2 * half :]])
    return x[0].clone()


def associative_scan(combine: Combine, x: Tensor, segments: Tensor | None = None) -> Tensor:
    """Return the running reduction of `x` with an associative function, by the method of Brent and Kung.

    A scan of the combined pairs gives the odd rows, and one more step gives the even rows, so the work is linear.
    `segments` gives each row a sorted label, and the reduction starts afresh where the label changes.
    """
    if len(x) < 2:
        return x.clone()

    def combine_with_next(totals: Tensor, start: int) -> Tensor:
        """Combine each `totals[i]`, a reduction that ends at row `start + 2 * i` of `x`, with the next row."""
        following = x[start + 1 :: 2]
        combined = combine(totals[: len(following)], following)
        if segments is None:
            return combined
        is_same_segment = segments[start:-1:2] == segments[start + 1 :: 2]
        return where(is_same_segment.reshape(-1, *[1] * (x.ndim - 1)), combined, following)

    odd = associative_scan(combine, combine_with_next(x[::2], 0), None if segments is None else segments[1::2])
    even = concat([x[:1], combine_with_next(odd, 1)])
    interleaved = stack([even[: len(odd)], odd], 1).reshape(2 * len(odd), *x.shape[1:])
    return concat([interleaved, even[-1:]]) if len(x) % 2 else interleaved


def scan_in_order(combine: Combine, x: Tensor) -> Tensor:
    """Return the running reduction of `x`, one row after another."""
    if x.shape[0] < 2:
        return x.clone()

    def step(total: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        total = combine(total, row)
        return total, total

    return concat([x[:1], scan(step, x[0].clone(), x[1:])[1]])
