"""Compiles a program for the CPU: plans it, loads its kernels, and encodes its steps as commands for the `runtime`.

A `CPUProgram` holds the code, which serves all values of the program's symbolic sizes. Calling it with those values
fills in the table of commands, and gives a `CPUExecutable`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np

from wengert.backends.cpu import control_flow, gemm, rewrites, toolchain
from wengert.backends.cpu.allocator import allocator, array_factory
from wengert.backends.cpu.calls import GEMM_SCRATCH, CallPlanner, NativeCall
from wengert.backends.cpu.control_flow import Region
from wengert.backends.cpu.runtime import Argument, ArrayFactory, Command, CommandTable, immediate, make_runner, runtime
from wengert.backends.cpu.tapes import TapeAllocator
from wengert.compiler import memory, pipeline
from wengert.compiler.kernels import (
    Buffer,
    HostCall,
    Kernel,
    MatmulStep,
    Plan,
    SortStep,
    Step,
    TapeStep,
    WhileLoop,
    tape_buffers,
    walk_steps,
)
from wengert.compiler.listing import listing
from wengert.compiler.taping.nests import linearize_by_taping
from wengert.compiler.verifier import check_workspace
from wengert.core import debug_hooks
from wengert.core.dtypes import uint8
from wengert.core.executable import CheckedCall, Executable
from wengert.core.ir.program import Program
from wengert.core.sizes.numbers import derive, estimate
from wengert.core.sizes.polynomials import SymbolValues
from wengert.core.sizes.substitution import size_evaluator
from wengert.core.values import ArrayType, Value

_MAX_WORK_WITH_GIL = 1 << 14  # A program with at most this many elements is too short to gain from releasing the GIL.
_MIN_LARGE_PRODUCT = 1 << 20  # A product with this many multiplications takes far longer than the code around it.


def plan_for(program: Program) -> Plan:
    """Lower `program` to the kernel IR, with the rewrites that suit a CPU."""
    return pipeline.plan_for(program, rewrites.rewrite, linearize_by_taping, has_float64=True)


def warm_up() -> None:
    """Compile the code that all programs share."""
    with toolchain.lock:
        runtime()
        gemm.load_common_kernel(toolchain.host_target())


def _can_overwrite(x: Value) -> bool:
    """Return whether `x` is a contiguous, writable array that shares its memory with no other array."""
    return type(x) is np.ndarray and x.flags.carray and (x.flags.owndata or allocator.is_only_user(x))


class CPUProgram:
    """A program that has been compiled for the CPU. It implements `ExecutableFactory`.

    The arrays of a call are the inputs, then the outputs, and then the workspace and the table of tapes if the program
    needs them. The workspace holds the temporaries, followed by the scratch memory for matrix products.

    Args:
        updates: Maps the position of an output to the position of the input that it replaces.
    """

    def __init__(self, program: Program, updates: Mapping[int, int]) -> None:
        self.plan = plan = plan_for(program)
        self.in_place = memory.safe_in_place_updates(plan, updates)
        self._is_profiled = debug_hooks.times_kernels()
        self._input_types = [var.type for var in program.inputs]
        self._keep_alive: list[object] = []  # The objects whose addresses are in the commands.
        steps = list(walk_steps(plan.steps))

        self._offsets, self._temporary_bytes = memory.assign_offsets(plan)
        passed_buffers = [*plan.inputs, *plan.outputs]
        workspace_number = len(passed_buffers) + 1
        self._locations: dict[Buffer, Argument] = {buffer: (n, 0) for n, buffer in enumerate(passed_buffers, 1)}
        self._locations |= {buffer: (workspace_number, offset) for buffer, offset in self._offsets.items()}
        self._locations[GEMM_SCRATCH] = (workspace_number, self._temporary_bytes)
        workspace_bytes = self._temporary_bytes
        if any(isinstance(step, MatmulStep) for step in steps):
            workspace_bytes += GEMM_SCRATCH.nbytes
        allocated_types = [atom.type for atom in program.outputs]
        if workspace_bytes:
            allocated_types.append(ArrayType((workspace_bytes,), uint8))
        type_numbers = {type: n for n, type in enumerate(dict.fromkeys(allocated_types))}
        self._distinct_types_for = size_evaluator(tuple(type_numbers))
        self._allocated_type_numbers = [type_numbers[type] for type in allocated_types]

        self._tapes = TapeAllocator(step.tape for step in steps if isinstance(step, TapeStep))
        self._tape_table: Argument = (len(plan.inputs) + len(allocated_types) + 1, 0)

        items = control_flow.split_into_regions(plan)
        inline = {kernel for item in items if isinstance(item, Region) for kernel in control_flow.inline_kernels(item)}
        called = [step for step in steps if isinstance(step, Kernel) and step not in inline]
        # An output that is updated in place may be the memory of an input, which need not be aligned.
        unaligned = {plan.outputs[n] for n in self.in_place} | tape_buffers(plan.steps)
        with toolchain.lock:
            self._planner = planner = CallPlanner(steps, called, unaligned, toolchain.host_target())
            commands = self._commands_for(items, inline)
            used_buffers = control_flow.buffers_in(plan.steps)
            work = _MAX_WORK_WITH_GIL + 1 if planner.bounded_symbols else sum(map(_estimate_work, steps))
            self._table = CommandTable(
                commands,
                releases_gil=derive(operator.gt, work, _MAX_WORK_WITH_GIL),
                result_count=len(plan.outputs),
                input_types=self._input_types,
                used_inputs={n for n, buffer in enumerate(plan.inputs) if buffer in used_buffers},
            )

    def __call__(self, sizes: SymbolValues) -> CPUExecutable:
        """Return the executable for these values of the program's symbols."""
        factories_by_type = list(map(array_factory, self._distinct_types_for(sizes)))
        factories = [factories_by_type[n] for n in self._allocated_type_numbers]
        if self._tapes.positions:
            factories.append(self._tapes.new_table)
        if sizes:
            check_workspace(self.plan, self._offsets, self._temporary_bytes, sizes)
        values, keep_alive = self._planner.size_dependent_arguments(sizes)
        return CPUExecutable(self, self._table.encode(values), factories, keep_alive)

    def listing(self) -> list[str]:
        lines = list(listing(self.plan.steps))
        if self._temporary_bytes:
            lines.append(f"workspace of {self._temporary_bytes} bytes")
        if self.in_place:
            lines.append(f"{len(self.in_place)} updates in place")
        return lines

    # Encoding the steps as commands

    def _commands_for(self, items: Sequence[Region | Step], inline: set[Kernel]) -> list[Command]:
        plan, planner = self.plan, self._planner
        may_alias = {x for output, input in self.in_place.items() for x in (plan.outputs[output], plan.inputs[input])}
        context = control_flow.ProgramContext(
            planner, self._locate, inline, may_alias, self._tapes, self._tape_table, self._is_profiled
        )
        commands = []
        for item in items:
            if isinstance(item, Region):
                commands.append(self._load_region(item, context))
                continue
            if self._is_profiled:
                commands.append(self._command(planner.profiler_event(item)))
            commands += map(self._command, planner.calls_for(item))
        if self._is_profiled:
            commands.append(self._command(planner.profiler_event(None)))
        return commands

    def _load_region(self, region: Region, context: control_flow.ProgramContext) -> Command:
        """Compile the function of a loop or a conditional, and return the command that calls it."""
        functions, arguments = control_flow.render_region(region, "nest", context)
        # LLVM's optimizer takes long, and gains little in a loop that spends its time in the GEMM kernel.
        bodies = [walk_steps(step.body) for step in walk_steps(region.steps) if isinstance(step, WhileLoop)]
        optimize = not all(any(map(_is_large_product, body)) for body in bodies)
        self._keep_alive.append(library := toolchain.load(functions, runtime().exports, optimize=optimize))
        return Command(library["nest"], 1, arguments)

    def _command(self, call: NativeCall) -> Command:
        arguments = [self._locate(*x) if isinstance(x, tuple) else immediate(x) for x in call.arguments]
        return Command(call.function, call.tasks, arguments)

    def _locate(self, buffer: Buffer, offset: int = 0) -> Argument:
        """Return the argument that points to the element of `buffer` at `offset`."""
        array_number, start = self._locations[buffer] if buffer.data is None else self._constant_argument(buffer.data)
        return array_number, start + offset * buffer.dtype.itemsize

    def _constant_argument(self, constant: np.ndarray) -> Argument:
        """Return the argument that points to `constant`, and keep that array alive."""
        self._keep_alive.append(constant)
        return immediate(constant.ctypes.data)


