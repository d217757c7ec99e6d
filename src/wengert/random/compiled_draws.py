"""Decorators that compile eager draws. A sampler has the form `draw(key, shape, *rest)`.

Each element of a draw depends only on the key, on its flat index, and on its element of each tensor in `rest`. So on
the CPU one program for flat draws of any length serves every shape.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

import numpy as np

from wengert.core.devices import CPU
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import is_symbolic
from wengert.core.values import NUMPY_TYPES, Value
from wengert.ops.broadcasting import broadcast
from wengert.ops.shaping import reshape
from wengert.tensors.frames import thread_state
from wengert.tensors.placement import common_device
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.jit.compiled import library_jit
from wengert.transforms.jit.direct import DirectJit

F = TypeVar("F", bound=Callable[..., Tensor])

# A draw of at least this many elements is compiled. Compiled code and NumPy round functions such as `log` differently,
# so changing this number would change the samples that a seed gives.
_MIN_COMPILED_SIZE = 1 << 16
_MAX_EAGER_DRAWS = 50  # A program that makes only a few small draws need not wait for the compiler to load.


def _for_all_shapes(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return `draw` compiled for the CPU."""

    def draw_flat(static: Sequence[Hashable], key: Tensor, empty: Tensor, *tensors: Tensor) -> Tensor:
        """`static` is `rest`, with None for each of the `tensors`. `empty` has shape `(length of the draw, 0)`."""
        remaining = iter(tensors)
        return draw(key, empty.shape[:1], *[next(remaining) if x is None else x for x in static])

    compiled = DirectJit(draw_flat, "draw")

    def draw_compiled(key: Tensor, shape: Shape, *rest: object) -> Tensor:
        read = thread_state.frame.read
        static = tuple([None if isinstance(x, Tensor) else x for x in rest])
        parameters = [_flatten_parameter(read(x), shape) for x in rest if isinstance(x, Tensor)]
        (flat,) = compiled((static,), read(key), np.empty((math.prod(shape), 0)), *parameters)
        return wrap(reshape(flat, shape + flat.shape[1:]))

    return draw_compiled


def _flatten_parameter(x: Value, shape: Shape) -> Value:
    """Return a parameter of a distribution as a scalar, or as a vector with an element for each sample."""
    return reshape(x, ()) if x.size == 1 else reshape(broadcast(x, shape), (math.prod(shape),))


def _is_traced(shape: Shape) -> bool:
    """Return whether the ops of a draw become part of an enclosing program, or must not be compiled at all."""
    return thread_state.frame.mode.inlining or is_symbolic(shape)


def compiled_if_large(draw: F) -> F:
    """Decorate `draw(key, shape, dtype, *rest)` so that it is compiled for large shapes and on accelerators."""
    on_cpu = _for_all_shapes(draw)
    on_accelerator = library_jit(draw, "draw", (1, 2))

    @functools.wraps(draw)
    def dispatch(key: Tensor, shape: Shape, *rest: object) -> Tensor:
        if _is_traced(shape):
            return draw(key, shape, *rest)
        if common_device("random", (key, *rest)) not in (None, CPU):
            return on_accelerator(key, shape, *rest)
        return (on_cpu if math.prod(shape) >= _MIN_COMPILED_SIZE else draw)(key, shape, *rest)

    return cast("F", dispatch)


def compiled_if_frequent(draw: F) -> F:
    """Decorate `draw` so that it is compiled on the CPU, for all shapes, once it has been called often.

    `draw` must be free of rounding error, so that a key gives the same numbers before and after the switch.
    """
    on_cpu = _for_all_shapes(draw)
    calls = itertools.count(1)

    @functools.wraps(draw)
    def dispatch(key: Tensor, shape: Shape, *rest: object) -> Tensor:
        if _is_traced(shape) or thread_state.frame.device is not None or key.ndim > 1:
            return draw(key, shape, *rest)
        # A batched or differentiated call stays eager, because it would need a separate compiled program.
        is_plain = all(type(x._value) in NUMPY_TYPES for x in (key, *rest) if isinstance(x, Tensor))
        return (on_cpu if is_plain and next(calls) > _MAX_EAGER_DRAWS else draw)(key, shape, *rest)

    return cast("F", dispatch)
