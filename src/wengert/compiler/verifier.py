"""Checks that a plan in the kernel IR is well formed, and that its memory plan is safe.

These checks run after each pass if the environment variable `WENGERT_VERIFY` is 1 (see `wengert.core.ir.verifier`).
"""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from wengert.compiler.capacities import Capacities
from wengert.compiler.kernels import (
    Access,
    BindSize,
    BoundsCheckStep,
    Buffer,
    Conditional,
    HostCall,
    Kernel,
    LoopNest,
    MatmulStep,
    Plan,
    SortStep,
    Step,
    StridedView,
    TapeStep,
    WhileLoop,
    access_of,
    buffers_of,
    index_range,
    own_buffers,
    tape_buffers,
    walk_steps,
)
from wengert.compiler.listing import listing
from wengert.core.dtypes import DType, bool_, int64, is_half, real_of, short_name
from wengert.core.ir import verifier as program_verifier
from wengert.core.ir.scalar import COMPARISONS, Expr
from wengert.core.ir.verifier import VerificationError
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import provably_at_most
from wengert.core.sizes.polynomials import SymbolValues
from wengert.core.sizes.substitution import evaluate_sizes


def check_plan(pass_name: str, plan: Plan, is_legalized: bool = False) -> Plan:
    """Return the `plan` that a pass has produced, after verifying it if the verifier is switched on."""
    if program_verifier.ENABLED:
        verify_plan(plan, pass_name, is_legalized)
    return plan


def check_workspace(plan: Plan, offsets: Mapping[Buffer, int], size: int, sizes: SymbolValues) -> None:
    """Verify a memory plan, for these values of its symbols, if the verifier is switched on."""
    if program_verifier.ENABLED:
        verify_workspace(plan, offsets, size, sizes)


def verify_plan(plan: Plan, pass_name: str, is_legalized: bool = False) -> None:
    """Raise `VerificationError` unless `plan` is well formed.

    Each buffer must be filled before it is read, inputs and constants must never be written, accesses must stay within
    their buffers, and dtypes must be consistent. An index that is computed at run time cannot be checked here, and
    with symbolic sizes only a provable fault is reported.

    Args:
        plan: The plan to check.
        pass_name: The pass that produced the plan, for the error message.
        is_legalized: Whether half-precision and complex expressions must be gone.
    """
    checker = _PlanChecker(plan, pass_name, is_legalized)
    checker.check_steps(plan.steps)
    checker.current_step = None
    for buffer in plan.outputs:
        checker.require_filled(buffer)