class CPUExecutable(Executable):
    """A `CPUProgram` with the table of commands for one set of sizes.

    Args:
        factories: The functions that allocate the outputs, the workspace and the tapes.
        keep_alive: The objects whose addresses are in the table, apart from those that `program` holds.
    """

    def __init__(
        self,
        program: CPUProgram,
        command_table: np.ndarray,
        factories: list[ArrayFactory],
        keep_alive: object,
    ) -> None:
        self.program = program
        self._command_table = command_table
        self._factories = factories
        self._keep_alive = keep_alive
        self._run = make_runner(command_table, factories)

    def __call__(self, inputs: Sequence[Value], donated: Collection[int] = ()) -> list[Value]:
        return cast("list[Value]", self._runner_for(inputs, donated)(inputs))

    def call_into(self, outputs: list[Value], inputs: Sequence[Value], donated: Collection[int]) -> None:
        run = cast("Callable[[object], list[Value]]", self._runner_for(inputs, donated))
        # A Ctrl-C during the call raises at the next bytecode, and would lose the results. So `map` and `chain` make
        # the call inside `+=`, which stores the results with no bytecode in between.
        outputs += itertools.chain.from_iterable(map(run, [inputs]))

    def checked_call(self) -> CheckedCall:
        return self._run

    def prepare_flat_update(
        self, arrays: Sequence[Value], replaced: Iterable[int], donated: Collection[int]
    ) -> tuple[list[Value], Callable[[], object]]:
        """Prepare a call on the flattened `arrays`, of a program whose outputs replace the inputs at `replaced`.

        Return the outputs, in the shapes of the arrays that they replace, and a native function that fills them. All
        memory is allocated here, so that several such calls can take effect together or not at all.
        """
        outputs: list[Value] = []
        for position in replaced:
            x = arrays[position]
            is_in_place = position in donated and len(outputs) in self.program.in_place and _can_overwrite(x)
            outputs.append(x if is_in_place else array_factory(ArrayType(x.shape, x.dtype))())
        workspace = [allocate() for allocate in self._factories[len(outputs) :]]
        factories = [partial(np.asanyarray, x) for x in outputs + workspace]
        inputs = [x.ravel() for x in cast("list[np.ndarray]", arrays)]
        return outputs, partial(make_runner(self._command_table, factories), inputs)

    def _runner_for(self, inputs: Sequence[Value], donated: Collection[int]) -> CheckedCall:
        """Return the native entry point, set up to write outputs into the `donated` inputs that they replace."""
        if not donated:
            return self._run
        factories = self._factories.copy()
        for output, replaced in self.program.in_place.items():
            if replaced in donated and _can_overwrite(inputs[replaced]):
                factories[output] = partial(np.asarray, inputs[replaced])
        return make_runner(self._command_table, factories)

    def listing(self) -> list[str]:
        return self.program.listing()


def _is_large_product(step: Step) -> bool:
    return isinstance(step, MatmulStep) and estimate(math.prod(step.shape) * step.depth) >= _MIN_LARGE_PRODUCT


def _estimate_work(step: Step) -> int:
    """Estimate the work of a step, in elements. A sort, a loop or a host call always releases the GIL."""
    if isinstance(step, MatmulStep):
        return math.prod(step.shape) * step.depth // 8  # Eight multiplications count as one element.
    if isinstance(step, Kernel):
        return sum(nest.size for nest in step.nests)
    return _MAX_WORK_WITH_GIL + 1 if isinstance(step, SortStep | WhileLoop | HostCall) else 0
