"""NumPy's types and constants, and the functions that answer questions about dtypes.

Dtypes, the abstract types such as `floating`, and the constants are NumPy's own objects. `ndarray` and the concrete
types such as `float64` are not, because calling them has to give a tensor.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable
from functools import cache
from types import GenericAlias
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy import (
    False_,
    True_,
    clongdouble,
    complexfloating,
    dtype,
    e,
    euler_gamma,
    exceptions,
    floating,
    generic,
    iinfo,
    inexact,
    inf,
    integer,
    longdouble,
    nan,
    newaxis,
    number,
    pi,
    signedinteger,
    typecodes,
    unsignedinteger,
)
from numpy.exceptions import ComplexWarning

from wengert.arrays import inspection
from wengert.core import dtypes
from wengert.core.dtypes import DType, DTypeLike, as_dtype
from wengert.core.shapes import Ints, as_shape
from wengert.numpy.arguments import Casting, as_array
from wengert.numpy.creation import array, parse_array, zeros
from wengert.tensors.conversion_checks import check_conversion
from wengert.tensors.methods import Order
from wengert.tensors.numpy_argument import NumpyArgument
from wengert.tensors.numpy_tensor import NumPyScalar, NumPyTensor, as_class, common_dtype, natural_dtype, operand_type
from wengert.tensors.operands import ArrayLike, flatten_for_promotion
from wengert.tensors.python_number import PythonNumber
from wengert.tensors.reading import static_values
from wengert.tensors.tensor import Tensor

__all__ = [
    "ComplexWarning", "False_", "True_", "bool", "bool_", "byte", "can_cast", "cdouble", "clongdouble", "complex64",
    "complex128", "complexfloating", "csingle", "double", "dtype", "e", "euler_gamma", "exceptions", "finfo", "float16",
    "float32", "float64", "floating", "generic", "half", "iinfo", "inexact", "inf", "int8", "int16", "int32", "int64",
    "int_", "intc", "integer", "intp", "iscomplexobj", "isdtype", "isrealobj", "isscalar", "issubdtype", "iterable",
    "long", "longdouble", "longlong", "min_scalar_type", "nan", "ndarray", "newaxis", "number", "pi", "promote_types",
    "result_type", "short", "signedinteger", "single", "typecodes", "ubyte", "uint", "uint8", "uint16", "uint32",
    "uint64", "uintc", "uintp", "ulong", "ulonglong", "unsignedinteger", "ushort",
]  # fmt: skip


def _numpy_class(x: object) -> type:
    """Return the class that `x` would have in a program that runs on NumPy."""
    if isinstance(x, NumpyArgument):
        return x._numpy_class
    if isinstance(x, PythonNumber):
        return type(x._value.dtype.type(0).item())
    if isinstance(x, Tensor):
        return x._value.dtype.type if type(x) is NumPyScalar or x._weak_dtype is not None else np.ndarray
    return type(x)


class NdarrayType(type):
    """The metaclass that makes `ndarray` stand for tensors and NumPy's arrays alike."""

    def __instancecheck__(cls, x: object) -> builtins.bool:
        return issubclass(_numpy_class(x), np.ndarray)

    def __subclasscheck__(cls, other: type) -> builtins.bool:
        return other is cls or (issubclass(other, np.ndarray | Tensor) and other is not NumPyScalar)

    def __eq__(cls, other: object) -> builtins.bool:
        """Make `type(x) == np.ndarray` hold for arrays."""
        return other is cls or other is np.ndarray or other is NumPyTensor

    def __hash__(cls) -> int:
        return hash(np.ndarray)

    def __getitem__(cls, parameters: object) -> GenericAlias:
        return GenericAlias(cls, parameters)

    def __getattr__(cls, name: str) -> object:
        """Give the methods of arrays as functions, as in `map(np.ndarray.tolist, rows)`."""
        if name.startswith("_") or name == "dtype" or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"ndarray has no method {name!r}")
        return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)

    def __call__(
        cls,
        shape: Ints,
        dtype: DTypeLike | None = None,
        buffer: ArrayLike | bytes | bytearray | memoryview | None = None,
        offset: int = 0,
        strides: Ints | None = None,
        order: Order = None,
    ) -> Tensor:
        if buffer is None:
            return zeros(shape, dtype, order)
        if isinstance(buffer, Tensor):
            check_conversion(buffer, "ndarray(buffer=...)")
            buffer = buffer.tobytes()
        create = cast("Callable[..., np.ndarray]", np.ndarray)
        values = create(as_shape(shape, "ndarray"), as_dtype(dtype or float, "ndarray"), buffer, offset, strides, order)
        return array(values, copy=not (values.flags.writeable and values.flags.aligned))


