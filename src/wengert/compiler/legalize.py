"""Rewrites a plan so that backends never see a half-precision or a complex number.

A float16 or bfloat16 is stored as a uint16 and computed in float32. The conversions are written with integer ops,
because LLVM may compile its own conversions to calls of library routines that are not available.

A complex number becomes two adjacent floats. Functions such as the complex `exp` use a new opcode, `complex_library`.
Its `detail` holds the name of a function in C's complex math library, and 0 or 1 to select the real or the imaginary
part of the result. Its operands are the real and imaginary parts of the function's arguments, as float64.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from wengert.compiler.kernels import (
    Access,
    HostCall,
    LoopNest,
    Plan,
    Step,
    Store,
    StridedView,
    access_of,
    bodies_of,
    own_buffers,
    walk_steps,
)
from wengert.core.dtypes import DType, float16, float32, float64, is_half, real_of, uint16, uint32
from wengert.core.ir.scalar import Expr, call, equal, isnan, literal, rewrite, select

ComplexParts = tuple[Expr, Expr]  # The real part and the imaginary part.


def legalize(plan: Plan) -> Plan:
    """Rewrite the steps and the buffers of `plan` in place, and return it."""
    _legalize_steps(plan.steps)
    for buffer in {buffer for step in walk_steps(plan.steps) for buffer in own_buffers(step)}:
        if buffer.dtype.kind == "c":
            buffer.dtype = real_of(buffer.dtype)
            buffer.size *= 2
        elif is_half(buffer.dtype):
            buffer.dtype = uint16
    return plan


def _legalize_steps(steps: list[Step]) -> None:
    for position, step in enumerate(steps):
        if isinstance(step, LoopNest) and any(is_half(x.dtype) or x.dtype.kind == "c" for x in step.nodes):
            stores = step.with_roots(rewrite(step.roots(), _split_complex_node))
            nest = replace(step, stores=[part for store in stores for part in _split_complex_store(store)])
            steps[position] = replace(nest, stores=nest.with_roots(_replace_half_precision(nest.roots())))
        elif isinstance(step, HostCall):
            step.args = [StridedView(_part_access(access, 0), type) for access, type in step.args]
            step.results = [StridedView(_part_access(access, 0), type) for access, type in step.results]
        for body in bodies_of(step):
            _legalize_steps(body)


# Complex numbers


def _part_access(access: Access, part: int) -> Access:
    """Return the access to the real (0) or imaginary (1) parts of a complex buffer, counted in floats."""
    if access.buffer.dtype.kind != "c":
        return access
    return Access(access.buffer, 2 * access.offset + part, tuple(2 * stride for stride in access.strides))


def _split_complex_store(store: Store) -> Iterator[Store]:
    """Yield one store for each part of a complex value, which `_split_complex_node` has already split."""
    if store.value.dtype.kind != "c":
        yield store
        return
    for part, value in enumerate(store.value.args):
        dynamic_offset = None if store.dynamic_offset is None else 2 * store.dynamic_offset
        yield Store(_part_access(store.access, part), value, store.combine, dynamic_offset)


def _split_complex_node(node: Expr) -> Expr:
    """Rewrite a node whose complex operands all have the form `complex(real_part, imag_part)`.

    A complex result gets that form too, and any other result is computed from the parts alone.
    """
    operands = [(x.args[0], x.args[1]) for x in node.args if x.dtype.kind == "c"]
    if node.dtype.kind == "c":
        return node if node.opcode == "complex" else Expr("complex", _result_parts(node, operands), node.dtype)
    if not operands:
        return node
    (a, b), (c, d) = operands[0], operands[-1]  # The operands are a + bi and, if there are two, c + di.
    if node.opcode == "cast":
        return ~equal(a, 0) | ~equal(b, 0) if node.dtype.kind == "b" else a.cast(node.dtype)
    is_equal = equal(a, c) & equal(b, d)
    return {"real": a, "imag": b, "equal": is_equal, "not_equal": ~is_equal}[node.opcode]


def _result_parts(node: Expr, operands: list[ComplexParts]) -> ComplexParts:
    """Return the two parts of a complex `node`, given the parts of its complex `operands`."""
    dtype = real_of(node.dtype)
    if (number := node.number) is not None:
        return literal(number.real, dtype), literal(number.imag, dtype)
    if (access := access_of(node)) is not None:
        offsets = tuple(2 * offset for offset in node.args)  # A dynamic offset, if there is one, must count floats.
        real_part, imag_part = (Expr("load", offsets, dtype, _part_access(access, part)) for part in (0, 1))
        return real_part, imag_part
    if not operands:  # This is a cast from a real dtype.
        return node.args[0].cast(dtype), literal(0, dtype)
    (a, b), (c, d) = operands[0], operands[-1]  # The operands are a + bi and, if there are two, c + di.
    match node.opcode:
        case "cast":
            return a.cast(dtype), b.cast(dtype)
        case "where":
            return select(node.args[0], a, c), select(node.args[0], b, d)
        case "add" | "subtract":
            return call(node.opcode, a, c), call(node.opcode, b, d)
        case "negative":
            return -a, -b
        case "multiply":
            return a * c - b * d, a * d + b * c
        case "divide":
            return _complex_divide(a, b, c, d)
        case "log2" | "log10":
            scale = 1 / math.log(2 if node.opcode == "log2" else 10)
            real_part, imag_part = _call_complex_library("log", operands)
            return real_part * scale, imag_part * scale
    return _call_complex_library(node.opcode, operands)


def _call_complex_library(name: str, operands: list[ComplexParts]) -> ComplexParts:
    """Call C's complex version of the function `name`, such as `cexp` for "exp", in double precision."""
    dtype = operands[0][0].dtype

    def result_part(part: int) -> Expr:
        args = tuple(x.cast(float64) for parts in operands for x in parts)
        return Expr("complex_library", args, float64, ("c" + name, part)).cast(dtype)

    return result_part(0), result_part(1)


