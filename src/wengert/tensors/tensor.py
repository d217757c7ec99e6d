"""The `Tensor` class with its operators, and the fast path of eager elementwise ops.

The mixins in `methods/` supply the methods that can be written without naming `Tensor`.

A tensor's `_tag` names the frame that it belongs to. If that is the running frame's `direct_tag`, an op may use
`_value` without calling `frame.read`. `_follows_numpy` is true for the tensors of `wengert.numpy`, which promote dtypes
as NumPy does. A *leaf* is a tensor that the user made require grad, as opposed to a result computed from one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Self, TypeVar, cast

import numpy as np

from wengert.core import debug_hooks, dtypes
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import CPU, Device, as_device, device_of
from wengert.core.dtypes import DType, constant, is_inexact, nonzero_constant
from wengert.core.op import bind
from wengert.core.shapes import Ints, as_int
from wengert.core.values import Value
from wengert.interpreters.recording import GradTracer, detached
from wengert.ops import contraction, elementwise as ew, pointwise
from wengert.ops.indexing import selection
from wengert.ops.pointwise import Elementwise
from wengert.ops.transfer import ShardedArray, move
from wengert.ops.views import ViewOp
from wengert.tensors import conversion_checks, operands, reading
from wengert.tensors.cell import FrameTag
from wengert.tensors.dtype_views import CastView
from wengert.tensors.frames import thread_state
from wengert.tensors.methods.conversions import ConversionMethods
from wengert.tensors.methods.copies import CopyMethods
from wengert.tensors.methods.elementwise import ElementwiseMethods
from wengert.tensors.methods.reductions import ReductionMethods
from wengert.tensors.methods.views import ViewMethods
from wengert.tensors.methods.writes import WriteMethods
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.placement import common_device, is_host_scalar, other_device_error, place
from wengert.utils.habit_hooks import explains_arguments, explains_foreign_attributes
from wengert.utils.import_hooks import when_imported
from wengert.utils.interrupts import import_uninterrupted

Axes = Ints | None
SelfT = TypeVar("SelfT", bound="Tensor")
NOT_IMPLEMENTED = cast("Tensor", NotImplemented)

_allocate = object.__new__


@cache
def _binary_function(op: Elementwise, is_operator: bool) -> Callable[[object, object], Tensor]:
    """Return the function that applies `op` to two operands. It serves as `__add__` and the like without a wrapper.

    Small eager programs spend most of their time here and in `unary`. Both therefore handle operands that need no
    promotion with as few Python calls as possible, and leave all other operands to `_apply_promoted`.
    """

    def apply(a: object, b: object) -> Tensor:
        frame = thread_state.frame
        x = y = None
        if type(a) is Tensor or (
            isinstance(a, Tensor) and a._weak_dtype is None and not (is_operator and a._follows_numpy)
        ):
            x = a._value if a._tag is frame.direct_tag else frame.read(a)
        if type(b) is Tensor or (
            isinstance(b, Tensor) and b._weak_dtype is None and not (is_operator and b._follows_numpy)
        ):
            y = b._value if b._tag is frame.direct_tag else frame.read(b)
            if (type(a) is float or type(a) is int) and y.dtype.kind == "f":
                x = nonzero_constant(a, y.dtype) if a else constant(a, y.dtype)
        elif x is not None and (type(b) is float or type(b) is int) and x.dtype.kind == "f":
            y = nonzero_constant(b, x.dtype) if b else constant(b, x.dtype)
        if x is None or y is None or (dtype := x.dtype) is not y.dtype or dtype not in op.fast_path_dtypes:
            return _deciding_operand(a, b)._infix(op, a, b) if is_operator else _apply_promoted(op, (a, b))
        value: Value | None = None
        scope_device = frame.device  # The device of an enclosing `wg.device` block.
        if scope_device is None:
            tracked = x if type(x) is GradTracer else y
            if type(tracked) is not GradTracer:
                value = op.evaluate_if_small(x, y)
            # The op has a derivative rule for both arguments, so the level that builds the graph can record it
            # directly.
            elif op.differentiable_arity == 2 and not tracked.level.closed:
                value = tracked.level.apply_elementwise(op, x, y, only_if_small=True)
        if value is None:
            if scope_device is not None or device_of(x) is not device_of(y):
                common_device(op.name, (a, b))  # This raises if the devices do not match.
            try:
                value = bind(op, (x, y))
            except ValueError:
                value = operands.promote_and_apply(op, (a, b))  # This checks more, and so raises a clearer error.
        result = _allocate(Tensor)
        result._value, result._tag, result._grad, result._views = value, frame.tag, None, None
        return result

    return apply


def _deciding_operand(a: object, b: object) -> Tensor:
    """Return the tensor whose class decides how an operator promotes. One from `wengert.numpy` has precedence."""
    if isinstance(a, Tensor) and (a._follows_numpy or not (isinstance(b, Tensor) and b._follows_numpy)):
        return a
    return cast("Tensor", b)


def _is_from_other_library(x: object) -> bool:
    """Return whether an operator should defer to `x`, such as a sparse matrix, whose `__radd__` etc. may apply."""
    return type(x).__module__ != "builtins" and not operands.is_array_like(x)


def _operator(op: Elementwise) -> Callable[[Tensor, ArrayLike], Tensor]:
    return _binary_function(op, True)


def _reflected(op: Elementwise) -> Callable[[Tensor, ArrayLike], Tensor]:
    apply = _binary_function(op, True)
    return lambda self, other: apply(other, self)


def _augmented(op: Elementwise) -> Callable[[SelfT, ArrayLike], SelfT]:
    return lambda self, other: self._in_place(op, other)


@explains_foreign_attributes
class Tensor(
    ViewMethods["Tensor"],
    WriteMethods["Tensor"],
    ReductionMethods["Tensor"],
    ElementwiseMethods["Tensor"],
    CopyMethods["Tensor"],
    ConversionMethods,
):
    """An array that can be differentiated. Create one with `wg.tensor`, `wg.asarray`, `wg.zeros` and the like.

    Operators, broadcasting and indexing follow NumPy.

    >>> x = wg.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.], dtype=float32)

    Basic slices, reshapes and transposes are views, through which a write reaches the base. In-place writes never
    corrupt a gradient: the backward pass uses the old values.

    >>> y = wg.zeros(3)
    >>> tail = y[1:]
    >>> tail += 1
    >>> y
    Tensor([0., 1., 1.], dtype=float32)
    """

    __slots__ = ()
    __hash__ = object.__hash__

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("Tensor is not called directly; use wg.tensor(data)")

    def _new_like(self, value: Value, tag: FrameTag) -> Tensor:
        return Tensor._new(value, tag)

    def _wrap(self, value: Value) -> Tensor:
        return wrap(value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: a tensor without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: ArrayLike) -> bool:
        return bool(binary(ew.equal, self, item).any())

    def __repr__(self) -> str:
        return reading.format_repr(self, "Tensor")

    # Devices

    @property
    def device(self) -> Device:
        """The device that stores the values."""
        frame = thread_state.frame
        device = device_of(frame.read_with_history(self))
        # Inside a trace, both traced values and constants will be wherever the program runs.
        if device is None or (device is CPU and frame.mode.is_tracing):
            return frame.mode.device or CPU
        return device

    @property
    def shards(self) -> list[Tensor]:
        """The parts that `pmap` has left on its devices, detached. Any other tensor has itself as its only shard."""
        frame = thread_state.frame
        value = detached(frame.read_with_history(self))
        parts = value.shards if isinstance(value, ShardedArray) else [value]
        return [Tensor._new(part, frame.tag) for part in parts]

    @explains_arguments
    def to(self, device: Device | str, /) -> Tensor:
        """Return this tensor if it is on `device`, and otherwise a copy there through which gradients flow back.

        Args:
            device: One of `wg.devices()`, or its name. To change the dtype, use `astype`.

        >>> x = wg.ones(2)
        >>> x.to("cpu") is x
        True
        """
        frame = thread_state.frame
        source = device_of(frame.read_with_history(self))
        target = as_device(device, "to")
        if source is None and target is not (frame.mode.device or CPU):
            raise other_device_error("to", target)
        if source in (None, target):
            return self
        new_tensor = self._new_like if self._follows_numpy else Tensor._new
        return new_tensor(move(to_value(self, "to"), target), frame.tag)

    def to_device(self, device: Device | str, /, *, stream: None = None) -> Tensor:
        """The name of `to` in the Array API standard."""
        return self.to(device)

    # Copies

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle holds the values, `requires_grad` and `.grad`, but no history."""
        conversion_checks.check_outside_transforms(self, "pickle")
        return _unpickled, (self.numpy(), thread_state.frame.is_leaf(self), self.grad)

    def __copy__(self) -> Tensor:
        """A copy of a leaf is a new leaf. A copy of any other tensor keeps its history, as `clone` does."""
        frame = thread_state.frame
        if not frame.is_leaf(self):
            # `_new_proxy` keeps the class. `positive` is an identity op, which gives the copy its own graph node.
            return self._new_proxy(ew.positive(frame.read(self)), frame.tag)
        copy = self._new_proxy(frame.recorder.unwrap(frame.read(self)), frame.tag).requires_grad_()
        copy.grad = self.grad
        return copy

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.__copy__()

    # Indexing

    def _view(self, op: ViewOp) -> Tensor:
        return cast("Tensor", thread_state.frame.view(self, op, Tensor))

    def __getitem__(self, index: object) -> Tensor:
        selected = selection(self.shape, operands.to_index(index))
        if selected.is_basic and selected.shape:
            return self._view(selected)
        if (shared := reading.shared_values(self)) is None:
            return self._wrap(selected.get(to_value(self, "index")))
        # A normal read would copy all of the memory that another library shares. So select first, and copy the result.
        value = selected.get(shared)
        return self._wrap(value.copy() if isinstance(value, np.ndarray) else value)

    # Operators

    __add__ = _operator(ew.add)
    __radd__ = _reflected(ew.add)
    __iadd__ = _augmented(ew.add)
    __sub__ = _operator(ew.subtract)
    __rsub__ = _reflected(ew.subtract)
    __isub__ = _augmented(ew.subtract)
    __mul__ = _operator(ew.multiply)
    __rmul__ = _reflected(ew.multiply)
    __imul__ = _augmented(ew.multiply)
    __truediv__ = _operator(ew.divide)
    __rtruediv__ = _reflected(ew.divide)
    __itruediv__ = _augmented(ew.divide)
    __floordiv__ = _operator(ew.floor_divide)
    __rfloordiv__ = _reflected(ew.floor_divide)
    __ifloordiv__ = _augmented(ew.floor_divide)
    __mod__ = _operator(ew.remainder)
    __rmod__ = _reflected(ew.remainder)
    __imod__ = _augmented(ew.remainder)
    __pow__ = _operator(ew.pow)
    __rpow__ = _reflected(ew.pow)
    __ipow__ = _augmented(ew.pow)
    __and__ = _operator(ew.bitwise_and)
    __rand__ = _reflected(ew.bitwise_and)
    __iand__ = _augmented(ew.bitwise_and)
    __or__ = _operator(ew.bitwise_or)
    __ror__ = _reflected(ew.bitwise_or)
    __ior__ = _augmented(ew.bitwise_or)
    __xor__ = _operator(ew.bitwise_xor)
    __rxor__ = _reflected(ew.bitwise_xor)
    __ixor__ = _augmented(ew.bitwise_xor)
    __lshift__ = _operator(ew.bitwise_left_shift)
    __rlshift__ = _reflected(ew.bitwise_left_shift)
    __ilshift__ = _augmented(ew.bitwise_left_shift)
    __rshift__ = _operator(ew.bitwise_right_shift)
    __rrshift__ = _reflected(ew.bitwise_right_shift)
    __irshift__ = _augmented(ew.bitwise_right_shift)
    __lt__ = _operator(ew.less)
    __le__ = _operator(ew.less_equal)
    __gt__ = _operator(ew.greater)
    __ge__ = _operator(ew.greater_equal)

    # In every array library, `==` returns an array instead of the bool that `object` promises.
    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return _binary_function(ew.equal, True)(self, other) if operands.is_array_like(other) else NOT_IMPLEMENTED

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return _binary_function(ew.not_equal, True)(self, other) if operands.is_array_like(other) else NOT_IMPLEMENTED

    def __matmul__(self, other: ArrayLike) -> Tensor:
        if type(other) is not Tensor and _is_from_other_library(other):
            return NOT_IMPLEMENTED
        return _deciding_operand(self, other)._product(self, other)

    def __rmatmul__(self, other: ArrayLike) -> Tensor:
        return self._product(other, self)

    def __imatmul__(self, other: ArrayLike) -> Self:
        return self._write_result("in-place matmul", self @ other, thread_state.frame.mode.recording)

    def __divmod__(self, other: ArrayLike) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: ArrayLike) -> tuple[Tensor, Tensor]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __neg__(self) -> Tensor:
        return self._unary(ew.negative)

    def __pos__(self) -> Tensor:
        return self._unary(ew.positive)

    def __abs__(self) -> Tensor:
        return self._unary(ew.abs_)

    def __invert__(self) -> Tensor:
        return self._unary(ew.bitwise_invert)

    def __round__(self, ndigits: int = 0) -> Tensor:
        ndigits = as_int(ndigits, "round", "ndigits")
        if abs(ndigits) > 308:  # A larger power of ten overflows float64.
            raise ValueError(f"round: ndigits must lie from -308 to 308, not {ndigits}")
        if not ndigits:
            return self._unary(ew.round)
        if not is_inexact(self.dtype):
            unit: int = 10 ** max(-ndigits, 0)
            quotient, remainder = divmod(self, unit)
            is_odd_tie = (remainder == unit - remainder) & (quotient % 2 == 1)
            return (quotient + ((remainder > unit - remainder) | is_odd_tie)) * unit
        wide = self.astype(dtypes.accumulation_dtype(self.dtype))
        scale = 10.0 ** abs(ndigits)  # A negative power of ten would not be exact.
        scaled = wide * scale if ndigits > 0 else wide / scale
        whole = scaled._unary(ew.round)
        # A number that overflows when it is scaled has no digits to round.
        choices = abs(scaled) < np.inf, whole / scale if ndigits > 0 else whole * scale, wide
        rounded = pointwise.where(*[to_value(x, "round") for x in choices])
        return self._new_like(pointwise.cast(rounded, self._value.dtype), thread_state.frame.tag)

    @staticmethod
    def _binary(op: Elementwise, a: object, b: object) -> Tensor:
        return _binary_function(op, False)(a, b)

    def _in_place(self, op: Elementwise, other: ArrayLike) -> Self:
        return self._write_result(f"in-place {op.name}", binary(op, self, other), thread_state.frame.mode.recording)

    def _unary(self, op: Elementwise) -> Tensor:
        return unary(op, self)

    def _binary_method(self, op: Elementwise, other: ArrayLike) -> Tensor:
        is_numpy_operator = _deciding_operand(self, other)._follows_numpy and operands.is_array_like(other)
        return _binary_function(op, is_numpy_operator)(self, other)

    def _product(self, a: object, b: object) -> Tensor:
        """Return `a @ b`. This tensor is one of `a` and `b`."""
        return wrap(operands.matrix_product(contraction.matmul, "matmul", a, b))

    def _infix(self, op: Elementwise, a: object, b: object) -> Tensor:
        """Apply an operator whose operands need promotion. This tensor is one of `a` and `b`."""
        if _is_from_other_library(a) or _is_from_other_library(b):
            return NOT_IMPLEMENTED
        return _apply_promoted(op, (a, b))


