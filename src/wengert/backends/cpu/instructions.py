"""Emits the scalar opcodes of the kernel IR as LLVM instructions on vectors.

No fast-math flag is set, so LLVM neither reorders float arithmetic nor contracts a product and a sum into an FMA.
"""

from __future__ import annotations

import platform
import struct
import sys
from collections.abc import Sequence
from functools import cache

from wengert.backends.cpu.builder import Function, Register, StackSlot, vector
from wengert.core.dtypes import DType, Scalar

_ON_WINDOWS = sys.platform == "win32"
_WINDOWS_NAMES = {"hypotf": "_hypotf"}
_COMPLEX = "{double, double}"

# For each opcode, the instruction on floats, signed integers, unsigned integers and bools.
_KINDS = "fiub"
_BINARY = {
    "add": ("fadd", "add", "add", "or"),
    "subtract": ("fsub", "sub", "sub", "xor"),
    "multiply": ("fmul", "mul", "mul", "and"),
    "divide": ("fdiv", "sdiv", "udiv", ""),
    "fmod": ("", "srem", "urem", ""),
    "bitwise_and": ("", "and", "and", "and"),
    "bitwise_or": ("", "or", "or", "or"),
    "bitwise_xor": ("", "xor", "xor", "xor"),
    "bitwise_left_shift": ("", "shl", "shl", ""),
    "bitwise_right_shift": ("", "ashr", "lshr", ""),
}
_COMPARISONS = {
    "less": ("fcmp olt", "icmp slt", "icmp ult", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne", "icmp ne"),
}
_INTRINSICS = {"abs": "fabs"} | {name: name for name in ("sqrt", "fma", "copysign", "floor", "ceil", "trunc", "rint")}
_INLINE_OPCODES = frozenset(_BINARY).union(
    _COMPARISONS,
    _INTRINSICS,
    ("where", "negative", "bitwise_invert", "maximum", "minimum", "constant", "cast", "bitcast", "load", "position"),
)


def is_library_call(opcode: str, dtype: DType) -> bool:
    """Return whether LLVM has no instruction for the opcode, so that `operate` calls C's math library."""
    return opcode not in _INLINE_OPCODES or (opcode == "fmod" and dtype.kind == "f")


def register_type(dtype: DType) -> str:
    """Return the LLVM type of an element in a register. A bool is a bit there, but a byte in memory."""
    return "i1" if dtype.kind == "b" else memory_type(dtype)


def memory_type(dtype: DType) -> str:
    return {4: "float", 8: "double"}[dtype.itemsize] if dtype.kind == "f" else f"i{8 * dtype.itemsize}"


def _intrinsic_suffix(x: Register) -> str:
    """Return the vector type of `x` as the name of an intrinsic spells it, such as `v8f32`."""
    prefix = f"v{x.vector_width}" if x.vector_width > 1 else ""
    return prefix + {"float": "f32", "double": "f64", "ptr": "p0"}.get(x.element_type, x.element_type)


def _float_text(number: Scalar) -> str:
    """LLVM spells a float of either size as the hexadecimal bits of a double."""
    return f"0x{struct.pack('>d', number).hex()}"


@cache
def _table_text(table: tuple[float, ...]) -> str:
    return f"[{len(table)} x double] [{', '.join(f'double {_float_text(number)}' for number in table)}]"


def lookup(f: Function, table: tuple[float, ...], index: Register) -> Register:
    """Return the element of a constant table of float64 numbers at a scalar `index`."""
    return (f.global_constant(_table_text(table)) + index * 8).load("double")


def constant(f: Function, number: Scalar, dtype: DType, vector_width: int) -> Register:
    """Return a vector that has `number` in every SIMD lane."""
    text = _float_text(number) if dtype.kind == "f" else str(int(number.real))
    return f.splat(f.constant(register_type(dtype), text), vector_width)


def operate(f: Function, opcode: str, dtype: DType, args: Sequence[Register]) -> Register:
    """Emit the elementwise operation `opcode` on vectors of `dtype`."""
    x = args[0]
    kind = _KINDS.index(dtype.kind)
    if is_library_call(opcode, dtype):
        return library_call(f, opcode, args)
    if opcode in _BINARY:
        return x.apply(_BINARY[opcode][kind], args[1])
    if opcode in _COMPARISONS:
        return x.apply(_COMPARISONS[opcode][kind], args[1], vector("i1", x.vector_width))
    if opcode in _INTRINSICS and dtype.kind == "f":
        return f.call(x.type, f"llvm.{_INTRINSICS[opcode]}.{_intrinsic_suffix(x)}", *args)
    match opcode:
        case "where":
            return f.select(*args)
        case "negative":
            return f.emit(x.type, f"fneg {x}") if dtype.kind == "f" else constant(f, 0, dtype, x.vector_width) - x
        case "bitwise_invert":
            return x.apply("xor", constant(f, -1, dtype, x.vector_width))
        case "abs":
            return operate(f, "maximum", dtype, [x, operate(f, "negative", dtype, args)]) if dtype.kind == "i" else x
    return _extremum(f, opcode, dtype, x, args[1])


def _extremum(f: Function, opcode: str, dtype: DType, x: Register, y: Register) -> Register:
    """Emit `maximum` or `minimum`. As in NumPy, the result is NaN if either operand is NaN."""
    x_wins = operate(f, "less", dtype, [y, x] if opcode == "maximum" else [x, y])
    result = f.select(x_wins, x, y)  # This is `y` if either operand is NaN.
    if dtype.kind != "f":
        return result
    x_is_nan = operate(f, "not_equal", dtype, [x, x])
    if x.vector_width == 1:
        # If this case gave `x` itself, LLVM would merge both choices into a branch that the processor cannot predict.
        return f.if_else(x_is_nan, lambda: x.apply("fadd", x), lambda: result, unlikely=True)
    return f.select(x_is_nan, x, result)


def multiply_add(f: Function, x: Register, y: Register, z: Register) -> Register:
    """Emit `x * y + z`, as a fused multiply-add if the processor has that instruction."""
    return f.call(x.type, f"llvm.fmuladd.{_intrinsic_suffix(x)}", x, y, z)


def prefix_mask(f: Function, count: Register, vector_width: int) -> Register:
    """Return a vector of bools that is true in the first `count` SIMD lanes."""
    limit = f.splat(count.convert("trunc", "i32"), vector_width)
    return f.integer_vector("i32", range(vector_width)).apply("icmp slt", limit, vector("i1", vector_width))


def masked_load(f: Function, address: Register, fill: Register, count: Register) -> Register:
    """Load the first `count` SIMD lanes of a vector and take the others from `fill`, without reading their memory."""
    mask = prefix_mask(f, count, fill.vector_width)
    alignment = f.constant("i32", "1")
    return f.call(fill.type, f"llvm.masked.load.{_intrinsic_suffix(fill)}.p0", address, alignment, mask, fill)


def masked_store(f: Function, address: Register, x: Register, count: Register) -> None:
    """Store the first `count` SIMD lanes of `x`."""
    mask = prefix_mask(f, count, x.vector_width)
    alignment = f.constant("i32", "1")
    f.call("void", f"llvm.masked.store.{_intrinsic_suffix(x)}.p0", x, address, alignment, mask)


def library_call(f: Function, name: str, args: Sequence[Register]) -> Register:
    """Call a function of C's math library on each SIMD lane in turn."""
    x = args[0]
    symbol = name + "f" if x.element_type == "float" else name
    if _ON_WINDOWS:
        symbol = _WINDOWS_NAMES.get(symbol, symbol)
    result = StackSlot(f, x)
    with f.loop(0, x.vector_width) as lane:
        scalars = [f.extract_lane(arg, lane) for arg in args]
        scalar_result = f.call(x.element_type, symbol, *scalars, attributes="memory(none) willreturn")
        result.set(f.insert_lane(result.get(), lane, scalar_result))
    return result.get()


def complex_call(f: Function, name: str, part: int, args: Sequence[Register]) -> Register:
    """Call a function of C's complex math library on each SIMD lane in turn.

    Args:
        part: 0 to return the real part of the result, or 1 to return the imaginary part.
        args: The real and the imaginary part of each operand, as float64 vectors.
    """
    result = StackSlot(f, args[0])
    with f.loop(0, args[0].vector_width) as lane:
        scalars = [f.extract_lane(arg, lane) for arg in args]
        complex_result = _call_with_complex_abi(f, name, scalars)
        scalar_result = f.emit("double", f"extractvalue {complex_result}, {part}")
        result.set(f.insert_lane(result.get(), lane, scalar_result))
    return result.get()


def _call_with_complex_abi(f: Function, name: str, parts: Sequence[Register]) -> Register:
    """Call a C function that takes and returns complex numbers, in the calling convention of this system.

    Windows on x86 passes them by address, with the result's address first. Other systems use pairs of registers.
    """
    if not (_ON_WINDOWS and platform.machine() == "AMD64"):
        return f.call(_COMPLEX, name, *parts)
    result = f.alloca(_COMPLEX)
    operands = [f.alloca(_COMPLEX) for _ in range(len(parts) // 2)]
    for n, part in enumerate(parts):
        (operands[n // 2] + 8 * (n % 2)).store(part)
    f.call("void", name, result, *operands)
    return result.load(_COMPLEX)


def cast(f: Function, x: Register, source: DType, target: DType) -> Register:
    """Convert a vector from the dtype `source` to the dtype `target`."""
    type = vector(register_type(target), x.vector_width)
    if type == x.type:
        return x
    if target.kind == "b":
        return operate(f, "not_equal", source, [x, constant(f, 0, source, x.vector_width)])
    if source.kind == "f" and target.kind == "f":
        return x.convert("fpext" if target.itemsize > source.itemsize else "fptrunc", type)
    if target.kind == "f":
        return x.convert("sitofp" if source.kind == "i" else "uitofp", type)
    if source.kind == "f":
        # A float that is out of range converts to poison, which `freeze` turns into an arbitrary integer.
        return f.emit(type, f"freeze {x.convert('fptosi', type)}")
    if target.itemsize < source.itemsize:
        return x.convert("trunc", type)
    return x.convert("sext" if source.kind == "i" else "zext", type)
