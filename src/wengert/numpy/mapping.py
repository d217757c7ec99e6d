"""The two ways to apply a user's function to many arguments: one call under `vmap`, or a loop with stacked results."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from wengert.arrays import shaping
from wengert.core.dtypes import DType
from wengert.core.shapes import broadcasts_to
from wengert.numpy.arguments import as_array
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor
from wengert.transforms.vmap import vmap


def as_results(result: object) -> tuple[object, ...]:
    """Return the results of a user's function as a tuple. Any `result` but a tuple counts as a single result."""
    return result if isinstance(result, tuple) else (result,)


def map_batched(f: Callable[..., object], batches: Sequence[Tensor], caller: str) -> list[Tensor] | None:
    """Return the results of the pure function `f` over the first axis of `batches`, or None if it needs a loop."""

    def call(*args: Tensor) -> list[Tensor]:
        results = [as_array(result, caller).clone() for result in as_results(f(*args))]
        if any(capture.tracked_write is not None for capture in thread_state.frame.captures.values()):
            raise TypeError("the function writes to a tensor")  # A transform that raises discards its writes.
        return results

    try:
        return [as_array(result, caller) for result in vmap(call)(*batches)]
    except (TypeError, ValueError):  # `vmap` cannot batch `f`. If `f` itself is wrong, the loop will raise.
        return None


def stack_results(results: Sequence[Tensor | np.ndarray], dtype: DType, caller: str) -> Tensor:
    """Stack the results of a loop, converted to `dtype` and broadcast to the shape of the first."""
    shape = results[0].shape
    parts = []
    for result in results:
        if not broadcasts_to(result.shape, shape):
            raise ValueError(f"{caller}: the function returned shape {shape} and then {result.shape}; pad to one shape")
        part = as_array(result, caller, dtype)
        parts.append(part if part.shape == shape else shaping.broadcast_to(part, shape))
    return as_array(shaping.stack(parts), caller)
