"""Renders an outermost loop or conditional, with everything inside it, as one LLVM function.

Nested loops, conditionals, bounds checks, tapes and small kernels are inline, so that LLVM can keep scalars in
registers and optimize across steps. Large kernels, matrix products, sorts and Python functions are called.

A *tape* here is a stack on which a loop saves values for its backward pass, one *record* for each push. A loop lets
Python handle signals such as Ctrl-C at intervals: it deducts its estimated work from a counter, the *fuel*, and checks
for signals when the fuel runs out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from wengert.backends.cpu import gemm, render, schedule, tapes
from wengert.backends.cpu.builder import INT, POINTER, Function, Register, StackSlot
from wengert.backends.cpu.calls import GEMM_SCRATCH, CallPlanner, words_at
from wengert.backends.cpu.induction import walks_through_array
from wengert.backends.cpu.region_function import RegionFunction
from wengert.backends.cpu.runtime import EXCEPTION_SET, Argument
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
    Store,
    TapeStep,
    WhileLoop,
    bodies_of,
    own_buffers,
    tape_buffers,
    walk_steps,
)
from wengert.core.ir.analysis import last_uses
from wengert.core.ir.scalar import Expr, walk
from wengert.core.sizes.numbers import Size, from_symbol, provably_at_most
from wengert.core.sizes.polynomials import Symbol
from wengert.core.sizes.substitution import symbols_of
from wengert.ops.tape import LoopTape

_ControlFlow = WhileLoop | Conditional | BindSize | TapeStep

# Work is an estimated number of instructions, as in `schedule`.
_MAX_INLINE_WORK = 4096  # For a kernel with more work, the overhead of a call is negligible.
_MAX_INLINE_ARRAY_KERNELS = 96  # Inlining more non-scalar kernels than this would compile too slowly.
_CALL_WORK = 100
_MAX_TIGHT_LOOP_WORK = 512  # In an iteration with more work, a check for signals costs next to nothing.
_WORK_BETWEEN_SIGNAL_CHECKS = 1 << 27  # After this much work, a loop lets Python handle signals such as Ctrl-C.


class Region(NamedTuple):
    """Steps at the top level of a plan that become one function.

    Attributes:
        shared: The buffers that are also used outside the region, including inputs, outputs and constants.
        live_after: The buffers that are used after the region.
        initial_values: The scalars whose values, when the region starts, depend on nothing but sizes.
    """

    steps: Sequence[Step]
    shared: set[Buffer]
    live_after: set[Buffer]
    initial_values: dict[Buffer, Expr]


def split_into_regions(plan: Plan) -> list[Region | Step]:
    """Return the plan's steps, with each outermost loop or conditional as a region.

    A `BindSize` or a `TapeStep` at the top level forms one region with all later steps, because its result, a size or
    the address of a record, exists only in a register.
    """
    steps = plan.steps
    if not any(isinstance(step, _ControlFlow) for step in steps):
        return list(steps)
    uses = [buffers_in([step]) for step in steps]
    last_use = last_uses([*uses, plan.outputs])
    seen = set(plan.inputs)
    known: dict[Buffer, Expr] = {}
    items: list[Region | Step] = []
    for position, step in enumerate(steps):
        if isinstance(step, _ControlFlow):
            end = position + 1 if bodies_of(step) else len(steps)
            used = {buffer for buffers in uses[position:end] for buffer in buffers}
            live_after = {buffer for buffer in used if last_use[buffer] >= end}
            shared = live_after | {buffer for buffer in used if buffer in seen or buffer.data is not None}
            initial_values = {buffer: value for buffer, value in known.items() if buffer in used}
            items.append(Region(steps[position:end], shared, live_after, initial_values))
            if end == len(steps):
                break
        else:
            items.append(step)
        seen |= uses[position]
        _update_known_values(known, step)
    return items


def _update_known_values(known: dict[Buffer, Expr], step: Step) -> None:
    """Track the scalars that are computed without loads. LLVM drops many checks if it knows a counter's first value."""
    for access in step.writes():
        known.pop(access.buffer, None)
    if isinstance(step, Kernel) and len(step.nests) == 1 and not step.nests[0].shape:
        for (buffer, _, _), value, _, dynamic_offset in step.nests[0].stores:
            is_integer = buffer.size == 1 and buffer.dtype.kind in "biu" and dynamic_offset is None
            if is_integer and all(node.opcode != "load" for node in walk([value])):
                known[buffer] = value


