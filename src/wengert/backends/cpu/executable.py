"""Compiles a program for the CPU: plans it, loads its kernels, and encodes its steps as commands for the `runtime`."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from wengert.backends.cpu import gemm, processors, render, rewrites, schedule, threads, toolchain
from wengert.backends.cpu.allocator import allocator, array_factory
from wengert.backends.cpu.gemm_kernel import SCRATCH_BYTES_PER_THREAD
from wengert.backends.cpu.host_calls import run_host_call
from wengert.backends.cpu.runtime import Argument, Command, encode_commands, immediate, make_runner, runtime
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
from wengert.core import debug_hooks
from wengert.core.dtypes import int64, uint8
from wengert.core.executable import CheckedCall, Executable
from wengert.core.ir.program import Program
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
    tasks: int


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
        library = toolchain.load([function for function, _ in rendered])
        for key, (function, tasks) in zip(missing, rendered, strict=True):
            loaded[key] = _kernel_cache[key] = _LoadedKernel(library, library[function.name], tasks)
    return {kernel: loaded[key] for kernel, key in keys.items()}


def _load_fused_loops(loops: Sequence[WhileLoop], target: Target) -> dict[WhileLoop, _LoadedKernel]:
    if not loops:
        return {}
    functions = {loop: render.render_fused_loop(loop, f"loop{n}", target) for n, loop in enumerate(loops)}
    library = toolchain.load(list(functions.values()))
    return {loop: _LoadedKernel(library, library[function.name], 1) for loop, function in functions.items()}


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


@dataclass
class _BoundsErrorReporter:
    """Raises the error of a failed bounds check.

    This is not a method of the executable, because the reference cycle would delay freeing the executable.
    """

    steps: list[Step | None]  # The step that each command belongs to.
    workspace_offsets: Mapping[Buffer, int]

    def __call__(self, command_number: int, arrays: list[np.ndarray]) -> None:
        step = self.steps[command_number - 1]
        assert isinstance(step, BoundsCheckStep)
        workspace = arrays[-1].data
        least, greatest = (
            np.frombuffer(workspace, int64, 1, self.workspace_offsets[access.buffer]).item() for access in step.reads()
        )
        step.check.verify(least, greatest)


class CPUExecutable(Executable):
    """A program that has been compiled for the CPU.

    The arrays of a call are the inputs, then the outputs, and then the workspace if the program needs one. The
    workspace holds the temporaries, followed by each thread's scratch memory for matrix products.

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

        offsets, self._temporary_bytes = memory.assign_offsets(plan)
        passed_buffers = [*plan.inputs, *plan.outputs]
        workspace_number = len(passed_buffers) + 1
        self._locations: dict[Buffer, Argument] = {buffer: (n, 0) for n, buffer in enumerate(passed_buffers, 1)}
        self._locations |= {buffer: (workspace_number, offset) for buffer, offset in offsets.items()}
        self._gemm_scratch: Argument = (workspace_number, self._temporary_bytes)
        workspace_bytes = self._temporary_bytes
        if any(isinstance(step, MatmulStep) for step in steps):
            workspace_bytes += processors.max_threads() * SCRATCH_BYTES_PER_THREAD
        self._factories = [array_factory(atom.type) for atom in program.outputs]
        if workspace_bytes:
            self._factories.append(array_factory(ArrayType((workspace_bytes,), uint8)))

        with toolchain.lock:
            target = toolchain.host_target()
            fused_loops = [step for step in steps if isinstance(step, WhileLoop) and render.can_fuse_loop(step, target)]
            inlined = {kernel for loop in fused_loops for kernel in loop.body}
            kernels = [step for step in steps if isinstance(step, Kernel) and step not in inlined]
            self._kernels = _load_kernels(kernels, {plan.outputs[n] for n in self.in_place}, target)
            self._fused_loops = _load_fused_loops(fused_loops, target)

            self._error_reporter = _BoundsErrorReporter([], offsets)
            commands: list[Command] = []
            self._append_steps(commands, plan.steps)
            self._append_profiler_event(commands, None)
            if any(command.tasks > 1 for command in commands):
                runtime().start_workers()
            used_buffers = {buffer for step in plan.steps for buffer in buffers_of(step)}
            self._command_table = encode_commands(
                commands,
                releases_gil=sum(map(_estimate_work, steps)) > _MAX_WORK_WITH_GIL,
                result_count=len(plan.outputs),
                input_types=self._input_types,
                used_inputs={n for n, buffer in enumerate(plan.inputs) if buffer in used_buffers},
            )
            self._run = make_runner(self._command_table, self._factories, self._error_reporter)

    def __call__(self, inputs: Sequence[Value], donated: Collection[int] = ()) -> list[Value]:
        return cast("list[Value]", self._runner_for(inputs, donated)(inputs))

    def call_into(self, outputs: list[Value], inputs: Sequence[Value], donated: Collection[int]) -> None:
        run = cast("Callable[[object], list[Value]]", self._runner_for(inputs, donated))
        # A signal that came during the call raises as soon as Python code runs again, so C code must store the results.
        outputs += itertools.chain.from_iterable(map(run, [inputs]))

    def checked_call(self) -> CheckedCall:
        return self._run

    def _runner_for(self, inputs: Sequence[Value], donated: Collection[int]) -> CheckedCall:
        """Return the native entry point, set up to write outputs into the `donated` inputs that they replace."""
        if not donated:
            return self._run
        factories = self._factories.copy()
        for output, replaced in self.in_place.items():
            if replaced in donated and _can_overwrite(inputs[replaced]):
                factories[output] = partial(np.asarray, inputs[replaced])
        return make_runner(self._command_table, factories, self._error_reporter)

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
        self._error_reporter.steps.append(step)

    def _append_steps(self, commands: list[Command], steps: Sequence[Step]) -> None:
        for step in steps:
            self._append_profiler_event(commands, step)
            if isinstance(step, WhileLoop):
                self._append_loop(commands, step)
            else:
                self._append(commands, self._command_for(step), step)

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
            body = Command(self._fused_loops[loop].address, 1, [*buffers, immediate(iterations_per_call)])
            self._append(commands, body, loop)
        else:
            self._append_steps(commands, loop.body)
        # A command with 0 tasks is a jump. Its second argument marks this jump as the one back to the start.
        self._append(commands, Command(start, 0, [immediate(work), immediate(0)]), loop)
        commands[start] = commands[start]._replace(function=len(commands))

    def _append_profiler_event(self, commands: list[Command], next_step: Step | None) -> None:
        """If the program is profiled, append a command that tells the profiler which kernel starts next, if any."""
        if not self._is_profiled:
            return
        is_unfused_loop = isinstance(next_step, WhileLoop) and next_step not in self._fused_loops
        if next_step is None or is_unfused_loop or isinstance(next_step, BoundsCheckStep):
            kernel_info = None
        else:
            kernel_info = _kernel_info(next_step)
        self._append(commands, self._python_command(lambda _: debug_hooks.on_kernel_start(kernel_info)), None)

    def _command_for(self, step: Step) -> Command:
        if isinstance(step, Kernel):
            code = self._kernels[step]
            arguments = [self._argument(buffer, offset) for buffer, offset in render.pointer_arguments(step)]
            return Command(code.address, code.tasks, arguments)
        if isinstance(step, BoundsCheckStep):
            limits = [immediate(step.check.low), immediate(step.check.high)]
            return Command(runtime().library["check_bounds"], 1, self._arguments(step.reads()) + limits)
        if isinstance(step, HostCall):
            return self._python_command(partial(run_host_call, step), self._arguments(step.reads() + step.writes()))
        if isinstance(step, SortStep):
            rows_per_task = max(_MIN_SORT_TASK_ELEMENTS // step.length, math.ceil(step.rows / schedule.MAX_TASKS))
            arguments = self._arguments([step.keys, step.scratch, step.out])
            arguments += map(immediate, (step.rows, step.length, rows_per_task))
            return Command(_load_argsort_kernel()["argsort"], math.ceil(step.rows / rows_per_task), arguments)
        assert isinstance(step, MatmulStep)
        call = gemm.plan_call(step, toolchain.host_target(), threads.active_count())
        arguments = [*self._arguments([step.a, step.b, step.out]), self._gemm_scratch]
        arguments += map(self._constant_argument, call.offset_tables)
        arguments += map(immediate, call.integer_arguments)
        return Command(call.function, call.tasks, arguments)

    def _python_command(self, function: Callable[[int], object], arguments: Sequence[Argument] = ()) -> Command:
        """Return a command that calls `function` with the address of an array that holds the `arguments`."""
        self._keep_alive.append(function)
        return Command(runtime().library["call_python"], 1, [immediate(id(function)), *arguments])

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


def _kernel_info(step: Step) -> debug_hooks.KernelInfo:
    written = list(dict.fromkeys(access.buffer for access in step.writes()))
    source_location = next((buffer.location for buffer in reversed(written) if buffer.location), None)
    text = " ".join(line.strip() for line in listing([step]))
    return debug_hooks.KernelInfo(text, source_location, sum(buffer.nbytes for buffer in written))


def _estimate_work(step: Step) -> int:
    """Estimate the work of a step, in elements. A sort, a loop or a call into Python counts as too long for the GIL."""
    if isinstance(step, MatmulStep):
        return math.prod(step.shape) * step.depth // 8  # Eight multiplications count as one element.
    if isinstance(step, Kernel):
        return sum(nest.size for nest in step.nests)
    return 0 if isinstance(step, BoundsCheckStep) else _MAX_WORK_WITH_GIL + 1