class WeakScalar(Tensor):
    """A scalar computed from Python numbers alone. It keeps 64 bits, and takes the dtype of the other operand."""

    __slots__ = ("_weak_dtype",)

    _weak_dtype: DType

    @classmethod
    def from_value(cls, value: Value, tag: FrameTag, default_float: DType) -> Self:
        """Return a weak scalar with a 64-bit `value`. If it is a float, its `.dtype` is `default_float`."""
        number = cls._new(value, tag)
        number._weak_dtype = dtypes.promote_weak(None, value.dtype, dtypes.real_of(default_float))
        return number

    @classmethod
    def from_op(cls, op: Elementwise, numbers: Sequence[object]) -> Self:
        """Return `op` of Python numbers or weak scalars, computed in 64 bits."""
        default_float = dtypes.real_of(operands.result_dtype(op.name, numbers, inexact=True))
        return cls.from_value(
            operands.promote_and_apply(op, numbers, in_64_bits=True), thread_state.frame.tag, default_float
        )

    @property
    def dtype(self) -> DType:
        return self._weak_dtype

    def _new_like(self, value: Value, tag: FrameTag) -> Tensor:
        """An array of weak scalars, such as a batch of them, is an ordinary tensor."""
        return Tensor._new(pointwise.cast(value, self._weak_dtype), tag) if value.shape else self._new_proxy(value, tag)

    def _new_proxy(self, value: Value, tag: FrameTag) -> Self:
        return self.from_value(value, tag, self._weak_dtype)

    def _view(self, op: ViewOp) -> Tensor:
        view = cast("WeakScalar", thread_state.frame.view(self, op, WeakScalar))
        view._weak_dtype = dtypes.promote_weak(None, view._value.dtype, dtypes.real_of(self._weak_dtype))
        return Tensor._view(view, CastView(view._weak_dtype)) if view.shape else view


