"""The tensors that `wengert.numpy` returns, whose operators and methods follow NumPy's rules for dtypes.

`np.arange(3) / 3` must be float64 while `wg.arange(3) / 3` is float32, so the rules have to travel with the tensor.
They travel as its class, which operators, methods, views and transforms pass on. Float tensors need the class too,
because in `(x > 0) * 0.1` the bools get their class from `x`, and the product must be float64.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Self, cast

import numpy as np

from wengert.core.dtypes import SCALAR_DTYPES, DType, as_dtype, bool_, float32, float64, int64, is_inexact, real_of
from wengert.core.values import Value
from wengert.interpreters.batching import BatchTracer
from wengert.ops import elementwise as ew
from wengert.ops.pointwise import Elementwise
from wengert.ops.views import ViewOp
from wengert.tensors import conversion_checks, interop, operands, reading
from wengert.tensors.cell import Cell, FrameTag, ReshapeView, ViewInfo
from wengert.tensors.frames import thread_state
from wengert.tensors.methods import Order, is_column_major
from wengert.tensors.numpy_layout import can_reshape_without_copy, is_contiguous
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.placement import common_device, place
from wengert.tensors.tensor import NOT_IMPLEMENTED, Tensor, binary, unary, wrap
from wengert.utils.packages import is_standard_or_ours, isinstance_caller_module, package_of

# NumPy describes an operand by its dtype, or by its type if it is a Python int, float or complex.
OperandType = DType | type

_PYTHON_TYPES: dict[str, OperandType] = {"b": bool_, "i": int, "f": float, "c": complex}
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_ORDERINGS = (ew.less, ew.less_equal, ew.greater, ew.greater_equal)


class NumPyTensor(Tensor):
    """A tensor that follows NumPy's rules for dtypes."""

    __slots__ = ()
    _follows_numpy = True

    def _new_like(self, value: Value, tag: FrameTag) -> Tensor:
        return NumPyTensor._new(value, tag)

    def _new_proxy(self, value: Value, tag: FrameTag) -> Self:
        """Under `vmap`, each example of a vector is a scalar, as it is in a loop over the vector."""
        is_element = isinstance(value, BatchTracer) and self.ndim == 1 and not value.shape
        return cast("Self", (NumPyScalar if is_element else plain_class_of(self))._new(value, tag))

    def _wrap(self, value: Value) -> Tensor:
        return _with_numpy_class(wrap(value))

    def _view(self, op: ViewOp) -> Tensor:
        view = cast("Tensor", thread_state.frame.view(self, op, NumPyTensor))
        is_copy_in_numpy = type(op) is ReshapeView and not can_reshape_without_copy(self, op.shape)
        return view.clone() if is_copy_in_numpy else view

    def ravel(self, order: Order = "C") -> Tensor:
        """Return the elements along one axis. As in NumPy, this is a view only if they are contiguous."""
        x = self.T if is_column_major(order, "ravel") else self
        return (x if is_contiguous(x) else x.clone()).reshape(self.size)

    def item(self, *index: int) -> float:
        """Return the only element as a Python number, or the element at a flat index or at one index for each axis."""
        if not index:
            return super().item()
        return (self.flat[index[0]] if len(index) == 1 else self[index]).item()

    def _flat_view(self) -> Tensor:
        return cast("Tensor", thread_state.frame.view(self, ReshapeView((self.size,)), NumPyTensor))

    def _in_place(self, op: Elementwise, other: ArrayLike) -> Self:
        result = self._binary_method(op, other)
        return self._write_result(f"in-place {op.name}", result, thread_state.frame.mode.recording)

    def _unary(self, op: Elementwise) -> Tensor:
        needs_floats = "i" not in op.input_kinds and not is_inexact(self._value.dtype)
        # All of NumPy's float functions convert integers to the same float dtype, so `exp` can stand for any of them.
        return _with_numpy_class(unary(op, cast_for_ufunc(np.exp, [self])[0] if needs_floats else self))

    def _infix(self, op: Elementwise, a: object, b: object) -> Tensor:
        """Apply a binary operator with NumPy's promotion. This tensor is one of `a` and `b`."""
        other = b if self is a else a
        dtype = self._value.dtype
        is_number = type(other) is float or type(other) is int
        is_alike = is_number or (isinstance(other, NumPyTensor) and other._value.dtype is dtype)
        if is_alike and (dtype is float64 or dtype is float32) and op is not ew.floor_divide:  # NumPy and wg agree.
            return _with_numpy_class(binary(op, a, b))
        if not operands.is_array_like(other) or not follows_numpy((a, b)):
            return super()._infix(op, a, b)
        args = cast_for_ufunc(getattr(np, op.name), (a, b))
        kind = args[0].dtype.kind if isinstance(args[0], Tensor) else "i"
        if (kind == "c" and op in _ORDERINGS) or (kind == "f" and op is ew.floor_divide):
            # Unlike `wg`, NumPy orders complex numbers, and gives NaN for `inf // 2`.
            return cast("Tensor", interop.call_numpy(op.name, (a, b), {}))
        return _with_numpy_class(binary(op, *args))

    def _product(self, a: object, b: object) -> Tensor:
        if not follows_numpy((a, b)):
            return super()._product(a, b)
        return _with_numpy_class(super()._product(*cast_for_ufunc(np.matmul, (a, b))))

    def __str__(self) -> str:
        """Print as NumPy does, unless the values are not known yet."""
        return repr(self) if reading.is_traced(self) else str(self.numpy())

    def __reduce__(self) -> tuple[object, ...]:
        conversion_checks.check_outside_transforms(self, "pickle")
        return _unpickled, (type(self), self.numpy(), thread_state.frame.is_leaf(self), self.grad)


