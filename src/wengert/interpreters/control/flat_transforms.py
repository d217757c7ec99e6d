"""`jvp`, `vmap` and related analyses for flat functions, which take and return lists of values.

The control flow ops build their derivative and batching rules from these functions. Unlike the public transforms, they
know nothing of tensors, trees or frames. Their counterpart for reverse mode is `recording.vjp_flat`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress, repeat

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import is_inexact
from wengert.core.ir.program import Atom, Program
from wengert.core.op import MultiOp, Op
from wengert.core.values import ArrayType, Value
from wengert.interpreters.batching import BatchInterpreter
from wengert.interpreters.forward import JVPInterpreter
from wengert.interpreters.staging import trace_to_program
from wengert.ops.broadcasting import broadcast
from wengert.ops.cotangents import mask_of, resolve, to_dense
from wengert.ops.linear import zeros_like
from wengert.ops.pointwise import cast

FlatFunction = Callable[[list[Value]], Sequence[Value]]
BatchAxis = tuple[Hashable, int]  # The name and the size of a batch axis.
# For each cotangent, the number of arrays that represent it: 0 if it is None, 1 if it is dense, and 2 if it has a mask.
CotangentLayout = tuple[int, ...]


def instantiate_zeros(
    derivatives: Iterable[Cotangent | None], primals: Iterable[Value], selected: Iterable[bool]
) -> list[Value]:
    """Return the `selected` tangents or cotangents as dense arrays in their primals' dtypes, with zeros for None."""
    return [
        zeros_like(primal) if derivative is None else cast(to_dense(derivative), primal.dtype)
        for derivative, primal, is_selected in zip(derivatives, primals, selected, strict=False)
        if is_selected
    ]


def fixed_point(
    propagate: Callable[[list[bool]], list[bool]], in_flags: Sequence[bool], num_carry: int
) -> tuple[list[bool], list[bool]]:
    """Return which inputs and outputs of a loop body have a property, such as being batched, in any step.

    Args:
        propagate: Maps the flags of the body's inputs to the flags of its outputs.
        in_flags: The flags of the inputs in the first step.
        num_carry: The number of leading outputs that become the leading inputs of the next step.
    """
    flags = list(in_flags)
    while True:
        out_flags = propagate(flags)
        carry_flags = [before or after for before, after in zip(flags[:num_carry], out_flags, strict=False)]
        if carry_flags == flags[:num_carry]:
            return flags, carry_flags + out_flags[num_carry:]
        flags[:num_carry] = carry_flags


def propagate_nonzero(
    program: Program, in_nonzero: Sequence[bool], num_carry: int = 0
) -> tuple[list[bool], list[bool]]:
    """Return which inputs and which outputs may have a nonzero tangent, given the inputs that start with one.

    With `num_carry`, the program is a loop body, whose carry may acquire a tangent in a later step.
    """

    def propagate(flags: list[bool]) -> list[bool]:
        nonzero = nonzero_variables(program, flags)
        return [atom in nonzero for atom in program.outputs]

    return fixed_point(propagate, in_nonzero, num_carry)


def nonzero_variables(program: Program, in_nonzero: Sequence[bool]) -> set[Atom]:
    """Return the variables of `program` that may have a nonzero tangent, given the inputs that have one."""
    nonzero: set[Atom] = set(compress(program.inputs, in_nonzero))
    for op, args, results in program.equations:
        flags = [arg in nonzero and is_differentiable(op, index) for index, arg in enumerate(args)]
        if any(flags):
            is_reached = op.nonzero_results(flags) if isinstance(op, MultiOp) else repeat(True)
            nonzero.update(var for var in compress(results, is_reached) if is_inexact(var.type.dtype))
    return nonzero


def is_differentiable(op: Op | MultiOp, index: int) -> bool:
    """Return whether `op` may have a derivative with respect to its argument `index`."""
    return not isinstance(op, Op) or op.vjp_reads(index) is not None