def buffers_in(steps: Iterable[Step]) -> set[Buffer]:
    return {buffer for step in walk_steps(steps) for buffer in own_buffers(step)}


def inline_kernels(region: Region) -> set[Kernel]:
    """Return the kernels that the function for `region` contains. It calls the others."""
    steps = list(walk_steps(region.steps))
    kernels = [step for step in steps if isinstance(step, Kernel)]
    symbols = {step.symbol for step in steps if isinstance(step, BindSize)}
    bounded = {x for x in kernels if not symbols.isdisjoint(symbols_of([nest.shape for nest in x.nests]))}
    small = {x for x in kernels if provably_at_most(_work(x), _MAX_INLINE_WORK)}
    scalar = {x for x in small if all(nest.size == 1 for nest in x.nests)}
    return bounded | (small if len(small - scalar) <= _MAX_INLINE_ARRAY_KERNELS else scalar)


def _work(step: Step) -> int:
    """Estimate the work of a step, without the steps inside it."""
    match step:
        case Kernel():
            return sum(nest.size * schedule.element_cost(nest) for nest in step.nests)
        case MatmulStep():
            return _CALL_WORK + math.prod(step.shape) * step.depth
        case SortStep():
            return _CALL_WORK * (1 + step.rows * step.length)
        case HostCall():
            return _CALL_WORK  # Python handles signals by itself.
    return 1


class ProgramContext(NamedTuple):
    """What the function for a region needs to know about the rest of the program.

    Attributes:
        locate: Returns where a buffer lies, unless it lies on a tape.
        inline: The kernels that are inlined instead of called.
        may_alias: The inputs and outputs that may be the same array.
        tape_table: Where the call's `TapeTable` lies.
    """

    planner: CallPlanner
    locate: Callable[[Buffer], Argument]
    inline: Collection[Kernel]
    may_alias: Collection[Buffer]
    tape_allocator: tapes.TapeAllocator
    tape_table: Argument
    is_profiled: bool


def render_region(region: Region, name: str, context: ProgramContext) -> tuple[list[Function], list[Argument]]:
    """Return the LLVM functions for `region`, and the arguments of their entry point, the kernel `name`."""
    nest = RegionFunction(name, context.planner, context.locate)
    _ControlFlowEmitter(nest, region, context).emit()
    return [nest.f, nest.entry_point()], nest.arguments


