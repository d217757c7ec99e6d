"""Renders scalar opcodes as WGSL, and defines how elements are stored on the GPU.

Every buffer is an array of 32-bit words. An element takes one word, or two if it has 64 bits. Integers of 8 or 16 bits
are extended to 32 bits, both in memory and in variables. A 64-bit number is a `vec2u` of its low and its high word.

WGSL is WebGPU's shading language, and values are passed around here as strings of WGSL. Its `select(a, b, condition)`
returns `b` if the condition is true. The *library* is the set of helper functions in this package's `.wgsl` files.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from wengert.backends.webgpu.library import definitions
from wengert.core.dtypes import DType, float64, int32, int64, uint32, uint64

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "fmod": "%", "less": "<", "equal": "=="}
_BITWISE_OPERATORS = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_BOOL_OPERATORS = {"add": "||", "bitwise_or": "||", "multiply": "&&", "bitwise_and": "&&", "equal": "=="}
_BOOL_OPERATORS |= {"subtract": "!=", "bitwise_xor": "!="}


def word_count(dtype: DType) -> int:
    """Return the number of words in one element. A complex element has the words of both its parts."""
    return max(dtype.itemsize // 4, 1)


def to_words(array: np.ndarray) -> np.ndarray:
    """Return the elements of `array` as the GPU stores them, in a flat uint32 array."""
    flat = np.ravel(array)
    if flat.itemsize < 4:
        flat = flat.astype(int32) if flat.dtype.kind in "biu" else flat.view(np.uint16).astype(int32)
    return flat.view(uint32)


def from_words(words: np.ndarray, dtype: DType) -> np.ndarray:
    """Return the flat array of `dtype` that `words` stores. This is the inverse of `to_words`."""
    return (words if dtype.itemsize >= 4 else words.astype(f"u{dtype.itemsize}")).view(dtype)


def type_name(dtype: DType) -> str:
    if dtype.kind == "b":
        return "bool"
    return "vec2u" if dtype.itemsize == 8 else f"{dtype.kind}32"


def from_bits(bits: str, dtype: DType) -> str:
    """Return the value of `dtype` that the word, or pair of words, `bits` stores."""
    return f"({bits} != 0u)" if dtype.kind == "b" else f"bitcast<{type_name(dtype)}>({bits})"


def to_bits(x: str, dtype: DType) -> str:
    """Return the word, or pair of words, that stores `x`."""
    if dtype.kind == "b":
        return f"u32({x})"
    return x if dtype.itemsize == 8 else f"bitcast<u32>({x})"


def constant(array: np.ndarray) -> str:
    """Return an expression for a scalar constant.

    A 32-bit constant is added to `runtime_zero`, a variable that every shader sets to 0 when it starts, because the
    shader compiler rejects a constant expression that is infinite or overflows.
    """
    bits = [f"{word:#x}u" for word in to_words(array).tolist()]
    if array.dtype.kind == "b":
        return str(bool(array)).lower()
    return f"vec2u({', '.join(bits)})" if len(bits) == 2 else from_bits(f"{bits[0]} + runtime_zero", array.dtype)


def _wrap_around(x: str, dtype: DType) -> str:
    """Return the 32-bit integer `x` wrapped around to the range of `dtype`, if that dtype is narrower."""
    unused_bits = 32 - 8 * dtype.itemsize
    return f"((({x}) << {unused_bits}u) >> {unused_bits}u)" if unused_bits > 0 else f"({x})"


def _library_function(opcode: str, dtype: DType) -> str | None:
    """Return the name of the function in the `.wgsl` files that implements `opcode`, or None if there is none."""
    names = [f"{opcode}_{dtype.kind}{32 * word_count(dtype)}"]
    if dtype == int64:  # Where the sign makes no difference, the library has only the unsigned function.
        names.append(f"{opcode}_u64")
    return next((name for name in names if name in definitions()), None)


def apply_opcode(opcode: str, dtype: DType, args: Sequence[str]) -> str:
    """Return the expression that applies `opcode` to `args`, which must be names of variables of `dtype`."""
    x, y = args[0], args[-1]
    if (function := _library_function(opcode, dtype)) is not None:
        return f"{function}({', '.join(args)})"
    match opcode:
        case "where":
            return f"select({y}, {args[1]}, {x})"
        case "not_equal":
            return f"!{apply_opcode('equal', dtype, args)}"
        case "less_equal":
            return f"({apply_opcode('less', dtype, args)} || {apply_opcode('equal', dtype, args)})"
        case "maximum" | "minimum":
            x_wins = apply_opcode("less", dtype, [y, x] if opcode == "maximum" else [x, y])
            x_is_nan = apply_opcode("not_equal", dtype, [x, x])
            return f"select({y}, {x}, {x_wins} || {x_is_nan})"
        case "bitwise_invert":
            return f"!{x}" if dtype.kind == "b" else _wrap_around(f"~{x}", dtype)
    if dtype.kind == "b":
        if opcode == "abs":
            return x
        return f"(!{x} && {y})" if opcode == "less" else f"({x} {_BOOL_OPERATORS[opcode]} {y})"
    if opcode in _BITWISE_OPERATORS:
        return f"({x} {_BITWISE_OPERATORS[opcode]} {y})"
    if opcode in _OPERATORS and dtype.itemsize < 8:
        result = f"({x} {_OPERATORS[opcode]} {y})"
        return result if opcode in ("less", "equal") else _wrap_around(result, dtype)
    if dtype.kind in "iu":
        expressions = {
            "negative": f"{type_name(dtype)}() - {x}",
            "abs": f"abs({x})",
            "bitwise_left_shift": f"{x} << u32({y})",
            "bitwise_right_shift": f"{x} >> u32({y})",
        }
        return _wrap_around(expressions[opcode], dtype)
    raise unsupported_error(opcode)


def unsupported_error(function: str) -> TypeError:
    """Return the error for a math function that the library implements only in float32."""
    return TypeError(
        f"WebGPU has no {function} in float64, which complex functions need too; use float32, or "
        'move the tensor with .to("cpu")'
    )


def cast(x: str, source: DType, target: DType) -> str:
    """Return the expression that converts `x` from `source` to `target`."""
    if source == target:
        return x
    if target.kind == "b":
        return apply_opcode("not_equal", source, [x, constant(np.zeros((), source))])
    if source.kind == "b":
        return f"select({constant(np.zeros((), target))}, {constant(np.ones((), target))}, {x})"
    if source.kind == "f" and target.kind == "f":
        return f"f32_to_f64({x})" if target == float64 else f"f64_to_f32({x})"
    if source.kind == "f":
        return cast(f"f64_to_i64({cast(x, source, float64)})", int64, target)
    if source.itemsize == 8:
        if target.kind == "f":
            return f"{source.kind}64_to_f{8 * target.itemsize}({x})"
        return x if target.itemsize == 8 else _wrap_around(from_bits(f"{x}.x", target), target)
    if target.itemsize == 8:
        wide, dtype = (f"widen_signed({x})", int64) if source.kind == "i" else (f"widen_unsigned({x})", uint64)
        return cast(wide, dtype, target)
    return f"f32({x})" if target.kind == "f" else _wrap_around(f"bitcast<{type_name(target)}>({x})", target)


def bitcast(x: str, source: DType, target: DType) -> str:
    return x if source.itemsize == 8 else _wrap_around(f"bitcast<{type_name(target)}>({x})", target)
