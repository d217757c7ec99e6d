"""Runs a program with added rounding errors, which shows how much the real ones can change its results."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from random import Random

from wengert.core.dtypes import DType, compute_dtype, float_info, kind
from wengert.core.ir.program import Program, apply_op
from wengert.core.op import MultiOp, Op
from wengert.core.shapes import Shape
from wengert.core.values import Value
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.staging import trace_to_program
from wengert.ops.elementwise import multiply
from wengert.ops.linear import Linear
from wengert.ops.pointwise import cast
from wengert.ops.probes import probe

_EPSILONS = 1.5  # the least relative change of a result; the greatest is four times that


def jittered(program: Program, seed: int, args: Sequence[Value]) -> list[Value]:
    """Every float, given or computed, is changed in its last bits; but not inside a loop, which might never end."""
    rng, exact = Random(seed), list[Value]()

    def recorded(x: Value) -> Value:
        if kind(x.dtype) != "f":
            exact.append(x)
        return x

    @cache
    def pattern(shape: Shape, dtype: DType) -> Value:
        return probe(shape, dtype, args[0])

    def perturbed(x: Value) -> Value:
        if kind(x.dtype) != "f":  # an index or a comparison must not change
            return exact.pop(0)
        size, wide = (
            rng.choice((-1, 1)) * rng.uniform(1, 2) * _EPSILONS * float(float_info(x.dtype).eps),
            compute_dtype(x.dtype),
        )
        return cast(multiply(cast(x, wide), 1 + size * pattern(x.shape, wide)), x.dtype)

    def branch(inner: Program) -> Program:
        return (
            trace_to_program(partial(jittered, inner, seed), [var.type for var in inner.inputs])
            if inner.inputs
            else inner
        )

    def replay(program: Program, args: Sequence[Value], altered: Callable[[Value], Value]) -> list[Value]:
        def apply(op: Op | MultiOp, args: list[Value]) -> list[Value]:
            if isinstance(op, Call | Custom) and op.program is not None:
                return replay(op.program, args, altered)
            if isinstance(op, Branch) and altered is perturbed:
                op = op.with_programs(branch)
            results = apply_op(op, args)
            return results if isinstance(op, Linear) else list(map(altered, results))

        return program.pruned(with_checks=False).replay(args, apply)

    replay(program, args, recorded)
    return replay(program, [perturbed(x) if kind(x.dtype) == "f" else x for x in args], perturbed)
