"""Finds the loops that walk through an array, and so cannot run much longer than a kernel over that array.

Such a loop needs no check for Ctrl-C. A check would keep LLVM from unrolling and vectorizing the loop.
"""

from __future__ import annotations

from collections.abc import Hashable

from wengert.compiler.kernels import BindSize, Buffer, Kernel, WhileLoop, access_of
from wengert.core.dtypes import int64
from wengert.core.ir.scalar import Expr

# An affine form, which maps terms to coefficients: `2 * i + 3` is `{i: 2, 1: 3}`. A term is the number 1, a scalar
# buffer that the loop writes (with its value at the start of the iteration), a loop-invariant expression, or a select
# between loop-invariant expressions. None stands for a value that is not affine.
_Affine = dict[Hashable, int] | None


def walks_through_array(loop: WhileLoop) -> bool:
    """Return whether each iteration accesses memory at a dynamic offset that advances by a constant."""
    if any(isinstance(step, BindSize) for step in loop.body):  # A size bound here would seem loop-invariant.
        return False
    values: dict[Buffer, _Affine] = {
        x.buffer: {x.buffer: 1} if x.buffer.size == 1 and x.buffer.dtype == int64 else None for x in loop.writes()
    }
    offsets: list[_Affine] = []
    for step in loop.body:
        if not isinstance(step, Kernel):
            values.update(dict.fromkeys(access.buffer for access in step.writes()))
            continue
        for nest in step.nests:
            forms: dict[Expr, _Affine] = {}
            for node in nest.nodes:
                forms[node] = _affine_form(node, [forms[arg] for arg in node.args], values)
            offsets += [forms[node.args[0]] for node in nest.nodes if node.opcode == "load" and node.args]
            offsets += [forms[store.dynamic_offset] for store in nest.stores if store.dynamic_offset is not None]
            for access, value, _, _ in nest.stores:
                values[access.buffer] = forms[value] if nest.size == access.buffer.size == 1 else None
    increments = {
        x: form.get(1, 0) for x, form in values.items() if form and form.keys() <= {x, 1} and form.get(x) == 1
    }
    variables = [_variable_part(form) for form in offsets if form]
    return any(x.keys() <= increments.keys() and sum(increments[v] * n for v, n in x.items()) for x in variables)


def _variable_part(form: dict[Hashable, int]) -> dict[Buffer, int]:
    return {term: coefficient for term, coefficient in form.items() if isinstance(term, Buffer)}


def _affine_form(node: Expr, args: list[_Affine], values: dict[Buffer, _Affine]) -> _Affine:
    """Return the affine form of `node`, given the forms of its operands and of the buffers that the loop writes."""
    if isinstance(node.number, int):
        return {1: node.number}
    if (access := access_of(node)) and access.buffer in values:
        return values[access.buffer]
    known = [arg for arg in args if arg is not None]
    if len(known) == len(args) and not any(map(_variable_part, known)):
        return {node: 1}
    if node.dtype != int64:
        return None
    match node.opcode, args:
        case "add" | "subtract", [dict(a), dict(b)]:
            sign = 1 if node.opcode == "add" else -1
            return {term: a.get(term, 0) + sign * b.get(term, 0) for term in a.keys() | b.keys()}
        case "multiply", [dict(a), dict(b)] if {1} in (a.keys(), b.keys()):
            factor, form = (a[1], b) if a.keys() == {1} else (b[1], a)
            return {term: factor * coefficient for term, coefficient in form.items()}
        case "where", [_, dict(a), dict(b)] if _variable_part(a) == _variable_part(b):  # Such as a wrapped index.
            return dict([(node, 1), *_variable_part(a).items()])
    return None
