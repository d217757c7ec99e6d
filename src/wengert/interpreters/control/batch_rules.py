"""The batching rules of loops and branches. `batch_analysis.py` explains *lanes*, *lockstep* and *divergence*.

Lockstep is the default. But if a loop diverges while each step writes a few elements of a large array, a `where` over
the whole array in each step takes quadratic time. And if sizes differ by lane, the lanes cannot be stacked at all. In
both cases, the outermost loop or branch runs the lanes *in turn*: one after the other, in a scan.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import repeat

from wengert.core.devices import CPU, device_of
from wengert.core.dtypes import is_inexact
from wengert.core.sizes.numbers import provably_equal
from wengert.core.values import Value
from wengert.interpreters.control.batch_analysis import BatchAnalysis, Cost, Lockstep, find_collective
from wengert.interpreters.control.branch import Branch, branch
from wengert.interpreters.control.control_flow_op import ControlFlowOp, walk_ops
from wengert.interpreters.control.flat_transforms import BatchAxis, replay_predicated, vmap_flat
from wengert.interpreters.control.loop import Loop, run_loop
from wengert.interpreters.control.scan import Scan, scan
from wengert.interpreters.recording import detached
from wengert.ops.broadcasting import broadcast
from wengert.ops.collectives import Collective
from wengert.ops.elementwise import equal
from wengert.ops.exchange import Exchange, RankSum
from wengert.ops.pointwise import where
from wengert.ops.reductions import reduce_any
from wengert.ops.shaping import moveaxis
from wengert.ops.slicing import Slice, window_along
from wengert.utils.lists import compress_list, split_list


def batch_control_flow(
    op: ControlFlowOp, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
) -> tuple[list[Value], Sequence[bool]]:
    """Apply `op` to a batch. Return the results, and which of them are batched."""
    size = args[batched.index(True)].shape[0]
    axis = axis_name, size
    lockstep = BatchAnalysis(axis_name).of_op(op, batched)
    if _should_run_in_turn(op, args, lockstep.cost, axis):
        results = _run_lanes_in_turn(op, args, batched, size)
        if lockstep.cost.is_impossible:  # Any result may depend on the sizes, which the analysis does not follow.
            return results, [True] * len(results)
        pairs = zip(results, lockstep.out_batched, strict=True)
        return [y if is_batched else _first_lane(y) for y, is_batched in pairs], lockstep.out_batched
    args = [
        broadcast(x, (size, *x.shape)) if is_batched and not was_batched else x
        for x, is_batched, was_batched in zip(args, lockstep.in_batched, batched, strict=True)
    ]
    if isinstance(op, Loop):
        return _batch_loop(op, args, lockstep, axis), lockstep.out_batched
    if isinstance(op, Scan):
        return _batch_scan(op, args, lockstep, axis), lockstep.out_batched
    assert isinstance(op, Branch)
    return _batch_branch(op, args, lockstep, axis), lockstep.out_batched


def _should_run_in_turn(op: ControlFlowOp, args: Sequence[Value], cost: Cost, axis: BatchAxis) -> bool:
    axis_name, size = axis
    if cost.is_impossible:
        return not any(find_collective(program, axis_name) for program in op.programs)
    # Lockstep is possible in the remaining cases. Running in turn would reorder effects, and leave an accelerator idle.
    if not cost.is_wasteful or op.has_effects or provably_equal(size, 0):
        return False
    communicates = any(isinstance(x, Collective | Exchange) for program in op.programs for x in walk_ops(program))
    return not communicates and all(device_of(x) in (CPU, None) for x in args)


def _run_lanes_in_turn(op: ControlFlowOp, args: Sequence[Value], batched: Sequence[bool], size: int) -> list[Value]:
    def run_lane(values: list[Value]) -> list[Value]:
        own, shared = map(iter, split_list(values, sum(batched)))
        return op(*[next(own if is_batched else shared) for is_batched in batched])

    shared_args = compress_list(args, [not is_batched for is_batched in batched])
    return scan(run_lane, [], compress_list(args, batched), shared_args, size, reverse=False)


def _first_lane(x: Value) -> Value:
    return Slice(window_along(x.shape, 0, 0))(x)


def _batch_loop(op: Loop, args: list[Value], lockstep: Lockstep, axis: BatchAxis) -> list[Value]:
    """If the loop diverges, run it while any lane's condition is true. A lane that has finished keeps its carry."""
    if not lockstep.diverges:
        return run_loop(_batched_step(op, lockstep, axis), args, op.trip_count)
    collective = find_collective(op.body, axis[0])

    def any_is_active(conditions: Value) -> Value:
        is_active = reduce_any(conditions, 0, False)
        if collective is None:
            return is_active
        # Every rank must join each call of the collective, so all ranks take the same number of steps.
        return RankSum(collective.axis.world, collective.signature).apply(is_active)

    def step_one_lane(values: list[Value]) -> list[Value]:
        is_active = values[0]
        next_carry = replay_predicated(is_active, op.body, values)
        return [old if new is old else where(is_active, new, old) for new, old in zip(next_carry, values, strict=False)]

    def step(values: list[Value]) -> list[Value]:
        next_carry = vmap_flat(step_one_lane, values[1:], lockstep.in_batched, axis, repeat(True))
        return [any_is_active(next_carry[0]), *next_carry]

    return run_loop(step, [any_is_active(args[0]), *args])[1:]


