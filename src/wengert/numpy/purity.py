"""Recognizes a user's functions for which one call under `vmap` is sure to give the same results as a loop.

Such a function is *pure*: it has no branch and no side effect, and it only combines its arguments, numbers and tensors
with operators and with the functions of this package. The test reads bytecode. An unknown instruction or name makes the
function count as impure. The caller then uses a loop, which is only slower.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType

import numpy as np

from wengert.core.dtypes import SCALAR_DTYPES
from wengert.numpy.ufuncs import ufunc
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.tensor import Tensor
from wengert.utils import bytecode

# Python's versions name the variants of an instruction by suffixes, so these are prefixes.
_ELEMENTWISE_INSTRUCTIONS = (
    *("RESUME", "COPY", "SWAP", "PUSH_NULL", "RETURN_VALUE", "RETURN_CONST", "LOAD_FAST", "STORE_FAST"),
    *("UNARY_NEGATIVE", "UNARY_INVERT", "COMPARE_OP", *bytecode.CONSTANT_LOADS),
)
_SEQUENCE_INSTRUCTIONS = (
    *("BINARY_SUBSCR", "BINARY_SLICE", "BUILD_SLICE"),
    *("BUILD_TUPLE", "BUILD_LIST", "LIST_EXTEND", "UNPACK_SEQUENCE"),
)
_ELEMENTWISE_NAMES = ("pi", "e", "inf", "nan", "where", "clip", "round", "real", "imag", "sinc", "astype")
_OTHER_PURE_NAMES = ("linalg", "fft", "newaxis", "T", "shape", "size", "ndim", "flatten")
_NAMESPACES = ("wengert.numpy", "wengert.numpy.linalg", "wengert.numpy.fft")
_WRAPPER_CODE = numpy_function(lambda: None).__code__
_MAX_DEPTH = 8  # Calls and tuples are followed to this depth, which also ends any recursion.


def is_library_function(f: object) -> bool:
    """Return whether `f` is one of the functions of this package that compute on arrays."""
    return isinstance(f, ufunc) or (isinstance(f, FunctionType) and f.__code__ is _WRAPPER_CODE)


def is_pure(f: Callable[..., object], extra_args: Iterable[object] = (), *, elementwise: bool = False) -> bool:
    """Return whether `f` is pure when it gets tensors and `extra_args`. It may still write to a tensor, as `put` does.

    With `elementwise`, each element of the result must also depend on only that element of the tensors.
    """
    return all(_is_pure_value(x, elementwise, _MAX_DEPTH) for x in (f, *extra_args))


def _is_pure_value(x: object, elementwise: bool, depth: int) -> bool:
    if not depth:
        return False
    if isinstance(x, Tensor):
        return not (elementwise and x.ndim)
    if x is None or x is abs or type(x) in SCALAR_DTYPES or isinstance(x, np.number):
        return True
    if isinstance(x, ModuleType):
        return x is np or x.__name__ in _NAMESPACES
    if is_library_function(x) or isinstance(x, np.ufunc):
        return _is_pure_name(getattr(x, "__name__", ""), elementwise)
    if isinstance(x, FunctionType):
        return _is_pure_function(x, elementwise, depth)
    if not elementwise and type(x) is tuple:  # Not a list: its `append` would be mistaken for `np.append`.
        return all(_is_pure_value(item, elementwise, depth - 1) for item in x)
    return not elementwise and x is len


def _is_pure_name(name: str, elementwise: bool) -> bool:
    """Return whether the attribute `name`, of a tensor or of NumPy's namespaces, is a constant or a pure function."""
    namesake = vars(np).get(name)
    if name in _ELEMENTWISE_NAMES or (isinstance(namesake, np.ufunc) and namesake.signature is None):
        return True
    if elementwise:
        return False
    return name in _OTHER_PURE_NAMES or any(is_library_function(vars(sys.modules[x]).get(name)) for x in _NAMESPACES)


def _is_pure_function(f: FunctionType, elementwise: bool, depth: int) -> bool:
    used: list[object] = [*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()]
    try:
        used += [cell.cell_contents for cell in f.__closure__ or ()]
    except ValueError:  # A variable of the closure has no value yet.
        return False
    for instruction in bytecode.instructions(f.__code__):
        if instruction.opname == "LOAD_GLOBAL":
            name = str(instruction.argument)
            used.append(f.__globals__.get(name, vars(builtins).get(name)))
        elif not _is_pure_instruction(instruction, elementwise):
            return False
    return all(_is_pure_value(x, elementwise, depth - 1) for x in used)


def _is_pure_instruction(instruction: bytecode.Instruction, elementwise: bool) -> bool:
    name, argument = instruction.opname, str(instruction.argument)
    if name in bytecode.ATTRIBUTE_LOADS:
        return _is_pure_name(argument, elementwise)
    if name == "BINARY_OP":
        is_in_place = argument.endswith("=")
        return not is_in_place and not (elementwise and argument in ("@", "[]"))
    if name in ("CALL", "CALL_KW", "LOAD_DEREF") or name.startswith(_ELEMENTWISE_INSTRUCTIONS):
        return True
    return not elementwise and name in _SEQUENCE_INSTRUCTIONS
