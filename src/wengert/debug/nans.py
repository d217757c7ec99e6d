"""`detect_nans`, which finds the op that produced a NaN.

Raising at the first NaN would give false alarms, because `where(x > 0, log(x), 0)` computes NaNs and discards them. So
an error is raised only when a NaN reaches a result, and that NaN then has to be traced back. A NaN has unused payload
bits, which arithmetic copies from operand to result. Each new NaN is *tagged*: the id of its *origin*, the op and
source line that produced it, is written into its payload. An id of 0 means that a NaN has no tag.

The work is done by a *debug hook*, an object that is called around each op and derivative rule, and for each value that
is handed to the user.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from wengert.core import debug_hooks
from wengert.core.cotangent_types import Cotangent, DeferredCotangent, MaskedCotangent
from wengert.core.devices import DeviceArray
from wengert.core.dtypes import is_half, is_inexact, real_of
from wengert.core.op import MultiOp, Op
from wengert.core.values import Tracer, Value, WrapperTracer
from wengert.debug.hook_scope import install_hook
from wengert.interpreters.batching import BatchTracer
from wengert.interpreters.control.call import Call
from wengert.ops.effects import replayable_effects
from wengert.tensors.frames import thread_state
from wengert.utils.source_info import SourceLocation

# A tag is a fixed signature of 6 bits and then an id of 16 bits. That fills the payload of a quiet float32 NaN. In
# float64 the tag goes in the highest bits of the payload, which survive a conversion to float32.
_SIGNATURE = 0b101101
_SIGNATURE_MASK = 0b111111
_ID_BITS = 16
_QUIET_NAN = {4: 0x7FC00000, 8: 0x7FF8000000000000}  # keyed by the size of the float in bytes
_TAG_SHIFT = {4: 0, 8: 29}  # float64 has 29 more fraction bits than float32


class NanOrigin(NamedTuple):
    """The op at which a NaN was first seen. The op either produced the NaN, or got it untagged in an argument."""

    location: SourceLocation
    was_in_argument: bool = False

    def __str__(self) -> str:
        opening = "It was already in an argument of" if self.was_in_argument else "It came from"
        return f"{opening} {self.location.description}{self.location.message_suffix()}"


# The ids start at 1. They are never reset, because tagged tensors outlive a `detect_nans` block.
_origin_ids: dict[NanOrigin, int] = {}


def _id_of(origin: NanOrigin) -> int:
    return _origin_ids.setdefault(origin, len(_origin_ids) + 1) % (1 << _ID_BITS)


def _to_host(value: Cotangent) -> np.ndarray | None:
    """Return the floats inside `value` as a NumPy array, or None if it has no concrete floats that can be read."""
    while isinstance(value, MaskedCotangent | WrapperTracer | BatchTracer):
        value = value.batch if isinstance(value, BatchTracer) else value.value
    if isinstance(value, DeferredCotangent) or not is_inexact(value.dtype):
        return None
    if isinstance(value, DeviceArray) and not value.device._members:  # An array on several devices is not checked.
        value = value.lower()
    return None if isinstance(value, Tracer) else np.asarray(value)


def _to_host_if_nan(value: Cotangent) -> np.ndarray | None:
    array = _to_host(value)
    return array if array is not None and np.isnan(array).any() else None


def _real_parts(array: np.ndarray) -> np.ndarray:
    """Return `array` as a vector of real numbers, two for each complex number. It is a view of a contiguous array."""
    return np.ravel(array).view(real_of(array.dtype))


def _read_tags(array: np.ndarray) -> np.ndarray:
    """Return the origin id of each NaN in `array`."""
    reals = _real_parts(array)
    is_nan = np.isnan(reals)
    if is_half(array.dtype):
        return np.zeros(is_nan.sum(), int)
    tags = reals.view(f"u{reals.itemsize}")[is_nan] >> _TAG_SHIFT[reals.itemsize]
    has_signature = (tags >> _ID_BITS) & _SIGNATURE_MASK == _SIGNATURE
    return np.where(has_signature, tags & (2**_ID_BITS - 1), 0)


def _with_tags(array: np.ndarray, origin_ids: np.ndarray) -> np.ndarray:
    """Return a copy of `array` in which each NaN is tagged with its entry of `origin_ids`."""
    copy = np.array(array, order="C")
    reals = _real_parts(copy)
    bits = reals.view(f"u{reals.itemsize}")
    tags = origin_ids.astype(bits.dtype) | (_SIGNATURE << _ID_BITS)
    bits[np.isnan(reals)] = _QUIET_NAN[reals.itemsize] | (tags << _TAG_SHIFT[reals.itemsize])
    return copy


def _have_same_nans(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(np.isnan(_real_parts(a)), np.isnan(_real_parts(b)))


class NanDetector(debug_hooks.DebugHook):
    """Tags each new NaN, and raises when a NaN reaches a result.

    A NaN that is computed but never read is reported at the end of the block, unless an op such as `where` has
    discarded it. `undiscarded_ids` and `unused_arrays` keep track of the unread NaNs.

    Attributes:
        undiscarded_ids: An ordered set of the origins whose NaN has not been discarded: the last op that had the NaN
            in an operand also had it in its result.
        unused_arrays: The live arrays with a NaN that no op has used as an operand yet, keyed by their `id`.
        half_precision_ids: The origins of all NaNs in half-precision arrays, the most recent last. Such a NaN has no
            room for a tag, so it is attributed to the most recent origin.
    """

    detects_nans = True

    def __init__(self) -> None:
        self.undiscarded_ids: dict[int, None] = {}
        self.unused_arrays: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self.half_precision_ids: list[int] = []

    def _origin_ids_in(self, values: Sequence[Cotangent]) -> list[int]:
        """Return the distinct origin ids of the NaNs in `values`, including 0 if a NaN has no tag."""
        ids: dict[int, None] = {}
        for array in map(_to_host_if_nan, values):
            if array is None:
                continue
            if is_half(array.dtype):
                ids[self.half_precision_ids[-1] if self.half_precision_ids else 0] = None
            else:
                ids |= dict.fromkeys(_read_tags(array).tolist())
        return list(ids)

    def _tag(self, value: Value, op_name: str, args: Sequence[Cotangent], op_by_op: Value | None = None) -> Value:
        """Return `value`, a result of an op on `args`, with every NaN tagged.

        If the op is a compiled program, `op_by_op` is the same result from running the program one op at a time.
        """
        if isinstance(value, Tracer) and not isinstance(value, DeviceArray):
            return value  # The hook has already seen the ops on the arrays inside the tracer.
        array = _to_host_if_nan(value)
        if array is None:
            return value
        ids = _read_tags(array)
        if ids.all():
            return value

        # Not all ops preserve payloads. So an untagged NaN takes an operand's tag if there is one.
        operand_ids = self._origin_ids_in(args if op_by_op is None else [op_by_op, *args])
        new_id = next(filter(None, operand_ids), 0)
        if not new_id:
            location = debug_hooks.location_of(op_name)
            new_id = _id_of(NanOrigin(location, was_in_argument=bool(operand_ids) and not location.is_derivative))
        if is_half(array.dtype):
            self.half_precision_ids = [*[other for other in self.half_precision_ids if other != new_id], new_id]
            return value
        if op_by_op is not None and _have_same_nans(array, np.asarray(op_by_op)):
            ids = np.where(ids, ids, _read_tags(np.asarray(op_by_op)))
        tagged = _with_tags(array, np.where(ids, ids, new_id))
        return value.device._upload(tagged) if isinstance(value, DeviceArray) else tagged

    def _track_unread(self, args: Sequence[Value], results: Sequence[Value]) -> None:
        """Update `undiscarded_ids` and `unused_arrays` after an op."""
        if self.unused_arrays:
            for x in args:
                self.unused_arrays.pop(id(x), None)
        # Ops that are replayed or differentiated may leave NaNs in intermediate values that the user never sees.
        is_called_by_user = debug_hooks.thread.location is None and thread_state.frame.mode.differentiator is None
        if not is_called_by_user or not any(is_inexact(y.dtype) for y in results):
            return
        if self.undiscarded_ids:
            for origin_id in self._origin_ids_in(args):
                self.undiscarded_ids.pop(origin_id, None)
        self.undiscarded_ids |= dict.fromkeys(filter(None, self._origin_ids_in(results)))
        for y in results:
            if isinstance(y, np.ndarray) and any(self._origin_ids_in([y])):
                self.unused_arrays[id(y)] = y

    def on_evaluate(
        self, op: debug_hooks.NamedOp, args: Sequence[Value], run: debug_hooks.Evaluation
    ) -> Sequence[Value]:
        # A `MultiOp` has several results. Compiled calls and loops are such ops.
        if not isinstance(op, MultiOp):
            # A view is left alone, because tagging makes a copy.
            results = run() if isinstance(op, Op) and op.makes_view else [self._tag(run()[0], op.name, args)]
            self._track_unread(args, results)
            return results
        # Compiled code does not tag its NaNs. If it produces any, run it again op by op, without repeating its effects.
        op_by_op = None
        with replayable_effects() as rewind:
            results = run()
            has_untagged_nan = 0 in self._origin_ids_in(results)
            if has_untagged_nan or any(is_half(y.dtype) and self._origin_ids_in([y]) for y in results):
                rewind()
                host_args = [np.asarray(x.lower() if isinstance(x, DeviceArray) else x) for x in args]
                op_by_op = op.evaluate_op_by_op(host_args)
        results = [self._tag(y, op.name, args, op_by_op[n] if op_by_op else None) for n, y in enumerate(results)]
        # A compiled call's later results are residuals for the backward pass, which the user never sees.
        self._track_unread(args, results[: op.num_visible] if isinstance(op, Call) else results)
        return results

    def on_differentiate(self, incoming: Sequence[Cotangent], run: debug_hooks.Derivation) -> Sequence[Cotangent]:
        def tag(derivative: Cotangent) -> Cotangent:
            if isinstance(derivative, MaskedCotangent):
                return MaskedCotangent(self._tag(derivative.value, "", incoming), derivative.mask)
            return derivative if isinstance(derivative, DeferredCotangent) else self._tag(derivative, "", incoming)

        return list(map(tag, run()))

    def on_result(self, value: Value) -> Value:
        """Tag the result of a public array function, which may have used NumPy directly and so bypassed the ops."""
        if 0 in self._origin_ids_in([value]):
            function = debug_hooks.location_of("").public_function.strip("_")
            value = self._tag(value, function or "an op", [])
        return value

    def on_output(self, what: str, values: Sequence[Value]) -> None:
        """Raise if a NaN is handed to the user. `what` names the destination, such as "item()"."""
        origin_ids = self._origin_ids_in(values)
        if origin_ids:
            # If the user catches this error, the end of the block must not report the same NaN again.
            self.undiscarded_ids.clear()
            self.unused_arrays.clear()
            raise self._nan_error(what, origin_ids[0])

    def check_unread(self) -> None:
        """Raise if a NaN was computed that has been neither discarded nor reported."""
        self.on_output("the end of the block", list(self.unused_arrays.values()))
        if self.undiscarded_ids:
            raise self._nan_error("the end of the block", next(iter(self.undiscarded_ids)))

    def _nan_error(self, destination: str, origin_id: int) -> FloatingPointError:
        origins = {n: origin for origin, n in _origin_ids.copy().items()}  # Other threads may be adding origins.
        unknown = "It was in the data before detect_nans began, or infinite parts of a gradient have canceled"
        lines = [f"detect_nans: a NaN has reached {destination}. {origins.get(origin_id, unknown)}"]
        if origin_id in self.half_precision_ids and len(self.half_precision_ids) > 1:
            lines.append("A NaN in half precision does not carry its origin, so it may instead have come from")
            locations = [origins[n].location for n in self.half_precision_ids if n != origin_id and n in origins]
            lines += [f"- {location.description}{location.message_suffix()}" for location in locations]
        return FloatingPointError("\n".join(lines))


@contextmanager
def detect_nans() -> Iterator[None]:
    """Raise `FloatingPointError` when a NaN reaches a result in the block, and name the op and line that produced it.

    Results are losses, gradients, whatever a jitted function returns or writes, and values that are read with `item` or
    `numpy`. Any other NaN is reported at the end of the block, unless `where` or indexing has discarded it. Put the
    block around the outermost transform. It applies only to the current thread.

    >>> with wg.debug.detect_nans():
    ...     wg.log(wg.tensor(-1.0)).item()  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    FloatingPointError: detect_nans: a NaN has reached item(). It came from log at ...
    """
    detector = NanDetector()
    with install_hook(detector, "detect_nans"):
        yield
    detector.check_unread()