def _batched_step(op: Loop | Scan, lockstep: Lockstep, axis: BatchAxis) -> partial[list[Value]]:
    return partial(vmap_flat, op.body.replay, batched=lockstep.in_batched, axis=axis, out_batched=lockstep.out_batched)


def _batch_scan(op: Scan, args: list[Value], lockstep: Lockstep, axis: BatchAxis) -> list[Value]:
    carry, xs, consts = split_list(args, op.num_carry, op.num_xs)
    xs = _swap_batch_and_scan_axes(xs, lockstep.in_batched[op.num_carry :])
    results = scan(_batched_step(op, lockstep, axis), carry, xs, consts, op.length, op.reverse)
    carry, ys = split_list(results, op.num_carry)
    return carry + _swap_batch_and_scan_axes(ys, lockstep.out_batched[op.num_carry :])


def _swap_batch_and_scan_axes(sequences: list[Value], batched: Sequence[bool]) -> list[Value]:
    """Swap the first two axes of each batched sequence: `vmap` and the scan both want their own axis first."""
    return [moveaxis(x, 0, 1) if is_batched else x for x, is_batched in zip(sequences, batched, strict=False)]


def _batch_branch(op: Branch, args: list[Value], lockstep: Lockstep, axis: BatchAxis) -> list[Value]:
    if lockstep.diverges:
        return vmap_flat(partial(_run_all_and_select, op), args, lockstep.in_batched, axis, repeat(True))
    functions = [
        partial(vmap_flat, program.replay, batched=lockstep.in_batched[1:], axis=axis, out_batched=lockstep.out_batched)
        for program in op.programs
    ]
    return branch(functions, args[0], args[1:])


def _run_all_and_select(op: Branch, args: list[Value]) -> list[Value]:
    """Run every branch and select the results with `where`, because each lane has its own index."""
    index, *operands = args
    results: list[Value] = []
    for position, program in enumerate(op.programs):
        is_taken = equal(index, position)
        # Selecting the operands too keeps a NaN in a branch that is not taken out of their gradients.
        inputs = [where(is_taken, x, detached(x)) if is_inexact(x.dtype) else x for x in operands]
        outputs = replay_predicated(is_taken, program, inputs)
        if position == 0:
            results = outputs
        else:
            results = [where(is_taken, new, old) for new, old in zip(outputs, results, strict=True)]
    return results
