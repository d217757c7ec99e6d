"""Compiles a program to a list of shader dispatches, host calls, loops and branches, and runs that list.

Each step of the program's plan (its list of kernels) becomes one or more *commands*. A dispatch is one launch of a
shader. A host call runs a callback, a LAPACK routine or an FFT in Python. A `Buffer` is only the plan's name for an
array, and a `Memory` is the GPU allocation that holds the array during one call.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wengert.backends.webgpu import matmul, nests, rewrites, scalars, sorting
from wengert.backends.webgpu.queue import FAILURE_WORDS, Memory, Queue
from wengert.backends.webgpu.shader import Dispatch, Shader
from wengert.compiler.kernels import (
    BindSize,
    BoundsCheckStep,
    Buffer,
    Conditional,
    HostCall,
    Kernel,
    MatmulStep,
    SortStep,
    Step,
    StridedView,
    WhileLoop,
    buffers_of,
)
from wengert.compiler.pipeline import plan_for
from wengert.core.devices import Device, DeviceArray
from wengert.core.dtypes import int64
from wengert.core.executable import Executable
from wengert.core.ir.analysis import dead_after
from wengert.core.ir.program import Program
from wengert.core.op import no_fp_warnings
from wengert.core.values import Value

# A shader cannot raise, so a failed bounds check is noted in `Queue.failure_record`, which this buffer stands for.
_FAILURE_RECORD = Buffer(int64, FAILURE_WORDS // 2)
_MAX_COMMANDS_PER_SUBMISSION = 4096  # A long loop is submitted in pieces of about this many commands.
Allocations = dict[Buffer, Memory]


@dataclass(eq=False)
class LoopCommand:
    """A loop that the host drives. If `trip_count` is None, the host downloads `condition` before each iteration."""

    condition: Buffer
    trip_count: int | None
    body: list[Command]


@dataclass(eq=False)
class BranchCommand:
    """A conditional. The host downloads `index`, and runs the commands of that branch."""

    index: Buffer
    branches: list[list[Command]]


Command = Dispatch | HostCall | LoopCommand | BranchCommand


def _buffers_used_by(command: Command) -> Iterable[Buffer]:
    if isinstance(command, LoopCommand):
        return [command.condition, *[buffer for inner in command.body for buffer in _buffers_used_by(inner)]]
    if isinstance(command, BranchCommand):
        return [command.index, *[x for branch in command.branches for inner in branch for x in _buffers_used_by(inner)]]
    return command.buffers if isinstance(command, Dispatch) else buffers_of(command)


def _walk_dispatches(commands: Iterable[Command]) -> Iterator[Dispatch]:
    for command in commands:
        if isinstance(command, Dispatch):
            yield command
        elif isinstance(command, LoopCommand):
            yield from _walk_dispatches(command.body)
        elif isinstance(command, BranchCommand):
            yield from _walk_dispatches(inner for branch in command.branches for inner in branch)


def memory_of(x: Value) -> Memory:
    """Return the memory of an array that is on a WebGPU device."""
    assert isinstance(x, DeviceArray)
    assert isinstance(x.memory, Memory)
    return x.memory


class WebGPUExecutable(Executable):
    """A list of commands for one adapter's queue. The memory of a donated input is never reused."""

    def __init__(self, device: Device, queue: Queue, program: Program) -> None:
        self.device = device
        self.queue = queue
        self.output_types = [atom.type for atom in program.outputs]
        self.plan = plan_for(program, rewrites.rewrite)
        self.commands = list(self._compile_steps(self.plan.steps))
        self.pipelines = {dispatch: queue.prepare(dispatch) for dispatch in _walk_dispatches(self.commands)}
        self.buffers_by_command = [list(dict.fromkeys(_buffers_used_by(command))) for command in self.commands]
        self.dead_buffers = dead_after(self.buffers_by_command, self.plan.outputs)  # Freed after each command.
        used_buffers = dict.fromkeys(buffer for buffers in self.buffers_by_command for buffer in buffers)
        self.constants = {x: queue.upload(scalars.to_words(x.data)) for x in used_buffers if x.data is not None}

    def _compile_steps(self, steps: Sequence[Step]) -> Iterator[Command]:
        limits = self.queue.limits
        for step in steps:
            if isinstance(step, Kernel):
                for nest in step.nests:
                    yield from nests.dispatches(nest, limits)
            elif isinstance(step, MatmulStep):
                yield from matmul.dispatches(step, limits)
            elif isinstance(step, SortStep):
                yield from sorting.dispatches(step, limits)
            elif isinstance(step, BoundsCheckStep):
                yield self._compile_bounds_check(step)
            elif isinstance(step, WhileLoop):
                # The first buffer of a loop's carry is its condition.
                yield LoopCommand(step.carry[0], step.trip_count, list(self._compile_steps(step.body)))
            elif isinstance(step, Conditional):
                yield BranchCommand(step.index.buffer, [list(self._compile_steps(x)) for x in step.branches])
            elif isinstance(step, BindSize):
                raise NotImplementedError(
                    f"{self.device}: a loop or a branch computes a size, as in x[:i] or x[mask], which WebGPU cannot "
                    "run; use wg.where or wg.dynamic_slice, whose sizes are static, or run it on the CPU"
                )
            else:
                assert isinstance(step, HostCall)
                yield step

    def _compile_bounds_check(self, step: BoundsCheckStep) -> Dispatch:
        """Return a dispatch that fills in the failure record if this check is the first to fail.

        The program continues after a failure, which is safe because WebGPU confines every access to its buffer.
        """
        shader = Shader(self.queue.limits)
        check = step.check
        check_id, low, high = (
            scalars.constant(np.array(x, int64)) for x in (self.queue.register_check(check), check.low, check.high)
        )
        least, greatest = (shader.load(access.buffer, shader.position(access, {})) for access in step.reads())
        failed_id = shader.load(_FAILURE_RECORD, "0i")
        is_out_of_bounds = f"less_i64({least}, {low}) || less_i64({high}, {greatest})"
        with shader.block(f"if thread == 0 && is_zero({failed_id}) && ({is_out_of_bounds})"):
            for n, value in enumerate([check_id, least, greatest]):
                shader.store(_FAILURE_RECORD, f"{n}i", value)
        return shader.dispatch(1)

    def __call__(self, inputs: Sequence[Value], donated: Collection[int] = ()) -> list[Value]:
        with self.queue.in_use():
            outputs = self._run_commands(list(map(memory_of, inputs)))
        return [DeviceArray(self.device, memory, type) for memory, type in zip(outputs, self.output_types, strict=True)]

    def _run_commands(self, inputs: Sequence[Memory]) -> list[Memory]:
        """Submit all commands, and return the outputs' memory. A buffer has memory from its first use to its last."""
        queue = self.queue
        live = {
            **dict(zip(self.plan.inputs, inputs, strict=True)),
            **self.constants,
            _FAILURE_RECORD: queue.failure_record,
        }

        def allocate(buffers: Iterable[Buffer]) -> None:
            live.update({x: Memory(queue, x.size * scalars.word_count(x.dtype)) for x in buffers if x not in live})

        for command, buffers, dead in zip(self.commands, self.buffers_by_command, self.dead_buffers, strict=True):
            allocate(buffers)
            self._run_command(command, live)
            for buffer in dead:
                del live[buffer]
        allocate(self.plan.outputs)
        queue.submit()
        queue.raise_if_check_failed()  # Raise before any tensor receives a result, so a failed call changes no state.
        return [live[buffer] for buffer in self.plan.outputs]

    def _run_command(self, command: Command, live: Allocations) -> None:
        queue = self.queue
        if isinstance(command, Dispatch):
            queue.dispatch(self.pipelines[command], [live[x] for x in command.buffers], command.groups)
            queue.may_have_failed |= _FAILURE_RECORD in command.buffers
        elif isinstance(command, HostCall):
            results = no_fp_warnings().run(command.op.evaluate, [self._download_view(x, live) for x in command.args])
            for (access, type), result in zip(command.results, results, strict=True):
                live[access.buffer] = queue.upload(scalars.to_words(np.asarray(result, type.dtype)))
        elif isinstance(command, BranchCommand):
            (index,) = scalars.from_words(queue.download(live[command.index]), int64)
            # The program continues after a failed check, so the index may be out of range.
            for inner in command.branches[index] if 0 <= index < len(command.branches) else ():
                self._run_command(inner, live)
        else:
            iteration, trip_count = 0, command.trip_count
            while queue.download(live[command.condition])[0] if trip_count is None else iteration < trip_count:
                for inner in command.body:
                    self._run_command(inner, live)
                iteration += 1
                if iteration % max(_MAX_COMMANDS_PER_SUBMISSION // (len(command.body) or 1), 1) == 0:
                    queue.submit()

    def _download_view(self, view: StridedView, live: Allocations) -> np.ndarray:
        (buffer, offset, strides), (shape, dtype) = view
        if not view.type.size:
            return np.empty(shape, dtype)
        flat = scalars.from_words(self.queue.download(live[buffer]), buffer.dtype)
        itemsize = buffer.dtype.itemsize
        return np.ndarray(shape, dtype, flat, offset * itemsize, [stride * itemsize for stride in strides])
