"""Scalar opcodes as LLVM instructions on vectors. No fast-math flag is set, and no product is contracted into a sum."""

import platform
import struct
import sys
from collections.abc import Sequence

from wengert.backends.cpu.builder import Function, Register, Variable, vector
from wengert.core.dtypes import DType, Scalar

_ON_WINDOWS, _WINDOWS_NAMES = sys.platform == "win32", {"hypotf": "_hypotf"}
_COMPLEX = "{double, double}"

# For each opcode, the instruction on floats, signed integers, unsigned integers and bools.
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
_OTHERS = (
    "where",
    "negative",
    "bitwise_invert",
    "maximum",
    "minimum",
    "constant",
    "cast",
    "bitcast",
    "load",
    "position",
)


def is_library_call(opcode: str, dtype: DType) -> bool:
    inline = opcode in _BINARY or opcode in _COMPARISONS or opcode in _INTRINSICS or opcode in _OTHERS
    return not inline or (opcode == "fmod" and dtype.kind == "f")


def element(dtype: DType) -> str:
    """The type in registers."""
    return "i1" if dtype.kind == "b" else in_memory(dtype)


def in_memory(dtype: DType) -> str:
    return {4: "float", 8: "double"}[dtype.itemsize] if dtype.kind == "f" else f"i{8 * dtype.itemsize}"


def suffix(type: Register) -> str:
    """How a vector type is spelled in the name of an intrinsic."""
    return f"v{type.lanes}" + {"float": "f32", "double": "f64", "ptr": "p0"}.get(type.element, type.element)


def constant(f: Function, number: Scalar, dtype: DType, lanes: int) -> Register:
    text = f"0x{struct.pack('>d', number).hex()}" if dtype.kind == "f" else str(int(number.real))
    return f.constant(vector(element(dtype), lanes), f"splat ({element(dtype)} {text})")


def operate(f: Function, opcode: str, dtype: DType, args: Sequence[Register]) -> Register:
    """`opcode` on operands of `dtype`."""
    x, column = args[0], "fiub".index(dtype.kind)
    if is_library_call(opcode, dtype):
        return library_call(f, opcode, args)
    if opcode in _BINARY:
        return x.apply(_BINARY[opcode][column], args[1])
    if opcode in _COMPARISONS:
        return x.apply(_COMPARISONS[opcode][column], args[1], vector("i1", x.lanes))
    if opcode in _INTRINSICS and dtype.kind == "f":
        return f.call(x.type, f"llvm.{_INTRINSICS[opcode]}.{suffix(x)}", *args)
    match opcode:
        case "where":
            return f.select(*args)
        case "negative":
            return f.emit(x.type, f"fneg {x}") if dtype.kind == "f" else constant(f, 0, dtype, x.lanes) - x
        case "bitwise_invert":
            return x.apply("xor", constant(f, -1, dtype, x.lanes))
        case "abs":
            return operate(f, "maximum", dtype, [x, operate(f, "negative", dtype, args)]) if dtype.kind == "i" else x
    y = args[1]
    chosen = f.select(operate(f, "less", dtype, [y, x] if opcode == "maximum" else [x, y]), x, y)  # y if either is NaN
    return f.select(operate(f, "not_equal", dtype, [x, x]), x, chosen) if dtype.kind == "f" else chosen


def multiply_add(f: Function, x: Register, y: Register, z: Register) -> Register:
    """Rounded once where the processor has an instruction for it."""
    return f.call(x.type, f"llvm.fmuladd.{suffix(x)}", x, y, z)


def _first(f: Function, count: Register, lanes: int) -> Register:
    ramp = f.constant(vector("i32", lanes), f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>")
    return ramp.apply("icmp slt", f.splat(count.convert("trunc", "i32"), lanes), vector("i1", lanes))


def load_first(f: Function, place: Register, rest: Register, count: Register) -> Register:
    """A vector that is like `rest` after `count` elements, beyond which no memory is touched."""
    mask, alignment = _first(f, count, rest.lanes), f.constant("i32", "1")
    return f.call(rest.type, f"llvm.masked.load.{suffix(rest)}.p0", place, alignment, mask, rest)


def store_first(f: Function, place: Register, x: Register, count: Register) -> None:
    f.call("void", f"llvm.masked.store.{suffix(x)}.p0", x, place, f.constant("i32", "1"), _first(f, count, x.lanes))


def library_call(f: Function, name: str, args: Sequence[Register]) -> Register:
    """A function of C's math library, called for one lane after another."""
    x = args[0]
    result, full = Variable(f, x), name + "f" * (x.element == "float")
    with f.loop(0, x.lanes) as lane:
        numbers = [f.emit(x.element, f"extractelement {arg}, {lane}") for arg in args]
        number = f.call(x.element, _WINDOWS_NAMES.get(full, full) if _ON_WINDOWS else full, *numbers)
        result.set(f.emit(x.type, f"insertelement {result.get()}, {number}, {lane}"))
    return result.get()


def _complex_result(f: Function, name: str, doubles: Sequence[Register]) -> Register:
    """Windows on x86 passes complex numbers by their addresses, the result's first. Others use pairs of registers."""
    if not (_ON_WINDOWS and platform.machine() == "AMD64"):
        return f.call(_COMPLEX, name, *doubles)
    places = [f.reserve(_COMPLEX) for _ in range(1 + len(doubles) // 2)]
    for n, x in enumerate(doubles):
        (places[1 + n // 2] + 8 * (n % 2)).store(x)
    f.call("void", name, *places)
    return places[0].load(_COMPLEX)


def complex_call(f: Function, name: str, part: int, args: Sequence[Register]) -> Register:
    """One part of a function of C's complex math library."""
    result = Variable(f, args[0])
    with f.loop(0, args[0].lanes) as lane:
        pair = _complex_result(f, name, [f.emit("double", f"extractelement {arg}, {lane}") for arg in args])
        number = f.emit("double", f"extractvalue {pair}, {part}")
        result.set(f.emit(result.type, f"insertelement {result.get()}, {number}, {lane}"))
    return result.get()


def cast(f: Function, x: Register, source: DType, target: DType) -> Register:
    type = vector(element(target), x.lanes)
    if type == x.type:
        return x
    if target.kind == "b":
        return operate(f, "not_equal", source, [x, constant(f, 0, source, x.lanes)])
    if source.kind == "f" and target.kind == "f":
        return x.convert("fpext" if target.itemsize > source.itemsize else "fptrunc", type)
    if target.kind == "f":
        return x.convert("sitofp" if source.kind == "i" else "uitofp", type)
    if source.kind != "f":
        narrows = target.itemsize < source.itemsize
        return x.convert("trunc" if narrows else "sext" if source.kind == "i" else "zext", type)
    return f.emit(type, f"freeze {x.convert('fptosi', type)}")  # a float that does not fit would give poison