class _PlanChecker:
    """Walks through the steps of a plan, and counts the elements of each buffer that have been written."""

    def __init__(self, plan: Plan, pass_name: str, is_legalized: bool) -> None:
        self.plan = plan
        self.pass_name = pass_name
        self.is_legalized = is_legalized
        self.inputs = set(plan.inputs)
        self.written_counts: Counter[Buffer] = Counter()
        self.current_step: Step | None = None  # None stands for the end of the plan.

    def error(self, problem: str) -> VerificationError:
        return _error_at_step(self.plan, self.pass_name, problem, self.current_step)

    def check_steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self.current_step = step
            match step:
                case LoopNest():
                    self._check_nest(step)
                case Kernel():
                    self._check_kernel(step)
                case MatmulStep():
                    self._check_product(step)
                case BoundsCheckStep():
                    self._require_dtype([step.least, step.greatest], int64)
                    self._read(step.least, ())
                    self._read(step.greatest, ())
                case SortStep():
                    self._check_sort(step)
                case HostCall():
                    for arg in step.args:
                        self._read(*self._host_array_elements(arg))
                    for result in step.results:
                        self._write(*self._host_array_elements(result))
                case WhileLoop():
                    self._check_loop(step)
                case Conditional():
                    self._check_conditional(step)
                case BindSize():
                    self._require_dtype([step.value], int64)
                    self._read(step.value, ())
                case TapeStep():
                    for buffer in step.buffers:
                        self.written_counts[buffer] = 0 if step.is_push else buffer.size

    def _check_nest(self, nest: LoopNest) -> None:
        for node in nest.nodes:
            if not _has_consistent_dtypes(node):
                operands = ", ".join(short_name(arg.dtype) for arg in node.args)
                raise self.error(f"the dtypes of {node.opcode}({operands}) -> {short_name(node.dtype)} do not fit")
            if self.is_legalized and (node.dtype.kind == "c" or is_half(node.dtype)):
                raise self.error(f"{node.opcode} still has dtype {short_name(node.dtype)}")
            access = access_of(node) if node.opcode == "load" else None
            # Any index into an empty buffer fails its bounds check, so an access with a dynamic offset never runs.
            if access is not None and (access.buffer.size or not node.args):
                self._read(access, nest.shape)
        for access, value, combine, dynamic_offset in nest.stores:
            self._require_dtype([access], value.dtype)
            if dynamic_offset is not None and dynamic_offset.dtype != int64:
                raise self.error(f"the index of a store has dtype {short_name(dynamic_offset.dtype)}")
            if access.buffer.size or dynamic_offset is None:
                self._write(access, nest.shape)
            if combine is not None and any(access.strides[axis] for axis in nest.reduced):
                raise self.error("the result of a reduction varies along a reduced loop")

    def _check_kernel(self, kernel: Kernel) -> None:
        for nest in kernel.nests:
            self._check_nest(nest)
            if nest.shape[:1] != kernel.nests[0].shape[:1]:
                raise self.error("the nests of a kernel differ in their first loop")
            if not kernel.locals:
                continue
            for buffer, offset, strides in nest.accesses():
                if (row_size := kernel.locals.get(buffer)) is not None:
                    reach = index_range(offset, strides[1:], nest.shape[1:])
                    if strides[0] != row_size or reach is None or _leaves_bounds(*reach, row_size):
                        raise self.error(f"an access leaves its row of the local buffer {_describe(buffer)}")
        for buffer in kernel.locals:
            del self.written_counts[buffer]

    def _check_product(self, product: MatmulStep) -> None:
        *batch_shape, rows, columns = product.shape
        self._require_dtype([product.a, product.b], product.out.buffer.dtype)
        if product.merged_axes is None:
            self._read(product.a, (*batch_shape, rows, product.depth))
        else:
            row_axes, depth_axes = product.merged_axes
            sizes, strides = zip(*row_axes, *depth_axes, strict=True)
            self._read(product.a.with_strides(product.a.strides[: len(batch_shape)] + strides), (*batch_shape, *sizes))
        self._read(product.b, (*batch_shape, product.depth, columns))
        if product.accumulates:
            self._read(product.out, product.shape)
        self._write(product.out, product.shape)

    def _check_sort(self, sort: SortStep) -> None:
        size = sort.rows * sort.length
        self._require_dtype(sort.writes(), int64)
        self._read(sort.keys.with_strides([1]), (size,))
        self._write(sort.keys.with_strides([1]), (size,))
        self._write(sort.scratch.with_strides([1]), (2 * size,))
        self._write(sort.out.with_strides([1]), (size,))

    def _check_loop(self, loop: WhileLoop) -> None:
        self._require_dtype([Access(loop.carry[0], 0, ())], bool_)
        for buffer in loop.carry:
            self.require_filled(buffer)
        counts_before = self.written_counts.copy()
        self.check_steps(loop.body)
        self.written_counts = counts_before  # The body may not run at all.

    def _check_conditional(self, conditional: Conditional) -> None:
        self._require_dtype([conditional.index], int64)
        self._read(conditional.index, ())
        counts_before = self.written_counts
        for branch in conditional.branches:
            self.written_counts = counts_before.copy()
            self.check_steps(branch)
            self.current_step = conditional
            for buffer in conditional.results:
                self.require_filled(buffer)
        self.written_counts = counts_before
        for buffer in conditional.results:
            self.written_counts[buffer] = buffer.size

    def _host_array_elements(self, array: StridedView) -> tuple[Access, Shape]:
        """Return the access and the loops that cover `array`, whose complex elements may be stored as two floats."""
        access, (shape, dtype) = array
        if dtype.kind == "c" and access.buffer.dtype == real_of(dtype):
            return access.with_strides([*access.strides, 1]), (*shape, 2)
        if not (self.is_legalized and is_half(dtype)):
            self._require_dtype([access], dtype)
        return access, shape

    def _read(self, access: Access, shape: Shape) -> None:
        if 0 not in shape:
            self._require_in_bounds(access, shape)
            self.require_filled(access.buffer)

    def _write(self, access: Access, shape: Shape) -> None:
        buffer = access.buffer
        if buffer.data is not None or buffer in self.inputs:
            raise self.error(f"the input or constant {_describe(buffer)} is overwritten")
        if 0 not in shape:
            self._require_in_bounds(access, shape)
            # A loop with stride 0 writes the same element in every iteration.
            sizes = [size for size, stride in zip(shape, access.strides, strict=True) if stride]
            self.written_counts[buffer] += math.prod(sizes)

    def require_filled(self, buffer: Buffer) -> None:
        has_gaps = provably_at_most(self.written_counts[buffer] + 1, buffer.size)
        if has_gaps and buffer.data is None and buffer not in self.inputs:
            raise self.error(f"{_describe(buffer)} is read before all of it is written")

    def _require_in_bounds(self, access: Access, shape: Shape) -> None:
        buffer, offset, strides = access
        if len(strides) != len(shape):
            raise self.error(f"an access to {_describe(buffer)} has {len(strides)} strides for {len(shape)} loops")
        reach = index_range(offset, strides, shape)
        if reach is not None and _leaves_bounds(*reach, buffer.size):
            lowest, highest = reach
            raise self.error(f"an access to elements {lowest} to {highest} of {_describe(buffer)} is out of bounds")

    def _require_dtype(self, accesses: Iterable[Access], dtype: DType) -> None:
        for access in accesses:
            if access.buffer.dtype != dtype:
                raise self.error(f"{_describe(access.buffer)} is used for values of dtype {short_name(dtype)}")


