"""Finding where a NaN came from.

A NaN has spare bits, which arithmetic passes on. Each new one gets the number of its origin written there, so that the
NaN which reaches a result is told from those which were masked on the way, element by element.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from wengert.core import debug_hooks
from wengert.core.devices import DeviceArray
from wengert.core.dtypes import is_half, is_inexact, real_of
from wengert.core.op import Cotangent, DeferredCotangent, MaskedCotangent, MultiOp, Op
from wengert.core.values import Tracer, Value, WrapperTracer
from wengert.debug.scopes import watched
from wengert.interpreters.batching import BatchTracer
from wengert.interpreters.control.call import Call
from wengert.ops.effects import repeatable
from wengert.tensors.frames import thread_state
from wengert.utils.source_info import SourceLocation

# The bits that float32 has too: those of a quiet NaN, a mark that it is ours, and the number.
_MARK, _NUMBER_BITS = 0b101101, 16
_QUIET = {4: (0x7FC00000, 0), 8: (0x7FF8000000000000, 29)}  # by size, with the shift of the rest


class Origin(NamedTuple):
    place: SourceLocation
    was_given: bool = False

    def __str__(self) -> str:
        story = "It was already in an argument of" if self.was_given else "It came from"
        return f"{story} {self.place.description}{self.place.quoted()}"


_origins: dict[Origin, int] = {}  # numbered from 1, and kept, as tensors outlive the block


def _number(origin: Origin) -> int:
    return _origins.setdefault(origin, len(_origins) + 1) % (1 << _NUMBER_BITS)


def _on_host(value: Cotangent) -> np.ndarray | None:
    """The floats beneath a value, if there are any yet."""
    while isinstance(value, MaskedCotangent | WrapperTracer | BatchTracer):
        value = value.batch if isinstance(value, BatchTracer) else value.value
    if isinstance(value, DeferredCotangent) or not is_inexact(value.dtype):
        return None
    if isinstance(value, DeviceArray) and not value.device._members:
        value = value.lower()
    return None if isinstance(value, Tracer) else np.asarray(value)


def _with_nans(value: Cotangent) -> np.ndarray | None:
    array = _on_host(value)
    return array if array is not None and np.isnan(array).any() else None


def _bits(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of the real numbers in the array, which they share if it is contiguous, and where the NaNs are."""
    reals = np.ravel(array).view(real_of(array.dtype))
    return reals.view(f"u{reals.itemsize}"), np.isnan(reals)


def _numbers(array: np.ndarray) -> np.ndarray:
    """For each NaN in it, the number of its origin or 0."""
    bits, is_nan = _bits(array)
    if is_half(array.dtype):
        return np.zeros(is_nan.sum(), int)
    spare = bits[is_nan] >> _QUIET[bits.itemsize][1]
    return np.where(spare >> _NUMBER_BITS & 0b111111 == _MARK, spare & 2**_NUMBER_BITS - 1, 0)