def _complex_divide(a: Expr, b: Expr, c: Expr, d: Expr) -> ComplexParts:
    """Return (a + bi) / (c + di) by Smith's method, which avoids the overflow of computing c² + d²."""
    real_is_larger = abs(c) >= abs(d)
    divisor_is_zero = equal(c, 0) & equal(d, 0)
    larger, smaller = select(real_is_larger, c, d), select(real_is_larger, d, c)
    first, second = select(real_is_larger, a, b), select(real_is_larger, b, a)
    ratio = smaller / larger
    denominator = larger + smaller * ratio
    real_part = (first + second * ratio) / denominator
    imag_part = (second - first * ratio) / denominator
    return (
        select(divisor_is_zero, a / abs(c), real_part),
        select(divisor_is_zero, b / abs(c), select(real_is_larger, imag_part, -imag_part)),
    )


# Half precision


def _replace_half_precision(roots: list[Expr]) -> list[Expr]:
    """Return the expressions with each half-precision value replaced by its bits, as a uint16.

    During the rewrite, those bits are wrapped in a temporary `half` node, which tells their users the original dtype.
    """

    def unwrap(x: Expr) -> Expr:
        return x.args[0] if x.opcode == "half" else x

    def rewrite_node(node: Expr) -> Expr:
        returns_half = is_half(node.dtype)
        if not returns_half and not any(x.opcode == "half" for x in node.args):
            return node
        if node.opcode in ("load", "constant", "where", "bitcast"):  # These only move bits.
            result = Expr(
                node.opcode, tuple(map(unwrap, node.args)), uint16 if returns_half else node.dtype, node.detail
            )
            return Expr("half", (result,), node.dtype) if returns_half else result
        args = tuple(_half_bits_to_float32(x.args[0], x.dtype) if x.opcode == "half" else x for x in node.args)
        dtype = float32 if returns_half else node.dtype
        result = args[0].cast(dtype) if node.opcode == "cast" else Expr(node.opcode, args, dtype)
        return Expr("half", (_float32_to_half_bits(result, node.dtype),), node.dtype) if returns_half else result

    return list(map(unwrap, rewrite(roots, rewrite_node)))


def _half_bits_to_float32(half_bits: Expr, dtype: DType) -> Expr:
    """Convert the bits of a float16 or a bfloat16, as `dtype` says, to a float32."""
    bits = half_bits.cast(uint32)
    if dtype != float16:  # A bfloat16 is the upper 16 bits of a float32.
        return (bits << 16).bitcast(float32)
    shifted = (bits & 0x7FFF) << 13  # The exponent and the mantissa, at their positions in a float32.
    is_inf_or_nan = shifted >= 0x7C00 << 13
    # The exponent biases differ by 112. Correcting that with a multiplication also handles subnormal numbers.
    rescaled = (shifted.bitcast(float32) * 2.0**112).bitcast(uint32)
    magnitude = select(is_inf_or_nan, shifted | 0x7F800000, rescaled)
    sign = (bits & 0x8000) << 16
    return (magnitude | sign).bitcast(float32)


def _float32_to_half_bits(x: Expr, dtype: DType) -> Expr:
    """Round a float32 to the nearest float16 or bfloat16, as `dtype` says, with ties to even. Return its bits."""
    bits = x.bitcast(uint32)
    # Adding just under half a unit in the last place, plus the last bit that is kept, makes truncation round to even.
    if dtype != float16:
        return select(isnan(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).cast(uint16)
    magnitude = abs(x)
    normal = (magnitude.bitcast(uint32) - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    # Adding 0.5 rounds a tiny number to a multiple of 2**-24, the spacing of subnormal float16 numbers.
    subnormal = (magnitude + 0.5).bitcast(uint32) - int(np.float32(0.5).view(uint32))
    rounded = select(magnitude < 2.0**-14, subnormal, select(magnitude < 65536, normal, 0x7C00))  # 0x7C00 is infinity.
    sign = bits >> 16 & 0x8000
    return (select(isnan(x), 0x7E00, rounded) | sign).cast(uint16)