def _apparent_class(x: NumPyScalar) -> type:
    """Make `isinstance(x, float)` and `isinstance(x, np.integer)` answer as for NumPy's scalars."""
    module = isinstance_caller_module(sys._getframe(1))
    # NumPy, the standard library and wengert get the real class, or they would go on to treat the tensor as a number.
    needs_real_class = is_standard_or_ours(module) or package_of(module) == "numpy"
    return NumPyScalar if needs_real_class else x._value.dtype.type


class NumPyScalar(NumPyTensor):
    """The counterpart of `np.float64` and NumPy's other scalars, which is immutable and hashes by its value.

    NumPy programs rely on both: after `best = total`, a later `total += 1` must not change `best`, and the dict lookup
    `counts[labels[i]]` must find its key.
    """

    __slots__ = ()
    __class__ = cast("type[NumPyScalar]", property(_apparent_class))  # `isinstance` asks for this as a last resort.

    def __hash__(self) -> int:
        number = self.item()
        return hash(number) if number == number else object.__hash__(self)  # Python hashes each NaN by its identity.

    def is_integer(self) -> bool:
        """Return whether the number is whole."""
        return float(self.item()).is_integer()

    def __round__(self, ndigits: int | None = None) -> Tensor:
        """Like Python's floats, give an integer if `ndigits` is omitted. That is a Python `int` unless traced."""
        if ndigits is None and not reading.is_traced(self):
            return cast("Tensor", round(self.item()))
        rounded = super().__round__(ndigits or 0)
        return rounded.astype(int64) if ndigits is None else rounded

    def _new_like(self, value: Value, tag: FrameTag) -> Tensor:
        return (NumPyTensor if value.shape else NumPyScalar)._new(value, tag)

    def _view(self, op: ViewOp) -> Tensor:
        """Return a view of a copy, so that a write to `np.atleast_1d(x)` cannot change the scalar."""
        frame = thread_state.frame
        return NumPyTensor._new(frame.read(self), frame.tag)._view(op)

    def _infix(self, op: Elementwise, a: object, b: object) -> Tensor:
        has_sequence = any(isinstance(x, list | tuple | str | bytes) for x in (a, b))
        if has_sequence and op is ew.multiply and self._value.dtype.kind in "iu":
            return NOT_IMPLEMENTED  # `[x] * n` repeats the list.
        return super()._infix(op, a, b)

    def _in_place(self, op: Elementwise, other: ArrayLike) -> Self:
        if thread_state.frame.is_leaf(self):  # A parameter must stay the same tensor, or it would lose its gradient.
            return super()._in_place(op, other)
        return cast("Self", self._infix(op, self, other))


# Pickles name this function, the two classes and their module, so none of them may be renamed or moved.
def _unpickled(cls: type[NumPyTensor], values: np.ndarray, is_leaf: bool, grad: Tensor | None) -> Tensor:
    tensor = cls._new(to_value(values, "pickle"), thread_state.frame.tag).requires_grad_(is_leaf)
    tensor.grad = grad
    return tensor


def _with_numpy_class(result: Tensor) -> Tensor:
    """Return a newly computed tensor as a `NumPyTensor`, or as a `NumPyScalar` if it has no axes."""
    value = result._value
    return (NumPyTensor if value.shape else NumPyScalar)._new(value, result._tag)


def as_class(x: Tensor, cls: type[Tensor]) -> Tensor:
    """Return the values of `x` as a tensor of class `cls`. A view stays a view of its base, and `x` is unchanged."""
    frame = thread_state.frame
    if type(x._tag) is ViewInfo:  # `x` is a view.
        return cast("Tensor", frame.view(x, ReshapeView(x.shape), cls))
    return cls._new(frame.read(x), frame.tag)


def plain_class_of(x: Cell) -> type[Tensor]:
    """Return the class for a tensor that has the dtype rules of `x`, and none of its other state, such as a name."""
    if not x._follows_numpy:
        return Tensor
    return NumPyScalar if type(x) is NumPyScalar else NumPyTensor


