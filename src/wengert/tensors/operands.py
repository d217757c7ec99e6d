"""Converts the operands that users pass (tensors, NumPy arrays, lists, numbers) to values, and promotes their dtypes.

Python numbers are *weak*, as in JAX: they take the dtype of the arrays that they are combined with. Other operands
are *strong*. A cell with a `_weak_dtype` is weak too, because it stands for a Python number, such as a traced one.
`caller` is the name of the public function, which starts each error message.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import TypeAlias

import numpy as np

from wengert.core import dlpack, dtypes
from wengert.core.dtypes import (
    SCALAR_DTYPES,
    DType,
    Scalar,
    as_dtype,
    bool_,
    compute_dtype,
    is_half,
    is_inexact,
    promote,
    promote_weak,
    real_of,
)
from wengert.core.op import bind, no_fp_warnings
from wengert.core.sizes.numbers import Symbolic, pin, provably_equal
from wengert.core.values import Value
from wengert.ops import elementwise as ew
from wengert.ops.gathering import check_bounds
from wengert.ops.pointwise import BOOLS, Elementwise, cast, in_float32, round_to_half, scalar_value, where, widen_half
from wengert.ops.slicing import stack
from wengert.tensors.cell import Cell
from wengert.tensors.frames import process_state, thread_state
from wengert.tensors.placement import common_device

ArrayLike: TypeAlias = Cell | np.ndarray | np.generic | Scalar | Sequence["ArrayLike"]

_PLAIN_NUMBER_TYPES = {bool, int, float, complex}
_KIND_NAMES = {"b": "bools", "i": "integers", "u": "integers", "f": "floats", "c": "complex numbers"}

# On Python bools these ops give integers: `True + True` is 2.
_ARITHMETIC_OPS = (ew.add, ew.subtract, ew.multiply, ew.negative, ew.floor_divide, ew.remainder, ew.pow)


class _NumpyArrayHook(threading.local):
    convert: Callable[[np.ndarray], Value | None] | None = None


_numpy_hook = _NumpyArrayHook()


@contextmanager
def capturing_numpy_arrays(convert: Callable[[np.ndarray], Value | None]) -> Iterator[None]:
    """Inside the block, `to_value` uses `convert(array)` instead of a copy of a NumPy array, unless that is None.

    `jit` uses this to make the arrays that a function closes over inputs of its trace.
    """
    before = _numpy_hook.convert
    _numpy_hook.convert = convert
    try:
        yield
    finally:
        _numpy_hook.convert = before


def is_array(x: object) -> bool:
    """Return whether `x` is a tensor, a NumPy array or a number."""
    return isinstance(x, Cell | np.ndarray | np.generic | int | float | complex)


def is_array_like(x: object) -> bool:
    return is_array(x) or isinstance(x, list | tuple | range) or _has_array_protocol(x)


def is_weak(x: object) -> bool:
    return type(x) in SCALAR_DTYPES or (isinstance(x, Cell) and x._weak_dtype is not None)


def to_value(x: object, caller: str, dtype: DType | None = None) -> Value:
    """Return `x` as a value of `dtype`, by default the dtype that `wg.asarray` would choose. NumPy data is copied."""
    if isinstance(x, Cell):
        value = thread_state.frame.read(x)
        dtype = dtype or x._weak_dtype
        if x._weak_dtype is not None and dtype is not None and value.dtype.kind == "i" and dtype.kind in "iu":
            value = _check_integer_range(value, dtype, caller)
        if dtype is None or dtype is value.dtype:
            return value
        check_keeps_imaginary_part(value.dtype, dtype, caller)
        return cast(value, dtype)
    if isinstance(x, int | float | complex) and type(x) in SCALAR_DTYPES:
        dtype = dtype or promote_weak(None, SCALAR_DTYPES[type(x)], default_float())
        return _from_symbolic(x, dtype, caller) if isinstance(x, Symbolic) else _from_python(x, dtype, caller)
    if isinstance(x, list | tuple | range):
        return _from_sequence(x, caller, dtype)
    if isinstance(x, np.ndarray) and hasattr(x, "mask"):
        raise TypeError(f"{caller}: a masked array would lose its mask; pass x.filled(...)")
    if isinstance(x, np.ndarray | np.generic | int | float | complex | memoryview) or _has_array_protocol(x):
        array = dlpack.as_array(x)
        own_dtype = as_dtype(array.dtype, caller)
        if dtype is not None:
            check_keeps_imaginary_part(own_dtype, dtype, caller)
        if _numpy_hook.convert is not None and (traced := _numpy_hook.convert(array)) is not None:
            return cast(traced, dtype or own_dtype)
        if dtype is not None and dtype.kind in "iu" and is_inexact(own_dtype):  # NumPy's cast would not saturate.
            return cast(array.astype(own_dtype, "C"), dtype)
        copy: np.ndarray = no_fp_warnings().run(array.astype, dtype or own_dtype, "C")
        return copy
    raise TypeError(f"{caller}: expected a tensor, a NumPy array, a number or a list of them, not {_describe(x)}")


def check_keeps_imaginary_part(source: DType, target: DType, caller: str) -> None:
    if source.kind == "c" and target.kind not in "bc":
        raise TypeError(f"{caller}: {source} does not fit {target}; take wg.real or wg.abs first")


def _check_integer_range(number: Value, dtype: DType, caller: str) -> Value:
    """Return a traced Python integer, with a check that it fits `dtype`. A plain Python integer raises likewise."""
    if dtype == number.dtype:
        return number
    limits = np.iinfo(dtype)
    message = f"{caller}: {{}} does not fit {dtype}; use a wider dtype"
    return check_bounds(number, limits.min, min(limits.max, 2**63 - 1), OverflowError, message)


def _has_array_protocol(x: object) -> bool:
    return hasattr(x, "__array__") and not isinstance(x, type)


def _describe(x: object) -> str:
    return f"{type(x).__name__} {x!r:.40}"


def _from_python(data: object, dtype: DType, caller: str) -> np.ndarray:
    try:
        return no_fp_warnings().run(np.array, data, dtype)
    except TypeError:
        raise TypeError(f"{caller}: {data!r:.60} does not fit {dtype}; take its real part first") from None
    except OverflowError:
        raise OverflowError(f"{caller}: {data!r:.60} does not fit {dtype}; use a wider dtype") from None
    except ValueError as error:
        if "NaN" in str(error):
            raise ValueError(f"{caller}: {data!r:.60} holds NaN, which does not fit {dtype}") from None
        raise


def _from_symbolic(number: Scalar, dtype: DType, caller: str) -> Value:
    """Like `_from_python`, for a number that depends on symbolic sizes. A conversion that may fail pins the number."""
    if dtype.kind in "iu" and not (isinstance(number, int) and _fits(number, dtype)):
        return _from_python(pin(number), dtype, caller)
    return scalar_value(number, dtype)


def _fits(size: int, dtype: DType) -> bool:
    limits = np.iinfo(dtype)
    return dtype == dtypes.int64 or int(limits.min) <= size <= int(limits.max)


def _element_types(items: Sequence[object], depth: int = 0) -> set[type]:
    """Return the types of the elements of a nested sequence."""
    found = set(map(type, items))
    if any(issubclass(kind, list | tuple | range) for kind in found):
        if depth > 64:  # NumPy arrays have at most 64 axes.
            raise ValueError("a list is nested more than 64 deep, or contains itself")
        found = {kind for kind in found if not issubclass(kind, list | tuple | range)}
        for item in items:
            if isinstance(item, list | tuple | range):
                found |= _element_types(item, depth + 1)
    return found


def _from_sequence(items: Sequence[object], caller: str, dtype: DType | None) -> Value:
    types = _element_types(items)
    if types <= _PLAIN_NUMBER_TYPES:
        widest = next((kind for kind in (complex, float, int, bool) if kind in types), float)
        try:
            return _from_python(items, dtype or promote_weak(None, SCALAR_DTYPES[widest], default_float()), caller)
        except ValueError as error:
            if "inhomogeneous" not in str(error):  # A ragged list gets a clearer error below.
                raise
    dtype = dtype or result_dtype(caller, flatten_for_promotion(items))
    parts = [to_value(item, caller, dtype) for item in items]
    for part in parts:
        if part.shape != parts[0].shape:
            raise ValueError(
                f"{caller}: the list is ragged, with items of shapes {parts[0].shape} and {part.shape}; "
                "pad them to one shape"
            )
    return stack(parts, 0) if parts else np.empty(0, dtype)


def flatten_for_promotion(items: Sequence[object]) -> list[object]:
    """Flatten nested sequences for promotion. A sequence of Python numbers is reduced to one number of each type."""
    found: list[object] = []
    for item in items:
        if not isinstance(item, list | tuple | range):
            found.append(item)
        elif (types := _element_types(item)) <= _PLAIN_NUMBER_TYPES:
            found += [kind() for kind in types]
        else:
            found += flatten_for_promotion(item)
    return found


def default_float() -> DType:
    override = thread_state.frame.mode.default_float
    return process_state.default_float if override is None else override[0]


def result_dtype(caller: str, operands: Sequence[object], inexact: bool = False) -> DType:
    """Return the promoted dtype of `operands`, and check their devices. Python numbers are weak, even in lists.

    With `inexact`, a result of integers or bools becomes the default float dtype.
    """
    elements = flatten_for_promotion(operands)
    common_device(caller, elements)
    strong: list[DType] = []
    weak = [dtypes.float64] if inexact else []
    fallback = default_float()
    for x in elements:
        if type(x) in SCALAR_DTYPES:
            weak.append(SCALAR_DTYPES[type(x)])
        elif isinstance(x, Cell) and x._weak_dtype is not None:
            weak.append(x._value.dtype)
            fallback = promote(fallback, real_of(x._weak_dtype))
        elif isinstance(x, Cell):
            strong.append(x._value.dtype)
        else:
            strong.append(as_dtype(x.dtype, caller) if isinstance(x, np.ndarray) else to_value(x, caller).dtype)
    result = reduce(promote, strong) if strong else None
    for dtype in dict.fromkeys(weak):
        result = promote_weak(result, dtype, fallback)
    return result or fallback


def promote_to_values(caller: str, operands: Sequence[object], inexact: bool = False) -> list[Value]:
    """Return `operands` as values of their common dtype. With `inexact`, integers become the default float."""
    cells = [x for x in operands if isinstance(x, Cell) and x._weak_dtype is None]
    share_dtype = len(cells) == len(operands) and len({x._value.dtype for x in cells}) == 1
    if share_dtype and (not inexact or is_inexact(cells[0].dtype)):
        common_device(caller, cells)
        return list(map(thread_state.frame.read, cells))
    dtype = result_dtype(caller, operands, inexact)
    return [to_value(x, caller, dtype) for x in operands]


def to_inexact_value(x: object, caller: str) -> Value:
    """Return `x` as a value of floats or complex numbers."""
    return promote_to_values(caller, (x,), inexact=True)[0]


def promote_and_apply(op: Elementwise, operands: Sequence[object], in_64_bits: bool = False) -> Value:
    """Promote operands of any kind, and apply `op`. With `in_64_bits`, compute as Python does with its numbers."""
    # `input_kinds` has NumPy's letters for the dtypes that the op accepts. A float-only op gets integers as floats.
    dtype = result_dtype(op.name, operands, inexact="f" in op.input_kinds and "i" not in op.input_kinds)
    if op.input_kinds == BOOLS:
        dtype = bool_
    elif op.result_dtype == bool_ and len(operands) == 2:
        dtype, operands = _promote_for_comparison(dtype, operands, op.name)
    # A signed integer and a uint64 promote to float64, which would round them.
    if op.result_dtype == bool_ and dtype == dtypes.float64 and (integers := _mixed_sign_integers(op.name, operands)):
        return _compare_mixed_signs(op, *integers)
    if in_64_bits and (dtype.kind != "b" or op in _ARITHMETIC_OPS):
        dtype = dtypes.accumulation_dtype(dtype) if is_inexact(dtype) else dtypes.int64
    wide = compute_dtype(dtype)  # Half precision is computed in float32.
    if wide.kind == "c" and op.on_complex is not None:
        return op.on_complex(*[to_value(x, op.name, dtype) for x in operands])
    if wide.kind not in op.input_kinds:
        accepted = " and ".join(dict.fromkeys(_KIND_NAMES[kind] for kind in op.input_kinds))
        raise TypeError(f"{op.name}: dtype {dtype} is not supported, only {accepted} are; convert with astype")
    # Next to a half-precision tensor, a Python number is rounded to half for a comparison, but not for arithmetic.
    values = [widen_half(to_value(x, op.name, dtype if op.result_dtype else wide)) for x in operands]
    if op is ew.pow and dtype.kind == "i":
        message = "pow: an integer cannot be raised to the negative power {}; make the base a float"
        values[1] = cast(check_bounds(values[1], 0, None, ValueError, message), dtype)
    return round_to_half(bind(op, values), dtype)


def matrix_product(f: Callable[[Value, Value], Value], caller: str, a: object, b: object) -> Value:
    """Promote `a` and `b`, and apply the product `f`. Half precision is computed in float32."""
    x, y = promote_to_values(caller, (a, b))
    return in_float32(f)(x, y) if is_half(x.dtype) else f(x, y)


def _promote_for_comparison(dtype: DType, operands: Sequence[object], caller: str) -> tuple[DType, Sequence[object]]:
    """Return a dtype and operands that compare an integer array exactly with a Python number of any size."""
    strong = [x for x in operands if not is_weak(x)]
    if len(strong) != 1 or result_dtype(caller, strong).kind not in "iu":
        return dtype, operands
    if is_inexact(dtype):
        return dtypes.accumulation_dtype(dtype), operands
    numbers = [x for x in operands if type(x) in (int, bool) and isinstance(x, int)]
    if not numbers:  # The number is traced.
        return dtypes.float64 if dtype == dtypes.uint64 else dtypes.int64, operands
    number = numbers[0]
    if np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        return dtype, operands
    infinity = math.inf if number > 0 else -math.inf  # Against any element, it compares as `number` does.
    return dtypes.float32, [infinity if x is number else x for x in operands]


def _mixed_sign_integers(caller: str, operands: Sequence[object]) -> list[Value] | None:
    """Return the values if one operand is unsigned and the other is a signed integer, and otherwise None."""
    if {result_dtype(caller, [x]).kind for x in operands} != {"i", "u"}:
        return None
    return [to_value(x, caller) for x in operands]


def _compare_mixed_signs(op: Elementwise, x: Value, y: Value) -> Value:
    """Compare a signed integer with a uint64 exactly, although no dtype holds both.

    A negative number compares with any unsigned number as it does with 0. All other numbers fit uint64.
    """
    signed = x if x.dtype.kind == "i" else y
    zero = np.zeros((), dtypes.int64)
    if_negative = op(*[cast(signed, dtypes.int64) if z is signed else zero for z in (x, y)])
    return where(ew.less(signed, 0), if_negative, op(cast(x, dtypes.uint64), cast(y, dtypes.uint64)))


def to_index(index: object) -> list[object]:
    """Return the parts of an index, with its tensors, arrays and lists converted to values."""
    parts: list[object] = []
    for part in index if isinstance(index, tuple) else (index,):
        if type(part) is slice or type(part) is int:
            parts.append(part)
        elif isinstance(part, list | tuple | range):
            value = to_value(part, "index")
            parts.append(cast(value, dtypes.int64) if provably_equal(value.size, 0) else value)
        elif isinstance(part, np.ndarray) and part.dtype == bool_:
            # A mask decides the result's shape. The copy keeps `jit` from making the mask an input of the trace.
            parts.append(to_value(part.copy(), "index"))
        else:
            parts.append(to_value(part, "index") if isinstance(part, Cell | np.ndarray) else part)
    return parts
