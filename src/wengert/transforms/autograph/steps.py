"""Describes the iterable of a `for` loop by a counter, which a staged loop can carry.

This works for a range, an array, and `enumerate`, `zip` or `reversed` of those.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import cast

import numpy as np

from wengert.core import dtypes
from wengert.core.sizes.numbers import Size, provably_at_most, resolve
from wengert.ops.gathering import raise_if_any
from wengert.tensors.frames import thread_state
from wengert.tensors.number import TracedNumber, as_traced_number
from wengert.tensors.numpy_tensor import NumPyTensor
from wengert.tensors.operands import to_value
from wengert.tensors.tensor import Tensor
from wengert.transforms.autograph.attempts import CALLER, is_traced
from wengert.transforms.autograph.branches import Condition, select, truth
from wengert.transforms.autograph.promotions import as_index
from wengert.transforms.jit.autograph_state import current_state


class _ArrayCopy(NumPyTensor):
    """A tensor copy of a NumPy array, for a traced index. It is read-only, as a write would not reach the array."""

    __slots__ = ()
    _is_read_only = True


def take(x: object, index: object) -> object:
    """Return `x[index]`, even if `x` is a NumPy array and the index is traced."""
    parts = index if isinstance(index, tuple) else (index,)
    bounds = [y for part in parts for y in ((part.start, part.stop) if isinstance(part, slice) else (part,))]
    if is_numeric_array(x) and any(map(is_traced, bounds)):
        x = _ArrayCopy._new(_constant_for(cast("np.ndarray", x)), thread_state.frame.tag)
    return cast("Tensor", x)[index]


def _constant_for(array: np.ndarray) -> np.ndarray:
    """Return a copy of `array`. The copy is reused while `array` is unchanged, so the program has just one constant."""
    copies = current_state().array_copies
    old = copies.get(id(array))
    if old is None or (old.shape, old.dtype, old.tobytes()) != (array.shape, array.dtype, array.tobytes()):
        copies[id(array)] = array.copy()
    return copies[id(array)]


def is_numeric_array(x: object) -> bool:
    return type(x) is np.ndarray and x.dtype in dtypes.ALL


def _as_traced_if_symbolic(x: int) -> int:
    """Turn a symbolic size into a traced number, because comparing the symbolic size would add a guard."""
    return cast("int", as_traced_number(x)) if isinstance(resolve(x), Size) else resolve(x)


@dataclass(frozen=True)
class Steps:
    """The items `item(counter)` for each counter in `range(start, stop, stride)`. The integers may be traced."""

    start: int
    stop: int
    stride: int
    item: Callable[[int], object] = lambda counter: counter

    def __iter__(self) -> Iterator[object]:
        return map(self.item, range(self.start, self.stop, self.stride))

    @property
    def static_count(self) -> int | None:
        bounds = list(map(resolve, (self.start, self.stop, self.stride)))
        return len(range(*bounds)) if all(type(x) is int for x in bounds) else None

    @property
    def count(self) -> int:
        if (count := self.static_count) is not None:
            return count
        span = self.stop - self.start if self._is_unit() else -((self.start - self.stop) // self.stride)
        return span if isinstance(span, int) and provably_at_most(0, span) else _larger(span, 0)

    def _is_unit(self) -> bool:
        return type(self.stride) is int and self.stride == 1

    def has_next(self) -> Condition:
        start, stop = self.start, self.stop
        if type(self.stride) is not int:
            return truth((_as_traced_if_symbolic(stop) - start) * select(truth(self.stride > 0), 1, -1) > 0)
        low, high = (start, stop) if self.stride > 0 else (stop, start)
        if isinstance(low, int) and isinstance(high, int) and provably_at_most(low + 1, high):
            return True
        return truth(_as_traced_if_symbolic(low) < _as_traced_if_symbolic(high))

    def counter_at(self, position: int) -> int:
        offset = position if self._is_unit() else position * self.stride
        return offset if type(self.start) is int and not self.start else self.start + offset

    def position_of(self, counter: int) -> int:
        offset = counter if type(self.start) is int and not self.start else counter - self.start
        return offset if self._is_unit() else offset // self.stride

    def skip(self, count: int) -> Steps:
        return replace(self, start=self.counter_at(count))


def _larger(a: int, b: int) -> int:
    return select(truth(_as_traced_if_symbolic(a) > b), a, b)


def _smaller(a: int, b: int) -> int:
    if isinstance(a, int) and isinstance(b, int) and (provably_at_most(a, b) or provably_at_most(b, a)):
        return a if provably_at_most(a, b) else b
    return select(truth(_as_traced_if_symbolic(a) < b), a, b)


def as_steps(x: object) -> Steps | None:
    if isinstance(x, Steps):
        return x
    if type(x) is range and max(abs(x.start), abs(x.stop), abs(x.step)) < 2**62:
        return Steps(x.start, x.stop, x.step)
    if (isinstance(x, Tensor) or is_numeric_array(x)) and (shape := cast("Tensor", x).shape):
        return Steps(0, shape[0], 1, lambda counter: take(x, counter))
    return None


def _as_integer(x: object) -> int:
    if isinstance(x, Tensor) and is_traced(x):
        as_index(x)._check_is_index()
        return cast("int", x if isinstance(x, TracedNumber) else as_traced_number(cast("int", x)))
    return x if isinstance(x, Size) else operator.index(cast("int", x))


def _range(*args: object) -> Iterable[object]:
    bounds = list(map(_as_integer, args))
    if not 1 <= len(bounds) <= 3 or all(type(x) is int for x in bounds):
        return range(*bounds)
    start, stop, stride = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    stride = _as_traced_if_symbolic(stride)
    raise_if_any(to_value(stride == 0, CALLER), ValueError, "range() arg 3 must not be zero")
    return Steps(start, stop, stride)


def _enumerate(iterable: Iterable[object], start: int = 0) -> Iterable[object]:
    if (steps := as_steps(iterable)) is None:
        return enumerate(iterable, start)
    numbers = Steps(_as_integer(start), 0, 1)
    return replace(steps, item=lambda counter: (numbers.counter_at(steps.position_of(counter)), steps.item(counter)))


def _zip(*iterables: Iterable[object], strict: bool = False) -> Iterable[object]:
    parts = list(filter(None, map(as_steps, iterables)))
    counts = [x.count for x in parts] if len(parts) == len(iterables) else []
    if not counts or (strict and any(count != counts[0] for count in counts[1:])):
        return zip(*iterables, strict=strict)
    return Steps(0, reduce(_smaller, counts), 1, lambda position: tuple(x.item(x.counter_at(position)) for x in parts))


def _reversed(sequence: Sequence[object]) -> Iterable[object]:
    if type(sequence) is range or (steps := as_steps(sequence)) is None:
        return sequence[::-1] if type(sequence) is range else reversed(sequence)
    return Steps(steps.counter_at(steps.count - 1), steps.start - steps.stride, -steps.stride, steps.item)


def _grid(parts: Sequence[Steps]) -> Steps:
    """Return the steps of nested loops over `parts`, as one loop over tuples."""
    counts = [x.count for x in parts]

    def item(position: int) -> tuple[object, ...]:
        items = []
        for part, count in zip(parts[:0:-1], counts[:0:-1], strict=True):
            items.append(part.item(part.counter_at(position % count)))
            position = position // count
        return parts[0].item(parts[0].counter_at(position)), *reversed(items)

    return Steps(0, reduce(operator.mul, counts), 1, item)


def _product(*iterables: Iterable[object], repeat: int = 1) -> Iterable[object]:
    """`product` reads all items beforehand, so it is staged only over ranges, which the loop cannot change."""
    parts = [x for x in map(as_steps, iterables) if x is not None and x.item is Steps.item]
    if not parts or len(parts) < len(iterables) or repeat < 1:
        return itertools.product(*map(as_python_iterable, iterables), repeat=repeat)
    return _grid(parts * repeat)


def _ndindex(*shape: int) -> Iterable[object]:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    if not sizes or not all(isinstance(n, int) and type(n) is not bool and provably_at_most(0, n) for n in sizes):
        return np.ndindex(*shape)
    return _grid([Steps(0, n, 1) for n in sizes])


ITERABLE_FUNCTIONS: dict[type, Callable[..., Iterable[object]]] = {
    range: _range,
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    itertools.product: _product,
    np.ndindex: _ndindex,
}


def as_python_iterable(x: Iterable[object]) -> Iterable[object]:
    """Convert `Steps` to an ordinary range or iterator, for a function that does not know `Steps`."""
    if not isinstance(x, Steps):
        return x
    return range(x.start, x.stop, x.stride) if x.item is Steps.item else iter(x)
