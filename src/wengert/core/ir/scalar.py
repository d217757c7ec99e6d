"""Scalar expressions: the formula for one element of an elementwise op, in opcodes that every backend can emit.

All operands of an opcode have the same dtype, except for the condition of `where`. The opcodes are:

- `add`, `subtract`, `multiply`, `negative` and `abs`. On bools, `add` is "or" and `multiply` is "and".
- `maximum` and `minimum`, which return NaN if either operand is NaN.
- `divide` and `fmod`. On integers they truncate toward zero, and the divisor must not be 0 or -1.
- `less`, `less_equal`, `equal`, `not_equal` and `where`.
- `bitwise_and`, `bitwise_or`, `bitwise_xor`, `bitwise_invert`, `bitwise_left_shift` and `bitwise_right_shift`.
  A shift count must be less than the number of bits in the dtype.
- `constant`, `bitcast`, and `fma` (fused multiply-add).
- `cast`. The only integer dtypes that a float may be cast to are int32 and int64. If the float is out of their range,
  the result is an arbitrary integer.
- `real` and `imag`, which take a complex number apart, and `complex`, which builds one from two floats.
- Any other name, which calls the function of that name in C's math library, on floats or complex numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter

import numpy as np

from wengert.core.arithmetic import Arithmetic
from wengert.core.dtypes import DType, Scalar, bool_, constant

COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})


class Expr(Arithmetic["Expr | Scalar", "Expr"]):
    """A node of an expression graph. Nodes compare by identity, and Python's operators build new nodes.

    `detail` holds the bytes of a constant, or the parameters of an opcode that the compiler adds, such as `load`.
    `depth` is the number of nodes on the longest path from this node to a leaf.
    """

    __slots__ = ("args", "depth", "detail", "dtype", "opcode")

    def __init__(self, opcode: str, args: tuple[Expr, ...], dtype: DType, detail: Hashable = None) -> None:
        self.opcode = opcode
        self.args = args
        self.dtype = dtype
        self.detail = detail
        self.depth: int = 1 + max([arg.depth for arg in args], default=0)

    def operate(self, name: str, *operands: object) -> Expr:
        return call(name, *operands)

    def cast(self, dtype: DType) -> Expr:
        return self if dtype == self.dtype else Expr("cast", (self,), dtype)

    def bitcast(self, dtype: DType) -> Expr:
        return Expr("bitcast", (self,), dtype)

    @property
    def number(self) -> Scalar | None:
        """The value of this node if it is a constant, and otherwise None."""
        return np.frombuffer(self.detail, self.dtype).item() if isinstance(self.detail, bytes) else None


def literal(number: Scalar | np.ndarray, dtype: DType) -> Expr:
    """Return a constant node. An array must have no axes, and already be of `dtype`."""
    array = constant(number, dtype) if isinstance(number, int | float | complex) else number
    return Expr("constant", (), dtype, array.tobytes())


def _as_expressions(operands: tuple[object, ...]) -> tuple[Expr, ...]:
    """Turn the Python numbers among `operands` into constants with the dtype of the first expression."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    return tuple(x if isinstance(x, Expr) else literal(np.array(x, dtype), dtype) for x in operands)


def call(opcode: str, *operands: object) -> Expr:
    """Apply `opcode`. Python numbers among the operands take the dtype of the others."""
    args = _as_expressions(operands)
    return Expr(opcode, args, bool_ if opcode in COMPARISONS else args[0].dtype)


def select(condition: Expr, if_true: Expr | Scalar, if_false: Expr | Scalar) -> Expr:
    branches = _as_expressions((if_true, if_false))
    return Expr("where", (condition, *branches), branches[0].dtype)


def equal(x: Expr, y: Expr | Scalar) -> Expr:
    return call("equal", x, y)


def isnan(x: Expr) -> Expr:
    return call("not_equal", x, x)


def polynomial(x: Expr, coefficients: Sequence[float], fused: bool = False) -> Expr:
    """Evaluate a polynomial by Horner's rule. The constant term comes first, and `fused` selects `fma`."""
    total = literal(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = call("fma", total, x, coefficient) if fused else total * x + coefficient
    return total


def walk(roots: Iterable[Expr], operands: Callable[[Expr], Sequence[Expr]] = attrgetter("args")) -> list[Expr]:
    """Return each node that is reachable from `roots` once, after its `operands`. Any depth is safe: no recursion."""
    order: dict[Expr, None] = {}
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for arg in stack[-1][1]:
            if arg in order:
                continue
            if children := operands(arg):
                stack.append((arg, iter(children)))
                break
            order[arg] = None
        else:  # All operands of the node on top of the stack have been visited.
            node, _ = stack.pop()
            if node is not None:
                order[node] = None
    return list(order)


def rewrite(roots: list[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """Return the expressions with `change` applied to every node, from the leaves up."""
    rewritten: dict[Expr, Expr] = {}
    for node in walk(roots):
        args = tuple([rewritten[arg] for arg in node.args])
        rewritten[node] = change(node if args == node.args else Expr(node.opcode, args, node.dtype, node.detail))
    return [rewritten[root] for root in roots]