if TYPE_CHECKING:
    ndarray = Tensor
else:

    class ndarray(metaclass=NdarrayType):  # noqa: N801
        """The type of arrays, for `isinstance` and annotations. `ndarray(shape, dtype)` is `empty(shape, dtype)`.

        NumPy's own arrays are instances. So are all tensors, except those that stand for scalars, as `float64(1)` does.
        """


class NumberType(type):
    """The metaclass of `float64`, `int32` and the other scalar types.

    Each scalar type derives from NumPy's type of the same name, so that NumPy accepts it as a dtype.
    """

    _dtype: DType

    def __call__(cls, value: ArrayLike | str = 0, /, *imag: ArrayLike) -> Tensor:
        """Convert a number to a scalar of this type, or an array to an array. Gradients flow through."""
        if imag:
            if cls._dtype.kind != "c" or len(imag) > 1:
                raise TypeError(f"{cls.__name__}: expected one number or array, but got {1 + len(imag)}; pass a list")
            value = cls(value) + cls(imag[0]) * 1j
        result = parse_array(value, cls.__name__, cls._dtype)
        return result if result.shape else as_class(result.copy(), NumPyScalar)

    def __instancecheck__(cls, x: object) -> builtins.bool:
        return issubclass(_numpy_class(x), cls._dtype.type)

    def __subclasscheck__(cls, other: type) -> builtins.bool:
        return issubclass(other, cls._dtype.type)

    def __eq__(cls, other: object) -> builtins.bool:
        return other is cls or other is cls._dtype.type or (isinstance(other, np.dtype) and other == cls._dtype)

    def __hash__(cls) -> int:
        return hash(cls._dtype.type)


@cache
def number_type(dtype: DType) -> NumberType:
    """Return the one scalar type that stands for `dtype`."""
    namespace = {
        "_dtype": dtype,
        "__module__": "wengert.numpy",
        "__doc__": f"The dtype {dtype}. Calling it converts a number or an array, differentiably.",
        "__slots__": (),
    }
    return NumberType(dtype.name, (dtype.type,), namespace)


def _named(name: str) -> NumberType:
    return number_type(as_dtype(name, name))


bool = bool_ = _named("bool")
int8 = _named("int8")
int16 = _named("int16")
int32 = _named("int32")
int64 = _named("int64")
uint8 = _named("uint8")
uint16 = _named("uint16")
uint32 = _named("uint32")
uint64 = _named("uint64")
float16 = _named("float16")
float32 = _named("float32")
float64 = _named("float64")
complex64 = _named("complex64")
complex128 = _named("complex128")

# These are the names of C's types, whose sizes may depend on the platform.
byte = _named("byte")
short = _named("short")
intc = _named("intc")
int_ = _named("int_")
intp = _named("intp")
long = _named("long")
longlong = _named("longlong")
ubyte = _named("ubyte")
ushort = _named("ushort")
uintc = _named("uintc")
uint = _named("uint")
uintp = _named("uintp")
ulong = _named("ulong")
ulonglong = _named("ulonglong")
half = _named("half")
single = _named("single")
double = _named("double")
csingle = _named("csingle")
cdouble = _named("cdouble")


def _dtype_of(x: object, caller: str) -> DType:
    """Return the dtype of an array, or the dtype that `x` names. It may be one that no tensor can have."""
    if isinstance(x, Tensor):
        return natural_dtype(x, caller)
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype
    return dtypes.bfloat16() if isinstance(x, str) and x == "bfloat16" else np.dtype(cast("DTypeLike", x))


def _is_bfloat16(dtype: object) -> builtins.bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "V" and dtype.name == "bfloat16"


