"""Transforms of the programs inside loops and branches, as functions on lists of values."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress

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
# For each cotangent the number of arrays that carry it: 0 if there is none, 1 if it is dense, 2 with a mask.
CotangentLayout = tuple[int, ...]


def instantiate_zeros(given: Iterable[Cotangent | None], like: Iterable[Value], flags: Iterable[bool]) -> list[Value]:
    """The flagged tangents or cotangents in the dtypes of their values, with zeros for those that are missing."""
    triples = zip(given, like, flags, strict=False)
    return [zeros_like(x) if g is None else cast(to_dense(g), x.dtype) for g, x, flag in triples if flag]


def fixed_point(
    follow: Callable[[list[bool]], list[bool]], inputs: Sequence[bool], carried: int
) -> tuple[list[bool], list[bool]]:
    """The flags of the inputs, and those that `follow` gives the outputs, if the first `carried` are fed back."""
    flags = list(inputs)
    while True:
        outputs = follow(flags)
        joined = [a or b for a, b in zip(flags[:carried], outputs, strict=False)]
        if joined == flags[:carried]:
            return flags, joined + outputs[carried:]
        flags[:carried] = joined


def propagate_nonzero(program: Program, inputs: Sequence[bool], carried: int = 0) -> tuple[list[bool], list[bool]]:
    """Which inputs and outputs may have a derivative with respect to the flagged inputs."""

    def follow(flags: list[bool]) -> list[bool]:
        marked: set[Atom] = set(compress(program.inputs, flags))
        for op, args, results in program.equations:
            if any(x in marked and not (isinstance(op, Op) and op.vjp_reads(n) is None) for n, x in enumerate(args)):
                marked.update(var for var in results if is_inexact(var.type.dtype))
        return [atom in marked for atom in program.outputs]

    return fixed_point(follow, inputs, carried)


def batch_program(
    program: Program, types: Sequence[ArrayType], batched: Sequence[bool], axis_name: Hashable
) -> tuple[Program, list[bool]]:
    """The program for inputs of these types, of which some are batches, and which of its outputs are."""
    found: list[bool] = []

    def on_lanes(values: list[Value]) -> list[Value]:
        level = BatchInterpreter("vmap", axis_name)
        results = program.replay(list(map(level.wrap, values, batched)))
        found.extend(map(level.owns, results))
        return list(map(level.unwrap, results))

    return trace_to_program(on_lanes, types), found


def batched_outputs(program: Program, axis: tuple[Hashable, int], batched: Sequence[bool]) -> list[bool]:
    """Which outputs differ from lane to lane. Across a named axis, one that depends on such an input need not."""
    pairs = zip(program.inputs, batched, strict=True)
    types = [ArrayType((axis[1],) * on + x.type.shape, x.type.dtype) for x, on in pairs]
    return batch_program(program, types, batched, axis[0])[1]


def jvp_flat(
    f: FlatFunction, args: Sequence[Value], tangents: Sequence[Value | None], wanted: Sequence[bool]
) -> tuple[list[Value], list[Value]]:
    """The results, and the tangents of the `wanted` ones."""
    level = JVPInterpreter("jvp")
    results = f(list(map(level.wrap, args, tangents)))
    values = list(map(level.unwrap, results))
    return values, instantiate_zeros(map(level.tangent_of, results), values, wanted)


def vmap_flat(
    f: FlatFunction, args: Sequence[Value], batched: Sequence[bool], axis: tuple[Hashable, int], wanted: Iterable[bool]
) -> list[Value]:
    """`f` for each lane of the axis with this name and size. The `wanted` results are batches, and no others are."""
    level = BatchInterpreter("vmap", axis[0])
    pairs = zip(f(list(map(level.wrap, args, batched))), wanted, strict=False)
    return [broadcast(level.unwrap(y), (axis[1], *y.shape)) if is_batch else y for y, is_batch in pairs]


def replay_predicated(is_active: Value, program: Program, args: Sequence[Value]) -> list[Value]:
    """For a lane that may be idle, and must then not fail a check, call back or enter a loop."""

    def apply(op: Op | MultiOp, values: list[Value]) -> list[Value]:
        return (
            op.call_predicated(is_active, values)
            if isinstance(op, MultiOp)
            else [op.call_predicated(is_active, values)]
        )

    return program.replay(args, apply)


def flatten_cotangents(
    cotangents: Sequence[Cotangent | None], with_masks: Sequence[bool]
) -> tuple[list[Value], CotangentLayout]:
    groups: list[list[Value]] = []
    for cotangent, with_mask in zip(cotangents, with_masks, strict=True):
        g = None if cotangent is None else resolve(cotangent, with_mask)
        if isinstance(g, MaskedCotangent):
            groups.append([g.value, mask_of(g)] if with_mask else [g.value])
        else:
            groups.append([] if g is None else [g])
    return [array for group in groups for array in group], tuple(map(len, groups))


def unflatten_cotangents(layout: CotangentLayout, arrays: Iterable[Value]) -> list[Cotangent | None]:
    rest = iter(arrays)
    return [MaskedCotangent(next(rest), next(rest)) if n == 2 else next(rest) if n else None for n in layout]
