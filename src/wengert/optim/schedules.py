"""Schedules: functions from the number of steps made so far to a learning rate. Pass one as an optimizer's `lr`."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from wengert.arrays.creation import asarray
from wengert.arrays.elementwise import clip, cos, floor, where
from wengert.core.dtypes import float64
from wengert.core.shapes import as_positive_int
from wengert.tensors.operands import ArrayLike
from wengert.tensors.scalar_arguments import above_zero, is_plain_zero, real, require
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_list

Schedule = Callable[[ArrayLike], Tensor]


def _progress(step: ArrayLike, start: float, stop: float) -> Tensor:
    return clip((asarray(step, float64) - start) / (stop - start), 0, 1)


def linear_schedule(start: float, end: float, steps: int) -> Schedule:
    """From `start` to `end` in `steps` steps, and then `end`."""
    steps = as_positive_int(steps, "linear_schedule", "steps")
    start, end = real(start, "linear_schedule", "start"), real(end, "linear_schedule", "end")
    return lambda step: start + (end - start) * _progress(step, 0, steps)


def cosine_decay(peak: float, steps: int, *, warmup_steps: float = 0, end: float = 0.0) -> Schedule:
    """Up from 0 to `peak` in `warmup_steps`, then down half a cosine to reach `end` after `steps` in all.

    >>> [round(wg.optim.cosine_decay(1.0, 6, warmup_steps=2)(n).item(), 2) for n in range(8)]
    [0.0, 0.5, 1.0, 0.85, 0.5, 0.15, 0.0, 0.0]
    """
    peak, end = real(peak, "cosine_decay", "peak"), real(end, "cosine_decay", "end")
    warmup_steps, steps = (
        real(warmup_steps, "cosine_decay", "warmup_steps"),
        as_positive_int(steps, "cosine_decay", "steps"),
    )
    demand = f"cosine_decay: warmup_steps must lie from 0 to below steps, {steps}"
    require((warmup_steps >= 0) & (warmup_steps < steps), demand, warmup_steps)

    def schedule(step: ArrayLike) -> Tensor:
        rate = end + (peak - end) * (1 + cos(math.pi * _progress(step, warmup_steps, steps))) / 2
        if is_plain_zero(warmup_steps):
            return rate
        return where(warmup_steps == 0, rate, rate * _progress(step, 0, warmup_steps))

    return schedule


def exponential_decay(start: float, steps: int, factor: float, *, staircase: bool = False) -> Schedule:
    """`start * factor ** (step / steps)`. With `staircase` the exponent is rounded down."""
    steps = as_positive_int(steps, "exponential_decay", "steps")
    start, factor = real(start, "exponential_decay", "start"), above_zero(factor, "exponential_decay", "factor")

    def schedule(step: ArrayLike) -> Tensor:
        exponent = asarray(step, float64) / steps
        return start * factor ** (floor(exponent) if staircase else exponent)

    return schedule


def piecewise_constant(boundaries: Sequence[int], values: Sequence[float]) -> Schedule:
    """`values[0]`, and from each step in `boundaries` on the next value."""
    caller = "piecewise_constant"
    boundaries = [real(x, caller, "each boundary") for x in as_list(boundaries, caller, "boundaries")]
    values = [real(x, caller, "each value") for x in as_list(values, caller, "values")]
    if len(values) != len(boundaries) + 1:
        raise ValueError(f"{caller}: give one value more than the boundaries, not {values} for {boundaries}")
    for earlier, later in pairwise(boundaries):
        require(earlier < later, f"{caller}: give rising boundaries", boundaries)
    first, pieces = values[0], tuple(zip(boundaries, values[1:], strict=True))

    def schedule(step: ArrayLike) -> Tensor:
        rate = asarray(first, float64)
        for boundary, value in pieces:
            rate = where(asarray(step) >= boundary, value, rate)
        return rate

    return schedule
