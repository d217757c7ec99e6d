"""Compiles a program for the CPU: plans it, loads its kernels, and encodes its steps as commands for the `runtime`.

A `CPUProgram` holds the code, which serves all values of the program's symbolic sizes. Calling it with those values
fills in the table of commands, and gives a `CPUExecutable`.
"""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from wengert.backends.cpu import gemm, render, rewrites, schedule, threads, toolchain
from wengert.backends.cpu.allocator import allocator, array_factory
from wengert.backends.cpu.host_calls import run_host_call
from wengert.backends.cpu.runtime import Argument, ArrayFactory, Command, CommandTable, immediate, make_runner, runtime
from wengert.backends.cpu.sorting import argsort_kernel
from wengert.backends.cpu.toolchain import Library, Target
from wengert.compiler import memory, pipeline
from wengert.compiler.kernels import (
    Access,
    BoundsCheckStep,
    Buffer,
    HostCall,
    Kernel,
    MatmulStep,
    Plan,
    SortStep,
    Step,
    WhileLoop,
    buffers_of,
    walk_steps,
)
from wengert.compiler.listing import listing
from wengert.compiler.verifier import check_workspace
from wengert.core import debug_hooks
from wengert.core.dtypes import int64, uint8
from wengert.core.executable import CheckedCall, Executable
from wengert.core.ir.program import Program
from wengert.core.sizes.numbers import Size, derive
from wengert.core.sizes.polynomials import FactorValues
from wengert.core.sizes.substitution import evaluate_sizes, size_evaluator
from wengert.core.values import ArrayType, Value

# Work is measured in elements here.
_MAX_WORK_WITH_GIL = 1 << 14  # A program with less work ends before another thread could make use of the GIL.
_FUSED_LOOP_WORK_PER_CALL = 1 << 20  # A fused loop returns after this much work, so that Ctrl-C can be handled.
_STEP_OVERHEAD_WORK = 100  # The fixed cost of running a step, however small it is.
_MIN_SORT_TASK_ELEMENTS = 2048


@dataclass
class _LoadedKernel:
    library: Library  # Keeps the code at `address` loaded.
    address: int


class _ProductCommands(NamedTuple):
    """The commands at `indices` compute equal matrix products. If there is a `sum_function`, it follows each."""

    product_for: Callable[[FactorValues], gemm.Product]
    sum_function: int | None
    indices: list[int]


# Equal kernels are compiled once, and their code stays loaded as long as a program uses it.
_kernel_cache: weakref.WeakValueDictionary[Hashable, _LoadedKernel] = weakref.WeakValueDictionary()


def _load_kernels(
    kernels: Sequence[Kernel], in_place_outputs: set[Buffer], target: Target
) -> dict[Kernel, _LoadedKernel]:
    """Return the code of each kernel. The kernels that are not in the cache are compiled together, as one library."""
    # An output that is updated in place may be the memory of an input, which need not be aligned for streaming stores.
    streams = {
        kernel: bool(schedule.streamed_writes(kernel, target)) and in_place_outputs.isdisjoint(buffers_of(kernel))
        for kernel in kernels
    }
    keys = {kernel: (target, streams[kernel], render.cache_key(kernel)) for kernel in kernels}
    loaded = {key: code for key in keys.values() if (code := _kernel_cache.get(key))}
    missing = {key: kernel for kernel, key in keys.items() if key not in loaded}
    rendered = [
        render.render_kernel(kernel, f"kernel{n}", target, streams[kernel]) for n, kernel in enumerate(missing.values())
    ]
    if rendered:
        library = toolchain.load(rendered)
        for key, function in zip(missing, rendered, strict=True):
            loaded[key] = _kernel_cache[key] = _LoadedKernel(library, library[function.name])
    return {kernel: loaded[key] for kernel, key in keys.items()}


def _load_fused_loops(loops: Sequence[WhileLoop], target: Target) -> dict[WhileLoop, _LoadedKernel]:
    if not loops:
        return {}
    functions = {loop: render.render_fused_loop(loop, f"loop{n}", target) for n, loop in enumerate(loops)}
    library = toolchain.load(list(functions.values()))
    return {loop: _LoadedKernel(library, library[function.name]) for loop, function in functions.items()}


@toolchain.locked_cache
def _load_argsort_kernel() -> Library:
    return toolchain.load([argsort_kernel()])


