"""Rewrites boolean indexing in a loop or branch as `where`, if the selected elements are only summed or written back.

`z[m] = f(z[m])` becomes `where(m, f(z), z)`, and `x[m].sum()` becomes `where(m, x, 0).sum()`. That takes one vectorized
pass instead of several serial ones, and no size depends on the mask, so it also suits `vmap` and every device. The
*dense* form of a selection is the same computation on the whole array: for `f(z[m])`, it is `f(z)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wengert.core.ir.program import Atom, Equation, Literal, Program
from wengert.core.op import stage_effects_in
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import from_symbol, provably_equal, resolve
from wengert.core.sizes.polynomials import Symbol
from wengert.core.sizes.substitution import map_sizes, symbols_of
from wengert.core.values import Value
from wengert.interpreters.staging import StagingInterpreter, StagingTracer
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Broadcast, Sum, broadcast
from wengert.ops.gathering import Gather, Scatter
from wengert.ops.moments import Mean, divided_sum
from wengert.ops.pointwise import Elementwise, cast, where
from wengert.ops.shaping import reshape
from wengert.ops.size_values import BoundedSize, SizeValue


class MaskUses(NamedTuple):
    """A mask, and for each use of the mask, the index arrays of the true elements that this use has computed."""

    mask: Atom
    indices: list[tuple[Atom, ...]]


def without_selections(program: Program, uses: MaskUses, count: Symbol, abstract_count: Symbol) -> Program:
    """Return the program in dense form, or as it is if some op needs the `count` selected elements on their own."""
    stager = StagingInterpreter("a traced function")
    dense: dict[Atom, Value] = {}

    def read(atom: Atom) -> Value:
        return dense.get(atom, atom.value if isinstance(atom, Literal) else StagingTracer(stager, atom))

    with stage_effects_in(stager):
        for equation in program.equations:
            op, args, results = equation
            value: Value | None = None
            if isinstance(op, BoundedSize) and op.symbol is abstract_count:
                length = value = read(args[0])
            elif isinstance(op, SizeValue) and provably_equal(op.size, from_symbol(count)):
                value = length
            elif _has_dense_form(equation, uses, from_symbol(count), dense):
                dense[results[0]] = _dense_form(equation, list(map(read, args)), uses.mask.type.shape)
            elif isinstance(op, Sum | Mean) and args[0] in dense:
                terms = where(read(uses.mask), dense[args[0]], np.zeros((), args[0].type.dtype))
                total = Sum(tuple(range(terms.ndim)))
                value = total(terms) if isinstance(op, Sum) else divided_sum(terms, total, cast(length, terms.dtype))
                value = reshape(value, results[0].type.shape)
            elif type(op) is Scatter and args[1] in dense and _is_selection(args[0], args[2:], uses):
                value = where(read(uses.mask), dense[args[1]], read(args[0]))
            # The ops on the selections stay for now. If nothing else needs them, they are dead code.
            if value is not None:
                equation = Equation(ew.positive, (stager.atom(value),), results)
            stager.equations.append(equation)
    result = Program(program.inputs, tuple(stager.equations), program.outputs).pruned()
    parts = [(op, [var.type for var in results]) for op, _, results in result.equations]
    return program if count in symbols_of(map_sizes(parts, resolve)) else result


def _is_selection(x: Atom, indices: Sequence[Atom], uses: MaskUses) -> bool:
    """Return whether the mask selects single elements of `x`. For whole rows, indexing is faster than `where`."""
    return indices in uses.indices and provably_equal(x.type.shape, uses.mask.type.shape)


def _has_dense_form(equation: Equation, uses: MaskUses, count: int, dense: dict[Atom, Value]) -> bool:
    op, args, results = equation
    if isinstance(op, Gather):
        return _is_selection(args[0], args[1:], uses)
    if not isinstance(op, Elementwise | Broadcast) or not provably_equal(results[0].type.shape, (count,)):
        return False
    return all(arg in dense or provably_equal(arg.type.size, 1) for arg in args)


def _dense_form(equation: Equation, args: list[Value], shape: Shape) -> Value:
    return broadcast(equation.op(*args) if isinstance(equation.op, Elementwise) else args[0], shape)
