"""Rewrites a plan so that backends meet no half and no complex number.

A half becomes its 16 bits, and is converted with integer ops: LLVM's conversions may call missing routines.
A complex number becomes two floats. `complex_library` is then the part `detail[1]` of the function `detail[0]` of C's
complex math library, whose operands are pairs of float64.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from wengert.compiler.kernels import (
    Access,
    HostCall,
    Nest,
    Plan,
    Repeat,
    Step,
    Store,
    Strided,
    access_of,
    buffers,
    flattened,
)
from wengert.core.dtypes import DType, float16, float32, float64, is_half, real_of, uint16, uint32
from wengert.core.ir.scalar import Expr, call, equal, isnan, literal, rewrite, select

Pair = tuple[Expr, Expr]


def _rewrite_steps(steps: list[Step]) -> None:
    for position, step in enumerate(steps):
        if isinstance(step, Nest) and any(is_half(x.dtype) or x.dtype.kind == "c" for x in step.nodes):
            parts = [part for store in step.with_roots(rewrite(step.roots(), _split)) for part in _stores(store)]
            nest = replace(step, stores=parts)
            steps[position] = replace(nest, stores=nest.with_roots(_as_bits(nest.roots())))
        elif isinstance(step, HostCall):
            step.args, step.results = (
                [Strided(_part(x, 0), type) for x, type in xs] for xs in (step.args, step.results)
            )
        elif isinstance(step, Repeat):
            _rewrite_steps(step.body)


def legalize(plan: Plan) -> Plan:
    """Changes the plan in place."""
    _rewrite_steps(plan.steps)
    steps = list(flattened(plan.steps))
    for buffer in {buffer for step in steps for buffer in buffers(step)}:
        if buffer.dtype.kind == "c":
            buffer.dtype, buffer.size = real_of(buffer.dtype), 2 * buffer.size
        elif is_half(buffer.dtype):
            buffer.dtype = uint16
    return plan


# Complex numbers


def _part(access: Access, part: int) -> Access:
    if access.buffer.dtype.kind != "c":
        return access
    return Access(access.buffer, 2 * access.offset + part, tuple(2 * stride for stride in access.strides))


def _stores(store: Store) -> Iterator[Store]:
    if store.value.dtype.kind != "c":
        yield store
        return
    for n, value in enumerate(store.value.args):
        yield Store(_part(store.access, n), value, store.combine, None if store.shift is None else 2 * store.shift)


def _split(node: Expr) -> Expr:
    """A complex node as `complex` of its parts, given that its operands are in that form already."""
    pairs = [(x.args[0], x.args[1]) for x in node.args if x.dtype.kind == "c"]
    if node.dtype.kind == "c":
        return node if node.opcode == "complex" else Expr("complex", _parts(node, pairs), node.dtype)
    if not pairs:
        return node
    (a, b), (c, d) = pairs[0], pairs[-1]
    if node.opcode == "cast":
        return ~equal(a, 0) | ~equal(b, 0) if node.dtype.kind == "b" else a.cast(node.dtype)
    same = equal(a, c) & equal(b, d)
    return {"real": a, "imag": b, "equal": same, "not_equal": ~same}[node.opcode]


def _parts(node: Expr, pairs: list[Pair]) -> Pair:
    dtype = real_of(node.dtype)
    if (number := node.number) is not None:
        return literal(number.real, dtype), literal(number.imag, dtype)
    if (access := access_of(node)) is not None:
        shift = tuple(2 * x for x in node.args)
        return Expr("load", shift, dtype, _part(access, 0)), Expr("load", shift, dtype, _part(access, 1))
    if not pairs:
        return node.args[0].cast(dtype), literal(0, dtype)
    (a, b), (c, d) = pairs[0], pairs[-1]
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
            return _divide(a, b, c, d)
        case "log2" | "log10":
            scale = 1 / math.log(int(node.opcode[3:]))
            return _library("log", 0, [(a, b)]) * scale, _library("log", 1, [(a, b)]) * scale
    return _library(node.opcode, 0, pairs), _library(node.opcode, 1, pairs)


def _library(name: str, part: int, pairs: list[Pair]) -> Expr:
    args = tuple(x.cast(float64) for pair in pairs for x in pair)
    return Expr("complex_library", args, float64, ("c" + name, part)).cast(pairs[0][0].dtype)


def _divide(a: Expr, b: Expr, c: Expr, d: Expr) -> Pair:
    """Smith's method, which squares nothing."""
    is_wide, by_zero = abs(c) >= abs(d), equal(c, 0) & equal(d, 0)
    large, small, first, second = (select(is_wide, x, y) for x, y in ((c, d), (d, c), (a, b), (b, a)))
    ratio = small / large
    size = large + small * ratio
    crossed = (second - first * ratio) / size
    return (
        select(by_zero, a / abs(c), (first + second * ratio) / size),
        select(by_zero, b / abs(c), select(is_wide, crossed, -crossed)),
    )


# Halves


def _as_bits(roots: list[Expr]) -> list[Expr]:
    """While the nodes are rewritten, a `half` node stands over the bits of each half to tell its dtype."""

    def change(node: Expr) -> Expr:
        if not is_half(node.dtype) and not any(x.opcode == "half" for x in node.args):
            return node
        if node.opcode in ("load", "constant", "where", "bitcast"):
            dtype = uint16 if is_half(node.dtype) else node.dtype
            result = Expr(node.opcode, tuple(map(bits, node.args)), dtype, node.detail)
            return Expr("half", (result,), node.dtype) if is_half(node.dtype) else result
        args = tuple(_widened(x.args[0], x.dtype) if x.opcode == "half" else x for x in node.args)
        dtype = float32 if is_half(node.dtype) else node.dtype
        result = args[0].cast(dtype) if node.opcode == "cast" else Expr(node.opcode, args, dtype)
        return Expr("half", (_narrowed(result, node.dtype),), node.dtype) if is_half(node.dtype) else result

    def bits(x: Expr) -> Expr:
        return x.args[0] if x.opcode == "half" else x

    return list(map(bits, rewrite(roots, change)))


def _widened(bits: Expr, dtype: DType) -> Expr:
    wide = bits.cast(uint32)
    if dtype != float16:
        return (wide << 16).bitcast(float32)
    moved = (wide & 0x7FFF) << 13
    # Multiplying corrects the exponent's bias, of subnormal numbers too.
    size = select(moved >= 0x7C00 << 13, moved | 0x7F800000, (moved.bitcast(float32) * 2.0**112).bitcast(uint32))
    return (size | (wide & 0x8000) << 16).bitcast(float32)


def _narrowed(x: Expr, dtype: DType) -> Expr:
    """Rounds to nearest, with ties to even."""
    bits = x.bitcast(uint32)
    if dtype != float16:
        return select(isnan(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).cast(uint16)
    size = abs(x)
    normal = (size.bitcast(uint32) - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = (size + 0.5).bitcast(uint32) - int(np.float32(0.5).view(uint32))  # the addition does the rounding
    finite = select(size < 2.0**-14, subnormal, select(size < 65536, normal, 0x7C00))
    return (select(isnan(x), 0x7E00, finite) | bits >> 16 & 0x8000).cast(uint16)