def _leaves_bounds(lowest: int, highest: int, size: int) -> bool:
    return provably_at_most(lowest, -1) or provably_at_most(size, highest)


def _has_consistent_dtypes(node: Expr) -> bool:
    """Return whether the dtypes of a node and of its operands fit the node's opcode."""
    dtype, operands = node.dtype, [arg.dtype for arg in node.args]
    match node.opcode:
        case "load":
            access = access_of(node)
            return access is not None and access.buffer.dtype == dtype and operands in ([], [int64])
        case "constant":
            return isinstance(node.detail, bytes) and len(node.detail) == dtype.itemsize
        case "position":
            return dtype == int64
        case "cast":
            return len(operands) == 1
        case "bitcast":
            return len(operands) == 1 and operands[0].itemsize == dtype.itemsize
        case "where":
            return operands == [bool_, dtype, dtype]
        case "real" | "imag":
            return len(operands) == 1 and operands[0].kind == "c" and real_of(operands[0]) == dtype
        case "complex":
            return dtype.kind == "c" and operands == [real_of(dtype)] * 2
        case opcode if opcode in COMPARISONS:
            return dtype == bool_ and len(operands) == 2 and operands[0] == operands[1]
    return operands.count(dtype) == len(operands) > 0


def verify_workspace(plan: Plan, offsets: Mapping[Buffer, int], size: int, sizes: SymbolValues | None = None) -> None:
    """Raise `VerificationError` unless each temporary lies in the workspace and overlaps no other live temporary.

    Args:
        plan: The plan whose temporaries were placed.
        offsets: The offset in bytes of each temporary.
        size: The size of the workspace in bytes.
        sizes: The values of the symbols, if there are any.
    """
    sizes = SymbolValues() if sizes is None else sizes
    steps = list(walk_steps(plan.steps))
    external = {*plan.inputs, *plan.outputs, *tape_buffers(plan.steps)}
    capacities = Capacities(plan.steps)
    occupied: list[tuple[int, int, int]] = []  # The first byte, the end and the last step of each buffer, by address.
    for buffer, (first_step, last_step) in _live_ranges(steps).items():
        if buffer in external or buffer.data is not None:
            continue
        problem = None
        start, nbytes = evaluate_sizes((offsets.get(buffer, -1), capacities.of(buffer.nbytes)), sizes)
        end = start + nbytes
        if start < 0 or end > evaluate_sizes(size, sizes):
            problem = "does not lie in the workspace"
        elif start % buffer.dtype.itemsize:
            problem = "is misaligned"
        elif nbytes:
            # The ranges in `occupied` are disjoint, so those that overlap the new one are next to each other.
            low = bisect.bisect_right(occupied, start, key=lambda entry: entry[1])
            high = bisect.bisect_left(occupied, end, key=lambda entry: entry[0])
            if any(live_until >= first_step for _, _, live_until in occupied[low:high]):
                problem = "overlaps another live buffer"
            occupied[low:high] = [(start, end, last_step)]
        if problem:
            raise _error_at_step(plan, "memory planning", f"{_describe(buffer)} {problem}", steps[first_step])


def _live_ranges(steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
    """Return the first and the last position in `steps` at which each buffer is live, ordered by first position.

    The planner's own liveness analysis is deliberately not used here, so that a mistake in it gets noticed.
    """
    ranges: dict[Buffer, tuple[int, int]] = {}
    for position, step in enumerate(steps):
        end = position
        used = set(own_buffers(step))
        if isinstance(step, WhileLoop):  # A buffer from outside a loop is live until the loop ends.
            end += sum(1 for _ in walk_steps(step.body))
            used = used | {buffer for buffer in buffers_of(step) if buffer in ranges}
        for buffer in used:
            first, last = ranges.get(buffer, (position, end))
            ranges[buffer] = first, max(last, end)
    return ranges


def _describe(buffer: Buffer) -> str:
    return f"buffer {short_name(buffer.dtype)}[{buffer.size}]"


def _error_at_step(plan: Plan, pass_name: str, problem: str, step: Step | None) -> VerificationError:
    """Return an error that shows `step` among its neighbors, or the end of the plan if `step` is None."""
    steps = list(walk_steps(plan.steps))
    position = len(steps) if step is None else steps.index(step)
    return VerificationError.at_line(pass_name, problem, [*listing(plan.steps), "return"], position)
