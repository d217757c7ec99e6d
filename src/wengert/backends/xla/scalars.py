"""Scalar expressions as StableHLO ops on whole arrays."""

from collections.abc import Callable, Sequence

import numpy as np

from wengert.backends.xla import mathlib
from wengert.backends.xla.text import Hlo, Writer
from wengert.core.dtypes import real_of
from wengert.core.ir.scalar import Expr, call, literal, select, walk
from wengert.core.shapes import broadcast_shapes
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import broadcast
from wengert.ops.elementwise import isnan
from wengert.ops.pointwise import where

_NAMES = {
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
_ON_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_REPEATED = ("broadcast_in_dim", "constant")
# XLA rewrites an op on the result of one of these by the rules of real numbers: `a / b / c` becomes `a / (b * c)`,
# which may overflow. It regroups sums and products where an operand is a constant.
_REWRITTEN = {
    "divide": ("divide", "exponential", "power"),
    "multiply": ("exponential",),
    "log": ("exponential", "power"),
    "pow": ("exponential", "power"),
    "sqrt": ("multiply",),
}
_REGROUPED = {"add": ("add", "subtract"), "subtract": ("add", "subtract"), "multiply": ("multiply",)}
_DIRECTIONS = {"less": "LT", "less_equal": "LE", "equal": "EQ", "not_equal": "NE"}


def _expansion(node: Expr, platform: str | None) -> Callable[..., Expr] | None:
    """The node in terms of others, where StableHLO has no op for it."""
    source, target = node.args[0].dtype, node.dtype
    if node.opcode in ("maximum", "minimum") and source.kind == "f" and platform == "cpu":
        # XLA would know the plain op, and give a large array to a library that drops NaN.
        return lambda x, y: select((x > y if node.opcode == "maximum" else x < y) | call("not_equal", x, x), x, y)
    if node.opcode == "abs" and source.kind in "bu":
        return lambda x: x
    if node.opcode == "cast" and target.kind == "b":
        return lambda x: call("not_equal", x, 0)
    if node.opcode == "cast" and source.kind == "c" and target.kind != "c":
        return lambda z: Expr("real", (z,), real_of(source)).cast(target)
    if node.opcode == "cast" and target.kind == "c" and source.kind != "c":
        return lambda x: Expr("complex", (x.cast(real_of(target)), literal(0, real_of(target))), target)
    return (mathlib.COMPLEX if source.kind == "c" else mathlib.REAL).get(node.opcode)


def opaque(x: Hlo) -> Value:
    """The same floats, in a form that XLA's simplifier does not see through. It still fuses, unlike a barrier."""
    return where(isnan(x), np.nan, x)


def _as_written(opcode: str, args: list[Hlo]) -> list[Value]:
    has_constant = any(x.origin.opcode in _REPEATED for x in args)
    origins = _REWRITTEN.get(opcode, ()) + _REGROUPED.get(opcode, ()) * has_constant
    return [opaque(x) if x.origin.opcode in origins else x for x in args]


def _instruction(writer: Writer, node: Expr, args: list[Value]) -> Value:
    if isinstance(node.detail, bytes):
        return np.frombuffer(node.detail, node.dtype).reshape(())
    if (expansion := _expansion(node, writer.platform)) is not None:
        return rendered(writer, expansion, args)
    opcode, kind, shape = node.opcode, args[-1].dtype.kind, broadcast_shapes(node.opcode, *[x.shape for x in args])
    first, *others = [writer.lifted(broadcast(writer.lifted(x), shape)) for x in args]
    if kind == "f" and writer.platform:
        first, *others = map(writer.lifted, _as_written(opcode, [first, *others]))
    gives = ArrayType(shape, node.dtype)
    if opcode == "divide" and kind == "f" and writer.platform and others[0].origin.opcode in _REPEATED:
        # XLA would multiply by the reciprocal, and 49 / 49 would not be 1.
        others = [writer.lifted(where(isnan(first), first, others[0]))]
    if opcode in _DIRECTIONS:
        direction = f"#stablehlo<comparison_direction {_DIRECTIONS[opcode]}>"
        return first.then("compare", *others, gives=gives, comparison_direction=direction)
    if opcode == "bitwise_right_shift":
        opcode = "shift_right_arithmetic" if kind == "i" else "shift_right_logical"
    return first.then((kind == "b" and _ON_BOOLS.get(opcode)) or _NAMES.get(opcode, opcode), *others, gives=gives)


def rendered(writer: Writer, expression: Callable[..., Expr], args: Sequence[Value]) -> Value:
    """Its shape is that of the arguments which the expression uses."""
    inputs = [
        Expr("input", (), x.dtype) if isinstance(x, Hlo) or x.shape else literal(np.asarray(x), x.dtype) for x in args
    ]
    values, root = dict(zip(inputs, args, strict=True)), expression(*inputs)
    for node in walk([root]):
        if node not in values:
            values[node] = _instruction(writer, node, [values[arg] for arg in node.args])
    return values[root]
