"""Runs a program with injected rounding errors, to estimate how much real rounding errors can change its results."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from random import Random

from wengert.core.dtypes import DType, compute_dtype, float_info, kind
from wengert.core.ir.program import Program, apply_op
from wengert.core.op import MultiOp, Op
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import to_polynomial
from wengert.core.values import Value
from wengert.interpreters.control.branch import Branch
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.custom import Custom
from wengert.interpreters.staging import trace_to_program
from wengert.ops.elementwise import multiply
from wengert.ops.linear import Linear
from wengert.ops.pointwise import cast
from wengert.ops.probes import probe

_EPSILONS = 1.5  # the smallest relative perturbation, in epsilons; the largest is four times as much


def run_with_noise(program: Program, seed: int, args: Sequence[Value]) -> list[Value]:
    """Run `program` with the last bits of every float input and intermediate result perturbed.

    Integers and bools keep the values of an unperturbed run, so that no index or comparison changes. The bodies of
    loops are not perturbed, because a loop might then never end.
    """
    rng = Random(seed)
    exact_values: list[Value] = []  # the integers and bools of the unperturbed run, in order

    def record_exact(x: Value) -> Value:
        if kind(x.dtype) != "f":
            exact_values.append(x)
        return x

    patterns: dict[Hashable, Value] = {}

    def noise_pattern(shape: Shape, dtype: DType) -> Value:
        """Return fixed pseudo-random numbers of either sign, with magnitudes from 1 to 2."""
        key = dtype, *map(to_polynomial, shape)  # Hashing a symbolic size itself would pin it.
        if key not in patterns:
            patterns[key] = probe(shape, dtype, args[0])
        return patterns[key]

    def perturb(x: Value) -> Value:
        if kind(x.dtype) != "f":
            return exact_values.pop(0)
        scale = rng.choice((-1, 1)) * rng.uniform(1, 2) * _EPSILONS * float(float_info(x.dtype).eps)
        dtype = compute_dtype(x.dtype)
        return cast(multiply(cast(x, dtype), 1 + scale * noise_pattern(x.shape, dtype)), x.dtype)

    def perturb_branch(branch: Program) -> Program:
        if not branch.inputs:
            return branch
        return trace_to_program(partial(run_with_noise, branch, seed), [var.type for var in branch.inputs])

    def replay(program: Program, args: Sequence[Value], on_result: Callable[[Value], Value]) -> list[Value]:
        def apply(op: Op | MultiOp, args: list[Value]) -> list[Value]:
            # Step into a jitted function, or a function with custom derivative rules, to reach its intermediate
            # results.
            if isinstance(op, Call | Custom) and op.program is not None:
                return replay(op.program, args, on_result)
            if isinstance(op, Branch) and on_result is perturb:
                op = op.with_programs(perturb_branch)
            results = apply_op(op, args)
            # Linear ops only move or add their operands, which are perturbed already.
            return results if isinstance(op, Linear) else list(map(on_result, results))

        return program.pruned(with_checks=False).replay(args, apply)

    replay(program, args, record_exact)
    return replay(program, [perturb(x) if kind(x.dtype) == "f" else x for x in args], perturb)