def batch_program(
    program: Program, types: Sequence[ArrayType], batched: Sequence[bool], axis_name: Hashable
) -> tuple[Program, list[bool]]:
    """Return the batched version of `program`, and which of its outputs are batched.

    `types` are the input types of the new program, so the type of a `batched` input includes the batch axis.
    """
    out_batched: list[bool] = []

    def run_batched(values: list[Value]) -> list[Value]:
        level = BatchInterpreter("vmap", axis_name)
        results = program.replay(list(map(level.wrap, values, batched)))
        out_batched.extend(map(level.owns, results))
        return list(map(level.unwrap, results))

    return trace_to_program(run_batched, types), out_batched


def batched_types(program: Program, batched: Sequence[bool], size: int) -> list[ArrayType]:
    """Return the program's input types, with a batch axis of `size` on the flagged inputs."""
    return [
        ArrayType((size, *var.type.shape), var.type.dtype) if is_batched else var.type
        for var, is_batched in zip(program.inputs, batched, strict=True)
    ]


def jvp_flat(
    f: FlatFunction, args: Sequence[Value], tangents: Sequence[Value | None], out_nonzero: Sequence[bool]
) -> tuple[list[Value], list[Value]]:
    """Return the results of `f(args)`, and a dense tangent for each result that `out_nonzero` flags."""
    level = JVPInterpreter("jvp")
    tracers = f(list(map(level.wrap, args, tangents)))
    results = list(map(level.unwrap, tracers))
    return results, instantiate_zeros(map(level.tangent_of, tracers), results, out_nonzero)


def vmap_flat(
    f: FlatFunction, args: Sequence[Value], batched: Sequence[bool], axis: BatchAxis, out_batched: Iterable[bool]
) -> list[Value]:
    """Map `f` over the first axis of the `batched` arguments.

    Each result that `out_batched` flags gets a batch axis, by broadcasting if necessary. The other results must not
    vary across the batch.
    """
    axis_name, size = axis
    level = BatchInterpreter("vmap", axis_name)
    results = f(list(map(level.wrap, args, batched)))
    return [
        broadcast(level.unwrap(y), (size, *y.shape)) if is_batched else y
        for y, is_batched in zip(results, out_batched, strict=False)
    ]


def replay_predicated(is_active: Value, program: Program, args: Sequence[Value]) -> list[Value]:
    """Replay `program` so that it cannot fail a check, run a callback or enter a loop unless `is_active` is true.

    Under `vmap`, a batch element also runs the branches that it does not take, and the steps after its loop has ended.
    """

    def apply(op: Op | MultiOp, values: list[Value]) -> list[Value]:
        if isinstance(op, MultiOp):
            return op.call_predicated(is_active, values)
        return [op.call_predicated(is_active, values)]

    return program.replay(args, apply)


def flatten_cotangents(
    cotangents: Sequence[Cotangent | None], with_masks: Sequence[bool]
) -> tuple[list[Value], CotangentLayout]:
    """Return the arrays of `cotangents` as one list, and the layout from which `unflatten_cotangents` rebuilds them.

    A cotangent keeps its mask only if its flag in `with_masks` is set.
    """
    groups: list[list[Value]] = []
    for cotangent, with_mask in zip(cotangents, with_masks, strict=True):
        g = None if cotangent is None else resolve(cotangent, with_mask)
        if isinstance(g, MaskedCotangent):
            groups.append([g.value, mask_of(g)] if with_mask else [g.value])
        else:
            groups.append([] if g is None else [g])
    return [array for group in groups for array in group], tuple(map(len, groups))


def unflatten_cotangents(layout: CotangentLayout, arrays: Iterable[Value]) -> list[Cotangent | None]:
    """Undo `flatten_cotangents`."""
    remaining = iter(arrays)
    cotangents: list[Cotangent | None] = []
    for count in layout:
        if count == 2:
            cotangents.append(MaskedCotangent(next(remaining), next(remaining)))
        else:
            cotangents.append(next(remaining) if count else None)
    return cotangents
