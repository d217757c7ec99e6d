"""Scalar expressions: what an elementwise op computes, in terms that every backend renders.

The operands of an opcode share one dtype. The opcodes are:

- `add`, `subtract`, `multiply`, `negative`, `abs`, `maximum`, `minimum` (NaN wins; on bools add is or, multiply is and)
- `divide` and `fmod`, which on integers truncate and must not be given a divisor of 0 or -1
- `less`, `less_equal`, `equal`, `not_equal`, `where`
- `bitwise_and`, `bitwise_or`, `bitwise_xor`, `bitwise_invert`, and the two shifts, by less than the width
- `constant`, `bitcast`, `fma`
- `cast`, which from a float gives only int32 and int64 among the integers, and any one if the float does not fit
- `real`, `imag` and `complex`, which take complex numbers apart and make them
- any other name: the function of that name in C's math library, on floats or complex numbers
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter

import numpy as np

from wengert.core.arithmetic import Arithmetic
from wengert.core.dtypes import DType, Scalar, bool_, constant

COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})


class Expr(Arithmetic["Expr | Scalar", "Expr"]):
    """A node of an expression graph. `detail` is a constant's bytes, or whatever a compiler's own opcode needs."""

    __slots__ = ("args", "depth", "detail", "dtype", "opcode")

    def __init__(self, opcode: str, args: tuple[Expr, ...], dtype: DType, detail: Hashable = None) -> None:
        self.opcode, self.args, self.dtype, self.detail = opcode, args, dtype, detail
        self.depth: int = 1 + max([arg.depth for arg in args], default=0)

    def operate(self, name: str, *operands: object) -> Expr:
        return call(name, *operands)

    def cast(self, dtype: DType) -> Expr:
        return self if dtype == self.dtype else Expr("cast", (self,), dtype)

    def bitcast(self, dtype: DType) -> Expr:
        return Expr("bitcast", (self,), dtype)

    @property
    def number(self) -> Scalar | None:
        """The value of a constant."""
        return np.frombuffer(self.detail, self.dtype).item() if isinstance(self.detail, bytes) else None


def literal(number: Scalar | np.ndarray, dtype: DType) -> Expr:
    array = constant(number, dtype) if isinstance(number, int | float | complex) else number
    return Expr("constant", (), dtype, array.tobytes())


def _alike(operands: tuple[object, ...]) -> tuple[Expr, ...]:
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    return tuple(x if isinstance(x, Expr) else literal(np.array(x, dtype), dtype) for x in operands)


def call(opcode: str, *operands: object) -> Expr:
    """Apply `opcode`. Python numbers among the operands take the dtype of the others."""
    args = _alike(operands)
    return Expr(opcode, args, bool_ if opcode in COMPARISONS else args[0].dtype)


def select(condition: Expr, if_true: Expr | Scalar, if_false: Expr | Scalar) -> Expr:
    branches = _alike((if_true, if_false))
    return Expr("where", (condition, *branches), branches[0].dtype)


def equal(x: Expr, y: Expr | Scalar) -> Expr:
    return call("equal", x, y)


def isnan(x: Expr) -> Expr:
    return call("not_equal", x, x)


def polynomial(x: Expr, coefficients: Sequence[float], fused: bool = False) -> Expr:
    """With the constant term first."""
    total = literal(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = call("fma", total, x, coefficient) if fused else total * x + coefficient
    return total


def walk(roots: Iterable[Expr], operands: Callable[[Expr], Sequence[Expr]] = attrgetter("args")) -> list[Expr]:
    """Every node once, operands first."""
    order: dict[Expr, None] = {}
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for arg in stack[-1][1]:
            if arg in order:
                continue
            if below := operands(arg):
                stack.append((arg, iter(below)))
                break
            order[arg] = None
        else:
            if (node := stack.pop()[0]) is not None:
                order[node] = None
    return list(order)


def rewrite(roots: list[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """The expressions with `change` applied to every node, from the leaves up."""
    new: dict[Expr, Expr] = {}
    for node in walk(roots):
        args = tuple([new[arg] for arg in node.args])
        new[node] = change(node if args == node.args else Expr(node.opcode, args, node.dtype, node.detail))
    return [new[root] for root in roots]
