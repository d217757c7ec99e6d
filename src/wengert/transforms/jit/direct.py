"""Compiles a library function once for all sizes of its arguments, and calls it with less overhead than `jit` has.

Eager code that treats all elements alike, such as an optimizer or a random draw, flattens its arrays and calls such a
function on each. The function must read nothing but its arguments, so a call needs no guards on Python's state.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, partial

import numpy as np

from wengert.core import debug_hooks
from wengert.core.devices import CPU
from wengert.core.dtypes import DType
from wengert.core.op import highest_level
from wengert.core.shapes import Shape
from wengert.core.values import Value
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.staged_call import MIN_DYNAMIC_SIZE
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.tensor import wrap
from wengert.transforms.jit.arguments import CallArguments
from wengert.transforms.jit.dynamic import SymbolicSizes
from wengert.transforms.jit.entry import CacheEntry
from wengert.transforms.jit.tracing import JitOptions, SymbolicTraceError, trace_function

# A cached `Call` holds only a small table of commands, so many can be kept. An optimizer needs one per parameter size.
_MAX_CALLS = 8192

ArgumentTypes = tuple[tuple[Shape, DType], ...]


class DirectJit:
    """The function `f(*static, *tensors)`, compiled for the CPU with symbolic sizes. Profiles show it as `label`.

    `f` returns new tensors, or writes to its arguments. It must not read a tensor's value in Python.

    Attributes:
        call_for: Takes `static` and the types of the tensors, and returns the call of the compiled program.
    """

    def __init__(self, f: Callable[..., object], label: str) -> None:
        self._f = f
        self._label = label
        self._traces: dict[Hashable, list[CacheEntry]] = {}  # By the arguments, without the sizes that are symbolic.
        self.call_for = lru_cache(_MAX_CALLS)(self._find_call)

    def __call__(self, static: tuple[Hashable, ...], *values: Value) -> list[Value]:
        """Return the values of the results. Enclosing transforms and debug hooks see the call as an op."""
        call = self.call_for(static, tuple([(x.shape, x.dtype) for x in values]))
        is_plain = not debug_hooks.active_hooks and highest_level(values) is None
        return call.launch(CPU, values) if is_plain else call(*values)

    def _find_call(self, static: tuple[Hashable, ...], types: ArgumentTypes) -> Call:
        shapes = [shape for shape, _ in types]
        family = static, *[(dtype, *[min(size, MIN_DYNAMIC_SIZE) for size in shape]) for shape, dtype in types]
        traces = self._traces.setdefault(family, [])
        for entry in traces:
            if call := entry.call if entry.dynamic is None else entry.dynamic.bind(shapes):
                break
        else:
            traces.append(entry := self._trace(static, types))
            call = entry.call
        assert isinstance(call, Call)
        return call

    def _trace(self, static: tuple[Hashable, ...], types: ArgumentTypes) -> CacheEntry:
        shapes = [shape for shape, _ in types]
        all_axes = {(position, axis) for position, shape in enumerate(shapes) for axis in range(len(shape))}
        options = JitOptions(self._label, True, (), False, SymbolicSizes.create(shapes, all_axes, ()))
        caller_frame = thread_state.frame
        try:
            thread_state.frame = Frame()  # The trace serves every caller, so it must not inherit `no_grad` or a tape.
            examples = tuple(wrap(np.broadcast_to(np.zeros((), dtype), shape)) for shape, dtype in types)
            with debug_hooks.phase("tracing"):
                return trace_function("jit", partial(self._f, *static), CallArguments(examples, {}, {}), (), options)
        except SymbolicTraceError as error:
            raise (error.__cause__ or error) from None
        finally:
            thread_state.frame = caller_frame