def class_for_argument(x: object) -> type[Tensor]:
    """Return the class of the tensor that a transform's function gets in place of the argument `x`.

    The function should give the same result as without the transform, so float64 and complex128 NumPy data keep NumPy's
    rules. Other dtypes get wengert's rules, because a batch of images or labels must not widen a float32 model.
    """
    if not isinstance(x, np.ndarray | np.generic) or real_of(x.dtype) != float64:
        return Tensor
    return NumPyTensor if isinstance(x, np.ndarray) else NumPyScalar


def follows_numpy(args: Iterable[object]) -> bool:
    """Return whether an operator on these operands follows NumPy's rules.

    It does if an operand comes from `wengert.numpy`, unless another is a float32 or half-precision tensor from `wg`.
    A NumPy program therefore never loses precision, and a mask or an index array never widens a model to float64.
    """
    tensors = [x for x in args if isinstance(x, Cell) and x._weak_dtype is None]
    plain_dtypes = [x._value.dtype for x in tensors if not x._follows_numpy]
    has_narrow_float = any(is_inexact(dtype) and real_of(dtype) != float64 for dtype in plain_dtypes)
    return len(plain_dtypes) < len(tensors) and not has_narrow_float


def operand_type(x: object, caller: str) -> OperandType:
    """Return the dtype that NumPy would give `x`, or its type if it is a Python number, which may be traced."""
    if isinstance(x, Cell):
        return x._value.dtype if x._weak_dtype is None else _PYTHON_TYPES[x._value.dtype.kind]
    if type(x) in SCALAR_DTYPES:
        return _PYTHON_TYPES[SCALAR_DTYPES[type(x)].kind]
    return natural_dtype(x, caller)


def natural_dtype(x: object, caller: str) -> DType:
    """Return the dtype of `np.asarray(x)`. In a list, a Python float counts as float64."""
    if isinstance(x, Cell):
        return x._value.dtype
    if type(x) in SCALAR_DTYPES:
        return np.dtype(np.uint64) if type(x) is int and x >= 2**63 else SCALAR_DTYPES[type(x)]
    if isinstance(x, list | tuple | range):
        found = {natural_dtype(item, caller) for item in operands.flatten_for_promotion([x])}
        return common_dtype(*found) if found else float64
    return as_dtype(x.dtype, caller) if isinstance(x, np.ndarray) else to_value(x, caller).dtype


@cache
def common_dtype(*types: OperandType) -> DType:
    """Return the dtype to which NumPy promotes these operands. bfloat16, which NumPy lacks, has wengert's rules."""
    dtypes = [x for x in types if isinstance(x, np.dtype)]
    numbers = [x() for x in types if isinstance(x, type)]
    if any(dtype.kind == "V" for dtype in dtypes):  # NumPy reports bfloat16 as the kind "V".
        return operands.result_dtype("promote", [*[np.empty(0, dtype) for dtype in dtypes], *numbers])
    return as_dtype(np.result_type(*dtypes, *numbers), "promote")


@cache
def ufunc_dtypes(ufunc: np.ufunc, *types: OperandType) -> tuple[DType, ...]:
    """Return the dtypes of the inputs, and then of the outputs, of the loop that NumPy's `ufunc` would run."""
    # NumPy has no loops for bfloat16, whose kind is "V", so float32 stands in for it.
    if bfloat16_types := [x for x in types if isinstance(x, np.dtype) and x.kind == "V"]:
        as_float32 = ufunc_dtypes(ufunc, *[np.dtype(np.float32) if x in bfloat16_types else x for x in types])
        common = common_dtype(*types)
        return tuple(common if dtype == np.float32 else dtype for dtype in as_float32)
    resolve = cast("Callable[..., tuple[DType, ...]]", ufunc.resolve_dtypes)
    found = resolve((*types, *[None] * ufunc.nout))
    # NumPy compares two Python integers as objects.
    return tuple(as_dtype(np.int64 if dtype.kind == "O" else dtype, ufunc.__name__) for dtype in found)


def cast_all(args: Sequence[object], dtypes: Sequence[DType], caller: str) -> list[Tensor]:
    """Return `args` as tensors of the given dtypes on one device. A tensor that needs no cast is returned as is."""
    tensors = []
    for x, dtype in zip(args, dtypes, strict=False):
        if isinstance(x, Tensor) and x._weak_dtype is None and x._value.dtype is dtype:
            tensors.append(x)
        else:
            value = to_value(x, caller, dtype)
            tensors.append(wrap(place(value, common_device(caller, args)) if value.shape else value))
    return tensors


def cast_for_ufunc(ufunc: np.ufunc, args: Sequence[object]) -> Sequence[object]:
    """Convert `args` to the dtypes in which NumPy's `ufunc` would compute."""
    caller = ufunc.__name__
    dtypes = ufunc_dtypes(ufunc, *[operand_type(x, caller) for x in args])
    if ufunc in _COMPARISONS and all(dtype.kind in "iu" for dtype in dtypes[:-1]):
        return args  # Like NumPy, wengert compares any two integers exactly, even if no dtype holds both.
    return cast_all(args, dtypes, caller)