def finfo(dtype: DTypeLike | ArrayLike) -> np.finfo:
    """Return NumPy's description of a floating-point dtype, which may also be bfloat16."""
    found = _dtype_of(type(dtype) if isinstance(dtype, int | float | complex) else dtype, "finfo")
    return dtypes.float_info(found) if _is_bfloat16(found) else np.finfo(found)


def can_cast(from_: DTypeLike | ArrayLike, to: DTypeLike, casting: Casting = "safe") -> builtins.bool:
    """Return whether the rule `casting` allows a conversion from a dtype, or an array's dtype, to the dtype `to`."""
    if type(from_) in dtypes.SCALAR_DTYPES:
        raise TypeError(f"can_cast: the Python number {from_!r} has no dtype; pass a dtype or an array")
    return np.can_cast(_dtype_of(from_, "can_cast"), _dtype_of(to, "can_cast"), casting)


def result_type(*arrays_and_dtypes: ArrayLike | DTypeLike) -> DType:
    """Return the dtype to which NumPy promotes these arrays, numbers and dtypes. A Python number adapts to the rest."""
    types = [
        operand_type(x, "result_type") if isinstance(x, Tensor | int | float | complex) else _dtype_of(x, "result_type")
        for x in arrays_and_dtypes
    ]
    if any(map(_is_bfloat16, types)):
        return common_dtype(*types)
    return np.result_type(*[x() if isinstance(x, type) else x for x in types])


def promote_types(type1: DTypeLike, type2: DTypeLike, /) -> DType:
    """Return the smallest dtype to which both dtypes can be cast safely."""
    return result_type(_dtype_of(type1, "promote_types"), _dtype_of(type2, "promote_types"))


def issubdtype(arg1: DTypeLike, arg2: DTypeLike) -> builtins.bool:
    """Return whether the dtype `arg1` is `arg2`, or a subtype of it. bfloat16 counts as `floating`."""
    is_abstract = isinstance(arg1, type) and issubclass(arg1, generic) and not isinstance(arg1, NumberType)
    if not is_abstract and arg2 in (floating, inexact, number) and _is_bfloat16(_dtype_of(arg1, "issubdtype")):
        return True
    return np.issubdtype(arg1, arg2)


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> builtins.bool:
    """Return whether `dtype` is of a kind, such as "integral", or is a given dtype. A tuple means any of its items."""
    if not isinstance(dtype, np.dtype | type):
        raise TypeError(f"isdtype: dtype must be a dtype, not {dtype!r:.60}; pass x.dtype or np.dtype(name)")
    kinds = [x if isinstance(x, str) else np.dtype(x) for x in (kind if isinstance(kind, tuple) else [kind])]
    found = np.dtype(dtype)
    return inspection.isdtype(found, kinds) if _is_bfloat16(found) else np.isdtype(found, tuple(kinds))


def min_scalar_type(a: ArrayLike, /) -> DType:
    """Return the smallest dtype that holds the number `a`, or the dtype of an array that has axes."""
    if not isinstance(a, Tensor | list | tuple):
        return np.min_scalar_type(cast("np.ndarray", a))
    x = as_array(a, "min_scalar_type")
    return x.dtype if x.ndim else np.min_scalar_type(static_values(x, "min_scalar_type", "use result_type instead"))


def isscalar(element: object) -> builtins.bool:
    """Return whether `element` is a number or a string. As in NumPy, an array without axes is not a scalar."""
    return _numpy_class(element) is not np.ndarray if isinstance(element, Tensor) else np.isscalar(element)


def iterable(y: object) -> builtins.bool:
    """Return whether `y` can be iterated over."""
    return y.ndim > 0 if isinstance(y, Tensor) else np.iterable(y)


def iscomplexobj(x: object) -> builtins.bool:
    """Return whether `x` has a complex dtype, whatever its values are."""
    if isinstance(x, list | tuple):
        return any(map(iscomplexobj, flatten_for_promotion(x)))
    return x.dtype.kind == "c" if isinstance(x, Tensor) else np.iscomplexobj(cast("np.ndarray", x))


def isrealobj(x: object) -> builtins.bool:
    """Return whether `x` does not have a complex dtype."""
    return not iscomplexobj(x)