def _numbered(array: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    copy = np.array(array, order="C")
    (bits, is_nan), (quiet, shift) = _bits(copy), _QUIET[real_of(array.dtype).itemsize]
    bits[is_nan] = quiet | (numbers.astype(bits.dtype) | _MARK << _NUMBER_BITS) << shift
    return copy


class Detector(debug_hooks.DebugHook):
    def __init__(self) -> None:
        self.loose: dict[int, None] = {}  # the origins whose NaN the last op to see it has passed on
        self.unused: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()  # with NaN, by id
        # Half precision has no room for a number. These are the origins that went into any such array, the latest last.
        self.in_halves: list[int] = []

    def _origins_in(self, values: Sequence[Cotangent]) -> list[int]:
        found: dict[int, None] = {}
        for array in map(_with_nans, values):
            if array is not None:
                numbers = (
                    self.in_halves[-1:] or [0] if is_half(array.dtype) else dict.fromkeys(_numbers(array).tolist())
                )
                found |= dict.fromkeys(numbers)
        return list(found)

    def _marked(self, value: Value, op: str, args: Sequence[Cotangent], like: Value | None = None) -> Value:
        """With a number in every NaN. `like` is the same result, computed op by op."""
        if isinstance(value, Tracer) and not isinstance(value, DeviceArray):
            return value  # the ops beneath it have seen to that
        if (array := _with_nans(value)) is None or (numbers := _numbers(array)).all():
            return value
        place, given = debug_hooks.location_of(op), self._origins_in(args if like is None else [like, *args])
        number = next(filter(None, given), 0) or _number(Origin(place, bool(given) and not place.is_derivative))
        if is_half(array.dtype):
            self.in_halves = [*[other for other in self.in_halves if other != number], number]
            return value
        if like is not None and np.array_equal(_bits(array)[1], _bits(np.asarray(like))[1]):
            numbers = np.where(numbers, numbers, _numbers(np.asarray(like)))
        marked = _numbered(array, np.where(numbers, numbers, number))
        return value.device._upload(marked) if isinstance(value, DeviceArray) else marked

    def _follow(self, args: Sequence[Value], results: Sequence[Value]) -> None:
        is_users = debug_hooks.thread.location is None and thread_state.frame.mode.differentiator is None
        for x in args if self.unused else ():
            self.unused.pop(id(x), None)
        if is_users and any(is_inexact(y.dtype) for y in results):
            for number in self._origins_in(args) if self.loose else ():
                self.loose.pop(number, None)
            self.loose |= dict.fromkeys(filter(None, self._origins_in(results)))
            self.unused.update({id(y): y for y in results if isinstance(y, np.ndarray) and any(self._origins_in([y]))})

    def on_evaluate(self, op: Op | MultiOp, args: Sequence[Value], run: debug_hooks.Evaluation) -> Sequence[Value]:
        if isinstance(op, Op):
            results = run() if op.makes_view else [self._marked(run()[0], op.name, args)]
            self._follow(args, results)
            return results
        with repeatable() as rewind:
            results, again = run(), None
            if 0 in self._origins_in(results) or any(is_half(y.dtype) and self._origins_in([y]) for y in results):
                rewind()
                again = op.evaluate_op_by_op([np.asarray(x.lower() if isinstance(x, DeviceArray) else x) for x in args])
        results = [self._marked(y, op.name, args, again[n] if again else None) for n, y in enumerate(results)]
        self._follow(args, results[: op.visible] if isinstance(op, Call) else results)
        return results

    def on_differentiate(self, given: Sequence[Cotangent], run: debug_hooks.Derivation) -> Sequence[Cotangent]:
        def marked(part: Cotangent) -> Cotangent:
            if isinstance(part, MaskedCotangent):
                return MaskedCotangent(self._marked(part.value, "", given), part.mask)
            return part if isinstance(part, DeferredCotangent) else self._marked(part, "", given)

        return list(map(marked, run()))

    def on_result(self, value: Value) -> Value:
        if 0 in self._origins_in([value]):
            value = self._marked(value, debug_hooks.location_of("").public_function.strip("_") or "an op", [])
        return value

    def on_output(self, what: str, values: Sequence[Value]) -> None:
        if found := self._origins_in(values):
            self.loose.clear()
            self.unused.clear()
            raise self.alarm(what, found[0])

    def alarm(self, what: str, number: int) -> FloatingPointError:
        origins = {n: origin for origin, n in _origins.copy().items()}
        unknown = "It was in the data before detect_nans began, or infinite parts of a gradient have cancelled"
        lines = [f"detect_nans: a NaN has reached {what}. {origins.get(number, unknown)}"]
        if number in self.in_halves and len(self.in_halves) > 1:
            lines.append("A NaN in half precision does not carry its origin, so it may instead have come from")
            places = [origins[other].place for other in self.in_halves if other != number and other in origins]
            lines += [f"- {place.description}{place.quoted()}" for place in places]
        return FloatingPointError("\n".join(lines))


@contextmanager
def detect_nans() -> Iterator[None]:
    """Raise `FloatingPointError`, with the op and the line that made it, at the first NaN that reaches a result.

    Results are losses, gradients, what a compiled function returns or writes, what is read with `item` or `numpy`, and
    at the end of the block whatever else was computed. A NaN that `where` or indexing leaves behind is no alarm.

    >>> with wg.debug.detect_nans():
    ...     wg.log(wg.tensor(-1.0)).item()  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    FloatingPointError: detect_nans: a NaN has reached item(). It came from log at ...
    """
    with watched(detector := Detector(), "detect_nans"):
        yield
    detector.on_output("the end of the block", list(detector.unused.values()))
    if detector.loose:
        raise detector.alarm("the end of the block", next(iter(detector.loose)))
