"""Scalar opcodes as WGSL.

In memory an element is one word, or two if it has 64 bits. A narrower integer is kept extended to 32 bits.
"""

from collections.abc import Sequence

import numpy as np

from wengert.backends.webgpu.library import definitions
from wengert.core.dtypes import DType, float64, int32, int64, uint32, uint64

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "fmod": "%", "less": "<", "equal": "=="}
_BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_ON_BOOLS = {"add": "||", "bitwise_or": "||", "multiply": "&&", "bitwise_and": "&&", "equal": "=="}
_ON_BOOLS |= {"subtract": "!=", "bitwise_xor": "!="}


def words(dtype: DType) -> int:
    """Of a real element. A complex one has those of two."""
    return max(dtype.itemsize // 4, 1)


def to_words(array: np.ndarray) -> np.ndarray:
    flat = np.ravel(array)
    if flat.itemsize < 4:
        flat = flat.astype(int32) if flat.dtype.kind in "biu" else flat.view(np.uint16).astype(int32)
    return flat.view(uint32)


def from_words(flat: np.ndarray, dtype: DType) -> np.ndarray:
    return (flat if dtype.itemsize >= 4 else flat.astype(f"u{dtype.itemsize}")).view(dtype)


def type_name(dtype: DType) -> str:
    return "bool" if dtype.kind == "b" else "vec2u" if dtype.itemsize == 8 else f"{dtype.kind}32"


def loaded(bits: str, dtype: DType) -> str:
    return f"({bits} != 0u)" if dtype.kind == "b" else f"bitcast<{type_name(dtype)}>({bits})"


def stored(x: str, dtype: DType) -> str:
    return f"u32({x})" if dtype.kind == "b" else x if dtype.itemsize == 8 else f"bitcast<u32>({x})"


def constant(array: np.ndarray) -> str:
    """Hidden from the shader's compiler, which would refuse infinity or an overflow among constants."""
    bits = [f"{word:#x}u" for word in to_words(array).tolist()]
    if array.dtype.kind == "b":
        return str(bool(array)).lower()
    return f"vec2u({', '.join(bits)})" if len(bits) == 2 else loaded(f"{bits[0]} + unknown", array.dtype)


def _wrapped(x: str, dtype: DType) -> str:
    spare = 32 - 8 * dtype.itemsize
    return f"((({x}) << {spare}u) >> {spare}u)" if spare > 0 else f"({x})"


def _function(opcode: str, dtype: DType) -> str | None:
    """Where the sign makes no difference, int64 has those of uint64."""
    names = [f"{opcode}_{dtype.kind}{32 * words(dtype)}", *[f"{opcode}_u64"] * (dtype == int64)]
    return next((name for name in names if name in definitions()), None)


def operate(opcode: str, dtype: DType, args: Sequence[str]) -> str:
    """`opcode` on operands of `dtype`, which are names."""
    x, y = args[0], args[-1]
    if (function := _function(opcode, dtype)) is not None:
        return f"{function}({', '.join(args)})"
    match opcode:
        case "where":
            return f"select({y}, {args[1]}, {x})"
        case "not_equal":
            return f"!{operate('equal', dtype, args)}"
        case "less_equal":
            return f"({operate('less', dtype, args)} || {operate('equal', dtype, args)})"
        case "maximum" | "minimum":
            wins = operate("less", dtype, [y, x] if opcode == "maximum" else [x, y])
            return f"select({y}, {x}, {wins} || {operate('not_equal', dtype, [x, x])})"
        case "bitwise_invert":
            return f"!{x}" if dtype.kind == "b" else _wrapped(f"~{x}", dtype)
    if dtype.kind == "b":
        return x if opcode == "abs" else f"(!{x} && {y})" if opcode == "less" else f"({x} {_ON_BOOLS[opcode]} {y})"
    if opcode in _BITWISE:
        return f"({x} {_BITWISE[opcode]} {y})"
    if opcode in _OPERATORS and dtype.itemsize < 8:
        result = f"({x} {_OPERATORS[opcode]} {y})"
        return result if opcode in ("less", "equal") else _wrapped(result, dtype)
    if dtype.kind in "iu":
        others = {"negative": f"{type_name(dtype)}() - {x}", "abs": f"abs({x})"}
        others |= {"bitwise_left_shift": f"{x} << u32({y})", "bitwise_right_shift": f"{x} >> u32({y})"}
        return _wrapped(others[opcode], dtype)
    raise refusal(opcode)


def refusal(what: str) -> TypeError:
    return TypeError(
        f"WebGPU has no {what} in float64, which complex functions need too; use float32, or "
        'move the tensor with .to("cpu")'
    )


def cast(x: str, source: DType, target: DType) -> str:
    if source == target:
        return x
    if target.kind == "b":
        return operate("not_equal", source, [x, constant(np.zeros((), source))])
    if source.kind == "b":
        return f"select({constant(np.zeros((), target))}, {constant(np.ones((), target))}, {x})"
    if source.kind == "f" and target.kind == "f":
        return f"f32_to_f64({x})" if target == float64 else f"f64_to_f32({x})"
    if source.kind == "f":
        return cast(f"f64_to_i64({cast(x, source, float64)})", int64, target)
    if source.itemsize == 8:
        if target.kind == "f":
            return f"{source.kind}64_to_f{8 * target.itemsize}({x})"
        return x if target.itemsize == 8 else _wrapped(loaded(f"{x}.x", target), target)
    if target.itemsize == 8:
        wide, dtype = (f"widen_signed({x})", int64) if source.kind == "i" else (f"wide({x})", uint64)
        return cast(wide, dtype, target)
    return f"f32({x})" if target.kind == "f" else _wrapped(f"bitcast<{type_name(target)}>({x})", target)


def bitcast(x: str, source: DType, target: DType) -> str:
    return x if source.itemsize == 8 else _wrapped(f"bitcast<{type_name(target)}>({x})", target)