def wrap(value: Value) -> Tensor:
    """Return a new tensor that holds the result of a library function."""
    frame = thread_state.frame
    if frame.device is not None and device_of(value) is CPU and not is_host_scalar(value):
        value = place(value)
    return Tensor._new(debug_hooks.on_result(value) if active_hooks else value, frame.tag)


def as_tensor(x: object, caller: str) -> Tensor:
    """Return `x` itself if it is a tensor, and otherwise a new tensor with its values."""
    return x if isinstance(x, Tensor) else wrap(to_value(x, caller))


# Pickles name this function and its module, so neither may be renamed or moved.
def _unpickled(values: np.ndarray, is_leaf: bool, grad: Tensor | None) -> Tensor:
    tensor = as_tensor(values, "pickle").requires_grad_(is_leaf)
    tensor.grad = grad
    return tensor


def _apply_promoted(op: Elementwise, args: Sequence[object]) -> Tensor:
    """Apply `op` to operands of any kind. A float that is computed from Python numbers alone stays a weak scalar."""
    # This applies only to ops that keep their operands' dtype and accept floats (kind "f"; integers are "i").
    if op.result_dtype is None and "f" in op.input_kinds and all(map(operands.is_weak, args)):
        is_float = "i" not in op.input_kinds or is_inexact(operands.result_dtype(op.name, args))
        if is_float and op is not ew.nextafter:  # The result of `nextafter` depends on the precision.
            return WeakScalar.from_op(op, args)
    return wrap(operands.promote_and_apply(op, args))


def unary(op: Elementwise, a: object) -> Tensor:
    """Apply an elementwise op to a tensor, NumPy array, list or number."""
    if (
        not (type(a) is Tensor or (isinstance(a, Tensor) and a._weak_dtype is None))
        or a._value.dtype not in op.fast_path_dtypes
    ):
        return _apply_promoted(op, (a,))
    frame = thread_state.frame
    x = a._value if a._tag is frame.direct_tag else frame.read(a)
    value: Value | None = None
    if frame.device is not None:
        common_device(op.name, (a,))
    elif type(x) is not GradTracer:
        value = op.evaluate_if_small(x, None)
    elif op.differentiable_arity == 1 and not x.level.closed:
        value = x.level.apply_elementwise(op, x, None, only_if_small=True)
    result = _allocate(Tensor)
    result._value = bind(op, (x,)) if value is None else value
    result._tag, result._grad, result._views = frame.tag, None, None
    return result


def binary(op: Elementwise, a: object, b: object) -> Tensor:
    """Apply an elementwise op to two tensors, NumPy arrays, lists or numbers."""
    return _binary_function(op, False)(a, b)


when_imported("einops", lambda: import_uninterrupted("wengert.einops_backend"))
