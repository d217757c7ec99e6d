"""Learning rate schedules.

A schedule is a function from the number of steps taken so far to the learning rate. Pass one as an optimizer's `lr`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from wengert.arrays.creation import asarray
from wengert.arrays.elementwise import clip, cos, floor, where
from wengert.core.dtypes import float64
from wengert.core.shapes import as_positive_int
from wengert.tensors.operands import ArrayLike
from wengert.tensors.scalar_arguments import check_positive, check_real, is_constant_zero, require
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_list
from wengert.utils.habit_hooks import explains_arguments

Schedule = Callable[[ArrayLike], Tensor]


def _progress(step: ArrayLike, start: float, stop: float) -> Tensor:
    """Return how far `step` has come from `start` to `stop`, as a fraction in [0, 1]."""
    return clip((asarray(step, float64) - start) / (stop - start), 0, 1)


def linear_schedule(start: float, end: float, steps: int) -> Schedule:
    """Return a schedule that goes linearly from `start` to `end`, and then stays at `end`.

    Args:
        start: The learning rate at step 0.
        end: The final learning rate.
        steps: The step at which `end` is reached.

    >>> schedule = wg.optim.linear_schedule(1.0, 0.5, 2)
    >>> [schedule(step).item() for step in range(4)]
    [1.0, 0.75, 0.5, 0.5]
    """
    steps = as_positive_int(steps, "linear_schedule", "steps")
    start, end = check_real(start, "linear_schedule", "start"), check_real(end, "linear_schedule", "end")
    return lambda step: start + (end - start) * _progress(step, 0, steps)


@explains_arguments
def cosine_decay(peak: float, steps: int, *, warmup_steps: float = 0, end: float = 0.0) -> Schedule:
    """Return a schedule that rises linearly from 0 to `peak`, and then falls along half a cosine to `end`.

    Args:
        peak: The learning rate at the end of the warmup.
        steps: The step at which `end` is reached. It includes the warmup.
        warmup_steps: The length of the warmup, less than `steps`. With 0, the schedule starts at `peak`.
        end: The final learning rate.

    >>> schedule = wg.optim.cosine_decay(1.0, 6, warmup_steps=2)
    >>> [round(schedule(step).item(), 2) for step in range(8)]
    [0.0, 0.5, 1.0, 0.85, 0.5, 0.15, 0.0, 0.0]
    """
    peak, end = check_real(peak, "cosine_decay", "peak"), check_real(end, "cosine_decay", "end")
    warmup_steps = check_real(warmup_steps, "cosine_decay", "warmup_steps")
    steps = as_positive_int(steps, "cosine_decay", "steps")
    message = f"cosine_decay: warmup_steps must lie from 0 to below steps, {steps}"
    require((warmup_steps >= 0) & (warmup_steps < steps), message, warmup_steps)

    def schedule(step: ArrayLike) -> Tensor:
        rate = end + (peak - end) * (1 + cos(math.pi * _progress(step, warmup_steps, steps))) / 2
        if is_constant_zero(warmup_steps):
            return rate
        # Under `jit`, `warmup_steps` may be traced, and can then be 0 even here.
        return where(warmup_steps == 0, rate, rate * _progress(step, 0, warmup_steps))

    return schedule


@explains_arguments
def exponential_decay(start: float, steps: int, factor: float, *, staircase: bool = False) -> Schedule:
    """Return the schedule `start * factor ** (step / steps)`.

    Args:
        start: The learning rate at step 0.
        steps: The number of steps over which the learning rate is multiplied by `factor`.
        factor: A number above 0.
        staircase: Whether to round the exponent down, so that the learning rate changes only every `steps` steps.

    >>> schedule = wg.optim.exponential_decay(1.0, 2, 0.25, staircase=True)
    >>> [schedule(step).item() for step in range(5)]
    [1.0, 1.0, 0.25, 0.25, 0.0625]
    """
    steps = as_positive_int(steps, "exponential_decay", "steps")
    start = check_real(start, "exponential_decay", "start")
    factor = check_positive(factor, "exponential_decay", "factor")

    def schedule(step: ArrayLike) -> Tensor:
        exponent = asarray(step, float64) / steps
        return start * factor ** (floor(exponent) if staircase else exponent)

    return schedule


def piecewise_constant(boundaries: Sequence[int], values: Sequence[float]) -> Schedule:
    """Return a schedule that starts at `values[0]`, and changes to the next value at each boundary.

    Args:
        boundaries: Increasing step numbers. Step `boundaries[n]` is the first to use `values[n + 1]`.
        values: The learning rates, one more than there are boundaries.

    >>> schedule = wg.optim.piecewise_constant([1, 3], [1.0, 0.5, 0.25])
    >>> [schedule(step).item() for step in range(4)]
    [1.0, 0.5, 0.5, 0.25]
    """
    caller = "piecewise_constant"
    boundaries = [check_real(x, caller, "each boundary") for x in as_list(boundaries, caller, "boundaries")]
    values = [check_real(x, caller, "each value") for x in as_list(values, caller, "values")]
    if len(values) != len(boundaries) + 1:
        raise ValueError(f"{caller}: give one value more than the boundaries, not {values} for {boundaries}")
    for earlier, later in pairwise(boundaries):
        require(earlier < later, f"{caller}: give rising boundaries", boundaries)
    initial_rate = values[0]
    pieces = tuple(zip(boundaries, values[1:], strict=True))

    def schedule(step: ArrayLike) -> Tensor:
        rate = asarray(initial_rate, float64)
        for boundary, value in pieces:
            rate = where(asarray(step) >= boundary, value, rate)
        return rate

    return schedule