def plan_for(program: Program) -> Plan:
    """Lower `program` to the kernel IR, with the rewrites that suit a CPU."""
    return pipeline.plan_for(program, rewrites.rewrite)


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

    The arrays of a call are the inputs, then the outputs, and then the workspace if the program needs one. The
    workspace holds the temporaries, followed by the scratch memory for matrix products.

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
        self._gemm_scratch: Argument = (workspace_number, self._temporary_bytes)
        workspace_bytes = self._temporary_bytes
        if any(isinstance(step, MatmulStep) for step in steps):
            workspace_bytes += gemm.scratch_bytes()
        allocated_types = [atom.type for atom in program.outputs]
        if workspace_bytes:
            allocated_types.append(ArrayType((workspace_bytes,), uint8))
        type_numbers = {type: n for n, type in enumerate(dict.fromkeys(allocated_types))}
        self._distinct_types_for = size_evaluator(tuple(type_numbers))
        self._allocated_type_numbers = [type_numbers[type] for type in allocated_types]

        # These commands are completed once the sizes are known. Each is listed by its index.
        self._products: dict[gemm.Product, _ProductCommands] = {}
        self._host_calls: dict[int, HostCall] = {}
        self._profiler_events: dict[int, debug_hooks.KernelInfo | None] = {}
        self._steps: list[Step | None] = []  # The step that each command belongs to.

        with toolchain.lock:
            self._target = target = toolchain.host_target()
            fused_loops = [step for step in steps if isinstance(step, WhileLoop) and render.can_fuse_loop(step, target)]
            inlined = {kernel for loop in fused_loops for kernel in loop.body}
            kernels = [step for step in steps if isinstance(step, Kernel) and step not in inlined]
            self._kernels = _load_kernels(kernels, {plan.outputs[n] for n in self.in_place}, target)
            self._fused_loops = _load_fused_loops(fused_loops, target)

            commands: list[Command] = []
            self._append_steps(commands, plan.steps)
            self._append_profiler_event(commands, None)
            self._may_use_threads = any(command.tasks not in (0, 1) for command in commands)
            used_buffers = {buffer for step in plan.steps for buffer in buffers_of(step)}
            self._table = CommandTable(
                commands,
                releases_gil=derive(operator.gt, sum(map(_estimate_work, steps)), _MAX_WORK_WITH_GIL),
                result_count=len(plan.outputs),
                input_types=self._input_types,
                used_inputs={n for n, buffer in enumerate(plan.inputs) if buffer in used_buffers},
            )

    def __call__(self, sizes: FactorValues) -> CPUExecutable:
        """Return the executable for these values of the program's symbols."""
        factories = list(map(array_factory, self._distinct_types_for(sizes)))
        if type(self._temporary_bytes) is Size:
            check_workspace(self.plan, self._offsets, self._temporary_bytes, sizes)
        words = self._table.encode(sizes)
        keep_alive: list[object] = []
        uses_threads = self._may_use_threads
        for product_for, sum_function, indices in self._products.values():
            call = gemm.plan_call(product_for(sizes), self._target, threads.active_count())
            integers = call.late_arguments
            for index in indices:
                self._table.complete(words, index, call.function, call.tasks, integers)
                if sum_function is not None:
                    self._table.complete(words, index + 1, sum_function, 1, integers)
            keep_alive.append(call)
            uses_threads |= call.tasks > 1
        callbacks = {index: partial(run_host_call, step, sizes) for index, step in self._host_calls.items()}
        for index, kernel_info in self._profiler_events.items():
            callbacks[index] = partial(_report_kernel_start, evaluate_sizes(kernel_info, sizes))
        for index, function in callbacks.items():
            keep_alive.append(function)
            self._table.complete(words, index, runtime().library["call_python"], 1, [id(function)])
        if uses_threads:
            with toolchain.lock:
                runtime().start_workers()
        return CPUExecutable(self, words, [factories[n] for n in self._allocated_type_numbers], sizes, keep_alive)

    def report_failure(self, sizes: FactorValues, command_number: int, arrays: list[np.ndarray]) -> None:
        """Raise the error of the bounds check that has failed."""
        step = self._steps[command_number - 1]
        assert isinstance(step, BoundsCheckStep)
        workspace = arrays[-1].data
        offsets = evaluate_sizes([self._offsets[access.buffer] for access in step.reads()], sizes)
        least, greatest = (np.frombuffer(workspace, int64, 1, offset).item() for offset in offsets)
        evaluate_sizes(step.check, sizes).verify(least, greatest)

    def listing(self) -> list[str]:
        lines = list(listing(self.plan.steps))
        if self._temporary_bytes:
            lines.append(f"workspace of {self._temporary_bytes} bytes")
        if self.in_place:
            lines.append(f"{len(self.in_place)} updates in place")
        return lines

    # Encoding the steps as commands

    def _append(self, commands: list[Command], command: Command, step: Step | None) -> None:
        commands.append(command)
        self._steps.append(step)

    def _append_steps(self, commands: list[Command], steps: Sequence[Step]) -> None:
        for step in steps:
            self._append_profiler_event(commands, step)
            if isinstance(step, WhileLoop):
                self._append_loop(commands, step)
            elif isinstance(step, MatmulStep):
                self._append_product(commands, step)
            else:
                self._append(commands, self._command_for(step, len(commands)), step)

    def _append_loop(self, commands: list[Command], loop: WhileLoop) -> None:
        """Append the jump to the loop's exit, the loop's body, and the jump back to the start."""
        body_steps = [step for step in walk_steps(loop.body) if not isinstance(step, WhileLoop)]
        work = _STEP_OVERHEAD_WORK + sum(_estimate_work(step) + _STEP_OVERHEAD_WORK for step in body_steps)
        start = len(commands)
        self._append(commands, Command(0, 0, [self._argument(loop.carry[0], 0)]), loop)  # The target is set below.
        if loop in self._fused_loops:
            iterations_per_call = 1 + _FUSED_LOOP_WORK_PER_CALL // work
            work *= iterations_per_call
            buffers = [self._argument(buffer, 0) for buffer in render.loop_buffers(loop)]
            integers = [iterations_per_call, *render.loop_sizes(loop)]
            body = Command(self._fused_loops[loop].address, 1, [*buffers, *map(immediate, integers)])
            self._append(commands, body, loop)
        else:
            self._append_steps(commands, loop.body)
        # A command with 0 tasks is a jump. Its second argument marks this jump as the one back to the start.
        self._append(commands, Command(start, 0, [immediate(work), immediate(0)]), loop)
        commands[start] = commands[start]._replace(function=len(commands))

    def _append_product(self, commands: list[Command], step: MatmulStep) -> None:
        """Append the command that multiplies and, if the product may be deep, the command that adds up its chunks."""
        product = gemm.Product.of(step)
        if product not in self._products:
            gemm.load_kernels(product, self._target)
            sum_function = gemm.sum_function_for(product, self._target)
            self._products[product] = _ProductCommands(size_evaluator(product), sum_function, [])
        self._products[product].indices.append(len(commands))
        pointers = [*self._arguments([step.a, step.b, step.out]), self._gemm_scratch]
        command = Command(0, 1, pointers + [immediate(0)] * gemm.LATE_ARGUMENT_COUNT)
        self._append(commands, command, step)
        if self._products[product].sum_function is not None:
            self._append(commands, command, step)

    def _append_profiler_event(self, commands: list[Command], next_step: Step | None) -> None:
        """If the program is profiled, append a command that tells the profiler which kernel starts next, if any."""
        if not self._is_profiled:
            return
        is_unfused_loop = isinstance(next_step, WhileLoop) and next_step not in self._fused_loops
        if next_step is None or is_unfused_loop or isinstance(next_step, BoundsCheckStep):
            kernel_info = None
        else:
            kernel_info = _kernel_info(next_step)
        self._profiler_events[len(commands)] = kernel_info
        self._append(commands, _python_command([], 0), None)

    def _command_for(self, step: Step, index: int) -> Command:
        if isinstance(step, Kernel):
            split = schedule.split_into_tasks(step, self._target)
            arguments = [self._argument(buffer, offset) for buffer, offset in render.pointer_arguments(step)]
            arguments += map(immediate, render.integer_arguments(step, split))
            return Command(self._kernels[step].address, 1 if split is None else split.tasks, arguments)
        if isinstance(step, BoundsCheckStep):
            limits = [immediate(step.check.low), immediate(step.check.high)]
            return Command(runtime().library["check_bounds"], 1, self._arguments(step.reads()) + limits)
        if isinstance(step, HostCall):
            self._host_calls[index] = step
            return _python_command(self._arguments(step.reads() + step.writes()), 0)
        assert isinstance(step, SortStep)
        rows_per_task = derive(_rows_per_sort_task, step.rows, step.length, low=1)
        arguments = self._arguments([step.keys, step.scratch, step.out])
        arguments += map(immediate, (step.rows, step.length, rows_per_task))
        tasks = derive(max, (step.rows + rows_per_task - 1) // rows_per_task, 1)
        return Command(_load_argsort_kernel()["argsort"], tasks, arguments)

    def _arguments(self, accesses: Sequence[Access]) -> list[Argument]:
        return [self._argument(access.buffer, access.offset) for access in accesses]

    def _argument(self, buffer: Buffer, offset: int) -> Argument:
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
        factories: The functions that allocate the outputs and the workspace.
        keep_alive: The objects whose addresses are in the table, apart from those that `program` holds.
    """

    def __init__(
        self,
        program: CPUProgram,
        command_table: np.ndarray,
        factories: list[ArrayFactory],
        sizes: FactorValues,
        keep_alive: object,
    ) -> None:
        self.program = program
        self._command_table = command_table
        self._factories = factories
        self._keep_alive = keep_alive
        self._report_failure = partial(program.report_failure, sizes)
        self._run = make_runner(command_table, factories, self._report_failure)

    def __call__(self, inputs: Sequence[Value], donated: Collection[int] = ()) -> list[Value]:
        return cast("list[Value]", self._runner_for(inputs, donated)(inputs))

    def call_into(self, outputs: list[Value], inputs: Sequence[Value], donated: Collection[int]) -> None:
        run = cast("Callable[[object], list[Value]]", self._runner_for(inputs, donated))
        # A signal that came during the call raises as soon as Python code runs again, so C code must store the results.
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
        factories = [x.view for x in cast("list[np.ndarray]", outputs + workspace)]
        inputs = [x.ravel() for x in cast("list[np.ndarray]", arrays)]
        return outputs, partial(make_runner(self._command_table, factories, self._report_failure), inputs)

    def _runner_for(self, inputs: Sequence[Value], donated: Collection[int]) -> CheckedCall:
        """Return the native entry point, set up to write outputs into the `donated` inputs that they replace."""
        if not donated:
            return self._run
        factories = self._factories.copy()
        for output, replaced in self.program.in_place.items():
            if replaced in donated and _can_overwrite(inputs[replaced]):
                factories[output] = partial(np.asarray, inputs[replaced])
        return make_runner(self._command_table, factories, self._report_failure)

    def listing(self) -> list[str]:
        return self.program.listing()


def _python_command(arguments: Sequence[Argument], function_id: int) -> Command:
    """Return a command that calls a Python function with the address of an array that holds the `arguments`."""
    all_arguments = [immediate(len(arguments) + 1), *arguments, immediate(function_id)]
    return Command(runtime().library["call_python"], 1, all_arguments)


def _rows_per_sort_task(rows: int, length: int) -> int:
    return max(_MIN_SORT_TASK_ELEMENTS // max(length, 1), math.ceil(rows / schedule.MAX_TASKS), 1)


def _kernel_info(step: Step) -> debug_hooks.KernelInfo:
    written = list(dict.fromkeys(access.buffer for access in step.writes()))
    source_location = next((buffer.location for buffer in reversed(written) if buffer.location), None)
    text = " ".join(line.strip() for line in listing([step]))
    return debug_hooks.KernelInfo(text, source_location, sum(buffer.nbytes for buffer in written))


def _report_kernel_start(kernel_info: debug_hooks.KernelInfo | None, _addresses: object) -> None:
    debug_hooks.on_kernel_start(kernel_info)


def _estimate_work(step: Step) -> int:
    """Estimate the work of a step, in elements. A sort, a loop or a call into Python counts as too long for the GIL."""
    if isinstance(step, MatmulStep):
        return math.prod(step.shape) * step.depth // 8  # Eight multiplications count as one element.
    if isinstance(step, Kernel):
        return sum(nest.size for nest in step.nests)
    return 0 if isinstance(step, BoundsCheckStep) else _MAX_WORK_WITH_GIL + 1
