"""Renders the scalar expression of an elementwise op as StableHLO ops on whole arrays.

XLA's algebraic simplifier treats floats as real numbers, which changes results. This module also hides operands from
the simplifier where that would happen.

An `Expr` is a node of a scalar expression. An `Hlo` is a tracer for a value of the StableHLO code, and its `producer`
is the StableHLO op that computes the value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from wengert.backends.xla import mathlib
from wengert.backends.xla.writer import Hlo, Writer
from wengert.core.dtypes import real_of
from wengert.core.ir.scalar import Expr, call, literal, select, walk
from wengert.core.shapes import broadcast_shapes
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import broadcast
from wengert.ops.elementwise import isnan
from wengert.ops.pointwise import where

# The StableHLO names of scalar opcodes. An opcode that is not listed has the same name in StableHLO.
_HLO_OPCODES = {
    "negative": "negate",
    "fmod": "remainder",
    "pow": "power",
    "rint": "round_nearest_even",
    "exp": "exponential",
    "expm1": "exponential_minus_one",
    "log1p": "log_plus_one",
    "sin": "sine",
    "cos": "cosine",
    "where": "select",
    "cast": "convert",
    "bitcast": "bitcast_convert",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_invert": "not",
    "bitwise_left_shift": "shift_left",
}
_HLO_OPCODES_FOR_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_COMPARISON_DIRECTIONS = {"less": "LT", "less_equal": "LE", "equal": "EQ", "not_equal": "NE"}

# For a scalar opcode, the StableHLO producers of an operand that the simplifier would merge with that opcode. For
# example, `a / b / c` would become `a / (b * c)`, which may overflow.
_MERGED_PRODUCERS = {
    "divide": ("divide", "exponential", "power"),
    "multiply": ("exponential",),
    "log": ("exponential", "power"),
    "pow": ("exponential", "power"),
    "sqrt": ("multiply",),
}
# The simplifier reassociates these sums and products only if an operand is a constant or a broadcast.
_REASSOCIATED_PRODUCERS = {"add": ("add", "subtract"), "subtract": ("add", "subtract"), "multiply": ("multiply",)}
_CONSTANT_OR_BROADCAST = ("constant", "broadcast_in_dim")


def render_expression(writer: Writer, expression: Callable[..., Expr], args: Sequence[Value]) -> Value:
    """Apply `expression` to arrays. The result has the broadcast shape of only the arguments that it depends on."""
    # A NumPy scalar becomes a literal, so that `expression` can specialize on its value, as `pow` does.
    inputs = [
        Expr("input", (), x.dtype) if isinstance(x, Hlo) or x.shape else literal(np.asarray(x), x.dtype) for x in args
    ]
    values = dict(zip(inputs, args, strict=True))
    root = expression(*inputs)
    for node in walk([root]):
        if node not in values:
            values[node] = _render_node(writer, node, [values[arg] for arg in node.args])
    return values[root]


def _render_node(writer: Writer, node: Expr, args: list[Value]) -> Value:
    if isinstance(node.detail, bytes):  # A constant.
        return np.frombuffer(node.detail, node.dtype).reshape(())
    if (decomposition := _find_decomposition(node, writer.platform)) is not None:
        return render_expression(writer, decomposition, args)
    opcode, kind = node.opcode, args[-1].dtype.kind
    result_type = ArrayType(broadcast_shapes(opcode, *[x.shape for x in args]), node.dtype)
    operands = [writer.as_hlo(broadcast(writer.as_hlo(x), result_type.shape)) for x in args]
    is_for_export = writer.platform is None  # An exported module has no workarounds for XLA's simplifier.
    if kind == "f" and not is_for_export:
        operands = _prevent_simplification(writer, opcode, operands)
    first, *others = operands
    if opcode in _COMPARISON_DIRECTIONS:
        direction = f"#stablehlo<comparison_direction {_COMPARISON_DIRECTIONS[opcode]}>"
        return first.emit("compare", *others, result_type=result_type, comparison_direction=direction)
    return first.emit(_hlo_opcode(opcode, kind), *others, result_type=result_type)


def _hlo_opcode(opcode: str, kind: str) -> str:
    """Return the StableHLO name of `opcode`, for operands whose dtype is of `kind`."""
    if opcode == "bitwise_right_shift":
        return "shift_right_arithmetic" if kind == "i" else "shift_right_logical"
    if kind == "b" and opcode in _HLO_OPCODES_FOR_BOOLS:
        return _HLO_OPCODES_FOR_BOOLS[opcode]
    return _HLO_OPCODES.get(opcode, opcode)


def _find_decomposition(node: Expr, platform: str | None) -> Callable[..., Expr] | None:
    """Return a function that computes `node` with other opcodes, or None if StableHLO has a suitable op."""
    source, target = node.args[0].dtype, node.dtype
    if node.opcode in ("maximum", "minimum") and source.kind == "f" and platform == "cpu":
        # XLA would recognize the plain op, and hand a large array to a library that does not propagate NaN.
        return lambda x, y: select((x > y if node.opcode == "maximum" else x < y) | call("not_equal", x, x), x, y)
    if node.opcode == "abs" and source.kind in "bu":
        return lambda x: x
    if node.opcode == "cast" and target.kind == "b":
        return lambda x: call("not_equal", x, 0)
    if node.opcode == "cast" and source.kind == "c" and target.kind != "c":
        return lambda z: Expr("real", (z,), real_of(source)).cast(target)
    if node.opcode == "cast" and target.kind == "c" and source.kind != "c":
        return lambda x: Expr("complex", (x.cast(real_of(target)), literal(0, real_of(target))), target)
    return (mathlib.COMPLEX_FUNCTIONS if source.kind == "c" else mathlib.REAL_FUNCTIONS).get(node.opcode)


def hide_from_simplifier(x: Hlo) -> Value:
    """Return the same floats in a form that XLA's simplifier cannot analyze. Unlike a barrier, this still fuses."""
    return where(isnan(x), np.nan, x)


def _prevent_simplification(writer: Writer, opcode: str, operands: list[Hlo]) -> list[Hlo]:
    """Disguise the operands, so that XLA computes the floating-point `opcode` as written."""
    unsafe_producers = _MERGED_PRODUCERS.get(opcode, ())
    if any(x.producer.opcode in _CONSTANT_OR_BROADCAST for x in operands):
        unsafe_producers += _REASSOCIATED_PRODUCERS.get(opcode, ())
    operands = [
        writer.as_hlo(hide_from_simplifier(x)) if x.producer.opcode in unsafe_producers else x for x in operands
    ]
    if opcode == "divide" and operands[1].producer.opcode in _CONSTANT_OR_BROADCAST:
        # XLA would multiply by the reciprocal of such a divisor, and 49 / 49 would not be 1. This `where` makes the
        # divisor look different for each element. It changes the divisor only where the quotient is NaN anyway.
        dividend, divisor = operands
        return [dividend, writer.as_hlo(where(isnan(dividend), dividend, divisor))]
    return operands
