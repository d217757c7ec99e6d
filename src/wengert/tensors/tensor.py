"""The tensor, with its operators and methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Self, cast

import numpy as np

from wengert.core import debug_hooks, dlpack, dtypes
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import CPU, Device, as_device, device_of, in_use
from wengert.core.dtypes import DType, DTypeLike, as_dtype, constant, is_inexact
from wengert.core.op import bind, no_fp_warnings
from wengert.core.shapes import Ints, Shape, as_int, broadcasts_to, resolve_reshape
from wengert.core.tree import Tree
from wengert.core.values import NUMPY_TYPES, Tracer, Value
from wengert.interpreters.recording import GradTracer, Node, detached
from wengert.ops import contraction, elementwise as ew, extrema, pointwise, reductions, shaping
from wengert.ops.broadcasting import broadcast
from wengert.ops.indexing import Masking, selection
from wengert.ops.pointwise import Elementwise
from wengert.ops.transfer import Sharded, move
from wengert.tensors import conversion_checks, history, interop, operands, reading
from wengert.tensors.cell import Cell, FrameTag, ReshapeView, TransposeView, ViewOp
from wengert.tensors.dtype_views import CastView, ImaginaryPart, RealPart
from wengert.tensors.frames import thread_state
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.placement import common_device, elsewhere, is_host_scalar, placed
from wengert.tensors.scalar_arguments import one_number
from wengert.utils.source_info import api_boundary

Axes = Ints | None


class Tensor(Cell):
    """An array that can be differentiated. Make one with `wg.tensor`, `wg.asarray`, `wg.zeros` and the like.

    It is a mutable cell that holds an immutable value: history keeps the old value when the tensor is changed.

    >>> x = wg.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.], dtype=float32)
    """

    __slots__ = ()
    __hash__ = object.__hash__

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("Tensor is not called directly; use wg.tensor(data)")

    def _like(self, value: Value, home: FrameTag) -> Tensor:
        return Tensor._new(value, home)

    def _claim(self, value: Value) -> Value:
        """The value that a transform starts from. Only the random stream has a reason to give another."""
        return value

    # What it is

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._value.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements, as one of NumPy's dtypes."""
        return self._value.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._value.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._value.size

    @property
    def device(self) -> Device:
        """Where the values are kept."""
        frame = thread_state.frame
        own = device_of(frame.read_with_history(self)) if in_use else CPU
        is_anywhere = own is None or (own is CPU and frame.mode.is_tracing)  # as a constant of a program is
        return (frame.mode.device if is_anywhere else own) or CPU

    @property
    def shards(self) -> list[Tensor]:
        """The parts that `pmap` has left on its devices, detached. Any other tensor is its own one shard."""
        value = detached(thread_state.frame.read_with_history(self))
        parts = value.parts if isinstance(value, Sharded) else [value]
        return [Tensor._new(part, thread_state.frame.tag) for part in parts]

    def to(self, device: Device | str, /) -> Tensor:
        """This tensor if it is on `device`, and else a copy there, through which gradients come back."""
        target, frame = as_device(device, "to"), thread_state.frame
        if (source := device_of(frame.read_with_history(self))) is None and target is not (frame.mode.device or CPU):
            raise elsewhere("to", target)
        return self if source in (None, target) else Tensor._new(move(to_value(self, "to"), target), frame.tag)

    def to_device(self, device: Device | str, /, *, stream: None = None) -> Tensor:
        """`to`, by its name in the Array API standard."""
        return self.to(device)

    @property
    def real(self) -> Tensor:
        """A view of the real part."""
        return self._view(RealPart() if self.dtype.kind == "c" else ReshapeView(self.shape))

    @real.setter
    def real(self, value: ArrayLike) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Tensor:
        """A view of the imaginary part."""
        return self._view(ImaginaryPart())

    @imag.setter
    def imag(self, value: ArrayLike) -> None:
        self.imag[...] = value

    def conj(self) -> Tensor:
        """`wg.conj` of this tensor."""
        return wrap(ew.positive(pointwise.conj(to_value(self, "conj"))))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: a tensor without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, item: ArrayLike) -> bool:
        return bool(binary(ew.equal, self, item).any())

    def __repr__(self) -> str:
        return reading.show(self, "Tensor")

    # Reading its values

    def numpy(self) -> np.ndarray:
        """The values as a read-only NumPy array, without history. Later writes to the tensor do not change it."""
        return reading.to_numpy(self)

    def item(self) -> float:
        """The only element as a Python number, without history."""
        return reading.only_element(self, "item")

    def tolist(self) -> Tree:
        """The values as nested lists of Python numbers."""
        return self.numpy().tolist()

    def block_until_ready(self) -> Self:
        """Wait until the values are computed, which on the CPU they are at once. Call it when timing."""
        if in_use:
            reading.wait_for(self)
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        conversion_checks.check_conversion(self, "np.asarray")
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __bool__(self) -> bool:
        return reading.truth(self)

    def __int__(self) -> int:
        return int(reading.only_element(self, "int"))

    def __float__(self) -> float:
        conversion_checks.check_number_conversion(self, float)
        return float(reading.only_element(self, "float"))

    def __complex__(self) -> complex:
        conversion_checks.check_number_conversion(self, complex)
        return complex(reading.only_element(self, "complex"))

    def __floor__(self) -> int:
        return math.floor(reading.only_element(self, "math.floor"))

    def __ceil__(self) -> int:
        return math.ceil(reading.only_element(self, "math.ceil"))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.shape:
            raise TypeError(f"only an integer tensor without axes is an index, not {self.dtype} of shape {self.shape}")
        return int(self)

    def __format__(self, spec: str) -> str:
        return reading.formatted(self, spec)

    # Protocols of NumPy, the Array API standard and Python

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> object:
        return interop.dispatch(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def __array_function__(
        self, function: Callable[..., object], types: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        return interop.dispatch(function, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        return interop.namespace(api_version)

    def __dlpack__(
        self,
        /,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if stream is not None:
            raise ValueError(f"DLPack: memory on the CPU has no stream, so stream must be None, not {stream!r}")
        return dlpack.to_capsule(interop.shareable(self, copy), max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle holds the values, whether they require grad, and `.grad`; not history."""
        conversion_checks.check_outside_transforms(self, "pickle")
        return _unpickled, (self.numpy(), thread_state.frame.is_leaf(self), self.grad)

    def __copy__(self) -> Tensor:
        """A copy of a leaf is a new leaf. That of another tensor keeps its history, as `clone` does."""
        frame = thread_state.frame
        if not frame.is_leaf(self):
            return self._proxy(ew.positive(frame.read(self)), frame.tag)
        copy = self._proxy(frame.recorder.unwrap(frame.read(self)), frame.tag).requires_grad_()
        copy.grad = self.grad
        return copy

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.__copy__()

    # History

    @property
    def requires_grad(self) -> bool:
        """Whether what is computed from this tensor has history."""
        frame = thread_state.frame
        return frame.recorder.node_of(frame.resolve(self)._value) is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Make this tensor a leaf that requires grad, or stop it being one. A view stops sharing its base's values."""
        if requires_grad and not is_inexact(self.dtype):
            raise TypeError(f"requires_grad: only floats have gradients, not {self.dtype}; pass dtype=wg.float32")
        thread_state.frame.set_requires_grad(self, bool(requires_grad))
        return self

    @property
    def grad_fn(self) -> Node | None:
        """The op that computed this tensor, if it has history."""
        node = thread_state.frame.node_of(self)
        return node if node and node.parents else None

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients from `backward` since it was last set to None."""
        return cast("Tensor | None", thread_state.frame.grad_of(self))

    @grad.setter
    def grad(self, grad: ArrayLike | None) -> None:
        frame = thread_state.frame
        value = None if grad is None else move(history.seed_for(self, grad, "grad"), device_of(self._value))
        frame.set_grad(self, None if value is None else self._like(value, frame.tag))

    @api_boundary
    def backward(
        self, gradient: ArrayLike | None = None, retain_graph: bool = False, create_graph: bool = False
    ) -> None:
        """Add this tensor's gradient to the `.grad` of every leaf that it was computed from.

        Args:
            gradient: The cotangent, of this tensor's shape. A tensor of one element needs none.
            retain_graph: Keep the values that the pass used, so that another can follow.
            create_graph: Give the gradients history, so that they can be differentiated. It implies `retain_graph`.
        """
        history.backward(self, gradient, retain_graph, create_graph)

    def retain_grad(self) -> None:
        """Have `backward` fill the `.grad` of this computed tensor, as it does for leaves."""
        history.retain_grad(self)

    def register_hook(self, hook: Callable[[Tensor], ArrayLike | None]) -> history.HookHandle:
        """Call `hook` on this tensor's gradient in each backward pass. What it returns replaces the gradient.

        The result's `remove()` takes the hook off again.
        """
        return history.register_hook(self, cast("Callable[[Cell], object]", hook))

    def detach(self) -> Tensor:
        """A snapshot that is a constant to every derivative."""
        frame = thread_state.frame
        return self._like(detached(frame.read_with_history(self)), frame.tag)

    def clone(self) -> Tensor:
        """A snapshot that keeps its history."""
        frame = thread_state.frame
        return self._like(ew.positive(frame.read(self)), frame.tag)

    # Writing

    def _fitted(self, value: ArrayLike, shape: Shape, caller: str) -> Value:
        part = to_value(value, caller, self._value.dtype)
        if isinstance(part, np.ndarray) and part.base is not None:
            part = part.copy()  # it might be a view that keeps our own array from being written in place
        extra = part.ndim - len(shape)
        fitted = shaping.reshape(part, part.shape[extra:]) if extra > 0 and set(part.shape[:extra]) == {1} else part
        if not broadcasts_to(fitted.shape, shape):
            raise ValueError(f"{caller}: a value of shape {part.shape} does not broadcast to shape {shape}")
        return broadcast(fitted, shape)

    def __setitem__(self, index: object, value: ArrayLike) -> None:
        frame, parts = thread_state.frame, operands.to_index(index)
        mask = parts[0] if len(parts) == 1 and isinstance(parts[0], Tracer) and parts[0].dtype.kind == "b" else None
        is_uniform = mask is not None and mask.ndim + as_tensor(value, "setitem").ndim <= self.ndim
        step = Masking(self.shape, mask) if mask is not None and is_uniform else selection(self.shape, parts)
        frame.write(self, self._fitted(value, step.shape, "setitem"), frame.mode.recording, step)

    def _update(self, caller: str, result: Tensor, tracked: bool) -> Self:
        if result.shape != self.shape:
            raise ValueError(f"{caller}: the result has shape {result.shape}, but the tensor has {self.shape}")
        if not np.can_cast(dtypes.compute_dtype(result.dtype), dtypes.compute_dtype(self.dtype), "same_kind"):
            raise TypeError(f"{caller}: a {result.dtype} result does not fit a {self.dtype} tensor; convert it first")
        thread_state.frame.write(self, to_value(result, caller, self._value.dtype), tracked)
        return self

    def _in_place(self, op: Elementwise, other: ArrayLike) -> Self:
        return self._update(f"in-place {op.name}", binary(op, self, other), thread_state.frame.mode.recording)

    def assign(self, value: ArrayLike) -> Self:
        """Replace the values, without recording anything. `value` has this tensor's shape, or is one number."""
        new = to_value(value, "assign", self._value.dtype)
        if new.shape and new.shape != self.shape:
            raise ValueError(f"assign: the value has shape {new.shape}, but the tensor has {self.shape}")
        thread_state.frame.write(self, broadcast(new, self.shape), tracked=False)
        return self

    def assign_add(self, value: ArrayLike) -> Self:
        """Add `value`, without recording anything."""
        return self._update("assign_add", binary(ew.add, self.detach(), value), tracked=False)

    def assign_sub(self, value: ArrayLike) -> Self:
        """Subtract `value`, without recording anything."""
        return self._update("assign_sub", binary(ew.subtract, self.detach(), value), tracked=False)

    def zero_(self) -> Self:
        """Set every element to zero, without recording anything."""
        return self.assign(0)

    # Views

    def _view(self, step: ViewOp) -> Tensor:
        return cast("Tensor", thread_state.frame.view(self, step, Tensor))

    def __getitem__(self, index: object) -> Tensor:
        part = selection(self.shape, operands.to_index(index))
        if part.is_basic and part.shape:
            return self._view(part)
        shared = reading.shared_values(self)  # spares a copy of all that is not picked
        return wrap(part.get(to_value(self, "index")) if shared is None else _copy_of(part.get(shared)))

    def reshape(self, *shape: Ints) -> Tensor:
        """A view in another shape, given as a tuple or as separate sizes. One size may be -1."""
        return self._view(ReshapeView(resolve_reshape(shape[0] if len(shape) == 1 else shape, self.shape)))

    def flatten(self) -> Tensor:
        """A snapshot with one axis."""
        return wrap(ew.positive(shaping.reshape(to_value(self, "flatten"), (self.size,))))

    def squeeze(self, axis: Axes = None) -> Tensor:
        """A view without the given axes of size 1, by default all of them."""
        return self._view(ReshapeView(shaping.squeezed(self.shape, axis)))

    @property
    def T(self) -> Tensor:  # noqa: N802
        """A view with the axes reversed."""
        return self._view(TransposeView(tuple(reversed(range(self.ndim)))))

    @property
    def mT(self) -> Tensor:  # noqa: N802
        """A view with the last two axes swapped."""
        if (n := self.ndim) < 2:
            raise ValueError(f"mT: shape {self.shape} needs at least two axes")
        return self._view(TransposeView((*range(n - 2), n - 1, n - 2)))

    def astype(self, dtype: DTypeLike) -> Tensor:
        """A snapshot in another dtype. Between floats it keeps the history."""
        target = as_dtype(dtype, "astype")
        value = thread_state.frame.read(self)
        operands.refuse_lost_imaginary(value.dtype, target, "astype")
        return wrap(ew.positive(value) if value.dtype == target else pointwise.cast(value, target))

    # Reductions

    def sum(self, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
        """`wg.sum` of this tensor."""
        target = None if dtype is None else as_dtype(dtype, "sum")
        return wrap(reductions.total(to_value(self, "sum"), axis, keepdims, target))

    def prod(self, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
        """`wg.prod` of this tensor."""
        target = None if dtype is None else as_dtype(dtype, "prod")
        return wrap(reductions.product(to_value(self, "prod"), axis, keepdims, target))

    def _statistic(self, reduce: Callable[..., Value], axis: Axes, *options: object) -> Tensor:
        value = to_value(self, "mean")
        if is_inexact(self.dtype):
            return wrap(reduce(value, axis, *options))
        if reduce is not reductions.mean and value.dtype.itemsize == 8 and value.size:
            # A spread does not depend on the origin, and float64 would round the integers but not their differences.
            least = reductions.extremum(value, extrema.Min, axis, True)
            value = pointwise.cast(ew.subtract(value, least), dtypes.uint64)
        statistic = reduce(pointwise.cast(value, dtypes.float64), axis, *options)  # float32 would round large integers
        return wrap(pointwise.cast(statistic, operands.default_float()))

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """`wg.mean` of this tensor."""
        return self._statistic(reductions.mean, axis, keepdims)

    def var(self, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
        """`wg.var` of this tensor."""
        return self._statistic(reductions.variance, axis, keepdims, one_number(correction, "var", "correction"))

    def std(self, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
        """`wg.std` of this tensor."""
        return self._statistic(reductions.deviation, axis, keepdims, one_number(correction, "std", "correction"))

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """`wg.max` of this tensor."""
        return wrap(reductions.extremum(to_value(self, "max"), extrema.Max, axis, keepdims))

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """`wg.min` of this tensor."""
        return wrap(reductions.extremum(to_value(self, "min"), extrema.Min, axis, keepdims))

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """`wg.argmax` of this tensor."""
        return wrap(reductions.arg_extremum(to_value(self, "argmax"), extrema.ArgMax, axis, keepdims))

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """`wg.argmin` of this tensor."""
        return wrap(reductions.arg_extremum(to_value(self, "argmin"), extrema.ArgMin, axis, keepdims))

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """`wg.any` of this tensor."""
        return wrap(reductions.any_true(to_value(self, "any"), axis, keepdims))

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """`wg.all` of this tensor."""
        return wrap(reductions.all_true(to_value(self, "all"), axis, keepdims))

    # Operators

    def __matmul__(self, other: ArrayLike) -> Tensor:
        return wrap(operands.matrix_product(contraction.matmul, "matmul", self, other))

    def __rmatmul__(self, other: ArrayLike) -> Tensor:
        return wrap(operands.matrix_product(contraction.matmul, "matmul", other, self))

    def __imatmul__(self, other: ArrayLike) -> Self:
        return self._update("in-place matmul", self @ other, thread_state.frame.mode.recording)

    def __neg__(self) -> Tensor:
        return self._unary(ew.negative)

    def __pos__(self) -> Tensor:
        return self._unary(ew.positive)

    def __abs__(self) -> Tensor:
        return self._unary(ew.abs_)

    def __invert__(self) -> Tensor:
        return self._unary(ew.bitwise_invert)

    def __add__(self, other: ArrayLike) -> Tensor:
        return binary(ew.add, self, other, True)

    def __radd__(self, other: ArrayLike) -> Tensor:
        return binary(ew.add, other, self, True)

    def __iadd__(self, other: ArrayLike) -> Self:
        return self._in_place(ew.add, other)

    def __sub__(self, other: ArrayLike) -> Tensor:
        return binary(ew.subtract, self, other, True)

    def __rsub__(self, other: ArrayLike) -> Tensor:
        return binary(ew.subtract, other, self, True)

    def __isub__(self, other: ArrayLike) -> Self:
        return self._in_place(ew.subtract, other)

    def __mul__(self, other: ArrayLike) -> Tensor:
        return binary(ew.multiply, self, other, True)

    def __rmul__(self, other: ArrayLike) -> Tensor:
        return binary(ew.multiply, other, self, True)

    def __imul__(self, other: ArrayLike) -> Self:
        return self._in_place(ew.multiply, other)

    def __truediv__(self, other: ArrayLike) -> Tensor:
        return binary(ew.divide, self, other, True)

    def __rtruediv__(self, other: ArrayLike) -> Tensor:
        return binary(ew.divide, other, self, True)

    def __itruediv__(self, other: ArrayLike) -> Self:
        return self._in_place(ew.divide, other)

    def __floordiv__(self, other: ArrayLike) -> Tensor:
        return binary(ew.floor_divide, self, other, True)

    def __rfloordiv__(self, other: ArrayLike) -> Tensor:
        return binary(ew.floor_divide, other, self, True)

    def __ifloordiv__(self, other: ArrayLike) -> Self:
        return self._in_place(ew.floor_divide, other)

    def __mod__(self, other: ArrayLike) -> Tensor:
        return binary(ew.remainder, self, other, True)

    def __rmod__(self, other: ArrayLike) -> Tensor:
        return binary(ew.remainder, other, self, True)

    def __imod__(self, other: ArrayLike) -> Self:
        return self._in_place(ew.remainder, other)

    def __pow__(self, other: ArrayLike) -> Tensor:
        return binary(ew.pow, self, other, True)

    def __rpow__(self, other: ArrayLike) -> Tensor:
        return binary(ew.pow, other, self, True)

    def __ipow__(self, other: ArrayLike) -> Self:
        return self._in_place(ew.pow, other)

    def __and__(self, other: ArrayLike) -> Tensor:
        return binary(ew.bitwise_and, self, other, True)

    def __rand__(self, other: ArrayLike) -> Tensor:
        return binary(ew.bitwise_and, other, self, True)

    def __iand__(self, other: ArrayLike) -> Self:
        return self._in_place(ew.bitwise_and, other)

    def __or__(self, other: ArrayLike) -> Tensor:
        return binary(ew.bitwise_or, self, other, True)

    def __ror__(self, other: ArrayLike) -> Tensor:
        return binary(ew.bitwise_or, other, self, True)

    def __ior__(self, other: ArrayLike) -> Self:
        return self._in_place(ew.bitwise_or, other)

    def __xor__(self, other: ArrayLike) -> Tensor:
        return binary(ew.bitwise_xor, self, other, True)

    def __rxor__(self, other: ArrayLike) -> Tensor:
        return binary(ew.bitwise_xor, other, self, True)

    def __ixor__(self, other: ArrayLike) -> Self:
        return self._in_place(ew.bitwise_xor, other)

    def __lshift__(self, other: ArrayLike) -> Tensor:
        return binary(ew.bitwise_left_shift, self, other, True)

    def __rlshift__(self, other: ArrayLike) -> Tensor:
        return binary(ew.bitwise_left_shift, other, self, True)

    def __ilshift__(self, other: ArrayLike) -> Self:
        return self._in_place(ew.bitwise_left_shift, other)

    def __rshift__(self, other: ArrayLike) -> Tensor:
        return binary(ew.bitwise_right_shift, self, other, True)

    def __rrshift__(self, other: ArrayLike) -> Tensor:
        return binary(ew.bitwise_right_shift, other, self, True)

    def __irshift__(self, other: ArrayLike) -> Self:
        return self._in_place(ew.bitwise_right_shift, other)

    def __divmod__(self, other: ArrayLike) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: ArrayLike) -> tuple[Tensor, Tensor]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __round__(self, ndigits: int = 0) -> Tensor:
        if abs(ndigits := as_int(ndigits, "round", "ndigits")) > 308:
            raise ValueError(f"round: ndigits must lie from -308 to 308, not {ndigits}")
        if ndigits and not is_inexact(self.dtype):
            step: int = 10 ** max(-ndigits, 0)
            whole, rest = divmod(self, step)
            return (whole + ((rest > step - rest) | ((rest == step - rest) & (whole % 2 == 1)))) * step
        if not ndigits:
            return self._unary(ew.round)
        wide, scale = self.astype(dtypes.accumulation_dtype(self.dtype)), 10.0**ndigits
        choices = abs(wide * scale) < np.inf, (wide * scale)._unary(ew.round) / scale, wide
        rounded = pointwise.where(*[to_value(x, "round") for x in choices])
        return self._like(pointwise.cast(rounded, self._value.dtype), thread_state.frame.tag)

    def __lt__(self, other: ArrayLike) -> Tensor:
        return binary(ew.less, self, other, True)

    def __le__(self, other: ArrayLike) -> Tensor:
        return binary(ew.less_equal, self, other, True)

    def __gt__(self, other: ArrayLike) -> Tensor:
        return binary(ew.greater, self, other, True)

    def __ge__(self, other: ArrayLike) -> Tensor:
        return binary(ew.greater_equal, self, other, True)

    # Elementwise equality is not the bool that `object` promises, in any array library.
    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return binary(ew.equal, self, other, True) if operands.is_array_like(other) else NOT_IMPLEMENTED

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return binary(ew.not_equal, self, other, True) if operands.is_array_like(other) else NOT_IMPLEMENTED

    def _unary(self, op: Elementwise) -> Tensor:
        return unary(op, self)

    def _infix(self, op: Elementwise, a: object, b: object) -> Tensor:
        """An operator, of which this tensor is an operand. Another library's type gets its own turn."""
        if any(type(x).__module__ != "builtins" and not operands.is_array_like(x) for x in (a, b)):
            return NOT_IMPLEMENTED
        return _promoted(op, (a, b))


class WeakScalar(Tensor):
    """A scalar computed from Python numbers alone. It keeps 64 bits, and takes the dtype of the array it meets."""

    __slots__ = ("_weak_dtype",)
    _weak_dtype: DType

    @classmethod
    def holding(cls, value: Value, home: FrameTag, default_float: DType) -> Self:
        number = cls._new(value, home)
        number._weak_dtype = dtypes.promote_weak(None, value.dtype, dtypes.real_of(default_float))
        return number

    @classmethod
    def computed(cls, op: Elementwise, numbers: Sequence[object]) -> Self:
        default_float = dtypes.real_of(operands.result_dtype(op.name, (*numbers, 0.0)))
        return cls.holding(operands.apply(op, numbers, exactly=True), thread_state.frame.tag, default_float)

    @property
    def dtype(self) -> DType:
        return self._weak_dtype

    def _like(self, value: Value, home: FrameTag) -> Tensor:
        """An array of numbers, such as a batch of them, is an ordinary tensor."""
        return Tensor._new(pointwise.cast(value, self._weak_dtype), home) if value.shape else self._proxy(value, home)

    def _proxy(self, value: Value, home: FrameTag) -> Self:
        return self.holding(value, home, self._weak_dtype)

    def _view(self, step: ViewOp) -> Tensor:
        view = cast("WeakScalar", thread_state.frame.view(self, step, WeakScalar))
        view._weak_dtype = dtypes.promote_weak(None, view._value.dtype, dtypes.real_of(self._weak_dtype))
        return Tensor._view(view, CastView(view._weak_dtype)) if view.shape else view


NOT_IMPLEMENTED = cast("Tensor", NotImplemented)
_allocate = object.__new__


def _copy_of(value: Value) -> Value:
    return value.copy() if isinstance(value, np.ndarray) else value


def _unpickled(values: np.ndarray, is_leaf: bool, grad: Tensor | None) -> Tensor:
    tensor = as_tensor(values, "pickle").requires_grad_(is_leaf)
    tensor.grad = grad
    return tensor


def wrap(value: Value) -> Tensor:
    frame = thread_state.frame
    if in_use and device_of(value) is CPU and not is_host_scalar(value):
        value = placed(value, None, "device")
    return Tensor._new(debug_hooks.on_result(value) if active_hooks else value, frame.tag)


def _promoted(op: Elementwise, args: Sequence[object]) -> Tensor:
    """`op` on operands of any kind. A float that comes from Python numbers alone is not rounded to the default."""
    if op.gives is None and "f" in op.takes and all(map(operands.is_weak, args)):
        is_float = "i" not in op.takes or is_inexact(operands.result_dtype(op.name, args))
        if is_float and op is not ew.nextafter:  # its result depends on the precision
            return WeakScalar.computed(op, args)
    return wrap(operands.apply(op, args))


# Small eager programs spend their time in the next two functions. So these take the common case, operands that need
# no promotion, in as few calls as they can, and leave all else to `_promoted`.


def unary(op: Elementwise, a: object) -> Tensor:
    frame = thread_state.frame
    if in_use:
        common_device(op.name, (a,))
    if not (isinstance(a, Tensor) and a._weak_dtype is None and a._value.dtype in op.dtypes):
        return _promoted(op, (a,))
    x = a._value if a._tag is frame.direct_tag else frame.read(a)
    result = _allocate(Tensor)
    if type(x) in NUMPY_TYPES and x.size < op.large and not active_hooks:
        result._value = no_fp_warnings().run(op.function, x)
    elif type(x) is GradTracer and x.level is frame.recorder and op.differentiable == 1:
        result._value = frame.recorder.unary(op, x)
    else:
        result._value = bind(op, (x,))
    result._tag, result._grad, result._views = frame.tag, None, None
    return result


def binary(op: Elementwise, a: object, b: object, infix: bool = False) -> Tensor:
    frame, x, y = thread_state.frame, None, None
    if in_use:
        common_device(op.name, (a, b))
    if isinstance(a, Tensor) and a._weak_dtype is None:
        x = a._value if a._tag is frame.direct_tag else frame.read(a)
    if isinstance(b, Tensor) and b._weak_dtype is None:
        y = b._value if b._tag is frame.direct_tag else frame.read(b)
        if (type(a) is float or type(a) is int) and y.dtype.kind == "f":
            x = constant(a, y.dtype)
    elif x is not None and (type(b) is float or type(b) is int) and x.dtype.kind == "f":
        y = constant(b, x.dtype)
    if x is None or y is None or x.dtype is not y.dtype or x.dtype not in op.dtypes:
        owner = a if isinstance(a, Tensor) else b
        return owner._infix(op, a, b) if infix and isinstance(owner, Tensor) else _promoted(op, (a, b))
    result = _allocate(Tensor)
    try:
        if type(x) in NUMPY_TYPES and type(y) in NUMPY_TYPES and x.size + y.size < op.large and not active_hooks:
            result._value = no_fp_warnings().run(op.function, x, y)
        elif op.differentiable == 2 and (
            x.level is frame.recorder and (type(y) in NUMPY_TYPES or (type(y) is GradTracer and y.level is x.level))
            if type(x) is GradTracer
            else type(y) is GradTracer and y.level is frame.recorder and type(x) in NUMPY_TYPES
        ):
            result._value = frame.recorder.binary(op, x, y)
        else:
            result._value = bind(op, (x, y))
    except ValueError:
        return wrap(operands.apply(op, (a, b)))  # which says what is wrong
    result._tag, result._grad, result._views = frame.tag, None, None
    return result


def as_tensor(x: object, caller: str) -> Tensor:
    return x if isinstance(x, Tensor) else wrap(to_value(x, caller))