class _ControlFlowEmitter:
    """Emits a region into a `RegionFunction`.

    Attributes:
        cursors: For each tape, the distance from the tape table to the top of the stack.
        filling: The tapes that the loops around the current step push to, and do not pop from.
        fuel: The work that is left until the next check for signals.
        unchecked_charges: The number of deductions from the fuel that were emitted with no check of the fuel yet.
    """

    def __init__(self, nest: RegionFunction, region: Region, context: ProgramContext) -> None:
        self.nest = nest
        self.f = f = nest.f
        self.region = region
        self.context = context
        self.planner = context.planner
        steps = list(walk_steps(region.steps))
        on_tapes = tape_buffers(region.steps)
        buffers = [buffer for step in steps for buffer in own_buffers(step) if buffer not in on_tapes]
        buffers += [GEMM_SCRATCH for step in steps if isinstance(step, MatmulStep)]
        nest.place(list(dict.fromkeys(buffers)), region.shared, context.may_alias, Capacities(region.steps))

        used_tapes = dict.fromkeys(step.tape for step in steps if isinstance(step, TapeStep))
        if used_tapes:
            self.tape_table = nest.parameter(context.tape_table, POINTER, "noalias")
        positions = [context.tape_allocator.positions[tape] for tape in used_tapes]
        self.cursors = {n: StackSlot(f, self._tape_word(n, tapes.CURSOR).load()) for n in positions}
        self.filling: set[LoopTape] = set()
        self.fuel = StackSlot(f, _WORK_BETWEEN_SIGNAL_CHECKS)
        self.unchecked_charges = 0

    def emit(self) -> None:
        region = self.region
        for buffer, value in region.initial_values.items():
            self._emit_inline_kernel(Kernel([LoopNest((), [Store(Access(buffer, 0, ()), value)])]))
        self._emit_steps(region.steps, self.context.is_profiled)
        self.nest.write_back(region.live_after.intersection(x.buffer for step in region.steps for x in step.writes()))
        for position, cursor in self.cursors.items():
            self._tape_word(position, tapes.CURSOR).store(cursor.get())
        self.f.ret(0)

    def _emit_steps(self, steps: Iterable[Step], is_profiled: bool) -> int:
        """Emit `steps`, and return the part of their work that the caller still has to deduct from the fuel."""
        total_work = 0
        for step in steps:
            # The profiler times a loop without calls as a whole, because timing a step would cost more than the step.
            has_inner_events = is_profiled and bool(bodies_of(step)) and not self._is_all_inline(step)
            if is_profiled and not isinstance(step, BindSize | TapeStep):
                self.nest.call([self.planner.profiler_event(None if has_inner_events else step)])
            work = _work(step)
            match step:
                case WhileLoop():
                    with self._recording_tape_use(step):
                        work += self._emit_loop(step, has_inner_events)
                case Conditional():
                    work += self._emit_conditional(step, has_inner_events)
                case _:
                    self._emit_simple_step(step)
            if type(work) is Size:
                self._charge(work)
            total_work += 1 if type(work) is Size else work
        return total_work

    def _is_all_inline(self, outer_step: Step) -> bool:
        steps = [step for step in walk_steps([outer_step]) if step not in self.context.inline]
        return not any(isinstance(step, Kernel | MatmulStep | SortStep | HostCall) for step in steps)

    def _emit_simple_step(self, step: Step) -> None:
        nest = self.nest
        match step:
            case Kernel() if step in self.context.inline:
                self._emit_inline_kernel(step)
            case BoundsCheckStep():
                self._emit_check(step)
            case BindSize():
                nest.symbol_values[step.symbol] = self._address(step.value).load()
            case TapeStep():
                self._emit_tape_step(step)
            case MatmulStep() if self.planner.bounded_symbols_of(product := gemm.Product.of(step)):
                planned_words = nest.call_python(self.planner.product_planner(product), gemm.PLANNED_WORD_COUNT)
                symbols = [Symbol("gemm", -math.inf) for _ in range(gemm.PLANNED_WORD_COUNT)]
                nest.symbol_values.update((symbol, planned_words.load_word(n)) for n, symbol in enumerate(symbols))
                nest.call(self.planner.product_calls(step, list(map(from_symbol, symbols))), [step.out.buffer])
            case _:
                nest.call(self.planner.calls_for(step), {access.buffer for access in step.writes()})

    def _emit_inline_kernel(self, kernel: Kernel) -> None:
        sizes = {size: self.nest.size(size) for size in schedule.kernel_sizes(kernel)}
        render.emit_inline_kernel(self.f, kernel, self.planner.target, self._address, sizes)

    def _address(self, access: Access) -> Register:
        return self.nest.address(access.buffer, access.offset)

    def _emit_loop(self, loop: WhileLoop, is_profiled: bool) -> int:
        """Emit the loop, and return the work that the caller still has to deduct from the fuel."""
        f, trip_count = self.f, loop.trip_count

        def condition() -> Register:
            return self.nest.addresses[loop.carry[0]].load("i8").not_equals(0)

        earlier_charges = self.unchecked_charges
        with f.when(condition()), f.forever() as break_loop:
            work = 1 + self._emit_steps(loop.body, is_profiled)
            is_work_known = self.unchecked_charges == earlier_charges
            is_short = is_work_known and type(trip_count) is int and trip_count * work <= _WORK_BETWEEN_SIGNAL_CHECKS
            if not is_short:
                self._charge(work)
                if not (is_work_known and work <= _MAX_TIGHT_LOOP_WORK and walks_through_array(loop)):
                    self._check_fuel()
                    self.unchecked_charges = earlier_charges
            with f.unless(condition()):
                break_loop()
        return trip_count * work if trip_count and is_short else 0

    def _charge(self, work: int) -> None:
        self.fuel.set(self.fuel.get() - self.nest.size(work))
        self.unchecked_charges += 1

    def _check_fuel(self) -> None:
        f = self.f
        with f.when(self.fuel.get() < 0, unlikely=True):
            self.fuel.set(_WORK_BETWEEN_SIGNAL_CHECKS)
            self.nest.return_if_raised(f.call(INT, "check_signals", attributes="memory(inaccessiblemem: readwrite)"))

    def _emit_conditional(self, conditional: Conditional, is_profiled: bool) -> int:
        """Emit the conditional, and return the most work that a branch leaves the caller to deduct from the fuel."""
        works: list[int] = []

        def emit_branch(steps: Sequence[Step]) -> None:
            works.append(self._emit_steps(steps, is_profiled))

        self.f.switch(self._address(conditional.index).load(), [partial(emit_branch, x) for x in conditional.branches])
        return max(works)

    def _emit_check(self, step: BoundsCheckStep) -> None:
        f, nest = self.f, self.nest
        least, greatest = self._address(step.least).load(), self._address(step.greatest).load()
        with f.when((least < nest.size(step.check.low)) | (greatest > nest.size(step.check.high)), unlikely=True):
            words = [*nest.integers_of(self.planner.failure_call(step.check)), least, greatest]
            f.call(INT, "call_python", nest.store_words(words), 0, 0, attributes="cold")
            f.ret(EXCEPTION_SET)

    def _tape_word(self, position: int, field: int) -> Register:
        return self.tape_table + 8 * (position + field)

    @contextmanager
    def _recording_tape_use(self, loop: WhileLoop) -> Iterator[None]:
        """After the outermost loop that fills a tape, store the tape's size, so that the next call can preallocate."""
        steps = [step for step in walk_steps(loop.body) if isinstance(step, TapeStep)]
        filled = {step.tape for step in steps} - {step.tape for step in steps if not step.is_push} - self.filling
        self.filling |= filled
        yield
        self.filling -= filled
        allocator = self.context.tape_allocator
        for position in sorted(allocator.positions[tape] for tape in filled):
            used_bytes = self.nest.integer_parameter(allocator.used_bytes.ctypes.data).convert("inttoptr", POINTER)
            used = self.cursors[position].get() - self._tape_word(position, tapes.START).load()
            (used_bytes + 8 * position).store(used)

    def _emit_tape_step(self, step: TapeStep) -> None:
        nest, allocator = self.nest, self.context.tape_allocator
        position = allocator.positions[step.tape]
        cursor = self.cursors[position]
        record_bytes = nest.size(sum(buffer.nbytes for buffer in step.buffers))
        if step.is_push:
            is_full = cursor.get() + record_bytes > self._tape_word(position, tapes.LIMIT).load()
            with self.f.when(is_full, unlikely=True):
                self._tape_word(position, tapes.CURSOR).store(cursor.get())
                grow = self.planner.python_call(lambda _, address: allocator.grow(*words_at(address, 3)))
                # The last argument is unused. Passing the table's address tells LLVM that the call may change it.
                nest.call_python(grow, 0, self.tape_table.load(), position, record_bytes, self.tape_table)
                cursor.set(self._tape_word(position, tapes.CURSOR).load())
        else:
            cursor.set(cursor.get() - record_bytes)
        address = self.tape_table + cursor.get()
        for buffer in step.buffers:
            nest.addresses[buffer] = address
            address += nest.size(buffer.nbytes)
        if step.is_push:
            cursor.set(cursor.get() + record_bytes)
